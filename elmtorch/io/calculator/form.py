"""The calculator's input fields, and the statistics with which it flags their values."""

from typing import Any

import numpy as np

from elmtorch.classifier import Classifier
from elmtorch.dictionary import ColumnEntry
from elmtorch.schema import POOLED_CATEGORY, Column
from elmtorch.shift import Profile
from elmtorch.shift.check import MAX_LISTED_COLUMNS


def describe_form(classifier: Classifier) -> dict[str, Any]:
    """Return a field for each column that the model uses, and the thresholds of its row flags.

    Args:
        classifier: A model of a table with named columns.
    """
    schema = classifier.schema
    profile = classifier.profile
    entry_by_name = {entry.name: entry for entry in schema.dictionary.columns}
    fields = []
    for index in classifier.support.nonzero()[:, 0].tolist():
        column = schema.columns[index]
        field = _describe_field(column, entry_by_name[column.source])
        statistics = {} if profile is None else _get_column_statistics(profile, index)
        fields.append(field | statistics | {"index": index})
    form = {"fields": fields, "columnCount": len(schema.columns), "maxListedColumns": MAX_LISTED_COLUMNS}
    if profile is None:
        return form
    return form | {
        "maxDistance": float(profile.max_distance),
        "maxNovelCount": float(profile.max_novel_count),
        "maxMissingCount": float(profile.max_missing_count),
    }


def _describe_field(column: Column, entry: ColumnEntry) -> dict[str, Any]:
    field: dict[str, Any] = {"name": column.name, "quotedName": repr(column.name)}
    if column.categories is not None:
        file_code_by_label = {label: code for code, label in entry.value_labels.items()}
        options = [
            {"code": code, "label": _format_category(name, file_code_by_label.get(name, name))}
            for code, name in enumerate(column.categories)
            if name != POOLED_CATEGORY
        ]
        pooled_code = next(iter(column.pooled_codes), None)
        return field | {"type": "category", "options": options, "pooledCode": pooled_code}
    if entry.type == "date":
        return field | {"type": "datetime-local" if "%H" in (entry.date_format or "") else "date"}
    # The marks with which a value such as 1,234 was not a decimal in training. By default only the comma.
    decimal_marks = {".": "."} if entry.decimal_marks is None else entry.decimal_marks
    ambiguous_marks = [mark for mark in ".," if decimal_marks.get(mark) != mark]
    return field | {"type": "number", "missingCodes": entry.missing, "ambiguousMarks": ambiguous_marks}


def _format_category(label: str, file_code: str) -> str:
    return label if file_code == label else f"{label} ({file_code})"


def _get_column_statistics(profile: Profile, index: int) -> dict[str, Any]:
    """Return the rounded statistics that ``Profile.find_outlying_cells`` reads, without the unknown ones."""
    limits = {
        "minimum": profile.minimum[index],
        "maximum": profile.maximum[index],
        "minMagnitude": profile.min_magnitude[index],
    }
    return {name: float(value) for name, value in limits.items() if np.isfinite(value)} | {
        "isDiscrete": bool(profile.is_discrete[index]),
        "wasComplete": bool(profile.missing_fraction[index] == 0),
    }
