"""Loading of a torch ``Dataset``, or a tensor or array of images, as features."""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import replace
from itertools import chain
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import ConcatDataset, IterableDataset, Subset

from elmtorch.data.assemble import create_argument_source
from elmtorch.data.grouping.grouping import GroupingOptions
from elmtorch.data.grouping.id_candidates import IdSource, Prior, create_path_sources, create_pattern_sources
from elmtorch.data.grouping.name_hints import is_identifier_name, is_patient_name
from elmtorch.data.images.augmentation import Augmentation
from elmtorch.data.images.builder import ImageSamplesBuilder
from elmtorch.data.images.discovery import is_image
from elmtorch.data.images.encoder import EncodedImage, ImageEncoder, NamedImage, to_float_tensor
from elmtorch.data.images.inputs import build_inputs
from elmtorch.data.images.readers.base import DecodedImage, to_channels_first
from elmtorch.data.images.readers.intensity import normalize_high_depth_image
from elmtorch.data.images.readers.raster import convert_pillow_image
from elmtorch.data.labels import RawLabels, encode_labels
from elmtorch.data.multilabel import join_label_collections, split_label_matrix
from elmtorch.data.samples import Inputs, Samples
from elmtorch.data.source import Source
from elmtorch.data.tables.encoder import EMPTY_ROW_FLAG
from elmtorch.data.tables.loading import load_table_samples
from elmtorch.data.tables.readers import read_array
from elmtorch.outcomes import OUTCOMES
from elmtorch.schema import Schema
from elmtorch.transforms import ImageSettings, build_extractor
from elmtorch.transforms.extractor import CUSTOM_BACKBONE
from elmtorch.utils.batch_keys import GROUP_KEYS, INPUT_KEYS, LABEL_KEYS, get_batch_value
from elmtorch.utils.errors import InputError, validate_choice

DATASET_NAME = "dataset"
PIXEL_RANGE_TOLERANCE = 0.01  # the user's own interpolation may overshoot [0, 1] slightly
MAX_CHANNELS = 4  # a longer first axis is the height of a channels-last image


def load_dataset_samples(
    data: Any,
    labels: Iterable[object] | None = None,
    groups: Iterable[object] | None = None,
    *,
    settings: ImageSettings | None = None,
    extractor: nn.Module | None = None,
    augmentation: Augmentation | None = None,
    reference_schema: Schema | None = None,
    source: Source | None = None,
    time: Any = None,
) -> Samples:
    """Load labelled items. Only the features of images are retained, not their pixels.

    An item is an input, a tuple ``(input, label)``, or a dict with "image", "label" and optionally "patient",
    a path or other IDs. An input is a Pillow image, ``[channels, H, W]`` or ``[H, W]`` pixels, or a row.
    With ``extractor``, it may also be a ``[channels, depth, H, W]`` volume.

    Args:
        data: A map-style or iterable collection of items.
        labels: The label of each item. By default the items' own labels.
        groups: The patient ID of each item. By default it is inferred from the items.
        settings: The settings for feature extraction.
        extractor: A module to use instead of the one that ``settings`` describes.
        augmentation: A transform to use instead of the default augmentation.
        reference_schema: The schema of a trained model, whose columns, classes and image settings apply.
        source: The settings for labels and grouping. Its ``path`` is ignored.
        time: The follow-up time of each item, or its key in the items. For survival, "time" by default.
    """
    source = source or Source()
    reference_outcome = reference_schema.outcome if reference_schema else None
    outcome_type = type(reference_outcome) if reference_outcome else OUTCOMES.get(source.outcome or "")
    if time is None and outcome_type and "time" in outcome_type.label_types:
        time = "time"
    reader = _ItemReader(data, labels, groups, time)
    inputs, are_rows = _detect_rows(reader.iterate_inputs())
    if are_rows:
        return _load_row_samples(reader, inputs, source, reference_schema)

    builder = ImageSamplesBuilder(settings or ImageSettings(), reference_schema, extractor, augmentation)
    input_passes = iter([inputs, reader.iterate_inputs()])  # the second runs only to correct the bit depth

    def encode_next_pass(pass_settings: ImageSettings) -> list[EncodedImage]:
        return builder.encoder.encode_images(_iterate_images(next(input_passes), pass_settings))

    records = builder.encode_dataset(encode_next_pass)
    if not records:
        raise InputError(
            "The images differ in bit depth and can be iterated only once. Set bits, such as 12."
        )
    sample_ids = [record.sample_id for record in records]
    label_values = reader.get_labels()
    group_values = reader.get_groups()
    raw_labels = RawLabels.from_values(label_values, sample_ids, reader.pop_times())
    encoded_labels = encode_labels(raw_labels, source, reference_outcome)
    has_path_pattern = source.patient_pattern is not None and group_values is None
    id_sources = _create_item_sources(data, pd.DataFrame(reader.metadata), label_values, has_path_pattern)
    if group_values is not None:
        id_sources.insert(0, create_argument_source(group_values, sample_ids))
    options = GroupingOptions(
        find_patients=source.group is None,
        patient_pattern=source.patient_pattern,
        not_patient=source.not_patient,
        near_duplicates=source.relatives,
    )
    return builder.build_samples(records, encoded_labels, id_sources, options, name=DATASET_NAME)


