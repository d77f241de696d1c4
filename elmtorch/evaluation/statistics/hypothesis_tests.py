"""Two-sided tests for a difference between scores, and Holm's correction for multiple tests."""

from math import copysign, inf, sqrt
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import stdtr

from elmtorch.evaluation.statistics.estimates import (
    Estimate,
    ScoreInfluence,
    estimate_from_influence,
    estimate_from_splits,
)
from elmtorch.evaluation.statistics.intervals import compute_effective_size, select_scale
from elmtorch.metrics.classification import compute_auc_influence

MIN_DIFFERENCE = 1e-9  # a smaller difference between two scores is rounding error


class Difference(NamedTuple):
    """The first score minus the second, with the test statistic and the two-sided p-value."""

    mean: float
    statistic: float
    p: float


def corrected_t_test(first: ArrayLike, second: ArrayLike, test_share: float) -> Difference:
    """Compare two models with Nadeau and Bengio's corrected resampled t-test.

    Args:
        first: One model's score on each split ``[splits]``.
        second: The other model's scores on the same splits ``[splits]``.
        test_share: The fraction of the rows that one split tests: 0.2 for five folds.
    """
    differences = np.asarray(first, float) - np.asarray(second, float)
    return run_t_test(estimate_from_splits(differences, test_share))


def compare_with_constant(
    scores: ArrayLike, constant: float, test_fraction: float, min_variance: float = 0.0
) -> Difference:
    """Test one model's mean score against a constant, with the variance of ``corrected_interval``.

    Args:
        scores: The score of each split ``[splits]``.
        constant: The mean score under the null hypothesis.
        test_fraction: The fraction of the rows that one split tests.
        min_variance: A lower bound on the variance between splits.
    """
    differences = np.asarray(scores, float) - constant
    estimate = estimate_from_splits(
        differences, test_fraction, max_split_count=1 / test_fraction, min_variance=min_variance
    )
    return run_t_test(estimate)


def compare_with_chance(
    estimate: Estimate,
    chance_level: float,
    case_count: float | None,
    bounds: tuple[float, float],
    factor: float = 1.0,
    min_variance: float = 0.0,
) -> Difference:
    """Test a score against its chance level. The test rejects if ``compute_interval`` excludes that level.

    Args:
        estimate: The score and its variance.
        chance_level: The score under the null hypothesis.
        case_count: For a proportion, the number of independent cases in its denominator. Otherwise None.
        bounds: The range of the metric.
        factor: Multiplies the variance.
        min_variance: For a proportion, a lower bound on its variance under the null hypothesis.
    """
    margin = estimate.mean - chance_level
    if case_count is not None:
        null_variance = chance_level * (1 - chance_level) / compute_effective_size(estimate, case_count)
        variance = factor * max(null_variance, min_variance)
        return run_t_test(Estimate(margin, variance, estimate.degrees_of_freedom))
    scale = select_scale(bounds, estimate.mean, chance_level)
    scaled_margin = scale.transform(estimate.mean) - scale.transform(chance_level)
    variance = factor * estimate.variance * scale.derivative(estimate.mean) ** 2
    return run_t_test(Estimate(scaled_margin, variance, estimate.degrees_of_freedom))._replace(mean=margin)


def estimate_difference(
    first: ScoreInfluence,
    second: ScoreInfluence,
    strata: np.ndarray,
    groups: np.ndarray,
    case_count: float | None = None,
    factor: float = 1.0,
) -> Estimate:
    """Estimate the difference between two models' scores on the same rows.

    Args:
        first: One model's score, and the influence of each row on it ``[rows]``.
        second: The same for the other model.
        strata: The stratum index of each row ``[rows]``.
        groups: The group ID of each row ``[rows]``.
        case_count: For a proportion, the number of independent cases in its denominator. The variance is then
            at least that of one discordant case, because two nearly perfect models may show none.
        factor: Multiplies the variance.
    """
    first_score, first_influence = first
    second_score, second_influence = second
    is_proportion = case_count is not None
    estimate = estimate_from_influence(
        first_score - second_score, first_influence - second_influence, strata, groups, is_proportion
    )
    min_variance = 1 / case_count**2 if case_count else 0
    return estimate._replace(variance=factor * max(estimate.variance, min_variance))


def paired_auc_test(
    labels: np.ndarray, first: np.ndarray, second: np.ndarray, groups: np.ndarray
) -> Difference:
    """Compare the AUCs of two fixed models on the same rows with DeLong's test.

    Args:
        labels: The class index of each row ``[rows]``.
        first: One model's probabilities ``[rows, classes]``.
        second: The other model's probabilities ``[rows, classes]``.
        groups: The group ID of each row ``[rows]``.
    """
    first_influence = compute_auc_influence(labels, first)
    second_influence = compute_auc_influence(labels, second)
    # An infinite case count sets no lower bound on the variance.
    return run_t_test(estimate_difference(first_influence, second_influence, labels, groups, case_count=inf))


def signed_rank_test(first: ArrayLike, second: ArrayLike) -> Difference:
    """Compare two models across data sets with Wilcoxon's test and the Hodges-Lehmann difference.

    Args:
        first: One model's score on each data set ``[data sets]``.
        second: The other model's scores on the same data sets ``[data sets]``.
    """
    from scipy.stats import wilcoxon  # slow to import, and a study of one data set does not need it

    differences = np.asarray(first, float) - np.asarray(second, float)
    if not differences.any():
        return Difference(0.0, 0.0, 1.0)
    result = wilcoxon(differences)
    walsh_averages = np.add.outer(differences, differences)[np.triu_indices(len(differences))] / 2
    return Difference(float(np.median(walsh_averages)), float(result.statistic), float(result.pvalue))


def holm(p_values: ArrayLike) -> np.ndarray:
    """Adjust p-values with Holm's step-down method, keeping their order.

    >>> holm([0.01, 0.04, 0.03]).tolist()
    [0.03, 0.06, 0.06]

    Args:
        p_values: The unadjusted p-values ``[tests]``.
    """
    unadjusted = np.asarray(p_values, dtype=float)
    order = np.argsort(unadjusted)
    remaining_test_counts = np.arange(len(unadjusted), 0, -1)
    adjusted = np.empty_like(unadjusted)
    adjusted[order] = np.maximum.accumulate(unadjusted[order] * remaining_test_counts)
    return adjusted.clip(max=1)


def run_t_test(estimate: Estimate) -> Difference:
    """Test ``estimate`` against zero. The p-value is 1 if the variance is unknown."""
    mean, variance, degrees_of_freedom = estimate
    if degrees_of_freedom < 1 or abs(mean) < MIN_DIFFERENCE:
        return Difference(mean, 0.0, 1.0)
    statistic = mean / sqrt(variance) if variance else copysign(inf, mean)
    return Difference(mean, statistic, float(2 * stdtr(degrees_of_freedom, -abs(statistic))))
