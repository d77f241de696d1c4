"""Location of a table in a grid of cells: its header, and the titles, units and totals around its rows."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import takewhile

import numpy as np
import pandas as pd

from elmtorch.data.tables.table import Table, format_rows
from elmtorch.data.text import (
    MISSING_NUMBER_TOKENS,
    SPREADSHEET_ERRORS,
    TEXT_DTYPE,
    casefold_text,
    normalize_names,
    normalize_text,
)
from elmtorch.utils.errors import InputError

_HEAD_ROW_COUNT = 60  # rows searched for the header
_TAIL_ROW_COUNT = 10  # rows searched for totals and notes
_MAX_UNIT_ROWS = 2
_SAMPLE_COLUMN_COUNT = 200  # sufficient to recognize a row that is not data
_MIN_UNIFORM_STEPS = 7  # a data row may increase uniformly for fewer steps by chance
_MIN_CODE_ROWS = 3
_CODE_PATTERN = re.compile(r"[0-9/\\]|\.[a-z]")  # occurs in IDs and paths, and seldom in a column name
_NUMBER_PATTERN = r"([<>≤≥]=? ?)?[+-]?[.,]?[0-9][0-9.,' ]*([eE][+-]?[0-9]+)?"
_TOTAL_PATTERN = re.compile(
    r"((grand |sub-?)?totals?|sum|summe|gesamt|totale|totaal|mean|average|avg|median)"
    r"( ?\(.*| patients| cases)? ?:?$"
)
_STATISTIC_PATTERN = re.compile(r"(sd|std|stdev|min|max|count|n) ?:?$")
# A comment starts with #, and a metadata row of a GEO series matrix with !.
_COMMENT_PATTERN = re.compile(rf'(?i)"?(?!{"|".join(map(re.escape, SPREADSHEET_ERRORS))})[#!]')
_GEO_END_PATTERN = re.compile(r"!\w+_table_end")


@dataclass
class Grid:
    """The cells of a file, before its header is located.

    Attributes:
        cells: The cells, indexed by line number.
        ragged_widths: The field count of each line that has too few or too many fields.
        delimiter: The delimiter of a text file.
    """

    cells: pd.DataFrame
    ragged_widths: dict[int, int] = field(default_factory=dict)
    delimiter: str = ""


class _CellTypes:
    """The normalized text and the type of each cell of a few rows, as ``[rows, columns]`` arrays."""

    def __init__(self, cells: pd.DataFrame) -> None:
        text = casefold_text(normalize_text(cells.to_numpy(object).ravel()))
        self.text = text.to_numpy(object).reshape(cells.shape)
        self.is_filled = self.text != ""
        self.is_number = text.str.fullmatch(_NUMBER_PATTERN).to_numpy().reshape(cells.shape)
        self.is_word = ~self.is_number & ~text.isin(MISSING_NUMBER_TOKENS).to_numpy().reshape(cells.shape)
        self.filled_counts = self.is_filled.sum(axis=1)

    def find_unrepeated_cells(self, row: int) -> np.ndarray:
        """Return a mask of the cells of ``row`` that do not recur below it, except in copies of the row.

        Args:
            row: The zero-based index of a candidate header row.
        """
        is_equal = self.text[row + 1 :] == self.text[row]
        return self.is_filled[row] & ~is_equal[~is_equal.all(axis=1)].any(axis=0)


def extract_table(grid: Grid, name: str, has_header: bool | None, expected_keys: Collection[str]) -> Table:
    """Return the table in a grid, with a note on each kind of row that was skipped.

    Args:
        grid: The cells.
        name: The file's name, for messages.
        has_header: Whether there is a header. None infers it.
        expected_keys: Normalized column names that identify a row as the header.
    """
    cells = grid.cells
    is_blank = find_blank_rows(cells)
    filled_rows = np.flatnonzero(~is_blank)
    if len(filled_rows) == 0:
        raise InputError(f"{name} is empty.")
    comment_count = _count_comment_rows(grid, filled_rows, has_header, expected_keys)
    head_rows = filled_rows[comment_count:][:_HEAD_ROW_COUNT]
    head = _CellTypes(cells.iloc[head_rows])
    is_ragged = cells.index[head_rows].isin(list(grid.ragged_widths))
    header_row = None if has_header is False else _find_header_row(head, is_ragged, expected_keys)
    start_row = _find_first_data_row(head, is_ragged) if header_row is None else header_row
    has_header = has_header or header_row is not None
    start = int(head_rows[start_row])
    title_lines = cells.index[filled_rows[filled_rows < start]]
    body = cells.iloc[start + has_header :]
    footer_lines = _find_footer_lines(body, ~is_blank[start + has_header :], grid)
    body = _drop_lines(body, footer_lines)
    unit_lines = _find_unit_lines(body) if has_header else body.index[:0]
    heading_lines = cells.index[filled_rows[filled_rows <= start] if has_header else []].append(unit_lines)
    repeated_lines = _find_repeated_headings(
        body, _sample_columns(cells).loc[heading_lines[-_HEAD_ROW_COUNT:]]
    )
    body = _drop_lines(body, unit_lines.union(repeated_lines))
    _raise_for_ragged_lines(grid, body.index, name)
    column_names = [""] * cells.shape[1]
    if has_header:
        column_names = _read_column_names(grid, start, body, name)
        upper_row = start_row - 1
        if start_row and head.filled_counts[upper_row] > 1 and not is_ragged[upper_row]:
            # Of two header rows, the upper names the columns that the lower leaves blank.
            upper_names = normalize_text(cells.iloc[head_rows[upper_row]].tolist())
            column_names = [lower or upper for lower, upper in zip(column_names, upper_names, strict=True)]
        body, column_names = _drop_unused_columns(body, column_names)
    if len(body) == 0:
        raise InputError(f"{name} has no rows below its header.")
    notes = _describe_skipped_lines(
        {
            "above the table": title_lines,
            "units": unit_lines,
            "repeated headings": repeated_lines.difference(unit_lines),
            "totals or notes": footer_lines,
        }
    )
    return Table(body.set_axis(column_names, axis=1), name, has_header, grid.delimiter == ";", notes)


def extract_matrix(grid: Grid, name: str, has_header: bool | None) -> tuple[pd.DataFrame, list[str]]:
    """Return the cells of a grid whose samples are in columns, named by sample, and notes on skipped rows.

    Unlike in ``extract_table``, a row of words is a variable, and so is a row named Total.

    Args:
        grid: The cells.
        name: The file's name, for messages.
        has_header: False if there is no row of sample IDs.
    """
    is_blank = find_blank_rows(grid.cells)
    cells = grid.cells[~is_blank] if is_blank.any() else grid.cells
    if len(cells) < 2:
        raise InputError(f"{name} has no rows below its header.")
    first_cells = cells.iloc[:, 0].astype(TEXT_DTYPE).fillna("")
    start = min(len(list(takewhile(is_comment, first_cells))), len(cells) - 1)
    head = _CellTypes(_sample_columns(cells).iloc[start : start + _HEAD_ROW_COUNT])
    # The header may lack a name for the first column; a title is shorter still.
    title_count = int((head.filled_counts >= np.median(head.filled_counts) - 1).argmax())
    has_commented_header = (
        start > 0
        and title_count == 0
        and cells.index[start - 1] not in grid.ragged_widths
        and first_cells.iloc[start - 1].startswith("#")
        and head.is_number[0, 1:].all()
    )
    start += title_count - has_commented_header
    has_header = has_header is not False
    stop = len(cells) - bool(_GEO_END_PATTERN.match(first_cells.iloc[-1]))
    body = cells.iloc[start + has_header : stop]
    _raise_for_ragged_lines(grid, body.index, name)
    column_names = [""] * cells.shape[1]
    if has_header:
        column_names = normalize_text(cells.iloc[start].tolist()).tolist()
        is_short = grid.ragged_widths.get(cells.index[start]) == len(column_names) - 1
        if not is_short:
            _raise_for_ragged_lines(grid, cells.index[[start]], name)
        elif not find_blank_rows(body.iloc[:, -1:]).all():  # R writes no name above its row names
            column_names = ["", *column_names[:-1]]
        body, column_names = _drop_unused_columns(body, column_names)
    skipped_lines = {"above the table": cells.index[:start], "totals or notes": cells.index[stop:]}
    return body.set_axis(column_names, axis=1), _describe_skipped_lines(skipped_lines)


def find_blank_rows(cells: pd.DataFrame) -> np.ndarray:
    """Return a mask of the rows of ``cells`` in which every cell is null or white space.

    Args:
        cells: ``[rows, columns]`` raw cells.
    """
    blank_indices = np.arange(len(cells))
    for _, column in cells.items():
        candidates = column if len(blank_indices) == len(cells) else column.iloc[blank_indices]
        blank_indices = blank_indices[(candidates.astype(TEXT_DTYPE).fillna("").str.strip() == "").to_numpy()]
        if len(blank_indices) == 0:
            break
    return np.isin(np.arange(len(cells)), blank_indices)


def is_comment(text: object) -> bool:
    """Return whether ``text``, a line or its first cell, starts with a comment marker.

    Args:
        text: A line of a text file, or a cell of any type.
    """
    return _COMMENT_PATTERN.match(str(text)) is not None


def _sample_columns(cells: pd.DataFrame) -> pd.DataFrame:
    """Return the first columns. Call it before selecting rows, which pandas does column by column."""
    return cells.iloc[:, :_SAMPLE_COLUMN_COUNT]


def _drop_lines(body: pd.DataFrame, line_numbers: pd.Index) -> pd.DataFrame:
    return body.drop(line_numbers) if len(line_numbers) else body


def _drop_unused_columns(body: pd.DataFrame, column_names: list[str]) -> tuple[pd.DataFrame, list[str]]:
    """Drop the columns that have neither a name nor a value."""
    indices = [
        index for index, name in enumerate(column_names) if name or not find_blank_rows(body[[index]]).all()
    ]
    if len(indices) == len(column_names):
        return body, column_names
    return body[indices], [column_names[index] for index in indices]


def _describe_skipped_lines(lines_by_reason: dict[str, pd.Index]) -> list[str]:
    return [
        f"Skipped {format_rows(index)}: {reason}." for reason, index in lines_by_reason.items() if len(index)
    ]


def _raise_for_ragged_lines(grid: Grid, line_numbers: pd.Index, name: str) -> None:
    for line_number, width in grid.ragged_widths.items():
        if line_number in line_numbers:
            raise InputError(
                f"Line {line_number} of {name} has {width} cell(s) where other lines have "
                f"{grid.cells.shape[1]}. Check it for a missing or extra delimiter or quote."
            )


def _count_comment_rows(
    grid: Grid, filled_rows: np.ndarray, has_header: bool | None, expected_keys: Collection[str]
) -> int:
    """Count the leading comments. A row that starts with # may also be the header or hold an ID."""
    first_cells = grid.cells.iloc[:, 0].array
    count = len(list(takewhile(lambda row: is_comment(first_cells[row]), filled_rows)))
    if count == 0:
        return 0
    is_ragged = grid.cells.index[filled_rows].isin(list(grid.ragged_widths))
    if count < len(filled_rows) and has_header is not False:
        head = _CellTypes(grid.cells.iloc[filled_rows[count:][:_HEAD_ROW_COUNT]])
        header_row = _find_header_row(head, is_ragged[count:][:_HEAD_ROW_COUNT], expected_keys)
        last_comment = _CellTypes(grid.cells.iloc[filled_rows[[count - 1]]])
        # Below a header that starts with #, a row of units has fewer filled cells.
        if header_row is not None and (
            is_ragged[count - 1] or head.filled_counts[header_row] >= last_comment.filled_counts[0]
        ):
            return count
    return int(np.append(is_ragged[: min(count, len(filled_rows) - 1)], False).argmin())


