"""Sensitivity, specificity and predictive values of a binary classifier at several decision thresholds."""

from functools import partial

import numpy as np

from elmtorch.evaluation.records import StudyRecord
from elmtorch.evaluation.statistics import Interval
from elmtorch.evaluation.statistics.jackknife import OutOfFoldPredictions, compute_jackknife_intervals
from elmtorch.evaluation.statistics.predictive_values import estimate_predictive_values
from elmtorch.metrics.base import Measurements, Metric
from elmtorch.metrics.clinical import compute_operating_point
from elmtorch.metrics.influence import Influences, compute_confusion_influences

OPERATING_POINT_METRICS = {
    "sensitivity": Metric("Sensitivity"),
    "specificity": Metric("Specificity"),
    "ppv": Metric("PPV"),
    "npv": Metric("NPV"),
}
# These two names are keys of results.json.
DEFAULT_OPERATING_POINT = "The model's own"
PREVALENCE_OPERATING_POINT = "The share of positives in training"
# Below this prevalence, predicting the most probable class is seldom the intended decision rule.
MAX_RARE_CLASS_FRACTION = 0.25


def compute_operating_points(
    study: StudyRecord, out_of_fold: OutOfFoldPredictions
) -> dict[str, dict[str, Interval]]:
    """Return ``OPERATING_POINT_METRICS`` at each threshold, by name. No threshold depends on a test label.

    The thresholds are the model's default, the training prevalence if the positive class is rare, and
    ``study.analysis.thresholds``. Without a positive class the result is empty.

    Args:
        study: The study of one data set.
        out_of_fold: One model's predictions.
    """
    positive_index = study.samples.schema.positive
    if positive_index is None:
        return {}
    training_prevalences = _compute_training_prevalences(study)
    thresholds_by_point: dict[str, np.ndarray | None] = {DEFAULT_OPERATING_POINT: None}
    if training_prevalences.mean() < MAX_RARE_CLASS_FRACTION:
        thresholds_by_point[PREVALENCE_OPERATING_POINT] = training_prevalences
    for threshold in study.analysis.thresholds or []:
        thresholds_by_point[f"{threshold:g}"] = np.full(len(study.splits), threshold)

    def compute_metrics(split_thresholds: np.ndarray | None, subset: OutOfFoldPredictions) -> Measurements:
        is_predicted = _predict_class(subset, positive_index, split_thresholds)
        return compute_operating_point(subset.labels == positive_index, is_predicted)

    def compute_influences(split_thresholds: np.ndarray | None, subset: OutOfFoldPredictions) -> Influences:
        is_predicted = _predict_class(subset, positive_index, split_thresholds)
        return compute_confusion_influences(subset.labels == positive_index, is_predicted)

    points = {}
    for name, split_thresholds in thresholds_by_point.items():
        metric_function = partial(compute_metrics, split_thresholds)
        influence_function = partial(compute_influences, split_thresholds)
        intervals = compute_jackknife_intervals(
            out_of_fold, metric_function, OPERATING_POINT_METRICS, influence_function
        )
        if study.analysis.prevalence is not None:
            intervals |= estimate_predictive_values(
                intervals["sensitivity"], intervals["specificity"], study.analysis.prevalence
            )
        points[name] = intervals
    return points


def describe_rare_class_detection(
    study: StudyRecord, model_name: str, out_of_fold: OutOfFoldPredictions
) -> tuple[str, str]:
    """State how many cases of a rare class a binary classifier detects, which a high AUC can hide.

    Args:
        study: The study of one data set.
        model_name: The model's name.
        out_of_fold: The model's predictions.

    Returns:
        The sentences to append to a verdict's headline and to its detail. Either may be empty. The headline
        gets one if the model misses most cases.
    """
    samples = study.samples
    if samples.schema.positive is None:
        return "", ""
    class_counts = np.bincount(samples.labels, minlength=2)
    if class_counts.min() >= MAX_RARE_CLASS_FRACTION * len(samples):
        return "", ""
    rare_index = int(class_counts.argmin())
    tested_labels = samples.labels[np.unique(out_of_fold.sample_indices)]
    case_count = int((tested_labels == rare_index).sum())
    control_count = len(tested_labels) - case_count
    if not (case_count and control_count):
        return "", ""
    is_case = out_of_fold.labels == rare_index

    def count_positives(split_thresholds: np.ndarray | None) -> tuple[int, int]:
        """Return the true and false positives, averaged over repeats."""
        is_predicted = _predict_class(out_of_fold, rare_index, split_thresholds)
        true_positive_count = round(is_predicted[is_case].mean() * case_count)
        false_positive_count = round(is_predicted[~is_case].mean() * control_count)
        return true_positive_count, false_positive_count

    cases = f"of the {case_count:,} cases of {samples.schema.classes[rare_index]!r}"
    controls = f"of the {control_count:,} other samples"
    detected_count, flagged_count = count_positives(None)
    if 2 * detected_count >= case_count:
        return "", f"It detects {detected_count:,} {cases}, and flags {flagged_count:,} {controls}."

    quantity = f"only {detected_count:,}" if detected_count else "none"
    headline = f"At its default threshold, {model_name} detects {quantity} {cases}."
    prevalences = _compute_training_prevalences(study)
    if rare_index != samples.schema.positive:
        prevalences = 1 - prevalences
    detected_at_prevalence, flagged_at_prevalence = count_positives(prevalences)
    if detected_at_prevalence <= detected_count:
        return headline, ""
    detail = (
        f"At a threshold of {prevalences.mean():.2g}, the training prevalence of that class, it detects "
        f"{detected_at_prevalence:,} and flags {flagged_at_prevalence:,} {controls}."
    )
    return headline, detail


def _compute_training_prevalences(study: StudyRecord) -> np.ndarray:
    """Return the fraction of positives among the training samples of each split ``[splits]``."""
    positive_index = study.samples.schema.positive
    if study.development is not None:
        return np.atleast_1d(study.development.class_fractions[positive_index])
    is_positive = study.samples.labels == positive_index
    return np.array([is_positive[split.train].mean() for split in study.splits])


def _predict_class(
    out_of_fold: OutOfFoldPredictions, class_index: int, split_thresholds: np.ndarray | None
) -> np.ndarray:
    """Return the mask of rows predicted as ``class_index``. None selects the model's own decision rule."""
    if split_thresholds is None:
        return out_of_fold.predictions["predicted"] == class_index
    probabilities = out_of_fold.predictions["probabilities"][:, class_index]
    return probabilities >= split_thresholds[out_of_fold.split_indices]
