import numpy as np
import pytest
from sklearn.calibration import calibration_curve
from sklearn.metrics import roc_auc_score

from elmtorch.report.sections.probability_curves import (
    BinaryPredictions,
    compute_calibration_curve,
    compute_mean_roc_curve,
)


def make_predictions(seed, sample_count=100):
    rng = np.random.default_rng(seed)
    probabilities = rng.random(sample_count).round(2)
    return BinaryPredictions(rng.random(sample_count) < probabilities, probabilities)


def test_mean_roc_curve_area_equals_mean_auc():
    folds = [make_predictions(seed) for seed in range(5)]
    single_class_fold = BinaryPredictions(np.ones(3, dtype=bool), np.ones(3))
    curve = compute_mean_roc_curve([*folds, single_class_fold])
    expected_auc = np.mean([roc_auc_score(*fold) for fold in folds])
    assert np.trapezoid(curve.y, curve.x) == pytest.approx(expected_auc, abs=0.002)


def test_calibration_curve_matches_scikit_learn():
    predictions = make_predictions(seed=0)
    observed, predicted = calibration_curve(*predictions, n_bins=5, strategy="quantile")
    np.testing.assert_allclose(compute_calibration_curve(predictions, bin_count=5), (predicted, observed))


def test_calibration_curve_accepts_absent_class_and_rounding_error():
    predictions = BinaryPredictions(np.zeros(4, dtype=bool), np.array([0.1, 0.3, 0.8, 1 + 1e-15]))
    np.testing.assert_allclose(compute_calibration_curve(predictions, bin_count=2), [[0.2, 0.9], [0, 0]])
