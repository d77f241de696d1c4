"""The intervals of whole studies, against values from R and against the formulas of the methods text."""

import numpy as np
import pytest
import torch
from scipy import stats
from scipy.special import expit

from elmtorch.data.samples import Samples
from elmtorch.evaluation.records import FoldResult, ModelResults
from elmtorch.evaluation.results import Results
from elmtorch.evaluation.statistics.estimates import estimate_from_influence
from elmtorch.evaluation.statistics.jackknife import compute_jackknife_intervals
from elmtorch.evaluation.summary import (
    compute_difference_interval,
    compute_pooled_intervals,
    compute_variance_factor,
)
from elmtorch.outcomes import Classes, Regression
from elmtorch.report.methods_text import create_methods_paragraphs
from elmtorch.schema import Schema
from elmtorch.splits import Split, Splitting

BINARY = Classes(classes=["no", "yes"], positive=1)
# In R: i <- 0:199; y <- as.integer(sin(1.7 * i) + cos(2.9 * i) > 0.5)
# first <- plogis(2 * sin(1.7 * i) + cos(0.7 * i) - 1)
# second <- plogis(2 * cos(2.9 * i) + 2 * sin(5.3 * i) - 1)
INDICES = np.arange(200)
LABELS = (np.sin(1.7 * INDICES) + np.cos(2.9 * INDICES) > 0.5).astype(int)
RISKS = {
    "first": expit(2 * np.sin(1.7 * INDICES) + np.cos(0.7 * INDICES) - 1),
    "second": expit(2 * np.cos(2.9 * INDICES) + 2 * np.sin(5.3 * INDICES) - 1),
}
PREDICTIONS = {
    name: {"probabilities": np.c_[1 - risks, risks], "predicted": (risks > 0.5).astype(int)}
    for name, risks in RISKS.items()
}


def make_results(repeat_count=None, outcome=BINARY, labels=LABELS, predictions=PREDICTIONS, copy_count=1):
    """Return a study in which every split has the same ``predictions``. Without repeats, it has one split."""
    groups = np.arange(len(labels)).repeat(copy_count)
    samples = Samples(
        features=torch.zeros(len(groups), 1),
        ids=[""] * len(groups),
        name="cohort",
        schema=Schema(outcome=outcome),
        labels=labels[groups],
        groups=groups,
        unit="patient",
    )
    splitting = Splitting(repeats=repeat_count or 1)
    rows = np.arange(len(groups))
    splits = samples.splits(splitting) if repeat_count else [Split(0, 0, rows, rows)]
    models = {}
    for name, arrays in predictions.items():
        folds = [
            FoldResult(predictions={key: array[groups[split.test]] for key, array in arrays.items()})
            for split in splits
        ]
        models[name] = ModelResults(name=name, settings={}, samples=samples, splits=splits, folds=folds)
    return Results(samples=samples, splitting=splitting, splits=splits, models=models)


def test_intervals_of_one_test_set_match_r():
    results = make_results()
    expected_limits = {
        "sensitivity": (0.50458, 0.738428),  # prop.test(sum(first > 0.5 & y), sum(y), correct = FALSE)
        # glm(y ~ qlogis(first), binomial), with the sandwich variance sum(u^2) * 200 / 199 and
        # qt(0.975, 2 * sum(u^2)^2 / (sum(u^4) - sum(u^2)^2 / 200))
        "calibration_slope": (0.722268, 1.3188),
    }
    for name, expected in expected_limits.items():
        assert results.interval("first", name)[1:] == pytest.approx(expected, abs=1e-5), name
    # fits <- survival::concordance(lm(y ~ first), lm(y ~ second)); vcov(fits) lacks Bessel's correction.
    variance = estimate_from_influence(*results.models["first"].primary_influence, LABELS, INDICES).variance
    assert variance == pytest.approx(0.000771105, rel=0.02)
    # The contrast c(1, -1) of coef(fits), with the normal quantile instead of Student's.
    assert compute_difference_interval(results, "first", "second")[1:] == pytest.approx(
        (0.0150483, 0.214966), abs=3e-3
    )


