"""Survival analysis of right-censored times, under proportional cause-specific hazards."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import floor, inf, log10
from numbers import Real
from typing import Any, ClassVar, Self

import numpy as np
import torch
from numpy.lib.recfunctions import unstructured_to_structured
from torch import Tensor

from elmtorch.functional.cox import CauseSpecificLikelihood, PartialLikelihood
from elmtorch.metrics.base import Measurements, Metric, Predictions, format_number
from elmtorch.metrics.horizon import HorizonState, compute_horizon_calibration, compute_horizon_influences
from elmtorch.metrics.influence import Influences, compute_mean_influence
from elmtorch.metrics.survival import (
    CENSORED,
    COMPETING,
    EVENT,
    SurvivalState,
    compute_concordance_influence,
    compute_integrated_brier_scores,
)
from elmtorch.outcomes.base import HeldOutScores, NamedTensors, Outcome, Settings, raise_for_target_class
from elmtorch.rows import Rows
from elmtorch.utils.errors import InputError

_MIN_AT_RISK_FRACTION = 0.1  # with fewer patients at risk, a survival curve cannot be scored reliably
_MIN_TIME_COUNT = 10  # enough points to draw a survival curve and to integrate the Brier score
_MAX_LOG_HAZARD_RATIO = 30  # survival is 0 or 1 at this magnitude, and exp() is far from overflow
_MIN_EVENTS_PER_SPLIT = 2  # with fewer, the variance between splits underestimates that of the concordance
# The cumulative incidence is a sum over the event times. Merging adjacent ones bounds its cost for each row.
_MAX_INCIDENCE_STEPS = 256
_MIN_HAZARD_INCREMENT = 1e-30  # a divisor; it replaces only an increment of 0
_HAZARD_BUFFER_NAMES = ("hazard", "competing_hazard")
_STRUCTURED_LABEL_DTYPE = np.dtype([("event", bool), ("time", float)])  # as in scikit-survival


@dataclass(frozen=True, kw_only=True)
class Survival(Outcome, name="survival"):
    """Survival analysis. Each label is ``[time, status]``, and the first output is the risk.

    A status is 0 for censoring, 1 for the event and 2 for a competing event. The risk is the event's log
    hazard ratio, and the survival probability is ``exp(-hazard * exp(risk))``. The buffer ``hazard`` holds
    the cumulative baseline hazard at the times in the buffer ``hazard_times``.

    A competing event adds a second output and the buffer ``competing_hazard``. Survival is then the absence
    of both events, and the prediction ``incidence`` is the probability of the event.

    Attributes:
        times: The times at which probabilities are predicted.
        event: The value in the data that marks an event, or a list of several.
        censored: The values in the data that mark censoring.
        competing: The values in the data that mark a competing event, or None.
        horizon: The time of the additional prediction ``horizon_incidence`` and its metrics, or None.
    """

    times: list[float]
    event: str | list[str] = "1"
    censored: list[str] = field(default_factory=lambda: ["0"])
    competing: list[str] | None = None
    horizon: float | None = None

    label_types = ("time", "event")
    metrics: ClassVar = {
        "c_index": Metric("Concordance"),
        "integrated_brier": Metric("Integrated Brier score", "Int.\nBrier", is_loss=True),
    }
    primary_metric_name = "c_index"
    chance_level = 0.5
    is_additive = False

    def __post_init__(self) -> None:
        if self.horizon is None:
            return
        time = f"{self.horizon:,.12g}"
        metrics = self.metrics | {"horizon_auc": Metric(f"AUC at {time}", f"AUC at\n{time}", bounds=(0, 1))}
        secondary_metrics = {
            "observed_risk": Metric(f"Observed risk at {time}", bounds=(0, 1), is_marginal=True),
            "expected_risk": Metric(f"Expected risk at {time}", bounds=(0, 1), is_marginal=True),
            "observed_expected_ratio": Metric("Observed-to-expected ratio", is_marginal=True),
            "horizon_brier": Metric(f"Brier score at {time}", is_loss=True, is_eponym=True),
        }
        # They shadow the class attributes, which describe the outcome without a horizon.
        vars(self).update(metrics=metrics, secondary_metrics=secondary_metrics)

    @classmethod
    def from_follow_up_times(cls, follow_up_times: np.ndarray, **event_values: Any) -> Self:
        """Create an outcome with 10 to 24 evenly spaced round times, up to the 90th percentile of follow-up.

        Args:
            follow_up_times: ``[rows]`` times to the event or to censoring.
            **event_values: The fields ``event``, ``censored`` and ``competing``.
        """
        horizon = np.quantile(follow_up_times, 1 - _MIN_AT_RISK_FRACTION)
        if not horizon > 0:
            raise InputError(
                f"At least {_MIN_AT_RISK_FRACTION:.0%} of the follow-up times must be positive; got "
                f"{np.count_nonzero(follow_up_times > 0):,} of {len(follow_up_times):,}."
            )
        step = _choose_time_step(horizon)
        # Rounding to 12 digits turns 0.30000000000000004 into 0.3.
        times = [float(f"{index * step:.12g}") for index in range(1, int(horizon / step) + 1)]
        return cls(times=times, **event_values)

    def to_dict(self) -> dict[str, Any]:
        return {name: value for name, value in super().to_dict().items() if value is not None}

    def replace_horizon(self, horizon: float, labels: np.ndarray) -> Self:
        """Return a copy of this outcome that also predicts and scores the risk at one time.

        Args:
            horizon: The time, in the unit of the follow-up time.
            labels: ``[rows, 2]`` labels, which must include a case and a control at that time.
        """
        if isinstance(horizon, bool) or not (isinstance(horizon, Real) and 0 < horizon < inf):
            raise InputError(f"horizon must be a positive number; got {horizon!r}.")
        times, statuses = labels.T
        first_event_time = times[statuses == EVENT].min(initial=inf)
        is_followed = (times > horizon) | ((times == horizon) & (statuses == CENSORED))
        if horizon < first_event_time or not is_followed.any():
            raise InputError(
                f"horizon must be between the first event ({first_event_time:g}) and the end of follow-up "
                f"({times.max():g}), in the unit of the follow-up time; got {horizon:g}."
            )
        return replace(self, horizon=float(horizon))

    # Labels

    @property
    def event_values(self) -> list[str]:
        """The values in the data that mark an event."""
        return [self.event] if isinstance(self.event, str) else self.event

    @property
    def causes(self) -> tuple[int, ...]:
        """The status that each output models."""
        return (EVENT, COMPETING) if self.competing else (EVENT,)

    def get_strata(self, labels: np.ndarray) -> np.ndarray:
        return (labels[:, 1] == EVENT).astype(np.int64)

    def describe_labels(self, labels: np.ndarray) -> str:
        times, statuses = labels.T
        counts = np.bincount(statuses.astype(np.int64), minlength=COMPETING + 1)
        description = f"{counts[EVENT]:,} events ({', '.join(map(repr, self.event_values))})"
        if self.competing:
            description += (
                f", {counts[COMPETING]:,} competing events ({', '.join(map(repr, self.competing))})"
            )
        return (
            f"Survival: {description} and {counts[CENSORED]:,} censored, followed for up to "
            f"{format_number(times.max())}."
        )

    def tabulate_labels(self, labels: np.ndarray) -> dict[str, Any]:
        return {"time": labels[:, 0], "event": labels[:, 1].astype(np.int64)}

    # Training

    def learn(self, rows: Rows, settings: Settings) -> NamedTensors:
        if not (rows.targets[:, 1] == EVENT).any():
            reason = "are censored or have a competing event" if self.competing else "are censored"
            raise InputError(f"No training row has the event: all {len(rows):,} rows {reason}.")
        weights = rows.get_weights()
        null_risks = weights.new_zeros(len(rows), len(self.causes))
        likelihoods = self._create_cause_likelihoods(rows.targets, weights)
        buffers = {
            "prior": null_risks[0],
            "slope": weights.new_tensor(CauseSpecificLikelihood(likelihoods).slopes),
        }
        return buffers | _fit_baseline_hazards(likelihoods, null_risks)

    def encode(self, rows: Rows, learnt: NamedTensors, settings: Settings) -> tuple[Tensor, Tensor | None]:
        """Return scaled martingale residuals: least squares on them is a Newton step of the Cox model."""
        targets = self.compute_targets(rows.targets, rows.get_weights())
        return learnt["prior"].new_tensor(targets), rows.weights

    def compute_targets(self, labels: Tensor, weights: Tensor) -> np.ndarray:
        """Return the ``[rows, causes]`` least-squares targets.

        Args:
            labels: ``[rows, 2]`` labels.
            weights: ``[rows]`` sample weights.
        """
        likelihood = CauseSpecificLikelihood(self._create_cause_likelihoods(labels, weights))
        _, residuals = likelihood.evaluate(np.zeros((len(labels), len(self.causes))))
        return residuals / (likelihood.event_fraction or 1)

    def create_likelihood(
        self, labels: Tensor, weights: Tensor
    ) -> PartialLikelihood | CauseSpecificLikelihood:
        likelihoods = self._create_cause_likelihoods(labels, weights)
        return CauseSpecificLikelihood(likelihoods) if self.competing else likelihoods[0]

    def calibrate(self, held_out: HeldOutScores, learnt: NamedTensors, settings: Settings) -> NamedTensors:
        """Fit a Cox model to the held-out scores of each cause, with the mean risk centered at 0."""
        likelihoods = self._create_cause_likelihoods(held_out.labels, held_out.normalized_weights)
        scores = held_out.scores.nan_to_num()
        slope = scores.new_tensor(
            list(map(PartialLikelihood.fit_slope, likelihoods, scores.T.numpy(force=True), strict=True))
        )
        offset = -slope * (held_out.normalized_weights @ scores)
        return {"slope": slope, "offset": offset} | _fit_baseline_hazards(
            likelihoods, slope * scores + offset
        )

    def _create_cause_likelihoods(self, labels: Tensor, weights: Tensor) -> list[PartialLikelihood]:
        times, statuses = labels.double().numpy(force=True).T
        row_weights = weights.numpy(force=True)
        return [PartialLikelihood(times, (statuses == cause) * 1.0, row_weights) for cause in self.causes]

    # Prediction

    def answer(self, outputs: Tensor, buffers: NamedTensors) -> NamedTensors:
        hazard_ratios = outputs.clamp(-_MAX_LOG_HAZARD_RATIO, _MAX_LOG_HAZARD_RATIO).exp()
        hazards = _get_baseline_hazards(self.times, buffers, len(self.causes))
        predictions = {"risk": outputs[:, 0], "survival": (-hazard_ratios @ hazards).exp()}
        if self.competing:
            predictions["incidence"] = _compute_incidence(hazard_ratios, hazards[0], buffers)
        if self.horizon is not None:
            hazard = _get_baseline_hazards([self.horizon], buffers, 1)[0]
            if self.competing:
                incidence = _compute_incidence(hazard_ratios, hazard, buffers)
            else:
                incidence = 1 - (-hazard_ratios * hazard).exp()
            predictions["horizon_incidence"] = incidence[:, 0]
        return predictions

    def get_incidence[Array: (np.ndarray, Tensor)](self, predictions: Mapping[str, Array]) -> Array:
        """Return the ``[rows, times]`` probabilities that the event has occurred.

        Args:
            predictions: The named predictions from ``answer``.
        """
        return predictions["incidence"] if self.competing else 1 - predictions["survival"]

    def columns(self, predictions: Predictions) -> dict[str, Any]:
        columns = {"risk": predictions["risk"]}
        if self.horizon is not None:
            columns[f"incidence_{self.horizon:.12g}"] = predictions["horizon_incidence"]
        for name in ["incidence", "survival"] if self.competing else ["survival"]:
            for time, probabilities in zip(self.times, predictions[name].T, strict=True):
                columns[f"{name}_{time:.12g}"] = probabilities
        return columns

    def replace_times(self, times: Sequence[float], buffers: NamedTensors) -> Self:
        time_array = np.atleast_1d(np.asarray(times))
        is_number_list = time_array.ndim == 1 and time_array.dtype.kind in "iuf" and len(time_array) > 0
        if not (is_number_list and (time_array >= 0).all()):
            raise InputError(f"times must be a list of numbers of at least 0; got {times!r}.")
        max_follow_up = buffers["hazard_times"][-1].item()
        if time_array.max() > max_follow_up:
            warnings.warn(
                f"times includes {time_array.max():g}, but the longest follow-up in training was "
                f"{max_follow_up:g}. Survival is held constant after that time.",
                stacklevel=4,
            )
        return replace(self, times=time_array.astype(float).tolist(), horizon=None)

    # Explanation

    def compute_evidence(
        self, outputs: Tensor, buffers: NamedTensors, original_output: Tensor, target: Any
    ) -> Tensor:
        """Return the log hazard ratio."""
        raise_for_target_class(target)
        return outputs[:, 0]

    # scikit-learn estimators

    def estimator_labels(self, labels: np.ndarray) -> np.ndarray:
        return unstructured_to_structured(labels[:, ::-1], _STRUCTURED_LABEL_DTYPE)

    # Metrics

    def tally(self, labels: np.ndarray, predictions: Predictions) -> SurvivalState:
        times, statuses = labels.T
        brier_scores = self.losses(labels, predictions)
        state = SurvivalState.from_predictions(times, statuses, self.get_ranking(predictions), brier_scores)
        if self.horizon is None:
            return state
        return HorizonState.from_state(state, times, statuses, predictions["horizon_incidence"], self.horizon)

    def compute_secondary_metrics(self, labels: np.ndarray, predictions: Predictions) -> Measurements:
        if self.horizon is None:
            return {}
        times, statuses = labels.T
        return compute_horizon_calibration(times, statuses, predictions["horizon_incidence"], self.horizon)

    def losses(self, labels: np.ndarray, predictions: Predictions) -> np.ndarray:
        times, statuses = labels.T
        survival = 1 - predictions["incidence"] if self.competing else predictions["survival"]
        return compute_integrated_brier_scores(times, statuses, survival, self.times)

    def compute_influences(self, labels: np.ndarray, predictions: Predictions) -> Influences:
        # The censoring weights are treated as known, which is slightly conservative.
        influences = {"integrated_brier": compute_mean_influence(self.losses(labels, predictions))}
        return influences | self.compute_secondary_influences(labels, predictions)

    def compute_secondary_influences(self, labels: np.ndarray, predictions: Predictions) -> Influences:
        if self.horizon is None:
            return {}
        times, statuses = labels.T
        return compute_horizon_influences(times, statuses, predictions["horizon_incidence"], self.horizon)

    def lead_terms(self, labels: np.ndarray, predictions: Predictions) -> tuple[float, np.ndarray]:
        times, statuses = labels.T
        return compute_concordance_influence(times, statuses, self.get_ranking(predictions))

    def get_ranking(self, predictions: Predictions) -> np.ndarray:
        """Return the ``[rows]`` values that order patients by their probability of the event.

        The event's hazard does so only without a competing event. With one, the last incidence is used.

        Args:
            predictions: The named predictions from ``answer``.
        """
        return predictions["incidence"][:, -1] if self.competing else predictions["risk"]

    def count_effective_cases(self, labels: np.ndarray, groups: np.ndarray) -> dict[str, float]:
        # As for an AUC, n events against many controls have the variance of a balanced sample of size 4n.
        counts = {"c_index": 4.0 * max(_count_groups_with_event(labels, groups), 1)}
        if self.horizon is not None:
            times, statuses = labels.T
            is_case = (statuses == EVENT) & (times <= self.horizon)
            is_control = ((times >= self.horizon) & ~is_case) | (statuses == COMPETING)
            inverse_counts = [1 / max(len(np.unique(groups[mask])), 1) for mask in (is_case, is_control)]
            counts["horizon_auc"] = 4 / sum(inverse_counts)
        return counts

    def compute_min_variance(self, labels: np.ndarray, groups: np.ndarray, test_fraction: float) -> float:
        events_per_split = _count_groups_with_event(labels, groups) * test_fraction
        if events_per_split >= _MIN_EVENTS_PER_SPLIT:
            return 0.0
        # Under the null hypothesis an event's relative rank is uniform, with variance 1/12.
        return 1 / (12 * events_per_split)


def _choose_time_step(horizon: float) -> float:
    """Return the largest step of 1, 2 or 5 times a power of 10 that gives ``_MIN_TIME_COUNT`` times."""
    power_of_ten = 10.0 ** floor(log10(horizon / _MIN_TIME_COUNT))
    for step in (5 * power_of_ten, 2 * power_of_ten):
        if step * _MIN_TIME_COUNT <= horizon:
            return step
    return power_of_ten


def _fit_baseline_hazards(likelihoods: list[PartialLikelihood], risks: Tensor) -> NamedTensors:
    """Return each cause's cumulative baseline hazard at time 0, each event time and the end of follow-up."""
    clamped_risks = risks.clamp(-_MAX_LOG_HAZARD_RATIO, _MAX_LOG_HAZARD_RATIO).T.numpy(force=True)
    hazards = np.array(
        list(map(PartialLikelihood.compute_baseline_hazard, likelihoods, clamped_risks, strict=True))
    )
    is_stored = (np.diff(hazards, prepend=0) > 0).any(axis=0)
    is_stored[-1] = True
    buffers = {"hazard_times": risks.new_tensor(np.r_[0, likelihoods[0].times[is_stored]])}
    for name, hazard in zip(_HAZARD_BUFFER_NAMES, hazards, strict=False):
        buffers[name] = risks.new_tensor(np.r_[0, hazard[is_stored]])
    return buffers


