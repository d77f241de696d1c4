"""Which samples of one data set belong to the patients of another, or duplicate its samples."""

from dataclasses import dataclass, field
from hashlib import blake2b, file_digest
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from torch import Tensor

from elmtorch.data.grouping.duplicate_rows import MOSTLY_COPIED_FRACTION
from elmtorch.data.grouping.duplicates import find_duplicates
from elmtorch.data.grouping.id_candidates import FILE_EXTENSION, MIN_SCHEME_FRACTION
from elmtorch.data.grouping.id_scoring import (
    MAX_ANCHORS,
    MAX_COMPARISONS,
    Comparisons,
    Evidence,
    compute_views,
    score_comparisons,
)
from elmtorch.data.grouping.id_spans import TokenSpan, extract_span
from elmtorch.data.grouping.name_hints import VISIT_TOKEN
from elmtorch.data.samples import Samples
from elmtorch.data.text import TEXT_DTYPE, normalize_ids, normalize_text
from elmtorch.groups import hash_rows

MIN_TESTED_IDS = 20  # fewer matches cannot show that their patients differ, and cost little to leave out
MIN_MATCH_Z = 2.0  # lenient, because the IDs already agree
MIN_COUNTER_DENSITY = 0.2  # IDs that fill this fraction of their range recur in another cohort by chance
MIN_AMBIGUOUS_FRACTION = 0.1  # fewer samples could hardly inflate a score, even if all were trained on
_SAMPLED_IDS = 2000
# The parts of an ID that may remain when its visit part is removed.
_STEM_SPANS = [
    *(TokenSpan("fields", 0, stop) for stop in range(1, 5)),
    *(TokenSpan("runs", 0, stop) for stop in range(1, 7)),
    TokenSpan("fields", 1),
    TokenSpan("runs", 2),
    TokenSpan("characters", 0, -1),
    TokenSpan("characters", 0, -2),
]


class IdKeys(NamedTuple):
    """One way to identify samples in another data set.

    Attributes:
        keys: Each sample's normalized ID, or a part of it.
        namespace: Separates the kinds of keys: group 3 is not patient 3.
        is_presumed: Whether equal keys mean one patient unless the data shows otherwise.
        omits_visit: Whether the keys are IDs without a part such as V2.
    """

    keys: pd.Series
    namespace: bytes = b""
    is_presumed: bool = True
    omits_visit: bool = False

    def compute_hashes(self) -> np.ndarray:
        codes, distinct = pd.factorize(self.keys)
        return np.array([hash_bytes(self.namespace + key.encode()) for key in distinct], np.int64)[codes]


class Overlap(NamedTuple):
    """Masks of the samples that another data set also covers.

    Attributes:
        is_shared: Those that share a patient or a group with it, or duplicate one of its samples.
        is_coincidence: Those whose ID it also has, but for a patient with different data.
    """

    is_shared: np.ndarray
    is_coincidence: np.ndarray


