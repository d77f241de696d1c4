"""The section "Time": how long each stage of one fold took."""

import numpy as np

from elmtorch.evaluation.records import ModelResults
from elmtorch.report.figures.base import Chart
from elmtorch.report.figures.timing import plot_stage_times
from elmtorch.report.formatting import format_significant
from elmtorch.report.sections.base import OptionalBlocks
from elmtorch.report.tables import ReportColumn, ReportTable


def build_time_section(models: list[ModelResults]) -> OptionalBlocks:
    """Build the section, which is empty if no durations were recorded.

    Args:
        models: The models, best first.
    """
    model_names = [model.name for model in models]
    model_durations = [model.seconds for model in models]
    stage_names = list(dict.fromkeys(stage for durations in model_durations for stage in durations))
    if not stage_names:
        return []
    columns = [ReportColumn("Model", model_names)]
    seconds_by_stage = []
    for stage in stage_names:
        stage_seconds = [durations.get(stage, 0.0) for durations in model_durations]
        seconds_by_stage.append(stage_seconds)
        columns.append(ReportColumn(stage, stage_seconds, format_significant))

    caption = "Wall-clock seconds in one fold."
    loading_durations = models[0].samples.seconds
    if loading_durations:
        entries = [f"{stage} {format_significant(seconds)} s" for stage, seconds in loading_durations.items()]
        caption += f" Once for all folds and models: {', '.join(entries)}."
    figure = plot_stage_times(np.array(seconds_by_stage), stage_names, model_names)
    return [
        Chart("time", "Time per stage", figure, caption),
        ReportTable("time", "Seconds in each stage", columns, caption, is_collapsed=True),
    ]
