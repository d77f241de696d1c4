"""Parsing of dates in a given format.

A format is a field order such as "DMY", an epoch such as "excel", "number", "time" or a strptime pattern.
A field order covers any separators, month names, two-digit years and an optional time with a zone.
"""

import re
import unicodedata
from datetime import date
from enum import Enum
from functools import lru_cache

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from elmtorch.data.text import MISSING_NUMBER_TOKENS, TEXT_DTYPE, casefold_text, normalize_text
from elmtorch.utils.errors import InputError, format_setting

SECONDS_PER_DAY = 86_400
FIELD_ORDERS = ("YMD", "DMY", "MDY", "YM", "MY")
# The date of offset 0, and the unit in seconds.
EPOCHS = {
    "excel": ("1899-12-30", SECONDS_PER_DAY),
    "sas": ("1960-01-01", SECONDS_PER_DAY),
    "unix": ("1970-01-01", 1),
}
MIN_YEAR = 1850  # databases fill empty dates with years 0001, 1582 or 1753
MAX_YEAR = 2098  # and open-ended ones with 2099, 2999 or 9999
# All nines, 2099-12-31 as a spreadsheet serial, and 9999-12-31 as a spreadsheet and a SAS serial.
SENTINEL_NUMBERS = [*(10**digit_count - 1 for digit_count in range(4, 9)), 73_050, 2_958_465, 2_936_549]
_CACHE_SIZE = 2**16
_SENTINEL_DATES = {date(1899, 12, 30), date(1899, 12, 31), date(1900, 1, 1)}  # spreadsheet serials 0 and 1
MISSING_DATE_TOKENS = frozenset([*MISSING_NUMBER_TOKENS, "."])
# English, German, French, Spanish, Italian, Portuguese and Dutch, without accents.
_MONTH_NAMES = [
    "january januar janner janvier enero gennaio janeiro januari",
    "february februar fevrier febrero febbraio fevereiro februari",
    "march marz mrz maerz mars marzo marco maart mrt",
    "april avril abril aprile",
    "may mai mayo maggio maio mei",
    "june juni juin junio giugno junho",
    "july juli juillet julio luglio julho",
    "august aout agosto augustus",
    "september septembre septiembre settembre setembro",
    "october oktober octobre octubre ottobre outubro",
    "november novembre noviembre novembro",
    "december dezember decembre diciembre dicembre dezembro",
]
_MONTH_BY_PREFIX = {
    name[:length]: month
    for month, names in enumerate(_MONTH_NAMES, 1)
    for name in names.split()
    for length in range(3, len(name) + 1)
}
_FILLER_WORD = re.compile(r"(mon|tue|wed|thu|fri|sat|sun)[a-z]*|st|nd|rd|th|er|of|at|de|[年月日]")
_TIME_PATTERN = (
    r"(?:^|t|[ :,_]+)(?P<hours>[0-9]{1,2})[:h](?P<minutes>[0-9]{2})(?::(?P<seconds>[0-9]{2}(?:[.,][0-9]+)?))?"
    r" ?(?:(?P<meridiem>[ap])\.?m\b\.?)? ?(?:z|utc|gmt|[a-z]{1,2}[sde]t)?"
    r" ?(?:(?P<sign>[+-])(?P<zone_hours>[0-9]{2}):?(?P<zone_minutes>[0-9]{2})?)?"
)
_COMPACT_DATETIME_PATTERN = r"^([0-9]{8})[t _]?([0-9]{2})([0-9]{2})([0-9]{2})?(z|[+-][0-9:]+)?$"


class Sentinel(Enum):
    """The result of parsing a value that stands for no date, as distinct from an invalid value."""

    NO_DATE = "no date"


def parse_dates(cells: pd.Series, format: str) -> np.ndarray:
    """Parse a column as ``datetime64[us]``, in UTC where cells have a zone; "number" gives float64.

    A cell that is missing, a sentinel or not in the format becomes NaT, or NaN.

    Args:
        cells: The column.
        format: The result of ``infer_date_format``, or a value of ``Source.date_format``.
    """
    format = normalize_date_format(format)
    if cells.dtype.kind == "M":
        return mask_sentinels(to_naive_dates(cells))
    if cells.dtype.kind == "m":
        return (cells / pd.Timedelta(days=1)).to_numpy()
    codes, values = factorize_cells(cells)
    return parse_values(values, format)[0][codes]


def normalize_date_format(date_format: str) -> str:
    """Return the canonical spelling of ``date_format``, such as "DMY" for "dd/mm/yyyy".

    Args:
        date_format: The ``date_format`` setting, as the user wrote it.
    """
    if "%" in date_format:
        return date_format
    if date_format.lower() in (*EPOCHS, "number", "time"):
        return date_format.lower()
    order = "".join(dict.fromkeys(re.findall("[A-Z]", date_format.upper().replace("MON", "M"))))
    if order not in FIELD_ORDERS:
        raise InputError(
            f"{format_setting('date_format')} must be one of {', '.join([*FIELD_ORDERS, *EPOCHS, 'number'])} "
            f"or a strptime pattern such as %Y-%j; got {date_format!r}."
        )
    return order


