"""Partial dependence plots."""

from collections.abc import Sequence
from math import ceil
from pathlib import Path

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from elmtorch.report.figures.base import COLORS, Chart, get_line_style, use_report_style
from elmtorch.report.figures.layout import add_panel, label_axes
from elmtorch.report.formatting import shorten_text
from elmtorch.utils.filesystem import atomic_write

_MAX_PANELS_PER_ROW = 3  # the width of a page
_MAX_CATEGORIES = 12  # more tick labels would overlap


def save_effect_plots(effects: Sequence[pd.DataFrame], path: Path, title: str) -> None:
    """Save a PNG file with a partial dependence panel for each input column, on a shared y axis.

    Args:
        effects: Tables from ``Predictor.effect``: a row for each input value, and a column for each output.
        path: The output file.
        title: The label of the y axis.
    """
    with use_report_style():
        content = Chart("effects", title, _plot_effects(effects, title)).render("png")
    with atomic_write(path) as file:
        file.write(content)


def _plot_effects(effects: Sequence[pd.DataFrame], y_label: str) -> Figure:
    output_names = list(effects[0].columns)[: len(COLORS)]
    has_legend = len(output_names) > 1
    column_count = min(len(effects), _MAX_PANELS_PER_ROW)
    row_count = ceil(len(effects) / _MAX_PANELS_PER_ROW)
    figure = Figure(figsize=(3.3 * column_count, 3 * row_count + (0.3 if has_legend else 0)))
    for index, effect in enumerate(effects):
        row, column = divmod(index, _MAX_PANELS_PER_ROW)
        input_name = str(effect.index.name)
        axes = add_panel(
            figure, left=0.75 + 3.3 * column, top=0.35 + 3 * row, width=2.4, height=2, title=input_name
        )
        _draw_effect(axes, effect, output_names)
        if index > 0:
            axes.sharey(figure.axes[0])
        label_axes(axes, y_label=shorten_text(y_label))
    if has_legend:
        labels = [shorten_text(name) for name in output_names]
        figure.legend(figure.axes[0].lines, labels, loc="lower center", ncols=3)
    return figure


def _draw_effect(axes: Axes, effect: pd.DataFrame, output_names: list[str]) -> None:
    """Draw lines for a continuous input, and points for a categorical or binary one."""
    is_categorical = effect.index.dtype.kind != "f"
    if is_categorical:
        effect = effect.iloc[:_MAX_CATEGORIES]
    x = range(len(effect)) if is_categorical else effect.index
    for index, output_name in enumerate(output_names):
        style = get_line_style(index)
        if is_categorical or len(effect) <= 2:
            style |= {"linestyle": "", "marker": "o"}
        axes.plot(x, effect[output_name], **style)
    if is_categorical:
        labels = [shorten_text(category, max_width=10) for category in effect.index]
        axes.set_xticks(x, labels, rotation=30, ha="right")
        axes.set_xlim(-0.5, len(effect) - 0.5)
