"""Detection of columns recorded after baseline, from their relation to the follow-up time alone.

A baseline predictor may be strongly associated with the event time. It cannot, however, coincide with the
follow-up time, be bounded sharply by it, or predict the censoring time as well as the event time.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from elmtorch.metrics.survival import compute_concordance_influence

MAX_CANDIDATES = 48  # columns examined one by one; a wider table is screened by correlation with the time
MIN_EVIDENCE_ROWS = 10  # fewer rows satisfy any of the relations by chance
MIN_TIME_LEVELS = 5  # a column with fewer distinct values is a flag or a grade
MIN_Z_SCORE = 4.0  # chance exceeds it in one column of 30,000
MAX_EXCEPTION_FRACTION = 0.05  # data-entry errors, relative to the rows that support a relation
MIN_COINCIDENCE_RATIO = 3.0  # observed over expected count of equal values
BOUND_WINDOW = 1.25  # a sharp bound has many values within this factor of it; a distribution's tail has few
WIDE_BOUND_WINDOW = 2.0  # enough where the blanks also depend on the outcome
MIN_CONCORDANCE = 0.7  # age predicts informative censoring with a concordance of up to about 0.65
MIN_INDICATOR_FRACTION = 0.8  # of the rows whose times imply the second event; the rest were censored for it
MIN_EXPLAINED_VARIANCE = 0.99  # rounding keeps an exact linear relation just below 1

_DAYS_PER_UNIT = np.array([1 / 24, 1, 7, 30, 365.25 / 12, 365.25])
_UNIT_RATIOS = np.unique(np.divide.outer(_DAYS_PER_UNIT, _DAYS_PER_UNIT))
_UNIT_TOLERANCE = 0.0025  # relative: a year may have 365 days, and a month 30.4 or 30.5


class PostBaselineColumn(NamedTuple):
    """A column that was recorded after baseline.

    Attributes:
        column_index: The column's index in the feature matrix.
        reason: "second_endpoint", "endpoint_event", "accumulates", "end_of_follow_up" or
            "blank_after_follow_up".
        related_index: For "endpoint_event" the endpoint's column; for "end_of_follow_up" the baseline column.
    """

    column_index: int
    reason: str
    related_index: int | None = None


def find_post_baseline_columns(
    values: np.ndarray, is_numeric: np.ndarray, times: np.ndarray, events: np.ndarray
) -> list[PostBaselineColumn]:
    """Find the columns whose values depend on the length of follow-up.

    Args:
        values: ``[rows, columns]`` features of different patients, NaN where missing.
        is_numeric: ``[columns]``, false for category codes.
        times: ``[rows]`` follow-up times.
        events: ``[rows]`` booleans, false where censored.
    """
    time_levels = np.unique(times)
    if len(time_levels) < MIN_TIME_LEVELS:
        return []
    time_step = np.diff(time_levels).min()
    candidates = _screen_columns(values, is_numeric, times)
    findings: dict[int, PostBaselineColumn] = {}
    for index, start_index, durations, step in _list_durations(values, candidates, times):
        if index in findings or start_index in findings:
            continue
        is_default = _match_endpoint(durations, step, times, time_step, events)
        if is_default is None and not _is_accumulating(durations, times, events):
            continue
        reason = "accumulates" if is_default is None else "second_endpoint"
        findings[index] = PostBaselineColumn(
            index, reason if start_index is None else "end_of_follow_up", start_index
        )
        if is_default is not None:
            for event_index in _find_event_columns(values, index, is_default, events):
                findings.setdefault(event_index, PostBaselineColumn(event_index, "endpoint_event", index))
    for index in _find_truncated_columns(values, times, events):
        findings.setdefault(index, PostBaselineColumn(index, "blank_after_follow_up"))
    remaining = [index for index in candidates if index not in findings]
    return [*findings.values(), *_find_linear_combination(values, remaining, times)]


def compute_correlations(values: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Return each column's Pearson correlation with ``target``, or 0 where either is constant.

    Args:
        values: ``[rows, columns]``. A missing value counts as the column's mean.
        target: ``[rows]``.
    """
    is_present = ~np.isnan(values)
    filled = np.where(is_present, values, 0)
    deviations = (filled - filled.sum(axis=0) / is_present.sum(axis=0).clip(min=1)) * is_present
    target_deviations = target - target.mean()
    norms = np.linalg.norm(deviations, axis=0) * np.linalg.norm(target_deviations)
    return target_deviations @ deviations / np.where(norms > 0, norms, 1)


