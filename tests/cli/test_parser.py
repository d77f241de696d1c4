"""Tests of flags, config files, help and error messages."""

import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import elmtorch
from elmtorch.cli.commands import COMMANDS, study


@pytest.fixture
def parse_config(run_cli):
    """Return a function that returns the settings that a command line resolves to."""
    return lambda command_line: yaml.safe_load(run_cli(f"{command_line} --print_config").stdout)


@pytest.mark.parametrize(
    ("command_line", "expected_message"),
    [
        ("fti", "Did you mean 'fit'"),
        ("fit --model.hiden 5", "Did you mean model.hidden"),
        ("fit --trainer.max_step 5", "Did you mean trainer.max_steps"),
        ("fit --trainer.callbacks+ EarlyStoping", "EarlyStoping"),
        ("fit --trainer.devices 0", "devices"),
        ("test", "--ckpt_path"),
        ("cross-validate --target outcome", "Did you mean data.target"),
        ("cross-validate --modle.hidden 5", "Did you mean model.hidden"),
        ("cross-validate --model.activation sigmod", "Did you mean 'sigmoid'"),
        ("cross-validate --model.swarm sssa", "Did you mean 'ssa'"),
        ("cross-validate --model.hidden many", "model.hidden must be an integer; got 'many'"),
        ("cross-validate --model.hidden", "needs a value"),
        ("cross-validate --data.path my file.csv", "quotes"),
        ("cross-validate --data.path patient.csv", "patients.csv"),
        ("cross-validate --data.path patients.csv --data.folds 80", "too few"),
        ("cross-validate --config elm_sa", "Did you mean 'elm_ssa'"),
        ("cross-validate --config a/b.yaml", "no config file"),
        ("compare --methods ssa,pos", "Did you mean 'pso'"),
        ("predict --model model.pt", "--ckpt_path"),
        ("predict --ckpt_path patients.csv --data.path patients.csv", "not an elmtorch model"),
        ("export --ckpt_path absent.pt", "No such file"),
        ("predict --ckpt_path a.pt --out predictions.xlsx", "a directory or a .csv file"),
        ("export --ckpt_path a.pt --out model.onxx", "a directory or a .pt2 or .onnx or .html file"),
    ],
)
def test_invalid_command_line_prints_one_line_and_writes_no_files(
    get_cli_error, command_line, expected_message
):
    error = get_cli_error(command_line)
    assert expected_message in error
    assert error.count("\n") == 1
    assert len(error) < 300
    assert [path.name for path in Path().rglob("*") if path.is_file()] == ["patients.csv"]


@pytest.mark.parametrize(
    ("config_text", "expected_message"),
    [
        ("model:\n  hidden: [1\n", "line 3"),
        ("model:\n\thidden: 1\n", "line 2"),
        ("model: {hidden: 1, hidden: 2}", "duplicate key hidden"),
        ("model: {hiden: 1}", "Did you mean model.hidden"),
        ("hidden: 1", "Did you mean model.hidden"),
        ("data: {images: {levle: 1}}", "Did you mean data.images.level"),
        ("model: 3", "a mapping of settings"),
        ("- 1", "a mapping of settings"),
        ("model: !!python/object:os.system {}", "not valid YAML"),
        ("shared: &a {x: *a}", "more than"),
        ("model: {swarm: \x00}", "not valid YAML"),
    ],
)
def test_invalid_config_file_error_names_the_cause(get_cli_error, config_text, expected_message):
    Path("invalid.yaml").write_text(config_text)
    assert expected_message in get_cli_error("compare --config invalid.yaml")


def test_flags_override_files_and_later_files_override_earlier_ones(parse_config):
    config_text = "model: {hidden: 7, ridge: 1e-3, iterations: 9}\ntrainer: {max_steps: 3}"
    Path("custom.yaml").write_text(config_text, encoding="utf-16")
    model = parse_config("cross-validate --model.hidden 3 --config elm_ssa.yaml -c custom.yaml")["model"]
    assert model["hidden"] == 3
    assert model["ridge"] == 0.001
    assert model["iterations"] == 9
    assert model["swarm"] == "ssa"


