"""Run by ``test_process_state.py`` in a new interpreter. Prints each scenario's changed state as JSON."""

import gc
import json
import os
import random
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import torch
from threadpoolctl import threadpool_info

from elmtorch import ELM, Recipe
from elmtorch.rows import Rows
from elmtorch.training import fit
from elmtorch.utils.parallel import limit_intraop_threads, map_in_threads

FEATURES = torch.randn(80, 4)
LABELS = (FEATURES[:, 0] > 0).long()


def get_thread_counts():
    parallel_info = torch.__config__.parallel_info()
    mkl_lines = [line for line in parallel_info.splitlines() if "mkl_get_max" in line]
    counts = {f"mkl {index}": int(line.split(":")[1]) for index, line in enumerate(mkl_lines)}
    counts["torch"] = torch.get_num_threads()
    return counts | {library["filepath"]: library["num_threads"] for library in threadpool_info()}


def is_import_time_filter(entry):
    """SciPy and SymPy, which a first fit imports, register filters for their own warnings."""
    return any(marker in repr(entry) for marker in ("scipy.", "sympy.", "the matrix subclass"))


def get_process_state():
    return get_thread_counts() | {
        "environment": dict(os.environ),
        "warning filters": [entry for entry in warnings.filters if not is_import_time_filter(entry)],
        "python generator": random.getstate(),
        "numpy generator": repr(np.random.get_state()[1:]),
        "numpy errors": np.geterr(),
        "torch generator": torch.get_rng_state().tolist(),
        "gc": (gc.isenabled(), gc.get_threshold()),
        "import path": list(sys.path),
    }


def run_fits():
    ELM(4, 2, generator=torch.Generator()).fit(FEATURES, LABELS)
    fit(Recipe(), Rows(FEATURES, LABELS))
    fit(Recipe(swarm="ssa", population=6, iterations=2), Rows(FEATURES, LABELS))


def run_failing_fit():
    with suppress(ZeroDivisionError):
        map_in_threads(lambda divisor: 1 / divisor, [1, 0, 1, 0])


def run_overlapping_fits():
    """The thread that enters first also exits first, and stays alive."""
    barrier = threading.Barrier(2, timeout=30)

    def run_second_fit():
        with limit_intraop_threads():
            barrier.wait()
            barrier.wait()
            run_fits()
            return get_thread_counts()

    with ThreadPoolExecutor(1) as executor:
        with limit_intraop_threads():
            future = executor.submit(run_second_fit)
            barrier.wait()
        barrier.wait()
        assert set(future.result().values()) == {1}


def run_in_pool_threads():
    barrier = threading.Barrier(torch.get_num_threads(), timeout=30)

    def read_counts(_):
        barrier.wait()
        return get_thread_counts()

    for counts in map_in_threads(read_counts, range(barrier.parties)):
        assert counts["torch"] == counts.get("mkl 0", 1) == 1, counts


def invert_batch():
    matrices = torch.randn(4, 300, 300, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    assert (torch.linalg.inv(matrices) @ matrices - torch.eye(300)).abs().max() < 1e-6


if __name__ == "__main__":
    changes = {}
    for scenario in run_fits, run_failing_fit, run_overlapping_fits, run_in_pool_threads, invert_batch:
        before = get_process_state()
        scenario()
        after = get_process_state()
        changes[scenario.__name__] = [name for name in before if before[name] != after[name]]
    print(json.dumps(changes))
