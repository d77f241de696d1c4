"""The closed-form readout of one hidden layer, with its leave-one-out scores."""

import math
from copy import deepcopy
from dataclasses import dataclass
from functools import partial, reduce
from operator import call

import torch
from torch import Tensor

from elmtorch.functional.backend import matmul, to_tensor
from elmtorch.functional.incremental import BATCH_ROW_COUNT, BasisBatch, solve_batch
from elmtorch.functional.ridge import ReadoutProblem, RidgePath, apply_sample_weights
from elmtorch.functional.solvers import (
    compute_cholesky_factor,
    compute_gram_matrix,
    compute_hat_factor,
    compute_interpolating_hat_factor,
)
from elmtorch.networks import KernelELM, Network
from elmtorch.training.preprocessed_data import PreprocessedData
from elmtorch.training.strategies.stacking import compute_ridge_log_prior, fit_ridge_weights
from elmtorch.training.strategies.wide_inputs import has_wide_inputs
from elmtorch.utils.parallel import map_in_threads

# The grid of ridges is logarithmic, in units of the basis's total variance divided by the number of groups.
RIDGE_GRID_SIZE = 17
MIN_LOG10_RIDGE = -5
DEFAULT_MAX_LOG10_RIDGE = 3
MIN_LOG10_RIDGE_MARGIN = 0.5  # the grid always extends this far above the total variance
# Held-out scores take rows x ridges x outputs values, so with many outputs both factors are limited.
MAX_EVALUATED_OUTPUTS = 32
MAX_RIDGES_FOR_MANY_OUTPUTS = 3
MIN_ROWS_PER_NODE_FOR_FLOAT32 = 4  # no leverage is then near 1, where rounding would matter
CHOLESKY_CHUNK_ROW_COUNT = 1280  # enough for efficient products, and a sample still gives several chunks


@dataclass
class StackMember:
    """A network with a solved readout, as part of a stacked model.

    Attributes:
        network: The network.
        weight: Its stacking weight.
        ridges: ``[ridges]`` L2 penalties of the readout, or None for a pseudo-inverse.
        ridge_weights: ``[ridges]``. The readout is the weighted sum of the readouts of the ridges.
        input_indices: The inputs that the network takes, or None for all.
    """

    network: Network
    weight: float = 1.0
    ridges: Tensor | None = None
    ridge_weights: Tensor | None = None
    input_indices: Tensor | None = None


def fit_ridge_readout(
    layer: Network, data: PreprocessedData, ridge: float | None
) -> tuple[StackMember, Tensor]:
    """Set a layer's readout in place, and return it with its ``[rows, outputs]`` centered held-out scores.

    Args:
        layer: A network with a fixed hidden layer.
        data: The training data.
        ridge: The L2 penalty, or None to average a grid of penalties according to their held-out error.
    """
    sample_weights = data.get_weights()
    likelihood = data.outcome.create_likelihood(data.labels, sample_weights)
    is_kernel = isinstance(layer, KernelELM)
    has_many_rows = len(data) > max(BATCH_ROW_COUNT, layer.readout.in_features)
    allows_cholesky = has_many_rows and not is_kernel and likelihood is None
    if ridge is not None and allows_cholesky and (result := _try_cholesky_readout(layer, data, ridge)):
        return result
    path = RidgePath(layer.basis(data.features), data.targets, sample_weights, is_kernel)
    ridges = _create_ridge_grid(path, data) if ridge is None else path.eigenvalues.new_tensor([ridge])

    output_stride = math.ceil(data.output_count / MAX_EVALUATED_OUTPUTS)
    evaluated_outputs = slice(None, None, output_stride)
    scores, held_out_means = _compute_centered_scores(path, ridges, data, evaluated_outputs)
    centered_targets = data.targets[:, evaluated_outputs] - held_out_means
    correct_shrinkage = ridge is None and data.outcome.has_fitted_slope
    log_prior = compute_ridge_log_prior(path.eigenvalues, ridges) if has_wide_inputs(data) else 0.0
    ridge_weights = fit_ridge_weights(scores, centered_targets, data, correct_shrinkage, log_prior)
    if output_stride > 1:
        ridge_weights, best_indices = ridge_weights.topk(min(len(ridges), MAX_RIDGES_FOR_MANY_OUTPUTS))
        ridges = ridges[best_indices]
        scores, _ = _compute_centered_scores(path, ridges, data)

    if likelihood is not None:
        # A likelihood is maximized iteratively, so only for one ridge: the weighted geometric mean.
        ridges = (ridge_weights @ ridges.log() / ridge_weights.sum()).exp()[None]
        ridge_weights = ridge_weights.new_ones(1)
        path.fit_cox_targets(likelihood, ridges)
        scores, _ = _compute_centered_scores(path, ridges, data)
    layer.set_readout(*path.solve_readout(ridges, ridge_weights))
    member = StackMember(layer, ridges=ridges, ridge_weights=ridge_weights)
    return member, torch.tensordot(ridge_weights, scores, dims=1)


