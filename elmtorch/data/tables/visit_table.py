"""A survival table's columns as numbers, and aggregates over each patient's rows."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from elmtorch.data.tables.dates import infer_date_format, parse_dates
from elmtorch.data.tables.numbers import parse_numbers
from elmtorch.data.text import factorize_categories

MIN_AGREEMENT = 0.9  # the fraction of patients that must follow a layout; the rest are data-entry errors
MAX_EDGE_COLUMNS = 32  # columns examined at each edge of a wide table, where the design columns are


def is_usually_true(condition: np.ndarray) -> bool:
    """Return whether the boolean array ``condition`` is not empty, and is true but for data-entry errors.

    Args:
        condition: A boolean array of any shape.
    """
    return bool(len(condition) and condition.mean() >= MIN_AGREEMENT)


class SortableColumn(NamedTuple):
    """A column as numbers that sort visits in time order. Equal cells have equal numbers."""

    name: Any
    values: np.ndarray
    is_date: bool


class SurvivalTable:
    """The labels of a table, and its columns, which are converted on first use.

    Args:
        frame: The cells, as text or typed.
        labels: ``[rows, 2]`` times and events.
    """

    def __init__(self, frame: pd.DataFrame, labels: np.ndarray) -> None:
        if frame.shape[1] > 2 * MAX_EDGE_COLUMNS:
            frame = frame.iloc[:, np.r_[:MAX_EDGE_COLUMNS, -MAX_EDGE_COLUMNS:0]]
        self.frame = frame
        self.labels = labels
        self.times = labels[:, 0].astype(float)
        self.events = labels[:, 1] > 0

    @cached_property
    def columns(self) -> list[SortableColumn]:
        """The converted columns."""
        return [_convert_column(cells) for _, cells in self.frame.items()]

    def select_rows(self, rows: np.ndarray) -> SurvivalTable:
        """Return the table of the rows at the positions ``rows``.

        Args:
            rows: Zero-based row indices.
        """
        return SurvivalTable(self.frame.iloc[rows], self.labels[rows])


class PatientIndex:
    """The rows of each patient.

    Args:
        codes: ``[rows]`` patients, numbered consecutively from 0.
    """

    def __init__(self, codes: np.ndarray) -> None:
        self.codes = codes
        self.row_counts = np.bincount(codes)
        self._rows = np.argsort(codes, kind="stable")
        self._offsets = self.row_counts.cumsum() - self.row_counts

    def reduce_values(self, function: np.ufunc, values: np.ndarray) -> np.ndarray:
        """Reduce ``[rows]`` ``values`` to ``[patients]`` with the ufunc ``function``.

        Args:
            function: A binary ufunc, such as ``np.fmin``.
            values: ``[rows]`` numbers.
        """
        return function.reduceat(values[self._rows], self._offsets)

    def get_ranges(self, values: np.ndarray) -> np.ndarray:
        """Return each patient's range of ``values``, or 0 if all are missing.

        Args:
            values: ``[rows]`` numbers.
        """
        return np.nan_to_num(self.reduce_values(np.fmax, values) - self.reduce_values(np.fmin, values))

    def get_first_rows(self, order: np.ndarray) -> np.ndarray:
        """Return each patient's row with the smallest value of ``order``.

        Args:
            order: ``[rows]`` sort keys, such as visit times.
        """
        return np.lexsort((order, self.codes))[self._offsets]

    def get_pairs(self, order: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the earlier and the later rows of all consecutive pairs, sorting by ``order``.

        Args:
            order: ``[rows]`` sort keys, such as visit times.
        """
        rows = np.lexsort((order, self.codes))
        is_pair = np.diff(self.codes[rows]) == 0
        return rows[:-1][is_pair], rows[1:][is_pair]

    def is_distinct(self, values: np.ndarray) -> bool:
        """Return whether ``values`` differs between one patient's rows.

        Args:
            values: ``[rows]`` numbers.
        """
        earlier, later = self.get_pairs(values)
        return is_usually_true(values[later] > values[earlier])

    def has_common_minimum(self, values: np.ndarray) -> bool:
        """Return whether ``values`` starts at one number for all patients, as a visit counter does.

        Args:
            values: ``[rows]`` numbers.
        """
        minima = self.reduce_values(np.fmin, values)
        return is_usually_true(minima == np.sort(minima)[len(minima) // 2])


def _convert_column(cells: pd.Series) -> SortableColumn:
    if inference := infer_date_format(cells):
        dates = parse_dates(cells, inference.format)
        if dates.dtype.kind == "M":
            return SortableColumn(cells.name, (dates - np.datetime64(0, "D")) / np.timedelta64(1, "D"), True)
    numbers = parse_numbers(cells)
    if numbers.is_numeric:
        return SortableColumn(cells.name, numbers.values, False)
    codes, levels = factorize_categories(cells)
    # Every patient has the first visit. Among equally frequent labels, "baseline" precedes "M6" and "M12".
    row_counts = np.bincount(codes[codes >= 0], minlength=len(levels))
    visit_numbers = pd.Series(levels, dtype=str).str.extract(r"([0-9]{1,9})")[0].astype(float).fillna(-1)
    ranks = np.lexsort((visit_numbers, -row_counts)).argsort()
    return SortableColumn(cells.name, np.append(ranks, np.nan)[codes], False)
