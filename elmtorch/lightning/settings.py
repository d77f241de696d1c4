"""The settings of a data module, and construction of settings from keyword arguments."""

from dataclasses import dataclass, fields, is_dataclass
from typing import Any, Literal

from elmtorch.data import Source
from elmtorch.networks import NETWORKS, Network
from elmtorch.splits import Splitting
from elmtorch.training import Recipe
from elmtorch.utils.errors import InputError, validate_choice
from elmtorch.utils.references import Reference

# These would change the layer of a network instance, or its number of inputs in an inner fold.
LAYER_SHAPING_SETTINGS = ("members", "pca", "prune", "scale", "select_features")


@dataclass(kw_only=True)
class DataSettings(Splitting, Source):
    """A data set, and the split that a single fit uses.

    Args:
        fold: The zero-based index of the test fold, or "all" to train on every row. By default, fit holds
            out fold 0 (or the published test subset), and a model is scored on its held-out rows, or on every
            row of another data set.
        repeat: The zero-based index of the cross-validation repeat that contains the fold.
        val_share: The fraction of the training rows to hold out for early stopping and checkpoint
            selection. By default the published validation subset; else 0.2 if a callback monitors a val_
            metric, and 0 otherwise.
        skip_seen: When scoring, exclude the rows and patients that the model was trained on, instead of
            raising an error.
    """

    fold: int | Literal["all"] | None = None
    repeat: int = 0
    val_share: float | None = None
    skip_seen: bool = False

    def to_source(self) -> Source:
        """Return the settings that describe how to read the data."""
        return Source(**self._get_field_values(Source))

    def to_splitting(self) -> Splitting:
        """Return the settings that describe how to split the data."""
        return Splitting(**self._get_field_values(Splitting))

    def _get_field_values(self, base_class: type) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(base_class)}


def build_settings[Settings](settings_class: type[Settings], keywords: dict[str, Any]) -> Settings:
    """Instantiate a dataclass, and suggest the closest field name for an unknown keyword.

    Args:
        settings_class: The dataclass.
        keywords: Field values by name. The value of a nested dataclass may be a dict.
    """
    field_types: dict[str, Any] = {field.name: field.type for field in fields(settings_class)}  # type: ignore[arg-type]
    for name in keywords:
        validate_choice("setting", name, field_types)
    nested_settings = {
        name: build_settings(field_types[name], value)
        for name, value in keywords.items()
        if isinstance(value, dict) and is_dataclass(field_types[name])
    }
    return settings_class(**keywords | nested_settings)


def build_recipe(network: str | Network, keywords: dict[str, Any]) -> Recipe:
    """Return the recipe that trains a network.

    Args:
        network: Its name, or an instance, which provides the architecture and the initial weights.
        keywords: The other fields of ``Recipe``, by name.
    """
    if isinstance(network, str):
        return build_settings(Recipe, keywords | {"network": network})
    name, architecture = _describe_network(network)
    for setting in (*LAYER_SHAPING_SETTINGS, *architecture):
        default = getattr(Recipe, setting)
        if keywords.get(setting, default) not in (default, architecture.get(setting, default)):
            raise InputError(
                f"{setting}={keywords[setting]!r} conflicts with the fixed layer of the "
                f"{type(network).__name__} instance. Use network={name!r} instead."
            )
    return build_settings(Recipe, keywords | architecture | {"network": Reference.from_target(network, name)})


def _describe_network(network: Network) -> tuple[str, dict[str, Any]]:
    """Return the name of the network's class, and the ``Recipe`` fields that give its architecture."""
    names_by_class = {network_class: name for name, network_class in NETWORKS.items()}
    name = next((names_by_class[base] for base in type(network).__mro__ if base in names_by_class), None)
    if name is not None:
        architecture = dict(network.arguments)
        del architecture["in_features"], architecture["out_features"]
        if set(architecture) <= set(network.list_setting_names()):
            return name, architecture
    raise InputError(
        f"network must be a name, or an ELM, RVFL, DeepELM, FLANN, RBFN or BPNN; got "
        f"{type(network).__name__}. "
        "To use any other module as frozen features, pass it as extractor."
    )
