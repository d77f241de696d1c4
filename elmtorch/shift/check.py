"""Flags for single rows, and tests of whole columns, against a ``Profile``."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
from torch import Tensor

from elmtorch.schema import Column
from elmtorch.shift.fitting import compute_nonzero_magnitudes, compute_quantiles, select_sample_indices
from elmtorch.shift.profile import MIN_FAR_DISTANCE, Profile, mask_categories
from elmtorch.utils.errors import InputError

MIN_BATCH_ROWS = 10  # fewer rows may be a few unusual patients, and are only flagged
MIN_EMPTY_FRACTION = 0.9  # a column that was lost in an export may still have a few values
MIN_SHIFTED_FRACTION = 0.5  # fewer outlying values are errors in single rows, which the row flags report
MIN_RECODED_FRACTION = 0.1  # recoding moves only the rows at one level
MIN_UNIT_RATIO = 2.0  # pounds to kilograms is 2.2; an older cohort's ages differ by less
NULL_FRACTION = 0.05  # the fraction of outlying values that an ordinary cohort may have
SIGNIFICANCE_LEVEL = 1e-3  # for all columns together
MAX_LISTED_COLUMNS = 5  # keeps a flag or message readable
MAX_LISTED_NAMES = 30  # of the remaining columns, which a message names without their evidence


class ColumnShift(NamedTuple):
    """A column whose distribution differs from that of the training data.

    Attributes:
        column: Its name.
        code: The test that it failed.
        description: The evidence, as a clause that follows the name.
    """

    column: str
    code: Literal["empty", "scale", "range"]
    description: str


class RowFlag(NamedTuple):
    """One reason to distrust a row's prediction. ``column`` is None unless the reason is a single cell."""

    column: str | None
    message: str


@dataclass
class InputCheck:
    """The result of checking new data against the training distribution.

    Attributes:
        row_count: The number of rows checked.
        row_flags: By row index, the flags of each flagged row.
        shifts: The columns that are empty or shifted.
    """

    row_count: int
    row_flags: dict[int, list[RowFlag]] = field(default_factory=dict)
    shifts: list[ColumnShift] = field(default_factory=list)

    def describe_shifts(self) -> str:
        """Return a sentence that names the shifted columns, or "" if there are none."""
        if not self.shifts:
            return ""
        clauses = [f"{shift.column!r} {shift.description}" for shift in self.shifts[:MAX_LISTED_COLUMNS]]
        if other_names := [repr(shift.column) for shift in self.shifts[MAX_LISTED_COLUMNS:]]:
            clauses.append(f"also {', '.join(_truncate_names(other_names, MAX_LISTED_NAMES))}")
        return f"{len(self.shifts)} column(s) differ from the training data: {'; '.join(clauses)}."

    def describe(self) -> str:
        """Return the shifted columns or else the first flagged row, or "" if nothing was found."""
        if self.shifts or not self.row_flags:
            return self.describe_shifts()
        index = min(self.row_flags)
        messages = "; ".join(flag.message for flag in self.row_flags[index])
        return (
            f"{len(self.row_flags)} of {self.row_count} row(s) differ from the training data. "
            f"The first is at index {index}: {messages}."
        )

    def format_flags(self, reader_flags: Sequence[str]) -> list[str]:
        """Return each row's flag text: the reader's flag, followed by the flags of this check.

        Args:
            reader_flags: Each row's flag from reading the table, or "".
        """
        flags = list(reader_flags)
        for index, row_flags in self.row_flags.items():
            # An unreadable cell or unseen category is also missing; the reader has already flagged it.
            messages = [flag.message for flag in row_flags if f"in {flag.column!r}" not in flags[index]]
            flags[index] = "; ".join(filter(None, [flags[index], *messages]))
        if not self.shifts:
            return flags
        names = ", ".join(_truncate_names([repr(shift.column) for shift in self.shifts], MAX_LISTED_COLUMNS))
        shift_flag = f"empty or shifted column(s): {names}"
        return [f"{flag}; {shift_flag}" if flag else shift_flag for flag in flags]


class ShiftError(InputError):
    """A column of the new data is empty or shifted, so every prediction may be wrong.

    Args:
        description: Names the columns, as ``InputCheck.describe_shifts`` does.
        override: How the caller can predict regardless.
    """

    def __init__(self, description: str, override: str = "allow_shift=True") -> None:
        super().__init__(description, override)
        self.description = description
        self.override = override

    def __str__(self) -> str:
        return (
            f"{self.description} Correct the data, or pass {self.override} to predict with every row flagged."
        )


