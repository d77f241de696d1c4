"""The losses by which a search ranks candidates.

Each loss reduces ``[..., rows, outputs]`` scores to ``[...]``, so one call evaluates a whole population. In
the ``BATCHED_LOSSES``, targets and weights may have leading dimensions too, and a weight may be zero.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from elmtorch.functional.backend import Array, get_array_namespace, to_numpy_if_eligible, to_tensor

# Near even odds, a slope of 2 turns least-squares scores into logits. More confident scores need more.
INITIAL_LOGIT_SLOPE = 2.5
SLOPE_ITERATION_COUNT = 4  # fixed, so that all candidates are updated together
MIN_CURVATURE = 1e-12  # prevents division by zero for constant scores


def compute_squared_error(scores: Array, targets: Array, weights: Array) -> Tensor:
    """Compute the mean squared error over rows and outputs.

    Args:
        scores: ``[..., rows, outputs]``.
        targets: ``[rows, outputs]``.
        weights: Sample weights ``[rows]`` that sum to one.

    Example:
        >>> compute_squared_error(torch.tensor([[1.0], [3.0]]), torch.ones(2, 1), torch.tensor([0.5, 0.5]))
        tensor(2.)
    """
    scores, targets, weights = to_numpy_if_eligible(scores, targets, weights)
    squared_errors = (scores - targets) ** 2
    return _average_errors(squared_errors.mT, weights)


def compute_absolute_error(scores: Array, targets: Array, weights: Array) -> Tensor:
    """Compute the mean absolute error over rows and outputs.

    Args:
        scores: ``[..., rows, outputs]``.
        targets: ``[rows, outputs]``.
        weights: Sample weights ``[rows]`` that sum to one.
    """
    scores, targets, weights = to_numpy_if_eligible(scores, targets, weights)
    return _average_errors(abs(scores - targets).mT, weights)


def compute_error_rate(scores: Array, targets: Array, weights: Array) -> Tensor:
    """Compute the fraction of rows whose true class does not have the highest score.

    A tie or a NaN counts as an error.

    Args:
        scores: ``[..., rows, classes]``, or ``[..., rows, 1]`` if the sign gives one of two classes.
        targets: One-hot labels ``[rows, classes]``, or signed labels ``[rows, 1]``.
        weights: Sample weights ``[rows]`` that sum to one.

    Example:
        >>> scores = torch.tensor([[2.0, 1.0], [2.0, 1.0]])
        >>> compute_error_rate(scores, torch.eye(2), torch.tensor([0.75, 0.25]))
        tensor(0.2500)
    """
    scores, targets, weights = to_numpy_if_eligible(scores, targets, weights)
    xp = get_array_namespace(scores)
    # Elementwise operations on [classes, rows] are many times faster than argmax over a short last axis.
    scores = scores.mT
    targets = targets.mT
    if targets.shape[-2] == 1:
        margins = scores * targets
    else:
        true_scores = (scores * targets).sum(axis=-2, keepdims=True)
        best_other_scores = xp.amax(xp.where(targets > 0, -torch.inf, scores), axis=-2, keepdims=True)
        margins = true_scores - best_other_scores
    return _average_errors(~(margins > 0), weights)


def compute_balanced_error_rate(scores: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    """Compute the mean error rate of the classes that are present.

    Args:
        scores: ``[..., rows, classes]``.
        targets: One-hot labels ``[rows, classes]``.
        weights: Sample weights ``[rows]`` that sum to one.
    """
    class_fractions = weights @ targets
    present_class_count = (class_fractions > 0).sum()
    balanced_weights = weights / (targets @ class_fractions) / present_class_count
    return compute_error_rate(scores, targets, balanced_weights)


def compute_f1_loss(scores: Tensor, targets: Tensor, weights: Tensor, positive: int | None = None) -> Tensor:
    """Compute one minus the F1 score.

    Args:
        scores: ``[..., rows, classes]``.
        targets: One-hot labels ``[rows, classes]``.
        weights: Sample weights ``[rows]`` that sum to one.
        positive: The index of the class to score. None averages over the classes that are present.
    """
    predicted = torch.zeros_like(scores).scatter_(-1, scores.argmax(dim=-1, keepdim=True), 1).mT
    true_positives = (predicted * targets.T) @ weights
    class_fractions = weights @ targets
    f1_scores = 2 * true_positives / (predicted @ weights + class_fractions)
    if positive is not None:
        return 1 - f1_scores[..., positive]
    return 1 - f1_scores[..., class_fractions > 0].mean(-1)


def compute_auc_loss(scores: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    """Compute one minus the AUC.

    A tied pair counts as half correct. With more than two classes, the AUC is the mean one-vs-rest AUC.

    Args:
        scores: ``[..., rows, classes]``.
        targets: One-hot labels ``[rows, classes]``.
        weights: Sample weights ``[rows]`` that sum to one.
    """
    if targets.shape[1] == 2:
        scores = scores.diff(dim=-1)
        targets = targets[:, 1:]
    scores, order = scores.mT.contiguous().sort()
    positive_weights = (targets.T * weights).expand_as(scores).gather(-1, order)
    negative_weights = ((1 - targets).T * weights).expand_as(scores).gather(-1, order)
    cumulative_negatives = torch.nn.functional.pad(negative_weights.cumsum(-1), (1, 0))
    negatives_below = cumulative_negatives.gather(-1, torch.searchsorted(scores, scores))
    negatives_at_or_below = cumulative_negatives.gather(-1, torch.searchsorted(scores, scores, right=True))
    concordant_weight = (positive_weights * (negatives_below + negatives_at_or_below)).sum(-1)
    pair_weight = 2 * positive_weights.sum(-1) * cumulative_negatives[..., -1]
    return 1 - (concordant_weight / pair_weight).nanmean(-1)


def compute_log_loss(scores: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    """Compute the log loss of ``softmax(slope * scores)``.

    Least-squares scores are not logits, so each candidate's slope is fitted first, by Newton steps that at
    most halve or double it.

    Args:
        scores: ``[..., rows, classes]``.
        targets: One-hot labels ``[rows, classes]``.
        weights: Sample weights ``[rows]`` that sum to one.
    """
    scores = scores.mT.contiguous()
    true_scores = (scores * targets.T).sum(-2)
    slope = torch.full_like(scores[..., :1, :1], INITIAL_LOGIT_SLOPE)
    for _ in range(SLOPE_ITERATION_COUNT):
        probabilities = (slope * scores).softmax(-2)
        expected_scores = (probabilities * scores).sum(-2)
        gradient = (expected_scores - true_scores) @ weights
        curvature = ((probabilities * scores.square()).sum(-2) - expected_scores.square()) @ weights
        step = gradient / curvature.clamp(min=MIN_CURVATURE)
        slope = (slope - step[..., None, None]).clamp(slope / 2, slope * 2)
    return ((slope * scores).logsumexp(-2) - slope[..., 0] * true_scores) @ weights


def _average_errors(errors: Array, weights: Array) -> Tensor:
    """Return the weighted mean of ``[..., outputs, rows]`` errors, in the dtype of ``weights``."""
    if isinstance(errors, Tensor):
        return (errors.to(weights.dtype) @ weights[..., None]).mean((-2, -1))
    # A float32 sum depends on the padding of a batch, and a swarm amplifies its last bit into another model.
    sums = errors.astype(np.float64) @ weights[..., None].astype(np.float64)
    return to_tensor((sums.sum((-2, -1)) / errors.shape[-2]).astype(weights.dtype))


class Loss(NamedTuple):
    """A loss function and its display name."""

    function: Callable[..., Tensor]
    title: str


LOSSES = {
    "error": Loss(compute_error_rate, "Error rate"),
    "balanced_error": Loss(compute_balanced_error_rate, "Balanced error rate"),
    "f1": Loss(compute_f1_loss, "1 - F1"),
    "auc": Loss(compute_auc_loss, "1 - AUC"),
    "log_loss": Loss(compute_log_loss, "Log loss"),
    "mse": Loss(compute_squared_error, "Squared error"),
    "mae": Loss(compute_absolute_error, "Absolute error"),
}
BATCHED_LOSSES = (compute_error_rate, compute_squared_error, compute_absolute_error)


def resolve_loss_name(fitness: str) -> str:
    """Return the name of the loss that a ``fitness`` setting selects.

    Args:
        fitness: The setting. Any value but "auto" is returned unchanged.
    """
    return "mse" if fitness == "auto" else fitness
