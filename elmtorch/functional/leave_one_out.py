"""Exact leave-one-out and leave-one-group-out residuals of a least-squares fit, without refitting.

The hat matrix ``A`` maps targets to fitted values. Leaving out the rows ``g`` turns their residuals ``r``
into ``(I - A[g, g])^-1 r``. ``A`` is never formed: it is represented by a hat factor ``F`` with ``A = F F'``.
"""

import torch
from torch import Tensor

from elmtorch.functional.backend import get_array_namespace, matmul, to_numpy_if_eligible, to_tensor
from elmtorch.functional.precision import MAX_FLOAT32_LEVERAGE

LEVERAGE_EPSILON = 1e-10  # prevents division by zero for a row with leverage 1, which is fitted exactly


def make_group_blocks(groups: Tensor | None) -> list[Tensor]:
    """Return the row indices of all groups of two or more rows, as one ``[groups, size]`` block per size.

    Args:
        groups: Group indices ``[rows]``, or None if every row is its own group.
    """
    if groups is None:
        return []
    order = groups.argsort(stable=True)
    group_sizes = groups[order].unique_consecutive(return_counts=True)[1]
    row_group_sizes = group_sizes.repeat_interleave(group_sizes)
    block_sizes = [size for size in group_sizes.unique().tolist() if size > 1]
    return [order[row_group_sizes == size].view(-1, size) for size in block_sizes]


def compute_held_out_residuals(
    residuals: Tensor, hat_factor: Tensor, blocks: list[Tensor], gains: Tensor | None = None
) -> Tensor:
    """Compute each row's residual ``[fits, rows, outputs]`` under a fit that excludes its group.

    In float32, the result is NaN for an ungrouped row whose leverage is too close to 1.

    Args:
        residuals: In-sample residuals ``[fits, rows, outputs]``.
        hat_factor: ``F`` ``[fits, rows, rank]``, or one shared ``[rows, rank]`` factor if ``gains`` is given.
        blocks: The groups, from ``make_group_blocks``.
        gains: ``[fits, rank]``. If given, the hat matrices are ``F diag(gains) F'``.

    Example:
        >>> intercept_only = torch.full((1, 4, 1), 0.5)
        >>> residuals = torch.tensor([[[3.0], [-1.0], [-1.0], [-1.0]]])
        >>> compute_held_out_residuals(residuals, intercept_only, [])[0, 0]
        tensor([4.])
    """
    leverages = _compute_leverages(hat_factor, gains)
    if hat_factor.dtype == torch.float32:
        leverages = leverages.where(leverages < MAX_FLOAT32_LEVERAGE, torch.nan)
    held_out_residuals = residuals / (1 + LEVERAGE_EPSILON - leverages)[..., None]
    for block in blocks:
        if gains is None:
            held_out_residuals[:, block] = _compute_group_residuals(hat_factor[:, block], residuals[:, block])
            continue
        block_factor = hat_factor[block]
        for fit_index, fit_gains in enumerate(gains):  # a loop, so that only one scaled factor is in memory
            held_out_residuals[fit_index, block] = _compute_group_residuals(
                block_factor * fit_gains.sqrt(), residuals[fit_index, block]
            )
    return held_out_residuals


def _compute_leverages(hat_factor: Tensor, gains: Tensor | None) -> Tensor:
    """Return the diagonals ``[fits, rows]`` of the hat matrices."""
    if gains is not None:
        return matmul(gains, hat_factor.square().T)
    (factor,) = to_numpy_if_eligible(hat_factor)
    return to_tensor(get_array_namespace(factor).einsum("...k,...k->...", factor, factor))


def _compute_group_residuals(factor: Tensor, residuals: Tensor) -> Tensor:
    """Return ``(I - F F')^-1 r``, by the Woodbury identity if that gives a smaller system."""
    group_size, rank = factor.shape[-2:]
    if group_size <= rank:
        return _solve_identity_minus(factor @ factor.mT, residuals)
    return residuals + factor @ _solve_identity_minus(factor.mT @ factor, factor.mT @ residuals)


def _solve_identity_minus(matrix: Tensor, right_hand_side: Tensor) -> Tensor:
    """Solve ``(I - matrix) x = right_hand_side``, overwriting ``matrix``."""
    matrix.neg_().diagonal(dim1=-2, dim2=-1).add_(1 + LEVERAGE_EPSILON)
    return torch.linalg.solve_ex(matrix, right_hand_side)[0]
