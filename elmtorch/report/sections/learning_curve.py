"""The section "Learning curve": the first model's score by the size of the training set."""

from dataclasses import replace

import numpy as np

from elmtorch.evaluation.results import Results
from elmtorch.report.figures.base import Chart
from elmtorch.report.figures.scores import plot_learning_curve
from elmtorch.report.formatting import format_integer, format_percent
from elmtorch.report.sections.base import OptionalBlocks
from elmtorch.report.tables import ReportColumn, ReportTable


def build_learning_curve_section(results: Results) -> OptionalBlocks:
    """Build the section, which is empty unless a learning curve was requested.

    Args:
        results: The results on one data set.
    """
    if len(results.learning_curve) < 2:
        return []
    fractions = list(results.learning_curve)
    full_training_size = np.mean([len(split.train) for split in results.splits])
    training_sizes = [round(fraction * full_training_size) for fraction in fractions]

    # Only the entries of Results.models have intervals, so substitute the points of the curve for them.
    models = list(results.learning_curve.values())
    curve_results = replace(results, models={model.name: model for model in models})
    metric = results.primary_metric
    intervals = [curve_results.interval(model.name, results.outcome.primary_metric_name) for model in models]

    columns = [
        ReportColumn("Share of the patients", fractions, format_percent),
        ReportColumn("Training samples, about", training_sizes, format_integer),
        ReportColumn(metric.title, intervals, metric.format),
    ]
    figure = plot_learning_curve(training_sizes, intervals, metric.title)
    caption = "With 95% intervals. If the curve still rises at its end, more patients would help."
    return [
        Chart("learning", f"Learning curve of {models[-1].name}", figure, caption),
        ReportTable("learning", "Points of the learning curve", columns, caption, is_collapsed=True),
    ]
