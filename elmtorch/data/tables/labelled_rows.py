"""A table's label columns, and the rows that have a label."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from elmtorch.data.diagnostics import AmbiguousDataError, Diagnostic
from elmtorch.data.encoded_labels import Labels
from elmtorch.data.labels import RawLabels, encode_labels, find_labelled_rows
from elmtorch.data.multilabel import lists_findings, read_delimited_findings, read_indicators
from elmtorch.data.source import Source
from elmtorch.data.tables.cell_questions import describe_issue
from elmtorch.data.tables.cells import CellReader
from elmtorch.data.tables.column_roles import create_entry, infer_column_marks, infer_label_entry
from elmtorch.data.tables.declarations import Declarations
from elmtorch.data.tables.design import TableDesign
from elmtorch.data.tables.encoder import CellIssue, collect_table_marks, read_numeric_columns
from elmtorch.data.tables.finding_rows import merge_finding_rows
from elmtorch.data.tables.follow_up_dates import convert_follow_up_dates
from elmtorch.data.tables.layout import find_blank_rows
from elmtorch.data.tables.numbers import DecimalMarks, ParsedNumbers
from elmtorch.data.tables.one_hot import find_one_hot_rows
from elmtorch.data.tables.subset_column import declare_subset_column
from elmtorch.data.tables.table import UNEVALUATED_FORMULA, Table, format_rows
from elmtorch.data.tables.target_column import (
    exclude_other_classes,
    infer_multilabel_targets,
    infer_one_hot_targets,
    infer_target,
    infer_time_column,
    is_multilabel_outcome,
)
from elmtorch.data.tables.uncertain_findings import resolve_uncertain_findings
from elmtorch.data.text import factorize_categories, format_truncated_list
from elmtorch.dictionary import ColumnEntry, describe_reason
from elmtorch.metrics.multilabel import UNKNOWN
from elmtorch.outcomes import Multilabel, Ordinal, Outcome
from elmtorch.utils.errors import InputError, format_setting


@dataclass
class LabelledTable:
    """The labelled rows of a table.

    Attributes:
        design: Their dictionary, features and open questions.
        labels: Their labels; None while a question prevents reading them.
        summary: Lines about the file and the choice of the target.
        excluded_row_counts: The number of rows that are not samples, by reason.
    """

    design: TableDesign
    labels: Labels | None
    summary: list[str]
    excluded_row_counts: dict[str, int]

    def select_rows(self, rows: np.ndarray, reason: str) -> None:
        """Retain only the rows at the given indices, and count the others under ``reason``.

        Args:
            rows: Zero-based row indices.
            reason: The reason to report for the removed rows.
        """
        self.excluded_row_counts[reason] = len(self.design.table.frame) - len(rows)
        self.design.select_rows(rows)
        self.labels = self.labels and self.labels.select_rows(rows)


def read_labelled_table(
    table: Table, source: Source, declarations: Declarations, trained: Outcome | None = None
) -> LabelledTable:
    """Find the label columns, infer the other columns from the labelled rows, and encode the labels.

    Args:
        table: The table.
        source: The settings.
        declarations: The declared entries. The inferred target and time are added to them.
        trained: The outcome of the model that the table is read for, if any.
    """
    is_blank = find_blank_rows(table.frame)
    if is_blank.all():
        raise InputError(f"{table.name} has no rows.")
    table = table.select_rows(np.flatnonzero(~is_blank))
    questions = declare_subset_column(table, source, declarations)
    questions += _declare_label_columns(table, source, declarations, trained)
    table = convert_follow_up_dates(table, declarations, source.date_format)
    table = merge_finding_rows(table, declarations, trained.name if trained else source.outcome, questions)
    warnings: list[Diagnostic] = []
    table = resolve_uncertain_findings(table, source, declarations, trained, warnings)
    summary = list(table.notes)
    excluded_row_counts = dict(table.excluded_row_counts)
    if target := declarations.get_column("target"):
        time = declarations.get_column("time")
        if _has_findings(table, source, declarations, trained):
            is_labelled = _find_rows_with_findings(table, source, declarations, trained)
        else:
            is_labelled = _find_rows_with_labels(table, declarations, questions)
        label_names = "label or time" if time else "label"
        excluded_row_counts[f"No {label_names}"] = int(np.count_nonzero(~is_labelled))
        if not is_labelled.all():
            rows = table.frame.index[~is_labelled]
            message = f"Excluded {len(rows):,} row(s) with no {label_names}: {format_rows(rows)}."
            warnings.append(Diagnostic("unlabelled_rows", message, target, rows))
            table = table.select_rows(np.flatnonzero(is_labelled))
        summary.append(_describe_label_columns(declarations, target, time))
    design = TableDesign(table, source, declarations, is_for_model=trained is not None)
    labels = _encode_table_labels(design, trained, questions) if target else None
    design.questions[:0] = questions
    design.warnings[:0] = warnings
    return LabelledTable(design, labels, summary, excluded_row_counts)


def _declare_label_columns(
    table: Table, source: Source, declarations: Declarations, trained: Outcome | None
) -> list[Diagnostic]:
    """Infer the time and the target where they are not declared, and return a question if that fails."""
    outcome_name = source.outcome or (trained.name if trained else None)
    if declarations.get_column("time") is None:
        time = infer_time_column(table, outcome_name)
        if time and declarations.get_role(time) is None:
            declarations.declare(time, role="time", status="inferred", reason="follow_up_name")
    if declarations.get_column("target") is None:
        inferred_columns = (
            infer_one_hot_targets(table, declarations, outcome_name)
            or infer_multilabel_targets(table, declarations, outcome_name)
            or infer_target(table, declarations, outcome_name)
        )
        if isinstance(inferred_columns, Diagnostic):
            return [inferred_columns]
        targets, reason = inferred_columns
        for target in [targets] if isinstance(targets, str) else targets:
            is_kept = target in declarations.kept_columns
            declarations.declare(
                target, role="target", status="inferred", reason="keep" if is_kept else reason
            )
    if declarations.get_column("time") is None:
        exclude_other_classes(table, declarations)
    return []


def _has_findings(table: Table, source: Source, declarations: Declarations, trained: Outcome | None) -> bool:
    """Return whether the target marks or lists findings, so that a blank cell may be a label."""
    first_target, *other_targets = declarations.get_columns("target")
    outcome_name = trained.name if trained else source.outcome
    if other_targets or outcome_name is not None:
        return bool(other_targets) or is_multilabel_outcome(outcome_name)
    may_list_findings = source.positive is None and declarations.get_column("time") is None
    return may_list_findings and lists_findings(table.frame[first_target])


def _find_rows_with_findings(
    table: Table, source: Source, declarations: Declarations, trained: Outcome | None
) -> np.ndarray:
    """Complete the targets' entries, and return a mask of the rows in which any finding is known."""
    reader = CellReader(table)
    entries = []
    for name in declarations.get_columns("target"):
        entries.append(infer_label_entry(reader, create_entry(name, declarations), declarations))
        declarations.declare(name, **vars(entries[-1]))
    columns = _read_finding_cells(reader, entries)
    if len(entries) == 1:
        findings = read_delimited_findings(
            columns.iloc[:, 0], trained if isinstance(trained, Multilabel) else None
        )
        return (findings.values != UNKNOWN).any(axis=1)
    mark = None if str(source.positive) in columns else source.positive  # it may name a one-hot class
    may_be_classes = mark is None and not is_multilabel_outcome(trained.name if trained else source.outcome)
    if may_be_classes and (is_marked := find_one_hot_rows(columns)) is not None:
        return is_marked
    return (read_indicators(columns, mark) != UNKNOWN).any(axis=1)


