"""A LightningModule that trains any ``Recipe``."""

from contextlib import suppress
from copy import deepcopy
from pathlib import Path
from typing import Any, Literal, Self

import torch
from pytorch_lightning import Trainer
from torch import Tensor, nn

from elmtorch import io
from elmtorch.classifier import Classifier
from elmtorch.data import as_samples
from elmtorch.data.grouping.overlap import hash_bytes
from elmtorch.evaluation.training_record import TrainingRecord
from elmtorch.io.migrations import migrate_checkpoint
from elmtorch.io.model_file import WEIGHTS_PREFIX
from elmtorch.lightning.callbacks import (
    list_model_checkpoints,
    list_monitored_metrics,
    update_last_checkpoints,
)
from elmtorch.lightning.cli_compatibility import restore_parser_methods
from elmtorch.lightning.dataloaders import Batch, FoldLoader, get_batch_inputs, list_loaders, unpack_batch
from elmtorch.lightning.descent import OptimizerFactory, SchedulerFactory
from elmtorch.lightning.descent_module import DescentModule
from elmtorch.lightning.metrics import EpochMetrics
from elmtorch.lightning.optimizer import TrainingOptimizer
from elmtorch.lightning.settings import build_recipe
from elmtorch.lightning.training import create_training, validate_device_count
from elmtorch.networks import Network
from elmtorch.predictor import Predictor
from elmtorch.schema import LEGACY_READER_SETTINGS, Schema
from elmtorch.swarms import SWARMS
from elmtorch.training import Recipe, Training
from elmtorch.training.config import filter_applicable_settings, list_inapplicable_settings
from elmtorch.utils.devices import get_fit_device
from elmtorch.utils.errors import InputError
from elmtorch.utils.references import Reference
from elmtorch.utils.serialization import to_builtin_types
from elmtorch.utils.signatures import expand_settings

DEFAULT_STEPS_PER_EPOCH = 25  # Lightning's overhead per epoch equals the time of several swarm generations
DEFAULT_STEPS_PER_MONITORED_EPOCH = 5  # shorter epochs let early stopping react sooner
UNLIMITED_MAX_EPOCHS = (-1, None, 1000)  # Lightning replaces None with 1000


