"""Metrics of continuous predictions and their prediction intervals."""

from dataclasses import dataclass
from math import nan, sqrt
from typing import Any, Self

import numpy as np

from elmtorch.metrics.base import MetricState
from elmtorch.metrics.influence import Influences, compute_mean_influence

MIN_RELATIVE_VARIANCE = 1e-14  # of the mean square; a smaller variance is the rounding error of a constant


@dataclass
class RegressionState(MetricState):
    """The sums from which regression metrics are computed.

    Attributes:
        sample_count: The number of samples.
        target_sum: The sum of the targets.
        squared_target_sum: The sum of their squares.
        squared_error_sum: The sum of the squared errors.
        absolute_error_sum: The sum of the absolute errors.
        covered_count: The number of targets within their prediction intervals; NaN without intervals.
    """

    sample_count: int
    target_sum: float
    squared_target_sum: float
    squared_error_sum: float
    absolute_error_sum: float
    covered_count: float

    @classmethod
    def from_predictions(
        cls, targets: np.ndarray, predicted: np.ndarray, lower: np.ndarray, upper: np.ndarray
    ) -> Self:
        """Sum the predictions of one fold.

        Args:
            targets: Observed values ``[rows]``.
            predicted: Predicted values ``[rows]``.
            lower: Lower bounds ``[rows]`` of the prediction intervals; NaN if the model has none.
            upper: Upper bounds ``[rows]`` of the prediction intervals.
        """
        errors = targets - predicted
        # Extended precision limits the cancellation in `total_sum_of_squares` for targets far from zero.
        extended_targets: Any = targets.astype(np.longdouble)
        is_covered = (lower <= targets) & (targets <= upper)
        return cls(
            sample_count=len(targets),
            target_sum=extended_targets.sum(),
            squared_target_sum=np.square(extended_targets).sum(),
            squared_error_sum=errors @ errors,
            absolute_error_sum=np.abs(errors).sum(),
            covered_count=nan if np.isnan(lower).any() else int(is_covered.sum()),
        )

    @property
    def total_sum_of_squares(self) -> float:
        """The sum of the squared deviations of the targets from their mean."""
        return float(self.squared_target_sum - self.target_sum**2 / self.sample_count)

    @property
    def is_complete(self) -> bool:
        """Whether the targets vary, which R squared requires."""
        return bool(self.total_sum_of_squares > MIN_RELATIVE_VARIANCE * self.squared_target_sum)

    def compute_scores(self) -> dict[str, float]:
        """Compute R squared, RMSE, MAE and the coverage of the prediction intervals."""
        return {
            "r2": float(1 - self.squared_error_sum / self.total_sum_of_squares) if self.is_complete else nan,
            "rmse": sqrt(max(self.squared_error_sum, 0) / self.sample_count),
            "mae": float(self.absolute_error_sum / self.sample_count),
            "coverage": float(self.covered_count / self.sample_count),
        }


def compute_error_influences(
    targets: np.ndarray, predicted: np.ndarray, lower: np.ndarray, upper: np.ndarray
) -> Influences:
    """Compute the influences on RMSE, MAE and the coverage of the prediction intervals.

    Args:
        targets: Observed values ``[rows]``.
        predicted: Predicted values ``[rows]``.
        lower: Lower bounds ``[rows]`` of the prediction intervals.
        upper: Upper bounds ``[rows]`` of the prediction intervals.
    """
    errors = targets - predicted
    rmse = sqrt(errors @ errors / len(errors))
    return {
        "rmse": compute_mean_influence(errors**2) / (2 * rmse or 1),
        "mae": compute_mean_influence(np.abs(errors)),
        "coverage": compute_mean_influence((lower <= targets) & (targets <= upper)),
    }


def compute_r2_influence(targets: np.ndarray, predicted: np.ndarray) -> tuple[float, np.ndarray]:
    """Return R squared and each row's influence ``[rows]`` on it. R squared is NaN for constant targets.

    Args:
        targets: Observed values ``[rows]``.
        predicted: Predicted values ``[rows]``.
    """
    if not np.ptp(targets):
        return nan, np.zeros(len(targets))
    squared_errors = (targets - predicted) ** 2
    squared_deviations = (targets - targets.mean()) ** 2
    total_sum_of_squares = squared_deviations.sum()
    unexplained_fraction = squared_errors.sum() / total_sum_of_squares
    influence = (unexplained_fraction * squared_deviations - squared_errors) / total_sum_of_squares
    return float(1 - unexplained_fraction), influence
