"""The interface that hides the prediction task from training, evaluation and export."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
from torch import Tensor

from elmtorch.functional.cox import CauseSpecificLikelihood, PartialLikelihood
from elmtorch.functional.losses import LOSSES
from elmtorch.metrics.base import Measurements, Metric, MetricState, Predictions
from elmtorch.metrics.influence import Influences
from elmtorch.rows import Rows
from elmtorch.utils.errors import InputError

NamedTensors = dict[str, Tensor]
Settings = Mapping[str, Any]  # the fields of a Recipe
FitnessFunction = Callable[[Tensor, Tensor, Tensor], Tensor]

OUTCOMES: dict[str, type[Outcome]] = {}  # keyed by the value of the ``outcome`` setting

# For each classification setting, the values that have no effect and are valid for every outcome.
_NEUTRAL_CLASSIFICATION_SETTINGS: dict[str, list[Any]] = {
    "class_weight": [None],
    "sensitivity": [None],
    "calibration": ["auto", "none"],
}


class HeldOutScores(NamedTuple):
    """Training rows, each scored by a model that was fitted without it.

    Attributes:
        scores: ``[rows, outputs]`` uncalibrated network outputs.
        targets: ``[rows, outputs]`` least-squares targets, as returned by ``Outcome.encode``.
        labels: ``[rows, ...]`` labels before encoding.
        normalized_weights: ``[rows]`` sample weights that sum to 1.
        groups: ``[rows]`` group IDs.
    """

    scores: Tensor
    targets: Tensor
    labels: Tensor
    normalized_weights: Tensor
    groups: Tensor

    @property
    def group_count(self) -> int:
        return len(self.groups.unique())


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """A prediction task. Model files store its fields, so they must have built-in types.

    Every network is fitted by least squares to the targets from ``encode``. A model's outputs are
    ``apply_activation(slope * scores + offset)``, and ``answer`` converts them to named predictions.

    Attributes:
        name: The key in ``OUTCOMES``, given in the class statement: ``class Counts(Outcome, name="counts")``.
        label_types: The type of each label column: "class", "grade", "indicators", "amount", "time" or
            "event".
        metrics: The metrics that are computed in each fold, keyed by their names in ``results.json``.
        secondary_metrics: The metrics that need many samples, computed on the pooled folds of a repeat.
        primary_metric_name: The key in ``metrics`` by which models are ranked and tested.
        chance_level: The expected value of the primary metric for an uninformative model.
        component_name: What each of ``component_metrics`` refers to, such as "label".
        fitness_names: The built-in losses that a swarm can minimize.
        estimator_type: The scikit-learn estimator type for this task, if there is one.
        has_fitted_slope: Whether calibration fits a slope, which reverses the shrinkage of a ridge penalty.
        is_additive: Whether the loss is a sum over rows, which allows training in batches.
        is_stratified: Whether ``get_strata`` can return more than one stratum.
    """

    name: ClassVar[str]
    label_types: ClassVar[tuple[str, ...]]
    metrics: ClassVar[dict[str, Metric]]
    secondary_metrics: ClassVar[dict[str, Metric]] = {}
    primary_metric_name: ClassVar[str]
    chance_level: ClassVar[float]
    component_name: ClassVar[str] = ""
    fitness_names: ClassVar[tuple[str, ...]] = ("mse",)
    estimator_type: ClassVar[str | None] = None
    has_fitted_slope: ClassVar[bool] = True
    is_additive: ClassVar[bool] = True
    is_stratified: ClassVar[bool] = True

    def __init_subclass__(cls, name: str | None = None) -> None:
        if name is not None:
            cls.name = name
            OUTCOMES[name] = cls

    def to_dict(self) -> dict[str, Any]:
        """Return the name and the fields, as model files and ``results.json`` store them."""
        return {"outcome": self.name} | asdict(self)

    # Labels

    @property
    def class_names(self) -> list[str]:
        """The class names that labels index. Empty unless the task is classification."""
        return []

    @property
    def probability_names(self) -> list[str]:
        """The name of each output that is a probability: the classes, or a multilabel outcome's labels."""
        return self.class_names

    @property
    def component_metrics(self) -> dict[str, Metric]:
        """The AUC of each label or threshold. ``reduce_state`` computes them, and reports list them apart."""
        return {}

    @property
    def fold_metrics(self) -> dict[str, Metric]:
        """All the metrics that ``reduce_state`` computes."""
        return self.metrics | self.component_metrics

    def get_strata(self, labels: np.ndarray) -> np.ndarray:
        """Return the ``[rows]`` integer strata that splits are balanced on.

        Args:
            labels: ``[rows, ...]`` labels.
        """
        return np.zeros(len(labels), dtype=np.int64)

    def describe_labels(self, labels: np.ndarray) -> str:
        """Return the line about the labels in a data set's summary.

        Args:
            labels: ``[rows, ...]`` labels.
        """
        raise NotImplementedError

    def tabulate_labels(self, labels: np.ndarray) -> dict[str, Any]:
        """Convert labels to table columns, keyed by column name.

        Args:
            labels: ``[rows, ...]`` labels.
        """
        return {"label": labels}

    # Validation

    def validate_settings(self, settings: Settings) -> None:
        """Raise ``InputError`` if a setting does not apply to this outcome.

        Args:
            settings: The fields of a ``Recipe``.
        """
        fitness = settings["fitness"]
        if fitness in LOSSES and fitness not in self.fitness_names:
            choices = ", ".join(self.fitness_names)
            raise InputError(f"fitness={fitness!r} does not apply to {self.name}. Choose from: {choices}.")
        for name, neutral_values in _NEUTRAL_CLASSIFICATION_SETTINGS.items():
            if settings[name] not in neutral_values:
                raise InputError(f"{name}={settings[name]!r} applies to classes, and not to {self.name}.")

    def validate_monitored_metric(self, metric_name: str) -> None:
        """Raise ``InputError`` if a callback cannot monitor this metric.

        Args:
            metric_name: A key of ``metrics``.
        """

    def require_positive_class(self, requester: str) -> None:
        """Raise ``InputError`` unless there are two classes and the positive class is known.

        Args:
            requester: The setting or feature that needs the positive class, for the error message.
        """
        actual = f"{len(self.class_names)} classes" if self.class_names else f"outcome={self.name!r}"
        raise InputError(f"{requester} needs exactly two classes; got {actual}.")

    # Training

    def learn(self, rows: Rows, settings: Settings) -> NamedTensors:
        """Compute the model's ``prior`` and its initial buffers from the training labels.

        Args:
            rows: The training rows.
            settings: The fields of a ``Recipe``.
        """
        raise NotImplementedError

    def update_buffers(self, rows: Rows, buffers: NamedTensors) -> NamedTensors:
        """Return the buffers that change when the model is also trained on ``rows``.

        Args:
            rows: The additional training rows.
            buffers: The current values of the buffers from ``learn``.
        """
        return {}

    def encode(self, rows: Rows, learnt: NamedTensors, settings: Settings) -> tuple[Tensor, Tensor | None]:
        """Convert labels to least-squares targets.

        Args:
            rows: The rows to encode.
            learnt: The buffers from ``learn``.
            settings: The fields of a ``Recipe``.

        Returns:
            The ``[rows, outputs]`` targets, and ``[rows]`` sample weights or None for equal weights.
        """
        raise NotImplementedError

    def get_fitness_function(self, name: str) -> FitnessFunction:
        """Return a loss as a function of the candidates' scores, the targets and the normalized weights.

        Args:
            name: One of ``fitness_names``.
        """
        return LOSSES[name].function

    def create_likelihood(
        self, labels: Tensor, weights: Tensor
    ) -> PartialLikelihood | CauseSpecificLikelihood | None:
        """Create the likelihood that a closed-form readout maximizes, or return None for least squares.

        Args:
            labels: ``[rows, ...]`` labels.
            weights: ``[rows]`` sample weights.
        """
        return None

    def calibrate(self, held_out: HeldOutScores, learnt: NamedTensors, settings: Settings) -> NamedTensors:
        """Fit the calibration, and return the buffers that it changes.

        Args:
            held_out: The held-out scores of the training rows.
            learnt: The buffers from ``learn``.
            settings: The fields of a ``Recipe``.
        """
        raise NotImplementedError

    # Prediction

    def apply_activation(self, scores: Tensor) -> Tensor:
        """Convert calibrated scores to outputs of the same shape.

        Args:
            scores: ``[..., outputs]`` values of ``slope * scores + offset``.
        """
        return scores

    def constrain_outputs(self, outputs: Tensor, buffers: NamedTensors) -> Tensor:
        """Limit outputs to the range that the model allows.

        Args:
            outputs: ``[..., outputs]`` values from ``apply_activation``.
            buffers: The model's calibration buffers.
        """
        return outputs

    def select_predictions(self, outputs: Tensor, buffers: NamedTensors) -> Tensor:
        """Return each row's point prediction: a class index for classification, else the outputs.

        Args:
            outputs: ``[..., outputs]`` model outputs.
            buffers: The model's calibration buffers.
        """
        return outputs

    def answer(self, outputs: Tensor, buffers: NamedTensors) -> NamedTensors:
        """Convert outputs to named predictions, which are also the outputs of an exported graph.

        Args:
            outputs: ``[rows, outputs]`` model outputs.
            buffers: The model's calibration buffers.
        """
        raise NotImplementedError

    def columns(self, predictions: Predictions) -> dict[str, Any]:
        """Convert predictions to table columns, keyed by column name.

        Args:
            predictions: The named predictions from ``answer``, as arrays.
        """
        raise NotImplementedError

    def average_by_patient(
        self, predictions: Predictions, patient_indices: np.ndarray, threshold: float
    ) -> Predictions:
        """Average the predictions of each patient's rows.

        Args:
            predictions: ``[rows, ...]`` named predictions.
            patient_indices: ``[rows]`` consecutive patient indices, starting at 0.
            threshold: The model's decision threshold, or NaN if it has none.

        Returns:
            ``[patients, ...]`` named predictions.
        """
        row_counts = np.bincount(patient_indices)
        means = {}
        for name, values in predictions.items():
            sums = np.zeros((len(row_counts), *values.shape[1:]))
            np.add.at(sums, patient_indices, values)
            means[name] = (sums.T / row_counts).T
        return means

    def replace_times(self, times: Sequence[float], buffers: NamedTensors) -> Outcome:
        """Return a copy of this outcome that predicts survival at other times.

        Args:
            times: Non-negative times, in the unit of the follow-up time.
            buffers: The model's calibration buffers.
        """
        raise InputError(f"times={times!r} applies only to a survival model; this model is for {self.name}.")

    # Explanation

    def compute_explained_value(self, outputs: Tensor, original_output: Tensor) -> Tensor:
        """Return the ``[copies]`` values that Shapley contributions decompose.

        Args:
            outputs: ``[copies, outputs]`` model outputs for perturbed copies of one row.
            original_output: ``[1, outputs]`` model output for the unperturbed row.
        """
        return outputs[:, 0]

    def compute_evidence(
        self, outputs: Tensor, buffers: NamedTensors, original_output: Tensor, target: Any
    ) -> Tensor:
        """Return the ``[copies]`` values whose decrease under occlusion a heat map shows.

        Args:
            outputs: ``[copies, outputs]`` model outputs for occluded copies of one image.
            buffers: The model's calibration buffers.
            original_output: ``[1, outputs]`` model output for the image without occlusion.
            target: The name or index of the class to explain. None selects the predicted class, and is the
                only valid value for other outcomes.
        """
        raise NotImplementedError

    # scikit-learn estimators

    def estimator_labels(self, labels: np.ndarray) -> np.ndarray:
        """Convert labels to the ``y`` of a scikit-learn estimator.

        Args:
            labels: ``[rows, ...]`` labels.
        """
        return labels

    def predict_with_estimator(self, estimator: Any, features: np.ndarray) -> Predictions | None:
        """Return an estimator's named predictions, or None if its ``predict`` output needs calibration.

        Args:
            estimator: A fitted scikit-learn estimator.
            features: ``[rows, features]`` inputs.
        """
        return None

    # Metrics

    def tally(self, labels: np.ndarray, predictions: Predictions) -> MetricState:
        """Accumulate the sums from which ``metrics`` are computed. The states of several folds can be added.

        Args:
            labels: ``[rows, ...]`` labels.
            predictions: ``[rows, ...]`` named predictions.
        """
        raise NotImplementedError

    def reduce_state(self, state: Any) -> dict[str, float]:
        """Compute ``metrics`` from accumulated sums.

        Args:
            state: A state from ``tally``, or a sum of such states.
        """
        return state.compute_scores()

    def compute_metrics(self, labels: np.ndarray, predictions: Predictions) -> dict[str, float]:
        """Compute ``metrics`` on one set of samples.

        Args:
            labels: ``[rows, ...]`` labels.
            predictions: ``[rows, ...]`` named predictions.
        """
        return self.reduce_state(self.tally(labels, predictions))

    def compute_secondary_metrics(self, labels: np.ndarray, predictions: Predictions) -> Measurements:
        """Compute ``secondary_metrics`` on one set of samples.

        Args:
            labels: ``[rows, ...]`` labels.
            predictions: ``[rows, ...]`` named predictions.
        """
        return {}

    def losses(self, labels: np.ndarray, predictions: Predictions) -> np.ndarray:
        """Compute the ``[rows]`` losses that tuning and permutation importance use.

        Args:
            labels: ``[rows, ...]`` labels.
            predictions: ``[rows, ...]`` named predictions.
        """
        raise NotImplementedError

    def lead_terms(self, labels: np.ndarray, predictions: Predictions) -> tuple[float, np.ndarray]:
        """Compute the primary metric and the ``[rows]`` influence values that determine its variance.

        Args:
            labels: ``[rows, ...]`` labels.
            predictions: ``[rows, ...]`` named predictions.
        """
        raise NotImplementedError

    def compute_influences(self, labels: np.ndarray, predictions: Predictions) -> Influences:
        """Compute the influence values of ``metrics`` other than the primary one.

        The variance of a metric that is omitted comes from a jackknife, which is slower and less precise.

        Args:
            labels: ``[rows, ...]`` labels.
            predictions: ``[rows, ...]`` named predictions.
        """
        return {}

    def compute_secondary_influences(self, labels: np.ndarray, predictions: Predictions) -> Influences:
        """Compute the influence values of ``secondary_metrics``. Any of them may be omitted.

        Args:
            labels: ``[rows, ...]`` labels.
            predictions: ``[rows, ...]`` named predictions.
        """
        return {}

    def count_effective_cases(self, labels: np.ndarray, groups: np.ndarray) -> dict[str, float]:
        """Return the maximum effective sample size of each metric that is a proportion.

        Args:
            labels: ``[rows, ...]`` labels.
            groups: ``[rows]`` group IDs.
        """
        raise NotImplementedError

    def compute_min_variance(self, labels: np.ndarray, groups: np.ndarray, test_fraction: float) -> float:
        """Return a lower bound for the variance of one split's primary metric under the null hypothesis.

        The bound is 0 unless the splits are too small for their sample variance to be reliable.

        Args:
            labels: ``[rows, ...]`` labels.
            groups: ``[rows]`` group IDs.
            test_fraction: The fraction of the samples that one split tests.
        """
        return 0.0

    def get_result_details(self, state: Any) -> dict[str, Any]:
        """Return the entries that ``results.json`` stores for a model in addition to its metrics.

        Args:
            state: The model's metric state, summed over all splits.
        """
        return {}

    def get_table_details(self, state: Any) -> dict[str, Any]:
        """Return the columns that ``Results.table`` shows for a model in addition to its metrics.

        Args:
            state: The model's metric state, summed over all splits.
        """
        return {}


def raise_for_target_class(target: object) -> None:
    """Raise ``InputError`` if a class is requested from a model that has no classes.

    Args:
        target: The ``target`` argument of ``Outcome.compute_evidence``.
    """
    if target is not None:
        raise InputError(f"target must be None for a model without classes; got {target!r}.")
