"""Hypothesis tests and rankings, against SciPy, published figures and explicit formulas."""

import numpy as np
import pytest
from scipy import stats
from sklearn.datasets import make_moons
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import RepeatedStratifiedKFold, cross_val_score
from sklearn.svm import SVC

from elmtorch.evaluation.statistics import auc_interval, corrected_t_test, friedman, holm, paired_auc_test


def make_binary_probabilities(positive_scores):
    return np.column_stack([1 - positive_scores, positive_scores])


def test_corrected_t_test_matches_scikit_learn_example():
    # "Statistical comparison of models using grid search" prints t = 0.750 and a one-sided p of 0.227.
    X, y = make_moons(noise=0.352, random_state=1, n_samples=100)
    cv = RepeatedStratifiedKFold(n_splits=10, n_repeats=10, random_state=0)
    rbf_scores = cross_val_score(SVC(kernel="rbf"), X, y, scoring="roc_auc", cv=cv)
    linear_scores = cross_val_score(SVC(kernel="linear"), X, y, scoring="roc_auc", cv=cv)
    difference = corrected_t_test(rbf_scores, linear_scores, test_share=0.1)
    assert (difference.statistic, difference.p / 2) == pytest.approx((0.750, 0.227), abs=5e-4)


def test_corrected_t_test_without_shared_rows_is_paired_t_test():
    first_scores, second_scores = np.random.default_rng(0).normal([[0.8], [0.79]], 0.02, (2, 25))
    expected = stats.ttest_rel(first_scores, second_scores).pvalue
    assert corrected_t_test(first_scores, second_scores, test_share=1e-12).p == pytest.approx(expected)


def test_corrected_t_test_of_one_split_is_not_significant():
    assert corrected_t_test([0.9], [0.1], test_share=0.3).p == 1


def test_holm_matches_worked_example():
    assert holm([0.01, 0.04, 0.03, 0.005]) == pytest.approx([0.03, 0.06, 0.06, 0.02])
    assert holm([0.6, 0.7]).tolist() == [1, 1]


def test_paired_auc_test_matches_delong_formula():
    is_case = np.arange(60) % 3 == 0
    scores = (np.random.default_rng(0).normal(size=(2, 60)) + [[1.5], [0.5]] * is_case).round(1)
    wins = (
        np.sign(scores[:, is_case, None] - scores[:, None, ~is_case]) / 2 + 0.5
    )  # [models, cases, controls]
    covariance = np.cov(wins.mean(axis=2)) / 20 + np.cov(wins.mean(axis=1)) / 40
    contrast = np.array([1, -1])
    expected_statistic = contrast @ wins.mean(axis=(1, 2)) / (contrast @ covariance @ contrast) ** 0.5
    expected_mean = roc_auc_score(is_case, scores[0]) - roc_auc_score(is_case, scores[1])

    first, second = map(make_binary_probabilities, scores)
    difference = paired_auc_test(is_case.astype(int), first, second, np.arange(60))

    assert difference.statistic == pytest.approx(expected_statistic)
    assert difference.mean == pytest.approx(expected_mean)


def test_auc_test_and_interval_are_unchanged_by_repeated_rows_of_a_group():
    labels = np.arange(40) % 2
    first, second = map(make_binary_probabilities, np.random.default_rng(1).random((2, 40)))
    groups = np.arange(40)
    repeated = groups.repeat(7)

    expected_difference = paired_auc_test(labels, first, second, groups)
    actual_difference = paired_auc_test(labels[repeated], first[repeated], second[repeated], repeated)
    assert actual_difference == pytest.approx(expected_difference)
    expected_interval = auc_interval(labels, first, groups)
    assert auc_interval(labels[repeated], first[repeated], repeated) == pytest.approx(expected_interval)


def test_friedman_matches_scipy_p_value_and_demsar_critical_difference():
    score_matrix = np.random.default_rng(0).random((4, 14)).round(1) + np.array([[0], [0.1], [0], [2]])
    ranking = friedman(dict(zip("abcd", score_matrix, strict=True)))
    assert ranking.p == pytest.approx(stats.friedmanchisquare(*score_matrix).pvalue)
    assert ranking.critical_difference == pytest.approx(1.25, abs=0.005)  # 4 models on 14 data sets
    assert ranking.ranks["d"] == pytest.approx(1)
    assert sum(ranking.ranks.values()) == pytest.approx(10)
    assert ranking.winner == "d"


def test_friedman_with_four_wins_out_of_four_has_no_winner():
    ranking = friedman({"a": [0.9] * 4, "b": [0.8] * 4})
    assert ranking.p == 0.125
    assert ranking.winner is None


def test_friedman_with_equal_scores_reports_no_difference():
    assert "cannot be told apart" in friedman(dict.fromkeys("abc", (1, 1))).text
