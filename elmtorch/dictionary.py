"""The data dictionary: what each column of a data set means, and how its patients are identified.

Inference produces it once, encoders read nothing else, and every model stores it.
"""

from dataclasses import MISSING, dataclass, field, fields, replace
from typing import Any, Literal, Self

type Role = Literal["feature", "target", "time", "patient", "group", "site", "date", "split", "excluded"]
type ColumnType = Literal["numeric", "categorical", "pair", "date", "text"]
type Status = Literal["declared", "inferred", "ambiguous"]
type Span = Literal["whole", "fields", "runs", "numbers", "characters", "person", "fill_down", "pattern"]
type PatientSource = Literal[
    "column",
    "index",
    "folder",
    "folder_path",
    "file_name",
    "path",
    "dicom_patient",
    "dicom_study",
    "item",
    "argument",
]

# The reason codes that do not describe themselves. Models store the codes, so the text is free to change.
_REASON_DESCRIPTIONS = {
    "default": "no evidence of another role",
    "setting": "named in a setting",
    "declared": "named in a setting",
    "dictionary": "stated in the dictionary file",
    "features": "listed in features",
    "keep": "listed in keep",
    "categorical": "listed in categorical",
    "drop": "listed in drop",
    "not_listed": "not listed in features",
    "replaced": "a setting gives its role to another column",
    "argument": "passed as an argument",
    "repeated_identifier": "an ID whose values repeat",
    "dtype": "by its dtype",
    "target_name": "named like a target",
    "subset_names": "holds names such as train and test",
    "only_label": "the only column that could be a label",
    "one_hot": "these columns mark one class in each row",
    "other_class": "marks another class of the target",
    "last_column": "the last column",
    "follow_up_name": "named like a follow-up time",
    "follow_up_start": "the start of follow-up",
    "patient_name": "named like a patient ID",
    "identifier_name": "named like an ID",
    "similar_samples": "samples that share it are similar",
    "redundant_id": "another ID of the patient",
    "long_code": "long numeric code",
    "free_text": "free text or codes",
    "annotation": "unnamed and mostly empty",
    "units": "numbers with a unit",
    "visit_index": "numbers the visits",
    "accumulates": "accumulates during follow-up",
}


@dataclass(frozen=True, kw_only=True)
class ColumnEntry:
    """The meaning of one column.

    Attributes:
        name: The column's name.
        role: How the column is used.
        type: How its cells are read. A "pair" holds two numbers, as in 120/80.
        status: Whether the role was declared by the user or inferred, or a question about the column is open.
        reason: A code for why it has this role.
        levels: The categories of a categorical feature, in the order of their codes.
        missing: Cell values that mean missing, besides the standard ones.
        decimal_marks: For cells such as 1,234: the decimal mark in force, by the mark in the cell. None is
            the default, which reads 1.234 as a decimal and rejects 1,234.
        date_format: The format of a date column.
        start: For a time column that holds the end dates of follow-up, the column of the start dates.
        value_labels: The label of each code, from an SPSS, Stata or SAS file.
    """

    name: str
    role: Role = "feature"
    type: ColumnType = "numeric"
    status: Status = "inferred"
    reason: str = "default"
    levels: list[str] | None = None
    missing: list[str] = field(default_factory=list)
    decimal_marks: dict[str, str] | None = None
    date_format: str | None = None
    start: str | None = None
    value_labels: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class PatientRule:
    """How to read a patient ID from a sample.

    Attributes:
        source: Where the ID is.
        column: The name of the column, index level or item key, for those sources.
        level: For a directory, its distance from the file: 1 is the parent. None if it is not known.
        span: The unit that ``start`` and ``stop`` count: "fields", "runs", "numbers" or "characters". Else
            "whole" for the entire value, "person" for a part such as sub-01, "fill_down" for an ID on
            each first row only, or "pattern".
        start, stop: The part of the value, as in a slice.
        pattern: For the span "pattern", a regular expression whose first group is the ID.
        status: Whether the rule was declared by the user or inferred, or is in question.
        reason: A code for why it was chosen.
    """

    source: PatientSource
    column: str | None = None
    level: int | None = None
    span: Span = "whole"
    start: int = 0
    stop: int | None = None
    pattern: str | None = None
    status: Status = "inferred"
    reason: str = "default"


@dataclass(frozen=True, kw_only=True)
class FileFormat:
    """How a table file is split into cells. None means that the reader decides.

    Attributes:
        encoding: A text file's encoding.
        sheet: A workbook's sheet, by name or position.
        header: Whether the table has a row of column names.
        transpose: Whether each column of the file is a sample.
    """

    encoding: str | None = None
    sheet: str | int | None = None
    header: bool | None = None
    transpose: bool | None = None


