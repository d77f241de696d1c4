"""An adapter that runs another library's optimizer as a swarm."""

import inspect
import itertools
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any

import numpy as np
import torch
from torch import Tensor

from elmtorch.swarms.base import State, Swarm
from elmtorch.utils.errors import InputError

MAX_SEED = 2**31 - 1  # the largest seed that every library accepts


@dataclass(frozen=True)
class ExternalOptimizer(Swarm):
    """Runs an optimizer in a thread, which blocks in each call of the objective until the next generation.

    A checkpoint cannot store a thread, so a search resumes by replaying its history from ``state.memory``:
    "first" is the initial population, sorted by fitness; "seed" is the optimizer's seed; "told" holds every
    fitness returned to it; and "checks" holds a checksum of each batch of positions that it requested.

    Args:
        optimizer: A function that minimizes ``fun``, or returns an object with ``ask`` and ``tell``. It
            receives whichever it declares of ``fun`` (or ``func``), ``x0``, ``bounds``, ``positions``,
            ``population`` and ``seed`` (or ``rng``). If it ends within the budget, it is restarted from the
            best position.
        options: Its other keyword arguments.
    """

    optimizer: Callable[..., Any]
    options: dict[str, Any]

    def __post_init__(self) -> None:
        try:
            arguments = dict.fromkeys(self._get_argument_names()) | self.options
            inspect.signature(self.optimizer).bind(**arguments)
        except (TypeError, ValueError) as error:
            name = getattr(self.optimizer, "__name__", "")
            raise InputError(
                f"swarm={name!r} is not a subclass of Swarm, and cannot be called as an external optimizer: "
                f"{error}. Pass its arguments in swarm_options."
            ) from None

    @property
    def checkpoint_name(self) -> str:
        return "Outside"  # the name in checkpoints of every released format

    def move(self, state: State) -> Tensor:
        if state.transient is None:
            positions = self._start_thread(state)
        else:
            positions = state.transient.send_fitness(state.fitness.numpy(force=True))
        checksums = state.memory["checks"]
        state.memory["checks"] = torch.cat([checksums, checksums.new_tensor([_compute_checksum(positions)])])
        return state.best.new_tensor(positions).nan_to_num_()

    def remember(self, state: State) -> None:
        if state.generation:
            state.memory["told"] = torch.cat([state.memory["told"], state.fitness])
            return
        state.memory |= {
            "first": state.positions[state.fitness.argsort(stable=True)],
            "seed": torch.tensor(int(state.generator.random_raw()) % MAX_SEED),
            "told": state.fitness[:0],
            "checks": state.fitness[:0],
        }

    def run_optimizer(self, objective: Callable[[Any], Any], positions: np.ndarray, seed: int) -> None:
        """Run the optimizer once, until it stops by itself.

        Args:
            objective: Returns the fitness of a position, or of each row of a matrix of positions.
            positions: ``[population, dimensions]`` initial positions, of which the first is the best so far.
            seed: Seed of this run.
        """
        available_arguments = {
            "fun": objective,
            "func": objective,
            "x0": positions[0].copy(),
            "bounds": [(-1.0, 1.0)] * positions.shape[1],
            "positions": positions.copy(),
            "population": len(positions),
            "seed": seed,
            "rng": seed,
        }
        arguments = {name: available_arguments[name] for name in self._get_argument_names()}
        result = self.optimizer(**arguments | self.options)
        while hasattr(result, "ask") and not (hasattr(result, "stop") and result.stop()):
            candidates = result.ask()
            result.tell(candidates, np.asarray(objective(candidates)).tolist())

    def _get_argument_names(self) -> list[str]:
        """Return the names of the standard arguments that the optimizer declares."""
        parameters = inspect.signature(self.optimizer).parameters
        seed_name = "rng" if "rng" in parameters else "seed"
        names = ["fun", "func", "x0", "bounds", "positions", "population", seed_name]
        return [name for name in names if name in parameters]

    def _start_thread(self, state: State) -> np.ndarray:
        """Start the optimizer, replay any stored history, and return the next positions that it requests."""
        memory = state.memory
        thread = _OptimizerThread(self, memory["first"].numpy(force=True), int(memory["seed"]))
        state.transient = thread
        fitness_history = memory["told"].numpy(force=True)
        positions = thread.receive_positions()
        start = 0
        for checksum in memory["checks"].tolist():
            if _compute_checksum(positions) != checksum:
                raise InputError(
                    "Cannot resume the search: the external optimizer is not deterministic for a fixed seed."
                )
            stop = start + len(positions)
            positions = thread.send_fitness(fitness_history[start:stop])
            start = stop
        return positions


class _SearchStopped(BaseException):
    """Unwinds the optimizer after the search. As a ``BaseException``, it passes ``except Exception``."""


class _OptimizerThread:
    """A handle to a running optimizer. The thread stops when the handle is garbage-collected."""

    def __init__(self, swarm: ExternalOptimizer, positions: np.ndarray, seed: int) -> None:
        self._requests: SimpleQueue[np.ndarray | BaseException] = SimpleQueue()
        self._responses: SimpleQueue[np.ndarray | None] = SimpleQueue()
        arguments = (swarm, positions.astype(float), seed, self._requests, self._responses)
        threading.Thread(target=_run_until_stopped, args=arguments, daemon=True).start()
        weakref.finalize(self, self._responses.put, None)

    def receive_positions(self) -> np.ndarray:
        """Wait for the next positions to evaluate, or raise the optimizer's exception."""
        request = self._requests.get()
        if isinstance(request, BaseException):
            raise request
        return request

    def send_fitness(self, fitness: np.ndarray) -> np.ndarray:
        """Send the fitness of the previous positions, and return the next positions."""
        self._responses.put(fitness.copy())
        return self.receive_positions()


def _run_until_stopped(
    swarm: ExternalOptimizer,
    positions: np.ndarray,
    seed: int,
    requests: SimpleQueue[np.ndarray | BaseException],
    responses: SimpleQueue[np.ndarray | None],
) -> None:
    """Restart the optimizer from the best position whenever it ends, until a response is None."""
    dimension_count = positions.shape[1]
    best_fitness = np.inf
    call_count = 0

    def compute_objective(x: Any) -> Any:
        nonlocal best_fitness, call_count
        candidates = np.array(x, dtype=float, ndmin=2)
        call_count += 1
        if candidates.ndim != 2 or candidates.shape[1] != dimension_count or not len(candidates):
            raise InputError(
                f"fun takes an array of shape [{dimension_count}] or [candidates, {dimension_count}]; "
                f"got {list(candidates.shape)}."
            )
        requests.put(candidates)
        fitness = responses.get()
        if fitness is None:
            raise _SearchStopped
        if fitness.min() < best_fitness:
            best_fitness = fitness.min()
            positions[0] = candidates[fitness.argmin()].clip(-1, 1)
        return fitness if np.ndim(x) > 1 else float(fitness[0])

    try:
        for run_index in itertools.count():
            previous_call_count = call_count
            swarm.run_optimizer(compute_objective, positions, (seed + run_index) % MAX_SEED + 1)
            if call_count == previous_call_count:
                raise InputError(
                    "The external optimizer neither called fun nor returned an object with ask and tell."
                )
    except BaseException as error:
        requests.put(error)


def _compute_checksum(positions: np.ndarray) -> float:
    return float(np.nansum(positions))
