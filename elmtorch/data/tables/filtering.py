"""Selection of a table's rows by conditions such as ``cohort=A`` or ``age>=18``."""

import operator
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from elmtorch.data.diagnostics import raise_for_questions
from elmtorch.data.source import Source
from elmtorch.data.tables.dates import infer_date_format, parse_dates
from elmtorch.data.tables.layout import find_blank_rows
from elmtorch.data.tables.numbers import (
    DEFAULT_DECIMAL_MARKS,
    NUMBER_PATTERN,
    collect_proven_marks,
    get_declared_marks,
    infer_marks,
    parse_numbers,
)
from elmtorch.data.tables.table import Table, format_rows
from elmtorch.data.tables.value_labels import apply_value_labels, infer_labelled_column
from elmtorch.data.text import (
    MISSING_TOKENS,
    factorize_categories,
    format_truncated_list,
    match_categories,
    normalize_names,
    normalize_text,
)
from elmtorch.utils.errors import InputError, format_setting

_ORDER_OPERATORS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_OPERATOR_PATTERN = re.compile(r"!=|<=|>=|==|[=<>]")
_ISO_DATE_PATTERN = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}")


@dataclass
class _Condition:
    text: str
    column: str
    operator: str
    operand: str

    def make_error(self, reason: str) -> InputError:
        return InputError(f"{format_setting('filter', [self.text])}: {reason}")


def filter_rows(table: Table, conditions: Sequence[str], source: Source | None = None) -> Table:
    """Return the rows that meet every condition, with the removed rows counted.

    Args:
        table: The rows.
        conditions: Each is COLUMN, an operator among = != < <= > >=, and a value. After = and !=, commas
            or bars separate several values. An order comparison is false for a missing cell.
        source: The settings for missing values, the decimal mark and the date format.

    Raises:
        InputError: A condition is malformed, names a value that no cell has, or leaves no row.
    """
    source = source or Source()
    is_selected = ~find_blank_rows(table.frame)
    row_numbers = is_selected.cumsum() if table.row_numbers is None else table.row_numbers
    notes = list(table.notes)
    excluded_row_counts = dict(table.excluded_row_counts)
    for condition in _parse_conditions(table, conditions):
        if condition.operator in _ORDER_OPERATORS:
            # Earlier conditions may have removed the cells that are not numbers.
            is_match = np.zeros(len(is_selected), bool)
            is_match[is_selected] = _compare_cells(
                table, table.frame[condition.column][is_selected], condition, source
            )
        else:
            is_match = _match_values(table, condition, source) != (condition.operator == "!=")
        if not (is_selected & is_match).any():
            scope = "that meets the earlier conditions " if excluded_row_counts else ""
            raise condition.make_error(f"no row of {table.name} {scope}matches.")
        removed_count = int((is_selected & ~is_match).sum())
        notes.append(f"Filter {condition.text}: removed {removed_count:,} of {is_selected.sum():,} rows.")
        excluded_row_counts.setdefault(f"Filter {condition.text} not met", removed_count)
        is_selected = is_selected & is_match
    return replace(
        table,
        frame=table.frame[is_selected],
        notes=notes,
        excluded_row_counts=excluded_row_counts,
        row_numbers=row_numbers[is_selected],
    )


def _parse_conditions(table: Table, texts: Sequence[str]) -> list[_Condition]:
    joined_texts: list[str] = []
    for text in map(str, [texts] if isinstance(texts, str) else texts):
        # The command line splits site=A,B into two items.
        if joined_texts and not _OPERATOR_PATTERN.search(text.lstrip("<>=")):
            joined_texts[-1] += f",{text}"
        else:
            joined_texts.append(text)
    column_keys = set(normalize_names(table.frame.columns))
    conditions = []
    for text in joined_texts:
        matches = [match for match in _OPERATOR_PATTERN.finditer(text) if match.start()]
        if not matches:
            raise InputError(
                f"{format_setting('filter')} takes COLUMN=VALUE, or one of != < <= > >= in place of =; "
                f"got {text!r}."
            )
        # A column's name may contain an operator, as in "age>65=yes": the longest name that exists is meant.
        named = [match for match in matches if normalize_names([text[: match.start()]])[0] in column_keys]
        match = named[-1] if named else matches[0]
        column = table.find_column(text[: match.start()].strip(), "filter")
        conditions.append(_Condition(text, column, match[0], text[match.end() :].strip()))
    return conditions


def _match_values(table: Table, condition: _Condition, source: Source) -> np.ndarray:
    """Return a mask of the cells that equal the operand, or else any of the values that it lists."""
    cells = table.frame[condition.column]
    if (is_match := _match_value(table, cells, condition.operand, source)).any():
        return is_match
    for value in re.split(r"\|" if "|" in condition.operand else ",", condition.operand):
        is_equal = _match_value(table, cells, value.strip(), source)
        if not is_equal.any() and value.strip().lower() not in MISSING_TOKENS:
            levels = factorize_categories(
                apply_value_labels(cells, table.value_labels.get(condition.column, {}))
            )[1]
            raise condition.make_error(
                f"no row of {table.name} has {value.strip()!r} in column {condition.column!r}. "
                f"Its values are: {format_truncated_list(levels, 20)}."
            )
        is_match = is_match | is_equal
    return is_match


