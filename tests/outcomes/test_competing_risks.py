"""Competing risks: the meaning of each status, the cause-specific model and its cumulative incidence."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lifelines import CoxPHFitter

import elmtorch
from elmtorch import ELMSurvival, InputError
from elmtorch.data import as_samples
from elmtorch.data.diagnostics import AmbiguousDataError
from elmtorch.functional.ridge import RidgePath
from elmtorch.outcomes import HeldOutScores, Survival
from elmtorch.outcomes import survival as survival_module

OUTCOME = Survival(times=[3.0, 8.5, 14.0], competing=["2"])


def make_cohort(row_count, seed=0):
    """Simulate an event that depends on "marker", and a competing event that depends on "age"."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.normal(size=(row_count, 2)), columns=["marker", "age"])
    ends = np.column_stack([rng.uniform(0, 40, row_count), rng.exponential(1 / compute_true_hazards(table))])
    return table.assign(time=ends.min(axis=1), status=ends.argmin(axis=1))


def compute_true_hazards(table):
    return np.exp(table[["marker", "age"]].to_numpy()) / [15, 10]


def compute_true_incidence(table, time):
    hazards = compute_true_hazards(table)
    return hazards[:, 0] / hazards.sum(axis=1) * (1 - np.exp(-time * hazards.sum(axis=1)))


def fit_baseline_hazards(times, statuses, risks):
    labels = torch.tensor(np.column_stack([times, statuses]))
    likelihoods = OUTCOME._create_cause_likelihoods(labels, torch.ones(len(labels)).double())
    return survival_module._fit_baseline_hazards(likelihoods, torch.tensor(risks))


def load_statuses(statuses, **settings):
    table = make_cohort(40).assign(status=np.resize(statuses, 40))
    return as_samples(table, "status", time="time", **settings)


def test_incidence_matches_the_multi_state_cox_model_of_r():
    # m <- coxph(Surv(time, factor(status)) ~ x, d, id = id)
    # summary(survfit(m, newdata = data.frame(x = c(1, 3))), times = c(3, 8.5, 14))$pstate[, , 2]
    times = (
        np.array([1, 2, 2, 2, 3, 4, 4, 5, 5, 6, 7, 7, 8, 9, 10, 11, 12, 13, 14, 15]) + np.arange(1, 21) / 100
    )
    statuses = [1, 1, 2, 0, 0, 1, 1, 2, 0, 1, 0, 2, 1, 0, 1, 2, 0, 1, 0, 0]
    x = np.array([16, 11, 6, 8, 4, 12, 5, 10, 7, 14, 9, 3, 8, 6, 11, 2, 5, 8, 1, 4]) / 5
    coefficients = [2.0164968182, -0.2474691999]
    buffers = fit_baseline_hazards(times, statuses, np.outer(x, coefficients))
    incidence = OUTCOME.answer(torch.tensor(np.outer([1, 3], coefficients)), buffers)["incidence"]
    expected = [[0.01422767638, 0.08231095633, 0.23836488086], [0.5545312181, 0.9726704774, 0.9756750179]]
    np.testing.assert_allclose(incidence, expected, rtol=1e-6)


def test_readout_of_each_cause_matches_lifelines():
    table = make_cohort(150)
    labels = torch.tensor(table[["time", "status"]].to_numpy())
    weights = torch.ones(len(table)).double()
    ridge = torch.tensor([1e-6]).double()
    likelihood = OUTCOME.create_likelihood(labels, weights)
    path = RidgePath(torch.tensor(table[["marker", "age"]].to_numpy()), torch.zeros_like(labels), weights)
    path.fit_cox_targets(likelihood, ridge)
    coefficients = path.solve_readout(ridge, torch.ones_like(ridge))[0].numpy() * likelihood.slopes
    for cause in (1, 2):
        expected = CoxPHFitter().fit(table.assign(status=table["status"] == cause), "time", "status").params_
        np.testing.assert_allclose(coefficients[:, cause - 1], expected, atol=2e-4)


