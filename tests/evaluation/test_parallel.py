"""Studies in local workers and on a Dask cluster."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import BrokenExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import count, takewhile

import numpy as np
import pytest
import torch
from sklearn.ensemble import RandomForestClassifier
from sklearn.naive_bayes import GaussianNB
from threadpoolctl import threadpool_info

from elmtorch.evaluation import evaluate, executor
from elmtorch.evaluation.fold_cache import FoldCache
from elmtorch.evaluation.worker_pool import _get_pool, run_tasks

MODELS = {
    "swarm": {"swarm": "ssa", "population": 10, "iterations": 20, "pca": 0.9},
    "descent": {"network": "bpnn", "epochs": 20},
    "forest": RandomForestClassifier(5),
}
STUDY_OPTIONS = {"models": MODELS, "baselines": False, "folds": 3, "repeats": 2}


@pytest.fixture(scope="module")
def serial_results(make_samples):
    (results,) = evaluate(make_samples(), jobs=1, **STUDY_OPTIONS)
    return results


def assert_same_folds(actual, expected):
    for name in MODELS:
        for fold, expected_fold in zip(actual.models[name].folds, expected.models[name].folds, strict=True):
            np.testing.assert_equal(vars(fold) | {"seconds": 0}, vars(expected_fold) | {"seconds": 0})


@contextmanager
def start_dask_worker(scheduler_address, name, directory):
    directory.mkdir()
    flags = f"--name {name} --nthreads 1 --no-nanny --no-dashboard --host 127.0.0.1 --local-directory ."
    command = [sys.executable, "-m", "distributed.cli.dask_worker", scheduler_address, *flags.split()]
    with subprocess.Popen(command, cwd=directory, stderr=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            process.kill()


def test_workers_match_serial_results_with_one_thread_each(make_samples, serial_results):
    parent_pid = os.getpid()

    class WorkerProbe(GaussianNB):
        def fit(self, X, y):
            assert os.getpid() != parent_pid
            assert torch.get_num_threads() == 1
            assert all(pool["num_threads"] == 1 for pool in threadpool_info())
            assert {"torchmetrics", "torchvision", "matplotlib", "pytorch_lightning"}.isdisjoint(sys.modules)
            return super().fit(X, y)

    options = STUDY_OPTIONS | {"models": MODELS | {"probe": WorkerProbe()}}
    (results,) = evaluate(make_samples(), jobs=2, **options)
    assert not results.failures
    assert_same_folds(results, serial_results)


def test_study_shared_with_a_worker_matches_serial_results(make_samples, serial_results, monkeypatch):
    monkeypatch.setattr(executor, "MAX_SERIAL_REMAINING_SECONDS", 0)
    monkeypatch.setattr("joblib.effective_n_jobs", lambda _: 3)  # reuses the two workers of the test above
    (results,) = evaluate(make_samples(), **STUDY_OPTIONS)
    assert_same_folds(results, serial_results)


def test_caller_and_workers_run_each_task_once():
    def report_process(index):
        time.sleep(0.01)
        return index, os.getpid()

    process_ids = set()
    task_counter = count()
    # Tasks continue until a worker has taken one, however long its start takes.
    indices = takewhile(lambda _: len(process_ids) < 2, task_counter)
    finished_indices = []
    for index, process_id in run_tasks((partial(report_process, index) for index in indices), "os", 2, True):
        finished_indices.append(index)
        process_ids.add(process_id)
    assert os.getpid() in process_ids
    assert sorted(finished_indices) == list(range(next(task_counter) - 1))


def test_dead_worker_raises_and_is_replaced():
    with pytest.raises(BrokenExecutor):
        list(run_tasks(iter([partial(os._exit, 1), int]), "os", 1, False))
    assert list(run_tasks(iter([int, int]), "os", 1, False)) == [0, 0]


def test_worker_killed_between_runs_is_replaced():
    (worker_id,) = run_tasks(iter([os.getpid]), "os", 1, False)
    os.kill(worker_id, signal.SIGTERM)
    with pytest.raises(BrokenExecutor):
        while True:  # until the pool has noticed
            _get_pool(1).submit(int).result()
    assert list(run_tasks(iter([int]), "os", 1, False)) == [0]


def test_interrupted_run_kills_its_workers():
    results = run_tasks(iter([os.getpid, partial(time.sleep, 600)]), "os", 1, False)
    worker_id = next(results)
    results.close()
    with pytest.raises(ProcessLookupError):
        os.kill(worker_id, 0)


def test_small_study_starts_no_worker_and_restores_the_thread_count(make_samples, monkeypatch):
    monkeypatch.setattr(executor, "run_tasks", pytest.fail)
    original_thread_count = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        evaluate(make_samples(), models=[GaussianNB()], baselines=False, folds=2, repeats=1)
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(original_thread_count)


@pytest.mark.usefixtures("skip_report")
@pytest.mark.slow
def test_dask_with_a_killed_worker_matches_serial_results(
    make_samples, serial_results, tmp_path, monkeypatch
):
    distributed = pytest.importorskip("distributed")
    monkeypatch.chdir(tmp_path)
    with ExitStack() as stack:
        cluster = distributed.LocalCluster(
            n_workers=0,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
        )
        scheduler_address = stack.enter_context(cluster).scheduler_address
        client = stack.enter_context(distributed.Client(scheduler_address, set_as_default=False))
        processes = {
            name: stack.enter_context(start_dask_worker(scheduler_address, name, tmp_path / name))
            for name in ("a", "b")
        }
        client.wait_for_workers(2, timeout=120)
        killed_names = []
        save_fold = FoldCache.save

        def save_fold_and_kill_one_worker(cache, key, fold):
            save_fold(cache, key, fold)
            if not killed_names:
                busy_address = next(address for address, tasks in client.processing().items() if tasks)
                name = client.scheduler_info()["workers"][busy_address]["name"]
                processes[name].kill()
                killed_names.append(name)

        monkeypatch.setattr(FoldCache, "save", save_fold_and_kill_one_worker)
        (results,) = evaluate(make_samples(), dask=scheduler_address, out="out", **STUDY_OPTIONS)

    assert killed_names
    assert_same_folds(results, serial_results)
    # Only the client writes fold files.
    assert len(list(tmp_path.rglob("*.npz"))) == len(list(tmp_path.glob("out/folds/*.npz"))) == 18
