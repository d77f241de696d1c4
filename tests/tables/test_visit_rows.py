"""Visit rows are reduced to one baseline row per patient; rows with their own outcomes are not."""

import warnings

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from survival_leaks import VISIT_ROWS, is_correct, make_case, make_cohort, make_visits, read_table

from elmtorch.data.tables.visit_rows import find_visit_rows


def reduce_table(table, patient_ids=None):
    labels = table[["time", "event"]].to_numpy(float)
    return find_visit_rows(table.drop(columns=["time", "event"]), labels, patient_ids)


@pytest.mark.parametrize("name", VISIT_ROWS)
def test_each_layout_gives_the_baseline_rows_and_labels(name):
    case = make_case(name, seed=1)
    assert is_correct(read_table(case), case.expected)


def test_start_stop_rows_as_text_with_delayed_entry_and_recurrent_events():
    table = pd.DataFrame(
        [
            ("b", "30", "high", 45, 1),
            ("a", "10", "high", 25, 1),
            ("c", "0", "low", 7, 0),
            ("a", "25", "high", 60, 1),
            ("b", "5", "low", 30, 0),
            ("a", "0", "low", 10, 0),
        ],
        columns=["patient", "start", "dose", "time", "event"],
    )
    visits = reduce_table(table, table.pop("patient"))
    assert visits.rows.tolist() == [2, 4, 5]
    assert visits.labels.tolist() == [[7, 0], [40, 1], [25, 1]]
    assert visits.excluded_columns == ["dose"]
    assert visits.diagnostic.code == "start_stop" and not visits.is_question


@given(st.permutations(range(172)))
def test_stanford_heart_rows_in_any_order_match_a_group_by(order):
    table = pytest.importorskip("lifelines.datasets").load_stanford_heart_transplants().iloc[order]
    visits = reduce_table(table.rename(columns={"stop": "time"}).drop(columns="id"), table.id)
    baseline = table.iloc[visits.rows]
    assert (baseline.start == 0).all()
    np.testing.assert_array_equal(
        visits.labels, table.groupby("id")[["stop", "event"]].max().loc[baseline.id]
    )


def test_age_at_each_visit_orders_the_rows():
    table, _, patient_ids = make_visits(np.random.default_rng(0), "day")
    days = table.pop("a").to_numpy()
    visits = reduce_table(table.assign(age=(table.age + days / 365).round(1)), patient_ids)
    assert visits.diagnostic.column == "age" and not days[visits.rows].any()


def test_visits_of_unknown_order_are_a_question_unless_grouped_by_patient():
    table, expected, patient_ids = make_visits(np.random.default_rng(0), "day")
    visits = reduce_table(table.drop(columns="a"), patient_ids)
    assert visits.is_question and len(visits.rows) == len(expected)
    visits = reduce_table(table.drop(columns="a").sort_index(), np.sort(patient_ids))
    assert not visits.is_question and not table.sort_index().a.iloc[visits.rows].any()


def test_stacked_endpoints_are_a_question_with_a_filter_for_each():
    deaths = make_cohort(np.random.default_rng(0))
    relapses = deaths.assign(time=deaths.time.clip(upper=700), event=deaths.event | (deaths.time > 700))
    table = pd.concat([deaths.assign(endpoint="death"), relapses.assign(endpoint="relapse")])
    visits = reduce_table(table, table.index)
    assert visits.is_question and set(table.endpoint.iloc[visits.rows]) == {"relapse"}
    filters = [resolution.settings["filter"] for resolution in visits.diagnostic.resolutions]
    assert filters == [["endpoint=relapse"], ["endpoint=death"]]


def test_recurrent_event_times_without_a_start_column_give_the_first_event():
    patients = np.arange(30).repeat(np.arange(30) % 4 + 1)
    table = pd.DataFrame({"age": patients + 40})
    table["time"] = table.groupby(patients).cumcount() * 100 + patients + 1
    table["event"] = table.duplicated("age", keep="last")
    assert reduce_table(table, patients).labels.tolist() == [
        [index + 1, index % 4 > 0] for index in range(30)
    ]


def test_complete_spells_that_follow_each_other_are_not_reduced():
    table = pytest.importorskip("lifelines.datasets").load_dd().iloc[:400]
    table = table.rename(columns={"duration": "time", "observed": "event"})
    assert reduce_table(table, table.ctryname) is None


@pytest.mark.parametrize("sort_columns", [["time"], ["event", "age"], ["sex", "event", "time"]])
def test_sorted_or_resampled_patients_are_not_visits(sort_columns):
    table = make_cohort(np.random.default_rng(1))
    table = table.assign(time=np.ceil(table.time / 30)).sort_values(sort_columns)
    assert reduce_table(table) is None
    assert reduce_table(table.sample(frac=1, replace=True, random_state=0)) is None


@given(st.integers(0, 2**32), st.integers(1, 80), st.integers(1, 9), st.integers(0, 3), st.booleans())
def test_any_reduction_has_one_valid_row_per_patient(seed, row_count, level_count, column_count, has_ids):
    rng = np.random.default_rng(seed)
    cells = rng.integers(0, level_count, (row_count, column_count))
    table = pd.DataFrame(cells).mask(rng.random(cells.shape) < 0.1)
    table = table.assign(time=rng.integers(0, level_count, row_count), event=rng.integers(0, 2, row_count))
    patient_ids = rng.integers(0, row_count, row_count) if has_ids else None
    with warnings.catch_warnings(action="error"):
        visits = reduce_table(table, patient_ids)
    if visits is not None:
        assert sorted(patient_ids[visits.rows]) == sorted(set(patient_ids))
        assert (visits.labels >= 0).all()


def test_few_bilateral_cases_with_the_event_on_the_later_row_are_not_reduced():
    table = pd.DataFrame({"size": [3, 4, 5, 2, 6], "time": [10, 40, 25, 70, 30], "event": [0, 1, 0, 1, 1]})
    assert reduce_table(table, np.array([0, 0, 1, 1, 2])) is None
