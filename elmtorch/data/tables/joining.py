"""Left join of a second table, on ID columns that are found by their values."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd

from elmtorch.data.diagnostics import AmbiguousDataError, Diagnostic, Resolution
from elmtorch.data.tables.layout import find_blank_rows
from elmtorch.data.tables.table import Table, format_rows
from elmtorch.data.tables.transposition import transpose_table
from elmtorch.data.text import (
    MISSING_TOKENS,
    TEXT_DTYPE,
    format_truncated_list,
    normalize_ids,
    normalize_names,
    normalize_text,
)
from elmtorch.utils.errors import InputError, format_setting

MIN_MATCHED_FRACTION = 0.5  # of the distinct IDs of the table that has fewer
MAX_SPARSE_DENSITY = 0.1  # integers that fill more of their range also match unrelated columns
_EDGE_COLUMN_COUNT = 20  # of a wide table, only the first and last columns can be the key
_PROBE_ROW_COUNT = 200
_ID_NAME = re.compile(r".*(id|no|nr|number|code|key|mrn|patient|subject|sample|participant|case|record)")
_ROW_INDEX_NAME = re.compile(r"column [0-9]+|unnamed: [0-9]+|index|rownames|x")


@dataclass(eq=False)
class _Key:
    """A candidate key: the column names on each side, and each row's normalized ID (NaN if missing)."""

    left_columns: list[str]
    right_columns: list[str]
    left_ids: pd.Series
    right_ids: pd.Series

    def count_matches(self) -> int:
        """Count the distinct IDs that occur on both sides."""
        return int(self.right_ids.dropna().drop_duplicates().isin(self.left_ids).sum())

    def find_duplicates(self) -> pd.Series:
        """Return a mask of the right rows whose ID repeats and would be joined."""
        is_repeat = self.right_ids.duplicated(keep=False) & self.right_ids.notna()
        return is_repeat & self.right_ids.isin(self.left_ids)

    def match_rows(self) -> np.ndarray:
        """Return the index of each left row's right row, or -1."""
        right_ids = self.right_ids.dropna().drop_duplicates()
        return np.append(right_ids.index, -1)[pd.Index(right_ids).get_indexer(self.left_ids)]

    def to_setting(self) -> list[str]:
        """Return the value of ``join_key`` that selects this key."""
        pairs = zip(self.left_columns, self.right_columns, strict=True)
        return [left if left == right else f"{left}={right}" for left, right in pairs]


def join_tables(table: Table, other: Table, key_names: Sequence[str] = ()) -> Table:
    """Add the columns of ``other`` to every row of ``table``, matching rows by ID.

    No row is removed or repeated. A row without a match gets missing values, and a warning names it.

    Args:
        table: The main table. Several of its rows may have one ID.
        other: A table with one row per ID, or a matrix with one column per ID.
        key_names: The ID columns, each as NAME or NAME=NAME_IN_OTHER. By default they are inferred.

    Raises:
        InputError: No key is found, several keys disagree, or an ID has differing rows in ``other``.
    """
    if _has_ids_in_header(table, other):
        other = transpose_table(other)
    other = replace(other, frame=other.frame[~find_blank_rows(other.frame)])
    key = _read_stated_key(table, other, key_names) if key_names else _infer_key(table, other)
    _raise_for_duplicate_ids(key, other)
    right_rows = key.match_rows()
    is_matched = right_rows >= 0
    # A join on the rows' positions keeps the index, even one that has duplicates.
    added = other.frame.drop(columns=[*key.right_columns, *_find_row_index(other)]).reset_index(drop=True)
    added = added.reindex(right_rows).set_axis(table.frame.index)
    new_names, notes, warnings = _resolve_name_clashes(table, added, is_matched, other.name)
    added = added[list(new_names)].set_axis(list(new_names.values()), axis=1)
    key_text = ", ".join(key.to_setting())
    notes.insert(
        0,
        f"Joined {added.shape[1]:,} columns of {other.name} on {key_text}.",
    )
    if (is_unmatched := ~is_matched & ~find_blank_rows(table.frame)).any():
        warnings.append(
            f"{is_unmatched.sum():,} row(s) of {table.name} have no match in {other.name}, so its "
            f"columns are missing for them: {_describe_rows(table, key.left_columns, is_unmatched)}."
        )
    if (is_unused := ~key.right_ids.isin(key.left_ids.dropna()).to_numpy()).any():
        warnings.append(
            f"{is_unused.sum():,} row(s) of {other.name} have no match in {table.name} and are not used: "
            f"{_describe_rows(other, key.right_columns, is_unused)}."
        )
    added_labels = {
        new_names[name]: labels for name, labels in other.value_labels.items() if name in new_names
    }
    frames = [table.frame.reset_index(drop=True), added.reset_index(drop=True)]
    return replace(
        table,
        frame=pd.concat(frames, axis=1).set_axis(table.frame.index),
        uses_semicolons=table.uses_semicolons or other.uses_semicolons,
        notes=[*table.notes, *(f"{other.name}: {note}" for note in other.notes), *notes],
        warnings=[*table.warnings, *(f"{other.name}: {warning}" for warning in other.warnings), *warnings],
        value_labels=table.value_labels | added_labels,
    )


