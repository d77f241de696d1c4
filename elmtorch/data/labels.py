"""Encoding of labels: the outcome that they describe, and their values."""

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd

from elmtorch.data.diagnostics import AmbiguousDataError, Diagnostic, Resolution, raise_for_questions
from elmtorch.data.encoded_labels import Labels
from elmtorch.data.event_values import select_event_values
from elmtorch.data.grades import get_categorical_order, order_grades
from elmtorch.data.grouping.name_hints import normalize_words
from elmtorch.data.multilabel import (
    collapse_indicators,
    has_several_findings,
    read_delimited_findings,
    read_indicator_findings,
    split_label_matrix,
)
from elmtorch.data.positive_class import select_positive_class
from elmtorch.data.source import Source
from elmtorch.data.tables.cell_questions import check_sentinels, describe_issue
from elmtorch.data.tables.encoder import EncodedFeatures, encode_numbers
from elmtorch.data.tables.numbers import (
    DEFAULT_DECIMAL_MARKS,
    DecimalMarks,
    ParsedNumbers,
    infer_marks,
    parse_numbers,
)
from elmtorch.data.tables.table import format_rows
from elmtorch.data.text import (
    MISSING_TOKENS,
    TEXT_DTYPE,
    casefold_text,
    factorize_categories,
    format_truncated_list,
    match_categories,
    normalize_text,
)
from elmtorch.outcomes import OUTCOMES, Classes, Multilabel, Ordinal, Outcome, Regression, Survival
from elmtorch.schema import Column
from elmtorch.utils.errors import InputError, format_setting, validate_choice

MAX_CLASSES = 200
MAX_GRADES = 5  # stages and grades seldom have more values; a count or a score does
MAX_NUMBERED_CLASSES = 20  # numbered classes seldom have more, unless the column's name says so
MAX_ABSOLUTE_TARGET = 1e100  # its square must be finite
MAX_FOLLOW_UP_RATIO = 5  # a median time this many times the model's longest suggests another unit

_NO_LABEL_PATTERN = re.compile(r"unknown|unk|pending|tb[cd]|not (known|recorded|available|done)", re.I)
_CLASS_NAME_PATTERN = re.compile(r"\b(class|classes|category|diagnosis|code|type)\b")


@dataclass
class RawLabels:
    """Labels as the data spells them.

    Attributes:
        targets: The class, target value or event of each sample.
        times: Each sample's follow-up time, for survival.
        indicators: ``[samples, labels]`` cells, if the target has a column for each label or class.
        order: The classes, the lowest first, if the data or its dictionary orders them.
        is_typed: Whether a program supplied the values, so that their Python type is meaningful.
        exempt_columns: The columns whose extreme values are declared to be real.
        infer_marks: Infers how to read a column's cells such as 1,234.
    """

    targets: pd.Series
    times: pd.Series | None = None
    indicators: pd.DataFrame | None = None
    order: Sequence[str] = ()
    is_typed: bool = True
    exempt_columns: Collection[str] = ()
    infer_marks: Callable[[ParsedNumbers], DecimalMarks] = field(
        default_factory=lambda: partial(infer_marks, table_marks=set(), default=DEFAULT_DECIMAL_MARKS)
    )

    @classmethod
    def from_values(
        cls, labels: Iterable[object], ids: Sequence[str], times: Iterable[object] | None = None
    ) -> Self:
        """Wrap one label, and optionally one time, for each of the samples named by ``ids``.

        Args:
            labels: ``[samples]`` classes, target values, events or rows of indicators.
            ids: ``[samples]`` display names, for error messages.
            times: ``[samples]`` follow-up times, or None unless the outcome is survival.
        """
        time_cells = None if times is None else validate_complete(times, ids, "time")
        labels = list(labels)
        indicators = split_label_matrix(labels)
        return cls(
            validate_complete(labels if indicators is None else indicators.index, ids, "label"),
            time_cells,
            indicators,
        )


