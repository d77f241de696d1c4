"""The files and console output of a study, and resuming from its fold cache."""

import io
import json
import re
import subprocess
import sys
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import pytest
from rich.console import Console
from sklearn import metrics
from sklearn.dummy import DummyClassifier
from sklearn.impute import SimpleImputer
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline

from elmtorch import InputError, compare, cross_validate
from elmtorch.cli import main
from elmtorch.evaluation import evaluate, executor, progress, save_results
from elmtorch.evaluation.fold_runner import run_fold_jobs
from elmtorch.report.console import print_results
from elmtorch.utils.filesystem import lock_output_path

pytestmark = pytest.mark.usefixtures("skip_report")

MODELS = {
    "ELM": {"swarm": "ssa", "population": 6, "iterations": 2, "pca": 0.9, "hidden": 5, "ridge": 0.0},
    "Bayes": GaussianNB(),
}
STUDY_OPTIONS = {"models": MODELS, "baselines": False, "folds": 3, "repeats": 1, "jobs": 1}


@dataclass
class FoldRecorder:
    """Wraps ``run_fold_jobs`` to record each fit, and to interrupt the batch after ``max_fit_count``."""

    model_names: list[str] = field(default_factory=list)
    max_fit_count: int | None = None

    def __call__(self, keys, dataset, model, splits):
        if self.max_fit_count is not None and len(self.model_names) >= self.max_fit_count:
            raise KeyboardInterrupt
        self.model_names += [model.name] * len(keys)
        return run_fold_jobs(keys, dataset, model, splits)

    def reset(self):
        self.model_names.clear()
        self.max_fit_count = None


@pytest.fixture
def fold_recorder(monkeypatch):
    recorder = FoldRecorder()
    monkeypatch.setattr(executor, "run_fold_jobs", recorder)
    return recorder


def read_results_json(directory):
    """Parse strictly: NaN or Infinity fails the test."""
    return json.loads((directory / "results.json").read_text(), parse_constant=pytest.fail)


def render_results(results):
    buffer = io.StringIO()
    print_results(results, Console(file=buffer, width=80))
    return buffer.getvalue()


def run_interrupted_study(samples, directory, fold_recorder, fit_count):
    fold_recorder.max_fit_count = fit_count
    with pytest.raises(KeyboardInterrupt):
        compare(samples, out=directory, **STUDY_OPTIONS)
    fold_recorder.reset()


def test_saved_scores_can_be_recomputed_from_saved_predictions(make_samples, tmp_path):
    compare(make_samples(classes=("-1", "1"), signal=1), out=tmp_path, **STUDY_OPTIONS | {"repeats": 2})

    saved = read_results_json(tmp_path)
    assert (saved["n_samples"], saved["classes"], saved["features"]) == (60, ["-1", "1"], list("abcd"))
    assert (saved["format_version"], saved["positive"], list(saved["models"])) == (2, "1", list(MODELS))
    predictions = pd.read_csv(tmp_path / "predictions.csv")
    assert " ".join(predictions) == "model repeat fold sample label predicted probability_-1 probability_1"
    assert (predictions.groupby(["model", "sample"]).size() == 2).all()
    for model_name, model_rows in predictions.groupby("model"):
        folds = [fold for _, fold in model_rows.groupby(["repeat", "fold"])]
        for metric, compute_score, column in [
            ("accuracy", metrics.accuracy_score, "predicted"),
            ("auc", metrics.roc_auc_score, "probability_1"),
            ("log_loss", metrics.log_loss, "probability_1"),
        ]:
            expected = np.mean([compute_score(fold["label"], fold[column]) for fold in folds])
            interval = saved["models"][model_name][metric]
            assert interval["mean"] == pytest.approx(expected)
            assert interval["low"] < interval["mean"] < interval["high"]


def test_undefined_value_is_saved_as_null(make_samples, tmp_path):
    model = {"estimator": make_pipeline(SimpleImputer(), DummyClassifier())}
    cross_validate(make_samples(), model=model, holdout=0.3, repeats=1, out=tmp_path)
    assert read_results_json(tmp_path)["models"]["Pipeline"]["calibration_slope"]["low"] is None


def test_markup_and_formulas_in_names_are_escaped(make_samples, tmp_path):
    model_name = "=[/bold] :smile:"
    options = STUDY_OPTIONS | {"models": {model_name: GaussianNB()}}

    (results,) = evaluate(make_samples(classes=("=A1", "[red]")), out=tmp_path, **options)

    text = render_results(results)
    assert f"{model_name} " in text
    assert "'[red]' as the positive class" in text
    for score in results.models[model_name].scores.values():
        assert f"{score:.3f}" in text
    predictions = pd.read_csv(tmp_path / "predictions.csv")
    assert {*predictions["label"], *predictions["model"]} == {"'=A1", "[red]", f"'{model_name}"}


@pytest.mark.parametrize("name_length", [18, 19, 26])
def test_console_row_with_long_model_name_fits_80_columns(make_samples, name_length):
    model_name = "m" * name_length
    (results,) = evaluate(make_samples(), **STUDY_OPTIONS | {"models": {model_name: GaussianNB()}})
    assert re.search(rf"^{model_name}( +\d\.\d{{3}}){{8}}-\d\.\d{{3}}$", render_results(results), re.M)


def test_console_with_windows_code_page_prints_any_character():
    code = "import sys; from elmtorch.cli import main; sys.argv = ['elmtorch']; main(); print('\\u22657')"
    process = subprocess.run(
        [sys.executable, "-c", code], env={"PYTHONIOENCODING": "cp1252"}, capture_output=True
    )
    assert process.returncode == 0, process.stderr


