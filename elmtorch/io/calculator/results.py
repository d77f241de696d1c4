"""The calculator's results: the columns of ``predict``, each linked to an element of the graph's outputs."""

from typing import Any

import numpy as np
from torch import Tensor

from elmtorch.outcomes import Outcome
from elmtorch.outcomes.regression import INTERVAL_COVERAGE
from elmtorch.utils.errors import InputError

PROBE_ROW_COUNT = 64  # in this many rows, a column does not match another output by coincidence
# By the prefix of a column's name: its label, in which {rest} is the remainder of the name, and whether
# it is a probability. Any other column is shown under its own name.
LABEL_FORMATS = {
    "predicted": ("Prediction {rest}", False),
    "probability": ("Probability of {rest}", True),
    "at_least": ("Probability of {rest} or higher", True),
    "low": (f"Lower limit of the {INTERVAL_COVERAGE:.0%} prediction interval {{rest}}", False),
    "high": (f"Upper limit of the {INTERVAL_COVERAGE:.0%} prediction interval {{rest}}", False),
    "risk": ("Log hazard ratio against the average patient {rest}", False),
    "survival": ("Event-free at {time} {rest}", True),
    "incidence": ("Cumulative incidence at {time} {rest}", True),
}


def describe_results(outcome: Outcome, outputs: dict[str, Tensor], time_name: str) -> list[dict[str, Any]]:
    """Return, for each column of ``outcome.columns``, its label and the output element that determines it.

    The links are found by passing random outputs to ``outcome.columns``, so an outcome needs no other code.

    Args:
        outcome: The model's outcome.
        outputs: The graph's named outputs for any batch. Only their shapes and dtypes are used.
        time_name: The text that precedes a follow-up time in a label.

    Returns:
        Entries whose ``element`` indexes the concatenated, flattened outputs. A column of text also has
        ``labels``, the text for each value of that element, or ``setLabels``, the text for each of the
        indicators that start at that element.
    """
    probes = _generate_probes(outputs, len(outcome.class_names))
    results = []
    for name, values in outcome.columns(probes).items():
        prefix = next((prefix for prefix in LABEL_FORMATS if f"{name}_".startswith(f"{prefix}_")), name)
        rest = name[len(prefix) + 1 :]
        label_format, is_probability = LABEL_FORMATS.get(prefix, ("{name}", False))
        label = label_format.format(name=name, rest=rest, time=time_name).strip()
        link = _link_column(name, np.asarray(values), probes)
        results.append({"name": name, "label": label, "isProbability": is_probability} | link)
    return results


def _generate_probes(outputs: dict[str, Tensor], class_count: int) -> dict[str, np.ndarray]:
    """Return random outputs. Class indices take every value; indicators start with none set, then each."""
    generator = np.random.default_rng(0)
    row_count = PROBE_ROW_COUNT + max(class_count, *(tensor[0].numel() for tensor in outputs.values()))
    probes = {}
    values: np.ndarray
    for name, tensor in outputs.items():
        if tensor.is_floating_point():
            values = generator.random((row_count, *tensor.shape[1:]))
        elif tensor.ndim == 1:
            values = generator.permutation(row_count) % max(class_count, 2)
        else:
            width = tensor.shape[1]
            values = generator.integers(2, size=(row_count, width))
            values[: width + 1] = np.eye(width + 1, width, k=-1)
        probes[name] = values.astype(tensor.numpy().dtype)
    return probes


def _link_column(name: str, column: np.ndarray, probes: dict[str, np.ndarray]) -> dict[str, Any]:
    """Return the output element of which ``column`` is a copy, or which its text names."""
    is_numeric = column.dtype.kind in "fiu"
    texts = list(map(str, column))
    start = 0
    for values in probes.values():
        matrix = values.reshape(len(values), -1)
        is_discrete = values.dtype.kind != "f"
        if is_numeric and (matches := np.flatnonzero((matrix == column[:, None]).all(axis=0))).size:
            return {"element": start + int(matches[0])}
        if is_discrete and values.ndim == 1:
            labelled_values = sorted(set(zip(values.tolist(), texts, strict=True)))
            if len(labelled_values) == len(np.unique(values)):
                return {"element": start, "labels": [label for _, label in labelled_values]}
        elif is_discrete and not is_numeric:
            empty_label, *set_labels = texts[: matrix.shape[1] + 1]
            if all(set_labels[index] in texts[row] for row, index in np.argwhere(matrix)):
                return {"element": start, "setLabels": set_labels, "emptyLabel": empty_label}
        start += matrix.shape[1]
    raise InputError(
        f"The calculator cannot show the prediction column {name!r}, which is not an element of the model's "
        "outputs. Compute it in the outcome's answer method."
    )
