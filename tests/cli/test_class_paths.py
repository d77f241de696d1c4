"""Tests of class_path and init_args in the model and data sections."""

from pathlib import Path

import pytest
import torch
import yaml
from pytorch_lightning import LightningDataModule
from torch.utils.data import DataLoader, TensorDataset

import elmtorch
from elmtorch.lightning import ClassifierModule, FoldDataModule


class NarrowModule(ClassifierModule):
    def __init__(self, width: int = 3, **settings):
        super().__init__(hidden=width, **settings)


class PatientDataModule(FoldDataModule):
    def __init__(self, **settings):
        super().__init__(path="patients.csv", **settings)


class ImageDataModule(LightningDataModule):
    def __init__(self, features: int):
        super().__init__()
        self.labels = torch.arange(40) % 2
        noise = torch.randn(40, features, 8, 8, generator=torch.Generator().manual_seed(0))
        self.images = noise + 2 * self.labels.view(-1, 1, 1, 1)

    def train_dataloader(self):
        return DataLoader(TensorDataset(self.images[:30], self.labels[:30]), batch_size=8)

    def test_dataloader(self):
        return DataLoader(TensorDataset(self.images[30:], self.labels[30:]), batch_size=10)


def write_config(**sections):
    Path("config.yaml").write_text(yaml.safe_dump(sections))


def test_default_class_paths_equal_plain_settings_in_every_command(run_cli):
    write_config(
        model={"class_path": "ClassifierModule", "init_args": {"hidden": 4}},
        data={"class_path": "elmtorch.lightning.FoldDataModule", "init_args": {"path": "patients.csv"}},
    )
    for command in "fit", "cross-validate":
        output = run_cli(f"{command} --config config.yaml --data.init_args.folds 3 --print_config").stdout
        settings = yaml.safe_load(output)
        assert settings["model"]["hidden"] == 4
        assert (settings["data"]["path"], settings["data"]["folds"]) == ("patients.csv", 3)


def test_subclasses_fit_and_saved_config_tests_them(run_cli):
    write_config(model={"class_path": f"{__name__}.NarrowModule", "init_args": {"width": 4, "ridge": 0}})
    run_cli(
        f"fit --config config.yaml --data.class_path {__name__}.PatientDataModule --data.folds 3 --out run"
    )
    assert elmtorch.load("run").classifier.network.arguments["hidden"] == 4
    output = run_cli("test --config run/logs/version_0/config.yaml --ckpt_path run").stdout
    assert "Score on 30 of 90 samples" in output


def test_custom_datamodule_network_and_extractor_fit_and_test(run_cli):
    write_config(
        model={
            "network": {"class_path": "elmtorch.ELM", "init_args": {"in_features": 2, "out_features": 2}},
            "extractor": {"class_path": "torch.nn.AdaptiveAvgPool2d", "init_args": {"output_size": 1}},
        },
        data={"class_path": f"{__name__}.ImageDataModule", "init_args": {"features": 2}},
    )
    assert "Trained ELM on ImageDataModule" in run_cli("fit --config config.yaml --out run").stdout
    output = run_cli("test --config config.yaml --ckpt_path run").stdout
    assert "Score on ImageDataModule.test_dataloader" in output
    assert "1.000" in output


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("fit --data.class_path missing.Data", "Could not import missing.Data"),
        ("fit --model.class_path torch.nn.Linear", "must be a subclass of ClassifierModule"),
        (f"fit --data.class_path {__name__}.ImageDataModule", "requires --data.features"),
        (f"fit --data.class_path {__name__}.ImageDataModule --data.path x", "Unknown setting"),
        (f"cross-validate --data.class_path {__name__}.ImageDataModule", "Only fit, validate and test"),
    ],
)
def test_invalid_class_path_raises(get_cli_error, command_line, message):
    assert message in get_cli_error(command_line)


def test_optimizer_class_path_changes_the_fit(run_cli):
    write_config(
        model={
            "network": "flann",
            "epochs": 2,
            "calibration": "none",
            "optimizer": {"class_path": "torch.optim.Adam", "init_args": {"lr": 0.01}},
            "lr_scheduler": {
                "class_path": "torch.optim.lr_scheduler.ExponentialLR",
                "init_args": {"gamma": 0.5},
            },
        }
    )
    run_cli("fit --config config.yaml --data.path patients.csv --out run")
    (optimizer_state,) = torch.load("run/checkpoints/last.ckpt", weights_only=True)["optimizer_states"]
    (group,) = optimizer_state["param_groups"]
    assert "betas" in group
    assert group["lr"] < group["initial_lr"] == 0.01
