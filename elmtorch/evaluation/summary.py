"""The statistics of a study: confidence intervals, verdicts and comparisons between models."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce
from math import nan
from operator import add
from typing import Any

import numpy as np
import pandas as pd

from elmtorch.evaluation import statistics
from elmtorch.evaluation.operating_points import describe_rare_class_detection
from elmtorch.evaluation.records import ModelResults, StudyRecord
from elmtorch.evaluation.statistics import Interval, Ranking, ReferenceComparison, Verdict
from elmtorch.evaluation.statistics.estimates import (
    Estimate,
    ScoreInfluence,
    estimate_dependence,
    estimate_from_influence,
)
from elmtorch.evaluation.statistics.hypothesis_tests import estimate_difference, run_t_test
from elmtorch.evaluation.statistics.intervals import UNBOUNDED, compute_interval
from elmtorch.evaluation.statistics.jackknife import (
    OutOfFoldPredictions,
    compute_jackknife_intervals,
    pool_influences,
)
from elmtorch.metrics.base import Measurements, Predictions, compute_nanmean
from elmtorch.metrics.influence import Influences
from elmtorch.outcomes import Outcome


def collect_predictions(study: StudyRecord, model_name: str) -> OutOfFoldPredictions:
    """Return one model's test predictions from every split, with their labels and groups.

    Args:
        study: The study of one data set.
        model_name: A key of ``study.models``.
    """
    model = study.models[model_name]
    sample_indices, predictions = model.concatenate_predictions()
    groups = study.samples.groups[sample_indices]
    test_sizes = [len(split.test) for split in study.splits]
    # Repeated holdouts are pooled like the folds of one repeat.
    repeats = [split.repeat if study.splitting.holdout is None else 0 for split in study.splits]
    return OutOfFoldPredictions(
        sample_indices=sample_indices,
        labels=study.samples.labels[sample_indices],
        groups=groups,
        split_indices=np.arange(len(study.splits)).repeat(test_sizes),
        repeat_indices=np.repeat(repeats, test_sizes),
        predictions=predictions,
        dependence_per_group=(compute_variance_factor(study, model) - 1) / len(np.unique(groups)),
    )


def compute_variance_factor(study: StudyRecord, model: ModelResults) -> float:
    """Return the factor, from 1 to 2, by which testing on patients who also train increases a variance.

    Args:
        study: The study of one data set.
        model: One of its models.
    """
    if len(study.splits) == 1 or model.is_fixed:
        return 1.0
    labels, groups = _get_test_labels_and_groups(study)
    score, variance, _ = estimate_from_influence(
        *model.primary_influence, study.outcome.get_strata(labels), groups
    )
    sign = -1 if study.primary_metric.is_loss else 1
    return 1 + estimate_dependence(sign * (score - study.outcome.chance_level), variance)


def compute_intervals(study: StudyRecord, model_name: str) -> dict[str, Interval]:
    """Return one model's scores with 95% confidence intervals. A sweep point has no secondary metrics.

    Args:
        study: The study of one data set.
        model_name: A key of ``study.models``.
    """
    model = study.models[model_name]
    outcome = study.outcome
    out_of_fold = collect_predictions(study, model_name)
    intervals = _compute_metric_intervals(outcome, out_of_fold, model.scores, model.primary_influence[1])
    if model.sweep_point:
        return intervals
    return intervals | compute_jackknife_intervals(
        out_of_fold,
        lambda subset: outcome.compute_secondary_metrics(subset.labels, subset.predictions),
        outcome.secondary_metrics,
        lambda subset: outcome.compute_secondary_influences(subset.labels, subset.predictions),
    )


def compute_pooled_intervals(outcome: Outcome, out_of_fold: OutOfFoldPredictions) -> dict[str, Interval]:
    """Return ``outcome.fold_metrics`` of pooled predictions, with 95% confidence intervals.

    Args:
        outcome: The outcome of the data set.
        out_of_fold: One model's predictions, or any subset of them.
    """
    repeat_scores = [
        _score_repeat(outcome, repeat) for repeat in out_of_fold.partition_by(out_of_fold.repeat_indices)
    ]
    scores = {
        name: compute_nanmean(np.array([scores[name] for scores in repeat_scores]))
        for name in outcome.fold_metrics
    }

    pooled_scores = []

    def compute_primary_influence(repeat: OutOfFoldPredictions) -> Influences:
        pooled_score, influence = outcome.lead_terms(repeat.labels, repeat.predictions)
        pooled_scores.append(pooled_score)
        return {"primary": influence}

    primary_influence = pool_influences(out_of_fold, compute_primary_influence)["primary"]
    # The influences are those of all pairs, and a small subgroup has far fewer pairs within its folds.
    pairing_error = scores[outcome.primary_metric_name] - compute_nanmean(np.array(pooled_scores))
    return _compute_metric_intervals(outcome, out_of_fold, scores, primary_influence, pairing_error**2)


def compute_difference_interval(study: StudyRecord, first_name: str, second_name: str) -> Interval:
    """Return one model's primary metric minus another's, with its 95% confidence interval.

    The interval excludes 0 if the verdict's test of this pair is significant before Holm's correction.

    Args:
        study: The study of one data set.
        first_name: A key of ``study.models``.
        second_name: The key of the model to subtract.
    """
    estimate = _estimate_model_difference(study, study.models[first_name], study.models[second_name])
    return compute_interval(estimate, bounds=UNBOUNDED)


def compute_metric_influences(study: StudyRecord, model_name: str) -> Influences:
    """Return each test row's influence on those metrics, other than the primary one, that have any.

    Args:
        study: The study of one data set.
        model_name: A key of ``study.models``.
    """
    outcome = study.outcome

    def compute_influences(repeat: OutOfFoldPredictions) -> Influences:
        influences = outcome.compute_influences(repeat.labels, repeat.predictions)
        if study.models[model_name].sweep_point:  # it has no secondary metrics
            return influences
        return influences | outcome.compute_secondary_influences(repeat.labels, repeat.predictions)

    return pool_influences(collect_predictions(study, model_name), compute_influences)


def compute_metric_difference(
    study: StudyRecord, metric_name: str, score_influences: Sequence[ScoreInfluence], factor: float
) -> Interval:
    """Return the difference of two models in any metric, with its 95% confidence interval.

    Args:
        study: The study of one data set.
        metric_name: The metric.
        score_influences: The score and the influences of a model, and those of the model to subtract.
        factor: Multiplies the variance.
    """
    first, second = score_influences
    labels, groups = _get_test_labels_and_groups(study)
    case_count = study.outcome.count_effective_cases(labels, groups).get(metric_name)
    strata = np.zeros(len(groups), dtype=np.int64)  # as for the interval of one model
    estimate = estimate_difference(first, second, strata, groups, case_count, factor)
    return compute_interval(estimate, bounds=UNBOUNDED)


def compute_primary_interval(
    outcome: Outcome, labels: np.ndarray, groups: np.ndarray, predictions: Predictions
) -> Interval:
    """Return the primary metric of a fixed model on one test set, with its 95% confidence interval.

    Args:
        outcome: The outcome of the test set.
        labels: The label of each row ``[rows, ...]``.
        groups: The group ID of each row ``[rows]``.
        predictions: The predicted arrays by name, each ``[rows, ...]``.
    """
    return _compute_influence_interval(outcome, outcome.lead_terms(labels, predictions), labels, groups)


def compute_verdict(study: StudyRecord) -> Verdict:
    """Return the verdict of ``study``. For a rare class it also states how many cases the leader detects."""
    verdict = _judge_primary_metric(study)
    if verdict.leader is None:
        return verdict
    headline_addition, detail_addition = describe_rare_class_detection(
        study, verdict.leader, collect_predictions(study, verdict.leader)
    )
    return replace(
        verdict,
        headline=f"{verdict.headline} {headline_addition}".strip(),
        detail=f"{verdict.detail} {detail_addition}".strip(),
    )


def compare_reference(study: StudyRecord, reference_name: str | None) -> ReferenceComparison | None:
    """Test the model ``reference_name`` against each other model of ``study``. Return None without a pair."""
    other_models = study.compared_models
    if reference_name is None or reference_name not in other_models or len(other_models) < 2:
        return None
    reference_model = other_models.pop(reference_name)
    differences = {}
    for name, model in other_models.items():
        if study.primary_metric.is_loss:  # a positive difference must favor the reference
            differences[name] = run_t_test(_estimate_model_difference(study, model, reference_model))
        else:
            differences[name] = run_t_test(_estimate_model_difference(study, reference_model, model))
    return statistics.judge_reference(reference_name, differences, "Student's t on the tested patients")


def rank_across_datasets(studies: Sequence[StudyRecord]) -> Ranking | None:
    """Rank the models that have a primary score on every data set, with Friedman's test.

    Args:
        studies: The study of each data set.

    Returns:
        The ranking, or None with fewer than two data sets or two such models.
    """
    scores = _collect_primary_scores(studies)
    if len(scores) < 2 or len(studies) < 2:
        return None
    return statistics.friedman(scores)


def compare_reference_across_datasets(studies: Sequence[StudyRecord]) -> ReferenceComparison | None:
    """Test the reference model against each other model across data sets, with Wilcoxon's test.

    Args:
        studies: The study of each data set.

    Returns:
        The comparison, or None without a reference, a second model or a second data set.
    """
    reference_name = studies[0].analysis.reference
    scores = _collect_primary_scores(studies)
    if reference_name is None or reference_name not in scores or len(scores) < 2 or len(studies) < 2:
        return None
    reference_scores = scores.pop(reference_name)
    differences = {name: statistics.signed_rank_test(reference_scores, scores[name]) for name in scores}
    return statistics.judge_reference(reference_name, differences, "Wilcoxon's signed-rank test")


def build_score_table(study: StudyRecord, get_interval: Callable[[str, str], Interval]) -> pd.DataFrame:
    """Return a table with one row for each model, indexed by name.

    Args:
        study: The study of one data set.
        get_interval: Returns the cached interval for a model name and a metric name.
    """
    rows: dict[str, dict[str, Any]] = {}
    for name, model in study.models.items():
        row: dict[str, Any] = dict(model.scores)
        if not model.sweep_point:
            row |= {metric: get_interval(name, metric).mean for metric in study.outcome.secondary_metrics}
        row |= {f"external_{metric}": score for metric, score in model.external_scores.items()}
        if study.by_patient is not None:
            patient_scores = study.by_patient.models[name].scores
            row |= {f"patient_{metric}": score for metric, score in patient_scores.items()}
        row["seconds"] = sum(model.seconds.values())
        rows[name] = row | study.outcome.get_table_details(model.total_state) | model.sweep_point
    for name, message in study.failures.items():
        rows[name] = {"error": message}
    return pd.DataFrame(list(rows.values()), index=pd.Index(list(rows), name="model"))


def _score_repeat(outcome: Outcome, repeat: OutOfFoldPredictions) -> dict[str, float]:
    """Compute ``outcome.fold_metrics``. Each model has its own offset, so ranks stay within splits."""
    states = [
        outcome.tally(subset.labels, subset.predictions)
        for subset in repeat.partition_by(repeat.split_indices)
    ]
    return outcome.reduce_state(reduce(add, states))


def _compute_metric_intervals(
    outcome: Outcome,
    out_of_fold: OutOfFoldPredictions,
    scores: dict[str, float],
    primary_influence: np.ndarray,
    pairing_variance: float = 0.0,
) -> dict[str, Interval]:
    """Return the intervals of ``outcome.fold_metrics`` around ``scores``."""

    def measure_metrics(subset: OutOfFoldPredictions) -> Measurements:
        values = outcome.compute_metrics(subset.labels, subset.predictions)
        case_counts = outcome.count_effective_cases(subset.labels, np.arange(len(subset.labels)))
        return {name: (value, case_counts.get(name, nan)) for name, value in values.items()}

    primary_name = outcome.primary_metric_name
    intervals = compute_jackknife_intervals(
        out_of_fold,
        measure_metrics,
        {name: metric for name, metric in outcome.fold_metrics.items() if name != primary_name},
        lambda subset: outcome.compute_influences(subset.labels, subset.predictions),
        scores,
    )
    intervals[primary_name] = _compute_influence_interval(
        outcome,
        (scores[primary_name], primary_influence),
        out_of_fold.labels,
        out_of_fold.groups,
        out_of_fold.get_variance_factor(),
        pairing_variance,
    )
    return {name: intervals[name] for name in outcome.fold_metrics}


def _compute_influence_interval(
    outcome: Outcome,
    score_influence: ScoreInfluence,
    labels: np.ndarray,
    groups: np.ndarray,
    factor: float = 1.0,
    pairing_variance: float = 0.0,
) -> Interval:
    metric_name = outcome.primary_metric_name
    case_count = outcome.count_effective_cases(labels, groups).get(metric_name)
    estimate = estimate_from_influence(
        *score_influence, outcome.get_strata(labels), groups, case_count is not None
    )
    estimate = estimate._replace(variance=estimate.variance + pairing_variance)
    return compute_interval(estimate, case_count, outcome.metrics[metric_name].bounds, factor)


def _judge_primary_metric(study: StudyRecord) -> Verdict:
    models = study.compared_models
    influences = {name: model.primary_influence for name, model in models.items()}
    factors = {name: compute_variance_factor(study, model) for name, model in models.items()}
    return statistics.judge_influences(
        study.outcome, influences, *_get_test_labels_and_groups(study), factors
    )


def _estimate_model_difference(study: StudyRecord, first: ModelResults, second: ModelResults) -> Estimate:
    """Estimate the primary metric of ``first`` minus that of ``second``."""
    outcome = study.outcome
    labels, groups = _get_test_labels_and_groups(study)
    return estimate_difference(
        first.primary_influence,
        second.primary_influence,
        outcome.get_strata(labels),
        groups,
        outcome.count_effective_cases(labels, groups).get(outcome.primary_metric_name),
        max(compute_variance_factor(study, first), compute_variance_factor(study, second)),
    )


def _get_test_labels_and_groups(study: StudyRecord) -> tuple[np.ndarray, np.ndarray]:
    test_indices = np.concatenate([split.test for split in study.splits])
    return study.samples.labels[test_indices], study.samples.groups[test_indices]


def _collect_primary_scores(studies: Sequence[StudyRecord]) -> dict[str, list[float]]:
    """Return each model's primary score on every data set, if it has them all. A loss is negated."""
    studies = [study.by_patient or study for study in studies]
    metric_name = studies[0].outcome.primary_metric_name
    sign = -1 if studies[0].primary_metric.is_loss else 1
    scores_by_model = {}
    for name in studies[0].compared_models:
        if not all(name in study.models for study in studies):
            continue
        scores = [sign * study.models[name].scores[metric_name] for study in studies]
        if np.isfinite(scores).all():
            scores_by_model[name] = scores
    return scores_by_model
