"""The section "Search": the fitness that each swarm reached, beside the loss on the test folds."""

from math import nan
from statistics import fmean

import numpy as np

from elmtorch.evaluation.records import ModelResults
from elmtorch.evaluation.results import Results
from elmtorch.functional.losses import LOSSES
from elmtorch.report.figures.base import Chart
from elmtorch.report.figures.convergence import ConvergencePanel, SearchCurve, plot_convergence
from elmtorch.report.formatting import format_integer, format_score
from elmtorch.report.methods_text import DISTILLATION_FITNESS_TITLE, describe_fitness_rows, get_fitness_title
from elmtorch.report.sections import get_outcome_sections
from elmtorch.report.sections.base import OptionalBlocks
from elmtorch.report.tables import ReportColumn, ReportTable
from elmtorch.utils.references import is_user_defined

# If inner folds tune any of these, the folds' fitness histories cannot be averaged.
_SEARCH_DEFINING_SETTINGS = {"network", "swarm", "fitness", "validation"}


def build_search_section(results: Results) -> OptionalBlocks:
    """Build the section, which is empty unless a model was tuned by a swarm.

    Args:
        results: The results on one data set.
    """
    models = select_swarm_models(results)
    if not models:
        return []
    return [create_convergence_chart(models), _create_search_table(models)]


def select_swarm_models(results: Results) -> list[ModelResults]:
    """Return the compared models that used the same swarm and fitness in every fold.

    Args:
        results: The results on one data set.
    """
    return [model for model in results.compared_models.values() if _has_uniform_search(model)]


def _has_uniform_search(model: ModelResults) -> bool:
    if not model.settings.get("swarm"):
        return False
    return all(
        fold.history and _SEARCH_DEFINING_SETTINGS.isdisjoint(fold.tuned_settings) for fold in model.folds
    )


def compute_mean_history(model: ModelResults) -> np.ndarray:
    """Return the ``[generations]`` best fitness so far, averaged over the folds.

    Args:
        model: A model that was tuned by a swarm. A fold that stopped early is padded with its last value.
    """
    generation_count = max(len(fold.history) for fold in model.folds)
    padded_histories = [
        np.pad(fold.history, (0, generation_count - len(fold.history)), mode="edge") for fold in model.folds
    ]
    return np.mean(padded_histories, axis=0)


def create_convergence_chart(models: list[ModelResults]) -> Chart:
    """Create the chart of convergence curves.

    Args:
        models: The models from ``select_swarm_models``.
    """
    panels = _group_into_panels(models)
    fitness_titles = {panel.fitness_title for panel in panels}
    sentences = ["Lines: the best fitness of the search, averaged over folds."]
    if fitness_titles != {DISTILLATION_FITNESS_TITLE}:
        sentences.append(
            "Open markers: the fitted model's loss on the test folds. A marker far above its line means "
            "that the search overfitted."
        )
    if DISTILLATION_FITNESS_TITLE in fitness_titles:
        sentences.append(
            "Numbers: the squared error on the test folds, in the legend's order. It includes label noise, "
            "which the gap to the default ELM does not."
        )
    if fitness_titles != {LOSSES["error"].title}:
        sentences.append(get_outcome_sections(models[0].samples.outcome).test_loss_note)
    if any(model.settings["swarm"] == "srlpso" for model in models):
        sentences.append("SRLPSO's fitness also penalizes the norm of a closed-form readout.")
    return Chart("convergence", "Convergence", plot_convergence(panels), " ".join(sentences))


def _group_into_panels(models: list[ModelResults]) -> list[ConvergencePanel]:
    """Group the models by fitness, and also by swarm unless each model has a different swarm."""
    swarm_count = len({model.settings["swarm"] for model in models})
    compares_swarms = swarm_count > 1 and swarm_count == len(models)
    curves_by_key: dict[tuple[str, str], list[SearchCurve]] = {}
    for model in models:
        swarm = "" if compares_swarms else model.settings["swarm"]
        curve = SearchCurve(
            model_name=model.name,
            history=compute_mean_history(model),
            evaluation_count=max(fold.evaluations for fold in model.folds),
            test_loss=_compute_test_loss(model),
        )
        curves_by_key.setdefault((swarm, get_fitness_title(model.settings)), []).append(curve)
    return [
        ConvergencePanel(
            title="Random search" if swarm == "random" else swarm.rpartition(".")[2].upper(),
            fitness_title=fitness_title,
            is_test_loss_comparable=fitness_title != DISTILLATION_FITNESS_TITLE,
            curves=curves,
        )
        for (swarm, fitness_title), curves in curves_by_key.items()
    ]


def _compute_test_loss(model: ModelResults) -> float:
    if is_user_defined(model.settings["fitness"]):
        return nan
    return get_outcome_sections(model.samples.outcome).compute_test_loss(model)


def _create_search_table(models: list[ModelResults]) -> ReportTable:
    histories = [compute_mean_history(model) for model in models]
    evaluation_counts = [round(fmean(fold.evaluations for fold in model.folds)) for model in models]
    columns = [
        ReportColumn("Model", [model.name for model in models]),
        ReportColumn("Fitness", [get_fitness_title(model.settings) for model in models]),
        ReportColumn("Measured on", [describe_fitness_rows(model.settings) for model in models]),
        ReportColumn("Evaluations", evaluation_counts, format_integer),
        ReportColumn("First generation", [float(history[0]) for history in histories], format_score),
        ReportColumn("Last generation", [float(history[-1]) for history in histories], format_score),
        ReportColumn("Held out", [_compute_test_loss(model) for model in models], format_score),
    ]
    test_loss_note = get_outcome_sections(models[0].samples.outcome).test_loss_note
    caption = (
        "Evaluations are the mean number per fold. A search stops early at the minimum of its fitness. "
        f"{test_loss_note}"
    )
    return ReportTable("search", "Search fitness and held-out loss", columns, caption, is_collapsed=True)
