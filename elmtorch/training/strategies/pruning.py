"""Pruning of an ELM's nodes by leave-one-out.

It follows OP-ELM: Miche et al. (2010), IEEE Trans. Neural Netw. 21.
"""

import torch
from torch import Tensor

from elmtorch.functional.leave_one_out import compute_held_out_residuals
from elmtorch.networks import ELM
from elmtorch.training.preprocessed_data import PreprocessedData

MAX_NODES_WITHOUT_IMPROVEMENT = 20  # early stopping of the forward selection
MIN_VARIANCE_FRACTION = 1e-10  # a column with less outside a subspace is linearly dependent on it


def prune_nodes(elm: ELM, data: PreprocessedData, has_intercept: bool) -> ELM:
    """Rank the nodes by forward selection, and keep the prefix with the lowest leave-one-group-out error.

    Args:
        elm: The network. Its direct links, if any, are always kept.
        data: The training data.
        has_intercept: Whether the readout will have an intercept.
    """
    node_count = len(elm.weight)
    sqrt_weights = data.normalized_weights.sqrt()[:, None]
    nodes, links = (elm.basis(data.features) * sqrt_weights).tensor_split([node_count], dim=1)
    fixed_columns = [sqrt_weights, links] if has_intercept else [links]
    selected_basis = _compute_orthonormal_basis(torch.cat(fixed_columns, dim=1))
    min_squared_norms = MIN_VARIANCE_FRACTION * nodes.square().sum(dim=0)
    nodes = _project_out(nodes, selected_basis)
    residuals = _project_out(data.targets * sqrt_weights, selected_basis)

    ranked_indices: list[int] = []
    errors: list[float] = []
    best_count = 0
    while len(errors) < node_count and len(errors) - best_count < MAX_NODES_WITHOUT_IMPROVEMENT:
        squared_norms = nodes.square().sum(dim=0)
        gains = (residuals.T @ nodes).square().sum(dim=0) / squared_norms
        gains = gains.where(squared_norms > min_squared_norms, -1)
        if gains.max() < 0:
            break
        node_index = int(gains.argmax())
        direction = nodes[:, node_index, None] / squared_norms[node_index].sqrt()
        nodes = _project_out(nodes, direction)
        residuals = _project_out(residuals, direction)
        selected_basis = torch.cat([selected_basis, direction], dim=1)
        held_out_residuals = compute_held_out_residuals(
            residuals[None], selected_basis[None], data.leave_out_blocks
        )
        ranked_indices.append(node_index)
        errors.append(held_out_residuals.square().sum().item())
        best_count = errors.index(min(errors)) + 1
        if selected_basis.shape[1] >= data.group_count - 2:  # another node would interpolate the rows
            break
    return elm.keeping(torch.tensor(ranked_indices[:best_count] or [0]))


def _project_out(columns: Tensor, orthonormal_basis: Tensor) -> Tensor:
    return columns - orthonormal_basis @ (orthonormal_basis.T @ columns)


def _compute_orthonormal_basis(columns: Tensor) -> Tensor:
    left_vectors, singular_values, _ = torch.linalg.svd(columns, full_matrices=False)
    variances = singular_values.square()
    return left_vectors[:, variances > MIN_VARIANCE_FRACTION * variances.sum()]
