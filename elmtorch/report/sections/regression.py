"""The report's content for regression."""

import numpy as np

from elmtorch.data.samples import Samples
from elmtorch.evaluation.records import ModelResults
from elmtorch.metrics.base import format_number
from elmtorch.outcomes.regression import INTERVAL_COVERAGE
from elmtorch.report.figures.base import Chart
from elmtorch.report.figures.regression import plot_observed_values, plot_residuals
from elmtorch.report.formatting import format_count
from elmtorch.report.sections.base import OptionalBlocks, Sections
from elmtorch.report.sections.largest_errors import (
    create_error_gallery,
    create_error_table,
    select_largest_errors,
)
from elmtorch.report.tables import ReportColumn, ReportTable

_MAX_PLOTTED_MODELS = 3  # the width of the page
_MAX_PLOTTED_SAMPLES = 1000  # more points overlap, and increase the size of the page
_QUANTILE_BY_TITLE = {
    "Least": 0,
    "Lower quartile": 0.25,
    "Median": 0.5,
    "Upper quartile": 0.75,
    "Greatest": 1,
}


class RegressionSections(Sections):
    """The label distribution, scatter plots of predictions and residuals, and the largest errors."""

    methods_text = (
        f"Each {INTERVAL_COVERAGE:.0%} prediction interval came from the quantiles of held-out residuals "
        "within the training set."
    )
    test_loss_note = "Errors are of the standardized label."

    def get_compared_metrics(self, samples: Samples) -> list[str]:
        return ["rmse", "mae"]

    def summarize_labels(self, samples: Samples) -> str:
        labels = samples.labels
        return f"label mean {format_number(labels.mean())}, SD {format_number(labels.std(ddof=1))}"

    def build_label_blocks(self, samples: Samples) -> OptionalBlocks:
        labels = samples.labels
        statistics = {title: np.quantile(labels, quantile) for title, quantile in _QUANTILE_BY_TITLE.items()}
        statistics["Mean"] = labels.mean()
        statistics["SD"] = labels.std(ddof=1)
        columns = [ReportColumn(title, [float(value)], format_number) for title, value in statistics.items()]
        return [ReportTable("label", "Label distribution", columns, "Over all samples.")]

    def build_curve_blocks(self, models: list[ModelResults]) -> OptionalBlocks:
        points_by_model = {model.name: _sample_points(model) for model in models[:_MAX_PLOTTED_MODELS]}
        subject = _describe_plotted_points(models)
        return [
            Chart(
                "observed",
                "Predicted and observed",
                plot_observed_values(points_by_model),
                f"{subject} On the line, the two are equal.",
            ),
            Chart(
                "residuals",
                "Residuals",
                plot_residuals(points_by_model),
                f"{subject} If the variance of the residuals changes with the prediction, the prediction "
                "interval is too wide for some samples and too narrow for others.",
            ),
        ]

    def build_error_blocks(self, models: list[ModelResults]) -> OptionalBlocks:
        best_model = models[0]
        indices, predicted = _find_largest_errors(best_model)
        columns = [
            ReportColumn("Observed", best_model.samples.labels[indices].tolist(), format_number),
            ReportColumn("Predicted", predicted.tolist(), format_number),
        ]
        return [create_error_table(best_model, indices, columns)]

    def build_image_blocks(self, model: ModelResults) -> OptionalBlocks:
        indices, predicted = _find_largest_errors(model)
        captions = [
            [f"Observed: {format_number(label)}", f"Predicted: {format_number(prediction)}"]
            for label, prediction in zip(model.samples.labels[indices], predicted, strict=True)
        ]
        return [create_error_gallery(model, indices, captions)]

    def compute_test_loss(self, model: ModelResults) -> float:
        labels = model.samples.labels
        if model.settings["fitness"] == "mae":
            return float(model.scores["mae"] / labels.std())
        return float(np.mean(model.fold_scores["rmse"] ** 2) / labels.var())


def _find_largest_errors(model: ModelResults) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the samples with the largest absolute errors, and their mean predictions."""
    test_indices, predictions = model.concatenate_predictions()
    unique_indices, inverse_indices = np.unique(test_indices, return_inverse=True)
    mean_predictions = np.bincount(inverse_indices, predictions["predicted"]) / np.bincount(inverse_indices)
    absolute_errors = np.abs(mean_predictions - model.samples.labels[unique_indices])
    ranked_indices = unique_indices[np.argsort(-absolute_errors, kind="stable")]
    indices = select_largest_errors(ranked_indices, model.samples.groups)
    return indices, mean_predictions[unique_indices.searchsorted(indices)]


def _sample_points(model: ModelResults) -> tuple[np.ndarray, np.ndarray]:
    """Return the predicted and observed values to plot, each from the first split that tested its sample."""
    test_indices, predictions = model.concatenate_predictions()
    _, first_occurrences = np.unique(test_indices, return_index=True)
    plotted_rows = np.random.default_rng(0).permutation(first_occurrences)[:_MAX_PLOTTED_SAMPLES]
    return predictions["predicted"][plotted_rows], model.samples.labels[test_indices[plotted_rows]]


def _describe_plotted_points(models: list[ModelResults]) -> str:
    test_indices, _ = models[0].concatenate_predictions()
    if len(np.unique(test_indices)) > _MAX_PLOTTED_SAMPLES:
        sample_phrase = f"{_MAX_PLOTTED_SAMPLES:,} samples drawn at random"
    else:
        sample_phrase = "Each sample"
    description = f"{sample_phrase}, from the first split that tested it."
    if len(models) > _MAX_PLOTTED_MODELS:
        return f"The {format_count(_MAX_PLOTTED_MODELS, 'best model')}. {description}"
    return description
