"""End-to-end use of a real GPU, compared with the CPU. The simulated device cannot run these."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from pytorch_lightning import Trainer
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import elmtorch
from elmtorch.cli import main
from elmtorch.data import as_samples
from elmtorch.lightning import ClassifierModule, FoldDataModule
from elmtorch.rows import Rows
from elmtorch.swarms.population import Population
from elmtorch.training import Recipe, Training
from elmtorch.transforms import Backbone, ImageSettings

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.filterwarnings("ignore"),
]

DEVICE = "cuda"
SMALL_SEARCH = {"population": 8, "iterations": 5}
FEATURES = np.random.default_rng(0).normal(size=(200, 6))
SIGNAL = FEATURES[:, 0] + FEATURES[:, 1] ** 2 + np.random.default_rng(1).normal(0, 0.5, 200)
LABELS = (SIGNAL > 1).astype(int)
TARGETS = {
    "Classifier": LABELS,
    "Regressor": SIGNAL,
    "Survival": np.c_[np.arange(200) % 4 > 0, np.exp(-SIGNAL)],
}
ESTIMATORS = [(name, suffix) for name in elmtorch.__all__ for suffix in TARGETS if name.endswith(suffix)]


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(("name", "suffix"), ESTIMATORS)
def test_estimator_matches_cpu_and_saves_a_cpu_model(name, suffix):
    gpu_model = getattr(elmtorch, name)(device=DEVICE).fit(FEATURES, TARGETS[suffix])
    cpu_model = getattr(elmtorch, name)().fit(FEATURES, TARGETS[suffix])
    method = "predict_proba" if suffix == "Classifier" else "predict"
    expected = getattr(cpu_model, method)(FEATURES)
    np.testing.assert_allclose(getattr(gpu_model, method)(FEATURES), expected, atol=1e-3)
    loaded = elmtorch.load(gpu_model.save("model.pt"))
    assert all(tensor.is_cpu for tensor in loaded.classifier.state_dict().values())


def test_fit_preserves_cuda_random_state():
    expected = torch.cuda.get_rng_state()
    elmtorch.ELMClassifier(device=DEVICE, swarm="ssa", **SMALL_SEARCH).fit(FEATURES, LABELS)
    assert torch.equal(torch.cuda.get_rng_state(), expected)


@pytest.mark.parametrize("swarm", ["ssa", "pso", "de", "gwo", "ga"])
@pytest.mark.parametrize("settings", [{}, {"ridge": 0.0}, {"fitness": "mse"}, {"network": "rbfn"}], ids=str)
def test_generation_does_not_synchronize(settings, swarm, monkeypatch):
    original_step = Population.step

    def step_without_synchronization(population, fitness_function):
        # The first move copies the swarm's constants to the device.
        torch.cuda.set_sync_debug_mode("error" if population.state.generation > 1 else "default")
        try:
            return original_step(population, fitness_function)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(Population, "step", step_without_synchronization)
    recipe = Recipe(swarm=swarm, hidden=2, population=8, iterations=9, **settings)
    rows = Rows(torch.tensor(FEATURES), torch.tensor(LABELS)).to(DEVICE)
    trainings = [Training(recipe, rows[:row_count]) for row_count in (150, 200)]
    Training.run_batch(trainings)
    assert [training.evaluations for training in trainings] == [80, 80]


@pytest.mark.parametrize("jobs", [1, 2])
def test_study_matches_cpu(jobs):
    settings = {"networks": ["elm", "rbfn"], "folds": 3, "repeats": 1, "baselines": False}
    expected = elmtorch.compare(FEATURES, LABELS, jobs=1, **settings)
    actual = elmtorch.compare(FEATURES, LABELS, device=DEVICE, jobs=jobs, out="study", **settings)
    np.testing.assert_allclose(actual.auc, expected.auc, atol=2e-3)


@pytest.mark.parametrize(
    "settings", [{}, {"swarm": "ssa", **SMALL_SEARCH}, {"network": "bpnn", "epochs": 50}], ids=str
)
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_lightning_fit_matches_cpu(settings, precision):
    scores = {}
    for accelerator in DEVICE, "cpu":
        trainer = Trainer(
            accelerator=accelerator, devices=1, precision=precision, max_epochs=-1, logger=False
        )
        module = ClassifierModule(**settings)
        data = FoldDataModule(FEATURES, LABELS, fold=0)
        trainer.fit(module, data)
        (scores[accelerator],) = trainer.test(module, data, verbose=False)
        assert module.classifier(torch.tensor(FEATURES)).shape == (200, 2)
    assert scores[DEVICE]["test_loss"] == pytest.approx(scores["cpu"]["test_loss"], abs=1e-3)


@pytest.mark.parametrize("resume_accelerator", [DEVICE, "cpu"])
def test_cli_resumes_a_gpu_checkpoint(resume_accelerator):
    fit_arguments = [
        "fit",
        "--data.path",
        "breast_cancer",
        "--model.swarm",
        "pso",
        "--model.iterations",
        "10",
    ]
    main([*fit_arguments, "--out", "expected"])
    main([*fit_arguments, "--trainer.accelerator", DEVICE, "--trainer.max_steps", "4", "--out", "actual"])
    main(["fit", "--ckpt_path", "actual", "--trainer.accelerator", resume_accelerator, "--out", "actual"])
    main(["test", "--ckpt_path", "actual", "--trainer.accelerator", DEVICE])
    probabilities = []
    for run in "expected", "actual":
        main(["predict", "--ckpt_path", run, "--out", f"{run}.csv"])
        probabilities.append(pd.read_csv(f"{run}.csv").select_dtypes(float))
    np.testing.assert_allclose(*probabilities, atol=1e-3)


def test_cli_runs_an_image_study(tmp_path):
    data_arguments = ["--data.path", "phantoms", "--data.folds", "2", "--data.repeats", "1"]
    main(["cross-validate", *data_arguments, "--trainer.accelerator", DEVICE, "--out", "study"])
    assert f'"{DEVICE}"' in json.dumps(json.loads((tmp_path / "study" / "results.json").read_text()))


@pytest.mark.parametrize(
    ("backbone", "bfloat16", "tolerance"),
    [(None, False, 1e-2), ("resnet18", False, 1e-2), ("dinov2", False, 1e-3), ("dinov2", True, 5e-2)],
)
def test_image_features_match_cpu(backbone, bfloat16, tolerance):
    images = torch.rand(12, 1, 64, 64, generator=torch.Generator().manual_seed(0))
    extractor = Backbone(backbone, pretrained=False) if backbone else None
    actual, expected = (
        as_samples(images, [0, 1] * 6, extractor=extractor, settings=settings).features
        for settings in (
            ImageSettings(device=DEVICE, cache=False, bfloat16=bfloat16),
            ImageSettings(cache=False, bfloat16=False),
        )
    )
    assert (actual - expected).norm() / expected.norm() < tolerance


def test_fit_head_keeps_the_network_on_its_device():
    inputs = torch.tensor(FEATURES).float()
    network = nn.Sequential(nn.Linear(6, 32), nn.ReLU(), nn.Linear(32, 2)).to(DEVICE)
    loader = DataLoader(TensorDataset(inputs, torch.tensor(LABELS)), batch_size=50)
    predictions = elmtorch.fit_head(network, loader)(inputs.to(DEVICE)).argmax(dim=1)
    assert np.mean(predictions.numpy(force=True) == LABELS) > 0.8


def test_swarm_optimizer_lowers_the_loss():
    inputs = torch.tensor(FEATURES, device=DEVICE).float()
    network = nn.Linear(6, 1).to(DEVICE)
    optimizer = elmtorch.SwarmOptimizer(network, "pso", iterations=40)
    for _ in range(40):
        loss = optimizer.step(lambda: (network(inputs) - inputs[:, :1] / 2).square().mean())
    assert loss < 0.02
