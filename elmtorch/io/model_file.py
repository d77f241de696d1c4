"""The model file: a ``torch.save`` archive of builtin types and tensors, which loads without running code."""

import warnings
import zipfile
from contextlib import suppress
from io import BytesIO
from pathlib import Path
from typing import Any

import torch
from torch import nn

from elmtorch import __version__
from elmtorch.classifier import Classifier
from elmtorch.io.migrations import PackedModel, migrate_model
from elmtorch.transforms.extractor import CUSTOM_BACKBONE, ImageSettings, build_extractor
from elmtorch.utils.errors import InputError
from elmtorch.utils.filesystem import atomic_write

FORMAT_NAME = "elmtorch model"
FORMAT_VERSION = 5
MODEL_FILENAME = "model.pt"  # in the output directory of a fit
CHECKPOINT_DIRECTORY = "checkpoints"  # likewise
STUDY_MODELS_DIRECTORY = "models"  # in the output directory of a study with an external test set
WEIGHTS_PREFIX = "model."  # of the classifier's keys in a checkpoint's state_dict
ZIP_SIGNATURE = b"PK"


def save_model(classifier: Classifier, path: str | Path, overwrite: bool = False) -> Path:
    """Write everything that prediction needs to one file, atomically, and return its path.

    Args:
        classifier: The model.
        path: The output file.
        overwrite: Replace the file if it exists.
    """
    path = Path(path)
    validate_output_path(path, overwrite)
    write_archive(pack_model(classifier), path)
    warn_about_privacy_risk(classifier, path)
    return path


def load_model(path: str | Path, extractor: nn.Module | None = None) -> Classifier:
    """Load the classifier of a model file or Lightning checkpoint onto the CPU.

    Args:
        path: The file, or the output directory of a fit.
        extractor: For a model fitted on your own feature extractor, a module of the same architecture. Its
            weights are overwritten with the saved ones.
    """
    path = resolve_model_path(path)
    return unpack_model(extract_packed_model(read_archive(path), path), extractor)


def resolve_model_path(path: str | Path) -> Path:
    """Return the path of the model file.

    Args:
        path: The file itself, the output directory of a fit, or that of a study that saved one model.
    """
    path = Path(path).expanduser()
    if not path.is_dir():
        return path
    study_paths = sorted(path.glob(f"{STUDY_MODELS_DIRECTORY}/*.pt"))
    if (path / MODEL_FILENAME).exists() or not study_paths:
        return path / MODEL_FILENAME
    if len(study_paths) > 1:
        raise InputError(f"{path} has several models. Name one of: {', '.join(map(str, study_paths))}.")
    return study_paths[0]


def find_checkpoint(model_path: Path) -> Path | None:
    """Return ``model_path`` if it is a checkpoint, or else a checkpoint of its fit with identical weights."""
    contents = read_archive(model_path)
    if "state_dict" in contents:
        return model_path
    for checkpoint_path in sorted(model_path.parent.glob(f"{CHECKPOINT_DIRECTORY}/*.ckpt")):
        with suppress(InputError):
            weights = extract_packed_model(read_archive(checkpoint_path), checkpoint_path)["weights"]
            if _have_equal_weights(weights, contents["weights"]):
                return checkpoint_path
    return None


def _have_equal_weights(first: dict[str, torch.Tensor], second: dict[str, torch.Tensor]) -> bool:
    # torch.testing.assert_close imports torch.distributed and SymPy, which takes longer than loading a model.
    return first.keys() == second.keys() and all(
        (tensor.shape, tensor.dtype) == (second[name].shape, second[name].dtype)
        and torch.allclose(tensor, second[name], rtol=0, atol=0, equal_nan=True)
        for name, tensor in first.items()
    )


def validate_output_path(path: Path, overwrite: bool) -> None:
    """Raise ``InputError`` if writing would replace a file without permission.

    Args:
        path: The output file.
        overwrite: Whether it may be replaced.
    """
    if path.exists() and not overwrite:
        raise InputError(f"{path} exists. Choose another name, or pass overwrite=True.")


def warn_about_privacy_risk(classifier: Classifier, path: Path) -> None:
    """Warn if a saved model discloses its training rows.

    Args:
        classifier: The model.
        path: The file that it was written to.
    """
    if risk := classifier.describe_privacy_risk():
        warnings.warn(f"{risk}. Share {path} only where you may share the data.", stacklevel=3)


