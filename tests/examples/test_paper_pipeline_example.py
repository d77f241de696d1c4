"""Tests of examples/paper_pipeline.py."""

import runpy
from pathlib import Path

import torch

EXAMPLE_PATH = Path(__file__).parents[2] / "examples" / "paper_pipeline.py"


def test_example_networks_beat_chance_on_test_images():
    main = runpy.run_path(str(EXAMPLE_PATH))["main"]
    with torch.random.fork_rng():
        accuracies = main(image_count=200, size=64, population=4, iterations=2, epochs=40)
    assert list(accuracies) == ["BPNN", "RBFN", "FLANN", "ELM", "ELM-SSA"]
    assert min(accuracies.values()) > 0.5
    assert sum(accuracies.values()) / len(accuracies) > 0.65