def load_dataset_inputs(
    data: Any, settings: ImageSettings | None, extractor: nn.Module | None = None
) -> Inputs:
    """Load items for prediction, and ignore any labels.

    Args:
        data: A collection of items, as for ``load_dataset_samples``.
        settings: The model's image settings, or None if it takes rows.
        extractor: A module to use instead of the one that ``settings`` describes.
    """
    inputs, are_rows = _detect_rows(value for value, _, _ in _iterate_items(data))
    if are_rows != (settings is None):
        expected, received = ("images", "rows of numbers") if are_rows else ("rows of numbers", "images")
        raise InputError(f"This model takes {expected}; got {received}.")
    if settings is None:
        rows = _stack_rows(inputs)
        return Inputs(
            features=torch.from_numpy(rows),
            ids=[str(index) for index in range(len(rows))],
            flags=[EMPTY_ROW_FLAG if is_empty else "" for is_empty in np.isnan(rows).all(axis=1)],
        )
    encoder = ImageEncoder(build_extractor(settings) if extractor is None else extractor, settings)
    return build_inputs(encoder.encode_images(_iterate_images(inputs, settings)))


def load_item_pixels(data: Any, index: int, settings: ImageSettings) -> Tensor:
    """Return the extractor's input for one item: ``[channels, H, W]`` float pixels.

    Args:
        data: A map-style collection of items, as for ``load_dataset_samples``.
        index: The index of the item.
        settings: The settings for decoding.
    """
    value, _, _ = next(_iterate_items([data[index]]))
    return to_float_tensor(_convert_image(value, settings).pixels)


class _ItemReader:
    """Streams the inputs of a data set, and collects the items' labels and metadata as it does so.

    The ``labels``, ``groups`` and ``time`` arguments take precedence over the items' own values.
    """

    def __init__(
        self, data: Any, labels: Iterable[object] | None, groups: Iterable[object] | None, time: Any
    ) -> None:
        self.data = data
        self.declared_labels = labels
        self.declared_groups = groups
        self.time = time
        self.item_labels: list[Any] = []
        self.metadata: list[dict[str, Any]] = []

    def iterate_inputs(self) -> Iterator[Any]:
        self.item_labels.clear()
        self.metadata.clear()
        for value, label, metadata in _iterate_items(self.data):
            self.item_labels.append(label)
            self.metadata.append(metadata)
            yield value

    def get_labels(self) -> list[Any]:
        if self.declared_labels is not None:
            return _convert_labels(self.declared_labels)
        if any(label is None for label in self.item_labels):
            raise InputError("The items have no labels. Pass labels=, or make each item (input, label).")
        return _map_to_class_names(_convert_labels(self.item_labels), self.data)

    def get_groups(self) -> list[Any] | None:
        if self.declared_groups is not None:
            return _to_scalars(self.declared_groups)
        keys = [key for key in self.metadata[0] if is_patient_name(key)]
        keys += [key for key in GROUP_KEYS if key in self.metadata[0]]
        return _to_scalars(metadata.get(keys[0]) for metadata in self.metadata) if keys else None

    def pop_times(self) -> list[Any] | None:
        """Return the follow-up times, and remove them from the metadata so that they are not read as IDs."""
        if self.time is None:
            return None
        if not isinstance(self.time, str):
            return _to_scalars(self.time)
        validate_choice("item key", self.time, self.metadata[0])
        return _to_scalars(metadata.pop(self.time, None) for metadata in self.metadata)


def _load_row_samples(
    reader: _ItemReader, inputs: Iterator[Any], source: Source, reference_schema: Schema | None
) -> Samples:
    """Load rows of numbers as a table, with the items' metadata as candidate ID columns."""
    table = read_array(_stack_rows(inputs, len(reference_schema.columns) if reference_schema else None))
    labels = reader.get_labels()
    groups = reader.get_groups()
    times = reader.pop_times()
    for number, (_, cells) in enumerate(pd.DataFrame(reader.metadata).items(), 1):
        values = _to_scalars(cells)
        if not isinstance(values[0], float):
            table.add_column(f"id {number}", values)
    group_column = source.group if groups is None else table.add_column("patient", groups)
    id_columns = [name for name in table.added_columns if name != group_column]
    time_column = table.add_column("time", times) if times else None
    indicators = split_label_matrix(labels)
    target_column: str | list[str] = (
        table.add_column("label", labels)
        if indicators is None
        else [table.add_column(str(name), cells.to_numpy()) for name, cells in indicators.items()]
    )
    source = replace(
        source, target=target_column, time=time_column, group=group_column, drop=[*source.drop, *id_columns]
    )
    return replace(load_table_samples(table, source, reference_schema), name=DATASET_NAME)


