"""Confidence intervals and variances, against SciPy, published figures and a jackknife."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.metrics import roc_auc_score

from elmtorch.evaluation.statistics import auc_interval, corrected_interval
from elmtorch.evaluation.statistics.estimates import Estimate, estimate_from_influence
from elmtorch.evaluation.statistics.hypothesis_tests import compare_with_chance, run_t_test
from elmtorch.evaluation.statistics.intervals import compute_interval
from elmtorch.metrics.classification import compute_auc_influence, count_effective_samples

QUANTILES = stats.t.ppf([0.025, 0.975], 9)


def test_corrected_interval_without_shared_rows_is_student_interval():
    scores = np.random.default_rng(0).normal(0.8, 0.02, 25)
    expected = stats.ttest_1samp(scores, 0).confidence_interval()
    assert corrected_interval(scores, test_share=1e-12)[1:] == pytest.approx(expected)


def test_corrected_interval_with_many_repeats_keeps_the_width_of_one_repeat():
    scores = np.random.default_rng(0).normal(0.8, 0.05, 5000)
    _, low, high = corrected_interval(scores, test_share=0.2)
    assert (high - low) / 2 == pytest.approx(1.96 * 0.05 * (1 / 5 + 1 / 4) ** 0.5, rel=0.03)


@pytest.mark.parametrize("success_count", [0, 2, 130, 249])
def test_interval_with_binomial_variance_is_wilson_interval(success_count):
    expected = stats.binomtest(success_count, 249).proportion_ci(method="wilson")
    proportion = success_count / 249
    estimate = Estimate(proportion, proportion * (1 - proportion) / 249, degrees_of_freedom=np.inf)
    assert compute_interval(estimate, case_count=249)[1:] == pytest.approx(expected, abs=1e-9)


def test_variance_factor_divides_the_sample_size_of_a_proportion():
    expected = stats.binomtest(10, 50).proportion_ci(method="wilson")
    estimate = Estimate(0.2, 0.2 * 0.8 / 100, degrees_of_freedom=np.inf)
    assert compute_interval(estimate, case_count=100, factor=2)[1:] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("bounds", "expected"),
    [
        ((-np.inf, np.inf), 0.6 + 0.1 * QUANTILES),
        ((0, np.inf), 0.6 * np.exp(0.1 / 0.6 * QUANTILES)),
        ((-np.inf, 1), 1 - 0.4 * np.exp(-0.1 / 0.4 * QUANTILES)),
        ((-1, 1), np.tanh(np.arctanh(0.6) + 0.1 / (1 - 0.6**2) * QUANTILES)),  # Fisher's z
    ],
)
def test_student_interval_is_on_the_scale_that_removes_the_bounds(bounds, expected):
    assert compute_interval(Estimate(0.6, 0.1**2, 9), bounds=bounds)[1:] == pytest.approx(expected)


@given(st.floats(0.01, 0.99), st.floats(1e-5, 0.1), st.sampled_from([None, 10, 500]), st.floats(1, 2))
def test_chance_level_at_a_limit_of_the_interval_has_p_of_alpha(score, variance, case_count, factor):
    estimate = Estimate(score, variance, 20)
    low = compute_interval(estimate, case_count, (0, np.inf), factor).low
    assert compare_with_chance(estimate, low, case_count, (0, np.inf), factor).p == pytest.approx(0.05)


@given(st.lists(st.floats(0, 1), min_size=2, max_size=30), st.integers(2, 10_000))
def test_interval_of_a_proportion_is_in_range_and_has_positive_width(scores, case_count):
    mean, low, high = corrected_interval(scores, 0.2, case_count)
    assert 0 <= low <= mean <= high <= 1
    assert low < high


def test_interval_of_a_loss_is_clipped_at_zero():
    assert corrected_interval([0.01, 0.02, 3.0], 0.2).low == 0


def test_corrected_interval_ignores_nan_scores():
    assert corrected_interval([0.6, np.nan, 0.8], 0.2) == corrected_interval([0.6, 0.8], 0.2)


def test_corrected_interval_of_one_split_has_nan_limits():
    assert corrected_interval([0.6], 0.3) == pytest.approx((0.6, np.nan, np.nan), nan_ok=True)


def test_effective_sample_counts_are_in_groups():
    labels = np.repeat([0, 1], [12, 6])
    groups = np.arange(18) // 3
    counts = count_effective_samples(labels, groups, 1)
    assert (counts["accuracy"], counts["sensitivity"], counts["specificity"]) == (6, 2, 4)
    assert counts["auc"] == pytest.approx(4 / (1 / 2 + 1 / 4))


def test_delong_variance_matches_hanley_and_mcneil_ct_ratings():
    # Published for these 109 ratings: an AUC of 0.8932 with a DeLong standard error of 0.0307.
    ratings = np.tile(np.arange(5) / 5, 2).repeat([33, 6, 6, 11, 2, 3, 2, 2, 11, 33])
    labels = np.repeat([0, 1], [58, 51])
    auc, influence = compute_auc_influence(labels, np.column_stack([1 - ratings, ratings]))
    estimate = estimate_from_influence(auc, influence, labels, np.arange(109))
    assert (estimate.mean, estimate.variance**0.5) == pytest.approx((0.8932, 0.0307), abs=5e-5)


def test_auc_test_against_chance_has_brunner_munzel_degrees_of_freedom():
    labels = np.repeat([0, 1], [40, 8])
    scores = np.random.default_rng(0).normal(size=48) + labels
    estimate = estimate_from_influence(
        *compute_auc_influence(labels, np.c_[-scores, scores]), labels, np.arange(48)
    )
    expected = stats.brunnermunzel(scores[:40], scores[40:]).pvalue
    assert run_t_test(estimate._replace(mean=estimate.mean - 0.5)).p == pytest.approx(expected)


def test_auc_of_one_case_has_nan_limits():
    scores = np.linspace(0, 1, 20)
    interval = auc_interval((np.arange(20) == 15).astype(int), np.c_[1 - scores, scores], np.arange(20))
    assert interval == pytest.approx((15 / 19, np.nan, np.nan), nan_ok=True)


def test_multiclass_auc_variance_with_mixed_groups_matches_a_group_jackknife():
    rng = np.random.default_rng(2)
    groups = np.arange(60).repeat(3)
    labels = np.where(rng.random(180) < 0.8, groups % 3, rng.integers(3, size=180))
    probabilities = np.exp(np.eye(3)[labels] + rng.normal(size=(60, 3))[groups])
    probabilities /= probabilities.sum(axis=1, keepdims=True)
    replicates = [
        compute_auc_influence(labels[groups != group], probabilities[groups != group])[0]
        for group in range(60)
    ]

    estimate = estimate_from_influence(*compute_auc_influence(labels, probabilities), labels, groups)

    assert estimate.mean == pytest.approx(roc_auc_score(labels, probabilities, multi_class="ovr"))
    assert estimate.variance == pytest.approx(59 * np.var(replicates), rel=0.1)
