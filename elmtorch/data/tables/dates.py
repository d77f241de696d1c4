"""Detection of date columns, and inference of one format per column."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import date
from functools import lru_cache

import numpy as np
import pandas as pd

from elmtorch.data.diagnostics import Diagnostic, Resolution
from elmtorch.data.tables.date_parsing import (
    EPOCHS,
    FIELD_ORDERS,
    MISSING_DATE_TOKENS,
    SENTINEL_NUMBERS,
    Sentinel,
    convert_offsets,
    convert_to_floats,
    factorize_cells,
    mask_sentinels,
    normalize_date_format,
    parse_date,
    parse_dates,
    parse_values,
    split_times,
    strip_time,
    to_naive_dates,
)
from elmtorch.data.tables.table import format_rows
from elmtorch.data.text import TEXT_DTYPE, normalize_text
from elmtorch.utils.errors import InputError, format_setting

__all__ = ["DateInference", "infer_date_format", "parse_dates"]

MIN_SERIAL = 32_874  # 1990-01-01 as a spreadsheet serial
MAX_SERIAL = 51_136  # 2040-01-01
MIN_DATE_NUMBER = 10_000  # smaller numbers are years or durations, which are features
MIN_COMPACT_DATE_FRACTION = 0.9  # at most 4% of arbitrary digit strings are valid dates
MIN_COMPACT_DATE_COUNT = 3  # fewer distinct numbers may all be valid dates by chance
MIN_DISTINCT_MONTHS = 10  # six digits are dates only if the month field covers most of the year
MIN_DISTINCT_DAYS = 20  # a field with this many values from 1 to 31 is a day of the month
MAX_CATEGORY_LEVELS = 15  # so few distinct values may be ranges or scores that resemble dates
MAX_WEEKEND_P_VALUE = 1e-6  # must hold for none of a wide table's columns by chance
_MAX_SENTINEL_COUNT = 3  # per column; more are numbers with an arbitrary year field
_PROBE_SIZE = 24
_SAMPLE_SIZE = 500
_MONTH_IN_MIDDLE = re.compile(r"[0-9]+\W*[a-z]{3}")
_NUMBER_PATTERN = re.compile(r"[+-]?[0-9]+([.,][0-9]*)?(e[+-]?[0-9]+)?")
_DATE_NAME = re.compile(
    r"\b(\w*(?<!candi)date|dates|datetime|\w*datum|fecha|dt|dob|dod|timestamp|born|admitted|discharged|enrolled)\b"
)
_NON_DATE_NAME = re.compile(
    r"\b(costs?|charges?|price|income|salary|amount|count|volume|weight|id|no|nr|number|code|zip)\b"
)


@dataclass(frozen=True)
class DateInference:
    """The format of a date column.

    Attributes:
        format: The argument for ``parse_dates``. While ``question`` is open, it is provisional.
        question: What the values leave undecided, if anything.
        sentinels: The cell values that stand for no date, such as 9999-12-31.
    """

    format: str
    question: Diagnostic | None = None
    sentinels: list[str] = field(default_factory=list)


def infer_date_format(
    cells: pd.Series, is_declared: bool = False, date_format: str | None = None
) -> DateInference | None:
    """Infer the format of a date column, or return None for any other column.

    Args:
        cells: The column. Its name only decides what the values cannot.
        is_declared: Whether the user named it as the date. Every cell is then checked, plain numbers are
            accepted, an ambiguous field order is a question, and the result is never None.
        date_format: The format that the user stated for a declared column.

    Raises:
        InputError: A declared column has no dates, or mixes formats.
    """
    if cells.dtype.kind == "M":
        dates = to_naive_dates(cells)
        is_sentinel = np.isnat(mask_sentinels(dates)) & ~np.isnat(dates)
        return DateInference("YMD", sentinels=normalize_text(cells[is_sentinel]).unique().tolist())
    if is_declared:
        return _infer_declared_format(cells, date_format)
    if cells.dtype.kind in "bm" or isinstance(cells.dtype, pd.CategoricalDtype) or not _may_be_dates(cells):
        return None
    return _detect_format(cells)


def _split_name(name: object) -> str:
    return " ".join(re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", str(name)))).lower()


def _rank_field_orders(date_texts: Sequence[str]) -> tuple[list[str], list[date]]:
    """Return the orders that parse the most values, one per distinct result, and the first one's dates."""
    results = {}
    for order in FIELD_ORDERS:
        parsed = [parse_date(text, order) for text in date_texts]
        results[order] = [result for result in parsed if isinstance(result, date)]
    max_count = max(map(len, results.values()))
    orders: list[str] = []
    for order, dates in results.items():
        if len(dates) == max_count and all(dates != results[other] for other in orders):
            orders.append(order)
    if any(_MONTH_IN_MIDDLE.match(text) for text in date_texts) and "DMY" in orders:
        orders = ["DMY"]  # 01NOV21 is day first by convention
    # With two-digit years, the field that covers the range 1 to 31 is the day.
    orders = [order for order in orders if _covers_days_of_month(results[order])] or orders
    return orders, results[orders[0]]


