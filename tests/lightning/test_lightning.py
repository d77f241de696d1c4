"""Tests of ClassifierModule and FoldDataModule under a Lightning Trainer."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.callbacks import EarlyStopping, LearningRateMonitor, ModelCheckpoint, ModelSummary
from pytorch_lightning.loggers import CSVLogger
from sklearn.metrics import log_loss, roc_auc_score
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import elmtorch
from elmtorch import InputError
from elmtorch.lightning import ClassifierModule, FoldDataModule
from elmtorch.rows import Rows
from elmtorch.training import Recipe, fit
from elmtorch.training.strategies.distillation import GreedyDistillation
from elmtorch.utils.devices import get_fit_device

pytestmark = pytest.mark.filterwarnings(
    "error",
    "ignore::DeprecationWarning",
    "ignore::FutureWarning",
    "ignore:.*(Checkpoint directory|many workers|`val_dataloader`|not used)",
    "ignore:.*(logging interval|pre-optimization|dirpath has changed)",
)

SWARM_SETTINGS = {"swarm": "ssa", "hidden": 4, "population": 6, "iterations": 29}
CLOSED_FORM_SETTINGS = {"hidden": 9}
GRADIENT_DESCENT_SETTINGS = {"network": "bpnn", "epochs": 30}
GENERATOR = torch.Generator().manual_seed(0)
X = torch.randn(120, 4, dtype=torch.float64, generator=GENERATOR)
Y = (X[:, 0] + X[:, 1] + torch.randn(120, generator=GENERATOR) > 0).long()
PATIENT_IDS = np.arange(120) // 3


@pytest.fixture(autouse=True)
def change_to_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def create_trainer(**options):
    defaults = {
        "accelerator": "cpu",
        "max_epochs": -1,
        "logger": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return Trainer(**defaults | options)


def fit_module(data, settings=SWARM_SETTINGS, ckpt_path=None, **trainer_options):
    module = ClassifierModule(**settings)
    trainer = create_trainer(**trainer_options)
    trainer.fit(module, data, ckpt_path=ckpt_path)
    return module, trainer


def fit_without_lightning(datamodule, settings):
    samples = datamodule.get_samples()
    return fit(Recipe(**settings), samples.training_rows(datamodule.train_indices), samples.schema)


def get_checkpoint_path(trainer):
    return trainer.checkpoint_callback.best_model_path


@pytest.mark.parametrize(
    "settings",
    [
        SWARM_SETTINGS,
        SWARM_SETTINGS | {"swarm": "pso", "network": "rbfn"},
        GRADIENT_DESCENT_SETTINGS,
        CLOSED_FORM_SETTINGS,
    ],
    ids=str,
)
def test_lightning_fit_and_resumed_fit_equal_direct_fit(settings):
    datamodule = FoldDataModule(X, Y, PATIENT_IDS)
    module, trainer = fit_module(datamodule, settings)
    expected = fit_without_lightning(datamodule, settings)(X)
    assert module(X).equal(expected)
    assert trainer.global_step == module.training_run.steps

    _, stopped_trainer = fit_module(datamodule, settings, max_steps=7)
    assert stopped_trainer.global_step == min(7, trainer.global_step)
    resumed_module, resumed_trainer = fit_module(datamodule, settings, get_checkpoint_path(stopped_trainer))
    assert resumed_module(X).equal(expected)

    checkpoint_path = get_checkpoint_path(resumed_trainer)
    assert elmtorch.load(checkpoint_path).classifier(X).equal(expected)
    assert ClassifierModule.load_from_checkpoint(checkpoint_path, weights_only=True)(X).equal(expected)


def test_checkpointing_every_epoch_adds_no_search_steps(monkeypatch):
    step_count = 0
    original_step = GreedyDistillation.step

    def count_step(strategy):
        nonlocal step_count
        step_count += 1
        return original_step(strategy)

    monkeypatch.setattr(GreedyDistillation, "step", count_step)
    settings = SWARM_SETTINGS | {"iterations": 100}
    module, trainer = fit_module(FoldDataModule(X, Y), settings, logger=CSVLogger("."))
    assert step_count == 101
    assert get_checkpoint_path(trainer).endswith("step=101.ckpt")
    metrics = pd.read_csv(Path(trainer.logger.log_dir, "metrics.csv"))
    assert metrics["step"].tolist() == [25, 50, 75, 100, 101]
    np.testing.assert_allclose(metrics["train_loss"].iloc[-1], module.training_run.history[-1], rtol=1e-6)


def test_fit_does_not_change_trainer_settings():
    options = {
        "limit_train_batches": 7,
        "limit_val_batches": 3,
        "log_every_n_steps": 9,
        "num_sanity_val_steps": 1,
        "max_epochs": -1,
    }
    observed_options = []

    class OptionRecorder(Callback):
        def on_train_epoch_end(self, trainer, module):
            current_options = {name: getattr(trainer, name) for name in options}
            observed_options.append(current_options | {"save_top_k": trainer.checkpoint_callback.save_top_k})

    callbacks = [OptionRecorder(), ModelSummary()]
    _, trainer = fit_module(FoldDataModule(X, Y), callbacks=callbacks, enable_model_summary=True, **options)
    assert observed_options == [options | {"save_top_k": 1}] * 2
    assert any(isinstance(callback, ModelSummary) for callback in trainer.callbacks)


def test_fitted_module_exposes_model_through_optimizer_and_state_dict():
    module, trainer = fit_module(FoldDataModule(X, Y))
    assert list(module.children()) == [module.classifier]
    (optimizer,) = trainer.optimizers
    assert list(map(id, optimizer.param_groups[0]["params"])) == list(map(id, module.parameters()))

    state = module.state_dict()
    assert state["model.network.weight"].shape == (4, 4)
    state["model.slope"] = torch.zeros_like(state["model.slope"])  # makes the predictions constant
    restored_module = ClassifierModule()
    restored_module.load_state_dict(state)
    assert restored_module(X).std(dim=0).max() < 1e-12 < module(X).std(dim=0).min()


@pytest.mark.parametrize("precision", ["bf16-true", "64-true"])
def test_trainer_precision_does_not_change_predictions(precision):
    datamodule = FoldDataModule(X, Y)
    module, _ = fit_module(datamodule, CLOSED_FORM_SETTINGS)
    expected = module(X)
    create_trainer(precision=precision).test(module, datamodule, verbose=False)
    assert module(X).equal(expected)


def test_checkpoint_callback_saves_every_n_train_steps():
    callback = ModelCheckpoint(every_n_train_steps=12, save_top_k=-1, filename="{step}")
    fit_module(FoldDataModule(X, Y), callbacks=[callback])
    assert sorted(path.stem for path in Path(callback.dirpath).glob("*.ckpt")) == ["step=12", "step=24"]


def test_fit_with_shuffled_loader_and_learning_rate_monitor_resumes_exactly():
    loader = DataLoader(TensorDataset(X, Y), batch_size=32, shuffle=True)
    _, stopped_trainer = fit_module(
        loader,
        GRADIENT_DESCENT_SETTINGS,
        max_steps=7,
        callbacks=[LearningRateMonitor()],
        logger=CSVLogger("."),
    )
    resumed_module, _ = fit_module(loader, GRADIENT_DESCENT_SETTINGS, get_checkpoint_path(stopped_trainer))
    uninterrupted_module, _ = fit_module(loader, GRADIENT_DESCENT_SETTINGS)
    assert resumed_module(X).equal(uninterrupted_module(X))


def test_fit_with_progress_bar_stops_at_max_epochs():
    settings = SWARM_SETTINGS | {"steps_per_epoch": 4}
    _, trainer = fit_module(FoldDataModule(X, Y), settings, max_epochs=3, enable_progress_bar=True)
    assert get_checkpoint_path(trainer).endswith("step=12.ckpt")


def test_second_fit_on_another_fold_discards_first_fit():
    module, trainer = fit_module(FoldDataModule(X, Y, fold=0))
    features = X[:, :3]
    datamodule = FoldDataModule(features, Y, fold=1)
    with pytest.warns(UserWarning, match="Checkpoint directory"):
        trainer.fit(module, datamodule)
    expected = fit_without_lightning(datamodule, SWARM_SETTINGS)(features)
    assert module(features).equal(expected)
    assert elmtorch.load(get_checkpoint_path(trainer)).classifier(features).equal(expected)


def test_second_fit_with_step_limited_trainer_raises():
    datamodule = FoldDataModule(X[:, :3], Y, fold=1)
    module, trainer = fit_module(datamodule, max_steps=3, enable_checkpointing=False)
    with pytest.raises(InputError, match="Create a new one"):
        trainer.fit(module, datamodule)


def test_early_stopping_uses_validation_rows_from_training_fold():
    def create_early_stopping():
        return EarlyStopping("val_loss", min_delta=1.0, patience=2)

    datamodule = FoldDataModule(X, Y, PATIENT_IDS)
    checkpoint_callback = ModelCheckpoint(monitor="val_loss", save_last=True)
    module, trainer = fit_module(datamodule, callbacks=[checkpoint_callback, create_early_stopping()])
    assert trainer.global_step == 15
    assert torch.load(checkpoint_callback.last_model_path, weights_only=True)["global_step"] == 15

    subsets = [datamodule.train_indices, datamodule.validation_indices, datamodule.test_indices]
    patient_sets = [set(PATIENT_IDS[indices]) for indices in subsets]
    assert all(patient_sets)
    assert sum(map(len, patient_sets)) == len(set.union(*patient_sets)) == 40

    perturbed_features = X.clone()
    perturbed_features[datamodule.test_indices] += 5
    perturbed_module, _ = fit_module(
        FoldDataModule(perturbed_features, Y, PATIENT_IDS),
        callbacks=[create_early_stopping()],
        enable_checkpointing=False,
    )
    assert perturbed_module(X).equal(module(X))


def test_logged_metrics_match_scikit_learn():
    datamodule = FoldDataModule(X, Y, val_share=0.25)
    module, trainer = fit_module(datamodule)
    for stage, run_loop, indices in [
        ("test", trainer.test, datamodule.test_indices),
        ("val", trainer.validate, datamodule.validation_indices),
    ]:
        (metrics,) = run_loop(module, datamodule=datamodule, verbose=False)
        probabilities = module(X[indices])
        assert metrics[f"{stage}_auc"] == pytest.approx(roc_auc_score(Y[indices], probabilities[:, 1]))
        assert metrics[f"{stage}_loss"] == pytest.approx(log_loss(Y[indices], probabilities))
    assert torch.cat(trainer.predict(module, datamodule=datamodule)).equal(module(X[datamodule.test_indices]))


def test_training_rows_and_patients_are_never_scored():
    fit_datamodule = FoldDataModule(X, Y, PATIENT_IDS)
    _, fit_trainer = fit_module(fit_datamodule)
    checkpoint_path = get_checkpoint_path(fit_trainer)
    new_features = torch.randn(X.shape, generator=torch.Generator().manual_seed(9))
    revisit_features = X + new_features

    def get_scored_indices(datamodule):
        trainer = create_trainer()
        trainer.test(ClassifierModule(), datamodule=datamodule, ckpt_path=checkpoint_path, verbose=False)
        return trainer.test_dataloaders.indices.tolist()

    for overlapping_datamodule in (
        FoldDataModule(X, Y, PATIENT_IDS, fold=1),
        FoldDataModule(X, Y, PATIENT_IDS, fold=0, seed=1),
        FoldDataModule(X.flip(0), Y.flip(0)),
        FoldDataModule(revisit_features, Y, PATIENT_IDS),
        FoldDataModule(X + 0.01, Y, PATIENT_IDS + 100),
    ):
        with pytest.raises(InputError, match="trained on"):
            get_scored_indices(overlapping_datamodule)

    expected = fit_datamodule.test_indices.tolist()
    assert get_scored_indices(FoldDataModule(X, Y, PATIENT_IDS, seed=1)) == expected
    assert get_scored_indices(FoldDataModule(revisit_features, Y, PATIENT_IDS, skip_seen=True)) == expected
    assert len(get_scored_indices(FoldDataModule(new_features, Y, PATIENT_IDS + 100))) == 120
    with pytest.warns(UserWarning, match="unrelated data"):
        assert len(get_scored_indices(FoldDataModule(new_features, Y, PATIENT_IDS))) == 120


def test_test_data_is_encoded_with_model_schema():
    frame = pd.DataFrame(
        {"a": X[:, 0], "b": X[:, 1], "ward": ["x", "y", "z"] * 40, "y": np.where(Y, "ill", "fit")}
    )
    module, trainer = fit_module(FoldDataModule(frame[:80], "y", fold="all"))
    test_frame = frame[80:].query("ward != 'x'")[
        ["y", "ward", "b", "a"]
    ]  # lacks a category, and is reordered
    (metrics,) = trainer.test(module, datamodule=FoldDataModule(test_frame, "y"), verbose=False)
    predictions = elmtorch.load(module.save("model.pt")).predict(test_frame)
    is_correct = predictions["predicted"].to_numpy() == test_frame["y"].to_numpy()
    assert metrics["test_accuracy"] == pytest.approx(is_correct.mean())


def test_resume_with_different_settings_or_rows_raises():
    _, trainer = fit_module(FoldDataModule(X, Y), max_steps=3)
    checkpoint_path = get_checkpoint_path(trainer)
    with pytest.raises(InputError, match="iterations=29"):
        fit_module(FoldDataModule(X, Y), SWARM_SETTINGS | {"iterations": 50}, checkpoint_path)
    with pytest.raises(InputError, match="other rows"):
        fit_module(FoldDataModule(X, Y, fold=1), SWARM_SETTINGS, checkpoint_path)


def test_checkpoint_with_numpy_and_path_settings_loads_with_weights_only():
    pd.DataFrame({"a": X[:, 0], "y": Y}).to_csv("table.csv", index=False)
    datamodule = FoldDataModule(Path("table.csv"), folds=np.int64(3))
    _, trainer = fit_module(datamodule, {"hidden": np.int64(5), "ridge": np.float32(1)})
    checkpoint = torch.load(get_checkpoint_path(trainer), weights_only=True)
    assert checkpoint["hyper_parameters"]["hidden"] == 5
    assert checkpoint["FoldDataModule"]["folds"] == 3


def test_invalid_settings_raise():
    with pytest.raises(InputError, match="Did you mean 'hidden'"):
        ClassifierModule(hiden=3)
    with pytest.raises(InputError, match="Did you mean 'level'"):
        FoldDataModule(images={"levl": 3})
    with pytest.raises(InputError, match="from 0 to 4"):
        FoldDataModule(X, Y, fold=5).setup("fit")


def test_custom_extractor_stays_in_evaluation_mode():
    images = torch.rand(30, 1, 16, 16, generator=torch.Generator().manual_seed(0))
    dataset = TensorDataset(images, torch.arange(30) % 2)
    extractor = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(256, 4), torch.nn.Dropout()).eval()
    datamodule = FoldDataModule(dataset, extractor=extractor, images={"cache": False})
    module, trainer = fit_module(datamodule, {"hidden": 5})
    module.train()
    assert module(images).equal(module(images))  # active dropout would make these differ
    (metrics,) = trainer.test(ckpt_path="best", datamodule=datamodule, verbose=False)
    assert "test_auc" in metrics


class BatchRecordingModule(LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 2).double()
        self.batches = []

    def training_step(self, batch, _):
        self.batches.append(batch)
        features, labels = batch
        return torch.nn.functional.cross_entropy(self.layer(features), labels)

    def test_step(self, batch, _):
        self.batches.append(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def test_datamodule_yields_full_batches_to_custom_module():
    module = BatchRecordingModule()
    datamodule = FoldDataModule(X, Y, fold=3)
    trainer = create_trainer(max_epochs=2)
    trainer.fit(module, datamodule)
    trainer.test(module, datamodule, verbose=False)
    expected_indices = [datamodule.train_indices, datamodule.train_indices, datamodule.test_indices]
    for batch, indices in zip(module.batches, expected_indices, strict=True):
        assert batch.features.equal(X[indices])
        assert batch.labels.equal(Y[indices])


class StreamingDataset(IterableDataset):
    def __iter__(self):
        return zip(X, Y + 1, strict=True)


def test_fit_on_stream_uses_every_batch():
    loader = DataLoader(StreamingDataset(), batch_size=16)
    module, _ = fit_module(loader, CLOSED_FORM_SETTINGS, enable_checkpointing=False)
    expected = fit(Recipe(**CLOSED_FORM_SETTINGS), Rows(X, Y))(X)
    torch.testing.assert_close(module(X), expected)
    assert module.classifier.schema.classes == ["1", "2"]


def test_swarm_fit_on_stream_raises():
    with pytest.raises(InputError, match="all its rows at once"):
        fit_module(DataLoader(StreamingDataset(), batch_size=16), enable_checkpointing=False)


def test_fit_and_test_on_dataloader_use_every_batch():
    train_loader = DataLoader(TensorDataset(X, Y), batch_size=16)
    module, trainer = fit_module(train_loader, CLOSED_FORM_SETTINGS, enable_checkpointing=False)
    expected = fit(Recipe(**CLOSED_FORM_SETTINGS), Rows(X, Y))(X)
    torch.testing.assert_close(module(X), expected)

    with pytest.raises(InputError, match="trained on"):
        trainer.test(module, train_loader)
    new_features = X + 0.1
    (metrics,) = trainer.test(module, DataLoader(TensorDataset(new_features, Y), batch_size=7), verbose=False)
    assert metrics["test_auc"] == pytest.approx(roc_auc_score(Y, module(new_features)[:, 1]))


def test_mps_training_falls_back_to_cpu():
    assert get_fit_device(torch.device("mps")).type == "cpu"
    assert get_fit_device(torch.device("cuda", 1)) == torch.device("cuda", 1)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a GPU")
def test_gpu_accelerator_trains_on_cuda():
    module, _ = fit_module(FoldDataModule(X, Y), CLOSED_FORM_SETTINGS, accelerator="gpu", devices=1)
    assert module.training_run.classifier().support.is_cuda


@pytest.mark.skipif(sys.platform != "linux", reason="requires fork")
@pytest.mark.slow
def test_distributed_fit_with_uneven_shards_equals_single_process_fit():
    script_path = Path(__file__).with_name("distributed_fit_script.py")
    process = subprocess.run([sys.executable, script_path], capture_output=True, text=True, timeout=300)
    assert process.returncode == 0, process.stderr[-2000:]
    results = torch.load("results.pt")
    for name in "datamodule", "dataloader", "stream":
        distributed_predictions, expected = results[name]
        torch.testing.assert_close(distributed_predictions, expected, atol=1e-8, rtol=0)
    assert "cannot train on 2 devices" in results["swarm_error"]
