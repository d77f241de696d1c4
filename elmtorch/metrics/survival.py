"""Metrics of predicted risks and survival curves, for right-censored follow-up.

The C-index follows Harrell, Lee and Mark (1996), Statistics in Medicine 15. The Brier score follows Graf,
Schmoor, Sauerbrei and Schumacher (1999), Statistics in Medicine 18. At equal times, events precede censoring.
With competing events, they follow Wolbers et al. (2009), Epidemiology 20, and Schoop et al. (2011),
Biometrical Journal 53.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import nan
from typing import Any, Self

import numpy as np

from elmtorch.metrics.base import MetricState
from elmtorch.utils.errors import InputError

# The statuses with which follow-up ends. A competing event makes the event impossible.
CENSORED = 0
EVENT = 1
COMPETING = 2
CURVE_TOLERANCE = 1e-9  # above the rounding error of a Kaplan-Meier product
# Fields that are true without the event. In scikit-survival's data sets, "censor" and "cens" mark the event.
INVERTED_EVENT_FIELDS = {"censored", "alive"}


@dataclass
class SurvivalState(MetricState):
    """The sums from which survival metrics are computed.

    Pooling creates no pairs across folds, because each fold's model has its own scale of risk.

    Attributes:
        brier_count: The number of samples with a Brier score. A fold whose follow-up ends before the first
            evaluation time has none.
        pair_count: The number of comparable pairs: those in which one sample is known to fail first.
        concordant_count: The number of those pairs in which it has the higher risk. A tie counts as half.
        brier_sum: The sum of the samples' integrated Brier scores.
    """

    brier_count: int
    pair_count: float
    concordant_count: float
    brier_sum: float

    @classmethod
    def from_predictions(
        cls, times: np.ndarray, events: np.ndarray, risks: np.ndarray, brier_scores: np.ndarray
    ) -> Self:
        """Sum the predictions of one fold.

        Args:
            times: Follow-up times ``[rows]``.
            events: ``[rows]`` statuses: ``CENSORED``, ``EVENT`` or ``COMPETING``.
            risks: Predicted risks ``[rows]``.
            brier_scores: ``[rows]``, from ``compute_integrated_brier_scores``.
        """
        pair_counts, concordant_counts = _count_pairs_per_row(times, events, risks)
        return cls(
            brier_count=int(np.isfinite(brier_scores).sum()),
            pair_count=pair_counts.sum() / 2,  # both rows of a pair count it
            concordant_count=concordant_counts.sum() / 2,
            brier_sum=np.nansum(brier_scores),
        )

    @property
    def is_complete(self) -> bool:
        """Whether there is a comparable pair, which the C-index requires."""
        return bool(self.pair_count)

    def compute_scores(self) -> dict[str, float]:
        """Compute the C-index and the integrated Brier score."""
        c_index = float(self.concordant_count / self.pair_count) if self.pair_count else nan
        brier_score = float(self.brier_sum / self.brier_count) if self.brier_count else nan
        return {"c_index": c_index, "integrated_brier": brier_score}


def unpack_survival_labels(labels: Any) -> tuple[Any, Any]:
    """Return the events and the times of a structured array in the format of scikit-survival.

    Args:
        labels: An array with one boolean and one time field. Unstructured labels give ``(labels, None)``.

    Raises:
        InputError: If the fields differ from that, or the name of the boolean field inverts its meaning.
    """
    field_names = getattr(getattr(labels, "dtype", None), "names", None)
    if field_names is None:
        return labels, None
    boolean_fields = [name for name in field_names if labels.dtype[name].kind == "b"]
    if len(field_names) != 2 or len(boolean_fields) != 1:
        raise InputError(
            f"Structured labels must have a boolean field and a time field; got dtype {labels.dtype}."
        )
    (event_field,) = boolean_fields
    if event_field.lower() in INVERTED_EVENT_FIELDS:
        raise InputError(
            "The boolean field of structured labels must be true for the event; got a field named "
            f"{event_field!r}, which implies the opposite."
        )
    (time_field,) = set(field_names) - {event_field}
    return labels[event_field], labels[time_field]


def compute_concordance_influence(
    times: np.ndarray, events: np.ndarray, risks: np.ndarray
) -> tuple[float, np.ndarray]:
    """Return Harrell's C-index and each row's influence ``[rows]`` on it. Without any pair, it is NaN.

    Args:
        times: Follow-up times ``[rows]``.
        events: ``[rows]`` statuses: ``CENSORED``, ``EVENT`` or ``COMPETING``.
        risks: Predicted risks ``[rows]``.
    """
    pair_counts, concordant_counts = _count_pairs_per_row(times, events, risks)
    if not pair_counts.any():
        return nan, np.zeros(len(times))
    c_index = concordant_counts.sum() / pair_counts.sum()
    influence = (concordant_counts - c_index * pair_counts) / (pair_counts.sum() / 2)
    return float(c_index), influence


def estimate_kaplan_meier(
    times: np.ndarray, events: np.ndarray, for_censoring: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct times, and the Kaplan-Meier estimate of survival just after each.

    Survival is the absence of both the event and a competing event.

    Args:
        times: Follow-up times ``[rows]``.
        events: ``[rows]`` statuses: ``CENSORED``, ``EVENT`` or ``COMPETING``.
        for_censoring: Estimate the probability of being uncensored instead. Unlike swapping the two values
            of ``events``, as ``scipy.stats.ecdf`` would require, this keeps events before tied censoring.
    """
    distinct_times, time_indices, exit_counts = np.unique(times, return_inverse=True, return_counts=True)
    at_risk_counts = exit_counts[::-1].cumsum(dtype=float)[::-1]
    failure_counts = np.bincount(time_indices, events != CENSORED)
    if for_censoring:
        at_risk_counts = at_risk_counts - failure_counts
        failure_counts = exit_counts - failure_counts
    return distinct_times, np.cumprod(1 - failure_counts / at_risk_counts.clip(min=1))


