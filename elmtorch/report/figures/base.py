"""The style of all figures, and their rendering to files."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from io import BytesIO
from typing import Any

import matplotlib.style
from matplotlib.figure import Figure
from matplotlib.font_manager import get_font_names

from elmtorch.utils.process_state import catch_warnings

TEXT_COLOR = "#1c2530"
DARK_GRAY = "#66717e"
LIGHT_GRAY = "#ccd2d9"
# The Okabe-Ito palette. Each color has its own line style and marker, so no figure depends on color alone.
COLORS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"]
_LINE_STYLES = ["-", (0, (4, 1.5)), (0, (1, 1.2)), (0, (5, 1.2, 1, 1.2)), (0, (2, 2)), (0, (8, 2))]
_MARKERS = "os^Dv<"

_CJK_FONTS = ["Noto Sans CJK JP", "Microsoft YaHei", "Malgun Gothic", "Arial Unicode MS", "WenQuanYi Zen Hei"]
_RC_PARAMS = {
    "text.parse_math": False,  # a name with dollar signs is not mathtext
    "font.size": 9,
    "text.color": TEXT_COLOR,
    "axes.edgecolor": DARK_GRAY,
    "axes.labelcolor": TEXT_COLOR,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.formatter.useoffset": False,
    "xtick.color": DARK_GRAY,
    "ytick.color": DARK_GRAY,
    "legend.frameon": False,
    "legend.handlelength": 3,
    "lines.linewidth": 1.5,
    "lines.markersize": 4,
    "hatch.linewidth": 0.6,
    "svg.fonttype": "none",  # the browser renders the text, in any script
    "svg.hashsalt": "elmtorch",  # reproducible element IDs
    "pdf.fonttype": 42,  # TrueType, which journals require
}
_METADATA_WITHOUT_DATE = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}
_rc_params_lock = threading.RLock()  # rcParams is process-wide, so overlapping contexts would leak the style


@contextmanager
def use_report_style() -> Iterator[None]:
    """Replace the user's matplotlib settings temporarily. Build and render every figure in this context."""
    installed_fonts = set(get_font_names())
    cjk_fonts = [font for font in _CJK_FONTS if font in installed_fonts]
    styles: list[Any] = ["default", _RC_PARAMS | {"font.family": ["DejaVu Sans", *cjk_fonts, "sans-serif"]}]
    with _rc_params_lock, matplotlib.style.context(styles), catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not support")
        yield


@dataclass
class Chart:
    """A figure that is shown on the page and saved as files.

    Attributes:
        name: The stem of its file names.
        title: The heading on the page.
        figure: The matplotlib figure.
        caption: The text below the figure.
    """

    name: str
    title: str
    figure: Figure
    caption: str = ""

    def render(self, file_format: str) -> bytes:
        """Return the contents of an image file. They omit the date, so that they are reproducible.

        Args:
            file_format: "svg", "pdf" or "png".
        """
        buffer = BytesIO()
        metadata = _METADATA_WITHOUT_DATE.get(file_format)
        self.figure.savefig(buffer, format=file_format, dpi=150, metadata=metadata)
        return buffer.getvalue()


def get_line_style(index: int) -> dict[str, Any]:
    """Return the ``color`` and ``linestyle`` of the series at ``index``. The first 36 pairs are distinct."""
    cycle, color_index = divmod(index, len(COLORS))
    return {
        "color": COLORS[color_index],
        "linestyle": _LINE_STYLES[(color_index + cycle) % len(_LINE_STYLES)],
    }


def get_marker(index: int) -> str:
    """Return the marker of the series at ``index``."""
    return _MARKERS[index % len(_MARKERS)]
