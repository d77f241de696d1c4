"""Clinical metrics of a classifier: predictive values, average precision, calibration and Brier score."""

from math import nan

import numpy as np

from elmtorch.functional.newton import minimize_newton
from elmtorch.metrics.base import Measurements, compute_nanmean
from elmtorch.metrics.influence import (
    Influences,
    average_influences,
    compute_average_precision_influence,
    compute_confusion_influences,
    compute_mean_influence,
)

MIN_PROBABILITY = 1e-6  # probabilities of exactly 0 or 1, as from a random forest, have no finite logit
MIN_LOGIT_RANGE = 1e-9  # a smaller range is rounding error, and defines no slope
MAX_COEFFICIENT = 50  # a larger one means that the classes are separable, and no finite estimate exists
MAX_NEWTON_ITERATIONS = 40  # reached only if the estimate diverges
COEFFICIENT_TOLERANCE = 1e-7  # convergence is quadratic, so one more step leaves only rounding error


def compute_clinical_metrics(
    labels: np.ndarray, probabilities: np.ndarray, predicted: np.ndarray, positive: int | None
) -> Measurements:
    """Compute PPV, NPV, average precision, calibration slope and intercept, and the Brier score.

    Args:
        labels: True class indices ``[rows]``.
        probabilities: ``[rows, classes]``.
        predicted: Predicted class indices ``[rows]``.
        positive: The index of the positive class. None averages one-vs-rest over the classes present.
    """
    scored_labels = np.unique(labels) if positive is None else [positive]
    class_metrics = [
        _compute_binary_metrics(labels == label, probabilities[:, label], predicted == label)
        for label in scored_labels
    ]
    measurements = {}
    for name in class_metrics[0]:
        values, sample_sizes = np.array([metrics[name] for metrics in class_metrics], float).T
        measurements[name] = _average_over_classes(values, sample_sizes)
    return measurements | {"brier": (_compute_brier_scores(labels, probabilities, positive).mean(), nan)}


def compute_clinical_influences(
    labels: np.ndarray, probabilities: np.ndarray, predicted: np.ndarray, positive: int | None
) -> Influences:
    """Compute the influences on the metrics of ``compute_clinical_metrics``.

    Args:
        labels: True class indices ``[rows]``.
        probabilities: ``[rows, classes]``.
        predicted: Predicted class indices ``[rows]``.
        positive: The index of the positive class. None averages one-vs-rest over the classes present.
    """
    scored_labels = np.unique(labels) if positive is None else [positive]
    class_influences = [
        _compute_binary_influences(labels == label, probabilities[:, label], predicted == label)
        for label in scored_labels
    ]
    brier_scores = _compute_brier_scores(labels, probabilities, positive)
    return average_influences(class_influences) | {"brier": compute_mean_influence(brier_scores)}


def compute_operating_point(is_positive: np.ndarray, is_predicted_positive: np.ndarray) -> Measurements:
    """Compute sensitivity, specificity, PPV and NPV, each with its denominator.

    Args:
        is_positive: Boolean labels ``[rows]``.
        is_predicted_positive: Boolean predictions ``[rows]``.
    """
    confusion = np.bincount(2 * is_positive + is_predicted_positive, minlength=4).astype(float)
    true_negatives, false_positives, false_negatives, true_positives = confusion
    positives = true_positives + false_negatives
    negatives = true_negatives + false_positives
    predicted_positives = true_positives + false_positives
    predicted_negatives = true_negatives + false_negatives
    with np.errstate(invalid="ignore", divide="ignore"):
        return {
            "sensitivity": (true_positives / positives, positives),
            "specificity": (true_negatives / negatives, negatives),
            "ppv": (true_positives / predicted_positives, predicted_positives),
            "npv": (true_negatives / predicted_negatives, predicted_negatives),
        }


def compute_average_precision(is_positive: np.ndarray, probabilities: np.ndarray) -> float:
    """Compute the average precision; NaN without a positive sample.

    It equals scikit-learn's ``average_precision_score``, without the input validation that each of a
    jackknife's many calls would repeat.

    Args:
        is_positive: Boolean labels ``[rows]``.
        probabilities: The probability ``[rows]`` of the positive class.
    """
    ranks = np.unique(-probabilities, return_inverse=True)[1]
    positive_counts = np.bincount(ranks, is_positive)
    if not positive_counts.any():
        return nan
    precisions = positive_counts.cumsum() / np.bincount(ranks).cumsum()
    return float(positive_counts @ precisions / positive_counts.sum())


