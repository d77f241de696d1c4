"""Compare every swarm with equal budgets, on a shifted sphere function and on real tables.

Usage: python benchmarks/swarms.py CLASSIFICATION_TABLES_DIRECTORY
"""

import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from practice import load_table
from timing import PAPER_SETTINGS, print_header, print_row

from elmtorch.evaluation import evaluate
from elmtorch.evaluation.statistics import holm, signed_rank_test
from elmtorch.swarms import SWARMS, make_swarm
from elmtorch.swarms.population import Population

# Larger tables would dominate the run time.
MAX_ROW_COUNT = 1200
MAX_COLUMN_COUNT = 100
POPULATION_SIZE = 50
ITERATION_COUNT = 100
SPHERE_SEED_COUNT = 9
SHARED_SETTINGS = {"The papers' ELM": PAPER_SETTINGS | {"hidden": 20}, "The swarm-tuned ELM": {}}


def minimize_sphere(swarm_name, shift, seed):
    """Return the smallest squared distance that a swarm reaches from an optimum in 30 dimensions."""
    optimum = shift * torch.tensor([1.0, -1.0] * 15)
    swarm = make_swarm(swarm_name)
    population = Population(
        {"x": torch.ones(30)}, {"x": (-1, 1)}, swarm, POPULATION_SIZE, ITERATION_COUNT, seed
    )
    for _ in range(ITERATION_COUNT + 1):
        population.step(lambda candidates: (candidates["x"] - optimum).square().sum(dim=1))
    return population.state.best_fitness.item()


def compare_center_bias():
    print_header("Swarm", "Optimum at the centre", "Optimum shifted by 0.5")
    for name in SWARMS:
        cells = []
        for shift in [0, 0.5]:
            distances = [minimize_sphere(name, shift, seed) for seed in range(SPHERE_SEED_COUNT)]
            cells.append(f"{np.median(distances):.0e}")
        print_row(name, *cells)


def tabulate_models(studies, get_value):
    """Return ``get_value(model)`` with a row for each data set and a column for each swarm."""
    rows = [{name: get_value(model) for name, model in study.models.items()} for study in studies]
    return pd.DataFrame(rows)


def summarize_scores(scores, is_lower_better):
    """Return each swarm's mean score, mean rank and Holm-adjusted p-value against random search."""
    names = scores.columns.drop("random")
    p_values = holm([signed_rank_test(scores[name], scores["random"]).p for name in names])
    summary = pd.DataFrame({"mean": scores.mean()})
    summary["rank"] = scores.rank(axis=1, ascending=is_lower_better).mean()
    summary["p_value"] = pd.Series(p_values, index=names)
    return summary


def format_summary(summary, name):
    mean, rank, p_value = summary.loc[name]
    return f"{mean:.3f}", f"{rank:.1f}", "" if name == "random" else f"{p_value:.3f}"


def compare_on_tables(title, datasets, shared_settings):
    models = {name: {"swarm": name} for name in SWARMS}
    studies = evaluate(datasets, models=models, shared=shared_settings, baselines=False, repeats=1)
    assert not any(study.failures for study in studies)
    fitness = tabulate_models(studies, lambda model: np.mean([fold.history[-1] for fold in model.folds]))
    aucs = tabulate_models(studies, lambda model: model.scores["auc"])
    fitness_summary = summarize_scores(fitness, is_lower_better=True)
    auc_summary = summarize_scores(aucs, is_lower_better=False)
    heading = f"{title}, {len(datasets)} tables"
    print_header(heading, "Fitness", "Mean rank", "p", "Held-out AUC", "Mean rank", "p")
    for name in fitness_summary["rank"].sort_values().index:
        print_row(name, *format_summary(fitness_summary, name), *format_summary(auc_summary, name))


def main(directory):
    warnings.simplefilter("ignore")
    compare_center_bias()
    datasets = [
        samples
        for samples in map(load_table, sorted(directory.glob("*.csv*")))
        if len(samples) <= MAX_ROW_COUNT and samples.features.shape[1] <= MAX_COLUMN_COUNT
    ]
    for title, shared_settings in SHARED_SETTINGS.items():
        compare_on_tables(title, datasets, shared_settings)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