class ClassifierModule(DescentModule):
    """A module that trains a network with its preprocessing and calibration, for any outcome.

    It stops the Trainer when training is complete. One step, as counted by ``global_step`` and ``max_steps``,
    is one swarm generation, gradient descent step or closed-form solve.

    Args:
        steps_per_epoch: The number of steps in each Lightning epoch. By default 25, or 5 if a callback
            monitors a metric.
        optimizer: For gradient descent, creates the optimizer from the parameters. By default SGD.
        lr_scheduler: For gradient descent, creates a scheduler from the optimizer. It steps once per epoch.
        network: "elm", "rvfl", "deep_elm", "kernel_elm", "flann", "rbfn" or "bpnn", or an instance, whose
            copy is trained from its current weights. A setting that does not apply to it is an error.
        extractor: A module that maps a batch of images or volumes to features. A frozen copy becomes part
            of the model. By default the float inputs of a DataLoader are only flattened.
        settings: Fields of ``Recipe``.

    Attributes:
        model: The submodule. During a fit, ``classifier`` and ``state_dict`` update it.
    """

    extractor: nn.Module | None

    @expand_settings(Recipe)
    def __init__(
        self,
        steps_per_epoch: int | None = None,
        *,
        optimizer: OptimizerFactory | None = None,
        lr_scheduler: SchedulerFactory | None = None,
        network: str | Network = Recipe.network,
        extractor: nn.Module | None = None,
        **settings: Any,
    ) -> None:
        super().__init__()
        if steps_per_epoch is not None and steps_per_epoch < 1:
            raise InputError(f"steps_per_epoch must be at least 1; got {steps_per_epoch}.")
        self.recipe = build_recipe(network, settings)
        vars(self)["extractor"] = extractor  # not a submodule, because ``model`` holds a frozen copy
        self.steps_per_epoch = to_builtin_types(steps_per_epoch)
        self._save_settings()
        self._set_optimizer_factories(optimizer, lr_scheduler)
        self.model: Classifier | None = None
        self.training_run: Training | None = None
        self._train_loader: FoldLoader | None = None
        self._training_record: TrainingRecord | None = None
        self._optimizer: TrainingOptimizer | None = None
        # Keyed by loader index. As a plain attribute, a metric and its model would become submodules.
        self._epoch_metrics: dict[int, EpochMetrics] = {}
        self._is_model_current = False
        self._is_fitting = False
        self.register_load_state_dict_pre_hook(_rebuild_saved_model)

    def _save_settings(self) -> None:
        # Given any settings, save_hyperparameters would look up each field among the locals of __init__.
        self.save_hyperparameters({})
        self.hparams.update(to_builtin_types(self.recipe) | {"steps_per_epoch": self.steps_per_epoch})
        self._hparams_initial = deepcopy(self.hparams)

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, *args: Any, **kwargs: Any) -> Any:
        """Load a module, even if its saved settings would be rejected for a new fit."""
        if isinstance(checkpoint_path, str | Path) and Path(checkpoint_path).is_file():
            saved_settings = io.read_archive(checkpoint_path).get("hyper_parameters", {})
            # Format 1 could store settings that its network ignores, so reset those to their defaults.
            inapplicable_names = list_inapplicable_settings(saved_settings.get("network"))
            kwargs = {name: getattr(Recipe, name) for name in inapplicable_names} | kwargs
            swarm_name = saved_settings.get("swarm")
            if swarm_name and swarm_name not in SWARMS:  # a custom class, which may no longer be importable
                kwargs.setdefault("swarm", Reference(swarm_name))
        return super().load_from_checkpoint(checkpoint_path, *args, **kwargs)

    @property
    def classifier(self) -> Classifier:
        """The best model so far, with its preprocessing and calibration, as one ``nn.Module``."""
        if not self._is_model_current:
            if self.training_run is None or not self.training_run.steps_taken:
                raise InputError("This model has not been fitted. Fit it, or load a checkpoint.")
            self._set_model(self.training_run.classifier())
        assert self.model is not None
        return self.model

    @property
    def training_record(self) -> TrainingRecord | None:
        """The samples that the model was trained on, or None if it was trained on a stream."""
        if self._training_record is None and self._train_loader is not None and self.training_run is not None:
            self._training_record = self._train_loader.create_training_record(self.training_run.schema)
        trainer = self._get_attached_trainer()
        if self._training_record is not None and trainer is not None:
            self._training_record.relocate_fingerprints(trainer.ckpt_path)
        return self._training_record

    def save(self, path: str | Path, overwrite: bool = False) -> Path:
        """Write the model file, and return its path.

        Args:
            path: The file to write.
            overwrite: Replace an existing file.
        """
        return io.save_model(self.classifier, path, overwrite)

    def forward(self, raw: Tensor) -> Tensor:
        return self.classifier(raw)

    def train(self, mode: bool = True) -> Self:
        """Set the training mode, but keep the frozen extractor in evaluation mode."""
        super().train(mode)
        if self.model is not None and self.model.extractor is not None:
            self.model.extractor.eval()
        return self

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Move the model to a device, but ignore any dtype, because the readout requires float64."""
        requested_device = torch.empty(0, device=self.device).to(*args, **kwargs).device
        return super().to(get_fit_device(requested_device))

    # Training

    def setup(self, stage: str) -> None:
        self._is_fitting = stage == "fit"
        self._epoch_metrics = {}
        if not self._is_fitting:
            return
        trainer = self.trainer
        validate_device_count(self.recipe, trainer.world_size)
        _validate_trainer(trainer)
        trainer.fit_loop.setup_data()  # the data determines the size of the network
        device = get_fit_device(trainer.strategy.root_device)
        self.training_run, self._train_loader = create_training(
            self.recipe,
            trainer.train_dataloader,
            device,
            trainer.global_rank,
            trainer.world_size,
            self.extractor,
        )
        self.model = self.training_run.untrained()
        self.model.network.readout.requires_grad_()
        self._optimizer = None
        self._start_descent(self.training_run, self.model)
        self._is_model_current = False
        self._training_record = None
        self._epoch_length = self.steps_per_epoch or _get_default_epoch_length(trainer)

    def _create_training_optimizer(self) -> TrainingOptimizer:
        assert self.training_run is not None and self.model is not None
        self._optimizer = TrainingOptimizer(self.training_run, self.model.network.parameters())
        return self._optimizer

    def training_step(self, batch: Any, batch_idx: int) -> Tensor | None:
        """Train on every row, which ``setup`` has already read, rather than on ``batch``."""
        if self._descent is not None:
            loss = self._descent.compute_loss()
            self._is_model_current = False
            self.log_dict(self._get_progress_metrics(), logger=False, prog_bar=True, batch_size=1)
            return loss
        if batch_idx == 0:
            self._take_epoch_steps()
        return None

    def _take_epoch_steps(self) -> None:
        training = self.training_run
        optimizer = self.optimizers()
        assert training is not None and not isinstance(optimizer, list)
        for _ in range(self._count_epoch_steps(training)):
            optimizer.step()
            self._is_model_current = False
            if training.done:  # a search stops early at the minimum of its fitness
                break
        self.trainer.should_stop |= training.done
        # Callbacks need these values now. Loggers receive them in on_train_epoch_end.
        self.log_dict(self._get_progress_metrics(), logger=False, prog_bar=True, batch_size=1)

    def on_train_epoch_end(self) -> None:
        self.log_dict(self._get_progress_metrics(), sync_dist=self.trainer.world_size > 1)

    def on_train_end(self) -> None:
        if self._descent is not None:
            self._descent.finish_training()
            if self._descent.is_searching:
                return
            self._is_model_current = False  # the final model has a float64 copy of the trained network
        if self._has_taken_steps():
            self._set_model(self.classifier)
        update_last_checkpoints(self.trainer)

    def teardown(self, stage: str) -> None:
        self._is_fitting = False

    def _count_epoch_steps(self, training: Training) -> int:
        """Return the number of steps until the epoch, the training or the Trainer's ``max_steps`` ends."""
        step_limits = [
            self._epoch_length - training.steps_taken % self._epoch_length,
            training.steps - training.steps_taken,
        ]
        if self.trainer.max_steps != -1:
            step_limits.append(self.trainer.max_steps - self.trainer.global_step)
        return min(step_limits)

    def _get_progress_metrics(self) -> dict[str, float]:
        metrics = {"step": float(self.trainer.global_step)}
        if self.training_run is not None and self.training_run.history:
            metrics["train_loss"] = self.training_run.history[-1]
        return metrics

    def _has_taken_steps(self) -> bool:
        return self.training_run is not None and self.training_run.steps_taken > 0

    def _set_model(self, classifier: Classifier) -> None:
        """Register a fitted model as the submodule."""
        if self._descent is not None and self._is_fitting and not self._descent.is_finished:
            classifier.network = self._descent.network  # the optimizer holds this network's parameters
        self.model = classifier
        self._is_model_current = True
        self.train(self.training)
        if self._optimizer is not None:
            self._optimizer.replace_parameters(classifier.network.parameters())

    def _get_attached_trainer(self) -> Trainer | None:
        with suppress(RuntimeError):
            return self.trainer
        return None

    # Validation, testing and prediction

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._update_metrics("val", batch, dataloader_idx)

    def on_validation_epoch_end(self) -> None:
        self._log_metrics("val")

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._update_metrics("test", batch, dataloader_idx)

    def on_test_epoch_end(self) -> None:
        self._log_metrics("test")

    def predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        """Return ``[rows, classes]`` probabilities, regression values or risks. An empty row gives NaN."""
        predictor = Predictor(self.classifier)
        inputs = predictor.read(get_batch_inputs(batch))
        return predictor.answer(inputs.features)[0]

    def _update_metrics(self, stage: Literal["val", "test"], batch: Any, loader_index: int) -> None:
        if len(get_batch_inputs(batch)) == 0:
            return
        if loader_index not in self._epoch_metrics:
            self._epoch_metrics[loader_index] = EpochMetrics(self._get_model_to_score())
        metrics = self._epoch_metrics[loader_index]
        if not isinstance(batch, Batch):  # FoldDataModule encodes and checks its own batches
            batch = self._encode_unseen_batch(batch, metrics.classifier.schema, stage)
        metrics.update(batch.features, batch.labels)

    def _encode_unseen_batch(self, batch: Any, schema: Schema, stage: Literal["val", "test"]) -> Batch:
        """Encode a batch from a custom loader, and check it for data leakage."""
        if self.trainer.world_size > 1:
            raise InputError(
                "A DataLoader must be scored on one device, because distributed sampling repeats rows; got "
                f"{self.trainer.world_size} devices."
            )
        # Before the first step, only the training samples have the extractor.
        loader = self._train_loader
        extractor = loader.samples.extractor if loader is not None else getattr(self.model, "extractor", None)
        samples = as_samples(*unpack_batch(batch), like=schema, extractor=extractor)
        record = self.training_record
        if record and record.find_seen_samples(samples, schema, include_validation=stage == "test").any():
            raise InputError(
                "The model was trained on some of these rows or patients, so a score would be invalid."
            )
        return Batch(samples.features, torch.tensor(samples.labels))

    def _get_model_to_score(self) -> Classifier:
        if self.training_run is None or not self._is_fitting:
            return self.classifier
        if not self._has_taken_steps():
            return self.training_run.untrained()
        # Calibration takes longer than an epoch of search, and does not change the ranking of the samples.
        return self.training_run.classifier(calibrate=False)

    def _log_metrics(self, stage: Literal["val", "test"]) -> None:
        loaders = self.trainer.val_dataloaders if stage == "val" else self.trainer.test_dataloaders
        has_several_loaders = len(list_loaders(loaders)) > 1
        is_distributed = self.trainer.world_size > 1
        for loader_index, metrics in self._epoch_metrics.items():
            # Lightning uses this suffix for the metrics of several loaders.
            suffix = f"/dataloader_idx_{loader_index}" if has_several_loaders else ""
            primary_metric = metrics.classifier.outcome.primary_metric_name
            for name, value in metrics.compute().items():
                self.log(
                    f"{stage}_{name}{suffix}",
                    value,
                    prog_bar=name == primary_metric,
                    add_dataloader_idx=False,
                    sync_dist=is_distributed,
                )
        self._epoch_metrics = {}

    # Checkpoints

    def get_extra_state(self) -> dict[str, Any]:
        """Return the description that rebuilds the submodule, and the training record."""
        if not self._is_model_current and not self._has_taken_steps():
            return {}
        description = io.describe_model(self.classifier)
        record = self.training_record
        state: dict[str, Any] = {"model": description, "seen": record.state_dict() if record else None}
        if (network := self.recipe.initial_network) is not None:
            state["initial_network"] = _hash_weights(network)
        return state

    def set_extra_state(self, state: dict[str, Any]) -> None:
        """Restore the training record or, when resuming a fit, compare it with the current data."""
        saved_record = TrainingRecord.from_state_dict(state["seen"]) if state.get("seen") else None
        if not self._is_fitting:
            self._training_record = saved_record
            self.training_run = None
            self._train_loader = None
            self._optimizer = None
        elif state:
            if state.get("initial_network") != _hash_weights(self.recipe.initial_network):
                raise InputError(
                    "The checkpoint's fit started from another network. Pass the same instance as network, "
                    "with its initial weights, or start a new fit."
                )
            self._validate_resumed_data(saved_record)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        state = checkpoint["state_dict"]
        for name, value in state.items():
            if isinstance(value, Tensor):
                # Saving a view would save its whole storage, which may contain training rows.
                state[name] = value.to("cpu", copy=True)
        extra_state = state["_extra_state"]
        record = self.training_record if extra_state else None
        if record and self.trainer.is_global_zero:
            checkpoint_directory = getattr(self.trainer.checkpoint_callback, "dirpath", None)
            record.write_fingerprints(checkpoint_directory or self.trainer.default_root_dir)
            extra_state["seen"] = record.state_dict()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        migrate_checkpoint(checkpoint)
        if self._is_fitting:
            self._validate_resumed_settings(checkpoint["hyper_parameters"])
            self._resume_descent(checkpoint)

    def _validate_resumed_settings(self, hyperparameters: dict[str, Any]) -> None:
        saved_settings = to_builtin_types(Recipe()) | hyperparameters
        for name, value in filter_applicable_settings(to_builtin_types(self.recipe)).items():
            if saved_settings[name] != value:
                raise InputError(
                    f"The checkpoint was trained with {name}={saved_settings[name]!r}, so it cannot be "
                    f"resumed with {name}={value!r}. Use its settings, or start a new fit."
                )

    def _validate_resumed_data(self, saved_record: TrainingRecord | None) -> None:
        if self._train_loader is None or self.training_run is None:  # a stream has no record
            return
        saved_schema = self.classifier.schema
        current_record = self._train_loader.create_training_record(saved_schema)
        if saved_record is None or not current_record.has_same_training_samples(saved_record):
            raise InputError(
                "The checkpoint was trained on other rows, so it cannot be resumed on this data."
            )
        # A checkpoint before format 5 could not choose these settings. The resumed fit stores its own.
        is_legacy = LEGACY_READER_SETTINGS.items() <= (saved_schema.images or {}).items()
        ignored_settings = list(LEGACY_READER_SETTINGS) if is_legacy else []
        saved_key = _get_encoding_key(saved_schema, ignored_settings)
        if _get_encoding_key(self.training_run.schema, ignored_settings) != saved_key:
            raise InputError("The checkpoint's data was read with other settings, so it cannot be resumed.")

    def _get_custom_extractor(self) -> nn.Module | None:
        """Return this module's extractor, or the data module's. A checkpoint stores only its weights."""
        if self.extractor is not None:
            return self.extractor
        datamodule = getattr(self._get_attached_trainer(), "datamodule", None)
        return getattr(datamodule, "extractor", None)


