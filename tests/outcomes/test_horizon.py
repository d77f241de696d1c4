"""Statistics at a horizon, against values from R's packages survival and riskRegression."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

import elmtorch
from elmtorch import InputError
from elmtorch.cli import main
from elmtorch.data import as_samples
from elmtorch.evaluation.config import Analysis
from elmtorch.evaluation.fold_cache import compute_data_hash
from elmtorch.evaluation.horizon_curves import HorizonPredictions
from elmtorch.metrics.horizon import (
    compute_horizon_influences,
    compute_incidence_influence,
    compute_net_benefit_influence,
)
from elmtorch.metrics.survival import estimate_cumulative_incidence
from elmtorch.outcomes import Survival

# In R, d <- data.frame(time, status, risk). Events, competing events and censoring are tied with each other.
TIMES = np.array([1, 2, 2, 2, 3, 4, 4, 5, 5, 6, 7, 7, 8, 9, 10, 11, 12, 13, 14, 15.0])
STATUSES = np.array([1, 1, 2, 0, 0, 1, 1, 2, 0, 1, 0, 2, 1, 0, 1, 2, 0, 1, 0, 0.0])
RISKS = np.array([80, 55, 30, 40, 20, 60, 25, 50, 35, 70, 45, 15, 40, 30, 55, 10, 25, 40, 5, 20]) / 100
HORIZON = 8.5
STATUSES_BY_MODE = {"competing": STATUSES, "censored": STATUSES % 2}

follow_up = st.lists(st.tuples(st.integers(0, 6), st.integers(0, 2)), min_size=1, max_size=25)


def compute_scores(times, statuses, risks, horizon):
    outcome = Survival(times=[horizon], competing=["2"], horizon=horizon)
    labels = np.column_stack([times, statuses])
    predictions = {"incidence": risks[:, None], "horizon_incidence": risks}
    secondary = outcome.compute_secondary_metrics(labels, predictions)
    return outcome.compute_metrics(labels, predictions) | {name: pair[0] for name, pair in secondary.items()}


@pytest.mark.parametrize(
    ("mode", "auc", "brier_score"),
    [("censored", 0.8615055603, 0.1529306818), ("competing", 0.8549146160, 0.1501458333)],
)
def test_auc_and_brier_score_match_risk_regression(mode, auc, brier_score):
    # Score(list(matrix(d$risk)), Hist(time, status) ~ 1, d, times = 8.5, cause = 1)
    scores = compute_scores(TIMES, STATUSES_BY_MODE[mode], RISKS, HORIZON)
    assert scores["horizon_auc"] == pytest.approx(auc)
    assert scores["horizon_brier"] == pytest.approx(brier_score)
    assert scores["integrated_brier"] == pytest.approx(brier_score)


@pytest.mark.parametrize(
    ("mode", "expected", "standard_error"),
    [("censored", 0.3795454545, 0.1283006655), ("competing", 0.3446969697, 0.1160687497)],
)
def test_observed_risk_and_its_standard_error_match_survfit(mode, expected, standard_error):
    # summary(survfit(Surv(time, factor(status)) ~ 1, d), times = 8.5)
    statuses = STATUSES_BY_MODE[mode]
    incidence, influence = compute_incidence_influence(TIMES, statuses, HORIZON)
    assert incidence == pytest.approx(expected)
    assert np.linalg.norm(influence) == pytest.approx(standard_error)
    scores = compute_scores(TIMES, statuses, RISKS, HORIZON)
    assert scores["observed_expected_ratio"] == pytest.approx(expected / RISKS.mean())


@pytest.mark.parametrize(("mode", "expected"), [("censored", 0.1952380952), ("competing", 0.1507936508)])
def test_net_benefit_matches_survfit_of_the_treated(mode, expected):
    # With f from survfit on d[d$risk >= 0.4, ]: mean(d$risk >= 0.4) * (f - (1 - f) * 0.4 / 0.6)
    benefit, _ = compute_net_benefit_influence(TIMES, STATUSES_BY_MODE[mode], RISKS >= 0.4, 0.4, HORIZON)
    assert benefit == pytest.approx(expected)


def test_concordance_with_competing_events_matches_r():
    # concordance(Surv(ifelse(status == 2, 99, time), status == 1) ~ risk, d, reverse = TRUE)
    assert compute_scores(TIMES, STATUSES, RISKS, HORIZON)["c_index"] == pytest.approx(0.8366336634)


def test_statistics_without_early_censoring_are_those_of_a_binary_outcome():
    times = np.where(STATUSES == 0, HORIZON, TIMES)  # administrative censoring at the horizon itself
    is_case = (STATUSES == 1) & (times <= HORIZON)
    assert compute_scores(times, STATUSES, RISKS, HORIZON)["horizon_auc"] == pytest.approx(
        roc_auc_score(is_case, RISKS)
    )
    is_treated = RISKS >= 0.3
    row_benefits = is_treated * np.where(is_case, 1, -0.3 / 0.7)
    benefit, influence = compute_net_benefit_influence(times, STATUSES, is_treated, 0.3, HORIZON)
    assert benefit == pytest.approx(row_benefits.mean())
    np.testing.assert_allclose(influence, (row_benefits - benefit) / len(times), atol=1e-12)


@given(follow_up, st.sampled_from([0.5, 2.0, 3.5, 6.0, 7.0]))
def test_all_estimates_of_the_observed_risk_agree(rows, horizon):
    times, statuses = np.array(rows, float).T
    incidence, influence = compute_incidence_influence(times, statuses, horizon)
    weighted_mean = compute_scores(times, statuses, np.full(len(times), 0.5), horizon)["observed_risk"]
    assert weighted_mean == pytest.approx(incidence, nan_ok=True)
    assert influence.sum() == pytest.approx(0, abs=1e-12)
    step_times, curve = estimate_cumulative_incidence(times, statuses)
    if not np.isnan(incidence):
        assert np.r_[0, curve][step_times.searchsorted(horizon, "right")] == pytest.approx(incidence)


@pytest.mark.parametrize("horizon", [7.0, HORIZON])  # patients are censored at 7
def test_influences_are_the_derivatives_by_each_rows_weight(horizon):
    copy_count = 100
    rows = np.arange(len(TIMES)).repeat(copy_count)
    influences = compute_horizon_influences(TIMES, STATUSES, RISKS, horizon)
    for row in range(len(TIMES)):
        more, fewer = (
            compute_scores(TIMES[indices], STATUSES[indices], RISKS[indices], horizon)
            for indices in (np.append(rows, row), np.delete(rows, row * copy_count))
        )
        for name, influence in influences.items():
            assert influence[row] == pytest.approx((more[name] - fewer[name]) * copy_count / 2, abs=1e-5), (
                name
            )


def test_repeated_rows_of_a_patient_do_not_narrow_the_intervals():
    def compute_intervals(copy_count):
        rows = np.arange(len(TIMES)).repeat(copy_count)
        predictions = HorizonPredictions(
            times=TIMES[rows], statuses=STATUSES[rows], groups=rows, risks=RISKS[rows], horizon=HORIZON
        )
        return [
            predictions.compute_calibration_bins()[-1].observed_risk,
            predictions.compute_net_benefit(0.3),
        ]

    np.testing.assert_allclose(compute_intervals(4), compute_intervals(1))


def make_cohort(row_count, seed, event_rate):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.normal(size=(row_count, 2)), columns=["marker", "age"])
    mean_times = np.exp(-table.to_numpy()) / [event_rate, 0.1]
    ends = np.column_stack([rng.uniform(0, 40, row_count), rng.exponential(mean_times)])
    return table.assign(time=ends.min(axis=1), status=ends.argmin(axis=1))


def test_study_and_saved_model_detect_overestimated_external_risks(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    make_cohort(200, 0, event_rate=0.12).to_csv("cohort.csv", index=False)
    make_cohort(400, 1, event_rate=0.03).to_csv("external.csv", index=False)
    data_flags = "--data.path cohort.csv --data.target status --data.time time --data.competing 2"
    study_flags = "--data.folds 3 --data.repeats 1 --model.scale 0.5 --external external.csv --out study"
    main(f"cross-validate {data_flags} {study_flags} --horizon 7.5 --thresholds 0.123".split())
    assert "Observed-to-expected ratio" in capsys.readouterr().out

    results = json.loads(Path("study/results.json").read_text())
    internal_scores = results["models"]["ELM"]
    external_scores = results["external"]["models"]["ELM"]
    assert (
        internal_scores["observed_expected_ratio"]["low"]
        < 1
        < internal_scores["observed_expected_ratio"]["high"]
    )
    assert external_scores["observed_expected_ratio"]["high"] < 0.7
    assert external_scores["horizon_auc"]["low"] > 0.6
    assert "incidence_7.5" in pd.read_csv("study/predictions.csv")
    page = Path("study/report.html").read_text(encoding="utf-8")
    for prefix in ("", "external_"):
        for name in ("horizon_calibration", "horizon_decision", "cumulative_incidence"):
            assert f"figures/{prefix}{name}.svg" in page

    assert 0.123 in pd.read_csv("study/tables/external_horizon_decision.csv")["Threshold"].tolist()

    predictor = elmtorch.load("study")
    ratio = predictor.validate("external.csv", horizon=7.5).interval("ELM", "observed_expected_ratio")
    assert list(ratio) == pytest.approx(list(external_scores["observed_expected_ratio"].values()))
    expected_risk = predictor.validate("external.csv", horizon=3).interval("ELM", "expected_risk").mean
    assert expected_risk == pytest.approx(predictor.predict_incidence("external.csv", [3]).mean(axis=None))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"horizon": 1825}, "end of follow-up"),
        ({"horizon": 5, "date": -make_cohort(60, 0, 0.1)["time"].to_numpy()}, "In the test samples"),
        ({"horizon": 1e-6}, "first event"),
        ({"horizon": float("nan")}, "positive number"),
        ({"horizon": 5, "time": None, "competing": None, "drop": "time"}, "applies to survival"),
    ],
)
def test_invalid_horizon_raises(settings, message):
    with pytest.raises(InputError, match=message):
        elmtorch.cross_validate(
            make_cohort(60, 0, 0.1), "status", **{"time": "time", "competing": 2} | settings
        )


def test_cox_baseline_fits_each_cause_and_horizons_do_not_share_cached_folds():
    samples = as_samples(make_cohort(150, 0, 0.1), "status", time="time", competing=2)
    model = {"estimator": "elmtorch.evaluation.cox.CoxRegression"}
    results = elmtorch.cross_validate(samples, model=model, holdout=0.4, repeats=1, horizon=8)
    (cox_results,) = results.models.values()
    marker, age = samples.features[results.splits[0].test].T.numpy()
    hazards = 0.1 * np.exp([marker, age])
    true_incidence = hazards[0] / hazards.sum(axis=0) * (1 - np.exp(-8 * hazards.sum(axis=0)))
    assert np.corrcoef(cox_results.folds[0].predictions["horizon_incidence"], true_incidence)[0, 1] > 0.95
    assert compute_data_hash(Analysis(horizon=9).apply_horizon(samples)) != results.data_hash
