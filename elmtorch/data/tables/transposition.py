"""Transposition of a table whose samples are in columns, such as an expression matrix."""

import re
from collections import Counter

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from elmtorch.data.tables.table import Table, validate_column_count
from elmtorch.data.text import (
    MISSING_NUMBER_TOKENS,
    TEXT_DTYPE,
    casefold_text,
    format_truncated_list,
    normalize_names,
    normalize_text,
)
from elmtorch.dictionary import FileFormat
from elmtorch.utils.errors import InputError, format_setting

SAMPLE_ID_COLUMN = "sample_id"
_SAMPLE_ROW_COUNT = 500
# Values cannot distinguish these numeric annotations from a sample.
_ANNOTATION_NAME = re.compile(
    r"entrez.*|(.* )?(gene|probe|transcript|feature) ?id|id|chr|chrom|chromosome|start|end|stop|pos|position"
    r"|(gene |effective )?length|strand|m/?z|rt|retention time"
)
_PLAIN_NUMBER = r"^-?[0-9]+(\.[0-9]+)?([eE][+-]?[0-9]{1,2})?$"
_COMMON_MISSING = pa.array(["", "NA", "NaN", "null"], pa.large_string())


def transpose_table(table: Table) -> Table:
    """Transpose a DataFrame's or a typed file's table. Variable names are in its index or first column.

    Args:
        table: The table as it was read.
    """
    frame = table.frame
    if table.is_array:
        frame = frame.T.reset_index(drop=True).set_axis([""] * len(frame), axis=1)
        return Table(frame, table.name, has_header=False, file_format=FileFormat(transpose=True))
    if frame.index.dtype.kind not in "iu":
        frame = frame.reset_index(names="")
    transposed = transpose_matrix(frame, table.name)
    transposed.notes[:0] = table.notes
    transposed.warnings[:0] = table.warnings
    return transposed


def transpose_matrix(matrix: pd.DataFrame, name: str, has_semicolons: bool = False) -> Table:
    """Return a table with one row per sample column of ``matrix``, identified in a column ``sample_id``.

    Args:
        matrix: One row per variable, with its name in the first column. Annotation columns are dropped.
        name: The table's name, for messages.
        has_semicolons: Whether the file's delimiter is a semicolon, so that 1.234 may be an integer.
    """
    validate_column_count(len(matrix), f"{name}, transposed,")
    headers = normalize_text(matrix.columns).tolist()
    is_text = _find_text_columns(matrix)
    has_row_numbers = (
        headers[0] in ("", "column 1") and not is_text[0] and is_text[1:2].any() and not is_text[-1]
    )
    name_index = int(has_row_numbers)
    is_sample = ~_find_annotation_columns(headers, is_text)
    is_sample[: name_index + 1] = False
    if not is_sample.any() or (
        not is_text[name_index] and _has_measurement_names(matrix.iloc[:, name_index])
    ):
        raise InputError(
            f"{format_setting('transpose', True)} needs variable names in the first column of {name}, and a "
            f"sample in each later column. Its columns are: {format_truncated_list(headers)}."
        )
    sample_ids = [header or f"column {index + 1}" for index, header in enumerate(headers) if is_sample[index]]
    variable_names, repeated_names = _make_unique_names(normalize_text(matrix.iloc[:, name_index]).tolist())
    frame = _transpose_cells(matrix.iloc[:, is_sample], has_semicolons).set_axis(variable_names, axis=1)
    frame = pd.concat([pd.Series(sample_ids, dtype=TEXT_DTYPE, name=SAMPLE_ID_COLUMN), frame], axis=1)
    frame.index = pd.Index(np.flatnonzero(is_sample) + 1, name="column")
    table = Table(frame, name, uses_semicolons=has_semicolons, file_format=FileFormat(transpose=True))
    table.notes.append(f"Transposed: {len(frame):,} samples in columns, {len(matrix):,} variables in rows.")
    if annotations := [headers[index] for index in np.flatnonzero(~is_sample) if index > name_index]:
        table.notes.append(
            f"Annotation columns, not read as samples: {format_truncated_list(annotations, 10)}."
        )
    if repeated_names:
        table.notes.append(
            f"Repeated variable names were numbered in file order, as in '{repeated_names[0]} (2)': "
            f"{format_truncated_list(repeated_names)}."
        )
    return table


