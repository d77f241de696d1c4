"""The section "Results": the models' scores, and the tests between them."""

from math import nan

from elmtorch.evaluation.operating_points import OPERATING_POINT_METRICS, compute_operating_points
from elmtorch.evaluation.results import Results
from elmtorch.evaluation.statistics import ReferenceComparison, Verdict
from elmtorch.metrics.base import Metric
from elmtorch.outcomes import Outcome
from elmtorch.report.figures.base import Chart
from elmtorch.report.figures.scores import plot_model_intervals
from elmtorch.report.formatting import format_p_value, format_significant
from elmtorch.report.sections import get_outcome_sections
from elmtorch.report.sections.base import OptionalBlocks
from elmtorch.report.sections.component_scores import build_component_blocks
from elmtorch.report.tables import ReportColumn, ReportTable
from elmtorch.report.wording import get_wording


def build_results_section(results: Results, model_names: list[str]) -> OptionalBlocks:
    """Build the section "Results". Scores are by patient if ``results.by_patient`` exists.

    Args:
        results: The results on one data set.
        model_names: The models to report, best first.
    """
    blocks: OptionalBlocks = []
    if results.by_patient is None:
        blocks.append(_create_score_table(results, model_names, "results", "Scores"))
    else:
        blocks.append(_create_score_table(results.by_patient, model_names, "results", "Scores by patient"))
        blocks.append(_create_score_table(results, model_names, "results_by_image", "Scores by image"))
    primary_results = results.by_patient or results
    blocks += build_component_blocks(primary_results, model_names)
    blocks.append(_create_secondary_metrics_table(primary_results, model_names))
    blocks.append(_create_operating_points_table(primary_results, model_names[0]))
    if len(model_names) > 1:
        blocks.append(_create_interval_chart(primary_results, model_names))
        blocks.append(_create_comparison_table(primary_results, model_names))
    blocks.append(create_reference_table(results.reference_comparison, results.primary_metric))
    return blocks


def get_ordered_metrics(outcome: Outcome) -> dict[str, Metric]:
    """Return the metrics of ``outcome`` in table order, which has the primary metric first."""
    primary_name = outcome.primary_metric_name
    return {primary_name: outcome.metrics[primary_name]} | outcome.metrics


def create_interval_columns(
    results: Results, model_names: list[str], metrics: dict[str, Metric]
) -> list[ReportColumn]:
    """Create a column of confidence intervals for each metric.

    Args:
        results: The results on one data set.
        model_names: The model in each row.
        metrics: The metrics, by name.
    """
    columns = []
    for metric_name, metric in metrics.items():
        intervals = [results.interval(model_name, metric_name) for model_name in model_names]
        columns.append(ReportColumn(metric.title, intervals, metric.format))
    return columns


def create_reference_table(comparison: ReferenceComparison | None, metric: Metric) -> ReportTable | None:
    """Tabulate the tests of the reference model against each other model.

    Args:
        comparison: The tests, or None if the study has no reference model. The result is then None.
        metric: The metric that was compared.
    """
    if comparison is None:
        return None
    columns = [
        ReportColumn("Rival", list(comparison.p)),
        ReportColumn(f"Lead in {metric.title}", list(comparison.differences.values()), "{:+z.3f}".format),
        ReportColumn("p", list(comparison.p.values()), format_p_value),
    ]
    caption = f"By {comparison.test}, with Holm's correction over the other models."
    return ReportTable("reference", f"{comparison.reference} against each other model", columns, caption)


def _create_score_table(results: Results, model_names: list[str], table_name: str, title: str) -> ReportTable:
    wording = get_wording(results.outcome)
    if results.development is not None:
        aggregation = (
            f"Fitted on {results.development.description}, and tested once on {results.samples.name}"
        )
    elif results.models[model_names[0]].is_pooled:
        aggregation = f"Pooled within each repeat, as some folds {wording.pooling_reason}"
    elif results.is_resampled:
        aggregation = "Means over test folds"
    else:
        aggregation = "On all test samples"
    columns = [
        ReportColumn("Model", model_names),
        *create_interval_columns(results, model_names, get_ordered_metrics(results.outcome)),
    ]
    caption = f"{aggregation}, with 95% intervals. {wording.describe_metrics()}"
    return ReportTable(table_name, title, columns, caption)