def _match_value(table: Table, cells: pd.Series, value: str, source: Source) -> np.ndarray:
    """Match as missing, a value label, a category, a number or a date, whichever first finds a cell."""
    if value.lower() in MISSING_TOKENS:
        return factorize_categories(_mask_missing_values(table, cells, source))[0] < 0
    labels = table.value_labels.get(str(cells.name))
    for spelling in [apply_value_labels(cells, labels), cells] if labels else [cells]:
        codes, levels = factorize_categories(spelling)
        level_index = match_categories([value], levels)[0][0]
        if level_index >= 0:
            return codes == level_index
    if re.fullmatch(NUMBER_PATTERN, value) and "," not in value:
        return _read_numbers(table, cells, source)[0] == float(value)
    if _ISO_DATE_PATTERN.fullmatch(value) and infer_date_format(cells):
        operand = parse_dates(pd.Series([value]), "YMD")[0]
        return _read_dates(table, cells, source).astype("datetime64[D]") == operand
    return np.zeros(len(cells), bool)


def _compare_cells(table: Table, cells: pd.Series, condition: _Condition, source: Source) -> np.ndarray:
    compare = _ORDER_OPERATORS[condition.operator]
    cells = _mask_missing_values(table, cells, source)
    if _ISO_DATE_PATTERN.match(condition.operand):
        operand = parse_dates(pd.Series([condition.operand]), "YMD")[0]
        dates = _read_dates(table, cells, source)
        if np.isnat(operand) or dates.dtype.kind != "M":
            raise condition.make_error(f"both column {condition.column!r} and the value must be valid dates.")
        # A day without a time includes all its hours.
        return compare(
            dates.astype("datetime64[D]") if _ISO_DATE_PATTERN.fullmatch(condition.operand) else dates,
            operand,
        )
    if not re.fullmatch(NUMBER_PATTERN, condition.operand) or re.search(",[0-9]{3}$", condition.operand):
        raise condition.make_error(
            f"{condition.operator} needs a number such as 1234.5 or a date such as 2024-01-31; "
            f"got {condition.operand!r}."
        )
    values, is_unreadable = _read_numbers(table, cells, source)
    if is_unreadable.any():
        text = normalize_text(cells[is_unreadable])[0]
        raise condition.make_error(
            f"column {condition.column!r} has {text!r} in {format_rows(cells.index[is_unreadable])}, which "
            f"cannot be compared with a number. Declare it with {format_setting('missing')} or "
            f"{format_setting('decimal')}."
        )
    return compare(values, float(condition.operand.replace(",", ".")))


def _mask_missing_values(table: Table, cells: pd.Series, source: Source) -> pd.Series:
    """Blank the declared missing values and the labelled ones, so that age>=65 excludes 999, "Refused"."""
    missing_values = []
    for setting in map(str, [source.missing] if isinstance(source.missing, str) else source.missing):
        column, _, value = setting.rpartition("=")
        if not column or normalize_names([column]) == normalize_names([cells.name]):
            missing_values.append(value)
    if labels := table.value_labels.get(str(cells.name)):
        missing_values += infer_labelled_column(table.frame[cells.name], labels).missing_codes
    if not missing_values:
        return cells
    return cells.mask(match_categories(cells, missing_values, use_synonyms=False)[0] >= 0)


def _read_numbers(table: Table, cells: pd.Series, source: Source) -> tuple[np.ndarray, np.ndarray]:
    """Return the values, and a mask of the cells that are neither numbers nor missing."""
    numbers = parse_numbers(cells)
    if source.decimal:
        marks = get_declared_marks(source.decimal)
    else:
        columns = (parse_numbers(column) for _, column in table.frame.items()) if numbers.is_ambiguous else []
        table_marks = collect_proven_marks(column for column in columns if column.is_numeric)
        marks = infer_marks(numbers, table_marks, {} if table.uses_semicolons else DEFAULT_DECIMAL_MARKS)
    values, is_ambiguous = numbers.resolve_marks(marks)
    return values, numbers.is_unparseable | is_ambiguous


def _read_dates(table: Table, cells: pd.Series, source: Source) -> np.ndarray:
    is_other_column = source.date is not None and table.find_column(source.date, "date") != cells.name
    inference = infer_date_format(cells, True, None if is_other_column else source.date_format)
    assert inference is not None
    if inference.question and (is_other_column or inference.question.code != "ambiguous_date_order"):
        raise InputError(f"{inference.question.message} To filter by it, write its dates as 2024-01-31.")
    raise_for_questions(filter(None, [inference.question]))
    return parse_dates(cells, inference.format)
