"""Detection of distribution shift between the training rows and new rows."""

import json
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import elmtorch
from elmtorch import ELMClassifier, Recipe, io
from elmtorch.io.export import format_metadata
from elmtorch.outcomes import Classes
from elmtorch.predictor import Predictor
from elmtorch.rows import Rows
from elmtorch.schema import Column, Schema
from elmtorch.shift import ShiftError, check_features, fit_profile
from elmtorch.shift.fitting import compute_quantiles
from elmtorch.training import fit_stream

OUTCOME = Classes(classes=["0", "1"], positive=1)


def make_cohort(row_count, seed):
    """Return features and labels, with numeric codes, a rare category and a column that men lack."""
    rng = np.random.default_rng(seed)
    is_case = rng.random(row_count) < 0.1
    sex = rng.integers(1, 3, row_count)
    columns = {
        "age": rng.integers(30, 71, row_count),
        "sex": sex,
        "glucose": rng.normal(115, 22, row_count),
        "marker": rng.lognormal(3 * is_case, 0.3),
        "pregnancies": np.where(sex == 2, rng.integers(0, 4, row_count), np.nan),
        "stroke": (rng.random(row_count) < 0.05).astype(int),
        "ward": rng.choice(["east", "west", "north", "annex"], row_count, p=[0.4, 0.3, 0.294, 0.006]),
    }
    return pd.DataFrame(columns), is_case.astype(int)


NEW_ROWS, NEW_LABELS = make_cohort(200, seed=1)
CORRUPTIONS = {
    "empty": {"glucose": np.nan},
    "mmol/L": {"glucose": NEW_ROWS.glucose / 18},
    "months": {"age": NEW_ROWS.age * 12},
    "standardised": {"age": (NEW_ROWS.age - 50) / 12},
    "1/2 to 1/0": {"sex": 2 - NEW_ROWS.sex},
    "rare 0/1 to 1/2": {"stroke": NEW_ROWS.stroke + 1},
    "unseen categories": {"ward": NEW_ROWS.ward + " wing"},
}


def fit_array_profile(values, groups=None):
    """Return numeric columns for the array ``values``, and their profile."""
    columns = [Column(f"x{index}") for index in range(values.shape[1])]
    rows = Rows(torch.tensor(values), torch.arange(len(values)) % 2, groups)
    return columns, fit_profile(rows, Schema(outcome=OUTCOME, columns=columns))


@pytest.fixture(scope="module")
def estimator():
    with warnings.catch_warnings(action="ignore"):
        return ELMClassifier(hidden=8).fit(*make_cohort(400, seed=0))


@pytest.fixture(scope="module")
def predictor(estimator):
    return Predictor(io.unpack_model(io.pack_model(estimator.model_)))


@pytest.mark.filterwarnings("ignore:.*unseen category")
@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_shifted_column_raises_error_that_names_it(estimator, predictor, corruption):
    rows = NEW_ROWS.assign(**CORRUPTIONS[corruption])
    (column,) = CORRUPTIONS[corruption]
    message = rf"1 column\(s\) differ from the training data: '{column}'"
    for method in predictor.predict, predictor.predict_proba:
        with pytest.raises(ShiftError, match=f"{message}.*allow_shift=True"):
            method(rows)
    assert predictor.predict(rows, allow_shift=True).flag.str.contains(column).all()
    with pytest.warns(UserWarning, match=message):
        expected = estimator.predict_proba(rows)
    with pytest.warns(UserWarning, match=message):
        np.testing.assert_allclose(predictor.predict_proba(rows, allow_shift=True), expected)


@pytest.mark.parametrize(
    "rows",
    [
        NEW_ROWS,
        NEW_ROWS.assign(age=NEW_ROWS.age + 25),
        NEW_ROWS[NEW_ROWS.sex == 1],
        NEW_ROWS[NEW_LABELS == 1],
    ],
    ids=[
        "same distribution",
        "older",
        "men, who have no pregnancies",
        "cases, whose marker is 20 times higher",
    ],
)
def test_valid_cohort_is_not_flagged(predictor, rows):
    assert (predictor.predict(rows.assign(ward="east")).flag != "").mean() < 0.02


def test_small_shifted_batch_is_flagged_without_error(predictor):
    rows = NEW_ROWS[:3].assign(glucose=[6.4, np.nan, 100], sex=[1, 2, 0], ward="east")
    assert predictor.predict(rows).flag.tolist() == [
        "6.4 in 'glucose' is far from the training values",
        "no value in 'glucose', which was complete in training",
        "0 in 'sex' is far from the training values",
    ]
    with pytest.warns(UserWarning, match="1 of 1 row.*6.4 in 'glucose'"):
        predictor.predict_proba(rows[:1])


