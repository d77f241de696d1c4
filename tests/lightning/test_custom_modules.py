"""Tests of ClassifierModule with the user's network, extractor and data loaders."""

from copy import deepcopy

import pytest
import torch
from pytorch_lightning import Trainer
from sklearn.linear_model import LinearRegression
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import elmtorch
from elmtorch import BPNN, ELM, FLANN, RBFN, RVFL, DeepELM, InputError, KernelELM
from elmtorch.lightning import ClassifierModule, FoldDataModule
from elmtorch.transforms import DWT

GENERATOR = torch.Generator().manual_seed(0)
X = torch.randn(80, 4, dtype=torch.float64, generator=GENERATOR)
Y = (X[:, 0] + torch.randn(80, generator=GENERATOR) > 0).long()
IMAGES = torch.rand(40, 1, 32, 32, generator=GENERATOR)
VOLUMES = torch.randn(40, 2, 4, 16, 16, generator=GENERATOR)


@pytest.fixture(autouse=True)
def change_to_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def create_loader(*tensors):
    return DataLoader(TensorDataset(*tensors), batch_size=15)


def fit_module(loaders, validation_loaders=None, ckpt_path=None, max_steps=-1, **settings):
    module = ClassifierModule(**settings)
    trainer = Trainer(
        accelerator="cpu",
        max_epochs=-1,
        max_steps=max_steps,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(module, loaders, validation_loaders, ckpt_path=ckpt_path)
    return module, trainer


def test_elm_instance_keeps_its_hidden_layer_and_gets_least_squares_readout():
    network = ELM(4, 2, hidden=6)
    module, _ = fit_module(create_loader(X, Y), network=network, ridge=1e-12, scaling="none")
    basis = torch.sigmoid(X @ network.weight.T + network.bias).numpy()
    expected = LinearRegression().fit(basis, Y).predict(basis)
    scores = module.classifier.scores(X)[:, 1]
    assert torch.corrcoef(torch.stack([scores, torch.tensor(expected)]))[0, 1] > 0.999999
    assert not network.readout.weight.any()  # only a copy is trained


@pytest.mark.parametrize(
    ("network", "settings"),
    [
        (RVFL(4, 2, hidden=5), {}),
        (DeepELM(4, 2, hidden=5, layers=2), {}),
        (ELM(4, 2, hidden=5), {"swarm": "ssa", "population": 4, "iterations": 2}),
        (BPNN(4, 2, hidden=3), {"epochs": 3}),
        (RBFN(4, 2, hidden=3), {"epochs": 3}),
        (FLANN(4, 2, terms=2), {"epochs": 3}),
    ],
    ids=lambda value: type(value).__name__,
)
def test_network_instance_determines_architecture_of_checkpoint(network, settings):
    module, trainer = fit_module(create_loader(X, Y), network=network, **settings)
    assert module.classifier.network.arguments == network.arguments
    trainer.save_checkpoint("last.ckpt")
    assert ClassifierModule.load_from_checkpoint("last.ckpt", weights_only=True)(X).equal(module(X))


def test_resumed_fit_requires_the_same_network_instance():
    settings = {"network": BPNN(4, 2, hidden=3), "epochs": 4, "calibration": "none"}
    loader = create_loader(X, Y)
    fit_module(loader, max_steps=2, **settings)[1].save_checkpoint("last.ckpt")
    resumed_module, _ = fit_module(loader, ckpt_path="last.ckpt", **settings)
    assert resumed_module(X).equal(fit_module(loader, **settings)[0](X))
    with pytest.raises(InputError, match="another network"):
        fit_module(loader, ckpt_path="last.ckpt", **settings | {"network": BPNN(4, 2, hidden=3)})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"network": ELM(3, 2)}, "in_features=4 and out_features=2"),
        ({"network": ELM(4, 2, hidden=5), "hidden": 6}, "hidden=6 conflicts"),
        ({"network": ELM(4, 2), "pca": 0.9}, "pca=0.9 conflicts"),
        ({"network": KernelELM(4, 2, rows=3)}, "got KernelELM"),
        ({"network": nn.Linear(4, 2)}, "pass it as extractor"),
        ({"extractor": nn.Linear(4, 2)}, "got rows of a table"),
    ],
)
def test_unusable_module_raises(settings, message):
    with pytest.raises(InputError, match=message):
        fit_module(create_loader(X, Y), **settings)


