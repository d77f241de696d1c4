"""Coverage of the 95% intervals at a horizon under competing risks, for a fixed, miscalibrated model.

Usage: python benchmarks/horizon_coverage.py [SEEDS]
"""

import sys
from collections import defaultdict

import numpy as np

from elmtorch.evaluation.horizon_curves import HorizonPredictions
from elmtorch.evaluation.statistics.jackknife import OutOfFoldPredictions, compute_jackknife_intervals
from elmtorch.evaluation.summary import compute_pooled_intervals
from elmtorch.outcomes import Survival

HORIZON = 1.0
THRESHOLD = 0.25
OUTCOME = Survival(times=[HORIZON], competing=["2"], horizon=HORIZON)
POPULATION_SIZE = 400_000


def draw_patients(generator, patient_count, max_censoring_time):
    """Return times, statuses, predicted risks and true risks."""
    marker, age = generator.normal(size=(2, patient_count))
    hazards = np.column_stack([0.25 * np.exp(0.8 * marker), 0.4 * np.exp(0.8 * age)])
    censoring_times = generator.uniform(0, max_censoring_time, patient_count)
    ends = np.column_stack([censoring_times, generator.exponential(1 / hazards)])
    total_hazards = hazards.sum(axis=1)
    true_risks = hazards[:, 0] / total_hazards * (1 - np.exp(-total_hazards * HORIZON))
    risks = 1 - np.exp(-hazards[:, 0] * HORIZON)  # as if the competing event were censoring
    return ends.min(axis=1), ends.argmin(axis=1).astype(float), risks, true_risks


def compute_intervals(times, statuses, risks):
    """Return the interval of each statistic by name, and the bins of the calibration plot."""
    indices = np.arange(len(times))
    out_of_fold = OutOfFoldPredictions(
        sample_indices=indices,
        labels=np.column_stack([times, statuses]),
        groups=indices,
        split_indices=0 * indices,
        repeat_indices=0 * indices,
        predictions={"incidence": risks[:, None], "horizon_incidence": risks},
    )
    intervals = compute_pooled_intervals(OUTCOME, out_of_fold)
    intervals = {"horizon_auc": intervals["horizon_auc"]} | compute_jackknife_intervals(
        out_of_fold,
        lambda subset: OUTCOME.compute_secondary_metrics(subset.labels, subset.predictions),
        OUTCOME.secondary_metrics,
        lambda subset: OUTCOME.compute_secondary_influences(subset.labels, subset.predictions),
    )
    curves = HorizonPredictions(times=times, statuses=statuses, groups=indices, risks=risks, horizon=HORIZON)
    intervals["net_benefit"] = curves.compute_net_benefit(THRESHOLD)
    return intervals, curves.compute_calibration_bins()


def main(seed_count):
    generator = np.random.default_rng(0)
    true_intervals, _ = compute_intervals(*draw_patients(generator, POPULATION_SIZE, 1e9)[:3])
    for patient_count in (150, 1000):
        is_covered = defaultdict(list)
        for _ in range(seed_count):
            times, statuses, risks, true_risks = draw_patients(generator, patient_count, 3)
            intervals, bins = compute_intervals(times, statuses, risks)
            for name, interval in intervals.items():
                is_covered[name].append(interval.low <= true_intervals[name].mean <= interval.high)
            bin_ends = np.cumsum([point.sample_count for point in bins])[:-1]
            for point, bin_risks in zip(bins, np.split(true_risks[risks.argsort()], bin_ends), strict=True):
                _, low, high = point.observed_risk
                is_covered["calibration_bins"].append(low <= bin_risks.mean() <= high)
        print(f"{patient_count} patients")
        for name, values in is_covered.items():
            print(f"  {name:24} {np.mean(values):.1%}")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 1000)
