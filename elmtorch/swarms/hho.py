"""Harris hawks optimization. Heidari et al. (2019), Future Generation Computer Systems 97, 849-872."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from elmtorch.swarms.base import State, Swarm, keep_personal_bests

# A Levy flight by Mantegna's method: LEVY_SCALE * LEVY_SIGMA * u / |v| ** (1 / LEVY_BETA), for normal u, v.
LEVY_SCALE = 0.01
LEVY_BETA = 1.5
LEVY_SIGMA = (
    math.gamma(1 + LEVY_BETA)
    * math.sin(math.pi * LEVY_BETA / 2)
    / (math.gamma((1 + LEVY_BETA) / 2) * LEVY_BETA * 2 ** ((LEVY_BETA - 1) / 2))
) ** (1 / LEVY_BETA)


@dataclass(frozen=True)
class HHO(Swarm, name="hho"):
    """Hawks explore while the prey's escape energy is high, and then besiege the best position.

    A dive is accepted only if it improves the fitness. Failed dives are retried with a Levy flight, in a
    separate batch.
    """

    title = "Harris hawks optimization"

    def move(self, state: State) -> Tensor:
        if len(state.memory["failed"]):
            return _retry_failed_dives(state)
        return _move_hawks(state)

    def remember(self, state: State) -> None:
        """Accept the moves into "bests", and list the hawks whose dives were rejected in "failed"."""
        memory = state.memory
        no_indices = state.fitness[:0].long()
        if not state.generation:
            keep_personal_bests(state, replace_ties=False)
            memory["failed"] = no_indices
            return
        is_retry = len(memory["failed"]) > 0
        indices = memory["failed"] if is_retry else torch.arange(len(state.fitness), device=no_indices.device)
        is_accepted = (state.fitness < memory["bests_fitness"][indices]) | ~memory["diving"][indices]
        accepted_indices = indices[is_accepted]
        accepted_fitness = state.fitness[is_accepted]
        memory["bests"][accepted_indices] = state.positions[is_accepted]
        memory["bests_fitness"] = memory["bests_fitness"].index_put((accepted_indices,), accepted_fitness)
        memory["failed"] = no_indices if is_retry else indices[~is_accepted]


def _move_hawks(state: State) -> Tensor:
    """Apply the paper's six update rules at once, and record which hawks dive in "diving".

    Every rule has the form ``target - step |target_factor target - origin_factor origin|``, from which some
    rules subtract ``origin`` and an offset. ``q``, ``r`` and ``r1`` to ``r5`` are the paper's random numbers.
    """
    hawks = state.memory["bests"]
    hawk_count = len(hawks)
    energy_draws, q, r, r1, r2, r3, r4, r5, partner_draws = state.uniform(9, hawk_count, 1)
    energy = 2 * (2 * energy_draws - 1) * (1 - state.progress)
    jump_strength = 2 * (1 - r5)

    is_exploring = energy.abs() >= 1
    follows_partner = is_exploring & (q >= 0.5)
    perches_randomly = is_exploring & (q < 0.5)
    is_besieging = ~is_exploring
    is_soft = energy.abs() >= 0.5
    is_diving = r < 0.5
    state.memory["diving"] = (is_diving & is_besieging)[:, 0]

    # A target is a partner or the prey. An origin is the hawk itself or the mean of all hawks.
    points = torch.cat([hawks, state.best[None], hawks.mean(dim=0, keepdim=True)])
    prey_index = hawk_count
    mean_index = hawk_count + 1
    target_indices = (partner_draws * hawk_count).long().where(follows_partner, prey_index)
    uses_mean = perches_randomly | (is_diving & ~is_soft)
    origin_indices = torch.arange(hawk_count, device=hawks.device)[:, None].where(~uses_mean, mean_index)
    targets = points[target_indices[:, 0]]
    origins = points[origin_indices[:, 0]]

    target_factors = jump_strength.where(is_besieging & (is_soft | is_diving), 1)
    origin_factors = (2 * r2).where(follows_partner, 1)
    distances = (targets * target_factors).addcmul_(origins, origin_factors, value=-1).abs_()
    steps = r1.where(follows_partner, energy.masked_fill(perches_randomly, 0))
    new_positions = targets.addcmul_(steps, distances, value=-1)

    subtracts_origin = perches_randomly | (is_besieging & is_soft & ~is_diving)
    offsets = (r3 * (2 * r4 - 1)).where(perches_randomly, 0)
    return new_positions.addcmul_(subtracts_origin.float(), origins, value=-1).sub_(offsets)


def _retry_failed_dives(state: State) -> Tensor:
    """Add a Levy flight to each position whose dive was rejected."""
    positions = state.positions[state.memory["failed"]]
    u, v = state.normal(2, *positions.shape)
    step_sizes = state.uniform(*positions.shape) * (LEVY_SCALE * LEVY_SIGMA)
    return positions + step_sizes * u / v.abs().pow_(1 / LEVY_BETA)
