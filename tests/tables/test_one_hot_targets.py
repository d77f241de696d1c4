"""Targets that have one column for each class."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from elmtorch.data.diagnostics import AmbiguousDataError
from elmtorch.data.tables.one_hot import iterate_one_hot_blocks

CLASSES = ["MEL", "NV", "VASC"]
LABELS = np.random.default_rng(1).integers(3, size=40)


def encode_one_hot(labels, names=CLASSES, marks=(1, 0)):
    return {name: np.where(labels == index, *marks) for index, name in enumerate(names)}


@pytest.mark.parametrize("marks", [(1.0, 0.0), ("X", "")])
def test_final_one_hot_columns_are_one_target_and_an_unmarked_row_has_no_label(load_table, clinic, marks):
    frame = clinic.drop(columns="diagnosis").assign(**encode_one_hot(LABELS, [*CLASSES, "UNK"], marks))
    frame.loc[0, CLASSES[LABELS[0]]] = None
    samples = load_table(frame)
    assert samples.schema.classes == CLASSES
    assert samples.labels.tolist() == LABELS[1:].tolist()
    assert samples.excluded_row_counts["No label"] == 1
    assert "smoker" in samples.schema.sources
    assert load_table(frame[20:], like=samples.schema).labels.tolist() == LABELS[20:].tolist()


def test_other_classes_of_a_single_target_are_not_features(load_table, clinic):
    samples = load_table(clinic.assign(**encode_one_hot(LABELS)), target="NV")
    assert samples.labels.tolist() == (LABELS == 1).tolist()
    assert not set(CLASSES) & set(samples.schema.sources)


def test_dummy_variables_are_not_taken_for_the_target(load_table, clinic):
    frame = clinic.assign(**encode_one_hot(LABELS[::-1], "abc"), **encode_one_hot(LABELS, "def"))
    assert load_table(frame).schema.classes == ["benign", "malignant"]
    with pytest.raises(AmbiguousDataError, match="several variables are one-hot"):
        load_table(frame.rename(columns={"diagnosis": "histology"}))


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.lists(st.integers(0, 4), min_size=2, max_size=20).filter(lambda labels: len(set(labels)) > 1))
def test_block_is_found_beside_another_indicator_unless_a_row_has_two_marks(labels):
    frame = pd.DataFrame({"other": 1} | encode_one_hot(np.array(labels), "abcde"))
    expected = ["abcde"[label] for label in sorted(set(labels))]
    assert list(iterate_one_hot_blocks(frame, list(frame), [6])) == [expected]
    frame.loc[0, expected] = 1
    assert not list(iterate_one_hot_blocks(frame, list(frame), [6]))
