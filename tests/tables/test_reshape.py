"""The filter, join and transpose options, and comment rows above a header."""

import operator

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from elmtorch import InputError
from elmtorch.data import Source, as_samples, load_samples
from elmtorch.data.diagnostics import AmbiguousDataError
from elmtorch.data.tables.readers import read_dataframe, read_table
from elmtorch.data.tables.reshape import apply_table_options, filter_rows, join_tables
from elmtorch.dictionary import FileFormat

COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
MATRIX = "TP53\t1.5\t2.5\t3.5\nEGFR\t4\tNA\t6\nTotal\t7\t8\t9\n"


def make_table(name="main.csv", **columns):
    return read_dataframe(pd.DataFrame(columns), name)


@pytest.fixture
def cohort():
    table = make_table(
        site=["Zürich", " zurich", "Bern", "St Gallen, east", None],
        age=["17", "18", "65,5", "999", ""],
        smoker=[1.0, 2.0, 1.0, 9.0, 2.0],
        seen=["31/12/2019", "01/01/2020 14:00", "02/01/2020", "31/12/9999", "13/02/2020"],
        **{"bmi>30": [True, False, True, False, False]},
    )
    table.value_labels["smoker"] = {"1": "Current", "2": "Never", "9": "Refused"}
    return table


@pytest.mark.parametrize(
    ("conditions", "expected_rows"),
    [
        (["Site = ZURICH"], [1, 2]),
        (["site!=zurich"], [3, 4, 5]),
        (["site=Bern,Zurich"], [1, 2, 3]),
        (["site=Bern", "Zurich"], [1, 2, 3]),
        (["site=St Gallen, east"], [4]),
        (["site==St Gallen, east|Bern"], [3, 4]),
        (["site="], [5]),
        (["site!=NA", "age>=18"], [2, 3]),
        (["age=65.50"], [3]),
        (["smoker=current"], [1, 3]),
        (["smoker=2"], [2, 5]),
        (["smoker>1"], [2, 5]),
        (["seen<=2020-01-01"], [1, 2]),
        (["seen>2020-01-01"], [3, 5]),
        (["seen=2020-01-01"], [2]),
        (["bmi>30=yes"], [1, 3]),
    ],
)
def test_filter_selects_and_counts_rows(cohort, conditions, expected_rows):
    table = filter_rows(cohort, conditions, Source(missing=["age=999"]))
    assert table.row_numbers.tolist() == (table.frame.index + 1).tolist() == expected_rows
    assert sum(table.excluded_row_counts.values()) == 5 - len(expected_rows)
    assert len(table.notes) == len(table.excluded_row_counts) and not cohort.notes


@pytest.mark.parametrize(
    ("conditions", "message"),
    [
        (["site"], "takes COLUMN=VALUE"),
        (["sight=Bern"], "no column 'sight'"),
        (["site=Bern,Basel"], "has 'Basel'.*values are: Bern"),
        (["site!=Basel"], "has 'Basel'"),
        (["age<0"], "no row of main.csv matches"),
        (["site=Bern", "site=Zurich"], "meets the earlier conditions"),
        (["age>old"], "needs a number"),
        (["site>3"], "'Zürich' in row 0"),
        (["seen>2020-13-01"], "valid dates"),
    ],
)
def test_invalid_filter_raises(cohort, conditions, message):
    with pytest.raises(InputError, match=message):
        filter_rows(cohort, conditions)


@settings(max_examples=15, derandomize=True, deadline=None)
@given(
    st.lists(st.integers(-9, 9) | st.none(), max_size=8),
    st.sampled_from(list(COMPARISONS)),
    st.integers(-9, 9),
)
def test_comparison_matches_pandas(values, symbol, bound):
    frame = pd.DataFrame({"x": pd.Series([*values, -10, 10], dtype=float), "y": 1})
    table = filter_rows(read_dataframe(frame), [f"x{symbol}{bound}"])
    pd.testing.assert_frame_equal(table.frame, frame[COMPARISONS[symbol](frame.x, bound)])


@settings(max_examples=10, derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 11), max_size=6), st.permutations(range(10)))
def test_join_matches_pandas_merge(extra_ids, right_ids):
    left = pd.DataFrame({"who": [*range(10), *extra_ids], "age": 50})
    right = pd.DataFrame({"who": right_ids, "marker": np.arange(10) + 0.5})
    table = make_table(who=left.who.map("P-{:03}".format), age=left.age)
    joined = join_tables(table, make_table(marker=right.marker, label=right.who.map("p{}".format)))
    np.testing.assert_array_equal(joined.frame.marker, left.merge(right, how="left").marker)
    assert list(joined.frame) == ["who", "age", "marker"]
    assert bool(joined.warnings) == (left.who.max() > 9)


