import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lifelines import CoxPHFitter, KaplanMeierFitter
from lifelines.utils import concordance_index
from sklearn.model_selection import cross_val_score

import elmtorch
from elmtorch import ELMSurvival, InputError
from elmtorch.evaluation.cox import CoxRegression
from elmtorch.evaluation.statistics.estimates import estimate_from_influence
from elmtorch.functional.cox import PartialLikelihood
from elmtorch.functional.ridge import RidgePath
from elmtorch.metrics.survival import (
    compute_concordance_influence,
    compute_integrated_brier_scores,
    estimate_kaplan_meier,
)
from elmtorch.outcomes import Survival


def make_cohort(row_count, seed=0, with_ties=False, nonlinearity=0.0):
    """Simulate exponential event times and uniform censoring. Return features, labels and the true risk."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(row_count, 4))
    risk = x[:, 0] - 0.5 * x[:, 1] + nonlinearity * (x[:, 2] ** 2 - 1)
    event_times = rng.exponential(10 * np.exp(-risk))
    censoring_times = rng.uniform(0, 40, row_count)
    times = np.minimum(event_times, censoring_times)
    y = np.empty(row_count, dtype=[("status", bool), ("days", float)])
    y["status"] = event_times <= censoring_times
    y["days"] = np.ceil(times / 3) if with_ties else times
    return x, y, risk


def fit_lifelines_cox(x, y, ridge):
    # lifelines penalizes the coefficients of standardized columns, and averages the log-likelihood.
    penalty = ridge * y["status"].mean() / len(x) / x.var(axis=0, ddof=1)
    table = pd.DataFrame(x).add_prefix("x").assign(days=y["days"], status=y["status"])
    return CoxPHFitter(penalizer=penalty).fit(table, "days", "status", fit_options={"precision": 1e-12})


def make_likelihood(y, weights=None):
    weights = np.ones(len(y)) if weights is None else weights
    return PartialLikelihood(y["days"], y["status"].astype(float), weights)


@pytest.mark.parametrize(
    ("row_count", "with_ties", "ridge"), [(200, False, 1e-6), (200, True, 1e-6), (60, True, 20.0)]
)
def test_cox_readout_matches_lifelines(row_count, with_ties, ridge):
    x, y, _ = make_cohort(row_count, with_ties=with_ties)
    weights = torch.ones(row_count).double()
    ridges = torch.tensor([ridge]).double()
    path = RidgePath(torch.tensor(x), torch.zeros(row_count, 1).double(), weights)
    path.fit_cox_targets(make_likelihood(y), ridges)
    coefficients = path.solve_readout(ridges, torch.ones_like(ridges))[0][:, 0]
    np.testing.assert_allclose(coefficients, fit_lifelines_cox(x, y, ridge).params_, atol=2e-4)


@pytest.mark.parametrize("hidden", [6, 90])
def test_elm_readout_matches_lifelines_on_hidden_layer(hidden):
    x, y, _ = make_cohort(70, with_ties=True)
    model = ELMSurvival(hidden=hidden, ridge=5.0, scale=1.0, calibration="none").fit(x, y).model_
    basis = model.network.basis(model.preprocessing(torch.tensor(x))).numpy()
    expected = fit_lifelines_cox(basis, y, ridge=5.0).params_
    np.testing.assert_allclose(model.network.readout.weight[0], expected, atol=1e-3)


def test_likelihood_slope_and_baseline_hazard_match_lifelines():
    x, y, _ = make_cohort(2000)
    reference = fit_lifelines_cox(x[:, :1], y, ridge=1e-9)
    scores = (x[:, 0] - x[:, 0].mean()) * reference.params_.iloc[0]
    likelihood = make_likelihood(y)
    loss, _ = likelihood.evaluate(scores)
    assert loss == pytest.approx(-reference.log_likelihood_)
    assert likelihood.fit_slope(scores / 7) == pytest.approx(7, rel=1e-3)
    expected_hazard = reference.baseline_cumulative_hazard_.iloc[:, 0]
    np.testing.assert_allclose(likelihood.compute_baseline_hazard(scores), expected_hazard, rtol=1e-6)


@given(seed=st.integers(0, 10**6))
def test_residuals_with_ties_and_weights_match_finite_differences(seed):
    x, y, _ = make_cohort(25, seed, with_ties=True)
    scores = x[:, 0]
    weights = np.exp(x[:, 1])
    step = 1e-6 * x[:, 2]
    likelihood = make_likelihood(y, weights)
    _, residuals = likelihood.evaluate(scores)
    forward_loss, _ = likelihood.evaluate(scores + step)
    backward_loss, _ = likelihood.evaluate(scores - step)
    assert (forward_loss - backward_loss) / 2 == pytest.approx(-weights * residuals @ step, abs=1e-11)


@given(seed=st.integers(0, 10**6), row_count=st.integers(12, 80))
def test_concordance_and_kaplan_meier_match_lifelines(seed, row_count):
    x, y, _ = make_cohort(row_count, seed, with_ties=True)
    times = y["days"]
    events = y["status"].astype(float)
    risks = x[:, 0].round()
    concordance, _ = compute_concordance_influence(times, events, risks)
    assert concordance == pytest.approx(concordance_index(times, -risks, events))
    distinct_times, survival = estimate_kaplan_meier(times, events)
    expected_survival = KaplanMeierFitter().fit(times, events).predict(distinct_times)
    np.testing.assert_allclose(survival, expected_survival, atol=1e-12)


def test_concordance_variance_matches_jackknife_over_patients():
    _, y, patient_risks = make_cohort(300)
    groups = np.arange(300).repeat(np.arange(300) % 3 + 1)  # one to three rows for each patient
    times = y["days"][groups]
    events = y["status"][groups].astype(float)
    risks = patient_risks[groups]
    replicates = []
    for group in range(300):
        mask = groups != group
        concordance, _ = compute_concordance_influence(times[mask], events[mask], risks[mask])
        replicates.append(concordance)
    concordance, influence = compute_concordance_influence(times, events, risks)
    estimate = estimate_from_influence(concordance, influence, events.astype(int), groups)
    assert estimate.variance == pytest.approx(299 * np.var(replicates), rel=0.05)


def test_brier_scores_match_manual_calculation():
    times = np.array([1.0, 2, 3, 5])
    events = np.array([1.0, 0, 1, 0])
    scores = compute_integrated_brier_scores(times, events, np.tile([0.8, 0.4], (4, 1)), [1.5, 4])
    # One of the three patients at risk is censored at time 2, so the other two then have a weight of 1.5.
    expected = [(0.64 + 0.16) / 2, 0.04 / 2, (0.04 + 1.5 * 0.16) / 2, (0.04 + 1.5 * 0.36) / 2]
    assert scores == pytest.approx(expected)


def test_brier_score_is_unbiased_under_censoring():
    row_count = 40_000
    rng = np.random.default_rng(0)
    event_times = rng.exponential(8, row_count).round()
    censoring_times = rng.uniform(0, 20, row_count).round()
    times = np.minimum(event_times, censoring_times)
    events = (event_times <= censoring_times).astype(float)
    curve_times = [2.0, 5, 9]
    curves = np.tile([0.7, 0.6, 0.2], (row_count, 1))
    censored_scores = compute_integrated_brier_scores(times, events, curves, curve_times)
    uncensored_scores = compute_integrated_brier_scores(event_times, np.ones(row_count), curves, curve_times)
    assert censored_scores.mean() == pytest.approx(uncensored_scores.mean(), abs=0.003)


@pytest.mark.parametrize("row_count", [900, 6000])
def test_elm_with_nonlinear_risk_recovers_true_curves_and_beats_cox(row_count):
    x, y, _ = make_cohort(row_count, nonlinearity=0.6)
    test_x, test_y, true_risk = make_cohort(1000, seed=1, nonlinearity=0.6)
    model = ELMSurvival().fit(x, y)

    times = np.array([0, 3, 10, 25])
    curves = model.predict_survival(test_x, times.tolist())
    true_curves = np.exp(-np.outer(np.exp(true_risk), times / 10))
    assert np.abs(curves - true_curves).mean() < 0.035
    assert (np.diff(curves) <= 0).all()
    assert (curves[:, 0] == 1).all()

    def compute_concordance(estimator):
        return concordance_index(test_y["days"], -estimator.predict(test_x), test_y["status"])

    score = model.score(test_x, test_y)
    assert score == pytest.approx(compute_concordance(model))
    assert score > compute_concordance(CoxRegression().fit(x, y)) + 0.03


def test_cox_baseline_with_many_rows_is_nearly_unpenalized():
    x, y, _ = make_cohort(1500)
    expected = fit_lifelines_cox(x, y, ridge=1e-9).params_
    np.testing.assert_allclose(CoxRegression().fit(x, y).coef_, expected, atol=0.03)


def test_cox_baseline_is_not_shrunk_by_one_outlier():
    x, y, _ = make_cohort(300)
    expected = fit_lifelines_cox(x, y, ridge=1e-9).params_.to_numpy()
    strongest_index = np.abs(expected).argmax()
    x = np.column_stack([x, x[:, strongest_index] + np.random.default_rng(0).normal(size=len(x))])
    outlier_index = y["days"].argmax()
    x[outlier_index, -1] = 100 * np.sign(expected[strongest_index])  # the longest follow-up, at extreme risk
    coefficient = CoxRegression().fit(x, y).coef_[strongest_index]
    assert coefficient == pytest.approx(expected[strongest_index], rel=0.15)


def test_uninformative_features_give_nearly_constant_risk():
    test_x, _, _ = make_cohort(200, seed=99)
    risk_stds = []
    for seed in range(8):
        x, _, _ = make_cohort(200, seed=9 + seed)
        _, unrelated_y, _ = make_cohort(200, seed)
        risk_stds.append(ELMSurvival().fit(x, unrelated_y).predict(test_x).std())
    assert np.median(risk_stds) < 0.1


@pytest.fixture(scope="module")
def cohort():
    x, y, _ = make_cohort(150)
    return x, y


@pytest.fixture(scope="module")
def model(cohort):
    """Return a fitted estimator after a pickle round trip."""
    return pickle.loads(pickle.dumps(ELMSurvival().fit(*cohort)))


def test_estimator_supports_cross_val_score(cohort):
    assert cross_val_score(ELMSurvival(), *cohort, cv=3).mean() > 0.7


def test_estimator_has_no_partial_fit(model):
    assert not hasattr(model, "partial_fit")


def test_equivalent_label_formats_give_equal_predictions(cohort, model):
    x, y = cohort
    for labels in (pd.DataFrame(y), np.c_[y["days"], y["status"]], y[["days", "status"]]):
        np.testing.assert_array_equal(ELMSurvival().fit(x, labels).predict(x), model.predict(x))


def test_saved_model_predicts_at_requested_times(cohort, model, tmp_path):
    x, _ = cohort
    predictor = elmtorch.load(model.save(tmp_path / "model.pt"))
    np.testing.assert_allclose(predictor.predict_survival(x, [5, 2.5]), model.predict_survival(x, [5, 2.5]))
    assert list(predictor.predict(x, times=[2.5])) == ["risk", "survival_2.5", "flag"]


def test_time_beyond_follow_up_warns(cohort, model):
    x, _ = cohort
    with pytest.warns(UserWarning, match="times includes 1000, but the longest follow-up"):
        model.predict_survival(x, [1000])


def test_negative_time_raises(cohort, model):
    x, _ = cohort
    with pytest.raises(InputError, match="at least 0"):
        model.predict_survival(x, [-1])


def test_labels_without_events_raise(cohort):
    x, y = cohort
    with pytest.raises(InputError, match="structured array"):
        ELMSurvival().fit(x, y["days"])
    with pytest.raises(InputError, match="No training row"):
        ELMSurvival().fit(x, np.c_[np.zeros(len(y)), y["days"]])


@given(max_follow_up=st.floats(1e-3, 1e7))
def test_default_times_are_round_and_within_follow_up(max_follow_up):
    times = Survival.from_follow_up_times(np.linspace(0, max_follow_up, 101)).times
    assert 9 <= len(times) <= 25
    assert times[-1] <= 0.9001 * max_follow_up
    assert f"{times[0]:e}".startswith(("1.0", "2.0", "5.0"))