def test_progress_without_a_terminal_logs_the_remaining_time(monkeypatch, capsys):
    monkeypatch.setattr(progress, "LOG_INTERVAL_SECONDS", 0)
    with progress.show_progress(total_count=10, cached_count=0, is_enabled=True) as advance_progress:
        for _ in range(4):
            advance_progress(1)
    last_line = capsys.readouterr().err.splitlines()[-1]
    assert last_line.startswith("Folds: 4/10, 0:00:")
    assert last_line.endswith(" left")


def test_datasets_with_unsafe_names_get_distinct_subdirectories(make_samples, tmp_path):
    datasets = {name: make_samples(seed=seed) for seed, name in enumerate(["../up", "folds", "a", "A"])}
    output_directory = tmp_path / "out"

    compare(datasets, out=output_directory, **STUDY_OPTIONS)

    saved = read_results_json(output_directory)
    assert set(saved["ranking"]["ranks"]) == set(MODELS)
    assert len({entry["folder"].lower() for entry in saved["datasets"].values()} - {"folds"}) == 4
    for name, entry in saved["datasets"].items():
        assert read_results_json(output_directory / entry["folder"])["dataset"] == name
    assert list(tmp_path.iterdir()) == [output_directory]


def test_finished_study_is_replaced_only_with_overwrite(make_samples, tmp_path, fold_recorder):
    compare(make_samples(), out=tmp_path, external=make_samples(seed=1), **STUDY_OPTIONS)
    original_content = (tmp_path / "results.json").read_bytes()
    assert len(pd.read_csv(tmp_path / "external_predictions.csv")) == 120

    with pytest.raises(InputError, match="overwrite"):
        compare(make_samples(), out=tmp_path, **STUDY_OPTIONS)
    with pytest.raises(InputError, match="too few"):
        compare(make_samples(row_count=4), out=tmp_path, overwrite=True, **STUDY_OPTIONS)
    assert (tmp_path / "results.json").read_bytes() == original_content

    fold_recorder.reset()
    compare(make_samples(), out=tmp_path, overwrite=True, **STUDY_OPTIONS)
    assert len(fold_recorder.model_names) == 6
    assert read_results_json(tmp_path)["external"] is None
    assert not (tmp_path / "external_predictions.csv").exists()


def test_study_does_not_replace_a_foreign_predictions_file(make_samples, tmp_path):
    (tmp_path / "predictions.csv").write_text("user data")
    with pytest.raises(InputError, match=r"predictions\.csv"):
        compare(make_samples(), out=tmp_path, **STUDY_OPTIONS)


def test_save_results_does_not_replace_a_study_that_finished_meanwhile(make_samples, tmp_path):
    unsaved_studies = evaluate(make_samples(), **STUDY_OPTIONS)
    compare(make_samples(seed=1), out=tmp_path, **STUDY_OPTIONS)
    with pytest.raises(InputError, match="already exists"):
        save_results(unsaved_studies, tmp_path)


def test_locked_output_raises_before_the_data_is_read(tmp_path, capsys):
    with lock_output_path(tmp_path / "out"), lock_output_path(tmp_path / "model.pt", is_file=True):
        for command, output_name in ("fit", "out"), ("fit", "model.pt"), ("cross-validate", "out"):
            with pytest.raises(SystemExit):
                main([command, "--data.path", "no such file", "--out", str(tmp_path / output_name)])
            assert "Another run" in capsys.readouterr().err
        with pytest.raises(InputError, match="Another run"):
            cross_validate("breast_cancer", out=tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_interrupted_study_resumes_to_the_same_results(make_samples, tmp_path, fold_recorder, capsys):
    resumed_directory = tmp_path / "resumed"
    expected_directory = tmp_path / "uninterrupted"
    run_interrupted_study(make_samples(), resumed_directory, fold_recorder, fit_count=4)
    truncated_path = next((resumed_directory / "folds").iterdir())
    truncated_path.write_bytes(truncated_path.read_bytes()[:200])

    (resumed,) = evaluate(make_samples(), out=resumed_directory, progress=True, **STUDY_OPTIONS)

    assert len(fold_recorder.model_names) == 3
    assert "3 of 6 folds are already done" in capsys.readouterr().err
    (expected,) = evaluate(make_samples(), out=expected_directory, **STUDY_OPTIONS)
    expected_csv = (expected_directory / "predictions.csv").read_bytes()
    assert (resumed_directory / "predictions.csv").read_bytes() == expected_csv
    for fold, expected_fold in zip(resumed.models["ELM"].folds, expected.models["ELM"].folds, strict=True):
        np.testing.assert_equal(vars(fold) | {"seconds": 0}, vars(expected_fold) | {"seconds": 0})


@pytest.mark.parametrize(
    ("changed_options", "expected_fit_count"),
    [
        ({"seed": 1}, 6),
        ({"models": MODELS | {"ELM": MODELS["ELM"] | {"hidden": 3}}}, 4),
        ({"models": MODELS | {"Bayes": GaussianNB(var_smoothing=0.1)}}, 3),
    ],
)
def test_resume_with_changed_settings_refits_the_affected_folds(
    make_samples, tmp_path, fold_recorder, changed_options, expected_fit_count
):
    run_interrupted_study(make_samples(), tmp_path, fold_recorder, fit_count=5)
    compare(make_samples(), out=tmp_path, **STUDY_OPTIONS | changed_options)
    assert len(fold_recorder.model_names) == expected_fit_count


def test_resume_with_one_changed_cell_refits_every_fold(make_samples, tmp_path, fold_recorder):
    samples = make_samples()
    run_interrupted_study(samples, tmp_path, fold_recorder, fit_count=5)
    samples.features[0, 0] += 1e-9
    compare(samples, out=tmp_path, **STUDY_OPTIONS)
    assert len(fold_recorder.model_names) == 6