def _read_finding_cells(reader: CellReader, entries: list[ColumnEntry]) -> pd.DataFrame:
    """Return the target columns, with "?" for a declared missing value, which a blank cell may not be."""
    columns = {}
    for entry in entries:
        cells = reader.get_labelled_cells(entry)
        is_masked = reader.get_cells(entry).isna() & reader.table.frame[entry.name].notna()
        columns[entry.name] = cells.astype(object).mask(is_masked, "?") if is_masked.any() else cells
    return pd.DataFrame(columns)


def _find_rows_with_labels(
    table: Table, declarations: Declarations, questions: list[Diagnostic]
) -> np.ndarray:
    """Complete the label columns' entries, and return a mask of the rows with a value in each of them."""
    reader = CellReader(table)
    is_labelled = np.ones(len(table.frame), bool)
    cells_by_role = {}
    for name in declarations.get_columns("target", "time"):
        entry = infer_label_entry(reader, create_entry(name, declarations), declarations)
        declarations.declare(name, **vars(entry))
        cells = cells_by_role[entry.role] = reader.get_labelled_cells(entry)
        is_labelled &= find_labelled_rows(cells)
        if cells.dtype == object and (is_formula := (cells == UNEVALUATED_FORMULA).to_numpy()).any():
            questions.append(describe_issue(CellIssue("unparseable", cells, is_formula), is_feature=False))
            is_labelled &= ~is_formula
    targets = cells_by_role["target"]
    if not is_labelled.any():
        raise (
            AmbiguousDataError(questions)
            if questions
            else InputError(f"The label column {targets.name!r} of {table.name} is empty.")
        )
    if (
        "time" in cells_by_role
        and not is_labelled.all()
        and len(factorize_categories(targets[is_labelled])[1]) == 1
    ):
        raise InputError(
            f"{targets.name!r} or {cells_by_role['time'].name!r} is empty in "
            f"{format_rows(table.frame.index[~is_labelled])}, and all other rows have the same event value. "
            "A censored patient needs a value such as 0, and the time at which they were last seen."
        )
    return is_labelled


