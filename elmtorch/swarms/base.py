"""The base class of all swarms, and the state of a search."""

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from numbers import Real
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from elmtorch.utils.errors import InputError
from elmtorch.utils.stacking import select_rows

# Swarm classes by name. A subclass registers itself with ``class GWO(Swarm, name="gwo")``.
SWARMS: dict[str, type[Swarm]] = {}

_TENSOR_FIELDS = ("positions", "fitness", "best", "best_fitness")


@dataclass
class State:
    """The state of a search that minimizes a fitness within the bounds [-1, 1].

    Attributes:
        positions: ``[candidates, dimensions]`` latest candidates. A swarm may propose any number of them.
        fitness: ``[candidates]`` fitness of ``positions``, with NaN replaced by infinity.
        best: ``[dimensions]`` best position so far.
        best_fitness: Scalar fitness of ``best``.
        iterations: Number of iterations that the schedule spans.
        generator: Source of all random numbers.
        population: Number of evaluations that each iteration adds to the budget.
        generation: Number of batches evaluated so far, including the initial population.
        evaluations: Number of candidates evaluated so far.
        memory: The algorithm's own tensors. Checkpoints store them under the same keys.
        transient: An object that checkpoints do not store, such as the thread of an external optimizer.
    """

    positions: Tensor
    fitness: Tensor
    best: Tensor
    best_fitness: Tensor
    iterations: int
    generator: np.random.BitGenerator
    population: int
    generation: int = 0
    evaluations: int = 0
    memory: dict[str, Tensor] = field(default_factory=dict)
    transient: Any = None

    @classmethod
    def initialize(cls, initial_position: Tensor, population: int, iterations: int, seed: int) -> Self:
        """Create the state of a new search, with uniformly distributed positions.

        Args:
            initial_position: ``[dimensions]`` position of the first candidate.
            population: Number of candidates.
            iterations: Number of iterations that the schedule spans.
            seed: Seed of the random generator.
        """
        fitness = torch.full((population,), torch.inf, dtype=torch.float64, device=initial_position.device)
        state = cls(
            positions=initial_position,
            fitness=fitness,
            best=initial_position.float(),
            best_fitness=fitness[0],
            iterations=iterations,
            generator=np.random.SFC64(seed),
            population=population,
        )
        state.positions = state.uniform(population, len(initial_position), low=-1)
        state.positions[0] = initial_position
        return state

    @property
    def progress(self) -> float:
        """The fraction ``t / T`` of the schedule for the current move. It stays at 1 after the end."""
        return min(self.evaluations / (self.population * max(self.iterations, 1)), 1.0)

    def uniform(self, *shape: int, low: float = 0.0, high: float = 1.0) -> Tensor:
        """Draw uniform float32 numbers with a resolution of 16 bits.

        That is enough for a swarm, and many times faster than ``torch.rand``. The bits are generated on the
        CPU, so a seed gives the same numbers on every device.

        Args:
            shape: Shape of the result.
            low: Exclusive lower bound.
            high: Exclusive upper bound.
        """
        integers = torch.from_numpy(self._draw_integers(math.prod(shape)))
        values = integers.to(self.best.device, non_blocking=True).float()
        step = (high - low) / 2**16
        torch.add((high + low + step) / 2, values, alpha=step, out=values)
        return values.view(values.shape[:-1] + shape)

    def normal(self, *shape: int) -> Tensor:
        """Draw standard normal numbers.

        Args:
            shape: Shape of the result.
        """
        return self.uniform(*shape, low=-1).erfinv_().mul_(2**0.5)

    def integers(self, count: int, high: int | Tensor) -> Tensor:
        """Draw uniform integers from 0 to ``high - 1``.

        Args:
            count: Length of the result.
            high: Exclusive upper bound: a number, or a ``[count]`` tensor.
        """
        return (self.uniform(count) * high).long()

    def _draw_integers(self, count: int) -> np.ndarray:
        return _draw_int16(self.generator, count)