def _find_row_index(table: Table) -> list[str]:
    """Return the first column's name if it holds the row numbers that pandas or R wrote."""
    name = table.frame.columns[0]
    numbers = pd.to_numeric(table.frame[name], errors="coerce").to_numpy(np.float64, na_value=np.nan)
    is_counter = len(numbers) > 1 and numbers[0] in (0, 1) and (np.diff(numbers) == 1).all()
    return [name] if is_counter and _ROW_INDEX_NAME.fullmatch(name.lower()) else []


def _read_ids(cells: pd.Series | pd.Index) -> pd.Series:
    """Normalize IDs. R replaces hyphens in a header with periods, so the two are equal."""
    codes, distinct = pd.factorize(cells.astype(TEXT_DTYPE), use_na_sentinel=False)
    ids = normalize_ids(pd.Series(distinct))
    ids = ids.mask(ids.isin(MISSING_TOKENS))
    has_letter = ids.str.contains("[a-z]")
    ids = ids.mask(has_letter, ids.str.replace(".", "-", regex=False))
    return ids.take(codes).reset_index(drop=True)


def _make_key(table: Table, other: Table, left_columns: list[str], right_columns: list[str]) -> _Key:
    def read_composite_ids(frame: pd.DataFrame, columns: list[str]) -> pd.Series:
        ids = _read_ids(frame[columns[0]])
        for column in columns[1:]:
            ids = ids + "\t" + _read_ids(frame[column])
        return ids

    left_ids = read_composite_ids(table.frame, left_columns)
    return _Key(left_columns, right_columns, left_ids, read_composite_ids(other.frame, right_columns))


def _read_stated_key(table: Table, other: Table, key_names: Sequence[str]) -> _Key:
    pairs = [str(name).partition("=") for name in ([key_names] if isinstance(key_names, str) else key_names)]
    left_columns = [table.find_column(left, "join_key") for left, _, _ in pairs]
    right_columns = [other.find_column(right or left, "join_key") for left, _, right in pairs]
    key = _make_key(table, other, left_columns, right_columns)
    if not key.count_matches():
        raise InputError(
            f"{format_setting('join_key', key.to_setting())}: no ID of {table.name} occurs in {other.name}."
        )
    return key


def _read_candidate_columns(table: Table) -> dict[str, pd.Series]:
    """Return the IDs of each column that could be a key. Columns with fractions are measurements."""
    names = list(table.frame.columns)
    candidates = {}
    for name in dict.fromkeys([*names[:_EDGE_COLUMN_COUNT], *names[-_EDGE_COLUMN_COUNT:]]):
        probe = normalize_text(table.frame[name].iloc[:_PROBE_ROW_COUNT])
        if name not in table.added_columns and not probe.str.fullmatch(r"-?[0-9]*[.,][0-9]+").any():
            candidates[name] = _read_ids(table.frame[name])
    return candidates


