"""Atomic checkpoint reading and writing."""

from pathlib import Path
from typing import Any

from pytorch_lightning.plugins import TorchCheckpointIO

from elmtorch.io import read_archive, write_archive


class AtomicCheckpointIO(TorchCheckpointIO):
    """A Trainer plugin that writes checkpoints atomically, and reads them without unpickling code.

    Lightning's default plugin writes to the system's temporary directory first, and a move across file
    systems is not atomic.
    """

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None
    ) -> None:
        write_archive(checkpoint, path)

    def load_checkpoint(self, path: str | Path, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return read_archive(path)
