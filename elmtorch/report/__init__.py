"""Presentation of results: the HTML report with its figure and table files, and the console output."""

from elmtorch.utils.imports import make_lazy_attributes

# Names load on first use, so that console output does not import matplotlib.
_NAMES_BY_MODULE = {"html": ["write_report"], "figures.images": ["save_heat_map"]}
__getattr__, __all__ = make_lazy_attributes(__name__, _NAMES_BY_MODULE)