def _has_ids_in_header(table: Table, other: Table) -> bool:
    header_ids = _read_ids(other.frame.columns[1:])
    header_ids = header_ids[~header_ids.isin(_read_ids(table.frame.columns))]
    if len(header_ids) < len(table.frame) ** 0.5 or not header_ids.str.contains("[0-9]").any():
        return False
    return any(
        header_ids.isin(ids).sum() > max(MIN_MATCHED_FRACTION * min(len(header_ids), ids.nunique()), 2)
        for ids in _read_candidate_columns(table).values()
    )


def _infer_key(table: Table, other: Table) -> _Key:
    left_ids = _read_candidate_columns(table)
    right_ids = _read_candidate_columns(other)
    left_sets = {name: set(ids.dropna().unique()) for name, ids in left_ids.items()}
    right_sets = {name: set(ids.dropna().unique()) for name, ids in right_ids.items()}
    keys = []
    for left, right in product(left_ids, right_ids):
        shared_ids = left_sets[left] & right_sets[right]
        min_count = MIN_MATCHED_FRACTION * min(len(left_sets[left]), len(right_sets[right]))
        if len(shared_ids) >= max(min_count, 1) and (
            _are_distinctive(shared_ids) or _are_names_alike(left, right)
        ):
            keys.append(_Key([left], [right], left_ids[left], right_ids[right]))
    if not keys:
        raise InputError(
            f"{format_setting('join')}: no column of {table.name} shares most of its IDs with a column of "
            f"{other.name}. Check that both spell the IDs alike, or name the columns with "
            f"{format_setting('join_key', ['COLUMN=OTHER_COLUMN'])}."
        )
    keys.sort(key=_Key.count_matches, reverse=True)
    shared_columns = [key for key in keys if _have_same_name(key.left_columns[0], key.right_columns[0])]
    # A column is paired with the column of its own name, if their values match, and then with no other.
    shared_names = {name for key in shared_columns for name in key.left_columns + key.right_columns}
    keys = [
        key
        for key in keys
        if key in shared_columns or shared_names.isdisjoint(key.left_columns + key.right_columns)
    ]
    # A column with few matches, such as the sex or a visit number, is not the ID.
    keys = [key for key in keys if key.count_matches() >= MIN_MATCHED_FRACTION * keys[0].count_matches()]
    unique_keys = [key for key in keys if not _find_conflicting_rows(key, other).any()]
    # Each table may number its own records. A match that pairs different patients is not the key.
    repeated_ids = [
        key
        for key in shared_columns
        if _ID_NAME.fullmatch(key.left_columns[0].lower()) and _find_conflicting_rows(key, other).any()
    ]
    unique_keys = [
        key for key in unique_keys if not any(_pairs_different_ids(key, ids) for ids in repeated_ids)
    ]
    if not unique_keys:
        return _extend_key((repeated_ids or keys)[0], shared_columns, table, other)
    best_rows = unique_keys[0].match_rows()
    for key in unique_keys[1:]:
        rows = key.match_rows()
        if ((rows != best_rows) & (rows >= 0) & (best_rows >= 0)).any():
            raise AmbiguousDataError([_make_key_question(unique_keys, table, other)])
    return unique_keys[0]


def _pairs_different_ids(key: _Key, id_column: _Key) -> bool:
    """Return whether most rows that ``key`` matches differ in ``id_column``."""
    right_rows = key.match_rows()
    is_matched = right_rows >= 0
    is_equal = (
        id_column.left_ids.to_numpy()[is_matched] == id_column.right_ids.to_numpy()[right_rows[is_matched]]
    )
    return bool(is_equal.mean() < MIN_MATCHED_FRACTION)


def _extend_key(key: _Key, shared_columns: list[_Key], table: Table, other: Table) -> _Key:
    """Add a shared column, such as the visit, that makes the key unique and keeps most IDs matched."""
    extended_keys = [
        _make_key(
            table, other, key.left_columns + extra.left_columns, key.right_columns + extra.right_columns
        )
        for extra in shared_columns
        if extra.left_columns != key.left_columns
    ]
    unique_keys = [
        extended for extended in extended_keys if not _find_conflicting_rows(extended, other).any()
    ]
    best_key = max(unique_keys, key=_Key.count_matches, default=key)
    return best_key if best_key.count_matches() >= key.count_matches() else key


