"""95% confidence intervals."""

from collections.abc import Callable
from math import inf, isnan, log, nan, sqrt
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import expit, stdtrit

from elmtorch.evaluation.statistics.estimates import Estimate, estimate_from_influence, estimate_from_splits
from elmtorch.metrics.classification import compute_auc_influence, count_effective_samples

ALPHA = 0.05  # the two-sided significance level of every interval and test
PSEUDO_CASE_COUNT = 4  # as in the interval of Agresti and Coull (1998)
UNBOUNDED = (-inf, inf)


class Interval(NamedTuple):
    """A score with its 95% confidence interval. The limits are NaN if the variance is unknown."""

    mean: float
    low: float
    high: float


class Scale(NamedTuple):
    """A transformation of a metric, with its derivative and its inverse."""

    transform: Callable[[float], float]
    derivative: Callable[[float], float]
    inverse: Callable[[np.ndarray], np.ndarray]


def compute_interval(
    estimate: Estimate,
    case_count: float | None = None,
    bounds: tuple[float, float] = (0, inf),
    factor: float = 1.0,
) -> Interval:
    """Return Wilson's interval for a proportion, or Student's interval for any other metric.

    Student's interval is computed on the log scale for a metric with one finite bound, such as a loss, and on
    the logit scale for a metric with two.

    Args:
        estimate: The score and its variance.
        case_count: For a proportion, the number of independent cases in its denominator. Otherwise None.
        bounds: The range of the metric.
        factor: Multiplies the variance, or divides the effective size of a proportion.
    """
    score = estimate.mean
    if estimate.degrees_of_freedom < 1 or isnan(score):
        return Interval(score, nan, nan)
    quantile = _get_quantile(estimate)
    if case_count is not None:
        return _compute_wilson_interval(
            score, compute_effective_size(estimate, case_count) / factor, quantile
        )
    scale = select_scale(bounds, score)
    offsets = np.array([-1, 1]) * quantile * sqrt(factor * estimate.variance) * scale.derivative(score)
    with np.errstate(over="ignore"):
        low, high = scale.inverse(scale.transform(score) + offsets).clip(*bounds).tolist()
    return Interval(score, min(low, score), max(high, score))


def select_scale(bounds: tuple[float, float], *values: float) -> Scale:
    """Return the increasing transformation that removes a metric's bounds, and with them most of its skew.

    Args:
        bounds: The range of the metric.
        values: The values to transform. If one is at a bound, the result is the identity.
    """
    low, high = bounds
    if bounds == UNBOUNDED or not all(low < value < high for value in values):
        return Scale(lambda x: x, lambda _: 1.0, lambda y: y)
    if high == inf:
        return Scale(lambda x: log(x - low), lambda x: 1 / (x - low), lambda y: low + np.exp(y))
    if low == -inf:
        return Scale(lambda x: -log(high - x), lambda x: 1 / (high - x), lambda y: high - np.exp(-y))
    return Scale(
        lambda x: log((x - low) / (high - x)),
        lambda x: 1 / (x - low) + 1 / (high - x),
        lambda y: low + (high - low) * expit(y),
    )


def compute_effective_size(estimate: Estimate, case_count: float) -> float:
    """Return the size of a binomial sample that has the variance of a proportion.

    This is ``p (1 - p) / variance``, as in Kish (1965), with pseudo-cases added to both terms: a few
    errors estimate their variance badly, and none give 0 / 0. It is ``case_count`` for a binomial variance.

    Args:
        estimate: The proportion and its variance.
        case_count: The number of independent cases in its denominator.
    """
    bernoulli_variance = max(estimate.mean * (1 - estimate.mean), 0)
    pseudo_fraction = PSEUDO_CASE_COUNT / case_count
    return (bernoulli_variance + pseudo_fraction) / (estimate.variance + pseudo_fraction / case_count)


def corrected_interval(
    scores: ArrayLike,
    test_share: float,
    case_count: float | None = None,
    mean: float | None = None,
    bounds: tuple[float, float] = (0, inf),
) -> Interval:
    """Return the mean of a metric over resampled splits, with its 95% confidence interval.

    It needs only the score of each split, and is conservative; a study uses each patient's predictions. The
    variance is Nadeau and Bengio's, with at most the folds of one repeat counted as splits.

    Args:
        scores: The score of each split ``[splits]``, NaN where it is undefined.
        test_share: The fraction of the rows that one split tests: 0.2 for five folds.
        case_count: For a proportion, the number of independent cases in its denominator. Otherwise None.
        mean: The center of the interval, if the score is pooled over folds instead of averaged.
        bounds: The range of the metric.
    """
    estimate = estimate_from_splits(scores, test_share, max_split_count=1 / test_share)
    if mean is not None:
        estimate = estimate._replace(mean=mean)
    if case_count is None or estimate.degrees_of_freedom < 1:
        score, low, high = compute_interval(estimate, bounds=UNBOUNDED)
        return Interval(score, max(low, bounds[0]), min(high, bounds[1]))
    bernoulli_variance = estimate.mean * (1 - estimate.mean)
    inverse_size = estimate.variance / bernoulli_variance if bernoulli_variance > 0 else 0
    return _compute_wilson_interval(
        estimate.mean, 1 / max(inverse_size, 1 / case_count), _get_quantile(estimate)
    )


def auc_interval(labels: np.ndarray, probabilities: np.ndarray, groups: np.ndarray) -> Interval:
    """Return the AUC on one test set, with its 95% confidence interval.

    With more than two classes, the AUC is the one-versus-rest mean over the classes in ``labels``.

    Args:
        labels: The class index of each row ``[rows]``.
        probabilities: The predicted probabilities ``[rows, classes]``.
        groups: The group ID of each row ``[rows]``.
    """
    auc, influence = compute_auc_influence(labels, probabilities)
    estimate = estimate_from_influence(auc, influence, labels, groups)
    return compute_interval(estimate, count_effective_samples(labels, groups)["auc"])


def _get_quantile(estimate: Estimate) -> float:
    return float(stdtrit(estimate.degrees_of_freedom, 1 - ALPHA / 2))


def _compute_wilson_interval(proportion: float, sample_size: float, quantile: float) -> Interval:
    bernoulli_variance = max(proportion * (1 - proportion), 0)
    shrinkage = quantile**2 / sample_size
    center = (proportion + shrinkage / 2) / (1 + shrinkage)
    half_width = sqrt(shrinkage * bernoulli_variance + shrinkage**2 / 4) / (1 + shrinkage)
    low = min(max(center - half_width, 0), proportion)
    high = max(min(center + half_width, 1), proportion)
    return Interval(proportion, low, high)
