"""Conversion of DataFrames and arrays to tables."""

from typing import Any

import pandas as pd

from elmtorch.data.tables.table import Table


def read_dataframe(frame: pd.DataFrame, name: str = "the table") -> Table:
    """Convert a DataFrame to a table. Each named index level becomes a column.

    Args:
        frame: The rows.
        name: The table's name in messages.
    """
    named_levels = [level for level in frame.index.names if level is not None and level not in frame.columns]
    if named_levels:
        frame = frame.reset_index(named_levels)
    return Table(frame.set_axis(frame.index.to_flat_index().rename(None)), name)


def read_array(array: Any) -> Table:
    """Convert a two-dimensional ``array`` to a table without a header.

    Args:
        array: ``[rows, columns]`` values, as a NumPy array, a tensor or nested lists.
    """
    frame = pd.DataFrame(array)
    return Table(frame.set_axis([""] * frame.shape[1], axis=1), "the array", has_header=False)
