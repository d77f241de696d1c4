"""Model settings. YAML files, checkpoints and the estimators all use these field names."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Any, Literal, get_args, get_origin, get_type_hints

from elmtorch.functional.losses import LOSSES
from elmtorch.networks import NETWORKS, Network
from elmtorch.swarms.registry import get_swarm_settings, make_swarm
from elmtorch.utils.errors import InputError, validate_choice
from elmtorch.utils.references import Reference, is_user_defined, resolve_reference
from elmtorch.utils.serialization import to_builtin_types

Activation = Literal["sigmoid", "sine", "tribas", "radbas", "hardlim", "tanh", "relu"]


@dataclass(kw_only=True, eq=False, repr=False)
class CommonSettings:
    """Settings that apply to every network.

    Args:
        scaling: "robust" compresses outliers and skew before the z-score, "standard" is the z-score alone.
            "auto" is "robust", except for images and for the unregularized ELM.
        pca: Keep the principal components that explain this fraction of the variance.
        swarm: Tune the network with "ssa", "pso", "de", "srlpso", "gwo", "woa", "hho", "ga", "lshade",
            "cmaes" or "random" search, or with a custom swarm or optimizer, given as module.Name.
        swarm_options: Keyword arguments of the swarm, such as {leaders: 1}.
        population: Number of candidates in each generation.
        iterations: Number of generations after the first.
        fitness: The loss that a swarm minimizes: "error", "balanced_error", "f1", "auc", "log_loss", "mse",
            "mae", or a custom function, given as module.name. "auto" is "mse"; a regularized ELM measures
            it against the default ELM's scores instead of the labels.
        validation: Where fitness is measured: on the "train" rows, by leave-one-out ("loo"), or on this
            held-out fraction of them. "auto" is "loo" for a closed-form readout, otherwise "train".
        select_features: Select the input columns with a swarm before training.
        random_state: Seed of the weights, the swarm and the inner splits.
    """

    scaling: Literal["auto", "robust", "standard", "none"] = "auto"
    pca: float | None = None
    swarm: str | None = None
    swarm_options: dict[str, Any] | None = None
    population: int = 50
    iterations: int = 100
    fitness: str = "auto"
    validation: Literal["auto", "train", "loo"] | float = "auto"
    select_features: bool = False
    random_state: int = 0


@dataclass(kw_only=True, eq=False, repr=False)
class DecisionSettings:
    """Settings that convert scores into probabilities and classes.

    Args:
        calibration: What is fitted to held-out scores: a slope and offsets ("logistic"), or only a slope,
            which preserves the predicted classes ("temperature"). "auto" is "temperature" for the
            unregularized ELM, otherwise "logistic". With "none", outputs rank samples but are not
            probabilities, regression has no prediction interval, and survival curves are uncalibrated.
        class_weight: "balanced", or a weight for each class name.
        sensitivity: With two classes, set the decision threshold to reach this sensitivity.
    """

    calibration: Literal["auto", "logistic", "temperature", "none"] = "auto"
    class_weight: Literal["balanced"] | dict[Any, float] | None = None
    sensitivity: float | None = None


@dataclass(kw_only=True, eq=False, repr=False)
class HiddenSizeSettings:
    """The size of a hidden layer.

    Args:
        hidden: Number of hidden nodes. By default an ELM's width depends on the data, and a swarm adds
            nodes while they lower the loss. The unregularized, pruned, RVFL and deep ELMs default to 50,
            and RBFN and BPNN to 10.
    """

    hidden: int | None = None


@dataclass(kw_only=True, eq=False, repr=False)
class HiddenLayerSettings(HiddenSizeSettings):
    """Settings of a hidden layer.

    Args:
        activation: Activation function of the hidden nodes. By default "sine" for the self-tuned ELM,
            "tanh" for nodes that a swarm adds, otherwise "sigmoid".
    """

    activation: Activation | None = None


@dataclass(kw_only=True, eq=False, repr=False)
class RidgeSettings:
    """Settings of a readout that is solved in closed form.

    Args:
        ridge: L2 penalty on the readout; by default selected by leave-one-out. 0 gives the original,
            unregularized ELM: weights in [-1, 1] and a pseudo-inverse.
        scale: Standard deviation of the hidden nodes' input, or the kernel's inverse width; by default
            selected by leave-one-out.
    """

    ridge: float | None = None
    scale: float | None = None


@dataclass(kw_only=True, eq=False, repr=False)
class ELMSettings(RidgeSettings, HiddenLayerSettings):
    """Settings of an ELM.

    Args:
        members: Number of ELMs to average, each with an independent hidden layer.
    """

    members: int = 1


@dataclass(kw_only=True, eq=False, repr=False)
class PruningSettings(ELMSettings):
    """Settings of an ELM with one hidden layer.

    Args:
        prune: Keep only the nodes that lower the leave-one-out error.
    """

    prune: bool = False


@dataclass(kw_only=True, eq=False, repr=False)
class DepthSettings(ELMSettings):
    """Settings of a deep ELM.

    Args:
        layers: Number of hidden layers, each of ``hidden`` nodes.
    """

    layers: int = 3


@dataclass(kw_only=True, eq=False, repr=False)
class GradientDescentSettings:
    """Settings of gradient descent.

    Args:
        learning_rate: Step size, on half the mean squared error.
        momentum: Fraction of the previous step that is added to the next.
        epochs: Number of full-batch steps.
    """

    learning_rate: float = 0.5
    momentum: float = 0.9
    epochs: int = 300


@dataclass(kw_only=True, eq=False, repr=False)
class ExpansionSettings:
    """Settings of FLANN's basis expansion.

    Args:
        expansion: The family of basis functions that each input is expanded into.
        terms: Number of basis functions for each input.
    """

    expansion: Literal["trigonometric", "chebyshev", "legendre"] = "trigonometric"
    terms: int = 8


@dataclass(kw_only=True)
class Recipe(
    ExpansionSettings,
    GradientDescentSettings,
    DecisionSettings,
    CommonSettings,
    DepthSettings,
    PruningSettings,
):
    """A network and its training settings.

    Args:
        network: "elm", "rvfl", "deep_elm", "kernel_elm", "flann", "rbfn" or "bpnn". A setting that does not
            apply to the network raises ``InputError``.
    """

    network: str = "elm"

    def __post_init__(self) -> None:
        self.swarm, self.swarm_options = get_swarm_settings(self.swarm, self.swarm_options)
        if callable(self.fitness):
            self.fitness = Reference.from_target(self.fitness)
        if not is_user_defined(self.fitness):
            validate_choice("fitness", self.fitness, ["auto", *LOSSES])
        # Only NumPy values and containers are converted, so that a Reference keeps its target.
        vars(self).update(to_builtin_types(vars(self), convert_leaf=lambda leaf: leaf))
        self._validate_choices()
        self._validate_ranges()
        self._validate_class_weight()
        self._validate_swarm()
        self._validate_network()

    @property
    def name(self) -> str:
        """A short display name, such as "ELM-SSA"."""
        network_name = self.network.upper().replace("KERNEL_", "Kernel ").replace("DEEP_", "Deep ")
        if self.prune:
            network_name = f"Pruned {network_name}"
        if not self.swarm:
            return network_name
        swarm_name = self.swarm.rpartition(".")[2]
        is_acronym = swarm_name == self.swarm and swarm_name != "random"
        return f"{network_name}-{swarm_name.upper() if is_acronym else swarm_name}"

    @property
    def network_class(self) -> type[Network]:
        """The class that ``network`` names."""
        return NETWORKS[self.network]

    @property
    def initial_network(self) -> Network | None:
        """The user's instance that training starts from, if ``network`` is a ``Reference`` to one."""
        return getattr(self.network, "target", None)

    def import_custom_code(self) -> None:
        """Import any custom swarm or fitness function, so that an invalid one fails before training."""
        if is_user_defined(self.fitness):
            resolve_reference(self.fitness)
        if self.swarm is None:
            return
        min_population = make_swarm(self.swarm, self.swarm_options).min_population_size
        if self.population < min_population:
            raise InputError(
                f"population must be at least {min_population} for swarm={self.swarm!r}; "
                f"got {self.population}."
            )

    def _validate_choices(self) -> None:
        validate_choice("network", self.network, NETWORKS)
        for name, choices in _CHOICES.items():
            validate_choice(name, getattr(self, name), choices)
        if self.activation is not None:
            validate_choice("activation", self.activation, get_args(Activation))

    def _validate_ranges(self) -> None:
        for name, valid_range in _RANGES.items():
            value = getattr(self, name)
            is_optional = getattr(Recipe, name) is None
            if value is None and is_optional:
                continue
            if name == "validation" and isinstance(value, str):
                validate_choice(name, value, ["auto", "train", "loo"])
            elif isinstance(value, bool) or value not in valid_range:
                raise InputError(f"{name} must be {valid_range.description}; got {value!r}.")

    def _validate_class_weight(self) -> None:
        if isinstance(self.class_weight, dict):
            if not all(weight in _POSITIVE_RANGE for weight in self.class_weight.values()):
                raise InputError(f"Each class_weight must be a number above 0; got {self.class_weight}.")
        elif self.class_weight is not None:
            validate_choice("class_weight", self.class_weight, ["balanced"])

    def _validate_swarm(self) -> None:
        # Custom code is imported only for training: a recipe from stored results may name a missing module.
        if not (is_user_defined(self.swarm) or is_user_defined(self.fitness)):
            self.import_custom_code()
        if not isinstance(self.swarm_options or {}, dict) or not _is_serializable(self.swarm_options):
            raise InputError(
                f"swarm_options must map names to numbers, strings, lists or mappings; "
                f"got {self.swarm_options!r}."
            )
        if self.swarm is None and self.swarm_options:
            raise InputError(f"swarm_options={self.swarm_options!r} requires a swarm; got swarm=None.")
        if self.swarm and self.validation == "loo" and not self.network_class.solves_readout:
            raise InputError(
                f"validation='loo' requires a closed-form readout, which network={self.network!r} does not "
                "have. Use 'train' or a fraction."
            )

    def _validate_network(self) -> None:
        for name in list_inapplicable_settings(self.network):
            if getattr(self, name) == getattr(Recipe, name):
                continue
            networks = [network for network in NETWORKS if name not in list_inapplicable_settings(network)]
            raise InputError(
                f"{name} does not apply to the network {self.network!r}, only to: {', '.join(networks)}."
            )
        self.network_class.validate_settings(bool(self.swarm), **vars(self))


