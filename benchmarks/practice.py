"""Compare the defaults with baselines on real tables, on the same five grouped folds.

Usage: python benchmarks/practice.py PEER_PYTHON TABLES_DIRECTORY [classification | regression | survival ...]

TABLES_DIRECTORY has a subdirectory of tables for each outcome. The label is the column "target", or "time"
and "event". CatBoost is slow, so its predictions are cached in runs/catboost.
"""

import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from lifelines import CoxPHFitter
from sklearn.base import BaseEstimator
from sklearn.ensemble import RandomForestRegressor
from timing import format_decimals, print_header, print_row

from elmtorch.data import Source, load_samples
from elmtorch.evaluation import FoldResult, ModelResults, evaluate

CATBOOST_CACHE_DIRECTORY = Path("runs/catboost")
ELM_MODELS = {"Default ELM": {}, "ELM-SSA": {"swarm": "ssa"}, "ELM-random": {"swarm": "random"}}
METRICS = {  # the primary and the secondary metric of each outcome
    "classification": ("auc", "log_loss"),
    "regression": ("r2", "coverage"),
    "survival": ("c_index", "integrated_brier"),
}


class LifelinesCox(BaseEstimator):
    """The Cox regression of lifelines as a scikit-learn estimator."""

    def __init__(self, penalizer):
        self.penalizer = penalizer

    def fit(self, X, y):
        self.is_varying_ = X.std(axis=0) > 0
        table = pd.DataFrame(X[:, self.is_varying_]).assign(time=y["time"], event=y["event"])
        self.fitter_ = CoxPHFitter(penalizer=self.penalizer).fit(table, "time", "event")
        return self

    def predict(self, X):
        return X[:, self.is_varying_] @ self.fitter_.params_.to_numpy()


EXTRA_BASELINES = {
    "classification": {},
    "regression": {"Forest, scikit-learn's defaults": RandomForestRegressor()},
    "survival": {f"lifelines, {penalizer}": LifelinesCox(penalizer) for penalizer in (0.01, 0.1)},
}


def load_table(path):
    """Load a table with every column as a feature: columns that leak the target are already removed."""
    is_survival = path.parent.name == "survival"
    label_columns = {"target": "event", "time": "time"} if is_survival else {"target": "target"}
    feature_names = pd.read_csv(path, nrows=0).columns.difference(["patient", *label_columns.values()])
    return load_samples(Source(path=str(path), keep=list(feature_names), **label_columns))


def write_catboost_input(path, results):
    samples = results.samples
    folds = np.empty(len(samples), int)
    for split in results.splits:
        folds[split.test] = split.fold
    np.savez(
        path,
        features=samples.features.numpy(),
        labels=samples.labels,
        folds=folds,
        categorical_indices=np.flatnonzero([bool(column.categories) for column in samples.schema.columns]),
    )


def evaluate_catboost(peer_python, results):
    """Return CatBoost's results on the folds of ``results``, from the cache if they are in it."""
    input_path = CATBOOST_CACHE_DIRECTORY / f"{results.data_hash[:16]}.folds.npz"
    output_path = CATBOOST_CACHE_DIRECTORY / f"{results.data_hash[:16]}.predictions.npz"
    if not output_path.exists():
        CATBOOST_CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
        write_catboost_input(input_path, results)
        script_path = Path(__file__).with_name("catboost_folds.py")
        subprocess.run([peer_python, script_path, input_path, output_path], check=True)

    arrays = np.load(output_path)
    folds = []
    for split, seconds in zip(results.splits, arrays["seconds"], strict=True):
        outputs = arrays["outputs"][split.test]
        if results.samples.schema.classes:
            predictions = {"probabilities": outputs, "predicted": outputs.argmax(axis=1)}
        else:
            missing_bounds = np.full(len(outputs), np.nan)
            predictions = {"predicted": outputs[:, 0], "low": missing_bounds, "high": missing_bounds}
        folds.append(FoldResult(predictions=predictions, seconds={"training": seconds}))
    return ModelResults(
        name="CatBoost", settings={}, samples=results.samples, splits=results.splits, folds=folds
    )


def print_scores(table, primary_metric, secondary_metric):
    primary_scores = table[primary_metric].unstack(sort=False)
    secondary_scores = table[secondary_metric].unstack(sort=False)
    log_seconds = np.log(table["seconds"].unstack(sort=False))
    print_header(primary_metric, *primary_scores.columns)
    for name, scores in primary_scores.iterrows():
        print_row(name, *format_decimals(scores))
    print_row("**Mean**", *format_decimals(primary_scores.mean()))
    print_row(f"**Mean {secondary_metric}**", *format_decimals(secondary_scores.mean()))
    print_row("**Seconds a fold, geometric mean**", *np.exp(log_seconds.mean()))


def compare_models(peer_python, directory, outcome_name):
    models = ELM_MODELS | EXTRA_BASELINES[outcome_name]
    tables = {}
    for path in sorted((directory / outcome_name).glob("*.csv*")):
        [results] = evaluate(load_table(path), models=models, repeats=1, jobs=1)
        assert not results.failures, results.failures
        if outcome_name != "survival":
            results.models["CatBoost"] = evaluate_catboost(peer_python, results)
        tables[results.samples.name] = results.table()
    print_scores(pd.concat(tables), *METRICS[outcome_name])


def main(peer_python, directory, *outcome_names):
    warnings.simplefilter("ignore")
    for outcome_name in outcome_names or METRICS:
        compare_models(peer_python, Path(directory), outcome_name)


if __name__ == "__main__":
    main(*sys.argv[1:])