def test_merged_steps_barely_change_the_incidence(monkeypatch):
    table = make_cohort(3000)
    risks = table[["marker", "age"]].to_numpy(copy=True)
    buffers = fit_baseline_hazards(table["time"], table["status"], risks)
    merged = OUTCOME.answer(torch.tensor(risks[:300]), buffers)["incidence"]
    monkeypatch.setattr(survival_module, "_MAX_INCIDENCE_STEPS", len(table))
    np.testing.assert_allclose(
        merged, OUTCOME.answer(torch.tensor(risks[:300]), buffers)["incidence"], atol=2e-3
    )


@given(
    st.lists(st.tuples(st.integers(0, 15), st.integers(0, 2)), min_size=1, max_size=20),
    st.tuples(st.floats(-100, 100), st.floats(-100, 100)),
)
def test_incidence_increases_and_leaves_room_for_survival(rows, outputs):
    times, statuses = np.array(rows, float).T
    buffers = fit_baseline_hazards(times, statuses, np.zeros((len(rows), 2)))
    predictions = OUTCOME.answer(torch.tensor([outputs], dtype=torch.float64), buffers)
    incidence = predictions["incidence"][0].numpy()
    assert (np.diff(incidence, prepend=0) >= -1e-12).all()
    assert (incidence + predictions["survival"][0].numpy() <= 1 + 1e-12).all()


def test_estimator_recovers_the_true_incidence_and_saves_it(tmp_path):
    table = make_cohort(1000)
    X = table[["marker", "age"]]
    y = table[["time", "status"]]
    expected = compute_true_incidence(table, 15)
    model = ELMSurvival(competing=2, random_state=0).fit(X, y)
    incidence = model.predict_incidence(X, [15])[:, 0]
    assert np.abs(incidence - expected).mean() < 0.05
    assert model.score(X, y) > 0.7

    naive_model = ELMSurvival(positive=1, competing="none", scale=0.5, random_state=0).fit(X, y)
    assert naive_model.predict_incidence(X, [15]).mean() > expected.mean() + 0.15

    predictor = elmtorch.load(model.save(tmp_path / "model.pt"))
    np.testing.assert_allclose(predictor.predict_incidence(X, [15])[15], incidence)
    predictions = predictor.predict(X, times=[15])
    assert list(predictions) == ["risk", "incidence_15", "survival_15", "flag"]
    np.testing.assert_allclose(predictions["incidence_15"], incidence)
    assert list(predictor.effect(X[:20], "age")) == ["risk", "competing_risk"]


def test_training_rows_without_a_competing_event_give_one_minus_survival():
    table = make_cohort(60).query("status < 2")
    labels = torch.tensor(table[["time", "status"]].to_numpy())
    scores = torch.tensor(table[["marker", "age"]].to_numpy())
    weights = torch.full((len(table),), 1 / len(table)).double()
    buffers = OUTCOME.calibrate(
        HeldOutScores(scores, scores, labels, weights, torch.arange(len(table))), {}, {}
    )
    predictions = OUTCOME.answer(scores, buffers)
    np.testing.assert_allclose(predictions["incidence"], 1 - predictions["survival"], atol=1e-12)


@pytest.mark.parametrize(
    ("statuses", "settings", "expected"),
    [
        ([0, 1, 2], {"competing": 2}, [0, 1, 2]),
        ([0, 1, 2], {"positive": 2, "competing": "1"}, [0, 2, 1]),
        ([0, 1, 2], {"positive": 2, "competing": "none"}, [0, 0, 1]),
        ([0, 1, 2], {"positive": "1, 2"}, [0, 1, 1]),
        ([0, 1, 2, 3, 4], {"positive": [1, 3], "competing": "2,4"}, [0, 1, 2, 1, 2]),
        (
            ["alive", "dead, cancer", "dead, other"],
            {"positive": "dead, cancer", "competing": "dead, other"},
            [0, 1, 2],
        ),
        (["censored", "censored (moved)", "relapse"], {}, [0, 0, 1]),
        (["relapse", "death"], {"positive": "relapse", "competing": "death"}, [1, 2]),
    ],
)
def test_settings_give_each_status_its_meaning(statuses, settings, expected):
    samples = load_statuses(statuses, **settings)
    np.testing.assert_array_equal(samples.labels[:, 1], np.resize(expected, 40))


