"""The on-disk cache of finished folds, keyed by a hash of everything that a fold depends on.

A change to any hash in this module makes the folds of interrupted studies run again.
"""

import hashlib
import json
import pickle
import platform
from importlib.metadata import version
from pathlib import Path
from typing import Any, cast
from uuid import uuid4

import numpy as np
from joblib.hashing import NumpyHasher

import elmtorch
from elmtorch.data.samples import Samples
from elmtorch.evaluation.model_specs import ModelSpec
from elmtorch.evaluation.records import FoldResult
from elmtorch.outcomes import Survival
from elmtorch.splits import Split
from elmtorch.training.config import CommonSettings, Recipe
from elmtorch.utils.filesystem import atomic_write
from elmtorch.utils.references import get_source_code, is_user_defined

FORMAT_VERSION = 1  # of the fold files; results.json has its own, in serialization.py
FOLDS_DIRECTORY = "folds"

_NUMERICAL_LIBRARIES = ("torch", "numpy", "scipy", "scikit-learn")

# The stored name of each field of FoldResult. The predictions are stored as arrays under their own names.
_FIELDS_BY_STORED_NAME = {
    "threshold": "threshold",
    "seed": "seed",
    "seconds": "seconds",
    "reduction_seconds": "reduction_seconds",
    "history": "history",
    "evaluations": "evaluations",
    "search_status": "search_status",
    "support": "support",
    "explained_variance": "explained_variance",
    "picked": "tuned_settings",
    "warnings": "warnings",
}

# A model's hash includes the module of each class in it. Classes that have moved are hashed as they were.
_HASHED_MODULE_NAMES = {
    "elmtorch.training.config": "elmtorch.training.recipe",
    "elmtorch.utils.references": "elmtorch.references",
    "elmtorch.estimators.classification": "elmtorch.estimators.networks",
    "elmtorch.estimators.regression": "elmtorch.estimators.networks",
    "elmtorch.estimators.survival": "elmtorch.estimators.networks",
}
# Parameters that the estimators of release 0.1.0 did not have. Their default, None, does not change a hash.
_ADDED_PARAMETERS = {"dictionary"}
_ADDED_SURVIVAL_PARAMETERS = {"dictionary", "positive", "competing"}


class FoldCache:
    """The ``folds`` directory of a study. Each file holds one fold as arrays and JSON, without pickles.

    Args:
        output_directory: The study's output directory.
    """

    def __init__(self, output_directory: Path) -> None:
        self.directory = output_directory / FOLDS_DIRECTORY

    def save(self, key: str, fold: FoldResult) -> None:
        """Write ``fold`` atomically under ``key``."""
        values = {name: getattr(fold, field_name) for name, field_name in _FIELDS_BY_STORED_NAME.items()}
        values |= fold.predictions
        arrays: dict[str, Any] = {
            name: value for name, value in values.items() if isinstance(value, np.ndarray)
        }
        details = {
            "format_version": FORMAT_VERSION,
            "key": key,
            "fold": {name: value for name, value in values.items() if name not in arrays},
            "arrays": len(arrays),
        }
        with atomic_write(self._get_path(key)) as file:
            np.savez(file, **arrays, details=np.array(json.dumps(details).encode()))

    def load(self, key: str) -> FoldResult | None:
        """Return the fold stored under ``key``, or None if its file is missing or corrupt."""
        try:
            return self._read(key)
        except Exception:  # a corrupt zip or npy header can raise almost any exception
            return None

    def clear(self) -> None:
        """Remove every valid fold file. Each contains its own key, so it needs no entry in the manifest."""
        for path in self.directory.glob("*.npz"):
            if self.load(path.stem) is not None:
                path.unlink()

    def _get_path(self, key: str) -> Path:
        return self.directory / f"{key}.npz"

    def _read(self, key: str) -> FoldResult | None:
        with self._get_path(key).open("rb") as file:
            arrays = dict(np.load(file, allow_pickle=False))
        details = json.loads(arrays.pop("details").item())
        has_all_arrays = details.get("arrays", len(arrays)) == len(arrays)
        if not has_all_arrays or details["format_version"] != FORMAT_VERSION or details["key"] != key:
            return None
        predictions = {name: array for name, array in arrays.items() if name not in _FIELDS_BY_STORED_NAME}
        values = details["fold"] | {name: array for name, array in arrays.items() if name not in predictions}
        field_values = {_FIELDS_BY_STORED_NAME[name]: value for name, value in values.items()}
        return FoldResult(predictions=predictions, **field_values)


