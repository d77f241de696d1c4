"""Tests of gradient descent with optimizers, schedulers, clipping and lr_find."""

import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import LearningRateFinder
from pytorch_lightning.cli import LightningCLI, ReduceLROnPlateau
from pytorch_lightning.tuner import Tuner
from torch.nn.utils import parameters_to_vector
from torch.optim import LBFGS, SGD, AdamW
from torch.optim.lr_scheduler import StepLR
from torch.utils.data import DataLoader, TensorDataset

from elmtorch import InputError
from elmtorch.lightning import ClassifierModule, FoldDataModule
from elmtorch.rows import Rows
from elmtorch.training import Recipe, Training, fit

X = torch.randn(60, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
Y = (X[:, 0] + X[:, 1] > 0).long()
ROWS = Rows(X, Y)
SETTINGS = {"network": "bpnn", "epochs": 6}
ADAM_SETTINGS = SETTINGS | {"optimizer": partial(AdamW, lr=0.1), "lr_scheduler": partial(StepLR, step_size=2)}
TRAINER_DEFAULTS = {
    "accelerator": "cpu",
    "max_epochs": -1,
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "num_sanity_val_steps": 0,
}


@pytest.fixture(autouse=True)
def change_to_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def create_loader(batch_size=60):
    return DataLoader(TensorDataset(X, Y), batch_size)


def fit_module(settings, data=None, ckpt_path=None, **trainer_options):
    module = ClassifierModule(**settings)
    Trainer(**TRAINER_DEFAULTS | trainer_options).fit(module, data or create_loader(), ckpt_path=ckpt_path)
    return module


def get_weights(classifier):
    return parameters_to_vector(classifier.network.parameters())


@pytest.mark.parametrize("network", ["bpnn", "rbfn", "flann"])
def test_explicit_sgd_gives_the_calibrated_model_of_the_same_recipe(network):
    optimizer = partial(SGD, lr=0.1, momentum=0.5)
    module = fit_module({"network": network, "epochs": 6, "optimizer": optimizer}, create_loader(15))
    expected = fit(Recipe(network=network, epochs=6, learning_rate=0.1, momentum=0.5), ROWS)
    assert module.trainer.global_step == 6
    torch.testing.assert_close(module.classifier(X), expected(X))


def test_weights_equal_those_of_a_torch_loop_with_scheduler_and_clipping():
    strategy = Training(Recipe(**SETTINGS), ROWS).strategy
    network = strategy.get_best_network()
    optimizer = AdamW(network.parameters(), lr=0.1)
    scheduler = StepLR(optimizer, step_size=2)
    for _ in range(6):
        optimizer.zero_grad()
        (strategy.objective.scale * strategy.objective.compute_loss()).backward()
        assert torch.nn.utils.clip_grad_norm_(network.parameters(), 0.001) > 0.001
        optimizer.step()
        scheduler.step()
    module = fit_module(ADAM_SETTINGS, gradient_clip_val=0.001, precision="64-true")
    expected = parameters_to_vector(network.parameters())
    torch.testing.assert_close(get_weights(module.classifier).float(), expected)


@pytest.mark.parametrize(
    ("settings", "clipping"),
    [
        (ADAM_SETTINGS, {"gradient_clip_val": 0.001}),
        (SETTINGS, {"gradient_clip_val": 0.001, "gradient_clip_algorithm": "value"}),
        (SETTINGS | {"optimizer": partial(LBFGS, lr=0.1, max_iter=2)}, {}),
    ],
)
def test_trace_for_calibration_reproduces_the_fit(settings, clipping):
    module = fit_module(settings, **clipping)
    replica = Training(Recipe(**SETTINGS), ROWS)
    replica.strategy.replay(module.training_run.optimizer_trace)
    torch.testing.assert_close(get_weights(replica.run()), get_weights(module.classifier))
    assert replica.history == pytest.approx(module.training_run.history, rel=1e-5)


def test_resumed_fit_equals_uninterrupted_fit_and_needs_the_same_optimizer():
    fit_module(ADAM_SETTINGS, max_steps=3, enable_checkpointing=True)
    (path,) = Path("checkpoints").glob("*.ckpt")
    resumed = fit_module(ADAM_SETTINGS, ckpt_path=path)
    torch.testing.assert_close(resumed.classifier(X), fit_module(ADAM_SETTINGS).classifier(X))
    assert ClassifierModule.load_from_checkpoint(path)(X).shape == (60, 2)
    for settings in (SETTINGS, SETTINGS | {"optimizer": SGD}):
        with pytest.raises(InputError, match="trained with optimizer=AdamW, lr_scheduler=StepLR"):
            fit_module(settings, ckpt_path=path)


def test_lr_find_sets_the_learning_rate_and_leaves_no_trained_state():
    module = ClassifierModule(**SETTINGS)
    trainer = Trainer(**TRAINER_DEFAULTS | {"max_epochs": 6})
    finder = Tuner(trainer).lr_find(module, create_loader(), min_lr=1e-3, num_training=15)
    assert len(finder.results["loss"]) == 15
    assert trainer.max_epochs == 6
    assert module.hparams.learning_rate == finder.suggestion()
    trainer.fit(module, create_loader())
    expected = fit(Recipe(**SETTINGS, learning_rate=finder.suggestion()), ROWS)(X)
    torch.testing.assert_close(module.classifier(X), expected)
    callback = LearningRateFinder(min_lr=1e-3, num_training_steps=15)
    torch.testing.assert_close(fit_module(SETTINGS, callbacks=[callback]).classifier(X), expected)


def test_plateau_scheduler_monitors_validation_rows_and_no_test_row():
    scheduler = partial(ReduceLROnPlateau, monitor="val_loss", mode="max", patience=0, threshold=10)
    data = FoldDataModule(X, Y, fold=0)
    module = fit_module(SETTINGS | {"lr_scheduler": scheduler}, data)
    assert module.trainer.optimizers[0].param_groups[0]["lr"] < 0.01
    assert len(data.validation_indices) > 0
    assert not set(data.validation_indices) & set(data.test_indices)


@pytest.mark.parametrize("indent", ["", "  "], ids=["top_level", "in_model"])
def test_stock_cli_takes_optimizer_and_scheduler_from_yaml(indent, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py"])
    Path("config.yaml").write_text(
        "model:\n  network: bpnn\n  epochs: 6\n"
        f"{indent}optimizer: {{class_path: torch.optim.AdamW, init_args: {{lr: 0.1}}}}\n"
        f"{indent}lr_scheduler: "
        f"{{class_path: torch.optim.lr_scheduler.StepLR, init_args: {{step_size: 2}}}}\n"
    )
    cli = LightningCLI(
        ClassifierModule,
        args=["--config=config.yaml"],
        run=False,
        trainer_defaults=TRAINER_DEFAULTS,
        save_config_callback=None,
        seed_everything_default=False,
    )
    cli.trainer.fit(cli.model, create_loader())
    cli.trainer.save_checkpoint("model.ckpt")
    loaded = ClassifierModule.load_from_checkpoint("model.ckpt")
    torch.testing.assert_close(loaded(X), fit_module(ADAM_SETTINGS).classifier(X))


def test_subclass_can_override_configure_optimizers():
    class AdamModule(ClassifierModule):
        def configure_optimizers(self):
            return AdamW(self.parameters(), lr=0.1)

    module = AdamModule(**SETTINGS)
    Trainer(**TRAINER_DEFAULTS).fit(module, create_loader())
    expected = fit_module(SETTINGS | {"optimizer": partial(AdamW, lr=0.1)})
    torch.testing.assert_close(module.classifier(X), expected.classifier(X))


@pytest.mark.parametrize(
    ("settings", "trainer_options", "message"),
    [
        ({"optimizer": AdamW}, {}, "optimizer applies only to gradient descent.*got ELM"),
        (
            {"network": "bpnn", "swarm": "pso"},
            {"gradient_clip_val": 1},
            "gradient_clip_val applies.*BPNN-PSO",
        ),
        (SETTINGS | {"optimizer": "adam"}, {}, "optimizer must be a class"),
        (ADAM_SETTINGS | {"momentum": 0.5}, {}, "momentum=0.5 applies only to the default optimizer"),
        (ADAM_SETTINGS | {"steps_per_epoch": 5}, {}, "steps_per_epoch=5 cannot be used with optimizer"),
        (SETTINGS | {"optimizer": partial(AdamW, lr=1e4)}, {}, "diverged with learning_rate=10000"),
    ],
)
def test_fit_rejects_invalid_settings(settings, trainer_options, message):
    with pytest.raises(InputError, match=message):
        fit_module(settings, **trainer_options)
