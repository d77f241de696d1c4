"""Measure how often the verdict makes a false claim.

Usage: python benchmarks/false_winners.py [--seeds 500] [--first-seed 0]

Without signal, no model beats chance or another model. With signal, two models of exchangeable columns have
the same true score, and make different errors.
"""

import argparse
from dataclasses import replace

import numpy as np
from simulated_studies import LEFT_HALF, LINEAR, RANDOM_LAYER, RIGHT_HALF, Design, simulate_study
from timing import print_header, print_row

from elmtorch.evaluation.summary import compute_verdict

EQUAL_LEARNERS = {"left": LEFT_HALF, "right": RIGHT_HALF}
LEARNERS = {"linear": LINEAR, "random layer": RANDOM_LAYER} | EQUAL_LEARNERS
CLAIMS = [
    "No signal: a winner of four",
    "The best of four beats chance",
    "A lone model beats chance",
    "A winner of two equals",
]
DESIGNS = {
    "30 patients": Design(30, 2),
    "200": Design(200, 1.2),
    "200, one repeat": Design(200, 1.2, 1),
    "200, 10% positive, one repeat": Design(200, 1.5, 1, intercept=-2.6),
    "40, about 5 rows each, one repeat": Design(40, 2, 1, mean_row_count=5),
    "External, 200": Design(200, 2, protocol="external"),
    "Regression, 100, one repeat": Design(100, 1, 1, "regression"),
    "Survival, 120, one repeat": Design(120, 1, 1, "survival"),
}


def run_trial(seed, design):
    """Return whether each of ``CLAIMS`` was made."""
    generator = np.random.default_rng(seed)
    noise_results, _ = simulate_study(replace(design, signal=0), LEARNERS, generator)
    lone_results = replace(noise_results, models={"linear": noise_results.models["linear"]})
    equal_results, _ = simulate_study(design, EQUAL_LEARNERS, generator)
    noise_verdict = compute_verdict(noise_results)
    return [
        noise_verdict.winner is not None,
        noise_verdict.beats_chance,
        compute_verdict(lone_results).beats_chance,
        compute_verdict(equal_results).winner is not None,
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=500)
    parser.add_argument("--first-seed", type=int, default=0)
    arguments = parser.parse_args()
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.seeds)
    print_header("False claims, %", *CLAIMS)
    for title, design in DESIGNS.items():
        rates = np.mean([run_trial(seed, design) for seed in seeds], axis=0)
        print_row(title, *(f"{100 * rate:.1f}" for rate in rates))


if __name__ == "__main__":
    main()
