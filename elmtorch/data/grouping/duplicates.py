"""Samples that belong together although no ID says so: copies, near-duplicates and adjacent slices."""

from dataclasses import dataclass
from hashlib import blake2b

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from elmtorch.data.grouping.adjacent_slices import MAX_FRAGMENT_SIZE, find_adjacent_slice_pairs
from elmtorch.data.grouping.duplicate_images import MIN_COPY_CORRELATION, find_duplicate_image_pairs
from elmtorch.data.grouping.duplicate_rows import (
    MIN_ROW_COUNT,
    SMALL_GROUP_SIZE,
    find_duplicate_row_pairs,
    standardize_rows,
)
from elmtorch.data.grouping.filled_rows import find_filled_row_pairs
from elmtorch.groups import (
    group_identical_rows,
    hash_rows,
    label_bounded_components,
    label_components,
    merge_groups,
)

MAX_GROUP_FRACTION = 0.2  # a larger group exceeds a test fold, and holding it out could hide a class
SPLIT_GROUP_FRACTION = 0.05  # such a group is split into parts of this size, so that folds stay balanced
MAX_SIMILAR_GROUP_SIZE = 2 * SMALL_GROUP_SIZE  # a larger group needs more evidence than mutual similarity
MAX_IMPUTED_DEVIATION = 0.05  # of a rounded mean from the exact one, in standard deviations


@dataclass
class Duplicates:
    """Group indices ``[samples]`` of the duplicates in a data set.

    Attributes:
        copies: Equal for samples that are one row or one image, and so should have one label.
        groups: Equal for copies, and for samples that are too similar to be different patients'.
        common_duplicate_count: The number of repeated rows that are too common to count as copies.
    """

    copies: np.ndarray
    groups: np.ndarray
    common_duplicate_count: int = 0


def find_duplicates(
    features: Tensor, thumbnails: Tensor | None, near: bool = True, strict: bool = False
) -> Duplicates:
    """Find the duplicates among images if ``thumbnails`` is given, and otherwise among rows.

    Args:
        features: The encoded rows ``[samples, features]`` in file order. Images do not use them.
        thumbnails: uint8 ``[samples, side, side]`` from ``make_thumbnail``, or None for a table.
        near: Find near-duplicates too, and not only equal samples.
        strict: Do not relax the thresholds in a table whose rows are mostly copied or filled.
    """
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        if thumbnails is None:
            return _find_row_duplicates(features.numpy(force=True), near, strict)
        return _find_image_duplicates(thumbnails, near)


def _find_row_duplicates(values: np.ndarray, near: bool, strict: bool) -> Duplicates:
    # The distinct rows are in hash order, so the clusters do not depend on the order of the file.
    _, distinct_rows, distinct_index = np.unique(hash_rows(values), return_index=True, return_inverse=True)
    copies = distinct_index
    if len(distinct_rows) < len(values):
        copies = _separate_imputed_rows(values, group_identical_rows(values))
    duplicates = Duplicates(copies, copies, len(pd.unique(copies)) - len(distinct_rows))
    if not near or len(distinct_rows) < MIN_ROW_COUNT:
        return duplicates
    vectors = standardize_rows(values.take(distinct_rows, axis=0))
    # A common row is many patients', and would chain their series together.
    is_common = np.bincount(distinct_index, copies != copies[distinct_rows][distinct_index]) > 0
    filled_pairs = find_filled_row_pairs(values, vectors, distinct_rows, distinct_index, strict)
    filled_pairs = filled_pairs[:, ~is_common[filled_pairs].any(axis=0)]
    pairs = np.concatenate([find_duplicate_row_pairs(vectors, strict), filled_pairs], axis=1)
    if pairs.size:
        distances = (vectors[pairs[0]] - vectors[pairs[1]]).norm(dim=1).numpy()
        clusters = _label_groups(len(vectors), pairs, distances)
        is_clustered = (np.bincount(clusters)[clusters] > 1)[distinct_index]
        duplicates.groups = merge_groups(copies, _isolate_samples(clusters[distinct_index], ~is_clustered))
    return duplicates


def _separate_imputed_rows(values: np.ndarray, copies: np.ndarray) -> np.ndarray:
    """Ungroup the largest set of equal rows if each cell is its column's mean or median, or missing."""
    is_largest = copies == np.bincount(copies).argmax()
    if is_largest.sum() <= SMALL_GROUP_SIZE:
        return copies
    row = values[is_largest.argmax()]
    columns = values[:, ~np.isnan(row)]
    row = row[~np.isnan(row)]
    is_mean = np.abs(row - np.nanmean(columns, axis=0)) <= MAX_IMPUTED_DEVIATION * np.nanstd(columns, axis=0)
    is_imputed = is_mean | (row == np.nanmedian(columns, axis=0))
    return _isolate_samples(copies, is_largest & is_imputed.all())


