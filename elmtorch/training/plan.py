"""The training algorithm that a ``Recipe`` implies."""

from dataclasses import dataclass
from typing import Literal

from elmtorch.swarms import make_swarm
from elmtorch.training.config import Recipe
from elmtorch.utils.references import is_user_defined

type StrategyName = Literal["closed_form", "stacking", "gradient_descent", "swarm_search", "distillation"]
type ReadoutSolver = Literal["ridge", "pseudo_inverse", "iterative"]
type WideInputReduction = Literal["sketch", "pca", "none"]
type CalibrationSource = Literal["leave_one_out", "teacher", "untuned_network", "cross_fitting", "none"]


@dataclass(frozen=True, kw_only=True)
class TrainingPlan:
    """The decisions that follow from a recipe's settings, including its unset and "auto" ones.

    Attributes:
        recipe: The settings.
        strategy: "closed_form" solves the readouts of random or kernel layers. "stacking", the default
            model, also stacks direct links and trees with them. "gradient_descent" and "swarm_search" update
            the weights iteratively. "distillation" fits a small ELM to the default model's scores by swarm.
        readout: How the readout is fitted. "pseudo_inverse" is the original, unregularized ELM.
        uses_layer_families: Whether the hidden layers come from ``strategies.candidate_layers``, instead of
            the network's ``build``.
        scaling: The scaling of a table. ``Preprocessor`` adapts it to images.
        wide_input_reduction: How inputs with more columns than rows are reduced, unless ``pca`` is set.
        calibration_source: Where the held-out scores for calibration come from: the fit's "leave_one_out"
            scores, those of the "teacher" or of the "untuned_network", or "cross_fitting" on inner folds.
            Cross-fitting is also used whenever ``Preprocessor.biases_leave_one_out``.
        supports_streaming: Whether the model can be fitted from batches, in bounded memory.
    """

    recipe: Recipe
    strategy: StrategyName
    readout: ReadoutSolver
    uses_layer_families: bool
    scaling: str
    wide_input_reduction: WideInputReduction
    calibration_source: CalibrationSource
    supports_streaming: bool

    @property
    def supports_batches(self) -> bool:
        """Whether independent fits can share the steps that take most of their time."""
        recipe = self.recipe
        if recipe.select_features or not recipe.network_class.supports_batches:
            return False
        if not recipe.swarm:
            return self.strategy == "gradient_descent"
        swarm = make_swarm(recipe.swarm, recipe.swarm_options)
        return swarm.supports_batches and not is_user_defined(recipe.fitness)


def resolve_plan(recipe: Recipe) -> TrainingPlan:
    """Return the plan that a recipe implies.

    Args:
        recipe: The network and its training settings.
    """
    network_class = recipe.network_class
    readout = _select_readout_solver(recipe)
    has_given_layer = recipe.initial_network is not None
    may_choose_layers = network_class.shapes_own_layers and not has_given_layer
    uses_layer_families = may_choose_layers and readout != "pseudo_inverse" and not recipe.prune
    strategy = _select_strategy(recipe, readout, uses_layer_families)
    wide_input_reduction = _select_wide_input_reduction(strategy, readout, uses_layer_families)
    default_scaling = "standard" if readout == "pseudo_inverse" else "robust"
    return TrainingPlan(
        recipe=recipe,
        strategy=strategy,
        readout=readout,
        uses_layer_families=uses_layer_families,
        scaling=default_scaling if recipe.scaling == "auto" else recipe.scaling,
        wide_input_reduction="none" if has_given_layer else wide_input_reduction,
        calibration_source=_select_calibration_source(recipe, strategy, readout),
        supports_streaming=network_class.has_random_layer and not recipe.swarm,
    )


def _select_readout_solver(recipe: Recipe) -> ReadoutSolver:
    if not recipe.network_class.solves_readout:
        return "iterative"
    return "pseudo_inverse" if recipe.ridge == 0 else "ridge"


def _select_strategy(recipe: Recipe, readout: ReadoutSolver, uses_layer_families: bool) -> StrategyName:
    if recipe.swarm:
        has_default_objective = recipe.fitness == "auto" and recipe.validation == "auto"
        return "distillation" if uses_layer_families and has_default_objective else "swarm_search"
    if readout == "iterative":
        return "gradient_descent"
    layer_settings = (recipe.hidden, recipe.activation, recipe.ridge, recipe.scale)
    has_default_layer = all(setting is None for setting in layer_settings)
    return "stacking" if uses_layer_families and has_default_layer else "closed_form"


def _select_wide_input_reduction(
    strategy: StrategyName, readout: ReadoutSolver, uses_layer_families: bool
) -> WideInputReduction:
    if readout == "pseudo_inverse" or strategy == "stacking":  # stacking has layers for wide inputs
        return "none"
    return "sketch" if uses_layer_families and strategy != "swarm_search" else "pca"


def _select_calibration_source(
    recipe: Recipe, strategy: StrategyName, readout: ReadoutSolver
) -> CalibrationSource:
    has_threshold = recipe.sensitivity is not None
    if recipe.calibration == "none" and not has_threshold:
        return "none"
    if strategy in ("closed_form", "stacking"):
        return "leave_one_out"
    # A tuned layer has seen every row, so its leave-one-out scores are optimistic. Those of a related
    # model are accurate enough for a slope or an interval, but not for a decision threshold.
    if has_threshold:
        return "cross_fitting"
    if strategy == "distillation":
        return "teacher"
    if readout == "pseudo_inverse" and recipe.fitness == "error":
        return "untuned_network"
    return "cross_fitting"
