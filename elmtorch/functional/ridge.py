"""The ridge readout: the ``B`` and ``b`` that minimize ``sum(w |h B + b - y|^2) + ridge |B|^2``.

Centering and weighting the rows removes ``b`` and ``w`` from the problem. The reduced problem is solved by
``RidgePath`` for many penalties, by ``solvers`` for a stack of bases, and by ``incremental`` for many rows.
"""

import numpy as np
import torch
from torch import Tensor

from elmtorch.functional.backend import Array, get_array_namespace, matmul, to_numpy_if_eligible, to_tensor
from elmtorch.functional.cox import CauseSpecificLikelihood, PartialLikelihood
from elmtorch.functional.leave_one_out import compute_held_out_residuals
from elmtorch.functional.solvers import compute_gram_matrix

LBFGS_OPTIONS = {"maxiter": 200, "ftol": 1e-10, "gtol": 1e-6}  # far below the sampling error of the scores


def apply_sample_weights(values: Array, weights: Array | None) -> Array:
    """Scale rows by the square roots of their weights, which reduces weighted to ordinary least squares.

    Args:
        values: ``[..., rows, columns]``.
        weights: Sample weights ``[..., rows]``. None returns ``values`` itself.
    """
    return values if weights is None else values * weights[..., None] ** 0.5


class ReadoutProblem:
    """The targets and sample weights of a ridge problem, prepared once for any number of bases.

    The problems of a batch add leading dimensions to every tensor.

    Args:
        targets: ``[rows, outputs]``.
        weights: Sample weights ``[rows]``, or None for equal weights.
        has_intercept: Whether to fit an unpenalized intercept ``b``.

    Attributes:
        normalized_weights: Sample weights ``[rows]`` that sum to one.
        target_mean: The weighted mean ``[outputs]`` of the targets; zero without an intercept.
        weighted_targets: The centered and weighted targets ``[rows, outputs]`` of the reduced problem.
    """

    def __init__(self, targets: Tensor, weights: Tensor | None, has_intercept: bool) -> None:
        self.targets = targets
        self.weights = weights
        self.has_intercept = has_intercept
        row_weights = targets.new_ones(targets.shape[:-1]) if weights is None else weights
        self.normalized_weights = row_weights / row_weights.sum(-1, keepdim=True)
        if has_intercept:
            self.target_mean = (self.normalized_weights[..., None, :] @ targets)[..., 0, :]
        else:
            self.target_mean = targets.new_zeros(targets.shape[-1])
        self.weighted_targets = apply_sample_weights(targets - self.target_mean[..., None, :], weights)

    def predict_held_out(
        self, hat_factor: Tensor, blocks: list[Tensor], gains: Tensor | None = None
    ) -> Tensor:
        """Predict each row ``[fits, rows, outputs]`` with a fit that excludes its group.

        Args:
            hat_factor: ``F`` ``[fits, rows, rank]`` of the reduced problem, or one shared ``[rows, rank]``
                factor if ``gains`` is given.
            blocks: The groups, from ``make_group_blocks``.
            gains: ``[fits, rank]``. If given, the hat matrices are ``F diag(gains) F'``.
        """
        components = hat_factor.mT
        if self.has_intercept:
            # The intercept is one more component, with a gain of 1 because it is not penalized.
            intercept_component = self.normalized_weights.sqrt()[..., None, :].expand_as(
                components[..., :1, :]
            )
            components = torch.cat([components, intercept_component], dim=-2)
            if gains is not None:
                gains = torch.nn.functional.pad(gains, (0, 1), value=1.0)
        coefficients = matmul(components, self.weighted_targets).mT
        if gains is not None:
            coefficients = gains[:, None] * coefficients
        residuals = self.weighted_targets - matmul(coefficients, components).mT
        return self.predict_held_out_from_residuals(residuals, components.mT, blocks, gains)

    def predict_held_out_from_residuals(
        self, residuals: Tensor, hat_factor: Tensor, blocks: list[Tensor], gains: Tensor | None = None
    ) -> Tensor:
        """Predict as ``predict_held_out`` does, given the in-sample residuals.

        Args:
            residuals: The residuals ``[fits, rows, outputs]`` of the reduced problem.
            hat_factor: As in ``predict_held_out``, but including the intercept's component, if any.
            blocks: The groups, from ``make_group_blocks``.
            gains: As in ``predict_held_out``, but including the intercept's gain, if any.
        """
        held_out_residuals = compute_held_out_residuals(residuals, hat_factor, blocks, gains)
        if self.weights is not None:
            divisors = self.weights.sqrt().where(self.weights > 0, 1)  # padding has no weight
            held_out_residuals = held_out_residuals / divisors[..., None]
        return self.targets - held_out_residuals


