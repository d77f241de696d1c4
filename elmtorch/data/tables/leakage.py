"""Detection of target leakage: features that were derived from the label, or recorded after baseline."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from elmtorch.data.diagnostics import Diagnostic, Resolution
from elmtorch.data.grouping.name_hints import normalize_words
from elmtorch.data.tables.post_baseline import (
    MAX_EXCEPTION_FRACTION,
    MIN_EVIDENCE_ROWS,
    MIN_Z_SCORE,
    PostBaselineColumn,
    compute_correlations,
    find_post_baseline_columns,
)
from elmtorch.metrics.multilabel import UNKNOWN
from elmtorch.schema import Column, Schema

MAX_SAMPLED_ROWS = 2_000
MAX_RANKED_ROWS = 500  # enough to separate the two rank correlations below
# Of the errors of always predicting the majority class. A marker with an AUC of 0.99 leaves about 0.1.
MAX_ERROR_FRACTION = 0.05
MAX_DISCRETE_LEVELS = 10
MIN_FOLLOW_UP_CORRELATION = 0.4  # with any binary label, for a column that is only called "time" or "days"
# A baseline measurement correlates with its later value up to about 0.98. Rounding keeps a copy just below 1.
MIN_SUSPECT_CORRELATION = 0.995
MIN_CERTAIN_CORRELATION = 0.999

# Names only turn silence into a question. Each pattern matches one word.
_FOLLOW_UP_WORD = re.compile(r"follow(up)?|fup?|lenfol|surv(ival)?|os|[pdre]fs|dss|tte|censoring|contact")
_DURATION_WORD = re.compile(r"(time|hour|day|week|wk|month|mth|mo|yr)s?|years|duration|[dwmyh]")
_EVENT_WORD = re.compile(
    r"event|dea(th|d)|died|deceased|mortality|surviv(al|ed)|os|vital|f?stat(us)?|cens(or(ed)?)?"
    r"|relapse|recur(rence)?|progression"
)

_MESSAGES = {
    "predicts_label": "alone predicts the label of nearly every row",
    "copies_label": "has a rank correlation of {detail} with the label",
    "follow_up_time": "looks like the follow-up time, which is known only with the label",
    "event_indicator": "looks like the event indicator of the follow-up time {detail!r}",
    "second_endpoint": "looks like the time to another endpoint: the follow-up time bounds it or equals it",
    "endpoint_event": "looks like the event of the endpoint {detail!r}",
    "blank_after_follow_up": "is blank wherever follow-up ended early, so it was measured after baseline",
    "accumulates": "grows with the follow-up time, as a count of visits or a cumulative dose does",
    "end_of_follow_up": "reveals the follow-up time together with {detail!r}, as an age at last contact does",
}


@dataclass(frozen=True)
class TargetLeakage:
    """A feature that is probably not known at the time of prediction.

    Attributes:
        column: The table's column.
        reason: The reason code, which is also the diagnostic's code.
        is_certain: Whether to ask before a study. Otherwise a strong marker on few rows could do as well, and
            a warning is enough.
        is_post_baseline: Whether the values show that it was recorded during follow-up. Callers that cannot
            ask exclude such a column.
        diagnostic: The question, with its resolutions.
    """

    column: str
    reason: str
    is_certain: bool
    is_post_baseline: bool
    diagnostic: Diagnostic


def find_target_leakage(
    values: np.ndarray, schema: Schema, labels: np.ndarray, groups: np.ndarray, target_name: object
) -> list[TargetLeakage]:
    """Find the features that reveal the label, with at most one finding per column.

    Args:
        values: ``[rows, columns]`` encoded features, NaN where missing.
        schema: The outcome, and the columns of ``values``.
        labels: ``[rows]`` class indices, ``[rows]`` or ``[rows, outputs]`` targets, or ``[rows, 2]`` times
            and events.
        groups: ``[rows]`` integers; rows of one patient share a value.
        target_name: The name of the label column, if it has one.
    """
    labels = labels.reshape(len(labels), -1)
    rows = _sample_rows(labels, groups)
    values = values[rows]
    labels = labels[rows]
    columns = schema.columns
    label_types = schema.outcome.label_types
    if "time" in label_types:
        findings = _find_survival_leakage(values, columns, labels[:, 0], labels[:, 1] > 0)
    elif schema.outcome.class_names:
        classes = labels[:, 0].astype(np.int64)
        findings = [*_find_follow_up_times(values, columns, classes, target_name)]
        findings += _find_class_predictors(values, columns, classes)
    elif "indicators" in label_types:
        findings = []
        for indicators in labels.T.astype(np.int64):
            is_known = indicators != UNKNOWN
            if is_known.any():
                findings += _find_class_predictors(values[is_known], columns, indicators[is_known])
    else:
        findings = [*_find_event_indicators(values, columns, target_name)]
        findings += [finding for targets in labels.T for finding in _find_copies(values, columns, targets)]
    by_column: dict[str, TargetLeakage] = {}
    for finding in findings:
        by_column.setdefault(finding.column, finding)
    return list(by_column.values())


def is_follow_up_name(name: object) -> bool:
    """Return whether a column name suggests a follow-up time, as "OS_months" does and "prothrombin time" not.

    Args:
        name: The column name.
    """
    tokens = re.sub(r"(?<=\w)time\b", " time", normalize_words(name)).replace("follow up", "followup").split()
    is_duration = [bool(_DURATION_WORD.fullmatch(token)) for token in tokens]
    if not any(is_duration):
        return bool(tokens and _FOLLOW_UP_WORD.fullmatch(tokens[-1]))
    if "since" in tokens:  # the time since an earlier event is known at baseline
        return False
    return all(is_duration) or _has_word(tokens, _FOLLOW_UP_WORD) or _has_word(tokens, _EVENT_WORD)


def _has_word(tokens: list[str], pattern: re.Pattern) -> bool:
    return any(map(pattern.fullmatch, tokens))


def _is_event_name(name: object) -> bool:
    return _has_word(normalize_words(name).split(), _EVENT_WORD)


def _is_indicator_name(name: object) -> bool:
    """Return whether a name has only event words, as "vital status" has and "marital status" has not."""
    tokens = normalize_words(name).split()
    return bool(tokens) and all(map(_EVENT_WORD.fullmatch, tokens))


def _make_finding(
    column: Column,
    reason: str,
    detail: object = None,
    *,
    is_certain: bool = True,
    is_post_baseline: bool = False,
    dependents: Sequence[str] = (),
    alternative: Resolution | None = None,
) -> TargetLeakage:
    """Build a finding. ``dependents`` are dropped with the column, as they cannot be detected without it."""
    name = column.source
    resolutions = [
        Resolution("it is not known at the time of prediction", {"drop": [name, *dependents]}),
        Resolution("it is known at the time of prediction", {"keep": [name]}),
        *filter(None, [alternative]),
    ]
    message = f"Column {name!r} {_MESSAGES[reason].format(detail=detail)}."
    diagnostic = Diagnostic(reason, message, name, resolutions=resolutions)
    return TargetLeakage(name, reason, bool(is_certain), is_post_baseline, diagnostic)


def _sample_rows(labels: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return shuffled row indices, with one row of each group whose rows all have the same label.

    Any patient-level column would predict such a label from the patient's other rows.
    """
    generator = np.random.default_rng(0)
    rows = generator.choice(len(labels), min(len(labels), 10 * MAX_SAMPLED_ROWS), replace=False)
    _, first_indices, group_indices = np.unique(groups[rows], return_index=True, return_inverse=True)
    labels = labels[rows]
    differs = (labels != labels[first_indices[group_indices]]).any(axis=1)
    is_selected = np.bincount(group_indices, differs)[group_indices] > 0
    is_selected[first_indices] = True
    return rows[is_selected][:MAX_SAMPLED_ROWS]


