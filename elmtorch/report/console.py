"""Console output of a study's results, laid out for 80 columns."""

from collections.abc import Iterator
from math import isnan

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from elmtorch.data.text import format_truncated_list
from elmtorch.evaluation.differences import describe_input_differences
from elmtorch.evaluation.protocol import describe_protocol
from elmtorch.evaluation.records import ModelResults
from elmtorch.evaluation.results import Results
from elmtorch.evaluation.statistics import Interval
from elmtorch.evaluation.subgroups import compute_site_scores, compute_subgroup_scores
from elmtorch.metrics.base import Metric
from elmtorch.report.calibration_summary import describe_mean_risk
from elmtorch.report.wording import get_wording

_PADDED_SCORES_WIDTH = 62  # the score and interval columns, with two spaces before each
_MAX_CONFUSION_CLASSES = 6  # a larger confusion matrix does not fit in 80 columns
_MAX_LISTED_COLUMNS = 10  # results.json has the selection frequency of every column


def print_results(results: Results, console: Console | None = None) -> None:
    """Print the evaluation protocol, the scores, any warnings and the verdict.

    Args:
        results: The results on one data set.
        console: The destination. The default is standard output.
    """
    console = console or Console()
    for item in _iter_output(results, console.width):
        if isinstance(item, Table):
            console.print(item)
        else:
            console.print(item, soft_wrap=True)


def print_metrics_by_model(results: Results) -> None:
    """Print a row for each metric, with the score and 95% interval of each model.

    Args:
        results: The results of a few models on one data set.
    """
    table = _create_empty_table("")
    for name in results.models:
        table.add_column(Text(f"  {name}"), justify="right", no_wrap=True)
    for metric_name, metric in results.metrics.items():
        intervals = [results.interval(name, metric_name) for name in results.models]
        cells = [
            f"  {metric.format(interval.mean)} ({_format_interval_bounds(metric, interval)})"
            for interval in intervals
        ]
        table.add_row(metric.title, *cells)
    Console().print(table)


def _iter_output(results: Results, console_width: int) -> Iterator[Text | Table]:
    """Yield the lines and tables to print. ``Text`` keeps users' names from being parsed as markup."""
    samples = results.samples
    protocol = describe_protocol(results)
    if results.development is None:
        protocol += f", split by {samples.unit}"
    yield Text(f"{samples.name}: {len(samples)} samples, {protocol}.", "bold")

    primary_results = results.by_patient or results
    if results.by_patient is not None:
        yield Text(f"By patient ({len(primary_results.samples)}), from each patient's mean prediction:")
    yield _create_score_table(primary_results, console_width, with_intervals=True)
    if results.by_patient is not None:
        yield Text("By image:")
        yield _create_score_table(results, console_width)
    detailed_metrics = dict(results.outcome.component_metrics)
    if results.development is not None or results.analysis.horizon is not None:
        detailed_metrics |= results.outcome.secondary_metrics
    yield from map(Text, _format_best_scores(primary_results, detailed_metrics))
    yield from map(Text, _format_subgroup_scores(primary_results))
    yield from map(Text, _list_notes(primary_results))

    if len(primary_results.models) == 1:
        (model,) = primary_results.models.values()
        details = results.outcome.get_result_details(model.total_state)
        if "confusion" in details:
            yield _create_confusion_table(results.outcome.class_names, details["confusion"])

    for warning in primary_results.warnings:
        yield Text(f"Warning: {warning}", "yellow")
    for name, error in primary_results.failures.items():
        yield Text(f"{name} failed: {error}", "red")
    yield Text(primary_results.verdict.text, "bold")
    if results.reference_comparison is not None:
        yield Text(results.reference_comparison.text)
    yield from map(Text, describe_input_differences(results, results.differences))
    yield from map(Text, describe_mean_risk(results))

    if results.external_results is not None:
        yield Text()
        yield from _iter_output(results.external_results, console_width)


def _create_score_table(results: Results, console_width: int, *, with_intervals: bool = False) -> Table:
    """Create a table with a row for each model and a column for each metric."""
    metrics = results.outcome.metrics
    primary_metric_name = results.outcome.primary_metric_name
    header_by_metric = {name: metric.short_title or metric.title for name, metric in metrics.items()}
    headers = list(header_by_metric.values())
    if with_intervals:
        headers.append(f"{header_by_metric[primary_metric_name]} 95%\ninterval")
    table = _create_empty_table("Model")
    for header in headers:
        table.add_column(Text(header), justify="right", no_wrap=True)

    models = list(results.models.values())
    row_labels = [Text(_format_row_label(model)) for model in models]
    label_width = max(label.cell_len for label in row_labels)
    padding = " " if label_width + _PADDED_SCORES_WIDTH <= console_width else ""
    for row_label, model in zip(row_labels, models, strict=True):
        cells = [f"{metric.format(model.scores[name]):>5}" for name, metric in metrics.items()]
        if with_intervals:
            interval = results.interval(model.name, primary_metric_name)
            cells.append(_format_interval_bounds(results.primary_metric, interval))
        table.add_row(row_label, *(padding + cell for cell in cells))
    return table


