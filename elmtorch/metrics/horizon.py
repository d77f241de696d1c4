"""Estimates and metrics of the risk of an event by one time, the horizon.

A status is ``CENSORED``, ``EVENT`` or ``COMPETING``. A case had the event by the horizon. A control was still
followed at the horizon, or had a competing event before it. See van Geloven et al. (2022), "Validation of
prediction models in the presence of competing risks", BMJ 377.
"""

from dataclasses import dataclass
from math import nan
from typing import Self

import numpy as np

from elmtorch.metrics.base import Measurements
from elmtorch.metrics.influence import Influences, compute_mean_influence
from elmtorch.metrics.survival import CENSORED, EVENT, SurvivalState, compute_censoring_weights


@dataclass
class HorizonState(SurvivalState):
    """The sums of ``SurvivalState``, and those of the time-dependent AUC.

    Attributes:
        horizon_pair_weight: The total weight of the pairs of a case and a control.
        horizon_concordant_weight: That of the pairs in which the case has the higher risk, or half if tied.
    """

    horizon_pair_weight: float
    horizon_concordant_weight: float

    @classmethod
    def from_state(
        cls, state: SurvivalState, times: np.ndarray, statuses: np.ndarray, risks: np.ndarray, horizon: float
    ) -> Self:
        """Add the cumulative/dynamic AUC of Uno et al. (2007), JASA 102, to the sums of one fold.

        Args:
            state: The other sums of the fold.
            times: Follow-up times ``[rows]``.
            statuses: ``[rows]`` statuses.
            risks: ``[rows]`` predicted probabilities of the event by ``horizon``.
            horizon: The time at which the risks are scored.
        """
        case_weights, control_weights = np.nan_to_num(_compute_weights(times, statuses, horizon))
        return cls(
            **vars(state),
            horizon_pair_weight=case_weights.sum() * control_weights.sum(),
            horizon_concordant_weight=case_weights @ _sum_lower_weights(risks, control_weights),
        )

    def compute_scores(self) -> dict[str, float]:
        """Compute the metrics of ``SurvivalState`` and the time-dependent AUC."""
        has_pair = self.horizon_pair_weight > 0.5  # a pair weighs at least 1; less is rounding error
        auc = self.horizon_concordant_weight / self.horizon_pair_weight if has_pair else nan
        return super().compute_scores() | {"horizon_auc": float(np.clip(auc, 0, 1))}


def compute_horizon_calibration(
    times: np.ndarray, statuses: np.ndarray, risks: np.ndarray, horizon: float
) -> Measurements:
    """Compute the observed and the expected risk, their ratio, and the Brier score.

    Args:
        times: Follow-up times ``[rows]``.
        statuses: ``[rows]`` statuses.
        risks: ``[rows]`` predicted probabilities of the event by ``horizon``.
        horizon: The time at which the risks are scored. If follow-up ends before it, only the expected risk
            is defined.
    """
    case_weights, control_weights = _compute_weights(times, statuses, horizon)
    observed = float(case_weights.mean())  # equals the Aalen-Johansen estimate
    expected = float(risks.mean())
    squared_errors = case_weights * (1 - risks) ** 2 + control_weights * risks**2
    return {
        "observed_risk": (observed, len(times)),
        "expected_risk": (expected, nan),
        "observed_expected_ratio": (observed / expected if expected else nan, nan),
        "horizon_brier": (float(squared_errors.mean()), nan),
    }


def compute_horizon_influences(
    times: np.ndarray, statuses: np.ndarray, risks: np.ndarray, horizon: float
) -> Influences:
    """Compute the influences on the AUC and on the metrics of ``compute_horizon_calibration``.

    They include each row's effect on the censoring weights, as in Blanche et al. (2013), Stat. Med. 32.

    Args:
        times: Follow-up times ``[rows]``.
        statuses: ``[rows]`` statuses.
        risks: ``[rows]`` predicted probabilities of the event by ``horizon``.
        horizon: The time at which the risks are scored.
    """

    def compute_influence(weighted_values: np.ndarray) -> np.ndarray:
        """Return the influence on the mean of values that are proportional to the censoring weights."""
        direct_effects = weighted_values - weighted_values.mean()
        return (direct_effects + _compute_censoring_effects(times, statuses, horizon, weighted_values)) / len(
            times
        )

    case_weights, control_weights = _compute_weights(times, statuses, horizon)
    observed_influence = compute_influence(case_weights)
    expected_influence = compute_mean_influence(risks)
    with np.errstate(divide="ignore", invalid="ignore"):  # an undefined metric has NaN influences
        ratio = case_weights.mean() / risks.mean()
        ratio_influence = (observed_influence - ratio * expected_influence) / risks.mean()
        # The fraction of the controls that each row outranks, and of the cases that outrank it.
        case_placements = _sum_lower_weights(risks, control_weights) / control_weights.sum()
        control_placements = _sum_lower_weights(-risks, case_weights) / case_weights.sum()
        auc = case_weights @ case_placements / case_weights.sum()
        case_terms = case_weights * (case_placements - auc) / case_weights.mean()
        control_terms = control_weights * (control_placements - auc) / control_weights.mean()
    return {
        "horizon_auc": compute_influence(case_terms + control_terms),
        "observed_risk": observed_influence,
        "expected_risk": expected_influence,
        "observed_expected_ratio": ratio_influence,
        "horizon_brier": compute_influence(case_weights * (1 - risks) ** 2 + control_weights * risks**2),
    }


