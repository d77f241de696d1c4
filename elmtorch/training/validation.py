"""Validation of training rows."""

from dataclasses import replace

from torch import Tensor

from elmtorch.rows import Rows
from elmtorch.utils.errors import InputError

MAX_ABSOLUTE_FEATURE = 1e30  # leaves a margin below float32's maximum of 3e38


def validate_rows(rows: Rows) -> Rows:
    """Return the rows that have a positive weight, in the dtypes and shapes that training expects.

    Args:
        rows: Training rows. Integer targets become int64, and floating-point targets ``[rows, outputs]``.

    Raises:
        InputError: If a shape, feature, target or weight is invalid.
    """
    features = rows.features
    targets = rows.targets
    if features.ndim != 2 or not features.shape[1] or len(targets) != len(rows):
        raise InputError(
            f"features must have shape [rows, columns], with one target for each row; got features of shape "
            f"{list(features.shape)} and targets of shape {list(targets.shape)}."
        )
    is_too_large = features.abs() > MAX_ABSOLUTE_FEATURE
    _raise_for_invalid(features, is_too_large, "features must be NaN or at most 1e30 in absolute value")
    _raise_for_invalid(targets, ~targets.isfinite(), "targets must be finite")
    targets = targets.reshape(len(rows), -1) if targets.is_floating_point() else targets.long()
    if rows.weights is None:
        return replace(rows, targets=targets)
    is_valid_weight = (rows.weights >= 0) & rows.weights.isfinite()
    _raise_for_invalid(rows.weights, ~is_valid_weight, "Sample weights must be finite and not negative")
    return replace(rows, targets=targets, weights=rows.weights.double())[rows.weights > 0]


def _raise_for_invalid(values: Tensor, is_invalid: Tensor, requirement: str) -> None:
    """Raise an error that gives ``requirement`` and the first invalid value, if there is one."""
    if is_invalid.any():
        index = is_invalid.nonzero()[0].tolist()
        raise InputError(f"{requirement}; got {values[*index].item():g} at index {index}.")
