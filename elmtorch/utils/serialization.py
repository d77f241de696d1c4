"""Convert values to the built-in types that checkpoints and JSON files can hold."""

import math
from collections.abc import Callable, Mapping
from dataclasses import asdict, is_dataclass
from pathlib import Path
from typing import Any

import numpy as np

from elmtorch.utils.references import Reference


def to_builtin_types(
    value: Any,
    convert_leaf: Callable[[Any], Any] | None = None,
    convert_key: Callable[[Any], Any] | None = None,
) -> Any:
    """Recursively convert a value to the types that ``torch.load(weights_only=True)`` accepts.

    Mappings become dicts, tuples and NumPy arrays become lists, and NumPy scalars become Python scalars.

    Args:
        value: The value to convert. It is not modified.
        convert_leaf: Applied to everything that is not one of those containers. By default a dataclass
            becomes a dict, a path or ``Reference`` becomes a string, and anything else is unchanged.
        convert_key: Applied to the keys of mappings. By default they are converted like values.

    Example:
        >>> to_builtin_types({np.int64(1): (np.arange(2), Path("table.csv"))})
        {1: [[0, 1], 'table.csv']}
    """

    def convert(item: Any) -> Any:
        if isinstance(item, np.ndarray | np.generic):
            item = item.tolist()
        if isinstance(item, Mapping):
            return {(convert_key or convert)(key): convert(child) for key, child in item.items()}
        if isinstance(item, list | tuple):
            return [convert(child) for child in item]
        return (convert_leaf or _convert_setting)(item)

    return convert(value)


def to_json_types(value: Any) -> Any:
    """Convert a value so that ``json.dumps(allow_nan=False)`` accepts it.

    Args:
        value: Containers and NumPy values are converted as in ``to_builtin_types``. Keys become strings, NaN
            and infinity become None, a tensor becomes a list, and any other object becomes its ``repr``.
    """
    return to_builtin_types(value, _convert_json_leaf, convert_key=str)


def _convert_setting(leaf: Any) -> Any:
    if is_dataclass(leaf) and not isinstance(leaf, type):
        return to_builtin_types(asdict(leaf))
    return str(leaf) if isinstance(leaf, Path | Reference) else leaf


def _convert_json_leaf(leaf: Any) -> Any:
    if leaf is None or isinstance(leaf, int):
        return leaf
    if isinstance(leaf, float):
        return leaf if math.isfinite(leaf) else None
    if isinstance(leaf, str):
        return str(leaf)  # drops a subclass, such as Reference
    return to_json_types(leaf.tolist()) if hasattr(leaf, "tolist") else repr(leaf)
