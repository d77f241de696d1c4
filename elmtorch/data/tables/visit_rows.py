"""Reduction of a survival table with several rows per patient to one baseline row each.

Visit rows repeat a patient's event, and their measurements and their number depend on how long the patient
survived. Rows that have outcomes of their own, as paired organs and lesions do, are not reduced.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from elmtorch.data.diagnostics import Diagnostic, Resolution
from elmtorch.data.tables.post_baseline import MIN_EVIDENCE_ROWS
from elmtorch.data.tables.visit_patients import (
    MAX_SAMPLED_ROWS,
    find_patient_runs,
    find_trait_groups,
    group_by_outcome,
)
from elmtorch.data.tables.visit_table import (
    MIN_AGREEMENT,
    PatientIndex,
    SortableColumn,
    SurvivalTable,
    is_usually_true,
)

MIN_LOG_ODDS = math.log(1_000)  # for a pattern of events that organs with their own times could also show
MIN_RESTART_FRACTION = 0.25  # half of what unrelated times give

_LAYOUT_DESCRIPTIONS = {
    "repeated_outcome": "repeat one follow-up time",
    "start_stop": "are consecutive intervals of follow-up",
    "remaining_time": "each hold the time that remains after a visit",
    "person_period": "each hold the time elapsed since baseline",
    "stacked_endpoints": "hold the times to different or successive events",
}


@dataclass(frozen=True)
class VisitRows:
    """One row for each patient of a survival table. While a question is open, this is the safe reading.

    Attributes:
        rows: ``[patients]`` ascending positions of the baseline rows in the table.
        labels: ``[patients, 2]`` times from baseline to the first event or to censoring, and events.
        excluded_columns: Columns that only index the visits, or are constant in the baseline rows.
        diagnostic: What was found. Its code is the layout.
        is_question: Whether the user must confirm the reading. Otherwise ``diagnostic`` is a note.
    """

    rows: np.ndarray
    labels: np.ndarray
    excluded_columns: list[Any]
    diagnostic: Diagnostic
    is_question: bool = False


class _Layout(NamedTuple):
    """How to reduce a patient's rows.

    Attributes:
        code: The layout's name.
        order_column: The column that indexes the visits, if any.
        order: ``[rows]`` values that sort one patient's rows, baseline first.
        ends: ``[rows]`` times at which each row's event or censoring occurs.
        starts: ``[rows]`` times on the same axis, of which the baseline row's is subtracted.
    """

    code: str
    order_column: SortableColumn | None
    order: np.ndarray
    ends: np.ndarray
    starts: np.ndarray | None = None


def find_visit_rows(frame: pd.DataFrame, labels: np.ndarray, patient_ids: Any) -> VisitRows | None:
    """Detect visit rows or start-stop rows, in any order, and select each patient's baseline row.

    Args:
        frame: The table's cells, as text or typed, without the time and event columns.
        labels: ``[rows, 2]`` times and events.
        patient_ids: ``[rows]`` patient IDs. If None or all distinct, patients are inferred from the values.

    Returns:
        The reduction, or None if every row has an outcome of its own.
    """
    table = SurvivalTable(frame, labels)
    if patient_ids is not None:
        codes, distinct_ids = pd.factorize(np.asarray(patient_ids), use_na_sentinel=False)
        if len(distinct_ids) < len(codes):
            return _reduce_named_patients(table, PatientIndex(codes))
    return _reduce_inferred_patients(table) if len(labels) > 2 * MIN_EVIDENCE_ROWS else None


def _reduce_named_patients(table: SurvivalTable, patients: PatientIndex) -> VisitRows | None:
    # A long table is screened on a sample of its patients with several rows.
    repeated_rows = np.flatnonzero(patients.row_counts[patients.codes] > 1)
    if len(repeated_rows) > 2 * MAX_SAMPLED_ROWS:
        codes = pd.factorize(patients.codes[repeated_rows])[0]
        is_sampled = codes % (len(repeated_rows) // MAX_SAMPLED_ROWS) == 0
        sample = table.select_rows(repeated_rows[is_sampled])
        if not is_sampled.all() and not _reduce_named_patients(
            sample, PatientIndex(pd.factorize(codes[is_sampled])[0])
        ):
            return None
    if layout := _detect_layout(table, patients):
        return _reduce_rows(table, patients, layout, "patients")
    # Each of a patient's organs may have visits of its own, as may each patient of a family.
    if (codes := group_by_outcome(table, [patients.codes])) is not None:
        units = PatientIndex(codes)
        layout = _detect_repeated_outcome(table, units)
        if layout and layout.order_column:
            return _reduce_rows(table, units, layout, "patients or organs")
    return None


def _reduce_inferred_patients(table: SurvivalTable) -> VisitRows | None:
    unit_name = "patients (inferred without an ID column)"
    for codes in find_patient_runs(table):
        patients = PatientIndex(codes)
        if (patients.row_counts > 1).sum() < MIN_EVIDENCE_ROWS:
            continue
        layout = _detect_layout(table, patients)
        if layout and not _is_due_to_sorting(table, patients, layout):
            return _reduce_rows(table, patients, layout, unit_name)
    if (trait_codes := find_trait_groups(table)) is not None:
        patients = PatientIndex(trait_codes)
        if layout := _detect_repeated_outcome(table, patients):
            return _reduce_rows(table, patients, layout, unit_name)
    return None


def _is_due_to_sorting(table: SurvivalTable, runs: PatientIndex, layout: _Layout) -> bool:
    """Test whether any runs of rows would show the layout, because the table is sorted by event or time."""
    if layout.code == "start_stop" or layout.starts is not None:
        return False
    # Distinct times with one status are what sorting by the event gives.
    if layout.code != "repeated_outcome" and layout.ends is not table.times:
        return True
    changes = np.sign(np.diff(table.times))
    is_boundary = np.diff(runs.codes) > 0
    # Sorted times continue across the boundaries as they do within the runs. A patient's time starts anew.
    direction = np.sign(changes[~is_boundary].sum()) or np.sign(changes.sum())
    return bool((changes[is_boundary] * direction < 0).mean() < MIN_RESTART_FRACTION)


def _detect_layout(table: SurvivalTable, patients: PatientIndex) -> _Layout | None:
    """Return the layout of the patients' rows, or None if each row has an outcome of its own."""
    return (
        _detect_repeated_outcome(table, patients)
        or _detect_intervals(table, patients)
        or _detect_visit_times(table, patients)
        or _detect_stacked_endpoints(table, patients)
    )


