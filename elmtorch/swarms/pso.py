"""Particle swarm optimization.

Kennedy and Eberhart (1995), Proc. IEEE Int. Conf. Neural Networks, 1942-1948.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from elmtorch.swarms.base import State, Swarm, keep_personal_bests


@dataclass(frozen=True)
class PSO(Swarm, name="pso", supports_batches=True):
    """Particles move with the velocity ``v = w v + c1 r1 (personal best - x) + c2 r2 (global best - x)``.

    A velocity component that crosses a bound is set to zero, as in Standard PSO 2007.

    Args:
        inertia: Initial value of ``w``.
        final_inertia: Final value of ``w``, which changes linearly.
        damping: Additional fraction by which ``w`` decays in each generation.
        cognitive: The coefficient ``c1``.
        social: The coefficient ``c2``.
        speed_limit: Maximum step in one dimension, as a fraction of the distance between the bounds.
    """

    title = "particle swarm optimization"
    inertia: float = 0.7
    final_inertia: float = 0.4
    damping: float = 0.0
    cognitive: float = 1.5
    social: float = 2.0
    speed_limit: float = 0.2

    def move(self, state: State) -> Tensor:
        positions = state.positions
        velocity = state.memory["velocity"]
        inertia = self.inertia + (self.final_inertia - self.inertia) * state.progress
        velocity.mul_(inertia * (1 - self.damping) ** (state.generation - 1))
        cognitive_draws, social_draws = state.uniform(2, *positions.shape[-2:]).unbind(-3)
        offsets = state.memory["bests"] - positions
        velocity.addcmul_(cognitive_draws, offsets, value=self.cognitive)
        torch.sub(self.select_social_target(state).unsqueeze(-2), positions, out=offsets)
        velocity.addcmul_(social_draws, offsets, value=self.social)
        max_speed = 2 * self.speed_limit
        new_positions = positions + velocity.clamp_(-max_speed, max_speed)
        # A retained outward velocity would hold a clipped particle on the bound for several generations.
        velocity.mul_(torch.abs(new_positions, out=offsets).le_(1))
        return new_positions

    def select_social_target(self, state: State) -> Tensor:
        """Return the ``[dimensions]`` position that attracts every particle of ``state``."""
        return state.best

    def remember(self, state: State) -> None:
        keep_personal_bests(state, replace_ties=False)
        if not state.generation:
            state.memory["velocity"] = torch.zeros_like(state.positions)
