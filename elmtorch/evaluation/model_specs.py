"""The specification of one model in a study, parsed from the user's description."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from itertools import product
from math import prod
from typing import Any, Literal, Self

from elmtorch.outcomes import Outcome
from elmtorch.training.config import CommonSettings, Recipe, filter_applicable_settings
from elmtorch.transforms.extractor import EXTRACTOR_SETTINGS, ImageSettings
from elmtorch.utils.errors import InputError, validate_choice
from elmtorch.utils.serialization import to_json_types

# sklearn_adapter is imported where it is used: scikit-learn is slow to import, and recipes do not need it.

MAX_GRID_POINTS = 2000  # every point is fitted in every inner fold, so a larger grid is likely a mistake

_RECIPE_SETTINGS = tuple(recipe_field.name for recipe_field in fields(Recipe))
_MODEL_LEVEL_KEYS = ("estimator", "features", "tune", "sweep")


@dataclass(kw_only=True)
class ModelSpec:
    """A model to fit in each fold.

    Attributes:
        name: The model's name in the output.
        learner: A ``Recipe``, or an unfitted scikit-learn estimator.
        grid: The candidate values of each setting that is tuned on inner folds.
        is_sweep: Whether each grid point is also scored as a separate model.
        sweep_point: For such a separate model, its grid point.
        sweep_name: For such a separate model, the name of the tuned model.
        image_settings: The settings of the model's own feature extractor, if it has one.
        modality: For data with both images and table columns, the only one that the model uses.
        training_fraction: For a point of the learning curve, the fraction of the training groups to fit on.
        features: The only table columns that the model uses, or None for all.
        is_score: Whether its one feature is an existing clinical score.
    """

    name: str
    learner: Any
    grid: dict[str, list[Any]] = field(default_factory=dict)
    is_sweep: bool = False
    sweep_point: dict[str, Any] = field(default_factory=dict)
    sweep_name: str | None = None
    image_settings: dict[str, Any] = field(default_factory=dict)
    modality: Literal["images", "columns"] | None = None
    training_fraction: float | None = None
    features: list[str] | None = None
    is_score: bool = False

    @property
    def has_model_file(self) -> bool:
        """Whether an external validation saves the model, which a scikit-learn estimator does not allow."""
        is_derived = self.sweep_point or self.training_fraction is not None or self.modality == "columns"
        return isinstance(self.learner, Recipe) and not is_derived

    @classmethod
    def from_description(
        cls, description: Any, name: str | None = None, shared_settings: Mapping[str, Any] | None = None
    ) -> Self:
        """Parse and validate the description of a model.

        Args:
            description: A ``Recipe``, a scikit-learn estimator, a mapping, or None for the default ELM. A
                mapping has either a recipe's settings, or ``estimator`` (an object or a class path) and
                ``arguments``. It may add ``tune`` or ``sweep`` (a list of values for each of some settings),
                ``features`` (the only columns to use) and ``images`` (the settings of another extractor).
            name: The model's name. By default, the recipe's name or the estimator's class name.
            shared_settings: Defaults for a recipe that is given as a mapping, where its network accepts them.

        Raises:
            InputError: If a setting or a grid value is invalid.
        """
        if description is None or isinstance(description, Mapping):
            settings = dict(description or {})
        else:
            settings = {"estimator": description}
        if "tune" in settings and "sweep" in settings:
            raise InputError("Set tune or sweep, not both. A sweep includes tuning.")
        is_sweep = "sweep" in settings
        image_settings = _parse_image_settings(settings.pop("images", None) or {})
        features = _parse_features(settings.pop("features", None))
        grid_key = "sweep" if is_sweep else "tune"
        grid = _parse_grid(grid_key, settings.pop(grid_key, None) or {})
        if "estimator" in settings:
            learner = _parse_estimator(settings)
        else:
            first_point = {setting: values[0] for setting, values in grid.items()}
            learner = _parse_recipe(settings | first_point, shared_settings or {})
        model = cls(
            name=_get_default_name(learner, grid) if name is None else str(name),
            learner=learner,
            grid=grid,
            is_sweep=is_sweep,
            image_settings=image_settings,
            features=features,
        )
        for point in model.list_grid_points():
            model.build_learner(point)  # raises for an invalid value
        return model

    def validate_outcome(self, outcome: Outcome) -> None:
        """Raise ``InputError`` if the model cannot predict ``outcome``."""
        try:
            if isinstance(self.learner, Recipe):
                for point in self.list_grid_points():
                    outcome.validate_settings(vars(self.build_learner(point)))
            else:
                from elmtorch.evaluation.sklearn_adapter import validate_estimator_type

                validate_estimator_type(self.learner, outcome)
        except InputError as error:
            raise InputError(f"Model {self.name!r}: {error}") from None

    def list_grid_points(self) -> list[dict[str, Any]]:
        """Return every combination of the values in ``grid``. An empty grid has one empty point."""
        return [dict(zip(self.grid, values, strict=True)) for values in product(*self.grid.values())]

    def build_learner(self, point: Mapping[str, Any]) -> Any:
        """Return an unfitted copy of ``learner`` with the settings of the grid point ``point``."""
        if isinstance(self.learner, Recipe):
            settings = {**_get_recipe_settings(self.learner), **point}
            return _build_recipe(filter_applicable_settings(settings) if "network" in point else settings)
        from elmtorch.evaluation.sklearn_adapter import clone_with_settings

        return clone_with_settings(self.learner, point)

    def expand_sweep(self) -> list[Self]:
        """Return this model and, if it is a sweep, one more model for each grid point."""
        if not (self.is_sweep and self.grid):
            return [self]
        tuned_model = replace(self, name=f"{self.name} (picked by inner folds)", is_sweep=False)
        models = [tuned_model]
        for point in self.list_grid_points():
            assignments = ", ".join(f"{setting}={value}" for setting, value in point.items())
            point_model = type(self)(
                name=f"{self.name} ({assignments})",
                learner=self.build_learner(point),
                sweep_point=point,
                sweep_name=tuned_model.name,
                image_settings=self.image_settings,
                features=self.features,
            )
            models.append(point_model)
        return models

    def to_dict(self) -> dict[str, Any]:
        """Return the settings as JSON types, under their keys in ``results.json``."""
        if isinstance(self.learner, Recipe):
            settings = _get_recipe_settings(self.learner)
        else:
            estimator_class = type(self.learner)
            public_module, _, _ = estimator_class.__module__.partition("._")
            settings = {
                "estimator": f"{public_module}.{estimator_class.__name__}",
                "arguments": self.learner.get_params(False),
            }
        optional_settings = {
            "tune": self.grid,
            "images": self.image_settings,
            "only": self.modality,
            "features": self.features,
            "score": self.is_score,
        }
        settings |= {key: value for key, value in optional_settings.items() if value}
        return to_json_types(settings)


def _get_default_name(learner: Any, grid: Mapping[str, list[Any]]) -> str:
    if not isinstance(learner, Recipe):
        return type(learner).__name__
    if "swarm" in grid:  # the swarm differs between folds, so "ELM-SSA" becomes "ELM"
        return learner.name.partition("-")[0]
    return learner.name


def _parse_features(names: Any) -> list[str] | None:
    if names is None:
        return None
    is_collection = isinstance(names, Iterable) and not isinstance(names, str | Mapping)
    features = list(names) if is_collection else [names]
    if not features or not all(isinstance(name, str) for name in features):
        raise InputError(f"features takes a non-empty list of column names; got {names!r}.")
    return features


def _parse_image_settings(settings: Any) -> dict[str, Any]:
    if not isinstance(settings, Mapping):
        raise InputError(f"images takes a mapping of settings, such as {{backbone: none}}; got {settings!r}.")
    for name in settings:
        validate_choice("extractor setting", name, EXTRACTOR_SETTINGS)
    try:
        ImageSettings(**settings).resolve_defaults()
    except TypeError, AttributeError:
        raise InputError(f"images has a value of the wrong type: {dict(settings)}.") from None
    return dict(settings)


def _parse_grid(grid_key: str, description: Any) -> dict[str, list[Any]]:
    """Validate the value of ``grid_key``, which is "tune" or "sweep"."""
    if not isinstance(description, Mapping):
        raise InputError(
            f"{grid_key} takes a list of values for each setting, such as {{hidden: [10, 50]}}; "
            f"got {description!r}."
        )
    grid = {}
    for setting, values in description.items():
        candidates = []
        if isinstance(values, Iterable) and not isinstance(values, str | Mapping):
            candidates = list(values.tolist() if hasattr(values, "tolist") else values)
        if not candidates:
            raise InputError(f"{grid_key} needs a non-empty list of values for {setting}; got {values!r}.")
        grid[setting] = candidates
    point_count = prod(map(len, grid.values()))
    if point_count > MAX_GRID_POINTS:
        raise InputError(f"{grid_key} has {point_count} combinations; the limit is {MAX_GRID_POINTS}.")
    return grid


def _parse_recipe(settings: dict[str, Any], shared_settings: Mapping[str, Any]) -> Recipe:
    network = settings.get("network", shared_settings.get("network"))
    return _build_recipe(filter_applicable_settings(shared_settings, network) | settings)


def _parse_estimator(settings: dict[str, Any]) -> Any:
    """Return the learner for the keys ``estimator`` and ``arguments``."""
    for key in settings:
        if key not in ("estimator", "arguments"):
            raise InputError(f"An estimator's settings go under arguments, as in arguments: {{{key}: ...}}.")
    arguments = settings.get("arguments") or {}
    if not isinstance(arguments, Mapping):
        raise InputError(f"arguments takes a mapping of settings, such as {{C: 1}}; got {arguments!r}.")
    if isinstance(settings["estimator"], Recipe):
        return _build_recipe({**_get_recipe_settings(settings["estimator"]), **arguments})
    from elmtorch.evaluation.sklearn_adapter import build_estimator

    estimator = build_estimator(settings["estimator"], arguments)
    if isinstance(estimator, CommonSettings):
        # elmtorch's estimators run as recipes, which do their own preprocessing and grouped inner splits.
        return _build_recipe(_get_recipe_settings(estimator))
    return estimator


def _get_recipe_settings(learner: CommonSettings) -> dict[str, Any]:
    """Return the fields of ``Recipe`` that a recipe or an elmtorch estimator has."""
    return {name: getattr(learner, name) for name in _RECIPE_SETTINGS if hasattr(learner, name)}


def _build_recipe(settings: Mapping[str, Any]) -> Recipe:
    for name in settings:
        validate_choice("setting", name, [*_RECIPE_SETTINGS, *_MODEL_LEVEL_KEYS])
        if name in _MODEL_LEVEL_KEYS:
            raise InputError(f"{name} belongs under one model, not among shared or swept settings.")
    recipe = Recipe(**settings)
    recipe.import_custom_code()
    return recipe
