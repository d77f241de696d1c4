"""Random search, the baseline against which a swarm is compared."""

from dataclasses import dataclass

from torch import Tensor

from elmtorch.swarms.base import State, Swarm


@dataclass(frozen=True)
class RandomSearch(Swarm, name="random", supports_batches=True):
    """Draws an independent uniform population in every generation."""

    title = "random search"

    def move(self, state: State) -> Tensor:
        return state.uniform(*state.positions.shape[-2:], low=-1)
