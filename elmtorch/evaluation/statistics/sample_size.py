"""Riley's minimum sample sizes for developing a regression model.

See Riley et al. (2019), Stat. Med. 38, parts I and II, and Riley et al. (2020), BMJ 368. Each function
returns the number of patients that each criterion requires, by its description.
"""

from bisect import bisect_left
from collections.abc import Callable
from math import ceil, exp, log, log1p, sqrt

from scipy.special import stdtrit, xlogy

MIN_SHRINKAGE = 0.9
MAX_R2_OPTIMISM = 0.05  # as a fraction of the maximum R²
MAX_RISK_ERROR = 0.05
MAX_RELATIVE_ERROR = 0.1  # of the mean of a continuous outcome
RESIDUAL_DEGREES_OF_FREEDOM = 234  # estimate the residual standard deviation within 10%
DEFAULT_R2_FRACTION = 0.15  # of the maximum R²; the papers' advice if no earlier model suggests a value
NORMAL_QUANTILE = 1.96  # rounded as in the papers
_MAX_SAMPLE_SIZE = 10**12  # bounds a bisection

SHRINKAGE_CRITERION = "Expected shrinkage of at most 10%"
OPTIMISM_CRITERION = "Optimism in R² of at most 0.05"
RISK_CRITERION = "Overall risk within 0.05"
RESIDUAL_CRITERION = "Residual standard deviation within 10%"
MEAN_CRITERION = "Mean within 10%"


def compute_binary_max_r2(prevalence: float) -> float:
    """Return the maximum Cox-Snell R² of a binary outcome with this ``prevalence``."""
    return 1 - exp(2 * (xlogy(prevalence, prevalence) + xlogy(1 - prevalence, 1 - prevalence)))


def compute_survival_max_r2(event_fraction: float) -> float:
    """Return the maximum Cox-Snell R² if ``event_fraction`` of the patients have the event."""
    return 1 - exp(2 * (xlogy(event_fraction, event_fraction) - event_fraction))


def compute_binary_sample_sizes(parameter_count: int, r2: float, prevalence: float) -> dict[str, int]:
    """Apply the criteria for a binary outcome.

    Args:
        parameter_count: The number of candidate parameters, without the intercept.
        r2: The anticipated Cox-Snell R², above 0 and at most its maximum.
        prevalence: The fraction of positive patients.
    """
    risk_size = ceil((NORMAL_QUANTILE / MAX_RISK_ERROR) ** 2 * prevalence * (1 - prevalence))
    sizes = _compute_overfitting_sizes(parameter_count, r2, compute_binary_max_r2(prevalence))
    return sizes | {RISK_CRITERION: risk_size}


def compute_survival_sample_sizes(
    parameter_count: int, r2: float, event_fraction: float, mean_follow_up: float, horizon: float
) -> dict[str, int]:
    """Apply the criteria for a time to an event. The overall risk assumes a constant hazard.

    Args:
        parameter_count: The number of candidate parameters.
        r2: The anticipated Cox-Snell R², above 0 and at most its maximum.
        event_fraction: The fraction of the patients who have the event.
        mean_follow_up: The mean follow-up time.
        horizon: The time at which the overall risk is estimated.
    """
    rate = event_fraction / mean_follow_up
    # The error in the rate at which the lower, more distant limit of the risk is MAX_RISK_ERROR away.
    rate_error = rate + log(MAX_RISK_ERROR + exp(-rate * horizon)) / horizon
    risk_size = ceil(rate * (NORMAL_QUANTILE / rate_error) ** 2 / mean_follow_up)
    sizes = _compute_overfitting_sizes(parameter_count, r2, compute_survival_max_r2(event_fraction))
    return sizes | {RISK_CRITERION: risk_size}


def compute_continuous_sample_sizes(
    parameter_count: int, r2: float, variation_coefficient: float | None
) -> dict[str, int]:
    """Apply the criteria for a continuous outcome.

    Args:
        parameter_count: The number of candidate parameters, without the intercept.
        r2: The anticipated adjusted R², between 0 and 1.
        variation_coefficient: The outcome's standard deviation divided by its mean. None omits the criterion
            on the mean's relative error, which is meaningless for an outcome that can be negative.
    """

    def has_small_shrinkage(size: int) -> bool:
        likelihood_ratio = -size * log((1 - r2) * (size - parameter_count - 1) / (size - 1))
        return 1 - (parameter_count - 2) / likelihood_ratio >= MIN_SHRINKAGE

    sizes = {
        SHRINKAGE_CRITERION: _find_min_size(has_small_shrinkage, parameter_count + 2),
        OPTIMISM_CRITERION: ceil(1 + parameter_count * (1 - r2) / MAX_R2_OPTIMISM),
        RESIDUAL_CRITERION: RESIDUAL_DEGREES_OF_FREEDOM + parameter_count,
    }
    if variation_coefficient is None:
        return sizes

    def has_precise_mean(size: int) -> bool:
        relative_error = variation_coefficient * sqrt((1 - r2) / size)
        return bool(stdtrit(size - parameter_count - 1, 0.975) * relative_error <= MAX_RELATIVE_ERROR)

    return sizes | {MEAN_CRITERION: _find_min_size(has_precise_mean, parameter_count + 2)}


def _compute_overfitting_sizes(parameter_count: int, r2: float, max_r2: float) -> dict[str, int]:
    shrinkages = {
        SHRINKAGE_CRITERION: MIN_SHRINKAGE,
        OPTIMISM_CRITERION: r2 / (r2 + MAX_R2_OPTIMISM * max_r2),
    }
    return {
        criterion: ceil(parameter_count / ((shrinkage - 1) * log1p(-r2 / shrinkage)))
        for criterion, shrinkage in shrinkages.items()
    }


def _find_min_size(is_sufficient: Callable[[int], bool], start: int) -> int:
    if is_sufficient(start):
        return start
    return bisect_left(range(_MAX_SAMPLE_SIZE), True, lo=start, key=is_sufficient)
