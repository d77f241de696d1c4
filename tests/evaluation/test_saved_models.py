"""The model that an external validation saves, its validation on new data, and its recalibration."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import expit, logit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import brier_score_loss, roc_auc_score

import elmtorch
from elmtorch import InputError
from elmtorch.cli import main
from elmtorch.data import as_samples
from elmtorch.evaluation.recalibration import select_recalibration_samples
from elmtorch.report.chapters import build_chapters

OPTIONS = {"folds": 2, "repeats": 1, "jobs": 1}
LINEAR_MODEL = {"hidden": 5}

pytestmark = pytest.mark.usefixtures("skip_report")


def make_cohort(row_count, seed, intercept=0.0, slope=1.0):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({"age": rng.normal(60, 10, row_count), "marker": rng.normal(size=row_count)})
    table["ward"] = rng.choice(["north", "south"], row_count)
    log_odds = intercept + slope * ((table.age - 60) / 10 + table.marker)
    return table.assign(outcome=(rng.random(row_count) < expit(log_odds)).astype(int))


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """Write three cohorts. One ward is rare in development, and another occurs only in the external set."""
    directory = tmp_path_factory.mktemp("cohorts")
    development = make_cohort(200, seed=0)
    development.loc[:1, "ward"] = "east"
    development.to_csv(directory / "development.csv", index=False)
    external = make_cohort(300, seed=1, intercept=-1.5)
    external.loc[:9, "ward"] = "west"
    external.to_csv(directory / "external.csv", index=False)
    make_cohort(600, seed=2, intercept=-1.5, slope=0.6).to_csv(directory / "local.csv", index=False)
    return directory


@pytest.fixture(scope="module")
def study(directory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr("elmtorch.report.write_report", lambda *_: None)
        return elmtorch.cross_validate(
            directory / "development.csv",
            model=LINEAR_MODEL,
            external=directory / "external.csv",
            subgroups=["ward"],
            out=directory / "study",
            **OPTIONS,
        )


@pytest.fixture
def model(study, directory):
    return elmtorch.load(directory / "study")


def fit_logistic_regression(risks, labels):
    regression = LogisticRegression(alpha=0, tol=1e-8).fit(logit(np.asarray(risks))[:, None], labels)
    return regression.intercept_[0], regression.coef_[0, 0]


def test_external_results_agree_with_scikit_learn(study, directory):
    predictions = pd.read_csv(directory / "study/external_predictions.csv")
    saved = json.loads((directory / "study/results.json").read_text())
    scores = saved["external"]["models"]["ELM"]
    risks = predictions.probability_1
    assert scores["auc"]["mean"] == pytest.approx(roc_auc_score(predictions.label, risks))
    assert scores["brier"]["mean"] == pytest.approx(brier_score_loss(predictions.label, risks))
    _, slope = fit_logistic_regression(risks, predictions.label)
    assert scores["calibration_slope"]["mean"] == pytest.approx(slope, rel=1e-3)
    assert scores["calibration_intercept"]["high"] < -0.5
    assert set(scores["subgroups"]) == {"ward: north", "ward: south", "ward: west"}
    assert saved["models"]["ELM"]["external"]["auc"] == scores["auc"]["mean"]


def test_external_chapter_has_the_evaluation_blocks_of_the_study(study):
    internal, external = build_chapters([study])
    expected_risk = study.external_results.answered("ELM").predictions["probabilities"][:, 1].mean()
    assert internal.summary[0].lines[-1] == (
        f"ELM predicted a mean risk of {expected_risk:.1%} in external, and {70 / 300:.1%} was observed: its "
        "risks are too high for this population."
    )
    assert all(attachment.title.endswith("(external)") for attachment in external.attachments)
    external_names = {attachment.name.removeprefix("external_") for attachment in external.attachments}
    expected = {"calibration", "decision", "measures", "subgroups", "characteristics"}
    assert expected <= external_names & {attachment.name for attachment in internal.attachments}


def test_saved_model_equals_the_validated_model_and_the_fit_on_all_rows(model, directory):
    data_flags = ["--data.path", str(directory / "development.csv"), "--data.fold", "all"]
    main(["fit", *data_flags, "--model.hidden", "5", "--out", str(directory / "fit")])
    expected = pd.read_csv(directory / "study/external_predictions.csv").probability_1
    for predictor in model, elmtorch.load(directory / "fit"):
        np.testing.assert_allclose(predictor.predict(directory / "external.csv").probability_1, expected)


def test_test_command_reproduces_the_external_results(study, directory):
    data_flags = ["--data.path", str(directory / "external.csv"), "--data.subgroups", "ward"]
    main(["test", "--ckpt_path", str(directory / "study"), *data_flags, "--out", str(directory / "test")])
    actual = json.loads((directory / "test/results.json").read_text())
    expected = json.loads((directory / "study/results.json").read_text())["external"]
    assert actual["splitting"]["protocol"] == "external validation"
    for key in "auc", "calibration_intercept", "ppv":
        assert actual["models"]["ELM"][key]["low"] == pytest.approx(expected["models"]["ELM"][key]["low"])
    assert actual["models"]["ELM"]["subgroups"].keys() == expected["models"]["ELM"]["subgroups"].keys()


def test_model_without_its_fingerprints_is_tested_only_on_request(study, directory, tmp_path, capsys):
    shared_path = (directory / "study/models/ELM.pt").copy_into(tmp_path)
    command = ["test", "--ckpt_path", str(shared_path), "--data.path", str(directory / "local.csv")]
    with pytest.raises(SystemExit):
        main(command)
    assert "assume_unseen" in capsys.readouterr().err
    main([*command, "--assume_unseen", "true"])
    assert "were not checked" in capsys.readouterr().out


def test_validate_excludes_training_rows(model, directory):
    development = pd.read_csv(directory / "development.csv")
    results = model.validate(pd.concat([development[:7], make_cohort(50, seed=5)], ignore_index=True))
    assert len(results.samples) == 50
    assert "Excluded 7 of the 57" in results.samples.warnings[-1]
    with pytest.raises(InputError, match="fitted on all 200"):
        model.validate(development)


def test_summary_counts_the_code_of_unseen_categories_only_if_it_occurs():
    development = make_cohort(60, seed=0)
    development.loc[:1, "ward"] = "east"
    results = elmtorch.cross_validate(development, external=make_cohort(40, 1), model=LINEAR_MODEL, **OPTIONS)
    for samples in results.samples, results.external:
        assert "Features (3): age, marker, ward (3 categories)." in samples.summary


def test_rows_that_cannot_identify_a_patient_are_not_declared_unseen(tmp_path, capsys):
    table = make_cohort(200, seed=0)
    table["age"] = (table.age > 60).astype(int)
    model = fit_and_save(table, tmp_path / "study", features=["age", "ward"])
    table[:60].to_csv(tmp_path / "subset.csv", index=False)
    expected = "60 of the 60 samples equal a row that the model was fitted on"
    assert expected in model.validate(table[:60]).warnings[-1]
    main(["test", "--ckpt_path", str(tmp_path / "study"), "--data.path", str(tmp_path / "subset.csv")])
    output = capsys.readouterr().out
    assert expected in output
    assert "none of them trained on" not in output


def test_external_set_may_lack_a_subgroup_column():
    development = make_cohort(60, seed=0).assign(scanner=["a", "b"] * 30)
    options = {"subgroups": ["scanner", "ward"], "drop": ["scanner"], "model": LINEAR_MODEL, **OPTIONS}
    results = elmtorch.cross_validate(
        development, external=make_cohort(40, 1).assign(ward="north"), **options
    )
    assert list(results.external.context.subgroups) == ["ward"]
    assert any("no column 'scanner'" in warning for warning in results.external.warnings)


def test_recalibration_is_a_logistic_regression_on_the_original_log_odds(model, directory):
    local = pd.read_csv(directory / "local.csv")
    original_risks = model.predict(local).probability_1
    recalibrated = model.recalibrate(local)
    intercept, slope = fit_logistic_regression(original_risks, local.outcome)
    expected = expit(intercept + slope * logit(original_risks))
    # The labels are smoothed by half a patient in each class.
    np.testing.assert_allclose(recalibrated.predict(local).probability_1, expected, atol=0.005)
    np.testing.assert_array_equal(model.predict(local).probability_1, original_risks)
    losses = recalibrated.recalibration_results.table().log_loss
    assert losses["Recalibrated"] < losses["Original"] - 0.05


def test_recalibrate_command_writes_a_new_model_that_rejects_both_cohorts(study, directory, capsys):
    original_path = directory / "study/models/ELM.pt"
    original_bytes = original_path.read_bytes()
    command = ["recalibrate", "--ckpt_path", str(original_path), "--data.path", str(directory / "local.csv")]
    main([*command, "--out", str(directory / "local")])
    assert "Calibration intercept" in capsys.readouterr().out
    assert original_path.read_bytes() == original_bytes
    recalibrated = elmtorch.load(directory / "local")
    for name in "development.csv", "local.csv":
        with pytest.raises(InputError, match="fitted on all"):
            recalibrated.validate(directory / name)
    results = recalibrated.validate(directory / "external.csv")
    assert abs(results.interval("ELM", "calibration_intercept").mean) < 0.4
    assert results.development.description == "200 samples, then recalibrated on 600 samples"

    command[2] = str(directory / "local")
    with pytest.raises(SystemExit):
        main([*command, "--out", str(directory / "local"), "--overwrite"])
    assert "would replace the input" in capsys.readouterr().err


def test_recalibration_rejects_a_cohort_with_too_few_cases(model):
    cohort = make_cohort(60, seed=3).assign(outcome=[1] * 3 + [0] * 57)
    with pytest.raises(InputError, match=r"at least 5 patients of class '1'; .* has 3"):
        model.recalibrate(cohort)


def test_original_model_has_the_intervals_of_a_fixed_model(model, directory):
    results = model.recalibrate(directory / "local.csv").recalibration_results
    expected = model.validate(directory / "local.csv").interval("ELM", "brier")
    assert results.interval("Original", "brier") == pytest.approx(expected)


@pytest.mark.parametrize(
    ("options", "subject"),
    [
        ({"outcome": "ordinal"}, "of grade '2'"),
        ({"time": "days", "positive": 1, "competing": 2}, "with a competing event"),
    ],
)
def test_recalibration_rejects_a_cohort_without_a_grade_or_a_cause(options, subject):
    rng = np.random.default_rng(0)
    table = make_cohort(90, seed=0).assign(outcome=np.arange(90) % 3, days=rng.exponential(100, 90))
    samples = as_samples(table, "outcome", **options)
    classifier = SimpleNamespace(support=torch.ones(samples.features.shape[1], dtype=torch.bool))
    with pytest.raises(InputError, match=f"at least 5 patients {subject}; .* has 0"):
        select_recalibration_samples(classifier, samples.select_rows(np.flatnonzero(table.outcome != 2)))


def fit_and_save(table, path, **options):
    elmtorch.cross_validate(
        table[:100], external=table[100:130], model=LINEAR_MODEL, out=path, **options | OPTIONS
    )
    return elmtorch.load(path)


def test_regression_recalibration_is_least_squares_on_the_original_prediction(tmp_path):
    table = make_cohort(400, seed=0).drop(columns="ward")
    noise = np.random.default_rng(1).normal(size=len(table))
    table["outcome"] = table.marker + noise / 2
    model = fit_and_save(table, tmp_path)
    local = table[130:].assign(outcome=lambda rows: 3 + 2 * rows.outcome)
    original = model.predict(local).predicted
    predictions = model.recalibrate(local).predict(local)
    expected = np.polyval(np.polyfit(original, local.outcome, 1), original)
    np.testing.assert_allclose(predictions.predicted, expected)
    is_covered = local.outcome.between(predictions.low.to_numpy(), predictions.high.to_numpy())
    assert is_covered.mean() == pytest.approx(0.9, abs=0.02)


def test_survival_recalibration_fits_the_local_hazard_and_ends_with_its_follow_up(tmp_path):
    table = make_cohort(700, seed=0).drop(columns=["ward", "outcome"])
    hazards = np.exp(table.marker) * np.where(table.index < 130, 0.01, 0.04)
    event_times = np.random.default_rng(1).exponential(1 / hazards)
    censoring_times = np.where(table.index < 130, 200, 40)
    table["days"] = np.minimum(event_times, censoring_times)
    table["event"] = (event_times < censoring_times).astype(int)
    model = fit_and_save(table, tmp_path, labels="event", time="days")
    local = table[130:]
    with pytest.warns(UserWarning, match="followed for at most 40"):
        recalibrated = model.recalibrate(local)
    assert recalibrated.classifier.outcome.times[-1] == 40
    observed = (local.days > 20).mean()  # no patient is censored before day 40
    assert recalibrated.predict(local).survival_20.mean() == pytest.approx(observed, abs=0.02)
    assert model.predict(local).survival_20.mean() > observed + 0.2


@pytest.mark.parametrize("relative_path", ["1/elm_ssa.pt", "1/bpnn.pt"])
def test_model_of_format_1_is_validated_and_recalibrated(relative_path):
    model_path = Path(__file__).parents[1] / "formats" / relative_path
    cohort_path = model_path.with_name("synthetic.csv")
    model = elmtorch.load(model_path)
    results = model.validate(cohort_path)
    assert "were not checked" in results.warnings[-1]
    with pytest.warns(UserWarning, match=r"were not checked|imprecise"):
        recalibrated = model.recalibrate(cohort_path)
    observed = np.bincount(results.samples.labels) / len(results.samples)
    np.testing.assert_allclose(recalibrated.predict_proba(cohort_path).mean(), observed, atol=0.02)


def test_validation_does_not_ask_again_about_a_column_ruled_out_as_patient_id(tmp_path):
    def make_cohort(seed):
        generator = np.random.default_rng(seed)
        clusters = generator.integers(3, size=120)
        cohort = pd.DataFrame(
            generator.normal(size=(120, 3)) + 3 * clusters[:, None], columns=["a", "b", "c"]
        )
        return cohort.assign(tag=np.array(["east", "west", "north"])[clusters], outcome=np.arange(120) % 2)

    make_cohort(0).to_csv(tmp_path / "development.csv", index=False)
    arguments = ["fit", "--data.path", str(tmp_path / "development.csv"), "--data.features", "a,b,c"]
    arguments += ["--model.hidden", "2", "--data.fold", "all", "--out", str(tmp_path / "run")]
    with pytest.raises(SystemExit):
        main(arguments)
    main([*arguments, "--data.not_patient+", "tag"])

    results = elmtorch.load(tmp_path / "run").validate(make_cohort(1))

    assert len(set(results.samples.groups)) == 120
