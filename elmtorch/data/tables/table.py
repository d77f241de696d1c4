"""A table of uninterpreted cells, and the lookup of its columns."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from copy import copy
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Any, Self

import numpy as np
import pandas as pd
from torch import Tensor

from elmtorch.data.text import format_truncated_list, normalize_names, normalize_text
from elmtorch.dictionary import FileFormat
from elmtorch.utils.errors import InputError, format_setting

MAX_BYTES = 4 * 2**30
MAX_COLUMNS = 100_000
UNEVALUATED_FORMULA = "formula with no stored result"  # the cell value that the workbook reader gives it
_POSITION_ALIASES = {"first": "1", "0": "1", "last": "-1"}


@dataclass
class Table:
    """Named columns of cells.

    Attributes:
        frame: The cells. For a file, the index is named "line" or "row" and holds its numbers.
        name: The file's name, for messages.
        has_header: False if the names are only positions, or come from the catalog.
        uses_semicolons: Whether the delimiter is a semicolon, as it is where the decimal mark is a comma.
        notes: Lines about what was skipped.
        warnings: Lines about what was read although it may not be data.
        added_columns: The columns that were passed apart from the table.
        file_format: How the file was read: its encoding unless Unicode, its sheet, and any stated options.
        value_labels: By column, the label of each code, from an SPSS, Stata or SAS file. Cells hold codes.
        excluded_row_counts: The number of rows removed by each filter condition, keyed by its description.
        row_numbers: After rows were removed, each row's number from 1 among the original rows.
        is_case_sensitive: Whether names that differ only in case or underscores are different columns.
    """

    frame: pd.DataFrame
    name: str
    has_header: bool = True
    uses_semicolons: bool = False
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    added_columns: list[str] = field(default_factory=list)
    file_format: FileFormat = field(default_factory=FileFormat)
    value_labels: dict[str, dict[str, str]] = field(default_factory=dict)
    excluded_row_counts: dict[str, int] = field(default_factory=dict)
    row_numbers: np.ndarray | None = None
    is_case_sensitive: bool = False

    def __post_init__(self) -> None:
        validate_column_count(self.frame.shape[1], self.name)
        header = normalize_text(self.frame.columns).tolist()
        names = [name or get_default_name(index) for index, name in enumerate(header)]
        keys = names if self.is_case_sensitive else normalize_names(names)
        counts = Counter(keys)
        if repeated := [name for name, key in zip(names, keys, strict=True) if counts[key] > 1]:
            raise InputError(
                f"Columns of {self.name} share a name: {format_truncated_list(repeated)}. Rename or remove "
                f"one."
            )
        self.frame = self.frame.set_axis(names, axis=1)
        self._keyed_names: tuple[pd.Index, dict[str, str]] | None = None

    @property
    def is_array(self) -> bool:
        """Whether these are bare rows from a program, with neither names nor line numbers."""
        return not self.has_header and self.frame.index.name is None

    @property
    def is_workbook(self) -> bool:
        """Whether the table is a sheet of a workbook."""
        return self.file_format.sheet is not None

    def match_column(self, name: object) -> str | None:
        """Return the column with this name, ignoring case and padding, or None.

        Args:
            name: The column's name.
        """
        if isinstance(name, str) and name in self.frame.columns:
            return name
        return self._get_names_by_key().get(normalize_names([name])[0])

    def find_column(self, reference: str | int, setting: str) -> str:
        """Return the column with a given name, or else at a given position.

        Args:
            reference: A name, or a position counted from 1, or backwards from -1.
            setting: The setting that holds ``reference``, for the error message.
        """
        if name := self.match_column(reference):
            return name
        names = self.frame.columns
        key = normalize_names([reference])[0]
        position = _POSITION_ALIASES.get(key, key)
        if position.removeprefix("-").isdecimal() and 0 < abs(int(position)) <= len(names):
            return names[int(position) - 1 if int(position) > 0 else int(position)]
        names_by_key = self._get_names_by_key()
        hint = "".join(
            f" Did you mean {names_by_key[near]!r}?" for near in get_close_matches(key, names_by_key, n=1)
        )
        raise InputError(
            f"{format_setting(setting)}: {self.name} has no column {reference!r}.{hint} Its columns are: "
            f"{format_truncated_list(names, 30)}."
        )

    def find_columns(self, references: Iterable[str | int], setting: str) -> list[str]:
        """Apply ``find_column`` to each reference. A single string is one reference.

        Args:
            references: Column names or positions.
            setting: The name of the setting that holds them, for the error message.
        """
        references = [references] if isinstance(references, str) else references
        return [self.find_column(reference, setting) for reference in references]

    def add_column(self, role: str, values: Any, feature_names: Collection[str] = ()) -> str:
        """Add values that were passed apart from the table, and return the column's name.

        Args:
            role: The name of the new column.
            values: One value per row. A Series from the table replaces its own column.
            feature_names: The columns that a fitted model reads, which are never replaced.
        """
        series_name = getattr(values, "name", None)
        values = np.array(values.tolist() if isinstance(values, Tensor) else values, dtype=object)
        if values.shape not in ((len(self.frame),), (len(self.frame), 1)):
            raise InputError(f"There are {len(self.frame)} rows, but the {role}s have shape {values.shape}.")
        values = values.ravel().tolist()
        name = None if series_name is None else self.match_column(series_name)
        if name and name in map(self.match_column, feature_names):
            name = None
        if name and not isinstance(series_name, str) and self.frame[name].tolist() != values:
            name = None  # unrelated frames both have a column 0
        name = name or (f"given {role}" if self.match_column(role) else role)
        self.frame = self.frame.assign(**{name: values})
        self.added_columns.append(name)
        return name

    def select_rows(self, rows: np.ndarray) -> Self:
        """Return the table of the rows at the given positions.

        Args:
            rows: Zero-based row indices.
        """
        if len(rows) == len(self.frame) and (np.diff(rows) > 0).all():
            return self
        table = copy(self)
        table.frame = self.frame.iloc[rows]
        table.row_numbers = rows + 1 if self.row_numbers is None else self.row_numbers[rows]
        return table

    def rename_columns(self, new_names: Mapping[str, str]) -> Self:
        """Return the table with the given columns renamed.

        Args:
            new_names: The new name of each column to rename, by its current name.
        """
        table = copy(self)
        table.frame = self.frame.set_axis([new_names.get(name, name) for name in self.frame.columns], axis=1)
        table.value_labels = {new_names.get(name, name): labels for name, labels in self.value_labels.items()}
        return table

    def get_row_ids(self) -> pd.Index:
        """Return a DataFrame's own index if it is unique, and otherwise each row's number from 1."""
        index = self.frame.index
        if index.name is None and index.is_unique:
            return index
        return pd.RangeIndex(1, len(index) + 1) if self.row_numbers is None else pd.Index(self.row_numbers)

    def _get_names_by_key(self) -> dict[str, str]:
        names = self.frame.columns
        if self._keyed_names is None or not self._keyed_names[0].equals(names):
            self._keyed_names = (names, dict(zip(normalize_names(names), names, strict=True)))
        return self._keyed_names[1]


def get_default_name(index: int) -> str:
    """Return the name of a column that has none, from its zero-based index.

    Args:
        index: The column's position.
    """
    return f"column {index + 1}"


def is_unnamed(name: str) -> bool:
    """Return whether a column's name is a default one: ours, or that of pandas.

    Args:
        name: The column's name.
    """
    return re.fullmatch(r"column \d+|Unnamed: \d+", name) is not None


def format_rows(index: pd.Index) -> str:
    """Format the location of some rows, as in "line 4, 9".

    Args:
        index: The rows' labels in the table, which are their line or row numbers.
    """
    return f"{index.name or 'row'} {format_truncated_list(index)}"


def validate_file_size(byte_count: int, name: str) -> None:
    """Raise if the file called ``name`` exceeds ``MAX_BYTES``.

    Args:
        byte_count: The size of the file's contents.
        name: The file's name, for the error message.
    """
    if byte_count > MAX_BYTES:
        raise InputError(f"{name} holds over {MAX_BYTES // 2**30} GiB, which is the limit.")


def validate_column_count(column_count: int, name: str) -> None:
    """Raise if the table called ``name`` exceeds ``MAX_COLUMNS``.

    Args:
        column_count: The number of columns.
        name: The table's name, for the error message.
    """
    if column_count > MAX_COLUMNS:
        raise InputError(f"{name} has {column_count:,} columns; the limit is {MAX_COLUMNS:,}.")
