"""The time spent in each stage."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from elmtorch.report.figures.base import COLORS, get_marker
from elmtorch.report.figures.layout import (
    add_legend,
    add_panel,
    compute_label_margin,
    compute_legend_height,
    label_axes,
    label_rows,
)

_HATCHES = ["", "////", "....", "\\\\\\\\", "xxxx", "||||"]
_BAR_HALF_HEIGHT = 0.35  # in rows
_MIN_X_RANGE = 1e-3  # in seconds; keeps the axis valid if every duration is 0


def plot_stage_times(seconds: np.ndarray, stage_names: Sequence[str], model_names: Sequence[str]) -> Figure:
    """Plot a horizontal bar for each model, with a segment for each stage.

    Args:
        seconds: ``[stages, models]`` durations.
        stage_names: The name of each stage.
        model_names: The name of each model.
    """
    figure, axes = _create_model_rows(model_names, len(stage_names))
    end_times = seconds.cumsum(axis=0)
    start_times = end_times - seconds
    handles = []
    for stage_index in range(len(stage_names)):
        cycle, color_index = divmod(stage_index, len(COLORS))
        # One collection for each stage is faster to draw than one patch for each segment.
        segments = PolyCollection(
            _create_rectangles(start_times[stage_index], end_times[stage_index]),
            facecolor=COLORS[color_index],
            hatch=_HATCHES[(color_index + cycle) % len(_HATCHES)],
            edgecolor="white",
            linewidth=0,
        )
        handles.append(axes.add_collection(segments))
    axes.set_xlim(0, max(end_times[-1].max() * 1.02, _MIN_X_RANGE))
    label_axes(axes, "Seconds in one fold")
    add_legend(axes, handles, stage_names, column_count=3)
    return figure


def plot_image_times(
    milliseconds: np.ndarray, stage_names: Sequence[str], model_names: Sequence[str]
) -> Figure:
    """Plot a marker for each stage and model. The axis is logarithmic, as extraction dominates the total.

    Args:
        milliseconds: ``[stages, models]`` durations.
        stage_names: The name of each stage.
        model_names: The name of each model.
    """
    figure, axes = _create_model_rows(model_names, len(stage_names))
    rows = np.arange(len(model_names))
    axes.hlines(rows, 0, 1, transform=axes.get_yaxis_transform(), color="#eef0f3", linewidth=0.8)
    handles = []
    for index, durations in enumerate(milliseconds):
        handles += axes.plot(durations, rows, get_marker(index), color=COLORS[index], markersize=5)
    axes.set_xscale("log")
    axes.xaxis.set_minor_locator(NullLocator())
    axes.xaxis.set_major_formatter("{x:g}")  # the default labels are mathtext, which the style disables
    label_axes(axes, "Milliseconds for one image (log scale)")
    add_legend(axes, handles, stage_names, column_count=3)
    return figure


def _create_model_rows(model_names: Sequence[str], stage_count: int) -> tuple[Figure, Axes]:
    """Return a figure and its panel, with a labeled row for each model and space for a legend of stages."""
    left_margin = max(compute_label_margin(model_names), 0.6)
    panel_height = 0.24 * len(model_names) + 0.1
    legend_height = compute_legend_height(stage_count, column_count=3)
    figure = Figure(figsize=(left_margin + 4.7, panel_height + 0.65 + legend_height))
    axes = add_panel(figure, left=left_margin, top=0.1, width=4.4, height=panel_height)
    label_rows(axes, model_names)
    return figure, axes


def _create_rectangles(start_times: np.ndarray, end_times: np.ndarray) -> list[list[tuple[float, float]]]:
    """Return the corners of one stage's segment in each model's row."""
    rectangles = []
    for row, (start, end) in enumerate(zip(start_times, end_times, strict=True)):
        top = row - _BAR_HALF_HEIGHT
        bottom = row + _BAR_HALF_HEIGHT
        rectangles.append([(start, top), (end, top), (end, bottom), (start, bottom)])
    return rectangles
