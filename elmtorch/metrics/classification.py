"""Metrics of predicted classes and class probabilities."""

from dataclasses import dataclass
from math import nan
from typing import Self

import numpy as np

from elmtorch.metrics.base import MetricState, compute_nanmean
from elmtorch.metrics.influence import (
    Influences,
    average_influences,
    compute_confusion_influences,
    compute_mean_influence,
)

MIN_TEST_GROUPS_PER_CLASS = 2  # with fewer, the folds cannot show the variance of the AUC


@dataclass
class ClassificationState(MetricState):
    """The counts from which classification metrics are computed.

    If states are pooled, a class that is absent from one fold does not score zero there. Pooling creates no
    pairs across folds: each fold's model has its own offset, so ranking across folds would bias the AUC.

    Attributes:
        confusion: Counts ``[true class, predicted class]``.
        pair_counts: The number ``[classes]`` of pairs of one sample of the class and one of another class.
        concordant_counts: The number ``[classes]`` of those pairs that the probability of the class ranks
            correctly. A tie counts as half.
        total_log_loss: The sum of the samples' log losses.
    """

    confusion: np.ndarray
    pair_counts: np.ndarray
    concordant_counts: np.ndarray
    total_log_loss: float

    @classmethod
    def from_predictions(cls, labels: np.ndarray, probabilities: np.ndarray, predicted: np.ndarray) -> Self:
        """Count the predictions of one fold.

        Args:
            labels: True class indices ``[rows]``.
            probabilities: ``[rows, classes]``.
            predicted: Predicted class indices ``[rows]``.
        """
        class_count = probabilities.shape[1]
        cell_counts = np.bincount(labels * class_count + predicted, minlength=class_count**2)
        confusion = cell_counts.reshape(class_count, class_count)
        class_sizes = confusion.sum(axis=1)
        pair_counts = class_sizes * (len(labels) - class_sizes)
        concordant_counts = np.zeros(class_count)
        for label in np.flatnonzero(pair_counts).tolist():
            scores = probabilities[:, label]
            is_positive = labels == label
            auc = _compute_placements(scores[is_positive], scores[~is_positive]).mean()
            concordant_counts[label] = round(2 * auc * pair_counts[label]) / 2  # an exact multiple of 1/2
        total_log_loss = float(compute_log_losses(labels, probabilities).sum())
        return cls(confusion, pair_counts, concordant_counts, total_log_loss)

    @property
    def is_complete(self) -> bool:
        """Whether every class is present."""
        return bool(self.pair_counts.all())

    @property
    def recalls(self) -> np.ndarray:
        """The recall ``[classes]`` of each class; NaN for an absent class."""
        with np.errstate(invalid="ignore"):
            return self.confusion.diagonal() / self.confusion.sum(axis=1)

    def compute_scores(self, positive: int | None = None) -> dict[str, float]:
        """Compute every metric. An undefined one, such as sensitivity without a positive sample, is NaN.

        Args:
            positive: The index of the positive class. None averages over the classes that are present.
        """
        sample_count = self.confusion.sum()
        true_positives = self.confusion.diagonal()
        class_sizes = self.confusion.sum(axis=1)
        predicted_counts = self.confusion.sum(axis=0)
        true_negatives = sample_count - class_sizes - predicted_counts + true_positives
        is_present = class_sizes > 0
        with np.errstate(invalid="ignore"):
            class_scores = {
                "sensitivity": self.recalls,
                "specificity": true_negatives / (sample_count - class_sizes),
                "f1": np.where(is_present, 2 * true_positives / (class_sizes + predicted_counts), nan),
                "auc": self.concordant_counts / self.pair_counts,
            }
        scored_classes = is_present if positive is None else [positive]
        has_several_classes = self.pair_counts.any()
        return {
            "accuracy": float(true_positives.sum() / sample_count),
            "balanced_accuracy": compute_nanmean(class_scores["sensitivity"]) if has_several_classes else nan,
            **{name: compute_nanmean(scores[scored_classes]) for name, scores in class_scores.items()},
            "log_loss": float(self.total_log_loss / sample_count),
        }


