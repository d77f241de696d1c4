"""Recovery of a ``Profile`` from the buffers of a model of formats 1 to 3.

It is not a step of ``io.migrations``, because a ``Classifier`` that ``torch.save`` pickled is never migrated.
"""

from collections.abc import Mapping, Sequence

import numpy as np
from torch import Tensor, nn

from elmtorch.schema import Column
from elmtorch.shift.profile import Profile
from elmtorch.transforms import Encode, Impute

SPAN_MARGIN = 0.05  # of the range, on each side of the ``span`` that format 3 stored
MAX_RELATIVE_ROUNDING_ERROR = 1e-9  # an extreme this close to an integer was that integer
# The missing fractions were not stored. These need about 15 and 100 empty rows to stop a prediction.
ASSUMED_MISSING_FRACTION = 0.5
ASSUMED_MARKED_MISSING_FRACTION = 0.9


@np.errstate(all="ignore")
def recover_profile(
    buffers: Mapping[str, Tensor], columns: Sequence[Column], preprocessing: nn.Sequential
) -> Profile | None:
    """Return the profile that an older model implies, or None if it has no ``limits``.

    Args:
        buffers: The model's buffers. ``limits`` is the range widened by its width on each side, but not
            below 0 for a non-negative column. In formats 1 and 2, ``span`` is a copy of it.
        columns: The table's columns.
        preprocessing: The model's steps, which record the columns that were often missing.
    """
    if "limits" not in buffers:
        return None
    limits = buffers["limits"][:, : len(columns)].numpy(force=True)
    span = buffers["span"][:, : len(columns)].numpy(force=True)
    has_span = np.isfinite(span[1]) & (span[1] < limits[1])
    extremes = np.where(has_span, _remove_margin(span, SPAN_MARGIN), _remove_margin(limits, 1))
    # A lower limit that was clipped at 0 does not determine the range, so use one that reproduces the limits.
    is_exact = has_span | (limits[0] != 0)
    extremes = np.where(is_exact, extremes, limits / 2)
    is_integer = np.abs(extremes - extremes.round()) < MAX_RELATIVE_ROUNDING_ERROR * np.ptp(extremes, axis=0)
    extremes = np.where(is_integer, extremes.round(), extremes)
    is_numeric = np.array([column.categories is None for column in columns])
    minimum, maximum = np.where(is_numeric, extremes, np.nan)
    min_magnitude = minimum.clip(0)
    max_magnitude = np.where(is_exact, np.maximum(-minimum, maximum), limits[1])
    typical = buffers["typical"].numpy(force=True) if "typical" in buffers else (minimum + maximum) / 2
    median = np.where(minimum > 0, typical[: len(columns)], np.nan)
    is_marked = np.isin(np.arange(len(columns)), _find_marked_columns(preprocessing))
    missing_fraction = np.where(is_marked, ASSUMED_MARKED_MISSING_FRACTION, ASSUMED_MISSING_FRACTION)
    was_empty = np.isnan(limits[1])
    return Profile(
        minimum=minimum,
        maximum=maximum,
        min_magnitude=min_magnitude,
        magnitudes=np.stack([min_magnitude, median, max_magnitude]),
        is_discrete=is_exact & is_integer.all(axis=0) & (maximum - minimum == 1),
        missing_fraction=np.where(was_empty, 1, missing_fraction),
    )


def _remove_margin(bounds: np.ndarray, margin: float) -> np.ndarray:
    """Undo the widening of ``[2, columns]`` bounds by ``margin`` times their width on each side."""
    width = (bounds[1] - bounds[0]) / (1 + 2 * margin)
    return bounds + np.outer([margin, -margin], width)


def _find_marked_columns(preprocessing: nn.Sequential) -> list[int]:
    """Return the input columns for which the model has a missing-value indicator."""
    steps = {type(step): step for step in preprocessing}
    impute = steps.get(Impute)
    encode = steps.get(Encode)
    if not isinstance(impute, Impute):
        return []
    if isinstance(encode, Encode):
        return encode.sources[impute.marked].tolist()
    return impute.marked.tolist()
