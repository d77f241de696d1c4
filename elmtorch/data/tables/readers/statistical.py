"""Reader of SPSS, Stata and SAS files. Cells keep their codes; value labels are returned separately."""

import re
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype

from elmtorch.data.tables.date_parsing import SECONDS_PER_DAY, convert_offsets
from elmtorch.data.tables.table import Table, format_rows
from elmtorch.data.text import TEXT_DTYPE, normalize_text
from elmtorch.utils.errors import InputError, format_setting

STATISTICAL_FORMATS = {
    ".sav": "sav",
    ".zsav": "sav",
    ".por": "por",
    ".dta": "dta",
    ".sas7bdat": "sas7bdat",
    ".xpt": "xport",
}
_MEAN_YEAR_SECONDS = 365.2425 * SECONDS_PER_DAY
# Each entry has a pattern of display formats, without the width, then the epoch and the unit in seconds.
_SPSS_DATE_FORMATS = [(r"[AEJS]?DATE|DATETIME|YMDHMS|QYR|MOYR|WKYR", "1582-10-14", 1.0)]
_STATA_DATE_FORMATS = [
    (r"%-?t?d.*", "1960-01-01", SECONDS_PER_DAY),
    (r"%-?t[cC].*", "1960-01-01", 0.001),
    # The epoch is inside the first period, so that a mean period length never crosses a boundary.
    (r"%-?tw.*", "1960-01-04", _MEAN_YEAR_SECONDS / 52),
    (r"%-?tm.*", "1960-01-15", _MEAN_YEAR_SECONDS / 12),
    (r"%-?tq.*", "1960-01-15", _MEAN_YEAR_SECONDS / 4),
    (r"%-?th.*", "1960-01-15", _MEAN_YEAR_SECONDS / 2),
]
_SAS_DATE_FORMATS = [
    (
        r"DATETIME|DATEAMPM|MDYAMPM|DT[A-Z]+|NLDATM[A-Z]*|EURDFDT|(?:[BE]|IS)8601(?:D[NTXZ]|LX)",
        "1960-01-01",
        1.0,
    ),
    (
        r"DATE|(?:DDMMYY|MMDDYY|YYMMDD|MMYY|YYMM|YYQR?)[BCDNPS]?|MONYY|YYMON|YEAR|JULIAN|WEEKDAT[EX]"
        r"|WORDDAT[EX]|NLDATE[A-Z]*|EURDF[A-Z]+|(?:[BE]|IS)8601DA",
        "1960-01-01",
        SECONDS_PER_DAY,
    ),
]
_DATE_FORMATS = {
    "sav": _SPSS_DATE_FORMATS,
    "por": _SPSS_DATE_FORMATS,
    "dta": _STATA_DATE_FORMATS,
    "sas7bdat": _SAS_DATE_FORMATS,
    "xport": _SAS_DATE_FORMATS,
}
_TIME_OF_DAY_FORMATS = r"TIME|TIMEAMPM|TOD|HHMM|(?:[BE]|IS)8601TM"
_FORMAT_WIDTH = r"[0-9.]*"


def read_statistical(content: bytes, path: Path, encoding: str | None) -> Table:
    """Read a file, converting dates and replacing declared missing values with NaN.

    Args:
        content: The file's bytes.
        path: Its path. The suffix gives the format, and a SAS catalog is looked for in the same directory.
        encoding: The encoding of its text, overriding the one that the file declares.
    """
    import pyreadstat

    file_type = STATISTICAL_FORMATS[path.suffix.lower()]
    options: dict[str, Any] = {} if encoding is None or file_type == "por" else {"encoding": encoding}
    try:
        # pyreadstat's own conversion raises on a date beyond year 9999, and lacks many formats.
        read_file = getattr(pyreadstat, f"read_{file_type}")
        frame, metadata = read_file(BytesIO(content), disable_datetime_conversion=True, **options)
        labels_by_column = metadata.variable_value_labels
        if file_type == "sas7bdat" and (catalog_path := _find_sas_catalog(path)):
            label_sets = pyreadstat.read_sas7bcat(catalog_path, **options)[1].value_labels
            labels_by_column = {
                column: label_sets.get(set_name, {})
                for column, set_name in metadata.variable_to_label.items()
            }
    except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError, UnicodeError) as error:
        raise InputError(
            f"{path.name} cannot be read: {error}. For a text error, set {format_setting('encoding')}."
        ) from None
    table = Table(frame.set_axis(pd.RangeIndex(1, len(frame) + 1, name="row")), path.name)
    for stored_name, column in zip(frame.columns, table.frame.columns, strict=True):
        display_format = metadata.original_variable_types.get(stored_name) or ""
        if _convert_temporal_column(table, column, display_format, file_type):
            continue
        if labels := _normalize_labels(labels_by_column.get(stored_name, {}), table.frame[column]):
            table.value_labels[column] = labels
    return table


def _find_sas_catalog(path: Path) -> Path | None:
    candidates = [path.with_suffix(".sas7bcat"), path.with_name("formats.sas7bcat")]
    return next(filter(Path.exists, candidates), None)


def _normalize_labels(labels: dict[Any, str], cells: pd.Series) -> dict[str, str]:
    """Key the labels by the code's text. Letter codes of a numeric column are declared missing values."""
    if not labels:
        return {}
    if is_numeric_dtype(cells.dtype):
        labels = {code: label for code, label in labels.items() if not isinstance(code, str)}
    pairs = zip(normalize_text(labels), normalize_text(labels.values()), strict=True)
    return {code: label for code, label in pairs if code}


def _convert_temporal_column(table: Table, column: str, display_format: str, file_type: str) -> bool:
    """Convert a column in place if it is displayed as a date or a time of day; return whether it is."""
    if re.fullmatch(f"(?i:{_TIME_OF_DAY_FORMATS}){_FORMAT_WIDTH}", display_format):
        seconds = pd.to_numeric(table.frame[column], errors="coerce")
        table.frame[column] = seconds.map(_format_time, na_action="ignore").astype(TEXT_DTYPE)
        return True
    for pattern, epoch, unit_seconds in _DATE_FORMATS[file_type]:
        if re.fullmatch(f"(?i:{pattern}){_FORMAT_WIDTH}", display_format):
            offsets = pd.to_numeric(table.frame[column], errors="coerce").to_numpy(np.float64)
            dates = convert_offsets(offsets, epoch, unit_seconds)
            table.frame[column] = dates
            if (is_out_of_range := np.isnat(dates) & ~np.isnan(offsets)).any():
                table.notes.append(
                    f"Column {column!r} has placeholder or out-of-range dates, read as missing, in "
                    f"{format_rows(table.frame.index[is_out_of_range])}."
                )
            return True
    return False


def _format_time(seconds: float) -> str:
    return f"{seconds // 3600:02.0f}:{seconds // 60 % 60:02.0f}:{seconds % 60 // 1:02.0f}"