def _find_survival_leakage(
    values: np.ndarray, columns: Sequence[Column], times: np.ndarray, events: np.ndarray
) -> list[TargetLeakage]:
    is_numeric = np.array([column.categories is None for column in columns], dtype=bool)
    matches = find_post_baseline_columns(values, is_numeric, times, events)
    matches += list(_find_named_event_columns(values, columns, matches))
    findings = []
    for match in matches:
        dependents = [
            columns[other.column_index].source
            for other in matches
            if other.reason == "endpoint_event" and other.related_index == match.column_index
        ]
        related_name = None if match.related_index is None else columns[match.related_index].source
        findings.append(
            _make_finding(
                columns[match.column_index],
                match.reason,
                related_name,
                is_post_baseline=True,
                dependents=dependents,
            )
        )
    # Nothing known at baseline determines the follow-up time, or who is censored.
    copies = [*_find_copies(values, columns, times), *_find_class_predictors(values, columns, events * 1)]
    return findings + [replace(finding, is_post_baseline=finding.is_certain) for finding in copies]


def _find_named_event_columns(
    values: np.ndarray, columns: Sequence[Column], matches: list[PostBaselineColumn]
) -> Iterator[PostBaselineColumn]:
    """Yield the binary columns that are named like an event, or like a second endpoint that lacks one.

    The times do not reveal the event of a later endpoint that often occurs alone, as death without relapse.
    """
    matched_indices = {match.column_index for match in matches}
    resolved_indices = {match.related_index for match in matches}
    for endpoint_index, reason, _ in matches:
        if reason != "second_endpoint" or endpoint_index in resolved_indices:
            continue
        prefix = normalize_words(columns[endpoint_index].name).split()[:1]
        for index, column in enumerate(columns):
            tokens = normalize_words(column.name).split()
            is_named = _is_indicator_name(column.name) or (
                tokens[:1] == prefix and abs(index - endpoint_index) == 1 and not tokens[-1].isdigit()
            )
            if is_named and index not in matched_indices and _count_levels(values[:, index]) == 2:
                matched_indices.add(index)
                yield PostBaselineColumn(index, "endpoint_event", endpoint_index)


