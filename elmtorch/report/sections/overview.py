"""The section "Across data sets": scores, mean ranks and search fitness on several data sets."""

from collections.abc import Sequence
from math import nan

import numpy as np

from elmtorch.evaluation.results import Results
from elmtorch.evaluation.statistics import Ranking, ReferenceComparison, friedman
from elmtorch.report.figures.base import Chart
from elmtorch.report.figures.ranking import plot_critical_difference
from elmtorch.report.formatting import format_significant
from elmtorch.report.methods_text import describe_fitness_rows, get_fitness_title
from elmtorch.report.sections.base import OptionalBlocks
from elmtorch.report.sections.scores import create_reference_table
from elmtorch.report.sections.search import compute_mean_history, select_swarm_models
from elmtorch.report.tables import ReportColumn, ReportTable


def build_overview_section(
    studies: Sequence[Results], ranking: Ranking | None, comparison: ReferenceComparison | None
) -> OptionalBlocks:
    """Build the section.

    Args:
        studies: The results on each data set.
        ranking: The models' mean ranks, or None if fewer than two models ran on every data set.
        comparison: The tests of the reference model across the data sets, if there is one.
    """
    primary_studies = [results.by_patient or results for results in studies]
    return [
        _create_score_table(primary_studies, {} if ranking is None else ranking.ranks),
        None if ranking is None else _create_ranking_chart(ranking),
        create_reference_table(comparison, studies[0].primary_metric),
        _create_fitness_table(studies),
    ]


def _create_score_table(studies: Sequence[Results], rank_by_model: dict[str, float]) -> ReportTable:
    all_names = [name for results in studies for name in results.compared_models]
    model_names = list(dict.fromkeys([*rank_by_model, *all_names]))  # ranked models first
    columns = [ReportColumn("Model", model_names)]
    for results in studies:
        scores = [_get_primary_score(results, name) for name in model_names]
        columns.append(ReportColumn(results.samples.name, scores, results.primary_metric.format))
    if rank_by_model:
        columns.append(_create_rank_column(rank_by_model, model_names))
    title = f"{studies[0].primary_metric.title} on each data set"
    return ReportTable("data_sets", title, columns, "A model that failed on any data set is not ranked.")


def _get_primary_score(results: Results, model_name: str) -> float:
    if model_name not in results.models:
        return nan
    return results.models[model_name].scores[results.outcome.primary_metric_name]


def _create_rank_column(rank_by_model: dict[str, float], model_names: list[str]) -> ReportColumn:
    return ReportColumn("Mean rank", [rank_by_model.get(name) for name in model_names], "{:.2f}".format)


def _create_ranking_chart(ranking: Ranking) -> Chart:
    caption = "Mean ranks; 1 is best. A bar joins models that lie within Nemenyi's critical difference."
    return Chart("ranks", "Critical-difference diagram", plot_critical_difference(ranking), caption)


def _create_fitness_table(studies: Sequence[Results]) -> ReportTable | None:
    """Tabulate each swarm's final fitness, if at least two swarms ran and all had the same objective."""
    models_by_dataset = [{model.name: model for model in select_swarm_models(results)} for results in studies]
    shared_names = [
        name for name in models_by_dataset[0] if all(name in models for models in models_by_dataset)
    ]
    objectives = set()
    for name in shared_names:
        settings = models_by_dataset[0][name].settings
        objectives.add(f"{get_fitness_title(settings)}, on {describe_fitness_rows(settings)}")
    if len(shared_names) < 2 or len(objectives) > 1:
        return None

    final_fitness = {}  # by model name, with a value for each data set
    for name in shared_names:
        final_fitness[name] = np.array(
            [compute_mean_history(models[name])[-1] for models in models_by_dataset]
        )
    rank_by_model = friedman({name: -fitness for name, fitness in final_fitness.items()}).ranks
    model_names = list(rank_by_model)
    columns = [ReportColumn("Model", model_names)]
    for dataset_index, results in enumerate(studies):
        values = [float(final_fitness[name][dataset_index]) for name in model_names]
        columns.append(ReportColumn(results.samples.name, values, format_significant))
    columns.append(_create_rank_column(rank_by_model, model_names))
    caption = f"{objectives.pop()}; lower is better. It ranks the optimisers, not the models."
    return ReportTable("fitness", "Fitness reached on each data set", columns, caption)
