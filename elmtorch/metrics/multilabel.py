"""Metrics of several binary labels for each sample. Each label is scored on the rows where it is known."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import nan
from typing import Self

import numpy as np

from elmtorch.metrics.base import Measurements, MetricState, compute_nanmean
from elmtorch.metrics.classification import (
    ClassificationState,
    compute_auc_influence,
    compute_classification_influences,
    count_effective_samples,
)
from elmtorch.metrics.clinical import compute_clinical_influences, compute_clinical_metrics
from elmtorch.metrics.influence import Influences, average_influences

UNKNOWN = -1  # in a matrix of indicators, where 1 is present and 0 is absent
DECISION_THRESHOLD = 0.5


@dataclass
class MultilabelState(MetricState):
    """The counts of ``ClassificationState`` for each of several binary labels.

    Attributes:
        confusions: Counts ``[labels, true value, predicted value]``.
        pair_counts: The number ``[labels]`` of pairs of one sample with the label and one without.
        concordant_counts: The number ``[labels]`` of those pairs that are ranked correctly.
        total_log_losses: The sum ``[labels]`` of the samples' log losses.
    """

    confusions: np.ndarray
    pair_counts: np.ndarray
    concordant_counts: np.ndarray
    total_log_losses: np.ndarray

    @classmethod
    def from_predictions(cls, indicators: np.ndarray, probabilities: np.ndarray) -> Self:
        """Count the predictions of one fold.

        Args:
            indicators: ``[rows, labels]`` of 1, 0 or ``UNKNOWN``.
            probabilities: ``[rows, labels]``.
        """
        states = [
            ClassificationState.from_predictions(classes, class_probabilities, predicted)
            for _, classes, class_probabilities, predicted in _iterate_labels(indicators, probabilities)
        ]
        return cls(
            np.array([state.confusion for state in states]),
            np.array([state.pair_counts[1] for state in states]),
            np.array([state.concordant_counts[1] for state in states]),
            np.array([state.total_log_loss for state in states]),
        )

    @property
    def is_complete(self) -> bool:
        """Whether every label is both present and absent."""
        return bool(self.pair_counts.all())

    def compute_label_scores(self) -> dict[str, np.ndarray]:
        """Compute every metric for each label ``[labels]``. One that is undefined is NaN."""
        true_negatives, false_positives, false_negatives, true_positives = self.confusions.reshape(-1, 4).T
        positives = true_positives + false_negatives
        negatives = true_negatives + false_positives
        with np.errstate(invalid="ignore", divide="ignore"):
            f1_scores = 2 * true_positives / (positives + true_positives + false_positives)
            return {
                "auc": self.concordant_counts / self.pair_counts,
                "sensitivity": true_positives / positives,
                "specificity": true_negatives / negatives,
                "f1": np.where(positives > 0, f1_scores, nan),
                "log_loss": np.where(positives + negatives > 0, self.total_log_losses, nan)
                / (positives + negatives),
            }

    def compute_scores(self) -> dict[str, float]:
        """Compute the mean of every metric over the labels for which it is defined."""
        return {name: compute_nanmean(scores) for name, scores in self.compute_label_scores().items()}


def compute_mean_auc_influence(indicators: np.ndarray, probabilities: np.ndarray) -> tuple[float, np.ndarray]:
    """Return the mean AUC of the labels that have one, and each row's influence ``[rows]`` on it.

    Args:
        indicators: ``[rows, labels]`` of 1, 0 or ``UNKNOWN``.
        probabilities: ``[rows, labels]``.
    """
    aucs, influences = compute_label_auc_influences(indicators, probabilities)
    return compute_nanmean(aucs), np.nansum(influences, axis=0) / max(np.isfinite(aucs).sum(), 1)


def compute_label_auc_influences(
    indicators: np.ndarray, probabilities: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the AUCs ``[labels]`` and the influences ``[labels, rows]``, which are NaN for a constant label.

    Args:
        indicators: ``[rows, labels]`` of 1, 0 or ``UNKNOWN``.
        probabilities: ``[rows, labels]``.
    """
    aucs = np.zeros(indicators.shape[1])
    influences = np.zeros(indicators.T.shape)
    for index, (is_known, classes, class_probabilities, _) in enumerate(
        _iterate_labels(indicators, probabilities)
    ):
        aucs[index], influences[index, is_known] = compute_auc_influence(classes, class_probabilities)
    influences[np.isnan(aucs)] = nan
    return aucs, influences


