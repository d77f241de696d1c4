"""Missing values: masking those that are declared, and detecting sentinels such as 999 that are not."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
import pandas as pd

from elmtorch.data.text import TEXT_DTYPE, normalize_text

# Values such as 99, 888, 997, 99.9, -9 and -1.
_SENTINEL_PATTERN = re.compile(r"-?(9+[6-9]|77+|88+|9+\.9+)|-(1+|[7-9]|66+)|[7-9]")
# The limits of integer types, which databases and instruments write for a missing value.
_INTEGER_LIMITS = {
    float(limit) for bits in (15, 16, 31, 32, 63) for limit in (-(2**bits), 1 - 2**bits, 2**bits - 1)
}
MAX_SENTINELS_PER_END = 4  # surveys code refused, unknown, not asked and not applicable
MIN_REFERENCE_COUNT = 10  # fewer remaining values do not establish a column's range
MIN_REPEAT_COUNT = 3  # a sentinel usually repeats, and an extreme measurement does not

# The minimum gap between a suspect value and the remaining values, in multiples of their range.
MIN_GAP_BELOW_POSITIVE = 0.2  # zero or a negative code, below values that are all positive
MIN_GAP_OF_CODE = 1.0  # a value such as 99 or 888
MIN_GAP_OF_DIGIT = 2.0  # a repeated 7, 8 or 9
MIN_GAP_OF_REPEAT = 4.0  # any other repeated value
MIN_GAP_OF_ANY_VALUE = 1000.0  # beyond the largest gaps of heavy-tailed measurements, such as viral loads

# Among more columns than this, some extreme value is real, so a sentinel must also be long or widespread.
MAX_NARROW_COLUMNS = 100
MIN_WIDESPREAD_FRACTION = 0.02
MIN_LONG_SENTINEL = 100


class SentinelValue(NamedTuple):
    """A value far from the other values of its column.

    Attributes:
        column_index: The column.
        value: The suspect value.
        cell_count: How many cells hold it.
        low, high: The range of the other values.
    """

    column_index: int
    value: float
    cell_count: int
    low: float
    high: float

    @property
    def gap(self) -> float:
        """The distance to the other values, in multiples of their range."""
        return max(self.low - self.value, self.value - self.high) / (self.high - self.low)


def match_missing(cells: pd.Series, missing: Sequence[str]) -> np.ndarray:
    """Return a mask of the cells that equal one of ``missing``, in any letter case or number spelling.

    Args:
        cells: ``[rows]`` cells of one column.
        missing: The values that denote a missing cell, as text.
    """
    codes, unique_cells = pd.factorize(
        cells.astype(TEXT_DTYPE) if cells.dtype == object else cells, use_na_sentinel=False
    )
    return _normalize_values(unique_cells).isin(_normalize_values(missing)).to_numpy()[codes]


def mask_missing(cells: pd.Series, missing: Sequence[str]) -> pd.Series:
    """Return the cells with NaN in place of the values in ``missing``.

    Args:
        cells: ``[rows]`` cells of one column.
        missing: The values that denote a missing cell, as text.
    """
    if not missing or not (is_missing := match_missing(cells, missing)).any():
        return cells
    return cells.mask(is_missing)


def find_sentinels(
    values: np.ndarray, column_indices: Sequence[int]
) -> tuple[list[SentinelValue], list[SentinelValue]]:
    """Find values that may be codes for a missing value.

    Args:
        values: ``[rows, columns]``, NaN where missing.
        column_indices: The columns to search.

    Returns:
        The probable sentinels, which need an answer, and the possible ones, which need only a warning.
    """
    sentinels = [
        sentinel for index in column_indices for sentinel in _find_column_sentinels(index, values[:, index])
    ]
    column_counts = Counter(sentinel.value for sentinel in sentinels)

    def is_probable(sentinel: SentinelValue) -> bool:
        if sentinel.value == 0:  # zero may also have been measured, as in a dose
            return False
        if len(column_indices) <= MAX_NARROW_COLUMNS:
            return True
        is_conspicuous = sentinel.cell_count >= MIN_REPEAT_COUNT or sentinel.gap > MIN_GAP_OF_ANY_VALUE
        is_widespread = column_counts[sentinel.value] >= MIN_WIDESPREAD_FRACTION * len(column_indices)
        is_long = abs(sentinel.value) > MIN_LONG_SENTINEL
        return _has_sentinel_form(sentinel.value) and (is_widespread or (is_long and is_conspicuous))

    return list(filter(is_probable, sentinels)), [
        sentinel for sentinel in sentinels if not is_probable(sentinel)
    ]


def _normalize_values(values: Sequence[object]) -> pd.Series:
    """Return keys under which 9.90, 9,9 and 9.9 are equal."""
    text = normalize_text(values).str.lower().str.replace(r"([0-9]),([0-9])", r"\1.\2", regex=True)
    return text.str.replace(r"^(-?[0-9]+\.[0-9]*[1-9])0+$|^(-?[0-9]+)\.0+$", r"\1\2", regex=True)


def _has_sentinel_form(value: float) -> bool:
    return value in _INTEGER_LIMITS or _SENTINEL_PATTERN.fullmatch(f"{value:.12g}") is not None


def _find_column_sentinels(column_index: int, values: np.ndarray) -> list[SentinelValue]:
    """Remove as many suspect values from both ends as are each far from the values that remain."""
    values = np.ascontiguousarray(values)  # a pass over a strided column is several times slower
    if (is_missing := np.isnan(values)).any():
        values = values[~is_missing]
    if len(values) <= MIN_REFERENCE_COUNT or not _has_suspect_extreme(values):
        return []
    codes, unique_values = pd.factorize(values, sort=True)
    counts = np.bincount(codes)
    unique_count = len(unique_values)
    # The candidates at each end: those with the form of a sentinel or that repeat, and always the extreme.
    suspect_counts = [
        max(_count_leading_suspects(unique_values[order], counts[order]), 1)
        for order in (slice(None), slice(None, None, -1))
    ]
    removals = product(range(suspect_counts[0] + 1), range(suspect_counts[1] + 1))
    for start, high_count in sorted(removals, key=sum, reverse=True):
        stop = unique_count - high_count
        if stop - start < 2 or counts[start:stop].sum() < MIN_REFERENCE_COUNT:
            continue
        low = float(unique_values[start])
        high = float(unique_values[stop - 1])
        sentinels = [
            SentinelValue(column_index, float(unique_values[index]), int(counts[index]), low, high)
            for index in [*range(start), *range(stop, unique_count)]
        ]
        if all(_is_isolated(sentinel, stop - start) for sentinel in sentinels):
            return sentinels
    return []


def _count_leading_suspects(unique_values: np.ndarray, counts: np.ndarray) -> int:
    is_suspect = [
        _has_sentinel_form(value) or count >= MIN_REPEAT_COUNT
        for value, count in zip(unique_values[:MAX_SENTINELS_PER_END], counts, strict=False)
    ]
    return [*is_suspect, False].index(False)


def _has_suspect_extreme(values: np.ndarray) -> bool:
    """Apply a cheap test that most columns fail."""
    extremes = [values.min(), values.max()]
    if any(
        _has_sentinel_form(end) or np.count_nonzero(values == end) >= MIN_REPEAT_COUNT for end in extremes
    ):
        return True
    inner_low = values.min(where=values > extremes[0], initial=np.inf)
    inner_high = values.max(where=values < extremes[1], initial=-np.inf)
    return bool(np.ptp(extremes) > MIN_GAP_OF_ANY_VALUE * (inner_high - inner_low))


def _is_isolated(sentinel: SentinelValue, reference_count: int) -> bool:
    # `reference_count` is the number of distinct remaining values.
    # Among a few distinct values, such as doses, any value may be far from the next.
    is_continuous = reference_count >= MIN_REFERENCE_COUNT
    is_repeated = sentinel.cell_count >= MIN_REPEAT_COUNT
    if is_continuous and sentinel.gap > MIN_GAP_OF_ANY_VALUE:
        return True
    if not _has_sentinel_form(sentinel.value):
        min_gap = MIN_GAP_OF_REPEAT if sentinel.value else MIN_GAP_BELOW_POSITIVE
        return is_continuous and is_repeated and sentinel.gap > min_gap
    if sentinel.value < 0 <= sentinel.low and (is_continuous or sentinel.value < -1):
        return sentinel.gap > MIN_GAP_BELOW_POSITIVE or (is_repeated and sentinel.value < sentinel.low - 1)
    if abs(sentinel.value) > 9:
        return sentinel.gap > MIN_GAP_OF_CODE
    return is_repeated and sentinel.gap > MIN_GAP_OF_DIGIT
