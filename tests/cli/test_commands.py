"""End-to-end tests of the commands."""

import json
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pandas as pd
import pytest
import torch
import yaml
from sklearn.metrics import roc_auc_score

import elmtorch
from elmtorch.cli.config import list_builtin_configs, read_config
from elmtorch.data.images import write_phantoms
from elmtorch.evaluation.comparison import Comparison
from elmtorch.transforms import backbone

DATA_FLAGS = "--data.path patients.csv"
SHORT_SEARCH_FLAGS = "--model.population 4 --model.iterations 2"
TWO_FOLD_FLAGS = "--data.folds 2 --data.repeats 1 --jobs 1"
SWARM_FIT_FLAGS = f"{DATA_FLAGS} --model.swarm ssa --model.population 5 --model.iterations 40"

CHECKPOINT_EVERY_EPOCH_SCRIPT = """
import sys
from elmtorch.cli import main
from elmtorch.lightning import callbacks
callbacks.CHECKPOINT_INTERVAL_SECONDS = 0
main(sys.argv[1:])
"""


def parse_auc(result):
    return float(re.search(r"AUC +([\d.]+)", result.stdout)[1])


def read_results(directory):
    return json.loads(Path(directory, "results.json").read_text())


def have_equal_predictions(first_model_path, second_model_path):
    first = elmtorch.load(first_model_path).predict_proba("patients.csv")
    second = elmtorch.load(second_model_path).predict_proba("patients.csv")
    return first.equals(second)


@pytest.fixture
def skip_report(monkeypatch):
    """Skip the slow HTML report, which another test covers."""
    monkeypatch.setattr("elmtorch.report.write_report", lambda _, directory: directory / "report.html")


@pytest.mark.slow
def test_one_config_file_works_with_every_command(run_cli):
    common_flags = f"--config configs/elm_ssa.yaml {DATA_FLAGS}"
    fit_result = run_cli(f"fit {common_flags} {SHORT_SEARCH_FLAGS} --model.hidden 5")
    assert fit_result.stderr == ""
    assert "--data.fold all" in fit_result.stdout
    assert fit_result.stdout.endswith(f"Model: {Path('runs/fit-1/model.pt')}\n")
    expected_auc = parse_auc(fit_result)

    test_result = run_cli(f"test {common_flags} --ckpt_path runs/fit-1/model.pt")
    assert test_result.stderr == ""
    assert parse_auc(test_result) == expected_auc
    assert parse_auc(run_cli("validate --ckpt_path runs/fit-1")) == expected_auc

    run_cli(f"predict {common_flags} --ckpt_path runs/fit-1/model.pt")
    checkpoint = torch.load("runs/fit-1/checkpoints/last.ckpt")
    train_indices = checkpoint["state_dict"]["_extra_state"]["seen"]["train"].tolist()
    labels = pd.read_csv("patients.csv")["outcome"].drop(index=train_indices)
    probabilities = pd.read_csv("predictions.csv")["probability_yes"].drop(index=train_indices)
    assert round(roc_auc_score(labels == "yes", probabilities), 3) == expected_auc

    assert "including its training rows" in run_cli("predict --ckpt_path runs/fit-1 --out v1.2").stderr
    expected_classes = elmtorch.load("runs/fit-1").predict("patients.csv")["predicted"].tolist()
    assert pd.read_csv("v1.2/predictions.csv")["predicted"].tolist() == expected_classes

    study_result = run_cli(f"cross-validate {common_flags} {SHORT_SEARCH_FLAGS} {TWO_FOLD_FLAGS} --out cv")
    assert study_result.stderr == ""
    assert "Split by patient" in study_result.stdout
    assert study_result.stdout.endswith(f"Report: {Path('cv/report.html')}\n")
    assert Path("cv/report.html").stat().st_size > 0
    assert read_results("cv")["models"]["ELM-SSA"]["settings"]["hidden"] == 50


def test_model_file_without_checkpoint_predicts_but_cannot_be_scored(run_cli, get_cli_error):
    run_cli(f"fit {DATA_FLAGS} --data.fold all --out standalone.pt")
    assert "trained on all" in get_cli_error("test --ckpt_path runs/fit-1/checkpoints/last.ckpt")
    assert "no record" in get_cli_error(f"test --ckpt_path standalone.pt {DATA_FLAGS}")

    Path("new.csv").write_text("crp,patient_id,age\n1,=1+1,85\n,Q2,\n")
    lines = run_cli("predict --ckpt_path standalone.pt --data.path new.csv --out -").stdout.splitlines()
    assert lines[0] == "sample,predicted,probability_no,probability_yes,flag"
    assert lines[1].startswith("'=1+1,yes,")
    assert re.match("Q2,,,,.+", lines[2])


