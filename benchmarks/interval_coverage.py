"""Measure the coverage of the 95% confidence intervals.

Usage: python benchmarks/interval_coverage.py [--seeds 250] [--first-seed 1000] [--only TEXT]

The true value of a trial is the mean score of its fitted models on new patients. The column "method" instead
compares each interval of the primary metric with the mean of those true values over all trials.
"""

import argparse
from functools import reduce
from operator import add

import numpy as np
from simulated_studies import LEFT_HALF, LINEAR, RANDOM_LAYER, TARGET_PREVALENCE, Design, simulate_study
from timing import print_header, print_row

from elmtorch.evaluation.operating_points import DEFAULT_OPERATING_POINT, compute_operating_points
from elmtorch.evaluation.summary import (
    compute_difference_interval,
    compute_intervals,
    compute_pooled_intervals,
)

# The error of a true value lowers the coverage. With this many new patients, that is about 0.4 points.
NEW_PATIENTS_PER_PATIENT = 30

# A design, the learner whose intervals are checked, and the learner that is subtracted from it.
SCENARIOS = {
    "40 patients": (Design(40, 2), LINEAR, LEFT_HALF),
    "200": (Design(200, 1.5), LINEAR, LEFT_HALF),
    "200, one repeat": (Design(200, 1.5, 1), LINEAR, LEFT_HALF),
    "200, no signal, one repeat": (Design(200, 0, 1), LINEAR, RANDOM_LAYER),
    "200, strong signal, one repeat": (Design(200, 6, 1), LINEAR, LEFT_HALF),
    "200, random hidden layer, three repeats": (Design(200, 1.5, 3), RANDOM_LAYER, LINEAR),
    "200, 40 noise columns, one repeat": (Design(200, 2, 1, column_count=48), LINEAR, LEFT_HALF),
    "400, 8% positive, one repeat": (Design(400, 1.5, 1, intercept=-3.3), LINEAR, LEFT_HALF),
    "80, about 4 rows each, two repeats": (Design(80, 2, 2, mean_row_count=4), LINEAR, LEFT_HALF),
    "1,000, one repeat": (Design(1000, 1.5, 1), LINEAR, RANDOM_LAYER),
    "300 at 4 sites": (Design(300, 1.5, protocol="sites"), LINEAR, LEFT_HALF),
    "External, 100": (Design(100, 1.5, protocol="external"), LINEAR, LEFT_HALF),
    "150, three classes, one repeat": (Design(150, 2, 1, "three classes"), LINEAR, LEFT_HALF),
    "Regression, 60": (Design(60, 1, 5, "regression"), LINEAR, LEFT_HALF),
    "Regression, 500, one repeat": (Design(500, 1, 1, "regression"), RANDOM_LAYER, LINEAR),
    "Regression, external, 100": (Design(100, 1, 1, "regression", protocol="external"), LINEAR, LEFT_HALF),
    "Survival, 120, one repeat": (Design(120, 0.8, 1, "survival"), LINEAR, LEFT_HALF),
    "Survival, external, 100": (Design(100, 0.8, 1, "survival", protocol="external"), LINEAR, LEFT_HALF),
}


def compute_true_scores(outcome, fitted_models, features, labels, has_secondary_metrics):
    """Score each fitted model on its own part of the new patients, and pool the parts."""
    feature_chunks = np.array_split(features, len(fitted_models))
    predictions = [
        predict_rows(chunk) for predict_rows, chunk in zip(fitted_models, feature_chunks, strict=True)
    ]
    states = map(outcome.tally, np.array_split(labels, len(fitted_models)), predictions, strict=True)
    scores = outcome.reduce_state(reduce(add, states))
    if has_secondary_metrics:
        pooled = {name: np.concatenate([chunk[name] for chunk in predictions]) for name in predictions[0]}
        scores |= {
            name: score for name, (score, _) in outcome.compute_secondary_metrics(labels, pooled).items()
        }
    return scores


def run_trial(seed, design, learner, other_learner):
    """Return the true value and the limits of each interval, by name."""
    generator = np.random.default_rng(seed)
    results, fitted_models = simulate_study(design, {"model": learner, "other": other_learner}, generator)
    outcome = design.outcome
    primary_name = outcome.primary_metric_name
    *new_patients, _ = design.draw_patients(generator, NEW_PATIENTS_PER_PATIENT * design.patient_count)
    true_scores = compute_true_scores(outcome, fitted_models["model"], *new_patients, True)
    other_scores = compute_true_scores(outcome, fitted_models["other"], *new_patients, False)

    intervals = compute_intervals(results, "model")
    intervals["difference"] = compute_difference_interval(results, "model", "other")
    true_scores["difference"] = true_scores[primary_name] - other_scores[primary_name]
    # The subgroup is a random subset of the patients, so it has the same true values.
    out_of_fold = results.answered("model")
    is_in_subgroup = results.samples.context.subgroups["subgroup"][out_of_fold.sample_indices] == "True"
    subgroup_intervals = compute_pooled_intervals(outcome, out_of_fold[is_in_subgroup])
    for name in {primary_name, "sensitivity"} & subgroup_intervals.keys():
        intervals[f"subgroup {name}"] = subgroup_intervals[name]
        true_scores[f"subgroup {name}"] = true_scores[name]
    if results.positive is not None:
        operating_point = compute_operating_points(results, out_of_fold)[DEFAULT_OPERATING_POINT]
        true_rates = np.array([true_scores["sensitivity"], true_scores["specificity"]])
        prevalences = np.array([TARGET_PREVALENCE, 1 - TARGET_PREVALENCE])
        correct_fractions = true_rates * prevalences
        predicted_fractions = correct_fractions + (prevalences - correct_fractions)[::-1]
        for name, true_value in zip(["ppv", "npv"], correct_fractions / predicted_fractions, strict=True):
            intervals[f"{name} at {TARGET_PREVALENCE:.0%}"] = operating_point[name]
            true_scores[f"{name} at {TARGET_PREVALENCE:.0%}"] = true_value
    return {name: (true_scores[name], low, high) for name, (_, low, high) in intervals.items()}


def measure_coverage(scenario, seeds):
    """Return the percentage of the defined intervals that contain their true value, by name."""
    trials = [run_trial(seed, *scenario) for seed in seeds]
    columns = {name: np.array([trial[name] for trial in trials]).T for name in sorted(trials[0])}
    true_values, lows, highs = columns[scenario[0].outcome.primary_metric_name]
    columns["method"] = np.array([np.full_like(lows, true_values.mean()), lows, highs])
    coverage = {}
    for name, column in columns.items():
        true_values, lows, highs = column[:, ~np.isnan(column).any(axis=0)]
        coverage[name] = 100 * np.mean((lows <= true_values) & (true_values <= highs))
    return coverage


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=250)
    parser.add_argument("--first-seed", type=int, default=1000)
    parser.add_argument("--only", default="", help="Run the scenarios whose title contains this text.")
    arguments = parser.parse_args()
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.seeds)
    previous_names = None
    for title, scenario in SCENARIOS.items():
        if arguments.only not in title:
            continue
        coverage = measure_coverage(scenario, seeds)
        if list(coverage) != previous_names:
            previous_names = list(coverage)
            print_header("Coverage, %", *previous_names)
        print_row(title, *(f"{percentage:.1f}" for percentage in coverage.values()))


if __name__ == "__main__":
    main()
