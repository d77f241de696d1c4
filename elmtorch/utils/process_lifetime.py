"""A fast start and exit for the processes that elmtorch owns: its program and its workers."""

import atexit
import gc
import io
import os
import signal
import site
import sys
import threading
import time
from contextlib import suppress

GC_ALLOCATION_THRESHOLD = 500_000  # importing torch allocates many objects and frees almost none
_BUFFERED_FILE_TYPES = {io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom}


def defer_garbage_collection() -> None:
    """Make the cyclic garbage collector run rarely. Call this before importing torch."""
    gc.set_threshold(GC_ALLOCATION_THRESHOLD)


def initialize_worker() -> None:
    """Make this worker exit when its parent dies, so that a killed study releases its cores and memory."""
    defer_garbage_collection()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # on Ctrl-C, the parent kills the workers that are busy
    atexit.register(skip_module_teardown, 0)  # the parent waits for the exit

    def exit_when_orphaned(parent_pid: int) -> None:
        while os.getppid() == parent_pid:
            time.sleep(1)
        os._exit(1)

    threading.Thread(target=exit_when_orphaned, args=[os.getppid()], daemon=True).start()


def skip_module_teardown(status: int) -> None:
    """Flush every open file and end the process, unless a user's module may depend on its finalizers.

    With torch imported, the teardown of the modules takes half as long as a prediction. ``gc.freeze`` would
    skip most of it too, but extension modules then print reports of leaked objects.

    Args:
        status: The exit status.
    """
    if _has_user_module():
        return
    for file in gc.get_objects():
        if type(file) in _BUFFERED_FILE_TYPES:
            with suppress(ValueError):  # it is closed or detached
                file.flush()
    os._exit(status)


def _has_user_module() -> bool:
    """Return whether a module was imported from outside elmtorch and the Python environment."""
    prefixes = tuple(directory + os.sep for directory in (sys.prefix, sys.base_prefix, site.getuserbase()))
    specs = (getattr(module, "__spec__", None) for module in list(sys.modules.values()))
    return any(
        spec.name.partition(".")[0] != "elmtorch" and not spec.origin.startswith(prefixes)
        for spec in specs
        if spec and spec.has_location
    )