class _ModelHasher(NumpyHasher):
    """The hasher of ``joblib.hash``, made independent of changes to elmtorch that affect no result."""

    def save(self, obj: Any) -> None:
        is_moved_class = isinstance(obj, type) and obj.__module__ in _HASHED_MODULE_NAMES
        if is_moved_class and id(obj) not in self.memo:
            self.write(pickle.GLOBAL + f"{_HASHED_MODULE_NAMES[obj.__module__]}\n{obj.__name__}\n".encode())
            self.memoize(obj)
        else:
            super().save(obj)

    def reducer_override(self, obj: Any) -> Any:
        """Omit the parameters that were added to an elmtorch estimator after release 0.1.0, if None."""
        if not isinstance(obj, CommonSettings):
            return NotImplemented
        constructor, arguments, state, *_ = cast(tuple, obj.__reduce_ex__(self.proto))
        is_survival = getattr(obj, "outcome_class", None) is Survival
        added_names = _ADDED_SURVIVAL_PARAMETERS if is_survival else _ADDED_PARAMETERS
        state = {name: value for name, value in state.items() if name not in added_names or value is not None}
        return constructor, arguments, state


def get_library_versions() -> dict[str, str]:
    """Return the versions of elmtorch, Python and the libraries that affect the results."""
    versions = {"elmtorch": elmtorch.__version__, "python": platform.python_version()}
    return versions | {library: version(library) for library in _NUMERICAL_LIBRARIES}


def compute_data_hash(samples: Samples) -> str:
    """Return the SHA-256 of everything that a model can learn from ``samples``, which excludes file paths."""
    schema = samples.schema
    columns = schema.to_dict()["columns"]
    metadata = [schema.outcome.name, schema.classes, schema.positive, columns, bool(schema.images)]
    if horizon := getattr(schema.outcome, "horizon", None):  # a fold has predictions for only one horizon
        metadata.append(horizon)
    digest = hashlib.sha256(json.dumps(metadata).encode())
    feature_arrays = [
        tensor.cpu().numpy() for tensor in (samples.features, samples.augmented) if tensor is not None
    ]
    for array in (*feature_arrays, samples.labels, samples.groups):
        digest.update(f"{array.dtype}{array.shape}".encode())
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()


def compute_model_hash(model: ModelSpec) -> str:
    """Return a hash of the name and settings of ``model``, and of the source of a custom swarm or fitness.

    A model that cannot be pickled gets a random hash, which matches no cached fold.
    """
    setting_values = vars(model.learner).values() if isinstance(model.learner, Recipe) else ()
    sources = [get_source_code(value) for value in setting_values if is_user_defined(value)]
    hashed_values = [
        model.name,
        model.learner,
        sources,
        list(model.grid.items()),
        model.image_settings,
        model.modality,
    ]
    if model.features is not None:
        hashed_values += [model.features, model.is_score]
    try:
        return _ModelHasher().hash(hashed_values)
    except pickle.PicklingError, AttributeError, TypeError:  # it contains a lambda or a local class
        return uuid4().hex


def compute_fold_key(prefix: str, split: Split | None) -> str:
    """Return the cache key of one fold.

    Args:
        prefix: A description of everything else that the fold depends on, such as the data and model hashes.
        split: The split, or None for the fit that predicts the external test set.
    """
    digest = hashlib.sha256(prefix.encode())
    if split is None:
        digest.update(b"external")
    else:
        digest.update(f"{split.repeat} {split.fold} ".encode())
        digest.update(split.test.tobytes())
        digest.update(split.train.tobytes())
    return digest.hexdigest()[:32]
