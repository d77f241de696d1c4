"""The default models, a study and a pickled network, as written by commit e93ff31.

The fixtures are synthetic; never regenerate them. `test_formats.py` checks every model's predictions. The
wide and image models have the default architecture with 24 nodes per layer, which keeps their files small.
"""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import accuracy_score

import elmtorch
from elmtorch.evaluation import fold_cache
from elmtorch.transforms.extractor import ImageSettings, build_extractor

FIXTURE_DIRECTORY = Path(__file__).parent / "3" / "defaults"
EXPECTED = json.loads((FIXTURE_DIRECTORY / "answers.json").read_text())


@pytest.mark.parametrize("file_name", ["wavelet.pt", "backbone.pt"])
def test_image_model_reads_patient_ids_from_paths(file_name):
    expected = EXPECTED[file_name]["patients"]
    predictions = elmtorch.load(FIXTURE_DIRECTORY / file_name).predict(FIXTURE_DIRECTORY / "scans")
    assert predictions["patient"].tolist()[: len(expected)] == expected


def test_image_model_flags_outliers():
    noise = torch.rand(2, 1, 64, 64, generator=torch.Generator().manual_seed(0)).round()
    noise[:, :, :32] = 1
    predictions = elmtorch.load(FIXTURE_DIRECTORY / "wavelet.pt").predict(noise)
    assert predictions["flag"].str.contains("unlike the training images").all()


def test_table_model_applies_stored_missing_codes_and_decimal_mark():
    model = elmtorch.load(FIXTURE_DIRECTORY / "classifier.pt")
    row = {"Age": 60, "Sex": "F", "BP": "120/80", "Ward": "north"}
    actual = model.predict_proba(row | {"Glucose": "101,500", "Insulin": 999})
    expected = model.predict_proba(row | {"Glucose": 101.5, "Insulin": np.nan})
    np.testing.assert_allclose(actual, expected)


def test_pickled_head_reproduces_recorded_outputs():
    expected = EXPECTED["head.pickle"]
    network = torch.load(FIXTURE_DIRECTORY / "head.pickle", weights_only=False)
    outputs = network(torch.tensor(expected["inputs"]))
    torch.testing.assert_close(outputs, torch.tensor(expected["log_probabilities"]))


def test_default_backbone_state_dict_matches_recorded_shapes():
    """A model of the default backbone is too large for a fixture, so only its names and shapes are stored."""
    expected = json.loads((FIXTURE_DIRECTORY / "dinov2_state_shapes.json").read_text())
    extractor = build_extractor(ImageSettings(backbone="dinov2"), pretrained=False)
    assert {name: list(tensor.shape) for name, tensor in extractor.state_dict().items()} == expected


def test_study_results_agree_with_predictions_and_folds():
    directory = FIXTURE_DIRECTORY / "study"
    results = json.loads((directory / "results.json").read_text())
    predictions = pd.read_csv(directory / "predictions.csv")
    for model_name, model_rows in predictions.groupby("model"):
        accuracies = [accuracy_score(rows.label, rows.predicted) for _, rows in model_rows.groupby("fold")]
        assert results["models"][model_name]["accuracy"]["mean"] == pytest.approx(np.mean(accuracies))
    folds = [fold_cache.FoldCache(directory).load(path.stem) for path in (directory / "folds").iterdir()]
    fold_probabilities = np.concatenate([fold.predictions["probabilities"][:, 1] for fold in folds])
    np.testing.assert_allclose(
        np.sort(fold_probabilities), np.sort(predictions["probability_malignant"]), atol=1e-6
    )
