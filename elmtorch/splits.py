"""Stratified train and test splits that assign each group to one side.

scikit-learn's ``StratifiedGroupKFold`` sorts groups by size, so with unequal groups, different seeds give
nearly the same partition. Here the order is random, and large groups only tend to come first.
"""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from elmtorch.utils.errors import InputError

GROUP_SIZE_NOISE = 0.7  # the standard deviation of log size: groups within a factor of 2 often swap order


class Split(NamedTuple):
    """One train and test split.

    Attributes:
        repeat: The index of the partition.
        fold: The index of the test fold in that partition.
        train: The row indices of the training set.
        test: The row indices of the test set.
    """

    repeat: int
    fold: int
    train: np.ndarray
    test: np.ndarray


@dataclass(kw_only=True)
class Splitting:
    """The settings of repeated cross-validation or holdout.

    Args:
        folds: Number of folds in each repeat, stratified by class or by event.
        repeats: Number of different partitions.
        holdout: Fraction of the rows to test on in each repeat, instead of using folds.
        seed: Random seed of the partitions.
    """

    folds: int = 5
    repeats: int = 5
    holdout: float | None = None
    seed: int = 0

    def make_splits(self, labels: np.ndarray, groups: np.ndarray, class_names: Sequence[str]) -> list[Split]:
        """Return the splits of all repeats.

        Args:
            labels: Stratum indices ``[rows]``, such as classes.
            groups: Group indices ``[rows]``.
            class_names: The name of each stratum that must occur in training and in testing; may be empty.

        Raises:
            InputError: If a setting is out of range, or there are too few samples or groups.
        """
        self._validate_split_settings()
        self._validate_sample_counts(labels, groups, class_names)
        splits = []
        for repeat in range(self.repeats):
            generator = np.random.default_rng([self.seed, repeat])
            if self.holdout is None:
                row_folds = assign_folds(labels, groups, self.folds, generator)
                test_masks = [row_folds == fold for fold in range(self.folds)]
            else:
                test_masks = [make_holdout_mask(labels, groups, self.holdout, generator)]
            for fold, is_test in enumerate(test_masks):
                splits.append(Split(repeat, fold, np.flatnonzero(~is_test), np.flatnonzero(is_test)))
        return splits

    def _validate_split_settings(self) -> None:
        for name, minimum in {"folds": 2, "repeats": 1, "seed": 0}.items():
            if (value := getattr(self, name)) < minimum:
                raise InputError(f"{name} must be at least {minimum}; got {value}.")
        if self.holdout is not None and not 0 < self.holdout < 1:
            raise InputError(f"holdout must be a fraction between 0 and 1; got {self.holdout}.")

    def _validate_sample_counts(
        self, labels: np.ndarray, groups: np.ndarray, class_names: Sequence[str]
    ) -> None:
        fold_count = self.folds if self.holdout is None else 2
        for label, name in enumerate(class_names):
            class_groups = groups[labels == label]
            if len(class_groups) < fold_count:
                raise InputError(
                    f"Class {name!r} has {len(class_groups)} sample(s), too few for {fold_count} folds. "
                    "Use fewer folds, or merge or remove the class."
                )
            if len(np.unique(class_groups)) < 2:
                raise InputError(
                    f"All of class {name!r} is one patient or one set of duplicates, so it cannot be in both "
                    "the training and the test set. Merge or remove the class."
                )
        group_count = len(np.unique(groups))
        if group_count < fold_count:
            raise InputError(f"There are {group_count} patients or groups, too few for {fold_count} folds.")


def assign_folds(
    labels: np.ndarray, groups: np.ndarray, fold_count: int, generator: np.random.Generator
) -> np.ndarray:
    """Return the fold index ``[rows]`` of each row.

    Each group goes to the fold with the fewest rows of the group's rarest class, and then of all classes.

    Args:
        labels: Stratum indices ``[rows]``.
        groups: Group indices ``[rows]``.
        fold_count: The number of folds.
        generator: The source of randomness.
    """
    groups, class_counts = _count_classes_per_group(labels, groups)
    group_sizes = class_counts.sum(axis=1)
    group_folds = np.full(len(class_counts), -1)
    for label, stratum_groups in _iter_strata(class_counts, generator):
        is_assigned = group_folds >= 0
        assigned_folds = group_folds[is_assigned]
        fold_class_sizes = np.bincount(assigned_folds, class_counts[is_assigned, label], fold_count)
        fold_sizes = np.bincount(assigned_folds, group_sizes[is_assigned], fold_count)
        heap = sorted(zip(fold_class_sizes.tolist(), fold_sizes.tolist(), range(fold_count), strict=True))
        for group in stratum_groups.tolist():
            fold_class_size, fold_size, fold = heap[0]
            fold_class_size += int(class_counts[group, label])
            fold_size += int(group_sizes[group])
            heapq.heapreplace(heap, (fold_class_size, fold_size, fold))
            group_folds[group] = fold
    return group_folds[groups]


def make_holdout_mask(
    labels: np.ndarray, groups: np.ndarray, fraction: float, generator: np.random.Generator
) -> np.ndarray:
    """Return a boolean mask ``[rows]`` of held-out rows. The only group of a class is never held out.

    Args:
        labels: Stratum indices ``[rows]``.
        groups: Group indices ``[rows]``.
        fraction: The approximate fraction of each class to hold out.
        generator: The source of randomness.
    """
    groups, class_counts = _count_classes_per_group(labels, groups)
    is_held_out = np.zeros(len(class_counts), dtype=bool)
    for _, stratum_groups in _iter_strata(class_counts, generator):
        shuffled_groups = generator.permutation(stratum_groups)
        cumulative_sizes = class_counts[shuffled_groups].sum(axis=1).cumsum()
        closest_count = np.abs(cumulative_sizes - fraction * cumulative_sizes[-1]).argmin() + 1
        held_out_count = min(closest_count, len(shuffled_groups) - 1)
        is_held_out[shuffled_groups[:held_out_count]] = True
    return is_held_out[groups]


def _count_classes_per_group(labels: np.ndarray, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the groups renumbered from zero, and the row counts ``[groups, classes]``."""
    groups = np.unique(groups, return_inverse=True)[1]
    class_counts = np.zeros((groups.max() + 1, labels.max() + 1), dtype=np.int64)
    np.add.at(class_counts, (groups, labels), 1)
    return groups, class_counts


def _iter_strata(
    class_counts: np.ndarray, generator: np.random.Generator
) -> Iterator[tuple[int, np.ndarray]]:
    """Yield each class, rarest first, with the groups in which it is the rarest class."""
    noise = generator.lognormal(sigma=GROUP_SIZE_NOISE, size=len(class_counts))
    remaining_groups = np.argsort(-class_counts.sum(axis=1) * noise)
    groups_per_class = (class_counts > 0).sum(axis=0)
    for label in np.argsort(groups_per_class, kind="stable"):
        has_class = class_counts[remaining_groups, label] > 0
        if has_class.any():
            yield int(label), remaining_groups[has_class]
        remaining_groups = remaining_groups[~has_class]
