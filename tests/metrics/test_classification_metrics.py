import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

from elmtorch.metrics.classification import ClassificationState


def compute_scores(labels, probabilities, predicted, positive):
    return ClassificationState.from_predictions(labels, probabilities, predicted).compute_scores(positive)


def make_predictions(class_count, seed):
    """Return labels that include every class, probabilities with many ties, and predicted classes."""
    generator = np.random.default_rng(seed)
    labels = np.concatenate([np.arange(class_count), generator.integers(class_count, size=40)])
    votes = generator.integers(1, 4, size=(len(labels), class_count)) + np.eye(class_count)[labels]
    probabilities = votes / votes.sum(axis=1, keepdims=True)
    return labels, probabilities, probabilities.argmax(axis=1)


@given(seed=st.integers(0, 999), positive=st.integers(0, 1))
def test_binary_scores_match_scikit_learn(seed, positive):
    labels, probabilities, predicted = make_predictions(2, seed)
    expected = {
        "accuracy": metrics.accuracy_score(labels, predicted),
        "balanced_accuracy": metrics.balanced_accuracy_score(labels, predicted),
        "sensitivity": metrics.recall_score(labels, predicted, pos_label=positive),
        "specificity": metrics.recall_score(labels, predicted, pos_label=1 - positive),
        "f1": metrics.f1_score(labels, predicted, pos_label=positive),
        "auc": metrics.roc_auc_score(labels == positive, probabilities[:, positive]),
        "log_loss": metrics.log_loss(labels, probabilities),
    }
    assert compute_scores(labels, probabilities, predicted, positive) == pytest.approx(expected, abs=1e-12)


@given(seed=st.integers(0, 999), class_count=st.integers(3, 5))
def test_multiclass_scores_match_scikit_learn(seed, class_count):
    labels, probabilities, predicted = make_predictions(class_count, seed)
    specificities = [
        metrics.recall_score(labels != label, predicted != label) for label in range(class_count)
    ]
    expected = {
        "accuracy": metrics.accuracy_score(labels, predicted),
        "balanced_accuracy": metrics.balanced_accuracy_score(labels, predicted),
        "sensitivity": metrics.recall_score(labels, predicted, average="macro"),
        "specificity": np.mean(specificities),
        "f1": metrics.f1_score(labels, predicted, average="macro"),
        "auc": metrics.roc_auc_score(labels, probabilities, multi_class="ovr"),
        "log_loss": metrics.log_loss(labels, probabilities),
    }
    assert compute_scores(labels, probabilities, predicted, None) == pytest.approx(expected, abs=1e-12)


def test_confusion_matrix_matches_scikit_learn():
    labels, probabilities, predicted = make_predictions(2, seed=0)
    state = ClassificationState.from_predictions(labels, probabilities, predicted)
    np.testing.assert_array_equal(state.confusion, metrics.confusion_matrix(labels, predicted))


def test_probability_above_one_is_not_treated_as_logit():
    positive_probabilities = np.array([1e-30, 1e-20, 1 + 1e-15])  # a sigmoid would tie the first two
    probabilities = np.c_[1 - positive_probabilities, positive_probabilities]
    scores = compute_scores(np.array([0, 1, 1]), probabilities, np.array([0, 0, 1]), positive=1)
    assert scores["auc"] == 1


def test_undefined_scores_without_positive_samples_are_nan():
    probabilities = np.array([[0.9, 0.1], [0.4, 0.6]])
    scores = compute_scores(np.array([0, 0]), probabilities, np.array([0, 1]), positive=1)
    assert scores["accuracy"] == scores["specificity"] == 0.5
    assert np.isnan([scores[name] for name in ("sensitivity", "f1", "auc", "balanced_accuracy")]).all()
