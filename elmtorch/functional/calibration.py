"""Calibration on held-out scores: probabilities, a decision threshold and prediction intervals."""

import math

import numpy as np
from torch import Tensor

from elmtorch.functional.newton import minimize_newton
from elmtorch.utils.errors import InputError

SMOOTHING_PSEUDOCOUNT = 0.5  # the number of patients of each class that label smoothing gives to the others
MIN_SLOPE = 1e-3  # positive, so that calibration preserves the ranking of samples
SLOPE_PRIOR_STRENGTH = 10  # the prior keeps a class's slope within about a third of the shared slope
MAX_NEWTON_ITERATIONS = 50  # a safeguard: the loss is convex, and converges in far fewer
MIN_NEWTON_DECREMENT = 1e-12  # a smaller predicted decrease of the loss is rounding error
HESSIAN_JITTER = 1e-9  # the Hessian is singular, as adding a constant to all offsets changes nothing


def fit_softmax_calibration(
    scores: np.ndarray, targets: np.ndarray, weights: np.ndarray, patient_count: int, with_offsets: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Minimize the log loss of ``softmax(slopes * scores + offsets)``.

    All classes first share one slope. Least squares shrinks the scores of a rare class most, so with offsets
    and more than two classes, each class then gets its own slope, regularized toward the shared one.

    Args:
        scores: Held-out scores ``[rows, classes]``.
        targets: One-hot labels ``[rows, classes]``.
        weights: Sample weights ``[rows]`` that sum to one.
        patient_count: The number of independent samples.
        with_offsets: Whether to fit the offsets. If not, they are zero.

    Returns:
        The slopes ``[classes]`` and the offsets ``[classes]``.
    """
    class_count = targets.shape[1]
    smoothed_targets = _smooth_labels(targets, patient_count)
    # The parameter vector holds the slopes and then the offsets. The columns of `directions` span the
    # subspace in which it may move.
    identity = np.eye(2 * class_count)
    directions = identity[:, :class_count].sum(axis=1, keepdims=True)
    mean_scores = np.zeros(class_count)
    initial_offsets = np.zeros(class_count)
    if with_offsets:
        directions = np.c_[directions, identity[:, class_count:]]
        mean_scores = weights @ scores
        initial_offsets = np.log(weights @ smoothed_targets)

    centered_scores = scores - mean_scores
    parameters = np.r_[np.full(class_count, MIN_SLOPE), initial_offsets]
    parameters = _minimize_log_loss(centered_scores, smoothed_targets, weights, parameters, directions, 0.0)
    if with_offsets and class_count > 2:
        slope_penalty = SLOPE_PRIOR_STRENGTH / patient_count / parameters[0] ** 2
        parameters = _minimize_log_loss(
            centered_scores, smoothed_targets, weights, parameters, identity, slope_penalty
        )
    slopes = parameters[:class_count]
    return slopes, parameters[class_count:] - slopes * mean_scores


def _smooth_labels(targets: np.ndarray, patient_count: int) -> np.ndarray:
    """Smooth labels by class size, as in Platt scaling, so that separable classes get finite logits."""
    class_sizes = targets.mean(0) * patient_count
    smoothing = targets @ (SMOOTHING_PSEUDOCOUNT / (class_sizes + 2))[:, None]
    other_class_sizes = (1 - targets) * (class_sizes + 1)
    redistributed = smoothing * other_class_sizes / other_class_sizes.sum(1, keepdims=True)
    return targets * (1 - smoothing) + redistributed


def _minimize_log_loss(
    scores: np.ndarray,
    targets: np.ndarray,
    weights: np.ndarray,
    start: np.ndarray,
    directions: np.ndarray,
    slope_penalty: float,
) -> np.ndarray:
    """Optimize along the columns of ``directions``, with an L2 penalty on slopes that leave ``start``."""
    class_count = scores.shape[1]
    row_weights = weights[:, None]
    design = np.c_[scores, np.ones_like(scores)]
    penalties = np.repeat([slope_penalty, 0], class_count)
    is_same_class = np.tile(np.eye(class_count), (2, 2))

    def evaluate_loss(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        logits = parameters[:class_count] * scores + parameters[class_count:]
        logits -= logits.max(axis=1, keepdims=True)
        logits -= np.log(np.exp(logits).sum(axis=1, keepdims=True))
        penalty = penalties @ (parameters - start) ** 2 / 2
        return penalty - weights @ (targets * logits).sum(1), np.exp(logits)

    def compute_step(parameters: np.ndarray, probabilities: np.ndarray) -> tuple[np.ndarray, bool]:
        gradient = weights @ (design * np.tile(probabilities - targets, 2)) + penalties * (parameters - start)
        expected_design = design * np.tile(probabilities, 2)
        hessian = (
            is_same_class * (expected_design.T @ (row_weights * design))
            - expected_design.T @ (row_weights * expected_design)
            + np.diag(penalties + HESSIAN_JITTER)
        )
        step = directions @ np.linalg.solve(directions.T @ hessian @ directions, directions.T @ gradient)
        slope_margins = parameters[:class_count] - MIN_SLOPE
        is_at_bound = (slope_margins <= 0) & (step[:class_count] > 0)
        if gradient @ step < MIN_NEWTON_DECREMENT or is_at_bound.any():
            return step, True
        while (step[:class_count] > slope_margins).any():
            step /= 2
        return step, False

    return minimize_newton(evaluate_loss, compute_step, start, MAX_NEWTON_ITERATIONS).point


def find_sensitivity_threshold(
    probabilities: Tensor, weights: Tensor, patient_count: int, sensitivity: float
) -> float:
    """Return the largest decision threshold whose expected sensitivity is at least ``sensitivity``.

    Args:
        probabilities: Held-out probabilities ``[rows]`` of the positive class, for positive samples only.
        weights: Their sample weights ``[rows]``.
        patient_count: The number of positive patients.
        sensitivity: The required sensitivity on new patients, above 0 and at most 1.

    Raises:
        InputError: If there are too few positive patients to estimate the threshold.
    """
    # The small constants keep rounding error from moving a value across an exact boundary.
    min_patient_count = math.ceil(sensitivity / (1 - sensitivity) - 1e-9) if sensitivity < 1 else 0
    if not min_patient_count:
        return 0.0
    if patient_count < min_patient_count:
        max_sensitivity = math.floor(100 * patient_count / (patient_count + 1)) / 100
        raise InputError(
            f"sensitivity={sensitivity:g} needs at least {min_patient_count} positive patients to estimate "
            f"its threshold, but there are {patient_count}, which support at most {max_sensitivity:g}."
        )
    thresholds, order = probabilities.sort()
    expected_miss_rates = weights[order].cumsum(0) / weights.sum() * patient_count / (patient_count + 1)
    valid_count = int((expected_miss_rates <= 1 - sensitivity + 1e-12).sum())
    return thresholds[max(valid_count - 1, 0)].item()


def compute_conformal_margins(
    residuals: np.ndarray, weights: np.ndarray, patient_count: int, coverage: float
) -> np.ndarray:
    """Return the lower and upper bound ``[2]`` of a prediction interval for a new patient's residual.

    The bounds are the conformal quantiles of Lei et al. (2018), JASA 113. If there are too few patients for
    such extreme quantiles, the interval is at least as wide as that of Student's t.

    Args:
        residuals: Held-out residuals ``[rows]``.
        weights: Sample weights ``[rows]`` that sum to one.
        patient_count: The number of independent samples.
        coverage: The probability that the interval contains the residual.
    """
    from scipy.special import stdtrit

    level = (1 + coverage) / 2
    conformal_level = level * (patient_count + 1) / patient_count
    quantile_level = min(conformal_level, 1)
    lower = -np.quantile(-residuals, quantile_level, weights=weights, method="inverted_cdf")
    upper = np.quantile(residuals, quantile_level, weights=weights, method="inverted_cdf")
    min_half_width = 0.0
    if conformal_level > 1:
        degrees_of_freedom = max(patient_count - 1, 1)
        min_half_width = stdtrit(degrees_of_freedom, level) * np.sqrt(weights @ residuals**2)
    return np.array([min(lower, -min_half_width), max(upper, min_half_width)])
