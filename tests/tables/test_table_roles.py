"""Inference of the target, patient ID and feature columns, and grouping of duplicate rows."""

import numpy as np
import pandas as pd
import pytest
import torch

from elmtorch import InputError
from elmtorch.data import as_samples
from elmtorch.data.tables.identifiers import detect_identifier


def get_feature_names(samples):
    return [column.name for column in samples.schema.columns]


def test_summary_describes_rows_columns_classes_and_groups(load_table, clinic):
    clinic["seen"] = pd.date_range("2024-01-01", periods=40).strftime("%d/%m/%Y")
    clinic["notes"] = [f"note {number} of the day" for number in range(40)]
    clinic["blank"] = None
    clinic.loc[0, "diagnosis"] = "n/a"
    samples = load_table(clinic)
    counts = clinic.diagnosis.value_counts()
    assert samples.summary == [
        "Read 39 rows from table.csv.",
        "Target: 'diagnosis' (named like a target; choose another with target=).",
        "Features (6): age, bmi, platelets, crp, site (3 categories), smoker (2 categories).",
        "Not features: patient_id (patient), seen (date), notes (free text or codes), blank (empty).",
        "Missing cells: 2 (bmi 2).",
        f"Classes: benign ({counts.benign}), malignant ({counts.malignant}). Positive class: malignant.",
        "Split by patient (column 'patient_id'): 39 groups.",
    ]
    assert samples.warnings == ["Excluded 1 row(s) with no label: line 2."]


def test_spelling_variants_of_classes_and_categories_are_merged(load_table, clinic):
    clinic["diagnosis"] = ["None", "Mild", " mild ", "None", "MILD.", "Mild", "none", "None"] * 5
    clinic["site"] = ["Yes", "Yes", "y", "No", "TRUE", "No", "0", "no"] * 5
    samples = load_table(clinic)
    assert samples.schema.classes == ["Mild", "None"]
    assert samples.labels[:8].tolist() == [1, 0, 0, 1, 0, 0, 1, 1]
    assert samples.features[:8, 4].tolist() == [1, 1, 1, 0, 1, 0, 0, 0]


def test_synonyms_are_merged_unless_the_column_has_numeric_grades(load_table, clinic):
    clinic["diagnosis"] = ["Yes", "Y", "no", "N", "pending"] * 8
    clinic["site"] = ["M", "Male", "f", "Female", "other"] * 8
    clinic["smoker"] = ["1", "yes", "no", "no", "2"] * 8
    samples = load_table(clinic)
    assert samples.labels[:5].tolist() == [2, 2, 0, 0, 1]
    assert samples.features[:5, 4:].T.tolist() == [[1, 1, 0, 0, 2], [0, 3, 2, 2, 1]]
    assert "'pending' may mean that there is no label" in samples.warnings[0]


def test_default_target_is_the_last_column_unless_ambiguous(load_table, clinic):
    clinic = clinic.rename(columns={"diagnosis": "biopsy"})
    assert load_table(clinic).schema.dictionary.get_entry("target").name == "biopsy"
    ambiguous_tables = [
        clinic.assign(diagnosis=clinic.biopsy, died=clinic.smoker),
        clinic.rename(columns={"smoker": "30-day mortality"}),
        clinic.assign(sex=["f", "m"] * 20),
        clinic.assign(weight=np.linspace(50, 90, 40)),
        clinic.assign(outcome=clinic.smoker, diagnosis=clinic.biopsy),
        clinic[["biopsy", "age", "smoker"]].to_csv(header=False, index=False),
    ]
    for content in ambiguous_tables:
        with pytest.raises(InputError, match=r"target="):
            load_table(content)
    for target in 1, "1", "first", -3:
        assert load_table(ambiguous_tables[-1], target=target).schema.classes == ["benign", "malignant"]
    with pytest.raises(InputError, match="Did you mean 'biopsy'"):
        load_table(clinic, target="biopsi")
    with pytest.raises(InputError, match="too many for classes"):
        load_table(clinic.rename(columns={"crp": "target"}), outcome="classes")


@pytest.mark.parametrize(
    ("negative", "positive"),
    [
        (1, 2),
        (-1, 1),
        (2, 10),
        (False, True),
        ("no", "yes"),
        ("B", "M"),
        ("normal", "abnormal"),
        ("-", "+"),
        ("NonDemented", "Demented"),
        ("no_tumor", "glioma"),
        ("control", "AD"),
        ("live", "die"),
    ],
)
def test_positive_class_defaults_to_the_finding_and_can_be_overridden(clinic, negative, positive):
    labels = [positive] * 30 + [negative] * 10
    schema = as_samples(clinic[["age"]], labels).schema
    assert schema.classes[schema.positive] == str(positive)
    schema = as_samples(clinic[["age"]], labels, positive=str(negative).upper()).schema
    assert schema.classes[schema.positive] == str(negative)


def add_repeated_patient_ids(clinic, name):
    """Return the table with a patient column ``name`` that has each of 20 IDs in two spellings."""
    clinic = clinic.drop(columns="patient_id")
    clinic.insert(
        0, name, [id_format.format(number) for number in range(20) for id_format in ("{}", " {:03d}")]
    )
    return clinic.assign(site_id=np.arange(40) % 5)


