"""Fitting a ``Profile`` on training rows, with thresholds calibrated on held-out patients."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from elmtorch.rows import Rows
from elmtorch.schema import Column, Schema
from elmtorch.shift.profile import MIN_FAR_DISTANCE, Profile, mask_categories

MAX_SAMPLE_ROWS = 1000  # enough for the 2.5% quantile
MAX_DISCRETE_LEVELS = 10  # numeric codes seldom have more
MIN_ROWS_PER_LEVEL = 5  # with fewer, a continuous column of a small table would look discrete
MIN_SUBGROUP_ROWS = 10  # a smaller subgroup lacks a value by coincidence
MAX_SUBGROUP_COLUMNS = 100  # bounds the work on genotype tables, where every column is discrete
TAIL_PROBABILITY = 0.025  # the low and high magnitudes enclose 95% of each class
FOLD_COUNT = 5  # of the cross-validation that calibrates the row thresholds
# The false flag rates of the three row thresholds sum to less than 2% of in-distribution rows.
VALUE_FALSE_FLAG_RATE = 0.004
MISSING_FALSE_FLAG_RATE = 0.01
DISTANCE_SAFETY_FACTOR = 1.5  # a few held-out rows underestimate a heavy tail
SIGNIFICANT_BITS = 6  # stored statistics are rounded, so that they are not a patient's exact value


class _ColumnRanges(NamedTuple):
    """The fields of a ``Profile`` that describe each column's extremes."""

    minimum: np.ndarray
    maximum: np.ndarray
    min_magnitude: np.ndarray


@np.errstate(all="ignore")
def fit_profile(rows: Rows, schema: Schema) -> Profile:
    """Return the profile of the training rows.

    Args:
        rows: The training rows. Quantiles and thresholds come from an evenly spaced sample of them.
        schema: Names the table's columns, which precede any image features, and the outcome.
    """
    values = mask_categories(rows.features, schema.columns)
    strata = schema.outcome.get_strata(rows.targets.numpy(force=True))
    groups = np.arange(len(rows)) if rows.groups is None else rows.groups.numpy(force=True)
    group_ids, group_indices = np.unique(groups, return_inverse=True)
    sample_indices = select_sample_indices(len(rows))
    sample_features = rows.features[sample_indices, : len(schema.columns)].numpy(force=True)
    is_discrete = _find_discrete_columns(sample_features)
    discrete_codes = sample_features[:, is_discrete][:, :MAX_SUBGROUP_COLUMNS]
    subgroup_codes = np.column_stack([strata[sample_indices], discrete_codes])
    subgroup_missing = _compute_subgroup_missing_fraction(values[sample_indices], subgroup_codes)
    profile = Profile(
        **_compute_ranges(values)._asdict(),
        magnitudes=_compute_magnitudes(values, strata),
        is_discrete=is_discrete,
        missing_fraction=np.maximum(np.isnan(values).mean(axis=0), subgroup_missing),
        rows_per_group=len(rows) / len(group_ids),
    )
    return _calibrate_thresholds(profile, values[sample_indices], group_indices[sample_indices])


@np.errstate(all="ignore")
def update_profile(profile: Profile, rows: Rows, columns: Sequence[Column], batch_fraction: float) -> Profile:
    """Return ``profile`` widened to cover additional training rows. Its thresholds are kept.

    Args:
        profile: The profile of the earlier rows.
        rows: The additional rows; at least one.
        columns: The table's columns.
        batch_fraction: The fraction of all training rows that are in ``rows``.
    """
    values = mask_categories(rows.features, columns)
    ranges = _compute_ranges(values)
    minimum = np.fmin(profile.minimum, ranges.minimum)
    maximum = np.fmax(profile.maximum, ranges.maximum)
    low, median, high = profile.magnitudes
    batch_low, _, batch_high = _compute_magnitudes(values, np.zeros(len(values)))
    missing_increase = (np.isnan(values).mean(axis=0) - profile.missing_fraction).clip(0)
    return replace(
        profile,
        minimum=minimum,
        maximum=maximum,
        min_magnitude=np.fmin(profile.min_magnitude, ranges.min_magnitude),
        magnitudes=np.stack([np.fmin(low, batch_low), median, np.fmax(high, batch_high)]),
        is_discrete=profile.is_discrete & (minimum == profile.minimum) & (maximum == profile.maximum),
        missing_fraction=profile.missing_fraction + batch_fraction * missing_increase,
    )


def select_sample_indices(row_count: int) -> np.ndarray:
    """Return up to ``MAX_SAMPLE_ROWS`` evenly spaced row indices.

    Args:
        row_count: The number of rows to sample from.
    """
    return np.linspace(0, row_count - 1, min(row_count, MAX_SAMPLE_ROWS)).round().astype(int)


def compute_quantiles(values: np.ndarray, probabilities: Sequence[float]) -> np.ndarray:
    """Return the ``[probabilities, columns]`` nearest-rank quantiles, ignoring NaN.

    It is vectorized, whereas ``np.nanquantile`` loops over the columns.

    Args:
        values: ``[rows, columns]``.
        probabilities: The quantiles to compute, in [0, 1].
    """
    last_ranks = ((~np.isnan(values)).sum(axis=0) - 1).clip(0)
    ranks = np.outer(probabilities, last_ranks).round().astype(int)
    return np.take_along_axis(np.sort(values, axis=0), ranks, axis=0)