def _find_text_columns(matrix: pd.DataFrame) -> np.ndarray:
    """Return a mask of the columns in which most non-missing cells are not numbers."""
    sample = matrix.iloc[:: len(matrix) // _SAMPLE_ROW_COUNT + 1]
    text = casefold_text(normalize_text(sample.to_numpy(object).ravel()))
    is_number = text.str.fullmatch(r"[<>]?[+-]?[0-9.,]+(e[+-]?[0-9]+)?").to_numpy().reshape(sample.shape)
    is_word = ~is_number & ~text.isin(MISSING_NUMBER_TOKENS).to_numpy().reshape(sample.shape)
    return is_word.sum(axis=0) > is_number.sum(axis=0)


def _find_annotation_columns(headers: list[str], is_text: np.ndarray) -> np.ndarray:
    has_annotation_name = np.array(
        [bool(_ANNOTATION_NAME.fullmatch(key)) for key in normalize_names(headers)]
    )
    is_numeric_sample = ~is_text & ~has_annotation_name
    # If most columns are text, as genotypes are, text does not indicate an annotation.
    is_numeric_matrix = is_numeric_sample.sum() >= (is_text & ~has_annotation_name)[1:].sum()
    return ~is_numeric_sample if is_numeric_matrix else has_annotation_name


def _has_measurement_names(cells: pd.Series) -> bool:
    # Numeric variable names, such as probe IDs, are nearly unique, unlike a sample's values.
    return cells.nunique() <= len(cells) / 2


def _make_unique_names(names: list[str]) -> tuple[list[str], list[str]]:
    """Number the repeats of each name. Return all names, and those that repeat."""
    names = [name or "unnamed" for name in names]
    counts = Counter(normalize_names([SAMPLE_ID_COLUMN]))
    unique_names = []
    repeated_names = []
    for name, key in zip(names, normalize_names(names), strict=True):
        counts[key] += 1
        unique_names.append(name if counts[key] == 1 else f"{name} ({counts[key]})")
        if counts[key] == 2:
            repeated_names.append(name)
    return unique_names, repeated_names


def _transpose_cells(cells: pd.DataFrame, has_semicolons: bool) -> pd.DataFrame:
    """Transpose, storing the variables that are plain numbers in one float block, which is much faster."""
    variable_count, sample_count = cells.shape
    if not all(dtype == TEXT_DTYPE for dtype in cells.dtypes):
        return pd.DataFrame(cells.to_numpy().T).infer_objects()
    columns = [pa.chunked_array(pa.array(column.fillna(""))).combine_chunks() for _, column in cells.items()]
    text = pa.concat_arrays(columns)
    is_plain = pc.match_substring_regex(text, _PLAIN_NUMBER)
    is_readable = pc.or_(is_plain, pc.is_in(text, _COMMON_MISSING)).to_numpy(False)
    is_numeric = is_readable.reshape(sample_count, variable_count).all(axis=0)
    if has_semicolons or pc.any(pc.match_substring(text, ",")).as_py():
        # The decimal mark is inferred later, from the text.
        has_point = pc.match_substring(text, ".").to_numpy(False)
        is_numeric &= ~has_point.reshape(sample_count, variable_count).any(axis=0)
    values = pc.if_else(is_plain, text, None).cast(pa.float64()).to_numpy(False).reshape(sample_count, -1)
    numeric_frame = pd.DataFrame(values[:, is_numeric], columns=np.flatnonzero(is_numeric))
    offsets = np.arange(sample_count) * variable_count
    text_columns = {
        index: pd.array(text.take(offsets + index), TEXT_DTYPE) for index in np.flatnonzero(~is_numeric)
    }
    if not text_columns:
        return numeric_frame
    return pd.concat([numeric_frame, pd.DataFrame(text_columns)], axis=1).sort_index(axis=1)
