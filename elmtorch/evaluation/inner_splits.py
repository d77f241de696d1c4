"""The seed of a fold, and the inner splits of its training rows."""

import numpy as np

from elmtorch.splits import assign_folds
from elmtorch.utils.errors import InputError

INNER_FOLD_COUNT = 5

# The repeat and fold indices of an outer split, followed by the index of an inner fold if there is one.
type FoldId = tuple[int, ...]


def derive_fold_seed(seed: int, fold_id: FoldId) -> int:
    """Return a 30-bit seed that does not depend on the order in which folds run.

    Args:
        seed: The model's seed.
        fold_id: The fold.
    """
    (state,) = np.random.SeedSequence(seed, spawn_key=fold_id).generate_state(1)
    return int(state >> 2)


def make_inner_splits(
    strata: np.ndarray, groups: np.ndarray, seed: int, fold_count: int | None = None
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return grouped, stratified ``(train, test)`` indices whose training rows include every stratum.

    Args:
        strata: The stratum index of each row ``[rows]``.
        groups: The group ID of each row ``[rows]``.
        seed: The seed of the assignment to folds.
        fold_count: The maximum number of splits. By default ``INNER_FOLD_COUNT``.
    """
    fold_indices = assign_folds(strata, groups, fold_count or INNER_FOLD_COUNT, np.random.default_rng(seed))
    splits = []
    for fold_index in np.unique(fold_indices):
        is_test = fold_indices == fold_index
        # If a stratum has no training row, its groups move to the training side.
        has_untrained_stratum = ~np.isin(strata, strata[~is_test])
        is_test &= ~np.isin(groups, groups[has_untrained_stratum])
        if is_test.any():
            splits.append((np.flatnonzero(~is_test), np.flatnonzero(is_test)))
    if not splits:
        raise InputError(
            f"A training fold has too few patients to tune a model on: {len(np.unique(groups))}."
        )
    return splits
