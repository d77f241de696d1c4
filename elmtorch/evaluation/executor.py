"""Execution of fold jobs: in this process, in local workers or on a Dask cluster."""

import math
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import BrokenExecutor
from copy import copy
from functools import partial
from itertools import chain, zip_longest
from statistics import fmean

import joblib

from elmtorch.evaluation.config import ExecutorConfig
from elmtorch.evaluation.fold_runner import (
    FoldFailure,
    FoldJob,
    WorkerDataset,
    compute_batch_size,
    run_fold_jobs,
)
from elmtorch.evaluation.model_specs import ModelSpec
from elmtorch.evaluation.records import FoldResult
from elmtorch.evaluation.worker_pool import run_tasks
from elmtorch.splits import Split
from elmtorch.utils.errors import InputError
from elmtorch.utils.imports import import_optional_dependency
from elmtorch.utils.process_state import catch_warnings

# A worker takes seconds to import torch. With jobs=None, workers start only if either limit is exceeded.
MAX_SERIAL_REMAINING_SECONDS = 5
MAX_SERIAL_FEATURE_CELLS = 1_000_000
MIN_MEASURED_SECONDS = 1  # a shorter run does not predict the remaining time
ASSUMED_JOB_SECONDS = 0.06  # until then; few models fit faster

type JobBatch = Sequence[FoldJob]  # jobs of one model on one data set
type JobResults = Generator[dict[str, FoldResult | FoldFailure]]


def execute_jobs(
    job_lists: Sequence[Sequence[FoldJob]], config: ExecutorConfig, is_pending: Callable[[FoldJob], bool]
) -> JobResults:
    """Run jobs in batches, and yield the results of each batch by key, in the order of completion.

    Args:
        job_lists: The jobs of each model on each data set.
        config: Where to run them.
        is_pending: Returns whether a job is still needed. One that is not may be skipped.
    """

    def select_pending(batches: Iterable[JobBatch | None]) -> Iterator[JobBatch]:
        return filter(None, (list(filter(is_pending, batch)) for batch in batches if batch))

    # Interleaving the models shows a failure early, and makes the rate so far predict the remaining time.
    queue = deque(select_pending(chain.from_iterable(zip_longest(*map(_split_into_batches, job_lists)))))
    if config.dask is not None and queue:
        yield from _execute_on_dask(queue, config.dask)
        return
    max_worker_count = _get_max_worker_count(config)
    durations: list[float] = []
    while queue:
        worker_count = min(max_worker_count, len(queue))
        if worker_count > 1 and (config.jobs is not None or _should_start_workers(queue, durations)):
            yield from _execute_in_processes(select_pending(queue), worker_count, config.jobs is None)
            return
        for batch in select_pending([queue.popleft()]):
            results = run_fold_jobs(*_get_arguments(batch))
            folds = [result for result in results.values() if isinstance(result, FoldResult)]
            durations += [sum(fold.seconds.values()) for fold in folds]
            yield results


def _split_into_batches(jobs: Sequence[FoldJob]) -> list[JobBatch]:
    """Divide one model's folds into batches of similar size. The external fit is alone, as in ``fit``."""
    fold_jobs = [job for job in jobs if job.split is not None]
    model = jobs[0].model
    max_size = 1 if model.grid else compute_batch_size(jobs[0].dataset, model.learner)
    batch_count = math.ceil(len(fold_jobs) / max_size)
    batches: list[JobBatch] = [fold_jobs[index::batch_count] for index in range(batch_count)]
    return batches + [[job] for job in jobs if job.split is None]


def _get_arguments(batch: JobBatch) -> tuple[list[str], WorkerDataset, ModelSpec, list[Split | None]]:
    return [job.key for job in batch], batch[0].dataset, batch[0].model, [job.split for job in batch]


def _get_max_worker_count(config: ExecutorConfig) -> int:
    default_count = -1 if config.device == "cpu" else 1
    # It is 1 in a process that cannot have children.
    return joblib.effective_n_jobs(default_count if config.jobs is None else config.jobs)


def _should_start_workers(queue: deque[JobBatch], durations: list[float]) -> bool:
    """Return whether ``queue`` outweighs worker startup, given the ``durations`` of the jobs so far."""
    if queue[0][0].dataset.samples.features.numel() > MAX_SERIAL_FEATURE_CELLS:
        return True
    job_seconds = fmean(durations) if sum(durations) > MIN_MEASURED_SECONDS else ASSUMED_JOB_SECONDS
    return job_seconds * sum(map(len, queue)) > MAX_SERIAL_REMAINING_SECONDS


def _execute_in_processes(
    batches: Iterator[JobBatch], process_count: int, includes_caller: bool
) -> JobResults:
    tasks = (partial(run_fold_jobs, *_get_arguments(batch)) for batch in batches)
    try:
        yield from run_tasks(
            tasks, run_fold_jobs.__module__, process_count - includes_caller, includes_caller
        )
    except BrokenExecutor as error:
        raise InputError(
            f"A worker process died, perhaps because memory ran out. Set jobs below {process_count}."
        ) from error


def _execute_on_dask(batches: Sequence[JobBatch], address: str) -> JobResults:
    distributed = import_optional_dependency("distributed", "dask")
    try:
        client = distributed.Client(address, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"Could not reach a Dask scheduler at {address}: {error}") from None
    with client:
        # Scattered data is lost with its worker, but the scheduler resends data that is part of the graph.
        with catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            datasets = {batch[0].dataset for batch in batches}
            dataset_futures = {dataset: client.submit(copy, dataset, pure=False) for dataset in datasets}
        keys_by_future = {}
        for keys, dataset, model, splits in map(_get_arguments, batches):
            future = client.submit(run_fold_jobs, keys, dataset_futures[dataset], model, splits, pure=False)
            keys_by_future[future] = keys
        for future in distributed.as_completed(keys_by_future, loop=client.loop):
            try:
                yield future.result()
            except distributed.KilledWorker:
                message = "Every worker that ran this fold died, perhaps because memory ran out."
                yield dict.fromkeys(keys_by_future[future], FoldFailure(message))
            except distributed.CancelledError:
                raise InputError(f"Lost the connection to the Dask cluster at {address}.") from None
