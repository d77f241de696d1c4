"""The ``elmtorch fit`` command."""

import sys
from contextlib import ExitStack
from copy import deepcopy
from glob import escape
from pathlib import Path
from typing import Any

import torch
import yaml
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.callbacks import ModelCheckpoint, ProgressBar
from pytorch_lightning.cli import LightningArgumentParser
from pytorch_lightning.loggers import CSVLogger
from pytorch_lightning.utilities.exceptions import MisconfigurationException

from elmtorch import io
from elmtorch.classifier import Classifier
from elmtorch.cli.checkpoints import DATAMODULE_STATE_KEY
from elmtorch.cli.console import print_data_summary, print_scores
from elmtorch.cli.flags import format_command_line
from elmtorch.cli.lightning_cli import LightningCommand, suppress_lightning_logs
from elmtorch.cli.paths import create_run_directory, list_input_paths
from elmtorch.io import MODEL_FILENAME
from elmtorch.io.export import EXPORT_SUFFIXES
from elmtorch.io.model_file import CHECKPOINT_DIRECTORY
from elmtorch.lightning import ClassifierModule, FoldDataModule
from elmtorch.lightning.callbacks import LastCheckpoint, StepProgressBar, list_model_checkpoints
from elmtorch.lightning.checkpoint_io import AtomicCheckpointIO
from elmtorch.lightning.folds import uses_published_split
from elmtorch.lightning.metrics import EpochMetrics
from elmtorch.lightning.training import validate_device_count
from elmtorch.outcomes import Outcome
from elmtorch.training.config import filter_applicable_settings
from elmtorch.training.trainer import SEARCH_STATUS_DESCRIPTIONS
from elmtorch.utils.errors import InputError, validate_choice
from elmtorch.utils.filesystem import atomic_write
from elmtorch.utils.outputs import Output, open_output_directory, open_output_file

LAST_CHECKPOINT = Path(CHECKPOINT_DIRECTORY, "last.ckpt")  # relative to the run directory
SAVED_CONFIG_KEYS = ("data", "model", "trainer", "seed_everything")


def run_fit(arguments: list[str]) -> None:
    """Train one model and write its model file, given the command-line ``arguments``."""
    with suppress_lightning_logs():
        FitCommand("fit", arguments).run()


