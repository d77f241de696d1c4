"""What the user has declared about a table's columns, through settings or a dictionary file."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from elmtorch.data.dictionary_file import UNDECIDED, read_patient_rules
from elmtorch.data.source import Source
from elmtorch.data.subsets import DIRECTORY_SPLIT, NO_SPLIT, is_split_keyword
from elmtorch.data.tables.cells import split_pair
from elmtorch.data.tables.missing_values import match_missing
from elmtorch.data.tables.numbers import get_declared_marks
from elmtorch.data.tables.table import Table
from elmtorch.data.text import format_truncated_list
from elmtorch.dictionary import DataDictionary, PatientRule, Role
from elmtorch.utils.errors import InputError, format_setting

SINGLE_COLUMN_ROLES: tuple[Role, ...] = ("target", "time", "group", "site", "date", "split")
_PAIR_SUFFIX = re.compile(r" \([12] of 2\)$")


@dataclass
class Declarations:
    """The declared part of a data dictionary. Inference fills in the rest.

    Attributes:
        entries: By column name, the declared fields of its ``ColumnEntry``.
        kept_columns: The columns whose extreme values are declared to be real.
        shared_missing: The missing values that were declared for no particular column.
        patient_rules: The declared ways of identifying patients.
        lists_features: Whether all the features are declared, so that no other column is one.
        not_patient: The sources that a trained model's settings ruled out as patient IDs.
    """

    entries: dict[str, dict[str, Any]] = field(default_factory=dict)
    kept_columns: set[str] = field(default_factory=set)
    shared_missing: list[str] = field(default_factory=list)
    patient_rules: list[PatientRule] = field(default_factory=list)
    lists_features: bool = False
    not_patient: tuple[str, ...] = ()

    def declare(self, name: str, /, **entry_fields: Any) -> None:
        """Declare fields of a column's entry, replacing any earlier declaration of them."""
        entry_fields.pop("name", None)
        self.entries.setdefault(name, {}).update(entry_fields)

    def get_role(self, name: str) -> Role | None:
        """Return a column's declared role, or None.

        Args:
            name: The column's name.
        """
        return self.entries.get(name, {}).get("role")

    def get_columns(self, *roles: Role) -> list[str]:
        """Return the columns that are declared to have one of the roles."""
        return [name for name, entry in self.entries.items() if entry.get("role") in roles]

    def get_column(self, role: Role) -> str | None:
        """Return the column that is declared to have the role, or None.

        Args:
            role: A column role, such as "target" or "patient".
        """
        return next(iter(self.get_columns(role)), None)

    def get_missing(self, name: str) -> list[str]:
        """Return the missing values that were declared for a feature, or for every feature.

        Args:
            name: The column's name.
        """
        return [*self.entries.get(name, {}).get("missing", []), *self.shared_missing]

    def add_missing(self, name: str, values: Sequence[str]) -> None:
        """Declare further missing values of a column.

        Args:
            name: The column's name.
            values: The values to treat as missing, as text.
        """
        self.declare(
            name, missing=list(dict.fromkeys([*self.entries.get(name, {}).get("missing", []), *values]))
        )


def resolve_declarations(table: Table, source: Source) -> Declarations:
    """Collect the declarations about a training table. Settings override the dictionary file.

    Args:
        table: The table.
        source: The settings, as ``apply_dictionary_file`` returns them.
    """
    declarations = Declarations(patient_rules=read_patient_rules(source))
    for name, entry in _get_file_entries(source).items():
        _declare_file_entry(declarations, table.find_column(name, "dictionary"), entry)
    for role in SINGLE_COLUMN_ROLES:
        if role != "target" and len(names := declarations.get_columns(role)) > 1:
            raise InputError(f"Only one column may have the role {role}; got {format_truncated_list(names)}.")
    _declare_features(declarations, table, source)
    _declare_roles(declarations, table, source, SINGLE_COLUMN_ROLES)
    split_roles = [role for role in ("site", "date") if declarations.get_column(role)]
    if source.split is not None and not is_split_keyword(source.split, NO_SPLIT):
        split_roles.append("split")
    if len(split_roles) > 1:
        first, second = map(format_setting, split_roles[:2])
        raise InputError(f"Give {first} or {second}, not both: each defines the splits.")
    if source.date_format and (date_column := declarations.get_column("date")):
        declarations.declare(date_column, date_format=source.date_format)
    declare_missing_values(declarations, table, source)
    return declarations


