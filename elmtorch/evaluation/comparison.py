"""Expansion of networks, training methods and baselines into the list of models that a study fits."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from elmtorch.evaluation.baselines import get_baselines
from elmtorch.evaluation.model_specs import ModelSpec
from elmtorch.outcomes import Classes, Outcome
from elmtorch.training.config import Recipe, list_inapplicable_settings
from elmtorch.utils.errors import InputError

CONVENTIONAL_METHOD = "conventional"  # training without a swarm
DEFAULT_NETWORK = "elm"
DEFAULT_SWARM = "ssa"


@dataclass(kw_only=True)
class Comparison:
    """The models to compare. By default, ELM-SSA is compared with the baselines.

    Args:
        networks: The networks to train with each method: elm, rvfl, deep_elm, kernel_elm, flann, rbfn or
            bpnn. A list, or a mapping from each network to its settings.
        methods: The training methods: conventional, or any swarm. A list, or a mapping to settings.
        models: Additional models, by name. Each has a recipe's settings, or an estimator (a scikit-learn
            class path) and its arguments. Either may add tune or sweep, as {setting: [values]}.
        shared: Settings for every network above that accepts them, such as pca, population and iterations.
        baselines: Add the default ELM, random search with the first swarm's budget, a tuned logistic, ridge
            or Cox regression and, except for survival, a random forest.
    """

    networks: list[str] | dict[str, Any] | None = None
    methods: list[str] | dict[str, Any] | None = None
    models: list[Any] | dict[str, Any] | None = None
    shared: dict[str, Any] | None = None
    baselines: bool = True

    def build_model_specs(self, outcome_type: type[Outcome] = Classes) -> list[ModelSpec]:
        """Return every model to fit, including each point of a sweep.

        Args:
            outcome_type: The outcome class, which determines the baselines.

        Raises:
            InputError: If any model has an invalid setting.
        """
        models = [self._build_model_spec(name, description) for name, description in self._iter_models()]
        recipes = [model.learner for model in models if isinstance(model.learner, Recipe)]
        self._validate_shared_settings(recipes)
        if self.baselines:
            models += _drop_duplicates(_build_baselines(recipes, outcome_type), models)
        return [expanded_model for model in models for expanded_model in model.expand_sweep()]

    def _iter_models(self) -> Iterator[tuple[str | None, Any]]:
        """Yield the name (None for the default name) and the description of each requested model."""
        if self.networks or self.methods or not self.models:
            networks = self.networks or [DEFAULT_NETWORK]
            methods = self.methods or [CONVENTIONAL_METHOD if self.networks else DEFAULT_SWARM]
            for network, network_settings in _pair_with_settings(networks):
                for method, method_settings in _pair_with_settings(methods):
                    swarm = None if method == CONVENTIONAL_METHOD else method
                    yield None, {"network": network, "swarm": swarm, **network_settings, **method_settings}
        if isinstance(self.models, Mapping):
            yield from self.models.items()
        elif isinstance(self.models, list | tuple):
            for description in self.models:
                yield None, description
        elif self.models is not None:
            raise InputError(
                f"models must be a list, or a mapping from names to models; got {self.models!r}."
            )

    def _build_model_spec(self, name: str | None, description: Any) -> ModelSpec:
        try:
            return ModelSpec.from_description(description, name, self.shared)
        except InputError as error:
            if name is None:
                raise
            raise InputError(f"Model {name!r}: {error}") from None

    def _validate_shared_settings(self, recipes: list[Recipe]) -> None:
        if not recipes:
            return
        for name, value in (self.shared or {}).items():
            is_unused = all(name in list_inapplicable_settings(recipe.network) for recipe in recipes)
            if is_unused and value != getattr(Recipe, name):
                raise InputError(f"{name}={value!r} does not apply to any of the networks in the study.")


def _pair_with_settings(names: Any) -> list[tuple[str, Mapping[str, Any]]]:
    """Normalize a name, a list of names, or a mapping from names to settings."""
    if isinstance(names, list | tuple):
        return [(name, {}) for name in names]
    if not isinstance(names, Mapping):
        return [(names, {})]
    for name, settings in names.items():
        if not isinstance(settings, Mapping | None):
            raise InputError(f"{name} takes a mapping of settings, such as {{hidden: 10}}; got {settings!r}.")
    return [(name, settings or {}) for name, settings in names.items()]


def _build_baselines(recipes: list[Recipe], outcome_type: type[Outcome]) -> list[ModelSpec]:
    """Return random search with the settings of the first swarm in ``recipes``, and the fixed baselines."""
    swarm_recipe = next((recipe for recipe in recipes if recipe.swarm), Recipe(swarm=DEFAULT_SWARM))
    random_search = ModelSpec.from_description(replace(swarm_recipe, swarm="random", swarm_options=None))
    descriptions: dict[str, Any] = {"Default ELM": {}}
    descriptions |= get_baselines(outcome_type)
    return [random_search, *(ModelSpec.from_description(descriptions[name], name) for name in descriptions)]


def _drop_duplicates(baselines: list[ModelSpec], models: list[ModelSpec]) -> list[ModelSpec]:
    """Return the ``baselines`` whose name and settings differ from those of all ``models``."""
    names = [model.name for model in models]
    settings = [model.to_dict() for model in models]
    return [
        baseline
        for baseline in baselines
        if baseline.name not in names and baseline.to_dict() not in settings
    ]
