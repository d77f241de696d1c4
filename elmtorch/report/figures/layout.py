"""Placement of panels, labels and legends. All lengths are in inches.

Positions are computed from known sizes, because a layout engine would draw each figure once more for each
file format.
"""

from collections.abc import Iterable, Sequence
from math import ceil
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from elmtorch.report.figures.base import TEXT_COLOR
from elmtorch.report.formatting import format_percent, measure_text_width, shorten_text

CHARACTER_WIDTH = 0.08  # an upper estimate of the mean, at the report's font size
LINE_HEIGHT = 0.195
_MAX_DARK_TEXT_FRACTION = 0.65  # on a darker cell, white text is more legible


def add_panel(
    figure: Figure, *, left: float, top: float, width: float, height: float, title: str = ""
) -> Axes:
    """Add axes at a fixed position.

    Args:
        figure: The figure to add to.
        left: The distance from the figure's left edge.
        top: The distance from the figure's top edge.
        width: The width of the axes.
        height: The height of the axes.
        title: The text above the axes, shortened to fit.
    """
    figure_width, figure_height = figure.get_size_inches()
    bottom_fraction = 1 - (top + height) / figure_height
    axes = figure.add_axes(
        (left / figure_width, bottom_fraction, width / figure_width, height / figure_height)
    )
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    if title:
        max_title_width = int(width / CHARACTER_WIDTH) + 4  # it may overhang by two characters on each side
        # With an explicit y, matplotlib does not measure the axes to position the title.
        axes.set_title(shorten_text(title, max_title_width), y=1, pad=7, fontsize=9.5)
    return axes


def label_axes(axes: Axes, x_label: str = "", y_label: str = "") -> None:
    """Label the axes at a fixed distance, which avoids measuring the tick labels.

    Args:
        axes: The panel.
        x_label: The text below the panel.
        y_label: The text to the left of the panel.
    """
    width, height = axes.get_position().size * _get_figure(axes).get_size_inches()
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.xaxis.set_label_coords(0.5, -0.28 / height)
    axes.yaxis.set_label_coords(-0.53 / width, 0.5)


def compute_label_margin(labels: Iterable[str]) -> float:
    """Return the margin that ``label_rows`` needs for ``labels``."""
    max_text_width = max(measure_text_width(shorten_text(label)) for label in labels)
    return max_text_width * CHARACTER_WIDTH + 0.25


def label_rows(axes: Axes, labels: Sequence[str]) -> None:
    """Replace the y axis with a label for each row. Text objects are much faster to draw than ticks.

    Args:
        axes: A panel whose rows are at y = 0, 1, 2 and so on.
        labels: The label of each row, from the top.
    """
    hide_row_axis(axes, len(labels))
    panel_width = axes.get_position().width * _get_figure(axes).get_figwidth()
    x = -CHARACTER_WIDTH / panel_width
    for row, label in enumerate(labels):
        axes.text(x, row, shorten_text(label), ha="right", va="center", transform=axes.get_yaxis_transform())


def hide_row_axis(axes: Axes, row_count: int) -> None:
    """Hide the y axis, and set its limits so that row 0 is at the top.

    Args:
        axes: A panel whose rows are at y = 0, 1, 2 and so on.
        row_count: The number of rows.
    """
    axes.set_ylim(row_count - 0.5, -0.5)
    axes.yaxis.set_visible(False)
    axes.spines["left"].set_visible(False)


def compute_legend_height(entry_count: int, column_count: int = 1) -> float:
    """Return the height of a legend with ``entry_count`` entries in ``column_count`` columns."""
    return ceil(entry_count / column_count) * LINE_HEIGHT + 0.1


def add_legend(axes: Axes, handles: Sequence[Artist], labels: Sequence[str], column_count: int = 1) -> None:
    """Add a legend below a panel, where it covers no data.

    Args:
        axes: The panel.
        handles: The artist of each entry.
        labels: The text of each entry.
        column_count: The number of legend columns.
    """
    figure = _get_figure(axes)
    figure_width, figure_height = figure.get_size_inches()
    panel_box = axes.get_position()
    anchor = (panel_box.x0 - 0.45 / figure_width, panel_box.y0 - 0.5 / figure_height)
    figure.legend(
        handles,
        [shorten_text(label) for label in labels],
        loc="upper left",
        bbox_to_anchor=anchor,
        ncols=column_count,
        borderaxespad=0,
    )


def draw_fraction_matrix(axes: Axes, fractions: np.ndarray, annotate: bool = True) -> None:
    """Draw a matrix as shaded cells, darker for larger values.

    Args:
        axes: The panel.
        fractions: ``[rows, columns]`` values from 0 to 1.
        annotate: Whether to print each cell's percentage. If not, the matrix is rasterized.
    """
    row_count, column_count = fractions.shape
    x_edges = np.arange(column_count + 1) - 0.5
    y_edges = np.arange(row_count + 1) - 0.5
    mesh_style: dict[str, Any] = {"edgecolors": "white", "linewidth": 1} if annotate else {"rasterized": True}
    axes.pcolormesh(x_edges, y_edges, fractions, cmap="Blues", vmin=-0.04, vmax=1.1, **mesh_style)
    axes.set(xlim=(-0.5, column_count - 0.5), ylim=(row_count - 0.5, -0.5))
    axes.set_axis_off()
    if annotate:
        for (row, column), fraction in np.ndenumerate(fractions):
            color = "white" if fraction > _MAX_DARK_TEXT_FRACTION else TEXT_COLOR
            axes.text(column, row, format_percent(fraction), ha="center", va="center", color=color, size=8)


def _get_figure(axes: Axes) -> Figure:
    assert isinstance(axes.figure, Figure)  # never a SubFigure
    return axes.figure
