"""The report's content for classification."""

from math import nan
from typing import NamedTuple

import numpy as np

from elmtorch.data.samples import Samples
from elmtorch.evaluation.records import ModelResults
from elmtorch.functional.losses import resolve_loss_name
from elmtorch.report.figures.base import Chart
from elmtorch.report.figures.confusion import MAX_LABELED_CLASSES, plot_confusion_matrices
from elmtorch.report.formatting import format_count, format_integer, format_percent, format_score
from elmtorch.report.sections.base import OptionalBlocks, Sections
from elmtorch.report.sections.decision_curves import build_decision_blocks
from elmtorch.report.sections.largest_errors import (
    create_error_gallery,
    create_error_table,
    select_largest_errors,
)
from elmtorch.report.sections.probability_curves import create_curve_charts, create_network_roc_chart
from elmtorch.report.tables import ReportColumn, ReportTable

_MAX_EXPANDED_CLASSES = 12  # a longer table would push the results off the screen
# Each of these losses is 1 minus a metric.
_METRIC_BY_LOSS = {"error": "accuracy", "balanced_error": "balanced_accuracy", "f1": "f1", "auc": "auc"}


class Misclassifications(NamedTuple):
    """Misclassified samples, the most confident error first.

    Attributes:
        indices: ``[errors]`` sample indices.
        predicted_classes: ``[errors]`` the most frequently predicted class, over the splits.
        true_class_probabilities: ``[errors]`` the mean probability of the true class, over the splits.
    """

    indices: np.ndarray
    predicted_classes: np.ndarray
    true_class_probabilities: np.ndarray


class ClassificationSections(Sections):
    """Class counts, probability curves, confusion matrices and the most confident errors."""

    variance_method = "DeLong's method"
    test_loss_note = "Held-out squared error is that of the final probabilities, so calibration can lower it."

    def get_plotted_metrics(self, samples: Samples) -> list[str]:
        return ["auc", "accuracy", "log_loss"]

    def get_compared_metrics(self, samples: Samples) -> list[str]:
        return ["accuracy", "auc"]

    def describe_task(self, samples: Samples) -> str:
        return f"{len(samples.schema.classes)} classes"

    def summarize_labels(self, samples: Samples) -> str:
        class_sizes = zip(samples.schema.classes, _count_samples_per_class(samples), strict=True)
        return "; ".join(f"{name}, n = {count:,}" for name, count in class_sizes)

    def build_label_blocks(self, samples: Samples) -> OptionalBlocks:
        return [_create_class_table(samples)]

    def build_curve_blocks(self, models: list[ModelResults]) -> OptionalBlocks:
        return [*create_curve_charts(models)]

    def build_threshold_blocks(self, models: list[ModelResults], thresholds: list[float]) -> OptionalBlocks:
        return build_decision_blocks(models, thresholds)

    def build_network_blocks(self, models_by_network: dict[str, list[ModelResults]]) -> OptionalBlocks:
        return [create_network_roc_chart(models_by_network)]

    def build_error_blocks(self, models: list[ModelResults]) -> OptionalBlocks:
        best_model = models[0]
        samples = best_model.samples
        errors = find_misclassifications(best_model)
        error_columns = [
            ReportColumn("True class", _get_class_names(samples, samples.labels[errors.indices])),
            ReportColumn("Predicted class", _get_class_names(samples, errors.predicted_classes)),
            ReportColumn(
                "Probability of the true class", errors.true_class_probabilities.tolist(), format_score
            ),
        ]
        return [
            _create_confusion_chart(models),
            _create_confusion_table(models),
            create_error_table(best_model, errors.indices, error_columns),
        ]

    def build_image_blocks(self, model: ModelResults) -> OptionalBlocks:
        errors = find_misclassifications(model)
        true_names = _get_class_names(model.samples, model.samples.labels[errors.indices])
        predicted_names = _get_class_names(model.samples, errors.predicted_classes)
        captions = [
            [f"True: {true_name}", f"Predicted: {predicted_name}"]
            for true_name, predicted_name in zip(true_names, predicted_names, strict=True)
        ]
        return [create_error_gallery(model, errors.indices, captions)]

    def compute_test_loss(self, model: ModelResults) -> float:
        loss_name = resolve_loss_name(model.settings["fitness"])
        if loss_name in _METRIC_BY_LOSS:
            return 1 - model.scores[_METRIC_BY_LOSS[loss_name]]
        if loss_name not in ("mse", "mae"):
            return model.scores.get(loss_name, nan)
        test_indices, predictions = model.concatenate_predictions()
        one_hot_labels = np.eye(len(model.samples.schema.classes))[model.samples.labels[test_indices]]
        residuals = predictions["probabilities"] - one_hot_labels
        losses = np.square(residuals) if loss_name == "mse" else np.abs(residuals)
        return float(losses.mean())