@pytest.mark.parametrize(
    "name",
    ["patient_id", "PatientID", "Subject", "participant no.", "MRN", "id", "case", "Surname", "Last name"],
)
def test_rows_with_one_patient_id_share_a_group(load_table, clinic, name):
    clinic = add_repeated_patient_ids(clinic, name)
    samples = load_table(clinic)
    assert (samples.groups[::2] == samples.groups[1::2]).all()
    assert len(set(samples.groups)) == 20
    assert samples.unit == f"patient (column {name!r})"
    assert get_feature_names(samples) == ["age", "bmi", "platelets", "crp", "site", "smoker"]
    assert len(set(samples.ids)) == 40
    assert len(set(load_table(clinic, drop=[name]).groups)) == 20


@pytest.mark.parametrize("name", ["patient_id", "id", "Surname"])
def test_group_setting_combines_with_the_patient_column(load_table, clinic, name):
    clinic = add_repeated_patient_ids(clinic, name)
    assert load_table(clinic, group="none").unit == "row"
    nested_samples = load_table(clinic.assign(site=np.arange(40) // 10), group="site")
    assert len(set(nested_samples.groups)) == 4
    assert len(set(nested_samples.patients)) == 20
    crossed_samples = load_table(clinic, group="site")
    assert len(set(crossed_samples.groups)) == 1
    assert "in several of the 3 groups" in crossed_samples.warnings[-1]


def test_missing_patient_id_raises(load_table, clinic):
    clinic.loc[4, "patient_id"] = None
    with pytest.raises(InputError, match="'patient_id' is empty in line 6"):
        load_table(clinic)


def test_duplicate_rows_share_a_group_and_label_conflicts_warn(load_table, clinic):
    triplicated = pd.concat([clinic] * 3, ignore_index=True).drop(columns="patient_id").reset_index()
    triplicated.loc[40, "diagnosis"] = "benign" if clinic.diagnosis[0] == "malignant" else "malignant"
    samples = load_table(triplicated)
    assert (samples.groups.reshape(3, 40) == samples.groups[:40]).all()
    assert len(set(samples.groups)) == 40
    assert samples.warnings == ["1 set(s) of copies have conflicting labels: 0 = 40 = 80."]


def test_equal_rows_of_a_low_cardinality_table_are_not_grouped_and_warn(load_table, clinic):
    samples = load_table(clinic[["site", "smoker", "diagnosis"]])
    assert len(set(samples.groups)) == 40
    assert "not kept together" in samples.warnings[0]


def test_detect_identifier_separates_ids_from_measurements():
    generator = np.random.default_rng(0)
    ids = {
        "Unnamed: 0": np.arange(40) * 2,
        "counter": generator.permutation(40) + 1,
        "ticket": np.arange(5001, 5041),
        "Sample code number": generator.integers(10**6, size=40),
        "tube": [f"T-{number}" for number in range(40)],
    }
    measurements = {
        "age": np.arange(20, 60),
        "year": np.arange(1950, 1990),
        "platelets": np.sort(generator.choice(400_000, 40, replace=False)),
        "body mass index": generator.integers(18, 40, 40),
        "uric acid": generator.integers(100, 900, 40),
        "LV ID": generator.normal(5, 1, 40),
        "NO": generator.normal(20, 3, 40),
        "patient age": generator.integers(20, 90, 40),
        "PID": [0, 1] * 20,
        "patient": ["yes", "no"] * 20,
    }
    table = pd.DataFrame(ids | measurements)
    assert [name for name, cells in table.items() if detect_identifier(cells)] == list(ids)


def test_id_column_declared_categorical_is_a_feature(load_table, clinic):
    assert (
        get_feature_names(load_table(clinic.assign(type_id=[1, 2] * 20), categorical=["type_id"]))[-1]
        == "type_id"
    )


def test_columns_that_leak_the_target_are_reported(load_table, clinic):
    is_malignant = clinic.diagnosis == "malignant"
    leaking_columns = {
        "treated": is_malignant.map({True: "chemo", False: "none"}),
        "score": is_malignant * 100 + clinic.crp,
    }
    leaking_columns["tumour size"] = clinic.crp.where(is_malignant)
    samples = load_table(clinic.assign(**leaking_columns))
    findings = [*map(str, samples.questions), *samples.warnings]
    assert {finding.split("'")[1] for finding in findings} == set(leaking_columns)


def test_labels_and_groups_can_be_passed_separately(clinic):
    samples = as_samples(clinic, clinic.diagnosis, np.arange(40) // 4)
    assert "diagnosis" not in get_feature_names(samples)
    assert len(set(samples.groups)) == 10
    rows = torch.randn(6, 3, generator=torch.Generator().manual_seed(0))
    samples = as_samples(rows, torch.tensor([1, 2] * 3))
    assert samples.schema.classes == ["1", "2"]
    assert torch.equal(samples.features, rows.double())
    assert as_samples(pd.DataFrame(rows.numpy()), pd.Series([1, 2] * 3, name=0)).features.shape == (6, 3)
    with pytest.raises(InputError, match="6 rows"):
        as_samples(rows, [0, 1])
