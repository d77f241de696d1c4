"""The report's content for multi-label classification."""

import numpy as np

from elmtorch.data.samples import Samples
from elmtorch.evaluation.records import ModelResults
from elmtorch.metrics.multilabel import UNKNOWN
from elmtorch.report.formatting import format_integer, format_percent, format_score
from elmtorch.report.sections.base import OptionalBlocks, Sections
from elmtorch.report.sections.largest_errors import (
    create_error_gallery,
    create_error_table,
    select_largest_errors,
)
from elmtorch.report.sections.probability_curves import create_indicator_charts
from elmtorch.report.tables import ReportColumn, ReportTable

_MAX_EXPANDED_LABELS = 20  # a longer table would push the results off the screen


class MultilabelSections(Sections):
    """Label counts, curves and counts of errors for each label, and the most confident errors."""

    variance_method = "DeLong's method"
    methods_text = (
        "Each label had its own output and its own logistic calibration, and was predicted at a probability "
        "of one half or more. Scores are unweighted means over the labels. The scikit-learn models were "
        "fitted "
        "once for each label. Folds were stratified by each sample's rarest label."
    )
    test_loss_note = "Errors are of the indicators, scaled to a range of 2."

    def get_plotted_metrics(self, samples: Samples) -> list[str]:
        return ["auc", "f1", "log_loss"]

    def describe_task(self, samples: Samples) -> str:
        return f"{len(samples.schema.classes)} labels"

    def summarize_labels(self, samples: Samples) -> str:
        label_sizes = zip(samples.schema.classes, (samples.labels == 1).sum(axis=0), strict=True)
        return "any number of the labels " + "; ".join(
            f"{name}, n = {count:,}" for name, count in label_sizes
        )

    def build_label_blocks(self, samples: Samples) -> OptionalBlocks:
        return [_create_label_table(samples)]

    def build_curve_blocks(self, models: list[ModelResults]) -> OptionalBlocks:
        return [*create_indicator_charts(models[0], models[0].samples.labels, "probabilities")]

    def build_error_blocks(self, models: list[ModelResults]) -> OptionalBlocks:
        best_model = models[0]
        indices, true_names, predicted_names = _find_largest_errors(best_model)
        columns = [ReportColumn("True labels", true_names), ReportColumn("Predicted labels", predicted_names)]
        return [_create_decision_table(best_model), create_error_table(best_model, indices, columns)]

    def build_image_blocks(self, model: ModelResults) -> OptionalBlocks:
        indices, true_names, predicted_names = _find_largest_errors(model)
        captions = [
            [f"True: {true_name}", f"Predicted: {predicted_name}"]
            for true_name, predicted_name in zip(true_names, predicted_names, strict=True)
        ]
        return [create_error_gallery(model, indices, captions)]

    def compute_test_loss(self, model: ModelResults) -> float:
        test_indices, predictions = model.concatenate_predictions()
        labels = model.samples.labels[test_indices]
        return float(np.square(2 * (predictions["probabilities"] - labels))[labels != UNKNOWN].mean())


def _create_label_table(samples: Samples) -> ReportTable:
    is_present = samples.labels == 1
    positive_counts = is_present.sum(axis=0)
    unknown_counts = (samples.labels == UNKNOWN).sum(axis=0)
    is_combined = is_present & (is_present.sum(axis=1, keepdims=True) > 1)
    group_counts = [len(np.unique(samples.groups[column])) for column in is_present.T]
    shares = positive_counts / (len(samples) - unknown_counts).clip(min=1)
    columns = [
        ReportColumn("Label", samples.schema.classes),
        ReportColumn("Samples", positive_counts.tolist(), format_integer),
        ReportColumn("Share", shares.tolist(), format_percent),
        ReportColumn("With another label", is_combined.sum(axis=0).tolist(), format_integer),
        ReportColumn("Groups", group_counts, format_integer),
    ]
    if unknown_counts.any():
        columns.append(ReportColumn("Unknown", unknown_counts.tolist(), format_integer))
    caption = f"{np.count_nonzero(~is_present.any(axis=1)):,} of {len(samples):,} samples have no label."
    is_collapsed = len(positive_counts) > _MAX_EXPANDED_LABELS
    return ReportTable("labels", "Labels", columns, caption, is_collapsed=is_collapsed)


def _create_decision_table(model: ModelResults) -> ReportTable:
    state = model.total_state
    scores = state.compute_label_scores()
    count_titles = ["True negatives", "False positives", "False negatives", "True positives"]
    columns = [ReportColumn("Label", model.samples.schema.classes)]
    for name in ("sensitivity", "specificity", "f1"):
        columns.append(
            ReportColumn(model.samples.outcome.metrics[name].title, scores[name].tolist(), format_score)
        )
    for title, counts in zip(count_titles, state.confusions.reshape(-1, 4).T, strict=True):
        columns.append(ReportColumn(title, counts.tolist(), format_integer))
    caption = (
        "At a probability of one half, which a rare label seldom reaches. Summed over all tests, so a sample "
        "counts once for each time it was tested."
    )
    return ReportTable("confusion", f"Decisions of {model.name} for each label", columns, caption)


def _find_largest_errors(model: ModelResults) -> tuple[np.ndarray, list[str], list[str]]:
    """Return the wrongly predicted samples with the largest log loss, and their true and predicted labels."""
    samples = model.samples
    outcome = samples.outcome
    test_indices, predictions = model.concatenate_predictions()
    tested_indices, inverse_indices = np.unique(test_indices, return_inverse=True)
    mean_predictions = outcome.average_by_patient(predictions, inverse_indices, np.nan)
    labels = samples.labels[tested_indices]
    is_wrong = ((mean_predictions["predicted"] != labels) & (labels != UNKNOWN)).any(axis=1)
    ranking = np.argsort(-outcome.losses(labels, mean_predictions), kind="stable")
    indices = select_largest_errors(tested_indices[ranking[is_wrong[ranking]]], samples.groups)
    rows = tested_indices.searchsorted(indices)
    true_names = outcome.tabulate_labels(labels[rows])["label"]
    predicted_names = outcome.tabulate_labels(mean_predictions["predicted"][rows])["label"]
    return indices, true_names.tolist(), predicted_names.tolist()
