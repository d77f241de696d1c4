"""SPSS, Stata and SAS files: raw codes, value labels and date formats."""

import numpy as np
import pandas as pd
import pyreadstat
import pytest

from elmtorch.data.tables.readers import read_table
from elmtorch.data.tables.value_labels import apply_value_labels, infer_labelled_column
from elmtorch.dictionary import FileFormat

AGES = list(range(18, 86))
CASES = {
    "categories": ([1, 2], {1: "Male", 2: "Female"}, "categorical", []),
    "one observed category": ([1], {1: "Male", 2: "Female"}, "categorical", []),
    "stray code": ([1, 2] * 9 + [7], {1: "Male", 2: "Female"}, "categorical", []),
    "empty label": ([1, 2, 3], {1: "Never", 2: "", 3: "Current"}, "categorical", []),
    "numbered sites": (range(1, 21), {n: f"Site {n}" for n in range(1, 21)}, "categorical", []),
    "numbered labels": ([1, 2, 3], {1: "1. Low", 2: "2. Middle", 3: "3. High"}, "categorical", []),
    "bands": ([1, 2, 3], {1: "18-39", 2: "40-64", 3: "65-90"}, "categorical", []),
    "doses": ([1, 2, 3], {1: "5 mg", 2: "10 mg", 3: "50 mg"}, "categorical", []),
    "refused answer": (
        [1, 2, 9],
        {1: "Yes", 2: "No", 8: "Don't know", 9: "Refused"},
        "categorical",
        ["8", "9"],
    ),
    "refused treatment": ([1, 2, 3], {1: "Given", 2: "Withheld", 3: "Refused"}, "categorical", []),
    "every age labelled": (AGES, {n: f"{n}" for n in range(90)} | {0: "Under 1", 85: "85+"}, "numeric", []),
    "ages with a prefix": (AGES, {n: f"Age {n}" for n in AGES}, "numeric", []),
    "recoded ages": (range(1, 41), {n: f"{n + 17} years" for n in range(1, 41)}, "numeric", []),
    "refused age in range": (AGES, {77: "Refused", 99: "Don't know"}, "numeric", ["77", "99"]),
    "foreign labels": (
        [*AGES, 999, -1],
        {999: "Verweigert", -1: "Trifft nicht zu"},
        "numeric",
        ["-1", "999"],
    ),
    "negative code below counts": (range(-1, 9), {-1: "Sans objet"}, "numeric", ["-1"]),
    "top code": ([*AGES, 99], {99: "99 or older"}, "numeric", []),
    "top code without a number": ([*AGES, 90], {90: "Top-coded"}, "numeric", []),
    "anchors": (range(10), {0: "None", 9: "Worst"}, "numeric", []),
    "anchor beyond the data": ([*range(60), 100], {0: "None", 100: "Worst"}, "numeric", []),
    "no response as an anchor": (range(1, 7), {1: "No response", 6: "Obeys commands"}, "numeric", []),
    "bipolar anchors": (range(-3, 4), {-3: "Worse", 0: "Same", 3: "Better"}, "numeric", []),
    "anchors and a code": ([1, 2, 3, 4, 5, 9], {1: "Agree", 5: "Disagree", 9: "k. A."}, "numeric", ["9"]),
    "labelled zero": ([0] * 90 + [20, 25, 30], {0: "None"}, "numeric", []),
}


@pytest.mark.parametrize("case", CASES)
def test_type_and_missing_codes(case):
    values, labels, column_type, missing_codes = CASES[case]
    labels = {str(code): label for code, label in labels.items()}
    assert infer_labelled_column(pd.Series(values, dtype=float), labels) == (column_type, missing_codes, None)


def test_far_labelled_value_is_a_question():
    question = infer_labelled_column(pd.Series([*AGES, 555], name="age"), {"555": "Never smoked"}).question
    assert [resolution.settings for resolution in question.resolutions] == [
        {"missing": ["age=555"]},
        {"keep": ["age"]},
    ]


def test_reader_returns_codes_and_labels(tmp_path):
    frame = pd.DataFrame({"sex": [1.0, 2.0, 3.0], "smoker": ["y", "n", ""]})
    labels = {"sex": {1: "Male", 2: "Female", 3: ""}, "smoker": {"y": "Current", "n": "Never"}}
    pyreadstat.write_sav(frame, tmp_path / "a.sav", variable_value_labels=labels)
    table = read_table(tmp_path / "a.sav", FileFormat())
    assert table.frame.to_dict("list") == frame.to_dict("list")
    assert apply_value_labels(table.frame.sex, table.value_labels["sex"]).tolist() == ["Male", "Female", "3"]
    assert infer_labelled_column(table.frame.smoker, table.value_labels["smoker"]) == (
        "categorical",
        [],
        None,
    )


@pytest.mark.parametrize(
    ("suffix", "display_format", "offset", "expected"),
    [
        ("sav", "ADATE10", 13_855_104_000, "2021-11-01"),
        ("sav", "MOYR8", 13_855_104_000, "2021-11-01"),
        ("dta", "%tdCCYY-NN-DD", 22_585, "2021-11-01"),
        ("dta", "%tc", 22_585 * 86_400_000 + 3_600_000, "2021-11-01T01"),
        ("dta", "%tm", 61 * 12 + 10, "2021-11"),
        ("xpt", "DATE9.", 22_585, "2021-11-01"),
        ("xpt", "MONYY7.", 22_585, "2021-11-01"),
        ("xpt", "E8601DT19.", 22_585 * 86_400 + 3600, "2021-11-01T01"),
    ],
)
def test_date_formats_are_converted_and_out_of_range_dates_are_missing(
    tmp_path, suffix, display_format, offset, expected
):
    write = {"sav": pyreadstat.write_sav, "dta": pyreadstat.write_dta, "xpt": pyreadstat.write_xport}[suffix]
    frame = pd.DataFrame({"seen": [offset, 1e30, np.nan], "age": 50.0})
    write(frame, tmp_path / f"a.{suffix}", variable_format={"seen": display_format})
    table = read_table(tmp_path / f"a.{suffix}", FileFormat())
    expected = np.datetime64(expected)
    assert table.frame.seen.to_numpy()[0].astype(expected.dtype) == expected
    assert table.frame.seen.isna().tolist() == [False, True, True]
    assert table.notes[0].endswith("in row 2.") and table.frame.age.tolist() == [50] * 3


def test_time_format_becomes_a_time_of_day(tmp_path):
    pyreadstat.write_sav(pd.DataFrame({"t": [52_205.0]}), tmp_path / "a.sav", variable_format={"t": "TIME8"})
    assert read_table(tmp_path / "a.sav", FileFormat()).frame.t.tolist() == ["14:30:05"]
