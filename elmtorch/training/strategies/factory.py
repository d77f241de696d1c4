"""Creation of the strategy that a training plan names."""

from dataclasses import replace

from elmtorch.training.plan import TrainingPlan
from elmtorch.training.preprocessed_data import PreprocessedData
from elmtorch.training.seeding import RandomStream, derive_seed
from elmtorch.training.strategies.base import TrainingStrategy
from elmtorch.training.strategies.closed_form import ClosedForm
from elmtorch.training.strategies.distillation import GreedyDistillation
from elmtorch.training.strategies.ensemble import EnsembleStrategy
from elmtorch.training.strategies.gradient_descent import GradientDescent
from elmtorch.training.strategies.swarm_search import SwarmSearch


def create_strategy(plan: TrainingPlan, data: PreprocessedData) -> TrainingStrategy:
    """Return the plan's strategy, ready for its first step.

    Args:
        plan: The training plan.
        data: The training data.
    """
    if plan.strategy == "gradient_descent":
        return GradientDescent(plan.recipe, data)
    member_plans = _create_member_plans(plan)
    if plan.strategy in ("closed_form", "stacking"):
        return ClosedForm(member_plans, data)
    search_class = GreedyDistillation if plan.strategy == "distillation" else SwarmSearch
    searches = [search_class(member_plan, data) for member_plan in member_plans]
    return EnsembleStrategy(searches) if len(searches) > 1 else searches[0]


def _create_member_plans(plan: TrainingPlan) -> list[TrainingPlan]:
    """Return a plan for each ensemble member. They differ only in their seeds."""
    member_plans = [plan]
    for member_index in range(1, plan.recipe.members):
        seed = derive_seed(plan.recipe.random_state, RandomStream.ENSEMBLE_MEMBER, member_index)
        member_plans.append(replace(plan, recipe=replace(plan.recipe, random_state=seed)))
    return member_plans
