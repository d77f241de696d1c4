"""The column that assigns each row to a subset of a published split, and tables that are such subsets."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from elmtorch.data.diagnostics import Diagnostic, Resolution
from elmtorch.data.grouping.name_hints import normalize_words
from elmtorch.data.source import Source
from elmtorch.data.subsets import (
    NO_SPLIT,
    SUBSET_COLUMN,
    Subset,
    is_split_keyword,
    parse_file_subset,
    parse_subset,
)
from elmtorch.data.tables.declarations import Declarations
from elmtorch.data.tables.design import TableDesign
from elmtorch.data.tables.layout import find_blank_rows
from elmtorch.data.tables.table import Table
from elmtorch.data.tables.target_column import is_bookkeeping
from elmtorch.data.text import (
    FALSE_TOKENS,
    TEXT_DTYPE,
    TRUE_TOKENS,
    factorize_categories,
    format_truncated_list,
)
from elmtorch.utils.errors import InputError, format_setting

_CANDIDATE_PATTERN = r"(?i)train|test|val|hold|split|set|fold|partition"
_SCREENED_ROW_COUNT = 100
# A yes or no column named only "test" or "is_valid" may be a test's result or a quality check.
_FLAG_NAME = re.compile(r"(is|in) (test|train(ing)?|hold ?out)( set)?")
_SPLIT_NAME = re.compile(r"((data|dataset|official|train test) )?(split|partition)")


def declare_subset_column(table: Table, source: Source, declarations: Declarations) -> list[Diagnostic]:
    """Give the role "split" to the column whose values name a training and a held-out subset, if any.

    Args:
        table: The table, without blank rows.
        source: The settings. No question is asked if they do not use a published split.
        declarations: Updated in place, unless they already have such a column.

    Returns:
        A question if several columns are splits, or if one has values that are not subsets.
    """
    declared = declarations.get_column("split")
    is_match_by_name = {}
    for name in _list_candidates(table):
        if declarations.get_role(name) is None:
            words = normalize_words(name)
            is_named = is_bookkeeping(name) or _FLAG_NAME.fullmatch(words) is not None
            if not is_named and not _starts_with_subset_names(table.frame[name]):
                continue
            codes, levels = factorize_categories(table.frame[name])
            if is_named:
                subsets = set(_parse_levels(levels, name)) | ({Subset.TRAIN} if (codes < 0).any() else set())
            else:
                subsets = {parse_subset(level, allows_prefix=False) for level in levels}
            is_complete = None not in subsets
            has_training_rows = Subset.TRAIN in subsets if is_complete else is_named
            if has_training_rows and subsets - {None, Subset.TRAIN}:
                is_match_by_name[name] = is_complete
            elif _SPLIT_NAME.fullmatch(words) and not is_complete and 1 < len(levels) <= len(Subset):
                is_match_by_name[name] = False
    names = list(is_match_by_name)
    for name in names:
        declarations.declare(name, role="excluded", status="inferred", reason="subset_names")
    if declared or not names:
        return []
    if len(names) == 1 and is_match_by_name[names[0]]:
        declarations.declare(names[0], role="split")
        return []
    if not _uses_subsets(source, declarations):
        return []
    pooled = Resolution("all rows are to be pooled", {"split": NO_SPLIT})
    if len(names) > 1:
        resolutions = [Resolution(f"it is {name!r}", {"split": name}) for name in names]
        message = f"Which column is the published split: {format_truncated_list(map(repr, names))}?"
        return [Diagnostic("ambiguous_split", message, names[0], resolutions=[*resolutions, pooled])]
    levels = factorize_categories(table.frame[names[0]])[1]
    others = [level for level in levels if _parse_level(level, names[0]) is None]
    examples = format_truncated_list(map(repr, others))
    if not any(_parse_level(level, names[0]) for level in levels):
        message = (
            f"Column {names[0]!r} may be a published split, but its values {examples} name no subset. To use "
            "it, recode them as train, val and test."
        )
        return [Diagnostic("ambiguous_split", message, names[0], resolutions=[pooled])]
    message = f"Column {names[0]!r} has held-out rows, but also {examples}."
    filtered = Resolution("those rows are not to be used", {"filter": [f"{names[0]}!={'|'.join(others)}"]})
    return [Diagnostic("ambiguous_split", message, names[0], resolutions=[filtered, pooled])]


def read_subsets(design: TableDesign) -> np.ndarray | None:
    """Return the ``Subset`` of each current row, or None if no published split is in use.

    A row with an empty cell is for training, so that it is never scored.

    Args:
        design: The table with its column roles.
    """
    entry = design.dictionary.get_entry("split")
    if entry is None or not _uses_subsets(design.source, design.declarations):
        return None
    codes, levels = factorize_categories(design.reader.get_labelled_cells(entry))
    subsets = _parse_levels(levels, entry.name)
    if unknown := [level for level, subset in zip(levels, subsets, strict=True) if subset is None]:
        raise InputError(
            f"{format_setting('split', entry.name)} must hold train, validation and test, or be a yes or no "
            f"column with a name such as is_test; got {format_truncated_list(map(repr, unknown))}."
        )
    return np.array([*subsets, Subset.TRAIN], dtype=np.int64)[codes]


def combine_subset_tables(tables: Sequence[Table]) -> Table | None:
    """Concatenate tables such as train.csv and test.csv, and add ``SUBSET_COLUMN``.

    Args:
        tables: The tables of a directory. Those that are not named like a subset are omitted, with a note.

    Returns:
        None unless there is a training table, and at most one table for each subset.
    """
    named_tables = [table for table in tables if parse_file_subset(table.name) is not None]
    table_by_subset = {
        subset: table for table in tables if (subset := parse_file_subset(table.name)) is not None
    }
    if Subset.TRAIN not in table_by_subset or len(table_by_subset) < len(named_tables):
        return None
    combined = named_tables[0] if len(named_tables) == 1 else _concatenate_tables(table_by_subset)
    if omitted := [table.name for table in tables if parse_file_subset(table.name) is None]:
        warning = (
            f"Tables that were not read: {format_truncated_list(omitted)}. To add the columns of one, use "
            f"{format_setting('join')}."
        )
        return replace(combined, warnings=[*combined.warnings, warning])
    return combined


def _concatenate_tables(table_by_subset: Mapping[Subset, Table]) -> Table:
    """Use the training table's column names and format. A column that another table lacks is empty there."""
    subsets = sorted(table_by_subset)
    tables = [table_by_subset[subset] for subset in subsets]
    first = tables[0]
    frames = []
    excluded_row_counts: Counter[str] = Counter()
    for subset, table in zip(subsets, tables, strict=True):
        frame = table.frame.rename(columns=lambda name: first.match_column(name) or name)
        frame.index = pd.Index([f"{number} of {table.name}" for number in frame.index], name=frame.index.name)
        frames.append(frame[~find_blank_rows(frame)].assign(**{SUBSET_COLUMN: subset.name.lower()}))
        excluded_row_counts.update(table.excluded_row_counts)
    # Only the first table's columns are retained, in its order, since the last may be the target.
    return replace(
        first,
        frame=pd.concat(frames)[[*first.frame.columns, SUBSET_COLUMN]],
        added_columns=[SUBSET_COLUMN],
        name=" + ".join(table.name for table in tables),
        notes=[f"{table.name}: {note}" for table in tables for note in table.notes],
        warnings=[warning for table in tables for warning in table.warnings],
        excluded_row_counts=dict(excluded_row_counts),
        row_numbers=None,
    )


