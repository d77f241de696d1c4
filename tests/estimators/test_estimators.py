"""Tests of the scikit-learn estimators."""

import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.base import clone
from sklearn.datasets import load_iris, make_friedman1
from sklearn.linear_model import Ridge
from sklearn.metrics import r2_score, recall_score
from sklearn.utils.estimator_checks import check_estimator

import elmtorch
from elmtorch import (
    BPNNClassifier,
    ELMClassifier,
    ELMRegressor,
    FLANNClassifier,
    InputError,
    KernelELMClassifier,
    RBFNClassifier,
)
from elmtorch.swarms import SSA

IRIS_X, IRIS_Y = load_iris(return_X_y=True)


@pytest.fixture
def cohort():
    """Return a DataFrame with a text column and missing values, and labels that depend on age and ward."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "age": rng.normal(60, 9, 200),
            "ward": rng.choice(["a", "b", "c"], 200),
            "crp": rng.lognormal(size=200),
        }
    )
    risk = frame["age"] - 60 + 12 * (frame["ward"] == "b") + rng.normal(0, 4, 200)
    frame.loc[::9, "crp"] = np.nan
    return frame, (risk > 9).map({True: "cancer", False: "healthy"})


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "estimator",
    [
        ELMClassifier(),
        pytest.param(ELMClassifier(ridge=0.0), marks=pytest.mark.slow),
        pytest.param(ELMClassifier(swarm="ssa", population=8, iterations=3), marks=pytest.mark.slow),
        ELMRegressor(),
        pytest.param(KernelELMClassifier(), marks=pytest.mark.slow),
        pytest.param(FLANNClassifier(epochs=12), marks=pytest.mark.slow),
        RBFNClassifier(epochs=12, calibration="none"),  # FLANN and BPNN cover the same cross-fitting
        pytest.param(BPNNClassifier(epochs=12), marks=pytest.mark.slow),
    ],
    ids=repr,
)
def test_estimator_passes_scikit_learn_checks(estimator):
    results = check_estimator(estimator, on_fail=None)
    assert len(results) > 50
    failures = [
        (result["check_name"], result["exception"]) for result in results if result["status"] == "failed"
    ]
    assert failures == []


def test_import_does_not_load_lightning_or_matplotlib():
    script = (
        "import sys, elmtorch\n"
        "for name in set(elmtorch.__all__) - {'ClassifierModule', 'FoldDataModule'}:\n"
        "    getattr(elmtorch, name)\n"
        "print({'pytorch_lightning', 'matplotlib'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


@pytest.mark.parametrize(
    "labels",
    [IRIS_Y + 1, np.array(["x", "y", "z"])[IRIS_Y], pd.Series(IRIS_Y * 2).astype("category")],
    ids=["integer", "string", "categorical"],
)
def test_predict_returns_original_labels(labels):
    predictions = ELMClassifier().fit(IRIS_X, labels).predict(IRIS_X)
    assert (predictions == labels).mean() > 0.95


def test_fit_accepts_reversed_inputs_numpy_integers_and_swarm_instance():
    model = clone(ELMClassifier(swarm=SSA(leaders=1), iterations=np.int64(5), random_state=np.int64(3)))
    expected = model.fit(IRIS_X, IRIS_Y).predict_proba(IRIS_X)
    for reversed_X in pd.DataFrame(IRIS_X).iloc[::-1], IRIS_X[::-1], torch.tensor(IRIS_X[::-1].copy()):
        probabilities = model.fit(reversed_X, IRIS_Y[::-1]).predict_proba(reversed_X)
        np.testing.assert_allclose(probabilities[::-1], expected, atol=1e-12)


def test_fit_accepts_frame_with_text_and_missing_values(cohort, tmp_path):
    frame, labels = cohort
    model = ELMClassifier().fit(frame, labels)
    assert model.score(frame, labels) > 0.85
    expected = model.predict_proba(frame)
    np.testing.assert_allclose(model.predict_proba(frame[3:4]), expected[3:4], atol=1e-12)

    reordered_frame = frame[frame.columns[::-1]]
    predictor = elmtorch.load(model.save(tmp_path / "model.elm"))
    np.testing.assert_allclose(predictor.predict_proba(reordered_frame), expected)
    with pytest.raises(ValueError, match="same order"):
        model.predict(reordered_frame)
    with pytest.warns(UserWarning, match="ward") as warnings:
        model.predict(frame.assign(ward="z"))
    assert {warning.filename for warning in warnings} == {__file__}


def test_predict_proba_of_empty_row_returns_class_priors():
    model = ELMClassifier().fit(IRIS_X[30:], IRIS_Y[30:])
    (probabilities,) = model.predict_proba(np.full((1, 4), np.nan))
    np.testing.assert_allclose(probabilities, np.bincount(IRIS_Y[30:]) / 120)


def test_patient_id_column_is_used_as_groups_and_not_as_feature(cohort):
    frame, labels = cohort
    patient_ids = np.arange(200) // 4
    expected = ELMClassifier().fit(frame, labels, groups=patient_ids).predict_proba(frame)

    with pytest.warns(UserWarning, match="patient_id"):
        inferred_model = ELMClassifier().fit(frame.assign(patient_id=patient_ids), labels)
    assert inferred_model.support_.tolist() == [True, True, True, False]
    np.testing.assert_allclose(inferred_model.predict_proba(frame.assign(patient_id=0)), expected)

    declared_model = ELMClassifier().fit(frame.assign(bed=patient_ids[::-1] * 7), labels, groups="bed")
    np.testing.assert_allclose(declared_model.predict_proba(frame.assign(bed=0)), expected)


def test_date_and_free_text_columns_are_excluded_and_not_saved(cohort, tmp_path):
    frame, labels = cohort
    dates = pd.date_range("2024-01-01", periods=200)
    notes = [f"seen {day_count} days late" for day_count in range(200)]
    with pytest.warns(UserWarning, match="Not features: seen .*, left .*, notes"):
        model = ELMClassifier().fit(frame.assign(seen=dates, left=dates.astype(str), notes=notes), labels)
    assert model.support_.tolist() == [True, True, True, False, False, False]
    assert b"days late" not in model.save(tmp_path / "model.pt").read_bytes()


def test_sensitivity_and_class_weight_increase_recall_of_positive_class(cohort):
    frame, labels = cohort

    def compute_recall(**settings):
        predictions = ELMClassifier(**settings).fit(frame, labels).predict(frame)
        return recall_score(labels, predictions, pos_label="cancer")

    default_recall = compute_recall()
    assert compute_recall(sensitivity=0.98) >= 0.98 > default_recall
    assert compute_recall(class_weight={"cancer": 5}) > default_recall


def test_feature_selection_drops_noise_and_keeps_informative_columns(cohort):
    frame, labels = cohort
    noise = pd.DataFrame(np.random.default_rng(1).normal(size=(200, 30))).add_prefix("noise ")
    model = ELMClassifier(swarm="ssa", select_features=True, iterations=40).fit(frame.join(noise), labels)
    assert model.support_[:2].all()
    is_noise_selected = model.support_[3:]
    assert is_noise_selected.sum() <= 3
    perturbed_noise = noise * np.where(is_noise_selected, 1, -50)
    expected = model.predict_proba(frame.join(noise))
    np.testing.assert_allclose(model.predict_proba(frame.join(perturbed_noise)), expected)


@pytest.mark.parametrize("first_method", ["fit", "partial_fit"])
@pytest.mark.parametrize("ridge", [0.0, 0.3])
def test_partial_fit_equals_ridge_regression_on_all_rows(first_method, ridge):
    X, y = make_friedman1(400, random_state=0)
    model = ELMRegressor(hidden=30, ridge=ridge, scale=1.0)
    getattr(model, first_method)(X[:100], y[:100])
    model = pickle.loads(pickle.dumps(model))
    model.partial_fit(X[100:101], y[100:101])
    model.partial_fit(X[101:], y[101:])

    basis = model.model_.network.basis(model.model_.preprocessing(torch.tensor(X))).numpy()
    target_offset = y[:100].mean()
    reference_model = Ridge(ridge, fit_intercept=ridge > 0, solver="svd").fit(basis, y - target_offset)
    np.testing.assert_allclose(model.predict(X), reference_model.predict(basis) + target_offset, atol=1e-6)


def test_partial_fit_learns_declared_class_and_rejects_unknown_class():
    model = ELMClassifier().partial_fit(IRIS_X[:100], IRIS_Y[:100], classes=[0, 1, 2])
    model.partial_fit(IRIS_X[100:], IRIS_Y[100:])
    assert model.score(IRIS_X, IRIS_Y) > 0.8
    with pytest.raises(InputError, match="unknown class 7"):
        model.partial_fit(IRIS_X[:1], [7])


@pytest.mark.parametrize("settings", [{}, {"swarm": "pso", "hidden": 12}])
def test_regressor_fits_multiple_outputs(settings):
    X, y = make_friedman1(900, n_features=5, random_state=0)
    targets = np.column_stack([y, 1e4 * X[:, 0] ** 2])
    model = ELMRegressor(**settings).fit(X[:600], targets[:600])
    score = model.score(X[600:], targets[600:])
    assert score == r2_score(targets[600:], model.predict(X[600:]))
    assert score > 0.88


@pytest.mark.parametrize("estimator", [ELMClassifier(), RBFNClassifier(hidden=150, epochs=2)])
def test_pickled_estimator_contains_no_training_rows(estimator):
    X = np.random.default_rng(0).normal(size=IRIS_X.shape)
    serialized_estimator = pickle.dumps(estimator.fit(X, IRIS_Y))
    preprocessed_X = estimator.model_.preprocessing(torch.tensor(X))
    for row in np.concatenate([X, preprocessed_X]):
        assert row.tobytes() not in serialized_estimator


def test_fit_with_overflowing_value_raises():
    with pytest.raises(InputError, match="at most 1e30"):
        ELMClassifier().fit(IRIS_X * [1, 1, 1, 1e300], IRIS_Y)


def test_fit_with_unavailable_device_names_the_device():
    with pytest.raises(InputError, match="cuda:99"):
        ELMClassifier(device="cuda:99").fit(IRIS_X, IRIS_Y)


@pytest.mark.parametrize(("row_count", "max_log_loss"), [(30, 0.8), (50, 1.2)])
def test_unregularized_elm_that_interpolates_noise_is_not_overconfident(row_count, max_log_loss):
    # With as many rows as hidden nodes (50), the test error peaks above the leave-one-out error.
    rng = np.random.default_rng(0)
    X = rng.normal(size=(row_count + 500, 20))
    y = rng.integers(2, size=row_count + 500)
    model = ELMClassifier(ridge=0.0).fit(X[:row_count], y[:row_count])
    true_class_probabilities = model.predict_proba(X[row_count:])[np.arange(500), y[row_count:]]
    assert -np.log(true_class_probabilities).mean() < max_log_loss
