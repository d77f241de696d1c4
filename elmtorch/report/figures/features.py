"""Explained variance of PCA, and selection frequencies of input columns."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from elmtorch.report.figures.base import COLORS, DARK_GRAY
from elmtorch.report.figures.layout import (
    add_panel,
    compute_label_margin,
    draw_fraction_matrix,
    label_axes,
    label_rows,
)
from elmtorch.report.formatting import shorten_text


def plot_explained_variance(cumulative_variance: np.ndarray, cutoff: tuple[int, float] | None) -> Figure:
    """Plot the cumulative explained variance against the number of principal components.

    Args:
        cumulative_variance: ``[components + 1]`` fractions of the variance, starting at 0.
        cutoff: The component count and the fraction to mark with dashed lines, if any.
    """
    figure = Figure(figsize=(4.2, 2.8))
    axes = add_panel(figure, left=0.72, top=0.1, width=3.3, height=2.15)
    axes.plot(cumulative_variance, color=COLORS[0])
    axes.set(xlim=(0, len(cumulative_variance) - 1), ylim=(0, 1.02))
    axes.locator_params("x", integer=True)
    label_axes(axes, "Principal components", "Fraction of the variance")
    if cutoff is not None:
        x, y = cutoff
        axes.plot([0, x, x], [y, y, 0], "--", color=DARK_GRAY, linewidth=0.8)
    return figure


def plot_selection_frequencies(
    frequencies: np.ndarray, column_names: Sequence[str], model_names: Sequence[str]
) -> Figure:
    """Plot how often each model selected each input column.

    Args:
        frequencies: ``[input columns, models]`` fractions of the training folds.
        column_names: The name of each input column.
        model_names: The name of each model.
    """
    left_margin = compute_label_margin(column_names)
    label_extent = 0.7 * compute_label_margin(model_names)  # at 45 degrees, both upward and to the right
    width = 0.55 * len(model_names)
    height = 0.22 * len(column_names)
    figure = Figure(figsize=(left_margin + width + label_extent, label_extent + height + 0.1))
    axes = add_panel(figure, left=left_margin, top=label_extent, width=width, height=height)
    draw_fraction_matrix(axes, frequencies)
    label_rows(axes, column_names)
    for index, model_name in enumerate(model_names):
        axes.text(index, -0.75, shorten_text(model_name), rotation=45, rotation_mode="anchor")
    return figure
