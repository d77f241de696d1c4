"""A smooth calibration curve with a pointwise 95% confidence band.

The smoother is loess with R's default settings, as in Austin and Steyerberg (2014), Stat. Med. 33. Unlike a
logistic spline, it exists for any data, including classes that the predictions separate.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.stats import rankdata

from elmtorch.evaluation.statistics.estimates import Estimate
from elmtorch.evaluation.statistics.intervals import compute_interval

SPAN = 0.75  # the fraction of the samples in each local regression
DEGREE = 2
MIN_DISTINCT_RISKS = 10  # with fewer, a local quadratic only interpolates
TRIMMED_SAMPLE_COUNT = 4  # at each end, where the curve would follow single samples
POINT_COUNT = 50
MAX_RISK_BINS = 1000  # by rank and by value; risks that are close in both share a bin, which bounds the cost
MIN_WINDOW_BINS = 2 * (DEGREE + 1)  # widens a window that holds little but tied risks


class SmoothCurve(NamedTuple):
    """The observed risk and its 95% limits at increasing predicted risks, each ``[points]``."""

    predicted: np.ndarray
    observed: np.ndarray
    low: np.ndarray
    high: np.ndarray


def fit_smooth_calibration(risks: np.ndarray, outcomes: np.ndarray, groups: np.ndarray) -> SmoothCurve:
    """Smooth the outcomes against the risks. The curve has no points if too few risks are distinct.

    The variance is the sandwich estimate, summed by group, and the limits have Wilson's form.

    Args:
        risks: Predicted probabilities ``[samples]``.
        outcomes: ``[samples]`` event indicators or, under censoring, their pseudo-observations.
        groups: ``[samples]`` group IDs.
    """
    rank_bins = (rankdata(risks, "min") - 1) * MAX_RISK_BINS // max(len(risks), 1)
    value_bins = (risks * MAX_RISK_BINS).astype(int)
    _, bin_indices, bin_sizes = np.unique(rank_bins + value_bins, return_inverse=True, return_counts=True)
    _, group_indices = np.unique(groups, return_inverse=True)
    if len(bin_sizes) < MIN_DISTINCT_RISKS:
        return SmoothCurve(*np.empty((4, 0)))
    bin_risks = np.bincount(bin_indices, risks) / bin_sizes
    sorted_risks = np.sort(risks)
    points = np.linspace(
        sorted_risks[TRIMMED_SAMPLE_COUNT], sorted_risks[-1 - TRIMMED_SAMPLE_COUNT], POINT_COUNT
    )
    weights = _compute_loess_weights(points, bin_risks, bin_sizes)
    observed = (weights @ np.bincount(bin_indices, outcomes)).clip(0, 1)

    def compute_variances(values: np.ndarray) -> np.ndarray:
        """Return the sum over groups of the squared weighted sum of ``values``, at each point."""
        group_sums = sparse.csr_array((values, (group_indices, bin_indices)))
        return (weights @ (group_sums.T @ group_sums) * weights).sum(axis=1)

    variances = compute_variances(outcomes - np.interp(risks, points, observed))
    effective_sizes = 1 / compute_variances(np.ones(len(risks)))  # decides where no outcome varies
    degrees_of_freedom = int(group_indices.max())
    intervals = [
        compute_interval(Estimate(mean, variance, degrees_of_freedom), size)
        for mean, variance, size in zip(observed, variances, effective_sizes, strict=True)
    ]
    return SmoothCurve(points, *np.transpose(intervals))


def _compute_loess_weights(points: np.ndarray, bin_risks: np.ndarray, bin_sizes: np.ndarray) -> np.ndarray:
    """Return the weight of one sample of each bin in the fit at each point ``[points, bins]``."""
    offsets = bin_risks - points[:, None]
    order = np.abs(offsets).argsort(axis=1)
    covered_counts = bin_sizes[order].cumsum(axis=1)
    edge_ranks = (covered_counts < int(SPAN * bin_sizes.sum())).sum(axis=1).clip(min=MIN_WINDOW_BINS)
    edge_bins = np.take_along_axis(order, edge_ranks[:, None], axis=1)
    scaled_offsets = (offsets / np.abs(np.take_along_axis(offsets, edge_bins, axis=1))).clip(-1, 1)
    kernel = (1 - np.abs(scaled_offsets) ** 3) ** 3
    basis = np.polynomial.polynomial.polyvander(scaled_offsets, DEGREE)  # [points, bins, terms]
    gram = (basis.mT * (kernel * bin_sizes)[:, None]) @ basis
    return kernel * (basis @ np.linalg.pinv(gram, hermitian=True)[:, :, :1])[..., 0]