def _compute_z_score(values: np.ndarray, target: np.ndarray) -> float:
    return float(compute_correlations(values[:, None], target)[0] * np.sqrt(len(target)))


def _screen_columns(values: np.ndarray, is_numeric: np.ndarray, times: np.ndarray) -> list[int]:
    """Return the numeric columns with enough distinct values, those most correlated with the time first."""
    scores = compute_correlations(values, times)
    candidates = []
    for index in np.argsort(-np.abs(scores))[: 4 * MAX_CANDIDATES].tolist():
        column = values[:, index]
        if is_numeric[index] and len(np.unique(column[~np.isnan(column)])) >= MIN_TIME_LEVELS:
            candidates.append(index)
    return candidates[:MAX_CANDIDATES]


def _list_durations(
    values: np.ndarray, candidates: list[int], times: np.ndarray
) -> Iterator[tuple[int, int | None, np.ndarray, float]]:
    """Yield each column, then each nonnegative difference of two, as (end, start, values, rounding step).

    Differences reveal an age or a date at the end of follow-up, beside the same quantity at baseline.
    """
    columns = values[:, candidates].T
    steps = [np.diff(np.unique(column[~np.isnan(column)])).min() for column in columns]
    for index, column, step in zip(candidates, columns, steps, strict=True):
        yield index, None, column, step
    if not candidates:
        return
    time_deviations = times - times.mean()
    for end, column in enumerate(columns):
        differences = column - columns
        max_negative_count = MAX_EXCEPTION_FRACTION * (differences > 0).sum(axis=1)
        starts = np.flatnonzero((differences < 0).sum(axis=1) < max_negative_count)
        differences = differences[starts]
        # Subtracting an unrelated column adds variance; subtracting the baseline value removes it.
        for start, difference in zip(starts.tolist(), differences, strict=True):
            is_present = ~np.isnan(difference)
            centered = difference[is_present] - difference[is_present].mean()
            covariance = centered @ time_deviations[is_present]
            if covariance > 0 and centered.var() < columns[[start, end]][:, is_present].var(axis=1).sum() / 2:
                yield candidates[end], candidates[start], difference, max(steps[start], steps[end])


def _match_endpoint(
    durations: np.ndarray, step: float, times: np.ndarray, time_step: float, events: np.ndarray
) -> np.ndarray | None:
    """If ``durations`` is the time to another endpoint, return the rows that hold its default value.

    Without its own event, such a column is blank, 0 or a copy of the follow-up time.
    """
    is_present = durations > 0
    present = durations[is_present]
    present_times = times[is_present]
    if len(present) < MIN_EVIDENCE_ROWS:
        return None
    # The presence of an event time depends on the outcome, which is evidence beside that of the bound.
    is_informative = any(
        _compute_z_score(is_present, outcome) > MIN_Z_SCORE / 2 for outcome in (times, events)
    )
    matches = []
    for unit, direction in _propose_units(present, step, present_times, time_step):
        # Strictly under one step, so that two columns rounded alike must be equal.
        tolerance = 0.999 * max(step, unit * time_step) + (unit != 1) * _UNIT_TOLERANCE * unit * times
        is_default = ~is_present | (np.abs(durations - unit * times) <= tolerance)
        if direction == 0:
            is_endpoint = _is_coincident(present, present_times, tolerance[is_present])
        else:
            has_defaults = is_default.sum() >= max(MIN_EVIDENCE_ROWS, MAX_EXCEPTION_FRACTION * len(times))
            window = WIDE_BOUND_WINDOW if is_informative and direction < 0 else BOUND_WINDOW
            observed = np.where(is_present, durations, np.nan)
            is_endpoint = has_defaults and _is_bounded(observed, unit * times, tolerance, direction, window)
        if is_endpoint:
            matches.append(is_default)
    return max(matches, key=np.sum, default=None)