def find_misclassifications(model: ModelResults) -> Misclassifications:
    """Find the most confident errors, at most one in each group.

    A sample counts as an error if its most frequently predicted class is not its label.

    Args:
        model: A classification model.
    """
    samples = model.samples
    test_indices, predictions = model.concatenate_predictions()
    probabilities = predictions["probabilities"]
    votes = np.zeros((len(samples), probabilities.shape[1]), dtype=int)
    np.add.at(votes, (test_indices, predictions["predicted"]), 1)
    test_counts = votes.sum(axis=1)
    predicted_classes = votes.argmax(axis=1)

    true_class_probabilities = probabilities[np.arange(len(test_indices)), samples.labels[test_indices]]
    probability_sums = np.bincount(test_indices, true_class_probabilities, minlength=len(samples))
    mean_probabilities = probability_sums / test_counts.clip(min=1)

    error_indices = np.flatnonzero((test_counts > 0) & (predicted_classes != samples.labels))
    ranked_indices = error_indices[np.argsort(mean_probabilities[error_indices], kind="stable")]
    indices = select_largest_errors(ranked_indices, samples.groups)
    return Misclassifications(indices, predicted_classes[indices], mean_probabilities[indices])


def _get_class_names(samples: Samples, class_indices: np.ndarray) -> list[str]:
    return [samples.schema.classes[index] for index in class_indices]


def _count_samples_per_class(samples: Samples) -> np.ndarray:
    return np.bincount(samples.labels, minlength=len(samples.schema.classes))


def _create_class_table(samples: Samples) -> ReportTable:
    class_names = samples.schema.classes
    sample_counts = _count_samples_per_class(samples)
    group_counts = [
        len(np.unique(samples.groups[samples.labels == index])) for index in range(len(class_names))
    ]
    columns = [
        ReportColumn("Class", class_names),
        ReportColumn("Samples", sample_counts.tolist(), format_integer),
        ReportColumn("Share", (sample_counts / sample_counts.sum()).tolist(), format_percent),
        ReportColumn("Groups", group_counts, format_integer),
    ]
    return ReportTable(
        "classes",
        "Classes",
        columns,
        "Every split assigns each group to one side.",
        is_collapsed=len(class_names) > _MAX_EXPANDED_CLASSES,
    )


def _create_confusion_chart(models: list[ModelResults]) -> Chart:
    confusion_by_model = {model.name: model.total_state.confusion for model in models}
    figure = plot_confusion_matrices(confusion_by_model, models[0].samples.schema.classes)
    caption = "Each row shows the distribution of predictions for one true class; darker is more frequent."
    panel_count = len(figure.axes)
    if panel_count < len(models):
        caption = f"The {format_count(panel_count, 'best model')}. {caption}"
    return Chart("confusion", "Confusion matrices", figure, caption)


def _create_confusion_table(models: list[ModelResults]) -> ReportTable:
    """Tabulate every model's counts: as a matrix for few classes, else as a list of the non-zero cells."""
    samples = models[0].samples
    class_names = samples.schema.classes
    counts = np.stack([model.total_state.confusion for model in models])  # [models, true, predicted]
    if len(class_names) <= MAX_LABELED_CLASSES:
        model_indices, true_classes = np.indices(counts.shape[:2]).reshape(2, -1)
        count_columns = [
            ReportColumn(f"Predicted {name}", counts[..., index].ravel().tolist(), format_integer)
            for index, name in enumerate(class_names)
        ]
    else:
        model_indices, true_classes, predicted_classes = counts.nonzero()
        count_columns = [
            ReportColumn("Predicted class", _get_class_names(samples, predicted_classes)),
            ReportColumn("Count", counts[counts != 0].tolist(), format_integer),
        ]
    columns = [
        ReportColumn("Model", [models[index].name for index in model_indices]),
        ReportColumn("True class", _get_class_names(samples, true_classes)),
        *count_columns,
    ]
    caption = "Summed over all test folds, so a sample counts once for each time it was tested."
    return ReportTable("confusion", "Confusion counts of every model", columns, caption, is_collapsed=True)