def describe_model(classifier: Classifier) -> dict[str, Any]:
    """Return the contents of a model file except the weights, as builtin types.

    Args:
        classifier: The model.
    """
    description: dict[str, Any] = {
        "format": FORMAT_NAME,
        "format_version": FORMAT_VERSION,
        "elmtorch_version": __version__,
        "description": classifier.describe(),
        "has_extractor": classifier.extractor is not None,
    }
    if type(classifier.extractor) is nn.Flatten:  # the default for a DataLoader, so the user cannot pass it
        description["flatten_dims"] = [classifier.extractor.start_dim, classifier.extractor.end_dim]
    return description


def pack_model(classifier: Classifier) -> PackedModel:
    """Return the contents of a model file, as builtin types and CPU tensors.

    Args:
        classifier: The model.
    """
    # Saving a view saves its whole storage, which may hold training rows, so every tensor is copied.
    weights = {name: tensor.to("cpu", copy=True) for name, tensor in classifier.state_dict().items()}
    return describe_model(classifier) | {"weights": weights}


def unpack_model(packed: PackedModel, extractor: nn.Module | None = None) -> Classifier:
    """Rebuild a classifier, in evaluation mode.

    Args:
        packed: The result of ``pack_model``, in the current format or any earlier one.
        extractor: As in ``load_model``.
    """
    if packed["format_version"] > FORMAT_VERSION:
        raise InputError(
            f"This model is in format {packed['format_version']}, and elmtorch {__version__} reads formats "
            f"up to {FORMAT_VERSION}. To open it, upgrade elmtorch."
        )
    if "flatten_dims" in packed:
        extractor = nn.Flatten(*packed["flatten_dims"])
    elif packed["has_extractor"] and extractor is None:
        extractor = _build_untrained_extractor(packed["description"]["schema"]["images"])
    try:
        packed = migrate_model(packed)
        return Classifier.from_description(packed["description"], packed["weights"], extractor)
    except (RuntimeError, KeyError, TypeError, AttributeError) as error:
        raise InputError("The saved weights do not fit the model's description, or its extractor.") from error


def write_archive(contents: dict[str, Any], path: str | Path) -> None:
    """Write a ``torch.save`` archive atomically.

    Args:
        contents: A packed model or a checkpoint.
        path: The output file.
    """
    # Serialize in memory, because torch.save reports a full disk as an internal error of its zip writer.
    buffer = BytesIO()
    torch.save(contents, buffer)
    with atomic_write(path) as file:
        file.write(buffer.getbuffer())


def read_archive(path: str | Path) -> dict[str, Any]:
    """Return the contents of a model file or checkpoint, after verifying its type and checksums.

    Args:
        path: The file.
    """
    try:
        with Path(path).open("rb") as file:
            signature = file.read(len(ZIP_SIGNATURE))
    except OSError as error:
        raise InputError(f"Could not open {path}: {error.strerror}.") from error
    if signature and signature != ZIP_SIGNATURE:  # an empty file is reported as truncated
        raise _make_file_type_error(path)
    if not _has_valid_checksums(path):
        raise InputError(f"{path} is truncated or damaged. Copy it again from its source.")
    try:
        contents = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # other archives raise many types, and torch's message advises unsafe loading
        raise _make_file_type_error(path) from error
    extract_packed_model(contents, path)  # raises if the archive holds no model
    return contents


def extract_packed_model(contents: object, path: str | Path) -> PackedModel:
    """Return the packed model of a model file or checkpoint, or raise ``InputError`` if it has none.

    Args:
        contents: The loaded archive.
        path: Its name in the error message.
    """
    match contents:
        case {"state_dict": {"_extra_state": {"model": packed}} as state_dict} if _is_packed_model(packed):
            weights = {
                name.removeprefix(WEIGHTS_PREFIX): tensor
                for name, tensor in state_dict.items()
                if name.startswith(WEIGHTS_PREFIX)
            }
            return {"weights": weights} | packed  # any weights in the packed model take precedence
        case dict() if _is_packed_model(contents):
            return contents
    raise _make_file_type_error(path)


def _is_packed_model(value: object) -> bool:
    return isinstance(value, dict) and value.get("format") == FORMAT_NAME


def _has_valid_checksums(path: str | Path) -> bool:
    """Verify the CRC of each record, which torch writes but never checks."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except Exception:  # a corrupt header can raise almost any type
        return False


def _make_file_type_error(path: str | Path) -> InputError:
    return InputError(f"{path} is not an elmtorch model file or checkpoint.")


def _build_untrained_extractor(image_settings: dict[str, Any] | None) -> nn.Module:
    if image_settings is None or image_settings["backbone"] == CUSTOM_BACKBONE:
        raise InputError(
            "This model was fitted on a feature extractor of your own, and a model file holds no code. "
            "Load it with elmtorch.load(path, extractor=your_module)."
        )
    return build_extractor(ImageSettings(**image_settings), pretrained=False)