def fit_pseudo_inverse_readout(layer: Network, data: PreprocessedData) -> tuple[StackMember, Tensor]:
    """Return a copy of a layer with an unregularized readout, and its ``[rows, outputs]`` held-out scores.

    Args:
        layer: A network with a fixed hidden layer.
        data: The training data.
    """
    layer = deepcopy(layer)
    device = data.features.device
    problem = ReadoutProblem(data.targets, data.weights, has_intercept=False)
    basis = torch.cat(map_in_threads(layer.basis, data.features.split(BATCH_ROW_COUNT), device))
    weighted_basis = apply_sample_weights(basis[None], data.weights)
    batch = BasisBatch(lambda rows: rows[None], basis, data.targets, data.weights)
    jobs = [partial(solve_batch, batch), partial(_factorize_hat_matrix, weighted_basis)]
    readout, hat_factor = map_in_threads(call, jobs, device)
    layer.set_readout(readout)
    if len(data) <= basis.shape[-1]:
        scores = problem.predict_held_out(hat_factor, data.leave_out_blocks)
    else:
        # Residuals from the hat matrix would hide the error of an ill-conditioned solve.
        residuals = problem.weighted_targets - weighted_basis @ readout
        scores = problem.predict_held_out_from_residuals(residuals, hat_factor, data.leave_out_blocks)
    return StackMember(layer), scores[0]


def _try_cholesky_readout(
    layer: Network, data: PreprocessedData, ridge: float
) -> tuple[StackMember, Tensor] | None:
    """Return ``fit_ridge_readout`` for one ridge, on threads, or None if the basis is ill-conditioned."""
    device = data.features.device
    problem = ReadoutProblem(data.targets, data.weights, has_intercept=True)
    bases = map_in_threads(layer.basis, data.features.split(CHOLESKY_CHUNK_ROW_COUNT), device)
    basis = torch.cat([chunk.T for chunk in bases], dim=1).T  # a contiguous copy: a basis is column-major
    basis_mean = problem.normalized_weights @ basis
    basis = apply_sample_weights(basis.sub_(basis_mean), data.weights)
    chunks = basis.split(CHOLESKY_CHUNK_ROW_COUNT)
    gram = reduce(Tensor.add_, map_in_threads(compute_gram_matrix, chunks, device))
    lower, is_well_conditioned = compute_cholesky_factor(gram, ridge)
    if not is_well_conditioned:
        return None

    lower = to_tensor(lower)
    readout = torch.cholesky_solve(matmul(basis.T, problem.weighted_targets), lower)
    layer.set_readout(readout, problem.target_mean - basis_mean @ readout)
    components = map_in_threads(
        lambda chunk: torch.linalg.solve_triangular(lower, chunk.T, upper=False), chunks, device
    )
    scores = problem.predict_held_out(torch.cat(components, dim=1).T[None], data.leave_out_blocks)
    held_out_means = problem.predict_held_out(basis.new_zeros(1, len(data), 1), data.leave_out_blocks)
    member = StackMember(layer, ridges=readout.new_tensor([ridge]), ridge_weights=readout.new_ones(1))
    return member, (scores - held_out_means)[0].nan_to_num()


def _create_ridge_grid(path: RidgePath, data: PreprocessedData) -> Tensor:
    unit = (path.eigenvalues.sum() / data.group_count).clamp(min=1e-12)
    max_log10_ridge = max(DEFAULT_MAX_LOG10_RIDGE, math.log10(data.group_count) + MIN_LOG10_RIDGE_MARGIN)
    grid = torch.logspace(
        MIN_LOG10_RIDGE, max_log10_ridge, RIDGE_GRID_SIZE, dtype=unit.dtype, device=unit.device
    )
    return unit * grid


def _compute_centered_scores(
    path: RidgePath, ridges: Tensor, data: PreprocessedData, outputs: slice | None = None
) -> tuple[Tensor, Tensor]:
    """Return the ``[ridges, rows, outputs]`` held-out scores minus the held-out mean, and that mean.

    The mean, which an infinite ridge predicts, is negatively correlated with the held-out target.
    """
    extended_ridges = torch.cat([ridges, ridges.new_tensor([math.inf])])
    scores = path.predict_held_out(extended_ridges, data.leave_out_blocks, outputs)
    held_out_means = scores[-1]
    return (scores[:-1] - held_out_means).nan_to_num(), held_out_means


def _factorize_hat_matrix(bases: Tensor) -> Tensor:
    row_count, node_count = bases.shape[-2:]
    if row_count <= node_count:
        return compute_interpolating_hat_factor(bases)
    if row_count > max(BATCH_ROW_COUNT, MIN_ROWS_PER_NODE_FOR_FLOAT32 * node_count):
        float32_factor = compute_hat_factor(bases.float())
        if not float32_factor[0, 0, 0].isnan():
            return float32_factor.double()
    return compute_hat_factor(bases)
