"""Fits and predictions on a GPU agree with the CPU. Without a GPU, only the simulated one is tested."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import elmtorch
from elmtorch.cli.devices import resolve_device
from elmtorch.data import as_samples
from elmtorch.explain import heat_map
from elmtorch.rows import Rows
from elmtorch.swarms import SWARMS
from elmtorch.training import Recipe, Training, fit, fit_stream, streaming
from elmtorch.transforms import Backbone, ImageSettings

SMALL_SEARCH = {"population": 8, "iterations": 3}


def make_dataset():
    """Return features with a missing value and a rare binary column, and noisy binary labels."""
    generator = np.random.default_rng(0)
    features = generator.normal(size=(90, 4))
    features[3, 1] = np.nan
    features[:, 3] = generator.random(90) < 0.05
    labels = (features[:, 0] + generator.normal(size=90) > 0).astype(int)
    return features, labels


def make_rows():
    features, labels = make_dataset()
    return Rows(torch.tensor(features), torch.tensor(labels), groups=torch.arange(90) // 2)


def fit_and_predict(recipe, rows):
    return fit(recipe, rows)(rows.features)


def test_gpu_fixture_enforces_cuda_restrictions(gpu):
    gpu_tensor = torch.ones(3).to(gpu)
    assert str((2 * gpu_tensor).device) == gpu
    with pytest.raises(RuntimeError):
        gpu_tensor + torch.ones(3)
    with pytest.raises(TypeError):
        gpu_tensor[1:].numpy()
    with pytest.raises(RuntimeError):
        gpu_tensor.long().bincount(gpu_tensor)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"swarm": "ssa"},
        {"ridge": 0.0},
        {"select_features": True, "hidden": 20},
        {"members": 2, "hidden": 20, "pca": 0.9, "class_weight": "balanced", "sensitivity": 0.8},
        {"swarm": "pso", "ridge": 0.0, "hidden": 8, "fitness": "error", "validation": 0.3},
        *({"swarm": swarm, "fitness": "mse", "calibration": "none"} for swarm in SWARMS),
        {"network": "kernel_elm"},
        {"network": "kernel_elm", "swarm": "de"},
        *({"network": network, "epochs": 20} for network in ("flann", "rbfn", "bpnn")),
        *({"network": network, "swarm": "ssa"} for network in ("flann", "rbfn", "bpnn")),
    ],
    ids=str,
)
def test_fit_on_gpu_matches_cpu(gpu, settings):
    recipe = Recipe(**SMALL_SEARCH, **settings)
    actual = fit_and_predict(recipe, make_rows().to(gpu))
    expected = fit_and_predict(recipe, make_rows())
    assert str(actual.device) == gpu
    torch.testing.assert_close(actual.cpu(), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    "settings",
    [
        {"swarm": "ssa", "ridge": 0.0, "hidden": 4, "fitness": "error", "validation": "train"},
        {"swarm": "pso", "fitness": "mse"},
        {"swarm": "ga", "hidden": 1},
        {"swarm": "de", "network": "bpnn"},
        {"network": "rbfn"},
    ],
    ids=str,
)
def test_synchronization_count_does_not_grow_with_the_step_count(simulated_gpu, settings):
    rows = make_rows()
    rows.groups = None
    counts = []
    for step_count in 2, 5:
        budget = (
            {"population": 4, "iterations": step_count} if "swarm" in settings else {"epochs": step_count}
        )
        recipe = Recipe(calibration="none", **settings, **budget)
        trainings = [Training(recipe, rows[:row_count].to("cuda:1")) for row_count in (30, 36)]
        simulated_gpu.synchronizing_calls.clear()
        Training.run_batch(trainings)
        counts.append(len(simulated_gpu.synchronizing_calls))
    assert counts[0] == counts[1] > 0


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("estimator_name", ["ELMClassifier", "ELMRegressor", "ELMSurvival"])
def test_estimator_on_gpu_matches_cpu(gpu, estimator_name):
    x, labels = make_dataset()
    times = np.exp(x[:, 0] + np.arange(90) % 3)
    y = {"ELMClassifier": labels, "ELMRegressor": times, "ELMSurvival": np.c_[labels, times]}[estimator_name]
    predictions = []
    for device in gpu, "cpu":
        estimator = getattr(elmtorch, estimator_name)(device=device).fit(x[:60], y[:60])
        if estimator_name != "ELMSurvival":
            estimator.partial_fit(x[60:], y[60:])
        predictions.append(estimator.predict(x))
    np.testing.assert_allclose(*predictions, atol=1e-3)


def test_fit_on_many_rows_on_gpu_matches_cpu(gpu):
    x = torch.tensor(np.random.default_rng(0).normal(size=(9000, 12)))
    rows = Rows(x, (x[:, 0] > x[:, 1] ** 2).long())
    recipe = Recipe(ridge=0.0, hidden=20)
    actual = fit_and_predict(recipe, rows.to(gpu))
    torch.testing.assert_close(actual.cpu(), fit_and_predict(recipe, rows), atol=1e-4, rtol=0)


def test_fit_on_gpu_moves_a_copy_of_the_backbone(gpu):
    backbone = Backbone(nn.Sequential(nn.Conv2d(3, 4, 3), nn.AvgPool2d(7)), 16)
    images = torch.rand(12, 1, 16, 16, generator=torch.Generator().manual_seed(0))
    samples = as_samples(images, [0, 1] * 6, extractor=backbone, settings=ImageSettings(cache=False))
    rows = samples.training_rows(np.arange(12)).to(gpu)
    model = fit(Recipe(hidden=8), rows, samples.schema, samples.extractor)
    torch.testing.assert_close(model(images.to(gpu)), model.from_features(rows.features), atol=0.02, rtol=0)
    assert backbone.mean.is_cpu
    assert heat_map(model, images[0], grid=3) is not None


def test_distributed_fit_loads_other_ranks_accumulators_on_local_device(gpu, monkeypatch):
    original_load = torch.load

    def all_gather_object(gathered, payload):
        assert isinstance(payload, bytes)
        gathered[:] = [payload, payload]

    def load_on_simulated_device(file, map_location, **options):
        def tag_storage(storage, _):
            storage.simulated_device = map_location
            return storage

        is_real_gpu = gpu == "cuda:0"
        return original_load(file, map_location if is_real_gpu else tag_storage, **options)

    mock_distributed = SimpleNamespace(
        is_available=lambda: True,
        is_initialized=lambda: True,
        get_world_size=lambda: 2,
        all_gather_object=all_gather_object,
    )
    monkeypatch.setattr(streaming, "distributed", mock_distributed)
    monkeypatch.setattr(torch, "load", load_on_simulated_device)
    model = fit_stream(Recipe(hidden=8), [make_rows().to(gpu)])
    assert str(model.support.device) == gpu


def test_resolve_device_uses_mps_for_images_and_cpu_for_fitting(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert resolve_device("gpu", for_images=True) == "mps"
    assert resolve_device("gpu") == "cpu"
