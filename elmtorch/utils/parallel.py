"""Task parallelism on threads: each operation runs on one thread, and each thread processes whole items.

Callers divide their work into items without regard to the number of threads, so results do not depend on it.
"""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from time import perf_counter
from typing import Any

import numpy as np
import torch

from elmtorch.utils.process_state import limit_current_thread, limit_native_threads

MAX_THREADS = 32  # more threads only wait for the GIL
TRIAL_INTERVAL = 12  # in calls: how often AdaptiveThreadMap measures the mode that it estimates to be slower
MAX_SERIAL_SECONDS = 0.01  # beyond this duration of a call, the cost of waking threads is negligible
MAX_ESTIMATE_GROWTH = 1.1  # for each call: noise only adds time, so one slow call is weak evidence


class _ThreadState(threading.local):
    budget = 0


_thread_state = _ThreadState()


def get_thread_budget() -> int:
    """Return the number of threads that ``map_in_threads`` may use; 0 outside ``limit_intraop_threads``."""
    return _thread_state.budget


@contextmanager
def limit_intraop_threads(max_threads: int = MAX_THREADS) -> Iterator[None]:
    """Run each torch and NumPy operation on one thread, and give torch's thread count to ``map_in_threads``.

    NumPy's floating-point warnings are disabled too, because it replaces torch, which has none. A nested
    call changes nothing.

    Args:
        max_threads: The largest number of threads that ``map_in_threads`` may use.
    """
    if _thread_state.budget:
        yield
        return
    thread_count = torch.get_num_threads()
    with limit_native_threads(), np.errstate(all="ignore"):
        _thread_state.budget = min(thread_count, max_threads)
        try:
            yield
        finally:
            _thread_state.budget = 0


def map_in_threads[Item, Result](
    function: Callable[[Item], Result],
    items: Iterable[Item],
    device: torch.device | None = None,
    max_threads: int = MAX_THREADS,
) -> list[Result]:
    """Return ``[function(item) for item in items]``, computed by the calling thread and by pool threads.

    Args:
        function: It runs in the caller's autograd mode. If it raises, the remaining items are skipped.
        items: The arguments.
        device: The device on which ``function`` computes. Work on a GPU is not parallelized.
        max_threads: The largest number of threads to use, including the calling one.
    """
    items = list(items)
    with limit_intraop_threads():
        thread_count = min(_thread_state.budget, len(items), max_threads)
        if thread_count < 2 or (device is not None and device.type != "cpu"):
            return [function(item) for item in items]
        return _map_concurrently(function, items, thread_count)


class AdaptiveThreadMap:
    """A ``map`` for similar, repeated calls that uses threads only while they are measured to be faster.

    On a busy machine, waking a thread can take longer than a small item does.
    """

    def __init__(self) -> None:
        self._call_count = 0
        self._threaded_seconds = 0.0
        self._serial_seconds = 0.0

    def __call__[Item, Result](
        self, function: Callable[[Item], Result], items: Iterable[Item]
    ) -> list[Result]:
        """Return ``[function(item) for item in items]``.

        Args:
            function: As in ``map_in_threads``.
            items: The arguments.
        """
        self._call_count += 1
        use_threads = self._should_use_threads()
        start_time = perf_counter()
        results = map_in_threads(function, items, max_threads=MAX_THREADS if use_threads else 1)
        seconds = perf_counter() - start_time
        if use_threads:
            self._threaded_seconds = _update_estimate(self._threaded_seconds, seconds)
        else:
            self._serial_seconds = _update_estimate(self._serial_seconds, seconds)
        return results

    def _should_use_threads(self) -> bool:
        if self._threaded_seconds > MAX_SERIAL_SECONDS:
            return True
        are_threads_faster = self._threaded_seconds <= self._serial_seconds
        is_trial = self._call_count % TRIAL_INTERVAL == 0
        return not are_threads_faster if is_trial else are_threads_faster


def _update_estimate(estimated_seconds: float, measured_seconds: float) -> float:
    """Return the new estimate of a duration. An estimate of 0 means that there was no measurement yet."""
    if not estimated_seconds:
        return measured_seconds
    return min(measured_seconds, MAX_ESTIMATE_GROWTH * estimated_seconds)


def _map_concurrently[Item, Result](
    function: Callable[[Item], Result], items: list[Item], thread_count: int
) -> list[Result]:
    results: list[Any] = [None] * len(items)
    queue = deque(enumerate(items))
    is_inference_mode = torch.is_inference_mode_enabled()
    is_grad_enabled = torch.is_grad_enabled()

    def process_queue() -> None:
        try:
            while queue:
                try:
                    index, item = queue.popleft()
                except IndexError:  # another thread took the last item
                    break
                results[index] = function(item)
        finally:
            queue.clear()  # after an exception or Ctrl-C, this stops the other threads too

    def run_worker() -> None:
        with torch.inference_mode(is_inference_mode), torch.set_grad_enabled(is_grad_enabled):
            process_queue()

    futures = [_get_thread_pool().submit(run_worker) for _ in range(thread_count - 1)]
    previous_budget = _thread_state.budget
    _thread_state.budget = 1  # a nested call runs serially
    try:
        process_queue()
    finally:
        _thread_state.budget = previous_budget
        # Cancel the workers that have not started, and wait for the others.
        errors = [future.exception() for future in futures if not future.cancel()]
    for error in errors:
        if error is not None:
            raise error
    return results


@cache
def _get_thread_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(MAX_THREADS, thread_name_prefix="elmtorch", initializer=_initialize_worker)


def _initialize_worker() -> None:
    limit_current_thread()  # never restored: the thread belongs to the pool
    np.seterr(all="ignore")
    _thread_state.budget = 1


if hasattr(os, "register_at_fork"):  # not on Windows
    os.register_at_fork(after_in_child=_get_thread_pool.cache_clear)  # a forked child has none of the threads
