"""Regression with prediction intervals."""

from dataclasses import dataclass
from math import inf
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from elmtorch.functional.calibration import compute_conformal_margins
from elmtorch.metrics.base import Metric, Predictions, format_number
from elmtorch.metrics.influence import Influences
from elmtorch.metrics.regression import RegressionState, compute_error_influences, compute_r2_influence
from elmtorch.outcomes.base import HeldOutScores, NamedTensors, Outcome, Settings, raise_for_target_class
from elmtorch.rows import Rows

INTERVAL_COVERAGE = 0.9  # the nominal fraction of new labels inside their prediction interval
_MIN_RELATIVE_STD = 1e-12  # a smaller ratio to the mean is the rounding error of a constant label


@dataclass(frozen=True, kw_only=True)
class Regression(Outcome, name="regression"):
    """Regression. Labels and outputs are real numbers, and an estimator may have several for each row.

    The buffer ``margins`` holds the offsets from an output to the two ends of its prediction interval. The
    buffers ``floor`` and ``prediction_floor`` are the lower bounds of the interval and of the prediction: 0
    if no training label was negative, else minus infinity. Without ``prediction_floor``, which model formats
    1 to 3 lack, the prediction is unbounded.
    """

    label_types = ("amount",)
    metrics: ClassVar = {
        "r2": Metric("R\N{SUPERSCRIPT TWO}", "R2", bounds=(-inf, 1), is_pooled=True),
        "rmse": Metric("RMSE", is_loss=True, has_unit=True, is_pooled=True),
        "mae": Metric("MAE", is_loss=True, has_unit=True),
        "coverage": Metric("Coverage"),
    }
    primary_metric_name = "r2"
    chance_level = 0.0
    fitness_names = ("mse", "mae")
    estimator_type = "regressor"
    has_fitted_slope = False
    is_stratified = False  # folds matched on the label would understate the sampling variance of a score

    def describe_labels(self, labels: np.ndarray) -> str:
        minimum, median, maximum = map(format_number, np.quantile(labels, [0, 0.5, 1]))
        return f"Regression on values from {minimum} to {maximum}, with a median of {median}."

    # Training

    def learn(self, rows: Rows, settings: Settings) -> NamedTensors:
        labels = _reshape_to_2d(rows.targets).double()
        weights = rows.get_weights()
        normalized_weights = weights / weights.sum()
        mean = normalized_weights @ labels
        std = (normalized_weights @ (labels - mean).square()).sqrt()
        buffers = {
            "prior": mean,
            "slope": std.where(std > _MIN_RELATIVE_STD * mean.abs(), 0),
            "offset": mean,
            "margins": mean.new_full((2, len(mean)), torch.nan),
        }
        return buffers | self.update_buffers(rows, {"floor": torch.zeros_like(mean)})

    def update_buffers(self, rows: Rows, buffers: NamedTensors) -> NamedTensors:
        if not len(rows):
            return {}
        has_negative_label = (_reshape_to_2d(rows.targets) < 0).any(dim=0)
        floor = buffers["floor"].masked_fill(has_negative_label, -inf)
        return {"floor": floor, "prediction_floor": floor}

    def encode(self, rows: Rows, learnt: NamedTensors, settings: Settings) -> tuple[Tensor, Tensor | None]:
        """Standardize the labels. A constant label becomes 0."""
        inverse_std = (1 / learnt["slope"]).nan_to_num(posinf=0)
        centered_labels = _reshape_to_2d(rows.targets).double() - learnt["offset"]
        return centered_labels * inverse_std, rows.weights

    def calibrate(self, held_out: HeldOutScores, learnt: NamedTensors, settings: Settings) -> NamedTensors:
        """Fit the margins of the prediction interval to the held-out residuals."""
        outputs = held_out.scores.nan_to_num() * learnt["slope"] + learnt["offset"]
        observed = held_out.targets * learnt["slope"] + learnt["offset"]
        residuals = (observed - self.constrain_outputs(outputs, learnt)).numpy(force=True)
        weights = held_out.normalized_weights.numpy(force=True)
        margins = [
            compute_conformal_margins(output_residuals, weights, held_out.group_count, INTERVAL_COVERAGE)
            for output_residuals in residuals.T
        ]
        return {"margins": held_out.scores.new_tensor(np.column_stack(margins))}

    # Prediction

    def constrain_outputs(self, outputs: Tensor, buffers: NamedTensors) -> Tensor:
        floor = buffers.get("prediction_floor")
        return outputs if floor is None else torch.where(outputs < floor, floor, outputs)

    def answer(self, outputs: Tensor, buffers: NamedTensors) -> NamedTensors:
        floor = buffers["floor"]
        low = outputs + buffers["margins"][0]
        high = outputs + buffers["margins"][1]
        # An unbounded prediction can lie below the floor, and its interval must still contain it.
        min_low = torch.where(outputs < floor, outputs, floor)
        predictions = {
            "predicted": outputs,
            "low": torch.where(low < floor, min_low, low),
            "high": torch.where(high < floor, floor, high),
        }
        if outputs.shape[1] == 1:
            return {name: values[:, 0] for name, values in predictions.items()}
        return predictions

    def columns(self, predictions: Predictions) -> dict[str, Any]:
        if predictions["predicted"].ndim == 1:
            return dict(predictions)
        columns = {}
        for name, values in predictions.items():
            for output_index, column in enumerate(values.T):
                columns[f"{name}_{output_index}"] = column
        return columns

    # Explanation

    def compute_evidence(
        self, outputs: Tensor, buffers: NamedTensors, original_output: Tensor, target: Any
    ) -> Tensor:
        """Return the first output, in standard deviations of the label."""
        raise_for_target_class(target)
        return (outputs / buffers["slope"])[:, 0]

    # Metrics

    def tally(self, labels: np.ndarray, predictions: Predictions) -> RegressionState:
        return RegressionState.from_predictions(
            labels, predictions["predicted"], predictions["low"], predictions["high"]
        )

    def losses(self, labels: np.ndarray, predictions: Predictions) -> np.ndarray:
        residuals = _reshape_to_2d(labels) - _reshape_to_2d(predictions["predicted"])
        return np.square(residuals).mean(axis=1)

    def lead_terms(self, labels: np.ndarray, predictions: Predictions) -> tuple[float, np.ndarray]:
        return compute_r2_influence(labels, predictions["predicted"])

    def compute_influences(self, labels: np.ndarray, predictions: Predictions) -> Influences:
        return compute_error_influences(
            labels, predictions["predicted"], predictions["low"], predictions["high"]
        )

    def count_effective_cases(self, labels: np.ndarray, groups: np.ndarray) -> dict[str, float]:
        return {"coverage": len(np.unique(groups))}


def _reshape_to_2d(values: Any) -> Any:
    """Reshape a tensor or an array to ``[rows, outputs]``."""
    return values.reshape(len(values), -1)
