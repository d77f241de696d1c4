"""A swarm search over the values of named tensors."""

import math
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy, deepcopy
from typing import Any

import numpy as np
import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from elmtorch.swarms.base import BatchState, State, Swarm
from elmtorch.utils.errors import InputError
from elmtorch.utils.parallel import AdaptiveThreadMap
from elmtorch.utils.stacking import stack_problems

# A lower and an upper bound, which broadcast to the shape of a tensor.
Bounds = tuple[float | Tensor, float | Tensor]
# Maps tensors that are stacked along a new first dimension, by name, to their ``[candidates]`` fitness.
# In a batch of searches, a problem dimension precedes the candidates.
FitnessFunction = Callable[[dict[str, Tensor]], Tensor]

# Numbers of intermediate values that a fitness function computes.
MIN_PARALLEL_VALUE_COUNT = 200_000  # for the population; fewer do not offset the cost of a second thread
MAX_CPU_CHUNK_VALUE_COUNT = 600_000  # more do not fit in the cache
MAX_GPU_CHUNK_VALUE_COUNT = 2**27  # 1 GiB in float64


class Population:
    """Searches for the values of some tensors that minimize a fitness function.

    The tensors are flattened, concatenated and scaled from their bounds to [-1, 1], where the swarm works.

    Args:
        tensors: The tensors to tune, by name. Their current values are the first candidate.
        bounds: The bounds of each tensor, by name.
        swarm: The search algorithm.
        size: Number of candidates in each generation.
        iterations: Number of steps after the initial population that the schedule spans.
        seed: Seed of the search.

    Attributes:
        state: The state of the search.
        chunk_size: Maximum number of candidates in one call of the fitness function.
    """

    def __init__(
        self,
        tensors: Mapping[str, Tensor],
        bounds: Mapping[str, Bounds],
        swarm: Swarm,
        size: int,
        iterations: int,
        seed: int,
    ) -> None:
        if size < swarm.min_population_size:
            raise InputError(
                f"{type(swarm).__name__} needs a population of at least {swarm.min_population_size}; "
                f"got {size}."
            )
        self.tensors = dict(tensors)
        self.swarm = swarm
        self.chunk_size = size
        self._step_count = 0
        self._map_chunks: Callable[..., Iterable[Tensor]] = map
        # The center and half-width of each tensor whose bounds are not [-1, 1].
        self._scalings: dict[str, tuple[Tensor, Tensor]] = {}
        segments = []
        for name, tensor in self.tensors.items():
            center, half_width = _compute_scaling(name, tensor, bounds[name])
            segments.append(((tensor.detach() - center) / half_width).flatten())
            if center.any() or (half_width != 1).any():
                self._scalings[name] = (center, half_width)
        initial_position = torch.cat(segments).clamp(-1, 1)
        self.state = State.initialize(initial_position, size, iterations, int(seed))

    @property
    def batch_key(self) -> Hashable | None:
        """A value that is equal for the searches that can be stacked, or None if the swarm runs alone."""
        if not self.swarm.supports_batches:
            return None
        shapes = tuple((name, tensor.shape, name in self._scalings) for name, tensor in self.tensors.items())
        state = self.state
        return self.swarm, shapes, state.population, state.iterations, self._step_count

    @staticmethod
    @contextmanager
    def stack(members: Sequence[Population]) -> Iterator[Population]:
        """Yield one population whose steps advance all ``members``, which are updated on exit.

        Args:
            members: Populations with the same ``batch_key``. A single one is yielded as it is.
        """
        if len(members) == 1:
            yield members[0]
            return
        batch = copy(members[0])
        batch.state = state = BatchState.stack([member.state for member in members])
        batch._scalings = {}
        for name in members[0]._scalings:
            shape = batch.tensors[name].shape
            centers = [member._scalings[name][0].expand(shape) for member in members]
            half_widths = [member._scalings[name][1].expand(shape) for member in members]
            batch._scalings[name] = (stack_problems(centers), stack_problems(half_widths))
        yield batch
        state.update_members()
        for member in members:
            member._step_count = batch._step_count

    def configure_chunks(self, values_per_candidate: int, use_threads: bool = True) -> None:
        """Set ``chunk_size`` from the cost of the fitness function.

        Args:
            values_per_candidate: Number of intermediate values that the function computes for a candidate,
                summed over the problems of a batch.
            use_threads: Whether the function may be called from several threads at once.
        """
        value_count = self.state.population * values_per_candidate
        self.chunk_size = self.state.population
        if not self.state.best.is_cpu:
            self.chunk_size = max(MAX_GPU_CHUNK_VALUE_COUNT // values_per_candidate, 1)
        elif value_count > MIN_PARALLEL_VALUE_COUNT:
            # An even number of chunks divides equally between two threads.
            chunk_count = 2 * math.ceil(value_count / (2 * MAX_CPU_CHUNK_VALUE_COUNT))
            self.chunk_size = math.ceil(self.state.population / chunk_count)
            self._map_chunks = AdaptiveThreadMap() if use_threads else map

    @torch.no_grad()
    def step(self, fitness_function: FitnessFunction) -> Tensor:
        """Spend as many evaluations as the population has candidates, and return the best fitness so far.

        Args:
            fitness_function: The function to minimize.
        """
        state = self.state
        self._step_count += 1
        target_evaluations = self._step_count * state.population
        budget = (state.iterations + 1) * state.population
        # The budget no longer applies if the search is stepped beyond the end of its schedule.
        is_within_schedule = target_evaluations <= budget
        while state.evaluations < target_evaluations:
            positions = self.swarm.ask(state)
            skipped_count = state.evaluations + positions.shape[-2] - budget
            if is_within_schedule and skipped_count > 0:
                fitness = self._evaluate_positions(positions[..., :-skipped_count, :], fitness_function)
                fitness = torch.nn.functional.pad(fitness, (0, skipped_count), value=torch.inf)
            else:
                fitness = self._evaluate_positions(positions, fitness_function)
            self.swarm.tell(state, fitness)
        return state.best_fitness

    @torch.no_grad()
    def reevaluate_bests(self, fitness_function: FitnessFunction) -> None:
        """Evaluate the stored best positions again, after the fitness function has changed.

        Args:
            fitness_function: The new function.
        """
        self.swarm.reevaluate_bests(
            self.state, lambda positions: self._evaluate_positions(positions, fitness_function)
        )

    @torch.no_grad()
    def apply_best_candidate(self, excluded_names: Container[str] = ()) -> None:
        """Copy the best values so far into the tensors.

        Args:
            excluded_names: Names of tensors to leave unchanged.
        """
        for name, values in self._decode_positions(self.state.best[None]).items():
            if name not in excluded_names:
                self.tensors[name].copy_(values[0])

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of the search's state, which ``torch.load`` accepts with ``weights_only=True``."""
        state = self.state
        search = {
            "positions": state.positions,
            "fitness": state.fitness,
            "best": state.best,
            "best_fitness": state.best_fitness,
            "iterations": state.iterations,
            "generator": apply_to_collection(state.generator.state, np.ndarray, np.ndarray.tolist),
            "population": state.population,
            "generation": state.generation,
            "evaluations": state.evaluations,
            "memory": state.memory,
            "running": None,  # State.transient
        }
        return deepcopy({"search": search, "frames": self._scalings, "iteration": self._step_count})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore a search, and copy its best values into the tensors.

        Args:
            state_dict: The result of ``state_dict()``.
        """
        device = self.state.best.device
        generator = self.state.generator
        generator.state = state_dict["search"]["generator"]
        state_dict = apply_to_collection(state_dict, Tensor, lambda tensor: tensor.to(device, copy=True))
        search = state_dict["search"]
        # The defaults are for states before format 3, in which each generation was one whole population.
        self._step_count = state_dict.get("iteration", search["generation"])
        self.state = State(
            positions=search["positions"],
            fitness=search["fitness"],
            best=search["best"],
            best_fitness=search["best_fitness"],
            iterations=search["iterations"],
            generator=generator,
            population=search.get("population", self.state.population),
            generation=search["generation"],
            evaluations=search.get("evaluations", self.state.population * self._step_count),
            memory=search["memory"],
        )
        self._scalings = {name: tuple(scaling) for name, scaling in state_dict["frames"].items()}
        self.apply_best_candidate()

    def _evaluate_positions(self, positions: Tensor, fitness_function: FitnessFunction) -> Tensor:
        candidates = self._decode_positions(positions)
        if positions.shape[-2] <= self.chunk_size:
            return fitness_function(candidates)
        # Threads get decoded chunks, because each short torch operation would make them wait for the GIL.
        splits = (values.split(self.chunk_size, dim=positions.ndim - 2) for values in candidates.values())
        chunks = [dict(zip(candidates, chunk, strict=True)) for chunk in zip(*splits, strict=True)]
        return torch.cat(list(self._map_chunks(fitness_function, chunks)), dim=-1)

    def _decode_positions(self, positions: Tensor) -> dict[str, Tensor]:
        """Convert ``[..., candidates, dimensions]`` positions to ``[..., candidates, *shape]`` by name."""
        candidates = {}
        segments = positions.split_with_sizes([tensor.numel() for tensor in self.tensors.values()], dim=-1)
        for (name, tensor), segment in zip(self.tensors.items(), segments, strict=True):
            values = segment.to(tensor.dtype).reshape(positions.shape[:-1] + tensor.shape)
            if name in self._scalings:
                center, half_width = self._scalings[name]
                values = torch.addcmul(center, values, half_width)
            candidates[name] = values
        return candidates


def _compute_scaling(name: str, tensor: Tensor, bounds: Bounds) -> tuple[Tensor, Tensor]:
    """Validate the bounds of a tensor, and return their center and half-width."""
    low, high = (torch.as_tensor(bound, dtype=tensor.dtype, device=tensor.device) for bound in bounds)
    if not ((low < high) & (high - low).isfinite()).all():
        raise InputError(f"The bounds of {name} must be finite, with lower < upper; got {bounds}.")
    return (high + low) / 2, (high - low) / 2