def _validate_trainer(trainer: Trainer) -> None:
    if getattr(trainer.precision_plugin, "scaler", None):
        raise InputError(
            f"The Trainer's precision must be its default, because the model selects its own; got "
            f"{trainer.precision!r}."
        )
    has_step_limit = trainer.max_steps != -1 or trainer.max_epochs not in UNLIMITED_MAX_EPOCHS
    if trainer.global_step > 0 and (has_step_limit or list_monitored_metrics(trainer)):
        raise InputError(
            f"This Trainer retains global_step={trainer.global_step} and the metrics of its previous fit. "
            "Create a new one."
        )


def _get_default_epoch_length(trainer: Trainer) -> int:
    # A callback that saves by step count or by time can only do so after a batch.
    if any(callback.every_n_epochs == 0 for callback in list_model_checkpoints(trainer)):
        return 1
    return DEFAULT_STEPS_PER_MONITORED_EPOCH if list_monitored_metrics(trainer) else DEFAULT_STEPS_PER_EPOCH


def _rebuild_saved_model(module: ClassifierModule, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Create a submodule with the saved architecture, before ``load_state_dict`` copies weights into it."""
    module_keys = [key for key in state if key.startswith(prefix)]
    module_state = {key.removeprefix(prefix): state.pop(key) for key in module_keys}
    extra_state = module_state.get("_extra_state") or {}
    if extra_state:
        packed_model = io.extract_packed_model({"state_dict": module_state}, "The state")
        module._set_model(io.unpack_model(packed_model, module._get_custom_extractor()))
    if module.model is not None:
        module.model.network.readout.requires_grad_(module.training_run is not None)
        state |= module.model.state_dict(prefix=prefix + WEIGHTS_PREFIX)
    state[f"{prefix}_extra_state"] = extra_state


def _hash_weights(network: Network | None) -> int | None:
    if network is None:
        return None
    return hash_bytes(
        b"".join(tensor.double().numpy(force=True).tobytes() for tensor in network.state_dict().values())
    )


def _get_encoding_key(schema: Schema, ignored_settings: list[str]) -> tuple[Any, ...]:
    """Return the parts of ``schema`` that must not change when a fit is resumed."""
    image_settings = (schema.images or {}) | dict.fromkeys(["cache", *ignored_settings])
    return schema.outcome.name, schema.positive, schema.columns, image_settings


restore_parser_methods()  # so that an unmodified LightningCLI can build this class
