"""The report's calibration plot and decision curves for survival at a horizon."""

from math import isnan

from elmtorch.evaluation.horizon_curves import HorizonPredictions
from elmtorch.evaluation.net_benefit import select_thresholds
from elmtorch.evaluation.records import ModelResults
from elmtorch.report.blocks import TextBlock
from elmtorch.report.figures.base import COLORS, Chart
from elmtorch.report.figures.horizon import plot_calibration_bins, plot_net_benefits
from elmtorch.report.formatting import format_integer
from elmtorch.report.sections.base import OptionalBlocks
from elmtorch.report.tables import ReportColumn, ReportTable

MAX_PLOTTED_MODELS = 3  # the width of the page


def build_horizon_blocks(
    models: list[ModelResults], estimator_name: str, declared_thresholds: list[float]
) -> OptionalBlocks:
    """Build the calibration plot and the decision curves, each with a table of its values.

    Args:
        models: The models, best first. Their outcome has a horizon.
        estimator_name: The name of the estimator of observed risks, for the captions.
        declared_thresholds: The setting ``thresholds``.
    """
    predictions_by_model = {
        model.name: HorizonPredictions.from_model(model) for model in models[: len(COLORS)]
    }
    best_predictions = predictions_by_model[models[0].name]
    horizon_text = f"{best_predictions.horizon:,.12g}"
    if isnan(best_predictions.compute_net_benefit(0, treat_all=True).mean):
        reason = (
            f"The test samples were followed for at most {best_predictions.times.max():,.12g}, so their risk "
            f"at "
            f"{horizon_text} cannot be estimated. Choose an earlier horizon."
        )
        return [TextBlock("warnings", "No calibration at the horizon", [reason])]
    return [
        *_build_calibration_blocks(predictions_by_model, horizon_text, estimator_name),
        *_build_decision_blocks(predictions_by_model, horizon_text, estimator_name, declared_thresholds),
    ]


def _build_calibration_blocks(
    predictions_by_model: dict[str, HorizonPredictions], horizon_text: str, estimator_name: str
) -> OptionalBlocks:
    predictions_by_model = dict(list(predictions_by_model.items())[:MAX_PLOTTED_MODELS])
    bins_by_model = {
        name: predictions.compute_calibration_bins() for name, predictions in predictions_by_model.items()
    }
    risks_by_model = {name: predictions.risks for name, predictions in predictions_by_model.items()}
    curves_by_model = {
        name: predictions.compute_smooth_calibration() for name, predictions in predictions_by_model.items()
    }
    figure = plot_calibration_bins(bins_by_model, curves_by_model, risks_by_model, horizon_text)
    caption = (
        f"Points: the {estimator_name} risk of test samples in groups of equal size, with 95% intervals, "
        "against their mean predicted risk. Line: a loess curve of pseudo-observations, with its pointwise "
        "95% band; it assumes that censoring is unrelated to risk. Below the diagonal, predicted risks are "
        "too "
        "high. Gray: the distribution of predicted risks."
    )
    rows = [(name, *point) for name, bins in bins_by_model.items() for point in bins]
    names, sample_counts, case_counts, expected_risks, observed_risks = zip(*rows, strict=True)
    columns = [
        ReportColumn("Model", names),
        ReportColumn("Samples", sample_counts, format_integer),
        ReportColumn("Events", case_counts, format_integer),
        ReportColumn("Predicted", expected_risks, "{:.1%}".format),
        ReportColumn("Observed", observed_risks, "{:.1%}".format),
    ]
    table_caption = "A dash means that the group's follow-up ended before the horizon."
    return [
        Chart("horizon_calibration", f"Calibration at {horizon_text}", figure, caption),
        ReportTable(
            "horizon_calibration",
            f"Observed risks at {horizon_text}",
            columns,
            table_caption,
            is_collapsed=True,
        ),
    ]


def _build_decision_blocks(
    predictions_by_model: dict[str, HorizonPredictions],
    horizon_text: str,
    estimator_name: str,
    declared_thresholds: list[float],
) -> OptionalBlocks:
    best_name, best_predictions = next(iter(predictions_by_model.items()))
    overall_risk = best_predictions.compute_net_benefit(0, treat_all=True).mean
    thresholds = select_thresholds(overall_risk, declared_thresholds)
    benefits_by_model = {
        name: list(map(predictions.compute_net_benefit, thresholds))
        for name, predictions in predictions_by_model.items()
    }
    treat_all = [best_predictions.compute_net_benefit(threshold, treat_all=True) for threshold in thresholds]
    caption = (
        f"Net benefit of treating the test samples whose predicted risk at {horizon_text} reaches the "
        f"threshold, from their {estimator_name} risk. The band is the pointwise 95% interval of "
        f"{best_name}. "
        "A model helps where its curve is above both black lines."
    )
    if declared_thresholds:
        caption += " Dotted lines mark the declared thresholds."
    columns = [ReportColumn("Threshold", thresholds.tolist(), "{:g}".format)]
    for name, benefits in [*benefits_by_model.items(), ("Treat all", treat_all)]:
        columns.append(ReportColumn(name, benefits, "{:z.3f}".format))
    figure = plot_net_benefits(thresholds, benefits_by_model, treat_all, declared_thresholds)
    table_caption = "A dash means that the follow-up of the treated samples ended before the horizon."
    return [
        Chart("horizon_decision", f"Decision curves at {horizon_text}", figure, caption),
        ReportTable(
            "horizon_decision", f"Net benefit at {horizon_text}", columns, table_caption, is_collapsed=True
        ),
    ]
