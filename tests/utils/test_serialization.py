import io
import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from elmtorch.utils.references import Reference
from elmtorch.utils.serialization import to_builtin_types, to_json_types


@dataclass
class ExampleSettings:
    path: Path
    sizes: tuple


def test_to_builtin_types_with_identity_leaves_preserves_references():
    reference = Reference.from_target(len)
    value = {np.int64(1): (np.float32(0.5), np.eye(2, dtype=int)), "fitness": reference}
    converted = to_builtin_types(value, convert_leaf=lambda leaf: leaf)
    assert repr(converted) == "{1: [0.5, [[1, 0], [0, 1]]], 'fitness': 'builtins.len'}"
    assert converted["fitness"] is reference


def test_to_builtin_types_loads_with_weights_only():
    settings = [ExampleSettings(Path("table.csv"), (np.int64(2), 3)), Reference.from_target(len)]
    checkpoint = io.BytesIO()
    torch.save(to_builtin_types(settings), checkpoint)
    checkpoint.seek(0)
    expected = [{"path": "table.csv", "sizes": [2, 3]}, "builtins.len"]
    assert torch.load(checkpoint, weights_only=True) == expected


def test_to_json_types_gives_strict_json():
    value = {
        1: np.array([0.5, np.nan]),
        (2, 3): torch.tensor([torch.inf]),
        "range": range(2),
        "flag": np.True_,
    }
    expected = '{"1": [0.5, null], "(2, 3)": [null], "range": "range(0, 2)", "flag": true}'
    assert json.dumps(to_json_types(value), allow_nan=False) == expected
