"""Readers that convert a file or an in-memory object to a ``Table`` of uninterpreted cells."""

from elmtorch.data.tables.readers.files import is_table_path, read_table
from elmtorch.data.tables.readers.memory import read_array, read_dataframe

__all__ = ["is_table_path", "read_array", "read_dataframe", "read_table"]