def resolve_model_declarations(table: Table, source: Source, trained: DataDictionary) -> Declarations:
    """Collect the declarations about a table that a trained model is to be scored on.

    The features are the model's. Its target, time and patient rules apply unless ``source`` overrides them.

    Args:
        table: The table, whose feature columns have the model's names.
        source: The settings, as ``apply_dictionary_file`` returns them.
        trained: The model's dictionary.
    """
    declarations = Declarations(
        patient_rules=list(trained.patient_rules), lists_features=True, not_patient=trained.not_patient
    )
    for entry in trained.get_entries("feature"):
        declarations.declare(entry.name, **vars(entry) | {"reason": "model"})
    for entry in trained.get_entries("target", "time", "group", "patient"):
        if name := table.match_column(entry.name):
            declarations.declare(name, missing=entry.missing)
            if entry.role in ("target", "time"):
                declarations.declare(name, **vars(entry) | {"reason": "model"})
            if entry.reason == "keep":
                declarations.kept_columns.add(name)
    for entry in trained.get_entries("split"):
        if entry.status == "declared" and (name := table.match_column(entry.name)):
            declarations.declare(name, role="split", reason="model")
    for name, entry_fields in _get_file_entries(source).items():
        if entry_fields.get("role") == "group" and (column := table.match_column(name)):
            declarations.declare(column, role="group", reason="dictionary")
    _declare_roles(declarations, table, source, ("target", "time", "group"))
    declarations.kept_columns.update(filter(None, map(table.match_column, source.keep)))
    declare_missing_values(declarations, table, source, trained)
    return declarations


def declare_missing_values(
    declarations: Declarations, table: Table, source: Source, trained: DataDictionary | None = None
) -> None:
    """Add ``source.missing``, whose items are VALUE or COLUMN=VALUE, to the declarations.

    Args:
        declarations: Updated in place.
        table: The table. An item that matches none of its cells is an error.
        source: The settings.
        trained: A model's dictionary. The items that it already holds need not match a cell.
    """
    stored_values = {value for entry in trained.columns for value in entry.missing} if trained else set()
    unmatched = []
    for setting in map(str, [source.missing] if isinstance(source.missing, str) else source.missing):
        name, value = _split_missing_setting(table, setting)
        if name is None:
            declarations.shared_missing.append(value)
        else:
            declarations.add_missing(name, [value])
        is_stored = trained is not None and not stored_values.isdisjoint([value, setting.partition("=")[2]])
        if not is_stored and not any(
            contains_value(table, column, value) for column in ([name] if name else table.frame)
        ):
            unmatched.append(repr(setting))
    if unmatched:
        raise InputError(
            f"{format_setting('missing')}: no cell of {table.name} matches "
            f"{format_truncated_list(unmatched, 20)}. Give the cell's text, or COLUMN=TEXT."
        )


def find_target_columns(table: Table, target: str | int | list[str]) -> list[str]:
    """Return the columns that the ``target`` setting names.

    Args:
        table: The table.
        target: One column, or several as a list or separated by commas.
    """
    if isinstance(target, str) and not table.match_column(target):
        target = target.split(",")
    references = target if isinstance(target, list) else [target]
    return list(dict.fromkeys(table.find_columns(references, "target")))


def contains_value(table: Table, name: str, value: str) -> bool:
    """Return whether a cell of the named column, its value label or one half of its pair equals ``value``.

    Args:
        table: The table as it was read.
        name: The column's name.
        value: The declared value, as text.
    """
    cells = table.frame[name]
    if match_missing(cells, [value]).any():
        return True
    if value.lower() in map(str.lower, table.value_labels.get(name, {}).values()):
        return True
    is_text = cells.dtype.kind in "OT"
    has_pairs = is_text and cells.astype(str).str.contains("/", regex=False).any()
    return bool(has_pairs and any(match_missing(half, [value]).any() for half in split_pair(cells)))


def _get_file_entries(source: Source) -> dict[str, dict[str, Any]]:
    return source.dictionary["columns"] if isinstance(source.dictionary, Mapping) else {}


