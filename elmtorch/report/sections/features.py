"""The section "Features": the variance that PCA explains, and the results of feature selection."""

import numpy as np

from elmtorch.evaluation.records import ModelResults
from elmtorch.report.figures.base import Chart
from elmtorch.report.figures.features import plot_explained_variance, plot_selection_frequencies
from elmtorch.report.formatting import format_percent
from elmtorch.report.sections.base import OptionalBlocks
from elmtorch.report.tables import ReportColumn, ReportTable

_MAX_PLOTTED_COLUMNS = 25  # the table lists all of them


def build_features_section(models: list[ModelResults]) -> OptionalBlocks:
    """Build the section, which is empty unless a model used PCA or feature selection.

    Args:
        models: The models, best first.
    """
    # One PCA chart suffices: those of other models differ only if they scale their inputs differently.
    pca_model = next((model for model in models if _list_explained_variances(model)), None)
    variance_chart = None if pca_model is None else _create_variance_chart(pca_model)
    return [variance_chart, *_build_selection_blocks(models)]


def _list_explained_variances(model: ModelResults) -> list[np.ndarray]:
    return [fold.explained_variance for fold in model.folds if fold.explained_variance is not None]


def compute_cumulative_variance(model: ModelResults) -> np.ndarray:
    """Return the ``[1 + components]`` variance fraction in the first 0, 1, ... components, over the folds.

    Args:
        model: A model that used PCA.
    """
    fold_variances = _list_explained_variances(model)
    component_count = min(map(len, fold_variances))
    mean_variance = np.mean([variance[:component_count] for variance in fold_variances], axis=0)
    return np.r_[0, mean_variance.cumsum()]


def count_retained_components(cumulative_variance: np.ndarray, retained_fraction: float) -> int:
    """Return the number of components that PCA retains.

    Args:
        cumulative_variance: The result of ``compute_cumulative_variance``.
        retained_fraction: The fraction of the variance to explain.
    """
    return min(int(cumulative_variance.searchsorted(retained_fraction)), len(cumulative_variance) - 1)


def _create_variance_chart(model: ModelResults) -> Chart:
    cumulative_variance = compute_cumulative_variance(model)
    caption = f"Cumulative, averaged over the training folds of {model.name}."
    cutoff = None
    retained_fraction = model.settings.get("pca")
    if retained_fraction:
        retained_count = count_retained_components(cumulative_variance, retained_fraction)
        cutoff = (retained_count, retained_fraction)
        caption += f" About {retained_count} components explain the {retained_fraction:.0%} that is retained."
    return Chart("variance", "PCA variance", plot_explained_variance(cumulative_variance, cutoff), caption)


def _build_selection_blocks(models: list[ModelResults]) -> OptionalBlocks:
    selecting_models = [model for model in models if model.selection_frequencies]
    if not selecting_models:
        return []
    model_names = [model.name for model in selecting_models]
    column_names = list(selecting_models[0].selection_frequencies)
    # The shape is [input columns, models], with the most frequently selected column first.
    frequencies = np.array([list(model.selection_frequencies.values()) for model in selecting_models]).T
    column_order = np.argsort(-frequencies.mean(axis=1), kind="stable")
    frequencies = frequencies[column_order]
    column_names = [column_names[index] for index in column_order]

    table_caption = "The fraction of training folds in which each column was selected."
    table_columns = [ReportColumn("Column", column_names)]
    for model_name, model_frequencies in zip(model_names, frequencies.T, strict=True):
        table_columns.append(ReportColumn(model_name, model_frequencies.tolist(), format_percent))

    figure = plot_selection_frequencies(
        frequencies[:_MAX_PLOTTED_COLUMNS], column_names[:_MAX_PLOTTED_COLUMNS], model_names
    )
    chart_caption = table_caption
    if len(column_names) > _MAX_PLOTTED_COLUMNS:
        chart_caption += f" The top {_MAX_PLOTTED_COLUMNS} of {len(column_names)}."
    return [
        Chart("selection", "Selected features", figure, chart_caption),
        ReportTable(
            "selection", "Selection of every column", table_columns, table_caption, is_collapsed=True
        ),
    ]