def _find_image_duplicates(thumbnails: Tensor, near: bool) -> Duplicates:
    # A blank image has no duplicates: the empty ends of volumes would otherwise join all patients.
    digests = [
        blake2b(thumbnail.tobytes(), digest_size=16).digest() if thumbnail.any() else None
        for thumbnail in thumbnails.numpy()
    ]
    distinct_index = pd.factorize(pd.Series(digests, dtype=object))[0]
    is_blank = distinct_index < 0
    if not near or is_blank.all():
        copies = _isolate_samples(distinct_index, is_blank)
        return Duplicates(copies, copies)
    indices, first_images = np.unique(distinct_index, return_index=True)
    copies, groups = _group_distinct_images(thumbnails[first_images[indices >= 0]])
    return Duplicates(
        _isolate_samples(copies[distinct_index], is_blank), _isolate_samples(groups[distinct_index], is_blank)
    )


def _group_distinct_images(thumbnails: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """Return the group indices of the altered copies, and of all near-duplicates."""
    image_count = len(thumbnails)
    pairs, correlations = find_duplicate_image_pairs(thumbnails)
    is_copy = correlations >= MIN_COPY_CORRELATION
    copies = _label_groups(image_count, pairs[:, is_copy], -correlations[is_copy])

    # A large component in which few images are copies is a batch that shares a template. If it is a stack,
    # the search for adjacent slices links it again.
    components = label_components(image_count, pairs)
    sizes = np.bincount(components)
    original_counts = np.bincount(components, 1 / np.bincount(copies)[copies])
    is_batch = (sizes > MAX_SIMILAR_GROUP_SIZE) & (original_counts > sizes / 2)
    is_kept = is_copy | ~is_batch[components[pairs[0]]]
    pairs = pairs[:, is_kept]

    slice_pairs, slice_correlations = find_adjacent_slice_pairs(
        thumbnails, label_components(image_count, pairs)
    )
    pairs = np.concatenate([pairs, slice_pairs], axis=1)
    correlations = np.concatenate([correlations[is_kept], slice_correlations])
    is_kept = ~_find_hub_pairs(copies, pairs)
    return copies, merge_groups(copies, _label_groups(image_count, pairs[:, is_kept], -correlations[is_kept]))


def _find_hub_pairs(copies: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """Return a mask of the pairs that join many stacks through a generic image, such as an end slice."""
    is_frequent = np.bincount(copies)[copies] > MAX_SIMILAR_GROUP_SIZE
    has_frequent_image = is_frequent[pairs].any(axis=0)
    stacks = label_components(len(copies), pairs[:, ~has_frequent_image])
    stack_sizes = np.bincount(stacks)[stacks]
    components = label_components(len(copies), pairs)
    stack_counts = np.bincount(components, (stack_sizes > MAX_FRAGMENT_SIZE) / stack_sizes)
    return has_frequent_image & (stack_counts[components[pairs[0]]] > SMALL_GROUP_SIZE)


def _label_groups(sample_count: int, pairs: np.ndarray, distances: np.ndarray) -> np.ndarray:
    """Label the components of ``pairs``, and split any oversized one at its longest links."""
    components = label_components(sample_count, pairs)
    is_oversized = np.bincount(components)[components] > max(
        MAX_GROUP_FRACTION * sample_count, SMALL_GROUP_SIZE
    )
    if not is_oversized.any():
        return components
    is_affected = is_oversized[pairs[0]]
    ordered_pairs = pairs[:, is_affected][:, distances[is_affected].argsort(kind="stable")]
    max_size = max(int(SPLIT_GROUP_FRACTION * sample_count), SMALL_GROUP_SIZE)
    parts = label_bounded_components(sample_count, ordered_pairs, max_size)
    return pd.factorize(np.where(is_oversized, sample_count + parts, components))[0]


def _isolate_samples(groups: np.ndarray, is_isolated: np.ndarray) -> np.ndarray:
    """Return ``groups`` with a new group for each sample in the mask."""
    return np.where(is_isolated, groups.max(initial=0) + 1 + np.arange(len(groups)), groups)
