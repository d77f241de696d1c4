"""Detection of columns that identify a row or a person instead of measuring something."""

import re

import numpy as np
import pandas as pd
from pandas.api.types import is_float_dtype

from elmtorch.data.grouping.name_hints import (
    has_id_suffix,
    is_identifier_name,
    is_measurement_name,
    is_patient_name,
    is_personal_detail_name,
    normalize_words,
)
from elmtorch.data.tables.numbers import ParsedNumbers, parse_numbers
from elmtorch.data.text import TEXT_DTYPE, factorize_categories

MIN_LONG_ID = 10_000  # few integer measurements never fall below five digits
MAX_SAMPLED_ROWS = 10_000
_MIN_UNIQUE_FRACTION = 0.9  # of the values, in a column with one ID per row and a few repeats
_MIN_ROWS = 20  # fewer values may be sorted, or all different, by chance
_MIN_PERMUTATION_ROWS = 8  # fewer values may hold each of 1 to n once by chance
_MIN_EXPECTED_TIES = 7  # a measurement then has no tie in about one table in a thousand
_MIN_UNIFORM_IQR_FRACTION = 0.35  # of the range; 0.5 for evenly spread IDs, under 0.3 for a measurement
_MAX_SCORE = 1000  # of points or hours; postcodes and phone numbers are larger
_MIN_PHONE_NUMBER = 10**8
_MAX_CODE_RATIO = 30  # codes of one scheme differ in length by one digit at most; counts vary more
_AGE_AND_YEAR_RANGES = [(4, 110), (1900, 2100)]
# These also name measurements (NO is nitric oxide), so the values must be numerous too.
_AMBIGUOUS_NAME = re.compile(
    r"(?P<unique>no|nr|num|number|nummer|numero|obs|code|key|unnamed \d+)"
    r"|case|sample|record|serial|specimen|hash"
)


def detect_identifier(
    cells: pd.Series, numbers: ParsedNumbers | None = None, is_first: bool = False
) -> str | None:
    """Detect whether a column is an ID, a running number or a personal detail.

    Args:
        cells: The column, with its name.
        numbers: The column parsed as numbers, if the caller has it.
        is_first: Whether it is the first column of its table.

    Returns:
        None for any other column. Else the reason: "patient_name", "personal_detail", "identifier_name",
        "running_number", "long_code", "serial_code" or "unique_code".
    """
    if is_float_dtype(cells.dtype) and (cells.to_numpy(np.float64, na_value=np.nan)[:100] % 1 > 0).any():
        return _detect_by_name(cells, has_fractions=True)
    numbers = numbers or parse_numbers(cells)
    if numbers.is_unparseable.any():
        return _detect_by_name(cells, has_fractions=False) or _detect_text_code(cells)
    values = numbers.present
    if len(values) == 0:
        return None
    has_fractions = bool((values[:100] % 1).any() or (np.rint(values) != values).any())
    if (reason := _detect_by_name(cells, has_fractions)) or has_fractions:
        return reason
    if _is_running_number(values, cells.name, is_first):
        return "running_number"
    return "long_code" if _is_long_code(values, cells.name) else None


def is_unrounded(values: np.ndarray) -> bool:
    """Return whether most integer ``values`` have a nonzero last digit, which large measurements lack.

    Args:
        values: ``[rows]`` integer values.
    """
    return bool((values % 10 != 0).mean() > 0.5)


def _count_levels(cells: pd.Series) -> int:
    return len(factorize_categories(cells)[1])


def _detect_by_name(cells: pd.Series, has_fractions: bool) -> str | None:
    """Detect an identifier by its name, where the values do not contradict the name."""
    is_short = len(cells) < _MIN_ROWS
    if is_patient_name(cells.name):
        # With few values, "patient" is a case-control flag and "PID" is a disease.
        is_id = has_id_suffix(cells.name) or _count_levels(cells) > (2 if is_short else 3)
        return "patient_name" if is_id else None
    if is_personal_detail_name(cells.name):
        # Small numbers are hours on the phone, or points for recalling an address.
        numbers = parse_numbers(cells)
        is_score = not (numbers.is_unparseable.any() or (numbers.present > _MAX_SCORE).any())
        return "personal_detail" if not is_score and _count_levels(cells) > 2 else None
    if has_fractions:  # "LV ID" is a diameter
        return None
    if match := _AMBIGUOUS_NAME.fullmatch(normalize_words(cells.name)):
        min_level_count = _MIN_UNIQUE_FRACTION * len(cells) if match["unique"] else min(10, len(cells))
        return "identifier_name" if _count_levels(cells) >= min_level_count else None
    is_id = is_identifier_name(cells.name) and (is_short or _count_levels(cells) > 2)
    return "identifier_name" if is_id else None