def test_cross_validated_proportion_has_wilson_interval_at_the_stated_size():
    results = make_results(repeat_count=1)
    auc, influence = results.models["first"].primary_influence
    tested_labels = results.answered("first").labels
    squared_z = (auc - 0.5) ** 2 / estimate_from_influence(auc, influence, tested_labels, INDICES).variance
    factor = 1 + max(50 / (50 + squared_z), 0.2)
    control_count = (LABELS == 0).sum()
    size = control_count / (1 + (factor - 1) * control_count / 200)

    specificity, *limits = results.interval("first", "specificity")

    assert compute_variance_factor(results, results.models["first"]) == pytest.approx(factor)
    z_scores = [(specificity - limit) / np.sqrt(limit * (1 - limit) / size) for limit in limits]
    assert z_scores == pytest.approx(stats.norm.ppf([0.975, 0.025]), abs=0.005)


@pytest.mark.parametrize("options", [{"repeat_count": 3}, {"repeat_count": 1, "copy_count": 4}])
def test_repeats_and_copies_of_a_patient_do_not_narrow_an_interval(options):
    results = make_results(**options)
    expected_results = make_results(repeat_count=1)
    for name in results.metrics:
        _, low, high = results.interval("first", name)
        _, expected_low, expected_high = expected_results.interval("first", name)
        assert high - low == pytest.approx(expected_high - expected_low, rel=0.05), name


def test_subgroup_of_one_repeat_is_about_as_precise_as_a_test_set_of_its_size():
    out_of_fold = make_results(repeat_count=1).answered("first")
    _, low, high = compute_pooled_intervals(BINARY, out_of_fold[out_of_fold.sample_indices < 60])["auc"]
    subgroup_predictions = {key: array[:60] for key, array in PREDICTIONS["first"].items()}
    expected = make_results(labels=LABELS[:60], predictions={"first": subgroup_predictions}).interval(
        "first", "auc"
    )
    assert high - low == pytest.approx(expected.high - expected.low, rel=0.2)


def test_jackknife_of_a_mean_over_few_patients_is_student_interval():
    out_of_fold = make_results().answered("first")[INDICES < 15]

    def measure_mean_risk(subset):
        return {"risk": (subset.predictions["probabilities"][:, 1].mean(), np.nan)}

    metrics = {"risk": BINARY.secondary_metrics["calibration_slope"]}  # an unbounded metric
    actual = compute_jackknife_intervals(out_of_fold, measure_mean_risk, metrics)["risk"]
    assert actual[1:] == pytest.approx(stats.ttest_1samp(RISKS["first"][:15], 0).confidence_interval())


def test_difference_between_perfect_models_has_positive_width():
    perfect = {"probabilities": np.eye(2)[LABELS], "predicted": LABELS}
    results = make_results(repeat_count=1, predictions={"first": perfect, "second": perfect})
    difference, low, high = compute_difference_interval(results, "first", "second")
    assert low < difference == 0 < high < 0.02
    assert results.verdict.winner is None


def test_r2_is_pooled_over_small_folds():
    targets = np.sin(1.7 * INDICES[:30])
    predicted = targets + 0.5 * np.cos(2.9 * INDICES[:30])
    predictions = {"first": {"predicted": predicted, "low": predicted - 1, "high": predicted + 1}}
    r2, low, high = make_results(2, Regression(), targets, predictions).interval("first", "r2")
    assert low < r2 < high < 1
    assert r2 == pytest.approx(1 - np.mean((targets - predicted) ** 2) / targets.var())


def test_methods_text_states_the_dependence_and_the_cox_penalty():
    results = make_results(repeat_count=1)
    for model in results.models.values():
        model.settings["estimator"] = "elmtorch.evaluation.cox.CoxRegression"

    _, model_text, statistics_text = create_methods_paragraphs(results)

    assert "ridge-penalized Cox model" in model_text
    for name, model in results.models.items():
        assert f"{compute_variance_factor(results, model) - 1:.2f} for {name}" in statistics_text