def fit_calibration_line(is_positive: np.ndarray, probabilities: np.ndarray) -> tuple[float, float]:
    """Return the calibration slope of Cox (1958), and the intercept when that slope is fixed at 1.

    Both come from logistic regression on the predicted logits. Either is NaN if it has no finite estimate.

    Args:
        is_positive: Boolean labels ``[rows]``.
        probabilities: The probability ``[rows]`` of the positive class.
    """
    if is_positive.all() or not is_positive.any():
        return nan, nan
    probabilities = probabilities.clip(MIN_PROBABILITY, 1 - MIN_PROBABILITY)
    logits = np.log(probabilities / (1 - probabilities))
    constant = np.ones((len(logits), 1))
    slope = nan
    if np.ptp(logits) > MIN_LOGIT_RANGE:
        _, slope = _fit_logistic_regression(np.c_[constant, logits - logits.mean()], is_positive)
    (intercept,) = _fit_logistic_regression(constant, is_positive, offset=logits)
    return slope, intercept


def _fit_logistic_regression(
    design: np.ndarray, y: np.ndarray, offset: np.ndarray | float = 0.0
) -> np.ndarray:
    """Return the maximum likelihood coefficients, or NaNs if they do not exist."""

    def evaluate_loss(coefficients: np.ndarray) -> tuple[float, np.ndarray]:
        logits = design @ coefficients + offset
        return float(np.logaddexp(0, (1 - 2 * y) * logits).sum()), logits

    def compute_step(_: np.ndarray, logits: np.ndarray) -> tuple[np.ndarray, bool]:
        probabilities = (1 + np.tanh(logits / 2)) / 2  # the sigmoid, in a form that cannot overflow
        gradient = (probabilities - y) @ design
        hessian = design.T * (probabilities * (1 - probabilities)) @ design
        step = np.linalg.lstsq(hessian, gradient)[0]
        return step, np.abs(step).max() < COEFFICIENT_TOLERANCE

    start = np.zeros(design.shape[1])
    coefficients, remaining_step = minimize_newton(evaluate_loss, compute_step, start, MAX_NEWTON_ITERATIONS)
    if remaining_step is None or np.abs(coefficients).max() >= MAX_COEFFICIENT:
        return np.full_like(start, nan)
    return coefficients - remaining_step


def _compute_binary_metrics(
    is_positive: np.ndarray, probabilities: np.ndarray, is_predicted_positive: np.ndarray
) -> Measurements:
    operating_point = compute_operating_point(is_positive, is_predicted_positive)
    slope, intercept = fit_calibration_line(is_positive, probabilities)
    return {
        "ppv": operating_point["ppv"],
        "npv": operating_point["npv"],
        "average_precision": (compute_average_precision(is_positive, probabilities), is_positive.sum()),
        "calibration_slope": (slope, nan),
        "calibration_intercept": (intercept, nan),
    }


def _compute_binary_influences(
    is_positive: np.ndarray, probabilities: np.ndarray, is_predicted_positive: np.ndarray
) -> Influences:
    clipped_probabilities = probabilities.clip(MIN_PROBABILITY, 1 - MIN_PROBABILITY)
    logits = np.log(clipped_probabilities / (1 - clipped_probabilities))
    design = np.c_[np.ones(len(logits)), logits - logits.mean()]
    return compute_confusion_influences(is_positive, is_predicted_positive) | {
        "average_precision": compute_average_precision_influence(is_positive, probabilities),
        "calibration_slope": _compute_coefficient_influence(design, is_positive),
        "calibration_intercept": _compute_coefficient_influence(design[:, :1], is_positive, logits),
    }


def _compute_coefficient_influence(
    design: np.ndarray, y: np.ndarray, offset: np.ndarray | float = 0.0
) -> np.ndarray:
    """Return each row's influence on the last coefficient of a logistic regression."""
    coefficients = _fit_logistic_regression(design, y, offset)
    if np.isnan(coefficients).any():
        return np.full(len(y), nan)
    probabilities = (1 + np.tanh((design @ coefficients + offset) / 2)) / 2
    hessian = design.T * (probabilities * (1 - probabilities)) @ design
    return (y - probabilities) * (design @ np.linalg.pinv(hessian)[-1])


def _compute_brier_scores(labels: np.ndarray, probabilities: np.ndarray, positive: int | None) -> np.ndarray:
    """Return each row's Brier score. The binary score counts only one of the two columns."""
    squared_errors = np.square(probabilities - np.eye(probabilities.shape[1])[labels]).sum(axis=1)
    return squared_errors if positive is None else squared_errors / 2


def _average_over_classes(values: np.ndarray, sample_sizes: np.ndarray) -> tuple[float, float]:
    """Return the macro average and its effective sample size, which the smallest classes dominate."""
    defined_sizes = sample_sizes[~np.isnan(values)]
    if not len(defined_sizes):
        return nan, sample_sizes.sum()
    return compute_nanmean(values), len(defined_sizes) ** 2 / np.sum(1 / defined_sizes)
