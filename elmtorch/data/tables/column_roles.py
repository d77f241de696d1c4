"""Inference of each column's role and type from its values. It changes nothing in the table."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from elmtorch.data.diagnostics import Diagnostic, Resolution
from elmtorch.data.tables.cell_questions import describe_issue
from elmtorch.data.tables.cells import PAIR_PATTERN, CellReader
from elmtorch.data.tables.dates import infer_date_format
from elmtorch.data.tables.declarations import Declarations, contains_value
from elmtorch.data.tables.encoder import CellIssue, collect_table_marks, read_numeric_columns
from elmtorch.data.tables.identifiers import detect_identifier
from elmtorch.data.tables.numbers import (
    DEFAULT_DECIMAL_MARKS,
    MAX_CODED_LEVELS,
    NUMBER_PATTERN,
    DecimalMarks,
    ParsedNumbers,
    get_declared_marks,
    infer_marks,
)
from elmtorch.data.tables.table import UNEVALUATED_FORMULA, Table, format_rows
from elmtorch.data.tables.target_column import is_annotation
from elmtorch.data.tables.value_labels import infer_labelled_column
from elmtorch.data.text import TEXT_DTYPE, factorize_categories, match_categories
from elmtorch.dictionary import ColumnEntry
from elmtorch.utils.errors import InputError

MAX_LEVELS = 1_000  # each level becomes an input of the network
MAX_INFERRED_LEVELS = 100  # a text column with more is free text or codes, unless it is declared a feature
MIN_UNIT_FRACTION = 0.8  # of the distinct values; the other cells of such a column are bare numbers or words
_PAIR_SAMPLE_SIZE = 2_000
_NUMBER_WITH_UNIT = rf"[<>=~$€£≤≥( ]*{NUMBER_PATTERN} ?[^0-9]{{0,8}}"
_RANGE_PATTERN = r"\d+ ?- ?\d+"
_CONVERTED_RANGE_PATTERN = r"\d{1,4}[-/.]\d\d?[-/.]\d{1,4}|\d\d?[-. ]+[A-Za-z]{3}\b|[A-Za-z]{3}[- ]\d\d$"
_ALPHANUMERIC_CODE = r"[A-Za-z].*[0-9]|[0-9][A-Za-z]+[0-9]"


@dataclass
class InferredColumns:
    """The column entries of a table.

    Attributes:
        entries: One per column, in the table's order.
        identifiers: The excluded columns that hold IDs, running numbers or personal details.
        questions: What the values leave undecided.
        warnings: What may be wrong, but does not need an answer.
    """

    entries: list[ColumnEntry] = field(default_factory=list)
    identifiers: list[str] = field(default_factory=list)
    questions: list[Diagnostic] = field(default_factory=list)
    warnings: list[Diagnostic] = field(default_factory=list)


def infer_columns(
    reader: CellReader, declarations: Declarations, decimal: str | None = None
) -> InferredColumns:
    """Complete the declared entries, and infer the others. Patients and leakage are inferred afterwards.

    Args:
        reader: The rows to learn from.
        declarations: What the user, or the inference of the target, has decided.
        decimal: The table's decimal mark, "point" or "comma", if the user declared it.
    """
    inferred = InferredColumns()
    entries = [create_entry(name, declarations) for name in reader.table.frame]
    reader.prefetch_numbers(entry for entry in entries if entry.role != "target")
    for index, entry in enumerate(entries):
        declared = declarations.entries.get(entry.name, {})
        if entry.role in ("feature", "excluded") and declared.get("role") != "feature":
            reason = detect_identifier(reader.get_cells(entry), reader.get_numbers(entry), index == 0)
            if reason is not None:
                inferred.identifiers.append(entry.name)
                entry = entry if "role" in declared else replace(entry, role="excluded", reason=reason)
                inferred.entries.append(replace(entry, type="text"))
                continue
        if entry.role in ("feature", "site", "date"):  # an ID is exempt, because patient 99 is a patient
            entry = replace(
                entry, missing=list(dict.fromkeys([*entry.missing, *declarations.shared_missing]))
            )
        if entry.role == "date":
            entry = _infer_split_date(reader, entry, inferred)
        elif entry.role not in ("target", "time") and entry.reason != "model":
            entry = _infer_entry(reader, entry, declared, inferred)
        inferred.entries.append(entry)
    inferred.entries = _infer_decimal_marks(reader, inferred.entries, declarations, decimal)
    return inferred


def create_entry(name: str, declarations: Declarations) -> ColumnEntry:
    """Return a column's entry as declared, with defaults for the fields that are not.

    Args:
        name: The column's name.
        declarations: The roles, types and missing values that the user declared.
    """
    declared = declarations.entries.get(name, {})
    if "role" in declared:
        return replace(ColumnEntry(name=name, status="declared"), **declared)
    if declarations.lists_features:
        return ColumnEntry(**declared, name=name, role="excluded", status="declared", reason="not_listed")
    return ColumnEntry(**declared, name=name)


def infer_label_entry(reader: CellReader, entry: ColumnEntry, declarations: Declarations) -> ColumnEntry:
    """Add the value labels and missing values of the target or the time, which select the labelled rows.

    A missing value that names no column applies to the target only if no other column has it, since a code
    of 0 may also be a class.

    Args:
        reader: The cell reader of the table.
        entry: The column's entry in the data dictionary.
        declarations: The roles, types and missing values that the user declared.
    """
    table = reader.table
    shared_missing = declarations.shared_missing
    if entry.role == "target":
        other_names = table.frame.columns.drop(declarations.get_columns("target"))
        shared_missing = [
            value
            for value in shared_missing
            if value not in (entry.levels or [])
            and not any(contains_value(table, name, value) for name in other_names)
        ]
    entry = replace(entry, missing=list(dict.fromkeys([*entry.missing, *shared_missing])))
    if entry.value_labels or entry.levels:
        return replace(entry, type="categorical")
    return _infer_from_value_labels(reader, entry, {}, InferredColumns())


def infer_column_marks(
    table: Table, numbers: ParsedNumbers, table_marks: set[str], decimal: str | None
) -> DecimalMarks:
    """Infer how to read a column's cells such as 1,234.

    Args:
        table: The table. In a workbook or between semicolons, 1.234 may mean a thousand.
        numbers: The column.
        table_marks: The marks that the table's numeric columns prove to be in use.
        decimal: The declared decimal mark, if any.
    """
    if decimal:
        return get_declared_marks(decimal)
    default = {} if table.is_workbook or table.uses_semicolons else DEFAULT_DECIMAL_MARKS
    return infer_marks(numbers, table_marks, default)


def _infer_split_date(reader: CellReader, entry: ColumnEntry, inferred: InferredColumns) -> ColumnEntry:
    dates = infer_date_format(reader.get_cells(entry), is_declared=True, date_format=entry.date_format)
    assert dates is not None
    if dates.question is not None:
        inferred.questions.append(dates.question)
    return replace(entry, type="date", date_format=dates.format)


def _infer_entry(
    reader: CellReader, entry: ColumnEntry, declared: dict[str, Any], inferred: InferredColumns
) -> ColumnEntry:
    """Infer the type and, unless the role is declared, whether the column can be a feature."""
    is_feature = entry.role == "feature"
    notices = inferred if is_feature else InferredColumns()  # other columns raise no question
    entry = _infer_from_value_labels(reader, entry, declared, notices)
    cells = reader.get_cells(entry)
    if cells.dtype == object and (is_formula := (cells == UNEVALUATED_FORMULA).to_numpy()).any():
        notices.questions.append(describe_issue(CellIssue("unparseable", cells, is_formula)))
        entry = replace(entry, missing=[*entry.missing, UNEVALUATED_FORMULA])
    exclusion = None
    if declared.get("type") == "date":
        entry = _infer_split_date(reader, entry, notices) if is_feature else entry
        exclusion = "date"
    elif "type" not in declared and not entry.value_labels:
        entry, exclusion = _infer_type(reader, entry, is_feature and "role" in declared, notices)
    if is_feature and exclusion and "role" not in declared:
        return replace(entry, role="excluded", reason=exclusion)
    if is_feature and entry.type in ("categorical", "text"):
        return _infer_levels(reader, entry)
    return entry


def _infer_from_value_labels(
    reader: CellReader, entry: ColumnEntry, declared: dict[str, Any], notices: InferredColumns
) -> ColumnEntry:
    file_labels = reader.table.value_labels.get(entry.name)
    if entry.value_labels or not file_labels:
        is_labelled = entry.value_labels and declared.get("type", "categorical") == "categorical"
        return replace(entry, type="categorical") if is_labelled else replace(entry, value_labels={})
    column_type, missing_codes, question = infer_labelled_column(reader.get_cells(entry), file_labels)
    if question is not None and "type" not in declared and entry.reason != "keep":
        notices.questions.append(question)
    entry = replace(entry, missing=list(dict.fromkeys([*entry.missing, *missing_codes])))
    if declared.get("type", column_type) != "categorical":
        return entry
    labels = {code: label for code, label in file_labels.items() if label}
    return replace(entry, type="categorical", value_labels=labels)


def _infer_type(
    reader: CellReader, entry: ColumnEntry, is_declared_feature: bool, notices: InferredColumns
) -> tuple[ColumnEntry, str | None]:
    """Return the entry with its type, and the reason why such a column is not a feature, if any."""
    cells = reader.get_cells(entry)
    numbers = reader.get_numbers(entry)
    has_text = numbers.is_unparseable.any() or not numbers.is_numeric
    if isinstance(cells.dtype, pd.CategoricalDtype) and cells.notna().any():
        return replace(entry, type="categorical"), None
    if not has_text and not len(numbers.present):
        return entry, "empty"
    # A number that is declared a feature is a measurement, even if it could be a date.
    if (has_text or not is_declared_feature) and (dates := infer_date_format(cells)):
        if is_declared_feature:
            return _infer_split_date(reader, entry, notices), None
        if dates.question is not None:
            notices.questions.append(dates.question)
        return replace(entry, type="date", date_format=dates.format), "date"
    if not has_text:
        return entry, "annotation" if is_annotation(reader.table, entry.name) else None
    if _has_pairs(cells, numbers):
        return replace(entry, type="pair"), None
    return _infer_text_type(reader, entry, notices)


def _infer_text_type(
    reader: CellReader, entry: ColumnEntry, notices: InferredColumns
) -> tuple[ColumnEntry, str | None]:
    cells = reader.get_cells(entry)
    numbers = reader.get_numbers(entry)
    codes, spellings = factorize_categories(cells)
    levels = pd.Series(spellings, dtype=TEXT_DTYPE)
    # Some IDs look like numbers. Among real numbers, the distinct cells with letters and digits are few.
    code_count = levels.str.contains(_ALPHANUMERIC_CODE).sum()
    if numbers.is_numeric and code_count <= max(MAX_CODED_LEVELS, len(levels) / 5):
        return entry, None
    has_unit = levels.str.fullmatch(_NUMBER_WITH_UNIT) & ~levels.str.fullmatch(r"[0-9]+[a-fA-F]")
    if len(levels) > 2 * MAX_CODED_LEVELS and has_unit.mean() > MIN_UNIT_FRACTION and entry.reason != "keep":
        notices.questions.append(_describe_units(cells, numbers))
        return replace(entry, type="text", role="excluded", reason="units"), None
    if len(levels) > min(MAX_INFERRED_LEVELS, max(MAX_CODED_LEVELS, np.count_nonzero(codes >= 0) / 2)):
        return replace(entry, type="text"), "free_text"
    entry = replace(entry, type="categorical")
    if len(levels) == 1 and (codes == 0).all():
        return entry, "constant"
    if is_annotation(reader.table, entry.name):
        return entry, "annotation"
    notices.warnings += _find_converted_ranges(cells, levels)
    return entry, None


def _infer_levels(reader: CellReader, entry: ColumnEntry) -> ColumnEntry:
    entry = replace(entry, type="categorical")
    if entry.levels is not None:
        return entry
    levels = factorize_categories(reader.get_labelled_cells(entry))[1]
    if len(levels) > MAX_LEVELS:
        raise InputError(
            f"Column {entry.name!r} has {len(levels):,} different values, such as {levels[0][:40]!r}; the "
            f"limit for categories is {MAX_LEVELS:,}. Exclude the column."
        )
    return replace(entry, levels=levels) if levels else replace(entry, type="numeric")


def _infer_decimal_marks(
    reader: CellReader, entries: list[ColumnEntry], declarations: Declarations, decimal: str | None
) -> list[ColumnEntry]:
    numeric_columns = {
        entry.name: list(read_numeric_columns(reader, entry)) for entry in entries if entry.role == "feature"
    }
    table_marks = collect_table_marks(reader, numeric_columns)

    def add_marks(entry: ColumnEntry) -> ColumnEntry:
        if not numeric_columns.get(entry.name) or "decimal_marks" in declarations.entries.get(entry.name, {}):
            return entry
        numbers = numeric_columns[entry.name][0][1]
        marks = infer_column_marks(reader.table, numbers, table_marks, decimal)
        is_default = marks == DEFAULT_DECIMAL_MARKS or not (marks or numbers.is_ambiguous)
        return entry if is_default else replace(entry, decimal_marks=marks)

    return list(map(add_marks, entries))


def _has_pairs(cells: pd.Series, numbers: ParsedNumbers) -> bool:
    # Few distinct values, as in the genotypes 0/0 and 0/1, are categories instead.
    if numbers.is_unparseable.sum() <= max(len(numbers.present), MAX_CODED_LEVELS):
        return False
    sample = cells[numbers.is_unparseable].iloc[:_PAIR_SAMPLE_SIZE].astype(TEXT_DTYPE)
    is_pair = sample.drop_duplicates().str.strip().str.fullmatch(PAIR_PATTERN)
    return bool(is_pair.sum() > max(MAX_CODED_LEVELS, len(is_pair) / 2))


def _find_converted_ranges(cells: pd.Series, levels: pd.Series) -> list[Diagnostic]:
    # A spreadsheet converts a range such as 3-5 to a date, and leaves one such as 0-2 as it is.
    is_range = levels.str.fullmatch(_RANGE_PATTERN)
    converted = levels[~is_range & levels.str.match(_CONVERTED_RANGE_PATTERN)]
    if not is_range.any() or converted.empty:
        return []
    rows = cells.index[match_categories(cells, converted.tolist())[0] >= 0]
    message = (
        f"Column {cells.name!r} has dates such as {converted.iloc[0]!r} among ranges, in "
        f"{format_rows(rows)}. A "
        "spreadsheet converts a range such as 3-5 to a date. They are categories, which new rows must spell "
        "alike."
    )
    return [Diagnostic("converted_range", message, str(cells.name), rows)]


def _describe_units(cells: pd.Series, numbers: ParsedNumbers) -> Diagnostic:
    name = str(cells.name)
    rows = cells.index[numbers.is_unparseable]
    message = (
        f"Column {name!r} has {str(cells[numbers.is_unparseable].iloc[0])[:40]!r} in {format_rows(rows)}: a "
        "number with a unit or sign, where a bare one is needed. To use the column, remove the units."
    )
    return Diagnostic(
        "number_with_unit", message, name, rows, [Resolution("it is not needed", {"drop": [name]})]
    )
