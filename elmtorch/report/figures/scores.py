"""Scores with their confidence intervals: by model, subgroup, training set size and hyperparameter."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from elmtorch.evaluation.statistics import Interval
from elmtorch.report.figures.base import COLORS, DARK_GRAY, LIGHT_GRAY, TEXT_COLOR, get_line_style, get_marker
from elmtorch.report.figures.layout import (
    add_legend,
    add_panel,
    compute_label_margin,
    compute_legend_height,
    hide_row_axis,
    label_axes,
    label_rows,
)
from elmtorch.report.formatting import shorten_text

_MIN_SWEEP_Y_RANGE = 0.01  # a narrower axis would exaggerate differences in the fourth decimal
_MAX_SWEEP_TICKS = 11
_SWEEP_AXIS_WIDTH = 64  # in characters, shared by the tick labels


def plot_model_intervals(model_names: Sequence[str], intervals_by_title: dict[str, list[Interval]]) -> Figure:
    """Plot a panel for each metric, with a row for each model.

    Args:
        model_names: The row labels, best model first.
        intervals_by_title: The interval of each model, by panel title.
    """
    panel_step = 2.55
    left_margin = compute_label_margin(model_names)
    figure, panel_height = _create_row_figure(
        len(model_names), width=left_margin + (panel_step * len(intervals_by_title) - 0.05)
    )
    rows = np.arange(len(model_names))
    for index, (title, intervals) in enumerate(intervals_by_title.items()):
        left = left_margin + panel_step * index
        axes = add_panel(figure, left=left, top=0.3, width=2.2, height=panel_height, title=title)
        means, lows, highs = np.array(intervals).T
        axes.hlines(rows, 0, 1, transform=axes.get_yaxis_transform(), color="#eef0f3", linewidth=0.8)
        axes.axvline(means[0], color=LIGHT_GRAY, linewidth=0.8, zorder=1)
        axes.hlines(rows, lows, highs, color=COLORS[0])
        axes.plot(means, rows, "o", color=COLORS[0], markersize=5)
        axes.locator_params("x", nbins=5)
        if index == 0:
            label_rows(axes, model_names)
        else:
            hide_row_axis(axes, len(model_names))
    return figure


def plot_forest(
    interval_by_label: dict[str, Interval], overall: Interval, metric_title: str, chance_level: float
) -> Figure:
    """Plot a forest plot: a row for each subgroup, and a last row for all samples.

    Args:
        interval_by_label: The interval of each subgroup, by row label.
        overall: The interval on all samples.
        metric_title: The panel title.
        chance_level: The position of the dotted line.
    """
    labels = [*interval_by_label, "Overall"]
    means, lows, highs = np.array([*interval_by_label.values(), overall]).T
    rows = np.arange(len(labels))
    left_margin = compute_label_margin(labels)
    figure, panel_height = _create_row_figure(len(labels), width=left_margin + 4.3)
    axes = add_panel(figure, left=left_margin, top=0.3, width=4, height=panel_height, title=metric_title)
    axes.axvline(chance_level, color=DARK_GRAY, linewidth=0.8, linestyle=":")
    axes.axvline(np.nan_to_num(overall.mean, nan=chance_level), color=LIGHT_GRAY, linewidth=0.8, zorder=1)
    axes.hlines(rows, lows, highs, color=[COLORS[0]] * len(interval_by_label) + [TEXT_COLOR])
    axes.plot(means[:-1], rows[:-1], "s", color=COLORS[0], markersize=5)
    axes.plot(means[-1], rows[-1], "D", color=TEXT_COLOR, markersize=6)
    label_rows(axes, labels)
    return figure


def _create_row_figure(row_count: int, width: float) -> tuple[Figure, float]:
    """Return a figure with space for ``row_count`` rows, and the height of its panels."""
    panel_height = 0.23 * row_count + 0.1
    return Figure(figsize=(width, panel_height + 0.62)), panel_height


def plot_learning_curve(
    training_sizes: Sequence[int], intervals: Sequence[Interval], metric_title: str
) -> Figure:
    """Plot a score against the size of the training set.

    Args:
        training_sizes: The numbers of training samples, in increasing order.
        intervals: The score at each size.
        metric_title: The label of the y axis.
    """
    means, lows, highs = np.array(intervals).T
    figure = Figure(figsize=(4.4, 2.8))
    axes = add_panel(figure, left=0.76, top=0.1, width=3.4, height=2.15)
    axes.vlines(training_sizes, lows, highs, color=COLORS[0], linewidth=1)
    axes.plot(training_sizes, means, "o-", color=COLORS[0])
    axes.set_xlim(0, 1.08 * training_sizes[-1])
    label_axes(axes, "Training samples", metric_title)
    return figure


def plot_sweep(
    points_by_label: dict[str, list[tuple[int, float]]],
    *,
    setting_name: str,
    setting_values: Sequence[str],
    metric_title: str,
    nested_score: float | None,
) -> Figure:
    """Plot a score against the values of one setting.

    Args:
        points_by_label: For each line, its ``(index into setting_values, score)`` points, by legend label.
        setting_name: The label of the x axis.
        setting_values: The tick labels.
        metric_title: The label of the y axis.
        nested_score: The score of the model that is tuned in inner folds, drawn as a horizontal line.
    """
    legend_height = compute_legend_height(len(points_by_label) + 1, column_count=2)
    figure = Figure(figsize=(6.6, 3.2 + legend_height))
    axes = add_panel(figure, left=0.75, top=0.1, width=5.6, height=2.55)
    labels = list(points_by_label)
    handles = []
    for index, points in enumerate(points_by_label.values()):
        value_indices, scores = np.transpose(points)
        handles += axes.plot(value_indices, scores, **get_line_style(index), marker=get_marker(index))
    if nested_score is not None:
        labels.append("Picked by inner folds")
        handles.append(axes.axhline(nested_score, color=DARK_GRAY, linewidth=1))
    y_min, y_max = axes.get_ylim()
    axes.set_ylim(min(y_min, y_max - _MIN_SWEEP_Y_RANGE), y_max)
    ticks = range(0, len(setting_values), len(setting_values) // _MAX_SWEEP_TICKS + 1)
    max_tick_width = _SWEEP_AXIS_WIDTH // len(ticks)
    axes.set_xticks(ticks, [shorten_text(setting_values[tick], max_tick_width) for tick in ticks])
    label_axes(axes, shorten_text(setting_name), metric_title)
    add_legend(axes, handles, labels, column_count=2)
    return figure
