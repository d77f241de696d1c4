"""Scores that are pooled over folds, because a rare class is absent from some of them."""

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from elmtorch.evaluation.records import FoldResult, ModelResults
from elmtorch.splits import Splitting

CLASS_NAMES = ["a", "b", "c"]
LABELS = np.repeat([0, 1, 2], [20, 20, 6])
GROUPS = np.r_[np.arange(40), [40] * 3, [41] * 3]  # the last class has two patients, for five folds


def make_model_results(make_samples, predict_probabilities):
    """Return the results of two repeats. ``predict_probabilities`` maps a split to its test predictions."""
    samples = make_samples(classes=CLASS_NAMES, labels=LABELS, groups=GROUPS)
    splits = Splitting(repeats=2).make_splits(LABELS, GROUPS, CLASS_NAMES)
    folds = []
    for split in splits:
        probabilities = predict_probabilities(split)
        predictions = {"probabilities": probabilities, "predicted": probabilities.argmax(axis=1)}
        folds.append(FoldResult(predictions=predictions))
    return ModelResults(name="", settings={}, samples=samples, splits=splits, folds=folds)


def test_perfect_model_with_class_absent_from_folds_scores_one(make_samples):
    model = make_model_results(make_samples, lambda split: np.eye(3)[LABELS[split.test]])
    assert model.is_pooled
    assert model.scores == pytest.approx(dict.fromkeys(model.scores, 1) | {"log_loss": 0})


def test_balanced_accuracy_gives_missed_rare_class_full_weight(make_samples):
    model = make_model_results(make_samples, lambda split: np.eye(3)[LABELS[split.test] % 2])
    assert model.scores["balanced_accuracy"] == pytest.approx(2 / 3)


def test_pooled_auc_of_prior_only_model_is_unbiased(make_samples):
    def predict_class_priors(split):
        priors = np.bincount(LABELS[split.train]) / len(split.train)
        return np.tile(priors, (len(split.test), 1))

    model = make_model_results(make_samples, predict_class_priors)
    labels = np.concatenate([LABELS[split.test] for split in model.splits])
    probabilities = np.concatenate([fold.predictions["probabilities"] for fold in model.folds])
    assert roc_auc_score(labels, probabilities, multi_class="ovr") < 0.4  # ranking across folds is biased
    assert model.scores["auc"] == 0.5


def test_influence_on_pooled_score_is_largest_in_the_rare_class(make_samples):
    def predict_all_but_last_patient(split):
        return np.eye(3)[np.where(GROUPS[split.test] < 41, LABELS[split.test], 0)]

    model = make_model_results(make_samples, predict_all_but_last_patient)
    score, influence = model.primary_influence
    sample_indices, _ = model.concatenate_predictions()
    assert score == model.scores["auc"]
    assert np.abs(np.bincount(GROUPS[sample_indices], influence)).argmax() == 41
