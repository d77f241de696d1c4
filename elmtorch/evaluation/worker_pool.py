"""Local worker processes, which can share a queue of tasks with this process."""

import atexit
import os
import threading
import warnings
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import BrokenExecutor, Future
from functools import lru_cache
from importlib import import_module
from queue import SimpleQueue

from joblib.externals.loky import ProcessPoolExecutor

from elmtorch.utils.parallel import limit_intraop_threads
from elmtorch.utils.process_lifetime import initialize_worker
from elmtorch.utils.process_state import catch_warnings

IDLE_TIMEOUT_SECONDS = 300  # until then, another study reuses the workers and their imports
THREAD_COUNT_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "LOKY_MAX_CPU_COUNT",
)


def run_tasks[Result](
    tasks: Iterator[Callable[[], Result]], module_name: str, worker_count: int, includes_caller: bool
) -> Generator[Result]:
    """Call each task on one thread, and yield the results in the order of completion.

    Args:
        tasks: Picklable functions. The next one is taken only when a process is ready to run it.
        module_name: The module that a worker imports before it takes a task.
        worker_count: The number of worker processes.
        includes_caller: Whether the calling thread runs tasks too, instead of waiting for the workers.

    Raises:
        BrokenExecutor: If a worker dies.
    """
    try:
        _get_pool(worker_count).submit(int)
    except BrokenExecutor:  # a worker was killed since the previous run
        _get_pool.cache_clear()
    pool = _get_pool(worker_count)
    dispatcher = _Dispatcher(tasks, pool)
    try:
        with catch_warnings():
            # loky warns when it replaces a worker whose memory has grown, although no task is lost.
            warnings.filterwarnings("ignore", category=UserWarning, module=r"joblib\.externals\.loky")
            for _ in range(worker_count):
                pool.submit(import_module, module_name).add_done_callback(dispatcher.submit_next_task)
            yield from dispatcher.collect_results(includes_caller)
    except BaseException:
        _get_pool.cache_clear()
        pool.shutdown(kill_workers=True)
        raise


class _Dispatcher[Result]:
    """Gives a worker its next task as soon as it is idle, even while the calling thread is busy."""

    def __init__(self, tasks: Iterator[Callable[[], Result]], pool: ProcessPoolExecutor) -> None:
        self._tasks = tasks
        self._pool = pool
        self._lock = threading.Lock()
        self._taken_count = 0
        self._is_exhausted = False
        # None only wakes the calling thread, when the tasks are exhausted.
        self._completions: SimpleQueue[Future[Result] | BaseException | None] = SimpleQueue()

    def submit_next_task(self, previous: Future) -> None:
        """Submit a task after ``previous`` has ended. The pool's own thread calls this."""
        try:
            previous.result()
            if task := self._take_task():
                future = self._pool.submit(task)
                future.add_done_callback(self._completions.put)
                future.add_done_callback(self.submit_next_task)
        except BaseException as error:  # the calling thread raises it
            self._completions.put(error)

    def collect_results(self, includes_caller: bool) -> Iterator[Result]:
        """Yield the result of every task, running tasks in between if ``includes_caller``."""
        result_count = 0
        while not self._is_exhausted or result_count < self._taken_count:
            if includes_caller and self._completions.empty() and (task := self._take_task()):
                with limit_intraop_threads(max_threads=1):
                    result = task()
            elif (completion := self._completions.get()) is None:
                continue
            elif isinstance(completion, BaseException):
                raise completion
            else:
                result = completion.result()
            result_count += 1
            yield result

    def _take_task(self) -> Callable[[], Result] | None:
        with self._lock:
            task = next(self._tasks, None)
            if task is not None:
                self._taken_count += 1
            elif not self._is_exhausted:
                self._is_exhausted = True
                self._completions.put(None)
            return task


@lru_cache(maxsize=1)
def _get_pool(worker_count: int) -> ProcessPoolExecutor:
    environment = dict.fromkeys(THREAD_COUNT_VARIABLES, "1")
    return ProcessPoolExecutor(
        worker_count, timeout=IDLE_TIMEOUT_SECONDS, initializer=initialize_worker, env=environment
    )


atexit.register(_get_pool.cache_clear)  # releases the pool's semaphores, even if the teardown is skipped
if hasattr(os, "register_at_fork"):  # not on Windows
    os.register_at_fork(after_in_child=_get_pool.cache_clear)  # the workers belong to the parent