def compute_log_losses(labels: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """Compute each sample's log loss ``[rows]``. Probabilities are clipped as in scikit-learn.

    Args:
        labels: True class indices ``[rows]``.
        probabilities: ``[rows, classes]``.
    """
    true_class_probabilities = probabilities[np.arange(len(labels)), labels]
    return -np.log(true_class_probabilities.clip(np.finfo(np.float64).eps, 1))


def compute_classification_influences(
    labels: np.ndarray, probabilities: np.ndarray, predicted: np.ndarray, positive: int | None
) -> Influences:
    """Compute the influences on the metrics of ``ClassificationState``, except the AUC.

    Args:
        labels: True class indices ``[rows]``.
        probabilities: ``[rows, classes]``.
        predicted: Predicted class indices ``[rows]``.
        positive: The index of the positive class. None averages over the classes that are present.
    """

    def compute_class_influences(label: int) -> Influences:
        return compute_confusion_influences(labels == label, predicted == label)

    macro_influences = average_influences([compute_class_influences(label) for label in np.unique(labels)])
    influences = macro_influences if positive is None else compute_class_influences(positive)
    return influences | {
        "accuracy": compute_mean_influence(labels == predicted),
        "balanced_accuracy": macro_influences["sensitivity"],
        "log_loss": compute_mean_influence(compute_log_losses(labels, probabilities)),
    }


def compute_auc_influence(labels: np.ndarray, probabilities: np.ndarray) -> tuple[float, np.ndarray]:
    """Return the AUC and each row's influence ``[rows]`` on it, from which DeLong's variance follows.

    With more than two classes, the AUC is the mean one-vs-rest AUC. With one class present, it is NaN.

    Args:
        labels: True class indices ``[rows]``.
        probabilities: ``[rows, classes]``.
    """
    present_labels = np.unique(labels)
    influence = np.zeros(len(labels))
    if len(present_labels) < 2:
        return nan, influence
    scored_labels = present_labels[1:] if probabilities.shape[1] == 2 else present_labels
    aucs = []
    for label in scored_labels:
        is_positive = labels == label
        positive_scores = probabilities[is_positive, label]
        negative_scores = probabilities[~is_positive, label]
        positive_placements = _compute_placements(positive_scores, negative_scores)
        negative_placements = 1 - _compute_placements(negative_scores, positive_scores)
        auc = positive_placements.mean()
        influence[is_positive] += (positive_placements - auc) / len(positive_scores)
        influence[~is_positive] += (negative_placements - auc) / len(negative_scores)
        aucs.append(auc)
    return float(np.mean(aucs)), influence / len(aucs)


def count_groups_per_class(labels: np.ndarray, groups: np.ndarray) -> dict[int, int]:
    """Return the number of groups that contain each class, for the classes that are present.

    Args:
        labels: Class indices ``[rows]``.
        groups: Group indices ``[rows]``.
    """
    return {int(label): len(np.unique(groups[labels == label])) for label in np.unique(labels)}


def count_effective_samples(
    labels: np.ndarray, groups: np.ndarray, positive: int | None = None
) -> dict[str, float]:
    """Return an upper bound on the number of independent samples behind each proportion, by metric name.

    The precision of a metric that weights classes equally is limited by the small classes. Its count is the
    size of a balanced sample with the same precision.

    Args:
        labels: Class indices ``[rows]``.
        groups: Group indices ``[rows]``.
        positive: The index of the positive class, if there are two classes.
    """
    group_counts = count_groups_per_class(labels, groups)
    balanced_count = len(group_counts) ** 2 / sum(1 / count for count in group_counts.values())
    counts = dict.fromkeys(["balanced_accuracy", "sensitivity", "specificity", "f1", "auc"], balanced_count)
    if positive is not None and len(group_counts) == 2:
        counts["sensitivity"] = group_counts[positive]
        counts["f1"] = group_counts[positive]
        counts["specificity"] = group_counts[1 - positive]
    counts["accuracy"] = len(np.unique(groups))
    return counts


def compute_null_auc_variance(labels: np.ndarray, groups: np.ndarray, test_fraction: float) -> float:
    """Return the variance of one split's AUC under random guessing, as a lower bound for small classes.

    It is 0 if every class is large enough for the variance to be estimated from the folds.

    Args:
        labels: Class indices ``[rows]``.
        groups: Group indices ``[rows]``.
        test_fraction: The fraction of the rows in one test set.
    """
    group_counts = np.array(list(count_groups_per_class(labels, groups).values()))
    if group_counts.min() * test_fraction >= MIN_TEST_GROUPS_PER_CLASS:
        return 0.0
    other_counts = group_counts.sum() - group_counts
    class_variances = (1 / group_counts + 1 / other_counts) / 12  # of the Mann-Whitney statistic
    averaged_auc_count = 1 if len(group_counts) == 2 else len(group_counts)
    return float(class_variances.mean() / averaged_auc_count / test_fraction)


def _compute_placements(scores: np.ndarray, reference_scores: np.ndarray) -> np.ndarray:
    """Return the fraction of ``reference_scores`` below each score. A tie counts as half."""
    sorted_scores = np.sort(reference_scores)
    below_counts = sorted_scores.searchsorted(scores, "left")
    at_or_below_counts = sorted_scores.searchsorted(scores, "right")
    return (below_counts + at_or_below_counts) / (2 * len(sorted_scores))
