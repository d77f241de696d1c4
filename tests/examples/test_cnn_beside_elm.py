"""The example that compares a CNN with an ELM runs."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

EXAMPLE_PATH = Path(__file__).parents[2] / "examples" / "cnn_beside_elm.py"


@pytest.mark.filterwarnings("ignore")
def test_both_models_learn_to_detect_a_bright_square(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("pytorch_lightning.seed_everything", lambda seed, verbose: torch.manual_seed(seed))
    images = np.random.default_rng(0).integers(0, 100, (32, 32, 32), dtype=np.uint8)
    images[::2, 10:22, 10:22] += 150
    for index, pixels in enumerate(images):
        directory = Path("scans", "normal" if index % 2 else "lesion")
        directory.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(directory / f"{index}.png")
    accuracies = runpy.run_path(str(EXAMPLE_PATH))["main"]("scans", fold_count=2, epoch_count=15)
    assert len(accuracies["CNN"]) == len(accuracies["ELM"]) == 2
    assert np.mean(accuracies["CNN"]) > 0.8 and np.mean(accuracies["ELM"]) > 0.8
