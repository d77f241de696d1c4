"""Write CSV files in which no text is interpreted as a spreadsheet formula."""

import csv
import io
import math
import re
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path
from typing import TextIO

from elmtorch.utils.filesystem import atomic_write

FORMULA_PREFIX = re.compile(r"\s*[=+\-@]|[\t\r]")
SIGNED_LITERAL = re.compile(r"[+-]+|[+-](\d+\.?\d*|\.\d+)([eE][+-]?\d+)?%?")  # labels such as -1, + and --


def write_csv(path: str | Path, header: Sequence[object], rows: Iterable[Iterable[object]]) -> None:
    """Write a UTF-8 CSV file atomically.

    Args:
        path: The file to create or replace.
        header: The column names.
        rows: The cells of each row, which are escaped as in ``write_csv_stream``.
    """
    with atomic_write(path) as file:
        stream = io.TextIOWrapper(file, encoding="utf-8", errors="backslashreplace", newline="")
        try:
            write_csv_stream(stream, header, rows)
        finally:
            stream.detach()  # flushes, and leaves the file open for atomic_write


def write_csv_stream(stream: TextIO, header: Sequence[object], rows: Iterable[Iterable[object]]) -> None:
    """Write CSV to an open text stream.

    Args:
        stream: The destination.
        header: The column names.
        rows: The cells of each row. None and NaN are empty; text that starts a formula gets an apostrophe.
    """
    csv.writer(stream).writerows(map(_escape_cell, row) for row in chain([header], rows))


def _escape_cell(value: object) -> object:
    if isinstance(value, str):
        is_formula = FORMULA_PREFIX.match(value) and not SIGNED_LITERAL.fullmatch(value)
        return f"'{value}" if is_formula else value
    return None if isinstance(value, float) and math.isnan(value) else value
