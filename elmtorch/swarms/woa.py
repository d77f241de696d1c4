"""The whale optimization algorithm.

Mirjalili and Lewis (2016), Advances in Engineering Software 95, 51-67.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from elmtorch.swarms.base import State, Swarm


@dataclass(frozen=True)
class WOA(Swarm, name="woa"):
    """Half the whales spiral toward the best position. The rest encircle it or, if ``|A| >= 1``, a partner.

    This follows the authors' code where it differs from their paper: ``l`` is drawn from ``[-1 - t/T, 1]``,
    a random partner is drawn for each dimension, and the whales are updated in place, in index order.

    Args:
        spiral: The constant ``b``, which sets the growth of the logarithmic spiral.
    """

    title = "the whale optimization algorithm"
    spiral: float = 1.0

    def move(self, state: State) -> Tensor:
        positions = state.positions
        population_size, dimension_count = positions.shape
        a_draws, c_draws, branch_draws, phase_draws = state.uniform(4, population_size, 1)
        coefficient_a = 2 * (1 - state.progress) * (2 * a_draws - 1)
        is_spiraling = branch_draws >= 0.5
        coefficient_c = (2 * c_draws).masked_fill_(is_spiraling, 1)
        phases = 1 - (2 + state.progress) * phase_draws
        spiral_steps = (self.spiral * phases).exp() * (2 * torch.pi * phases).cos()
        steps = torch.where(is_spiraling, spiral_steps, -coefficient_a)
        new_positions = _compute_positions(state.best, positions, coefficient_c, steps)

        is_exploring = ~is_spiraling & (coefficient_a.abs() >= 1)
        explorer_indices = is_exploring.nonzero()[:, :1]
        if not len(explorer_indices):
            return new_positions
        partner_indices = state.integers(len(explorer_indices) * dimension_count, population_size)
        partner_indices = partner_indices.view(-1, dimension_count)
        # A partner with a lower index has already moved. Any other is read from the previous positions.
        sources = torch.cat([new_positions, positions])
        source_rows = partner_indices + population_size * (partner_indices >= explorer_indices)
        for index, rows in zip(explorer_indices[:, 0].tolist(), source_rows.split(1), strict=True):
            targets = sources.gather(0, rows)[0]
            sources[index] = _compute_positions(targets, positions[index], coefficient_c[index], steps[index])
        return sources[:population_size]


def _compute_positions(targets: Tensor, positions: Tensor, coefficient_c: Tensor, steps: Tensor) -> Tensor:
    """Return ``targets + steps * |C targets - positions|``, the form of all three update rules."""
    distances = (coefficient_c * targets).sub_(positions).abs_()
    return distances.mul_(steps).add_(targets)
