"""Closed-form training: solve the readouts of candidate layers, and stack them by leave-one-out."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property, partial
from operator import call
from typing import Any, NamedTuple

import torch
from torch import Tensor

from elmtorch.functional.losses import compute_squared_error
from elmtorch.networks import ELM, Network, OnColumns
from elmtorch.training.plan import TrainingPlan
from elmtorch.training.preprocessed_data import PreprocessedData
from elmtorch.training.sampling import MAX_SAMPLE_ROWS
from elmtorch.training.seeding import RandomStream, derive_seed
from elmtorch.training.strategies.base import TrainingStrategy, average_networks
from elmtorch.training.strategies.candidate_layers import (
    RELEVANCE_LAYER,
    TREE_IMPORTANCE_LAYER,
    create_candidate_layers,
    create_importance_layers,
)
from elmtorch.training.strategies.pruning import prune_nodes
from elmtorch.training.strategies.readouts import StackMember, fit_pseudo_inverse_readout, fit_ridge_readout
from elmtorch.training.strategies.stacking import fit_stacking_weights
from elmtorch.training.strategies.trees import FOLD_COUNT, FittedForest, fit_forest
from elmtorch.training.strategies.wide_inputs import estimate_relevances, has_wide_inputs
from elmtorch.utils.parallel import map_in_threads

TRIAL_NODE_COUNT = 192  # the smallest default width; enough to rank the kinds of layer
MAX_CONCURRENT_BASIS_VALUES = 150_000_000  # bounds memory: a solve holds about eight copies of its basis
MIN_GROUPS_FOR_TREES = 20  # fewer cannot fill several leaves in each fold
MAX_OUTPUTS_FOR_TREES = 32  # every leaf stores a value for each output


@dataclass
class Solution:
    """A stacked model: ``target_mean`` plus the weighted sum of its members' deviations from it.

    Attributes:
        members: The networks and their stacking weights.
        held_out_scores: ``[rows, outputs]`` leave-one-group-out scores of the stacked model.
        target_mean: ``[outputs]``.
        input_count: Number of preprocessed features.
    """

    members: list[StackMember]
    held_out_scores: Tensor
    target_mean: Tensor
    input_count: int

    @torch.no_grad()
    def build_network(self) -> Network:
        """Return the stacked model as one network that shares no tensors with the members."""
        networks = []
        for member in self.members:
            network = deepcopy(member.network)
            # The networks are averaged uniformly, so the stacking weight goes into the readout.
            factor = member.weight * len(self.members)
            if factor != 1:
                network.readout.weight.mul_(factor)
                network.readout.bias.sub_(self.target_mean).mul_(factor).add_(self.target_mean)
            if member.input_indices is not None:
                network = OnColumns.from_network(network, member.input_indices, self.input_count)
            networks.append(network)
        return average_networks(networks)


class _Family(NamedTuple):
    """Networks that share one stacking weight, and their ``[rows, outputs]`` centered held-out scores."""

    members: list[StackMember]
    scores: Tensor


class ClosedForm(TrainingStrategy):
    """Solves the whole model in one step.

    Args:
        plans: One plan for each ensemble member. Their solutions are averaged.
        data: The training data.
    """

    def __init__(self, plans: Sequence[TrainingPlan], data: PreprocessedData) -> None:
        self._plans = plans
        self._data = data

    @cached_property
    def solution(self) -> Solution:
        solutions = [_solve_model(plan, self._data) for plan in self._plans]
        members = []
        for solution in solutions:
            members += [replace(member, weight=member.weight / len(solutions)) for member in solution.members]
        held_out_scores = torch.stack([solution.held_out_scores for solution in solutions]).mean(0)
        return replace(solutions[0], members=members, held_out_scores=held_out_scores)

    def step(self) -> Tensor:
        return compute_squared_error(
            self.solution.held_out_scores, self._data.targets, self._data.normalized_weights
        )

    def get_best_network(self) -> Network:
        return self.solution.build_network()

    def get_initial_network(self) -> Network:
        return create_candidate_layers(self._plans[0], self._data)[0]

    def get_held_out_scores(self) -> PreprocessedData:
        return replace(self._data, features=self.solution.held_out_scores)


@torch.no_grad()
def fit_layer(plan: TrainingPlan, layer: Network, data: PreprocessedData) -> Network:
    """Return a copy of a layer with its readout solved, after pruning if the recipe specifies it.

    Args:
        plan: A plan with a closed-form readout.
        layer: A network whose hidden layer is final. Its readout may be overwritten.
        data: The training data.
    """
    return _solve_layer(plan, layer, data).build_network()


@torch.no_grad()
def _solve_model(plan: TrainingPlan, data: PreprocessedData) -> Solution:
    """Solve and stack all candidate layers of the plan."""
    if plan.recipe.prune or plan.readout == "pseudo_inverse":
        return _solve_layer(plan, create_candidate_layers(plan, data)[0], data)
    modalities = data.split_by_modality() if plan.strategy == "stacking" else [(None, data)]
    families = []
    for input_indices, modality_data in modalities:
        for family in _fit_families(plan, _select_layers(plan, modality_data), modality_data):
            members = [replace(member, input_indices=input_indices) for member in family.members]
            families.append(_Family(members, family.scores))
    return _stack_families(plan, families, data)


def _solve_layer(plan: TrainingPlan, layer: Network, data: PreprocessedData) -> Solution:
    is_regularized = plan.readout != "pseudo_inverse"
    if plan.recipe.prune:
        assert isinstance(layer, ELM)
        layer = prune_nodes(layer, data, has_intercept=is_regularized)
    if is_regularized:
        return _stack_families(plan, _fit_families(plan, [layer], data), data)
    member, held_out_scores = fit_pseudo_inverse_readout(layer, data)
    return Solution([member], held_out_scores, data.target_mean, data.input_count)


def _stack_families(plan: TrainingPlan, families: list[_Family], data: PreprocessedData) -> Solution:
    target_mean = data.target_mean
    scores = torch.stack([family.scores for family in families])
    weights = fit_stacking_weights(scores, data) if len(families) > 1 else target_mean.new_ones(1)
    if plan.recipe.ridge is not None:
        weights = weights / weights.sum()  # so that stacking does not undo the specified shrinkage
    members = []
    for family, weight in zip(families, weights.tolist(), strict=True):
        if weight:
            members += [replace(member, weight=weight / len(family.members)) for member in family.members]
    held_out_scores = torch.tensordot(weights, scores, dims=1) + target_mean
    return Solution(members, held_out_scores, target_mean, data.input_count)


def _select_layers(plan: TrainingPlan, data: PreprocessedData) -> list[Network]:
    """Return the candidate layers to stack.

    With many rows, each layer costs a pass over all of them. If ``hidden`` and ``ridge`` are both set, only
    the layer whose narrow trial version has the lowest held-out error is returned.
    """
    recipe = plan.recipe
    layers = create_candidate_layers(plan, data)
    has_fixed_wide_layer = bool(recipe.ridge) and (recipe.hidden or 0) > TRIAL_NODE_COUNT
    if not has_fixed_wide_layer or len(data) < MAX_SAMPLE_ROWS or data.layout.sketch_width:
        return layers
    trial_plan = replace(plan, recipe=replace(recipe, hidden=TRIAL_NODE_COUNT))
    trials = _fit_families(plan, create_candidate_layers(trial_plan, data), data)
    scores = torch.stack([trial.scores for trial in trials])
    errors = compute_squared_error(scores, data.centered_targets, data.normalized_weights)
    return [layers[int(errors.argmin())]]


def _fit_families(plan: TrainingPlan, layers: list[Network], data: PreprocessedData) -> list[_Family]:
    """Return a family for each layer and, for the default model, for trees and importance-weighted layers."""
    max_width = max(layer.readout.in_features for layer in layers)
    max_threads = max(MAX_CONCURRENT_BASIS_VALUES // (len(data) * max_width), 1)

    def create_readout_jobs(layers: list[Network]) -> list[Callable[[], Any]]:
        return [partial(fit_ridge_readout, layer, data, plan.recipe.ridge) for layer in layers]

    def run_jobs(jobs: Sequence[Callable[[], Any]]) -> list[Any]:
        return map_in_threads(call, jobs, data.features.device, max_threads)

    forest_job = partial(_fit_optional_forest, plan, data)
    fitted_forest, *readouts = run_jobs([forest_job, *create_readout_jobs(layers)])
    families = [_Family([member], scores) for member, scores in readouts]
    if fitted_forest is None:
        return families
    forest_member = StackMember(fitted_forest.forest, ridges=fitted_forest.ridge)
    families.append(_Family([forest_member], fitted_forest.held_out_scores))

    folds = fitted_forest.folds
    importances_by_spec = {TREE_IMPORTANCE_LAYER: fitted_forest.importances}
    if has_wide_inputs(data):  # a split tries too few of the columns to find all relevant ones
        relevance_jobs = [partial(estimate_relevances, data[folds != fold]) for fold in range(FOLD_COUNT)]
        importances_by_spec[RELEVANCE_LAYER] = torch.stack(run_jobs(relevance_jobs))
    for spec, importances in importances_by_spec.items():
        importance_layers = create_importance_layers(plan.recipe, data, importances, spec)
        fold_members, fold_scores = zip(*run_jobs(create_readout_jobs(importance_layers)), strict=True)
        # Each row is scored by the layer whose importances were computed without it.
        scores = torch.stack(fold_scores)[folds, torch.arange(len(data))]
        families.append(_Family(list(fold_members), scores))
    return families


def _fit_optional_forest(plan: TrainingPlan, data: PreprocessedData) -> FittedForest | None:
    if plan.strategy != "stacking":
        return None
    if data.group_count < MIN_GROUPS_FOR_TREES or data.output_count > MAX_OUTPUTS_FOR_TREES:
        return None
    return fit_forest(data, derive_seed(plan.recipe.random_state, RandomStream.TREES))