def compute_mean_influences(indicators: np.ndarray, probabilities: np.ndarray) -> Influences:
    """Compute the influences on the means of ``MultilabelState``, except the AUC.

    Args:
        indicators: ``[rows, labels]`` of 1, 0 or ``UNKNOWN``.
        probabilities: ``[rows, labels]``.
    """
    return _average_binary_influences(compute_classification_influences, indicators, probabilities)


def compute_mean_clinical_influences(indicators: np.ndarray, probabilities: np.ndarray) -> Influences:
    """Compute the influences on the metrics of ``compute_mean_clinical_metrics``.

    Args:
        indicators: ``[rows, labels]`` of 1, 0 or ``UNKNOWN``.
        probabilities: ``[rows, labels]``.
    """
    return _average_binary_influences(compute_clinical_influences, indicators, probabilities)


def compute_mean_clinical_metrics(indicators: np.ndarray, probabilities: np.ndarray) -> Measurements:
    """Average the binary metrics of ``compute_clinical_metrics`` over the labels.

    Args:
        indicators: ``[rows, labels]`` of 1, 0 or ``UNKNOWN``.
        probabilities: ``[rows, labels]``.
    """
    label_metrics = [
        compute_clinical_metrics(classes, class_probabilities, predicted, 1)
        for _, classes, class_probabilities, predicted in _iterate_labels(indicators, probabilities)
        if len(classes)
    ]
    measurements = {}
    for name in label_metrics[0]:
        values, sample_sizes = np.array([metrics[name] for metrics in label_metrics], float).T
        measurements[name] = (compute_nanmean(values), pool_sample_sizes(sample_sizes[~np.isnan(values)]))
    return measurements


def count_label_cases(indicators: np.ndarray, groups: np.ndarray) -> list[dict[str, float]]:
    """Return ``count_effective_samples`` of each label; empty for a label that is constant.

    Args:
        indicators: ``[rows, labels]`` of 1, 0 or ``UNKNOWN``.
        groups: Group indices ``[rows]``.
    """
    counts = []
    for column in indicators.T.astype(np.int64):
        is_known = column != UNKNOWN
        is_constant = len(np.unique(column[is_known])) < 2
        counts.append({} if is_constant else count_effective_samples(column[is_known], groups[is_known], 1))
    return counts


def pool_sample_sizes(sample_sizes: np.ndarray) -> float:
    """Return the effective size of a mean of proportions, which the smallest dominate; NaN without any.

    Args:
        sample_sizes: The denominator ``[proportions]`` of each.
    """
    return float(len(sample_sizes) ** 2 / np.sum(1 / sample_sizes)) if len(sample_sizes) else nan


def _average_binary_influences(
    compute_influences: Callable[..., Influences], indicators: np.ndarray, probabilities: np.ndarray
) -> Influences:
    label_influences = []
    for is_known, classes, class_probabilities, predicted in _iterate_labels(indicators, probabilities):
        if len(classes):
            influences = compute_influences(classes, class_probabilities, predicted, 1)
            label_influences.append({name: np.zeros(len(indicators)) for name in influences})
            for name, values in influences.items():
                label_influences[-1][name][is_known] = values
    return average_influences(label_influences)


def _iterate_labels(
    indicators: np.ndarray, probabilities: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]]:
    """Yield each label as two classes: its known rows, and their classes, probabilities and predictions."""
    for column, label_probabilities in zip(indicators.T, probabilities.T, strict=True):
        is_known = column != UNKNOWN
        known_probabilities = label_probabilities[is_known]
        yield (
            is_known,
            column[is_known].astype(np.int64),
            np.column_stack([1 - known_probabilities, known_probabilities]),
            (known_probabilities >= DECISION_THRESHOLD).astype(np.int64),
        )