def _detect_repeated_outcome(table: SurvivalTable, patients: PatientIndex) -> _Layout | None:
    """Detect one time in all of a patient's rows, with the event in all of them or in the last."""
    events = table.events
    event_counts = np.bincount(patients.codes, events)
    # Both organs of a patient are often censored together, so only patients with an event are evidence.
    has_event = (patients.row_counts > 1) & (event_counts > 0)
    if not is_usually_true(patients.get_ranges(table.times)[has_event] == 0):
        return None
    # Periods of equal length also repeat one time.
    if layout := _detect_intervals(table, patients):
        return layout
    column = _find_order_column(table, patients)
    order = column.values if column else np.arange(len(events))
    earlier, later = patients.get_pairs(order)
    has_one_status = is_usually_true((event_counts == patients.row_counts)[has_event])
    if not has_one_status and (events[earlier] & ~events[later]).any():
        return None
    return _Layout("repeated_outcome", column, order, _get_longest_times(table, patients))


def _get_longest_times(table: SurvivalTable, patients: PatientIndex) -> np.ndarray:
    return patients.reduce_values(np.maximum, table.times)[patients.codes]


def _detect_intervals(table: SurvivalTable, patients: PatientIndex) -> _Layout | None:
    """Find a column of start times, given which each time is a stop time, a length or a remainder."""
    times = table.times
    # Sums of whole numbers are exact. Other sums may be wrong by a rounding step.
    tolerance = 1.5 * np.diff(np.unique(times)).min(initial=1) if (times % 1).any() else 0
    for column in table.columns:
        starts = column.values
        if np.isnan(starts).any() or not patients.is_distinct(starts):
            continue
        earlier, later = patients.get_pairs(starts)
        has_evidence = len(earlier) >= MIN_EVIDENCE_ROWS
        gaps = starts[later] - times[earlier]
        # After an event the patient may not be at risk for a while, or the next interval starts a day later.
        is_disjoint = is_usually_true(gaps >= -tolerance if has_evidence else np.abs(gaps) <= tolerance)
        if is_disjoint and (starts <= times).all() and np.median(times - starts) > 0:
            is_delayed = np.ptp(patients.reduce_values(np.minimum, starts)) > 0
            return _Layout("start_stop", column, starts, times, starts if is_delayed else None)
        ends = starts + times
        # If the rows end in events, each length is a complete time from one event to the next.
        is_split = has_evidence and table.events[earlier].mean() < 0.5
        if is_split and is_usually_true(np.abs(starts[later] - ends[earlier]) <= tolerance):
            return _Layout("start_stop", column, starts, ends, starts)
        if has_evidence and is_usually_true(np.abs(ends[later] - ends[earlier]) <= tolerance):
            return _Layout("remaining_time", column, starts, ends, starts)
    return None


