"""A disk cache of backbone features, keyed by the backbone and its input pixels."""

import os
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

import torch
from torch import Tensor, nn

from elmtorch.utils.errors import InputError
from elmtorch.utils.filesystem import atomic_write

CHECKSUM_BYTES = 32  # each entry starts with the SHA-256 digest of its features
KEY_LENGTH = 32  # hexadecimal digits in the name of a directory or an entry


def get_cache_directory() -> Path:
    """Return $ELMTORCH_CACHE, or else ``elmtorch`` in the user's cache directory."""
    default_directory = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "elmtorch"
    return Path(os.environ.get("ELMTORCH_CACHE") or default_directory).expanduser()


class FeatureCache:
    """A cache with one file per image. An I/O error or a corrupt entry is treated as a cache miss.

    Args:
        network: The module whose outputs are cached. Its weights are part of the key.
        probe_output: Its output for a fixed image, which invalidates the cache if the module's code changes.
    """

    def __init__(self, network: nn.Module, probe_output: Tensor) -> None:
        digest = sha256(_to_bytes(probe_output))
        for name, value in network.state_dict().items():
            if isinstance(value, Tensor):
                digest.update(name.encode() + _to_bytes(value))
        self.directory = get_cache_directory() / "features" / digest.hexdigest()[:KEY_LENGTH]

    def get_entry_path(self, pixels: Tensor) -> Path:
        """Return the path of an image's cache entry.

        Args:
            pixels: ``[channels, H, W]`` input of the network.
        """
        digest = sha256(str(pixels.shape).encode() + _to_bytes(pixels))
        return self.directory / digest.hexdigest()[:KEY_LENGTH]

    def load_features(self, entry_path: Path) -> Tensor | None:
        """Return the ``[features]`` of an entry, or None if it is missing or corrupt.

        Args:
            entry_path: A result of ``get_entry_path``.
        """
        try:
            content = entry_path.read_bytes()
        except OSError:
            return None
        payload = content[CHECKSUM_BYTES:]
        if sha256(payload).digest() != content[:CHECKSUM_BYTES]:
            return None
        return torch.frombuffer(bytearray(payload), dtype=torch.float32)

    def store_features(self, entry_path: Path, features: Tensor) -> None:
        """Write an entry, unless the cache is not writable.

        Args:
            entry_path: A result of ``get_entry_path``.
            features: ``[features]`` float32 output of the network.
        """
        payload = _to_bytes(features)
        with suppress(InputError), atomic_write(entry_path) as file:
            file.write(sha256(payload).digest() + payload)


def _to_bytes(tensor: Tensor) -> bytes:
    return tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes()