def _count_levels(cells: np.ndarray) -> int:
    return len(np.unique(cells[~np.isnan(cells)]))


def _find_copies(
    values: np.ndarray, columns: Sequence[Column], targets: np.ndarray
) -> Iterator[TargetLeakage]:
    """Yield the columns that are a monotonic function of ``targets``."""
    rows = np.argsort(targets[:MAX_RANKED_ROWS])
    targets = targets[rows]
    is_present = ~np.isnan(values[rows])
    present_counts = is_present.sum(axis=0)
    # The label is ranked separately for each column, among the rows in which that column has a value.
    counts_before = np.pad(is_present.cumsum(axis=0), ((1, 0), (0, 0)))
    tie_starts = counts_before[targets.searchsorted(targets)]
    tie_ends = counts_before[targets.searchsorted(targets, "right")]
    mean_ranks = (present_counts + 1) / 2
    label_ranks = np.where(is_present, (tie_starts + tie_ends + 1) / 2 - mean_ranks, 0)
    column_ranks = np.where(is_present, pd.DataFrame(values[rows]).rank() - mean_ranks, 0)
    norms = np.sqrt((column_ranks**2).sum(axis=0) * (label_ranks**2).sum(axis=0))
    correlations = np.abs((column_ranks * label_ranks).sum(axis=0)) / norms.clip(min=1)
    is_copy = (correlations >= MIN_SUSPECT_CORRELATION) & (present_counts >= 2 * MIN_EVIDENCE_ROWS)
    for index in np.flatnonzero(is_copy).tolist():
        is_certain = correlations[index] >= MIN_CERTAIN_CORRELATION
        yield _make_finding(
            columns[index], "copies_label", f"{correlations[index]:.3f}", is_certain=is_certain
        )


def _find_event_indicators(
    values: np.ndarray, columns: Sequence[Column], target_name: object
) -> Iterator[TargetLeakage]:
    """Yield the event column of a regression target that is a follow-up time, and so partly censored."""
    if not is_follow_up_name(target_name):
        return
    for column, cells in zip(columns, values.T, strict=True):
        if _is_indicator_name(column.name) and _count_levels(cells) <= 3:  # a third may be a competing event
            settings = {"target": column.source, "time": str(target_name), "outcome": "survival"}
            alternative = Resolution("some times are censored", settings)
            yield _make_finding(column, "event_indicator", str(target_name), alternative=alternative)


def _find_class_predictors(
    values: np.ndarray, columns: Sequence[Column], classes: np.ndarray
) -> Iterator[TargetLeakage]:
    """Yield the columns from which alone nearly every row's class follows."""
    class_counts = np.bincount(classes)
    majority_errors = len(classes) - class_counts.max()
    if majority_errors < MIN_EVIDENCE_ROWS:
        return
    max_errors = MAX_ERROR_FRACTION * majority_errors
    for index in np.flatnonzero(_bound_errors(values, classes, len(class_counts)) <= max_errors).tolist():
        cells = values[:, index]
        errors = _count_errors(cells, classes, len(class_counts), columns[index].categories is None)
        if errors <= max_errors:
            # The best of many continuous measurements looks better than it is.
            selection_bias = (_count_levels(cells) > MAX_DISCRETE_LEVELS) * (1 + math.log10(len(columns)))
            yield _make_finding(
                columns[index], "predicts_label", is_certain=errors + selection_bias <= max_errors
            )


def _bound_errors(values: np.ndarray, classes: np.ndarray, class_count: int) -> np.ndarray:
    """Return a lower bound of ``_count_errors`` for all columns at once, which excludes most of them."""
    cells = np.where(np.isnan(values), np.inf, values).T.copy()
    order = cells.argsort()
    cells = np.take_along_axis(cells, order, axis=1)
    is_tied = cells[:, 1:] == cells[:, :-1]
    # Along a sorted column, one misclassified row explains at most two changes of class.
    is_change = np.diff(classes[order]) != 0
    is_single = np.pad(~is_tied, ((0, 0), (1, 1)), constant_values=True)
    single_counts = (is_single[:, 1:] & is_single[:, :-1]).sum(axis=1)
    lookup_errors = (is_change & is_tied).sum(axis=1) / 2 + single_counts
    return np.minimum(lookup_errors, (is_change.sum(axis=1) - class_count + 1) / 2)