def compute_nonzero_magnitudes(values: np.ndarray) -> np.ndarray:
    """Return the absolute values, with NaN for 0, which is the same in every unit.

    Args:
        values: ``[rows, columns]``.
    """
    return np.where(values == 0, np.nan, np.abs(values))


def _find_discrete_columns(features: np.ndarray) -> np.ndarray:
    """Return a mask of the columns that have few distinct values."""
    level_counts = 1 + (np.diff(np.sort(features, axis=0), axis=0) > 0).sum(axis=0)
    max_level_count = np.clip(len(features) // MIN_ROWS_PER_LEVEL, 2, MAX_DISCRETE_LEVELS)
    return level_counts <= max_level_count


def _compute_ranges(values: np.ndarray) -> _ColumnRanges:
    """Return each column's extremes, rounded outward; NaN for an empty column."""
    minimum = np.fmin.reduce(values)
    maximum = np.fmax.reduce(values)
    min_magnitude = np.fmin.reduce(compute_nonzero_magnitudes(values))
    width = np.where(minimum < maximum, maximum - minimum, np.nan)
    # A positive minimum must stay positive, so its rounding step is also small relative to the minimum.
    lower_scale = np.where(minimum > 0, np.minimum(width, minimum), width)
    return _ColumnRanges(
        minimum=np.fmin(minimum, _round_down(minimum, lower_scale)),
        maximum=np.fmax(maximum, _round_up(maximum, width)),
        min_magnitude=_round_down(min_magnitude, min_magnitude),
    )


def _round_down(values: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """Round ``values`` down to the precision at which ``scale`` has ``SIGNIFICANT_BITS`` bits."""
    step = np.exp2(np.floor(np.log2(scale)) + 1 - SIGNIFICANT_BITS)
    return np.floor(values / step) * step


def _round_up(values: np.ndarray, scale: np.ndarray) -> np.ndarray:
    return -_round_down(-values, scale)


def _compute_magnitudes(values: np.ndarray, strata: np.ndarray) -> np.ndarray:
    """Return ``Profile.magnitudes``. The tails cover every class, so a cohort of cases is not a shift."""
    magnitudes = compute_nonzero_magnitudes(values)
    tails = []
    for stratum in np.unique(strata):
        indices = np.flatnonzero(strata == stratum)
        sample = magnitudes[indices[select_sample_indices(len(indices))]]
        tails.append(compute_quantiles(sample, [TAIL_PROBABILITY, 1 - TAIL_PROBABILITY]))
    low = np.fmin.reduce(np.concatenate(tails))
    high = np.fmax.reduce(np.concatenate(tails))
    (median,) = compute_quantiles(magnitudes[select_sample_indices(len(values))], [0.5])
    median[(~np.isnan(magnitudes)).sum(axis=0) < MIN_SUBGROUP_ROWS] = np.nan
    return np.stack([_round_down(low, low), _round_down(median, median), _round_up(high, high)])


def _compute_subgroup_missing_fraction(values: np.ndarray, subgroup_codes: np.ndarray) -> np.ndarray:
    """Return the largest missing fraction in any subgroup, such as that of the pregnancy count in men."""
    is_missing = np.isnan(values)
    has_missing = is_missing.any(axis=0)
    fractions = np.zeros(values.shape[1])
    if has_missing.any():
        memberships = np.concatenate([codes == np.unique(codes)[:, None] for codes in subgroup_codes.T])
        memberships = memberships[memberships.sum(axis=1) >= MIN_SUBGROUP_ROWS].astype(np.float32)
        missing_counts = memberships @ is_missing[:, has_missing].astype(np.float32)
        fractions[has_missing] = (missing_counts / memberships.sum(axis=1)[:, None]).max(axis=0, initial=0)
    return fractions


def _calibrate_thresholds(profile: Profile, values: np.ndarray, group_indices: np.ndarray) -> Profile:
    """Raise the row thresholds until held-out patients pass, as wide and heavy-tailed tables require."""
    folds = group_indices % FOLD_COUNT
    distances = np.zeros(len(values))
    novel_counts = np.zeros(len(values))
    missing_counts = np.zeros(len(values))
    for fold in np.unique(folds):
        held_out = np.flatnonzero(folds == fold)
        training_values = values[folds != fold]
        if len(training_values) == 0:
            continue
        has_missing = np.isnan(training_values).any(axis=0)
        ranges = _compute_ranges(training_values)
        fold_profile = replace(profile, **ranges._asdict(), missing_fraction=has_missing)
        cells = fold_profile.find_outlying_cells(values[held_out])
        np.maximum.at(distances, held_out[cells.rows], cells.distances)
        np.add.at(novel_counts, held_out[cells.rows], cells.is_novel)
        np.add.at(missing_counts, held_out[cells.rows], cells.is_missing)
    # One typo in a small table must not disable the check. In a wide table, extreme cells are expected.
    is_wide = values.shape[1] >= len(values)
    min_exceeding_count = 0 if is_wide else 1

    def compute_threshold(scores: np.ndarray, false_flag_rate: float) -> float:
        exceeding_count = max(int(false_flag_rate * len(scores)), min_exceeding_count)
        return np.sort(scores)[-1 - exceeding_count]

    max_distance = DISTANCE_SAFETY_FACTOR * compute_threshold(distances, VALUE_FALSE_FLAG_RATE)
    return replace(
        profile,
        max_distance=max(max_distance, MIN_FAR_DISTANCE),
        max_novel_count=compute_threshold(novel_counts, VALUE_FALSE_FLAG_RATE),
        max_missing_count=compute_threshold(missing_counts, MISSING_FALSE_FLAG_RATE),
    )
