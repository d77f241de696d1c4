"""PPV and NPV at a given prevalence.

The intervals are the logit intervals of Mercaldo, Lau and Zhou (2007), Statistics in Medicine 26. Their
sample sizes are the effective sizes of the sensitivity and specificity intervals, which already account for
groups and repeats.

The paper's adjusted interval handles zero cells, but shrinks both rates toward one half: with one false
positive it often lies entirely below the true PPV. It is therefore extended to the standard interval on the
side from which it shrinks.
"""

import numpy as np
from scipy.special import expit, logit

from elmtorch.evaluation.statistics.intervals import Interval


def estimate_predictive_values(
    sensitivity: Interval, specificity: Interval, prevalence: float
) -> dict[str, Interval]:
    """Return ``ppv`` and ``npv`` by Bayes's rule, with intervals that stay valid for zero cells.

    Args:
        sensitivity: The estimate with its Wilson interval.
        specificity: The estimate with its Wilson interval.
        prevalence: The fraction of cases in the target population, strictly between 0 and 1.
    """
    return {
        "ppv": _estimate_posterior(sensitivity, _take_complement(specificity), prevalence),
        "npv": _estimate_posterior(specificity, _take_complement(sensitivity), 1 - prevalence),
    }


def _take_complement(rate: Interval) -> Interval:
    return Interval(1 - rate.mean, 1 - rate.high, 1 - rate.low)


def _estimate_posterior(true_rate: Interval, false_rate: Interval, prior: float) -> Interval:
    """Return the probability of a class given that it is predicted, from that prediction's two rates."""
    rates, lows, highs = np.array([true_rate, false_rate]).T
    # For an effective size n and a quantile q, the limits of Wilson's interval determine n / (n + q^2), and
    # their midpoint is the adjusted rate (x + q^2 / 2) / (n + q^2).
    data_weights = (np.sqrt(lows * highs) + np.sqrt((1 - lows) * (1 - highs))) ** 2
    adjusted_log_ratio, adjusted_half_width = _compute_log_ratio((lows + highs) / 2, 1 - data_weights)
    log_ratio, half_width = _compute_log_ratio(rates, 1 / data_weights - 1)
    if np.isnan(log_ratio):
        return Interval(np.nan, np.nan, np.nan)
    low = adjusted_log_ratio - adjusted_half_width
    high = adjusted_log_ratio + adjusted_half_width
    if log_ratio > adjusted_log_ratio:
        high = max(high, log_ratio + half_width)
    else:
        low = min(low, log_ratio - half_width)
    return Interval(*expit(logit(prior) + np.array([log_ratio, low, high])).tolist())


def _compute_log_ratio(rates: np.ndarray, variance_scales: np.ndarray) -> tuple[float, float]:
    """Return ``log(rates[0] / rates[1])`` and its half-width. ``variance_scales`` is ``q^2 / n``."""
    with np.errstate(divide="ignore", invalid="ignore"):  # a zero cell gives an infinite ratio
        return np.log(rates[0] / rates[1]), np.sqrt(np.sum((1 - rates) / rates * variance_scales))
