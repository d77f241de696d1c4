"""Multi-label targets: one column of delimited findings, or one indicator column for each finding.

In both, a blank cell means that the finding is absent, unless the column has a value that says so. The blank
is then unknown.
"""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from elmtorch.data.diagnostics import AmbiguousDataError, Diagnostic, Resolution
from elmtorch.data.encoded_labels import Labels
from elmtorch.data.positive_class import select_positive_class
from elmtorch.data.tables.numbers import parse_numbers
from elmtorch.data.text import (
    FALSE_TOKENS,
    MISSING_TOKENS,
    TEXT_DTYPE,
    TRUE_TOKENS,
    factorize_categories,
    format_truncated_list,
    match_categories,
)
from elmtorch.metrics.multilabel import UNKNOWN
from elmtorch.outcomes.multilabel import LABEL_SEPARATOR, MIN_STRATUM_SIZE, Multilabel
from elmtorch.utils.errors import InputError, format_setting

MAX_LABELS = 200
_MAX_INDICATOR_LEVELS = 4  # present, absent, uncertain and not assessed
# These two characters seldom occur within a name. The others do, as in "Carcinoma, NOS" and "very mild".
_PIPE = r"\|"
_SEMICOLON = ";"
_COMMA = ","
_NAME_DELIMITERS = (r"\+", "/", "&", r"\sand\s", r"\s")
_COLLECTION_TYPES = (list, tuple, set, frozenset, np.ndarray)
_PYTHON_LIST = re.compile(r"""[\[{(]\s*((?:(?:'[^']*'|"[^"]*"|\d+)\s*,?\s*)*)[\]})]""")
_PYTHON_ITEM = re.compile(r"""'([^']*)'|"([^"]*)"|(\d+)""")
_EMPTY_NAME = re.compile(
    r"no[ _]?(findings?|abnormalit(y|ies)|disease|pathology)|none|normal|healthy|negative|nil|control|0|-",
    re.I,
)
_ABSENT_VALUES = [*FALSE_TOKENS, "absent", "negative", "neg", "-"]
_PRESENT_VALUES = [*TRUE_TOKENS, "present", "positive", "pos", "+", "x", "\N{CHECK MARK}"]


def has_several_findings(cells: pd.Series) -> bool:
    """Return whether the cells of an undeclared target are lists of findings, such as "Effusion|Mass".

    Args:
        cells: ``[rows]`` cells of the target.

    Raises:
        AmbiguousDataError: A value combines others, but could be a class of its own, as "mild/moderate".
    """
    if cells.dtype.kind not in "OT":
        return False
    # An object column may hold lists, which are unhashable.
    values = _convert_to_text(cells if cells.dtype == object else cells.drop_duplicates()).unique().tolist()
    if not re.search("|".join([_PIPE, _SEMICOLON, _COMMA, *_NAME_DELIMITERS]), "".join(values)):
        return False
    if any(len(set(parts)) > 1 for parts in _list_combinations(values, _PIPE)):
        return True
    if _find_combination(values, _SEMICOLON, needs_single_parts=False):
        return True
    if not parse_numbers(pd.Series(values, dtype=TEXT_DTYPE)).is_unparseable.any():
        example = _find_code_list(values)
    elif _find_combination(values, _COMMA, needs_single_parts=True):
        return True
    else:
        examples = (
            _find_combination(values, pattern, needs_single_parts=True) for pattern in _NAME_DELIMITERS
        )
        # Many lists have no finding that occurs alone. In names, a shared word is always first or last.
        example = _find_moving_part(values, _COMMA) or next(filter(None, examples), None)
    if example is None:
        return False
    message = f"The value {example!r} of {cells.name!r} combines names that other rows also have."
    resolutions = [
        Resolution("a sample may have several findings", {"outcome": "multilabel"}),
        Resolution("each value is one class", {"outcome": "classes"}),
    ]
    raise AmbiguousDataError(
        [Diagnostic("ambiguous_outcome", message, str(cells.name), resolutions=resolutions)]
    )


