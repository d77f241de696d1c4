"""Parsing of numeric cells, with either decimal mark and optional thousands separators."""

from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import batched, chain

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.api.types import is_any_real_numeric_dtype, is_bool_dtype, is_timedelta64_dtype

from elmtorch.data.text import MISSING_NUMBER_TOKENS, TEXT_DTYPE, casefold_text, normalize_text

# The decimal mark in force for an ambiguous cell such as 1.234 or 1,234, keyed by the mark in the cell.
type DecimalMarks = dict[str, str]

DEFAULT_DECIMAL_MARKS: DecimalMarks = {".": "."}
NUMBER_PATTERN = r"[+-]?(?:[0-9]+[.,]?[0-9]*|[.,][0-9]+)(?:[eE][+-]?[0-9]+)?"
# Up to this many distinct values, a column that is not plainly numeric holds categories, such as stages.
MAX_CODED_LEVELS = 10
_MARK_BY_NAME = {"point": ".", "comma": ","}
_DETECTION_LIMIT_PATTERN = rf"(<=?|>=?|=<|=>|≤|≥) ?({NUMBER_PATTERN})"
_AMBIGUOUS_PATTERN = r"^[+-]?[1-9]\d{0,2}[.,]\d{3}$"
_THOUSANDS_PATTERN_BY_MARK = {
    ".": r"^[+-]?[0-9]{1,3}(?:(?:,[0-9]{3})+|(?: [0-9]{3})+|(?:['\x{2019}][0-9]{3})+)(?:\.[0-9]+)?$",
    ",": r"^[+-]?[0-9]{1,3}(?:(?:\.[0-9]{3})+|(?: [0-9]{3})+|(?:['\x{2019}][0-9]{3})+)(?:,[0-9]+)?$",
}
_COMMON_MISSING_TOKENS = pa.array(["", "?", "NA", "N/A", "#N/A", "null", "NULL"], pa.large_string())
_MIN_BLOCK_COLUMN_COUNT = 8  # fewer columns do not repay their concatenation
_MAX_BLOCK_CELL_COUNT = 2**15  # enough to amortize the calls, and quick to repeat if one cell is text
_MIN_ROWS_FOR_THREADS = 50_000  # below this, starting threads costs more than it saves
_REPEAT_SAMPLE_SIZE = 5_000
_MIN_REPEAT_FRACTION = 0.1  # of the sample; the column then has up to about 25,000 distinct values


@dataclass
class ParsedNumbers:
    """A column parsed as numbers.

    Attributes:
        values: NaN where missing or unparseable. An ambiguous cell is parsed as if its mark were decimal.
        is_unparseable: A mask of the cells that are neither a finite number nor missing.
        is_ambiguous: By mark, a mask of the cells such as 1,234, whose mark may separate thousands.
        proven_marks: The decimal marks that the unambiguous cells use.
        limit_count: The number of cells that give a detection limit, such as "<0.3".
    """

    values: np.ndarray
    is_unparseable: np.ndarray
    is_ambiguous: dict[str, np.ndarray] = field(default_factory=dict)
    proven_marks: set[str] = field(default_factory=set)
    limit_count: int = 0

    @cached_property
    def present(self) -> np.ndarray:
        """The values that are not NaN."""
        is_missing = np.isnan(self.values)
        return self.values[~is_missing] if is_missing.any() else self.values

    @property
    def is_numeric(self) -> bool:
        """Whether the column is meant to hold numbers, despite any unparseable cells."""
        unparseable_count = self.is_unparseable.sum()
        if not (unparseable_count or self.limit_count):
            return True
        if len(self.present) - self.limit_count > unparseable_count:
            return True
        return len(np.unique(self.present)) > MAX_CODED_LEVELS

    def resolve_marks(self, marks: Mapping[str, str]) -> tuple[np.ndarray, np.ndarray]:
        """Return the values under ``marks``, and a mask of the cells that stay ambiguous and are NaN.

        Args:
            marks: The decimal mark to assume for cells that contain "." or ",", where it is known.
        """
        values = self.values
        is_unresolved = np.zeros(len(values), bool)
        for mark, has_mark in self.is_ambiguous.items():
            if mark not in marks:
                values = np.where(has_mark, np.nan, values)
                is_unresolved |= has_mark
            elif marks[mark] != mark:
                values = np.where(has_mark, np.round(values * 1000, 1), values)
        return values, is_unresolved