def _create_secondary_metrics_table(results: Results, model_names: list[str]) -> ReportTable | None:
    metrics = results.outcome.secondary_metrics
    if not metrics:
        return None
    columns = [ReportColumn("Model", model_names), *create_interval_columns(results, model_names, metrics)]
    sections = get_outcome_sections(results.outcome)
    caption = f"On pooled test predictions, with 95% intervals. {sections.secondary_metrics_note}"
    return ReportTable("measures", sections.secondary_metrics_title, columns, caption)


def _create_operating_points_table(results: Results, model_name: str) -> ReportTable | None:
    """Tabulate the requested thresholds and prevalence, or return None if the user requested neither."""
    scores_by_threshold = compute_operating_points(results, results.answered(model_name))
    prevalence = results.analysis.prevalence
    if len(scores_by_threshold) < 2 and prevalence is None:
        return None
    columns = [ReportColumn("Threshold", list(scores_by_threshold))]
    for metric_name, metric in OPERATING_POINT_METRICS.items():
        intervals = [scores[metric_name] for scores in scores_by_threshold.values()]
        columns.append(ReportColumn(metric.title, intervals, metric.format))
    caption = f"Thresholds on the probability of {results.positive!r}, with 95% intervals."
    if prevalence is not None:
        caption += f" PPV and NPV are for a prevalence of {prevalence:g}."
    return ReportTable("operating_points", f"Operating points of {model_name}", columns, caption)


def _create_interval_chart(results: Results, model_names: list[str]) -> Chart:
    intervals_by_title = {}
    for metric_name in get_outcome_sections(results.outcome).get_plotted_metrics(results.samples):
        title = _format_panel_title(results.outcome.metrics[metric_name])
        intervals_by_title[title] = [results.interval(model_name, metric_name) for model_name in model_names]
    caption = (
        "Means with 95% intervals. Models share their folds, so two can differ significantly although their "
        "intervals overlap: see the paired tests."
    )
    figure = plot_model_intervals(model_names, intervals_by_title)
    return Chart("intervals", "Scores and their uncertainty", figure, caption)


def _format_panel_title(metric: Metric) -> str:
    if not metric.is_loss:
        return metric.title
    short_title = metric.short_title.replace("\n", " ") or metric.title
    return f"{short_title} (lower is better)"


def _create_comparison_table(results: Results, model_names: list[str]) -> ReportTable:
    """Tabulate the p-values, and each model's improvement and speed-up over the study's first model."""
    models = [results.models[name] for name in model_names]
    baseline = next(iter(results.compared_models.values()))
    columns = [ReportColumn("Model", model_names), *_create_p_value_columns(results.verdict, model_names)]
    for metric_name in get_outcome_sections(results.outcome).get_compared_metrics(results.samples):
        metric = results.outcome.metrics[metric_name]
        baseline_score = baseline.scores[metric_name] or nan
        changes = [model.scores[metric_name] / baseline_score - 1 for model in models]
        improvements = [-change for change in changes] if metric.is_loss else changes
        columns.append(ReportColumn(f"{metric.title} improvement", improvements, "{:+z.1%}".format))

    durations = [sum(model.seconds.values()) for model in models]
    baseline_duration = sum(baseline.seconds.values())
    speed_ups = [baseline_duration / (duration or nan) for duration in durations]
    columns.append(ReportColumn("Seconds a fold", durations, format_significant))
    columns.append(ReportColumn("Speed-up", speed_ups, format_significant))
    caption = (
        f"Improvement and speed-up are relative to {baseline.name}, the first model in the study. "
        f"The p-values compare {results.primary_metric.inline_title}, and are Holm-adjusted."
    )
    return ReportTable("comparison", "Differences and time", columns, caption)


def _create_p_value_columns(verdict: Verdict, model_names: list[str]) -> list[ReportColumn]:
    tests = {"p against chance": verdict.p_chance, f"p against {verdict.leader}": verdict.p_leader}
    columns = []
    for title, p_value_by_model in tests.items():
        if p_value_by_model:
            p_values = [p_value_by_model.get(name) for name in model_names]
            columns.append(ReportColumn(title, p_values, format_p_value))
    return columns
