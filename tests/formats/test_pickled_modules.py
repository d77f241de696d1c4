"""Loading every network and transform as ``torch.save`` pickled it at commit e93ff31.

The fixture maps a name to a module, an input and its output. It is synthetic; never regenerate it.
"""

from pathlib import Path
from pkgutil import resolve_name

import pytest
import torch
from torch import nn

from elmtorch import networks, transforms

FIXTURE_PATH = Path(__file__).parent / "3" / "modules.pickle"


@pytest.fixture(scope="module")
def pickled_cases():
    return torch.load(FIXTURE_PATH, weights_only=False)


def test_pickled_modules_reproduce_recorded_outputs(pickled_cases):
    for name, (module, inputs, expected) in pickled_cases.items():
        torch.testing.assert_close(module(inputs), expected, equal_nan=True, msg=name)


def test_stored_network_names_equal_those_of_format_3(pickled_cases):
    for name, (module, _, _) in pickled_cases.items():
        if isinstance(module, networks.Network):
            rebuilt = networks.create_network(name, module.arguments)
            assert type(rebuilt) is type(module)


def test_pickled_transforms_can_be_refitted(pickled_cases):
    """Fitting reads the constructor arguments, which ``forward`` does not."""
    for name in "Encode", "Impute", "Tame", "ZScore", "UnitRange", "PCA", "Narrow":
        module, inputs, expected = pickled_cases[name]
        assert isinstance(module, getattr(transforms, name))
        torch.testing.assert_close(module.fit(inputs)(inputs), expected, equal_nan=True, msg=name)


@pytest.mark.parametrize("class_name", ["ClassAndPatchTokens", "InFloat32", "TokensAtDepths"])
def test_transformer_wrapper_keeps_its_import_path(class_name):
    """A pickled transformer would tie the fixture to one timm release, so only the path is checked."""
    assert issubclass(resolve_name(f"elmtorch.transforms.backbone:{class_name}"), nn.Module)
