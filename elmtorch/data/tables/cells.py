"""Access to a table's cells as a data dictionary entry defines them."""

from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd

from elmtorch.data.tables.missing_values import mask_missing
from elmtorch.data.tables.numbers import NUMBER_PATTERN, ParsedNumbers, parse_columns, parse_numbers
from elmtorch.data.tables.table import Table
from elmtorch.data.tables.value_labels import apply_value_labels
from elmtorch.data.text import match_categories, normalize_text
from elmtorch.dictionary import ColumnEntry

PAIR_PATTERN = rf"^({NUMBER_PATTERN})? ?/ ?({NUMBER_PATTERN})?$"

type _CacheKey = tuple[str, tuple[str, ...]]


class CellReader:
    """Masks and parses each column once, however often inference and encoding read it.

    Args:
        table: The table to read.
    """

    def __init__(self, table: Table) -> None:
        self.table = table
        self._cells: dict[_CacheKey, pd.Series] = {}
        self._numbers: dict[_CacheKey, ParsedNumbers] = {}

    def get_cells(self, entry: ColumnEntry) -> pd.Series:
        """Return the entry's column, with NaN for its missing values.

        Args:
            entry: The column's entry in the data dictionary.
        """
        key = _get_cache_key(entry)
        if key not in self._cells:
            self._cells[key] = mask_missing(self.table.frame[entry.name], entry.missing)
        return self._cells[key]

    def get_numbers(self, entry: ColumnEntry) -> ParsedNumbers:
        """Return the entry's column parsed as numbers.

        Args:
            entry: The column's entry in the data dictionary.
        """
        key = _get_cache_key(entry)
        if key not in self._numbers:
            self._numbers[key] = parse_numbers(self.get_cells(entry))
        return self._numbers[key]

    def prefetch_numbers(self, entries: Iterable[ColumnEntry]) -> None:
        """Parse several columns at once, which is faster for a long table.

        Args:
            entries: The columns' entries in the data dictionary.
        """
        pending = {entry.name: entry for entry in entries if _get_cache_key(entry) not in self._numbers}
        parsed = parse_columns({name: self.get_cells(entry) for name, entry in pending.items()})
        self._numbers |= {_get_cache_key(pending[name]): numbers for name, numbers in parsed.items()}

    def get_labelled_cells(self, entry: ColumnEntry) -> pd.Series:
        """Return the entry's column, with value labels in place of a categorical column's codes.

        Args:
            entry: The column's entry in the data dictionary.
        """
        cells = self.get_cells(entry)
        labels = _select_value_labels(entry, self.table.value_labels.get(entry.name, {}))
        if not labels:
            return cells
        return mask_missing(apply_value_labels(cells, labels), entry.missing)


def split_pair(cells: pd.Series, missing: Sequence[str] = ()) -> tuple[pd.Series, pd.Series]:
    """Split cells such as 120/80 into two columns. Any other text goes to the first.

    Args:
        cells: The column.
        missing: Values to mask in either half.
    """
    text = normalize_text(cells).set_axis(cells.index)
    is_pair = text.str.fullmatch(PAIR_PATTERN)
    halves = text.str.extract(PAIR_PATTERN).fillna("")
    first = halves[0].where(is_pair, text).rename(cells.name)
    second = halves[1].rename(cells.name)
    return mask_missing(first, missing), mask_missing(second, missing)


def _get_cache_key(entry: ColumnEntry) -> _CacheKey:
    return entry.name, tuple(entry.missing)


def _select_value_labels(entry: ColumnEntry, file_labels: dict[str, str]) -> dict[str, str]:
    # A new file may number its categories differently, so its labels apply if they name the levels.
    if entry.type != "categorical":
        return {}
    if not file_labels or entry.levels is None:
        return entry.value_labels
    levels = entry.levels

    def count_matches(labels: dict[str, str]) -> int:
        return int(np.count_nonzero(match_categories(labels.values(), levels)[0] >= 0)) if labels else 0

    has_priority = count_matches(file_labels) >= max(count_matches(entry.value_labels), 1)
    return file_labels if has_priority else entry.value_labels
