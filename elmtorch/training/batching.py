"""Stepping of many independent strategies in batches, whose problems share each tensor operation."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from time import perf_counter

from elmtorch.training.strategies.base import TrainingStrategy

# Numbers of values that one step of a batch computes.
MAX_CPU_BATCH_VALUE_COUNT = 1_500_000  # with more, the cache misses cost more than the calls that are saved
MAX_GPU_BATCH_VALUE_COUNT = 2**27  # 1 GiB in float64


@dataclass(eq=False)
class StrategyRun:
    """A strategy and the record of its steps.

    Attributes:
        strategy: The strategy.
        history: The fitness or loss after each step.
        seconds: Time spent by ``advance_runs``. The problems of a batch share its time equally.
    """

    strategy: TrainingStrategy
    history: list[float] = field(default_factory=list)
    seconds: float = 0.0


def advance_runs(runs: Sequence[StrategyRun], step_count: int | None = None) -> None:
    """Step each strategy until it reaches its minimum, its ``max_steps`` or ``step_count``.

    Up to rounding, a result does not depend on the other runs.

    Args:
        runs: The runs, which are updated in place.
        step_count: Maximum length of each history.
    """

    def count_remaining_steps(run: StrategyRun) -> int:
        max_steps = run.strategy.max_steps
        return (max_steps if step_count is None else min(step_count, max_steps)) - len(run.history)

    # A batch stops when one of its searches ends, and the others are then batched again.
    while runs := [run for run in runs if count_remaining_steps(run) > 0 and not run.strategy.is_at_minimum]:
        for batch in _partition_runs(runs):
            start_time = perf_counter()
            strategies = [run.strategy for run in batch]
            losses = type(strategies[0]).step_batch(strategies, count_remaining_steps(batch[0]))
            histories = losses.reshape(len(losses), len(batch)).T.tolist()
            seconds = (perf_counter() - start_time) / len(batch)
            for run, history in zip(batch, histories, strict=True):
                run.history += history
                run.seconds += seconds


def _partition_runs(runs: Sequence[StrategyRun]) -> Iterator[list[StrategyRun]]:
    """Yield batches of compatible runs. Runs of similar size share a batch, which minimizes the padding."""
    runs_by_key: dict[Hashable, list[StrategyRun]] = defaultdict(list)
    for run in runs:
        key = run.strategy.batch_key
        if key is None:
            yield [run]
        else:
            runs_by_key[type(run.strategy), run.strategy.max_steps, len(run.history), key].append(run)
    for compatible_runs in runs_by_key.values():
        compatible_runs.sort(key=lambda run: run.strategy.step_value_count, reverse=True)
        while compatible_runs:
            largest = compatible_runs[0].strategy
            max_value_count = MAX_CPU_BATCH_VALUE_COUNT if largest.is_on_cpu else MAX_GPU_BATCH_VALUE_COUNT
            batch_size = max(max_value_count // largest.step_value_count, 1)
            yield compatible_runs[:batch_size]
            del compatible_runs[:batch_size]