def lists_findings(cells: pd.Series) -> bool:
    """Return ``has_several_findings`` of ``cells``, and False in place of its question."""
    try:
        return has_several_findings(cells)
    except AmbiguousDataError:
        return False


def join_label_collections(labels: Any) -> Any:
    """Convert one set or list of names for each sample to delimited text, and return other labels unchanged.

    Args:
        labels: The labels that a program passed.
    """
    if not isinstance(labels, list | tuple | pd.Series):
        return labels
    if not len(labels) or not all(map(_is_collection, labels)):
        return labels
    is_matrix = len(set(map(len, labels))) == 1 and not isinstance(next(iter(labels)), set | frozenset)
    if is_matrix and not all(isinstance(item, str) for row in labels for item in row):
        return labels.tolist() if isinstance(labels, pd.Series) else labels
    return (
        labels.map(_join_collection) if isinstance(labels, pd.Series) else list(map(_join_collection, labels))
    )


def split_label_matrix(labels: Any) -> pd.DataFrame | None:
    """Return ``[samples, labels]`` indicators as named columns, or None unless there are several columns.

    Args:
        labels: The labels that a program passed.
    """
    if isinstance(labels, list) and labels and isinstance(labels[0], dict):
        return pd.DataFrame(labels)
    if isinstance(labels, str | int | pd.Series) or np.ndim(labels) != 2 or np.shape(labels)[1] < 2:
        return None
    if isinstance(labels, pd.DataFrame) and all(isinstance(name, str) for name in labels):
        return labels
    values = np.asarray(labels.tolist() if isinstance(labels, Tensor) else labels)
    return pd.DataFrame(values).add_prefix("label ")


def collapse_indicators(columns: pd.DataFrame, unmarked_class: str | None = None) -> pd.Series | None:
    """Return the name of each row's marked column, or None unless every row has exactly one.

    Args:
        columns: ``[rows, labels]`` cells.
        unmarked_class: The class of a row in which every label is absent, if such a row is allowed.
    """
    indicators = read_indicators(columns)
    is_marked = np.column_stack([indicators == 1, (indicators == 0).all(axis=1) & bool(unmarked_class)])
    if (is_marked.sum(axis=1) != 1).any():
        return None
    names = np.array([*columns.columns, unmarked_class], dtype=object)
    return pd.Series(names[is_marked.argmax(axis=1)], columns.index, name="label")


def is_indicator(cells: pd.Series) -> bool:
    """Return whether a column holds only marks of presence, such as 1 or X, marks of absence and blanks.

    Args:
        cells: ``[rows]`` cells of one column.
    """
    levels = {level.lower() for level in factorize_categories(cells)[1]}
    # Chest X-ray sets mark an uncertain finding with -1.
    return not levels.isdisjoint(_PRESENT_VALUES) and levels <= {*_PRESENT_VALUES, *_ABSENT_VALUES, "-1"}


