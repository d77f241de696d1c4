"""Multi-label classification: any number of findings for each sample."""

from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from elmtorch.functional.calibration import fit_softmax_calibration
from elmtorch.metrics.base import Measurements, Metric, Predictions
from elmtorch.metrics.influence import Influences
from elmtorch.metrics.multilabel import (
    DECISION_THRESHOLD,
    UNKNOWN,
    MultilabelState,
    compute_label_auc_influences,
    compute_mean_auc_influence,
    compute_mean_clinical_influences,
    compute_mean_clinical_metrics,
    compute_mean_influences,
    count_label_cases,
    pool_sample_sizes,
)
from elmtorch.outcomes.base import HeldOutScores, NamedTensors, Outcome, Settings
from elmtorch.outcomes.classes import MAX_HELD_OUT_SCORE, Classes
from elmtorch.rows import Rows
from elmtorch.utils.errors import validate_choice

LABEL_SEPARATOR = "|"
MIN_STRATUM_SIZE = 5  # a rarer label cannot be in each of the default number of folds
_PRIOR_PSEUDOCOUNT = 0.5  # Jeffreys's prior, so that a label without a training case has a finite logit
_EPSILON = float(np.finfo(np.float64).eps)


@dataclass(frozen=True, kw_only=True)
class Multilabel(Outcome, name="multilabel"):
    """Multi-label classification. Outputs are the probabilities of the labels, which need not sum to 1.

    Each sample has a row of floats: 1 if a label is present, 0 if it is absent, and -1 if that is unknown.

    Attributes:
        labels: The label names, in the order of the probability columns.
        empty_name: The value in the data that means that no label is present.
        stratum_labels: The indices of the labels that splits are balanced on, the rarest first.
        delimiter: The regular expression that separates the labels in one cell of the data, if any does.
    """

    labels: list[str]
    empty_name: str = "none"
    stratum_labels: list[int] = field(default_factory=list)
    delimiter: str | None = None

    label_types = ("indicators",)
    metrics: ClassVar = {
        name: Classes.metrics[name] for name in ("auc", "sensitivity", "specificity", "f1", "log_loss")
    }
    secondary_metrics: ClassVar = Classes.secondary_metrics
    primary_metric_name = "auc"
    chance_level = 0.5
    component_name = "label"
    estimator_type = "classifier"

    @classmethod
    def from_indicators(cls, indicators: np.ndarray, **fields: Any) -> Self:
        """Create an outcome whose strata suit a data set.

        Args:
            indicators: ``[rows, labels]`` of 1, 0 or ``UNKNOWN``.
            **fields: ``labels``, and optionally ``empty_name`` and ``delimiter``.
        """
        stratum_labels = []
        is_unassigned = np.ones(len(indicators), dtype=bool)
        for index in np.argsort((indicators == 1).sum(axis=0), kind="stable").tolist():
            is_member = is_unassigned & (indicators[:, index] == 1)
            remaining_count = np.count_nonzero(is_unassigned & ~is_member)
            if min(np.count_nonzero(is_member), remaining_count) >= MIN_STRATUM_SIZE:
                stratum_labels.append(index)
                is_unassigned &= ~is_member
        return cls(stratum_labels=stratum_labels, **fields)

    # Labels

    @property
    def probability_names(self) -> list[str]:
        return self.labels

    @property
    def component_metrics(self) -> dict[str, Metric]:
        return {f"auc_{name}": Metric(f"AUC of {name}", name) for name in self.labels}

    def get_strata(self, labels: np.ndarray) -> np.ndarray:
        """Return the position, from 1, of each row's first label in ``stratum_labels``, or 0."""
        is_present = labels[:, self.stratum_labels] == 1
        return np.column_stack([~is_present.any(axis=1), is_present]).argmax(axis=1)

    def describe_labels(self, labels: np.ndarray) -> str:
        is_present = labels == 1
        counts = zip(self.labels, is_present.sum(axis=0), strict=True)
        label_list = ", ".join(f"{name} ({count:,})" for name, count in counts)
        row_counts = is_present.sum(axis=1)
        return (
            f"Labels: {label_list}. {np.count_nonzero(row_counts > 1):,} samples have several, and "
            f"{np.count_nonzero(row_counts == 0):,} have none."
        )

    def tabulate_labels(self, labels: np.ndarray) -> dict[str, Any]:
        """Join the names of each row's labels. One that is unknown is followed by a question mark."""
        patterns, pattern_indices = np.unique(labels, axis=0, return_inverse=True)
        texts = [self._join_names(pattern) for pattern in patterns]
        return {"label": np.array(texts, dtype=object)[pattern_indices]}

    def _join_names(self, indicators: np.ndarray) -> str | None:
        if (indicators == UNKNOWN).all():  # a row without a prediction
            return None
        names = [
            name if value == 1 else f"{name}?"
            for name, value in zip(self.labels, indicators, strict=True)
            if value
        ]
        return LABEL_SEPARATOR.join(names) or self.empty_name

    # Training

    def learn(self, rows: Rows, settings: Settings) -> NamedTensors:
        weights = rows.get_weights()
        positive_counts = weights @ (rows.targets == 1).double()
        known_counts = weights @ (rows.targets != UNKNOWN).double()
        prior = (positive_counts + _PRIOR_PSEUDOCOUNT) / (known_counts + 2 * _PRIOR_PSEUDOCOUNT)
        # Until they are calibrated, scores are converted by the tangent of the logit at the prior.
        return {"prior": prior, "slope": 1 / (2 * prior * (1 - prior)), "offset": prior.logit()}

    def encode(self, rows: Rows, learnt: NamedTensors, settings: Settings) -> tuple[Tensor, Tensor | None]:
        """Center the indicators, with a range of 2. An unknown one becomes 0, which favors neither value."""
        centered_indicators = 2 * (rows.targets.double() - learnt["prior"])
        return centered_indicators.where(rows.targets != UNKNOWN, 0), rows.weights

    def calibrate(self, held_out: HeldOutScores, learnt: NamedTensors, settings: Settings) -> NamedTensors:
        """Fit a logistic curve for each label, on the rows where it is known."""
        scores = held_out.scores.nan_to_num().clamp(-MAX_HELD_OUT_SCORE, MAX_HELD_OUT_SCORE).numpy(force=True)
        weights = held_out.normalized_weights.numpy(force=True)
        groups = held_out.groups.numpy(force=True)
        slopes = np.zeros(len(self.labels))
        offsets = learnt["prior"].logit().numpy(force=True).copy()
        for index, column in enumerate(held_out.labels.numpy(force=True).T):
            is_known = column != UNKNOWN
            if len(np.unique(column[is_known])) < 2:
                continue
            class_slopes, class_offsets = fit_softmax_calibration(
                scores[is_known, index, None] * [0, 1],
                np.eye(2)[column[is_known].astype(np.int64)],
                weights[is_known] / weights[is_known].sum(),
                len(np.unique(groups[is_known])),
                with_offsets=True,
            )
            slopes[index] = class_slopes[1]
            offsets[index] = class_offsets[1] - class_offsets[0]
        return {"slope": held_out.scores.new_tensor(slopes), "offset": held_out.scores.new_tensor(offsets)}

    # Prediction

    def apply_activation(self, scores: Tensor) -> Tensor:
        return scores.sigmoid()

    def select_predictions(self, outputs: Tensor, buffers: NamedTensors) -> Tensor:
        return (outputs >= DECISION_THRESHOLD).long()

    def answer(self, outputs: Tensor, buffers: NamedTensors) -> NamedTensors:
        return {"probabilities": outputs, "predicted": self.select_predictions(outputs, buffers)}

    def columns(self, predictions: Predictions) -> dict[str, Any]:
        columns = {"predicted": self.tabulate_labels(predictions["predicted"])["label"]}
        for name, probabilities in zip(self.labels, predictions["probabilities"].T, strict=True):
            columns[f"probability_{name}"] = probabilities
        return columns

    def average_by_patient(
        self, predictions: Predictions, patient_indices: np.ndarray, threshold: float
    ) -> Predictions:
        probabilities = super().average_by_patient(predictions, patient_indices, threshold)["probabilities"]
        predicted = np.where(np.isnan(probabilities), UNKNOWN, probabilities >= DECISION_THRESHOLD)
        return {"probabilities": probabilities, "predicted": predicted}

    # Explanation

    def compute_explained_value(self, outputs: Tensor, original_output: Tensor) -> Tensor:
        """Return the log-odds of the most probable label."""
        return self.compute_evidence(outputs, {}, original_output, None)

    def compute_evidence(
        self, outputs: Tensor, buffers: NamedTensors, original_output: Tensor, target: Any
    ) -> Tensor:
        """Return the log-odds of the ``target`` label, by default the most probable one."""
        if target is None:
            target = int(original_output.argmax())
        validate_choice("label", target, self.labels if isinstance(target, str) else range(len(self.labels)))
        label_index = self.labels.index(target) if isinstance(target, str) else target
        return outputs[:, label_index].logit(_EPSILON)

    # scikit-learn estimators

    def predict_with_estimator(self, estimator: Any, features: np.ndarray) -> Predictions:
        predictions = self.answer(torch.tensor(estimator.predict_proba(features)), {})
        return {name: values.numpy() for name, values in predictions.items()}

    # Metrics

    def tally(self, labels: np.ndarray, predictions: Predictions) -> MultilabelState:
        return MultilabelState.from_predictions(labels, predictions["probabilities"])

    def reduce_state(self, state: MultilabelState) -> dict[str, float]:
        aucs = state.compute_label_scores()["auc"].tolist()
        return state.compute_scores() | dict(zip(self.component_metrics, aucs, strict=True))

    def compute_secondary_metrics(self, labels: np.ndarray, predictions: Predictions) -> Measurements:
        return compute_mean_clinical_metrics(labels, predictions["probabilities"])

    def losses(self, labels: np.ndarray, predictions: Predictions) -> np.ndarray:
        probabilities = predictions["probabilities"]
        likelihoods = np.where(labels == 1, probabilities, 1 - probabilities).clip(_EPSILON)
        return -np.where(labels == UNKNOWN, 0, np.log(likelihoods)).mean(axis=1)

    def lead_terms(self, labels: np.ndarray, predictions: Predictions) -> tuple[float, np.ndarray]:
        return compute_mean_auc_influence(labels, predictions["probabilities"])

    def compute_influences(self, labels: np.ndarray, predictions: Predictions) -> Influences:
        _, auc_influences = compute_label_auc_influences(labels, predictions["probabilities"])
        influences = dict(zip(self.component_metrics, auc_influences, strict=True))
        return influences | compute_mean_influences(labels, predictions["probabilities"])

    def compute_secondary_influences(self, labels: np.ndarray, predictions: Predictions) -> Influences:
        return compute_mean_clinical_influences(labels, predictions["probabilities"])

    def count_effective_cases(self, labels: np.ndarray, groups: np.ndarray) -> dict[str, float]:
        label_counts = count_label_cases(labels, groups)
        scored = {
            name: counts for name, counts in zip(self.component_metrics, label_counts, strict=True) if counts
        }
        case_counts = {name: counts["auc"] for name, counts in scored.items()}
        for name in ("auc", "sensitivity", "specificity", "f1") if scored else ():
            case_counts[name] = pool_sample_sizes(np.array([counts[name] for counts in scored.values()]))
        return case_counts

    def compute_min_variance(self, labels: np.ndarray, groups: np.ndarray, test_fraction: float) -> float:
        binary_outcome = Classes(classes=["absent", "present"], positive=1)
        variances = []
        for column in labels.T.astype(np.int64):
            is_known = column != UNKNOWN
            if len(np.unique(column[is_known])) == 2:
                variances.append(
                    binary_outcome.compute_min_variance(column[is_known], groups[is_known], test_fraction)
                )
        return sum(variances) / max(len(variances), 1) ** 2
