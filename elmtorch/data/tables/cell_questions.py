"""Questions about training cells that cannot be read without a guess."""

from collections import defaultdict
from collections.abc import Collection, Sequence

import numpy as np
import pandas as pd

from elmtorch.data.diagnostics import MAX_LISTED_QUESTIONS, MAX_MISSING_SETTINGS, Diagnostic, Resolution
from elmtorch.data.tables.encoder import CellIssue, EncodedFeatures
from elmtorch.data.tables.missing_values import MIN_REPEAT_COUNT, SentinelValue, find_sentinels
from elmtorch.data.tables.numbers import MAX_CODED_LEVELS
from elmtorch.data.tables.table import UNEVALUATED_FORMULA, format_rows
from elmtorch.data.text import format_truncated_list, normalize_text

MAX_QUOTED_LENGTH = 40
MAX_SEPARATE_COLUMNS = 3  # a sentinel in more columns is the file's convention, and gets one question


def describe_issue(issue: CellIssue, is_feature: bool = True) -> Diagnostic:
    """Turn cells that could not be encoded into a question.

    Args:
        issue: The cells.
        is_feature: Whether the column is a feature, so that it could be categorical or dropped.
    """
    name = str(issue.cells.name)
    rows = issue.cells.index[issue.mask]
    text = normalize_text(issue.cells[issue.mask])
    values = text.unique().tolist()
    located = [
        f"{value[:MAX_QUOTED_LENGTH]!r} in {format_rows(rows[(text == value).to_numpy()])}"
        for value in values[:MAX_CODED_LEVELS]
    ]
    finding = (
        f"Column {name!r} has {format_truncated_list([*located, *values[len(located) :]], len(located))}"
    )
    if issue.kind == "ambiguous_mark":
        message = f"{finding}, where the mark could be for decimals or thousands."
        marks = [
            Resolution(f"the decimal mark is a {mark}", {"decimal": mark}) for mark in ("point", "comma")
        ]
        return Diagnostic("ambiguous_decimal_mark", message, name, rows, marks)
    resolutions = []
    if len(values) <= MAX_MISSING_SETTINGS:
        resolutions.append(
            Resolution("that means missing", {"missing": [f"{name}={value}" for value in values]})
        )
    if UNEVALUATED_FORMULA in values:
        message = f"{finding}. Open the workbook and save it again."
    elif issue.kind != "unparseable":
        message = f"{finding}, which the data dictionary does not list among its levels."
    else:
        message = f"{finding}, which is not a finite number."
        if is_feature and issue.cells.nunique() <= 2 * MAX_CODED_LEVELS:
            # A repeated stage such as "3+" is more likely a category than a missing value.
            index = 0 if len(rows) >= MIN_REPEAT_COUNT else len(resolutions)
            resolutions.insert(index, Resolution("its values are categories", {"categorical": [name]}))
    if is_feature and not resolutions:
        resolutions.append(Resolution("it is not needed", {"drop": [name]}))
    return Diagnostic("unparseable_cells", message, name, rows, resolutions)


def check_sentinels(
    features: EncodedFeatures, index: pd.Index, exempt_columns: Collection[str] = ()
) -> tuple[list[Diagnostic], list[Diagnostic]]:
    """Look for values such as 999 in the numeric columns.

    Args:
        features: The encoded columns.
        index: The line number or label of each row.
        exempt_columns: The columns whose extreme values are declared to be real.

    Returns:
        Questions about the probable sentinels, and warnings about the possible ones.
    """
    column_indices = [
        column_index
        for column_index, column in enumerate(features.columns)
        if column.categories is None and column.source not in exempt_columns
    ]
    probable, possible = find_sentinels(features.values, column_indices)
    return _describe_sentinels(probable, features, index), _describe_sentinels(possible, features, index)


def _describe_sentinels(
    sentinels: Sequence[SentinelValue], features: EncodedFeatures, index: pd.Index
) -> list[Diagnostic]:
    sentinels_by_value = defaultdict(list)
    for sentinel in sentinels:
        sentinels_by_value[sentinel.value].append(sentinel)
    sentinels_by_column = defaultdict(list)
    diagnostics = []
    for value, matches in sentinels_by_value.items():
        cell_count = sum(sentinel.cell_count for sentinel in matches)
        if len(matches) > MAX_SEPARATE_COLUMNS and cell_count == np.count_nonzero(features.values == value):
            names = [features.columns[sentinel.column_index].source for sentinel in matches]
            diagnostics.append(_describe_shared_sentinel(value, names))
        else:
            for sentinel in matches:
                sentinels_by_column[sentinel.column_index].append(sentinel)
    for column_index, matches in sorted(sentinels_by_column.items()):
        name = features.columns[column_index].source
        diagnostics.append(_describe_column_sentinels(matches, name, features.values[:, column_index], index))
    return diagnostics


def _describe_shared_sentinel(value: float, names: list[str]) -> Diagnostic:
    text = _format_number(value)
    message = (
        f"{len(names):,} columns have {text!r}, far from their other values: {format_truncated_list(names)}."
    )
    resolutions = [Resolution("that means missing", {"missing": [text]})]
    if len(names) <= MAX_LISTED_QUESTIONS:
        resolutions.append(Resolution("it is a real value", {"keep": names}))
    return Diagnostic("sentinel_value", message, resolutions=resolutions)


def _describe_column_sentinels(
    sentinels: list[SentinelValue], name: str, values: np.ndarray, index: pd.Index
) -> Diagnostic:
    texts = [_format_number(sentinel.value) for sentinel in sentinels]
    located = ", ".join(
        f"{text!r} in {format_rows(index[values == sentinel.value])}"
        for text, sentinel in zip(texts, sentinels, strict=True)
    )
    value_range = f"{sentinels[0].low:g} to {sentinels[0].high:g}"
    message = f"Column {name!r} has {located}, far from its other values ({value_range})."
    resolutions = [
        Resolution("that means missing", {"missing": [f"{name}={text}" for text in texts]}),
        Resolution("it is a real value", {"keep": [name]}),
    ]
    rows = index[np.isin(values, [sentinel.value for sentinel in sentinels])]
    return Diagnostic("sentinel_value", message, name, rows, resolutions)


def _format_number(value: float) -> str:
    return np.format_float_positional(value, trim="-") if abs(value) < 2**64 else repr(value)


def find_unreadable_columns(features: EncodedFeatures) -> list[Diagnostic]:
    """Return a question for each column of new data whose every value has an ambiguous decimal mark.

    Args:
        features: The encoded new data, with its ambiguous cells.
    """
    index_by_name = {column.source: index for index, column in enumerate(features.columns)}
    return [
        describe_issue(issue)
        for issue in features.issues
        if issue.kind == "ambiguous_mark"
        and np.isnan(features.values[:, index_by_name[str(issue.cells.name)]]).all()
    ]
