"""ROC, calibration and decision curves."""

from collections.abc import Sequence
from math import ceil
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from numpy.typing import ArrayLike

from elmtorch.evaluation.smooth_calibration import SmoothCurve
from elmtorch.report.figures.base import COLORS, DARK_GRAY, LIGHT_GRAY, TEXT_COLOR, get_line_style, get_marker
from elmtorch.report.figures.layout import add_legend, add_panel, compute_legend_height, label_axes

_MAX_REFERENCE_LINES = 2  # the decision curves' "Treat none" and "Treat all"; all figures get equal heights
_MAX_PANELS_PER_ROW = 3  # the width of the page
_PANEL_STEP = 3.5  # in inches
_BAND_OPACITY = 0.15
_HISTOGRAM_BIN_COUNT = 40
_HISTOGRAM_HEIGHT = 0.08  # of each of its two halves, as a fraction of the axis
_MIN_BENEFIT_RANGE = 0.001  # keeps the decision curves' y axis valid without a positive sample


class Curve(NamedTuple):
    """The ``[points]`` coordinates of a line."""

    x: np.ndarray
    y: np.ndarray


class CalibrationSeries(NamedTuple):
    """The calibration of one model or class.

    Attributes:
        smooth: The smooth curve and its band.
        bins: The observed fraction against the mean risk, in quantile bins.
        risks: ``[samples]`` predicted probabilities.
        is_positive: ``[samples]`` boolean labels.
    """

    smooth: SmoothCurve
    bins: Curve
    risks: np.ndarray
    is_positive: np.ndarray


def plot_roc_curves(curves: dict[str, Curve]) -> Figure:
    """Plot sensitivity against the false positive rate.

    Args:
        curves: The curves by legend label, most important first.
    """
    figure, axes, legend = _plot_curves(curves, "1 - specificity", "Sensitivity")
    legend.append(("Chance", _draw_reference_line(axes, [0, 1], [0, 1])))
    _add_legend_entries(axes, legend)
    return figure


def plot_roc_panels(curves_by_title: dict[str, dict[str, Curve]]) -> Figure:
    """Plot a grid of ROC panels, in which every curve has a color and a legend entry.

    Args:
        curves_by_title: For each panel's title, its curves by legend label.
    """
    panel_count = len(curves_by_title)
    row_count = ceil(panel_count / _MAX_PANELS_PER_ROW)
    column_count = ceil(panel_count / row_count)
    row_height = 3.5 + compute_legend_height(max(map(len, curves_by_title.values())))
    figure = Figure(figsize=(_PANEL_STEP * column_count, row_height * row_count))
    for panel_index, (title, curves) in enumerate(curves_by_title.items()):
        row, column = divmod(panel_index, column_count)
        left = 0.72 + _PANEL_STEP * column
        axes = add_panel(figure, left=left, top=0.3 + row_height * row, width=2.65, height=2.65, title=title)
        axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
        label_axes(axes, "1 - specificity", "Sensitivity")
        _draw_reference_line(axes, [0, 1], [0, 1])
        handles = []
        for index, curve in enumerate(curves.values()):
            handles += axes.plot(*curve, **get_line_style(index))
        add_legend(axes, handles, list(curves))
    return figure


def plot_calibration_curves(
    series_by_name: dict[str, CalibrationSeries], detailed_names: list[str]
) -> Figure:
    """Plot the observed against the predicted risk, above histograms of the predicted risks.

    Args:
        series_by_name: The series by legend label, most important first. Each has a color.
        detailed_names: The series that also get a band and bins, and that the histograms pool.
    """
    curves = {
        name: Curve(series.smooth.predicted, series.smooth.observed)
        for name, series in series_by_name.items()
    }
    figure, axes, legend = _plot_curves(curves, "Predicted probability", "Observed fraction")
    upper_limits = [0.0]
    for index, (name, (smooth, bins, *_)) in enumerate(series_by_name.items()):
        upper_limits += [*smooth.predicted, *smooth.observed, *bins.x, *bins.y]
        if name in detailed_names:
            draw_band(axes, smooth.predicted, smooth.low, smooth.high, COLORS[index])
        if name in detailed_names or not len(smooth.predicted):
            axes.plot(*bins, get_marker(index), color=COLORS[index], markersize=3)
    limit = min(1.1 * max(upper_limits), 1) or 1  # a rare outcome would fill one corner of the unit square
    risks = np.concatenate([series_by_name[name].risks for name in detailed_names]).clip(0, limit)
    is_positive = np.concatenate([series_by_name[name].is_positive for name in detailed_names])
    baseline = -1.5 * _HISTOGRAM_HEIGHT * limit
    for mask, direction, color in (is_positive, 1, DARK_GRAY), (~is_positive, -1, LIGHT_GRAY):
        counts, edges = np.histogram(risks[mask], _HISTOGRAM_BIN_COUNT, (0, limit))
        heights = direction * _HISTOGRAM_HEIGHT * limit * counts / max(int(counts.max()), 1)
        axes.stairs(baseline + heights, edges, baseline=baseline, fill=True, color=color)
    ticks = [tick for tick in axes.xaxis.get_major_locator().tick_values(0, limit) if 0 <= tick <= limit]
    axes.set(
        xticks=ticks, yticks=ticks, xlim=(-0.02 * limit, 1.02 * limit), ylim=(1.8 * baseline, 1.02 * limit)
    )
    legend.append(("Perfect", _draw_reference_line(axes, [0, limit], [0, limit])))
    _add_legend_entries(axes, legend)
    return figure


