"""End-to-end tests of every command and interface, for each registered outcome."""

import json
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import EarlyStopping
from torch.utils.data import TensorDataset

import elmtorch
from elmtorch import InputError
from elmtorch.cli import main
from elmtorch.data import as_samples
from elmtorch.evaluation import evaluate
from elmtorch.evaluation.baselines import get_baselines
from elmtorch.explain import generate_formula
from elmtorch.lightning import ClassifierModule, FoldDataModule
from elmtorch.networks import NETWORKS
from elmtorch.outcomes import OUTCOMES
from elmtorch.report.figures.base import Chart
from elmtorch.training import Recipe, fit

FEATURE_COLUMNS = ["marker", "noise", "ward"]
FIGURE_BY_OUTCOME = {
    "classes": "roc",
    "multilabel": "auc_components",
    "ordinal": "auc_components",
    "regression": "residuals",
    "survival": "kaplan_meier",
}
SMALL_SWARM_FLAGS = "--model.population 8 --model.iterations 6"
SINGLE_LAYER_FLAGS = "--model.scale 0.5"  # the default stack is slow to export, and tests/io covers it

# These two outcomes have faster tests of their own, so their longer runs are left to the full suite.
EVERY_OUTCOME = [
    pytest.param(name, marks=pytest.mark.slow if name in ("multilabel", "ordinal") else ())
    for name in OUTCOMES
]