def _create_empty_table(first_header: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, padding=0, show_edge=False)
    table.add_column(first_header, overflow="fold")
    return table


def _format_row_label(model: ModelResults) -> str:
    """Return the model's name, or only its values if it is a point of the sweep in the row above."""
    if not model.sweep_point:
        return model.name
    return "  " + ", ".join(map(str, model.sweep_point.values()))


def _format_interval_bounds(metric: Metric, interval: Interval) -> str:
    if isnan(interval.low):
        return "-"
    can_be_negative = metric.bounds[0] < 0
    separator = " to " if can_be_negative else "-"  # a hyphen would look like a minus sign
    return f"{metric.format(interval.low)}{separator}{metric.format(interval.high)}"


def _format_best_scores(results: Results, metrics: dict[str, Metric]) -> list[str]:
    """Return a line for each of ``metrics`` of the best model, such as its calibration slope."""
    model_name = results.ranked_names[0]
    if results.verdict.leader is None or not metrics:
        return []
    title_width = max(len(metric.title) for metric in metrics.values())
    lines = [f"{model_name}, with 95% intervals:"]
    for metric_name, metric in metrics.items():
        interval = results.interval(model_name, metric_name)
        score = f"{metric.format(interval.mean):>6}  {_format_interval_bounds(metric, interval)}"
        lines.append(f"  {metric.title:{title_width}}  {score}")
    return lines


def _format_subgroup_scores(results: Results) -> list[str]:
    """Return a line with the best model's primary metric for each site and subgroup."""
    model_name = results.ranked_names[0]
    if results.verdict.leader is None:
        return []
    subgroups = compute_site_scores(results, model_name) | compute_subgroup_scores(results, model_name)
    if not subgroups:
        return []
    metric = results.primary_metric
    label_width = max(map(len, subgroups))
    lines = [f"{metric.title} of {model_name}, with 95% intervals:"]
    for label, subgroup in subgroups.items():
        interval = subgroup.scores[results.outcome.primary_metric_name]
        score = f"{metric.format(interval.mean)}  {_format_interval_bounds(metric, interval)}"
        lines.append(f"  {label:{label_width}}  n = {subgroup.sample_count:<7,}{score}")
    return lines


def _create_confusion_table(class_names: list[str], confusion: np.ndarray) -> Table | Text:
    if len(class_names) > _MAX_CONFUSION_CLASSES:
        return Text("The confusion matrix is in results.json.")
    table = _create_empty_table("\nTrue \\ predicted, all tests")
    for name in class_names:
        table.add_column(Text(f" {name}"), justify="right", overflow="fold")
    for name, counts in zip(class_names, confusion.tolist(), strict=True):
        table.add_row(Text(name), *map(str, counts))
    return table


def _list_notes(results: Results) -> list[str]:
    """Return the notes that are needed to interpret the score table."""
    wording = get_wording(results.outcome)
    models = list(results.models.values())
    notes = [wording.describe_metrics()]
    if results.development is not None:
        return notes
    if models[0].is_pooled:
        notes.append(f"Some folds {wording.pooling_reason}, so the scores are pooled over each repeat.")
    if isnan(models[0].scores[results.outcome.primary_metric_name]):
        metric_name = results.primary_metric.inline_title
        notes.append(f"Every fold is too small to compute its {metric_name}. Use fewer folds.")
    swept_settings = dict.fromkeys(str(setting) for model in models for setting in model.sweep_point)
    if swept_settings:
        notes.append(
            f"The indented rows sweep {', '.join(swept_settings)}. The best of them is optimistic: "
            "report the row picked by inner folds."
        )
    if results.samples.schema.columns:
        notes += [_describe_selection(model) for model in models if any(model.selection_frequencies.values())]
    return notes


def _describe_selection(model: ModelResults) -> str:
    frequencies = model.selection_frequencies
    ranked_names = sorted(frequencies, key=lambda name: -frequencies[name])
    entries = [f"{name} ({frequencies[name]:.0%})" for name in ranked_names if frequencies[name]]
    column_list = format_truncated_list(entries, _MAX_LISTED_COLUMNS)
    return f"{model.name} selected, in this fraction of folds: {column_list}."