def read_delimited_findings(cells: pd.Series, trained: Multilabel | None = None) -> Labels[Multilabel]:
    """Read a column whose cells list findings.

    Args:
        cells: ``[rows]`` cells of the target.
        trained: A model's outcome, whose labels are to be used.
    """
    value_indices, distinct_values = pd.factorize(_convert_to_text(cells))
    values = list(distinct_values)
    delimiter = _select_delimiter(values, trained)
    parts_by_value = [_split_value(value, delimiter) for value in values]
    part_values = np.repeat(np.arange(len(values)), list(map(len, parts_by_value)))
    parts = [part for value_parts in parts_by_value for part in value_parts]
    # Each part counts as often as it occurs in the rows, so that a name gets its most frequent spelling.
    part_counts = np.bincount(value_indices, minlength=len(values))[part_values]
    names = factorize_categories(np.array(parts, dtype=object).repeat(part_counts))[1]
    name_indices = match_categories(parts, names)[0]
    has_name = np.zeros((len(values), len(names)), dtype=bool)
    has_name[part_values[name_indices >= 0], name_indices[name_indices >= 0]] = True

    is_combined = has_name[has_name.sum(axis=1) > 1].any(axis=0)
    is_label = np.array([not _EMPTY_NAME.fullmatch(name) for name in names], dtype=bool) | is_combined
    if trained is not None:
        is_label |= match_categories(names, trained.labels)[0] >= 0
    empty_names = [name for name, is_finding in zip(names, is_label, strict=True) if not is_finding]
    labels = [name for name, is_finding in zip(names, is_label, strict=True) if is_finding]
    indicators = has_name[:, is_label].astype(float)
    # An empty list states that there is no finding, as "No Finding" does, and "N/A" that it is not known.
    is_empty_list = np.array([value == LABEL_SEPARATOR for value in values])
    is_blank = np.array([value == "" for value in values])
    states_absence = bool(empty_names) or is_empty_list.any()
    indicators[~has_name.any(axis=1) & ~is_empty_list & (states_absence | ~is_blank)] = UNKNOWN
    indicators = indicators[value_indices]

    summary = []
    if empty_names:
        summary.append(f"Read as having no label: {format_truncated_list(map(repr, empty_names))}.")
    warnings = []
    if is_blank.any() and not states_absence:
        warnings.append(
            f"{np.count_nonzero(is_blank[value_indices]):,} blank cell(s) of {cells.name!r} are read as "
            f"having "
            "no finding. If those samples were not assessed, remove their rows."
        )
    if trained is not None:
        return _match_labels(Labels(trained, indicators, summary, warnings), labels, missing_value=0)
    fields = {"empty_name": empty_names[0]} if empty_names else {}
    outcome = _create_outcome(indicators, labels, delimiter=delimiter, **fields)
    return Labels(outcome, indicators, summary, warnings + _describe_rare_labels(outcome, indicators))


def read_indicators(columns: pd.DataFrame, positive: object = None) -> np.ndarray:
    """Return ``[rows, labels]`` of 1, 0 or ``UNKNOWN``.

    Args:
        columns: ``[rows, labels]`` cells.
        positive: The value that marks a finding, if it is not evident.
    """
    return np.column_stack([_read_indicator(cells, positive) for _, cells in columns.items()])


def read_indicator_findings(
    columns: pd.DataFrame, positive: object = None, trained: Multilabel | None = None
) -> Labels[Multilabel]:
    """Read one indicator column for each finding.

    Args:
        columns: ``[rows, labels]`` cells. The column names are the label names.
        positive: The value that marks a finding, which makes every other value mean absent. By default the
            values must be unambiguous, such as 1 and 0.
        trained: A model's outcome, whose labels are to be used.
    """
    labels = [str(name) for name in columns]
    indicators = read_indicators(columns, positive)
    if positive is not None and trained is None and not (indicators == 1).any():
        raise InputError(f"{format_setting('positive', positive)} matches no cell of the label columns.")
    warnings = []
    unknown_counts = (indicators == UNKNOWN).sum(axis=0)
    if unknown_counts.any():
        counts = [f"{name} ({count:,})" for name, count in zip(labels, unknown_counts, strict=True) if count]
        has_blank_cell = (columns.isna() | columns.eq("")).any(axis=None)
        hint = " If a blank cell means absent, fill it in." if has_blank_cell else ""
        warnings.append(
            f"Labels that are unknown in some rows, and are not scored there: "
            f"{format_truncated_list(counts, 10)}.{hint}"
        )
    if trained is not None:
        return _match_labels(Labels(trained, indicators, warnings=warnings), labels, missing_value=UNKNOWN)
    outcome = _create_outcome(indicators, labels)
    return Labels(outcome, indicators, warnings=warnings + _describe_rare_labels(outcome, indicators))


def _convert_to_text(cells: pd.Series) -> pd.Series:
    """Return the cells as text, with a collection or its Python literal in the standard delimited form."""
    if cells.dtype == object:
        cells = cells.map(_join_collection)
    text = cells.astype(TEXT_DTYPE).fillna("").str.strip()
    literals = text[text.str.match(r"[\[{(]")].unique()
    return text.replace({literal: _join_literal(literal) for literal in literals}) if len(literals) else text


