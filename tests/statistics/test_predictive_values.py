"""Intervals of proportions with zero cells, and of predictive values at another prevalence."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, logit
from scipy.stats import binom, binomtest, norm
from sklearn.linear_model import LogisticRegression

import elmtorch
from elmtorch.evaluation.operating_points import OPERATING_POINT_METRICS, compute_operating_points
from elmtorch.evaluation.statistics import Interval
from elmtorch.evaluation.statistics.jackknife import OutOfFoldPredictions, compute_jackknife_intervals
from elmtorch.evaluation.statistics.predictive_values import estimate_predictive_values
from elmtorch.metrics.clinical import compute_clinical_metrics, compute_operating_point

QUANTILE = norm.ppf(0.975)


def make_wilson_interval(success_count, total):
    return Interval(success_count / total, *binomtest(success_count, total).proportion_ci(method="wilson"))


def test_estimates_follow_bayes_rule():
    values = estimate_predictive_values(make_wilson_interval(9, 10), make_wilson_interval(8, 10), 0.01)
    assert values["ppv"].mean == pytest.approx(0.009 / (0.009 + 0.198))
    assert values["npv"].mean == pytest.approx(0.792 / (0.792 + 0.001))


def compute_logit_interval(true_count, true_total, false_count, false_total, prior, pseudo_count):
    """Apply the published formula, with ``pseudo_count`` added to each cell."""
    true_count += pseudo_count
    false_count += pseudo_count
    true_total += 2 * pseudo_count
    false_total += 2 * pseudo_count
    center = logit(prior) + np.log(true_count / true_total * false_total / false_count)
    variance = 1 / true_count - 1 / true_total + 1 / false_count - 1 / false_total
    return expit(center + np.array([-1, 1]) * QUANTILE * np.sqrt(variance))


@given(st.integers(1, 59), st.integers(1, 99), st.floats(0.001, 0.999))
def test_limits_match_the_published_logit_intervals(true_positives, true_negatives, prevalence):
    values = estimate_predictive_values(
        make_wilson_interval(true_positives, 60), make_wilson_interval(true_negatives, 100), prevalence
    )
    arguments = {
        "ppv": (true_positives, 60, 100 - true_negatives, 100, prevalence),
        "npv": (true_negatives, 100, 60 - true_positives, 60, 1 - prevalence),
    }
    for name, actual in values.items():
        adjusted = compute_logit_interval(*arguments[name], QUANTILE**2 / 2)
        standard = compute_logit_interval(*arguments[name], 0)
        if logit(standard).sum() > logit(adjusted).sum():
            assert actual[1:] == pytest.approx((adjusted[0], max(adjusted[1], standard[1])))
        else:
            assert actual[1:] == pytest.approx((min(adjusted[0], standard[0]), adjusted[1]))


def test_zero_cell_uses_the_adjusted_interval():
    values = estimate_predictive_values(make_wilson_interval(90, 100), make_wilson_interval(100, 100), 0.01)
    expected_low = compute_logit_interval(90, 100, 0, 100, 0.01, QUANTILE**2 / 2)[0]
    assert values["ppv"] == pytest.approx((1, expected_low, 1))


@pytest.mark.parametrize(
    ("specificity", "min_coverage"), [(0.9, 0.94), (0.97, 0.94), (0.99, 0.94), (0.999, 0.9)]
)
def test_exact_coverage_with_few_false_positives(specificity, min_coverage):
    """At 0.999, a single false positive in 100 controls has probability 0.09 and misses the true value."""
    intervals = [make_wilson_interval(count, 100) for count in range(101)]
    expected = 0.01 * 0.9 / (0.01 * 0.9 + 0.99 * (1 - specificity))
    coverage = 0
    for true_positives in range(76, 101):
        for true_negatives in range(76, 101):
            sensitivity_interval = intervals[true_positives]
            specificity_interval = intervals[true_negatives]
            ppv = estimate_predictive_values(sensitivity_interval, specificity_interval, 0.01)["ppv"]
            if ppv.low <= expected <= ppv.high:
                coverage += binom.pmf([true_positives, true_negatives], 100, [0.9, specificity]).prod()
    assert coverage > min_coverage


def test_ppv_is_undefined_without_a_positive_prediction():
    values = estimate_predictive_values(make_wilson_interval(0, 20), make_wilson_interval(50, 50), 0.1)
    assert np.isnan(values["ppv"]).all()
    assert values["npv"].mean == pytest.approx(0.9)


def test_study_without_false_positives_has_a_wide_ppv_interval():
    labels = np.arange(200) % 2
    features = np.random.default_rng(0).normal(size=(200, 12)) + 2.5 * labels[:, None]
    results = elmtorch.cross_validate(
        features, labels, model=LogisticRegression(), prevalence=0.01, repeats=2
    )
    (point,) = compute_operating_points(results, results.answered("LogisticRegression")).values()
    assert point["specificity"].mean == point["ppv"].mean == point["ppv"].high == 1
    assert 0.03 < point["ppv"].low < 0.3


def compute_perfect_intervals(labels, groups):
    zeros = np.zeros_like(labels)
    out_of_fold = OutOfFoldPredictions(
        sample_indices=np.arange(len(labels)),
        labels=labels,
        groups=groups,
        split_indices=zeros,
        repeat_indices=zeros,
        predictions={},
    )

    def compute_metrics(subset):
        is_case = subset.labels == 1
        return compute_operating_point(is_case, is_case)

    return compute_jackknife_intervals(out_of_fold, compute_metrics, OPERATING_POINT_METRICS)


def test_denominators_count_each_class_in_patients():
    patient_labels = np.repeat([1, 0], [5, 200])
    groups = np.repeat(np.arange(205), np.where(patient_labels, 20, 1))
    actual = compute_perfect_intervals(patient_labels[groups], groups)
    expected = compute_perfect_intervals(patient_labels, np.arange(205))
    for name in OPERATING_POINT_METRICS:
        assert actual[name] == pytest.approx(expected[name])
    assert actual["sensitivity"].low < 0.6


def test_macro_average_has_the_effective_size_of_its_rare_class():
    labels = np.repeat([0, 1, 2], [150, 150, 5])
    measures = compute_clinical_metrics(labels, np.eye(3)[labels] * 0.7 + 0.1, labels, None)
    assert measures["ppv"] == pytest.approx((1, 9 / (2 / 150 + 1 / 5)))
