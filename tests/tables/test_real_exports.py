"""Loading of tables in the forms that clinical systems, REDCap and SPSS export."""

import numpy as np
import pandas as pd
import pytest
import torch

from elmtorch import ELMClassifier, InputError
from elmtorch.data import as_samples

PATIENT_INDICES = np.arange(120) // 3


@pytest.fixture
def visits(clinic):
    frame = clinic.drop(columns="patient_id").iloc[PATIENT_INDICES].reset_index(drop=True)
    return frame.assign(crp=np.random.default_rng(1).lognormal(size=120).round(2))


@pytest.mark.parametrize(
    ("name", "ids"),
    [
        ("N° de patient", PATIENT_INDICES * 7),
        ("Patientennummer", PATIENT_INDICES * 7),
        ("mouse", PATIENT_INDICES + 1),
        ("UR", PATIENT_INDICES * 7919 % 1000 + 300_000),
        ("Kürzel", [f"{chr(65 + index % 26)}{chr(88 + index // 26)}" for index in PATIENT_INDICES]),
        ("sample_id", [f"P{index:03d}_V{row % 3}" for row, index in enumerate(PATIENT_INDICES)]),
        (
            "patient",
            [
                ("P{:03d}", "P-{:03d}", "p{}")[row % 3].format(index)
                for row, index in enumerate(PATIENT_INDICES)
            ],
        ),
    ],
)
def test_patient_column_is_detected_under_any_name_and_row_order(visits, name, ids):
    visits.insert(0, name, ids)
    order = np.random.default_rng(0).permutation(120)
    samples = as_samples(visits.iloc[order])
    group_patient_pairs = set(zip(samples.groups, PATIENT_INDICES[order], strict=True))
    assert len(set(samples.groups)) == len(group_patient_pairs) == 40
    assert name not in [column.name for column in samples.schema.columns]
    with pytest.warns(UserWarning, match=f"Not features: {name}"):
        assert not ELMClassifier().fit(visits.drop(columns="diagnosis"), visits.diagnosis).support_[0]


def test_repeated_measurements_are_not_patient_ids():
    generator = np.random.default_rng(0)
    score = np.sort(generator.integers(3, 40, 300))
    job = generator.integers(20, size=300)
    frame = pd.DataFrame({"score": score, "band": score // 3, "job": [chr(65 + index) for index in job]})
    frame = frame.assign(sector=job % 3, crp=generator.normal(size=300), label=score > 20)
    samples = as_samples(frame)
    assert samples.patients is None
    assert samples.features.shape == (300, 5)


def test_duplicate_rows_with_distinct_serial_numbers_share_a_group(clinic):
    triplicated = pd.concat([clinic.drop(columns="patient_id")] * 3, ignore_index=True)
    triplicated.insert(0, "lfd", np.arange(120) * 5 + 100)
    assert len(set(as_samples(triplicated).groups)) == 40


@pytest.mark.parametrize(
    "header", ["Patient,Body,,Outcome\n,age,crp,\n", "Patient,Body,,\n,age,crp,Outcome\n"]
)
def test_two_header_rows_are_combined(load_table, clinic, header):
    reference_table = clinic[["patient_id", "age", "crp", "diagnosis"]]
    samples = load_table(header + reference_table.to_csv(index=False, header=False))
    assert [column.name for column in samples.schema.columns] == ["age", "crp"]
    assert samples.unit == "patient (column 'Patient')"
    assert samples.warnings == []
    assert torch.equal(samples.features, load_table(reference_table).features)


def test_sentinel_raises_until_it_is_declared_missing_or_valid(load_table, clinic):
    clinic.loc[2, "age"] = 999
    with pytest.raises(InputError, match="'age' has '999' in line 4"):
        load_table(clinic)
    assert load_table(clinic, missing=[999]).features[2, 0].isnan()
    assert load_table(clinic, keep=["age"]).features[2, 0] == 999


def test_german_spreadsheet_errors_are_missing_values(load_table, clinic):
    clinic["bmi"] = clinic.bmi.astype(object).fillna("#WERT!")
    assert load_table(clinic).features[:, 1].isnan().sum() == 2


@pytest.mark.parametrize(
    ("negatives", "positives"),
    [
        (["non-diabetic", "Non_Diabetic"], ["diabetic"]),
        (["Bénin", "benin"], ["malin"]),
        (["nein", "FALSCH"], ["ja", "WAHR"]),
        (["survivor"], ["non-survivor"]),
    ],
)
def test_spelling_variants_of_a_class_are_merged(clinic, negatives, positives):
    samples = as_samples(clinic[["age"]], (positives * 30)[:30] + (negatives * 10)[:10])
    assert (samples.labels == samples.schema.positive).tolist() == [True] * 30 + [False] * 10
    assert len(samples.schema.classes) == 2


@pytest.mark.parametrize("name", ["baseline_complete", "filter_$", "Geschlecht"])
def test_trailing_metadata_column_is_not_the_default_target(load_table, clinic, name):
    with pytest.raises(InputError, match="Which column"):
        load_table(clinic.rename(columns={"diagnosis": "biopsy"}).assign(**{name: [0, 2] * 20}))
