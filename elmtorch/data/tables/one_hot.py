"""Detection of adjacent columns that mark one class in each row, with 1 and 0 or with X and a blank."""

from collections.abc import Iterator, Sequence
from functools import cache

import numpy as np
import pandas as pd

from elmtorch.data.multilabel import MAX_LABELS, is_indicator, read_indicators
from elmtorch.data.text import factorize_categories
from elmtorch.metrics.multilabel import UNKNOWN

MAX_UNMARKED_FRACTION = 0.1  # of the rows; more unmarked rows are a class, rather than omissions
_SCREENED_ROW_COUNT = 200
_MAX_SPELLINGS = 8  # of 1, 0 and a missing value, in one column


def iterate_one_hot_blocks(
    frame: pd.DataFrame, names: Sequence[str], stops: Sequence[int]
) -> Iterator[list[str]]:
    """Yield the one-hot blocks of two or more columns. A column that marks no row is skipped.

    Args:
        frame: The table's cells.
        names: The columns to consider, in the table's order.
        stops: The positions in ``names`` at which a block may end, exclusive.
    """

    @cache
    def read_marks(name: str) -> np.ndarray | None:
        return _read_marks(frame[name])

    for stop in stops:
        # Most tables are rejected here, before any whole column is read.
        if stop < 2 or not all(_has_few_values(frame[name]) for name in names[stop - 2 : stop]):
            continue
        block: list[str] = []
        is_marked = np.zeros(len(frame), dtype=bool)
        for name in reversed(names[max(stop - MAX_LABELS, 0) : stop]):
            marks = read_marks(name)
            if marks is None or (marks & is_marked).any():
                break
            if marks.any():
                block.insert(0, name)
                is_marked |= marks
        if len(block) > 1 and find_one_hot_rows(frame[block]) is not None:
            yield block


def find_one_hot_rows(columns: pd.DataFrame) -> np.ndarray | None:
    """Return a mask of the rows with one mark if the others lack a value, and otherwise None.

    Args:
        columns: ``[rows, classes]`` cells of indicator columns.
    """
    indicators = read_indicators(columns)
    mark_counts = (indicators == 1).sum(axis=1)
    is_empty = np.all([factorize_categories(cells)[0] < 0 for _, cells in columns.items()], axis=0)
    is_unknown = indicators == UNKNOWN
    is_unlabelled = (mark_counts == 0) & (is_empty | is_unknown.any(axis=1))
    if ((mark_counts != 1) & ~is_unlabelled).any():
        return None
    may_be_class = is_unlabelled & ~is_unknown.all(axis=1)
    return None if may_be_class.mean() > MAX_UNMARKED_FRACTION else ~is_unlabelled


def _has_few_values(cells: pd.Series) -> bool:
    return cells.iloc[:_SCREENED_ROW_COUNT].astype(str).nunique() <= _MAX_SPELLINGS


def _read_marks(cells: pd.Series) -> np.ndarray | None:
    """Return a mask of the marked rows, or None unless the column is an indicator with no uncertain cell."""
    if not _has_few_values(cells):
        return None
    levels = factorize_categories(cells)[1]
    if levels in ([], ["0"]):
        return np.zeros(len(cells), dtype=bool)
    if "-1" in levels or not is_indicator(cells):
        return None
    return read_indicators(cells.to_frame())[:, 0] == 1
