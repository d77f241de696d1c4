"""Self-regulated learning PSO, reconstructed from the text of a retracted paper (see docs/methods.md)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from elmtorch.swarms.base import State
from elmtorch.swarms.pso import PSO
from elmtorch.utils.stacking import select_rows


@dataclass(frozen=True)
class SRLPSO(PSO, name="srlpso", supports_batches=True):
    """PSO whose social target shifts, dimension by dimension, from the worst particle to the best.

    Args:
        norm_weight: Exponent of the readout's norm in the fitness. At 0.01, halving the norm lowers the
            fitness by 0.7%.
    """

    title = "self-regulated learning particle swarm optimization"
    inertia: float = 0.9
    cognitive: float = 2.0
    norm_weight: float = 0.01

    @property
    def norm_exponent(self) -> float:
        return self.norm_weight

    def select_social_target(self, state: State) -> Tensor:
        indices = torch.stack([state.fitness.argmin(-1), state.fitness.argmax(-1)], dim=-1)
        best_position, worst_position = select_rows(state.positions, indices).unbind(-2)
        uses_best = state.uniform(best_position.shape[-1]) < state.progress
        return torch.where(uses_best, best_position, worst_position)
