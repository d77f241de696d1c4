"""An existing clinical score as a model, and models with their own features."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit
from scipy.stats import ttest_rel
from sklearn.metrics import roc_auc_score

from elmtorch import InputError
from elmtorch.evaluation import evaluate
from elmtorch.evaluation.clinical_scores import convert_risks_to_log_odds

OPTIONS = {"folds": 3, "repeats": 1, "jobs": 1, "baselines": False, "shared": {"hidden": 5}}
MODELS = {"Clinical": {"features": ["age"]}, "With marker": {"features": ["Marker", "age"]}, "All": {}}


def make_cohort(row_count, seed):
    """Return a cohort whose ``fitness`` score falls with age, so that a higher score means a lower risk."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.normal(size=(row_count, 3)), columns=["age", "marker", "noise"])
    table["fitness"] = np.round(10 - 2 * table.age + rng.normal(size=row_count))
    return table.assign(outcome=(rng.random(row_count) < expit(table.age + 2 * table.marker)).astype(int))


@pytest.fixture(scope="module")
def study():
    external = make_cohort(120, seed=1)
    return evaluate(make_cohort(180, 0), models=MODELS, scores="fitness", external=external, **OPTIONS)[0]


def test_score_model_has_the_auc_of_the_raw_score_in_its_direction(study):
    cohort = make_cohort(180, seed=0)
    expected = [
        roc_auc_score(cohort.outcome[split.test], -cohort.fitness[split.test]) for split in study.splits
    ]
    np.testing.assert_allclose(study.models["fitness"].fold_scores["auc"], expected)


def test_score_is_withheld_from_models_that_do_not_list_it(study):
    features = {name: model.settings["features"] for name, model in study.models.items()}
    assert features["All"] == ["age", "marker", "noise"]
    assert features["With marker"] == ["age", "marker"]


def test_model_with_features_equals_a_study_of_those_columns(study):
    (expected,) = evaluate(make_cohort(180, 0), models=[{}], features=["age", "marker"], **OPTIONS)
    np.testing.assert_array_equal(
        study.answered("With marker").predictions["probabilities"],
        expected.answered("ELM").predictions["probabilities"],
    )


def test_differences_subtract_the_model_with_fewer_inputs(study):
    assert list(study.differences)[:3] == [
        ("Clinical", "fitness"),
        ("With marker", "fitness"),
        ("All", "fitness"),
    ]
    gain = study.differences["With marker", "Clinical"]
    aucs = study.table().auc
    assert gain.mean == pytest.approx(aucs["With marker"] - aucs["Clinical"], abs=1e-3)
    assert 0 < gain.low < gain.mean < gain.high


def test_external_difference_has_the_variance_of_delong(study):
    labels = study.external.labels
    case_placements = []
    control_placements = []
    for name in "With marker", "fitness":
        risks = study.models[name].external.predictions["probabilities"][:, 1]
        wins = (1 + np.sign(risks[labels == 1, None] - risks[labels == 0])) / 2
        case_placements.append(wins.mean(axis=1))
        control_placements.append(wins.mean(axis=0))
    cases = np.subtract(*case_placements)
    controls = np.subtract(*control_placements)
    standard_error = np.sqrt(cases.var(ddof=1) / len(cases) + controls.var(ddof=1) / len(controls))
    mean, low, high = study.external_results.difference("With marker", "fitness")
    assert mean == pytest.approx(cases.mean())
    assert (high - low) / 2 / standard_error == pytest.approx(1.99, abs=0.03)  # Student's quantile


def test_external_difference_in_brier_score_has_the_paired_t_interval(study):
    squared_errors = [
        (study.models[name].external.predictions["probabilities"][:, 1] - study.external.labels) ** 2
        for name in ("With marker", "fitness")
    ]
    expected = ttest_rel(*squared_errors).confidence_interval()
    mean, low, high = study.external_results.secondary_differences["brier"]["With marker", "fitness"]
    assert mean == pytest.approx(np.subtract(*squared_errors).mean())
    assert (low, high) == pytest.approx(tuple(expected), abs=1e-3)  # kurtosis lowers the degrees of freedom
    with pytest.raises(InputError, match="Did you mean 'brier'"):
        study.difference("With marker", "fitness", "briar")


def test_score_keeps_its_order_if_it_also_predicts_the_competing_event():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(200, 2)), columns=["score", "noise"])
    event_times = rng.exponential(np.exp(-np.outer(table.score, [0.7, 2])))
    table = table.assign(days=event_times.min(axis=1), status=event_times.argmin(axis=1) + 1)
    table.loc[::10, "status"] = 0
    options = {"time": "days", "positive": 1, "competing": 2, "scores": "score", "models": [{}], **OPTIONS}
    (results,) = evaluate(table, "status", **options)
    for split, fold in zip(results.splits, results.models["score"].folds, strict=True):
        incidence = fold.predictions["incidence"][:, -1]
        np.testing.assert_array_equal(incidence.argsort(), table.score[split.test].argsort())


def test_score_model_does_not_depend_on_its_test_fold():
    cohort = make_cohort(90, seed=0).assign(fitness=lambda table: expit(table.age))
    options = {"models": [{}], "scores": ["fitness"], "features": ["noise"], **OPTIONS}
    (results,) = evaluate(cohort, **options)
    first_index, *other_indices = results.splits[0].test
    cohort.loc[other_indices, "fitness"] += 50  # no longer a probability
    (changed,) = evaluate(cohort, **options)
    assert changed.splits[0].test[0] == first_index
    expected, actual = (study.models["fitness"].folds[0].predictions for study in (results, changed))
    np.testing.assert_array_equal(actual["probabilities"][0], expected["probabilities"][0])
    assert results.models["ELM"].settings["features"] == ["noise"]


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 100), min_size=60, max_size=60))
def test_log_odds_of_a_risk_are_finite_and_keep_its_order(make_samples, percentages):
    risks = torch.tensor(percentages, dtype=torch.float64)[:, None] / 100
    _, log_odds = convert_risks_to_log_odds(make_samples(features=risks), np.arange(60), risks)
    assert log_odds.isfinite().all()
    assert torch.equal(log_odds > log_odds.T, risks > risks.T)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scores": "fitnes"}, "Did you mean 'fitness'"),
        ({"scores": "outcome"}, "its role is 'target'"),
        ({"models": {"A": {"features": []}}}, "non-empty list"),
        ({"models": {"A": {"features": ["noise"]}}, "drop": ["noise"]}, "listed in drop"),
    ],
)
def test_invalid_column_is_named_in_the_error(options, message):
    with pytest.raises(InputError, match=message):
        evaluate(make_cohort(60, seed=0), **OPTIONS | options)
