"""The section "Networks": the curves of each network, and one model's gain over each other model."""

from math import nan

from elmtorch.evaluation.comparison import DEFAULT_NETWORK, DEFAULT_SWARM
from elmtorch.evaluation.records import ModelResults
from elmtorch.evaluation.results import Results
from elmtorch.evaluation.summary import compare_reference
from elmtorch.metrics.base import Metric
from elmtorch.report.formatting import format_p_value, format_significant
from elmtorch.report.sections import get_outcome_sections
from elmtorch.report.sections.base import OptionalBlocks
from elmtorch.report.tables import ReportColumn, ReportTable
from elmtorch.training import Recipe


def build_networks_section(results: Results) -> OptionalBlocks:
    """Build the section, which is empty unless the study compares several networks.

    Args:
        results: The results on one data set, by patient if possible.
    """
    models_by_network: dict[str, list[ModelResults]] = {}
    for model in results.compared_models.values():
        network = model.settings.get("network")
        if network and "network" not in model.settings.get("tune", {}):
            models_by_network.setdefault(network.replace("_", " ").upper(), []).append(model)
    if len(models_by_network) < 2:
        return []
    charts = get_outcome_sections(results.outcome).build_network_blocks(models_by_network)
    return [*charts, _create_gain_table(results)]


def get_featured_name(results: Results) -> str:
    """Return the name of the reference model, or else "ELM-SSA". Neither depends on the scores.

    Args:
        results: The results on one data set, which may not include that model.
    """
    return results.analysis.reference or Recipe(network=DEFAULT_NETWORK, swarm=DEFAULT_SWARM).name


def _create_gain_table(results: Results) -> ReportTable | None:
    """Tabulate the featured model's gain and speed-up over each model. Return None if it is absent."""
    featured_name = get_featured_name(results)
    comparison = compare_reference(results, featured_name)
    if comparison is None:
        return None
    models = [results.models[name] for name in (featured_name, *comparison.p)]
    columns = [ReportColumn("Model", [model.name for model in models])]
    for metric_name in get_outcome_sections(results.outcome).get_compared_metrics(results.samples):
        metric = results.outcome.metrics[metric_name]
        scores = [model.scores[metric_name] for model in models]
        gains = [_compute_relative_gain(scores[0], score, metric) for score in scores[1:]]
        columns.append(ReportColumn(metric.title, scores, metric.format))
        columns.append(ReportColumn(f"{metric.title} gain", [None, *gains], "{:+z.1%}".format))
    columns.append(ReportColumn("p", [None, *comparison.p.values()], format_p_value))

    durations = [sum(model.seconds.values()) for model in models]
    speed_ups = [duration / (durations[0] or nan) for duration in durations[1:]]
    columns.append(ReportColumn("Seconds a fold", durations, format_significant))
    columns.append(ReportColumn("Speed-up", [None, *speed_ups], format_significant))
    caption = (
        f"A gain is the lead of {featured_name}, as a percentage of the row's score. A speed-up is the "
        f"row's time divided by that of {featured_name}. The p-values compare "
        f"{results.primary_metric.inline_title}, by {comparison.test} with Holm's correction over the rows."
    )
    return ReportTable("gain", f"The gain of {featured_name} over each other model", columns, caption)


def _compute_relative_gain(score: float, baseline_score: float, metric: Metric) -> float:
    """Return a fraction that is positive if ``score`` is better, also for a negative ``baseline_score``."""
    lead = baseline_score - score if metric.is_loss else score - baseline_score
    return lead / (abs(baseline_score) or nan)
