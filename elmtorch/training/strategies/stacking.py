"""Weights that combine ridge penalties, and families of nodes, according to their held-out scores."""

import numpy as np
import torch
from torch import Tensor

from elmtorch.functional.losses import compute_squared_error
from elmtorch.training.preprocessed_data import PreprocessedData
from elmtorch.training.strategies.wide_inputs import has_wide_inputs

LIKELIHOOD_EXPONENT = 0.1  # tempers each ridge's likelihood before the ridges are averaged
MAX_SHRINKAGE_CORRECTION = 30  # scores that a ridge has shrunk by a larger factor are mostly noise
STACKING_PRIOR_STRENGTH = 60  # L2 penalty toward uniform weights, in residual variances
WIDE_STACKING_PRIOR_STRENGTH = 20  # on wide inputs the families differ far more in accuracy
MIN_PRIOR_SCALE = 0.3  # keeps that penalty finite where there is no signal
MIN_WEIGHT_FRACTION = 0.02  # a family with less weight does not justify its prediction time
WEIGHT_OFFSET = 1e-3  # total added to the weights, so that samples are ranked even if nothing beats the mean


def fit_ridge_weights(
    scores: Tensor,
    targets: Tensor,
    data: PreprocessedData,
    correct_shrinkage: bool,
    log_prior: Tensor | float = 0.0,
) -> Tensor:
    """Return ``[ridges]`` weights from a tempered likelihood, because the best ridge on few rows is noisy.

    Args:
        scores: ``[ridges, rows, outputs]`` centered held-out scores.
        targets: ``[rows, outputs]`` centered targets.
        data: The training data, for its sample weights and its number of groups.
        correct_shrinkage: Rescale each ridge's scores to the targets first, as calibration will.
        log_prior: ``[ridges]`` unnormalized log prior. By default the prior is uniform.
    """
    sample_weights = data.normalized_weights
    corrections = torch.ones_like(scores[:, 0, 0])
    if correct_shrinkage:
        covariances = (scores * targets).sum(-1) @ sample_weights
        variances = scores.square().sum(-1) @ sample_weights
        corrections = (covariances / variances).nan_to_num(1.0).clamp(1, MAX_SHRINKAGE_CORRECTION)
    errors = compute_squared_error(scores * corrections[:, None, None], targets, sample_weights).clamp(
        min=1e-30
    )
    log_likelihoods = -LIKELIHOOD_EXPONENT * data.group_count * errors.log()
    return corrections * (log_likelihoods + log_prior).softmax(0)


def compute_ridge_log_prior(eigenvalues: Tensor, ridges: Tensor) -> Tensor:
    """Return ``[ridges]`` log prior weights that grow with the rate at which the degrees of freedom change.

    With more nodes than rows, all small ridges interpolate. A uniform prior would count that one model
    many times.

    Args:
        eigenvalues: Those of the Gram matrix.
        ridges: ``[ridges]`` penalties on a logarithmic grid.
    """
    gains = eigenvalues / (eigenvalues + ridges[:, None])
    return (gains * (1 - gains)).sum(dim=1).clamp(min=1e-30).log() / 2


def fit_stacking_weights(scores: Tensor, data: PreprocessedData) -> Tensor:
    """Return ``[families]`` weights by non-negative least squares, regularized toward uniform weights.

    This is the stacked regression of Breiman (1996).

    Args:
        scores: ``[families, rows, outputs]`` centered held-out scores.
        data: The training data.
    """
    from scipy.optimize import nnls

    family_count = len(scores)
    sqrt_weights = data.normalized_weights.sqrt()[:, None]
    design_matrix = (scores * sqrt_weights).flatten(1).T.numpy(force=True)
    targets = (data.centered_targets * sqrt_weights).flatten().numpy(force=True)

    # The prior is centered on the best multiple of the uniform average.
    mean_scores = design_matrix.mean(axis=1)
    prior_scale = 1.0
    if data.outcome.has_fitted_slope:
        prior_scale = max(mean_scores @ targets / max(mean_scores @ mean_scores, 1e-30), 0)
    residual_variance = np.square(targets - prior_scale * mean_scores).sum() / data.group_count
    prior_strength = WIDE_STACKING_PRIOR_STRENGTH if has_wide_inputs(data) else STACKING_PRIOR_STRENGTH
    penalty = np.sqrt(prior_strength * residual_variance + 1e-30) / max(prior_scale, MIN_PRIOR_SCALE)
    prior_rows = penalty * np.eye(family_count)
    prior_targets = np.full(family_count, penalty * prior_scale / family_count)

    weights, _ = nnls(np.concatenate([design_matrix, prior_rows]), np.concatenate([targets, prior_targets]))
    weights += WEIGHT_OFFSET / family_count
    weights[weights < MIN_WEIGHT_FRACTION * weights.sum()] = 0
    return scores.new_tensor(weights)
