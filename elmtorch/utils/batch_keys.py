"""The keys under which a mapping item or batch holds its input, label and group, in order of precedence."""

from collections.abc import Mapping, Sequence
from typing import Any

INPUT_KEYS = "image", "pixel_values", "x"
LABEL_KEYS = "label", "labels", "target", "y"
GROUP_KEYS = "patient", "patient_id", "subject", "subject_id", "group"


def get_batch_value(batch: Mapping[str, Any], keys: Sequence[str]) -> Any:
    """Return the value of the first key that a batch contains, or None.

    Args:
        batch: An item of a ``Dataset``, or a batch of a ``DataLoader``.
        keys: The keys to try, such as ``LABEL_KEYS``.
    """
    return next((batch[key] for key in keys if key in batch), None)
