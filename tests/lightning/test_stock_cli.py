"""Tests of ClassifierModule and FoldDataModule under an unmodified LightningCLI."""

import inspect
import sys
from dataclasses import fields

import pytest
from pytorch_lightning.cli import LightningCLI

from elmtorch.lightning import ClassifierModule, DataSettings, FoldDataModule
from elmtorch.training import Recipe

TRAINER_DEFAULTS = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False}


class ScaledModule(ClassifierModule):
    def __init__(self, factor: int = 1, **settings):
        super().__init__(**settings)
        self.factor = factor


@pytest.fixture(autouse=True)
def isolate_command_line(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["train.py"])


def create_cli(module_class, arguments):
    return LightningCLI(
        module_class,
        FoldDataModule,
        args=arguments.split(),
        run=False,
        seed_everything_default=False,
        trainer_defaults=TRAINER_DEFAULTS,
    )


@pytest.mark.parametrize(
    ("lightning_class", "settings_class"), [(ClassifierModule, Recipe), (FoldDataModule, DataSettings)]
)
def test_signature_lists_every_field_with_its_default(lightning_class, settings_class):
    parameters = inspect.signature(lightning_class).parameters
    defaults = {field.name: parameters[field.name].default for field in fields(settings_class)}
    assert defaults == vars(settings_class())


def test_stock_cli_passes_settings_to_subclass_and_datamodule():
    cli = create_cli(ScaledModule, "--model.factor=3 --model.swarm=ssa --data.images.level=2 --data.fold=all")
    assert cli.model.factor == 3
    assert cli.model.recipe == Recipe(swarm="ssa")
    assert cli.datamodule.settings.images.level == 2
    assert cli.datamodule.settings.fold == "all"


def test_stock_subcommands_fit_and_test_a_class_path(tmp_path):
    def run_subcommand(arguments):
        arguments += " --model=ClassifierModule --data=elmtorch.lightning.FoldDataModule --model.hidden=20"
        return LightningCLI(
            ClassifierModule,
            subclass_mode_model=True,
            save_config_kwargs={"overwrite": True},
            args=arguments.split(),
            seed_everything_default=False,
            trainer_defaults=TRAINER_DEFAULTS,
        )

    run_subcommand("fit")
    (checkpoint_path,) = tmp_path.glob("checkpoints/*.ckpt")
    cli = run_subcommand(f"test --ckpt_path={checkpoint_path}")
    assert cli.trainer.callback_metrics["test_accuracy"] > 0.85
