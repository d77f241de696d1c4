"""Coverage of the report's calibration band, net benefit and ratios, on simulated patients.

Usage: python benchmarks/curve_coverage.py [SEED_COUNT]
"""

import sys

import numpy as np
import pandas as pd
from scipy.special import expit, logit

from elmtorch.evaluation.associations import MIN_CASES_PER_PARAMETER
from elmtorch.evaluation.net_benefit import estimate_net_benefit
from elmtorch.evaluation.smooth_calibration import fit_smooth_calibration
from elmtorch.evaluation.statistics.coefficients import fit_log_hazard_ratios, fit_log_odds_ratios

DEFAULT_SEED_COUNT = 300
COEFFICIENTS = np.array([0.8, -0.5, 0.3, 0, 0, 0])
POPULATION_SIZE = 200_000  # gives the true net benefit
# Patients, rows per patient, the intercept, and the factor by which the predicted logits are too extreme.
SCENARIOS = {
    "100 patients": (100, 1, -0.5, 1),
    "400, overconfident": (400, 1, -0.5, 2),
    "1,000, 7% positive": (1000, 1, -3, 1),
    "150, 4 rows each": (150, 4, -0.5, 1),
}


def simulate_patients(rng, patient_count, rows_per_patient, intercept):
    """Return columns, true risks, labels, survival labels and groups. A patient's rows are correlated."""
    groups = np.arange(patient_count).repeat(rows_per_patient)
    shape = patient_count, len(COEFFICIENTS)
    design = 0.8 * rng.normal(size=shape)[groups] + 0.6 * rng.normal(size=(len(groups), shape[1]))
    scores = design @ COEFFICIENTS + intercept
    risks = expit(scores)
    quantiles = rng.random(patient_count)[groups]
    times = -np.log1p(-quantiles) / np.exp(scores)
    return design, risks, quantiles < risks, np.c_[times.clip(max=1), times < 1], groups


def measure_coverage(seed_count, patient_count, rows_per_patient, intercept, overconfidence):
    """Return the fraction of intervals that contain the true value, for each statistic."""

    def distort_risks(risks, factor):
        return expit(intercept + factor * (logit(risks) - intercept))

    rng = np.random.default_rng(0)
    _, population_risks, *_ = simulate_patients(rng, POPULATION_SIZE, 1, intercept)
    threshold = population_risks.mean()
    is_treated = distort_risks(population_risks, overconfidence) >= threshold
    true_benefit = np.mean(is_treated * (population_risks - threshold)) / (1 - threshold)
    rows = []
    for _ in range(seed_count):
        design, risks, labels, survival, groups = simulate_patients(
            rng, patient_count, rows_per_patient, intercept
        )
        predicted = distort_risks(risks, overconfidence)
        curve = fit_smooth_calibration(predicted, labels, groups)
        cases = {
            "Calibration band": (np.transpose(curve[1:]), distort_risks(curve.predicted, 1 / overconfidence)),
            "Net benefit": (
                estimate_net_benefit(labels, predicted, groups, np.array([threshold])),
                true_benefit,
            ),
        }
        if labels.sum() >= MIN_CASES_PER_PARAMETER * len(COEFFICIENTS):
            cases["Odds ratio"] = fit_log_odds_ratios(design, labels, groups), COEFFICIENTS
            cases["Hazard ratio"] = fit_log_hazard_ratios(design, survival, groups), COEFFICIENTS
        rows.append(
            {
                name: np.mean((limits[:, 1] <= truth) & (truth <= limits[:, 2]))
                for name, (limits, truth) in cases.items()
            }
        )
    return pd.DataFrame(rows).mean()


if __name__ == "__main__":
    seed_count = int(sys.argv[1]) if len(sys.argv) > 1 else DEFAULT_SEED_COUNT
    table = pd.DataFrame({name: measure_coverage(seed_count, *values) for name, values in SCENARIOS.items()})
    print(table.T.to_string(float_format="{:.1%}".format))