def _is_running_number(values: np.ndarray, name: object, is_first: bool) -> bool:
    """Return whether integers count through the file, or are too dense to be all different by chance."""
    low = values.min()
    high = values.max()
    span = high - low + 1
    if low in (0, 1) and _MIN_PERMUTATION_ROWS <= span == len(values) == len(np.unique(values)):
        return True
    is_age_or_year = any(start <= low and high <= stop for start, stop in _AGE_AND_YEAR_RANGES)
    if len(values) < _MIN_ROWS or low < 0 or is_age_or_year:
        return False
    steps = np.diff(values)
    if low <= 1 and steps.min() >= 0 and steps.max() == 1:  # patients 1, 2, 3, each with a few rows
        return bool(span >= max(_MIN_ROWS, len(values) ** 0.5))
    if span < _MIN_UNIQUE_FRACTION * len(values):
        return False
    distinct = np.unique(values)
    if len(distinct) < _MIN_UNIQUE_FRACTION * len(values):
        return False
    # Numbers with gaps could also be a measurement without ties, so the name settles it.
    if span > len(values) and is_measurement_name(name):
        return False
    tie_count = len(values) - len(distinct)
    expected_tie_count = len(values) / (2 * np.median(np.diff(distinct)))
    if max((steps > 0).mean(), (steps < 0).mean()) < _MIN_UNIQUE_FRACTION:
        return bool(expected_tie_count >= _MIN_EXPECTED_TIES + 10 * tie_count)
    # A file may also be sorted by a measurement, which has ties, and tails where its values thin out.
    is_uniform = np.ptp(np.quantile(distinct, [0.25, 0.75])) >= _MIN_UNIFORM_IQR_FRACTION * span
    if is_uniform:
        return bool((is_first and not tie_count) or expected_tie_count >= 1 + 3 * tie_count)
    return bool(expected_tie_count >= _MIN_EXPECTED_TIES + 3 * tie_count)


def _is_long_code(values: np.ndarray, name: object) -> bool:
    """Return whether integers are too long for a measurement, or are long and in a nameless first column."""
    if name == "column 1" and values.min() >= MIN_LONG_ID:
        return len(np.unique(values)) > len(values) ** 0.5
    is_long = values.min() >= _MIN_PHONE_NUMBER and values.max() < _MAX_CODE_RATIO * values.min()
    return bool(is_long and is_unrounded(values) and len(np.unique(values)) > 2)


def _detect_text_code(cells: pd.Series) -> str | None:
    sample = cells.iloc[:MAX_SAMPLED_ROWS].astype(TEXT_DTYPE).dropna()
    if sample.nunique() < max(_MIN_ROWS * 3 // 4, len(sample) ** 0.5):
        return None
    level_indices, levels = factorize_categories(sample)
    codes = pd.Series(levels, dtype=TEXT_DTYPE)
    is_unique = len(codes) >= _MIN_UNIQUE_FRACTION * (level_indices >= 0).sum()
    parts = codes.str.extract(r"^([^\W\d_]+[-_ ]?)([0-9]{1,18})$")
    if parts[0].notna().all() and parts[0].nunique() == 1:
        # P001, P002 count from their start, unlike the diagnoses C10 to C29 or scattered codes like DRG470.
        counters = parts[1].astype(int)
        is_dense = 2 * len(codes) > np.ptp(counters)
        if is_unique or (is_dense and (counters.min() <= 1 or parts[1].str.len().max() >= 3)):
            return "serial_code"
    is_code = codes.str.fullmatch(r"[A-Za-z][-_A-Za-z]*[0-9][-\w]*|[0-9]+[-_][A-Za-z]+[0-9]*")
    return "unique_code" if is_unique and is_code.all() else None