def _find_header_row(head: _CellTypes, is_ragged: np.ndarray, expected_keys: Collection[str]) -> int | None:
    """Return the index of the most complete row of names above the first data row."""
    lower_half = slice(len(head.text) // 2, None)
    word_counts = head.is_word[lower_half].sum(axis=0)
    is_numeric_column = head.is_number[lower_half].sum(axis=0) >= np.maximum(word_counts, 1)
    candidates = []
    for row in np.flatnonzero(head.filled_counts > head.filled_counts.max() / 2).tolist():
        if _is_header(head, row, is_numeric_column, expected_keys):
            candidates.append(row)
        elif candidates or not (is_ragged[row] or head.text[row, 0].endswith(":")):
            break
    if not candidates:
        return None

    def score_candidate(row: int) -> tuple[int, ...]:
        expected_count = len(set(normalize_names(head.text[row])).intersection(expected_keys))
        return not is_ragged[row], head.filled_counts[row], expected_count

    row = max(candidates, key=score_candidate)
    # A heading that spans several columns leaves blank cells, which the next row names.
    has_second_row = (
        row + 2 < len(is_ragged)
        and (head.is_word[row + 1] & ~head.is_filled[row])[1:].any()
        and is_numeric_column.any()
        and _is_header(head, row + 1, is_numeric_column, [])
    )
    return row + int(has_second_row)


def _is_header(
    head: _CellTypes, row: int, is_numeric_column: np.ndarray, expected_keys: Collection[str]
) -> bool:
    is_unrepeated = head.find_unrepeated_cells(row)
    keys = normalize_names(head.text[row, is_unrepeated & head.is_word[row]])
    if not set(keys).isdisjoint(expected_keys):
        return True
    if not is_numeric_column.any():
        has_file_name = pd.Series(keys, dtype=TEXT_DTYPE).str.contains(r"\.[a-z]{2,4}$").any()
        are_names = (is_unrepeated == head.is_filled[row]).all() or _has_name_above_codes(head, row)
        return not has_file_name and bool(are_names)
    if head.is_word[row, is_numeric_column].sum() >= max(head.is_number[row, is_numeric_column].sum(), 1):
        return True
    return row == 0 and _has_numeric_header(head)


def _has_name_above_codes(head: _CellTypes, row: int) -> bool:
    """Detect a word above distinct IDs or paths. Another name in its row may then equal a value below it."""
    body = head.text[row + 1 :]
    return len(body) >= _MIN_CODE_ROWS and any(
        not _CODE_PATTERN.search(head.text[row, column])
        and all(map(_CODE_PATTERN.search, body[:, column]))
        and len(set(body[:, column])) > len(body) / 4
        for column in np.flatnonzero(head.is_word[row])
    )


def _has_numeric_header(head: _CellTypes) -> bool:
    """Detect names such as 0, 1, 2 or wavelengths: only the first row has a uniform step."""
    numeric_cells = head.text[:2, head.is_number[0]]
    step_count = numeric_cells.shape[1] - 1
    if step_count < 3 or (step_count < _MIN_UNIFORM_STEPS and numeric_cells[0, 0] != "0"):
        return False
    row_steps = [np.diff(pd.to_numeric(row, errors="coerce")) for row in numeric_cells]
    is_uniform = [steps[0] != 0 and np.allclose(steps, steps[0], rtol=0.05) for steps in row_steps]
    return bool(is_uniform[0] and not any(is_uniform[1:]))


def _find_first_data_row(head: _CellTypes, is_ragged: np.ndarray) -> int:
    # Without a header, a title is a row of words that does not span the table.
    is_short = is_ragged | (head.filled_counts * 3 <= head.filled_counts.max())
    is_title = is_short & head.is_word.any(axis=1) & ~head.is_number.any(axis=1)
    return int(is_title.argmin())


def _find_unit_lines(body: pd.DataFrame) -> pd.Index:
    """Find the rows directly below the header that have only unrepeated words, also in numeric columns."""
    head = _CellTypes(_sample_columns(body).iloc[:_HEAD_ROW_COUNT])
    row = 0
    while row < min(_MAX_UNIT_ROWS, len(head.text) - 1) and not head.is_number[row].any():
        is_numeric_column = head.is_number[row + 1 :].sum(axis=0) > head.is_word[row + 1 :].sum(axis=0)
        has_repeated_word = (head.is_word[row] & ~head.find_unrepeated_cells(row)).any()
        if has_repeated_word or not (head.is_word[row] & is_numeric_column).any():
            break
        row += 1
    return body.index[:row]


def _find_repeated_headings(body: pd.DataFrame, headings: pd.DataFrame) -> pd.Index:
    """Find the rows that repeat a title, the header or the units, as in concatenated exports."""
    body = _sample_columns(body)
    heading_types = _CellTypes(headings)
    is_repeat = np.zeros(len(body), bool)
    for text, is_word in zip(heading_types.text, heading_types.is_word, strict=True):
        if is_word.any():
            column = int(is_word.argmax())
            first_word = re.escape(text[column].split()[0])
            rows = np.flatnonzero(
                body.iloc[:, column].astype(TEXT_DTYPE).str.contains(first_word, case=False)
            )
            if len(rows):
                is_repeat[rows] |= (_CellTypes(body.iloc[rows]).text == text).all(axis=1)
    return body.index[is_repeat]


def _find_footer_lines(body: pd.DataFrame, is_filled: np.ndarray, grid: Grid) -> pd.Index:
    """Find the trailing rows, from one that starts with a word such as Total or is a single cell of prose."""
    tail_cells = _sample_columns(body).iloc[np.flatnonzero(is_filled)[1:][-_TAIL_ROW_COUNT:]]
    tail = _CellTypes(tail_cells)
    start = len(tail_cells)
    for row in reversed(range(len(tail_cells))):
        line_number = tail_cells.index[row]
        column = int(tail.is_filled[row].argmax())
        text = tail.text[row, column]
        is_single_cell = grid.ragged_widths.get(line_number) == 1 and tail.is_word[row, 0]
        is_note = (is_single_cell and not re.fullmatch(r"[\w-]+", text)) or _GEO_END_PATTERN.match(text)
        if is_note or (
            _TOTAL_PATTERN.match(text) and not _is_categorical(body.loc[:line_number, column][:-1])
        ):
            start = row
        elif not _STATISTIC_PATTERN.match(text):  # without a total above it, "Max" may be a patient
            break
    return tail_cells.index[start:]


def _is_categorical(cells: pd.Series) -> bool:
    # In a categorical column, "total" may be a type of surgery and "average" a grade.
    head = _CellTypes(cells.iloc[:_HEAD_ROW_COUNT].to_frame())
    if _TOTAL_PATTERN.match(head.text[0, 0]):
        return True
    words = [
        word
        for word in head.text[head.is_word]
        if not (re.search("[0-9]", word) or _TOTAL_PATTERN.match(word))
    ]
    return len(words) > head.is_filled.sum() / 2 and len(set(words)) <= max(5, len(words) / 2)


def _read_column_names(grid: Grid, header_index: int, body: pd.DataFrame, name: str) -> list[str]:
    column_names = normalize_text(grid.cells.iloc[header_index].tolist()).tolist()
    if grid.ragged_widths.get(grid.cells.index[header_index]) == len(column_names) - 1:
        if find_blank_rows(body.iloc[:, -1:]).all():  # only the data lines end in a delimiter
            return column_names
        row_names = pd.to_numeric(normalize_text(body[0]), errors="coerce")
        if (row_names == np.arange(1, len(body) + 1)).all():  # R writes no name above its row names
            return ["", *column_names[:-1]]
    _raise_for_ragged_lines(grid, grid.cells.index[[header_index]], name)
    return column_names