def test_test_command_rejects_training_patients_and_scores_new_ones(run_cli, get_cli_error):
    run_cli(f"fit {DATA_FLAGS} --data.fold 2 --out run")
    assert "trained on" in get_cli_error("test --ckpt_path run --data.fold 0")

    table = pd.read_csv("patients.csv")
    table["age"] += 1
    table.to_csv("revisits.csv", index=False)
    assert "skip_seen" in get_cli_error("test --ckpt_path run --data.path revisits.csv")

    table["patient_id"] = "N" + table["patient_id"]
    table.to_csv("new.csv", index=False)
    assert "90 of 90" in run_cli("test --ckpt_path run --data.path new.csv").stdout


def test_fit_resumes_with_checkpoint_settings(run_cli, get_cli_error):
    run_cli(f"fit {SWARM_FIT_FLAGS} --out complete")
    partial_result = run_cli(f"fit {SWARM_FIT_FLAGS} --trainer.max_steps 9 --out partial")
    assert "Stopped after 9 of 41" in partial_result.stdout
    assert "population=5" in get_cli_error("fit --ckpt_path partial --model.population 6 --out other")

    run_cli("fit --ckpt_path partial")
    assert have_equal_predictions("complete/model.pt", "runs/fit-1/model.pt")
    assert not have_equal_predictions("complete/model.pt", "partial/model.pt")

    run_cli("fit --config complete/logs/version_0/config.yaml --out repeated")
    assert have_equal_predictions("complete/model.pt", "repeated/model.pt")


@pytest.mark.slow
def test_fit_resumed_after_sigkill_equals_uninterrupted_fit(run_cli, get_cli_error):
    flags = f"{SWARM_FIT_FLAGS} --model.iterations 300"
    arguments = f"fit {flags} --model.steps_per_epoch 1 --out killed".split()
    command = [sys.executable, "-c", CHECKPOINT_EVERY_EPOCH_SCRIPT, *arguments]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        while not Path("killed/checkpoints/last.ckpt").exists():
            assert process.poll() is None
            time.sleep(0.02)
        time.sleep(0.05)
        process.send_signal(getattr(signal, "SIGKILL", signal.SIGTERM))

    assert "unfinished" in get_cli_error(f"fit {flags} --out killed")
    run_cli("fit --ckpt_path killed --model.steps_per_epoch 100")
    run_cli(f"fit {flags} --out complete")
    assert have_equal_predictions("complete/model.pt", "killed/model.pt")


def test_fit_on_full_disk_preserves_previous_outputs(run_cli, get_cli_error):
    resource = pytest.importorskip("resource")
    run_cli(f"fit {DATA_FLAGS} --out run")
    paths = [Path("run/model.pt"), Path("run/checkpoints/last.ckpt")]
    expected_contents = [path.read_bytes() for path in paths]

    # A file size limit makes writes fail midway, like a full disk.
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (6000, hard_limit))
    try:
        error = get_cli_error(f"fit {DATA_FLAGS} --data.fold 1 --out run --overwrite")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))

    assert "Could not write" in error
    assert [path.read_bytes() for path in paths] == expected_contents
    assert not list(Path("run").rglob("*.part"))


@pytest.mark.slow
def test_fit_with_monitored_checkpoint_saves_best_model(run_cli, get_cli_error):
    flags = f"{SWARM_FIT_FLAGS} --trainer.callbacks+ ModelCheckpoint --trainer.callbacks.monitor val_auc"
    assert "mode to max" in get_cli_error(f"fit {flags}")

    fit_result = run_cli(f"fit {flags} --trainer.callbacks.mode max --out run")
    best_checkpoint_path = re.search("Best by val_auc: (.*)", fit_result.stdout)[1]
    assert have_equal_predictions(best_checkpoint_path, "run/model.pt")
    validation_count = re.search(r"with (\d+) more for validation", fit_result.stdout)[1]
    assert f"Score on {validation_count} of 90" in run_cli("validate --ckpt_path run").stdout
    assert parse_auc(run_cli("test --ckpt_path run")) == parse_auc(fit_result)
    assert "val_auc" in pd.read_csv("run/logs/version_0/metrics.csv")


def test_swarm_fit_rejects_multiple_devices(run_cli, get_cli_error):
    assert "2 devices" in get_cli_error(f"fit {SWARM_FIT_FLAGS} --trainer.devices 2")
    assert "devices: 1" in run_cli("fit --print_config").stdout


