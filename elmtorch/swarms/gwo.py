"""The grey wolf optimizer.

Mirjalili, Mirjalili and Lewis (2014), Advances in Engineering Software 69, 46-61.
"""

from dataclasses import dataclass

from torch import Tensor

from elmtorch.swarms.base import State, Swarm, keep_fittest

LEADER_COUNT = 3  # the alpha, beta and delta wolves


@dataclass(frozen=True)
class GWO(Swarm, name="gwo", supports_batches=True):
    """Each wolf moves to the mean of ``leader - A |C leader - x|`` over the three best positions so far."""

    title = "the grey wolf optimizer"
    min_population_size = LEADER_COUNT

    def move(self, state: State) -> Tensor:
        leaders = state.memory["bests"]
        shape = state.positions.shape[-2:]
        max_coefficient_a = 2 * (1 - state.progress)
        new_positions = leaders.mean(dim=-2, keepdim=True).expand_as(state.positions).clone()
        for leader in leaders.split(1, dim=-2):
            coefficient_c = state.uniform(*shape, high=2)
            distances = coefficient_c.mul_(leader).sub_(state.positions).abs_()
            coefficient_a = state.uniform(*shape, low=-max_coefficient_a, high=max_coefficient_a)
            new_positions.addcmul_(coefficient_a, distances, value=-1 / LEADER_COUNT)
        return new_positions

    def remember(self, state: State) -> None:
        keep_fittest(state, LEADER_COUNT)