@pytest.mark.parametrize(
    ("settings", "codes"),
    [({"positive": 1}, ["competing_event"]), ({}, ["ambiguous_event", "competing_event"])],
)
def test_third_status_raises_a_question_whose_answers_close_it(settings, codes):
    with pytest.raises(AmbiguousDataError, match="competing='none'") as error:
        load_statuses([0, 1, 2], **settings)
    questions = error.value.questions
    assert [question.code for question in questions] == codes
    for question in questions:
        settings = settings | dict(question.resolutions[0].settings)
    assert set(load_statuses([0, 1, 2], **settings).labels[:, 1]) == {0, 1, 2}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"positive": 1, "competing": 3}, "competing event 3 is not in column 'status'"),
        ({"positive": "1,5", "competing": 2}, "event '5' is not in column 'status'"),
        ({"positive": [1, 2], "competing": 2}, "'2' is given as both"),
    ],
)
def test_invalid_status_setting_raises(settings, message):
    with pytest.raises(InputError, match=message):
        load_statuses([0, 1, 2], **settings)


def test_two_label_columns_may_have_any_codes_if_the_event_is_named():
    table = make_cohort(40)
    y = table[["status", "time"]].assign(status=np.choose(table["status"], [10, 20, 30]))
    samples = as_samples(table[["marker", "age"]], y, positive=20, competing=30)
    np.testing.assert_array_equal(samples.labels, table[["time", "status"]])


def test_competing_setting_raises_for_classes():
    with pytest.raises(InputError, match="competing= goes with survival"):
        as_samples(make_cohort(40).drop(columns="time"), "status", competing=2)


def test_new_data_is_read_with_the_meanings_of_the_model():
    schema = load_statuses([0, 1, 2], positive=2, competing=1).schema
    assert load_statuses([2, 0], like=schema, positive=2, competing=1).outcome == schema.outcome
    assert load_statuses([0, 1, 2], like=schema).labels[:3, 1].tolist() == [0, 2, 1]
    recoded = load_statuses(["a", "b", "c"], like=schema, positive="b", competing="c")
    assert recoded.labels[:3, 1].tolist() == [0, 1, 2]
    with pytest.raises(AmbiguousDataError, match="competing event"):
        load_statuses([0, 1, 2, 3], like=schema, positive=2)
    assert load_statuses(["censored", "dead"], like=schema).outcome.competing == ["1"]
    with pytest.raises(InputError, match="fitted without a competing event"):
        load_statuses([0, 1, 2], like=load_statuses([0, 1]).schema, competing=2)


def test_visit_rows_are_reduced_to_the_status_of_the_first_event():
    patients = make_cohort(60).assign(patient=[f"P{index}" for index in range(60)])
    visits = patients.loc[patients.index.repeat(3)].assign(visit=[1, 2, 3] * 60).reset_index(drop=True)
    visits["status"] *= visits["visit"] == 3
    samples = as_samples(visits, "status", "patient", time="time", competing=2)
    np.testing.assert_allclose(samples.labels, patients[["time", "status"]])


@pytest.mark.slow
def test_exported_graph_gives_the_incidence(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    table = make_cohort(600)  # enough event times for their steps to be merged
    X = table[["marker", "age"]].to_numpy()
    model = ELMSurvival(competing=2, scale=0.5, random_state=0).fit(X, table[["time", "status"]])
    elmtorch.load(model.save(tmp_path / "model.pt")).export(tmp_path / "model.onnx")
    (incidence,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(["incidence"], {"rows": X[:5]})
    np.testing.assert_allclose(
        incidence, model.predict_incidence(X[:5], model.model_.outcome.times), atol=1e-9
    )
