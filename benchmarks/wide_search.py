"""Measure held-out scores of the swarm-tuned ELM when features outnumber rows.

Usage: python benchmarks/wide_search.py DATA_DIRECTORY

DATA_DIRECTORY contains head-ct/ and tables/classification/wide_*.
"""

import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from practice import ELM_MODELS, load_table
from timing import format_decimals, print_header, print_row

from elmtorch.data import Source, load_samples
from elmtorch.data.samples import Samples
from elmtorch.evaluation import evaluate
from elmtorch.transforms import ImageSettings


def write_synthetic_table(path: Path, outcome: str) -> Source:
    """Write 150 rows of 600 independent columns, of which three have a nonlinear effect on the label."""
    generator = np.random.default_rng(1)
    features = generator.normal(size=(150, 600))
    signal = features[:, 0] + 0.7 * features[:, 1] ** 2 + np.tanh(2 * features[:, 2])
    signal = (signal - signal.mean()) / signal.std()
    table = pd.DataFrame(features).add_prefix("x")
    if outcome == "survival":
        event_times = generator.exponential(np.exp(-1.5 * signal))
        censoring_times = generator.exponential(3, len(table))
        table["time"] = np.minimum(event_times, censoring_times)
        table["target"] = (event_times < censoring_times).astype(int)
    else:
        noisy_signal = signal + 0.4 * generator.normal(size=len(table))
        table["target"] = noisy_signal if outcome == "regression" else (noisy_signal > 0).astype(int)
    table.to_csv(path, index=False)
    return Source(path=str(path), target="target", time="time" if outcome == "survival" else None)


def load_datasets(directory: Path) -> Iterator[tuple[str, Samples]]:
    for path in sorted(directory.glob("tables/classification/wide_*")):
        yield path.name.partition(".")[0], load_table(path)
    for name, settings in {"DINOv2": {}, "wavelet": {"backbone": "none"}}.items():
        source = Source(path=str(directory / "head-ct"), images=ImageSettings(**settings))
        yield f"Head CT, {name}", load_samples(source)
    with TemporaryDirectory() as temporary_directory:
        for outcome in "classes", "regression", "survival":
            source = write_synthetic_table(Path(temporary_directory, f"{outcome}.csv"), outcome)
            yield f"Synthetic {outcome}", load_samples(source)


def main(directory: Path) -> None:
    warnings.simplefilter("ignore")
    print_header("Data", "Score", *ELM_MODELS)
    for name, samples in load_datasets(directory):
        [results] = evaluate(samples, models=ELM_MODELS, baselines=False, repeats=1, jobs=1)
        scores = [model.scores[results.outcome.primary_metric_name] for model in results.models.values()]
        print_row(name, results.primary_metric.title, *format_decimals(scores))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
