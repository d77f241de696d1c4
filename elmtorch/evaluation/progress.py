"""Display of the number of finished folds and the remaining time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from math import inf
from time import monotonic

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

LOG_INTERVAL_SECONDS = 30  # keeps the log of a long study short


@contextmanager
def show_progress(total_count: int, cached_count: int, is_enabled: bool) -> Iterator[Callable[[int], None]]:
    """Show a progress bar on stderr or, if stderr is not a terminal, print a line at intervals.

    Args:
        total_count: The number of folds in the study.
        cached_count: The number of folds that an earlier run finished.
        is_enabled: Whether to show anything.

    Yields:
        A function to call with the number of folds that have just finished.
    """
    console = Console(stderr=True, quiet=not is_enabled, highlight=False)
    if cached_count:
        console.print(f"Resuming: {cached_count} of {total_count} folds are already done.")
    shows_bar = is_enabled and (console.is_terminal or console.is_jupyter)
    progress = Progress(
        "Folds",
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        "left",
        console=console,
        transient=True,
        disable=not shows_bar,
        speed_estimate_period=inf,  # fast and slow models alternate, so average over the whole run
    )
    task_id = progress.add_task("", total=total_count, completed=cached_count)
    last_log_time = monotonic()

    def advance_progress(fold_count: int) -> None:
        nonlocal last_log_time
        progress.advance(task_id, fold_count)
        (task,) = progress.tasks
        if not shows_bar and task.time_remaining and monotonic() - last_log_time >= LOG_INTERVAL_SECONDS:
            last_log_time = monotonic()
            remaining_time = timedelta(seconds=task.time_remaining)
            console.print(f"Folds: {task.completed}/{total_count}, {remaining_time} left")

    with progress:
        yield advance_progress
