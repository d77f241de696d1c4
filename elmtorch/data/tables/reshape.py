"""The options that change a table's rows and columns before inference: transpose, join and filter."""

from pathlib import Path

from elmtorch.data.source import Source
from elmtorch.data.tables.filtering import filter_rows
from elmtorch.data.tables.joining import join_tables
from elmtorch.data.tables.readers import read_table
from elmtorch.data.tables.table import Table
from elmtorch.data.tables.transposition import transpose_table
from elmtorch.dictionary import FileFormat
from elmtorch.utils.errors import InputError, format_setting

__all__ = ["apply_table_options", "filter_rows", "join_tables", "transpose_table"]


def apply_table_options(table: Table, source: Source) -> Table:
    """Transpose, join and filter, in that order, so that a condition may name a joined column.

    Args:
        table: A table from any reader. One that ``read_table`` has transposed is not transposed again.
        source: The settings. With none of the three options, ``table`` is returned unchanged.
    """
    if source.transpose and not table.file_format.transpose:
        table = transpose_table(table)
    if source.join is not None:
        path = Path(source.join).expanduser()
        if not path.is_file():
            raise InputError(f"{format_setting('join', str(source.join))}: there is no such file.")
        expected_names = [*table.frame.columns, *(str(name) for name in (source.target, source.time) if name)]
        table = join_tables(table, read_table(path, FileFormat(), None, expected_names), source.join_key)
    elif source.join_key:
        raise InputError(f"{format_setting('join_key')} is set, but {format_setting('join')} is not.")
    return filter_rows(table, source.filter, source) if source.filter else table