class RidgePath:
    """Ridge regression with an intercept, for any number of penalties from one eigendecomposition.

    It decomposes the primal ``[nodes, nodes]`` or the dual ``[rows, rows]`` matrix, whichever is smaller.

    Args:
        basis: ``[rows, nodes]``, or a kernel matrix ``[rows, rows]``.
        targets: ``[rows, outputs]``.
        weights: Positive sample weights ``[rows]``.
        is_kernel: Whether ``basis`` is a kernel matrix. The penalty is then the norm in its feature space.

    Attributes:
        eigenvalues: The eigenvalues of the centered and weighted Gram matrix, in increasing order.
    """

    def __init__(self, basis: Tensor, targets: Tensor, weights: Tensor, is_kernel: bool = False) -> None:
        self._problem = ReadoutProblem(targets, weights, has_intercept=True)
        self._weights = weights
        self._is_kernel = is_kernel
        self._is_dual = is_kernel or basis.shape[1] > basis.shape[0]
        normalized_weights = self._problem.normalized_weights
        self._basis_mean = normalized_weights @ basis
        basis = apply_sample_weights(basis - self._basis_mean, weights)
        self._weighted_basis = basis
        if is_kernel:
            # A kernel matrix is centered and weighted along both axes.
            row_means = (basis @ normalized_weights)[:, None]
            gram = apply_sample_weights((basis - row_means).T, weights).T
        else:
            gram = compute_gram_matrix(basis.T if self._is_dual else basis)
        self.eigenvalues, self._eigenvectors = decompose_gram_matrix(gram)
        # The principal components [rows, rank] of the weighted basis.
        if self._is_dual:
            self._components = self._eigenvectors * self.eigenvalues.sqrt()
        else:
            self._components = matmul(basis, self._eigenvectors)

    def predict_held_out(self, ridges: Tensor, blocks: list[Tensor], outputs: slice | None = None) -> Tensor:
        """Predict each row ``[ridges, rows, outputs]`` with a fit that excludes its group.

        Args:
            ridges: The penalties ``[ridges]``.
            blocks: The groups, from ``make_group_blocks``.
            outputs: The target columns to predict. By default all.
        """
        problem = self._problem
        if outputs is not None:
            problem = ReadoutProblem(problem.targets[:, outputs], self._weights, has_intercept=True)
        gains = 1 / (self.eigenvalues + ridges[:, None])
        return problem.predict_held_out(self._components, blocks, gains)

    def solve_readout(self, ridges: Tensor, mixture_weights: Tensor) -> tuple[Tensor, Tensor]:
        """Return a weighted sum of readouts ``[nodes, outputs]`` over penalties, and its intercept.

        Args:
            ridges: The penalties ``[ridges]``.
            mixture_weights: The weight ``[ridges]`` of each penalty's readout.
        """
        right_hand_side = self._problem.weighted_targets
        if not self._is_dual:
            right_hand_side = self._weighted_basis.T @ right_hand_side
        solution = mix_ridge_solutions(
            self.eigenvalues, self._eigenvectors, right_hand_side, ridges, mixture_weights
        )
        if self._is_kernel:
            readout = apply_sample_weights(solution, self._weights)
        elif self._is_dual:
            readout = self._weighted_basis.T @ solution
        else:
            readout = solution
        return readout, self._problem.target_mean - self._basis_mean @ readout

    def fit_cox_targets(self, likelihood: PartialLikelihood | CauseSpecificLikelihood, ridge: Tensor) -> None:
        """Replace the targets by those whose ridge readout is that of a penalized Cox model.

        The Cox model minimizes ``deviance / event_fraction + ridge |B|^2``. The new targets are its scores
        plus their scaled martingale residuals, so ``predict_held_out`` then approximates each leave-one-out
        Cox fit by one Newton step. Without any event, the targets stay unchanged.

        Args:
            likelihood: The partial likelihood of the rows, with one cause for each output.
            ridge: The penalty ``[1]``.
        """
        from scipy.optimize import minimize

        event_fraction = likelihood.event_fraction
        if not event_fraction:
            return
        sqrt_weights = self._weights.sqrt()[:, None]
        # L-BFGS runs in coordinates in which the least-squares problem has an identity Hessian.
        preconditioner = (self.eigenvalues + ridge).rsqrt()[:, None]

        def compute_coefficients(point: np.ndarray) -> Tensor:
            return preconditioner * preconditioner.new_tensor(point).view(len(preconditioner), -1)

        def evaluate_likelihood(coefficients: Tensor) -> tuple[Tensor, float, Tensor]:
            scores = self._components @ coefficients / sqrt_weights
            loss, residuals = likelihood.evaluate(scores.squeeze(1).numpy(force=True))
            return (
                scores,
                loss / event_fraction,
                scores.new_tensor(residuals / event_fraction).view_as(scores),
            )

        def evaluate_objective(point: np.ndarray) -> tuple[float, np.ndarray]:
            coefficients = compute_coefficients(point)
            _, loss, residuals = evaluate_likelihood(coefficients)
            penalty = float(ridge * coefficients.square().sum()) / 2
            gradient = ridge * coefficients - self._components.T @ (sqrt_weights * residuals)
            return loss + penalty, (preconditioner * gradient).flatten().numpy(force=True)

        least_squares_point = preconditioner * (self._components.T @ self._problem.weighted_targets)
        start = least_squares_point.flatten().numpy(force=True)
        result = minimize(evaluate_objective, start, jac=True, method="L-BFGS-B", options=LBFGS_OPTIONS)
        scores, _, residuals = evaluate_likelihood(compute_coefficients(result.x))
        self._problem = ReadoutProblem(scores + residuals, self._weights, has_intercept=True)