def compute_incidence_influence(
    times: np.ndarray, statuses: np.ndarray, horizon: float
) -> tuple[float, np.ndarray]:
    """Return the Aalen-Johansen cumulative incidence of the event, and each row's influence ``[rows]`` on it.

    Without competing events it is one minus the Kaplan-Meier estimate, and the squared influences sum to
    Greenwood's variance. It is NaN if follow-up ends in censoring before ``horizon``.

    Args:
        times: Follow-up times ``[rows]``.
        statuses: ``[rows]`` statuses.
        horizon: The time of the estimate.
    """
    statuses = np.where(times <= horizon, statuses, CENSORED)
    distinct_times, time_indices, exit_counts = np.unique(times, return_inverse=True, return_counts=True)
    at_risk_counts = exit_counts[::-1].cumsum()[::-1]
    event_hazards = np.bincount(time_indices, statuses == EVENT) / at_risk_counts
    failure_counts = np.bincount(time_indices, statuses != CENSORED)
    total_hazards = failure_counts / at_risk_counts
    survival = np.r_[1, np.cumprod(1 - total_hazards)]
    if distinct_times[-1] < horizon and survival[-1] > 0:
        return nan, np.zeros(len(times))
    incidence = np.cumsum(survival[:-1] * event_hazards)
    # The derivatives of the estimate by one more event, and by one more failure of any cause, at each time.
    event_gains = survival[:-1] / at_risk_counts
    failure_losses = (incidence[-1] - incidence) / (at_risk_counts - failure_counts).clip(min=1)
    compensators = np.cumsum(event_gains * event_hazards - failure_losses * total_hazards)
    influence = (statuses == EVENT) * event_gains[time_indices] - compensators[time_indices]
    influence -= (statuses != CENSORED) * failure_losses[time_indices]
    return float(incidence[-1]), influence


def compute_net_benefit_influence(
    times: np.ndarray, statuses: np.ndarray, is_treated: np.ndarray, threshold: float, horizon: float
) -> tuple[float, np.ndarray]:
    """Return the net benefit of treating some rows, and each row's influence ``[rows]`` on it.

    The incidence is estimated among the treated, as in Vickers et al. (2008), BMC Med. Inform. Decis. Mak. 8.

    Args:
        times: Follow-up times ``[rows]``.
        statuses: ``[rows]`` statuses.
        is_treated: Boolean ``[rows]``.
        threshold: The risk at which treatment has no expected benefit, below 1.
        horizon: The time by which an event counts.
    """
    if not is_treated.any():
        return 0.0, np.zeros(len(times))
    incidence, incidence_influence = compute_incidence_influence(
        times[is_treated], statuses[is_treated], horizon
    )
    treated_fraction = is_treated.mean()
    benefit_per_treated = (incidence - threshold) / (1 - threshold)
    influence = benefit_per_treated * (is_treated - treated_fraction) / len(times)
    influence[is_treated] += treated_fraction * incidence_influence / (1 - threshold)
    return float(treated_fraction * benefit_per_treated), influence


def _compute_weights(
    times: np.ndarray, statuses: np.ndarray, horizon: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the censoring weights ``[rows]`` of the cases and of the controls."""
    case_weights, control_weights = compute_censoring_weights(times, statuses, [horizon])
    return case_weights[:, 0], control_weights[:, 0]


def _sum_lower_weights(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return, for each row, the total weight of the rows with a lower value. A tie counts as half."""
    ranks = np.unique(values, return_inverse=True)[1]
    totals = np.bincount(ranks, weights)
    return (totals.cumsum() - totals / 2)[ranks]


def _compute_censoring_effects(
    times: np.ndarray, statuses: np.ndarray, horizon: float, weighted_values: np.ndarray
) -> np.ndarray:
    """Return the derivative ``[rows]`` of ``sum(weighted_values)`` through the censoring weights."""
    _, time_indices, exit_counts = np.unique(times, return_inverse=True, return_counts=True)
    is_censored = (statuses == CENSORED) & (times < horizon)
    censored_counts = np.bincount(time_indices, is_censored)
    later_counts = len(times) - exit_counts.cumsum()
    hazards = censored_counts / (later_counts + censored_counts).clip(min=1)
    # A censoring passes its weight to the rows that are followed for longer.
    later_sums = weighted_values.sum() - np.bincount(time_indices, weighted_values).cumsum()
    later_means = later_sums / later_counts.clip(min=1)
    compensators = np.r_[0, np.cumsum(later_means * hazards)]
    # Failures precede tied censoring, so only a censored row is at risk of censoring at its own time.
    return is_censored * later_means[time_indices] - compensators[time_indices + is_censored]