def _detect_visit_times(table: SurvivalTable, patients: PatientIndex) -> _Layout | None:
    """Decide from the pattern of events whether a patient's distinct times are points of one follow-up."""
    times = table.times
    if not patients.is_distinct(times):
        return None
    earlier, later = patients.get_pairs(times)
    earlier_events = table.events[earlier]
    later_events = table.events[later]
    row_counts = patients.row_counts
    event_counts = np.bincount(patients.codes, table.events)
    is_scheduled = len(earlier) >= MIN_EVIDENCE_ROWS and patients.has_common_minimum(times)
    has_one_status = is_usually_true((event_counts % row_counts == 0)[row_counts > 1])
    if has_one_status and min(earlier_events.sum(), (~earlier_events).sum()) >= MIN_EVIDENCE_ROWS:
        # The final status is repeated in every row, so the longest time is the whole follow-up.
        ends = _get_longest_times(table, patients)
        column = _find_order_column(table, patients)
        order = column.values if column else np.arange(len(times))
        if is_scheduled or is_usually_true(order[later] > order[earlier]):
            return _Layout("person_period", column, times, ends)
        return _Layout("remaining_time", column, -times, ends)
    from scipy.special import betaln  # slow to import, and prediction does not need it

    # Organs with their own times would have their events in any of a patient's rows.
    censored_counts = row_counts - event_counts
    log_arrangements = -(np.log(row_counts + 1) + betaln(event_counts + 1, censored_counts + 1)).sum()
    is_terminal = is_usually_true(later_events[earlier_events != later_events])
    is_recurrent = earlier_events.all() and is_usually_true(censored_counts == 1) and np.ptp(row_counts) > 0
    if is_scheduled or ((is_terminal or is_recurrent) and log_arrangements >= MIN_LOG_ODDS):
        return _Layout("person_period", None, times, times)
    return None


def _detect_stacked_endpoints(table: SurvivalTable, patients: PatientIndex) -> _Layout | None:
    """Find a column that numbers each patient's events, with times that never decrease or never increase."""
    for column in table.columns:
        if not (patients.has_common_minimum(column.values) and patients.is_distinct(column.values)):
            continue
        earlier, later = patients.get_pairs(column.values)
        changes = np.sign(table.times[later] - table.times[earlier])
        change_count = np.count_nonzero(changes)
        if change_count >= MIN_EVIDENCE_ROWS and abs(changes.sum()) >= MIN_AGREEMENT * change_count:
            return _Layout("stacked_endpoints", column, column.values * np.sign(changes.sum()), table.times)
    return None


