"""Loading of tables, images and catalog data sets into ``Samples``."""

from typing import TYPE_CHECKING

from elmtorch.utils.imports import make_lazy_attributes

if TYPE_CHECKING:
    from elmtorch.data.loading import as_samples, load_inputs, load_samples
    from elmtorch.data.samples import Inputs, Samples
    from elmtorch.data.source import Source

# Imports are lazy, so that a worker process that only unpickles samples does not import pandas.
_NAMES_BY_MODULE = {
    "loading": ["as_samples", "load_inputs", "load_samples"],
    "samples": ["Inputs", "Samples"],
    "source": ["Source"],
}
__all__ = ["Inputs", "Samples", "Source", "as_samples", "load_inputs", "load_samples"]
__getattr__, _ = make_lazy_attributes(__name__, _NAMES_BY_MODULE)
