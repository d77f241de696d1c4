"""Intervals for any metric of test predictions, with the patient as the sampling unit.

The variance comes from influence values (the infinitesimal jackknife) or, for a metric that has none, from
the delete-a-group jackknife of Kott (2001), Journal of Official Statistics 17. Both average over the repeats
before they square, because repeats add no patients.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from math import inf, isnan, nan
from typing import Self

import numpy as np

from elmtorch.evaluation.statistics.estimates import Estimate, estimate_from_influence, sum_by_group
from elmtorch.evaluation.statistics.intervals import Interval, compute_interval
from elmtorch.metrics.base import Measurements, Metric, Predictions, compute_nanmean
from elmtorch.metrics.influence import Influences

JACKKNIFE_BLOCK_COUNT = 20  # each block costs one evaluation of the metrics in each repeat


@dataclass(kw_only=True)
class OutOfFoldPredictions:
    """One model's test predictions, with one row for each time that a sample was tested.

    Attributes:
        sample_indices: The index of the sample in the data set ``[rows]``.
        labels: The label of the sample ``[rows, ...]``.
        groups: The group ID of the sample ``[rows]``.
        split_indices: The index of the split that tested the sample ``[rows]``.
        repeat_indices: The repeat of that split ``[rows]``.
        predictions: The predicted arrays by name, each ``[rows, ...]``.
        dependence_per_group: ``estimate_dependence`` of the study, divided by its number of tested groups.
            It is 0 if no tested sample trained a model, as in an external test.
    """

    sample_indices: np.ndarray
    labels: np.ndarray
    groups: np.ndarray
    split_indices: np.ndarray
    repeat_indices: np.ndarray
    predictions: Predictions
    dependence_per_group: float = 0.0

    def __getitem__(self, rows: np.ndarray) -> Self:
        """Select ``rows``, given as a mask or as indices."""
        return replace(
            self,
            sample_indices=self.sample_indices[rows],
            labels=self.labels[rows],
            groups=self.groups[rows],
            split_indices=self.split_indices[rows],
            repeat_indices=self.repeat_indices[rows],
            predictions={name: array[rows] for name, array in self.predictions.items()},
        )

    def partition_by(self, keys: np.ndarray) -> list[Self]:
        """Return one subset for each distinct value of ``keys`` ``[rows]``, in ascending order."""
        return [self[keys == key] for key in np.unique(keys)]

    def get_variance_factor(self, rows: np.ndarray | slice = slice(None)) -> float:
        """Return the factor by which cross-validation increases the variance of a metric of ``rows``.

        The excess comes from pairs of patients who both enter the metric, so a subgroup's factor is lower.
        """
        return 1 + self.dependence_per_group * len(np.unique(self.groups[rows]))


# Returns, for each metric name, the value and the number of cases in its denominator (NaN if it has none).
type MetricFunction = Callable[[OutOfFoldPredictions], Measurements]
type InfluenceFunction = Callable[[OutOfFoldPredictions], Influences]


def compute_jackknife_intervals(
    out_of_fold: OutOfFoldPredictions,
    metric_function: MetricFunction,
    metrics: Mapping[str, Metric],
    influence_function: InfluenceFunction | None = None,
    scores: Mapping[str, float] | None = None,
) -> dict[str, Interval]:
    """Return the mean of each metric over the repeats, with its 95% confidence interval.

    Args:
        out_of_fold: The predictions to score.
        metric_function: Computes the metrics on a subset of one repeat of ``out_of_fold``.
        metrics: The metrics to return, by name.
        influence_function: Computes the influence values of any of the metrics on one repeat.
        scores: The point estimates, if they are not the means of ``metric_function`` over the repeats.
    """
    if not metrics:
        return {}
    repeats = out_of_fold.partition_by(out_of_fold.repeat_indices)
    # Denominators are counted in groups, because the rows of one group are not independent cases.
    group_measurements = [metric_function(_sample_one_row_per_group(repeat)) for repeat in repeats]
    if scores is None:
        has_one_row_per_group = len(np.unique(repeats[0].groups)) == len(repeats[0].groups)
        measurements = group_measurements if has_one_row_per_group else list(map(metric_function, repeats))
        scores = _average_values(measurements, metrics)
    influences = {} if influence_function is None else pool_influences(out_of_fold, influence_function)
    remaining_metrics = {name: metric for name, metric in metrics.items() if name not in influences}
    replicates = _compute_replicates(out_of_fold, metric_function, remaining_metrics)

    intervals = {}
    for name, metric in metrics.items():
        mean_case_count = float(np.mean([measurement[name][1] for measurement in group_measurements]))
        case_count = None if isnan(mean_case_count) else max(mean_case_count, 1.0)
        if name in influences:
            estimate = _estimate_variance(scores[name], influences[name], out_of_fold.groups, case_count)
            factor = out_of_fold.get_variance_factor(influences[name] != 0)
        else:
            estimate = _estimate_from_replicates(scores[name], [replicate[name] for replicate in replicates])
            factor = out_of_fold.get_variance_factor()
        intervals[name] = compute_interval(
            estimate, case_count, metric.bounds, 1.0 if metric.is_marginal else factor
        )
    return intervals


def pool_influences(out_of_fold: OutOfFoldPredictions, influence_function: InfluenceFunction) -> Influences:
    """Return each row's influence on each metric's mean over the repeats in which it is defined.

    Args:
        out_of_fold: The predictions to score.
        influence_function: Computes the influence values on one repeat.
    """
    influences: Influences = {}
    for repeat_index in np.unique(out_of_fold.repeat_indices):
        is_in_repeat = out_of_fold.repeat_indices == repeat_index
        for name, values in influence_function(out_of_fold[is_in_repeat]).items():
            influences.setdefault(name, np.empty(len(is_in_repeat)))[is_in_repeat] = values
    return {
        name: np.nan_to_num(values) / max(len(np.unique(out_of_fold.repeat_indices[~np.isnan(values)])), 1)
        for name, values in influences.items()
    }


def _estimate_variance(
    score: float, influence: np.ndarray, groups: np.ndarray, case_count: float | None
) -> Estimate:
    """Estimate a variance from influence values. That of a proportion is the one of Wilson's interval."""
    if case_count is None:
        return estimate_from_influence(
            score, influence, np.zeros(len(groups), int), groups, is_proportion=False
        )
    group_influence = sum_by_group(influence, groups)
    return Estimate(score, float(group_influence @ group_influence), inf)


