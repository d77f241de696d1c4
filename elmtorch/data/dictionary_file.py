"""The data dictionary as a YAML file that the user can read, edit and pass back."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, get_args

import yaml

from elmtorch.data.diagnostics import Diagnostic
from elmtorch.data.source import Source
from elmtorch.data.subsets import NO_SPLIT, is_split_keyword
from elmtorch.dictionary import (
    ColumnEntry,
    ColumnType,
    DataDictionary,
    PatientRule,
    PatientSource,
    Role,
    Span,
    describe_reason,
)
from elmtorch.utils.errors import InputError, format_setting, validate_choice

UNDECIDED = "?"  # the role of a column with an open question, which declares nothing
MAX_FILE_BYTES = 64 * 2**20  # ample for the largest table, of 100,000 columns

# The settings that no column entry can express, and their types.
_SETTING_TYPES: dict[str, type] = {
    **dict.fromkeys(["outcome", "positive", "competing", "group", "patient_pattern", "target", "join"], str),
    **dict.fromkeys(["encoding", "sheet", "decimal", "split"], str),
    **dict.fromkeys(["header", "transpose", "relatives", "skip_absent"], bool),
    **dict.fromkeys(["filter", "join_key", "not_patient", "order", "subgroups", "drop"], list),
}
_ONE_OR_MORE_SETTINGS = ("positive", "competing")  # these may also be lists
_ENTRY_TYPES: dict[str, type] = {
    **dict.fromkeys(["role", "type", "date_format", "start", "decimal"], str),
    **dict.fromkeys(["levels", "missing"], list),
    **dict.fromkeys(["value_labels", "part"], dict),
    "keep": bool,
}
_PART_TYPES: dict[str, type] = {"span": str, "start": int, "stop": int, "pattern": str}
_RULE_TYPES: dict[str, type] = {"source": str, "column": str, "level": int, **_PART_TYPES}
_SECTION_TYPES: dict[str, type] = {"settings": dict, "columns": dict, "patients": list}
_CHOICES = {
    "role": [*get_args(Role.__value__), UNDECIDED],
    "type": get_args(ColumnType.__value__),
    "source": get_args(PatientSource.__value__),
    "span": get_args(Span.__value__),
    "decimal": ["point", "comma"],
}
_TYPE_NAMES = {str: "text", bool: "true or false", int: "an integer", list: "a list", dict: "a mapping"}
_HEADER = """\
# The data dictionary of {name}. Edit it, and pass it as {setting}.
# What it states is declared, and what it omits is inferred.
#   role:    {roles}
#   type:    {types}
#   missing: [999] reads those values as missing
#   keep:    true accepts a feature as it is, despite extreme values or a suspicion of leakage
# Answer a QUESTION with one of its settings, or by editing its column, whose role is "?" meanwhile.
"""


class _TextLoader(yaml.CBaseLoader):
    """Reads every scalar as text, so that names such as ``no`` and ``007`` keep their spelling."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = set()
        for key, _ in node.value:
            if str(key.value) in keys:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
            keys.add(str(key.value))
        return super().construct_mapping(node, deep)


def apply_dictionary_file(source: Source) -> Source:
    """Read and validate ``source.dictionary``, and apply its settings where ``source`` has none.

    Args:
        source: The data's path and reading settings.

    Returns:
        A copy of ``source`` whose ``dictionary`` is a mapping with the sections "columns" and "patients".
    """
    if source.dictionary is None:
        return source
    sections = _validate_sections(
        source.dictionary if isinstance(source.dictionary, Mapping) else _load_yaml(source.dictionary)
    )
    defaults = Source()
    changes: dict[str, Any] = {}
    for name, value in sections.pop("settings").items():
        current = getattr(source, name)
        if _SETTING_TYPES[name] is list and name != "order":  # two orders cannot be merged
            changes[name] = list(dict.fromkeys([*value, *current]))
        elif current == getattr(defaults, name):
            changes[name] = value
    targets = [name for name, entry in sections["columns"].items() if entry.get("role") == "target"]
    if source.target is None and len(targets) == 1:  # it locates the header, and overrides the catalog's
        changes["target"] = targets[0]
    return replace(source, **changes, dictionary=sections)


