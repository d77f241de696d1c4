"""Trainer callbacks, and queries about the callbacks of a Trainer."""

from pathlib import Path
from time import monotonic
from typing import Any

from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.callbacks import ModelCheckpoint
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

CHECKPOINT_INTERVAL_SECONDS = 15  # writing a checkpoint takes longer than an epoch


class LastCheckpoint(ModelCheckpoint):
    """A callback that keeps ``last.ckpt`` up to date, regardless of other checkpoint callbacks.

    Lightning stores the state of a callback under its class name, so this class must not be renamed.

    Args:
        directory: The checkpoint directory.
    """

    def __init__(self, directory: Path) -> None:
        super().__init__(directory, "last", enable_version_counter=False, save_on_train_epoch_end=True)
        self._last_save_time = monotonic()

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        """Save if the checkpoint interval has elapsed, or if this epoch may be the final one."""
        has_interval_elapsed = monotonic() - self._last_save_time >= CHECKPOINT_INTERVAL_SECONDS
        may_be_final_epoch = (
            trainer.should_stop
            or trainer.received_sigterm
            or list_monitored_metrics(trainer)  # early stopping can end any epoch
            or 0 <= trainer.max_steps <= trainer.global_step
            or trainer.current_epoch + 1 == trainer.max_epochs
        )
        if has_interval_elapsed or may_be_final_epoch:
            super().on_train_epoch_end(trainer, module)
            self._last_save_time = monotonic()


class StepProgressBar(Callback):
    """A terminal progress bar with the completed steps and remaining time of a ``ClassifierModule``."""

    def __init__(self) -> None:
        self._progress: Progress | None = None

    def on_train_batch_start(self, trainer: Trainer, module: LightningModule, *_: Any) -> None:
        if self._progress is None:
            self._progress = _start_progress_bar(trainer)
        training: Any = module.training_run
        (task_id,) = self._progress.task_ids
        self._progress.update(task_id, total=training.steps, completed=training.steps_taken)

    def on_train_end(self, *_: Any) -> None:
        if self._progress is not None:
            self._progress.stop()
            self._progress = None

    def on_exception(self, *_: Any) -> None:
        self.on_train_end()


def list_monitored_metrics(trainer: Trainer) -> list[str]:
    """Return the names of the metrics that the callbacks or the scheduler of ``trainer`` monitor."""
    names = [getattr(callback, "monitor", None) for callback in trainer.callbacks]  # type: ignore[attr-defined]
    names.append(getattr(trainer.lightning_module, "scheduler_monitor", None))
    return [name for name in names if name]


def list_model_checkpoints(trainer: Trainer) -> list[ModelCheckpoint]:
    """Return the ``ModelCheckpoint`` callbacks of ``trainer``."""
    return [callback for callback in trainer.checkpoint_callbacks if isinstance(callback, ModelCheckpoint)]


def update_last_checkpoints(trainer: Trainer) -> None:
    """Rewrite each ``last.ckpt`` that its callback only writes when a monitored metric improves."""
    for callback in list_model_checkpoints(trainer):
        if callback.monitor and callback.save_last is True and callback.last_model_path:
            trainer.save_checkpoint(callback.last_model_path, weights_only=callback.save_weights_only)


def _start_progress_bar(trainer: Trainer) -> Progress:
    console = Console(stderr=True)
    is_visible = console.is_terminal and trainer.is_global_zero
    columns = ("Steps", BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), "remaining")
    progress = Progress(*columns, console=console, transient=True, disable=not is_visible)
    progress.add_task("")
    progress.start()
    return progress
