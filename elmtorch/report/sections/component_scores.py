"""The AUC of each label of a multi-label outcome, or of each threshold of an ordinal one."""

from elmtorch.evaluation.results import Results
from elmtorch.report.figures.base import Chart
from elmtorch.report.figures.scores import plot_forest
from elmtorch.report.formatting import format_score
from elmtorch.report.sections.base import OptionalBlocks
from elmtorch.report.tables import ReportColumn, ReportTable

_MAX_EXPANDED_ROWS = 20  # a longer table would push the other results off the screen
_MAX_EXPANDED_MODELS = 6  # the width of the page


def build_component_blocks(results: Results, model_names: list[str]) -> OptionalBlocks:
    """Build a forest plot of the best model's ``component_metrics``, and a table of every model's.

    Args:
        results: The results on one data set.
        model_names: The models to report, best first.
    """
    outcome = results.outcome
    metrics = outcome.component_metrics
    if not metrics:
        return []
    row_titles = [metric.short_title for metric in metrics.values()]
    intervals = {model: [results.interval(model, name) for name in metrics] for model in model_names}
    best_name = model_names[0]
    overall = results.interval(best_name, outcome.primary_metric_name)
    figure = plot_forest(
        dict(zip(row_titles, intervals[best_name], strict=True)), overall, "AUC", outcome.chance_level
    )
    columns = [
        ReportColumn(outcome.component_name.capitalize(), row_titles),
        *(ReportColumn(name, intervals[name], format_score) for name in model_names),
    ]
    caption = "With 95% intervals, which are not adjusted for the number of rows."
    overall_note = f"The last row is the {results.primary_metric.inline_title} of the table of scores."
    title = f"AUC for each {outcome.component_name}"
    is_collapsed = len(metrics) > _MAX_EXPANDED_ROWS or len(model_names) > _MAX_EXPANDED_MODELS
    return [
        Chart("auc_components", f"{title}, for {best_name}", figure, f"{caption} {overall_note}"),
        ReportTable("auc_components", title, columns, caption, is_collapsed=is_collapsed),
    ]