def list_inapplicable_settings(network: object) -> list[str]:
    """Return the names of the settings that apply only to other networks.

    Args:
        network: Name of a network. An unknown name gives an empty list.
    """
    network_class = NETWORKS.get(str(network))
    if network_class is None:
        return []
    readout_settings = RidgeSettings if network_class.solves_readout else GradientDescentSettings
    applicable_names = {*network_class.list_setting_names(), *_list_field_names(readout_settings)}
    if network_class.has_random_layer:
        applicable_names.add("members")
    return [name for name in _NETWORK_SPECIFIC_SETTINGS if name not in applicable_names]


def filter_applicable_settings(settings: Mapping[str, Any], network: object = None) -> dict[str, Any]:
    """Return ``settings`` without those that apply only to other networks.

    Args:
        settings: Values of ``Recipe`` fields, by name.
        network: Name of the network. By default the one in ``settings``.
    """
    inapplicable_names = list_inapplicable_settings(network or settings.get("network", Recipe.network))
    return {name: value for name, value in settings.items() if name not in inapplicable_names}


def _list_field_names(*settings_classes: type) -> list[str]:
    names = [field.name for settings_class in settings_classes for field in fields(settings_class)]
    return list(dict.fromkeys(names))


def _is_serializable(value: Any) -> bool:
    if isinstance(value, dict):
        return _is_serializable([*value.keys(), *value.values()])
    if isinstance(value, list):
        return all(map(_is_serializable, value))
    return type(value) in (bool, int, float, str, type(None))