class FitCommand(LightningCommand):
    """A command that trains a model, and writes its checkpoints, logs and model file to a run directory.

    Attributes:
        resume_path: The checkpoint to resume from, or None.
    """

    def __init__(self, name: str, arguments: list[str]) -> None:
        self.resume_path: Path | None = None
        self._exit_stack = ExitStack()
        self._directory_output: Output | None = None
        self._model_file_output: Output | None = None  # set if --out names a .pt file
        super().__init__(name, arguments)

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        self.parser.add_output(
            "A directory for model.pt, checkpoints and logs, or a .pt file. By default a new directory in "
            "runs."
        )
        self.parser.add_setting(
            "ckpt_path", str | None, "A checkpoint, or the output directory of a fit, to resume from."
        )
        self.parser.add_class("model", self.module_class)

    def read_checkpoint_settings(self) -> dict[str, Any]:
        if not self.config.ckpt_path:
            return {}
        path = Path(self.config.ckpt_path).expanduser()
        self.resume_path = path / LAST_CHECKPOINT if path.is_dir() else path
        checkpoint = io.read_archive(self.resume_path)
        if "optimizer_states" not in checkpoint:
            raise InputError(f"{path} contains a model but no training state. Resume from {LAST_CHECKPOINT}.")
        settings = {}  # a checkpoint does not store the arguments of a custom class
        if self.module_class is ClassifierModule:
            settings["model"] = filter_applicable_settings(checkpoint["hyper_parameters"])
        if self.data_class is FoldDataModule:
            settings["data"] = checkpoint.get(DATAMODULE_STATE_KEY, {})
        return settings

    def run(self) -> None:
        """Validate the settings, train the model and write the outputs."""
        callbacks = self.list_trainer_objects("callbacks")
        self.model.recipe.import_custom_code()
        # Under DDP every process runs this command, and only a Trainer can tell which one is rank 0.
        probe_trainer = self.build_trainer([], logger=False)
        validate_device_count(self.model.recipe, probe_trainer.world_size)
        with self._exit_stack:
            if probe_trainer.is_global_zero:
                self._run_main_process(callbacks)
            else:
                self._run_worker_process(callbacks)

    def _run_main_process(self, callbacks: list[Callback]) -> None:
        self._open_requested_outputs()  # an existing output is reported before the data is read
        if isinstance(self.datamodule, FoldDataModule):
            self.datamodule.split_samples()
            print_data_summary(self.datamodule.get_samples())
            self._validate_against_data(callbacks)
        output = self._directory_output
        if output is None:
            output = self._open_directory(create_run_directory("fit", self.config.trainer.default_root_dir))
        directory = output.directory

        logger = CSVLogger(directory, name="logs")
        self.trainer = self._build_fit_trainer(callbacks, directory, logger)
        self._save_config(Path(logger.log_dir, "config.yaml"))
        try:
            self._train_model()
        except KeyboardInterrupt:
            self._print_resume_command(directory)
            raise
        finally:
            if self._has_custom_checkpoint_io():
                output.record(LAST_CHECKPOINT.as_posix())

        classifier = self._select_final_model()
        model_path = self._get_requested_model_path() or directory / MODEL_FILENAME
        io.save_model(classifier, model_path, overwrite=True)
        self._remove_stale_outputs(output, model_path)
        self._print_summary(classifier, directory, model_path)

    def _run_worker_process(self, callbacks: list[Callback]) -> None:
        """Train on a rank other than 0, which writes no files."""
        if isinstance(self.datamodule, FoldDataModule):
            self.datamodule.split_samples()
            self._validate_against_data(callbacks)
        self.trainer = self._build_fit_trainer(callbacks, Path(), CSVLogger(Path(), name="logs"))
        self._train_model()

    # Training

    def _validate_against_data(self, callbacks: list[Callback]) -> None:
        samples = self.datamodule.get_samples()
        samples.raise_for_questions()
        samples.outcome.validate_settings(vars(self.model.recipe))
        for callback in callbacks:
            _validate_monitor(callback, samples.outcome)

    def _build_fit_trainer(
        self, callbacks: list[Callback], directory: Path, default_logger: CSVLogger
    ) -> Trainer:
        settings = self.config_init.trainer
        checkpoint_directory = directory / CHECKPOINT_DIRECTORY
        for callback in callbacks:
            if isinstance(callback, ModelCheckpoint) and callback.dirpath is None:
                callback.dirpath = str(checkpoint_directory.resolve())
                callback.save_last = None  # LastCheckpoint writes that file
        has_progress_bar = any(isinstance(callback, ProgressBar) for callback in callbacks)
        if settings.enable_progress_bar is not False and not has_progress_bar:
            callbacks.append(StepProgressBar())
        if settings.enable_checkpointing is not False:
            callbacks.append(LastCheckpoint(checkpoint_directory))
        logger = default_logger if settings.logger in (None, True) else settings.logger
        return self.build_trainer(callbacks, logger=logger)

    def _train_model(self) -> None:
        try:
            self.trainer.fit(self.model, self.datamodule, ckpt_path=self.resume_path)
        except MisconfigurationException as error:
            raise InputError(f"trainer: {error}") from error
        except SystemExit:
            # Lightning exits on SIGINT and SIGTERM, and on SIGTERM it would report success.
            raise KeyboardInterrupt from None

    def _select_final_model(self) -> Classifier:
        """Return the best model by a monitored checkpoint metric, or else the last one, and report which."""
        for callback in list_model_checkpoints(self.trainer):
            if callback.monitor and callback.best_model_path:
                print(f"Best by {callback.monitor}: {callback.best_model_path}")
                return io.load_model(callback.best_model_path, deepcopy(self.model.classifier.extractor))
        training = self.model.training_run
        if training is not None and not training.done:
            print(f"Stopped after {training.steps_taken} of {training.steps} steps.")
        elif training is not None and training.search_status in SEARCH_STATUS_DESCRIPTIONS:
            description = SEARCH_STATUS_DESCRIPTIONS[training.search_status]
            print(f"The search {description} ({training.evaluations:,} evaluations).")
        return self.model.classifier

    # Output files

    def _get_requested_model_path(self) -> Path | None:
        """Return ``--out`` if it names a model file rather than a directory."""
        if not self.config.out:
            return None
        path = Path(self.config.out).expanduser()
        return path if path.suffix == ".pt" else None

    def _open_requested_outputs(self) -> None:
        """Lock the model file or run directory that the settings select, if they select one."""
        if model_path := self._get_requested_model_path():
            input_paths = self._list_protected_inputs(model_path)
            self._model_file_output = self._exit_stack.enter_context(
                open_output_file(model_path, "fit", overwrite=self.config.overwrite, inputs=input_paths)
            )
        elif self.config.out:
            self._directory_output = self._open_directory(Path(self.config.out).expanduser())
        elif self.resume_path and self.resume_path.absolute().parts[-2:] == LAST_CHECKPOINT.parts:
            directory = self.resume_path.absolute().parents[1]
            if not (directory / MODEL_FILENAME).exists():  # an unfinished fit continues in its directory
                self._directory_output = self._open_directory(directory)

    def _open_directory(self, directory: Path) -> Output:
        overwrite = self.config.overwrite or self._is_resuming_in(directory)
        output = self._exit_stack.enter_context(
            open_output_directory(
                directory,
                "fit",
                patterns=[f"{CHECKPOINT_DIRECTORY}/*"],
                overwrite=overwrite,
                inputs=self._list_protected_inputs(directory),
            )
        )
        has_model_file = (directory / MODEL_FILENAME).exists()
        if not overwrite and output.list_outputs(LAST_CHECKPOINT.as_posix()) and not has_model_file:
            raise InputError(
                f"{directory} contains an unfinished fit. Resume it with --ckpt_path {directory}, or add "
                "--overwrite."
            )
        output.reserve(MODEL_FILENAME, LAST_CHECKPOINT.as_posix())
        return output

    def _is_resuming_in(self, directory: Path) -> bool:
        """Return whether this fit resumes from the last checkpoint in ``directory``."""
        if self.resume_path is None:
            return False
        return self.resume_path.resolve() == (directory / LAST_CHECKPOINT).resolve()

    def _list_protected_inputs(self, output_path: Path) -> list[Path]:
        """Return the paths that must not be replaced. A fit that resumes in place replaces its checkpoint."""
        input_paths = list_input_paths(self.parser, self.config)
        if self.resume_path is not None and not self._is_resuming_in(output_path):
            input_paths.append(self.resume_path)
        return input_paths

    def _has_custom_checkpoint_io(self) -> bool:
        """Return whether checkpoints are written by a plugin that does not record them in the manifest."""
        is_enabled = self.config_init.trainer.enable_checkpointing is not False
        return is_enabled and not isinstance(self.trainer.strategy.checkpoint_io, AtomicCheckpointIO)

    def _save_config(self, path: Path) -> None:
        settings = yaml.safe_load(self.parser.dump(self.config, skip_unset=False))
        saved_settings = {key: settings[key] for key in SAVED_CONFIG_KEYS}
        with atomic_write(path) as file:
            file.write(yaml.safe_dump(saved_settings, sort_keys=False, allow_unicode=True).encode())

    def _remove_stale_outputs(self, directory_output: Output, model_path: Path) -> None:
        """Remove the exports of the replaced model, and the checkpoints of the replaced fit."""
        export_patterns = [escape(model_path.with_suffix(suffix).name) for suffix in EXPORT_SUFFIXES]
        model_output = self._model_file_output or directory_output
        model_output.remove_stale(*export_patterns, command="export")
        if not self._is_resuming_in(directory_output.directory):
            directory_output.remove_stale()

    # Console output

    def _print_resume_command(self, directory: Path) -> None:
        checkpoint_path = directory / LAST_CHECKPOINT
        if not checkpoint_path.exists():
            return
        model_path = self._get_requested_model_path()
        command_line = format_command_line(
            "elmtorch fit", self.parser.flags, ckpt_path=checkpoint_path, out=model_path or directory
        )
        if model_path and model_path.exists():
            command_line += " --overwrite"
        print(f"To resume, run: {command_line}", file=sys.stderr)

    def _print_summary(self, classifier: Classifier, directory: Path, model_path: Path) -> None:
        if isinstance(self.datamodule, FoldDataModule):
            self._print_fold_summary(classifier)
        else:
            print(f"Trained {self.model.recipe.name} on {self.data_class.__name__}.")
            print("To score its test_dataloader, run elmtorch test with the same data settings.")
        if (directory / LAST_CHECKPOINT).exists():
            print(f"Checkpoint: {directory / LAST_CHECKPOINT}")
        print(f"Model: {model_path}")

    def _print_fold_summary(self, classifier: Classifier) -> None:
        datamodule = self.datamodule
        samples = datamodule.get_samples()
        sample_count = len(samples)
        summary = (
            f"Trained {self.model.recipe.name} on {len(datamodule.train_indices)} of {sample_count} samples"
        )
        if validation_count := len(datamodule.validation_indices):
            summary += f", with {validation_count} more for validation"
        print(f"{summary}.")
        if samples.test_folder is not None and (count := samples.test_folder[datamodule.train_indices].sum()):
            print(
                f"{count} of the training samples are in the published test subset, so it cannot score this "
                f"model."
            )
        if len(datamodule.test_indices):
            self._print_test_scores(classifier)
            print("The score of a single split is imprecise; cross-validate gives confidence intervals.")
            print("To train on every row, add --data.fold all.")
        else:
            print("Nothing was held out, so there is no score. cross-validate estimates it.")

    def _print_test_scores(self, classifier: Classifier) -> None:
        samples = self.datamodule.get_samples()
        test_indices = self.datamodule.test_indices
        metrics = EpochMetrics(classifier)
        metrics.update(samples.features[test_indices], torch.tensor(samples.labels[test_indices]))
        settings = self.datamodule.settings
        is_published = uses_published_split(samples, settings)
        test_set_name = "the published test subset" if is_published else f"fold {settings.fold or 0}"
        title = f"Held-out score on {test_set_name} ({len(test_indices)} samples):"
        print_scores(title, metrics.compute(), samples.outcome)


def _validate_monitor(callback: Callback, outcome: Outcome) -> None:
    """Raise ``InputError`` if a built-in callback monitors an unknown metric, or in the wrong direction."""
    monitor = getattr(callback, "monitor", None)
    if monitor is None or not type(callback).__module__.startswith("pytorch_lightning"):
        return
    expected_modes = {"train_loss": "min", "val_loss": "min", "step": "max", "epoch": "max"}
    for name, metric in outcome.metrics.items():
        expected_modes[f"val_{name}"] = "min" if metric.is_loss else "max"
    validate_choice("metric to monitor", monitor, expected_modes)
    mode = getattr(callback, "mode", None)
    if mode != expected_modes[monitor]:
        raise InputError(
            f"{type(callback).__name__} with mode={mode!r} would select the worst {monitor}. Set its mode to "
            f"{expected_modes[monitor]}."
        )
