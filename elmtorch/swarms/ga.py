"""A real-coded genetic algorithm. Eshelman and Schaffer (1993), Foundations of Genetic Algorithms 2."""

from dataclasses import dataclass

import torch
from torch import Tensor

from elmtorch.swarms.base import State, Swarm
from elmtorch.utils.stacking import select_rows


@dataclass(frozen=True)
class GA(Swarm, name="ga", supports_batches=True):
    """A genetic algorithm with binary tournaments, blend crossover (BLX) and uniform mutation.

    The mating pool holds the latest generation and the best position so far.

    Args:
        crossover: Probability that a child has two parents.
        blend: Distance by which a gene may lie outside its parents' interval, as a fraction of its width.
        mutation: Probability that a gene is redrawn. The default is the reciprocal of the number of genes.
    """

    title = "a real-coded genetic algorithm"
    crossover: float = 0.9
    blend: float = 0.5
    mutation: float | None = None

    def move(self, state: State) -> Tensor:
        population_size, gene_count = state.positions.shape[-2:]
        pool = torch.cat([state.positions, state.best.unsqueeze(-2)], dim=-2)
        pool_fitness = torch.cat([state.fitness, state.best_fitness.unsqueeze(-1)], dim=-1)

        # Two tournaments for each child, with two entrants each.
        entrants, opponents = state.integers(4 * population_size, population_size + 1).chunk(2, dim=-1)
        is_entrant_fitter = pool_fitness.gather(-1, entrants) <= pool_fitness.gather(-1, opponents)
        first_parents, second_parents = entrants.where(is_entrant_fitter, opponents).chunk(2, dim=-1)

        has_two_parents = state.uniform(population_size) < self.crossover
        second_parents = second_parents.where(has_two_parents, first_parents)
        blend_weights = state.uniform(population_size, gene_count, low=-self.blend, high=1 + self.blend)
        children = select_rows(pool, first_parents).lerp_(select_rows(pool, second_parents), blend_weights)

        mutation_probability = 1 / gene_count if self.mutation is None else self.mutation
        mutation_mask = state.uniform(population_size, gene_count).lt_(mutation_probability)
        return children.lerp_(state.uniform(population_size, gene_count, low=-1), mutation_mask)
