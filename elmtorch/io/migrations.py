"""Migrations of model files and checkpoints of earlier formats, with one function for each version step.

They operate on stored builtin types and tensors and refer to no current class, so that later changes to the
package cannot alter them.
"""

import ast
import re
from typing import Any

import torch
from torch import Tensor

from elmtorch.schema import LEGACY_READER_SETTINGS

type PackedModel = dict[str, Any]
type ColumnEntries = dict[str, dict[str, Any]]  # the stored entries of a data dictionary, by column name

_CLASSIFICATION_KEYS = ("classes", "positive", "positive_is_guess")
# Before format 4, the source of a patient rule was stored as its display text.
_PATIENT_SOURCES_BY_TEXT = {
    "column": "column",
    "items'": "item",
    "the index": "index",
    "given": "argument",
    "folder": "folder",
    "folder's path": "folder_path",
    "file name": "file_name",
    "DICOM PatientID": "dicom_patient",
    "DICOM study": "dicom_study",
}


def migrate_model(packed: PackedModel) -> PackedModel:
    """Return a packed model in the current format.

    Args:
        packed: A packed model in the current format or any earlier one. It is not modified.
    """
    for version, migrate in ((3, _migrate_to_format_3), (4, _migrate_to_format_4), (5, _migrate_to_format_5)):
        if packed["format_version"] < version:
            packed = migrate(packed) | {"format_version": version}
    return packed


def migrate_checkpoint(checkpoint: dict[str, Any]) -> None:
    """Move the training state into the optimizer state, which was empty before format 3.

    Args:
        checkpoint: A Lightning checkpoint of any format. It is modified in place.
    """
    if checkpoint.get("optimizer_states") == []:
        checkpoint["optimizer_states"] = [{"training": checkpoint.get("training")}]


def extract_embedded_hashes(record_state: dict[str, Any]) -> list[Tensor]:
    """Return the hashes of the training and validation samples that a checkpoint of format 1 contains.

    Later formats store them in a separate file, and give an empty list.

    Args:
        record_state: The checkpoint's training record.
    """
    if "train_hashes" not in record_state:
        return []
    return [record_state["train_hashes"], record_state["validation_hashes"]]


def _migrate_to_format_3(packed: PackedModel) -> PackedModel:
    """Add the outcome type, the linear trend and the prediction interval, which formats 1 and 2 lack."""
    schema = dict(packed["description"]["schema"])
    weights = dict(packed["weights"])
    prior = weights["prior"]
    weights["span"] = weights["limits"]
    weights["trend"] = prior.new_zeros(0, len(prior))
    if schema["images"] is not None:  # each slice was a sample, and a volume was always sliced axially
        schema["images"] = schema["images"] | {"pool": False, "plane": "axial"}
    if schema["classes"]:
        schema["outcome"] = "classes"
    else:  # an empty list of classes marked a regressor
        schema = {key: value for key, value in schema.items() if key not in _CLASSIFICATION_KEYS}
        schema["outcome"] = "regression"
        weights["margins"] = prior.new_full((2, len(prior)), torch.nan)
        weights["floor"] = torch.full_like(prior, -torch.inf)
    return _replace_schema(packed, schema) | {"weights": weights}


def _migrate_to_format_4(packed: PackedModel) -> PackedModel:
    """Replace the schema's ``reading`` mapping with a data dictionary."""
    schema = dict(packed["description"]["schema"])
    reading = schema.pop("reading")
    patient_rules = [_convert_patient_rule(*rule) for rule in reading.get("patient", [])]
    entries = _create_column_entries(schema, reading, patient_rules)
    for setting in reading.get("missing", []):
        _add_missing_code(entries, setting, schema.get("classes", []))
    schema["dictionary"] = {
        "columns": [{"name": name, **entry} for name, entry in entries.items()],
        "patient_rules": patient_rules,
        "sample_id": reading.get("id"),
        "file_format": {key: reading.get(key) for key in ("encoding", "sheet", "header")},
        "is_positional": bool(reading.get("layout")),
        "pools_slices": bool(reading.get("pooled")),
    }
    return _replace_schema(packed, schema)


def _migrate_to_format_5(packed: PackedModel) -> PackedModel:
    """Add the image settings that reproduce how earlier formats read scans."""
    schema = dict(packed["description"]["schema"])
    if schema["images"] is not None:
        schema["images"] = LEGACY_READER_SETTINGS | schema["images"]
    return _replace_schema(packed, schema)


def _replace_schema(packed: PackedModel, schema: dict[str, Any]) -> PackedModel:
    return packed | {"description": packed["description"] | {"schema": schema}}


def _convert_patient_rule(source_text: str, span: str, start: int, stop: int | None) -> dict[str, Any]:
    """Convert a rule whose source is display text, such as "folder" or "column 'ID'"."""
    rule: dict[str, Any] = {"span": span, "start": start, "stop": stop}
    if match := re.fullmatch(r"(column|items') (.+)", source_text):
        source_text, column_text = match.groups()
        is_quoted = column_text[0] in "'\""
        rule["column"] = ast.literal_eval(column_text) if is_quoted else column_text
    rule["source"] = _PATIENT_SOURCES_BY_TEXT[source_text]
    return rule


def _create_column_entries(
    schema: dict[str, Any], reading: dict[str, Any], patient_rules: list[dict[str, Any]]
) -> ColumnEntries:
    entries: ColumnEntries = {name: {"role": "excluded"} for name in reading.get("layout") or []}
    for rule in patient_rules:
        if rule["source"] == "column":
            entries[rule["column"]] = {"role": "patient", "type": "text"}
    for column in schema["columns"]:
        entry = entries.setdefault(column.get("pair") or column["name"], {})
        entry |= {"role": "feature", "type": _get_column_type(column), "levels": column["categories"]}
        if decimal_marks := reading.get("marks", {}).get(column["name"]):
            entry["decimal_marks"] = decimal_marks
    for role in ("target", "time"):
        if role in reading:
            entries[reading[role]] = {"role": role}
    return entries


def _get_column_type(column: dict[str, Any]) -> str:
    if column.get("pair"):
        return "pair"
    return "numeric" if column["categories"] is None else "categorical"


def _add_missing_code(entries: ColumnEntries, setting: str, class_names: list[str]) -> None:
    """Apply a ``missing`` setting, VALUE or COLUMN=VALUE, to ``entries``. Either part may contain "="."""
    names_by_key = {_normalize_name(name): name for name in entries}
    column_names = [name for name, entry in entries.items() if entry["role"] in ("feature", "time", "target")]
    value = setting
    for separator in re.finditer("=", setting):
        key = _normalize_name(re.sub(r" \([12] of 2\)$", "", setting[: separator.start()]))
        if key in names_by_key:
            column_names = [names_by_key[key]]
            value = setting[separator.end() :]
    for name in column_names:
        is_class_name = entries[name]["role"] == "target" and value in class_names
        if not is_class_name:
            entries[name].setdefault("missing", []).append(value)


def _normalize_name(name: str) -> str:
    return " ".join(name.lower().replace("_", " ").split()).rstrip(".")