def plot_decision_curves(
    curves: dict[str, Curve],
    max_benefit: float,
    treat_all: Curve | None = None,
    band: np.ndarray | None = None,
    marked_thresholds: Sequence[float] = (),
) -> Figure:
    """Plot net benefit against the threshold probability.

    Args:
        curves: The curves by legend label, most important first. They share their thresholds.
        max_benefit: The net benefit of a perfect model, which sets the y axis.
        treat_all: The net benefit of treating every sample, if all curves share it.
        band: ``[thresholds, 2]`` confidence limits of the first curve.
        marked_thresholds: The positions of dotted lines.
    """
    figure, axes, legend = _plot_curves(curves, "Threshold probability", "Net benefit")
    thresholds = next(iter(curves.values())).x
    max_benefit = max(max_benefit, _MIN_BENEFIT_RANGE)
    axes.set(xlim=(0, thresholds[-1]), ylim=(-0.15 * max_benefit, 1.1 * max_benefit))
    if band is not None:
        draw_band(axes, thresholds, band[:, 0], band[:, 1], COLORS[0])
    for threshold in marked_thresholds:
        axes.axvline(threshold, color=DARK_GRAY, linewidth=0.8, linestyle=":")
    legend.append(("Treat none", _draw_reference_line(axes, [0, 1], [0, 0])))
    if treat_all is not None:
        legend.append(("Treat all", _draw_reference_line(axes, treat_all.x, treat_all.y, linestyle="--")))
    _add_legend_entries(axes, legend)
    return figure


def draw_band(axes: Axes, x: np.ndarray, lows: np.ndarray, highs: np.ndarray, color: str) -> None:
    """Shade a confidence band.

    Args:
        axes: The panel.
        x: ``[points]`` positions.
        lows: ``[points]`` lower limits.
        highs: ``[points]`` upper limits.
        color: The color of the band's curve.
    """
    axes.fill_between(x, lows, highs, color=color, alpha=_BAND_OPACITY, linewidth=0)


def _plot_curves(
    curves: dict[str, Curve], x_label: str, y_label: str
) -> tuple[Figure, Axes, list[tuple[str, Line2D]]]:
    """Draw one curve in each color and the rest in gray. Return the figure, its axes and legend entries."""
    colored_labels = list(curves)[: len(COLORS)]
    gray_curves = list(curves.values())[len(COLORS) :]
    entry_count = len(colored_labels) + (1 if gray_curves else 0) + _MAX_REFERENCE_LINES
    figure = Figure(figsize=(3.5, 3.3 + compute_legend_height(entry_count)))
    axes = add_panel(figure, left=0.72, top=0.1, width=2.65, height=2.65)
    axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    label_axes(axes, x_label, y_label)
    legend = []
    for index, label in enumerate(colored_labels):
        (line,) = axes.plot(*curves[label], **get_line_style(index), zorder=10 - index)
        legend.append((label, line))
    if gray_curves:
        # NaN separators let one artist draw all the gray curves.
        x = np.concatenate([np.append(curve.x, np.nan) for curve in gray_curves])
        y = np.concatenate([np.append(curve.y, np.nan) for curve in gray_curves])
        (line,) = axes.plot(x, y, color=LIGHT_GRAY, linewidth=0.7)
        legend.append((f"{len(gray_curves)} more", line))
    return figure, axes, legend


def _draw_reference_line(axes: Axes, x: ArrayLike, y: ArrayLike, linestyle: str = "-") -> Line2D:
    (line,) = axes.plot(x, y, linestyle=linestyle, color=TEXT_COLOR, linewidth=0.7)
    return line


def _add_legend_entries(axes: Axes, entries: list[tuple[str, Line2D]]) -> None:
    labels, handles = zip(*entries, strict=True)
    add_legend(axes, handles, labels)