def parse_numbers(cells: pd.Series) -> ParsedNumbers:
    """Parse a column of any dtype as numbers. Durations become days, and infinity is unparseable.

    Args:
        cells: ``[rows]`` cells of one column.
    """
    if is_timedelta64_dtype(cells.dtype):
        cells = cells / pd.Timedelta(days=1)
    if is_any_real_numeric_dtype(cells.dtype):
        numbers = ParsedNumbers(cells.to_numpy(np.float64, na_value=np.nan), np.zeros(len(cells), bool))
    elif cells.dtype == object:
        numbers = _parse_objects(cells)
    elif is_bool_dtype(cells.dtype):
        numbers = ParsedNumbers(np.full(len(cells), np.nan), cells.notna().to_numpy())
    else:
        numbers = _parse_text(cells.astype(TEXT_DTYPE))
    is_infinite = np.isinf(numbers.values)
    if is_infinite.any():
        values = np.where(is_infinite, np.nan, numbers.values)
        return replace(numbers, values=values, is_unparseable=numbers.is_unparseable | is_infinite)
    return numbers


def parse_columns(columns: Mapping[str, pd.Series]) -> dict[str, ParsedNumbers]:
    """Parse several columns: short ones in blocks, and long ones in threads, since Arrow releases the GIL.

    Args:
        columns: The ``[rows]`` cells of each column, by name.
    """
    row_count = max(map(len, columns.values()), default=0)
    blocks = batched(columns.values(), _MAX_BLOCK_CELL_COUNT // (row_count + 1) + 1, strict=False)
    with ThreadPoolExecutor(pa.cpu_count()) as executor:
        parsed = (executor.map if row_count > _MIN_ROWS_FOR_THREADS else map)(_parse_block, blocks)
        return dict(zip(columns, chain.from_iterable(parsed), strict=True))


def get_declared_marks(decimal: str) -> DecimalMarks:
    """Return the marks for the ``decimal`` setting, which is "point" or "comma".

    Args:
        decimal: The value of the setting.
    """
    return dict.fromkeys(".,", _MARK_BY_NAME[decimal])


def collect_proven_marks(columns: Iterable[ParsedNumbers]) -> set[str]:
    """Return the decimal marks that any of the columns proves to be in use.

    Args:
        columns: The results of ``parse_numbers``.
    """
    return set().union(*(numbers.proven_marks for numbers in columns))


def infer_marks(numbers: ParsedNumbers, table_marks: set[str], default: Mapping[str, str]) -> DecimalMarks:
    """Infer how to read a training column's ambiguous cells.

    Args:
        numbers: The column. The mark of its other cells decides, if they have one.
        table_marks: The marks of the table's numeric columns, which decide otherwise.
        default: The result if no cell shows a mark.
    """
    proven_marks = numbers.proven_marks or table_marks
    if len(proven_marks) == 1:
        (decimal_mark,) = proven_marks
        return dict.fromkeys([decimal_mark, *numbers.is_ambiguous], decimal_mark)
    has_comma = "," in numbers.proven_marks or "," in numbers.is_ambiguous
    return {} if proven_marks and has_comma else dict(default)


def reconcile_marks(numbers: ParsedNumbers, table_marks: set[str], stored: Mapping[str, str]) -> DecimalMarks:
    """Return the stored marks, without any that the new cells contradict.

    Other rows can thus make a cell unreadable, but never change its value.

    Args:
        numbers: The new column.
        table_marks: The marks of the new table's numeric columns.
        stored: The column's marks in the data dictionary.
    """
    proven_marks = numbers.proven_marks or table_marks
    if len(proven_marks) != 1:
        return dict(stored)
    (decimal_mark,) = proven_marks
    return {mark: decimal_mark for mark in ".," if stored.get(mark, decimal_mark) == decimal_mark}


def _parse_objects(cells: pd.Series) -> ParsedNumbers:
    # Cells that are already floats, as in a workbook, have no ambiguous decimal mark.
    is_float = np.array([isinstance(value, float | np.floating) for value in cells], dtype=bool)
    numbers = _parse_text(cells.where(~is_float, "").astype(TEXT_DTYPE))
    values = numbers.values.copy()
    values[is_float] = cells.to_numpy()[is_float]
    return replace(numbers, values=values)


def _parse_text(cells: pd.Series) -> ParsedNumbers:
    if not _has_frequent_repeats(cells):
        with suppress(pa.ArrowInvalid):
            return _parse_bare_numbers(cells)
    codes, unique_cells = pd.factorize(cells, use_na_sentinel=False)
    try:
        numbers = _parse_bare_numbers(pd.Series(unique_cells))
    except pa.ArrowInvalid:
        numbers, is_limit = _parse_formatted_numbers(pd.Series(unique_cells))
        numbers.limit_count = int(is_limit[codes].sum())
    return replace(
        numbers,
        values=numbers.values[codes],
        is_unparseable=numbers.is_unparseable[codes],
        is_ambiguous={mark: mask[codes] for mark, mask in numbers.is_ambiguous.items()},
    )


def _has_frequent_repeats(cells: pd.Series) -> bool:
    """Return whether it is faster to parse each distinct cell once, as in a long column of rounded values."""
    if len(cells) <= _REPEAT_SAMPLE_SIZE:
        return False
    return cells.iloc[:_REPEAT_SAMPLE_SIZE].duplicated().mean() >= _MIN_REPEAT_FRACTION


def _parse_formatted_numbers(cells: pd.Series) -> tuple[ParsedNumbers, np.ndarray]:
    """Parse cells with padding, thousands separators or detection limits. Return a mask of the limits too."""
    text = normalize_text(cells)
    is_present = ~casefold_text(text).isin(MISSING_NUMBER_TOKENS).to_numpy()
    if not text.str.contains("[0-9]").any():
        return ParsedNumbers(np.full(len(text), np.nan), is_present), np.zeros(len(text), bool)
    text, is_limit, limit_offsets = _strip_detection_limits(text)
    is_bare = text.str.fullmatch(NUMBER_PATTERN)
    numbers = _parse_bare_numbers(text.where(is_bare, ""))
    values = numbers.values.copy()
    for decimal_mark, pattern in _THOUSANDS_PATTERN_BY_MARK.items():
        has_thousands = (
            pc.match_substring_regex(pa.array(text), pattern).to_numpy(False) & ~is_bare.to_numpy()
        )
        if has_thousands.any():
            digits = text[has_thousands].str.replace(f"[^0-9{decimal_mark}-]", "", regex=True)
            values[has_thousands] = _parse_bare_numbers(digits).values
            if text[has_thousands].str.contains("[.,]").any():
                numbers.proven_marks.add(decimal_mark)
    is_unparseable = np.isnan(values) & is_present
    return replace(numbers, values=values + limit_offsets, is_unparseable=is_unparseable), is_limit


def _strip_detection_limits(text: pd.Series) -> tuple[pd.Series, np.ndarray, np.ndarray]:
    """Return the text without signs such as "<", a mask of the cells that had one, and their offsets."""
    is_limit = text.str.fullmatch(_DETECTION_LIMIT_PATTERN).to_numpy()
    offsets = np.zeros(len(text))
    if not is_limit.any():
        return text, is_limit, offsets
    matches = text[is_limit].str.extract(_DETECTION_LIMIT_PATTERN)
    limits = matches[1]
    decimal_places = limits.str.extract(r"[.,]([0-9]*)$")[0].str.len().fillna(0)
    # Half of the last digit, so that "<0.3" sorts below 0.3 and above 0.2.
    directions = matches[0].map({"<": -0.5, ">": 0.5}).fillna(0)
    offsets[is_limit] = directions * 10.0**-decimal_places * ~limits.str.contains("[eE]")
    return text.mask(is_limit, limits), is_limit, offsets


def _parse_bare_numbers(cells: pd.Series) -> ParsedNumbers:
    return _parse_bare_columns([cells])[0]


def _parse_bare_columns(columns: Sequence[pd.Series]) -> list[ParsedNumbers]:
    # The fast path, for bare numbers and common missing tokens. Raises `ArrowInvalid` otherwise.
    shape = len(columns), len(columns[0])
    cells = pd.concat(columns, ignore_index=True) if len(columns) > 1 else columns[0]
    text = pa.array(cells.fillna(""), pa.large_string())
    is_missing = pc.is_in(text, _COMMON_MISSING_TOKENS)
    mark_masks = {mark: pc.match_substring(text, mark).to_numpy(False) for mark in ".,"}
    with_points = pc.replace_substring(text, ",", ".") if mark_masks[","].any() else text
    values = pc.if_else(is_missing, None, with_points).cast(pa.float64()).to_numpy(False)
    parsed = [ParsedNumbers(column, np.zeros(len(column), bool)) for column in values.reshape(shape)]
    for mark, has_mark in mark_masks.items():
        if has_mark.any():
            is_ambiguous = has_mark & pc.match_substring_regex(text, _AMBIGUOUS_PATTERN).to_numpy(False)
            is_proven = (has_mark & ~is_ambiguous).reshape(shape).any(axis=1)
            for index, ambiguous_mask in enumerate(is_ambiguous.reshape(shape)):
                if ambiguous_mask.any():
                    parsed[index].is_ambiguous[mark] = ambiguous_mask
                if is_proven[index]:
                    parsed[index].proven_marks.add(mark)
    return parsed


def _parse_block(columns: Sequence[pd.Series]) -> list[ParsedNumbers]:
    """Parse short columns in one pass if all hold finite bare numbers, and otherwise in halves."""
    if len(columns) < _MIN_BLOCK_COLUMN_COUNT:
        return list(map(parse_numbers, columns))
    if all(cells.dtype == TEXT_DTYPE and len(cells) == len(columns[0]) for cells in columns):
        with suppress(pa.ArrowInvalid):
            parsed = _parse_bare_columns(columns)
            if not any(np.isinf(numbers.values).any() for numbers in parsed):
                return parsed
    middle = len(columns) // 2
    return _parse_block(columns[:middle]) + _parse_block(columns[middle:])