def test_column_and_class_names_are_parsed_verbatim(parse_config):
    Path("names.yaml").write_text("data: {target: 010, positive: yes, drop: [no, 1.10]}")
    data = parse_config("cross-validate --config names.yaml --data.drop+ 2024 --data.missing n/a,999")["data"]
    assert data["target"] == "010"
    assert data["positive"] == "yes"
    assert data["drop"] == ["no", "1.10", "2024"]
    assert data["missing"] == ["n/a", "999"]


def test_fit_accepts_numeric_file_column_and_class_names(run_cli):
    table = pd.read_csv("patients.csv")
    labels = table["outcome"].map({"yes": 2, "no": 4})
    pd.DataFrame({"0": labels, "age": table["age"]}).to_csv("2024.csv", index=False)
    run_cli(
        "fit --data.path 2024.csv --data.target 0 --data.positive 2 --model.class_weight '{2: 3}' --out 7"
    )
    predictor = elmtorch.load("7/model.pt")
    assert predictor.classes == ["2", "4"]
    assert predictor.classifier.schema.positive == 0
    assert predictor.columns == ["age"]


def test_lightning_pytorch_class_paths_resolve_to_pytorch_lightning(parse_config):
    Path("timer.yaml").write_text("trainer: {callbacks: [{class_path: lightning.pytorch.callbacks.Timer}]}")
    config = parse_config(
        "fit -c timer.yaml --trainer.callbacks+ lightning.pytorch.callbacks.ModelCheckpoint"
    )
    class_paths = [callback["class_path"] for callback in config["trainer"]["callbacks"]]
    assert class_paths == ["pytorch_lightning.callbacks.Timer", "pytorch_lightning.callbacks.ModelCheckpoint"]


def test_seed_everything_sets_model_random_state(run_cli):
    run_cli("fit --data.path patients.csv --seed_everything 5 --out run")
    assert elmtorch.load("run/model.pt").classifier.settings["random_state"] == 5


def test_flag_of_another_command_prints_note(run_cli):
    assert "does not use data.fold" in run_cli("cross-validate --data.fold 3 --print_config").stderr


@pytest.mark.parametrize("command", COMMANDS)
def test_help_is_short_and_has_no_type_hints(run_cli, command):
    help_text = run_cli(f"{command} --help").stdout
    assert help_text.count("\n") < 260
    assert "--config" in help_text
    for python_syntax in ("typing.", "<class", "Literal", "Optional", "%("):
        assert python_syntax not in help_text


def test_overview_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "elmtorch"]
    process = subprocess.run(command, capture_output=True, text=True)
    assert "cross-validate" in process.stdout
    assert " torch" not in process.stderr


MODEL_KEYS = ["hidden", "swarm", "ridge", "pca", "network", "swarm_options", "class_weight", "validation"]
DATA_KEYS = ["path", "target", "folds", "seed", "holdout", "drop", "images", "size", "slices", "window"]
OTHER_KEYS = ["sweep", "tune", "estimator", "arguments", "elm", "ssa", "x"]
TOP_LEVEL_KEYS = [
    "data",
    "model",
    "shared",
    "models",
    "networks",
    "methods",
    "datasets",
    "trainer",
    "jobs",
    "external",
]

keys = st.sampled_from(MODEL_KEYS + DATA_KEYS + OTHER_KEYS)
scalars = (
    st.none() | st.booleans() | st.integers(-3, 9) | st.floats() | st.text(max_size=4) | st.dates() | keys
)
values = st.recursive(
    scalars,
    lambda children: st.lists(children, max_size=2) | st.dictionaries(keys, children, max_size=2),
    max_leaves=3,
)
configs = st.dictionaries(
    st.sampled_from(TOP_LEVEL_KEYS),
    values | st.dictionaries(keys, values, max_size=1),
    min_size=1,
    max_size=1,
)


class ConfigAccepted(BaseException):
    """Stops a command when it starts to load data, which means that its config is valid."""


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(configs)
@pytest.mark.slow
def test_arbitrary_config_is_accepted_or_gives_short_error(get_cli_error, monkeypatch, config):
    def raise_config_accepted(*_):
        raise ConfigAccepted

    monkeypatch.setattr(study, "load_samples", raise_config_accepted)
    Path("generated.yaml").write_text(yaml.safe_dump(config))
    try:
        error = get_cli_error("compare --config generated.yaml")
    except ConfigAccepted:
        return
    assert "Error: " in error
    assert len(error) < 600