def _get_baseline_hazards(times: list[float], buffers: NamedTensors, cause_count: int) -> Tensor:
    """Return the cumulative baseline hazards ``[causes, times]``."""
    hazard_times = buffers["hazard_times"]
    step_indices = (hazard_times <= hazard_times.new_tensor(times)[:, None]).sum(dim=1) - 1
    hazards = torch.stack([buffers[name] for name in _HAZARD_BUFFER_NAMES[:cause_count]])
    return hazards.index_select(1, step_indices)


def _compute_incidence(hazard_ratios: Tensor, event_hazard: Tensor, buffers: NamedTensors) -> Tensor:
    """Return the incidence ``[rows, times]`` at the times whose baseline hazard is ``event_hazard``.

    At each step, the decrease of survival is divided between the causes in proportion to their hazards. A
    time within merged steps gets the fraction of their incidence that its baseline hazard has reached.
    """
    hazards = torch.stack([buffers[name] for name in _HAZARD_BUFFER_NAMES])
    last_index = hazards.shape[1] - 1
    step_count = min(last_index, _MAX_INCIDENCE_STEPS)
    step_indices = [step * last_index // step_count for step in range(step_count + 1)]
    hazards = hazards.index_select(1, torch.tensor(step_indices, device=hazards.device))
    increments = hazards[:, 1:] - hazards[:, :-1]
    survival = (-hazard_ratios @ hazards).exp()
    total_increments = (hazard_ratios @ increments).clamp(min=_MIN_HAZARD_INCREMENT)
    event_fractions = hazard_ratios[:, :1] * increments[0] / total_increments
    step_incidence = (survival[:, :-1] - survival[:, 1:]) * event_fractions
    reached_fractions = (event_hazard[:, None] - hazards[0, :-1]) / increments[0].clamp(
        min=_MIN_HAZARD_INCREMENT
    )
    return (step_incidence @ reached_fractions.clamp(0, 1).T).clamp(0, 1)


def _count_groups_with_event(labels: np.ndarray, groups: np.ndarray) -> int:
    return len(np.unique(groups[labels[:, 1] == EVENT]))
