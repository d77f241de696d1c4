"""Reader of delimited text: CSV, TSV and space-separated files."""

import csv
import re
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from itertools import dropwhile, islice

import pandas as pd
import pyarrow as pa
import pyarrow.csv

from elmtorch.data.tables.layout import Grid, is_comment
from elmtorch.data.tables.table import validate_column_count
from elmtorch.data.text import TEXT_DTYPE
from elmtorch.utils.errors import InputError

_SAMPLE_LINE_COUNT = 100
_DELIMITERS = "\t;|,"  # in order of preference: a comma may also be a decimal mark
_MAX_BLOCK_BYTES = 2**28


def read_delimited(text: str, name: str) -> Grid:
    """Split text into cells, at the delimiter that gives the most lines of equal width.

    Args:
        text: The file's content, with line feeds as line ends.
        name: The file's name, for messages.
    """
    sample = _sample_lines(text, skip_comments=True) or _sample_lines(text, skip_comments=False)
    if not sample:
        raise InputError(f"{name} is empty.")
    delimiter, width = _infer_dialect(sample)
    validate_column_count(width, name)
    if delimiter == " ":
        text = "\n".join(" ".join(line.split()) for line in text.split("\n"))
    return _split_lines(text, name, delimiter, width)


def _sample_lines(text: str, skip_comments: bool) -> list[str]:
    lines = (match[0] for match in re.finditer(".+", text) if not match[0].isspace())
    return list(islice(dropwhile(_is_prose_comment, lines) if skip_comments else lines, _SAMPLE_LINE_COUNT))


def _is_prose_comment(line: str) -> bool:
    # A line that starts with an ID such as #12 is a row.
    return is_comment(line) and not line[1:2].isdecimal()


def _infer_dialect(sample: list[str]) -> tuple[str, int]:
    """Return the delimiter and the number of columns."""
    modes = {delimiter: _find_modal_width(sample, delimiter) for delimiter in _DELIMITERS}
    best_delimiter = max(modes, key=lambda delimiter: modes[delimiter][0])
    fraction, width = modes[best_delimiter]
    space_fraction, space_width = _find_modal_width([" ".join(line.split()) for line in sample], " ")
    if space_fraction > 0.5 and space_fraction >= fraction:
        body = "\n".join(sample[1:] or sample)
        has_decimal_commas = best_delimiter == "," and not re.search(r"\D,|,\D", body)
        if fraction < 0.5 or (has_decimal_commas and space_width >= width):
            return " ", space_width
    return best_delimiter, width


def _find_modal_width(lines: list[str], delimiter: str) -> tuple[float, int]:
    """Return the fraction of rows that have the most frequent width above 1, and that width."""
    try:
        width_counts = Counter(map(len, csv.reader(lines, delimiter=delimiter, skipinitialspace=True)))
    except csv.Error:  # a field exceeds the size limit, so this is not the delimiter
        return 0, 1
    row_count = width_counts.total()
    return max(
        ((count / row_count, width) for width, count in width_counts.items() if width > 1), default=(0, 1)
    )


def _split_line(line: str, delimiter: str) -> list[str]:
    if '"' not in line:
        return line.split(delimiter)
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    except csv.Error:  # an unclosed quote
        return [line]


def _split_lines(text: str, name: str, delimiter: str, width: int) -> Grid:
    """Parse the lines that have ``width`` fields with Arrow, and the others one by one."""
    irregular_lines: dict[int, str] = {}

    def record_irregular_line(row: pyarrow.csv.InvalidRow) -> str:
        irregular_lines[row.number] = row.text
        return "skip"

    text = text if text.endswith("\n") else text + "\n"
    content = text.encode()
    line_count = text.count("\n")
    with suppress(pa.ArrowInvalid):  # the threaded parser is faster, but reports no line numbers
        cells = _parse_with_arrow(content, delimiter, width)
        if len(cells) == line_count:
            return Grid(cells.set_axis(pd.RangeIndex(1, line_count + 1, name="line")), delimiter=delimiter)
    # Arrow does not count empty lines, but passes a line of one space to the handler.
    content = re.sub(rb"(?m)^\n", b" \n", content)
    try:
        cells = _parse_with_arrow(content, delimiter, width, record_irregular_line)
    except pa.ArrowInvalid as error:
        raise InputError(f"{name} cannot be split into cells: {str(error)[:200]}") from None
    row_count = len(cells) + len(irregular_lines)
    irregular_index = pd.Index(list(irregular_lines), dtype=int)
    cells.index = pd.RangeIndex(1, row_count + 1).difference(irregular_index).rename("line")
    grid = Grid(cells, delimiter=delimiter)
    rows = {number: _split_line(line, delimiter) for number, line in irregular_lines.items() if line.strip()}
    _insert_irregular_rows(grid, rows)
    if row_count < line_count:
        _raise_for_unclosed_quote(grid, name)
    return grid


def _parse_with_arrow(
    content: bytes, delimiter: str, width: int, invalid_row_handler: Callable | None = None
) -> pd.DataFrame:
    column_names = [str(index) for index in range(width)]
    read_options = pyarrow.csv.ReadOptions(column_names=column_names)
    if invalid_row_handler:
        read_options.use_threads = False
        read_options.block_size = min(len(content), _MAX_BLOCK_BYTES) + 1
    arrow_table = pyarrow.csv.read_csv(
        pa.BufferReader(content),
        read_options,
        pyarrow.csv.ParseOptions(
            delimiter=delimiter,
            newlines_in_values=b'"' in content,  # it costs an additional, serial pass over the content
            invalid_row_handler=invalid_row_handler,
        ),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(column_names, pa.large_string())),
    )
    return arrow_table.to_pandas(types_mapper=lambda _: TEXT_DTYPE).set_axis(range(width), axis=1)


def _insert_irregular_rows(grid: Grid, rows: dict[int, list[str]]) -> None:
    """Pad or truncate rows to the grid's width, and record those that lack fields or have extra values."""
    if not rows:
        return
    width = grid.cells.shape[1]
    for line_number, row in rows.items():
        if any(map(str.strip, row)) and (len(row) < width or any(map(str.strip, row[width:]))):
            grid.ragged_widths[line_number] = len(row)
    padded_rows = [(row + [""] * width)[:width] for row in rows.values()]
    padded_cells = pd.DataFrame(padded_rows, index=pd.Index(list(rows), name="line"), dtype=TEXT_DTYPE)
    grid.cells = pd.concat([grid.cells, padded_cells]).sort_index()


def _raise_for_unclosed_quote(grid: Grid, name: str) -> None:
    # An unclosed quote merges the following lines into one cell, which then contains whole rows.
    delimiter_count = grid.cells.shape[1] - 1
    for _, cells in grid.cells.items():
        for line_number, text in cells[cells.str.contains("\n", regex=False)].items():
            if any(line.count(grid.delimiter) >= delimiter_count for line in text.split("\n")[1:]):
                raise InputError(
                    f"A quote opens in line {line_number} of {name} and is not closed on that line."
                )
