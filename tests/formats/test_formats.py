"""Loading the files of every format version. The fixtures are synthetic; never regenerate them."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from pytorch_lightning import Trainer
from sklearn.metrics import accuracy_score

import elmtorch
from elmtorch.evaluation import fold_cache
from elmtorch.evaluation.serialization import RESULTS_FORMAT_VERSION
from elmtorch.io import model_file
from elmtorch.lightning import ClassifierModule, FoldDataModule

FIXTURE_ROOT = Path(__file__).parent
EXPECTED_FILENAME = "answers.json"
MODEL_PATHS = sorted(
    path
    for path in FIXTURE_ROOT.rglob("*")
    if path.suffix in (".pt", ".ckpt") and path.with_name(EXPECTED_FILENAME).exists()
)


def read_expected_outputs(model_path):
    return json.loads(model_path.with_name(EXPECTED_FILENAME).read_text())[model_path.name]


def test_current_format_versions_have_fixtures():
    assert list((FIXTURE_ROOT / str(model_file.FORMAT_VERSION)).glob("*.pt"))
    assert (FIXTURE_ROOT / str(RESULTS_FORMAT_VERSION) / "results").is_dir()


@pytest.mark.parametrize("model_path", MODEL_PATHS, ids=lambda path: str(path.relative_to(FIXTURE_ROOT)))
def test_stored_model_reproduces_recorded_predictions(model_path):
    expected = read_expected_outputs(model_path)
    predictions = elmtorch.load(model_path).predict(model_path.with_name(expected["input"]))
    predictions = predictions[: len(expected["predicted"])]
    for column_name, expected_values in expected.get("columns", {}).items():
        np.testing.assert_allclose(predictions[column_name], expected_values, atol=1e-6)
    assert predictions.iloc[:, 0].tolist() == pytest.approx(expected["predicted"])
    np.testing.assert_allclose(predictions.filter(like="probability_"), expected["probabilities"], atol=1e-4)


def test_format_1_regressor_has_no_interval_and_exports(tmp_path):
    model = elmtorch.load(FIXTURE_ROOT / "1/more/regressor.pt")
    predictions = model.predict(FIXTURE_ROOT / "1/more/visits.csv")
    assert predictions["predicted"].notna().all()
    assert predictions[["low", "high"]].isna().all(axis=None)
    assert model.export(tmp_path / "model.pt2") < 1e-9


@pytest.mark.parametrize(
    "relative_path", ["1/more/fit.ckpt", "2/fit.ckpt", "3/fit.ckpt", "4/fit.ckpt", "5/fit.ckpt"]
)
def test_stored_checkpoint_loads_as_lightning_module(relative_path):
    checkpoint_path = FIXTURE_ROOT / relative_path
    module = ClassifierModule.load_from_checkpoint(checkpoint_path, weights_only=True)
    expected = elmtorch.load(checkpoint_path).classifier.state_dict()
    torch.testing.assert_close(module.classifier.state_dict(), expected, equal_nan=True)


def test_format_1_checkpoint_excludes_its_training_rows_from_testing():
    checkpoint_path = FIXTURE_ROOT / "1/more/fit.ckpt"
    table = pd.read_csv(checkpoint_path.with_name("visits.csv"))
    expected = read_expected_outputs(checkpoint_path)["held_out"]

    def list_tested_rows(frame):
        trainer = Trainer(accelerator="cpu", logger=False, enable_progress_bar=False)
        datamodule = FoldDataModule(frame, "outcome", skip_seen=True)
        trainer.test(ClassifierModule(), datamodule, ckpt_path=checkpoint_path, verbose=False)
        return sorted(frame.index[trainer.test_dataloaders.indices])

    same_patients = table.assign(marker=table.marker + 1)
    same_rows = table.drop(columns="patient")[::-1]
    for frame in table, same_patients, same_rows:
        assert list_tested_rows(frame) == expected


@pytest.mark.parametrize(
    "directory", sorted(FIXTURE_ROOT.glob("*/results")), ids=lambda path: path.parent.name
)
def test_stored_results_agree_with_predictions_and_folds(directory):
    results = json.loads((directory / "results.json").read_text())
    predictions = pd.read_csv(directory / "predictions.csv")
    accuracies = [accuracy_score(rows["label"], rows["predicted"]) for _, rows in predictions.groupby("fold")]
    assert results["models"]["ELM-SSA"]["accuracy"]["mean"] == pytest.approx(np.mean(accuracies))
    folds = [fold_cache.FoldCache(directory).load(path.stem) for path in (directory / "folds").iterdir()]
    fold_probabilities = np.concatenate([fold.predictions["probabilities"][:, 1] for fold in folds])
    np.testing.assert_allclose(
        np.sort(fold_probabilities), np.sort(predictions["probability_yes"]), atol=1e-6
    )
