"""Compare the mean training accuracy of a search in mixed precision, in float64 and in IntelELM.

Usage: python benchmarks/search_quality.py PEER_PYTHON [SWARM ...]
"""

import sys
from itertools import product
from unittest.mock import patch

import numpy as np
from scipy.stats import sem
from speed import ESTIMATOR_FACTORIES, PAPER_SHAPES, start_peer_process
from timing import make_dataset, print_header, print_row

SEEDS = range(20)


def compute_accuracies(x, y, settings):
    models = [ESTIMATOR_FACTORIES["intelelm"](random_state=seed, **settings) for seed in SEEDS]
    return [model.fit(x, y).score(x, y) for model in models]


def format_mean(values):
    """Return the mean of ``values``, followed by its standard error in parentheses."""
    return f"{np.mean(values):.3f} ({sem(values):.3f})"


def main(peer_python, *swarms):
    print_header("Rows x inputs x nodes", "Swarm", "Ours", "Ours in float64", "IntelELM")
    with start_peer_process(peer_python) as fit_peer:
        for shape, swarm in product(PAPER_SHAPES, swarms or ["ssa"]):
            x, y = make_dataset(shape.row_count, shape.column_count)
            settings = {"hidden": shape.node_count, "swarm": swarm, "iterations": 100}
            accuracies = compute_accuracies(x, y, settings)
            with patch("elmtorch.training.fitness.is_float32_accurate", return_value=False):
                float64_accuracies = compute_accuracies(x, y, settings)
            peer_accuracies = [fit_peer("intelelm", x, y, seed=seed, **settings)[1] for seed in SEEDS]
            cells = map(format_mean, [accuracies, float64_accuracies, peer_accuracies])
            print_row(" x ".join(map(str, shape)), swarm, *cells)


if __name__ == "__main__":
    main(*sys.argv[1:])
