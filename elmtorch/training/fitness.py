"""Fitness functions that evaluate a population, or the populations of a batch of problems, in one call."""

from collections.abc import Callable

import torch
from torch import Tensor

from elmtorch.functional.activations import compute_gaussian_kernel
from elmtorch.functional.backend import Array, matmul_shared, to_numpy_if_eligible, to_tensor
from elmtorch.functional.precision import is_float32_accurate
from elmtorch.functional.ridge import ReadoutProblem, apply_sample_weights
from elmtorch.functional.solvers import compute_hat_factor, solve_cholesky
from elmtorch.networks import KernelELM, Network
from elmtorch.swarms.population import FitnessFunction
from elmtorch.training.fitness_problem import FitnessProblem
from elmtorch.utils.stacking import select_rows

FITNESS_DTYPES = (torch.float32, torch.float64)
LOSS_OFFSET = 1e-9  # so that the readout's norm still ranks candidates with zero loss
KERNEL_JITTER = 1e-8  # keeps a kernel matrix positive definite
# For each unit of sample weight. It keeps a float64 Gram matrix positive definite, so that a GPU need not
# report ill-conditioned candidates to the host.
GPU_GRAM_JITTER = 1e-12

# Values of each parameter by name, as ``[candidates, ...]`` or ``[problems, candidates, ...]``.
type Candidates = dict[str, Tensor]


class ReadoutFitness:
    """Solves a readout for each candidate's basis, and computes its loss.

    Args:
        problem: The rows and the loss.
        dtype: The dtype of the bases.
    """

    def __init__(self, problem: FitnessProblem, dtype: torch.dtype) -> None:
        self._problem = problem
        self._targets = _to_column_major(problem.targets).to(dtype)
        self._loss_weights = problem.loss_weights.to(dtype)
        solve_weights = None if problem.solve_weights is None else problem.solve_weights.to(dtype)
        self._readout_problem = ReadoutProblem(self._targets, solve_weights, has_intercept=problem.ridge > 0)
        self._ridge = problem.ridge
        self._has_fallback = self._targets.is_cpu
        if not self._has_fallback:
            total_weight = self._targets.shape[-2] if solve_weights is None else solve_weights.sum(-1).max()
            self._ridge += GPU_GRAM_JITTER * float(total_weight)

    def __call__(self, bases: Array) -> Tensor:
        """Return the ``[..., candidates]`` fitness, which is NaN where a float32 solve is ill-conditioned.

        Args:
            bases: ``[..., candidates, rows, nodes]``. It is overwritten.
        """
        readout_problem = self._readout_problem
        norm_exponent = self._problem.norm_exponent
        blocks = self._problem.leave_out_blocks
        bases, weights = to_numpy_if_eligible(bases, readout_problem.weights)
        if readout_problem.has_intercept:
            normalized_weights, target_mean = to_numpy_if_eligible(
                readout_problem.normalized_weights, readout_problem.target_mean
            )
            bases -= normalized_weights[..., None, :] @ bases
        weighted_bases = apply_sample_weights(bases, weights)
        if norm_exponent or blocks is None:
            (readouts,) = to_numpy_if_eligible(
                solve_cholesky(
                    weighted_bases, readout_problem.weighted_targets, self._ridge, self._has_fallback
                )
            )
        if blocks is None:
            scores = (readouts.mT @ bases.mT).mT
            if readout_problem.has_intercept:
                scores += target_mean[..., None, :]
        else:
            hat_factors = compute_hat_factor(weighted_bases, self._ridge, self._has_fallback)
            (scores,) = to_numpy_if_eligible(readout_problem.predict_held_out(hat_factors, blocks))
        losses = self._problem.loss_function(to_tensor(scores), self._targets, self._loss_weights)
        (fitness,) = to_numpy_if_eligible(losses)
        if norm_exponent:
            fitness = (fitness + LOSS_OFFSET) * (readouts**2).sum((-2, -1)) ** (norm_exponent / 2)
        # A loss such as the error rate hides NaN scores, so propagate them explicitly.
        nan_or_zero = 0 * (scores[..., 0, 0] if blocks is None else scores.sum((-2, -1)))
        return to_tensor(fitness + nan_or_zero)