def test_dict_batches_and_several_training_loaders_equal_one_loader():
    items = [{"x": row, "label": label} for row, label in zip(X, Y, strict=True)]
    loaders = {"first": DataLoader(items[:30], batch_size=7), "second": create_loader(X[30:], Y[30:])}
    module, trainer = fit_module(loaders, hidden=5)
    assert module(X).equal(fit_module(create_loader(X, Y), hidden=5)[0](X))
    predictions = trainer.predict(module, DataLoader([{"x": row} for row in X], batch_size=80))
    assert predictions[0].equal(module(X))


def test_dict_batches_declare_patients():
    items = [{"x": X[index], "label": Y[index], "patient": f"P{index // 2}"} for index in range(80)]
    module, _ = fit_module(DataLoader(items, batch_size=15), hidden=5)
    assert len(set(module._train_loader.samples.groups)) == 40


def test_each_test_loader_has_its_own_metrics():
    module, trainer = fit_module(create_loader(X[:40], Y[:40]), hidden=5)
    subsets = [slice(40, 60), slice(60, 80)]
    results = trainer.test(module, [create_loader(X[subset], Y[subset]) for subset in subsets], verbose=False)
    for index, subset in enumerate(subsets):
        expected = roc_auc_score(Y[subset], module(X[subset])[:, 1])
        assert results[index][f"test_auc/dataloader_idx_{index}"] == pytest.approx(expected)


@pytest.mark.parametrize(
    "inputs",
    [DWT("haar", 1)(IMAGES), IMAGES, torch.randn(40, 8, 3, 3, generator=GENERATOR)],
    ids=["coefficients", "unit_range", "feature_maps"],
)
def test_float_inputs_are_only_flattened_whatever_their_range(inputs):
    module, _ = fit_module(create_loader(inputs, Y[:40]), hidden=5)
    assert module._train_loader.samples.features.float().equal(inputs.flatten(1))
    assert elmtorch.load(module.save("model.pt")).classifier(inputs).equal(module(inputs))


def test_3d_extractor_trains_validates_predicts_and_loads():
    extractor = nn.Sequential(nn.Conv3d(2, 3, 3), nn.BatchNorm3d(3), nn.AdaptiveMaxPool3d(1))
    validation_loader = create_loader(VOLUMES[25:], Y[25:40])
    module, trainer = fit_module(
        create_loader(VOLUMES[:25], Y[:25]), validation_loader, extractor=extractor, hidden=5
    )
    features = deepcopy(extractor).eval()(VOLUMES[25:]).flatten(1)
    expected = module.classifier.from_features(features)
    assert trainer.callback_metrics["val_auc"] == pytest.approx(
        roc_auc_score(Y[25:40], expected[:, 1].detach())
    )
    torch.testing.assert_close(trainer.predict(module, validation_loader)[0], expected, atol=1e-4, rtol=0)
    with pytest.raises(InputError, match="trained on"):
        trainer.test(module, create_loader(VOLUMES[:5], Y[:5]))

    trainer.save_checkpoint("last.ckpt")
    nn.init.zeros_(extractor[0].weight)
    loaded_module = ClassifierModule.load_from_checkpoint("last.ckpt", extractor=extractor, weights_only=True)
    torch.testing.assert_close(loaded_module(VOLUMES[25:]), expected)


def test_fold_datamodule_uses_extractor_of_each_module():
    datamodule = FoldDataModule(IMAGES, Y[:40])
    for side in 2, 3:
        module, trainer = fit_module(datamodule, extractor=nn.AdaptiveAvgPool2d(side), hidden=5)
        assert module.classifier.network.in_features == side**2
    (metrics,) = trainer.test(module, datamodule, verbose=False)
    indices = datamodule.test_indices
    assert metrics["test_auc"] == pytest.approx(roc_auc_score(Y[indices], module(IMAGES[indices])[:, 1]))
