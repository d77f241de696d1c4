"""Training through PyTorch Lightning."""

from typing import TYPE_CHECKING

from elmtorch.utils.imports import make_lazy_attributes

if TYPE_CHECKING:
    from elmtorch.lightning.checkpoint_io import AtomicCheckpointIO as AtomicCheckpointIO
    from elmtorch.lightning.datamodule import FoldDataModule as FoldDataModule
    from elmtorch.lightning.module import ClassifierModule as ClassifierModule
    from elmtorch.lightning.settings import DataSettings as DataSettings

# Names load on first use, so that a command that only selects a fold does not import Lightning.
_NAMES_BY_MODULE = {
    "checkpoint_io": ["AtomicCheckpointIO"],
    "datamodule": ["FoldDataModule"],
    "module": ["ClassifierModule"],
    "settings": ["DataSettings"],
}
__getattr__, __all__ = make_lazy_attributes(__name__, _NAMES_BY_MODULE)
