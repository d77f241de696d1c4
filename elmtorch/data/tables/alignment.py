"""Matching of a new table's columns to those of a trained model."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from elmtorch.data.subsets import SUBSET_COLUMN
from elmtorch.data.tables.table import Table, get_default_name
from elmtorch.data.text import format_truncated_list, normalize_names
from elmtorch.dictionary import DataDictionary
from elmtorch.schema import Schema, build_feature_columns
from elmtorch.utils.errors import InputError


def align_table(table: Table, schema: Schema) -> tuple[Table, DataDictionary]:
    """Give a table's columns the names of a model's features.

    Args:
        table: The new rows. Without a header, they have the layout of the training table.
        schema: The model's schema.

    Returns:
        The renamed table, and the model's dictionary. If the table has the two halves of a pair as
        separate columns, so has the dictionary.
    """
    table = _name_positional_columns(table, schema)
    dictionary = _split_absent_pairs(schema.dictionary, table)
    names = list(table.frame.columns)
    expected = [entry.name for entry in dictionary.get_entries("feature")]
    indices = match_columns(names, expected)
    return table.rename_columns(
        {names[index]: name for index, name in zip(indices, expected, strict=True)}
    ), dictionary


def match_columns(names: Sequence[str], expected: Sequence[str]) -> list[int]:
    """Return the index in ``names`` of each expected name, preferring its exact spelling.

    Args:
        names: The column names of the new table.
        expected: The column names that the model was trained on.
    """
    index_by_name = {name: index for index, name in enumerate(names)}
    if all(name in index_by_name for name in expected):
        return [index_by_name[name] for name in expected]
    indices_by_key = defaultdict(list)
    for index, key in enumerate(normalize_names(names)):
        indices_by_key[key].append(index)
    matches = {
        name: [index_by_name[name]] if name in index_by_name else indices_by_key[key]
        for name, key in zip(expected, normalize_names(expected), strict=True)
    }
    if absent := [repr(name) for name, indices in matches.items() if not indices]:
        raise InputError(
            f"The model needs the missing column(s) {format_truncated_list(absent, 10)}. Found: "
            f"{format_truncated_list(names, 10)}."
        )
    if repeated := [repr(name) for name, indices in matches.items() if len(indices) > 1]:
        raise InputError(
            f"More than one column is named {format_truncated_list(repeated)}. Rename or remove one."
        )
    return [matches[name][0] for name in expected]


def _name_positional_columns(table: Table, schema: Schema) -> Table:
    # Without a header, the columns are the training table's, with or without labels, or the features.
    names = table.frame.columns.drop(table.added_columns).tolist()
    if table.has_header or (names[0] != get_default_name(0) and set(schema.sources) <= set(names)):
        return table
    entries = schema.dictionary.columns if schema.dictionary.is_positional else []
    entries = [entry for entry in entries if entry.reason != "argument" and entry.name != SUBSET_COLUMN]
    if not entries and not table.is_array:
        raise InputError(
            f"{table.name} has no header. Add a first line that names the columns: "
            f"{format_truncated_list(schema.sources, 30)}."
        )
    layouts = [
        [entry.name for entry in entries],
        [entry.name for entry in entries if entry.role not in ("target", "time")],
        schema.sources,
        [column.name for column in schema.columns],
    ]
    for layout in layouts:
        if len(layout) == len(names):
            return table.rename_columns(dict(zip(names, layout, strict=True)))
    raise InputError(
        f"{table.name} has {len(names)} unnamed column(s), but the model takes {len(schema.sources)}: "
        f"{format_truncated_list(schema.sources, 30)}."
    )


def _split_absent_pairs(dictionary: DataDictionary, table: Table) -> DataDictionary:
    entries = []
    for entry in dictionary.columns:
        is_split = entry.role == "feature" and entry.type == "pair" and table.match_column(entry.name) is None
        halves = build_feature_columns([entry]) if is_split else []
        if halves and table.match_column(halves[0].name):
            entries += [replace(entry, name=half.name, type="numeric") for half in halves]
        else:
            entries.append(entry)
    return replace(dictionary, columns=entries)
