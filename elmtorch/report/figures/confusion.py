"""Confusion matrices."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from elmtorch.report.figures.layout import (
    CHARACTER_WIDTH,
    add_panel,
    compute_label_margin,
    draw_fraction_matrix,
    label_rows,
)
from elmtorch.report.formatting import measure_text_width, shorten_text

MAX_LABELED_CLASSES = 12  # with more, the class names and percentages do not fit in a matrix
_MAX_MATRICES = 4
_MAX_CLASS_NAME_WIDTH = 22  # in characters; longer names would leave no space for the matrices
_PAGE_WIDTH = 10.8  # in inches, as set by report.css


def plot_confusion_matrices(confusion_by_model: dict[str, np.ndarray], class_names: Sequence[str]) -> Figure:
    """Plot row-normalized confusion matrices, one panel for each of the first models that fit on the page.

    Args:
        confusion_by_model: Each model's ``[true classes, predicted classes]`` counts, best model first.
        class_names: The name of each class.
    """
    labels = [shorten_text(name, _MAX_CLASS_NAME_WIDTH) for name in class_names]
    is_labeled = len(labels) <= MAX_LABELED_CLASSES
    label_margin = compute_label_margin(labels) if is_labeled else 0
    matrix_size = min(max(1.6, 0.44 * len(labels)), 5.3)
    max_label_width = max(map(measure_text_width, labels)) * CHARACTER_WIDTH
    has_rotated_labels = is_labeled and max_label_width >= matrix_size / len(labels)
    left_margin = label_margin + 0.45
    bottom_margin = 0.7 * label_margin if has_rotated_labels else 0.3
    panel_step = matrix_size + 0.45
    max_panel_count = max(1, min(_MAX_MATRICES, int((_PAGE_WIDTH - left_margin) / panel_step)))
    model_names = list(confusion_by_model)[:max_panel_count]

    figure_width = left_margin + panel_step * len(model_names)
    figure = Figure(figsize=(figure_width, 0.35 + matrix_size + bottom_margin + 0.3))
    for index, model_name in enumerate(model_names):
        left = left_margin + index * panel_step
        axes = add_panel(figure, left=left, top=0.35, width=matrix_size, height=matrix_size, title=model_name)
        counts = confusion_by_model[model_name]
        draw_fraction_matrix(axes, counts / counts.sum(axis=1, keepdims=True).clip(min=1), is_labeled)
        x_label_y = -(bottom_margin + 0.12) / matrix_size
        axes.text(0.5, x_label_y, "Predicted class", ha="center", transform=axes.transAxes)
        if is_labeled:
            _label_columns(axes, labels, has_rotated_labels)
        if index == 0:
            y_label_x = (0.2 - left_margin) / matrix_size
            axes.text(y_label_x, 0.5, "True class", rotation=90, va="center", transform=axes.transAxes)
            if is_labeled:
                label_rows(axes, labels)
    return figure


def _label_columns(axes: Axes, labels: Sequence[str], is_rotated: bool) -> None:
    alignment = {"ha": "right", "rotation": 45, "rotation_mode": "anchor"} if is_rotated else {"ha": "center"}
    for column, label in enumerate(labels):
        axes.text(column, -0.03, label, alignment, va="top", transform=axes.get_xaxis_transform())