def convert_offsets(offsets: np.ndarray, epoch: str, unit_seconds: float) -> np.ndarray:
    """Convert offsets from an epoch to ``datetime64[us]``. Out-of-range and sentinel dates become NaT.

    Args:
        offsets: Floats, with NaN for missing.
        epoch: The ISO date of offset 0.
        unit_seconds: The length of one unit.
    """
    max_offset = 10_000 * 366 * SECONDS_PER_DAY / unit_seconds  # prevents overflow
    milliseconds = np.where(np.abs(offsets) < max_offset, offsets, np.nan) * unit_seconds * 1000
    return mask_sentinels(np.datetime64(epoch, "us") + np.rint(milliseconds).astype("timedelta64[ms]"))


def to_naive_dates(cells: pd.Series) -> np.ndarray:
    """Convert ``cells`` of a datetime dtype to ``datetime64[us]``, in UTC if they have a zone.

    Args:
        cells: ``[rows]`` cells of one column.
    """
    return (cells if cells.dt.tz is None else cells.dt.tz_convert(None)).to_numpy("datetime64[us]")


def mask_sentinels(dates: np.ndarray) -> np.ndarray:
    """Return ``dates`` with NaT in place of the sentinels and the years out of range.

    Args:
        dates: ``[rows]`` values of dtype ``datetime64``.
    """
    days = dates.astype("datetime64[D]")
    is_in_range = (days >= np.datetime64(f"{MIN_YEAR}")) & (days < np.datetime64(f"{MAX_YEAR + 1}"))
    is_real = is_in_range & ~np.isin(days, np.array(list(_SENTINEL_DATES), "datetime64[D]"))
    return np.where(is_real, dates, np.datetime64("NaT", "us"))


def factorize_cells(cells: pd.Series) -> tuple[np.ndarray, pd.Series]:
    """Return each cell's index among the distinct values, and their text, which is empty for missing.

    Args:
        cells: ``[rows]`` cells of one column.
    """
    codes, distinct = pd.factorize(
        cells.astype(TEXT_DTYPE) if cells.dtype == object else cells, use_na_sentinel=False
    )
    values = normalize_text(pd.Series(distinct))
    return codes, values.mask(casefold_text(values).isin(MISSING_DATE_TOKENS), "")


@lru_cache(_CACHE_SIZE)
def parse_date(text: str, order: str) -> date | Sentinel | None:
    """Parse lowercase text without a time. ``order`` applies unless the text shows its own.

    Args:
        text: The text of one cell.
        order: The order of day, month and year, such as "DMY".
    """
    if text.isdecimal():
        if text.strip("0") == "" or (text.strip("9") == "" and len(text) >= 4):
            return Sentinel.NO_DATE
        fields = _split_digits(text, order)
    else:
        fields = _split_fields(text, order)
    return _build_date(fields) if fields else None


def _split_digits(digits: str, order: str) -> dict[str, str] | None:
    """Split a date without separators, restoring a leading zero that an integer lost."""
    digits = digits.zfill(len(digits) + len(digits) % 2)
    year_length = len(digits) - 2 * (len(order) - 1)
    if year_length != 4 and len(digits) != 6:
        return None
    fields = {}
    for key in order:
        length = year_length if key == "Y" else 2
        fields[key] = digits[:length]
        digits = digits[length:]
    return fields


def _split_fields(text: str, order: str) -> dict[str, str] | None:
    if quarter := re.fullmatch(r"([0-9]{4})[- ]?q([1-4])|q([1-4])[-/ ]?([0-9]{4})", text):
        return {"Y": quarter[1] or quarter[4], "M": str(3 * int(quarter[2] or quarter[3]) - 2)}
    if not re.fullmatch(r"\w[\w ,./-]*", text):
        return None
    unaccented = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFD", text))
    tokens = [
        token for token in re.findall(r"[0-9]+|[^\W\d_]+", unaccented) if not _FILLER_WORD.fullmatch(token)
    ]
    if len(tokens) not in (2, 3):
        return None
    if len(tokens[0]) == 4 and tokens[0].isdecimal():
        order = "YMD"[: len(tokens)]
    elif len(tokens) == 2:
        if tokens[0].isdecimal() and (len(tokens[1]) != 4 or re.fullmatch(r"[0-9]+,[0-9]+", text)):
            return None  # a range or a decimal number
        order = "MY"
    elif tokens[0].isalpha():
        order = "MDY"
    elif tokens[1].isalpha() and len(tokens[2]) == 4:
        order = "DMY"
    return dict(zip(order, tokens, strict=True)) if len(order) == len(tokens) else None


