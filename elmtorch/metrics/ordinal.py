"""Metrics of ordered grades: ordinal concordance, weighted kappa, and the AUC at each threshold."""

from dataclasses import dataclass
from math import nan
from typing import Self

import numpy as np

from elmtorch.metrics.base import MetricState
from elmtorch.metrics.classification import compute_log_losses
from elmtorch.metrics.influence import Influences, compute_mean_influence
from elmtorch.metrics.multilabel import MultilabelState


@dataclass
class OrdinalState(MetricState):
    """The counts from which ordinal metrics are computed. Pooling creates no pairs across folds.

    Attributes:
        confusion: Counts ``[true grade, predicted grade]``.
        pair_count: The number of pairs of samples with different grades.
        concordant_count: The number of those pairs that the expected grade orders correctly. A tie is half.
        total_log_loss: The sum of the samples' log losses.
        thresholds: The counts for "at least this grade", from the second grade on.
    """

    confusion: np.ndarray
    pair_count: float
    concordant_count: float
    total_log_loss: float
    thresholds: MultilabelState

    @classmethod
    def from_predictions(
        cls, grades: np.ndarray, probabilities: np.ndarray, cumulative: np.ndarray, predicted: np.ndarray
    ) -> Self:
        """Count the predictions of one fold.

        Args:
            grades: True grade indices ``[rows]``.
            probabilities: ``[rows, grades]``.
            cumulative: ``[rows, grades - 1]`` probabilities of at least each grade from the second on.
            predicted: Predicted grade indices ``[rows]``.
        """
        grade_count = probabilities.shape[1]
        cell_counts = np.bincount(grades * grade_count + predicted, minlength=grade_count**2)
        concordant_counts, pair_counts = _count_pairs(grades, cumulative.sum(axis=1))
        return cls(
            cell_counts.reshape(grade_count, grade_count),
            float(pair_counts.sum() / 2),
            float(concordant_counts.sum() / 2),
            float(compute_log_losses(grades, probabilities).sum()),
            MultilabelState.from_predictions(binarize_grades(grades, grade_count), cumulative),
        )

    @property
    def is_complete(self) -> bool:
        """Whether every grade is present."""
        return bool(self.confusion.sum(axis=1).all())

    @property
    def recalls(self) -> np.ndarray:
        """The recall ``[grades]`` of each grade; NaN for an absent grade."""
        with np.errstate(invalid="ignore"):
            return self.confusion.diagonal() / self.confusion.sum(axis=1)

    def compute_scores(self) -> dict[str, float]:
        sample_count = self.confusion.sum()
        true_grades, predicted_grades = np.indices(self.confusion.shape)
        distances = np.abs(true_grades - predicted_grades)
        chance_confusion = np.outer(self.confusion.sum(axis=1), self.confusion.sum(axis=0)) / sample_count
        chance_disagreement = np.sum(chance_confusion * distances**2)
        disagreement = np.sum(self.confusion * distances**2)
        return {
            "c_index": self.concordant_count / self.pair_count if self.pair_count else nan,
            "weighted_kappa": float(1 - disagreement / chance_disagreement) if chance_disagreement else nan,
            "mae": float(np.sum(self.confusion * distances) / sample_count),
            "accuracy": float(self.confusion.trace() / sample_count),
            "log_loss": float(self.total_log_loss / sample_count),
        }


def binarize_grades(grades: np.ndarray, grade_count: int) -> np.ndarray:
    """Return ``[rows, grades - 1]`` indicators of at least each grade from the second on.

    Args:
        grades: Grade indices ``[rows]``.
        grade_count: The number of grades.
    """
    return (grades[:, None] >= np.arange(1, grade_count)).astype(float)


def compute_ordinal_concordance_influence(grades: np.ndarray, scores: np.ndarray) -> tuple[float, np.ndarray]:
    """Return the fraction of pairs of different grades in the right order, and each row's influence on it.

    This is Harrell's c, or (1 + Somers' D) / 2. With two grades it is the AUC.

    Args:
        grades: True grade indices ``[rows]``.
        scores: ``[rows]`` values that should increase with the grade.
    """
    concordant_counts, pair_counts = _count_pairs(grades, scores)
    if not pair_counts.any():
        return nan, np.zeros(len(grades))
    concordance = concordant_counts.sum() / pair_counts.sum()
    return float(concordance), 2 * (concordant_counts - concordance * pair_counts) / pair_counts.sum()


def compute_ordinal_influences(
    grades: np.ndarray, probabilities: np.ndarray, predicted: np.ndarray
) -> Influences:
    """Compute the influences on the metrics of ``OrdinalState``, except the concordance.

    Args:
        grades: True grade indices ``[rows]``.
        probabilities: ``[rows, grades]``.
        predicted: Predicted grade indices ``[rows]``.
    """
    # Quadratic kappa is 1 minus the mean squared error over that of independent grades and predictions.
    squared_errors = np.square(grades - predicted).astype(float)
    chance_errors = np.square(grades - predicted.mean()) + np.square(predicted - grades.mean())
    chance_error = grades.var() + predicted.var() + (grades.mean() - predicted.mean()) ** 2
    with np.errstate(invalid="ignore", divide="ignore"):
        kappa_terms = (chance_errors * squared_errors.mean() / chance_error - squared_errors) / chance_error
    return {
        "weighted_kappa": compute_mean_influence(kappa_terms),
        "mae": compute_mean_influence(np.sqrt(squared_errors)),
        "accuracy": compute_mean_influence(grades == predicted),
        "log_loss": compute_mean_influence(compute_log_losses(grades, probabilities)),
    }


def _count_pairs(grades: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the number of concordant pairs ``[rows]``, and of all pairs, that each row is in."""
    concordant_counts = np.zeros(len(grades))
    for grade in np.unique(grades):
        sorted_scores = np.sort(scores[grades == grade])
        below_counts = (sorted_scores.searchsorted(scores) + sorted_scores.searchsorted(scores, "right")) / 2
        concordant_counts += (grades > grade) * below_counts
        concordant_counts += (grades < grade) * (len(sorted_scores) - below_counts)
    return concordant_counts, len(grades) - np.bincount(grades)[grades]
