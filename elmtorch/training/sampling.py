"""Deduplication and subsampling of rows, independent of their order and batching."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from elmtorch.groups import group_identical_rows, hash_rows, merge_groups
from elmtorch.rows import Rows, compute_weighted_counts

MAX_SAMPLE_ROWS = 5000  # enough to select hyperparameters
CLASS_QUOTA_DIVISOR = 4  # a class's quota is a quarter of what a class-balanced sample would contain


def merge_duplicate_rows(rows: Rows) -> Rows:
    """Return each distinct row once, weighted by its number of copies, in hash order.

    Rows with equal features but different targets share a group, so leave-one-out never predicts a row
    from its duplicate.

    Args:
        rows: Validated rows.
    """
    device = rows.features.device
    duplicate_ids = group_identical_rows(rows.features.numpy(force=True))
    groups = duplicate_ids
    if rows.groups is not None:
        groups = merge_groups(duplicate_ids, rows.groups.numpy(force=True))

    hashes = _hash_features_and_targets(rows)
    order = np.argsort(hashes, kind="stable")
    differs_from_previous = (np.diff(hashes[order]) != 0) | (np.diff(duplicate_ids[order]) != 0)
    is_first_copy = np.append(True, differs_from_previous)
    distinct_indices = order[is_first_copy]
    distinct_rows = rows[distinct_indices]
    if rows.weights is not None or not is_first_copy.all():
        weights = np.bincount(is_first_copy.cumsum() - 1, rows.get_weights().numpy(force=True)[order])
        distinct_rows.weights = torch.as_tensor(weights, device=device)

    # A group is numbered by its first row, so that the IDs do not depend on the input order either.
    _, first_indices, inverse = np.unique(groups[distinct_indices], return_index=True, return_inverse=True)
    if len(first_indices) == len(distinct_rows):
        return replace(distinct_rows, groups=None)
    return replace(distinct_rows, groups=torch.as_tensor(first_indices[inverse], device=device))


class RowSampler:
    """Keeps the ``MAX_SAMPLE_ROWS`` rows of a stream with the smallest hashes, plus a quota of each class.

    The sample does not depend on how the rows are ordered, batched or sharded among processes.

    Args:
        batches: The stream of validated rows.

    Attributes:
        retained_rows: The sampled rows with their original weights, or None if the stream is empty.
        row_count: Number of rows in the stream.
        class_weights: Total weight of each class in the stream.
    """

    def __init__(self, batches: Iterable[Rows] = ()) -> None:
        self.retained_rows: Rows | None = None
        self.row_count = 0
        self.class_weights: Counter[int] = Counter()
        for batch in batches:
            class_weights = dict(enumerate(_sum_weights_by_class(batch).tolist()))
            self._add_rows(batch, len(batch), class_weights)

    def merge(self, other: Self) -> None:
        """Add another stream to this one.

        Args:
            other: The sampler of the other stream.
        """
        if other.retained_rows is not None:
            self._add_rows(other.retained_rows, other.row_count, other.class_weights)

    def get_sample(self) -> Rows:
        """Return the sample, weighted to have the class proportions of the stream."""
        rows = self.retained_rows
        assert rows is not None
        if self.row_count <= MAX_SAMPLE_ROWS:
            return rows
        sample_totals = _sum_weights_by_class(rows)
        stream_totals = sample_totals.new_tensor(
            [self.class_weights[class_index] for class_index in range(len(sample_totals))]
        )
        class_factors = stream_totals / stream_totals.sum() * sample_totals.sum() / sample_totals
        weights = rows.get_weights() * class_factors[_get_class_indices(rows)]
        if len(rows) >= MAX_SAMPLE_ROWS:
            return replace(rows, weights=weights)
        # The stream has few distinct rows. Repeat them in proportion, so that they still look discrete.
        repeat_counts = (weights * MAX_SAMPLE_ROWS / weights.sum()).ceil().long()
        return replace(rows, weights=weights / repeat_counts)[torch.repeat_interleave(repeat_counts)]

    def _add_rows(self, rows: Rows, row_count: int, class_weights: Mapping[int, float]) -> None:
        self.row_count += row_count
        self.class_weights.update(class_weights)
        if self.retained_rows is not None:
            rows = Rows.concatenate([self.retained_rows, rows.to(self.retained_rows.features.device)])
        self.retained_rows = rows if self.row_count <= MAX_SAMPLE_ROWS else self._subsample_rows(rows)

    def _subsample_rows(self, rows: Rows) -> Rows:
        """Return the distinct rows to retain, in hash order, each with the total weight of its copies."""
        hashes = _hash_features_and_targets(rows)
        _, first_indices, inverse = np.unique(hashes, return_index=True, return_inverse=True)
        class_indices = _get_class_indices(rows).numpy(force=True)[first_indices]
        is_retained = np.arange(len(first_indices)) < MAX_SAMPLE_ROWS
        for class_index in self.class_weights:
            class_quota = MAX_SAMPLE_ROWS // (CLASS_QUOTA_DIVISOR * len(self.class_weights))
            is_retained[np.flatnonzero(class_indices == class_index)[:class_quota]] = True
        sample = rows[first_indices[is_retained]]
        if rows.weights is None and len(first_indices) == len(rows):
            return sample
        weights = np.bincount(inverse, rows.get_weights().numpy(force=True))[is_retained]
        return replace(sample, weights=torch.as_tensor(weights, device=rows.features.device))


def _get_class_indices(rows: Rows) -> Tensor:
    """Return each row's class. Floating-point targets, which are 2-D, count as one class."""
    return rows.targets.new_zeros(len(rows), dtype=torch.long) if rows.targets.ndim > 1 else rows.targets


def _sum_weights_by_class(rows: Rows) -> Tensor:
    return compute_weighted_counts(_get_class_indices(rows), rows.get_weights())


def _hash_features_and_targets(rows: Rows) -> np.ndarray:
    features = rows.features.reshape(len(rows), -1).numpy(force=True)
    targets = rows.targets.reshape(len(rows), -1).numpy(force=True)
    return hash_rows(features) + 3 * hash_rows(targets)