def _covers_days_of_month(dates: Sequence[date]) -> bool:
    # Two-digit years may also take many values, but do not reach 30.
    days = {value.day for value in dates}
    return len(days) >= MIN_DISTINCT_DAYS and max(days) >= 30


def _get_date_texts(values: pd.Series) -> list[str]:
    return [text for text in split_times(values)[0].unique() if text]


def _is_compact(date_texts: Sequence[str]) -> bool:
    # Five digits alone are serials: any of 40101 to 41231 is also a valid DMMYY.
    return any(len(text) > 5 and text.isdecimal() for text in date_texts)


# Detection among undeclared columns.


def _may_be_dates(cells: pd.Series) -> bool:
    """Reject most columns from a few cells, without a pandas operation per column."""
    array = cells.array
    probe = _get_informative_texts(np.asarray(array[:: len(array) // _PROBE_SIZE + 1]).tolist())
    if not probe:  # a sparse column, such as the date of death
        distinct = (array.astype(TEXT_DTYPE) if cells.dtype == object else array).unique()
        probe = _get_informative_texts(np.asarray(distinct[:_PROBE_SIZE]).tolist())
    rejected_count = 0
    for text in probe:
        rejected_count += not _may_be_date(text, cells.name)
        if rejected_count > len(probe) / 2:
            return False
    return bool(probe)


def _get_informative_texts(values: list[object]) -> list[str]:
    texts = dict.fromkeys(str(value).strip(' "').lower().removesuffix(".0") for value in values)
    return [text for text in texts if text not in MISSING_DATE_TOKENS and text != "0"]


def _may_be_date(text: str, name: object) -> bool:
    if _NUMBER_PATTERN.fullmatch(text):
        number = float(text.replace(",", "."))
        if number < MIN_DATE_NUMBER and not text.startswith("0"):
            return False
        if _has_date_name(name) or (text.isdecimal() and MIN_SERIAL <= number <= MAX_SERIAL):
            return True
        if not text.isdecimal() or len(text) < 6:
            return False
    date_text = strip_time(text)
    return not date_text or any(parse_date(date_text, order) for order in FIELD_ORDERS)


@lru_cache(1)
def _has_date_name(name: object) -> bool:
    return _DATE_NAME.search(_split_name(name)) is not None


def _detect_format(cells: pd.Series) -> DateInference | None:
    values = factorize_cells(cells)[1]
    values = values[values != ""]
    values = values.iloc[:: len(values) // _SAMPLE_SIZE + 1].reset_index(drop=True)
    date_texts = _get_date_texts(values)
    orders, dates = _rank_field_orders(date_texts)
    has_date_name = _has_date_name(cells.name)
    numbers = convert_to_floats(values)
    date_format = orders[0]
    question = None
    if np.isnan(numbers).mean() >= 0.5:
        if _are_times_of_day(values):
            return DateInference("time")
        if not _are_text_dates(values, date_texts, dates, has_date_name):
            return None
    elif not _are_compact_dates(date_texts, date_format, dates, has_date_name):
        numbers = _drop_sentinel_numbers(numbers)
        has_other_name = _NON_DATE_NAME.search(_split_name(cells.name)) is not None
        if len(numbers) == 0 or np.median(numbers) < MIN_DATE_NUMBER:
            return None
        date_format = "excel" if _are_in_serial_range(numbers) else "number"
        if has_other_name or not has_date_name:
            if date_format != "excel" or not _may_be_serials(numbers, len(cells)):
                return None
            if not _avoid_weekends(numbers):
                if has_other_name and not has_date_name:
                    return None
                question = _make_serial_question(str(cells.name), numbers)
    return DateInference(date_format, question, values[parse_values(values, date_format)[1]].tolist())


def _are_times_of_day(values: pd.Series) -> bool:
    # A titre such as 1:40 is also a valid time.
    is_time = ~np.isnat(parse_values(values, "time")[0])
    return bool(is_time.mean() > 0.5 and values.str.fullmatch("1:[0-9]+").mean() <= 0.5)


def _are_text_dates(values: pd.Series, date_texts: list[str], dates: list[date], has_date_name: bool) -> bool:
    if len(values) <= MAX_CATEGORY_LEVELS and not has_date_name:
        # A spreadsheet converts the range 3-5 to a date, but not 0-2. Apgar scores look like 8/9/10.
        has_ranges = (
            values.str.fullmatch(r"[0-9]+ ?- ?[0-9]+").any() and not values.str.match("[0-9]{4}").all()
        )
        if has_ranges or values.str.fullmatch(r"(([0-9]|10)[-/.]){2}([0-9]|10)").all():
            return False
    return bool(dates) and len(dates) >= len(date_texts) / 2


def _are_compact_dates(date_texts: list[str], order: str, dates: list[date], has_date_name: bool) -> bool:
    sentinel_count = sum(parse_date(text, order) is Sentinel.NO_DATE for text in date_texts)
    value_count = len(date_texts) - min(sentinel_count, _MAX_SENTINEL_COUNT)
    if not dates or not _is_compact(date_texts) or len(dates) < MIN_COMPACT_DATE_FRACTION * value_count:
        return False
    if has_date_name:
        return True
    if np.median([len(text) for text in date_texts]) > 6:
        return len(dates) >= MIN_COMPACT_DATE_COUNT
    has_all_months = len({value.month for value in dates}) >= MIN_DISTINCT_MONTHS
    return has_all_months and ("D" not in order or _covers_days_of_month(dates))


def _drop_sentinel_numbers(numbers: np.ndarray) -> np.ndarray:
    """Keep the finite numbers other than sentinels, including the serials 0 and 1 of an empty cell."""
    sentinels = [0, 1, *SENTINEL_NUMBERS]
    return numbers[np.isfinite(numbers) & ~np.isin(numbers, sentinels)]


def _are_in_serial_range(numbers: np.ndarray) -> bool:
    return len(numbers) > 0 and bool(numbers.min() >= MIN_SERIAL and numbers.max() <= MAX_SERIAL)


def _may_be_serials(numbers: np.ndarray, row_count: int) -> bool:
    # Dates have a step of one day, unlike rounded amounts; a running number has no gap and no repeat.
    if len(numbers) <= MAX_CATEGORY_LEVELS or (numbers % 1).any():
        return False
    is_running_number = np.ptp(numbers) + 1 == row_count
    return bool(np.gcd.reduce(np.diff(numbers.astype(np.int64))) == 1 and not is_running_number)


def _avoid_weekends(serials: np.ndarray) -> bool:
    """Test whether fewer of the distinct serials are Saturdays or Sundays than 2 in 7 would give."""
    from scipy.special import bdtr

    weekend_count = int((serials % 7 < 2).sum())
    return bool(bdtr(weekend_count, len(serials), 2 / 7) < MAX_WEEKEND_P_VALUE)


def _make_serial_question(column: str, serials: np.ndarray) -> Diagnostic:
    first_day, last_day = convert_offsets(np.array([serials.min(), serials.max()]), *EPOCHS["excel"]).astype(
        "M8[D]"
    )
    return Diagnostic(
        "date_or_number",
        f"Column {column!r} has integers from {serials.min():.0f} to {serials.max():.0f}, which are either "
        f"measurements or the spreadsheet dates {first_day} to {last_day}.",
        column,
        resolutions=[
            Resolution("they are measurements", {"keep": [column]}),
            Resolution("they are dates", {"drop": [column]}),
        ],
    )


# Inference for the declared date column.


def _infer_declared_format(cells: pd.Series, stated_format: str | None) -> DateInference:
    if cells.dtype.kind == "m":
        return DateInference("number")
    codes, values = factorize_cells(cells)
    is_filled = (values != "").to_numpy()
    if stated_format is None:
        formats = _list_candidate_formats(values[is_filled].reset_index(drop=True))
    else:
        formats = [normalize_date_format(stated_format)]
    parsed, is_sentinel = parse_values(values, formats[0])
    is_invalid = is_filled & pd.isna(parsed) & ~is_sentinel
    if formats[0] == "time" or not is_filled.any():
        raise InputError(
            f"The date column {cells.name!r} has no dates. Set {format_setting('date')} to another."
        )
    if formats[0] in ("DMY", "MDY"):
        _raise_for_swapped_fields(cells.name, values)
    question = None
    if is_invalid.any():
        rows = cells.index[is_invalid[codes]]
        question = _make_invalid_date_question(str(cells.name), values, is_invalid, rows, formats[0])
    elif len(formats) > 1:
        question = _make_order_question(str(cells.name), values, formats)
    return DateInference(formats[0], question, values[is_sentinel].tolist())


def _list_candidate_formats(values: pd.Series) -> list[str]:
    """Return the formats that fit the most values, given the distinct non-missing values of a column."""
    date_texts = _get_date_texts(values)
    orders, dates = _rank_field_orders(date_texts)
    numbers = convert_to_floats(values)
    if np.isnan(numbers).sum() >= len(values) / 2:
        return orders if date_texts else ["time"]
    is_month_and_year = values.str.fullmatch(r"[0-9]{1,2}\.[0-9]{4}").all() and len(dates) == len(date_texts)
    if is_month_and_year or (_is_compact(date_texts) and len(dates) >= len(date_texts) / 2):
        return orders
    return ["excel" if _are_in_serial_range(_drop_sentinel_numbers(numbers)) else "number"]


def _raise_for_swapped_fields(name: object, values: pd.Series) -> None:
    # In another locale, a spreadsheet converts only days up to 12, swapping them with the month.
    iso_days = pd.to_numeric(values[values.str.match("[0-9]{4}-[0-9]{2}-[0-9]{2}")].str[8:10])
    short_dates = values[values.str.match("[0-9]{1,2}[-/.][0-9]{1,2}[-/.]")]
    has_ambiguous_text = short_dates.str.match("(0?[1-9]|1[0-2])[-/.](0?[1-9]|1[0-2])[-/.]").any()
    if (
        len(iso_days) >= MIN_DISTINCT_MONTHS
        and iso_days.max() <= 12
        and len(short_dates)
        and not has_ambiguous_text
    ):
        raise InputError(
            f"The date column {name!r} has text such as {short_dates.iloc[0]!r} for days after the 12th, "
            "and converted dates for the others, so a spreadsheet has probably swapped their day and month. "
            "Import the column again as text."
        )


def _make_invalid_date_question(
    column: str, values: pd.Series, is_invalid: np.ndarray, rows: pd.Index, date_format: str
) -> Diagnostic:
    """Offer to exclude the rows, or raise if excluding them would hide a wrong or a second format."""
    invalid_values = values[is_invalid].reset_index(drop=True)
    message = (
        f"The date column {column!r} has {invalid_values[0]!r} in {format_rows(rows)}, "
        f"which is not a date in the format {date_format}."
    )
    has_other_format = bool(_rank_field_orders(_get_date_texts(invalid_values))[1])
    if has_other_format or len(invalid_values) > min(MAX_CATEGORY_LEVELS, len(values) / 2):
        raise InputError(
            f"{message} Write all its dates in one format, such as 2024-01-31, or state the format with "
            f"{format_setting('date_format')}."
        )
    conditions = [f"{column}!={value}" for value in invalid_values]
    resolution = Resolution("those rows should be excluded", {"filter": conditions})
    return Diagnostic("invalid_date", message, column, rows.tolist(), [resolution])


def _make_order_question(column: str, values: pd.Series, orders: list[str]) -> Diagnostic:
    days = np.array([parse_values(values, order)[0].astype("datetime64[D]") for order in orders])
    example = int(((days[0] != days[1]) & ~np.isnat(days).any(axis=0)).argmax())
    return Diagnostic(
        "ambiguous_date_order",
        f"The date column {column!r} can be read with its day, month and year in more than one order.",
        column,
        resolutions=[
            Resolution(f"{values[example]!r} means {day}", {"date_format": order})
            for order, day in zip(orders, days[:, example], strict=True)
        ],
    )