@dataclass(frozen=True, kw_only=True)
class DataDictionary:
    """The design of a data set.

    Attributes:
        columns: An entry for each column of the table, in the table's order.
        patient_rules: How patients are identified. Samples that agree under any rule are one patient's.
        sample_id: The column that names each row in the output, if any.
        file_format: How the table file was read.
        is_positional: Whether the table had no header, so that new rows without one have its column order.
        pools_slices: Whether a sample may be a volume or series whose slices are averaged.
        not_patient: The sources that the user ruled out as patient IDs. That holds for new data too.
    """

    columns: list[ColumnEntry] = field(default_factory=list)
    patient_rules: list[PatientRule] = field(default_factory=list)
    sample_id: str | None = None
    file_format: FileFormat = field(default_factory=FileFormat)
    is_positional: bool = False
    pools_slices: bool = False
    not_patient: tuple[str, ...] = ()

    def get_entries(self, *roles: Role) -> list[ColumnEntry]:
        """Return the entries that have one of the given roles."""
        return [entry for entry in self.columns if entry.role in roles]

    def get_entry(self, role: Role) -> ColumnEntry | None:
        """Return the first entry that has the given role, or None.

        Args:
            role: A column role, such as "target" or "patient".
        """
        return next((entry for entry in self.columns if entry.role == role), None)

    def update_entries(self, changes: dict[str, dict[str, Any]]) -> Self:
        """Return a copy with fields replaced. ``changes`` maps a column's name to its new field values.

        Args:
            changes: The new field values, by column name.
        """
        columns = [
            replace(entry, **changes[entry.name]) if entry.name in changes else entry
            for entry in self.columns
        ]
        return replace(self, columns=columns)

    def to_dict(self) -> dict[str, Any]:
        """Return the dictionary as builtin types, without the fields that have their default value."""
        return _get_changed_fields(self) | {
            "columns": [_get_changed_fields(entry) for entry in self.columns],
            "patient_rules": [_get_changed_fields(rule) for rule in self.patient_rules],
            "file_format": _get_changed_fields(self.file_format),
        }

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        """Rebuild a dictionary from the output of ``to_dict``.

        Args:
            stored: The dictionary as built-in types.
        """
        nested: dict[str, Any] = {
            "columns": [ColumnEntry(**entry) for entry in stored["columns"]],
            "patient_rules": [PatientRule(**rule) for rule in stored["patient_rules"]],
            "file_format": FileFormat(**stored["file_format"]),
        }
        return cls(**stored | nested)


def describe_reason(code: str) -> str:
    """Return the description of an entry's or a rule's reason code.

    Args:
        code: The reason code.
    """
    return _REASON_DESCRIPTIONS.get(code, code.replace("_", " "))


def describe_patient_rule(rule: PatientRule) -> str:
    """Describe where a rule reads the patient ID, and why.

    Args:
        rule: The rule that reads the patient ID.
    """
    source = rule.source.replace("_", " ") + (f" {rule.column!r}" if rule.column else "")
    stop = "" if rule.stop is None else rule.stop
    parts = {
        "whole": "",
        "person": ", its numbered subject",
        "fill_down": ", filled down",
        "pattern": f", by the pattern {rule.pattern}",
    }
    part = parts.get(rule.span, f", {rule.span} [{rule.start}:{stop}]")
    return f"{source}{part} ({rule.status}: {describe_reason(rule.reason)})"


def tabulate_columns(dictionary: DataDictionary) -> dict[str, list[str]]:
    """Return the entries as a table of text, keyed by the title of each of its columns.

    Args:
        dictionary: The data dictionary.
    """
    entries = dictionary.columns
    return {
        "Column": [entry.name for entry in entries],
        "Role": [entry.role for entry in entries],
        "Type": list(map(_describe_type, entries)),
        "Status": [entry.status for entry in entries],
        "Reason": [describe_reason(entry.reason) for entry in entries],
    }


def _describe_type(entry: ColumnEntry) -> str:
    details = []
    if entry.levels:
        details.append(f"{len(entry.levels):,} levels")
    if entry.date_format:
        details.append(entry.date_format)
    if entry.start:
        details.append(f"since {entry.start}")
    if entry.missing:
        details.append(f"missing: {', '.join(entry.missing)}")
    return f"{entry.type} ({'; '.join(details)})" if details else entry.type


def _get_changed_fields(instance: Any) -> dict[str, Any]:
    return {
        spec.name: value
        for spec in fields(instance)
        if (value := getattr(instance, spec.name))
        != (spec.default if spec.default_factory is MISSING else spec.default_factory())
    }
