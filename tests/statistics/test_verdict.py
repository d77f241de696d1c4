"""Verdicts on given scores, and their error rates in simulated studies."""

import false_winners
import interval_coverage
import numpy as np
import pytest
from simulated_studies import LEFT_HALF, LINEAR, Design

from elmtorch.evaluation.statistics import judge_external, judge_folds
from elmtorch.outcomes import Classes

TEST_FRACTION = 0.2


def make_fold_scores(mean, seed):
    """Return 25 scores with exactly this mean, and a standard deviation of about 0.02."""
    noise = np.random.default_rng(seed).normal(size=25)
    return mean + 0.02 * (noise - noise.mean())


@pytest.mark.parametrize(
    ("means", "expected_headline", "expected_winner"),
    [
        ([0.9, 0.7, 0.6], "a is the best model.", "a"),
        ([0.9, 0.899, 0.6], "a leads, but cannot be told apart from b.", None),
        ([0.9, 0.899, 0.898], "The models cannot be told apart.", None),
        ([0.51, 0.3, 0.2], "No model is shown to do better than chance.", None),
        ([0.8], "a does better than chance.", None),
        ([0.3], "a is not shown to do better than chance.", None),
        ([np.nan], "There is no verdict.", None),
    ],
)
def test_verdict_headline_and_winner_follow_the_scores(means, expected_headline, expected_winner):
    scores = {"abc"[index]: make_fold_scores(mean, seed=index) for index, mean in enumerate(means)}
    verdict = judge_folds(scores, TEST_FRACTION)
    assert verdict.headline == expected_headline
    assert verdict.winner == expected_winner


def test_margin_that_wins_against_one_model_does_not_win_against_many():
    scores = {"a": make_fold_scores(0.84, seed=0), "b": make_fold_scores(0.80, seed=1)}
    assert judge_folds(scores, TEST_FRACTION).winner == "a"
    scores |= {str(seed): make_fold_scores(0.79, seed) for seed in range(2, 16)}
    assert judge_folds(scores, TEST_FRACTION).winner is None


def test_min_variance_keeps_stable_scores_from_beating_chance():
    scores = {"a": make_fold_scores(0.7, seed=0)}
    assert judge_folds(scores, TEST_FRACTION).beats_chance
    assert not judge_folds(scores, TEST_FRACTION, min_variance=1 / 12).beats_chance


def test_identical_models_have_a_p_value_of_one():
    assert judge_folds({"a": np.ones(25), "b": np.ones(25)}, TEST_FRACTION).p_leader == {"b": 1}


def test_external_verdict_needs_enough_groups_and_both_classes():
    rng = np.random.default_rng(0)
    outcome = Classes(classes=["a", "b"])
    labels = np.arange(200) % 2
    scores_by_model = {"informative": 2 * labels + rng.normal(size=200), "random": rng.random(200)}
    predictions = {
        name: {"probabilities": np.column_stack([1 - scores, scores])}
        for name, scores in scores_by_model.items()
    }
    distinct_groups = np.arange(200)
    two_groups = labels

    assert judge_external(outcome, labels, predictions, distinct_groups).winner == "informative"
    assert judge_external(outcome, labels, predictions, two_groups).winner is None
    assert judge_external(outcome, np.zeros_like(labels), predictions, distinct_groups).leader is None


def test_verdict_with_random_labels_rarely_names_a_winner():
    design = Design(30, 2, repeat_count=1, mean_row_count=3)
    claims = [false_winners.run_trial(seed, design) for seed in range(100)]
    error_rates = dict(zip(false_winners.CLAIMS, np.mean(claims, axis=0), strict=True))
    assert error_rates["No signal: a winner of four"] <= 0.01
    assert error_rates["The best of four beats chance"] <= 0.05
    assert error_rates["A lone model beats chance"] <= 0.05
    assert error_rates["A winner of two equals"] <= 0.12  # nominally 5%; 100 seeds add noise


@pytest.mark.parametrize(
    ("protocol", "seed_count", "min_percentage"),
    [("folds", 100, 90), pytest.param("external", 200, 92, marks=pytest.mark.slow)],
)
def test_intervals_with_several_rows_per_patient_cover_the_true_auc(protocol, seed_count, min_percentage):
    design = Design(40, 1, repeat_count=1, mean_row_count=3, protocol=protocol)
    coverage = interval_coverage.measure_coverage((design, LINEAR, LEFT_HALF), range(seed_count))
    assert coverage["auc"] >= min_percentage
