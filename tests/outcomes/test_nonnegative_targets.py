"""Predictions are bounded below by 0 if every training target is non-negative."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import LinearRegression

from elmtorch import ELMRegressor, io
from elmtorch.evaluation.sklearn_adapter import fit_estimator
from elmtorch.io.export import ExportWrapper
from elmtorch.outcomes import HeldOutScores, Regression
from elmtorch.predictor import Predictor
from elmtorch.rows import Rows
from elmtorch.schema import Schema

FEATURES = np.random.default_rng(0).normal(size=(900, 3))
COSTS = (FEATURES[:, 0] + np.random.default_rng(1).normal(0, 0.5, 900)).clip(0)


@pytest.fixture(scope="module")
def regressor():
    return ELMRegressor(swarm="pso", iterations=2, population=4, hidden=4).fit(FEATURES[:300], COSTS[:300])


def test_predictions_and_intervals_are_nonnegative(regressor):
    predictions = regressor.predict(FEATURES[300:])
    low, high = regressor.predict_interval(FEATURES[300:]).T
    assert predictions.min() == low.min() == 0
    assert (low <= predictions).all()
    assert (predictions <= high).all()


def test_margins_use_residuals_of_bounded_predictions():
    """Every label is 0 and every score is -1, so the bounded prediction is exact."""
    zeros = torch.zeros(40, 1, dtype=torch.float64)
    held_out = HeldOutScores(
        scores=zeros - 1,
        targets=zeros,
        labels=zeros,
        normalized_weights=torch.full([40], 1 / 40),
        groups=torch.arange(40),
    )
    buffers = {"slope": zeros[0] + 1, "offset": zeros[0], "prediction_floor": zeros[0]}
    assert Regression().calibrate(held_out, buffers, {})["margins"].tolist() == [[0], [0]]


def test_formula_contributions_and_export_match_bounded_predictions(regressor):
    sorted_indices = np.argsort(regressor.predict(FEATURES[:300]))
    rows = FEATURES[sorted_indices[[0, 1, -1]]]  # the two lowest predictions, and the highest
    expected = regressor.predict(rows)
    assert expected[0] == 0
    predictor = Predictor(regressor.model_)
    for row, prediction in zip(rows, expected, strict=True):
        namespace = {"x": dict(zip(predictor.columns, row, strict=True))}
        exec(predictor.formula(), namespace)
        assert namespace["answer"] == pytest.approx(prediction, abs=1e-5)
    np.testing.assert_allclose(predictor.contributions(rows).sum(axis=1), expected, atol=1e-6)
    np.testing.assert_allclose(ExportWrapper(regressor.model_)(torch.tensor(rows))[0], expected, atol=1e-6)


def test_model_saved_without_prediction_floor_is_unbounded(regressor):
    packed = io.pack_model(regressor.model_)
    del packed["weights"]["prediction_floor"]
    assert Predictor(io.unpack_model(packed)).predict(FEATURES)["predicted"].min() < 0


def test_floor_is_per_output_and_removed_by_negative_partial_fit():
    targets = np.column_stack([COSTS, COSTS - 1])
    model = ELMRegressor(hidden=20).fit(FEATURES[:200], targets[:200])
    minimums = model.predict(FEATURES).min(axis=0)
    assert minimums[0] == 0
    assert minimums[1] < -0.9
    model.partial_fit(FEATURES[200:400], targets[200:400] - 2)
    model.partial_fit(FEATURES[400:410], targets[400:410])
    assert model.predict(FEATURES)[:, 0].min() < -0.5


def test_scikit_learn_baseline_predictions_are_bounded():
    features = torch.tensor(FEATURES)
    rows = Rows(features[:300], torch.tensor(COSTS[:300]), torch.arange(300))
    fold = fit_estimator(LinearRegression(), rows, Schema(outcome=Regression()), features[300:], (0, 0))
    expected = LinearRegression().fit(FEATURES[:300], COSTS[:300]).predict(FEATURES[300:])
    assert expected.min() < 0
    np.testing.assert_allclose(fold.predictions["predicted"], expected.clip(0), atol=1e-9)