def _build_date(fields: dict[str, str]) -> date | Sentinel | None:
    year_text = fields["Y"]
    month_text = str(_MONTH_BY_PREFIX.get(fields["M"], fields["M"]))
    day_text = fields.get("D", "1")
    digits = year_text + month_text + day_text
    if not digits.isdecimal() or len(year_text) not in (2, 4) or max(len(month_text), len(day_text)) > 2:
        return None
    year = int(year_text)
    month = int(month_text)
    day = int(day_text)
    if (month, day) in ((0, 0), (99, 99)) or (year in (0, 1900) and (month, day) == (1, 0)):
        return Sentinel.NO_DATE
    if len(year_text) == 2:
        latest_year = date.today().year + 1  # records describe the past
        year = latest_year - (latest_year - year) % 100
    try:
        parsed = date(year, month, day)
    except ValueError:
        return None
    return parsed if MIN_YEAR <= year <= MAX_YEAR and parsed not in _SENTINEL_DATES else Sentinel.NO_DATE


def _parse_time(text: str) -> float:
    """Return the seconds from midnight UTC to the time in ``text``: 0 if there is none, NaN if invalid."""
    if (match := re.search(_TIME_PATTERN, text)) is None:
        return 0.0
    hours, minutes, seconds, meridiem, zone_sign, zone_hours, zone_minutes = match.groups("")
    if int(hours) > (12 if meridiem else 24) or int(minutes) > 59:
        return np.nan
    hour = int(hours) % 12 + 12 * (meridiem == "p") if meridiem else int(hours)
    zone_offset = (60 * int(zone_hours or 0) + int(zone_minutes or 0)) * (-1 if zone_sign == "-" else 1)
    return 60 * (60 * hour + int(minutes) - zone_offset) + float(seconds.replace(",", ".") or 0)


def strip_time(text: str) -> str:
    """Remove the time of day from lowercase ``text``.

    Args:
        text: The text of one cell.
    """
    return re.sub(_TIME_PATTERN, " ", re.sub(_COMPACT_DATETIME_PATTERN, r"\1", text), count=1).strip()


def split_times(values: pd.Series) -> tuple[pd.Series, pd.Series]:
    """Return the date text and the time text of each value. Each part has few distinct values to parse.

    Args:
        values: The distinct text values of a column.
    """
    text = values.str.lower().str.replace(_COMPACT_DATETIME_PATTERN, r"\1 \2:\3:\4\5", regex=True)
    text = text.str.replace(r"(:[0-9]{2}):($|[z+-])", r"\1\2", regex=True)
    pattern = f"^(?P<before>.*?)(?P<time>{_TIME_PATTERN}|$)(?P<after>.*)$"
    groups = pc.extract_regex(pa.array(text, pa.large_string()), pattern)
    before, time, after = (
        pd.Series(pc.struct_field(groups, key), dtype=TEXT_DTYPE) for key in ("before", "time", "after")
    )
    return (before + " " + after).str.strip(), time


def convert_to_floats(values: pd.Series) -> np.ndarray:
    """Convert text ``values`` with either decimal mark to floats, with NaN for any other text.

    Args:
        values: The distinct text values of a column.
    """
    return pd.to_numeric(values.str.replace(",", "."), errors="coerce").to_numpy(np.float64, na_value=np.nan)


def parse_values(values: pd.Series, date_format: str) -> tuple[np.ndarray, np.ndarray]:
    """Parse the text ``values`` in ``date_format``. Return the result, and a mask of the sentinels.

    Args:
        values: The distinct text values of a column.
        date_format: The order of day, month and year, or a spreadsheet's serial format.
    """
    if date_format == "number" or date_format in EPOCHS:
        numbers = convert_to_floats(values)
        parsed = np.where(np.isin(numbers, SENTINEL_NUMBERS) | np.isinf(numbers), np.nan, numbers)
        if date_format in EPOCHS:
            parsed = convert_offsets(parsed, *EPOCHS[date_format])
        return parsed, pd.isna(parsed) & ~np.isnan(numbers)
    if "%" in date_format:
        try:
            dates = to_naive_dates(pd.to_datetime(values, format=date_format, errors="coerce", utc=True))
        except (ValueError, re.error) as error:
            raise InputError(f"{format_setting('date_format', date_format)} is invalid: {error}") from None
        parsed = mask_sentinels(dates)
        return parsed, np.isnat(parsed) & ~np.isnat(dates)
    date_texts, time_texts = split_times(values)
    time_codes, distinct_times = pd.factorize(time_texts)
    seconds = np.array([_parse_time(text) for text in distinct_times], np.float64)[time_codes]
    times = np.rint(seconds * 1e6).astype("timedelta64[us]")
    is_time_only = ((date_texts == "") & (time_texts != "")).to_numpy(bool)
    if date_format == "time":
        return np.where(is_time_only, np.datetime64(0, "us") + times, np.datetime64("NaT", "us")), np.zeros(
            len(values), bool
        )
    date_codes, distinct_dates = pd.factorize(date_texts)
    results = [parse_date(text, date_format) for text in distinct_dates]
    days = np.array([result if isinstance(result, date) else None for result in results], "datetime64[D]")
    is_sentinel = np.array([result is Sentinel.NO_DATE for result in results], bool)[date_codes]
    # A workbook's serial 0 is read as the time 00:00.
    return days[date_codes] + times, is_sentinel | (is_time_only & (seconds == 0))
