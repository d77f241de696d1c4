"""Survival labels from a script: a structured array or two columns, holding an event and a time."""

from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype, is_numeric_dtype

from elmtorch.data.diagnostics import AmbiguousDataError
from elmtorch.data.event_values import MAX_EVENT_STATES, EventValues, select_event_values
from elmtorch.data.positive_class import CENSORING_NAME_PATTERN
from elmtorch.data.text import factorize_categories, format_truncated_list
from elmtorch.outcomes import Survival
from elmtorch.utils.errors import InputError

MAX_STATUS_CODE = 3  # statuses are 0/1 or 1/2, with perhaps a competing event
# scikit-survival's data sets use these names for a boolean field that is true for the event.
_SCIKIT_SURVIVAL_EVENT_FIELDS = ("cens", "censor")


def split_survival_labels(
    labels: Any, is_event_declared: bool = False
) -> tuple[np.ndarray, np.ndarray] | None:
    """Split survival labels into each row's status and time. Durations are converted to days.

    Args:
        labels: A structured array, a DataFrame or a 2-D array, with the status and the time in either order.
        is_event_declared: Whether the caller names the event's value, so that a status called "censored" or
            "alive" is not ambiguous.

    Returns:
        The statuses as given and the times, or None if ``labels`` has no status and time.
    """
    field_names = getattr(getattr(labels, "dtype", None), "names", None)
    if field_names is not None:
        if len(field_names) != 2 or labels.ndim != 1:
            raise InputError(
                f"A structured label must have an event field and a time field; got {labels.dtype}."
            )
        columns = {name: labels[name] for name in field_names}
    elif isinstance(labels, pd.DataFrame) and labels.shape[1] == 2:
        columns = dict(labels.items())
    elif np.shape(labels)[1:] == (2,):
        # A list of (event, time) tuples keeps its types only as objects.
        columns = dict(enumerate(np.asarray(labels, dtype=object if isinstance(labels, list) else None).T))
    else:
        return None
    scores = {
        name: _score_status(pd.Series(cells)) if np.asarray(cells).dtype.kind not in "mM" else 0
        for name, cells in columns.items()
    }
    if is_event_declared and not any(scores.values()):  # the codes of the status may then be any numbers
        scores = {
            name: int(pd.Series(cells).nunique() <= MAX_EVENT_STATES) for name, cells in columns.items()
        }
    if len(set(scores.values())) < 2:
        if field_names is None:
            return None
        raise InputError(
            f"A structured label must have a boolean field and a time field; got {labels.dtype}."
        )
    time_name, status_name = sorted(scores, key=scores.__getitem__)
    statuses = pd.Series(columns[status_name]).infer_objects().to_numpy()
    is_known_field = (
        field_names is not None and statuses.dtype == bool and status_name in _SCIKIT_SURVIVAL_EVENT_FIELDS
    )
    if (
        CENSORING_NAME_PATTERN.search(str(status_name))
        and _is_binary(statuses)
        and not (is_event_declared or is_known_field)
    ):
        raise InputError(
            f"A true value of {status_name!r} may mean no event. Pass a column named 'event' that is "
            "true for the event and false for censoring."
        )
    return statuses, np.asarray(convert_durations(columns[time_name]))


def convert_durations(times: Any) -> Any:
    """Convert durations to days, and return any other times unchanged.

    Args:
        times: A Series, an array or a list, or a column's name.
    """
    if np.ndim(times) != 1:
        return times
    if not isinstance(times, pd.Series) and isinstance(times, np.ndarray) and times.dtype.kind == "m":
        return times.astype("timedelta64[us]") / np.timedelta64(1, "D")  # pandas rejects months and years
    if not isinstance(times, pd.Series | np.ndarray | list | pd.Index):
        return times
    inferred_type = infer_dtype(times)
    if inferred_type.startswith("date"):
        raise InputError(
            "The follow-up time must hold numbers or durations; got dates. Subtract the start date."
        )
    return pd.to_timedelta(times) / pd.Timedelta(days=1) if inferred_type.startswith("timedelta") else times


def decode_statuses(
    statuses: np.ndarray, event: object, competing: object, trained: Survival | None = None
) -> tuple[np.ndarray, EventValues]:
    """Return the encoded status of each row, and the meaning of each value.

    Args:
        statuses: ``[rows]`` statuses, such as 0/1 or "alive"/"dead".
        event: The value or values of the event. Codes such as 1/2 raise an error without it.
        competing: The value or values of a competing event, "none", or None.
        trained: The outcome of a fitted model, whose meanings apply.
    """
    codes, states = factorize_categories(statuses)
    if (codes < 0).any():
        raise InputError(f"The event in y is missing for {(codes < 0).sum():,} rows.")
    if event is None and competing is None and _is_binary(statuses):
        return statuses.astype(float), EventValues(["1"], [], ["0"])
    try:
        values = select_event_values(states, "y", event, competing, trained)
    except AmbiguousDataError as error:
        raise InputError(
            f"The event in y must be boolean or 0/1, or else named; got the values "
            f"{format_truncated_list(states)}. {error}"
        ) from None
    return values.encode(states)[codes], values


def _is_binary(statuses: np.ndarray | pd.Series) -> bool:
    return bool(pd.Series(statuses).dropna().astype(object).isin([0, 1]).all())


def _score_status(cells: pd.Series) -> int:
    """Rank how clearly a column is a status: booleans or words, then 0/1, then small codes, then 0."""
    cells = cells.dropna().infer_objects()
    if infer_dtype(cells) in ("boolean", "string", "categorical"):
        return 3
    if not is_numeric_dtype(cells):
        return 0
    return 2 if _is_binary(cells) else int(cells.isin(range(MAX_STATUS_CODE + 1)).all())
