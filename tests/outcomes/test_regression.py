import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics
from sklearn.linear_model import LinearRegression

import elmtorch
from elmtorch import ELMRegressor
from elmtorch.evaluation.statistics.estimates import estimate_from_influence
from elmtorch.functional.calibration import compute_conformal_margins
from elmtorch.metrics.regression import RegressionState, compute_r2_influence


def make_regression_data(row_count, seed=0):
    """Simulate a linear target with skewed noise, which needs an asymmetric prediction interval."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(row_count, 4))
    return x, 20 + 3 * x[:, 0] + rng.exponential(2, row_count)


def compute_coverage(model, x, y):
    low, high = model.predict_interval(x).T
    return ((low <= y) & (y <= high)).mean()


@given(seed=st.integers(0, 10**6), scale=st.sampled_from([1e-6, 1.0, 1e6]))
def test_pooled_scores_match_scikit_learn(seed, scale):
    x, y = make_regression_data(30, seed)
    observed = scale * (y + 1000)
    predicted = scale * (1022 + 3 * x[:, 0])
    low = predicted
    high = predicted + scale
    first_state, second_state = (
        RegressionState.from_predictions(observed[rows], predicted[rows], low[rows], high[rows])
        for rows in (slice(9), slice(9, 30))
    )
    expected = {
        "r2": metrics.r2_score(observed, predicted),
        "rmse": metrics.root_mean_squared_error(observed, predicted),
        "mae": metrics.mean_absolute_error(observed, predicted),
        "coverage": np.mean((low <= observed) & (observed <= high)),
    }
    assert (first_state + second_state).compute_scores() == pytest.approx(expected)


def test_r2_variance_matches_jackknife_over_patients():
    x, y = make_regression_data(900)
    groups = np.arange(900) // 3
    predicted = 22 + 2 * x[:, 0]
    replicates = [metrics.r2_score(y[groups != group], predicted[groups != group]) for group in range(300)]
    estimate = estimate_from_influence(*compute_r2_influence(y, predicted), np.zeros_like(groups), groups)
    assert estimate.variance == pytest.approx(299 * np.var(replicates), rel=0.05)


def test_margins_with_few_patients_use_student_t_quantiles():
    margins = compute_conformal_margins(np.array([-1.0, 1, -1, 1, 1]), np.full(5, 0.2), 5, 0.9)
    assert margins == pytest.approx([-2.132, 2.132], abs=1e-3)


def test_margins_are_conformal_order_statistics():
    residuals = np.arange(39.0) - 9
    # The upper margin is residual number ceil(0.95 * (39 + 1)) = 38.
    assert compute_conformal_margins(residuals, np.full(39, 1 / 39), 39, 0.9).tolist() == [-8, 28]


@pytest.mark.parametrize(
    ("row_count", "settings"),
    [
        (30, {}),
        (150, {}),
        pytest.param(150, {"ridge": 0.0}, marks=pytest.mark.slow),
        pytest.param(150, {"swarm": "ssa", "iterations": 5}, marks=pytest.mark.slow),
        pytest.param(150, {"select_features": True, "iterations": 3, "hidden": 30}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_intervals_have_nominal_coverage_on_new_rows(row_count, settings):
    coverages = []
    for seed in range(10):
        model = ELMRegressor(**settings).fit(*make_regression_data(row_count, seed))
        coverages.append(compute_coverage(model, *make_regression_data(500, seed=99 + seed)))
    assert 0.86 < np.mean(coverages) < 0.96


def test_intervals_with_many_rows_per_patient_have_nominal_coverage():
    x, y = make_regression_data(300)
    groups = np.arange(300).repeat(25)
    visit_features = x[groups] + np.random.default_rng(0).normal(0, 0.05, (len(groups), 4))
    model = ELMRegressor().fit(visit_features, y[groups], groups=groups)
    assert 0.86 < compute_coverage(model, *make_regression_data(2000, seed=1)) < 0.95


def test_intervals_of_nonnegative_target_are_nonnegative():
    x, y = make_regression_data(200)
    model = ELMRegressor().fit(x, (y - 20).clip(min=0))
    predicted = model.predict(x)
    low = model.predict_interval(x)[:, 0]
    assert (low[predicted >= 0] >= 0).all()
    assert (low <= predicted).all()
    assert (low == 0).any()


@pytest.mark.slow
def test_multi_output_intervals_are_saved_and_exported(tmp_path):
    x, y = make_regression_data(80)
    model = ELMRegressor(scale=0.5).fit(x, np.c_[y, 1e6 * y])  # one layer exports faster than the stack
    intervals = model.predict_interval(x)  # [rows, outputs, 2]
    np.testing.assert_allclose(intervals[:, 1], 1e6 * intervals[:, 0])
    predictor = elmtorch.load(model.save(tmp_path / "model.pt"))
    np.testing.assert_allclose(predictor.predict(x)[["low_1", "high_1"]], intervals[:, 1])
    predictor.export(tmp_path / "model.pt2")
    exported_high = torch.export.load(tmp_path / "model.pt2").module()(torch.tensor(x))[2]
    np.testing.assert_allclose(exported_high, intervals[..., 1])


def test_scikit_learn_baseline_keeps_predictions_and_gets_intervals():
    x, y = make_regression_data(400)
    results = elmtorch.cross_validate(x, y, model=LinearRegression(), repeats=1)
    model = results.models["LinearRegression"]
    split = results.splits[0]
    expected = LinearRegression().fit(x[split.train], y[split.train]).predict(x[split.test])
    np.testing.assert_allclose(model.folds[0].predictions["predicted"], expected)
    assert 0.87 < model.scores["coverage"] < 0.94


def test_leave_one_out_scores_are_pooled():
    x, y = make_regression_data(20)
    model = elmtorch.cross_validate(x, y, folds=20, repeats=1, jobs=1).models["ELM"]
    test_indices, predictions = model.concatenate_predictions()
    assert model.is_pooled
    assert model.scores["r2"] == pytest.approx(metrics.r2_score(y[test_indices], predictions["predicted"]))
