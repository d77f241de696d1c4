"""Published train, validation and test assignments, in tables."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import elmtorch
from elmtorch import InputError
from elmtorch.data import Source, as_samples
from elmtorch.data.diagnostics import AmbiguousDataError
from elmtorch.data.dictionary_file import format_dictionary_file
from elmtorch.data.subsets import Subset, assign_subsets, parse_file_subset, parse_subset
from elmtorch.evaluation.protocol import count_excluded_samples, describe_protocol
from elmtorch.lightning import FoldDataModule
from elmtorch.splits import Splitting

SUBSETS = ["Training"] * 24 + ["val"] * 6 + ["TEST"] * 10


def get_split_indices(samples):
    return [(split.train.tolist(), split.test.tolist()) for split in samples.splits(Splitting())]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("train_val", Subset.TRAIN),
        ("seg_train", Subset.TRAIN),
        ("Validation set", Subset.VALIDATION),
        ("hold-out", Subset.TEST),
        ("testis", None),
        ("valve", None),
    ],
)
def test_subset_names_are_parsed(name, expected):
    assert parse_subset(name) == expected
    assert parse_file_subset(f"ISIC_{name}_GroundTruth.csv") == expected


@pytest.mark.parametrize("name", ["split", "Usage"])
def test_split_column_replaces_the_folds_and_is_neither_feature_nor_target(load_table, clinic, name):
    samples = load_table(clinic.rename(columns={"diagnosis": "histology"}).assign(**{name: SUBSETS}))
    assert get_split_indices(samples) == [(list(range(24)), list(range(30, 40)))]
    assert name not in samples.schema.sources
    assert samples.schema.classes == ["benign", "malignant"]


@pytest.mark.parametrize(
    "columns",
    [
        {"is_test": [False] * 30 + [True] * 10},
        {"split": ["train_2019"] * 30 + ["test_internal", "test2"] * 5},
    ],
)
def test_test_rows_are_found_without_a_setting(load_table, clinic, columns):
    samples = load_table(clinic.assign(**columns))
    assert get_split_indices(samples) == [(list(range(30)), list(range(30, 40)))]


def test_split_column_of_unknown_codes_raises_a_question(load_table, clinic):
    table = clinic.assign(split=["TR"] * 30 + ["TS"] * 10)
    with pytest.raises(AmbiguousDataError, match="'TR', 'TS' name no subset"):
        load_table(table)
    assert "split" not in load_table(table, split="none").schema.sources


def test_study_scores_only_the_test_rows(clinic):
    results = elmtorch.cross_validate(clinic, split=SUBSETS, model={"hidden": 5})
    assert [split.test.tolist() for split in results.splits] == [list(range(30, 40))]
    assert "published split" in describe_protocol(results)
    assert count_excluded_samples(results) == {"In the published validation subset": 6}


@pytest.mark.parametrize(("val_share", "expected_counts"), [(None, [24, 6, 10]), (0, [30, 0, 10])])
def test_fit_validates_on_the_validation_rows(clinic, val_share, expected_counts):
    module = FoldDataModule(clinic.assign(split=SUBSETS), val_share=val_share)
    module.split_samples()
    indices = [module.train_indices, module.validation_indices, module.test_indices]
    assert list(map(len, indices)) == expected_counts
    assert np.concatenate(indices).tolist() == list(range(40))


def test_split_none_pools_the_rows_also_through_a_dictionary_file(load_table, write_file, clinic):
    samples = load_table(clinic.assign(split=SUBSETS), split="none")
    text = format_dictionary_file(samples.schema.dictionary, Source(split="none"))
    reloaded = load_table(clinic.assign(split=SUBSETS), dictionary=str(write_file(text, "data.yaml")))
    assert len(get_split_indices(samples)) == len(get_split_indices(reloaded)) == 25
    assert "split" not in samples.schema.sources


def test_declared_indicator_column_is_a_split(load_table, clinic):
    samples = load_table(clinic.assign(is_train=[1] * 30 + [0] * 10), split="is_train")
    assert get_split_indices(samples) == [(list(range(30)), list(range(30, 40)))]
    with pytest.raises(InputError, match="must hold train, validation and test"):
        load_table(clinic, split="site")


@pytest.mark.parametrize("training_name", ["development", ""])
def test_rows_that_are_not_held_out_are_for_training(load_table, clinic, training_name):
    samples = load_table(clinic.assign(subset=[training_name] * 30 + ["validation"] * 10))
    assert get_split_indices(samples) == [(list(range(30)), list(range(30, 40)))]


def test_study_phases_are_not_a_split(load_table, clinic):
    samples = load_table(clinic.assign(arm=["strength training", "stress test"] * 20))
    assert samples.test_folder is None
    assert "arm" in samples.schema.sources


@pytest.mark.parametrize(
    "columns",
    [{"split": [*SUBSETS[:-3], "rejected", "rejected", "pilot"]}, {"a": SUBSETS, "b": SUBSETS[::-1]}],
)
def test_every_resolution_closes_a_question_about_the_split(load_table, clinic, columns):
    with pytest.raises(AmbiguousDataError) as error:
        load_table(clinic.assign(**columns))
    (question,) = error.value.questions
    for resolution in question.resolutions:
        samples = load_table(clinic.assign(**columns), **resolution.settings)
        assert samples.has_fixed_split == (resolution.settings != {"split": "none"})
        assert not set(columns) & set(samples.schema.sources)


SAMPLES = as_samples(pd.DataFrame({"x": np.linspace(0.1, 0.9, 12), "label": ["a", "b"] * 6}))


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.integers(0, 8), st.integers(0, 2)), min_size=12, max_size=12))
def test_test_subset_stays_whole_and_shares_no_group_with_another_subset(pairs):
    groups, subsets = np.array(pairs).T
    assume(Subset.TRAIN in subsets and subsets.any())
    samples = assign_subsets(replace(SAMPLES, groups=groups), subsets, is_fixed=True)
    is_test = subsets == subsets.max()
    assert samples.test_folder.tolist() == is_test.tolist()
    if samples.validation_mask is not None:
        assert not set(groups[samples.validation_mask]) & set(groups[~samples.validation_mask])
        assert set(subsets[samples.validation_mask]) == {Subset.VALIDATION}


@pytest.fixture
def leaking_table(clinic):
    """Two test rows have the patients of training row 0 and validation row 24."""
    patients = [f"P{number}" for number in [*range(38), 24, 0]]
    return clinic.select_dtypes("float").assign(patient=patients, split=SUBSETS, label=["a", "b"] * 20)


def test_study_excludes_and_counts_the_other_rows_of_test_patients(leaking_table):
    results = elmtorch.cross_validate(leaking_table, model={"hidden": 5})
    assert get_split_indices(results.samples) == [(list(range(1, 24)), list(range(30, 40)))]
    assert list(count_excluded_samples(results).values()) == [5, 2]
    assert "2 sample(s) outside its test subset" in results.samples.warnings[-1]


def test_fit_excludes_the_other_rows_of_test_patients(leaking_table):
    module = FoldDataModule(leaking_table)
    module.split_samples()
    assert module.train_indices.tolist() == list(range(1, 24))
    assert module.validation_indices.tolist() == list(range(25, 30))
    assert module.test_indices.tolist() == list(range(30, 40))


def test_split_without_a_separate_training_patient_is_an_error():
    samples = assign_subsets(replace(SAMPLES, groups=np.arange(12) % 6), [0] * 6 + [2] * 6, is_fixed=True)
    with pytest.raises(InputError, match="Every training sample"):
        samples.splits(Splitting())
