"""L-SHADE. Tanabe and Fukunaga (2014), Proc. IEEE Congress on Evolutionary Computation, 1658-1665.

Besides the parents in "bests", ``state.memory`` holds the replaced parents in "archive", and pairs of a scale
factor and a crossover rate: the success history in "rates", and each member's latest pair in "tried".
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from elmtorch.swarms.base import State, Swarm, keep_personal_bests

FINAL_POPULATION_SIZE = 4  # the fewest members that the mutation needs
INITIAL_RATE = 0.5  # of both scale factors and crossover rates, as published
RATE_DISPERSION = 0.1  # scale of the normal and Cauchy distributions around an entry of the history
MAX_IMPROVEMENT = 1e30  # keeps the weights finite when a parent's fitness is infinite


@dataclass(frozen=True)
class LSHADE(Swarm, name="lshade"):
    """Differential evolution with success-history adaptation and a linearly shrinking population.

    The strategy is current-to-pbest/1/bin with an archive.

    Args:
        history: Number of stored pairs of a successful scale factor and crossover rate.
        best_share: Fraction of the population from which ``pbest`` is drawn.
        archive: Size of the archive, as a multiple of the population size.
    """

    title = "L-SHADE"
    min_population_size = FINAL_POPULATION_SIZE
    history: int = 6
    best_share: float = 0.11
    archive: float = 2.6

    def move(self, state: State) -> Tensor:
        memory = state.memory
        parents = memory["bests"]
        parent_count, dimension_count = parents.shape
        draws = state.uniform(7, parent_count)
        entry_draws, rate_draws, scale_draws, pbest_draws, first_draws, second_draws, forced_draws = draws

        scales, crossover_rates = _sample_rates(memory["rates"], entry_draws, scale_draws, rate_draws)
        memory["tried"] = torch.stack([scales, crossover_rates], dim=1)

        elite_count = min(max(round(self.best_share * parent_count), 2), parent_count)
        ranking = memory["bests_fitness"].argsort(stable=True)
        pbest_indices = ranking.index_select(0, (pbest_draws * elite_count).long())
        pool = torch.cat([parents, memory["archive"]])
        first_indices, second_indices = _sample_donor_indices(first_draws, second_draws, len(pool))
        steps = parents.index_select(0, pbest_indices).sub_(parents)
        steps.add_(parents.index_select(0, first_indices)).sub_(pool.index_select(0, second_indices))
        mutants = parents.addcmul(steps, scales[:, None])

        # A component that crosses a bound is set halfway between that bound and the parent.
        clipped_mutants = mutants.clamp(-1, 1)
        mutants = clipped_mutants.lerp(parents, mutants.ne_(clipped_mutants).mul_(0.5))

        crossover_mask = state.uniform(parent_count, dimension_count).lt_(crossover_rates[:, None])
        forced_dimensions = (forced_draws * dimension_count).long()[:, None]
        crossover_mask.scatter_(1, forced_dimensions, 1.0)
        return parents.lerp(mutants, crossover_mask)

    def remember(self, state: State) -> None:
        if state.generation:
            _record_successes(state)
        else:
            state.memory["rates"] = state.best.new_full((max(int(self.history), 1), 2), INITIAL_RATE)
            state.memory["archive"] = state.positions[:0]
        keep_personal_bests(state, replace_ties=True)
        self._shrink_population(state)

    def _shrink_population(self, state: State) -> None:
        """Remove the worst parents, and random members of the archive, as the budget is spent."""
        memory = state.memory
        budget = state.population * (state.iterations + 1)
        spent_fraction = min((state.evaluations + len(state.fitness)) / budget, 1)
        parent_count = round(state.population + (FINAL_POPULATION_SIZE - state.population) * spent_fraction)
        if parent_count < len(memory["bests"]):
            indices = memory["bests_fitness"].argsort(stable=True)[:parent_count]
            memory["bests"] = memory["bests"].index_select(0, indices)
            memory["bests_fitness"] = memory["bests_fitness"].index_select(0, indices)
        max_archive_size = round(self.archive * parent_count)
        if len(memory["archive"]) > max_archive_size:
            indices = state.uniform(len(memory["archive"])).argsort(stable=True)[:max_archive_size]
            memory["archive"] = memory["archive"].index_select(0, indices)


def _sample_rates(
    history: Tensor, entry_draws: Tensor, scale_draws: Tensor, rate_draws: Tensor
) -> tuple[Tensor, Tensor]:
    """Convert uniform draws to each member's Cauchy scale factor and normal crossover rate."""
    scale_medians, rate_means = history.index_select(0, (entry_draws * len(history)).long()).T
    rates = rate_means.add((2 * rate_draws - 1).erfinv_(), alpha=RATE_DISPERSION * 2**0.5)
    # The inverse distribution function of a Cauchy distribution that is truncated to positive values.
    min_angles = torch.atan(-scale_medians / RATE_DISPERSION)
    angles = min_angles.lerp(min_angles.new_tensor(torch.pi / 2), scale_draws)
    scales = scale_medians + RATE_DISPERSION * angles.tan()
    return scales.clamp_(max=1), rates.clamp_(0, 1).nan_to_num_(0)


def _sample_donor_indices(first_draws: Tensor, second_draws: Tensor, pool_size: int) -> tuple[Tensor, Tensor]:
    """Convert uniform draws to two distinct donors for each parent: a parent and a member of the pool."""
    parent_count = len(first_draws)
    parent_indices = torch.arange(parent_count, device=first_draws.device)
    first_indices = (first_draws * (parent_count - 1)).long().add_(parent_indices + 1) % parent_count
    second_indices = (second_draws * (pool_size - 2)).long()
    # Skip the two excluded indices, in ascending order.
    second_indices += second_indices >= parent_indices.minimum(first_indices)
    second_indices += second_indices >= parent_indices.maximum(first_indices)
    return first_indices, second_indices


def _record_successes(state: State) -> None:
    """Archive the parents that were beaten, and replace the oldest entry of the success history."""
    memory = state.memory
    indices = (state.fitness < memory["bests_fitness"]).nonzero()[:, 0]
    if not len(indices):
        return
    improvements = (memory["bests_fitness"] - state.fitness).index_select(0, indices)
    improvements = improvements.clamp(max=MAX_IMPROVEMENT)
    weights = (improvements / improvements.sum()).float()
    rates = memory["tried"].index_select(0, indices)
    lehmer_means = weights @ rates.square() / (weights @ rates)
    # NaN is the paper's terminal value, which means a crossover rate of 0. An entry keeps it when replaced.
    new_entry = lehmer_means + 0 * memory["rates"][0]
    memory["rates"] = torch.cat([memory["rates"][1:], new_entry[None]])
    memory["archive"] = torch.cat([memory["archive"], memory["bests"].index_select(0, indices)])
