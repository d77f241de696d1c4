"""The inference of a table's data dictionary, shared by files, image manifests and the estimators."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from elmtorch.data.diagnostics import Diagnostic, mark_ambiguous
from elmtorch.data.grouping.grouping import Grouping, GroupingOptions
from elmtorch.data.source import Source
from elmtorch.data.tables.cell_questions import check_sentinels, describe_issue, find_unreadable_columns
from elmtorch.data.tables.cells import CellReader
from elmtorch.data.tables.column_roles import infer_columns
from elmtorch.data.tables.declarations import Declarations
from elmtorch.data.tables.encoder import encode_features
from elmtorch.data.tables.leakage import find_target_leakage
from elmtorch.data.tables.missing_values import mask_missing
from elmtorch.data.tables.patient_columns import find_table_groups
from elmtorch.data.tables.table import Table
from elmtorch.data.tables.visit_rows import VisitRows, find_visit_rows
from elmtorch.data.text import format_truncated_list
from elmtorch.dictionary import DataDictionary, PatientRule, Role, describe_reason
from elmtorch.outcomes import Outcome
from elmtorch.schema import Column, Schema
from elmtorch.utils.errors import InputError

MAX_LISTED_FINDINGS = 10  # of one kind; a wide table may have hundreds
_NON_PATIENT_SOURCES = ("file name", "folder", "index")


class TableDesign:
    """A table's dictionary while it is being inferred, and the features that the dictionary gives.

    The constructor infers the columns. The methods then infer what depends on the features or the labels.

    Args:
        table: The rows to learn from.
        source: The settings.
        declarations: The declared entries.
        is_for_model: Whether the features are a trained model's. Its cells are then flagged, not questioned.

    Attributes:
        reader: The current rows.
        dictionary: The entries inferred so far.
        features: The encoded features of the current rows.
        identifiers: The columns that hold IDs, running numbers or personal details.
        questions: What must be answered before the table can be used.
        warnings: What may be wrong, but needs no answer.
    """

    def __init__(
        self, table: Table, source: Source, declarations: Declarations, is_for_model: bool = False
    ) -> None:
        self.source = source
        self.declarations = declarations
        self.is_for_model = is_for_model
        self.reader = CellReader(table)
        columns = infer_columns(self.reader, declarations, source.decimal)
        self.identifiers = columns.identifiers
        self.questions = columns.questions
        self.warnings = columns.warnings
        self.dictionary = DataDictionary(
            columns=columns.entries, file_format=table.file_format, is_positional=not table.has_header
        )
        entries = self.dictionary.get_entries("feature")
        if is_for_model:  # in the model's order, which is that of the declarations
            entry_by_name = {entry.name: entry for entry in entries}
            entries = [entry_by_name[name] for name in declarations.get_columns("feature")]
        self.features = encode_features(self.reader, entries, source.decimal)
        if is_for_model:
            self.questions += find_unreadable_columns(self.features)
            return
        self.questions += map(describe_issue, self.features.issues)
        probable, possible = check_sentinels(self.features, table.frame.index, declarations.kept_columns)
        self.questions += probable
        self.warnings += possible[:MAX_LISTED_FINDINGS]

    @property
    def table(self) -> Table:
        """The current rows."""
        return self.reader.table

    def select_rows(self, rows: np.ndarray) -> None:
        """Retain only the rows at the given indices.

        Args:
            rows: Zero-based row indices.
        """
        self.reader = CellReader(self.table.select_rows(rows))
        self.features = self.features.select_rows(rows)

    def remove_features(self, names: Collection[str], role: Role, reason: str) -> None:
        """Give the named columns a role other than "feature", with the given reason code.

        Args:
            names: The names of the columns.
            role: Their new role.
            reason: The reason code for the data dictionary.
        """
        changes = {name: {"role": role, "reason": reason, "status": "inferred"} for name in names}
        self.dictionary = self.dictionary.update_entries(changes)
        self.features = self.features.drop_columns(names)

    def raise_if_featureless(self) -> None:
        """Raise if no column is a feature, unless an answer to a question could change that."""
        if not self.features.columns and not self.questions:
            raise InputError(
                f"{self.table.name} has no column to learn from. {self.describe_excluded()}".strip()
            )

    def get_covariate_frame(self, excluded_roles: Sequence[Role] = ("target", "time")) -> pd.DataFrame:
        """Return the columns that have none of the given roles, with their own missing values masked.

        Args:
            excluded_roles: The roles of the columns to omit.
        """
        frame = self.table.frame.drop(
            columns=[entry.name for entry in self.dictionary.get_entries(*excluded_roles)]
        )
        masked = {
            name: mask_missing(frame[name], declared["missing"])
            for name, declared in self.declarations.entries.items()
            if declared.get("missing") and name in frame
        }
        return frame.assign(**masked)

    def create_grouping_options(self, class_count: int) -> GroupingOptions:
        """Return the declared settings for grouping, for an outcome with ``class_count`` classes.

        Args:
            class_count: The number of classes of the target.
        """
        names = []
        for name in self.source.not_patient:
            # New rows may lack the column.
            is_optional = self.is_for_model and not self.table.match_column(name)
            is_column = not (is_optional or str(name).lower() in _NON_PATIENT_SOURCES)
            names.append(self.table.find_column(name, "not_patient") if is_column else name)
        self.dictionary = replace(self.dictionary, not_patient=tuple(map(str, names)))
        group_column = self.declarations.get_column("group")
        names += [name for name in self.declarations.not_patient if name != group_column]
        return GroupingOptions(
            group_column=group_column,
            find_patients=not self.source.has_no_patients,
            patient_pattern=self.source.patient_pattern,
            not_patient=names,
            near_duplicates=self.source.relatives,
            class_count=class_count,
            rules=self.declarations.patient_rules,
        )

    def find_groups(self, options: GroupingOptions, labels: np.ndarray | None) -> Grouping:
        """Find the patients and duplicates. ``record_groups`` enters the result in the dictionary.

        Args:
            options: The output of ``create_grouping_options``.
            labels: The encoded labels, if they could be read.
        """
        return find_table_groups(
            self.get_covariate_frame(("target", "time", "site", "date", "split")),
            self.features.values,
            self.features.columns,
            identifiers=self.identifiers,
            declared_features=self.declarations.get_columns("feature"),
            options=options,
            labels=labels,
        )

    def record_groups(self, grouping: Grouping) -> None:
        """Enter the patient rules in the dictionary, and remove the ID columns from the features.

        Args:
            grouping: The result of the patient search and the duplicate search.
        """
        undeclared = [name for name in grouping.patient_columns if self.declarations.get_role(name) is None]
        self.remove_features(undeclared, "excluded", "redundant_id")
        self.record_rules(grouping.rules)

    def record_rules(self, rules: Sequence[PatientRule]) -> None:
        """Enter the patient rules in the dictionary, and give their columns the role "patient".

        Args:
            rules: The rules that read a patient ID from a column, a path or a DICOM tag.
        """
        changes = {
            rule.column: {"role": "patient", "type": "text", "reason": rule.reason, "status": rule.status}
            for rule in rules
            if rule.source == "column"
            and rule.column
            and self.declarations.get_role(rule.column) not in ("patient", "group")
        }
        self.dictionary = replace(self.dictionary.update_entries(changes), patient_rules=list(rules))

    def find_visit_rows(self, labels: np.ndarray, patient_groups: np.ndarray | None) -> VisitRows | None:
        """Detect several rows per patient in a survival table, and exclude the columns that index them.

        Args:
            labels: ``[rows, 2]`` times and events.
            patient_groups: ``[rows]`` numbers that a patient's rows share, if known.
        """
        visits = find_visit_rows(self.get_covariate_frame(), labels, patient_groups)
        if visits is not None:
            features = {column.source for column in self.features.columns}
            undeclared = features.intersection(visits.excluded_columns) - self.declarations.kept_columns
            self.remove_features(undeclared, "excluded", "visit_index")
        return visits

    def check_leakage(
        self, outcome: Outcome, labels: np.ndarray, groups: np.ndarray, target_name: object
    ) -> list[Diagnostic]:
        """Look for features that reveal the label, and exclude those that were recorded after baseline.

        A feature that the user listed or kept by name, and a column of a bare array, gets only a warning.

        Args:
            outcome: What the labels describe.
            labels: The encoded labels of the current rows.
            groups: ``[rows]`` numbers that a patient's rows share.
            target_name: The name of the label column.

        Returns:
            The questions that a study must have answered.
        """
        schema = Schema(outcome=outcome, columns=self.features.columns)
        findings = find_target_leakage(self.features.values, schema, labels, groups, target_name)
        questions = []
        for finding in findings:
            reason = self.declarations.entries.get(finding.column, {}).get("reason")
            if reason == "keep":
                continue
            if finding.is_certain and reason != "features" and not self.table.is_array:
                questions.append(finding.diagnostic)
                if finding.is_post_baseline and len(self.features.columns) > 1:
                    self.remove_features([finding.column], "excluded", finding.reason)
            elif len(self.warnings) < 2 * MAX_LISTED_FINDINGS:
                self.warnings.append(finding.diagnostic)
        return questions

    def build_dictionary(self, questions: Sequence[Diagnostic] = ()) -> DataDictionary:
        """Return the dictionary to store, with the columns of the open questions marked as ambiguous.

        Only features and the target retain their levels and labels, which could name a patient.

        Args:
            questions: The diagnostics that a setting must resolve.
        """
        private: dict[str, dict[str, Any]] = {
            entry.name: {"levels": None, "value_labels": {}}
            for entry in self.dictionary.columns
            if entry.role not in ("feature", "target") and (entry.levels or entry.value_labels)
        }
        dictionary = self.dictionary.update_entries(private)
        if self.table.is_array:  # new rows will not have the columns that were passed apart
            dictionary = dictionary.update_entries(
                {name: {"reason": "argument"} for name in self.table.added_columns}
            )
        return mark_ambiguous(dictionary, [*self.questions, *questions])

    def describe_features(self) -> list[str]:
        """Return lines that list the features, the excluded columns and the missing cells."""
        columns = self.features.columns
        names = list(map(_describe_feature, columns, self.features.values.T, strict=True))
        missing_counts = np.isnan(self.features.values).sum(axis=0).tolist()
        by_column = [
            f"{column.name} {count:,}" for column, count in zip(columns, missing_counts, strict=True) if count
        ]
        missing = f"{sum(missing_counts):,} ({format_truncated_list(by_column, 10)})" if by_column else "none"
        lines = [
            f"Features ({len(names):,}): {format_truncated_list(names, 30)}.",
            self.describe_excluded(),
            *self.features.format_notes(),
            f"Missing cells: {missing}.",
        ]
        return list(filter(None, lines))

    def describe_excluded(self) -> str:
        """Return a line that lists the columns that are neither features nor labels, or ""."""
        entries = self.dictionary.get_entries("patient", "group", "site", "date", "split", "excluded")
        described = [
            f"{entry.name} ({describe_reason(entry.reason) if entry.role == 'excluded' else entry.role})"
            for entry in entries
        ]
        return f"Not features: {format_truncated_list(described, 30)}." if described else ""


def _describe_feature(column: Column, codes: np.ndarray) -> str:
    """Return the name, and any category count. A code for rare or unseen categories counts if it occurs."""
    if not column.categories:
        return column.name
    category_count = len(column.categories) - sum(code not in codes for code in column.pooled_codes)
    return f"{column.name} ({category_count} {'category' if category_count == 1 else 'categories'})"