def test_shift_test_counts_rows_of_one_patient_once():
    values = np.random.default_rng(0).normal(size=(600, 2))
    columns, profile = fit_array_profile(values, groups=torch.arange(600) // 20)  # 20 rows per patient
    features = torch.tensor(values) + torch.tensor([50, 0])
    assert not check_features(features[:20], columns, profile).shifts
    assert [shift.column for shift in check_features(features[:200], columns, profile).shifts] == ["x0"]


@pytest.mark.parametrize("distribution", ["lognormal", "counts", "genotypes", "missing"])
def test_wide_table_has_false_flag_rate_below_two_percent(distribution):
    rng = np.random.default_rng(0)
    shape = 900, 400
    values = {
        "lognormal": rng.lognormal(0, 1.5, shape),
        "counts": rng.poisson(6, shape),
        "genotypes": rng.binomial(2, 0.05, shape),
        "missing": np.where(rng.random(shape) < 0.003, np.nan, rng.normal(size=shape)),
    }[distribution].astype(float)
    columns, profile = fit_array_profile(values[:150])
    check = check_features(torch.tensor(values[150:]), columns, profile)
    assert not check.shifts
    assert len(check.row_flags) < 0.02 * 750


@settings(max_examples=30, deadline=None, derandomize=True)
@given(seed=st.integers(0, 10**6), row_count=st.integers(2, 80), exponent=st.integers(-12, 12))
def test_training_rows_pass_their_own_profile(seed, row_count, exponent):
    rng = np.random.default_rng(seed)
    values = rng.standard_cauchy((row_count, 6)) * 10.0**exponent
    values[:, 1] = np.abs(values[:, 1])
    values[:, 2] = rng.integers(1, 3, row_count)
    values[:, 3] = 7
    values[:, 4] = np.nan
    values[rng.random(row_count) < 0.3, 5] = np.nan
    check = check_features(torch.tensor(values), *fit_array_profile(values))
    assert not check.row_flags
    assert not check.shifts


def test_quantiles_equal_numpy():
    rng = np.random.default_rng(0)
    values = np.where(rng.random((50, 8)) < 0.3, np.nan, rng.normal(size=(50, 8)))
    expected = np.nanquantile(values, [0.025, 0.5, 1], axis=0, method="nearest")
    np.testing.assert_array_equal(compute_quantiles(values, [0.025, 0.5, 1]), expected)


def test_profile_stores_no_training_value():
    values = np.random.default_rng(0).normal(size=(21, 5))
    buffers = fit_array_profile(values)[1].to_buffers()
    stored_values = torch.cat([buffer.flatten() for buffer in buffers.values()])
    assert not np.isin(stored_values, np.abs(values)).any()


def test_profile_after_partial_fit_or_streaming_covers_every_batch():
    values = np.random.default_rng(0).normal(100, 5, (200, 2))
    values[100:, 0] *= 5
    labels = np.arange(200) % 2
    features = torch.tensor(values)
    model = ELMClassifier(hidden=4).fit(values[:100], labels[:100])
    assert model.model_.check_inputs(features[100:]).shifts
    model.partial_fit(values[100:], labels[100:])
    batches = list(Rows(features, torch.tensor(labels)).iter_batches(50))
    streamed = fit_stream(Recipe(hidden=4), batches, model.model_.schema)
    for classifier in model.model_, streamed:
        assert not classifier.check_inputs(features[100:]).describe()
        assert len(classifier.check_inputs(features / 100).shifts) == 2


def test_fused_model_checks_only_its_table_columns():
    features = torch.rand(60, 9, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    schema = Schema(outcome=OUTCOME, columns=[Column("age")])
    profile = fit_profile(Rows(features, torch.arange(60) % 2), schema)
    features[:, 0] = torch.nan
    assert [shift.code for shift in check_features(features, schema.columns, profile).shifts] == ["empty"]


def test_export_metadata_contains_numeric_training_ranges(predictor):
    ranges = json.loads(format_metadata(predictor.classifier))["training_ranges"]
    assert ranges["age"] == [30, 70]
    assert ranges["sex"] == [1, 2]
    assert "ward" not in ranges


def test_format_3_model_detects_shifted_columns():
    model = elmtorch.load(Path(__file__).parent / "formats/3/defaults/classifier.pt")
    row = {"Age": 60, "Sex": "F", "BP": "120/80", "Ward": "north", "Glucose": 101.5, "Insulin": 80}
    assert (model.predict([row] * 30).flag == "").all()
    for change in {"Glucose": 5.6}, {"Age": np.nan}, {"Ward": "ICU"}:
        with pytest.raises(ShiftError, match=next(iter(change))):
            model.predict([row | change] * 30)


def test_value_near_zero_is_flagged_only_in_a_column_of_one_sign():
    magnitudes = np.linspace(1, 3, 60)
    signs = np.resize([-1, 1], 60)
    columns, profile = fit_array_profile(np.column_stack([signs * magnitudes, magnitudes]))
    check = check_features(torch.tensor([[1e-6, 2.0], [2.0, 1e-6]]).double(), columns, profile)
    assert list(check.row_flags) == [1]