def _propose_units(
    durations: np.ndarray, step: float, times: np.ndarray, time_step: float
) -> Iterator[tuple[float, int]]:
    """Yield (unit ratio, direction): -1 if the time may be an upper bound, 1 a lower bound, 0 neither."""
    yield 1.0, 0
    yield 1.0, -1
    yield 1.0, 1
    # The extreme ratios of duration to time, allowing for rounding and for data-entry errors.
    rank = int(MAX_EXCEPTION_FRACTION * len(times) / 2)
    highest = np.sort((durations - step) / (times + time_step))[-1 - rank]
    lowest = np.sort((durations + step) / np.maximum(times - time_step, time_step / 1000))[rank]
    above = _UNIT_RATIOS[highest <= _UNIT_RATIOS * (1 + _UNIT_TOLERANCE)][:2]
    below = _UNIT_RATIOS[lowest >= _UNIT_RATIOS * (1 - _UNIT_TOLERANCE)][::-1][:2]
    for units, direction in (above, -1), (below, 1):
        yield from ((unit, direction) for unit in units.tolist() if unit != 1)


def _is_coincident(durations: np.ndarray, times: np.ndarray, tolerance: np.ndarray) -> bool:
    """Test whether the two are equal far more often than nearly equal, and than in random pairings."""
    offsets = np.abs(durations - times) / tolerance
    if (offsets <= 1).sum() < MIN_EVIDENCE_ROWS:
        return False
    ordered = np.sort(durations)
    match_counts = ordered.searchsorted(times + tolerance, "right") - ordered.searchsorted(times - tolerance)
    # Rows censored at one fixed time all match one frequent value, which is no evidence.
    is_informative = match_counts * MIN_COINCIDENCE_RATIO < len(durations)
    equal_count = (is_informative & (offsets <= 1)).sum()
    near_count = (is_informative & (offsets > 1) & (offsets <= 2)).sum() / 2
    expected_count = max(near_count, match_counts[is_informative].sum() / len(durations))
    return bool(equal_count >= MIN_EVIDENCE_ROWS + MIN_COINCIDENCE_RATIO * expected_count)


def _is_bounded(
    durations: np.ndarray, times: np.ndarray, tolerance: np.ndarray, direction: int, window: float
) -> bool:
    """Test whether ``durations`` reaches ``times`` but does not cross it, as random pairings would."""
    margins = direction * (durations - times)
    ordered = np.sort(direction * durations[~np.isnan(durations)])
    expected_count = ordered.searchsorted(direction * times - tolerance).sum() / len(times)
    # A row is near the bound only if the rounding is fine enough to tell.
    widths = (window - 1) * np.fmin(durations, times)
    is_near = (np.abs(margins) <= widths) & (tolerance <= widths)
    level_count = min(len(np.unique(times[is_near])), len(np.unique(durations[is_near])))
    if min(level_count, expected_count) < MIN_EVIDENCE_ROWS:
        return False
    return bool((margins < -tolerance).sum() <= MAX_EXCEPTION_FRACTION * min(is_near.sum(), expected_count))


def _is_accumulating(quantities: np.ndarray, times: np.ndarray, events: np.ndarray) -> bool:
    """Test whether ``quantities`` grows with follow-up, whether that ends in the event or in censoring."""
    is_present = ~np.isnan(quantities)
    quantities = quantities[is_present]
    times = times[is_present]
    events = events[is_present]
    if len(times) < 2 * MIN_EVIDENCE_ROWS or _compute_z_score(quantities, times) < MIN_Z_SCORE:
        return False
    concordances = []
    z_scores = []
    for has_ended in events, ~events:
        if (has_ended & (times < times.max())).sum() >= MIN_EVIDENCE_ROWS:
            concordance, influences = compute_concordance_influence(times, has_ended, -quantities)
            concordances.append(concordance)
            z_scores.append((concordance - 0.5) / max(float(np.linalg.norm(influences)), 1e-9))
    if len(concordances) == 2 and min(concordances) >= MIN_CONCORDANCE and min(z_scores) >= MIN_Z_SCORE:
        return True
    return min(z_scores, default=0) >= MIN_Z_SCORE / 2 and _is_proportional(quantities, times)


def _is_proportional(quantities: np.ndarray, times: np.ndarray) -> bool:
    """Test whether the regression of ``quantities`` on ``times`` passes through the origin, or through 1.

    A baseline predictor regresses to its mean, so it keeps a large intercept.
    """
    # A count of visits may include the baseline visit.
    quantities = quantities - (quantities.min() == 1)
    # A predictor's best values would all be among the rows censored at the end of the study.
    rows = np.argsort(times, kind="stable")[: (times < times.max()).sum()]
    if quantities.min() < 0 or len(rows) < 2 * MIN_EVIDENCE_ROWS:
        return False
    early_rows, _, _, late_rows = np.array_split(rows, 4)
    time_ratio = times[early_rows].mean() / times[late_rows].mean().clip(min=1e-300)
    return bool(
        time_ratio < 0.5
        and quantities[early_rows].mean() < BOUND_WINDOW * time_ratio * quantities[late_rows].mean()
    )