def encode_labels(raw: RawLabels, source: Source, trained: Outcome | None = None) -> Labels:
    """Encode labels for the declared outcome, or else for the one that their values show.

    Args:
        raw: The labels.
        source: Its ``outcome``, ``order`` and ``positive`` apply.
        trained: A model's outcome, whose classes or event are to be used.

    Raises:
        AmbiguousDataError: The outcome, the event or some cells could be read in several ways.
    """
    outcome_type, note = _infer_outcome_type(raw, source) if trained is None else (type(trained), "")
    if source.outcome not in (None, outcome_type.name):
        raise InputError(
            f"The model is for {outcome_type.name}, so the data cannot be read for {source.outcome}."
        )
    if "time" in outcome_type.label_types and raw.times is None:
        raise InputError(f"Survival needs the follow-up time. Name its column as {format_setting('time')}.")
    for name, value in (("time", raw.times), ("competing", source.competing)):
        if "time" not in outcome_type.label_types and value is not None:
            raise InputError(f"{format_setting(name)} goes with survival, and not with {outcome_type.name}.")
    if source.order and not issubclass(outcome_type, Ordinal):
        raise InputError(f"{format_setting('order')} goes with ordinal, and not with {outcome_type.name}.")
    if raw.indicators is not None and outcome_type.label_types != Multilabel.label_types:
        raw = replace(raw, targets=_collapse_one_hot(raw.indicators, outcome_type), indicators=None)
    labels = _ENCODERS[outcome_type.label_types](raw, outcome_type, source, trained)
    if note:
        has_many_classes = len(labels.outcome.class_names) > MAX_GRADES
        (labels.warnings if has_many_classes else labels.summary).append(note)
    return labels


def find_labelled_rows(cells: pd.Series) -> np.ndarray:
    """Return a mask of the cells that hold a label. Among numbers, a word such as "none" is missing.

    Args:
        cells: ``[rows]`` cells of one column.
    """
    numbers = parse_numbers(cells)
    if not numbers.is_unparseable.any() and len(np.unique(numbers.present)) > MAX_GRADES:
        return ~np.isnan(numbers.values)
    codes, classes = factorize_categories(cells)
    missing_tokens = MISSING_TOKENS if "+" in classes else [*MISSING_TOKENS, "-", "--"]
    is_missing = casefold_text(normalize_text(classes)).isin(missing_tokens)
    return ~np.append(is_missing, True)[codes]


def validate_complete(values: Iterable[object], ids: Sequence[str], name: str) -> pd.Series:
    """Return the values as a Series called ``name``, or raise unless each of ``ids`` has one.

    Args:
        values: One value per sample.
        ids: ``[samples]`` display names, for error messages.
        name: The parameter's name, for error messages.
    """
    cells = pd.Series(list(values), dtype=object, name=name)
    if len(cells) != len(ids):
        raise InputError(f"There are {len(ids)} samples but {len(cells)} values of the {name}.")
    if (is_missing := factorize_categories(cells)[0] < 0).any():
        raise InputError(
            f"The {name} is missing for: {format_truncated_list(np.array(ids)[is_missing])}. Fill it in."
        )
    return cells


def _infer_outcome_type(raw: RawLabels, source: Source) -> tuple[type[Outcome], str]:
    """Return the outcome, and a note if another reading was possible."""
    if source.outcome is not None:
        validate_choice("outcome", source.outcome, OUTCOMES)
        return OUTCOMES[source.outcome], ""
    if raw.times is not None:
        return Survival, ""
    if source.order:
        return Ordinal, ""
    if raw.indicators is not None:
        names_column = source.positive is None or str(source.positive) in raw.indicators
        is_one_hot = names_column and collapse_indicators(raw.indicators) is not None
        return (Classes if is_one_hot else Multilabel), ""
    if source.positive is None and has_several_findings(raw.targets):
        as_classes = Resolution("each value is one class", {"outcome": "classes"})
        return (
            Multilabel,
            f"The values of the label list findings, which are predicted separately. {as_classes}.",
        )
    python_type = pd.api.types.infer_dtype(raw.targets) if raw.is_typed else ""
    if source.positive is not None or python_type == "string" or raw.targets.dtype == "category":
        return Classes, ""
    numbers = parse_numbers(raw.targets)
    values = np.unique(numbers.present)
    has_text_grades = numbers.is_unparseable.any() and len(values) <= MAX_GRADES
    if len(values) <= 2 or not numbers.is_numeric or has_text_grades:
        return Classes, ""
    finding = f"The label's {len(values):,} numbers ({values[0]:g} to {values[-1]:g})"
    as_classes = Resolution("they are classes", {"outcome": "classes"})
    as_regression = Resolution("they are continuous values", {"outcome": "regression"})
    as_grades = Resolution("they are ordered grades", {"outcome": "ordinal"})
    are_integers = bool((values % 1 == 0).all()) and not numbers.is_ambiguous
    are_indices = python_type == "integer" and np.array_equal(values, np.arange(len(values)))
    has_class_name = are_integers and _CLASS_NAME_PATTERN.search(normalize_words(raw.targets.name))
    if len(values) <= MAX_GRADES or are_indices or has_class_name:
        return Classes, f"{finding} are taken as classes. {as_grades}. {as_regression}."
    if not are_integers:
        return Regression, ""
    if len(values) > MAX_NUMBERED_CLASSES:
        return Regression, f"{finding} are taken as a regression target. {as_classes}."
    message = f"{finding} could be classes or a regression target."
    raise AmbiguousDataError(
        [Diagnostic("ambiguous_outcome", message, resolutions=[as_regression, as_classes, as_grades])]
    )


