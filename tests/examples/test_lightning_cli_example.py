"""Tests of examples/lightning_cli.py."""

import runpy
import sys
from pathlib import Path

import yaml

EXAMPLE_PATH = Path(__file__).parents[2] / "examples" / "lightning_cli.py"


def test_example_combines_config_file_with_flags(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [str(EXAMPLE_PATH)])
    arguments = ["--model.population=6", "--model.iterations=4", "--seed_everything=false"]
    metrics = runpy.run_path(str(EXAMPLE_PATH))["main"](arguments)
    assert metrics["test_auc"] > 0.9
    (config_path,) = tmp_path.glob("runs/lightning_cli/**/config.yaml")
    settings = yaml.safe_load(config_path.read_text())["model"]
    assert (settings["swarm"], settings["population"]) == ("ssa", 6)