def check_features(
    features: Tensor, columns: Sequence[Column], profile: Profile, is_used: np.ndarray | None = None
) -> InputCheck:
    """Check new rows against the training distribution.

    Args:
        features: ``[rows, features]``, encoded as the training rows were.
        columns: The table's columns, which precede any image features.
        profile: The summary of the training rows.
        is_used: ``[columns]`` mask of the columns that the model uses. By default all.
    """
    values = mask_categories(features, columns)
    is_used = np.ones(len(columns), dtype=bool) if is_used is None else is_used
    # A row with no input at all gets no prediction, and says nothing about any one column.
    has_image = features.shape[1] > len(columns)
    is_observed = ~np.isnan(features[:, : len(columns)].numpy(force=True))
    has_input = (is_observed & is_used).any(axis=1) | has_image
    check = InputCheck(len(values), _flag_rows(values, columns, profile, is_used, has_input))
    indices = np.flatnonzero(has_input)
    if len(indices) >= MIN_BATCH_ROWS:
        sample = values[indices[select_sample_indices(len(indices))]]
        rows_per_group = max(profile.rows_per_group * len(sample) / len(indices), 1)
        check.shifts = _ShiftDetector(sample, columns, profile, is_used, rows_per_group).find_shifts()
    return check


def _flag_rows(
    values: np.ndarray,
    columns: Sequence[Column],
    profile: Profile,
    is_used: np.ndarray,
    has_input: np.ndarray,
) -> dict[int, list[RowFlag]]:
    """Return the flags of each row whose outlying cells exceed one of the profile's thresholds."""
    cells = profile.find_outlying_cells(values)
    is_relevant = is_used[cells.columns] & has_input[cells.rows]
    is_flagged = is_relevant & (cells.distances > profile.max_distance)
    for mask, max_count in (
        (cells.is_novel, profile.max_novel_count),
        (cells.is_missing, profile.max_missing_count),
    ):
        is_counted = mask & is_relevant
        counts_by_row = np.bincount(cells.rows, weights=is_counted, minlength=len(values))
        is_flagged |= is_counted & (counts_by_row[cells.rows] > max_count)
    flagged_rows = cells.rows[is_flagged]
    flagged_columns = cells.columns[is_flagged]
    rank_within_row = np.arange(len(flagged_rows)) - np.searchsorted(flagged_rows, flagged_rows)
    is_listed = rank_within_row < MAX_LISTED_COLUMNS
    flags = defaultdict(list)
    for row, column in zip(
        flagged_rows[is_listed].tolist(), flagged_columns[is_listed].tolist(), strict=True
    ):
        name = columns[column].name
        if np.isnan(value := values[row, column]):
            flags[row].append(RowFlag(name, f"no value in {name!r}, which was complete in training"))
        else:
            flags[row].append(RowFlag(name, f"{value:g} in {name!r} is far from the training values"))
    truncated_rows, unlisted_counts = np.unique(flagged_rows[~is_listed], return_counts=True)
    for row, count in zip(truncated_rows.tolist(), unlisted_counts.tolist(), strict=True):
        flags[row].append(RowFlag(None, f"and {count} more column(s)"))
    return dict(flags)


