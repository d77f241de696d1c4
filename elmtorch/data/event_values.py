"""The meaning of each value of a survival table's status column: event, competing event or censoring."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from elmtorch.data.diagnostics import Diagnostic, Resolution, raise_for_questions
from elmtorch.data.positive_class import CENSORING_NAME_PATTERN, select_positive_class
from elmtorch.data.text import FALSE_TOKENS, TRUE_TOKENS, format_truncated_list, match_categories
from elmtorch.metrics.survival import CENSORED, COMPETING, EVENT
from elmtorch.outcomes import Survival
from elmtorch.utils.errors import InputError, format_setting

MAX_EVENT_STATES = 10  # the ways in which a follow-up can end
NO_COMPETING = "none"  # the value of the setting that counts every other state as censored

_CENSORED_PATTERN = re.compile(r"(?<![a-z])(?<!not )cens", re.I)


class EventValues(NamedTuple):
    """The values of a status column, by meaning."""

    event: list[str]
    competing: list[str]
    censored: list[str]

    def encode(self, states: Sequence[str]) -> np.ndarray:
        """Return the status ``[states]`` of each value, or NaN for an unknown one.

        Args:
            states: Values of the status column.
        """
        statuses = np.repeat([EVENT, COMPETING, CENSORED], [len(values) for values in self])
        indices, _ = match_categories(states, [value for values in self for value in values])
        return np.where(indices < 0, np.nan, statuses[indices])

    def to_outcome_fields(self) -> dict[str, object]:
        """Return the fields ``event``, ``competing`` and ``censored`` of a ``Survival`` outcome."""
        return {
            "event": self.event[0] if len(self.event) == 1 else self.event,
            "competing": self.competing or None,
            "censored": self.censored,
        }


def select_event_values(
    states: list[str], column: object, event: object, competing: object, trained: Survival | None = None
) -> EventValues:
    """Assign a meaning to each value. None is guessed, since an error would invert or inflate every risk.

    Args:
        states: The distinct values of the status column.
        column: The column's name.
        event: The ``positive`` setting: a value, a list, values separated by commas, or None.
        competing: The ``competing`` setting, in the same forms or "none".
        trained: A model's outcome, whose meanings apply unless the settings or the values contradict them.

    Raises:
        AmbiguousDataError: The names do not show which value is the event, or whether another competes.
    """
    if len(states) > MAX_EVENT_STATES:
        raise InputError(
            f"The event column {column!r} has {len(states):,} different values. Give the event as "
            f"{format_setting('target')}, and the time as {format_setting('time')}."
        )
    is_competing_declared = competing is not None and str(competing).lower() != NO_COMPETING
    if trained is not None:
        if is_competing_declared and not trained.competing:
            raise InputError(
                "The model was fitted without a competing event, so it cannot be scored with "
                f"{format_setting('competing', competing)}. Fit it again with that setting."
            )
        known = EventValues(trained.event_values, trained.competing or [], trained.censored)
        if not np.isnan(known.encode(states)).any() and _agrees_with_settings(known, event, competing):
            return known
    if len(states) == 1 and states[0].lower() in TRUE_TOKENS:
        states = [*states, FALSE_TOKENS[TRUE_TOKENS.index(states[0].lower())]]

    competing_values = (
        _find_states(competing, states, "competing event", column) if is_competing_declared else []
    )
    questions = []
    if event is None:
        candidates = [state for state in states if state not in competing_values]
        event_values = _infer_event(candidates, column)
        if not event_values:
            questions.append(_make_event_question(candidates, column))
    else:
        event_values = _find_states(event, states, "event", column)
    if shared := [repr(state) for state in event_values if state in competing_values]:
        raise InputError(
            f"{format_truncated_list(shared)} is given as both {format_setting('positive')} and "
            f"{format_setting('competing')}."
        )
    censored = [state for state in states if state not in event_values + competing_values]
    candidates = [state for state in censored if not _CENSORED_PATTERN.search(state)]
    # Of two values, the other is censoring, unless the model is known to have had a competing event.
    has_third_value = len(censored) > (1 if event_values else 2)
    if competing is None and candidates and (has_third_value or (trained is not None and trained.competing)):
        questions.append(_make_competing_question(candidates, column, trained))
    raise_for_questions(questions)
    return EventValues(event_values, competing_values, censored)


def _split_setting(setting: object, states: Sequence[str]) -> list[object]:
    """Return the values that a setting lists. A value that contains a comma takes precedence over a split."""
    if isinstance(setting, list | tuple | np.ndarray):
        return list(setting)
    if isinstance(setting, str) and match_categories([setting], states)[0][0] < 0:
        return [value.strip() for value in setting.split(",")]
    return [setting]


def _find_states(setting: object, states: list[str], meaning: str, column: object) -> list[str]:
    values = _split_setting(setting, states)
    indices, _ = match_categories(values, states)
    if not values or (indices < 0).any():
        raise InputError(
            f"The {meaning} {values[indices.argmin()] if values else setting!r} is not in column {column!r}, "
            f"which has: {format_truncated_list(states, 20)}."
        )
    return [states[index] for index in np.unique(indices)]


def _agrees_with_settings(known: EventValues, event: object, competing: object) -> bool:
    states = [value for values in known for value in values]
    for setting, expected in (
        (event, known.event),
        (competing if known.competing else None, known.competing),
    ):
        if setting is not None:
            indices, _ = match_categories(_split_setting(setting, states), states)
            if set(indices.tolist()) != set(map(states.index, expected)):
                return False
    return True


def _infer_event(states: list[str], column: object) -> list[str]:
    """Return the value whose name shows that it is the event, or an empty list."""
    uncensored = [state for state in states if not _CENSORED_PATTERN.search(state)]
    if len(uncensored) == 1 < len(states):
        return uncensored
    names = [re.sub(r"^\d ?[:=] ?", "", state) for state in states]
    index, is_guess = select_positive_class(names, np.arange(len(states)), None)
    if index is None or is_guess:
        return []
    may_be_inverted = (
        CENSORING_NAME_PATTERN.search(str(column)) and states[0].lower() in FALSE_TOKENS + TRUE_TOKENS
    )
    return [] if may_be_inverted else [states[index]]


def _make_event_question(states: list[str], column: object) -> Diagnostic:
    message = f"Which value of {column!r} is the event?"
    if len(states) > 2:
        message += " Separate several values with commas."
    resolutions = [Resolution(f"it is {state!r}", {"positive": state}) for state in reversed(states)]
    return Diagnostic("ambiguous_event", message, str(column), resolutions=resolutions)


def _make_competing_question(states: list[str], column: object, trained: Survival | None) -> Diagnostic:
    """Offer the answers that a model's outcome allows, or all answers without a model."""
    message = (
        f"Does a value of {column!r} mark a competing event: one that prevents the event, such as death from "
        "another cause? Counting it as censored overstates the risk. Separate several values with commas."
    )
    resolutions = []
    if trained is None or trained.competing:
        # A status of 0 is censoring by convention, so it is listed only if nothing else could compete.
        candidates = [state for state in states if state != "0"] or states
        resolutions += [Resolution(f"{state!r} does", {"competing": state}) for state in candidates]
    resolutions.append(Resolution("all values but the event mean censoring", {"competing": NO_COMPETING}))
    return Diagnostic("competing_event", message, str(column), resolutions=resolutions)
