"""The statistics behind the sections for reviewers. In the R calls, ``d`` is the fixture ``cohort``."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.special import expit

from elmtorch.evaluation import smooth_calibration
from elmtorch.evaluation.associations import count_parameters, estimate_associations
from elmtorch.evaluation.horizon_curves import HorizonPredictions
from elmtorch.evaluation.net_benefit import estimate_net_benefit, select_thresholds
from elmtorch.evaluation.smooth_calibration import fit_smooth_calibration
from elmtorch.evaluation.statistics import sample_size
from elmtorch.evaluation.statistics.coefficients import (
    fit_linear_coefficients,
    fit_log_hazard_ratios,
    fit_log_odds_ratios,
)
from elmtorch.schema import Column, Schema

pytestmark = pytest.mark.filterwarnings("error")

ROW_COUNT = 200
GROUPS = np.arange(ROW_COUNT)
CHECKED_POINTS = [0, 24, 49]
# confint.default(glm(y ~ age + male, binomial, d))
LOG_ODDS_RATIOS = np.array([[0.069330, 0.038994, 0.099666], [0.986833, 0.348983, 1.624682]])


@pytest.fixture(scope="module")
def cohort():
    rng = np.random.default_rng(0)
    age = rng.normal(60, 12, ROW_COUNT).round()
    is_male = rng.integers(0, 2, ROW_COUNT)
    score = (age - 60) / 20 + 0.7 * is_male
    latent = score + rng.logistic(size=ROW_COUNT)
    event_times = np.ceil(8 * rng.exponential(np.exp(-score)))
    censoring_times = rng.integers(1, 20, ROW_COUNT)
    columns = {
        "age": age,
        "male": is_male,
        "latent": latent,
        "y": (latent > 1).astype(int),
        "grade": np.digitize(latent, [-1, 0, 1]),
        "time": np.minimum(event_times, censoring_times),
        "event": (event_times <= censoring_times).astype(int),
        "risk": expit(score - 1 + rng.normal(0, 0.3, ROW_COUNT)),
    }
    return pd.DataFrame(columns)


@pytest.fixture(scope="module")
def design(cohort):
    return cohort[["age", "male"]].to_numpy(float)


@pytest.fixture
def make_table(cohort, make_samples):
    def create_table(columns, *values):
        features = torch.tensor(np.column_stack(values))
        samples = make_samples(row_count=ROW_COUNT, labels=cohort.y.to_numpy(), features=features)
        return replace(samples, schema=Schema(outcome=samples.outcome, columns=columns))

    return create_table


def test_odds_ratios_match_r(cohort, design):
    assert_allclose(fit_log_odds_ratios(design, cohort.y.to_numpy(), GROUPS), LOG_ODDS_RATIOS, atol=2e-6)
    # confint.default(MASS::polr(factor(grade) ~ age + male, d, Hess = TRUE)), whose Hessian is numerical
    expected = [[0.070541, 0.045860, 0.095221], [0.813146, 0.289449, 1.336844]]
    assert_allclose(fit_log_odds_ratios(design, cohort.grade.to_numpy(), GROUPS), expected, atol=1e-5)


def test_hazard_ratios_match_r(cohort, design):
    labels = cohort[["time", "event"]].to_numpy(float)
    # confint(coxph(Surv(time, event) ~ age + male, d))
    expected = [[0.040346, 0.025700, 0.054991], [0.645849, 0.311239, 0.980459]]
    assert_allclose(fit_log_hazard_ratios(design, labels, GROUPS), expected, atol=2e-6)
    # f = coxph(..., d[rep(1:200, each = 3), ], cluster = id); qt(.975, 199) * sqrt(diag(vcov(f)) * 200 / 199)
    expected = [[0.040597, 0.027518, 0.053676], [0.648186, 0.313237, 0.983134]]
    rows = GROUPS.repeat(3)
    assert_allclose(fit_log_hazard_ratios(design[rows], labels[rows], rows), expected, atol=2e-6)


def test_linear_coefficients_match_r(cohort, design):
    # f = lm(latent ~ age + male, d). sandwich::vcovHC(f) is wider for age, and confint(f) for male.
    expected = [[0.064222, 0.043970, 0.084474], [0.932604, 0.466082, 1.399126]]
    assert_allclose(fit_linear_coefficients(design, cohort.latent.to_numpy(), GROUPS), expected, atol=2e-6)


def test_collinear_and_separating_columns_have_no_estimate(cohort, design):
    labels = cohort.y.to_numpy()
    limits = fit_log_odds_ratios(np.c_[design, 1 - design[:, 1], np.ones(ROW_COUNT)], labels, GROUPS)
    assert np.isnan(limits[1:]).all()
    assert_allclose(limits[0], LOG_ODDS_RATIOS[0], atol=2e-6)

    is_separated = (labels == 1) & (GROUPS < 30)
    limits = fit_log_odds_ratios(np.c_[design, is_separated], labels, GROUPS)
    expected = fit_log_odds_ratios(design[~is_separated], labels[~is_separated], GROUPS[~is_separated])
    assert np.isnan(limits[2]).all()
    assert_allclose(limits[:2], expected, atol=1e-5)
    assert np.isnan(fit_log_odds_ratios(np.c_[design, cohort.latent], labels, GROUPS)).all()


def test_associations_use_own_units_and_omit_mostly_missing_column(cohort, make_table):
    sparse_values = np.where(GROUPS < 60, cohort.risk, np.nan)
    columns = [Column("age"), Column("sex", ["female", "male"]), Column("marker"), Column("constant")]
    samples = make_table(columns, cohort.age, cohort.male, sparse_values, np.ones(ROW_COUNT))
    associations = estimate_associations(samples)
    contrasts = [column.contrasts for column in associations.columns]
    assert contrasts == [["per 10"], ["male vs female"], ["per 0.1"]]
    assert_allclose(associations.adjusted[:2], LOG_ODDS_RATIOS * [[10], [1]], atol=2e-5)
    assert associations.excluded_names == ["marker"]
    assert np.isfinite(associations.unadjusted).all()
    assert count_parameters(samples) == 3


def test_associations_pool_rare_categories(make_table):
    codes = np.r_[2, 3, 3, (GROUPS[3:] > 60)]
    associations = estimate_associations(make_table([Column("ward", ["A", "B", "Smith", "Jones"])], codes))
    assert associations.columns[0].contrasts == ["A vs B", "(rare) vs B"]


def test_associations_have_no_adjusted_model_with_few_cases(make_table):
    values = np.random.default_rng(0).normal(size=(20, ROW_COUNT))
    associations = estimate_associations(make_table([Column(f"x{index}") for index in range(20)], *values))
    assert np.isnan(associations.adjusted).all()
    assert np.isfinite(associations.unadjusted).all()


def test_sample_sizes_match_pmsampsize():
    # pmsampsize("b", csrsquared = .288, parameters = 24, prevalence = .174)
    assert list(sample_size.compute_binary_sample_sizes(24, 0.288, 0.174).values()) == [623, 662, 221]
    # pmsampsize("c", rsquared = .2, parameters = 25, intercept = 1.9, sd = .6)
    assert list(sample_size.compute_continuous_sample_sizes(25, 0.2, None).values()) == [918, 401, 259]
    # pmsampsize("s", csrsquared = .051, parameters = 30, rate = .065, timepoint = 2, meanfup = 2.07)
    *sizes, risk_size = sample_size.compute_survival_sample_sizes(30, 0.051, 0.065 * 2.07, 2.07, 2).values()
    assert sizes == [5143, 1039]
    lower_rates = 0.065 - 1.96 * np.sqrt(0.065 / 2.07 / np.array([risk_size, risk_size - 1]))
    risk_errors = np.exp(-2 * lower_rates) - np.exp(-2 * 0.065)
    assert risk_errors[0] <= 0.05 < risk_errors[1]


def test_sample_size_for_mean_matches_manual_calculation():
    # qt(.975, 919) * 2 * sqrt(0.6 / 925) is 0.09997, and with 924 patients it is 0.10002.
    assert sample_size.compute_continuous_sample_sizes(5, 0.4, 2)[sample_size.MEAN_CRITERION] == 925


def test_smooth_calibration_matches_loess(cohort):
    risks = cohort.risk.to_numpy()
    curve = fit_smooth_calibration(risks, cohort.y.to_numpy(), GROUPS)
    assert_allclose(curve.predicted[CHECKED_POINTS], [0.101705, 0.362179, 0.633507], atol=1e-6)
    # predict(loess(y ~ risk, d, surface = "direct"), x, se = TRUE)
    assert_allclose(curve.observed[CHECKED_POINTS], [0.051321, 0.458368, 0.607502], atol=1e-6)
    assert curve.high[24] - curve.low[24] == pytest.approx(2 * 1.96 * 0.062533, rel=0.1)

    # The same for 1 - pseudo(survfit(Surv(time, event) ~ 1, d), 5)
    times, statuses = cohort[["time", "event"]].to_numpy().T
    predictions = HorizonPredictions(times=times, statuses=statuses, groups=GROUPS, risks=risks, horizon=5)
    observed = predictions.compute_smooth_calibration().observed
    assert_allclose(observed[CHECKED_POINTS], [0.230361, 0.755323, 0.979678], atol=1e-6)


def test_binning_barely_changes_smooth_calibration(monkeypatch):
    rng = np.random.default_rng(0)
    risks = rng.beta(1, 8, 5000)
    arguments = risks, rng.random(5000) < risks, np.arange(5000)
    binned_curve = fit_smooth_calibration(*arguments)
    monkeypatch.setattr(smooth_calibration, "MAX_RISK_BINS", 5000)
    assert_allclose(binned_curve, fit_smooth_calibration(*arguments), atol=0.002)


def test_repeated_rows_of_a_patient_do_not_narrow_intervals(cohort, design):
    rows = GROUPS.repeat(3)
    risks, labels = cohort.risk.to_numpy(), cohort.y.to_numpy()
    curve = fit_smooth_calibration(risks, labels, GROUPS)
    repeated_curve = fit_smooth_calibration(risks[rows], labels[rows], rows)
    expected_width = np.median(curve.high - curve.low)
    assert np.median(repeated_curve.high - repeated_curve.low) == pytest.approx(expected_width, rel=0.1)
    assert_allclose(fit_log_odds_ratios(design[rows], labels[rows], rows), LOG_ODDS_RATIOS, rtol=0.1)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(0, 60), st.integers(0, 3), st.floats(0, 1), st.floats(0, 1))
def test_band_contains_curve_for_tied_risks_and_any_prevalence(size, decimals, zero_fraction, prevalence):
    rng = np.random.default_rng(size)
    risks = rng.random(size).round(decimals) * (rng.random(size) >= zero_fraction)
    curve = fit_smooth_calibration(risks, rng.random(size) < prevalence, np.arange(size))
    assert (np.diff([0 * curve.low, curve.low, curve.observed, curve.high], axis=0) >= -1e-12).all()
    assert (curve.high <= 1).all()


@pytest.mark.parametrize("repeat_count", [1, 3])
def test_net_benefit_matches_r(cohort, repeat_count):
    rows = np.tile(GROUPS, repeat_count)
    labels, risks = cohort.y.to_numpy()[rows] == 1, cohort.risk.to_numpy()[rows]
    # t.test((d$risk >= t) * (d$y - (1 - d$y) * t / (1 - t)))
    expected = [[0.238750, 0.158046, 0.319454], [0.078333, 0.003929, 0.152738]]
    assert_allclose(estimate_net_benefit(labels, risks, rows, np.array([0.2, 0.4])), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("prevalence", "declared", "expected_max"),
    [(0.02, [], 0.094), (0.1, [], 0.36), (0.4, [0.075], 0.14), (0, [], 0.98), (1, [0.999], 0.999)],
)
def test_thresholds_follow_prevalence_or_declared_values(prevalence, declared, expected_max):
    thresholds = select_thresholds(prevalence, declared)
    assert thresholds[-1] == expected_max
    assert set(declared) <= set(thresholds)
