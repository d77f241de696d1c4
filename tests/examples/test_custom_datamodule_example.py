"""Tests of examples/custom_datamodule.py."""

import runpy
from pathlib import Path

EXAMPLE_PATH = Path(__file__).parents[2] / "examples" / "custom_datamodule.py"


def test_example_learns_phantoms_from_transformed_batches(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    metrics = runpy.run_path(str(EXAMPLE_PATH))["main"](image_count=100)
    assert metrics["test_auc"] > 0.8