def build_network_fitness(problem: FitnessProblem, network: Network) -> FitnessFunction:
    """Return a function from candidate parameters of a network to their ``[..., candidates]`` fitness.

    Args:
        problem: The rows and the loss.
        network: The network whose parameters are searched. In a batch, that of any of the problems.
    """
    if not network.solves_readout:
        return _build_forward_pass_fitness(problem, network)
    if isinstance(network, KernelELM):
        readout_fitness = ReadoutFitness(problem, torch.float64)
        return lambda candidates: readout_fitness(_factorize_kernels(network, problem.features, candidates))
    features_by_dtype = {dtype: _to_column_major(problem.features.to(dtype)) for dtype in FITNESS_DTYPES}

    def compute_bases(candidates: Candidates, dtype: torch.dtype) -> Tensor:
        # A no-op ``to`` would still release the GIL, which is slow when threads share a population.
        parameters = {
            name: values if values.dtype == dtype else values.to(dtype) for name, values in candidates.items()
        }
        return network.basis_with(features_by_dtype[dtype], **parameters)

    initial_candidate = {name: value[None].float() for name, value in network.named_parameters(recurse=False)}
    return build_mixed_precision_fitness(problem, compute_bases, initial_candidate)


def build_mixed_precision_fitness(
    problem: FitnessProblem,
    compute_bases: Callable[[Candidates, torch.dtype], Tensor],
    initial_candidate: Candidates,
) -> FitnessFunction:
    """Return a fitness function that uses float32, and float64 for ill-conditioned candidates.

    A GPU uses float64 alone, because selecting those candidates would synchronize it.

    Args:
        problem: The rows and the loss.
        compute_bases: Computes ``[..., candidates, rows, nodes]`` bases in a given dtype.
        initial_candidate: A population of one. If float32 is inaccurate for it, all candidates use float64.
    """
    float64_fitness = ReadoutFitness(problem, torch.float64)

    def evaluate_in_float64(candidates: Candidates) -> Tensor:
        return float64_fitness(compute_bases(candidates, torch.float64))

    if not problem.features.is_cpu:
        return evaluate_in_float64
    float32_fitness = ReadoutFitness(problem, torch.float32)

    def evaluate_with_fallback(candidates: Candidates) -> Tensor:
        fitness = float32_fitness(compute_bases(candidates, torch.float32))
        (fitness_view,) = to_numpy_if_eligible(fitness)
        max_failure_count = int((fitness_view != fitness_view).sum(-1).max())  # for arrays and tensors
        if not max_failure_count:
            return fitness
        # Every problem of a batch repeats as many candidates, starting with its failed ones.
        is_failed = fitness.isnan()
        indices = is_failed.argsort(dim=-1, descending=True, stable=True)[..., :max_failure_count]
        selected_candidates = {name: select_rows(values, indices) for name, values in candidates.items()}
        corrected_fitness = fitness.scatter(-1, indices, evaluate_in_float64(selected_candidates).float())
        return torch.where(is_failed, corrected_fitness, fitness)

    float32_basis = compute_bases(initial_candidate, torch.float32)
    float64_basis = compute_bases(initial_candidate, torch.float64)
    if is_float32_accurate(float32_basis, float64_basis) and float32_fitness(float32_basis).isfinite().all():
        return evaluate_with_fallback
    return evaluate_in_float64


def _build_forward_pass_fitness(problem: FitnessProblem, network: Network) -> FitnessFunction:
    """Return the fitness function of candidates that include the readout's weights."""
    targets = _to_column_major(problem.targets.float())
    features = _to_column_major(problem.features.float())
    loss_weights = problem.loss_weights.float()
    fixed_basis = _to_column_major(network.basis(features).detach()) if network.has_fixed_basis else None

    def evaluate_candidates(candidates: Candidates) -> Tensor:
        weight, bias = to_numpy_if_eligible(candidates.pop("readout.weight"), candidates.pop("readout.bias"))
        if problem.uses_margin:
            weight = weight[..., 1:, :] - weight[..., :1, :]
            bias = bias[..., 1:] - bias[..., :1]
        (basis,) = to_numpy_if_eligible(
            network.basis_with(features, **candidates) if fixed_basis is None else fixed_basis
        )
        scores = matmul_shared(weight, basis.mT)
        scores += bias[..., None]
        return problem.loss_function(to_tensor(scores.mT), targets, loss_weights)

    return evaluate_candidates


def _to_column_major(matrices: Tensor) -> Tensor:
    return matrices.mT.contiguous().mT


def _factorize_kernels(network: KernelELM, features: Tensor, candidates: Candidates) -> Tensor:
    """Return the Cholesky factor of each kernel. Ridge regression on it is kernel ridge regression."""
    scaled_features = features * candidates["log_relevance"].double().exp()[:, None]
    kernels = compute_gaussian_kernel(scaled_features, scaled_features, network.precisions)
    kernels.diagonal(dim1=1, dim2=2).add_(KERNEL_JITTER)
    factors, _ = torch.linalg.cholesky_ex(kernels)
    return factors
