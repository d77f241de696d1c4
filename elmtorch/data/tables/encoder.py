"""Encoding of a table's cells as a feature matrix. It reads the data dictionary, and infers nothing."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Literal, NamedTuple, Self

import numpy as np
import pandas as pd
import torch
from pandas.api.types import is_any_real_numeric_dtype

from elmtorch.data.tables.cells import CellReader, split_pair
from elmtorch.data.tables.dates import parse_dates
from elmtorch.data.tables.numbers import (
    DEFAULT_DECIMAL_MARKS,
    DecimalMarks,
    ParsedNumbers,
    collect_proven_marks,
    get_declared_marks,
    parse_numbers,
    reconcile_marks,
)
from elmtorch.data.text import format_truncated_list, match_categories
from elmtorch.dictionary import ColumnEntry
from elmtorch.schema import Column, build_feature_columns

EMPTY_ROW_FLAG = "every value is missing"
_ISSUE_DESCRIPTIONS = {
    "unparseable": "unreadable value",
    "ambiguous_mark": "unreadable value",
    "unseen_category": "unseen category",
    "pooled_category": "rare or unseen category",
}

type IssueKind = Literal["unparseable", "ambiguous_mark", "unseen_category", "pooled_category"]


class CellIssue(NamedTuple):
    """Cells of one column that could not be encoded as they are.

    Attributes:
        kind: Why not.
        cells: The whole column.
        mask: Which of its cells.
    """

    kind: IssueKind
    cells: pd.Series
    mask: np.ndarray


@dataclass
class EncodedFeatures:
    """A feature matrix.

    Attributes:
        columns: Its columns.
        values: ``[rows, columns]`` float64. A category is its level's index; NaN is missing or unreadable.
        issues: The cells that could not be encoded as they are.
        limit_counts: By column, the number of cells that give a detection limit, such as "<0.3".
    """

    columns: list[Column]
    values: np.ndarray
    issues: list[CellIssue] = field(default_factory=list)
    limit_counts: dict[str, int] = field(default_factory=dict)

    def drop_columns(self, names: Collection[str]) -> Self:
        """Return the matrix without the features that come from the named table columns.

        Args:
            names: The names of the table columns.
        """
        is_retained = [column.source not in names for column in self.columns]
        if all(is_retained):
            return self
        return replace(
            self,
            columns=list(compress(self.columns, is_retained)),
            values=self.values.compress(is_retained, axis=1),
            issues=[issue for issue in self.issues if issue.cells.name not in names],
        )

    def select_rows(self, rows: np.ndarray) -> Self:
        """Return the rows at the given indices.

        Args:
            rows: Zero-based row indices.
        """
        issues = [CellIssue(kind, cells.iloc[rows], mask[rows]) for kind, cells, mask in self.issues]
        return replace(self, values=self.values[rows], issues=issues)

    def format_flags(self) -> list[str]:
        """Return, for each row, why its prediction is unreliable, or ""."""
        reasons_by_row = defaultdict(list)
        for kind, cells, mask in self.issues:
            for row, value in zip(np.flatnonzero(mask).tolist(), cells[mask], strict=True):
                reasons_by_row[row].append(
                    f"{_ISSUE_DESCRIPTIONS[kind]} {str(value).strip()!r} in {cells.name!r}"
                )
        rows_without_first_value = np.flatnonzero(np.isnan(self.values[:, :1]).all(axis=1))
        is_empty = np.isnan(self.values[rows_without_first_value]).all(axis=1)
        for row in rows_without_first_value[is_empty].tolist():
            reasons_by_row[row].append(EMPTY_ROW_FLAG)
        flags = [""] * len(self.values)
        for row, reasons in reasons_by_row.items():
            flags[row] = "; ".join(reasons)
        return flags

    def format_notes(self) -> list[str]:
        """Return a line that counts the detection limits, if there are any."""
        if not self.limit_counts:
            return []
        counts = format_truncated_list((f"{name} {count:,}" for name, count in self.limit_counts.items()), 10)
        total = sum(self.limit_counts.values())
        return [f"Cells such as <0.3 or >200, read as at or just beyond their limit: {total:,} ({counts})."]


def encode_features(
    reader: CellReader, entries: Sequence[ColumnEntry], decimal: str | None = None
) -> EncodedFeatures:
    """Encode columns as their dictionary entries define them.

    Args:
        reader: The table. It has a column for each entry, under the entry's name.
        entries: The columns to encode.
        decimal: The table's decimal mark, "point" or "comma", if the user declared it.
    """
    columns = build_feature_columns(entries)
    if (values := _convert_numeric_frame(reader.table.frame, entries)) is not None:
        return EncodedFeatures(columns, values)
    encoded = EncodedFeatures(columns, np.empty((len(reader.table.frame), len(columns)), order="F"))
    reader.prefetch_numbers(entry for entry in entries if entry.type == "numeric")
    numeric_columns = {entry.name: list(read_numeric_columns(reader, entry)) for entry in entries}
    table_marks = collect_table_marks(reader, numeric_columns)
    column_values = []
    for entry in entries:
        if entry.type == "categorical":
            column_values.append(_encode_categories(reader.get_labelled_cells(entry), entry, encoded))
        elif entry.type == "date":
            column_values.append(_encode_dates(reader.get_cells(entry), entry, encoded))
        stored_marks = DEFAULT_DECIMAL_MARKS if entry.decimal_marks is None else entry.decimal_marks
        for cells, numbers in numeric_columns[entry.name]:
            marks = (
                get_declared_marks(decimal)
                if decimal
                else reconcile_marks(numbers, table_marks, stored_marks)
            )
            column_values.append(encode_numbers(cells, numbers, marks, encoded))
    for index, values in enumerate(column_values):
        encoded.values[:, index] = values
    encoded.values = torch.from_numpy(encoded.values).contiguous().numpy()  # torch transposes in blocks
    return encoded


def read_numeric_columns(reader: CellReader, entry: ColumnEntry) -> Iterator[tuple[pd.Series, ParsedNumbers]]:
    """Yield the cells and numbers of a numeric entry, or of both halves of a pair.

    Args:
        reader: The cell reader of the table.
        entry: The column's entry in the data dictionary.
    """
    if entry.type == "numeric":
        yield reader.get_cells(entry), reader.get_numbers(entry)
    elif entry.type == "pair":
        for cells in split_pair(reader.get_cells(entry), entry.missing):
            yield cells, parse_numbers(cells)


def collect_table_marks(
    reader: CellReader, numeric_columns: dict[str, list[tuple[pd.Series, ParsedNumbers]]]
) -> set[str]:
    """Return the decimal marks that a table's numeric columns prove to be in use.

    A workbook has none in common: it stores a number as text when its mark was foreign to the spreadsheet.

    Args:
        reader: The cell reader of the table.
        numeric_columns: The output of ``read_numeric_columns``, by column name.
    """
    if reader.table.is_workbook:
        return set()
    return collect_proven_marks(numbers for halves in numeric_columns.values() for _, numbers in halves)


def _convert_numeric_frame(frame: pd.DataFrame, entries: Sequence[ColumnEntry]) -> np.ndarray | None:
    # The fast path, for finite numbers that need no parsing or masking.
    if any(entry.type != "numeric" or entry.missing for entry in entries):
        return None
    names = [entry.name for entry in entries]
    frame = frame if names == frame.columns.tolist() else frame[names]
    if not all(is_any_real_numeric_dtype(dtype) for dtype in set(frame.dtypes)):
        return None
    values = np.array(frame.to_numpy(np.float64, na_value=np.nan), order="C")
    return None if np.isinf(values).any() else values


def encode_numbers(
    cells: pd.Series, numbers: ParsedNumbers, marks: DecimalMarks, encoded: EncodedFeatures
) -> np.ndarray:
    values, is_ambiguous = numbers.resolve_marks(marks)
    if numbers.limit_count:
        encoded.limit_counts[str(cells.name)] = numbers.limit_count
    _record_issue(encoded, CellIssue("unparseable", cells, numbers.is_unparseable))
    _record_issue(encoded, CellIssue("ambiguous_mark", cells, is_ambiguous))
    return values


def _encode_categories(cells: pd.Series, entry: ColumnEntry, encoded: EncodedFeatures) -> np.ndarray:
    indices, is_unseen = match_categories(cells, entry.levels or [])
    values = np.where(indices < 0, np.nan, indices)
    pooled_indices = Column(entry.name, entry.levels).pooled_codes
    if pooled_indices:
        values[is_unseen] = pooled_indices[0]
    _record_issue(
        encoded, CellIssue("pooled_category" if pooled_indices else "unseen_category", cells, is_unseen)
    )
    return values


def _encode_dates(cells: pd.Series, entry: ColumnEntry, encoded: EncodedFeatures) -> np.ndarray:
    # A date that is declared as a feature becomes the number of days since 1970.
    assert entry.date_format is not None
    days = (np.asarray(parse_dates(cells, entry.date_format)) - np.datetime64("1970")) / np.timedelta64(
        1, "D"
    )
    is_present = match_categories(cells, [])[1]
    _record_issue(encoded, CellIssue("unparseable", cells, is_present & np.isnan(days)))
    return days


def _record_issue(encoded: EncodedFeatures, issue: CellIssue) -> None:
    if issue.mask.any():
        encoded.issues.append(issue)
