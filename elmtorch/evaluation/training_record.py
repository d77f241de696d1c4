"""The record of a model's training samples, which prevents scoring the model on them.

A checkpoint or a model file stores only sample indices. The fingerprints that identify those samples in other
data could disclose patient data, so they are stored in a separate file, ``seen-*.npz``.
"""

import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path, PureWindowsPath
from typing import Any, Self
from zipfile import BadZipFile

import numpy as np
import torch
from torch import Tensor

from elmtorch.data.grouping.overlap import SampleFingerprints, hash_bytes, hash_contents
from elmtorch.data.samples import Samples
from elmtorch.io.migrations import extract_embedded_hashes
from elmtorch.schema import Schema
from elmtorch.training.rare_categories import merge_pooled_codes
from elmtorch.utils.errors import InputError
from elmtorch.utils.filesystem import atomic_write

SUBSET_NAMES = ("train", "validation")  # the prefixes of the array names in a fingerprint file
FILE_KEY_HEX_DIGITS = 12
FINGERPRINT_PATTERN = "seen-*.npz"
UNKNOWN_SAMPLES = "unrecorded samples"


@dataclass
class TrainingRecord:
    """The training and validation samples of a fitted model.

    Attributes:
        dataset_digest: The hash of the whole data set that the samples came from.
        train_indices: The indices of the training samples in that data set.
        validation_indices: The indices of the validation samples in that data set.
        fingerprint_path: The fingerprint file, or None until it is written.
        fingerprints: One entry for each of ``SUBSET_NAMES``, or none until they are read from the file.
        is_recalibration: Whether the samples are those of a recalibration, and not of the fit.
        parent: For a recalibration, the record of the model that was recalibrated, if it was available.
    """

    dataset_digest: int
    train_indices: Tensor
    validation_indices: Tensor
    fingerprint_path: str | None = None
    fingerprints: list[SampleFingerprints] = field(default_factory=list)
    is_recalibration: bool = False
    parent: Self | None = None

    @classmethod
    def from_samples(
        cls, samples: Samples, schema: Schema, train_indices: np.ndarray, validation_indices: np.ndarray
    ) -> Self:
        """Create the record of a fit.

        Args:
            samples: The whole data set.
            schema: The fitted model's schema.
            train_indices: The indices of the training samples.
            validation_indices: The indices of the validation samples.
        """
        samples = _pool_rare_categories(samples, schema)
        return cls(
            dataset_digest=_hash_dataset(samples),
            train_indices=torch.tensor(train_indices),
            validation_indices=torch.tensor(validation_indices),
            fingerprints=[
                SampleFingerprints.from_samples(samples, train_indices),
                SampleFingerprints.from_samples(samples, validation_indices),
            ],
        )

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> Self:
        """Restore a record from the output of ``state_dict``."""
        record = cls(state["digest"], state["train"], state["validation"], state.get("record"))
        for hashes in extract_embedded_hashes(state):
            record.fingerprints.append(SampleFingerprints(hashes.numpy(), np.empty(0)))
        record.is_recalibration = "parent" in state
        if state.get("parent"):
            record.parent = cls.from_state_dict(state["parent"])
        return record

    def state_dict(self) -> dict[str, Any]:
        """Return what a checkpoint stores, which excludes the fingerprints."""
        state: dict[str, Any] = {
            "digest": self.dataset_digest,
            "train": self.train_indices,
            "validation": self.validation_indices,
            "record": self.fingerprint_path,
        }
        if self.is_recalibration:
            state["parent"] = None if self.parent is None else self.parent.state_dict()
        return state

    @property
    def is_complete(self) -> bool:
        """Whether it covers the fit, which the record of a shared model's recalibration does not."""
        return not self.is_recalibration or (self.parent is not None and self.parent.is_complete)

    def describe_samples(self) -> str:
        """Return a phrase that completes "The model was fitted on", such as "400 samples"."""
        sample_phrase = f"{len(self.train_indices):,} samples"
        if not self.is_recalibration:
            return sample_phrase
        parent_phrase = UNKNOWN_SAMPLES if self.parent is None else self.parent.describe_samples()
        return f"{parent_phrase}, then recalibrated on {sample_phrase}"

    def can_load_fingerprints(self) -> bool:
        """Return whether the fingerprints are available. A model file is often shared without them."""
        try:
            self._load_fingerprints()
        except InputError:
            return False
        return self.parent is None or self.parent.can_load_fingerprints()

    def copy_to_directory(self, directory: Path) -> Self:
        """Write the fingerprints to ``directory``, and return a record with only their file name."""
        parent = None if self.parent is None else self.parent.copy_to_directory(directory)
        record = replace(self, fingerprint_path=None, fingerprints=self._load_fingerprints(), parent=parent)
        record.write_fingerprints(directory)
        return replace(record, fingerprint_path=Path(record.fingerprint_path or "").name)

    def write_fingerprints(self, directory: str | Path) -> None:
        """Write the fingerprint file to ``directory``, unless it has been written already."""
        is_written = self.fingerprint_path and Path(self.fingerprint_path).exists()
        if is_written or not self.fingerprints:
            return
        # The file name depends only on the training samples, so a repeated fit reuses it.
        training_hash = hash_bytes(str(self.dataset_digest).encode() + self.train_indices.numpy().tobytes())
        file_key = training_hash % 16**FILE_KEY_HEX_DIGITS
        path = Path(directory, f"seen-{file_key:0{FILE_KEY_HEX_DIGITS}x}.npz")
        self.fingerprint_path = str(path.resolve())
        arrays: dict[str, np.ndarray] = {}
        for subset, fingerprints in zip(SUBSET_NAMES, self.fingerprints, strict=True):
            arrays |= _fingerprints_to_arrays(fingerprints, subset)
        with atomic_write(self.fingerprint_path) as file:
            np.savez(file, allow_pickle=False, **arrays)

    def relocate_fingerprints(self, checkpoint_path: str | Path | None) -> None:
        """Use the fingerprint file next to ``checkpoint_path``, in case both files were moved."""
        if not checkpoint_path or not self.fingerprint_path:
            return
        if self.parent is not None:
            self.parent.relocate_fingerprints(checkpoint_path)
        file_name = PureWindowsPath(self.fingerprint_path).name  # accepts both kinds of separator
        sibling_path = Path(checkpoint_path).with_name(file_name)
        if sibling_path.exists():
            self.fingerprint_path = str(sibling_path)

    def has_same_training_samples(self, other: Self) -> bool:
        """Return whether ``other`` records the same training samples of the same data set."""
        return self.dataset_digest == other.dataset_digest and self.train_indices.equal(other.train_indices)

    def matches_dataset(self, samples: Samples, schema: Schema) -> bool:
        """Return whether ``samples`` is the data set of the fit.

        Args:
            samples: A data set.
            schema: The fitted model's schema.
        """
        return _hash_dataset(_pool_rare_categories(samples, schema)) == self.dataset_digest

    def find_seen_samples(self, samples: Samples, schema: Schema, include_validation: bool) -> np.ndarray:
        """Return a ``[samples]`` mask of the recorded samples, their near-duplicates and their patients.

        Args:
            samples: Any data set that is encoded with ``schema``.
            schema: The fitted model's schema.
            include_validation: Count the validation samples as seen, in addition to the training samples.
        """
        is_seen = self._find_recorded_samples(samples, schema, include_validation)
        if self.parent is not None:
            is_seen |= self.parent.find_seen_samples(samples, schema, include_validation)
        return is_seen

    def find_ambiguous_samples(self, samples: Samples, schema: Schema) -> np.ndarray:
        """Return a ``[samples]`` mask of the samples that may or may not be recorded ones.

        Args:
            samples: The samples of another data set that ``find_seen_samples`` did not find.
            schema: The fitted model's schema.
        """
        pooled_samples = _pool_rare_categories(samples, schema)
        masks = [subset.find_ambiguous_samples(pooled_samples) for subset in self._load_fingerprints()]
        if self.parent is not None:
            masks.append(self.parent.find_ambiguous_samples(samples, schema))
        return np.any(masks, axis=0)

    def _find_recorded_samples(
        self, samples: Samples, schema: Schema, include_validation: bool
    ) -> np.ndarray:
        samples = _pool_rare_categories(samples, schema)
        if _hash_dataset(samples) == self.dataset_digest:
            seen_indices = self.train_indices
            if include_validation:
                seen_indices = torch.cat([seen_indices, self.validation_indices])
            return np.isin(samples.groups, samples.groups[seen_indices.numpy()])
        train_fingerprints, validation_fingerprints = self._load_fingerprints()
        overlaps = [train_fingerprints.find_overlap(samples)]
        if include_validation:
            overlaps.append(validation_fingerprints.find_overlap(samples))
        is_seen, has_matching_id = np.any(overlaps, axis=0)
        if id_collision_count := (has_matching_id & ~is_seen).sum():
            warnings.warn(
                f"{id_collision_count:,} samples have a training patient's ID but unrelated data, and are "
                "scored as different patients.",
                stacklevel=2,
            )
        return is_seen

    def _load_fingerprints(self) -> list[SampleFingerprints]:
        if not self.fingerprints and self.fingerprint_path:
            with (
                suppress(OSError, ValueError, EOFError, KeyError, BadZipFile),
                np.load(self.fingerprint_path) as arrays,
            ):
                self.fingerprints = [_fingerprints_from_arrays(arrays, subset) for subset in SUBSET_NAMES]
        if not self.fingerprints:
            raise InputError(
                f"The record of this model's training samples, {self.fingerprint_path}, is missing or "
                "damaged, so other data cannot be checked for data leakage. Put that file next to the "
                "checkpoint or model file or, for elmtorch test, set assume_unseen to true."
            )
        return self.fingerprints


def _fingerprints_to_arrays(fingerprints: SampleFingerprints, subset: str) -> dict[str, np.ndarray]:
    return {
        f"{subset}_hashes": fingerprints.hashes,
        f"{subset}_values": fingerprints.values,
        f"{subset}_sample_hashes": fingerprints.sample_hashes,
    }


def _fingerprints_from_arrays(arrays: Mapping[str, np.ndarray], subset: str) -> SampleFingerprints:
    return SampleFingerprints(
        arrays[f"{subset}_hashes"],
        arrays[f"{subset}_values"],
        arrays.get(f"{subset}_sample_hashes", np.empty((0, 0), np.int64)),
    )


def _pool_rare_categories(samples: Samples, schema: Schema) -> Samples:
    """Encode rare categories as the model does, so that hashes do not depend on which schema read them."""
    return replace(samples, features=merge_pooled_codes(samples.features, schema))


def _hash_dataset(samples: Samples) -> int:
    return hash_bytes(hash_contents(samples).tobytes() + samples.labels.tobytes())
