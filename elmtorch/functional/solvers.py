"""Solvers of ``min |H B - Y|^2 + ridge |B|^2`` for the readout ``B``, given a basis ``H`` or a stack of them.

``solve_pinv`` defines the solution. The other solvers use the Cholesky factor of the Gram matrix ``H' H``,
which is about ten times faster, and fall back to a singular value decomposition for an ill-conditioned basis.
In float32 they return NaN for such a basis instead, and the caller repeats it in float64.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from elmtorch.functional.backend import Array, get_array_namespace, matmul, to_numpy_if_eligible, to_tensor
from elmtorch.functional.precision import MAX_PIVOT_RATIO

INTERPOLATION_RIDGE = 1e-5  # relative to the smallest eigenvalue: negligible, but far above rounding error


def solve_pinv(basis: Tensor, targets: Tensor, ridge: float = 0.0, row_count: int = 0) -> Tensor:
    """Solve for the minimum-norm readout ``[..., nodes, outputs]`` with the pseudo-inverse.

    Args:
        basis: ``[..., rows, nodes]``.
        targets: ``[..., rows, outputs]``.
        ridge: The L2 penalty.
        row_count: If ``basis`` is the triangular factor of a taller matrix, the number of rows of that
            matrix. It determines the tolerance for the numerical rank.

    Example:
        >>> solve_pinv(torch.ones(1, 2), torch.tensor([[3.0]])).T
        tensor([[1.5000, 1.5000]])
    """
    augmented_basis = _append_ridge_rows(basis, ridge)
    tolerance = torch.finfo(basis.dtype).eps * max(row_count, *augmented_basis.shape[-2:])
    pseudo_inverse = torch.linalg.pinv(augmented_basis, rtol=tolerance)
    return pseudo_inverse[..., : basis.shape[-2]] @ targets


def solve_cholesky(basis: Array, targets: Array, ridge: float = 0.0, has_fallback: bool = True) -> Tensor:
    """Solve for the same readouts ``[..., nodes, outputs]`` as ``solve_pinv``, by the normal equations.

    Args:
        basis: ``[..., rows, nodes]``. A basis that is not finite gives a NaN readout.
        targets: ``[..., rows, outputs]``, whose leading dimensions broadcast to those of ``basis``.
        ridge: The L2 penalty.
        has_fallback: Whether to test for ill-conditioned bases, which synchronizes a GPU. Otherwise
            ``ridge`` must make every Gram matrix positive definite.
    """
    basis, targets = to_numpy_if_eligible(basis, targets)
    lower, is_well_conditioned = compute_cholesky_factor(compute_gram_matrix(basis), ridge)
    cross_products = to_tensor((targets.mT @ basis).mT)
    forward_solution = torch.linalg.solve_triangular(to_tensor(lower), cross_products, upper=False)
    readouts = torch.linalg.solve_triangular(to_tensor(lower.mT), forward_solution, upper=True)
    if not has_fallback:
        return readouts

    def solve_subset(subset: Tensor) -> Tensor:
        all_targets = to_tensor(targets).expand(*basis.shape[:-1], -1)
        return solve_pinv(subset, all_targets[to_tensor(~is_well_conditioned)], ridge)

    return _resolve_ill_conditioned(readouts, is_well_conditioned, basis, solve_subset)


def compute_hat_factor(basis: Array, ridge: float = 0.0, has_fallback: bool = True) -> Tensor:
    """Compute ``F`` ``[..., rows, nodes]`` such that the fitted values are ``F F' Y``.

    Args:
        basis: ``[..., rows, nodes]``. A basis that is not finite gives a NaN factor.
        ridge: The L2 penalty.
        has_fallback: As in ``solve_cholesky``.
    """
    (basis,) = to_numpy_if_eligible(basis)
    lower, is_well_conditioned = compute_cholesky_factor(compute_gram_matrix(basis), ridge)
    hat_factors = matmul(_invert_lower_triangle(lower), basis.mT).mT
    if not has_fallback:
        return hat_factors
    return _resolve_ill_conditioned(
        hat_factors, is_well_conditioned, basis, lambda subset: _compute_hat_factor_by_svd(subset, ridge)
    )


def compute_interpolating_hat_factor(basis: Tensor) -> Tensor:
    """Compute the hat factor ``[stack, rows, rows]`` of an unregularized fit that interpolates every row.

    Every leverage of such a fit is 1, so the leave-one-out formula divides zero by zero. The minimum-norm
    solution is the limit of ridge regression as the penalty vanishes, so a very small penalty is used.

    Args:
        basis: ``[stack, rows, nodes]``, with no more rows than nodes.
    """
    left_vectors, singular_values, _ = torch.linalg.svd(basis, full_matrices=False)
    is_nonzero = _is_numerically_nonzero(singular_values, basis)
    min_eigenvalue = singular_values.where(is_nonzero, torch.inf).amin(-1, keepdim=True).square()
    ridge = INTERPOLATION_RIDGE * min_eigenvalue
    shrinkage = is_nonzero * singular_values / (singular_values.square() + ridge).sqrt()
    return left_vectors * shrinkage[:, None]


def compute_gram_matrix(basis: Array) -> Tensor:
    """Compute ``H' H`` ``[..., nodes, nodes]``.

    Args:
        basis: ``H`` ``[..., rows, nodes]``.
    """
    (basis,) = to_numpy_if_eligible(basis)
    return to_tensor(basis.mT @ basis)


def compute_cholesky_factor(gram: Tensor, ridge: float) -> tuple[Array, Array]:
    """Compute the lower Cholesky factor of ``gram + ridge I``, and whether it is well conditioned.

    Args:
        gram: Gram matrices ``[..., nodes, nodes]``. They are overwritten.
        ridge: The value to add to the diagonal.

    Returns:
        The factors ``[..., nodes, nodes]`` and a boolean mask ``[...]``, as NumPy arrays where eligible.
    """
    if ridge:
        gram.diagonal(dim1=-2, dim2=-1).add_(ridge)
    (gram_array,) = to_numpy_if_eligible(gram)
    column_major_gram = to_tensor(gram_array.mT)  # the same symmetric matrix, in the layout of LAPACK
    upper, error_codes = to_numpy_if_eligible(*torch.linalg.cholesky_ex(column_major_gram, upper=True))
    xp = get_array_namespace(upper)
    pivots = upper.diagonal(0, -2, -1)
    has_similar_pivots = xp.amax(pivots, axis=-1) < MAX_PIVOT_RATIO[gram.dtype] * xp.amin(pivots, axis=-1)
    return upper.mT, (error_codes == 0) & has_similar_pivots


def _invert_lower_triangle(lower: Array) -> Tensor:
    """Compute the inverse ``[..., n, n]`` of lower triangular matrices."""
    identity = get_array_namespace(lower).eye(lower.shape[-1], dtype=lower.dtype, device=lower.device)
    return torch.linalg.solve_triangular(to_tensor(lower), to_tensor(identity), upper=False)


def _resolve_ill_conditioned(
    solutions: Tensor, is_well_conditioned: Array, basis: Array, fallback_solver: Callable[[Tensor], Tensor]
) -> Tensor:
    """Overwrite the solution of each ill-conditioned basis: with NaN in float32, else by the fallback."""
    if is_well_conditioned.all():
        return solutions
    is_ill_conditioned = ~is_well_conditioned
    if solutions.dtype == torch.float32:
        (solution_array,) = to_numpy_if_eligible(solutions)
        solution_array[is_ill_conditioned] = torch.nan
        return solutions
    subset = to_tensor(basis[is_ill_conditioned])
    # One matrix with NaN or infinity would make the SVD of the whole stack raise.
    is_finite = subset.isfinite().all(dim=(-2, -1), keepdim=True)
    fallback_solutions = fallback_solver(subset.where(is_finite, 0))
    solutions[to_tensor(is_ill_conditioned)] = fallback_solutions.where(is_finite, torch.nan)
    return solutions


def _compute_hat_factor_by_svd(basis: Tensor, ridge: float) -> Tensor:
    row_count, node_count = basis.shape[-2:]
    left_vectors, singular_values, _ = torch.linalg.svd(_append_ridge_rows(basis, ridge), full_matrices=False)
    hat_factors = left_vectors[:, :row_count] * _is_numerically_nonzero(singular_values, basis)[:, None]
    return torch.nn.functional.pad(hat_factors, (0, node_count - hat_factors.shape[-1]))


def _is_numerically_nonzero(singular_values: Tensor, basis: Tensor) -> Tensor:
    """Return a mask of the singular values that ``torch.linalg.pinv`` keeps."""
    return singular_values > singular_values[:, :1] * torch.finfo(basis.dtype).eps * max(basis.shape[-2:])


def _append_ridge_rows(basis: Tensor, ridge: float) -> Tensor:
    """Append ``sqrt(ridge) I``, which turns ridge regression into ordinary least squares."""
    if not ridge:
        return basis
    penalty_rows = torch.diag_embed(torch.full_like(basis[..., 0, :], ridge**0.5))
    return torch.cat([basis, penalty_rows], dim=-2)