def _compute_replicates(
    out_of_fold: OutOfFoldPredictions, metric_function: MetricFunction, metrics: Mapping[str, Metric]
) -> list[dict[str, float]]:
    """Compute each metric's mean over the repeats, without each random block of groups in turn."""
    group_ids, group_indices = np.unique(out_of_fold.groups, return_inverse=True)
    if not metrics or len(group_ids) < 2:
        return []
    block_indices = (
        np.random.default_rng(0).permutation(len(group_ids))[group_indices] % JACKKNIFE_BLOCK_COUNT
    )
    replicates = []
    for block_index in np.unique(block_indices):
        subset = out_of_fold[block_indices != block_index]
        measurements = [metric_function(repeat) for repeat in subset.partition_by(subset.repeat_indices)]
        replicates.append(_average_values(measurements, metrics))
    return replicates


def _estimate_from_replicates(score: float, replicates: list[float]) -> Estimate:
    values = np.array(replicates, float)
    values = values[np.isfinite(values)]
    if len(values) < 2:
        return Estimate(score, nan, 0)
    return Estimate(score, float((len(values) - 1) * values.var()), len(values) - 1)


def _sample_one_row_per_group(repeat: OutOfFoldPredictions) -> OutOfFoldPredictions:
    """Select one random row for each group or, if the labels are classes, for each group and class."""
    keys = np.unique(repeat.groups, return_inverse=True)[1]
    if repeat.labels.ndim == 1 and repeat.labels.dtype.kind in "biu":
        keys = keys + len(keys) * repeat.labels.astype(np.int64)
    order = np.random.default_rng(0).permutation(len(keys))
    _, first_indices = np.unique(keys[order], return_index=True)
    return repeat[np.sort(order[first_indices])]


def _average_values(measurements: list[Measurements], metrics: Mapping[str, Metric]) -> dict[str, float]:
    """Return the mean of each metric over the measurements in which it is defined."""
    return {
        name: compute_nanmean(np.array([measurement[name][0] for measurement in measurements], float))
        for name in metrics
    }