def read_patient_rules(source: Source) -> list[PatientRule]:
    """Return the rules in the "patients" section of a source that ``apply_dictionary_file`` returned.

    Args:
        source: The data's path and reading settings.
    """
    rules = source.dictionary["patients"] if isinstance(source.dictionary, Mapping) else []
    return [PatientRule(**rule, status="declared", reason="dictionary") for rule in rules]


def format_dictionary_file(
    dictionary: DataDictionary, source: Source, questions: Sequence[Diagnostic] = ()
) -> str:
    """Format a dictionary as commented YAML.

    Args:
        dictionary: The entries to write.
        source: The settings that it was inferred with. Those that no entry expresses are written too.
        questions: The open questions, which become comments above their columns.
    """
    header = _HEADER.format(
        name=_to_one_line(Path(source.path).name),
        setting=format_setting("dictionary"),
        roles=", ".join(get_args(Role.__value__)),
        types=", ".join(get_args(ColumnType.__value__)),
    )
    column_names = {entry.name for entry in dictionary.columns}
    comments_by_column: dict[str | None, list[str]] = {}
    for question in questions:
        column = question.column if question.column in column_names else None
        comments = comments_by_column.setdefault(column, [])
        comments.append(f"# QUESTION: {_to_one_line(question.message)}")
        comments += [f"#   {_to_one_line(str(resolution))}" for resolution in question.resolutions]
    lines = [header, *comments_by_column.get(None, [])]
    if settings := _collect_settings(source, dictionary):
        lines += ["settings:", *(f"  {name}: {_format_value(value)}" for name, value in settings.items())]
    column_rules = {
        rule.column: rule for rule in reversed(dictionary.patient_rules) if rule.source == "column"
    }
    if dictionary.columns:
        lines.append("columns:")
    for entry in dictionary.columns:
        lines += [f"  {comment}" for comment in comments_by_column.get(entry.name, [])]
        declared = dict(_list_entry_fields(entry, column_rules.get(entry.name)))
        comment = f"{entry.status}: {describe_reason(entry.reason)}"
        lines.append(f"  {_format_value(entry.name)}: {_format_value(declared)}  # {comment}")
    other_rules = [rule for rule in dictionary.patient_rules if rule not in column_rules.values()]
    if other_rules := [rule for rule in other_rules if rule.status != "ambiguous"]:
        lines.append("patients:  # to rule a source out, remove it and list it under settings: not_patient")
        for rule in other_rules:
            declared = _get_rule_fields(rule, _RULE_TYPES)
            lines.append(f"  - {_format_value(declared)}  # {rule.status}: {describe_reason(rule.reason)}")
    return "\n".join(lines) + "\n"