@pytest.mark.usefixtures("skip_report")
def test_existing_outputs_without_overwrite_fail_before_any_work(run_cli, get_cli_error):
    command_lines = {
        "fit": f"fit {DATA_FLAGS} --model.scale 0.5 --out run",
        "cross-validate": f"cross-validate {DATA_FLAGS} --model.scale 0.5 {TWO_FOLD_FLAGS} --out cv",
        "predict": f"predict {DATA_FLAGS} --ckpt_path run --out run",
        "explain": "explain --ckpt_path run --out run",
        "export": "export --ckpt_path run --out run/model.pt2",
    }
    for command_line in command_lines.values():
        run_cli(command_line)
    assert pd.read_csv("run/importance.csv")["column"][0] == "age"

    for command_line in command_lines.values():
        result = run_cli(command_line, expected_status=2)
        assert "--overwrite" in result.stderr
        assert result.stdout == ""

    run_cli(f"{command_lines['fit']} --overwrite")
    run_cli(f"{command_lines['predict']} --overwrite true")
    assert "input" in get_cli_error(f"predict {DATA_FLAGS} --ckpt_path run --out patients.csv --overwrite")


def test_image_directories_support_fit_test_predict_and_explain(run_cli, get_cli_error):
    write_phantoms(Path("scans/train"), count=16)
    write_phantoms(Path("all"), count=24)
    for path in Path("all").rglob("*.png"):
        relative_path = path.relative_to("all")
        if not Path("scans/train", relative_path).exists():
            test_path = Path("scans/test", relative_path)
            test_path.parent.mkdir(parents=True, exist_ok=True)
            path.rename(test_path)

    result = run_cli(
        f"fit --config elm_ssa --data.path scans --data.images.size 32 {SHORT_SEARCH_FLAGS} --out run"
    )
    assert "the published test subset (8 samples)" in result.stdout
    assert "8 of 24" in run_cli("test --ckpt_path run").stdout
    assert "trained on all" in get_cli_error("test --ckpt_path run --data.path scans/train")
    run_cli("predict --ckpt_path run --data.path scans/test")
    assert pd.read_csv("predictions.csv")["sample"].str.endswith(".png").sum() == 8
    run_cli("explain --ckpt_path run --limit 1 --out maps")
    assert len(list(Path("maps").glob("*.png"))) == 1


@pytest.mark.usefixtures("skip_report")
def test_compare_applies_model_section_to_multiple_datasets(run_cli):
    Path("study.yaml").write_text(
        "datasets: {ward: patients.csv, ages: {path: patients.csv, drop: crp, positive: no}}\n"
        "model: {swarm: pso, population: 4, iterations: 1}\n"
        "baselines: false\n"
    )
    run_cli(f"compare --config study.yaml {TWO_FOLD_FLAGS} --out multiple")
    ward_results = read_results("multiple/ward")
    assert list(ward_results["models"]) == ["ELM-PSO"]
    assert ward_results["features"] == ["age", "crp"]
    assert ward_results["positive"] == "yes"
    ages_results = read_results("multiple/ages")
    assert ages_results["features"] == ["age"]
    assert ages_results["positive"] == "no"

    model_flags = "--networks elm,rbfn --methods de"
    run_cli(f"compare --config study.yaml {DATA_FLAGS} {model_flags} {TWO_FOLD_FLAGS} --out single")
    assert list(read_results("single")["models"]) == ["ELM-DE", "RBFN-DE"]


@pytest.mark.slow
@pytest.mark.usefixtures("skip_report")
@pytest.mark.parametrize("config_name", list_builtin_configs())
def test_builtin_config_runs_without_failures(config_name, run_cli, monkeypatch):
    load_backbone = backbone._load_named_model

    def load_untrained_backbone(name, size, *_):
        return load_backbone(name, size, False, None)

    monkeypatch.setattr(backbone, "_load_named_model", load_untrained_backbone)
    config = read_config(config_name)
    flags = DATA_FLAGS
    if config_name == "elm_ssa_sweep":  # validate the full grid, but run only a subset
        assert len(Comparison(models=config["models"]).build_model_specs()) > 45
        config["models"]["ELM"]["sweep"]["hidden"] = [10]
        Path(config_name).write_text(yaml.safe_dump(config))
    if config_name == "backbone":
        write_phantoms(Path("scans"), count=12)
        flags = "--data.path scans --data.images.size 28 --data.images.cache false"
    if "bpnn" in config.get("networks", []):
        flags += " --model.epochs 3"

    command = "cross-validate" if "model" in config else "compare --baselines false"
    run_cli(f"{command} --config {config_name} {flags} {SHORT_SEARCH_FLAGS} {TWO_FOLD_FLAGS} --out study")
    results = read_results("study")
    assert not results["failures"]
    assert all(0 <= model["auc"]["mean"] <= 1 for model in results["models"].values())
