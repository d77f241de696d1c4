"""The section "Curves" for classification: ROC, calibration and decision curves of test predictions."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from sklearn.calibration import calibration_curve
from sklearn.metrics import roc_curve

from elmtorch.data.samples import Samples
from elmtorch.evaluation.net_benefit import estimate_net_benefit, select_thresholds
from elmtorch.evaluation.records import ModelResults
from elmtorch.evaluation.smooth_calibration import SPAN, fit_smooth_calibration
from elmtorch.metrics.multilabel import UNKNOWN
from elmtorch.outcomes import Classes
from elmtorch.report.figures.base import COLORS, Chart
from elmtorch.report.figures.probability_curves import (
    CalibrationSeries,
    Curve,
    plot_calibration_curves,
    plot_decision_curves,
    plot_roc_curves,
    plot_roc_panels,
)
from elmtorch.report.formatting import format_score

_FALSE_POSITIVE_RATES = np.linspace(0, 1, 201) ** 2  # densest near 0, where a good model's curve bends
_MAX_PLOTTED_CLASSES = 30  # more curves cannot be distinguished
# Calibration bins need enough samples for a stable fraction, and a curve needs enough bins for a shape.
_SAMPLES_PER_BIN = 25
_MIN_BIN_COUNT = 3
_MAX_BIN_COUNT = 10


class BinaryPredictions(NamedTuple):
    """One class against the rest.

    Attributes:
        is_positive: ``[samples]`` whether each sample belongs to the class.
        probabilities: ``[samples]`` predicted probabilities of the class.
    """

    is_positive: np.ndarray
    probabilities: np.ndarray


class ClassPredictions(NamedTuple):
    """The test predictions for one curve.

    Attributes:
        folds: The predictions of each split.
        sample_indices: ``[rows]`` the sample of each row of the concatenated folds.
    """

    folds: list[BinaryPredictions]
    sample_indices: np.ndarray


def create_curve_charts(models: list[ModelResults]) -> list[Chart]:
    """Create the charts: with a curve for each model if there are two classes, else for each class.

    The decision curves of two classes come from ``build_decision_blocks``.

    Args:
        models: The models, best first. Curves by class are those of the best model.
    """
    samples = models[0].samples
    outcome = samples.outcome
    assert isinstance(outcome, Classes)
    test_indices = np.concatenate([split.test for split in models[0].splits])
    if outcome.positive is not None:
        predictions_by_name = {
            model.name: ClassPredictions(_binarize_folds(model, outcome.positive), test_indices)
            for model in models
        }
        caveat = " (a guess)" if outcome.positive_is_guess else ""
        subject = f"Positive class: {outcome.positive_name}{caveat}."
        return _create_charts(predictions_by_name, subject, samples, has_shared_labels=True)

    class_indices = _list_plotted_classes(samples)
    predictions_by_name = {
        outcome.classes[index]: ClassPredictions(_binarize_folds(models[0], index), test_indices)
        for index in class_indices
    }
    subject = f"{models[0].name}: each class against the rest."
    charts = _create_charts(predictions_by_name, subject, samples, has_shared_labels=False)
    if len(models) > 1:
        charts.append(_create_macro_roc_chart(models, class_indices))
    return charts


def create_indicator_charts(model: ModelResults, indicators: np.ndarray, prediction_name: str) -> list[Chart]:
    """Create the charts, with a curve for each label or threshold in the outcome's ``component_metrics``.

    Args:
        model: The best model.
        indicators: ``[samples, components]`` of 1, 0 or ``UNKNOWN``.
        prediction_name: The prediction that holds the probabilities of those indicators.
    """
    outcome = model.samples.outcome
    names = [metric.short_title for metric in outcome.component_metrics.values()]
    most_frequent = np.argsort(-(indicators == 1).sum(axis=0), kind="stable")[:_MAX_PLOTTED_CLASSES]
    test_indices = np.concatenate([split.test for split in model.splits])
    predictions_by_name = {}
    for index in np.sort(most_frequent):
        folds = []
        for split, fold in zip(model.splits, model.folds, strict=True):
            column = indicators[split.test, index]
            is_known = column != UNKNOWN
            folds.append(
                BinaryPredictions(column[is_known] == 1, fold.predictions[prediction_name][is_known, index])
            )
        if any(fold.is_positive.any() for fold in folds):
            known_indices = test_indices[indicators[test_indices, index] != UNKNOWN]
            predictions_by_name[names[index]] = ClassPredictions(folds, known_indices)
    if not predictions_by_name:
        return []
    subject = f"{model.name}: each {outcome.component_name}."
    return _create_charts(predictions_by_name, subject, model.samples, has_shared_labels=False)


def create_network_roc_chart(models_by_network: dict[str, list[ModelResults]]) -> Chart:
    """Create a chart with a ROC panel for each network.

    Args:
        models_by_network: The models of each network, by panel title.
    """
    curves_by_title: dict[str, dict[str, Curve]] = {}
    for title, models in models_by_network.items():
        curves = curves_by_title.setdefault(title, {})
        for model in models:
            label = f"{model.name} (AUC {format_score(model.scores['auc'])})"
            curves[label] = _compute_macro_roc_curve(model, _list_plotted_classes(model.samples))
    caption = (
        "The mean of the test folds' curves and, with over two classes, of each class against the rest. "
        "The diagonal is chance."
    )
    return Chart("roc_networks", "ROC curves by network", plot_roc_panels(curves_by_title), caption)


def compute_mean_roc_curve(folds: Sequence[BinaryPredictions]) -> Curve:
    """Average the folds' ROC curves vertically. Pooling would compare probabilities from different fits.

    Args:
        folds: The test predictions of each fold. A fold without both labels is skipped.
    """
    true_positive_rates = []
    for fold in folds:
        if fold.is_positive.any() and not fold.is_positive.all():
            x, y, _ = roc_curve(fold.is_positive, fold.probabilities, drop_intermediate=False)
            true_positive_rates.append(np.interp(_FALSE_POSITIVE_RATES, x, y))
    if not true_positive_rates:
        return Curve(np.empty(0), np.empty(0))
    return Curve(np.r_[0, _FALSE_POSITIVE_RATES], np.r_[0, np.mean(true_positive_rates, axis=0)])


def compute_calibration_curve(predictions: BinaryPredictions, bin_count: int) -> Curve:
    """Return the mean probability and the fraction of positives in quantile bins.

    Args:
        predictions: The pooled test predictions.
        bin_count: The number of bins. Empty bins are omitted.
    """
    probabilities = predictions.probabilities.clip(0, 1)  # scikit-learn rejects a rounding error above 1
    positive_fractions, mean_probabilities = calibration_curve(
        predictions.is_positive, probabilities, pos_label=True, n_bins=bin_count, strategy="quantile"
    )
    return Curve(mean_probabilities, positive_fractions)


def _choose_bin_count(samples: Samples) -> int:
    return int(np.clip(len(samples) // _SAMPLES_PER_BIN, _MIN_BIN_COUNT, _MAX_BIN_COUNT))


def _list_plotted_classes(samples: Samples) -> list[int]:
    """Return the index of the positive class if there is one, else those of the largest classes."""
    if samples.schema.positive is not None:
        return [samples.schema.positive]
    classes_by_size = np.argsort(-np.bincount(samples.labels), kind="stable")
    return classes_by_size[:_MAX_PLOTTED_CLASSES].tolist()


def _compute_macro_roc_curve(model: ModelResults, class_indices: list[int]) -> Curve:
    folds = [fold for class_index in class_indices for fold in _binarize_folds(model, class_index)]
    return compute_mean_roc_curve(folds)


def _binarize_folds(model: ModelResults, class_index: int) -> list[BinaryPredictions]:
    folds = []
    for split, fold in zip(model.splits, model.folds, strict=True):
        is_positive = model.samples.labels[split.test] == class_index
        folds.append(BinaryPredictions(is_positive, fold.predictions["probabilities"][:, class_index]))
    return folds


def _concatenate_folds(folds: list[BinaryPredictions]) -> BinaryPredictions:
    return BinaryPredictions(
        np.concatenate([fold.is_positive for fold in folds]),
        np.concatenate([fold.probabilities for fold in folds]),
    )


def _create_charts(
    predictions_by_name: dict[str, ClassPredictions], subject: str, samples: Samples, has_shared_labels: bool
) -> list[Chart]:
    """Create the charts, with a curve for each name. Each caption starts with ``subject``."""
    roc_curves = {name: compute_mean_roc_curve(folds) for name, (folds, _) in predictions_by_name.items()}
    charts = [
        Chart(
            "roc", "ROC curves", plot_roc_curves(roc_curves), f"{subject} The mean of the test folds' curves."
        ),
        _create_calibration_chart(predictions_by_name, subject, samples, has_shared_labels),
    ]
    if not has_shared_labels:
        charts.append(_create_class_decision_chart(predictions_by_name, subject, samples))
    return charts


def _create_calibration_chart(
    predictions_by_name: dict[str, ClassPredictions], subject: str, samples: Samples, has_shared_labels: bool
) -> Chart:
    series_by_name = {}
    for name, (folds, sample_indices) in list(predictions_by_name.items())[: len(COLORS)]:
        tested_indices, first_rows = np.unique(sample_indices, return_index=True)
        is_positive, risks = (values[first_rows] for values in _concatenate_folds(folds))
        series_by_name[name] = CalibrationSeries(
            smooth=fit_smooth_calibration(risks.astype(float), is_positive, samples.groups[tested_indices]),
            bins=compute_calibration_curve(BinaryPredictions(is_positive, risks), _choose_bin_count(samples)),
            risks=risks,
            is_positive=is_positive,
        )
    detailed_names = list(series_by_name)[:1] if has_shared_labels else list(series_by_name)
    details = "For " + detailed_names[0] if has_shared_labels else "Also"
    caption = (
        f"{subject} Loess curves (span {SPAN}) of each sample's first test prediction; below the diagonal, "
        f"risk is overestimated. {details}: a pointwise 95% band, groups of equal size, and histograms of "
        f"the "
        "risks of positive (up) and negative (down) samples, each scaled to its peak."
    )
    if len(predictions_by_name) > len(series_by_name):
        caption += f" The first {len(series_by_name)} curves are drawn."
    return Chart(
        "calibration", "Calibration", plot_calibration_curves(series_by_name, detailed_names), caption
    )


def _create_class_decision_chart(
    predictions_by_name: dict[str, ClassPredictions], subject: str, samples: Samples
) -> Chart:
    pooled_by_name = {name: _concatenate_folds(folds) for name, (folds, _) in predictions_by_name.items()}
    max_prevalence = max(float(pooled.is_positive.mean()) for pooled in pooled_by_name.values())
    thresholds = select_thresholds(max_prevalence)
    curves = {}
    for name, pooled in pooled_by_name.items():
        groups = samples.groups[predictions_by_name[name].sample_indices]
        curves[name] = Curve(thresholds, estimate_net_benefit(*pooled, groups, thresholds)[:, 0])
    caption = (
        f"{subject} The net benefit of treating at or above each threshold, at this data set's prevalence."
    )
    return Chart("decision", "Decision curves", plot_decision_curves(curves, max_prevalence), caption)


def _create_macro_roc_chart(models: list[ModelResults], class_indices: list[int]) -> Chart:
    curves = {model.name: _compute_macro_roc_curve(model, class_indices) for model in models}
    caption = "Each class against the rest, averaged over the classes. The mean of the test folds' curves."
    return Chart("roc_models", "ROC curves of the models", plot_roc_curves(curves), caption)
