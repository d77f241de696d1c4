"""Differential evolution. Storn and Price (1997), Journal of Global Optimization 11, 341-359."""

from dataclasses import dataclass

import torch
from torch import Tensor

from elmtorch.swarms.base import State, Swarm, keep_personal_bests
from elmtorch.utils.stacking import select_rows


@dataclass(frozen=True)
class DE(Swarm, name="de", supports_batches=True):
    """Differential evolution with the rand/1/bin strategy and greedy selection.

    Args:
        crossover: Probability that a dimension is taken from the mutant. One random dimension always is.
        scale: Factor on the difference between two members.
        max_scale: If set, each mutant draws its factor uniformly between ``scale`` and ``max_scale``.
    """

    title = "differential evolution"
    min_population_size = 4  # a parent and three distinct donors
    crossover: float = 0.2
    scale: float = 0.4
    max_scale: float | None = None

    def move(self, state: State) -> Tensor:
        parents = state.memory["bests"]
        population_size, dimension_count = parents.shape[-2:]

        # The three largest random keys in a row select three distinct members other than the parent.
        keys = state.uniform(population_size, population_size)
        keys.diagonal(dim1=-2, dim2=-1).fill_(-1)
        donor_indices = keys.topk(3).indices.unbind(-1)
        bases, minuends, subtrahends = (select_rows(parents, indices) for indices in donor_indices)
        scales = state.uniform(population_size, 1, low=self.scale, high=self.max_scale or self.scale)
        mutants = bases.addcmul_(minuends.sub_(subtrahends), scales)

        crossover_mask = state.uniform(population_size, dimension_count).lt_(self.crossover)
        forced_dimensions = (state.uniform(population_size, 1) * dimension_count).long()
        crossover_mask.scatter_(-1, forced_dimensions, 1.0)
        return torch.lerp(parents, mutants, crossover_mask, out=mutants)

    def remember(self, state: State) -> None:
        keep_personal_bests(state, replace_ties=True)