def _collapse_one_hot(indicators: pd.DataFrame, outcome_type: type[Outcome]) -> pd.Series:
    classes = (
        collapse_indicators(indicators, unmarked_class="none") if issubclass(outcome_type, Classes) else None
    )
    if classes is None:
        raise InputError(
            f"The target has {indicators.shape[1]} columns ({format_truncated_list(indicators)}). They must "
            "be the indicators of a multilabel outcome, or mark at most one class in each row; got "
            f"{outcome_type.name}."
        )
    return classes


def _encode_numbers(raw: RawLabels, cells: pd.Series) -> tuple[np.ndarray, list[str]]:
    """Return a regression target or a time, read as strictly as a feature, and notes about it."""
    name = str(cells.name)
    numbers = parse_numbers(cells)
    if not numbers.is_numeric or not len(numbers.present):
        examples = map(repr, normalize_text(cells[:99]).unique())
        raise InputError(f"Column {name!r} must hold numbers, not {format_truncated_list(examples, 3)}.")
    encoded = EncodedFeatures([Column(name)], np.empty((len(cells), 1)))
    values = encoded.values[:, 0]
    values[:] = encode_numbers(cells, numbers, raw.infer_marks(numbers), encoded)
    questions = [describe_issue(issue, is_feature=False) for issue in encoded.issues]
    if not raw.is_typed:
        questions += check_sentinels(encoded, cells.index, raw.exempt_columns)[0]
    raise_for_questions(questions)
    if (is_unusable := ~(np.abs(values) < MAX_ABSOLUTE_TARGET)).any():
        raise InputError(f"Column {name!r} has no usable number in {format_rows(cells.index[is_unusable])}.")
    return values, encoded.format_notes()