def _is_collection(cell: object) -> bool:
    return isinstance(cell, _COLLECTION_TYPES) and getattr(cell, "ndim", 1) > 0


def _join_collection(cell: object) -> object:
    if not isinstance(cell, _COLLECTION_TYPES):
        return cell
    return "".join(f"{LABEL_SEPARATOR}{item}" for item in cell) or LABEL_SEPARATOR


def _join_literal(text: str) -> object:
    match = _PYTHON_LIST.fullmatch(text)
    return _join_collection(list(map("".join, _PYTHON_ITEM.findall(match[1])))) if match else text


def _split_value(value: str, delimiter: str | None) -> list[str]:
    if delimiter is None or value.lower() in MISSING_TOKENS:  # "N/A" is not a list
        return [value]
    return [part.strip() for part in re.split(delimiter, value) if part.strip()]


def _list_combinations(values: Sequence[str], delimiter: str) -> dict[tuple[str, ...], str]:
    """Return one value for each distinct sequence of parts, without regard to case."""
    return {tuple(_split_value(value.casefold(), delimiter)): value for value in values}


def _find_combination(values: Sequence[str], delimiter: str, needs_single_parts: bool) -> str | None:
    """Return a value with several parts that all occur alone or, failing the need, of which any recurs."""
    combinations = _list_combinations(values, delimiter)
    part_counts = Counter(part for parts in combinations for part in set(parts))
    for parts, value in combinations.items():
        are_single = all((part,) in combinations for part in parts)
        is_shared = any(part_counts[part] > 1 for part in parts)
        if len(set(parts)) > 1 and (are_single if needs_single_parts else is_shared):
            return value
    return None


def _find_moving_part(values: Sequence[str], delimiter: str) -> str | None:
    """Return a value whose later part is the first part of another value."""
    combinations = _list_combinations(values, delimiter)
    first_parts = {parts[0] for parts in combinations if parts}
    return next((value for parts, value in combinations.items() if first_parts.intersection(parts[1:])), None)


def _find_code_list(values: Sequence[str]) -> str | None:
    """Return a value such as 1,3 if all those with a comma are ascending pairs of codes that occur alone.

    Decimal fractions also descend, as in 3,1, unless they all have one ending, as half points do.
    """
    pairs = [parts for parts in _list_combinations(values, _COMMA) if len(parts) > 1]
    codes = {value for value in values if value.isdecimal()}
    are_codes = all(codes.issuperset(parts) and int(parts[0]) < int(parts[-1]) for parts in pairs)
    return _COMMA.join(pairs[0]) if are_codes and len({parts[-1] for parts in pairs}) > 1 else None


def _select_delimiter(values: Sequence[str], trained: Multilabel | None) -> str | None:
    """Return the delimiter for which the values give the best evidence, or None if no value is a list."""
    known_values = [*values, *(trained.labels if trained else [])]
    text = "".join(values)
    delimiters = [_PIPE] if re.search(_PIPE, text) else []
    if _SEMICOLON in text and (not delimiters or _find_combination(known_values, _SEMICOLON, True)):
        delimiters.append(_SEMICOLON)
    if _find_combination(known_values, _COMMA, needs_single_parts=True):
        delimiters.append(_COMMA)
    if delimiters:
        return "|".join(delimiters)
    for delimiter in _NAME_DELIMITERS:
        if _find_combination(known_values, delimiter, needs_single_parts=True):
            return delimiter
    if trained is not None:
        return trained.delimiter
    # The outcome was declared, so one part that recurs is enough, unless it is only a word.
    patterns = (_COMMA, *_NAME_DELIMITERS[:-1])
    return next((pattern for pattern in patterns if _find_combination(values, pattern, False)), None)


