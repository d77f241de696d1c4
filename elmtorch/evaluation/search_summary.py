"""Warnings about swarm searches that had unequal budgets, stopped early or did not improve."""

from collections.abc import Sequence
from statistics import fmean

from elmtorch.evaluation.records import FoldResult, ModelResults
from elmtorch.training.trainer import SEARCH_STATUS_DESCRIPTIONS


def describe_search_statuses(folds: Sequence[FoldResult]) -> dict[str, str]:
    """Return, for each status other than "improved" among ``folds``, a predicate for "The search ..."."""
    descriptions = {}
    for status, description in SEARCH_STATUS_DESCRIPTIONS.items():
        if evaluation_counts := [fold.evaluations for fold in folds if fold.search_status == status]:
            descriptions[status] = (
                f"{description}, in {len(evaluation_counts)} of {len(folds)} folds, "
                f"with {fmean(evaluation_counts):,.0f} evaluations on average"
            )
    return descriptions


def list_search_warnings(models: Sequence[ModelResults]) -> list[str]:
    """Return one warning for each of ``models`` whose search had no effect, or ended early, in some fold."""
    warnings = []
    for model in models:
        descriptions = describe_search_statuses(model.folds)
        if not descriptions or model.sweep_point:
            continue
        warning = f"The search of {model.name} {'; it '.join(descriptions.values())}."
        if descriptions.keys() & {"not_improved", "minimum_at_start"}:
            warning += " A search that does not improve gives no evidence about its swarm."
        warnings.append(warning)
    return warnings


def list_budget_warnings(models: Sequence[ModelResults]) -> list[str]:
    """Return a warning if the untuned swarms among ``models`` may use different numbers of evaluations."""
    model_names_by_budget = {
        (model.settings["population"], model.settings["iterations"]): model.name
        for model in models
        if model.settings.get("swarm") and not model.sweep_point and "tune" not in model.settings
    }
    evaluation_counts = {population * (iterations + 1) for population, iterations in model_names_by_budget}
    if len(evaluation_counts) < 2:
        return []
    budgets = ", ".join(
        f"{name} has {population} x {iterations}"
        for (population, iterations), name in model_names_by_budget.items()
    )
    return [f"The swarms' budgets (population x iterations) are not equal: {budgets}."]
