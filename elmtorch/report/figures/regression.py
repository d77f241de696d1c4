"""Scatter plots of observed values and residuals against predictions."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from elmtorch.report.figures.base import COLORS, TEXT_COLOR
from elmtorch.report.figures.layout import add_panel, label_axes

PointsByModel = dict[str, tuple[np.ndarray, np.ndarray]]  # ``[samples]`` predicted and observed values


def plot_observed_values(points_by_model: PointsByModel) -> Figure:
    """Plot observed against predicted values, with the identity line.

    Args:
        points_by_model: The predicted and observed values for each panel, by model name.
    """
    figure = _create_shared_panels(list(points_by_model), "Observed")
    for axes, (predicted, observed) in zip(figure.axes, points_by_model.values(), strict=True):
        _draw_scatter(axes, predicted, observed, reference_slope=1)
    return figure


def plot_residuals(points_by_model: PointsByModel) -> Figure:
    """Plot residuals against predicted values, with a line at zero.

    Args:
        points_by_model: The predicted and observed values for each panel, by model name.
    """
    figure = _create_shared_panels(list(points_by_model), "Observed - predicted")
    for axes, (predicted, observed) in zip(figure.axes, points_by_model.values(), strict=True):
        _draw_scatter(axes, predicted, observed - predicted, reference_slope=0)
    return figure


def _create_shared_panels(titles: list[str], y_label: str) -> Figure:
    figure = Figure(figsize=(3.5 * len(titles), 3.55))
    for index, title in enumerate(titles):
        axes = add_panel(figure, left=0.78 + 3.5 * index, top=0.35, width=2.6, height=2.6, title=title)
        axes.locator_params(nbins=5)
        if index > 0:
            axes.sharex(figure.axes[0])
            axes.sharey(figure.axes[0])
        label_axes(axes, "Predicted", y_label)
    return figure


def _draw_scatter(axes: Axes, x: np.ndarray, y: np.ndarray, reference_slope: float) -> None:
    axes.plot(x, y, ".", color=COLORS[0], alpha=0.5, markeredgewidth=0)
    # The line passes through the origin, but its anchor point extends the axis limits, so use the median.
    anchor_x = float(np.median(x))
    anchor = (anchor_x, reference_slope * anchor_x)
    axes.axline(anchor, slope=reference_slope, color=TEXT_COLOR, linewidth=0.7)
