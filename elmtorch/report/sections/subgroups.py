"""The sections "Sites" and "Subgroups": one model's scores on subsets of the test samples."""

from elmtorch.evaluation.results import Results
from elmtorch.evaluation.subgroups import SubgroupScores, compute_site_scores, compute_subgroup_scores
from elmtorch.report.figures.base import Chart
from elmtorch.report.figures.scores import plot_forest
from elmtorch.report.formatting import format_integer
from elmtorch.report.sections.base import OptionalBlocks
from elmtorch.report.sections.scores import get_ordered_metrics
from elmtorch.report.tables import ReportColumn, ReportTable

_MAX_FOREST_PLOT_ROWS = 40  # more do not fit on a printed page
_MAX_EVENT_COLUMNS = 6  # more would push the scores off the screen


def build_sites_section(results: Results, model_name: str) -> OptionalBlocks:
    """Build the section "Sites", which is empty unless the data was split by site.

    Args:
        results: The results on one data set.
        model_name: The model to report.
    """
    note = (
        "Each site was tested by a model trained on the other sites. The overall interval is for these "
        "sites; the variation between them indicates what to expect at a new site."
    )
    return _build_blocks(results, model_name, compute_site_scores(results, model_name), "Site", note)


def build_subgroups_section(results: Results, model_name: str) -> OptionalBlocks:
    """Build the section "Subgroups", which is empty unless subgroups were requested.

    Args:
        results: The results on one data set.
        model_name: The model to report.
    """
    note = "The same test predictions, by subgroup. Among many subgroups, some differ by chance."
    return _build_blocks(results, model_name, compute_subgroup_scores(results, model_name), "Subgroup", note)


def _build_blocks(
    results: Results, model_name: str, subgroups: dict[str, SubgroupScores], header: str, note: str
) -> OptionalBlocks:
    """Build a forest plot and a table, whose files are named after the plural of ``header``."""
    if not subgroups:
        return []
    file_stem = f"{header.lower()}s"
    columns = [
        ReportColumn(header, list(subgroups)),
        ReportColumn("Samples", [subgroup.sample_count for subgroup in subgroups.values()], format_integer),
    ]
    event_titles = list(next(iter(subgroups.values())).event_counts)
    for title in event_titles[:_MAX_EVENT_COLUMNS]:
        counts = [subgroup.event_counts[title] for subgroup in subgroups.values()]
        columns.append(ReportColumn(title, counts, format_integer))
    if results.positive is not None:
        note += f" An event is a sample of {results.positive!r}."
    if len(event_titles) > _MAX_EVENT_COLUMNS:
        note += (
            f" The first {_MAX_EVENT_COLUMNS} classes or labels are counted here, and all in results.json."
        )
    for metric_name, metric in get_ordered_metrics(results.outcome).items():
        intervals = [subgroup.scores[metric_name] for subgroup in subgroups.values()]
        columns.append(ReportColumn(metric.title, intervals, metric.format))
    table = ReportTable(
        file_stem, f"{model_name} by {header.lower()}", columns, f"With 95% intervals. {note}"
    )
    if len(subgroups) > _MAX_FOREST_PLOT_ROWS:
        table.is_collapsed = True
        return [table]
    return [_create_forest_chart(results, model_name, subgroups, file_stem), table]


def _format_row_label(label: str, subgroup: SubgroupScores) -> str:
    if "Events" in subgroup.event_counts:
        return f"{label} ({subgroup.event_counts['Events']:,}/{subgroup.sample_count:,})"
    return f"{label} (n = {subgroup.sample_count:,})"


def _create_forest_chart(
    results: Results, model_name: str, subgroups: dict[str, SubgroupScores], file_stem: str
) -> Chart:
    metric_name = results.outcome.primary_metric_name
    interval_by_label = {
        _format_row_label(label, subgroup): subgroup.scores[metric_name]
        for label, subgroup in subgroups.items()
    }
    overall = results.interval(model_name, metric_name)
    figure = plot_forest(
        interval_by_label, overall, results.primary_metric.title, results.outcome.chance_level
    )
    caption = "With 95% intervals. The dotted line is the chance level."
    if "Events" in next(iter(subgroups.values())).event_counts:
        caption += " In parentheses: events/samples."
    return Chart(file_stem, f"Forest plot of {model_name}", figure, caption)