@dataclass(kw_only=True)
class BatchState(State):
    """The states of several searches at the same generation, with a leading problem dimension on each tensor.

    Random numbers have that dimension too. Each search draws them from its own generator, as it would alone.

    Attributes:
        members: The states that were stacked.
    """

    members: Sequence[State]

    @classmethod
    def stack(cls, members: Sequence[State]) -> Self:
        """Return a batch of ``members``, whose tensors and schedules must have equal sizes."""
        first = members[0]
        tensors = {name: torch.stack([getattr(state, name) for state in members]) for name in _TENSOR_FIELDS}
        memory = {name: torch.stack([state.memory[name] for state in members]) for name in first.memory}
        arguments: dict[str, Any] = vars(first) | tensors | {"memory": memory}
        return cls(**arguments, members=members)

    def update_members(self) -> None:
        """Give each member its part of the batch."""
        for index, member in enumerate(self.members):
            for name in _TENSOR_FIELDS:
                setattr(member, name, getattr(self, name)[index].clone())
            member.memory = {name: values[index].clone() for name, values in self.memory.items()}
            member.generation = self.generation
            member.evaluations = self.evaluations

    def _draw_integers(self, count: int) -> np.ndarray:
        return np.array([_draw_int16(member.generator, count) for member in self.members])


@dataclass(frozen=True)
class Swarm:
    """The hyperparameters and update rules of an algorithm.

    A subclass implements ``move``, and also ``remember`` if it keeps tensors between generations.

    Attributes:
        title: Name of the algorithm in the methods text of a report.
        supports_batches: Whether ``move`` and ``remember`` also accept a ``BatchState``. It is not inherited.
    """

    title: ClassVar[str]
    min_population_size: ClassVar[int] = 2
    supports_batches: ClassVar[bool] = False

    def __init_subclass__(cls, name: str | None = None, supports_batches: bool = False) -> None:
        cls.supports_batches = supports_batches
        if name in SWARMS and is_built_in(SWARMS[name]):
            raise InputError(f"name={name!r} is taken by a built-in swarm. Choose another name.")
        if name:
            SWARMS[name] = cls

    def __post_init__(self) -> None:
        self._validate_declaration()
        self._validate_built_in_fields()

    def _validate_declaration(self) -> None:
        """Reject a subclass that declares fields without ``@dataclass``, as they would have no effect."""
        swarm_class = type(self)
        class_attributes = vars(swarm_class).keys()
        overridden_fields = class_attributes & vars(self).keys()
        declares_fields = inspect.get_annotations(swarm_class) or overridden_fields
        has_constructor = "__dataclass_fields__" in class_attributes or "__init__" in class_attributes
        if declares_fields and not has_constructor:
            raise InputError(
                f"Decorate {swarm_class.__name__} with @dataclass(frozen=True), or its fields are ignored."
            )

    def _validate_built_in_fields(self) -> None:
        """Require the fields of built-in swarms to be non-negative. A user's fields may have any type."""
        built_in_class = next(filter(is_built_in, type(self).__mro__))
        for option in fields(built_in_class):
            value = getattr(self, option.name)
            if value is not None and not (isinstance(value, Real) and 0 <= float(value) < torch.inf):
                raise InputError(
                    f"{type(self).__name__}'s {option.name} must be a finite number >= 0; got {value!r}."
                )

    @property
    def checkpoint_name(self) -> str:
        """The name that identifies the algorithm in a checkpoint: its public class name."""
        return type(self).__name__

    @property
    def norm_exponent(self) -> float:
        """The power of the norm of a solved readout by which the fitness is multiplied."""
        return 0.0

    def ask(self, state: State) -> Tensor:
        """Return the next ``[candidates, dimensions]`` positions to evaluate, clipped to [-1, 1].

        Args:
            state: The search, whose ``positions`` are replaced.
        """
        if state.generation:
            state.positions = self.move(state).clamp_(-1, 1)
        return state.positions

    def tell(self, state: State, fitness: Tensor) -> None:
        """Record the fitness of the latest positions. Tracking the best one does not synchronize a GPU.

        Args:
            state: The search, which is updated in place.
            fitness: ``[candidates]`` fitness of ``state.positions``. NaN ranks last.
        """
        state.fitness = _replace_nan_with_infinity(fitness)
        min_fitness, index = state.fitness.min(-1, keepdim=True)
        is_improved = min_fitness < state.best_fitness.unsqueeze(-1)
        state.best = torch.where(is_improved, select_rows(state.positions, index).squeeze(-2), state.best)
        state.best_fitness = torch.minimum(min_fitness.squeeze(-1), state.best_fitness)
        self.remember(state)
        state.generation += 1
        state.evaluations += fitness.shape[-1]

    def reevaluate_bests(self, state: State, compute_fitness: Callable[[Tensor], Tensor]) -> None:
        """Evaluate the stored best positions again, after the fitness function has changed.

        Args:
            state: The search, which is updated in place.
            compute_fitness: Maps ``[candidates, dimensions]`` positions to their ``[candidates]`` fitness.
        """
        state.best_fitness = _replace_nan_with_infinity(compute_fitness(state.best[None]))[0]
        if "bests" in state.memory:
            state.memory["bests_fitness"] = _replace_nan_with_infinity(compute_fitness(state.memory["bests"]))

    def move(self, state: State) -> Tensor:
        """Return new ``[candidates, dimensions]`` positions, which may lie outside the bounds.

        Args:
            state: The search, after at least one evaluated generation.
        """
        raise NotImplementedError

    def remember(self, state: State) -> None:
        """Update ``state.memory`` from the generation that was just evaluated.

        Args:
            state: The search. Its ``generation`` is 0 for the initial population.
        """