def decompose_gram_matrix(gram: Tensor) -> tuple[Tensor, Tensor]:
    """Return the eigenvalues ``[..., n]`` and eigenvectors ``[..., n, n]`` of Gram matrices.

    Args:
        gram: Positive semi-definite ``[..., n, n]``. Negative eigenvalues are rounding error, and become 0.
    """
    (gram,) = to_numpy_if_eligible(gram)
    eigenvalues, eigenvectors = get_array_namespace(gram).linalg.eigh(gram)
    return to_tensor(eigenvalues).clamp_(min=0), to_tensor(eigenvectors)


def mix_ridge_solutions(
    eigenvalues: Tensor,
    eigenvectors: Tensor,
    right_hand_side: Tensor,
    ridges: Tensor,
    mixture_weights: Tensor,
) -> Tensor:
    """Compute ``sum(mixture_weight * (G + ridge I)^-1 right_hand_side)`` over the penalties.

    Args:
        eigenvalues: ``[..., n]``, of the Gram matrix ``G``.
        eigenvectors: ``[..., n, n]``, of ``G``.
        right_hand_side: ``[..., n, outputs]``, which is also the shape of the result.
        ridges: The penalties ``[..., ridges]``.
        mixture_weights: The weight ``[..., ridges]`` of each penalty's solution.
    """
    regularized_eigenvalues = eigenvalues[..., None] + ridges[..., None, :]
    gains = (mixture_weights[..., None, :] / regularized_eigenvalues).sum(-1, keepdim=True)
    return eigenvectors @ (gains * (eigenvectors.mT @ right_hand_side))