def _load_yaml(path: str | Path) -> Any:
    path = Path(path).expanduser()
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"The dictionary {path} is larger than the limit of {MAX_FILE_BYTES:,} bytes.")
        return yaml.load(path.read_bytes(), _TextLoader) or {}
    except OSError as error:
        raise InputError(f"Could not read the dictionary {path}: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"The dictionary {path}{line} is not valid YAML: {error.problem}.") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"The dictionary {path} is not valid YAML: {str(error).splitlines()[0]}.") from None


def _validate_sections(contents: object) -> dict[str, Any]:
    sections = _validate_mapping(contents, _SECTION_TYPES, "the dictionary")
    columns = {}
    for name, entry in sections.get("columns", {}).items():
        location = f"the dictionary's column {name!r}"
        entry = _validate_mapping(
            {"role": entry} if isinstance(entry, str) else entry, _ENTRY_TYPES, location
        )
        if "part" in entry:
            entry["part"] = _validate_mapping(entry["part"], _PART_TYPES, f"the part of {location}")
        columns[str(name)] = entry
    rules = [_validate_mapping(rule, _RULE_TYPES, "a patient rule") for rule in sections.get("patients", [])]
    if any("source" not in rule for rule in rules):
        raise InputError("Each of the dictionary's patient rules needs a source, such as file_name.")
    settings = _validate_mapping(sections.get("settings", {}), _SETTING_TYPES, "the dictionary's settings")
    return {"settings": settings, "columns": columns, "patients": rules}


def _validate_mapping(mapping: object, types: Mapping[str, type], location: str) -> dict[str, Any]:
    if not isinstance(mapping, Mapping):
        raise InputError(f"Expected a mapping with the keys {', '.join(types)} in {location}.")
    validated = {}
    for key, value in mapping.items():
        validate_choice(f"key in {location}:", key, types)
        if value in (None, "", "null"):
            continue
        validated[key] = _convert_value(key, value, types[key], location)
        if key in _CHOICES:
            validate_choice(f"{key} in {location}:", validated[key], _CHOICES[key])
    if "pattern" in validated:
        validated["span"] = "pattern"
    return validated


def _convert_value(key: str, value: Any, expected_type: type, location: str) -> Any:
    is_scalar = not isinstance(value, Mapping | list | tuple)
    if key in _ONE_OR_MORE_SETTINGS and isinstance(value, list | tuple):
        expected_type = list
    if expected_type is str and is_scalar:
        return str(value)
    if expected_type is bool and is_scalar and str(value).lower() in ("true", "false"):
        return str(value).lower() == "true"
    if expected_type is int and is_scalar and re.fullmatch(r"-?[0-9]{1,9}", str(value)):
        return int(value)
    if expected_type is dict and isinstance(value, Mapping):
        if key != "value_labels":
            return dict(value)
        return {str(code): _convert_value(key, label, str, location) for code, label in value.items()}
    if expected_type is list and not isinstance(value, Mapping):
        items = [value] if is_scalar else list(value)
        return items if key == "patients" else [_convert_value(key, item, str, location) for item in items]
    received = repr(value)[:60] if is_scalar else _TYPE_NAMES[dict if isinstance(value, Mapping) else list]
    raise InputError(f"{key} in {location} must be {_TYPE_NAMES[expected_type]}; got {received}.")


def _collect_settings(source: Source, dictionary: DataDictionary) -> dict[str, Any]:
    # With a table, the target and the group are roles of its columns, except for the group "none".
    defaults = Source()
    settings = {
        spec.name: getattr(source, spec.name)
        for spec in fields(Source)
        if spec.name in _SETTING_TYPES and getattr(source, spec.name) != getattr(defaults, spec.name)
    }
    if not any(entry.reason == "image_file" for entry in dictionary.columns):
        settings.pop("drop", None)  # a column of paths is excluded whether or not its images are read
    if dictionary.columns:
        settings.pop("target", None)
        if dictionary.get_entry("split") and not is_split_keyword(source.split, NO_SPLIT):
            settings.pop("split", None)
        if not source.has_no_patients and not source.patient_pattern:
            settings.pop("group", None)
    return settings


def _list_entry_fields(entry: ColumnEntry, rule: PatientRule | None) -> Iterator[tuple[str, Any]]:
    if entry.status == "ambiguous":
        yield "role", UNDECIDED
    else:
        yield "role", entry.role
        if entry.role in ("feature", "date") or entry.type == "date":
            yield "type", entry.type
        if entry.role == "feature" and entry.levels:
            yield "levels", entry.levels
        if entry.date_format and entry.role in ("feature", "date"):  # otherwise it may be a guess
            yield "date_format", entry.date_format
        if entry.start:
            yield from (("start", entry.start), ("date_format", entry.date_format))
        if rule is not None and (part := _get_rule_fields(rule, _PART_TYPES)):
            yield "part", part
    if entry.missing:
        yield "missing", entry.missing
    if entry.value_labels:
        yield "value_labels", entry.value_labels
    if entry.reason == "keep":
        yield "keep", True


def _get_rule_fields(rule: PatientRule, names: Mapping[str, type]) -> dict[str, Any]:
    defaults = {spec.name: spec.default for spec in fields(PatientRule)}
    return {name: getattr(rule, name) for name in names if getattr(rule, name) != defaults[name]}


def _format_value(value: Any) -> str:
    """Format a value on one line. Text is quoted unless it is a plain word."""
    if isinstance(value, Mapping):
        pairs = (f"{_format_value(key)}: {_format_value(item)}" for key, item in value.items())
        return f"{{{', '.join(pairs)}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(_format_value, value))}]"
    if not isinstance(value, str):
        return str(value).lower()
    if re.fullmatch(r"\w+([ .-]\w+)*", value):
        return value
    return yaml.dump(value, default_style='"', allow_unicode=True, width=math.inf).strip()


def _to_one_line(text: str) -> str:
    return " ".join("".join(character if character.isprintable() else " " for character in text).split())
