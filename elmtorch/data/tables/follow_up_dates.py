"""Follow-up times from two columns: the dates on which follow-up started and ended."""

from copy import copy

import numpy as np
import pandas as pd

from elmtorch.data.diagnostics import raise_for_questions
from elmtorch.data.tables.date_parsing import FIELD_ORDERS
from elmtorch.data.tables.dates import infer_date_format, parse_dates
from elmtorch.data.tables.declarations import Declarations
from elmtorch.data.tables.missing_values import mask_missing
from elmtorch.data.tables.numbers import parse_numbers
from elmtorch.data.tables.table import Table, format_rows
from elmtorch.utils.errors import InputError, format_setting

_INFERABLE_FORMATS = (*FIELD_ORDERS, "excel", "number")  # any other was stated, and applies to new data too


def convert_follow_up_dates(table: Table, declarations: Declarations, date_format: str | None) -> Table:
    """Replace the end dates by the days since the start, if the time column is declared with a ``start``.

    Args:
        table: The table, which is not modified. A row that lacks either date gets no time.
        declarations: The declared entries. The start column is excluded, unless it has another role.
        date_format: The ``date_format`` setting. By default each column's format is inferred.
    """
    end_name = declarations.get_column("time")
    if end_name is None:
        return table
    if not declarations.entries[end_name].get("start"):
        _raise_for_dates(table.frame[end_name])
        return table
    start_name = table.find_column(declarations.entries[end_name]["start"], "time")
    columns = [
        mask_missing(table.frame[name], declarations.get_missing(name)) for name in (start_name, end_name)
    ]
    start_format, end_format = _infer_formats(
        columns, date_format, declarations.entries[end_name].get("date_format")
    )
    starts = parse_dates(columns[0], start_format)
    ends = parse_dates(columns[1], end_format)
    if starts.dtype.kind != ends.dtype.kind:
        raise InputError(
            f"{format_setting('time')} names {start_name!r} and {end_name!r}, of which one holds dates and "
            f"the "
            "other numbers. Give the start date and the end date, or one column of durations."
        )
    durations = (ends - starts) / np.timedelta64(1, "D") if starts.dtype.kind == "M" else ends - starts
    if (is_reversed := durations < 0).any():
        raise InputError(
            f"{end_name!r} is before {start_name!r} in {format_rows(table.frame.index[is_reversed])}. Give "
            f"{format_setting('time')} as START,END, and correct or exclude any row whose dates are reversed."
        )
    declarations.declare(end_name, start=start_name, date_format=end_format)
    declarations.kept_columns.add(end_name)  # a computed duration of 999 is not a missing-value code
    if declarations.get_role(start_name) is None:
        declarations.declare(start_name, role="excluded", reason="follow_up_start")
    converted = copy(table)
    converted.frame = table.frame.assign(**{end_name: durations})
    return converted


def _raise_for_dates(cells: pd.Series) -> None:
    inference = infer_date_format(cells)
    if inference is not None and inference.format != "time" and not parse_numbers(cells).is_numeric:
        raise InputError(
            f"The time column {cells.name!r} holds dates. Name the date on which follow-up started too, as "
            f"in "
            f"{format_setting('time', f'START,{cells.name}')}."
        )


def _infer_formats(
    columns: list[pd.Series], stated_format: str | None, stored_format: str | None
) -> list[str]:
    """Infer each column's format. One that fits several takes the other column's, or else the stored one."""
    if stated_format is None and stored_format not in _INFERABLE_FORMATS:
        stated_format = stored_format
    inferences = [infer_date_format(cells, is_declared=True, date_format=stated_format) for cells in columns]
    known_formats = [inference.format for inference in inferences if inference and not inference.question]
    formats = []
    questions = []
    for inference in inferences:
        assert inference is not None
        resolutions = inference.question.resolutions if inference.question else []
        candidates = [resolution.settings.get("date_format") for resolution in resolutions]
        matches = [known for known in (*known_formats, stored_format) if known and known in candidates]
        formats.append(matches[0] if matches else inference.format)
        if inference.question and not matches:
            questions.append(inference.question)
    raise_for_questions(questions)
    # Spreadsheet serials are recognized only within a range, which just one of the columns may fit.
    return ["number", "number"] if set(formats) == {"number", "excel"} else formats
