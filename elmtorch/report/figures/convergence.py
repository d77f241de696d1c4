"""Convergence curves of swarm searches, beside the loss on the test folds."""

from collections.abc import Sequence
from math import ceil, isnan
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from elmtorch.report.figures.base import get_line_style, get_marker
from elmtorch.report.figures.layout import add_legend, add_panel, compute_legend_height, label_axes
from elmtorch.report.formatting import format_integer, format_score, shorten_text

_MAX_PANELS_PER_ROW = 3  # the width of the page
_MIN_Y_RANGE = 0.02  # a narrower axis would exaggerate differences in the fourth decimal


class SearchCurve(NamedTuple):
    """The progress of one model's search.

    Attributes:
        model_name: The legend label.
        history: ``[generations]`` best fitness so far.
        evaluation_count: The number of fitness evaluations at the last generation.
        test_loss: The fitted model's loss on the test folds, or NaN.
    """

    model_name: str
    history: np.ndarray
    evaluation_count: int
    test_loss: float


class ConvergencePanel(NamedTuple):
    """Searches that minimize the same fitness.

    Attributes:
        title: The text above the panel.
        fitness_title: The label of the y axis. Panels with the same label share the axis.
        is_test_loss_comparable: Whether the test loss is the same quantity as the fitness. If so, it is
            drawn as a marker; if not, it is printed as a number.
        curves: The searches.
    """

    title: str
    fitness_title: str
    is_test_loss_comparable: bool
    curves: list[SearchCurve]


def plot_convergence(panels: Sequence[ConvergencePanel]) -> Figure:
    """Plot the best fitness against the number of evaluations.

    Args:
        panels: The contents of each panel, in reading order.
    """
    column_count = 2 if len(panels) == 4 else min(len(panels), _MAX_PANELS_PER_ROW)
    row_count = ceil(len(panels) / column_count)
    row_height = 2.95 + compute_legend_height(max(len(panel.curves) for panel in panels))
    panel_width = 2.65 if len(panels) > 1 else 5.2
    figure = Figure(figsize=((panel_width + 0.9) * column_count, row_height * row_count))
    first_axes_by_fitness: dict[str, Axes] = {}
    for index, panel in enumerate(panels):
        row, column = divmod(index, column_count)
        axes = add_panel(
            figure,
            left=0.76 + 3.55 * column,
            top=0.3 + row_height * row,
            width=panel_width,
            height=2.1,
            title=panel.title,
        )
        if panel.fitness_title in first_axes_by_fitness:
            axes.sharey(first_axes_by_fitness[panel.fitness_title])
        else:
            first_axes_by_fitness[panel.fitness_title] = axes
        _draw_panel(axes, panel)
    for axes in first_axes_by_fitness.values():
        y_min, y_max = axes.get_ylim()
        axes.set_ylim(max(min(y_min, y_max - _MIN_Y_RANGE), 0), y_max)
    return figure


def _draw_panel(axes: Axes, panel: ConvergencePanel) -> None:
    """Draw the curves, and their test losses in a shaded band to the right."""
    max_evaluations = max(1, *(curve.evaluation_count for curve in panel.curves))
    handles = []
    for index, curve in enumerate(panel.curves):
        style: dict[str, Any] = get_line_style(index) | {"marker": get_marker(index)}
        generation_count = len(curve.history)
        evaluations = np.linspace(0, curve.evaluation_count, generation_count + 1)[1:]
        handles += axes.plot(evaluations, curve.history, **style, markevery=[generation_count - 1])
        band_position = (index + 0.5) / len(panel.curves)
        if panel.is_test_loss_comparable or isnan(curve.test_loss):
            x = max_evaluations * (1.12 + 0.2 * band_position)
            axes.plot(x, curve.test_loss, **style, markersize=6, markerfacecolor="white")
        else:
            text = format_score(curve.test_loss)
            axes.text(0.9, 1 - band_position, text, transform=axes.transAxes, ha="center", va="center")

    band_start = 1.08 * max_evaluations
    band_end = 1.36 * max_evaluations
    axes.axvspan(band_start, band_end, color="#f0f2f5", linewidth=0, zorder=0)
    axes.set_xlim(0, band_end)
    ticks = sorted({0, max_evaluations // 2, max_evaluations})
    axes.set_xticks([*ticks, (band_start + band_end) / 2], [*map(format_integer, ticks), "Held out"])
    label_axes(axes, "Fitness evaluations", shorten_text(panel.fitness_title))
    add_legend(axes, handles, [curve.model_name for curve in panel.curves])
