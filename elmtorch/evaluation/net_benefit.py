"""The net benefit of a binary prediction (Vickers and Elkin, 2006), with 95% confidence intervals."""

from collections.abc import Sequence

import numpy as np
from scipy.special import stdtrit

MIN_THRESHOLD_COUNT = 20
MAX_THRESHOLD_COUNT = 50
THRESHOLD_STEPS = (0.0001, 0.0002, 0.0005, 0.001, 0.002, 0.005, 0.01, 0.02)  # the last spans all risks
# The highest threshold has this multiple of the prevalence's odds: few decisions need more evidence.
MAX_PREVALENCE_ODDS_RATIO = 5
MAX_DECLARED_ODDS_RATIO = 2  # likewise for the highest declared threshold, as preferences vary around it


def select_thresholds(prevalence: float, declared_thresholds: Sequence[float] = ()) -> np.ndarray:
    """Return evenly spaced round thresholds over the clinically relevant range, and the declared ones.

    Args:
        prevalence: The fraction of positive samples, which sets the range if no threshold is declared.
        declared_thresholds: The thresholds at which the user would act.
    """
    anchor = max(declared_thresholds, default=prevalence)
    odds_ratio = MAX_DECLARED_ODDS_RATIO if declared_thresholds else MAX_PREVALENCE_ODDS_RATIO
    max_threshold = odds_ratio * anchor / (1 - anchor + odds_ratio * anchor) or 1
    step = next(step for step in THRESHOLD_STEPS if step * MAX_THRESHOLD_COUNT >= min(max_threshold, 1))
    count = np.clip(np.ceil(max_threshold / step), MIN_THRESHOLD_COUNT, MAX_THRESHOLD_COUNT)
    thresholds = (step * np.arange(1, count + 1)).round(4)
    return np.union1d(thresholds[thresholds < 1], declared_thresholds)


def estimate_net_benefit(
    is_positive: np.ndarray, risks: np.ndarray, groups: np.ndarray, thresholds: np.ndarray
) -> np.ndarray:
    """Return ``[thresholds, 3]``: the net benefit of treating at or above each threshold, and its limits.

    The variance is summed by group, so a sample that was tested in several repeats counts once.

    Args:
        is_positive: Boolean labels ``[rows]``.
        risks: Predicted probabilities ``[rows]``.
        groups: The group ID of each row ``[rows]``.
        thresholds: Increasing threshold probabilities, below 1.
    """
    _, group_indices, group_sizes = np.unique(groups, return_inverse=True, return_counts=True)
    group_count = len(group_sizes)
    reached_counts = thresholds.searchsorted(risks, "right")
    benefit_sums = np.zeros((2, group_count))  # of the true and the false positives so far
    estimates = np.empty((len(thresholds), 2))
    for index in reversed(range(len(thresholds))):
        rows = np.flatnonzero(reached_counts == index + 1)
        np.add.at(benefit_sums, (np.where(is_positive[rows], 0, 1), group_indices[rows]), 1)
        group_benefits = np.array([1, -thresholds[index] / (1 - thresholds[index])]) @ benefit_sums
        benefit = group_benefits.sum() / len(risks)
        estimates[index] = benefit, np.linalg.norm(group_benefits - benefit * group_sizes) / len(risks)
    benefits, standard_errors = estimates.T
    bessel_factor = np.sqrt(group_count / max(group_count - 1, 1))
    half_widths = stdtrit(group_count - 1, 0.975) * bessel_factor * standard_errors
    return np.column_stack([benefits, benefits - half_widths, benefits + half_widths])