def estimate_cumulative_incidence(times: np.ndarray, events: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct times, and the Aalen-Johansen probability of the event by each.

    Args:
        times: Follow-up times ``[rows]``.
        events: ``[rows]`` statuses. Without ``COMPETING``, the result is one minus the Kaplan-Meier estimate.
    """
    distinct_times, survival = estimate_kaplan_meier(times, events)
    time_indices = distinct_times.searchsorted(times)
    failure_counts = np.bincount(time_indices, events != CENSORED)
    event_fractions = np.bincount(time_indices, events == EVENT) / failure_counts.clip(min=1)
    return distinct_times, np.cumsum(-np.diff(survival, prepend=1) * event_fractions)


def find_median_time(times: np.ndarray, survival: np.ndarray) -> float:
    """Return the median of a Kaplan-Meier curve, or NaN if the curve stays above one half.

    Where the curve equals one half over an interval, the median is the midpoint, as for a sample median.

    Args:
        times: Distinct times ``[steps]``, in increasing order.
        survival: The value ``[steps]`` of the curve just after each time.
    """
    times_at_or_below_half = times[survival <= 0.5 + CURVE_TOLERANCE]
    times_below_half = times[survival < 0.5 - CURVE_TOLERANCE]
    if not len(times_at_or_below_half):
        return nan
    if not len(times_below_half):
        return float(times_at_or_below_half[0])
    return float((times_at_or_below_half[0] + times_below_half[0]) / 2)


def compute_censoring_weights(
    times: np.ndarray, events: np.ndarray, grid: Sequence[float]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the weights ``[rows, grid]`` of the cases and of the controls at each time of ``grid``.

    A case had the event by that time, and a control is known not to have had it. Each is weighted by the
    inverse probability of being uncensored, and every other row by 0. If follow-up ends in censoring, the
    weights at later times are NaN.

    Args:
        times: Follow-up times ``[rows]``.
        events: ``[rows]`` statuses: ``CENSORED``, ``EVENT`` or ``COMPETING``.
        grid: Evaluation times.
    """
    distinct_times, uncensored = estimate_kaplan_meier(times, events, for_censoring=True)
    # Events precede censoring, so the status at t is known if censoring is at t or later.
    uncensored_before = np.r_[1, uncensored]
    grid_uncensored = uncensored_before[distinct_times.searchsorted(grid)]
    grid_weights = 1 / np.where(grid_uncensored > 0, grid_uncensored, nan)
    row_weights = 1 / uncensored_before[distinct_times.searchsorted(times), None]
    has_failed = (times[:, None] <= grid) & (events != CENSORED)[:, None]
    is_followed = (times[:, None] >= grid) & ~has_failed
    weights = has_failed * row_weights + is_followed * grid_weights
    is_case = has_failed & (events == EVENT)[:, None]
    return weights * is_case, weights * ~is_case


def compute_integrated_brier_scores(
    times: np.ndarray, events: np.ndarray, survival: np.ndarray, grid: Sequence[float]
) -> np.ndarray:
    """Compute each row's Brier score ``[rows]``, averaged over ``grid`` by the trapezoid rule.

    If follow-up ends in censoring, later grid times are excluded; the result is NaN if that leaves none.

    Args:
        times: Follow-up times ``[rows]``.
        events: ``[rows]`` statuses: ``CENSORED``, ``EVENT`` or ``COMPETING``.
        survival: ``[rows, grid]`` predicted probabilities of not having had the event.
        grid: Evaluation times, in increasing order.
    """
    case_weights, control_weights = compute_censoring_weights(times, events, grid)
    is_estimable = ~np.isnan(case_weights[0])
    if not is_estimable.any():
        return np.full(len(times), nan)
    grid_times = np.asarray(grid, float)[is_estimable]
    errors = (case_weights * survival**2 + control_weights * (1 - survival) ** 2)[:, is_estimable]
    if len(grid_times) == 1:
        return errors[:, 0]
    return np.trapezoid(errors, grid_times) / np.ptp(grid_times)


def _count_pairs_per_row(
    times: np.ndarray, events: np.ndarray, risks: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the number of comparable pairs, and of concordant pairs, that each row belongs to."""
    has_event = events == EVENT
    times = np.where(events == COMPETING, np.inf, times)  # such a row is known never to have the event
    time_ranks = 2 * np.unique(times, return_inverse=True)[1] + ~has_event  # events precede tied censoring
    risk_ranks = np.unique(risks, return_inverse=True)[1]
    # Every row pairs with the earlier events, which are the later ones after reversing both orders.
    reversed_times = time_ranks.max() - time_ranks
    reversed_risks = risk_ranks.max() - risk_ranks
    counts = _count_later_rows(
        reversed_times, reversed_risks, reversed_times[has_event], reversed_risks[has_event]
    )
    # An event also pairs with every later row.
    counts[:, has_event] += _count_later_rows(
        time_ranks[has_event], risk_ranks[has_event], time_ranks, risk_ranks
    )
    return counts[0], counts[1]


def _count_later_rows(
    query_times: np.ndarray, query_risks: np.ndarray, reference_times: np.ndarray, reference_risks: np.ndarray
) -> np.ndarray:
    """Count ``[2, queries]`` the later references, and those of them with a lower risk (half for a tie).

    All arguments are integer ranks. A later time shares a binary prefix with the query's time, and then has
    a 1 where the query has a 0. One sort for each bit therefore counts all pairs, in O(n log^2 n).
    """
    counts = np.zeros((2, len(query_times)))
    risk_rank_count = max(query_risks.max(initial=0), reference_risks.max(initial=0)) + 1
    for bit in range(int(reference_times.max(initial=0)).bit_length()):
        is_later_reference = (reference_times >> bit) & 1 == 1
        is_earlier_query = (query_times >> bit) & 1 == 0
        # A key orders rows by the prefix of their time, and then by their risk.
        reference_keys = (reference_times >> (bit + 1)) * risk_rank_count + reference_risks
        sorted_keys = np.sort(reference_keys[is_later_reference])
        prefix_keys = (query_times[is_earlier_query] >> (bit + 1)) * risk_rank_count
        query_keys = prefix_keys + query_risks[is_earlier_query]
        prefix_starts = sorted_keys.searchsorted(prefix_keys)
        prefix_ends = sorted_keys.searchsorted(prefix_keys + risk_rank_count)
        midranks = (sorted_keys.searchsorted(query_keys) + sorted_keys.searchsorted(query_keys, "right")) / 2
        counts[0, is_earlier_query] += prefix_ends - prefix_starts
        counts[1, is_earlier_query] += midranks - prefix_starts
    return counts
