"""Timing, synthetic data and Markdown output that the benchmarks share."""

import statistics
import time

import numpy as np

# The ELM of the original papers: no ridge, and a swarm that minimizes the training error rate.
PAPER_SETTINGS = {"ridge": 0.0, "fitness": "error", "validation": "train"}


def measure_seconds(function, repeat_count=3):
    """Return the median wall time of ``repeat_count`` calls of ``function``."""
    durations = []
    for _ in range(repeat_count):
        start = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start)
    return statistics.median(durations)


def make_dataset(row_count, column_count, seed=0):
    """Return standard normal features, and noisy binary labels that depend on them nonlinearly.

    Every seed uses the same coefficients, so it draws new rows from the same distribution.
    """
    generator = np.random.default_rng(seed)
    features = generator.normal(size=(row_count, column_count))
    coefficients = np.random.default_rng(0).normal(size=column_count)
    signal = features @ coefficients / np.sqrt(column_count) + features[:, 0] * features[:, 1] / 2
    noise = generator.normal(scale=0.7, size=row_count)
    return features, (signal + noise > 0).astype(np.int64)


def format_decimals(values, decimal_count=3):
    """Format each of ``values`` with a fixed number of decimal places."""
    return [f"{value:.{decimal_count}f}" for value in values]


def print_row(*cells):
    """Print a row of a Markdown table. Floats get three significant digits."""
    texts = [f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in cells]
    print(f"| {' | '.join(texts)} |", flush=True)


def print_header(*names):
    """Start a Markdown table with the given column names."""
    print()
    print_row(*names)
    print_row(*["---"] * len(names))
