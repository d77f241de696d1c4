"""The section "Differences": how much better one model is than another, with an interval."""

from elmtorch.evaluation.differences import list_compared_metrics
from elmtorch.evaluation.results import Results
from elmtorch.report.sections.base import OptionalBlocks
from elmtorch.report.tables import ReportColumn, ReportTable

_MAX_EXPANDED_ROWS = 12  # a longer table would push the curves off the screen


def build_differences_section(results: Results) -> OptionalBlocks:
    """Build the section, which is empty for a single model.

    Args:
        results: The results on one data set.
    """
    differences = results.differences
    if not differences:
        return []
    model_names, baseline_names = zip(*differences, strict=True)
    metric = results.primary_metric
    columns = [
        ReportColumn("Model", model_names),
        ReportColumn("Baseline", baseline_names),
        ReportColumn(f"Difference in {metric.title}", list(differences.values()), "{:+z.3f}".format),
    ]
    for name, secondary_metric in list_compared_metrics(results.outcome).items():
        intervals = list(results.secondary_differences[name].values())
        template = "{:+z.3g}" if secondary_metric.has_unit else "{:+z.4f}"
        columns.append(ReportColumn(f"Difference in {secondary_metric.title}", intervals, template.format))
    caption = (
        "The model's score minus the baseline's, on the same test samples. For an error or a Brier score, a "
        "negative difference favors the model. Each 95% interval is for one pair and one metric: unlike the "
        "verdict, it is not corrected for their number."
    )
    is_collapsed = len(differences) > _MAX_EXPANDED_ROWS
    return [ReportTable("differences", "Paired differences", columns, caption, is_collapsed)]