@pytest.fixture(params=list(OUTCOMES))
def outcome_type(request, tmp_path, monkeypatch):
    """Return each outcome class in turn, in an empty working directory."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return OUTCOMES[request.param]


@pytest.fixture
def run_cli(capsys):
    def run_command(command_line):
        main(shlex.split(command_line))
        return capsys.readouterr().out

    return run_command


def make_label_columns(outcome_type, severity, rng):
    match outcome_type.label_types:
        case ("class",):
            return {"target": np.where(severity > 0, "yes", "no")}
        case ("grade",):
            return {
                "target": np.array(["stage I", "stage II", "stage IV"])[np.digitize(severity, [-0.5, 0.5])]
            }
        case ("indicators",):
            names = np.where(severity > -0.3, "Effusion", "") + np.where(severity > 0.5, "|Mass", "")
            return {"target": np.where(names == "", "No Finding", names)}
        case ("amount",):
            return {"target": (50 + 8 * severity).round(2)}
        case ("time", "event"):
            events = (rng.random(len(severity)) < 0.75).astype(int)
            return {"target": events, "days": (300 * np.exp(-severity)).round() + 1}
    raise NotImplementedError(outcome_type.label_types)


def make_table(outcome_type, row_count=160, seed=0, signal=1.0):
    """Simulate two rows for each patient, with a label that depends only on the column "marker"."""
    rng = np.random.default_rng(seed)
    marker = rng.normal(size=row_count)
    columns = {
        "patient": [f"P{seed}{row // 2:03}" for row in range(row_count)],
        "marker": marker,
        "noise": np.where(rng.random(row_count) < 0.1, np.nan, rng.normal(size=row_count)),
        "ward": rng.choice(["east", "west", "north"], row_count),
    }
    severity = signal * marker + 0.5 * rng.normal(size=row_count)
    return pd.DataFrame(columns | make_label_columns(outcome_type, severity, rng))


def get_data_settings(outcome_type):
    if "time" in outcome_type.label_types:
        return {"outcome": outcome_type.name, "time": "days"}
    return {"outcome": outcome_type.name}


def format_data_flags(outcome_type):
    return " ".join(f"--data.{name} {value}" for name, value in get_data_settings(outcome_type).items())


def make_samples(outcome_type, **table_options):
    return as_samples(make_table(outcome_type, **table_options), "target", **get_data_settings(outcome_type))


def compute_gain_over_chance(outcome_type, scores):
    return scores[outcome_type.primary_metric_name] - outcome_type.chance_level


def parse_primary_score(outcome_type, output):
    title = outcome_type.metrics[outcome_type.primary_metric_name].title
    score_line = next(line for line in output.splitlines() if line.startswith(f"  {title} "))
    return float(score_line.split()[-1])


@pytest.mark.parametrize(
    "outcome_type",
    [pytest.param(name, marks=() if name == "classes" else pytest.mark.slow) for name in OUTCOMES],
    indirect=True,
)
def test_table_commands_agree_from_fit_to_export(outcome_type, run_cli):
    onnxruntime = pytest.importorskip("onnxruntime")
    make_table(outcome_type).to_csv("table.csv", index=False)
    new_table = make_table(outcome_type, row_count=60, seed=1)
    new_table.to_csv("new.csv", index=False)

    def run_and_parse_score(command_line):
        return parse_primary_score(outcome_type, run_cli(command_line))

    data_flags = format_data_flags(outcome_type)
    score = run_and_parse_score(f"fit --data.path table.csv {data_flags} {SINGLE_LAYER_FLAGS} --out model")
    assert run_and_parse_score("test --ckpt_path model") == score
    assert run_and_parse_score("validate --ckpt_path model") == score
    new_score = run_and_parse_score("test --ckpt_path model --data.path new.csv")
    assert new_score > outcome_type.chance_level + 0.25
    with pytest.raises(SystemExit):  # the model was trained on the rows of fold 1
        run_cli("test --ckpt_path model --data.fold 1")

    run_cli("explain --ckpt_path model --out explanation")
    assert pd.read_csv("explanation/importance.csv")["column"][0] == "marker"

    new_table.loc[0, FEATURE_COLUMNS] = np.nan
    new_table[["patient", *FEATURE_COLUMNS]].to_csv("unlabelled.csv", index=False)
    run_cli("predict --ckpt_path model --data.path unlabelled.csv")
    predictions = pd.read_csv("predictions.csv").iloc[:, 1:-1]  # without the sample ID and the flag
    assert predictions.iloc[0].isna().all()
    assert predictions[1:].notna().all(axis=None)
    predictor = elmtorch.load("model")
    single_prediction = predictor.predict(new_table.iloc[7].to_dict())
    assert single_prediction.iloc[0, :-1].tolist() == pytest.approx(predictions.iloc[7].tolist())

    run_cli("export --ckpt_path model")
    session = onnxruntime.InferenceSession("model/model.onnx")
    metadata = json.loads(session.get_modelmeta().custom_metadata_map["elmtorch"])
    assert metadata["outcome"] == outcome_type.name
    features = predictor.read(new_table).features
    output_names = [output.name for output in session.get_outputs()]
    onnx_outputs = session.run(None, {"rows": features.numpy()})
    torch_outputs = [output.numpy() for output in torch.export.load("model/model.pt2").module()(features)]
    for outputs in (onnx_outputs, torch_outputs):
        columns = predictor.classifier.outcome.columns(dict(zip(output_names, outputs, strict=True)))
        pd.testing.assert_frame_equal(pd.DataFrame(columns), predictions, check_dtype=False, atol=1e-6)


def test_compare_with_external_set_writes_results_and_report(outcome_type, run_cli, monkeypatch):
    if forest := get_baselines(outcome_type).get("Random forest"):
        monkeypatch.setitem(forest, "arguments", forest.get("arguments", {}) | {"n_estimators": 15})
    make_table(outcome_type).to_csv("table.csv", index=False)
    make_table(outcome_type, row_count=80, seed=1).to_csv("external.csv", index=False)
    render = Chart.render  # the external charts come from the same code, and rendering is slow
    monkeypatch.setattr(
        Chart, "render", lambda chart, suffix: b"" if "external" in chart.name else render(chart, suffix)
    )
    run_cli(
        f"compare --data.path table.csv {format_data_flags(outcome_type)} {SMALL_SWARM_FLAGS} "
        "--data.folds 2 --data.repeats 1 --jobs 1 --external external.csv --out study"
    )

    results = json.loads(Path("study/results.json").read_text())
    assert results["outcome"] == outcome_type.name
    assert results["failures"] == {}
    assert results["n_groups"] == 80
    assert {"ELM-SSA", "Default ELM", *get_baselines(outcome_type)} <= set(results["models"])
    assert not [warning for warning in results["warnings"] if " warned in " in warning]
    assert results["verdict"]["beats_chance"]
    assert results["external"]["verdict"]["beats_chance"]
    for model in results["models"].values():
        for metric_name in outcome_type.metrics:
            interval = model[metric_name]
            assert interval["low"] <= interval["mean"] <= interval["high"]
        assert compute_gain_over_chance(outcome_type, model["external"]) > 0.25

    predictions = pd.read_csv("study/predictions.csv")
    assert predictions.groupby("model")["sample"].nunique().eq(160).all()
    assert predictions.notna().all(axis=None)

    page = Path("study/report.html").read_text(encoding="utf-8")
    assert f"figures/{FIGURE_BY_OUTCOME[outcome_type.name]}.svg" in page
    assert "figures/convergence.svg" in page
    assert ("AUC" in page) == (outcome_type.estimator_type == "classifier")
    assert f"figures/external_{FIGURE_BY_OUTCOME[outcome_type.name]}.svg" in page

    run_cli("recalibrate --ckpt_path study/models/Default_ELM.pt --data.path external.csv --out local")
    validation = elmtorch.load("local").validate(make_table(outcome_type, row_count=40, seed=2))
    assert compute_gain_over_chance(outcome_type, validation.models["ELM"].scores) > 0.25


@pytest.mark.slow
def test_image_manifest_works_in_every_command(outcome_type, run_cli):
    table = make_table(outcome_type, row_count=60, signal=2.0)
    rng = np.random.default_rng(0)
    table["file"] = [f"{rng.integers(16**8):08x}.png" for _ in range(len(table))]
    for file_name, marker in zip(table["file"], table["marker"], strict=True):
        pixels = rng.normal(100, 25, (32, 32))
        pixels[8:24, 8:24] += 25 * marker
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(file_name)
    table.drop(columns=FEATURE_COLUMNS).to_csv("manifest.csv", index=False)
    data_flags = f"--data.path manifest.csv {format_data_flags(outcome_type)} --data.images.size 32"
    # CLAHE and deeper wavelet levels are slow to export and independent of the outcome; tests/io covers them.
    data_flags += " --data.images.clahe 0 --data.images.level 1"

    run_cli(f"cross-validate {data_flags} --data.holdout 0.4 --data.repeats 1 --out study")
    results = json.loads(Path("study/results.json").read_text())
    interval = results["models"]["ELM"][outcome_type.primary_metric_name]
    assert interval["mean"] > outcome_type.chance_level + 0.2
    assert interval["low"] < interval["mean"]
    assert Path("study/figures/stages.svg").exists()

    run_cli(f"fit {data_flags} {SINGLE_LAYER_FLAGS} --out model")
    assert "none of them trained on" in run_cli("test --ckpt_path model")
    run_cli("explain --ckpt_path model --limit 1 --out maps")
    assert len(list(Path("maps").glob("*.png"))) == 1

    predictor = elmtorch.load("model")
    brightest_file = table["file"][table["marker"].idxmax()]
    assert predictor.heat_map(brightest_file).abs().max() > 0
    export_error = predictor.export("model.pt2")
    assert export_error < 0.01


@pytest.mark.parametrize("outcome_type", EVERY_OUTCOME, indirect=True)
@pytest.mark.parametrize("swarm", [None, "ssa", pytest.param("pso", marks=pytest.mark.slow)])
def test_every_network_beats_chance(outcome_type, swarm):
    samples = make_samples(outcome_type, row_count=240, signal=1.5)
    for network, network_class in NETWORKS.items():
        settings = {"iterations": 3} if network_class.solves_readout else {"iterations": 40, "epochs": 60}
        if swarm == "pso":  # cross-fitting repeats the search on each fold, with the same code for any swarm
            settings["calibration"] = "none"
        recipe = Recipe(network=network, swarm=swarm, population=12, **settings)
        model = fit(recipe, samples.training_rows(np.arange(140)), samples.schema)
        predictions = model.answer_arrays(samples.features[140:])
        scores = samples.outcome.compute_metrics(samples.labels[140:], predictions)
        assert compute_gain_over_chance(outcome_type, scores) > 0.15, network


@pytest.mark.parametrize("outcome_type", ["multilabel", "ordinal"], indirect=True)
def test_formula_gives_the_probabilities(outcome_type):
    table = make_table(outcome_type, row_count=60)[["marker", "target"]]
    samples = as_samples(table, "target", **get_data_settings(outcome_type))
    model = fit(Recipe(hidden=3, scale=0.5), samples.training_rows(np.arange(60)), samples.schema)
    namespace = {"x": {"marker": table["marker"][0]}}
    exec(generate_formula(model), namespace)
    predictions = model.answer_arrays(samples.features[:1])
    probabilities = namespace.get("at_least") or namespace["probability"]
    expected = predictions.get("cumulative", predictions["probabilities"])[0]
    assert list(probabilities.values()) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("outcome_type", EVERY_OUTCOME, indirect=True)
def test_noise_with_repeated_patient_labels_does_not_beat_chance(outcome_type):
    patients = make_table(outcome_type, row_count=60, signal=0.0)
    patients["patient"] = [f"P{index}" for index in patients.index]
    visits = patients.loc[patients.index.repeat(4)].reset_index(drop=True)
    visits["marker"] += np.random.default_rng(1).normal(0, 0.05, len(visits))
    results = elmtorch.cross_validate(visits, "target", repeats=2, jobs=1, **get_data_settings(outcome_type))
    assert not results.verdict.beats_chance
    assert compute_gain_over_chance(outcome_type, results.models["ELM"].scores) < 0.12


@pytest.mark.parametrize("outcome_type", EVERY_OUTCOME, indirect=True)
def test_predictions_are_independent_of_test_labels_and_other_test_rows(outcome_type, monkeypatch):
    monkeypatch.setattr("elmtorch.evaluation.inner_splits.INNER_FOLD_COUNT", 2)
    samples = make_samples(outcome_type)
    baseline_name, baseline = next(iter(get_baselines(outcome_type).items()))
    models = {"tuned": {"tune": {"hidden": [3, 30]}}, baseline_name: baseline}
    options = {"models": models, "baselines": False, "holdout": 0.3, "repeats": 1}
    (original_results,) = evaluate(samples, **options)

    test_indices = original_results.splits[0].test
    for stratum in np.unique(samples.strata):  # permuting within strata preserves the split
        indices = test_indices[samples.strata[test_indices] == stratum]
        samples.labels[indices] = samples.labels[indices[::-1]]
    samples.features[test_indices[0]] *= 9
    (modified_results,) = evaluate(samples, **options)

    for model_name in models:
        original = original_results.models[model_name].folds[0].predictions
        modified = modified_results.models[model_name].folds[0].predictions
        assert modified.keys() == original.keys()
        for name in original:
            np.testing.assert_array_equal(modified[name][1:], original[name][1:])


@pytest.mark.filterwarnings("ignore:.*workers")
def test_early_stopping_monitors_primary_metric(outcome_type):
    table = make_table(outcome_type)
    data_settings = get_data_settings(outcome_type)
    if "time" in data_settings:
        data_settings["time"] = table["days"].to_numpy()
    dataset = TensorDataset(torch.tensor(table[["marker"]].to_numpy()))
    datamodule = FoldDataModule(dataset, table["target"].to_numpy(), **data_settings)
    metric_name = outcome_type.primary_metric_name
    early_stopping = EarlyStopping(f"val_{metric_name}", mode="max", min_delta=1.0, patience=1)
    trainer = Trainer(accelerator="cpu", logger=False, enable_progress_bar=False, callbacks=[early_stopping])
    module = ClassifierModule(swarm="ssa", population=6)
    trainer.fit(module, datamodule)
    assert trainer.global_step == 10
    (scores,) = trainer.test(module, datamodule, verbose=False)
    assert scores[f"test_{metric_name}"] > outcome_type.chance_level + 0.2


@pytest.mark.parametrize(
    "setting", [{"sensitivity": 0.9}, {"class_weight": "balanced"}, {"fitness": "error"}]
)
def test_classification_setting_raises_for_other_outcomes(outcome_type, setting):
    samples = make_samples(outcome_type, row_count=60)
    if outcome_type.name == "classes":
        assert elmtorch.cross_validate(samples, model=setting, repeats=1).models
    else:
        with pytest.raises(InputError, match=r"applies to classes|does not apply"):
            elmtorch.cross_validate(samples, model=setting)


def test_estimator_for_other_outcome_raises(outcome_type):
    is_classification = outcome_type.estimator_type == "classifier"
    estimator = "sklearn.linear_model.Ridge" if is_classification else "sklearn.svm.SVC"
    table = make_table(outcome_type, row_count=60)
    with pytest.raises(InputError, match=f"which the outcome '{outcome_type.name}' requires"):
        elmtorch.cross_validate(table, "target", model=estimator, **get_data_settings(outcome_type))
