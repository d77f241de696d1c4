"""Loading of a user's checkpoint into a torchvision network that has no classification layer."""

import re
from collections import Counter, OrderedDict
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from elmtorch.utils.errors import InputError

MAX_LISTED_KEYS = 3
_WRAPPER_NAMES = ("module", "_orig_mod")  # DataParallel and torch.compile insert these at any depth
_AUXILIARY_HEAD = "AuxLogits."  # Inception runs it only in training
_LEGACY_DENSENET_KEY = re.compile(r"(denselayer\d+\.(?:norm|conv))\.([12])")  # as in the published files


def load_local_weights(network: nn.Module, path: Path, name: str, head_name: str) -> None:
    """Load every layer of ``network`` from a file, at any nesting and prefix, and ignore the file's head.

    Args:
        network: A torchvision network whose last layer was removed.
        path: A safetensors file, or a torch checkpoint that holds only tensors and builtin types.
        name: The network's name, for the error message.
        head_name: The top-level module that held the last layer. The file may have other layers in it.

    Raises:
        InputError: If a layer is absent or has another shape, or the file is of a deeper network.
    """
    from timm.models import load_state_dict

    expected: Any = network.state_dict()
    tensors = dict(_iterate_tensors(load_state_dict(str(path))))
    prefix = _find_prefix(tensors, expected)
    state: Any = OrderedDict(
        (key.removeprefix(prefix), tensor)
        for key, tensor in tensors.items()
        if key.startswith(prefix) and not key.startswith(prefix + _AUXILIARY_HEAD)
    )
    state._metadata = {"": expected._metadata[""]}  # MNASNet rejects a state without its version
    mismatched = [key for key in expected if key in state and state[key].shape != expected[key].shape]
    if mismatched:
        key = mismatched[0]
        cause = f"{key} must have shape {list(expected[key].shape)}; got {list(state[key].shape)}"
        raise InputError(f"{path} does not hold weights for {name!r}: {cause}.")
    result = network.load_state_dict(state, strict=False)
    body_names = {key.partition(".")[0] for key in expected} - {head_name}
    keys_by_cause = {
        "lacks": [key for key in result.missing_keys if not key.startswith(_AUXILIARY_HEAD)],
        "also has": [key for key in result.unexpected_keys if key.partition(".")[0] in body_names],
    }
    for cause, keys in keys_by_cause.items():
        if keys:
            raise InputError(
                f"{path} does not hold weights for {name!r}: it {cause} {len(keys)} tensor(s), such as "
                f"{', '.join(keys[:MAX_LISTED_KEYS])}."
            )


def _iterate_tensors(contents: Mapping, parents: tuple[str, ...] = ()) -> Iterator[tuple[str, Tensor]]:
    """Yield each tensor of nested mappings with its dotted path."""
    for key, value in contents.items():
        names = (*parents, *(name for name in str(key).split(".") if name not in _WRAPPER_NAMES))
        if isinstance(value, Tensor):
            yield _LEGACY_DENSENET_KEY.sub(r"\1\2", ".".join(names)), value
        elif isinstance(value, Mapping):
            yield from _iterate_tensors(value, names)


def _find_prefix(keys: Collection[str], expected_keys: Collection[str]) -> str:
    """Return the first of the prefixes under which most of ``expected_keys`` occur."""
    counts = Counter(
        key[: match.end()]
        for key in keys
        for match in re.finditer(r"^|\.", key)
        if key[match.end() :] in expected_keys
    )
    return max(counts, key=counts.__getitem__, default="")