@dataclass
class SampleFingerprints:
    """What identifies some samples in another data set. It is as private as the data.

    Attributes:
        hashes: The distinct hashes of the IDs. Checkpoints of format 1 add those of the contents.
        values: The rows, or the images' thumbnails. Empty for format 1.
        sample_hashes: ``[samples, keys]`` the hashes of each sample's IDs and of their parts. Empty before
            format 4, whose IDs are therefore matched without comparing the data.
    """

    hashes: np.ndarray
    values: np.ndarray
    sample_hashes: np.ndarray = field(default_factory=lambda: np.empty((0, 0), np.int64))

    @classmethod
    def from_samples(cls, samples: Samples, indices: np.ndarray) -> Self:
        """Record the ``samples`` at ``indices``.

        Args:
            samples: The loaded data set.
            indices: Zero-based sample indices.
        """
        columns = [id_keys.compute_hashes()[indices] for id_keys in _list_id_keys(samples)]
        sample_hashes = np.array(columns, np.int64).reshape(len(columns), len(indices)).T
        return cls(np.unique(sample_hashes), _get_values(samples).numpy(force=True)[indices], sample_hashes)

    def find_overlap(self, samples: Samples) -> Overlap:
        """Find the ``samples`` that these fingerprints cover, together with the rest of their groups.

        Args:
            samples: The loaded data set.
        """
        if len(self.values):
            is_shared = self._find_duplicates(samples)
        else:
            is_shared = np.isin(hash_contents(samples), self.hashes)
        has_equal_id = np.zeros(len(samples), bool)
        for id_keys in _list_id_keys(samples):
            hashes = id_keys.compute_hashes()
            is_match = np.isin(hashes, self.hashes)
            if is_match.any() and self._is_same_patients(samples, id_keys, hashes, is_match):
                is_shared |= is_match
            elif id_keys.is_presumed:
                has_equal_id |= is_match
        is_shared = np.isin(samples.groups, samples.groups[is_shared])
        return Overlap(is_shared, has_equal_id & ~is_shared)

    def find_ambiguous_samples(self, samples: Samples) -> np.ndarray:
        """Return a mask of the ``samples`` that equal a recorded row, if no ID shows whose they are.

        Args:
            samples: Those samples of a data set that ``find_overlap`` did not find.
        """
        has_ids = self.sample_hashes.size and _list_id_keys(samples)
        if has_ids or samples.thumbnails is not None or not len(self.values):
            return np.zeros(len(samples), bool)
        values = samples.features.numpy(force=True)
        return np.isin(hash_rows(values), hash_rows(self.values.astype(values.dtype)))

    def _is_same_patients(
        self, samples: Samples, id_keys: IdKeys, hashes: np.ndarray, is_match: np.ndarray
    ) -> bool:
        """Return whether the matching keys denote the same patients, and not two numberings that coincide."""
        if not self.sample_hashes.size:
            return id_keys.is_presumed
        if id_keys.is_presumed:
            matched_keys = id_keys.keys[is_match].drop_duplicates()
            if id_keys.omits_visit or len(matched_keys) < MIN_TESTED_IDS or not _is_counter(matched_keys):
                return True
        evidence = self._compare_matches(samples, hashes, is_match)
        if id_keys.is_presumed:
            return evidence.z_score > MIN_MATCH_Z or evidence.determined_count > 0
        return evidence.is_significant or evidence.determined_count > 0

    def _compare_matches(self, samples: Samples, hashes: np.ndarray, is_match: np.ndarray) -> Evidence:
        """Compare each matched sample with its match, and with the match's neighbors in the record."""
        generator = np.random.default_rng(0)
        first_indices = np.unique(hashes, return_index=True)[1]
        anchors = generator.permutation(first_indices[is_match[first_indices]])[:MAX_ANCHORS]
        key_count = self.sample_hashes.shape[1]
        distinct_hashes, flat_indices = np.unique(self.sample_hashes, return_index=True)
        matches = flat_indices[distinct_hashes.searchsorted(hashes[anchors])] // key_count
        # Each recorded ID is represented by one sample, so that the controls are different patients.
        representatives = np.unique(flat_indices[np.isin(distinct_hashes, hashes)] // key_count)
        offsets = np.roll(np.arange(-MAX_COMPARISONS // 2, MAX_COMPARISONS // 2 + 1), -MAX_COMPARISONS // 2)
        positions = representatives.searchsorted(matches)[:, None] + offsets
        is_control = (offsets != 0) & (positions >= 0) & (positions < len(representatives))
        others, inverse = np.unique(representatives.take(positions, mode="clip"), return_inverse=True)
        own_values = _get_values(samples).cpu()[anchors]
        values = torch.cat([torch.from_numpy(self.values[others]).to(own_values.dtype), own_values])
        views = compute_views(values.flatten(1).double(), None if samples.thumbnails is None else values)
        is_member = np.broadcast_to(offsets == 0, positions.shape)
        anchor_indices = len(others) + np.arange(len(anchors))
        return score_comparisons(views, Comparisons(anchor_indices, inverse, is_member, is_control))

    def _find_duplicates(self, samples: Samples) -> np.ndarray:
        own_values = _get_values(samples).cpu()
        values = torch.cat([torch.from_numpy(self.values).to(own_values.dtype), own_values])
        thumbnails = None if samples.thumbnails is None else values
        recorded_count = len(self.values)

        def find_shared(strict: bool) -> np.ndarray:
            groups = find_duplicates(values, thumbnails, samples.groups_near_duplicates, strict).groups
            return np.isin(groups[recorded_count:], groups[:recorded_count])

        is_shared = find_shared(strict=False)
        # Near-duplicates within each set are no reason to relax the threshold between the sets.
        is_doubtful = thumbnails is None and 0 < is_shared.mean() < MOSTLY_COPIED_FRACTION
        return find_shared(strict=True) if is_doubtful else is_shared


def list_ambiguity_warnings(is_ambiguous: np.ndarray) -> list[str]:
    """Return a warning if many samples could not be checked for overlap.

    Args:
        is_ambiguous: The result of ``SampleFingerprints.find_ambiguous_samples``.
    """
    if not is_ambiguous.any() or is_ambiguous.mean() < MIN_AMBIGUOUS_FRACTION:
        return []
    warning = (
        f"{is_ambiguous.sum():,} of the {len(is_ambiguous):,} samples equal a row that the model was fitted "
        "on, but its columns take too few values to identify a patient, and the two data sets do not both "
        "have IDs. The results are valid only if these are other patients."
    )
    return [warning]


def hash_contents(samples: Samples) -> np.ndarray:
    """Hash each of the ``samples``: its values, or its file, because image features vary between machines.

    Args:
        samples: The loaded data set.
    """
    if not samples.files or not all(Path(path).is_file() for path, _ in samples.files):
        return hash_rows(samples.features.numpy(force=True))
    digests = {}
    for path in {path for path, _ in samples.files}:
        with Path(path).open("rb") as file:
            digests[path] = file_digest(file, "sha256").digest()
    return np.array(
        [hash_bytes(digests[path] + str(slice_index).encode()) for path, slice_index in samples.files]
    )


def hash_bytes(data: bytes) -> int:
    """Return a signed 64-bit hash of ``data`` that is the same on every machine.

    Args:
        data: The bytes to hash.
    """
    return int.from_bytes(blake2b(data, digest_size=8).digest(), signed=True)


def _get_values(samples: Samples) -> Tensor:
    return samples.features if samples.thumbnails is None else samples.thumbnails


def _list_id_keys(samples: Samples) -> list[IdKeys]:
    """List the keys of the declared groups, of the patient or else sample IDs, and of their stems."""
    id_keys = []
    if samples.declared_groups:
        id_keys.append(IdKeys(normalize_ids(samples.declared_groups), b"group "))
    if samples.patients:
        ids = normalize_text(samples.patients)
        is_presumed = True
    elif samples.files:
        ids = pd.Series([Path(path).name for path, _ in samples.files], dtype=TEXT_DTYPE)
        ids = ids.str.replace(FILE_EXTENSION, "", regex=True)
        is_presumed = False
    elif samples.schema.dictionary.sample_id:
        ids = normalize_text(samples.ids)
        # Short numeric IDs may be row numbers.
        is_presumed = bool(ids.iloc[:1].str.contains(r"[^0-9]|[0-9]{6}").all())
    else:
        return id_keys
    return [*id_keys, IdKeys(normalize_ids(ids), is_presumed=is_presumed), *_list_stem_keys(ids)]


def _list_stem_keys(ids: pd.Series) -> list[IdKeys]:
    """List the parts of the IDs that still tell most of them apart, as K001 of K001_V1 does."""
    sample = pa.array(ids.drop_duplicates().iloc[:_SAMPLED_IDS], pa.large_string())
    seen_keys = [normalize_ids(sample.to_pandas())]
    seen_stems = [sample]
    stem_keys = []
    for span in _STEM_SPANS:
        stems = extract_span(sample, span)
        if any(map(stems.equals, seen_stems)):  # most spans coincide, and normalizing is the slow step
            continue
        seen_stems.append(stems)
        keys = normalize_ids(stems.to_pandas())
        if (keys == "").any() or any(map(keys.equals, seen_keys)):
            continue
        remainders = [
            whole.removeprefix(key).removesuffix(key) for whole, key in zip(seen_keys[0], keys, strict=True)
        ]
        omits_visit = all(
            VISIT_TOKEN.fullmatch(remainder.strip("-.")) for remainder in remainders if remainder
        )
        if keys.nunique() >= MIN_SCHEME_FRACTION * len(keys) or (omits_visit and keys.nunique() > 1):
            seen_keys.append(keys)
            all_stems = extract_span(pa.array(ids, pa.large_string()), span).to_pandas()
            stem_keys.append(
                IdKeys(normalize_ids(all_stems), is_presumed=omits_visit, omits_visit=omits_visit)
            )
    return stem_keys


def _is_counter(keys: pd.Series) -> bool:
    """Return whether distinct IDs are numbered densely, so that another cohort may have the same ones."""
    numbers = keys.str.extract(r"^[^0-9]*([0-9]{1,15})$")[0].dropna().astype(int).sort_values()
    return len(numbers) == len(keys) and numbers.diff().median() <= 1 / MIN_COUNTER_DENSITY