def _count_errors(cells: np.ndarray, classes: np.ndarray, class_count: int, is_ordered: bool) -> float:
    """Count the errors of predicting each value's majority class, plus a penalty for memorized rows."""
    levels, level_indices = np.unique(cells, return_inverse=True)  # NaN is one more level
    pair_counts = np.bincount(level_indices * class_count + classes, minlength=len(levels) * class_count)
    counts = pair_counts.reshape(-1, class_count)
    errors = len(classes) - counts.max(axis=1).sum()
    penalty = float((counts.sum(axis=1) == 1).sum())
    if is_ordered:
        threshold_count = np.count_nonzero(np.diff(counts.argmax(axis=1)))
        penalty = min(penalty, max(0, int(threshold_count) - class_count + 1) / 2)
    return float(errors + penalty)


def _find_follow_up_times(
    values: np.ndarray, columns: Sequence[Column], classes: np.ndarray, target_name: object
) -> Iterator[TargetLeakage]:
    """Yield the follow-up times of a binary label: follow-up ends at the event, so its length reveals it."""
    class_counts = np.bincount(classes)
    if len(class_counts) != 2 or not class_counts.all():
        return
    correlations = compute_correlations(values, classes)
    z_scores = np.abs(correlations) * math.sqrt(len(classes))
    is_event_label = _is_event_name(target_name)
    for index in np.flatnonzero(~(values < 0).any(axis=0)).tolist():
        column = columns[index]
        cells = values[:, index]
        is_named = is_follow_up_name(column.name)
        if column.categories is not None or not (is_named or z_scores[index] >= MIN_Z_SCORE):
            continue
        if _count_levels(cells) <= MAX_DISCRETE_LEVELS:
            continue
        is_present = ~np.isnan(cells)
        is_event = classes == int(correlations[index] < 0)
        has_shape = _has_follow_up_shape(cells[is_present & is_event], cells[is_present & ~is_event])
        # Each name that speaks of follow-up or of an event lowers the evidence that the values must give.
        is_explicit = not all(map(_DURATION_WORD.fullmatch, normalize_words(column.name).split()))
        is_associated = z_scores[index] >= MIN_Z_SCORE / 2
        is_suggested = is_named and (
            (is_event_label and is_explicit)
            or (is_associated and (is_event_label or is_explicit))
            or (is_associated and abs(correlations[index]) >= MIN_FOLLOW_UP_CORRELATION)
        )
        if has_shape or is_suggested:
            settings = {"time": column.source, "outcome": "survival"}
            yield _make_finding(
                column,
                "follow_up_time",
                is_post_baseline=bool(is_event_label and is_associated),
                alternative=Resolution("it is the follow-up time", settings),
            )


def _has_follow_up_shape(event_times: np.ndarray, censoring_times: np.ndarray) -> bool:
    """Test for event times that start at 0, and censoring by the end of a study.

    Censoring times are then equal (a fixed follow-up), or uniform above a minimum (staggered entry). A
    measurement has tails instead, or a ceiling that both classes reach.
    """
    if min(len(event_times), len(censoring_times)) < MIN_EVIDENCE_ROWS:
        return False
    study_end = censoring_times.max()
    first_decile, median, late_time = np.quantile(event_times, [0.1, 0.5, 1 - MAX_EXCEPTION_FRACTION])
    # Events occur from the start, no more often later than earlier, and stop when the study does.
    if not (0 < first_decile < study_end / 6 and median < study_end * 0.6 and late_time < study_end):
        return False
    if np.median(censoring_times) == study_end:
        return _count_levels(event_times) > MAX_DISCRETE_LEVELS
    # Many events precede the minimum follow-up, and many do not. Numbering by class gives no overlap.
    early_count = (event_times < censoring_times.min()).sum()
    overlap_count = min(early_count, len(event_times) - early_count)
    if overlap_count < max(MIN_EVIDENCE_ROWS, len(event_times) / 10):
        return False
    # The log-likelihood ratio of a uniform to a normal distribution also favors two separate modes.
    normal_width = math.sqrt(2 * math.pi * math.e) * censoring_times.std()
    log_ratio = math.log(normal_width / np.ptp(censoring_times))
    fifths = np.histogram(censoring_times, 5)[0]
    is_flat = fifths.max() < 3 * fifths.min()
    return bool(is_flat and len(censoring_times) * log_ratio > MIN_Z_SCORE**2 / 2)