def is_built_in(swarm_class: type) -> bool:
    """Return whether ``swarm_class`` is defined in this package."""
    return swarm_class.__module__.startswith("elmtorch.swarms.")


def keep_personal_bests(state: State, replace_ties: bool) -> None:
    """Store each member's best position in ``memory["bests"]``, with ``memory["bests_fitness"]``.

    Args:
        state: The search, after an evaluation.
        replace_ties: Whether a position of equal fitness replaces the stored one.
    """
    if not state.generation:
        state.memory |= {"bests": state.positions.clone(), "bests_fitness": state.fitness}
        return
    stored_fitness = state.memory["bests_fitness"]
    is_improved = state.fitness <= stored_fitness if replace_ties else state.fitness < stored_fitness
    # With weights of 0 and 1, lerp selects exactly and is faster than torch.where.
    state.memory["bests"].lerp_(state.positions, is_improved.unsqueeze(-1).float())
    state.memory["bests_fitness"] = torch.minimum(stored_fitness, state.fitness)


def keep_fittest(state: State, count: int) -> None:
    """Store the best positions so far in ``memory["bests"]``, sorted by ``memory["bests_fitness"]``.

    Args:
        state: The search, after an evaluation.
        count: Number of positions to store.
    """
    positions = state.positions
    fitness = state.fitness
    if state.generation:
        indices = fitness.argsort(dim=-1, stable=True)[..., :count]
        positions = torch.cat([state.memory["bests"], select_rows(positions, indices)], dim=-2)
        fitness = torch.cat([state.memory["bests_fitness"], fitness.gather(-1, indices)], dim=-1)
    indices = fitness.argsort(dim=-1, stable=True)[..., :count]
    state.memory |= {"bests": select_rows(positions, indices), "bests_fitness": fitness.gather(-1, indices)}


def _draw_int16(generator: np.random.BitGenerator, count: int) -> np.ndarray:
    words = generator.random_raw((count + 3) // 4)  # each 64-bit word gives four numbers
    return words.view(np.int16)[:count]


def _replace_nan_with_infinity(fitness: Tensor) -> Tensor:
    return fitness.double().nan_to_num(nan=torch.inf, posinf=torch.inf, neginf=-torch.inf)
