"""The integrated Brier score and median times, against the uncensored data and NumPy."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from lifelines import KaplanMeierFitter

from elmtorch.metrics.survival import (
    SurvivalState,
    compute_integrated_brier_scores,
    estimate_kaplan_meier,
    find_median_time,
)

GRID = np.arange(1.0, 11)


def simulate_cohort(row_count):
    """Return continuous event times and their true survival curves on ``GRID``."""
    rng = np.random.default_rng(0)
    hazards = 0.1 * np.exp(rng.normal(size=row_count))
    return rng.exponential(1 / hazards), np.exp(-hazards[:, None] * GRID)


def compute_uncensored_brier(event_times, survival, last_time):
    is_included = last_time >= GRID
    errors = np.square((event_times[:, None] > GRID) - survival).mean(axis=0)[is_included]
    return np.mean((errors[1:] + errors[:-1]) / 2) if len(errors) > 1 else errors[0]


@pytest.mark.parametrize("study_end", [10, 6.5, 4, 1])
def test_administrative_censoring_gives_the_uncensored_score(study_end):
    event_times, survival = simulate_cohort(300)
    actual = compute_integrated_brier_scores(
        event_times.clip(max=study_end), event_times <= study_end, survival, GRID
    )
    assert actual.mean() == pytest.approx(compute_uncensored_brier(event_times, survival, study_end))


def test_censoring_at_grid_times_gives_the_uncensored_score():
    event_times, survival = simulate_cohort(40_000)
    event_times = np.ceil(event_times)
    censoring_times = np.random.default_rng(1).integers(1, 8, len(event_times))
    times = np.minimum(event_times, censoring_times)
    actual = compute_integrated_brier_scores(times, event_times <= censoring_times, survival, GRID)
    assert actual.mean() == pytest.approx(compute_uncensored_brier(event_times, survival, 7), abs=0.002)


@given(st.lists(st.tuples(st.integers(1, 12), st.booleans()), min_size=2, max_size=30))
def test_constant_prediction_scores_as_the_kaplan_meier_curve_implies(observations):
    times, events = np.array(observations, float).T
    curve = KaplanMeierFitter().fit(times, events).predict(GRID).to_numpy()
    errors = (curve * 0.7**2 + (1 - curve) * 0.3**2)[(times.max() >= GRID) | (curve == 0)]
    expected = np.mean((errors[1:] + errors[:-1]) / 2) if len(errors) > 1 else errors[0]
    actual = compute_integrated_brier_scores(times, events, np.full((len(times), len(GRID)), 0.3), GRID)
    assert actual.mean() == pytest.approx(expected)


def test_fold_without_follow_up_is_excluded_from_the_pooled_score():
    events = np.array([1.0, 0])
    tallies = [
        SurvivalState.from_predictions(
            times, events, events, compute_integrated_brier_scores(times, events, np.full((2, 10), 0.5), GRID)
        )
        for times in (np.array([0.2, 0.5]), np.array([3.0, 12]))
    ]
    assert np.isnan(tallies[0].compute_scores()["integrated_brier"])
    assert (tallies[0] + tallies[1]).compute_scores()["integrated_brier"] == pytest.approx(0.25)


@pytest.mark.parametrize("row_count", [1, 2, 23, 24, 98, 1000])
def test_median_of_consecutive_times(row_count):
    curve = estimate_kaplan_meier(np.arange(1.0, row_count + 1), np.ones(row_count))
    assert find_median_time(*curve) == (row_count + 1) / 2


@given(st.lists(st.integers(1, 9), min_size=1, max_size=40))
def test_median_without_censoring_is_the_sample_median(values):
    times = np.array(values, float)
    assert find_median_time(*estimate_kaplan_meier(times, np.ones(len(times)))) == np.median(times)
    assert find_median_time(
        *estimate_kaplan_meier(times, np.zeros(len(times)), for_censoring=True)
    ) == np.median(times)


@pytest.mark.parametrize(
    ("events", "expected"), [([1, 1, 0, 1], 3), ([1, 1, 0, 0], 2), ([1, 0, 0, 0], np.nan)]
)
def test_median_with_censoring(events, expected):
    curve = estimate_kaplan_meier(np.arange(1.0, 5), np.array(events, float))
    assert find_median_time(*curve) == pytest.approx(expected, nan_ok=True)