@dataclass
class _ShiftDetector:
    """Tests of each column against the support of its training values, which covers every subpopulation.

    Attributes:
        values: ``[rows, columns]`` sample of the new rows, as ``mask_categories`` returns it.
        columns: The table's columns.
        profile: The summary of the training rows.
        is_used: ``[columns]`` mask of the columns that the model uses.
        rows_per_group: The expected number of rows of one patient in ``values``.
    """

    values: np.ndarray
    columns: Sequence[Column]
    profile: Profile
    is_used: np.ndarray
    rows_per_group: float

    @np.errstate(all="ignore")
    def find_shifts(self) -> list[ColumnShift]:
        """Return the shifted columns in order, each with the first test that it fails."""
        missing_counts = np.isnan(self.values).sum(axis=0)
        shifts_by_index = self._find_out_of_range_columns(len(self.values) - missing_counts)
        shifts_by_index |= self._find_rescaled_columns()
        shifts_by_index |= self._find_empty_columns(missing_counts)
        return [shifts_by_index[index] for index in sorted(shifts_by_index)]

    def _find_empty_columns(self, missing_counts: np.ndarray) -> dict[int, ColumnShift]:
        row_count = len(self.values)
        expected_fraction = self.profile.missing_fraction.clip(NULL_FRACTION)
        is_empty = self._is_excessive(missing_counts, row_count, MIN_EMPTY_FRACTION, expected_fraction)
        shifts = {}
        for index in np.flatnonzero(is_empty).tolist():
            column = self.columns[index]
            state = "empty" if column.categories is None else "empty or an unseen category"
            description = f"is {state} in {missing_counts[index] / row_count:.0%} of rows"
            shifts[index] = ColumnShift(column.name, "empty", description)
        return shifts

    def _find_rescaled_columns(self) -> dict[int, ColumnShift]:
        profile = self.profile
        magnitudes = compute_nonzero_magnitudes(self.values)
        low, training_medians, high = profile.magnitudes
        (medians,) = compute_quantiles(magnitudes, [0.5])
        tail_counts = np.where(medians < training_medians, magnitudes < low, magnitudes > high).sum(axis=0)
        nonzero_counts = (~np.isnan(magnitudes)).sum(axis=0)
        is_rescaled = self._is_excessive(tail_counts, nonzero_counts, MIN_SHIFTED_FRACTION)
        is_rescaled &= np.abs(np.log(medians / training_medians)) >= np.log(MIN_UNIT_RATIO)
        is_rescaled &= (profile.minimum < profile.maximum) & ~profile.is_discrete
        shifts = {}
        for index in np.flatnonzero(is_rescaled).tolist():
            description = (
                f"has a median magnitude of {medians[index]:.3g}, against {training_medians[index]:.3g} in "
                "training, and may be in another unit"
            )
            shifts[index] = ColumnShift(self.columns[index].name, "scale", description)
        return shifts

    def _find_out_of_range_columns(self, observed_counts: np.ndarray) -> dict[int, ColumnShift]:
        profile = self.profile
        cells = profile.find_outlying_cells(self.values)
        is_far = (cells.distances > MIN_FAR_DISTANCE) | cells.is_novel
        far_counts = np.bincount(cells.columns[is_far], minlength=len(self.columns))
        min_far_fraction = np.where(profile.is_discrete, MIN_RECODED_FRACTION, MIN_SHIFTED_FRACTION)
        is_out_of_range = self._is_excessive(far_counts, observed_counts, min_far_fraction)
        # Recoding 0/1 as 1/2 changes every row, even if few rows have the level that leaves the range.
        offsets = np.fmin.reduce(self.values) - profile.minimum
        is_translated = (offsets != 0) & (offsets == np.fmax.reduce(self.values) - profile.maximum)
        is_binary = profile.is_discrete & (profile.maximum - profile.minimum == 1)
        is_out_of_range |= self.is_used & is_binary & is_translated & (far_counts > self.rows_per_group)
        shifts = {}
        for index in np.flatnonzero(is_out_of_range).tolist():
            description = (
                f"has {far_counts[index] / observed_counts[index]:.0%} of its values far outside the "
                f"training range ({profile.minimum[index]:.4g} to {profile.maximum[index]:.4g}), and may be "
                f"recoded"
            )
            shifts[index] = ColumnShift(self.columns[index].name, "range", description)
        return shifts

    def _is_excessive(
        self,
        counts: np.ndarray,
        totals: np.ndarray | int,
        min_fraction: np.ndarray | float,
        null_fraction: np.ndarray | float = NULL_FRACTION,
    ) -> np.ndarray:
        """Test each column's binomial proportion by the Chernoff bound, counting a patient's rows as one."""
        fraction = counts / totals
        kl_divergence = fraction * np.log(fraction / null_fraction)
        kl_divergence += np.where(
            fraction < 1, (1 - fraction) * np.log((1 - fraction) / (1 - null_fraction)), 0
        )
        bonferroni_threshold = np.log(self.is_used.sum() / SIGNIFICANCE_LEVEL)
        is_significant = totals / self.rows_per_group * kl_divergence > bonferroni_threshold
        return self.is_used & is_significant & (fraction >= min_fraction) & (fraction > null_fraction)


def _truncate_names(names: list[str], max_count: int) -> list[str]:
    return names if len(names) <= max_count else [*names[:max_count], f"and {len(names) - max_count} more"]
