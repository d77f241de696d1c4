"""The salp swarm algorithm. Mirjalili et al. (2017), Advances in Engineering Software 114, 163-191."""

import math
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from elmtorch.functional.backend import matmul
from elmtorch.swarms.base import State, Swarm

MAX_HALVING_COUNT = 40  # smaller weights are below float32 precision, and subnormal numbers are slow


@dataclass(frozen=True)
class SSA(Swarm, name="ssa", supports_batches=True):
    """Leaders are sampled around the best position, and each follower moves halfway to its predecessor.

    Args:
        leaders: Number of leaders. The default is half the population, as in the authors' code.
    """

    title = "the salp swarm algorithm"
    leaders: int | None = None

    def move(self, state: State) -> Tensor:
        population_size, dimension_count = state.positions.shape[-2:]
        leader_count = min(max(int(self.leaders or population_size // 2), 1), population_size)
        c1 = 2 * math.exp(-((4 * state.progress) ** 2))
        # With bounds that are symmetric about zero, the published step +/- c1 (2 c2 - 1) is one uniform draw.
        leaders = state.uniform(leader_count, dimension_count, low=-c1, high=c1)
        leaders += state.best.unsqueeze(-2)
        chain = torch.cat([leaders[..., -1:, :], state.positions[..., leader_count:, :]], dim=-2)
        followers = matmul(_make_follower_matrix(population_size - leader_count, leaders.device), chain)
        return torch.cat([leaders, followers], dim=-2)


@lru_cache(maxsize=8)
def _make_follower_matrix(follower_count: int, device: torch.device) -> Tensor:
    """Return the ``[followers, followers + 1]`` matrix of the recurrence ``x[i] = (x[i] + x[i - 1]) / 2``.

    Column 0 weights the last leader, and the other columns weight the followers' previous positions.
    """
    rows = torch.arange(1, follower_count + 1)[:, None]
    columns = torch.arange(follower_count + 1).clamp(min=1)
    halving_counts = rows - columns + 1
    is_nonzero = (halving_counts > 0) & (halving_counts < MAX_HALVING_COUNT)
    return torch.where(is_nonzero, 0.5**halving_counts, 0).float().to(device)