def _encode_classes(raw: RawLabels, outcome_type: Any, source: Source, trained: Any) -> Labels:
    codes, classes = factorize_categories(raw.targets)
    max_classes = min(MAX_CLASSES, max(MAX_NUMBERED_CLASSES, len(codes) // 2))
    if trained is not None:
        indices, is_unknown = match_categories(classes, trained.classes)
        if is_unknown.any():
            raise InputError(
                f"Class {classes[is_unknown.argmax()]!r} is not one of the model's: "
                f"{format_truncated_list(trained.classes, 20)}."
            )
        codes = indices[codes]
        classes = list(trained.classes)
    elif len(classes) < 2:
        raise InputError(
            f"Two classes or more are needed, but the labels hold only: {format_truncated_list(classes)}."
        )
    elif len(classes) > max_classes:
        raise InputError(
            f"The labels have {len(classes)} different values in {len(codes)} samples "
            f"({format_truncated_list(classes, 3)}), too many for classes (the limit is {max_classes}). "
            f"Choose another {format_setting('target')}."
        )
    outcome = trained
    if trained is None or source.positive is not None:
        positive, is_guess = select_positive_class(classes, codes, source.positive)
        outcome = outcome_type(classes=classes, positive=positive, positive_is_guess=is_guess)
    warnings = _describe_possible_missing_values(classes, raw.targets.name)
    return Labels(outcome, codes, _describe_merged_spellings(raw.targets, codes, classes), warnings)


def _encode_grades(raw: RawLabels, outcome_type: Any, source: Source, trained: Any) -> Labels:
    if source.positive is not None:
        raise InputError(
            f"{format_setting('positive')} names a class or an event, and {outcome_type.name} has neither."
        )
    labels = _encode_classes(raw, Classes, source, trained)
    if trained is not None:
        return labels
    names = labels.outcome.class_names
    order = source.order or raw.order or get_categorical_order(raw.targets)
    indices = order_grades(names, order, raw.targets.name)
    outcome = outcome_type(classes=[names[index] for index in indices])
    return replace(labels, outcome=outcome, values=np.argsort(indices)[labels.values])


def _encode_findings(raw: RawLabels, outcome_type: Any, source: Source, trained: Any) -> Labels:
    if raw.indicators is not None:
        findings = read_indicator_findings(raw.indicators, source.positive, trained)
    elif source.positive is not None:
        raise InputError(
            f"{format_setting('positive')} names the mark in indicator columns, and {raw.targets.name!r} "
            f"lists "
            "findings."
        )
    else:
        findings = read_delimited_findings(raw.targets, trained)
        findings.warnings += _describe_possible_missing_values(findings.outcome.labels, raw.targets.name)
    outcome = trained or outcome_type(**vars(findings.outcome))
    return Labels(outcome, findings.values, findings.summary, findings.warnings)


def _encode_regression_targets(raw: RawLabels, outcome_type: Any, source: Source, trained: Any) -> Labels:
    if source.positive is not None:
        raise InputError(
            f"{format_setting('positive')} names a class or an event, and {outcome_type.name} has neither."
        )
    values, warnings = _encode_numbers(raw, raw.targets)
    if trained is None and not np.ptp(values):
        raise InputError(f"The label is {values[0]:g} in every row, so there is nothing to predict.")
    return Labels(trained or outcome_type(), values, warnings=warnings)


def _encode_survival(raw: RawLabels, outcome_type: Any, source: Source, trained: Any) -> Labels:
    assert raw.times is not None
    times, warnings = _encode_numbers(raw, raw.times)
    if (times < 0).any():
        raise InputError(f"The follow-up time is negative in {format_rows(raw.times.index[times < 0])}.")
    codes, states = factorize_categories(raw.targets)
    values = select_event_values(states, raw.targets.name, source.positive, source.competing, trained)
    statuses = values.encode(states)[codes]
    summary = []
    if len(values.censored) > 1:
        summary.append(f"Counted as censored: {format_truncated_list(map(repr, values.censored), 10)}.")
    outcome = replace(trained or outcome_type.from_follow_up_times(times), **values.to_outcome_fields())
    if trained is not None and not values.competing:  # the model's outputs do not depend on this data
        outcome = replace(outcome, competing=trained.competing)
    last_time = outcome.times[-1]
    if times.max() < last_time or np.median(times) > MAX_FOLLOW_UP_RATIO * last_time:
        warnings.append(
            f"Follow-up runs to {times.max():g}, but the model is scored up to {last_time:g}. Check that "
            "the times are in the model's unit: the Brier score depends on it."
        )
    return Labels(outcome, np.column_stack([times, statuses]), summary, warnings)


def _describe_possible_missing_values(names: list[str], column: object) -> list[str]:
    return [
        f"Class {name!r} may mean that there is no label. If so, use "
        f"{format_setting('missing', [f'{column}={name}'])}."
        for name in filter(_NO_LABEL_PATTERN.fullmatch, names)
    ]


def _describe_merged_spellings(labels: pd.Series, codes: np.ndarray, classes: list[str]) -> list[str]:
    """List the labels that were read as a class whose spelling differs in more than case."""
    hashable_labels = labels.astype(TEXT_DTYPE) if labels.dtype == object else labels
    first_rows = np.flatnonzero(~hashable_labels.duplicated().to_numpy())
    class_by_spelling = {
        spelling: classes[code]
        for spelling, code in zip(normalize_text(labels.iloc[first_rows]), codes[first_rows], strict=True)
    }
    merged = [
        f"{spelling!r} as {name!r}"
        for spelling, name in class_by_spelling.items()
        if spelling.lower() != name.lower()
    ]
    return (
        [f"Labels that were read as another spelling: {format_truncated_list(merged, 10)}."] if merged else []
    )


_ENCODERS: dict[tuple[str, ...], Callable[[RawLabels, Any, Source, Any], Labels]] = {
    ("class",): _encode_classes,
    ("grade",): _encode_grades,
    ("indicators",): _encode_findings,
    ("amount",): _encode_regression_targets,
    ("time", "event"): _encode_survival,
}
