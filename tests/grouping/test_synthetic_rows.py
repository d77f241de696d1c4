"""Oversampled rows are excluded. Rows that were imputed or filled in time are kept, and grouped."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from sklearn.linear_model import LinearRegression
from sklearn.neighbors import NearestNeighbors

from elmtorch.data.grouping import synthetic_rows
from elmtorch.data.grouping.duplicates import find_duplicates
from elmtorch.data.grouping.synthetic_rows import find_synthetic_rows

REAL_COUNT = 300
SYNTHETIC_COUNT = 150


def make_oversampled_table(seed=0, integer_column_count=0, is_ordered=False):
    """Return ``REAL_COUNT`` rounded rows, followed by SMOTE rows of the first 60."""
    rng = np.random.default_rng(seed)
    values = rng.normal(100, 10, (REAL_COUNT, 10)).round(1)
    values[:, :integer_column_count] = values[:, :integer_column_count].round()
    starts = rng.integers(60, size=SYNTHETIC_COUNT)
    starts = np.sort(starts) if is_ordered else starts
    neighbors = NearestNeighbors(n_neighbors=5).fit(values[:60]).kneighbors()[1]
    ends = neighbors[starts, rng.integers(5, size=SYNTHETIC_COUNT)]
    synthetic = values[starts] + rng.random((SYNTHETIC_COUNT, 1)) * (values[ends] - values[starts])
    synthetic[:, :integer_column_count] = np.trunc(synthetic[:, :integer_column_count])
    return np.concatenate([values, synthetic]).astype(np.float32)


def make_vitals(seed=0, patient_count=20, hour_count=25):
    """Return hourly vitals that follow a random walk, with each row's patient and hour."""
    rng = np.random.default_rng(seed)
    walks = rng.normal(0, 1.5, (patient_count, hour_count, 8)).cumsum(axis=1)
    values = rng.normal(100, 10, (patient_count, 1, 8)) + walks
    patients, hours = np.divmod(np.arange(patient_count * hour_count), hour_count)
    return pd.DataFrame(values.reshape(-1, 8).round(1)), patients, hours


def group_rows(table):
    return find_duplicates(torch.tensor(np.asarray(table), dtype=torch.float32), None).groups


def assert_only_synthetic_rows_are_found(is_synthetic):
    assert not is_synthetic[:REAL_COUNT].any()
    assert is_synthetic[REAL_COUNT:].mean() > 0.9


@settings(max_examples=6)
@given(seed=st.integers(0, 2**32), integer_column_count=st.sampled_from([0, 8]), is_ordered=st.booleans())
def test_smote_rows_are_synthetic(seed, integer_column_count, is_ordered):
    values = make_oversampled_table(seed, integer_column_count, is_ordered)
    assert_only_synthetic_rows_are_found(find_synthetic_rows(values))


def test_row_numbers_do_not_hide_smote_rows():
    values = make_oversampled_table()
    row_numbers = np.arange(len(values))
    assert_only_synthetic_rows_are_found(find_synthetic_rows(values, row_numbers))
    assert_only_synthetic_rows_are_found(find_synthetic_rows(np.column_stack([row_numbers, values])))


def test_category_codes_that_were_not_interpolated_do_not_hide_smote_rows():
    values = make_oversampled_table()
    codes = np.random.default_rng(1).integers(5, size=(len(values), 3))
    assert_only_synthetic_rows_are_found(find_synthetic_rows(np.column_stack([codes, values])))


@pytest.mark.parametrize("missing_id", ["", None])
def test_only_rows_without_a_patient_can_be_synthetic(missing_id):
    values = make_oversampled_table()
    patient_ids = np.array([f"P{row // 3}" for row in range(len(values))], dtype=object)
    patient_ids[-1] = "single visit"
    assert not find_synthetic_rows(values, patient_ids).any()
    patient_ids[REAL_COUNT:] = missing_id
    assert_only_synthetic_rows_are_found(find_synthetic_rows(values, patient_ids))


def test_mean_imputed_rows_stay_in_an_oversampled_table():
    values = make_oversampled_table()
    values[100:200, 3] = values[:100, 3].mean()
    assert_only_synthetic_rows_are_found(find_synthetic_rows(values))


