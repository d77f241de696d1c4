"""The section "Sweeps": the score at each point of a hyperparameter grid.

The points are excluded from the verdict, because selecting the best of them on the test folds is biased.
"""

from collections import Counter

from matplotlib.figure import Figure

from elmtorch.evaluation.records import ModelResults
from elmtorch.evaluation.results import Results
from elmtorch.report.figures.base import Chart
from elmtorch.report.figures.scores import plot_sweep
from elmtorch.report.formatting import format_settings
from elmtorch.report.sections.base import OptionalBlocks
from elmtorch.report.sections.scores import create_interval_columns, get_ordered_metrics
from elmtorch.report.tables import ReportColumn, ReportTable

_MAX_PLOTTED_LINES = 12  # more cannot be distinguished, so only the table is shown


def build_sweeps_section(results: Results) -> OptionalBlocks:
    """Build a chart and a table for each sweep.

    Args:
        results: The results on one data set.
    """
    points_by_sweep: dict[str, list[ModelResults]] = {}
    for model in results.models.values():
        if model.sweep_point:
            points_by_sweep.setdefault(str(model.sweep_name), []).append(model)

    blocks: OptionalBlocks = []
    for number, (sweep_name, points) in enumerate(points_by_sweep.items(), start=1):
        file_stem = f"sweep{number}"
        nested_model = results.models.get(sweep_name)  # tuned in inner folds; None if it failed
        caption = (
            "The best point was selected on the test folds, so its score is optimistic. "
            f"The score to report is that of {sweep_name}."
        )
        figure = _create_figure(results, points, nested_model)
        if figure is not None:
            blocks.append(Chart(file_stem, f"Sweep over {', '.join(points[0].sweep_point)}", figure, caption))
        columns = _create_columns(results, points, nested_model)
        blocks.append(ReportTable(file_stem, "Every point of the sweep", columns, caption, is_collapsed=True))
    return blocks


def _create_columns(
    results: Results, points: list[ModelResults], nested_model: ModelResults | None
) -> list[ReportColumn]:
    columns = []
    for setting_name in points[0].sweep_point:
        columns.append(ReportColumn(setting_name, [str(point.sweep_point[setting_name]) for point in points]))
    nested_folds = [] if nested_model is None else nested_model.folds
    fold_counts = Counter(format_settings(fold.tuned_settings) for fold in nested_folds)
    point_counts = [fold_counts[format_settings(point.sweep_point)] for point in points]
    columns.append(ReportColumn("Folds that picked it", point_counts, str))
    point_names = [point.name for point in points]
    return columns + create_interval_columns(results, point_names, get_ordered_metrics(results.outcome))


def _create_figure(
    results: Results, points: list[ModelResults], nested_model: ModelResults | None
) -> Figure | None:
    """Put the setting with the most values on the x axis, with a line for each combination of the others."""
    metric_name = results.outcome.primary_metric_name
    values_by_setting = {name: _list_distinct_values(points, name) for name in points[0].sweep_point}
    x_setting = max(values_by_setting, key=lambda name: len(values_by_setting[name]))
    x_values = values_by_setting[x_setting]

    points_by_label: dict[str, list[tuple[int, float]]] = {}
    for point in points:
        other_settings = {name: value for name, value in point.sweep_point.items() if name != x_setting}
        label = format_settings(other_settings) or "Each point"
        x_index = x_values.index(str(point.sweep_point[x_setting]))
        points_by_label.setdefault(label, []).append((x_index, point.scores[metric_name]))
    if len(points_by_label) > _MAX_PLOTTED_LINES:
        return None
    return plot_sweep(
        points_by_label,
        setting_name=x_setting,
        setting_values=x_values,
        metric_title=results.primary_metric.title,
        nested_score=None if nested_model is None else nested_model.scores[metric_name],
    )


def _list_distinct_values(points: list[ModelResults], setting_name: str) -> list[str]:
    return list(dict.fromkeys(str(point.sweep_point[setting_name]) for point in points))