def test_join_ignores_row_indices_and_measurements_that_overlap_ids():
    left = make_table(index=range(1, 7), visits=[6, 5, 4, 3, 2, 1], patient_id=[1, 2, 3, 4, 5, 9])
    right = make_table("labs.csv", index=range(1, 7), subject=[2, 1, 3, 6, 5, 4], crp=list("abcdef"))
    joined = join_tables(left, right)
    assert joined.frame.crp.fillna("").tolist() == ["b", "a", "c", "f", "e", ""]
    assert "'patient_id' '9'" in joined.warnings[0] and "'subject' '6'" in joined.warnings[1]


def test_join_extends_a_repeated_id_with_the_visit():
    left = make_table(id=list("AABB"), visit=[1, 2, 1, 2])
    right = make_table(visit=[2, 2, 1, 1], id=list("ABAB"), crp=[0.5, 1.5, 2.5, 3.5])
    assert join_tables(left, right).frame.crp.tolist() == [2.5, 0.5, 3.5, 1.5]


def test_join_is_not_misled_by_each_tables_own_counter():
    left = make_table(record_id=[1, 2, 3, 4], patient_id=[2, 2, 1, 1], visit=[1, 2, 1, 2])
    patients = make_table(patient_id=[1, 2, 3], age=[30, 40, 50])
    assert join_tables(left, patients).frame.age.tolist() == [40, 40, 30, 30]
    visits = make_table(record_id=[1, 2, 3, 4], patient_id=[1, 1, 2, 2], visit=[1, 2, 1, 2], crp=list("abcd"))
    assert join_tables(left, visits).frame.crp.tolist() == list("cdab")


def test_join_resolves_name_clashes_and_exact_duplicates():
    left = make_table(id=list("ABC"), sex=list("FMF"), stage=[1, 2, 2])
    right = make_table("labs.sav", id=list("CBAA"), Sex=list("fmff"), stage=[3, 3, 1, 1])
    right.value_labels["stage"] = {"1": "early"}
    joined = join_tables(left, right)
    assert joined.frame.to_dict("list") == left.frame.to_dict("list") | {"stage (labs)": [1, 3, 3]}
    assert joined.value_labels == {"stage (labs)": {"1": "early"}} and "stage (labs)" in joined.warnings[0]


def test_conflicting_keys_are_a_question_that_each_answer_closes():
    left = make_table(donor=["K1", "K2", "K3"], recipient=["K2", "K3", "K1"])
    right = make_table(person=["K1", "K2", "K3"], age=[10, 20, 30])
    with pytest.raises(AmbiguousDataError) as error:
        join_tables(left, right)
    keys = [resolution.settings["join_key"] for resolution in error.value.questions[0].resolutions]
    assert [join_tables(left, right, key).frame.age.tolist() for key in keys] == [[10, 20, 30], [20, 30, 10]]


@pytest.mark.parametrize(
    ("right_ids", "key_names", "message"),
    [
        (list("ABA"), [], "several different rows for one ID: 'id' 'A'"),
        (list("XYZ"), [], "no column of main.csv shares"),
        (list("XYZ"), ["id"], "no ID of main.csv occurs"),
    ],
)
def test_invalid_join_raises(right_ids, key_names, message):
    with pytest.raises(InputError, match=message):
        join_tables(make_table(id=list("ABC")), make_table(id=right_ids, crp=[1, 2, 3]), key_names)


@pytest.mark.parametrize(
    "text",
    [
        "gene\tS1\tS2\tS3\n" + MATRIX,
        "S1\tS2\tS3\n" + MATRIX,
        "Expression\n\n\tS1\tS2\tS3\n" + MATRIX,
        "# comment\n#gene\tS1\tS2\tS3\n" + MATRIX,
        '!Series_title\t"A study"\n' * 120
        + '!Sample_title\t"a"\t"b"\t"c"\n!series_matrix_table_begin\n"ID_REF"\t"S1"\t"S2"\t"S3"\n'
        + MATRIX
        + "!series_matrix_table_end\n",
        "Hugo_Symbol\tEntrez_Gene_Id\tS1\tS2\tS3\tDescription\nTP53\t7157\t1.5\t2.5\t3.5\ta\n"
        "EGFR\t1956\t4\t\t6\tb\nTotal\t0\t7\t8\t9\tc\n",
    ],
    ids=["plain", "R", "title", "comments", "GEO", "annotations"],
)
def test_matrix_is_transposed(tmp_path, text):
    (tmp_path / "a.txt").write_text(text)
    frame = read_table(tmp_path / "a.txt", FileFormat(transpose=True)).frame.set_index("sample_id")
    assert list(frame) == ["TP53", "EGFR", "Total"] and list(frame.index) == ["S1", "S2", "S3"]
    np.testing.assert_array_equal(frame, [[1.5, 4, 7], [2.5, np.nan, 8], [3.5, 6, 9]])