@dataclass(frozen=True)
class _Range:
    """The valid values of a numeric setting, and their description in an error message."""

    number_type: type
    description: str
    is_within_bounds: Callable[[Any], bool]

    def __contains__(self, value: object) -> bool:
        return isinstance(value, self.number_type) and self.is_within_bounds(value)


_NETWORK_SPECIFIC_SETTINGS = _list_field_names(
    PruningSettings, DepthSettings, GradientDescentSettings, ExpansionSettings
)
_CHOICES = {
    **{name: get_args(hint) for name, hint in get_type_hints(Recipe).items() if get_origin(hint) is Literal},
    "select_features": (False, True),
    "prune": (False, True),
}
_COUNT_RANGE = _Range(Integral, "an integer from 1 to 1,000,000", lambda value: 1 <= value <= 10**6)
_POSITIVE_RANGE = _Range(Real, "a number above 0", lambda value: 0 < value < math.inf)
_FRACTION_RANGE = _Range(Real, "a fraction above 0 and at most 1", lambda value: 0 < value <= 1)
_RANGES = {
    "hidden": _Range(Integral, "an integer from 1 to 20,000", lambda value: 1 <= value <= 20_000),
    "population": _COUNT_RANGE,
    "iterations": _COUNT_RANGE,
    "members": _COUNT_RANGE,
    "epochs": _COUNT_RANGE,
    "terms": _COUNT_RANGE,
    "scale": _POSITIVE_RANGE,
    "learning_rate": _POSITIVE_RANGE,
    "pca": _FRACTION_RANGE,
    "sensitivity": _FRACTION_RANGE,
    "layers": _Range(Integral, "an integer from 2 to 50", lambda value: 2 <= value <= 50),
    "ridge": _Range(Real, "a number of at least 0", lambda value: 0 <= value < math.inf),
    "momentum": _Range(Real, "at least 0 and below 1", lambda value: 0 <= value < 1),
    "validation": _Range(Real, "'train', 'loo' or a fraction between 0 and 1", lambda value: 0 < value < 1),
    "random_state": _Range(Integral, "an integer of at least 0", lambda value: 0 <= value < 2**63),
}