def _uses_subsets(source: Source, declarations: Declarations) -> bool:
    return not (is_split_keyword(source.split, NO_SPLIT) or declarations.get_columns("site", "date"))


def _list_candidates(table: Table) -> list[str]:
    """Screen the columns by their name and first cell, since a table may have 100,000 of them."""
    frame = table.frame
    first_cells = frame.iloc[0].astype(TEXT_DTYPE).fillna("").to_numpy(object)
    texts = pd.Series(frame.columns.to_numpy(object) + " " + first_cells, dtype=TEXT_DTYPE)
    return frame.columns[texts.str.contains(_CANDIDATE_PATTERN).to_numpy()].tolist()


def _starts_with_subset_names(cells: pd.Series) -> bool:
    """Screen a column by its first cells, since a measurement named "test 1" may have a million levels."""
    levels = factorize_categories(cells.iloc[:_SCREENED_ROW_COUNT])[1]
    return all(re.search(_CANDIDATE_PATTERN, level) for level in levels)


def _parse_levels(levels: list[str], column_name: str) -> list[Subset | None]:
    """Return each level's subset. Beside held-out ones, a single other name such as "dev" is training."""
    subsets = [_parse_level(level, column_name) for level in levels]
    if len(subsets) > 1 and Subset.TRAIN not in subsets and subsets.count(None) == 1:
        subsets[subsets.index(None)] = Subset.TRAIN
    return subsets


def _parse_level(level: str, column_name: str) -> Subset | None:
    """Return the subset of a cell. In a column such as is_test, the name gives the subset of true cells."""
    named = parse_file_subset(column_name)
    if named is not None and level.lower() in TRUE_TOKENS:
        return named
    if named is not None and level.lower() in FALSE_TOKENS:
        return Subset.TEST if named is Subset.TRAIN else Subset.TRAIN
    subset = parse_subset(level)
    return parse_file_subset(level) if subset is None else subset
