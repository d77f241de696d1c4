"""Clinical metrics, operating points, subgroups, and splits by site and by date."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, logit
from sklearn import metrics
from sklearn.linear_model import LogisticRegression

from elmtorch import InputError, cross_validate
from elmtorch.data import as_samples
from elmtorch.evaluation import evaluate
from elmtorch.evaluation.subgroups import compute_site_scores
from elmtorch.metrics.clinical import compute_clinical_metrics, fit_calibration_line
from elmtorch.report.methods_text import create_methods_paragraphs
from elmtorch.report.sections.population import create_characteristics_table
from elmtorch.splits import Splitting

LOGISTIC_OPTIONS = {"model": LogisticRegression(), "jobs": 1}


def make_stroke_table(row_count=400, intercept=0.0):
    """Return a table in which only ``marker`` predicts ``stroke``."""
    rng = np.random.default_rng(0)
    age = rng.normal(60, 10, row_count).round()
    marker = rng.normal(size=row_count).round(3)
    return pd.DataFrame(
        {
            "age": age,
            "sex": rng.choice(["F", "M"], row_count),
            "marker": marker,
            "hospital": rng.choice(list("ABCD"), row_count, p=[0.4, 0.3, 0.2, 0.1]),
            "seen": pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(900, size=row_count), "D"),
            "stroke": (intercept + 1.4 * marker + rng.logistic(size=row_count) > 0).astype(int),
        }
    )


def make_patient_ids(row_count, patient_count):
    return [f"P{index % patient_count}" for index in range(row_count)]


def test_clinical_metrics_match_scikit_learn():
    rng = np.random.default_rng(0)
    probabilities = rng.uniform(0.02, 0.98, 300).round(2)
    labels = (rng.random(300) < probabilities**2).astype(int)
    predicted = (probabilities > 0.5).astype(int)
    logits = logit(probabilities)

    measurements = compute_clinical_metrics(labels, np.c_[1 - probabilities, probabilities], predicted, 1)

    actual = {name: value for name, (value, _) in measurements.items()}
    recalibrated = expit(logits + actual.pop("calibration_intercept"))
    assert recalibrated.mean() == pytest.approx(labels.mean())  # the score equation of the intercept
    calibration_model = LogisticRegression(alpha=1e-12, tol=1e-10).fit(logits[:, None], labels)
    expected = {
        "ppv": metrics.precision_score(labels, predicted),
        "npv": metrics.precision_score(labels, predicted, pos_label=0),
        "average_precision": metrics.average_precision_score(labels, probabilities),
        "brier": metrics.brier_score_loss(labels, probabilities),
        "calibration_slope": calibration_model.coef_.item(),
    }
    assert actual == pytest.approx(expected, abs=1e-5)
    separable_labels = probabilities > 0.5
    assert np.isnan(fit_calibration_line(separable_labels, probabilities)[0])


def test_study_of_rare_class_reports_detected_cases_and_requested_analyses(tmp_path):
    table = make_stroke_table(900, intercept=-3.6).drop(columns="seen")
    analyses = {"thresholds": [0.1], "prevalence": 0.02, "subgroups": ["sex", "age"], "learning_curve": True}

    results = cross_validate(table, "stroke", repeats=1, out=tmp_path, **analyses, **LOGISTIC_OPTIONS)

    predictions = pd.read_csv(tmp_path / "predictions.csv")
    cases = predictions[predictions.label == 1]
    assert f"detects only {cases.predicted.sum()} of the {len(cases)} cases" in results.verdict.headline

    saved = json.loads((tmp_path / "results.json").read_text())
    (model,) = saved["models"].values()
    assert model["brier"]["low"] < model["brier"]["mean"] < model["brier"]["high"]
    expected_brier = metrics.brier_score_loss(predictions.label, predictions.probability_1)
    assert model["brier"]["mean"] == pytest.approx(expected_brier)
    expected_sensitivity = (cases.probability_1 >= 0.1).mean()
    assert model["operating_points"]["0.1"]["sensitivity"]["mean"] == pytest.approx(expected_sensitivity)

    women = predictions[(table.sex[predictions["sample"]] == "F").to_numpy()]
    expected_accuracy = (women.label == women.predicted).mean()
    assert model["subgroups"]["sex: F"]["accuracy"]["mean"] == pytest.approx(expected_accuracy)
    age_groups = [subgroup for name, subgroup in model["subgroups"].items() if "age" in name]
    assert sum(subgroup["n_samples"] for subgroup in age_groups) == 900
    assert list(saved["learning_curve"]) == ["0.25", "0.5", "0.75", "1.0"]

    html = (tmp_path / "report.html").read_text(encoding="utf-8")
    for title in "Operating points", "Characteristics", "Forest plot", "Learning curve":
        assert title in html


def test_interval_with_repeated_patient_rows_is_not_narrower():
    table = make_stroke_table(150)[["marker", "age", "stroke"]].assign(patient=make_patient_ids(150, 150))
    repeated_table = pd.concat([table] * 6, ignore_index=True)

    results = cross_validate(table, "stroke", "patient", repeats=2, **LOGISTIC_OPTIONS)
    repeated_results = cross_validate(repeated_table, "stroke", "patient", repeats=2, **LOGISTIC_OPTIONS)

    for metric in "ppv", "brier", "calibration_slope":
        _, low, high = results.interval("LogisticRegression", metric)
        _, repeated_low, repeated_high = repeated_results.interval("LogisticRegression", metric)
        assert 0.5 < (repeated_high - repeated_low) / (high - low) < 2, metric


def test_split_by_site_holds_out_each_site_with_its_patients(tmp_path):
    table = make_stroke_table().drop(columns="seen").assign(patient=make_patient_ids(400, 390))

    results = cross_validate(table, "stroke", "patient", site="hospital", out=tmp_path, **LOGISTIC_OPTIONS)

    assert results.verdict.beats_chance
    assert "hospital" not in results.samples.schema.sources
    (model,) = results.models.values()
    site_scores = compute_site_scores(results, model.name)
    for site, split, fold in zip("ABCD", results.splits, model.folds, strict=True):
        assert split.test.tolist() == np.flatnonzero(table.hospital == site).tolist()
        assert set(table.patient[split.train]).isdisjoint(table.patient[split.test])
        expected_auc = metrics.roc_auc_score(
            table.stroke[split.test], fold.predictions["probabilities"][:, 1]
        )
        mean, low, high = site_scores[site].scores["auc"]
        assert mean == pytest.approx(expected_auc)
        assert low < mean < high

    site_aucs = [site.scores["auc"].mean for site in site_scores.values()]
    weighted_auc = np.average(site_aucs, weights=[site.sample_count for site in site_scores.values()])
    assert model.scores["auc"] == pytest.approx(weighted_auc)
    assert results.interval(model.name, "auc").mean == pytest.approx(weighted_auc)
    paragraphs = create_methods_paragraphs(results)
    assert "each of 4 sites" in paragraphs[0]
    assert "Student's t" in paragraphs[2]
    assert (tmp_path / "figures" / "sites.svg").exists()


def test_split_by_site_accepts_datasets_with_different_site_counts():
    table = make_stroke_table(200).drop(columns="seen")
    datasets = {"four": table, "two": table[table.hospital < "C"]}

    studies = evaluate(
        datasets, "stroke", site="hospital", models=[LogisticRegression()], baselines=False, jobs=1
    )

    assert [len(results.models["LogisticRegression"].folds) for results in studies] == [4, 2]


@pytest.mark.parametrize(
    "date_format", [None, "%Y-%m-%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%y", "%d %b %Y", "%Y%m%d"]
)
def test_split_by_date_trains_on_the_past_and_tests_new_patients(date_format):
    table = make_stroke_table().assign(patient=make_patient_ids(400, 330))
    formatted_table = table if date_format is None else table.assign(seen=table.seen.dt.strftime(date_format))

    (split,) = as_samples(formatted_table, "stroke", "patient", date="seen").splits(Splitting())

    assert table.seen[split.train].max() < table.seen[split.test].min()
    assert set(table.patient[split.train]).isdisjoint(table.patient[split.test])
    assert table.patient[split.test].nunique() == pytest.approx(330 / 4, abs=2)


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"seen": ["01/02/2020", "03/04/2020"] * 200}, {"date": "seen"}, "more than one order"),
        ({"seen": ["2020-01-02", "soon"] * 200}, {"date": "seen"}, "'soon'"),
        ({"hospital": ["A", None] * 200}, {"site": "hospital"}, "has no site in"),
        ({"hospital": "A"}, {"site": "hospital"}, "has 1 value"),
        ({}, {"site": "hospital", "date": "seen"}, "not both"),
        ({}, {"thresholds": [5]}, r"thresholds must be between 0 and 1; got \[5\]"),
        ({}, {"prevalence": 1}, "prevalence must be between 0 and 1; got 1"),
    ],
)
def test_invalid_split_or_analysis_raises(columns, options, message):
    with pytest.raises(InputError, match=message):
        cross_validate(make_stroke_table().assign(**columns), "stroke", **options, **LOGISTIC_OPTIONS)


def test_report_tables_describe_the_cohort_and_the_excluded_samples(tmp_path):
    table = make_stroke_table(120)
    table.loc[:9, "age"] = np.nan
    table.loc[10:12, "stroke"] = np.nan

    results = cross_validate(table, "stroke", date="seen", out=tmp_path, **LOGISTIC_OPTIONS)

    characteristics = create_characteristics_table(results.samples, ["0", "1"])
    cells_by_name = {row[0].text: [cell.text for cell in row[1:]] for row in characteristics.format_rows()}
    cases = table[table.stroke == 1]
    median, lower_quartile, upper_quartile = cases.age.quantile([0.5, 0.25, 0.75])
    assert cells_by_name["age"][2:] == [f"{median:g} ({lower_quartile:g} to {upper_quartile:g})", "10"]
    is_male = cases.sex == "M"
    assert cells_by_name["sex: M"][2] == f"{is_male.sum()} ({is_male.mean():.0%})"
    assert pd.read_csv(tmp_path / "tables" / "flow.csv").Number.tolist() == [120, 3, 117]
