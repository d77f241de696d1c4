"""Ordered grades, such as stages, under proportional odds."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from elmtorch.functional.calibration import MIN_SLOPE
from elmtorch.functional.proportional_odds import (
    compute_grade_probabilities,
    compute_null_offsets,
    fit_proportional_odds,
    smooth_grades,
)
from elmtorch.metrics.base import Measurements, Metric, Predictions
from elmtorch.metrics.influence import Influences
from elmtorch.metrics.multilabel import (
    compute_label_auc_influences,
    compute_mean_clinical_influences,
    compute_mean_clinical_metrics,
    count_label_cases,
)
from elmtorch.metrics.ordinal import (
    OrdinalState,
    binarize_grades,
    compute_ordinal_concordance_influence,
    compute_ordinal_influences,
)
from elmtorch.outcomes.base import HeldOutScores, NamedTensors, Outcome, Settings
from elmtorch.outcomes.classes import MAX_HELD_OUT_SCORE, Classes
from elmtorch.rows import Rows
from elmtorch.utils.errors import InputError

_UNCALIBRATED_SLOPE = 2.0  # near the standard deviation of the logistic distribution


@dataclass(frozen=True, kw_only=True)
class Ordinal(Classes, name="ordinal"):
    """Classification with ordered classes, the lowest first in ``classes``.

    The network gives one score. The buffer ``offset`` decreases, and ``slope * score + offset[k]`` is the
    log-odds of grade ``k + 1`` or higher, so cumulative probabilities never cross. The outputs are the
    probabilities of the grades, and the predicted grade is their median.
    """

    label_types = ("grade",)
    metrics: ClassVar = {
        "c_index": Metric("Concordance"),
        "weighted_kappa": Metric("Weighted kappa", "Wtd.\nkappa", bounds=(-1, 1), is_pooled=True),
        "mae": Metric("MAE", is_loss=True),
        "accuracy": Classes.metrics["accuracy"],
        "log_loss": Classes.metrics["log_loss"],
    }
    primary_metric_name = "c_index"
    component_name = "threshold"
    fitness_names = ("mse", "mae")

    # Labels

    @property
    def threshold_names(self) -> list[str]:
        """The name of each cumulative probability, such as "II or higher"."""
        return [f"{name} or higher" for name in self.classes[1:]]

    @property
    def component_metrics(self) -> dict[str, Metric]:
        titles = zip(self.classes[1:], self.threshold_names, strict=True)
        return {f"auc_at_least_{name}": Metric(f"AUC of {title}", title) for name, title in titles}

    def describe_labels(self, labels: np.ndarray) -> str:
        counts = zip(self.classes, np.bincount(labels, minlength=len(self.classes)), strict=True)
        return f"Grades: {' < '.join(f'{name} ({count})' for name, count in counts)}."

    # Validation

    def validate_settings(self, settings: Settings) -> None:
        Outcome.validate_settings(self, settings)

    def require_positive_class(self, requester: str) -> None:
        raise InputError(f"{requester} needs exactly two classes; got outcome={self.name!r}.")

    # Training

    def learn(self, rows: Rows, settings: Settings) -> NamedTensors:
        fractions = super().learn(rows, settings)["prior"]
        prior = smooth_grades(fractions.numpy(force=True), float(rows.get_weights().sum()))
        return {
            "prior": fractions.new_tensor(prior),
            "slope": fractions.new_tensor([_UNCALIBRATED_SLOPE]),
            "offset": fractions.new_tensor(compute_null_offsets(prior)),
        }

    def encode(self, rows: Rows, learnt: NamedTensors, settings: Settings) -> tuple[Tensor, Tensor | None]:
        """Standardize the index of each grade."""
        prior = learnt["prior"]
        indices = torch.arange(len(prior)).to(prior)
        centered_indices = indices - prior @ indices
        standardized_indices = centered_indices / (prior @ centered_indices.square()).sqrt()
        return standardized_indices[rows.targets, None], rows.weights

    def calibrate(self, held_out: HeldOutScores, learnt: NamedTensors, settings: Settings) -> NamedTensors:
        """Fit a proportional odds model to the held-out scores."""
        scores = held_out.scores.nan_to_num().clamp(-MAX_HELD_OUT_SCORE, MAX_HELD_OUT_SCORE).numpy(force=True)
        weights = held_out.normalized_weights.numpy(force=True)
        one_hot_grades = np.eye(len(self.classes))[held_out.labels.numpy(force=True)]
        grade_weights = weights[:, None] * smooth_grades(one_hot_grades, held_out.group_count)
        mean_score = weights @ scores
        slope, offsets = fit_proportional_odds(scores - mean_score, grade_weights, min_coefficient=MIN_SLOPE)
        return {
            "slope": held_out.scores.new_tensor(slope),
            "offset": held_out.scores.new_tensor(offsets - slope * mean_score),
        }

    # Prediction

    def apply_activation(self, scores: Tensor) -> Tensor:
        return compute_grade_probabilities(scores)

    def select_predictions(self, outputs: Tensor, buffers: NamedTensors) -> Tensor:
        return (_accumulate_from_top(outputs) > 0.5).sum(dim=-1)

    def answer(self, outputs: Tensor, buffers: NamedTensors) -> NamedTensors:
        return super().answer(outputs, buffers) | {"cumulative": _accumulate_from_top(outputs)}

    def columns(self, predictions: Predictions) -> dict[str, Any]:
        columns = super().columns(predictions)
        for name, probabilities in zip(self.classes[1:], predictions["cumulative"].T, strict=True):
            columns[f"at_least_{name}"] = probabilities
        return columns

    def average_by_patient(
        self, predictions: Predictions, patient_indices: np.ndarray, threshold: float
    ) -> Predictions:
        means = super().average_by_patient(predictions, patient_indices, threshold)
        return self._derive_predictions(means["probabilities"])

    def _derive_predictions(self, probabilities: np.ndarray) -> Predictions:
        predictions = self.answer(torch.from_numpy(probabilities), {})
        return {name: values.numpy() for name, values in predictions.items()}

    # Explanation

    def compute_explained_value(self, outputs: Tensor, original_output: Tensor) -> Tensor:
        """Return the log-odds of the second grade or higher. Those of other grades differ by a constant."""
        return self.compute_evidence(outputs, {}, original_output, None)

    def compute_evidence(
        self, outputs: Tensor, buffers: NamedTensors, original_output: Tensor, target: Any
    ) -> Tensor:
        """Return the log-odds of a grade above the lowest, or of the lowest if that is the ``target``."""
        log_odds = super().compute_evidence(outputs, buffers, original_output, 0)
        return log_odds if target is not None and self._get_class_index(target) == 0 else -log_odds

    # scikit-learn estimators

    def predict_with_estimator(self, estimator: Any, features: np.ndarray) -> Predictions:
        return self._derive_predictions(super().predict_with_estimator(estimator, features)["probabilities"])

    # Metrics

    def tally(self, labels: np.ndarray, predictions: Predictions) -> Any:
        return OrdinalState.from_predictions(
            labels, predictions["probabilities"], predictions["cumulative"], predictions["predicted"]
        )

    def reduce_state(self, state: Any) -> dict[str, float]:
        aucs = state.thresholds.compute_label_scores()["auc"].tolist()
        return state.compute_scores() | dict(zip(self.component_metrics, aucs, strict=True))

    def compute_secondary_metrics(self, labels: np.ndarray, predictions: Predictions) -> Measurements:
        indicators = binarize_grades(labels, len(self.classes))
        return compute_mean_clinical_metrics(indicators, predictions["cumulative"])

    def lead_terms(self, labels: np.ndarray, predictions: Predictions) -> tuple[float, np.ndarray]:
        return compute_ordinal_concordance_influence(labels, predictions["cumulative"].sum(axis=1))

    def compute_influences(self, labels: np.ndarray, predictions: Predictions) -> Influences:
        indicators = binarize_grades(labels, len(self.classes))
        _, auc_influences = compute_label_auc_influences(indicators, predictions["cumulative"])
        influences = dict(zip(self.component_metrics, auc_influences, strict=True))
        return influences | compute_ordinal_influences(
            labels, predictions["probabilities"], predictions["predicted"]
        )

    def compute_secondary_influences(self, labels: np.ndarray, predictions: Predictions) -> Influences:
        indicators = binarize_grades(labels, len(self.classes))
        return compute_mean_clinical_influences(indicators, predictions["cumulative"])

    def count_effective_cases(self, labels: np.ndarray, groups: np.ndarray) -> dict[str, float]:
        threshold_counts = count_label_cases(binarize_grades(labels, len(self.classes)), groups)
        named_counts = zip(self.component_metrics, threshold_counts, strict=True)
        case_counts = {name: counts["auc"] for name, counts in named_counts if counts}
        # The threshold that divides the samples most evenly has most of the pairs.
        case_counts["c_index"] = max(case_counts.values(), default=1)
        return case_counts | {"accuracy": len(np.unique(groups))}

    def compute_min_variance(self, labels: np.ndarray, groups: np.ndarray, test_fraction: float) -> float:
        is_higher = binarize_grades(labels, len(self.classes)).astype(np.int64)
        most_even_threshold = is_higher.var(axis=0).argmax()
        return super().compute_min_variance(is_higher[:, most_even_threshold], groups, test_fraction)


def _accumulate_from_top(probabilities: Tensor) -> Tensor:
    """Return the ``[..., grades - 1]`` probabilities of at least each grade from the second on."""
    sums = probabilities[..., 1:].flip(-1).cumsum(dim=-1).flip(-1)
    return torch.where(sums > 1, 1, sums)  # rounding
