"""Measure data leakage between patients' samples in every layout of layouts.py.

Labels are random, so the true AUC is 0.5. If loading raises a question, the correct resolution is applied.

Usage: python benchmarks/patient_leaks.py [SEED_COUNT]
"""

import sys
from dataclasses import replace

import numpy as np
import pandas as pd
from layouts import LAYOUTS, run_trial
from sklearn.metrics import adjusted_rand_score
from timing import format_decimals, print_header, print_row

import elmtorch
from elmtorch.transforms import ImageSettings

IMAGE_SETTINGS = ImageSettings(size=128, backbone="none")


def compute_auc(samples):
    return elmtorch.cross_validate(samples, repeats=1, jobs=1).table()["auc"].iloc[0]


def score_trial(name, seed):
    """Return the measurements of one generated data set, by column title."""
    trial = run_trial(name, seed, IMAGE_SETTINGS)
    samples = trial.samples
    auc = compute_auc(samples)
    is_grouped = len(set(samples.groups)) < len(samples)
    ungrouped_samples = replace(samples, groups=np.arange(len(samples)))
    return {
        "Questions": trial.has_question,
        "Wrong groups or features": bool(trial.errors),
        "AUC": auc,
        "AUC, split by sample": compute_auc(ungrouped_samples) if is_grouped else auc,
        "Adjusted Rand index": adjusted_rand_score(trial.patients, samples.groups),
    }


def main(seed_count):
    layout_means = []
    for name in sorted(LAYOUTS):
        means = pd.DataFrame([score_trial(name, seed) for seed in range(seed_count)]).mean()
        if not layout_means:
            print_header("Layout", *means.index)
        print_row(name, *format_decimals(means, decimal_count=2))
        layout_means.append(means)
    print_row(f"All {len(layout_means)}", *format_decimals(pd.DataFrame(layout_means).mean()))


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 8)