def test_transposition_keeps_label_rows_and_repeated_genes(tmp_path):
    (tmp_path / "a.csv").write_text("id,S1,S2\nclass,ill,well\nA1,1,2\na1,3,4\n,5,6\n")
    table = read_table(tmp_path / "a.csv", FileFormat(transpose=True))
    assert table.frame.iloc[1].to_dict() == {
        "sample_id": "S2",
        "class": "well",
        "A1": 2,
        "a1 (2)": 4,
        "unnamed": 6,
    }
    assert "numbered in file order" in table.notes[-1]


def test_stored_transposition_applies_only_to_a_matrix(tmp_path):
    (tmp_path / "matrix.csv").write_text("gene,S9\nA,1\nB,2\n")
    (tmp_path / "rows.csv").write_text("A,B\n1,2\n")
    for name in "matrix.csv", "rows.csv":
        table = read_table(tmp_path / name, FileFormat(), FileFormat(transpose=True), ["A", "B"])
        assert table.frame[["A", "B"]].astype(float).to_numpy().tolist() == [[1, 2]]


def test_dataframe_is_transposed_once():
    frame = pd.DataFrame({"S1": [1.0, 2.0], "S2": [3.0, 4.0]}, index=["A", "B"])
    table = apply_table_options(read_dataframe(frame), Source(transpose=True))
    assert table.frame.to_dict("list") == {"sample_id": ["S1", "S2"], "A": [1, 3], "B": [2, 4]}
    assert apply_table_options(table, Source(transpose=True)) is table


def test_filter_keeps_sample_ids_and_separate_labels_aligned(load_table, clinic):
    frame = clinic[["age", "crp"]]
    is_selected = frame.age >= 50
    from_file = load_table(clinic[["age", "crp", "diagnosis"]], filter=["age>=50"])
    from_memory = as_samples(frame, clinic.diagnosis, filter=["age>=50"])
    assert from_file.ids == [str(index + 1) for index in frame.index[is_selected]]
    for samples in from_file, from_memory:
        np.testing.assert_array_equal(samples.features, frame[is_selected])
        assert samples.labels.tolist() == (clinic.diagnosis[is_selected] == "malignant").tolist()
        assert sum(samples.excluded_row_counts.values()) == (~is_selected).sum()


@pytest.mark.parametrize("is_matrix_first", [True, False])
def test_expression_matrix_is_joined_to_clinical_data_and_filtered(tmp_path, is_matrix_first):
    sample_ids = [f"TCGA-A1-{number:04}" for number in range(12)]
    values = np.random.default_rng(0).normal(size=(12, 30)).round(4)
    matrix = pd.DataFrame(
        values.T, [f"G{n}" for n in range(30)], [name.replace("-", ".") for name in sample_ids]
    )
    matrix.to_csv(tmp_path / "matrix.csv")
    clinical = pd.DataFrame(
        {"patient_id": sample_ids, "cohort": list("AAB") * 4, "response": ["yes", "no"] * 6}
    )
    clinical.to_csv(tmp_path / "clinical.csv", index=False)
    paths = [str(tmp_path / name) for name in ("matrix.csv", "clinical.csv")][:: 1 if is_matrix_first else -1]
    source = Source(
        path=paths[0], join=paths[1], transpose=is_matrix_first, target="response", filter=["cohort=A"]
    )
    samples = load_samples(source)
    is_selected = clinical.cohort == "A"
    np.testing.assert_array_equal(samples.features, values[is_selected])
    assert samples.labels.tolist() == (clinical.response[is_selected] == "yes").tolist()


@pytest.mark.parametrize(
    ("head", "first_name"),
    [
        ("#Identifier,Age,Status\n#STRING,NUMBER,STRING\n#1,1,1\nCODE,AGE,OS\n", "CODE"),
        ("# a note, with; delimiters\n" * 150 + "CODE,AGE,OS\n", "CODE"),
        ("# a note\n" * 150 + "#CODE,AGE,OS\n", "#CODE"),
        ("#,AGE,OS\n,years,\n", "#"),
    ],
    ids=["cBioPortal", "long comment", "commented header", "number sign"],
)
def test_comment_rows_are_skipped_without_losing_data(tmp_path, head, first_name):
    for prefix in "P", "#":
        (tmp_path / "a.csv").write_text(head + f"{prefix}1,61,dead\n{prefix}2,45,alive\n{prefix}3,52,dead\n")
        frame = read_table(tmp_path / "a.csv", FileFormat()).frame
        assert list(frame) == [first_name, "AGE", "OS"] and frame.AGE.tolist() == ["61", "45", "52"]
