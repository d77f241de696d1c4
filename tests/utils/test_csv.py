import csv

import pytest

from elmtorch.utils.csv import write_csv


def round_trip_cell(directory, value):
    """Write ``value`` as a column name and as a cell, and return the text that both are read as."""
    path = directory / "table.csv"
    write_csv(path, [value, "other"], [[value, 1]])
    with path.open(encoding="utf-8", newline="") as file:
        header, row = csv.reader(file)
    assert header[0] == row[0]
    return row[0]


@pytest.mark.parametrize("text", ["=1+1", "@SUM(A1)", "-ve", "+1+A1", " =A1", "\t=A1", "-1-1"])
def test_write_csv_escapes_formulas(tmp_path, text):
    assert round_trip_cell(tmp_path, text) == f"'{text}"


@pytest.mark.parametrize("text", ["-1", "+1", "-0.5", "-1e-3", "+", "--", "HER2+", 'a, "b"\nc', "bénin 良性"])
def test_write_csv_preserves_other_text(tmp_path, text):
    assert round_trip_cell(tmp_path, text) == text


def test_write_csv_preserves_float_precision(tmp_path):
    assert float(round_trip_cell(tmp_path, -1 / 3)) == -1 / 3


@pytest.mark.parametrize("value", [float("nan"), None])
def test_write_csv_leaves_missing_values_empty(tmp_path, value):
    assert round_trip_cell(tmp_path, value) == ""