def _are_distinctive(ids: set[str]) -> bool:
    # Any two counters overlap, as do ages and running numbers, so their values are no evidence.
    if not all(re.fullmatch("-?[0-9]+", value) for value in ids):
        return True
    numbers = sorted(map(int, ids))
    return len(numbers) > 2 and bool(
        np.median(np.diff(np.array(numbers, float))) * MAX_SPARSE_DENSITY >= 1 or numbers[0] >= 1000
    )


def _have_same_name(left: str, right: str) -> bool:
    left_key, right_key = normalize_names([left, right])
    return left_key == right_key and not _ROW_INDEX_NAME.fullmatch(left_key)


def _are_names_alike(left: str, right: str) -> bool:
    return _have_same_name(left, right) or all(map(_ID_NAME.fullmatch, normalize_names([left, right])))


def _find_conflicting_rows(key: _Key, other: Table) -> np.ndarray:
    """Return a mask of the right rows that repeat an ID with different values. Exact copies are harmless."""
    is_duplicate = key.find_duplicates().to_numpy(copy=True)
    if is_duplicate.any():
        is_copy = other.frame[is_duplicate].astype(TEXT_DTYPE).duplicated().to_numpy()
        is_duplicate[is_duplicate] = key.right_ids[is_duplicate].duplicated().to_numpy() & ~is_copy
    return is_duplicate


def _raise_for_duplicate_ids(key: _Key, other: Table) -> None:
    if (is_conflict := _find_conflicting_rows(key, other)).any():
        raise InputError(
            f"{format_setting('join')}: {other.name} has several different rows for one ID: "
            f"{_describe_rows(other, key.right_columns, is_conflict)}. Make it the main table "
            f"({format_setting('path')}) and join the other, or name all the key's columns with "
            f"{format_setting('join_key')}."
        )


def _make_key_question(keys: list[_Key], table: Table, other: Table) -> Diagnostic:
    return Diagnostic(
        "ambiguous_join_key",
        f"Several columns could be the key between {table.name} and {other.name}, and they disagree.",
        resolutions=[
            Resolution(
                f"{key.left_columns[0]!r} is the ID in {key.right_columns[0]!r}",
                {"join_key": key.to_setting()},
            )
            for key in keys
        ],
    )


def _resolve_name_clashes(
    table: Table, added: pd.DataFrame, is_matched: np.ndarray, other_name: str
) -> tuple[dict[str, str], list[str], list[str]]:
    """Return the new name of each column to add, then notes and warnings. Copies of a column are omitted."""
    existing_names = dict(zip(normalize_names(table.frame.columns), table.frame.columns, strict=True))
    new_names = {}
    copies = []
    for name, name_key in zip(added.columns, normalize_names(added.columns), strict=True):
        if name_key not in existing_names:
            new_names[name] = name
        elif _read_ids(added[name][is_matched]).equals(
            _read_ids(table.frame[existing_names[name_key]][is_matched])
        ):
            copies.append(name)
        else:
            new_names[name] = f"{name} ({Path(other_name).stem})"
    renamed = [new_name for name, new_name in new_names.items() if new_name != name]
    notes = (
        [f"Columns that are equal in both tables were kept once: {format_truncated_list(copies)}."]
        if copies
        else []
    )
    warning = (
        f"Columns of {other_name} differ from those of the same name in {table.name}, and were renamed: "
    )
    return new_names, notes, [f"{warning}{format_truncated_list(renamed)}."] if renamed else []


def _describe_rows(table: Table, key_columns: list[str], mask: np.ndarray) -> str:
    ids = normalize_text(table.frame[key_columns[0]][mask]).unique()
    return (
        f"{key_columns[0]!r} {format_truncated_list(map(repr, ids))} ({format_rows(table.frame.index[mask])})"
    )
