"""Which sources identify patients, which do not, and which raise a question."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from layouts import draw_cohort, draw_sample_ids, run_trial
from PIL import Image
from scipy.ndimage import gaussian_filter
from sklearn.metrics import adjusted_rand_score
from torch.utils.data import Subset, TensorDataset
from torchvision.datasets import ImageFolder

from elmtorch import InputError
from elmtorch.data import Source, as_samples, load_inputs, load_samples
from elmtorch.data.diagnostics import AmbiguousDataError
from elmtorch.data.grouping.id_candidates import IdSource, Prior, create_candidate, generate_candidates
from elmtorch.data.grouping.id_scoring import score_grouping
from elmtorch.data.grouping.id_spans import TokenSpan
from elmtorch.data.grouping.questions import get_confirming_settings
from elmtorch.data.images import folder_samples
from elmtorch.data.tables.identifiers import detect_identifier
from elmtorch.data.tables.patient_columns import read_patient_ids
from elmtorch.dictionary import PatientRule
from elmtorch.transforms import ImageSettings

PATIENTS, VISITS = np.divmod(np.arange(240), 4)
IMAGE_SETTINGS = ImageSettings(size=64, clahe=0, backbone="none")


def make_visits(noise=0.6, seed=0, patients=PATIENTS, **columns):
    generator = np.random.default_rng(seed)
    values = generator.normal(size=(patients.max() + 1, 10))[patients]
    values += noise * generator.normal(size=values.shape)
    return pd.DataFrame(values).add_prefix("f").assign(**columns, label=patients % 2)


def format_ids(template, patients=PATIENTS):
    return [template.format(patient, visit) for patient, visit in zip(patients, VISITS, strict=True)]


def write_noise_images(directory, paths):
    generator = np.random.default_rng(0)
    for path in paths:
        (directory / path).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(generator.integers(256, size=(32, 32), dtype="uint8")).save(directory / path)


@pytest.fixture
def load_table(tmp_path):
    def load(frame, **options):
        frame.to_csv(tmp_path / "table.csv", index=False)
        return load_samples(Source(path=str(tmp_path / "table.csv"), target="label", **options))

    return load


def test_random_grouping_shows_no_evidence():
    for seed in range(40):
        generator = np.random.default_rng(seed)
        groups = pd.factorize(generator.integers(generator.choice([4, 12, 60, 150]), size=300))[0]
        views = [
            torch.tensor(
                (generator.normal(size=(300, 5)) * generator.lognormal(0, 0.6, (300, 1))).round()
            ).float()
        ]
        evidence = score_grouping(views, groups, np.arange(300))
        assert not (evidence.is_significant or evidence.determined_count or evidence.has_visit_column)
        assert abs(evidence.cohesion) < 0.15


def test_summary_names_the_source_and_the_setting_that_overrules_it():
    frame = make_visits(tube=format_ids("K{:02}-{}"))
    samples = as_samples(frame)
    assert samples.patients[:5] == ["K00"] * 4 + ["K01"]
    assert samples.unit == "patient (part of column 'tube')"
    assert any("'K00' of 'K00-0'" in line and "not_patient=['tube']" in line for line in samples.summary)
    assert len(set(as_samples(frame, groups="none").groups)) == 240


def test_near_duplicates_can_be_turned_off():
    frame = make_visits(noise=0.01)
    samples = as_samples(frame)
    assert len(set(samples.groups)) <= 60
    assert any("relatives=False" in line for line in samples.summary)
    assert len(set(as_samples(frame, relatives=False).groups)) == 240


def test_id_is_found_when_only_some_visits_are_near_duplicates():
    for seed in range(8):
        frame = make_visits(noise=0.35, seed=seed, tube=format_ids("K{}_V{}"))[(VISITS < 2) & (PATIENTS < 25)]
        assert len(set(zip(as_samples(frame).groups, frame.tube.str[:-3], strict=True))) == 25


@pytest.mark.parametrize(
    "template", ["{1}1{0:02}", "1{0:03}2021{1}1{0:02}", "1{0:02}{1}7", "Name{0:c}xVisit{1}"]
)
def test_visit_joined_to_the_patient_number(template):
    numbers = PATIENTS + 0x4E00 * template.startswith("Name")
    ids = [template.format(number, visit + 1) for number, visit in zip(numbers, VISITS, strict=True)]
    frame = make_visits().assign(tube=ids).iloc[:, ::-1]
    assert adjusted_rand_score(PATIENTS, as_samples(frame, "label").groups) == 1


@pytest.mark.parametrize(("visit_count", "modulus"), [(6, 10), (9, 10), (12, 100), (120, 1000)])
def test_visit_digits_are_told_from_a_counter(visit_count, modulus):
    patients, visits = np.divmod(np.arange(30 * visit_count), visit_count)
    frame = make_visits(0.8, patients=patients)
    numbered = as_samples(frame.assign(tube=(1001 + patients) * modulus + visits + 1), "label")
    assert adjusted_rand_score(patients, numbered.groups) == 1
    assert as_samples(frame.assign(tube=10_001 + np.arange(len(patients))), "label").patients is None


@pytest.mark.parametrize(
    "template",
    [
        "{patient}.{visit}",
        "{patient}.{visit:03}",
        "{patient}.202001{visit:02}",
        "{visit}{patient}",
        "{code}{visit:03}",
        "{patient}/{visit}",
        "{code}x{letter}",
    ],
)
def test_id_between_features_with_more_than_nine_visits(template):
    generator = np.random.default_rng(0)
    patients, visits = np.divmod(generator.permutation(40 * 14), 14)
    codes = [generator.bytes(4).hex() for _ in range(40)]
    frame = make_visits(patients=patients)
    ids = [
        template.format(patient=1001 + patient, visit=visit + 1, code=codes[patient], letter=chr(97 + visit))
        for patient, visit in zip(patients, visits, strict=True)
    ]
    frame.insert(5, "tube", ids)
    samples = as_samples(frame, "label")
    assert adjusted_rand_score(patients, samples.groups) == 1
    assert "tube" not in samples.schema.sources


@pytest.mark.parametrize("name", ["clinic_no", "site", "visit_code"])
def test_name_does_not_suppress_evidence(name):
    samples = as_samples(make_visits(**{name: 40_000 + 7 * PATIENTS}))
    assert adjusted_rand_score(PATIENTS, samples.groups) == 1
    assert name not in samples.schema.sources


def test_constant_column_confirms_an_id_with_visits():
    age = np.random.default_rng(1).integers(20, 90, 60)[PATIENTS]
    assert len(set(as_samples(make_visits(noise=50, age=age, tube=format_ids("{1}x{0}"))).groups)) == 60


def test_patient_and_year_is_not_the_patient():
    years = 2020 + ((PATIENTS < 4) & (VISITS == 3))
    frame = make_visits(tube=list(map("{}_{}_{}".format, 500 + PATIENTS, years, VISITS, strict=True)))
    assert adjusted_rand_score(PATIENTS, as_samples(frame).groups) == 1


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("well", [f"PL{index // 96}_{'ABCDEFGH'[index % 96 // 12]}{index % 12:02}" for index in range(240)]),
        ("drawn", pd.date_range("2020", periods=240).strftime("%d%b%Y")),
        ("device_id", np.random.default_rng(0).integers(14, size=240)),
    ],
)
def test_repeated_part_of_unrelated_rows_raises_no_question(name, cells):
    frame = make_visits(patients=np.arange(240), **{name: cells})
    assert as_samples(frame, "label").patients is None


def test_site_in_the_id_is_not_the_patient():
    sites = PATIENTS % 12
    frame = make_visits(code=list(map("H{}-{}-{}".format, sites, PATIENTS, VISITS, strict=True)))
    frame.iloc[:, :10] += 0.4 * np.random.default_rng(2).normal(size=(12, 10))[sites]
    assert len(set(as_samples(frame).groups)) == 60


@pytest.mark.parametrize(
    ("name", "levels"),
    [
        ("TNM", [f"T{t}N{n}M{m}" for t, n, m in np.ndindex(4, 3, 2)]),
        ("ICD", [f"C{number}" for number in range(10, 30)]),
        ("PID", ["yes", "no", "unsure"]),
        ("hours on phone", range(9)),
        ("Iron deficiency (ID)", [0, 1]),
        ("titre", ["1:40", "1:80", "1:160"]),
        ("genotype", ["AA", "Aa", "aa"]),
    ],
)
def test_feature_that_resembles_an_id_stays_a_feature(name, levels):
    samples = as_samples(make_visits(noise=50, **{name: np.random.default_rng(1).choice(levels, 240)}))
    assert samples.patients is None
    assert len(samples.features[:, 10].unique()) == len(levels)


def test_measurement_that_copies_share_stays_a_feature():
    generator = np.random.default_rng(0)
    frame = pd.DataFrame(generator.normal(size=(200, 8))).add_prefix("f")
    frame.insert(0, "pulse", generator.integers(60, 100, 200))
    copies = frame + generator.normal(0, 0.01, frame.shape) * (frame.columns != "pulse")
    samples = as_samples(pd.concat([frame, copies], ignore_index=True), np.arange(400) % 2)
    assert samples.features.shape == (400, 9)
    assert samples.patients is None
    assert (samples.groups[:200] == samples.groups[200:]).all()


@pytest.mark.parametrize(
    ("name", "reason"), [("birth_weight", None), ("stay_minutes", None), ("entry", "running_number")]
)
def test_name_settles_evenly_spread_sorted_numbers(name, reason):
    values = np.sort(np.random.default_rng(0).choice(np.arange(1500, 4800), 300, replace=False))
    assert detect_identifier(pd.Series(values, name=name), is_first=True) == reason


def test_different_patients_with_equal_sparse_rows_stay_apart():
    age = np.random.default_rng(0).integers(50, 70, 60)[PATIENTS]
    frame = make_visits(patient=PATIENTS, age=age, sex=PATIENTS % 2)
    frame.loc[VISITS == 3, "f0":"f9"] = np.nan
    assert frame.drop(columns="patient").duplicated().sum() > 10
    assert len(set(as_samples(frame).groups)) == 60


def test_declared_family_holds_patients_who_keep_their_ids():
    samples = as_samples(make_visits(patient=PATIENTS, family=PATIENTS // 2), groups="family")
    assert samples.patients == list(map(str, PATIENTS))
    assert samples.groups.tolist() == (PATIENTS // 2).tolist()
    assert samples.unit == "patient (column 'patient') and column 'family'"


@pytest.mark.parametrize(
    "index",
    [pd.Index(PATIENTS), pd.Index(format_ids("K{}_{}")), pd.MultiIndex.from_arrays([PATIENTS, VISITS])],
)
def test_unnamed_index_identifies_patients(index):
    assert adjusted_rand_score(PATIENTS, as_samples(make_visits().set_axis(index), "label").groups) == 1


@pytest.mark.parametrize("step", [1, 5, 10])
def test_concatenated_index_and_blood_pressure_identify_nobody(step):
    generator = np.random.default_rng(0)
    systolic = (generator.normal(135, 25, 240) / step).round().astype(int) * step
    diastolic = ((0.6 * systolic + generator.normal(0, 6, 240)) / step).round().astype(int) * step
    frame = pd.DataFrame({"bp": list(map("{}/{}".format, systolic, diastolic, strict=True))})
    frame = frame.assign(age=generator.uniform(30, 80, 240).round(1), label=PATIENTS % 2)
    samples = as_samples(frame.set_axis(np.arange(240) % 120), "label")
    assert samples.patients is None
    assert samples.features.shape[1] == 3


def test_dataset_item_identifies_patients():
    rows = torch.randn(40, 5, generator=torch.Generator().manual_seed(0))
    items = [(row, index % 2, {"patient_id": index // 2}) for index, row in enumerate(rows)]
    for data in Subset(items, range(40)), TensorDataset(rows, torch.arange(40) % 2, torch.arange(40) // 2):
        samples = as_samples(data)
        assert len(set(samples.groups)) == 20
        assert samples.features.shape == (40, 5)


FIRST_ROW_IDS = np.where(VISITS == 0, format_ids("K{:03}"), "")
FEW_PATIENTS = np.arange(240) // 30


@pytest.mark.parametrize(
    ("frame", "code", "patients"),
    [
        (make_visits(50, tube=format_ids("K{:02}_V{}")), "possible_patient_in_id", PATIENTS),
        (make_visits(50, patient_id=format_ids("FU{1}-{0}")), "possible_patient_in_id", PATIENTS),
        (
            make_visits(patients=FEW_PATIENTS, tube=[f"V{row // 30}-q{row % 30}" for row in range(240)]),
            "possible_patient_in_id",
            FEW_PATIENTS,
        ),
        (make_visits(50, ID=FIRST_ROW_IDS), "id_on_first_row", PATIENTS),
        (make_visits(patients=FEW_PATIENTS, mouse=FEW_PATIENTS), "possible_patient", FEW_PATIENTS),
    ],
)
def test_each_resolution_closes_the_question(frame, code, patients, load_table):
    with pytest.raises(AmbiguousDataError) as error:
        load_table(frame)
    (question,) = error.value.questions
    assert (question.code, question.column) == (code, frame.columns[-2])
    confirmed, denied = (load_table(frame, **resolution.settings) for resolution in question.resolutions)
    assert adjusted_rand_score(patients, confirmed.groups) == 1
    assert len(set(denied.groups)) == 240


def test_both_eyes_of_a_few_patients_raise_a_question(load_table):
    patients, rows = np.divmod(np.arange(96), 12)
    ids = [f"K{patient}_{'ab'[row // 6]}_{row % 6}" for patient, row in zip(patients, rows, strict=True)]
    frame = make_visits(patients=patients, tube=ids)
    frame.iloc[:, :10] += np.random.default_rng(1).normal(0, 0.6, (16, 10)).repeat(6, axis=0)
    with pytest.raises(AmbiguousDataError) as error:
        load_table(frame)
    resolutions = error.value.questions[0].resolutions
    assert [len(set(load_table(frame, **answer.settings).groups)) for answer in resolutions] == [8, 16]


def test_fewer_patients_than_classes_raise_a_question(load_table):
    frame = make_visits(patients=FEW_PATIENTS, wearer=FEW_PATIENTS)
    with pytest.raises(AmbiguousDataError, match="wearer"):
        load_table(frame.assign(label=[f"activity {row % 10}" for row in range(240)]))


def test_missing_patient_ids_raise_a_question(load_table):
    frame = make_visits(patient_id=np.where(np.arange(240) == 5, "", format_ids("K{}")))
    with pytest.raises(AmbiguousDataError, match="'patient_id' is empty in line 7") as error:
        load_table(frame)
    assert len(set(load_table(frame, **error.value.questions[0].resolutions[0].settings).groups)) == 61


def test_not_patient_leaves_the_search_on(load_table):
    frame = make_visits(tube=format_ids("K{:02}-{}"), subject=PATIENTS // 2)
    assert len(set(load_table(frame).groups)) == 30
    assert len(set(load_table(frame, not_patient=["subject"]).groups)) == 60


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"not_patient": ["tub"]}, "not_patient.*'tub'|'tub'.*not_patient"),
        ({"patient_pattern": "(K.*)-"}, "needs group"),
        ({"group": "tube", "patient_pattern": "(K"}, "not a regular expression"),
        ({"group": "tube", "patient_pattern": "K.*"}, "has no group"),
        ({"group": "tube", "patient_pattern": "(K..)-[012]"}, "does not match 60 value.*'K00-3'"),
    ],
)
def test_invalid_setting_is_refused(options, message, load_table):
    with pytest.raises(InputError, match=message):
        load_table(make_visits(tube=format_ids("K{:02}-{}")), **options)


@settings(max_examples=8)
@given(
    seed=st.integers(0, 2**32),
    parts=st.sampled_from(["patient visit", "site patient visit", "optional visit patient"]),
    visit_style=st.sampled_from(["", "optional", "joined", "letters"]),
)
def test_offered_pattern_gives_the_groups_in_question(seed, parts, visit_style):
    generator = np.random.default_rng(seed)
    patients, visits, _ = draw_cohort(generator, 12, 3)
    ids = pd.Series(draw_sample_ids(generator, patients, visits, parts, visit_style=visit_style))
    source = IdSource("column", ids, Prior.EXCLUDED, "tube")
    for candidate in generate_candidates(source):
        if candidate.has_visit_part:
            span = TokenSpan("pattern", pattern=get_confirming_settings(candidate)["patient_pattern"])
            assert adjusted_rand_score(candidate.groups, create_candidate(source, span).groups) == 1


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ({"span": "fields", "stop": 1}, ["P012", "P012", "", "P7"]),
        ({"span": "runs", "start": -2}, ["P012", "FU1", "", "FU2"]),
        ({"span": "pattern", "pattern": r"P(\d+)"}, ["012", "012", "", "7"]),
        ({"span": "fill_down"}, ["P012", "P012_FU1", "P012_FU1", "P7_FU2"]),
    ],
)
def test_stored_rule_reads_new_rows(rule, expected):
    frame = pd.DataFrame({"Tube ID": ["P012", "P012_FU1", None, "P7_FU2"]})
    rules = [PatientRule(source="column", column="tube_id", **rule)]
    assert read_patient_ids(frame, rules).tolist() == expected


@pytest.mark.parametrize("other_template", ["{label}/n{0}x/{1}.png", "{label}/5{0:02}_{1}.png"])
def test_files_with_two_naming_schemes(other_template, tmp_path):
    templates = ["{label}/patient_{0}/{1}.png"] * 12 + [other_template] * 12
    paths = [
        templates[patient].format(patient, visit, label="ab"[patient % 2])
        for patient, visit in np.ndindex(24, 2)
    ]
    write_noise_images(tmp_path, paths)
    assert np.bincount(folder_samples(tmp_path, IMAGE_SETTINGS).groups).tolist() == [2] * 24


@pytest.mark.parametrize(
    ("template", "options"),
    [
        ("{label}/patient_{patient:02}/view{view}.png", {}),
        ("{label}/case{patient:02}/2021-{patient:02}-1{view}/scan.png", {}),
        ("{label}/{view}x{patient:02}.png", {"patient_pattern": r"^\w/\dx(\d+)"}),
    ],
)
def test_prediction_reads_the_training_patients_from_paths(template, options, tmp_path):
    paths = [
        template.format(label="ab"[patient % 2], patient=patient, view=view)
        for patient, view in np.ndindex(12, 2)
    ]
    write_noise_images(tmp_path, paths)
    samples = load_samples(Source(path=str(tmp_path), images=IMAGE_SETTINGS, **options))
    assert np.bincount(samples.groups).tolist() == [2] * 12
    assert load_inputs(tmp_path, samples.schema, samples.extractor).patients == samples.patients
    dataset_samples = as_samples(ImageFolder(tmp_path), settings=IMAGE_SETTINGS, **options)
    assert dataset_samples.patients == samples.patients
    if "patient_" in template:
        inputs = load_inputs(tmp_path / "b" / "patient_01", samples.schema, samples.extractor)
        assert inputs.patients == ["patient_01"] * 2


def test_folders_do_not_merge_named_patients(tmp_path):
    paths = [
        f"{'ab'[index % 2]}/box{index % 12}/patient_{index}_{view}.png" for index, view in np.ndindex(24, 2)
    ]
    write_noise_images(tmp_path, paths)
    assert len(set(folder_samples(tmp_path, IMAGE_SETTINGS).groups)) == 24


def test_large_identifier_groups_do_not_merge_inferred_patients():
    patients, visits = np.divmod(np.arange(400), 2)
    frame = make_visits(
        patients=patients,
        tube=list(map("K{}_{}".format, patients, visits, strict=True)),
        lot_id=patients // 20,
    )
    assert len(set(as_samples(frame).groups)) == 200


def test_optional_visit_in_file_names_raises_no_question():
    trial = run_trial("files: patient and an optional visit", 2, ImageSettings(size=128, backbone="none"))
    assert (trial.has_question, trial.errors) == (False, [])


def test_not_patient_rules_out_folders(tmp_path):
    write_noise_images(tmp_path, [f"{'ab'[index % 2]}/box{index % 12}/{index}.png" for index in range(24)])
    for not_patient, group_count in ([], 12), (["folder"], 24):
        samples = load_samples(Source(path=str(tmp_path), images=IMAGE_SETTINGS, not_patient=not_patient))
        assert len(set(samples.groups)) == group_count


def test_slice_number_is_not_the_patient(tmp_path):
    generator = np.random.default_rng(0)
    atlas, heads = (gaussian_filter(generator.normal(size=(n, 30, 48, 48)), (0, 3, 2, 2)) for n in (1, 12))
    pixels = (128 + 400 * (2 * atlas + heads)).clip(0, 255).astype("uint8")
    for head, index in np.ndindex(12, 30):
        (directory := tmp_path / "ab"[head % 2]).mkdir(exist_ok=True)
        Image.fromarray(pixels[head, index]).save(directory / f"{index}_{head}.png")
    samples = load_samples(Source(path=str(tmp_path), images=IMAGE_SETTINGS))
    assert samples.patients == [name[:-4].split("_")[1] for name in samples.ids]
    assert len(set(samples.groups)) >= 11


def test_alzheimer_folders_give_their_subjects(real_data):
    directory = real_data / "alzheimer-mri"
    samples = folder_samples(directory, IMAGE_SETTINGS)
    subjects = pd.read_csv(directory / "subjects.csv", index_col="path").subject[samples.ids]
    assert adjusted_rand_score(subjects, samples.groups) > 0.95


def test_tumor_images_with_several_counters_have_no_patients(real_data):
    assert folder_samples(real_data / "brain-tumour-binary", IMAGE_SETTINGS).patients is None


def test_real_tables_keep_their_features_and_patients(real_data):
    for path in sorted((real_data / "tables" / "classification").glob("*.gz")):
        frame = pd.read_csv(path)
        patients = frame.pop("patient") if "patient" in frame else pd.Series(frame.index)
        if not patients.is_unique:
            frame["tube"] = patients + "_v" + patients.groupby(patients).cumcount().astype(str)
        samples = as_samples(frame, "target")
        assert samples.features.shape == frame.drop(columns=["target", "tube"], errors="ignore").shape, path
        assert len(set(samples.groups)) >= 0.85 * patients.nunique(), path
        assert len(set(zip(patients, samples.groups, strict=True))) == patients.nunique(), path
