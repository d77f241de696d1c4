"""Point estimates with their variance, from the influence of each patient or from resampled splits."""

from math import inf, isnan, nan
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

# The squared z-score against chance at which `estimate_dependence` is one half. It was chosen in simulations
# of linear, kernel and random-feature learners with 4 to 48 inputs, where values from 30 to 100 did as well.
HALF_DEPENDENCE_SQUARED_Z = 50
MIN_DEPENDENCE = 0.2  # an accurate model still has this much, from the few patients near its boundary
MIN_INFLUENCE = 1e-12  # a smaller influence on a primary metric is rounding error

# A score, and the influence of each row on it ``[rows]``.
type ScoreInfluence = tuple[float, np.ndarray]


class Estimate(NamedTuple):
    """A point estimate, its variance, and the degrees of freedom of that variance (0 if it is unknown)."""

    mean: float
    variance: float
    degrees_of_freedom: float


def estimate_from_splits(
    scores: ArrayLike, test_fraction: float, max_split_count: float = inf, min_variance: float = 0.0
) -> Estimate:
    """Estimate the mean score over resampled splits of one data set, with the corrected variance.

    The splits share rows, so the variance of their mean is ``1 / splits + test rows / training rows`` times
    the variance between them, and more repeats cannot shrink it to zero. See Nadeau and Bengio (2003),
    "Inference for the generalization error", Machine Learning 52.

    Args:
        scores: The score of each split ``[splits]``. Values that are not finite are ignored.
        test_fraction: The fraction of the rows that one split tests.
        max_split_count: An upper bound on ``splits`` in the formula above.
        min_variance: A lower bound on the variance between splits.
    """
    values = np.asarray(scores, dtype=float)
    values = values[np.isfinite(values)]
    if len(values) < 2:
        return Estimate(float(values[0]) if len(values) else nan, nan, 0)
    correction = 1 / min(len(values), max_split_count) + test_fraction / (1 - test_fraction)
    variance = correction * max(values.var(ddof=1), min_variance)
    return Estimate(float(values.mean()), float(variance), len(values) - 1)


def estimate_from_influence(
    score: float, influence: np.ndarray, strata: np.ndarray, groups: np.ndarray, is_proportion: bool = True
) -> Estimate:
    """Estimate the variance of a score from the influence of each row, treating the models as fixed.

    For an AUC this is the method of DeLong, DeLong and Clarke-Pearson (1988), Biometrics 44. Influences are
    summed within each group before they are squared, as in Obuchowski (1997), Biometrics 53. The degrees of
    freedom are Satterthwaite's over the strata, as in Brunner and Munzel (2000), Biometrical Journal 42.

    Args:
        score: A score, or the difference of two scores.
        influence: The influence of each row on ``score`` ``[rows]``.
        strata: The stratum index of each row ``[rows]``.
        groups: The group ID of each row ``[rows]``.
        is_proportion: If not, a few patients may dominate the variance, as large errors do in a loss. The
            degrees of freedom are then also limited by the kurtosis of the influences.
    """
    stratum_sums = [
        sum_by_group(influence[strata == stratum], groups[strata == stratum]) for stratum in np.unique(strata)
    ]
    group_counts = np.array([len(sums) for sums in stratum_sums])
    stratum_variances = np.array([sums @ sums for sums in stratum_sums])
    # The only case of a test set is in every pair, so it has no influence although it decides the score.
    has_lone_case = ((group_counts == 1) & (stratum_variances < MIN_INFLUENCE**2)).any()
    if isnan(score) or has_lone_case or group_counts.max() < 2:
        return Estimate(score, nan, 0)
    stratum_degrees = (group_counts - 1).clip(min=1)
    bessel_factors = group_counts / stratum_degrees
    stratum_variances *= bessel_factors
    row_factors = np.sqrt(bessel_factors)[np.unique(strata, return_inverse=True)[1]]
    group_influence = sum_by_group(influence * row_factors, groups)
    if not stratum_variances.any():
        stratum_variances = 1 / group_counts
    variance_fractions = stratum_variances / stratum_variances.sum()
    degrees_of_freedom = min(1 / (variance_fractions**2 / stratum_degrees).sum(), len(group_influence) - 1)
    variance = float(group_influence @ group_influence)
    if not is_proportion and variance:
        relative_variance = len(group_influence) * np.var(group_influence**2 / variance)
        degrees_of_freedom = 2 / max(relative_variance, 2 / degrees_of_freedom)
    return Estimate(score, variance, float(degrees_of_freedom))


def estimate_dependence(margin: float, variance: float) -> float:
    """Estimate the relative excess of a cross-validated score's variance over that of fixed models.

    Each patient trains the models that test the others, so the errors of two patients are correlated. That
    doubles the variance if the models fit only noise, and vanishes as they become stable: see Bayle, Bayle,
    Janson and Mackey (2020), NeurIPS 33. No unbiased estimate of the excess exists (Bengio and Grandvalet,
    2004, JMLR 5), so this interpolates downward from 1 by the evidence that the models beat chance.

    >>> estimate_dependence(margin=0.0, variance=0.01), estimate_dependence(margin=0.25, variance=0.00125)
    (1.0, 0.5)

    Args:
        margin: The amount by which the primary metric is better than its chance level.
        variance: The variance of the primary metric for fixed models.
    """
    if not margin > 0 or isnan(variance):
        return 1.0
    scaled_variance = HALF_DEPENDENCE_SQUARED_Z * variance
    return max(scaled_variance / (scaled_variance + margin**2), MIN_DEPENDENCE)


def sum_by_group(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return the sum ``[groups]`` of each distinct group's values.

    Args:
        values: ``[rows]``.
        groups: The group ID of each row ``[rows]``.
    """
    return np.bincount(np.unique(groups, return_inverse=True)[1], values)
