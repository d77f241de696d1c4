"""Binary and multiclass classification."""

import re
from dataclasses import dataclass
from functools import partial
from math import inf
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from elmtorch.functional.calibration import find_sensitivity_threshold, fit_softmax_calibration
from elmtorch.functional.losses import compute_f1_loss
from elmtorch.metrics.base import Measurements, Metric, Predictions
from elmtorch.metrics.classification import (
    ClassificationState,
    compute_auc_influence,
    compute_classification_influences,
    compute_log_losses,
    compute_null_auc_variance,
    count_effective_samples,
)
from elmtorch.metrics.clinical import compute_clinical_influences, compute_clinical_metrics
from elmtorch.metrics.influence import Influences
from elmtorch.outcomes.base import FitnessFunction, HeldOutScores, NamedTensors, Outcome, Settings
from elmtorch.rows import Rows, compute_weighted_counts
from elmtorch.utils.errors import InputError, format_setting, validate_choice

MAX_HELD_OUT_SCORE = 1e3  # an unregularized readout gives unbounded scores on held-out rows
_POSITIVE_CLASS_METRICS = ("sensitivity", "specificity", "f1")
_NUMBER_PATTERN = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?")


@dataclass(frozen=True, kw_only=True)
class Classes(Outcome, name="classes"):
    """Classification. Labels are indices into ``classes``, and outputs are class probabilities.

    Attributes:
        classes: The class names, in the order of the probability columns.
        positive: The index of the positive class. None unless there are two classes.
        positive_is_guess: Whether neither the user nor the class names determined the positive class.
    """

    classes: list[str]
    positive: int | None = None
    positive_is_guess: bool = False

    label_types = ("class",)
    metrics: ClassVar = {
        "accuracy": Metric("Accuracy", "Acc."),
        "balanced_accuracy": Metric("Balanced accuracy", "Bal.\nacc."),
        "sensitivity": Metric("Sensitivity", "Sens."),
        "specificity": Metric("Specificity", "Spec."),
        "f1": Metric("F1"),
        "auc": Metric("AUC"),
        "log_loss": Metric("Log loss", "Log\nloss", is_loss=True),
    }
    secondary_metrics: ClassVar = {
        "ppv": Metric("PPV"),
        "npv": Metric("NPV"),
        "average_precision": Metric("Average precision"),
        "brier": Metric("Brier score", is_loss=True, is_eponym=True),
        "calibration_slope": Metric("Calibration slope", bounds=(-inf, inf)),
        "calibration_intercept": Metric("Calibration intercept", bounds=(-inf, inf), is_marginal=True),
    }
    primary_metric_name = "auc"
    chance_level = 0.5
    fitness_names: ClassVar[tuple[str, ...]] = (
        "error",
        "balanced_error",
        "f1",
        "auc",
        "log_loss",
        "mse",
        "mae",
    )
    estimator_type = "classifier"

    # Labels

    @property
    def class_names(self) -> list[str]:
        return self.classes

    @property
    def positive_name(self) -> str | None:
        return None if self.positive is None else self.classes[self.positive]

    def get_strata(self, labels: np.ndarray) -> np.ndarray:
        return labels

    def describe_labels(self, labels: np.ndarray) -> str:
        counts = np.bincount(labels, minlength=len(self.classes))
        class_list = ", ".join(f"{name} ({count})" for name, count in zip(self.classes, counts, strict=True))
        if self.positive is None:
            return f"Classes: {class_list}."
        caveat = f" (a guess; set it with {format_setting('positive')})" if self.positive_is_guess else ""
        return f"Classes: {class_list}. Positive class: {self.positive_name}{caveat}."

    def tabulate_labels(self, labels: np.ndarray) -> dict[str, Any]:
        names = np.array([*self.classes, None], dtype=object)  # index -1 marks a row without a prediction
        return {"label": names[labels]}

    # Validation

    def validate_settings(self, settings: Settings) -> None:
        if settings["sensitivity"] is not None:
            self.require_positive_class("sensitivity")
        if settings["fitness"] == "f1" and self.positive is not None:
            self.require_positive_class("fitness='f1'")

    def validate_monitored_metric(self, metric_name: str) -> None:
        if metric_name in _POSITIVE_CLASS_METRICS and self.positive is not None:
            self.require_positive_class(f"Monitoring val_{metric_name}")

    def require_positive_class(self, requester: str) -> None:
        if self.positive is None:
            super().require_positive_class(requester)
        if self.positive_is_guess:
            raise InputError(
                f"{requester} depends on which class is positive, which cannot be inferred from the names "
                f"{self.classes[0]!r} and {self.classes[1]!r}. Set it with {format_setting('positive')}."
            )

    # Training

    def learn(self, rows: Rows, settings: Settings) -> NamedTensors:
        weights = rows.get_weights()
        class_counts = compute_weighted_counts(rows.targets, weights, len(self.classes))
        return {"prior": class_counts / weights.sum()}

    def encode(self, rows: Rows, learnt: NamedTensors, settings: Settings) -> tuple[Tensor, Tensor | None]:
        targets = torch.nn.functional.one_hot(rows.targets, len(self.classes)).double()
        if settings["class_weight"] is None:
            return targets, rows.weights
        class_weights = self._compute_class_weights(settings["class_weight"], learnt["prior"])
        return targets, rows.get_weights() * class_weights[rows.targets]

    def _compute_class_weights(self, class_weight: str | dict[Any, float], prior: Tensor) -> Tensor:
        """Resolve the ``class_weight`` setting, "balanced" or a mapping, to ``[classes]`` weights."""
        if not isinstance(class_weight, dict):
            return (1 / (len(self.classes) * prior)).nan_to_num(posinf=1.0)
        weight_by_key = {_normalize_class_key(name): weight for name, weight in class_weight.items()}
        class_keys = [_normalize_class_key(name) for name in self.classes]
        # As in scikit-learn, extra keys are valid if every class has a weight: a fold may lack a class.
        if not set(class_keys) <= set(weight_by_key):
            for name in class_weight:
                if _normalize_class_key(name) not in class_keys:
                    validate_choice("class in class_weight", name, self.classes)
        return prior.new_tensor([weight_by_key.get(key, 1.0) for key in class_keys])

    def get_fitness_function(self, name: str) -> FitnessFunction:
        if name == "f1":
            return partial(compute_f1_loss, positive=self.positive)
        return super().get_fitness_function(name)

    def calibrate(self, held_out: HeldOutScores, learnt: NamedTensors, settings: Settings) -> NamedTensors:
        scores = held_out.scores.nan_to_num().clamp(-MAX_HELD_OUT_SCORE, MAX_HELD_OUT_SCORE)
        method = _resolve_calibration_method(settings)
        buffers = {}
        if method != "none":
            fit_offsets = method == "logistic" and bool(held_out.targets.any(dim=0).all())
            slopes, offsets = fit_softmax_calibration(
                scores.numpy(force=True),
                held_out.targets.numpy(force=True),
                held_out.normalized_weights.numpy(force=True),
                held_out.group_count,
                fit_offsets,
            )
            buffers["slope"] = scores.new_tensor(slopes)
            buffers["offset"] = scores.new_tensor(offsets)
            scores = scores * buffers["slope"] + buffers["offset"]
        if settings["sensitivity"] is not None:
            is_positive = held_out.targets[:, self.positive] > 0
            threshold = find_sensitivity_threshold(
                self.apply_activation(scores)[is_positive, self.positive],
                held_out.normalized_weights[is_positive],
                len(held_out.groups[is_positive].unique()),
                settings["sensitivity"],
            )
            buffers["threshold"] = scores.new_tensor(threshold)
        return buffers

    # Prediction

    def apply_activation(self, scores: Tensor) -> Tensor:
        return scores.softmax(dim=-1)

    def select_predictions(self, outputs: Tensor, buffers: NamedTensors) -> Tensor:
        most_probable_classes = outputs.argmax(dim=-1)
        positive = self.positive
        if positive is None:
            return most_probable_classes
        threshold = buffers["threshold"].to(outputs)
        thresholded_classes = torch.where(outputs[..., positive] >= threshold, positive, 1 - positive)
        return torch.where(threshold.isnan(), most_probable_classes, thresholded_classes)

    def answer(self, outputs: Tensor, buffers: NamedTensors) -> NamedTensors:
        return {"probabilities": outputs, "predicted": self.select_predictions(outputs, buffers)}

    def columns(self, predictions: Predictions) -> dict[str, Any]:
        columns = {"predicted": self.tabulate_labels(predictions["predicted"])["label"]}
        for name, probabilities in zip(self.classes, predictions["probabilities"].T, strict=True):
            columns[f"probability_{name}"] = probabilities
        return columns

    def average_by_patient(
        self, predictions: Predictions, patient_indices: np.ndarray, threshold: float
    ) -> Predictions:
        probabilities = super().average_by_patient(predictions, patient_indices, threshold)["probabilities"]
        buffers = {"threshold": torch.tensor(threshold, dtype=torch.float64)}
        predicted = self.select_predictions(torch.from_numpy(probabilities), buffers)
        return {"probabilities": probabilities, "predicted": predicted.numpy()}

    # Explanation

    def compute_explained_value(self, outputs: Tensor, original_output: Tensor) -> Tensor:
        """Return the log-odds of the positive class, or of the most probable class if none is positive."""
        class_index = int(original_output.argmax()) if self.positive is None else self.positive
        return self.compute_evidence(outputs, {}, original_output, class_index)

    def compute_evidence(
        self, outputs: Tensor, buffers: NamedTensors, original_output: Tensor, target: Any
    ) -> Tensor:
        """Return the log-odds of the ``target`` class."""
        if target is None:
            target = int(self.select_predictions(original_output, buffers))
        is_target = torch.arange(len(self.classes)) == self._get_class_index(target)
        # Sum the other classes, because 1 - p rounds to 0 for a confident prediction.
        probabilities = torch.stack([outputs[:, is_target].sum(dim=1), outputs[:, ~is_target].sum(dim=1)])
        log_target, log_rest = probabilities.clamp(min=torch.finfo(probabilities.dtype).tiny).log()
        return log_target - log_rest

    def _get_class_index(self, name_or_index: str | int) -> int:
        if isinstance(name_or_index, str):
            validate_choice("class", name_or_index, self.classes)
            return self.classes.index(name_or_index)
        validate_choice("class", name_or_index, range(len(self.classes)))
        return name_or_index

    # scikit-learn estimators

    def predict_with_estimator(self, estimator: Any, features: np.ndarray) -> Predictions:
        probabilities = np.zeros((len(features), len(self.classes)))
        probabilities[:, estimator.classes_] = estimator.predict_proba(features)
        predicted = np.asarray(estimator.predict(features), dtype=np.int64).reshape(len(features))
        return {"probabilities": probabilities, "predicted": predicted}

    # Metrics

    def tally(self, labels: np.ndarray, predictions: Predictions) -> ClassificationState:
        return ClassificationState.from_predictions(
            labels, predictions["probabilities"], predictions["predicted"]
        )

    def reduce_state(self, state: ClassificationState) -> dict[str, float]:
        return state.compute_scores(self.positive)

    def compute_secondary_metrics(self, labels: np.ndarray, predictions: Predictions) -> Measurements:
        return compute_clinical_metrics(
            labels, predictions["probabilities"], predictions["predicted"], self.positive
        )

    def losses(self, labels: np.ndarray, predictions: Predictions) -> np.ndarray:
        return compute_log_losses(labels, predictions["probabilities"])

    def lead_terms(self, labels: np.ndarray, predictions: Predictions) -> tuple[float, np.ndarray]:
        return compute_auc_influence(labels, predictions["probabilities"])

    def compute_influences(self, labels: np.ndarray, predictions: Predictions) -> Influences:
        return compute_classification_influences(
            labels, predictions["probabilities"], predictions["predicted"], self.positive
        )

    def compute_secondary_influences(self, labels: np.ndarray, predictions: Predictions) -> Influences:
        return compute_clinical_influences(
            labels, predictions["probabilities"], predictions["predicted"], self.positive
        )

    def count_effective_cases(self, labels: np.ndarray, groups: np.ndarray) -> dict[str, float]:
        return count_effective_samples(labels, groups, self.positive)

    def compute_min_variance(self, labels: np.ndarray, groups: np.ndarray, test_fraction: float) -> float:
        return compute_null_auc_variance(labels, groups, test_fraction)

    def get_result_details(self, state: ClassificationState) -> dict[str, Any]:
        recall_by_class = dict(zip(self.classes, state.recalls.tolist(), strict=True))
        return {"confusion": state.confusion, "recall": recall_by_class}

    def get_table_details(self, state: ClassificationState) -> dict[str, Any]:
        details: dict[str, Any] = {"positive": self.positive_name}
        if self.positive_is_guess:
            for name, recall in self.get_result_details(state)["recall"].items():
                details[f"recall_{name}"] = recall
        return details


def _resolve_calibration_method(settings: Settings) -> str:
    if settings["calibration"] != "auto":
        return settings["calibration"]
    # Temperature scaling preserves the argmax, which is the decision rule of the published ELM.
    is_published_elm = settings["ridge"] == 0 and settings["class_weight"] is None
    return "temperature" if is_published_elm else "logistic"


def _normalize_class_key(name: object) -> float | str:
    """Map the spellings of one class name to one key: 1, "1", 1.0 and True are equal."""
    text = {"True": "1", "False": "0"}.get(str(name), str(name))
    return float(text) if _NUMBER_PATTERN.fullmatch(text) else text