def _declare_file_entry(declarations: Declarations, name: str, entry: dict[str, Any]) -> None:
    copied = ("type", "levels", "missing", "date_format", "start", "value_labels")
    declarations.declare(name, **{key: entry[key] for key in copied if key in entry})
    if entry.get("type", "categorical") != "categorical":  # the type was edited, and these were left behind
        declarations.entries[name].pop("levels", None)
    elif "levels" in entry:
        declarations.declare(name, type="categorical")
    if "decimal" in entry:
        declarations.declare(name, decimal_marks=get_declared_marks(entry["decimal"]))
    role = entry.get("role", UNDECIDED)
    if entry.get("keep"):
        declarations.kept_columns.add(name)
        role = "feature" if role == UNDECIDED else role
    if role != UNDECIDED:
        declarations.declare(name, role=role, reason="keep" if entry.get("keep") else "dictionary")
    if role == "patient":
        part = entry.get("part", {})
        rule = PatientRule(source="column", column=name, **part, status="declared", reason="dictionary")
        declarations.patient_rules.append(rule)


def _declare_features(declarations: Declarations, table: Table, source: Source) -> None:
    listed = table.find_columns(source.features, "features")
    categorical = table.find_columns(source.categorical, "categorical")
    kept = table.find_columns(source.keep, "keep")
    declarations.lists_features = bool(listed)
    declarations.kept_columns.update(kept)
    for name in set(declarations.get_columns("feature")).difference(listed) if listed else ():
        declarations.declare(name, role="excluded", reason="not_listed")
    for name in categorical:
        declarations.declare(name, type="categorical")
    for reason, names in (
        ("categorical", [] if listed else categorical),
        ("features", listed),
        ("keep", kept),
    ):
        for name in names:
            if reason == "keep" and declarations.get_role(name) in ("target", "time"):
                declarations.declare(name, reason=reason)
            else:
                declarations.declare(name, role="feature", reason=reason)
            declarations.patient_rules = [rule for rule in declarations.patient_rules if rule.column != name]
    for name in table.find_columns(source.drop, "drop"):
        declarations.declare(name, role="excluded", reason="drop")


def _declare_roles(declarations: Declarations, table: Table, source: Source, roles: Sequence[Role]) -> None:
    role_by_column: dict[str, Role] = {}
    for role in roles:
        setting = getattr(source, role)
        if role == "time" and setting is not None:
            start, setting = _split_time_setting(table, setting)
            declarations.declare(table.find_column(setting, role), start=start)
        if setting is None or (role == "group" and source.has_no_patients):
            continue
        if role == "split" and any(is_split_keyword(setting, word) for word in (NO_SPLIT, DIRECTORY_SPLIT)):
            continue
        names = (
            find_target_columns(table, setting) if role == "target" else [table.find_column(setting, role)]
        )
        for name in names:
            if name in role_by_column:
                raise InputError(f"Column {name!r} cannot be both the {role_by_column[name]} and the {role}.")
            is_listed_feature = declarations.entries.get(name, {}).get("reason") in ("keep", "features")
            if role in ("site", "date", "split") and is_listed_feature:
                raise InputError(
                    f"Column {name!r} defines the splits as the {role}, so it cannot be a feature."
                )
            role_by_column[name] = role
    for name, role in role_by_column.items():
        for replaced in set(declarations.get_columns(role)).difference(role_by_column):
            declarations.declare(replaced, role="excluded", reason="replaced")
        is_kept = role in ("target", "time") and name in declarations.kept_columns
        declarations.declare(name, role=role, reason="keep" if is_kept else "setting")


def _split_time_setting(table: Table, setting: str | int) -> tuple[str | None, str | int]:
    """Return the start column of a setting START,END, if any, and the end column or the only one."""
    if not isinstance(setting, str) or "," not in setting or table.match_column(setting):
        return None, setting
    pairs = [(setting[: match.start()], setting[match.end() :]) for match in re.finditer(",", setting)]
    start, end = next((pair for pair in pairs if all(map(table.match_column, pair))), pairs[0])
    return table.find_column(start.strip(), "time"), end.strip()


def _split_missing_setting(table: Table, setting: str) -> tuple[str | None, str]:
    """Return the column that a setting names, if any, and the value. Either may contain an equals sign."""
    for match in re.finditer("=", setting):
        name = setting[: match.start()]
        if column := table.match_column(name) or table.match_column(_PAIR_SUFFIX.sub("", name)):
            return column, setting[match.end() :]
    return None, setting
