"""Temporary changes to process-wide state, restored even when calls overlap in threads or raise."""

import ctypes
import random
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache, lru_cache
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from threadpoolctl import LibController, OpenBLASController, ThreadpoolController


class _SharedOverrides:
    """Reference-counted overrides of process-wide settings. The last thread to exit restores them.

    Independent save and restore pairs do not work: a second thread would save the first one's override.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holder_count = 0
        self._applied_keys: set[str] = set()
        self._restore_stack = ExitStack()

    @contextmanager
    def hold(self, overrides: Mapping[str, AbstractContextManager]) -> Iterator[None]:
        """Enter each context manager in ``overrides`` unless one with the same key is active."""
        with self._lock:
            self._holder_count += 1
        try:
            with self._lock:
                for key in overrides.keys() - self._applied_keys:
                    self._restore_stack.enter_context(overrides[key])
                    self._applied_keys.add(key)
            yield
        finally:
            with self._lock:
                self._holder_count -= 1
                if not self._holder_count:
                    self._applied_keys.clear()
                    self._restore_stack.close()


_thread_pool_overrides = _SharedOverrides()
_warning_overrides = _SharedOverrides()
_import_path_overrides = _SharedOverrides()
_random_state_lock = threading.RLock()


@contextmanager
def limit_native_threads() -> Iterator[None]:
    """Limit every loaded OpenMP and BLAS library, including torch's, to one thread."""
    shared_limits = {
        library.filepath: _limit_library(library)
        for library in _list_libraries()
        if not _has_thread_local_limit(library)
    }
    with _thread_pool_overrides.hold(shared_limits), limit_current_thread():
        yield


def limit_current_thread() -> ExitStack:
    """Set every thread-local limit to one thread, and return the stack that restores them.

    ``torch.set_num_threads`` is not used. It also disables MKL's dynamic threading, after which batched LU
    factorization fails for the rest of the process (pytorch issues 141358 and 142815).
    """
    torch.get_num_threads()  # torch initializes a thread on first use, which would overwrite the limits
    restore_stack = ExitStack()
    libraries = list(filter(_has_thread_local_limit, _list_libraries()))
    # Read every count first: a BLAS library may report the limit of its OpenMP runtime.
    for library in libraries:
        restore_stack.callback(library.set_num_threads, library.get_num_threads())
    for library in libraries:
        library.set_num_threads(1)
    if set_mkl_threads := _find_mkl_setter():
        previous_count = set_mkl_threads(1)
        restore_stack.callback(set_mkl_threads, previous_count)
    return restore_stack


@contextmanager
def catch_warnings(**options: Any) -> Iterator[Any]:
    """Enter ``warnings.catch_warnings(**options)``, and restore the filters even if threads overlap.

    Args:
        options: The keyword arguments of ``warnings.catch_warnings``, such as ``record=True``.
    """
    is_thread_local = sys.flags.context_aware_warnings
    overrides = {} if is_thread_local else {"filters": warnings.catch_warnings()}
    with _warning_overrides.hold(overrides), warnings.catch_warnings(**options) as records:
        yield records


@contextmanager
def preserve_random_state() -> Iterator[None]:
    """Restore torch's global CPU generator on exit. Threads enter one at a time, as they share it."""
    with _random_state_lock, torch.random.fork_rng(devices=[]):
        yield


@cache
def import_preserving_random_state(module_name: str) -> ModuleType:
    """Import a module, and restore the state of ``random``.

    Importing ``rich``, as scikit-learn does, draws from that generator, which a fit must leave unchanged.

    Args:
        module_name: The module to import.
    """
    with _random_state_lock:
        state = random.getstate()
        try:
            return import_module(module_name)
        finally:
            random.setstate(state)


@contextmanager
def search_working_directory() -> Iterator[None]:
    """Append the working directory to ``sys.path`` until exit."""
    directory = str(Path.cwd())
    with _import_path_overrides.hold({directory: _append_import_path(directory)}):
        yield


@contextmanager
def _append_import_path(directory: str) -> Iterator[None]:
    with ExitStack() as restore_stack:
        if directory not in sys.path:
            sys.path.append(directory)
            restore_stack.callback(sys.path.remove, directory)
        yield


def _list_libraries() -> list[LibController]:
    """Return the loaded OpenMP and BLAS libraries. They are scanned again only after an import."""
    return _scan_libraries(module_count=len(sys.modules))


@lru_cache(maxsize=1)
def _scan_libraries(module_count: int) -> list[LibController]:
    return ThreadpoolController().lib_controllers


def _has_thread_local_limit(library: LibController) -> bool:
    uses_openmp = "openmp" in (library.user_api, getattr(library, "threading_layer", None))
    return uses_openmp or library.internal_api == "mkl"


@contextmanager
def _limit_library(library: LibController) -> Iterator[None]:
    previous_count = library.get_num_threads()
    _set_shared_limit(library, 1)
    try:
        yield
    finally:
        _set_shared_limit(library, previous_count)


def _set_shared_limit(library: LibController, thread_count: int) -> None:
    library.set_num_threads(thread_count)
    # Otherwise threadpoolctl ignores later calls from other threads, one of which may restore the limit.
    OpenBLASController.clear_controlling_thread()


@cache
def _find_mkl_setter() -> Callable[[int], int] | None:
    """Return the thread-local setter of the MKL inside torch, which threadpoolctl does not detect."""
    return getattr(ctypes.CDLL(torch._C.__file__), "MKL_Set_Num_Threads_Local", None)
