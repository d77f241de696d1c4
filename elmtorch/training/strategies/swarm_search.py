"""Search for the parameters of any network with any swarm."""

from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from elmtorch.networks import Network
from elmtorch.swarms import make_swarm
from elmtorch.swarms.population import FitnessFunction, Population
from elmtorch.training.fitness import build_network_fitness
from elmtorch.training.fitness_problem import FitnessProblem
from elmtorch.training.plan import TrainingPlan
from elmtorch.training.preprocessed_data import PreprocessedData
from elmtorch.training.seeding import RandomStream, derive_seed
from elmtorch.training.strategies.base import TrainingStrategy, initialize_network
from elmtorch.training.strategies.closed_form import ClosedForm, fit_layer
from elmtorch.utils.references import is_user_defined
from elmtorch.utils.stacking import get_padding_key

# Every built-in loss is non-negative and has unit scale. Below this it is 0 up to float32 rounding.
ZERO_LOSS_TOLERANCE = 2 * torch.finfo(torch.float32).eps
SOLVE_COST_RATIO = 4  # cost of a basis value with a readout solve, relative to a forward pass alone
GPU_SYNCHRONIZATION_INTERVAL = 32  # generations between the tests for a minimum, each of which stalls a GPU


class SwarmSearch(TrainingStrategy):
    """Minimizes the recipe's fitness. One step is one generation.

    Args:
        plan: A plan whose recipe has a swarm.
        data: The training data.
    """

    def __init__(self, plan: TrainingPlan, data: PreprocessedData) -> None:
        recipe = plan.recipe
        assert recipe.swarm
        swarm = make_swarm(recipe.swarm, recipe.swarm_options)
        self.max_steps = recipe.iterations + 1
        self._plan = plan
        self._data = data
        self._network, bounds = initialize_network(recipe, data)
        parameters = {name: self._network.get_parameter(name).detach().float() for name in bounds}
        seed = derive_seed(recipe.random_state, RandomStream.SWARM)
        self._population = Population(parameters, bounds, swarm, recipe.population, recipe.iterations, seed)
        self._problem = FitnessProblem.from_recipe(recipe, data, swarm.norm_exponent)
        candidate_value_count = self._count_basis_values() + len(self._population.state.best)
        self.step_value_count = recipe.population * candidate_value_count
        self.is_on_cpu = data.features.is_cpu

        # A custom fitness has no known minimum and may not be thread-safe. A norm penalty still ranks
        # candidates with zero loss.
        has_custom_fitness = is_user_defined(recipe.fitness)
        has_norm_penalty = plan.readout != "iterative" and swarm.norm_exponent > 0
        self._has_zero_minimum = not (has_custom_fitness or has_norm_penalty)
        self._population.configure_chunks(self._estimate_candidate_cost(), use_threads=not has_custom_fitness)

    def step(self) -> Tensor:
        if self.is_at_minimum:
            return self._population.state.best_fitness
        return self.step_batch([self], 1)[0]

    @property
    def batch_key(self) -> Hashable | None:
        keys = (self._network.batch_key, self._population.batch_key, self._problem.batch_key)
        if None in keys:
            return None
        features = self._data.features
        # A solve sums over the rows in float32, whereas a forward pass computes each row separately.
        return keys, get_padding_key(features) if self._network.solves_readout else features.device

    @classmethod
    @torch.inference_mode()
    def step_batch(cls, strategies: Sequence[Self], max_step_count: int) -> Tensor:
        first = strategies[0]
        check_interval = 1 if first.is_on_cpu else GPU_SYNCHRONIZATION_INTERVAL
        best_fitness: list[Tensor] = []
        with Population.stack([search._population for search in strategies]) as population:
            if len(strategies) == 1:
                fitness_function = first._fitness_function
            else:
                problem = FitnessProblem.stack([search._problem for search in strategies])
                fitness_function = build_network_fitness(problem, first._network)
                population.configure_chunks(len(strategies) * first._estimate_candidate_cost())
            for step_count in range(1, max_step_count + 1):
                best_fitness.append(population.step(fitness_function))
                is_checked = first._has_zero_minimum and step_count % check_interval == 0
                if is_checked and best_fitness[-1].min().item() <= ZERO_LOSS_TOLERANCE:
                    break
        return torch.stack(best_fitness)

    def get_best_network(self) -> Network:
        self._population.apply_best_candidate()
        self._network.load_state_dict(self._population.tensors, strict=False)
        if self._plan.readout == "iterative":
            return self._network
        return fit_layer(self._plan, self._network, self._data)

    def get_initial_network(self) -> Network:
        return self._network

    def get_held_out_scores(self) -> PreprocessedData:
        """Return the leave-one-out scores of the untuned network."""
        return ClosedForm([self._plan], self._data).get_held_out_scores()

    @property
    def is_at_minimum(self) -> bool:
        return self._has_zero_minimum and self._population.state.best_fitness.item() <= ZERO_LOSS_TOLERANCE

    def count_evaluations(self, step_count: int) -> int:
        # The state also counts a last batch's candidates beyond the budget, which are never evaluated.
        budget = max(step_count, self.max_steps) * self._plan.recipe.population
        return min(self._population.state.evaluations, budget)

    def state_dict(self) -> dict[str, Any]:
        return self._population.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._population.load_state_dict(state)

    @cached_property
    def _fitness_function(self) -> FitnessFunction:
        return build_network_fitness(self._problem, self._network)

    def _count_basis_values(self) -> int:
        """Return the number of basis values, or of scores for a fixed basis, that one candidate computes."""
        network = self._network
        width = self._data.output_count if network.has_fixed_basis else network.readout.in_features
        return len(self._data) * width

    def _estimate_candidate_cost(self) -> int:
        """Return the cost of evaluating one candidate, as a positive number of basis values."""
        cost_ratio = SOLVE_COST_RATIO if self._plan.readout == "iterative" else 1
        return self._count_basis_values() // cost_ratio + 1