def _find_event_columns(
    values: np.ndarray, endpoint_index: int, is_default: np.ndarray, events: np.ndarray
) -> list[int]:
    """Return the columns that are constant where nothing happened, and differ where an endpoint does."""
    # Where both endpoints share an event, as at death, the times are equal although something happened.
    is_uneventful = is_default & ~events
    if is_uneventful.sum() < MIN_EVIDENCE_ROWS:
        is_uneventful = is_default
    uneventful_count = is_uneventful.sum()
    if uneventful_count < MIN_EVIDENCE_ROWS:
        return []
    filled = np.where(np.isnan(values), np.inf, values)
    # A value that nearly all rows hold is their median.
    is_changed = filled != np.sort(filled[is_uneventful], axis=0)[uneventful_count // 2]
    change_fractions = is_changed[is_uneventful].mean(axis=0)
    is_indicator = np.zeros(values.shape[1], dtype=bool)
    # An earlier endpoint occurred where the times differ.
    if (~is_default).sum() >= MIN_EVIDENCE_ROWS:
        is_indicator |= is_changed[~is_default].mean(axis=0) - change_fractions >= MIN_INDICATOR_FRACTION
    # A later one occurred where both times end in an event.
    if (is_default & events).sum() >= MIN_EVIDENCE_ROWS:
        exception_fractions = np.maximum(change_fractions, 1 - is_changed[is_default & events].mean(axis=0))
        is_indicator |= exception_fractions <= MAX_EXCEPTION_FRACTION
    is_indicator[endpoint_index] = False
    if is_indicator.any():
        return np.flatnonzero(is_indicator).tolist()
    # Weaker evidence is enough for an adjacent column, since a time and its event are stored together.
    return [
        index
        for index in (endpoint_index - 1, endpoint_index + 1)
        if 0 <= index < values.shape[1]
        and not is_changed[is_uneventful, index].any()
        and is_changed[~is_default, index].sum()
        >= max(MIN_EVIDENCE_ROWS, MIN_INDICATOR_FRACTION / 2 * (~is_default).sum())
    ]


def _find_truncated_columns(values: np.ndarray, times: np.ndarray, events: np.ndarray) -> list[int]:
    """Return the columns that are blank for everyone whose follow-up ended before they were measured."""
    is_blank = np.isnan(values)
    indices = np.flatnonzero(is_blank.any(axis=0) & ~is_blank.all(axis=0))
    is_blank = is_blank[:, indices]
    earliest_times = np.where(is_blank, np.inf, times[:, None]).min(axis=0)
    # Only events count, since a test that fell out of use is blank for everyone who is censored early.
    early_counts = np.sort(times[events]).searchsorted(earliest_times)
    blank_fractions = (is_blank[events].sum(axis=0) + 1) / (events.sum() + 1)
    log_odds = -early_counts * np.log(blank_fractions) - np.log(values.shape[1])
    return indices[(early_counts >= MIN_EVIDENCE_ROWS) & (log_odds > MIN_Z_SCORE**2 / 2)].tolist()


def _find_linear_combination(
    values: np.ndarray, candidates: list[int], times: np.ndarray
) -> Iterator[PostBaselineColumn]:
    """Detect a time that several columns determine, as years of birth and entry and a final age do."""
    complete = [index for index in candidates if not np.isnan(values[:, index]).any()]
    if len(complete) < 2 or len(times) < 2 * (len(complete) + MIN_EVIDENCE_ROWS):
        return
    design = values[:, complete]
    design = (design - design.mean(axis=0)) / design.std(axis=0)
    deviations = times - times.mean()
    slopes = np.linalg.lstsq(design, deviations)[0]
    if np.var(deviations - design @ slopes) < (1 - MIN_EXPLAINED_VARIANCE) * deviations.var():
        yield PostBaselineColumn(complete[slopes.argmax()], "end_of_follow_up", complete[slopes.argmin()])