def _iterate_items(data: Any) -> Iterator[tuple[Any, Any, dict[str, Any]]]:
    """Yield each item's input, its label or None, and its other scalar values, which may be IDs."""
    items = data
    if _is_map_style(data):
        items = (data[index] for index in range(len(data)))
    for item in items:
        if isinstance(item, Mapping):
            value = get_batch_value(item, INPUT_KEYS)
            if value is None:
                raise InputError(f"An item must have one of the keys {list(INPUT_KEYS)}; got {list(item)}.")
            metadata = {key: item[key] for key in item if key not in INPUT_KEYS + LABEL_KEYS}
            yield value, get_batch_value(item, LABEL_KEYS), _collect_scalars(metadata)
        elif isinstance(item, tuple | list):
            label = item[1] if len(item) > 1 else None
            metadata = {f"item {number}": element for number, element in enumerate(item[2:], 3)}
            yield item[0], label, _collect_scalars(metadata)
        else:
            yield item, None, {}


def _is_map_style(data: Any) -> bool:
    return isinstance(data, Sized) and not isinstance(data, IterableDataset)


def _collect_scalars(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the scalar entries of a mapping and of its nested mappings."""
    scalars: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, Mapping):
            scalars |= _collect_scalars(value)
        elif not isinstance(value, list | tuple) and np.ndim(value) == 0:
            scalars[key] = value
    return scalars


def _create_item_sources(
    data: Any, metadata: pd.DataFrame, labels: list[Any], has_path_pattern: bool
) -> list[IdSource]:
    """Create the sources of patient IDs from the items' files and metadata."""
    sources = []
    files = _list_item_files(data)
    for key, cells in metadata.items():
        first_value = cells.iloc[0]
        if isinstance(first_value, PathLike) or (isinstance(first_value, str) and is_image(first_value)):
            files = files or cells.tolist()
        else:
            prior = Prior.IDENTIFIER if is_identifier_name(key) else Prior.EXCLUDED
            values = cells.map(lambda value: value.item() if isinstance(value, Tensor) else value)
            sources.append(IdSource("item", values, prior, str(key)))
    if files is None or len(files) != len(labels):
        return sources
    paths_without_class = [
        Path(*(component for component in Path(file).parts if component != str(label)))
        for file, label in zip(files, labels, strict=True)
    ]
    sources += create_pattern_sources(files, has_path_pattern)
    return sources + create_path_sources(paths_without_class, files)


def _list_item_files(data: Any) -> list[Any] | None:
    """Return each item's file, if the data set has a ``samples`` list like that of ``ImageFolder``."""
    if isinstance(data, Subset):
        files = _list_item_files(data.dataset)
        return [files[int(index)] for index in data.indices] if files else files
    if isinstance(data, ConcatDataset):
        files_by_dataset = [_list_item_files(dataset) or [] for dataset in data.datasets]
        return list(chain.from_iterable(files_by_dataset)) if all(files_by_dataset) else None
    entries = getattr(data, "samples", None)
    if not isinstance(entries, list):
        return None
    if all(isinstance(entry, tuple) and isinstance(entry[0], str | PathLike) for entry in entries):
        return [entry[0] for entry in entries]
    return None


def _detect_rows(inputs: Iterator[Any]) -> tuple[Iterator[Any], bool]:
    """Return an iterator over all the inputs, and whether the first is a row of numbers."""
    first_input = next(inputs, None)
    if first_input is None:
        raise InputError("The data set is empty.")
    is_row = not isinstance(first_input, Image.Image) and _to_numpy(first_input).ndim == 1
    return chain([first_input], inputs), is_row


def _stack_rows(inputs: Iterable[Any], column_count: int | None = None) -> np.ndarray:
    rows = [_to_numpy(value).astype(np.float64) for value in inputs]
    if column_count is None:
        column_count = len(rows[0])
    for index, row in enumerate(rows):
        if row.shape != (column_count,):
            raise InputError(
                f"Item {index} must be a row of {column_count} numbers; got shape {list(row.shape)}."
            )
        if np.isinf(row).any():
            raise InputError(f"Item {index} must contain only finite numbers or NaN; got infinity.")
    return np.stack(rows)


def _iterate_images(inputs: Iterable[Any], settings: ImageSettings) -> Iterator[NamedImage]:
    for index, value in enumerate(inputs):
        try:
            yield index, str(index), _convert_image(value, settings)
        except InputError as error:
            raise InputError(f"Image {index}: {error}") from None


def _convert_image(value: Any, settings: ImageSettings) -> DecodedImage:
    """Convert one input to pixels. A custom extractor accepts volumes, and any channels and range."""
    if isinstance(value, Image.Image):
        return convert_pillow_image(value, settings)
    pixels = _to_numpy(value)
    has_custom_extractor = settings.backbone == CUSTOM_BACKBONE
    is_float = pixels.dtype.kind == "f"
    is_channels_last = pixels.ndim == 3 and pixels.shape[0] > MAX_CHANNELS and pixels.shape[2] in (1, 3)
    # The model passes such a tensor to the extractor unchanged, so its layout must not be guessed.
    has_final_layout = has_custom_extractor and is_float and isinstance(value, Tensor)
    if pixels.ndim == 2 or (is_channels_last and not has_final_layout):
        pixels = to_channels_first(pixels)
    if pixels.ndim == 4 and has_custom_extractor:
        if pixels.dtype != np.uint8 and not is_float:
            raise InputError(f"a volume must be float or uint8; got {pixels.dtype}.")
    elif pixels.ndim != 3 or not (has_custom_extractor or len(pixels) in (1, 3)):
        raise InputError(f"its shape must be [1 or 3 channels, height, width]; got {list(pixels.shape)}.")
    if pixels.dtype == np.uint8:
        return DecodedImage(pixels)
    if not is_float or settings.window:
        return normalize_high_depth_image(pixels, settings)
    if not np.isfinite(pixels).all():
        raise InputError("it contains NaN or infinity.")
    if not has_custom_extractor:
        _validate_pixel_range(pixels)
    return DecodedImage(pixels.astype(np.float32))


def _validate_pixel_range(pixels: np.ndarray) -> None:
    if pixels.min() < -PIXEL_RANGE_TOLERANCE or pixels.max() > 1 + PIXEL_RANGE_TOLERANCE:
        raise InputError(
            f"its values must be from 0 to 1; got {pixels.min():.3g} to {pixels.max():.3g}. Remove any "
            "Normalize transform, because the extractor normalizes its input, or set window to the centre "
            "and width of the values."
        )


def _map_to_class_names(labels: list[Any], data: Any) -> list[Any]:
    """Replace class indices with names, if the data set has a ``classes`` list like ``ImageFolder``."""
    names_by_item = _list_item_class_names(data)
    if len(names_by_item) != len(labels) or not any(names_by_item):
        return labels
    pairs = list(zip(labels, names_by_item, strict=True))
    if all(label in range(len(class_names)) for label, class_names in pairs):
        return [class_names[int(label)] for label, class_names in pairs]
    if len({tuple(class_names) for class_names in names_by_item}) > 1:
        raise InputError(
            "Not all of the concatenated data sets name their classes, so their class indices may disagree. "
            "Pass labels=."
        )
    return labels


def _list_item_class_names(data: Any) -> list[Sequence[Any]]:
    """Return the class names of each item's data set, which may differ within a ``ConcatDataset``."""
    if isinstance(data, Subset):
        names_by_item = _list_item_class_names(data.dataset)
        return [names_by_item[int(index)] for index in data.indices] if names_by_item else []
    if isinstance(data, ConcatDataset):
        return [names for dataset in data.datasets for names in _list_item_class_names(dataset)]
    unwrapped_data = getattr(data, "dataset", data)  # a custom wrapper may hold the data set
    class_names = getattr(unwrapped_data, "classes", [])
    return [list(class_names)] * len(data) if isinstance(data, Sized) else []


def _convert_labels(labels: Any) -> list[Any]:
    """Return a scalar for each label, or a dict by label name for each row of indicators."""
    if not isinstance(labels, pd.DataFrame):
        labels = join_label_collections(
            [_to_numpy(label) if isinstance(label, Tensor) else label for label in labels]
        )
    indicators = split_label_matrix(labels)
    if indicators is None:
        return _to_scalars(labels.to_numpy() if isinstance(labels, pd.DataFrame) else labels)
    return indicators.to_dict("records")


def _to_scalars(values: Iterable[Any]) -> list[Any]:
    arrays = [_to_numpy(value) for value in values]
    for array in arrays:
        if array.size != 1:
            raise InputError(
                "Each patient ID must be a single value, and each label that or a row of indicators; "
                f"got shape {list(array.shape)}."
            )
    return [array.item() for array in arrays]


def _to_numpy(value: Any) -> np.ndarray:
    if not isinstance(value, Tensor):
        return np.asarray(value)
    if value.dtype == torch.bfloat16:  # NumPy has no bfloat16
        value = value.float()
    return value.numpy(force=True)