def _describe_label_columns(declarations: Declarations, target: str, time: str | None) -> str:
    entry = declarations.entries[target]
    line = f"Target: {format_truncated_list(map(repr, declarations.get_columns('target')), 30)}"
    if entry["status"] == "inferred" and entry["reason"] != "model":
        line += f" ({describe_reason(entry['reason'])}; choose another with {format_setting('target')})"
    if time and (start := declarations.entries[time].get("start")):
        return f"{line}. Time: from {start!r} to {time!r}, in days if they are dates."
    return f"{line}. Time: {time!r}." if time else f"{line}."


def _get_level_order(table: Table, target: ColumnEntry) -> list[str]:
    """Return the target's declared levels, or else its value labels in the order of their codes."""
    if target.levels or not target.value_labels:
        return target.levels or []
    _, codes = factorize_categories([*target.value_labels, *table.frame[target.name].unique()])
    return list(dict.fromkeys(target.value_labels.get(code) or code for code in codes))


def _encode_table_labels(
    design: TableDesign, trained: Outcome | None, questions: list[Diagnostic]
) -> Labels | None:
    """Encode the labels, and record their classes in the dictionary. Questions are appended to the list."""
    reader = design.reader
    target = design.dictionary.get_entry("target")
    time = design.dictionary.get_entry("time")
    assert target is not None

    def infer_marks(numbers: ParsedNumbers) -> DecimalMarks:
        entries = design.dictionary.get_entries("feature") if numbers.is_ambiguous else []
        table_marks = collect_table_marks(
            reader, {entry.name: list(read_numeric_columns(reader, entry)) for entry in entries}
        )
        return infer_column_marks(design.table, numbers, table_marks, design.source.decimal)

    entries = design.dictionary.get_entries("target")
    has_findings = _has_findings(design.table, design.source, design.declarations, trained)
    finding_cells = _read_finding_cells(reader, entries) if has_findings else None
    raw = RawLabels(
        targets=reader.get_labelled_cells(target) if finding_cells is None else finding_cells[target.name],
        indicators=finding_cells if len(entries) > 1 else None,
        times=None if time is None else reader.get_cells(time),
        order=_get_level_order(design.table, target),
        is_typed=target.name in design.table.added_columns,
        exempt_columns=design.declarations.kept_columns,
        infer_marks=infer_marks,
    )
    try:
        labels = encode_labels(raw, design.source, trained)
    except AmbiguousDataError as error:
        questions += error.questions
        # A provisional outcome or event lets the search for leakage add its questions to the same message.
        first_resolutions = [question.resolutions[0] for question in error.questions if question.resolutions]
        settings = {
            name: value for resolution in first_resolutions for name, value in resolution.settings.items()
        }
        if not (settings and settings.keys() <= {"outcome", "positive", "competing"}):
            return None
        try:
            labels = encode_labels(raw, replace(design.source, **settings), trained)
        except AmbiguousDataError as next_error:
            questions += next_error.questions
            return None
    if has_findings or isinstance(labels.outcome, Multilabel):  # a rare combination could identify a patient
        changes: dict[str, Any] = {"type": "categorical" if len(entries) > 1 else "text", "levels": None}
        design.dictionary = design.dictionary.update_entries({entry.name: changes for entry in entries})
        return labels
    is_regression = "amount" in labels.outcome.label_types
    levels = None if is_regression else factorize_categories(raw.targets)[1]
    if isinstance(labels.outcome, Ordinal):
        levels = labels.outcome.classes
    changes = {"type": "numeric" if is_regression else "categorical", "levels": levels}
    design.dictionary = design.dictionary.update_entries({target.name: changes})
    return labels
