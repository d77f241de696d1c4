"""Export to ONNX and ``torch.export``."""

import json
from dataclasses import asdict

import numpy as np
import pytest
import torch
from sklearn.datasets import load_breast_cancer

from elmtorch import InputError
from elmtorch.io import export
from elmtorch.io.export import export_model
from elmtorch.outcomes import Classes
from elmtorch.rows import Rows
from elmtorch.schema import Column, Schema
from elmtorch.training import Recipe, fit
from elmtorch.transforms import ImageSettings, build_extractor

onnxruntime = pytest.importorskip("onnxruntime")

SCHEMA = Schema(
    outcome=Classes(classes=["well", "sick"], positive=1),
    columns=[Column("ward", ["a", "b", "c"]), Column("w"), Column("x"), Column("y"), Column("z")],
)
TRAINING_ROW_COUNT = 150


@pytest.fixture(scope="module")
def rows():
    """Rows that match ``SCHEMA``, with missing values in one column."""
    features, labels = map(torch.tensor, load_breast_cancer(return_X_y=True))
    features[:, 0] = features[:, 0] // 6 % 3
    features[::7, 2] = torch.nan
    return Rows(features[:, :5].clone(), labels)


@pytest.mark.filterwarnings("ignore:A kernel ELM")
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"ridge": 0.0, "hidden": 50, "pca": 0.95, "sensitivity": 0.98},
        pytest.param({"network": "kernel_elm"}, marks=pytest.mark.slow),
        pytest.param({"network": "flann", "epochs": 20}, marks=pytest.mark.slow),
        pytest.param({"network": "rbfn", "epochs": 20}, marks=pytest.mark.slow),
        pytest.param({"network": "bpnn", "epochs": 20}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_onnx_table_model_matches_classifier(rows, settings, tmp_path):
    classifier = fit(Recipe(**settings), rows[:TRAINING_ROW_COUNT], SCHEMA)
    export_model(classifier, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    for batch in rows.features[TRAINING_ROW_COUNT:], rows.features[:1]:
        probabilities, predicted = session.run(None, {"rows": batch.numpy()})
        np.testing.assert_allclose(probabilities, classifier(batch), atol=1e-6)
        np.testing.assert_array_equal(predicted, classifier.decide(classifier(batch)))

    empty_row = np.full((1, 5), np.nan)
    probabilities, predicted = session.run(None, {"rows": empty_row})
    assert np.isnan(probabilities).all()
    assert predicted.tolist() == [-1]

    assert session.get_inputs()[0].shape == ["batch", 5]
    metadata = json.loads(session.get_modelmeta().custom_metadata_map["elmtorch"])
    assert metadata["classes"] == SCHEMA.classes
    assert metadata["columns"][0] == {"name": "ward", "categories": ["a", "b", "c"]}


def test_pt2_matches_classifier_and_omits_example_rows(rows, tmp_path):
    classifier = fit(Recipe(hidden=20), rows[:TRAINING_ROW_COUNT], SCHEMA)
    export_model(classifier, tmp_path / "model.pt2", example=rows.features[:9])
    extra_files = {"elmtorch": ""}
    program = torch.export.load(tmp_path / "model.pt2", extra_files=extra_files)
    large_batch = rows.features.repeat(3, 1)
    torch.testing.assert_close(program.module()(large_batch)[0], classifier(large_batch), atol=1e-6, rtol=0)
    assert json.loads(extra_files["elmtorch"])["classes"] == SCHEMA.classes
    (stored_example,), _ = program.example_inputs
    assert not stored_example.any()
    with pytest.raises(InputError, match="exists"):
        export_model(classifier, tmp_path / "model.pt2")


@pytest.mark.slow
def test_onnx_image_model_accepts_any_batch_and_image_size(tmp_path):
    settings = ImageSettings(size=32, level=2)
    extractor = build_extractor(settings)
    pixels = torch.rand(30, 3, 45, 61, generator=torch.Generator().manual_seed(0))
    pixels[::2, :, :20] *= 0.5
    schema = Schema(outcome=Classes(classes=["a", "b"], positive=1), images=asdict(settings))
    classifier = fit(Recipe(hidden=20), Rows(extractor(pixels), torch.arange(30) % 2), schema, extractor)
    export_model(classifier, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    for batch in pixels[:5], pixels[:1, :, :25, :30].contiguous():
        probabilities = session.run(None, {"pixels": batch.numpy()})[0]
        np.testing.assert_allclose(probabilities, classifier(batch), atol=2e-3)


def test_export_with_mismatched_outputs_writes_no_file(rows, tmp_path, monkeypatch):
    def run_constant_graph(batch):
        return [torch.full((len(batch), 2), 0.5), None]

    monkeypatch.setattr(export, "_serialize_graph", lambda *_: (b"", run_constant_graph))
    classifier = fit(Recipe(hidden=5), rows[:TRAINING_ROW_COUNT], SCHEMA)
    with pytest.raises(InputError, match="differs"):
        export_model(classifier, tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())