def test_smote_rows_are_found_across_blocks(monkeypatch):
    monkeypatch.setattr(synthetic_rows, "BLOCK_SIZE", 256)
    assert_only_synthetic_rows_are_found(find_synthetic_rows(make_oversampled_table().round(2)))


@pytest.mark.parametrize("method", ["mean", "regression"])
def test_imputed_panel_is_not_synthetic(method):
    rng = np.random.default_rng(0)
    values = (100 + rng.normal(size=(300, 8)) @ rng.normal(0, 4, (8, 8))).round(1)
    regression = LinearRegression().fit(values[100:, :2], values[100:, 2:])
    values[:100, 2:] = values[100:, 2:].mean(0) if method == "mean" else regression.predict(values[:100, :2])
    assert not find_synthetic_rows(values.astype(np.float32)).any()


@pytest.mark.parametrize(
    ("method", "gaps", "order"),
    [
        ("interpolate", "regular", "patient"),
        ("interpolate", "regular", "hour"),
        ("interpolate", "regular", "random"),
        ("interpolate by time", "rows", "patient"),
        ("interpolate", "cells", "patient"),
        ("carry forward", "rows", "patient"),
        ("carry forward", "cells", "patient"),
    ],
)
def test_filled_time_series_is_kept_and_grouped_by_patient(method, gaps, order):
    rng = np.random.default_rng(1)
    table, patients, hours = make_vitals()
    is_missing = {
        "regular": (hours % 4 > 0)[:, None],
        "rows": rng.random((len(table), 1)) < 0.5,
        "cells": rng.random(table.shape) < 0.5,
    }[gaps]
    table = table.mask(np.broadcast_to(is_missing & (hours % 24 > 0)[:, None], table.shape))
    if method == "interpolate by time":
        table.index = rng.uniform(0.2, 2, len(table)).cumsum()
    table = table.ffill() if method == "carry forward" else table.interpolate("index")
    sort_keys = {"patient": patients, "hour": hours, "random": rng.random(len(table))}[order]
    rows = np.argsort(sort_keys, kind="stable")
    values = table.to_numpy(np.float32)[rows]
    assert not find_synthetic_rows(values).any()
    groups = group_rows(values)
    assert len(set(zip(patients[rows], groups, strict=True))) <= 21
    assert len(set(groups)) >= 14


def test_interpolation_across_patients_forms_no_large_group():
    table, patients, hours = make_vitals(patient_count=40, hour_count=24)
    table[hours % 4 > 0] = np.nan
    groups = group_rows(table.interpolate())
    assert np.bincount(groups).max() < 0.06 * len(table)
    is_own_measurement = hours <= 20
    assert len(set(zip(patients[is_own_measurement], groups[is_own_measurement], strict=True))) == 40


def test_forward_fill_of_unrelated_patients_links_only_the_filled_rows():
    table = pd.DataFrame(np.random.default_rng(0).normal(100, 10, (400, 10)).round(1))
    table.iloc[1::4, 2:] = np.nan
    groups = group_rows(table.ffill())
    assert (groups[::4] == groups[1::4]).all() and len(set(groups)) >= 295


def test_table_sorted_by_site_is_not_a_time_series():
    rng = np.random.default_rng(0)
    site_attributes = rng.normal(size=(10, 5)).repeat(40, axis=0)
    assert len(set(group_rows(np.column_stack([site_attributes, rng.normal(size=(400, 6))]).round(2)))) == 400


@pytest.mark.filterwarnings("error::RuntimeWarning")
@given(
    arrays(
        np.float32,
        st.tuples(st.integers(1, 60), st.integers(1, 5)),
        elements=st.just(np.nan) | st.floats(-(2.0**40), 2.0**40, width=32),
    )
)
def test_any_finite_table_gives_one_result_for_each_row(values):
    duplicates = find_duplicates(torch.from_numpy(values), None)
    assert find_synthetic_rows(values).shape == duplicates.groups.shape == (len(values),)
    assert len(set(zip(duplicates.copies, duplicates.groups, strict=True))) == len(set(duplicates.copies))
