"""Time complete fits against other packages, on the same data and cores, one after the other.

Usage: python benchmarks/speed.py PEER_PYTHON [PEER | SWARM | study ...]

PEER_PYTHON is the interpreter of an environment with the packages of peers.txt.
"""

import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
from timing import PAPER_SETTINGS, make_dataset, measure_seconds, print_header, print_row

from elmtorch import BPNNClassifier, ELMClassifier, FLANNClassifier, RBFNClassifier, cross_validate

WARM_UP_ROW_COUNT = 2000
STUDY_WORKER_COUNT = 2
SEARCH_SETTINGS = {"population": 50, "fitness": "error", "validation": "train"}
# Calibration refits a BPNN, an RBFN or a FLANN on inner folds, which the peers do not do.
UNCALIBRATED_SETTINGS = SEARCH_SETTINGS | {"calibration": "none"}
# The equivalent of each peer's model.
ESTIMATOR_FACTORIES = {
    "intelelm": partial(ELMClassifier, activation="sigmoid", ridge=0.0, **SEARCH_SETTINGS),
    "evox": partial(ELMClassifier, activation="sigmoid", ridge=0.0, **SEARCH_SETTINGS),
    "hpelm": partial(ELMClassifier, activation="sigmoid", ridge=0.0),
    "hpelm_ridge": partial(ELMClassifier, ridge=1e-3),
    "metaperceptron": partial(BPNNClassifier, **UNCALIBRATED_SETTINGS),
    "evorbf": partial(RBFNClassifier, **UNCALIBRATED_SETTINGS),
    "mealpy": lambda hidden, **settings: FLANNClassifier(**UNCALIBRATED_SETTINGS, **settings),
}


class Shape(NamedTuple):
    row_count: int
    column_count: int
    node_count: int


class Job(NamedTuple):
    peer: str
    shape: Shape
    swarm: str | None = None
    iteration_count: int = 100


WIDE_PAPER_SHAPE = Shape(160, 70, 50)
NARROW_PAPER_SHAPE = Shape(538, 8, 20)
PAPER_SHAPES = [WIDE_PAPER_SHAPE, NARROW_PAPER_SHAPE]


def generate_jobs():
    for swarms in [("ssa", "pso", "de"), ("gwo", "woa", "hho", "ga", "lshade")]:
        for shape, swarm in product(PAPER_SHAPES, swarms):
            yield Job("intelelm", shape, swarm)
    yield Job("intelelm", NARROW_PAPER_SHAPE, "cmaes")  # its full covariance takes hours on the wide shape
    yield Job("intelelm", Shape(1000, 30, 40), "ssa")
    yield Job("intelelm", Shape(5000, 100, 200), "ssa", iteration_count=10)
    for shape, swarm in product(PAPER_SHAPES, ["pso", "de"]):
        yield Job("evox", shape, swarm)
    for peer in ["metaperceptron", "evorbf", "mealpy"]:
        yield Job(peer, WIDE_PAPER_SHAPE._replace(node_count=10), "ssa")
        yield Job(peer, NARROW_PAPER_SHAPE._replace(node_count=10), "pso")
    yield Job("hpelm", Shape(100_000, 50, 1000))
    yield Job("hpelm_ridge", Shape(120_000, 40, 900))


@contextmanager
def start_peer_process(peer_python, **environment):
    """Start peers.py, and yield a function that returns the seconds and the accuracy of a peer's fit."""
    command = [peer_python, Path(__file__).with_name("peers.py")]
    environment = os.environ | {"TQDM_DISABLE": "1"} | environment  # a progress bar would slow the peers
    with (
        tempfile.TemporaryDirectory() as directory,
        subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment
        ) as process,
    ):
        data_path = f"{directory}/data.npz"

        def fit_peer(peer, x, y, **settings):
            np.savez(data_path, x=x, y=y)
            request = {"peer": peer, "data_path": data_path, **settings}
            print(json.dumps(request), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield fit_peer


def compare_fits(fit_peer, job):
    x, y = make_dataset(job.shape.row_count, job.shape.column_count)
    create_estimator = ESTIMATOR_FACTORIES[job.peer]
    settings = {"hidden": job.shape.node_count}
    warm_up_settings = settings
    if job.swarm:
        settings = settings | {"swarm": job.swarm, "iterations": job.iteration_count}
        warm_up_settings = settings | {"iterations": 1}
    fit_peer(job.peer, x[:WARM_UP_ROW_COUNT], y[:WARM_UP_ROW_COUNT], **warm_up_settings)
    create_estimator(**warm_up_settings).fit(x[:WARM_UP_ROW_COUNT], y[:WARM_UP_ROW_COUNT])

    peer_seconds, peer_accuracy = fit_peer(job.peer, x, y, **settings)
    model = create_estimator(**settings)
    seconds = measure_seconds(lambda: model.fit(x, y))
    size = " x ".join(f"{length:,}" for length in job.shape)
    speedup = f"{peer_seconds / seconds:.1f}x"
    accuracies = f"{model.score(x, y):.3f}, {peer_accuracy:.3f}"
    print_row(job.peer, size, job.swarm or "none", seconds, peer_seconds, speedup, accuracies)


def compare_studies(peer_python):
    """Time the 25 ELM-SSA searches of 5 x 5 folds. Each side has one process on each of two cores."""
    shape = WIDE_PAPER_SHAPE
    x, y = make_dataset(shape.row_count * 5 // 4, shape.column_count)
    search = {"hidden": shape.node_count, "swarm": "ssa"}
    model = PAPER_SETTINGS | search | {"calibration": "none"}

    def run_study(iteration_count):
        return cross_validate(x, y, model=model | {"iterations": iteration_count}, jobs=STUDY_WORKER_COUNT)

    splits = run_study(1).splits  # this also starts the workers
    seconds = measure_seconds(lambda: run_study(100))

    def time_peer_fits(worker_index):
        with start_peer_process(peer_python, OMP_NUM_THREADS="1") as fit_peer:
            fit_peer("intelelm", x, y, iterations=1, **search)
            return sum(
                fit_peer("intelelm", x[split.train], y[split.train], iterations=100, **search)[0]
                for split in splits[worker_index::STUDY_WORKER_COUNT]
            )

    with ThreadPoolExecutor(STUDY_WORKER_COUNT) as pool:
        peer_seconds = max(pool.map(time_peer_fits, range(STUDY_WORKER_COUNT)))
    size = " x ".join(map(str, shape))
    speedup = f"{peer_seconds / seconds:.1f}x"
    print_row(f"intelelm, {len(splits)} folds", size, "ssa", seconds, peer_seconds, speedup, "")


def main(peer_python, *selected_names):
    print_header(
        "Peer", "Rows x inputs x nodes", "Swarm", "Ours, s", "Peer, s", "Ratio", "Accuracy: ours, peer"
    )
    with start_peer_process(peer_python) as fit_peer:
        for job in generate_jobs():
            if not selected_names or job.peer in selected_names or job.swarm in selected_names:
                compare_fits(fit_peer, job)
    if not selected_names or "study" in selected_names:
        compare_studies(peer_python)


if __name__ == "__main__":
    main(*sys.argv[1:])
