"""Lookup of the model file and the checkpoint that ``--ckpt_path`` refers to."""

from pathlib import Path
from typing import Any

from elmtorch import io
from elmtorch.utils.errors import InputError

DATAMODULE_STATE_KEY = "FoldDataModule"  # Lightning stores a data module's state under its class name
MODEL_PATH_HELP = "A model file, a checkpoint, or the output directory of a fit."
TIMES_HELP = "For survival, the times to predict at, such as 365,1825. By default a few round values."

# Which rows are scored depends on the training record, and how images are read depends on the model.
_FIT_ONLY_DATA_SETTINGS = ("fold", "skip_seen", "images")


def find_model_path(ckpt_path: str | None) -> Path:
    """Return the model file or checkpoint for ``ckpt_path``, which may be the output directory of a fit."""
    if not ckpt_path:
        raise InputError("--ckpt_path is required: the model file or checkpoint that elmtorch fit wrote.")
    return io.resolve_model_path(ckpt_path)


def read_data_settings(checkpoint_path: Path | None, data_path: str | None) -> dict[str, Any]:
    """Return the data settings that a checkpoint stores, or none if they describe a different data set.

    Args:
        checkpoint_path: The checkpoint of the fit, if there is one.
        data_path: The value of ``data.path``, or None to use the data of the fit.
    """
    settings = io.read_archive(checkpoint_path).get(DATAMODULE_STATE_KEY, {}) if checkpoint_path else {}
    if data_path is None and not settings:
        raise InputError("--data.path is required, because no checkpoint records the data of this model.")
    if data_path is not None and settings.get("path") not in (data_path, str(Path(data_path).resolve())):
        return {}
    return {name: value for name, value in settings.items() if name not in _FIT_ONLY_DATA_SETTINGS}
