"""Built-in and user-defined fitness functions."""

import numpy as np
import pytest
import scipy.optimize
import scipy.special
import torch
from sklearn import metrics
from sklearn.datasets import load_iris

import elmtorch
from elmtorch import BPNNClassifier, ELMClassifier, ELMRegressor, InputError
from elmtorch.functional.losses import LOSSES, compute_f1_loss

FEATURES, LABELS = load_iris(return_X_y=True)
SEARCH_SETTINGS = {
    "hidden": 3,
    "validation": "train",
    "population": 8,
    "iterations": 4,
    "calibration": "none",
}
REGRESSION_FEATURES = FEATURES[:, 1:]
REGRESSION_TARGETS = FEATURES[:, 0]


def compute_expected_losses(labels, scores, weights):
    """Compute each built-in loss of ``[rows, classes]`` scores with scikit-learn."""
    class_count = scores.shape[1]
    targets = np.eye(class_count)[labels]
    predicted = scores.argmax(axis=1)
    if class_count == 2:
        auc = metrics.roc_auc_score(labels, np.diff(scores), sample_weight=weights)
    else:
        auc = metrics.roc_auc_score(targets, scores, sample_weight=weights)

    def compute_log_loss(slope):
        return metrics.log_loss(labels, scipy.special.softmax(slope * scores, 1), sample_weight=weights)

    return {
        "balanced_error": 1 - metrics.balanced_accuracy_score(labels, predicted, sample_weight=weights),
        "f1": 1 - metrics.f1_score(labels, predicted, average="macro", sample_weight=weights),
        "auc": 1 - auc,
        "mae": metrics.mean_absolute_error(targets, scores, sample_weight=weights),
        "log_loss": scipy.optimize.minimize_scalar(compute_log_loss, bounds=(0, 30)).fun,
    }


@pytest.mark.parametrize("class_count", [2, 4])
def test_losses_match_scikit_learn(class_count):
    generator = np.random.default_rng(class_count)
    labels = generator.integers(class_count, size=80)
    weights = generator.uniform(0.5, 2, 80)
    targets = np.eye(class_count)[labels]
    candidate_scores = targets * 0.3 + generator.normal(0, 0.3, (3, 80, class_count))
    candidate_scores[:, :20] = candidate_scores[:, 20:40]  # ties between rows
    arguments = [torch.tensor(array) for array in (candidate_scores, targets, weights / weights.sum())]
    for index, scores in enumerate(candidate_scores):
        for name, expected in compute_expected_losses(labels, scores, weights).items():
            assert LOSSES[name].function(*arguments)[index].item() == pytest.approx(expected, abs=1e-6), name
        f1_by_class = metrics.f1_score(labels, scores.argmax(axis=1), average=None, sample_weight=weights)
        assert compute_f1_loss(*arguments, positive=1)[index].item() == pytest.approx(1 - f1_by_class[1])


@pytest.mark.parametrize(("model_class", "settings"), [(ELMClassifier, {"ridge": 0.0}), (BPNNClassifier, {})])
@pytest.mark.parametrize(
    ("fitness", "scorer_name"), [("balanced_error", "balanced_accuracy"), ("f1", "f1"), ("auc", "roc_auc")]
)
def test_final_fitness_matches_the_score_of_the_fitted_model(model_class, settings, fitness, scorer_name):
    features = FEATURES[:70] + np.random.default_rng(0).normal(size=(70, 4))
    labels = LABELS[:70]
    model = model_class(swarm="de", fitness=fitness, **SEARCH_SETTINGS, **settings).fit(features, labels)
    score = metrics.get_scorer(scorer_name)(model, features, labels)
    assert model.history_[-1] == pytest.approx(1 - score, abs=1e-5)


def fit_regressor(fitness):
    model = ELMRegressor(swarm="pso", ridge=0.0, fitness=fitness, **SEARCH_SETTINGS)
    return model.fit(REGRESSION_FEATURES, REGRESSION_TARGETS)


def test_custom_fitness_is_minimized_and_named_in_the_saved_model(tmp_path):
    def compute_max_error(scores, targets, weights):
        return (scores - targets).abs().amax(dim=(1, 2))

    model = fit_regressor(compute_max_error)
    max_error = abs(model.predict(REGRESSION_FEATURES) - REGRESSION_TARGETS).max()
    assert model.history_[-1] == pytest.approx(max_error / REGRESSION_TARGETS.std(), rel=1e-3)
    settings = elmtorch.load(model.save(tmp_path / "model.pt")).classifier.settings
    assert settings["fitness"].endswith("compute_max_error")


def test_custom_fitness_that_returns_a_scalar_is_rejected():
    with pytest.raises(InputError, match="one number for each"):
        fit_regressor(lambda scores, *_: scores.mean())


def test_classification_fitness_is_rejected_for_regression():
    with pytest.raises(InputError, match="does not apply to regression"):
        fit_regressor("auc")
