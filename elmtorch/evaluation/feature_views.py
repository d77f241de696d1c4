"""The features of a data set as one model uses them: from another extractor, or from some columns."""

from collections.abc import Collection, Sequence
from dataclasses import asdict, replace
from typing import Any

import torch

from elmtorch.data.samples import Samples
from elmtorch.data.text import normalize_names
from elmtorch.dictionary import describe_reason
from elmtorch.evaluation.model_specs import ModelSpec
from elmtorch.transforms.extractor import EXTRACTOR_SETTINGS, ImageSettings
from elmtorch.utils.errors import InputError, format_setting, validate_choice


def build_modality_ablations(model: ModelSpec, samples: Samples) -> list[ModelSpec]:
    """Return copies of ``model`` for the images alone and the columns alone, if ``samples`` has both."""
    if not samples.schema.is_fused or model.modality is not None:
        return []
    return [
        replace(model, name=f"{model.name}, images alone", modality="images"),
        replace(model, name=f"{model.name}, columns alone", modality="columns"),
    ]


def select_model_features(samples: Samples, model: ModelSpec) -> Samples:
    """Return ``samples`` with the features that ``model`` uses. Labels and groups are unchanged."""
    if model.modality == "images":
        samples = select_table_columns(samples, [])
    elif model.features is not None:
        samples = select_table_columns(samples, model.features)
    if model.modality == "columns":
        table_features = samples.features[:, : len(samples.schema.columns)]
        schema = replace(samples.schema, images=None)
        return replace(samples, features=table_features, augmented=None, schema=schema)
    return _extract_image_features(samples, model) if model.image_settings else samples


def select_table_columns(samples: Samples, names: Collection[str]) -> Samples:
    """Return ``samples`` as if only some table columns had been read as features. Image features remain.

    Args:
        samples: The data set.
        names: Names in ``samples.schema.sources``.
    """
    schema = samples.schema
    excluded_names = set(schema.sources).difference(names)
    if not excluded_names:
        return samples
    column_indices = [
        index for index, column in enumerate(schema.columns) if column.source not in excluded_names
    ]
    image_indices = range(len(schema.columns), samples.features.shape[1])  # they follow the table columns
    indices = [*column_indices, *image_indices]
    exclusion: dict[str, Any] = {
        "role": "excluded",
        "reason": "not_listed",
        "levels": None,
        "value_labels": {},
    }
    schema = replace(
        schema,
        columns=[schema.columns[index] for index in column_indices],
        dictionary=schema.dictionary.update_entries(dict.fromkeys(excluded_names, exclusion)),
    )
    augmented = None if samples.augmented is None else samples.augmented[..., indices]
    return replace(samples, features=samples.features[:, indices], augmented=augmented, schema=schema)


def resolve_model_features(model: ModelSpec, samples: Samples, withheld_names: Collection[str]) -> ModelSpec:
    """Return ``model`` with its features spelled and ordered as in a data set.

    Args:
        model: The model.
        samples: The data set.
        withheld_names: The columns that a model uses only if it lists them, as with a clinical score.
    """
    sources = samples.schema.sources
    if model.features is not None:
        try:
            listed_names = find_feature_columns(model.features, samples)
        except InputError as error:
            raise InputError(f"Model {model.name!r}: {error}") from None
        features = [name for name in sources if name in listed_names]
        is_fused_score = model.is_score and samples.schema.is_fused
        return replace(model, features=features, modality="columns" if is_fused_score else model.modality)
    if not withheld_names:
        return model
    if features := [name for name in sources if name not in withheld_names]:
        return replace(model, features=features)
    if samples.schema.images is None:
        raise InputError(f"Model {model.name!r} has no features: every column of {samples.name} is a score.")
    return replace(model, modality="images")


def find_feature_columns(names: Sequence[str], samples: Samples) -> list[str]:
    """Return the name in ``samples.schema.sources`` of each of ``names``, which may differ in case.

    Args:
        names: Column names, as the user gave them.
        samples: The data set.
    """
    sources = samples.schema.sources
    source_by_key = dict(zip(normalize_names(sources), sources, strict=True))
    entry_by_name = {entry.name: entry for entry in samples.schema.dictionary.columns}
    matches = []
    for name, key in zip(names, normalize_names(names), strict=True):
        match = name if name in sources else source_by_key.get(key, name)
        if match not in sources and (entry := entry_by_name.get(match)):
            advice = f" To read it, use {format_setting('keep', [name])}." if entry.role == "excluded" else ""
            raise InputError(
                f"Column {name!r} is not a feature of {samples.name}: its role is {entry.role!r} "
                f"({describe_reason(entry.reason)}).{advice}"
            )
        validate_choice("column", match, sources)
        matches.append(match)
    return matches


def _extract_image_features(samples: Samples, model: ModelSpec) -> Samples:
    """Read the images again, with the extractor of ``model.image_settings``."""
    from elmtorch.data.images.viewing import recompute_features

    if samples.schema.images is None or not samples.slices:
        raise InputError(
            f"Model {model.name!r} sets images={model.image_settings}, but {samples.name} has no image files."
        )
    values: dict[str, Any] = samples.schema.images | dict.fromkeys(EXTRACTOR_SETTINGS) | model.image_settings
    settings = ImageSettings(**values)
    image_features = recompute_features(samples.slices, settings)  # [samples, 1 + augmented copies, features]
    table_features = samples.features[:, None, : len(samples.schema.columns)]
    table_features = table_features.expand(-1, image_features.shape[1], -1)
    features = torch.cat([table_features, image_features.to(table_features)], dim=2)
    return replace(
        samples,
        features=features[:, 0],
        augmented=features[:, 1:] if settings.augment else None,
        schema=replace(samples.schema, images=asdict(settings.resolve_defaults())),
    )
