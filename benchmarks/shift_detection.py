"""Measure the false positive and detection rates of the input check, on held-out patients of real tables.

Usage: python benchmarks/shift_detection.py TABLE...
"""

import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from elmtorch.data import Samples, Source, as_samples
from elmtorch.shift import Profile, check_features, fit_profile
from elmtorch.splits import Splitting

MAX_CORRUPTED_COLUMNS = 12  # for each fold; it bounds the run time on wide tables
# Common unit conversions: kilograms and pounds, glucose in mmol/L and mg/dL, creatinine in umol/L and mg/dL.
UNIT_FACTORS = {"x 2.2": 2.2, "x 18": 18, "/ 18": 1 / 18, "/ 88.4": 1 / 88.4}


def generate_cohorts(
    features: Tensor, strata: np.ndarray, column_indices: np.ndarray
) -> Iterator[tuple[str, Tensor]]:
    """Yield valid batches: all rows, small batches, one class, and the tails of a column's distribution."""
    yield "all held-out rows", features
    for batch in features.split(12)[:10]:
        yield "12 rows", batch
    for stratum in np.unique(strata):
        yield "one class", features[strata == stratum]
    for column in features.T[column_indices]:
        yield "top quarter of a column", features[column >= column.nanquantile(0.75)]
        yield "bottom quarter of a column", features[column <= column.nanquantile(0.25)]


def generate_corruptions(column: Tensor, is_numeric: bool) -> Iterator[tuple[str, Tensor]]:
    """Yield the column empty, recoded if it is binary, and in other units if it is a measurement."""
    yield "empty", column * torch.nan
    levels = column[~column.isnan()].unique()
    if is_numeric and levels.tolist() == [0, 1]:
        yield "0/1 to 1/2", column + 1
    if is_numeric and levels.tolist() == [1, 2]:
        yield "1/2 to 1/0", 2 - column
    if is_numeric and len(levels) > 10 and levels[0] >= 0:
        for name, factor in UNIT_FACTORS.items():
            yield name, column * factor


def measure_fold(samples: Samples, indices: np.ndarray, profile: Profile) -> Iterator[tuple[str, float]]:
    """Yield named measurements for the held-out rows at ``indices``."""
    columns = samples.schema.columns
    features = samples.features[indices].double()
    yield "ordinary rows flagged", len(check_features(features, columns, profile).row_flags) / len(features)
    column_indices = np.random.default_rng(0).permutation(len(columns))[:MAX_CORRUPTED_COLUMNS]
    for name, cohort in generate_cohorts(features, samples.strata[indices], column_indices):
        yield f"valid, stopped: {name}", bool(check_features(cohort, columns, profile).shifts)
    for index in column_indices:
        for name, values in generate_corruptions(features[:, index], columns[index].categories is None):
            corrupted = features.clone()
            corrupted[:, index] = values
            check = check_features(corrupted, columns, profile)
            shifted_names = [shift.column for shift in check.shifts]
            yield f"corrupt, stopped: {name}", columns[index].name in shifted_names
            yield f"corrupt, rows flagged: {name}", len(check.row_flags) / len(features)


def load_table(path: Path) -> Samples:
    """Read a table whose outcome is ``target``, ``time`` and ``event``, or is inferred."""
    names = list(pd.read_csv(path, nrows=0)) if ".csv" in path.suffixes else []
    label_columns = {"target": "event", "time": "time"} if "event" in names else {}
    feature_names = [name for name in names if name not in ("target", "time", "event", "patient")]
    return as_samples(Source(path=str(path), keep=feature_names, **label_columns))


def main() -> None:
    tables = {}
    for path in map(Path, sys.argv[1:]):
        samples = load_table(path)
        measurements = defaultdict(list)
        for split in samples.splits(Splitting(folds=5, repeats=1)):
            profile = fit_profile(samples.training_rows(split.train), samples.schema)
            for name, value in measure_fold(samples, split.test, profile):
                measurements[name].append(value)
        tables[path.name] = {name: 100 * np.mean(values) for name, values in measurements.items()}
    percentages = pd.DataFrame(tables).sort_index()
    print(percentages.filter(regex="ordinary|valid|stopped: empty", axis=0).T.round(1).to_csv())
    print(percentages.T.agg(["mean", "min", "max"]).T.round(2).to_string())


if __name__ == "__main__":
    main()
