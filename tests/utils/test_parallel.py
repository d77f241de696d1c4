import threading

import numpy as np
import pytest
import torch
from threadpoolctl import threadpool_info, threadpool_limits

from elmtorch.rows import Rows
from elmtorch.training import Recipe, fit
from elmtorch.utils.parallel import AdaptiveThreadMap, limit_intraop_threads, map_in_threads


def set_thread_count(thread_count):
    torch.get_num_threads()  # torch initializes its pool on first use, which would overwrite the limit
    return threadpool_limits(thread_count)


def test_map_in_threads_runs_concurrently_and_preserves_order():
    barrier = threading.Barrier(3, timeout=30)

    def get_worker_state(item):
        barrier.wait()
        return item, torch.get_num_threads(), torch.is_grad_enabled()

    with set_thread_count(3), torch.no_grad():
        expected_pools = threadpool_info()
        assert map_in_threads(get_worker_state, range(6)) == [(item, 1, False) for item in range(6)]
        assert threadpool_info() == expected_pools


@pytest.mark.parametrize("failing_item", [0, 1])
def test_map_in_threads_propagates_exception_from_any_thread(failing_item):
    barrier = threading.Barrier(2, timeout=30)

    def compute_reciprocal(item):
        barrier.wait()
        return 1 / (item - failing_item)

    with set_thread_count(2), pytest.raises(ZeroDivisionError):
        map_in_threads(compute_reciprocal, [0, 1])


def test_adaptive_map_gives_same_results_in_both_modes():
    adaptive_map = AdaptiveThreadMap()
    with set_thread_count(2), limit_intraop_threads():
        for _ in range(30):
            assert adaptive_map(abs, [-1, 2, -3]) == [1, 2, 3]


@pytest.mark.parametrize(
    ("row_count", "settings"),
    [
        (300, {}),
        (300, {"swarm": "pso", "ridge": 0.0, "fitness": "mse", "validation": "train", "iterations": 15}),
        (20_000, {"ridge": 0.0, "hidden": 30}),
    ],
)
def test_fit_is_bitwise_identical_for_any_thread_count(row_count, settings):
    x = torch.tensor(np.random.default_rng(0).normal(size=(row_count, 12)))
    labels = (x[:, 0] > x[:, 1] ** 2).long()
    predictions = []
    for thread_count in 1, 3:
        with set_thread_count(thread_count):
            model = fit(Recipe(**settings), Rows(x, labels))
        predictions.append(model(x[:50]))
    assert torch.equal(*predictions)