def _read_indicator(cells: pd.Series, positive: object) -> np.ndarray:
    """Return 1, 0 or ``UNKNOWN`` for each cell."""
    codes, levels = factorize_categories(cells)
    keys = [level.lower() for level in levels]
    if positive is not None:
        is_present = match_categories(levels, [str(positive)])[0] == 0
    elif set(keys) <= {*_PRESENT_VALUES, *_ABSENT_VALUES}:
        is_present = np.isin(keys, _PRESENT_VALUES)
    else:
        is_present = np.arange(len(levels)) == _select_present_level(cells, codes, levels)
    is_blank = (cells.astype(TEXT_DTYPE).fillna("").str.strip() == "").to_numpy()
    indicators = np.append(is_present, UNKNOWN)[codes].astype(float)
    if is_present.all():
        indicators[is_blank] = 0
    return indicators


def _select_present_level(cells: pd.Series, codes: np.ndarray, levels: list[str]) -> int:
    if len(levels) > _MAX_INDICATOR_LEVELS:
        raise InputError(
            f"Only one column may be the target, unless all are indicators; {cells.name!r} has "
            f"{len(levels):,} values."
        )
    if len(levels) == 2:
        index, is_guess = select_positive_class(levels, codes[codes >= 0], None)
        if index is not None and not is_guess:
            return index
    raise InputError(
        f"The label column {cells.name!r} must hold a value for present and one for absent, such as 1 and 0; "
        f"got {format_truncated_list(map(repr, levels))}. Name the value for present as "
        f"{format_setting('positive')}, so that the others mean absent, or a value for unknown as "
        f"{format_setting('missing')}."
    )


def _create_outcome(indicators: np.ndarray, labels: list[str], **fields: str | None) -> Multilabel:
    if not 2 <= len(labels) <= MAX_LABELS:
        raise InputError(
            f"A multilabel outcome needs 2 to {MAX_LABELS} labels; got {len(labels):,}: "
            f"{format_truncated_list(labels)}. Give one column of delimited findings, or several indicator "
            f"columns, as {format_setting('target')}."
        )
    if not ((indicators == 1).any(axis=0) & (indicators == 0).any(axis=0)).any():
        raise InputError(
            f"No label differs between rows, so there is nothing to predict: {format_truncated_list(labels)}."
        )
    return Multilabel.from_indicators(indicators, labels=labels, **fields)


def _describe_rare_labels(outcome: Multilabel, indicators: np.ndarray) -> list[str]:
    minority_counts = np.minimum((indicators == 1).sum(axis=0), (indicators == 0).sum(axis=0))
    counts = zip(outcome.labels, minority_counts, strict=True)
    if rare_labels := [repr(name) for name, count in counts if count < MIN_STRATUM_SIZE]:
        return [
            f"Labels that fewer than {MIN_STRATUM_SIZE} samples have, or lack, may be typing errors, and "
            f"their "
            f"AUCs add noise to the mean: {format_truncated_list(rare_labels, 10)}."
        ]
    return []


def _match_labels(findings: Labels[Multilabel], names: list[str], missing_value: int) -> Labels[Multilabel]:
    """Reorder the columns ``names`` as the model's labels. One that they lack gets ``missing_value``."""
    labels = findings.outcome.labels
    label_indices, is_new = match_categories(names, labels, use_synonyms=False)
    if names and is_new.all():
        raise InputError(
            f"None of the labels {format_truncated_list(map(repr, names))} is one of the model's: "
            f"{format_truncated_list(labels, 20)}."
        )
    indicators = np.full((len(findings.values), len(labels)), float(missing_value))
    indicators[:, label_indices[~is_new]] = findings.values[:, ~is_new]
    if names:
        indicators[(findings.values == UNKNOWN).all(axis=1)] = UNKNOWN
    warnings = list(findings.warnings)
    if is_new.any():
        new_names = np.array(names)[is_new]
        warnings.append(
            f"Labels that the model lacks are not scored: {format_truncated_list(new_names, 10)}."
        )
    return Labels(findings.outcome, indicators, findings.summary, warnings)
