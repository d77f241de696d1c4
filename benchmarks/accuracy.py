"""Compare the defaults with scikit-learn's classifiers on the same 5 x 5 grouped folds.

Usage: python benchmarks/accuracy.py DATA_DIRECTORY [tables | swarms | selection ...]

DATA_DIRECTORY contains uci/ with the five tables.
"""

import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.svm import SVC
from timing import format_decimals, print_header, print_row

import elmtorch
from elmtorch.data import Source, load_samples

UCI_NAMES = ["wisconsin", "pima", "statlog", "hepatitis", "cleveland"]
SWARM_NAMES = ["ssa", "pso", "de", "srlpso", "random"]
NOISE_COLUMN_COUNT = 50
BASELINES = {
    "Untuned logistic": LogisticRegression(max_iter=1000),
    "RBF SVM": SVC(),
    "Boosting": HistGradientBoostingClassifier(),
}


def load_uci_datasets(directory):
    return {name: load_samples(Source(path=name, folder=str(directory / "uci"))) for name in UCI_NAMES}


def print_metric(table, metric):
    """Print one metric with a row for each data set and a column for each model."""
    scores = table[metric].unstack(sort=False)
    print_header(metric, *scores.columns)
    for name, values in scores.iterrows():
        print_row(name, *format_decimals(values))
    print_row("**Mean**", *format_decimals(scores.mean()))


def compare_baselines(directory):
    table = elmtorch.compare(load_uci_datasets(directory), models={"ELM": {}, **BASELINES})
    for metric in ["auc", "log_loss", "seconds"]:
        print_metric(table, metric)


def compare_swarms(directory):
    models = {"ELM": {}} | {name: {"swarm": name} for name in SWARM_NAMES}
    print_metric(elmtorch.compare(load_uci_datasets(directory), models=models, baselines=False), "auc")


def score_feature_selection(samples):
    """Return the AUC without and with selection, and the fractions of noise dropped and of features kept."""
    features = pd.DataFrame(samples.features.numpy()).add_prefix("real ")
    noise = np.random.default_rng(0).normal(size=(len(features), NOISE_COLUMN_COUNT))
    table = features.join(pd.DataFrame(noise).add_prefix("noise "))

    def cross_validate(settings):
        return elmtorch.cross_validate(table, samples.labels, samples.groups, model=settings).models["ELM"]

    without_selection = cross_validate({})
    with_selection = cross_validate({"select_features": True})
    frequencies = np.array(list(with_selection.selection_frequencies.values()))
    return [
        without_selection.scores["auc"],
        with_selection.scores["auc"],
        1 - frequencies[-NOISE_COLUMN_COUNT:].mean(),
        frequencies[:-NOISE_COLUMN_COUNT].mean(),
    ]


def compare_feature_selection(directory):
    title = f"With {NOISE_COLUMN_COUNT} noise columns"
    print_header(title, "AUC, all columns", "AUC, selected", "Noise dropped", "Real columns kept")
    scores = []
    for name, samples in load_uci_datasets(directory).items():
        scores.append(score_feature_selection(samples))
        print_row(name, *format_decimals(scores[-1]))
    print_row("**Mean**", *format_decimals(np.mean(scores, axis=0)))


BENCHMARKS = {"tables": compare_baselines, "swarms": compare_swarms, "selection": compare_feature_selection}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for benchmark_name in sys.argv[2:] or BENCHMARKS:
        BENCHMARKS[benchmark_name](Path(sys.argv[1]))