def _find_order_column(table: SurvivalTable, patients: PatientIndex) -> SortableColumn | None:
    """Return the column that best orders each patient's visits."""
    follow_up = patients.reduce_values(np.maximum, table.times)
    candidates = []
    for column in table.columns:
        if not patients.is_distinct(column.values):
            continue
        # An age at each visit has no common minimum, but its range is proportional to the follow-up time.
        ranges = patients.get_ranges(column.values)
        correlation = np.corrcoef(ranges, follow_up)[0, 1] if np.ptp(ranges) and np.ptp(follow_up) else 0
        is_index = column.is_date or patients.has_common_minimum(column.values)
        # A countdown to the end of follow-up would reverse the visits.
        is_countdown = is_usually_true(patients.reduce_values(np.fmax, column.values) == follow_up)
        if is_index or (correlation >= MIN_AGREEMENT and not is_countdown):
            candidates.append(((is_index, correlation), column))
    return max(candidates, key=lambda candidate: candidate[0])[1] if candidates else None


def _reduce_rows(table: SurvivalTable, patients: PatientIndex, layout: _Layout, unit_name: str) -> VisitRows:
    """Select each patient's first row, with the time to the first event or else to the end of follow-up."""
    rows = patients.get_first_rows(layout.order)
    if layout.code == "stacked_endpoints":
        labels = table.labels[rows]
    else:
        event_times = patients.reduce_values(np.minimum, np.where(table.events, layout.ends, np.inf))
        has_event = np.isfinite(event_times)
        times = np.where(has_event, event_times, patients.reduce_values(np.maximum, layout.ends))
        is_first_event = table.events & (layout.ends == event_times[patients.codes])
        statuses = patients.reduce_values(np.minimum, np.where(is_first_event, table.labels[:, 1], np.inf))
        durations = times if layout.starts is None else times - layout.starts[rows]
        labels = np.column_stack([durations, np.where(has_event, statuses, 0)])
    excluded_columns = [
        column.name
        for column in table.columns
        if len(pd.unique(column.values[rows])) == 1 < len(pd.unique(column.values))
        or (column is layout.order_column and patients.has_common_minimum(column.values))
    ]
    diagnostic, is_question = _describe_layout(table, patients, layout, unit_name)
    table_order = np.argsort(rows)
    return VisitRows(rows[table_order], labels[table_order], excluded_columns, diagnostic, is_question)


def _describe_layout(
    table: SurvivalTable, patients: PatientIndex, layout: _Layout, unit_name: str
) -> tuple[Diagnostic, bool]:
    """Return the note on a reduction or, if the reduction is ambiguous, the question."""
    patient_count = len(patients.row_counts)
    message = (
        f"The {len(table.times):,} rows belong to {patient_count:,} {unit_name}, "
        f"whose rows {_LAYOUT_DESCRIPTIONS[layout.code]}."
    )
    name = layout.order_column.name if layout.order_column else None
    if layout.code == "stacked_endpoints":
        levels = table.frame[name].iloc[np.argsort(layout.order, kind="stable")].dropna().unique()
        resolutions = [
            Resolution(f"the endpoint is {level}", {"filter": [f"{name}={level}"]})
            for level in levels[:MIN_EVIDENCE_ROWS]
        ]
        message += f" Which value of {name!r} is the endpoint to predict? The earliest is {levels[0]}."
        return Diagnostic(layout.code, message, str(name), resolutions=resolutions), True
    message += " Each baseline row is used, with the time from it to the first event or to censoring."
    if layout.order_column:
        return Diagnostic(layout.code, f"{message} Column {name!r} orders the rows.", str(name)), False
    if layout.code != "repeated_outcome":
        return Diagnostic(layout.code, message), False
    message += " No column orders the visits, so the first row in the table is taken as the baseline."
    is_contiguous = np.count_nonzero(np.diff(patients.codes)) < patient_count
    rows_differ = any(patients.get_ranges(column.values).any() for column in table.columns)
    is_question = rows_differ and not is_contiguous
    if is_question:
        message += " Add a column with each visit's number or date, or sort the rows by patient and visit."
    return Diagnostic(layout.code, message), is_question
