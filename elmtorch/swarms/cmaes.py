"""The covariance matrix adaptation evolution strategy (CMA-ES).

Hansen (2016), arXiv:1604.00772, whose symbols the names follow. The diagonal form is from Ros and Hansen
(2008), PPSN X, 296-305.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from elmtorch.swarms.base import State, Swarm

# Below these, float32 positions no longer differ.
MIN_STEP_SIZE = 1e-6
MIN_VARIANCE = 1e-10
MAX_STEP_SIZE = 1e3  # far beyond the bounds; it only prevents overflow


class _StrategyParameters(NamedTuple):
    """The constants of the update, which depend only on the numbers of candidates and dimensions.

    Attributes:
        weights: ``[parents]`` recombination weights, from the best parent to the worst.
        mu_eff: Effective number of parents.
        c_sigma: Learning rate of the step-size path.
        c_c: Learning rate of the covariance path.
        c_1: Learning rate of the rank-one update.
        c_mu: Learning rate of the rank-mu update.
        d_sigma: Damping of the step size.
        expected_norm: Expected norm of a standard normal vector.
    """

    weights: Tensor
    mu_eff: float
    c_sigma: float
    c_c: float
    c_1: float
    c_mu: float
    d_sigma: float
    expected_norm: float


@dataclass(frozen=True)
class CMAES(Swarm, name="cmaes"):
    """Samples a Gaussian whose mean, step size and covariance adapt to the better half of each generation.

    Args:
        step: Initial step size, within the bounds [-1, 1].
        diagonal_above: Number of dimensions above which only the variances are adapted, because a typical
            budget is then too small to estimate the covariances.
    """

    title = "the covariance matrix adaptation evolution strategy"
    step: float = 0.5
    diagonal_above: int = 50

    def move(self, state: State) -> Tensor:
        memory = state.memory
        steps = _multiply_by_matrix_power(state.normal(*state.positions.shape), memory["covariance"], 0.5)
        return steps.mul_(memory["step"]).add_(memory["mean"])

    def remember(self, state: State) -> None:
        is_diagonal = len(state.best) > self.diagonal_above
        if state.generation:
            _update_distribution(state, is_diagonal)
            return
        variances = torch.ones_like(state.best)
        state.memory |= {
            "mean": state.best,
            "step": variances[0] * self.step,
            "paths": state.best.new_zeros(2, len(state.best)),  # the step-size path and the covariance path
            "covariance": variances if is_diagonal else variances.diag(),
        }


def _compute_strategy_parameters(population_size: int, n: int, is_diagonal: bool) -> _StrategyParameters:
    """Return the published default parameters for ``n`` dimensions."""
    parent_ranks = torch.arange(1.0, population_size // 2 + 1).float()
    weights = math.log((population_size + 1) / 2) - parent_ranks.log()
    weights /= weights.sum()
    mu_eff = 1 / float(weights @ weights)
    c_sigma = (mu_eff + 2) / (n + mu_eff + 5)
    rate_factor = (n + 2) / 3 if is_diagonal else 1  # a diagonal has fewer values to estimate
    c_1 = min(rate_factor * 2 / ((n + 1.3) ** 2 + mu_eff), 1)
    return _StrategyParameters(
        weights=weights,
        mu_eff=mu_eff,
        c_sigma=c_sigma,
        c_c=(4 + mu_eff / n) / (n + 4 + 2 * mu_eff / n),
        c_1=c_1,
        c_mu=min(rate_factor * 2 * (mu_eff - 2 + 1 / mu_eff) / ((n + 2) ** 2 + mu_eff), 1 - c_1),
        d_sigma=1 + 2 * max(math.sqrt((mu_eff - 1) / (n + 1)) - 1, 0) + c_sigma,
        expected_norm=math.sqrt(n) * (1 - 1 / (4 * n) + 1 / (21 * n**2)),
    )


def _update_distribution(state: State, is_diagonal: bool) -> None:
    """Adapt the mean, the step size and the covariance in ``state.memory`` to the latest generation."""
    memory = state.memory
    population_size, dimension_count = state.positions.shape
    parameters = _compute_strategy_parameters(population_size, dimension_count, is_diagonal)
    weights, mu_eff, c_sigma, c_c, c_1, c_mu, d_sigma, expected_norm = parameters
    weights = weights.to(state.best)

    parents = state.positions[state.fitness.argsort(stable=True)[: len(weights)]]
    parent_steps = parents.sub_(memory["mean"]) / memory["step"]
    mean_step = weights @ parent_steps

    sigma_path, covariance_path = memory["paths"]
    whitened_step = _multiply_by_matrix_power(mean_step, memory["covariance"], -0.5)
    sigma_path = (1 - c_sigma) * sigma_path + math.sqrt(c_sigma * (2 - c_sigma) * mu_eff) * whitened_step
    norm_ratio = float(sigma_path.norm()) / expected_norm

    # h_sigma = 0 suspends the covariance path while the step size is growing rapidly.
    unbiased_norm_ratio = norm_ratio / math.sqrt(1 - (1 - c_sigma) ** (2 * state.generation))
    h_sigma = 1 if unbiased_norm_ratio < 1.4 + 2 / (dimension_count + 1) else 0
    path_gain = h_sigma * math.sqrt(c_c * (2 - c_c) * mu_eff)
    covariance_path = (1 - c_c) * covariance_path + path_gain * mean_step

    if is_diagonal:
        rank_one_update = covariance_path * covariance_path
        rank_mu_update = weights @ parent_steps.square()
    else:
        rank_one_update = covariance_path.outer(covariance_path)
        rank_mu_update = (parent_steps.T * weights) @ parent_steps
    decay = 1 - c_1 - c_mu + (1 - h_sigma) * c_1 * c_c * (2 - c_c)
    step_size_factor = math.exp(min(c_sigma / d_sigma * (norm_ratio - 1), 1))

    memory |= {
        "mean": memory["mean"] + memory["step"] * mean_step,
        "step": (memory["step"] * step_size_factor).clamp(MIN_STEP_SIZE, MAX_STEP_SIZE),
        "paths": torch.stack([sigma_path, covariance_path]),
        "covariance": decay * memory["covariance"] + c_1 * rank_one_update + c_mu * rank_mu_update,
    }


def _multiply_by_matrix_power(vectors: Tensor, covariance: Tensor, power: float) -> Tensor:
    """Multiply row vectors by a power of ``covariance``, which is a matrix or its diagonal."""
    if covariance.ndim == 1:
        return vectors * covariance.clamp(min=MIN_VARIANCE) ** power
    eigenvalues, eigenvectors = torch.linalg.eigh(covariance)
    scaled_eigenvectors = eigenvectors * eigenvalues.clamp(min=MIN_VARIANCE) ** power
    return vectors @ (scaled_eigenvectors @ eigenvectors.T)
