"""Construction of ``Samples`` from labelled images, whether they come from files or from memory."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import asdict, replace
from time import perf_counter

import numpy as np
import torch
from torch import nn

from elmtorch.data.assemble import assemble_samples
from elmtorch.data.encoded_labels import Labels
from elmtorch.data.grouping.grouping import GroupingOptions, group_samples
from elmtorch.data.grouping.id_candidates import IdSource
from elmtorch.data.images.augmentation import Augmentation
from elmtorch.data.images.encoder import EncodedImage, ImageEncoder
from elmtorch.data.images.inputs import build_inputs
from elmtorch.data.images.size_leakage import check_size_leakage
from elmtorch.data.samples import Samples
from elmtorch.data.text import format_truncated_list
from elmtorch.dictionary import DataDictionary, PatientRule
from elmtorch.schema import Schema
from elmtorch.transforms import ImageSettings, build_extractor
from elmtorch.transforms.extractor import CUSTOM_BACKBONE
from elmtorch.utils.errors import InputError

DEFAULT_CT_WINDOW = [0.0, 2000.0]  # from air to dense bone, for CT files that declare no window
BIT_DEPTH_QUANTILE = 0.95  # below 1, so that one hot pixel does not darken a large data set
_RUNTIME_SETTINGS = ("augment", "seed", "cache", "device", "weights")  # not taken from a reference schema


class ImageSamplesBuilder:
    """Builds one labelled data set: ``encode_dataset`` computes features, and ``build_samples`` groups them.

    Args:
        settings: The settings for decoding and feature extraction.
        reference_schema: The schema of a trained model, whose image settings and patient rules apply.
        extractor: A module to use instead of the one that the settings describe. It is copied.
        augmentation: A transform to use instead of the default augmentation.
    """

    def __init__(
        self,
        settings: ImageSettings,
        reference_schema: Schema | None = None,
        extractor: nn.Module | None = None,
        augmentation: Augmentation | None = None,
    ) -> None:
        if reference_schema is not None:
            if reference_schema.images is None:
                raise InputError("The data are images, but the model was fitted on a table.")
            runtime_settings = {name: getattr(settings, name) for name in _RUNTIME_SETTINGS}
            settings = ImageSettings(**reference_schema.images | runtime_settings)
        elif extractor is not None:
            settings = replace(settings, backbone=CUSTOM_BACKBONE)
        if augmentation is not None and not settings.augment:
            raise InputError(
                f"augmentation requires a number of copies, such as augment=4; got "
                f"augment={settings.augment}."
            )
        self.settings = settings
        self.reference_schema = reference_schema
        self.extractor = build_extractor(settings) if extractor is None else deepcopy(extractor).eval()
        self.extractor.requires_grad_(False)
        self.encoder = ImageEncoder(self.extractor, settings, is_training=True, augmentation=augmentation)
        self.start_time = perf_counter()

    def encode_dataset(
        self, encode: Callable[[ImageSettings], list[EncodedImage]], ct_window: list[float] | None = None
    ) -> list[EncodedImage]:
        """Encode the images, and store the CT window and bit depth of the data set in ``self.settings``.

        Args:
            encode: A function that decodes and encodes all images. It is called a second time if a dark
                image was scaled by a lower bit depth than that of the data set.
            ct_window: The window that the CT files declare.
        """
        if self.reference_schema is not None:
            return encode(self.settings)
        infers_ct_window = self.settings.ct_window is None
        if infers_ct_window:
            self.settings = replace(self.settings, ct_window=ct_window or DEFAULT_CT_WINDOW)
        records = encode(self.settings)
        if infers_ct_window and (self.settings.window or not any(record.is_ct for record in records)):
            self.settings = replace(self.settings, ct_window=None)
        bit_depths = [record.bit_depth for record in records if record.bit_depth]
        if bit_depths and self.settings.bits is None:
            bit_depth = int(np.quantile(bit_depths, BIT_DEPTH_QUANTILE, method="higher"))
            self.settings = replace(self.settings, bits=bit_depth)
            if min(bit_depths) < bit_depth:
                records = encode(self.settings)
        return records

    def build_samples(
        self,
        records: list[EncodedImage],
        labels: Labels,
        id_sources: Sequence[IdSource],
        options: GroupingOptions,
        *,
        name: str,
        file_paths: Sequence[str] = (),
        file_groups: np.ndarray | None = None,
        summary: Sequence[str] = (),
        warnings: Sequence[str] = (),
    ) -> Samples:
        """Group the encoded images by patient and near-duplicate, and combine them with their labels.

        Args:
            records: One record per sample.
            labels: The label of each sample.
            id_sources: Values that may identify the patient of each sample.
            options: The settings for grouping.
            name: A short name for the data set.
            file_paths: The absolute path of each input file, by ``file_index``. Empty for images in memory.
            file_groups: Numbers that the files of one table row share, by ``file_index``.
            summary: Lines to include in ``Samples.summary``.
            warnings: Lines to include in ``Samples.warnings``.
        """
        encoding_end_time = perf_counter()
        inputs = build_inputs(records, file_paths)
        thumbnails = torch.from_numpy(np.array([record.thumbnail for record in records]))
        sizes = np.array([record.size for record in records])
        reference_rules = self.reference_schema.dictionary.patient_rules if self.reference_schema else []
        options = replace(options, class_count=labels.class_count, rules=options.rules or reference_rules)
        file_indices = np.array(inputs.file_indices)
        grouping = group_samples(
            inputs.features,
            thumbnails,
            id_sources,
            options,
            volumes=file_indices if file_groups is None else file_groups[file_indices],
            labels=labels.values,
        )
        seconds = {
            "features": encoding_end_time - self.start_time,
            "copies": perf_counter() - encoding_end_time,
        }
        augmented = None
        if self.settings.augment:
            augmented = torch.from_numpy(np.stack([record.features[1:] for record in records]))
        samples = assemble_samples(
            inputs,
            labels,
            grouping,
            name=name,
            schema=self._build_schema(records, labels, grouping.rules),
            summary=[_describe_images(records, sizes), *summary],
            warnings=warnings,
            groups_near_duplicates=options.near_duplicates,
            extractor=self.extractor,
            augmented=augmented,
            files=[locations[len(locations) // 2] for locations in inputs.slices],
            thumbnails=thumbnails,
            seconds=seconds,
        )
        size_warnings = (
            check_size_leakage(sizes, samples.strata, samples.groups) if samples.schema.classes else []
        )
        return replace(samples, warnings=samples.warnings + size_warnings + self._check_intensities(records))

    def _build_schema(self, records: list[EncodedImage], labels: Labels, rules: list[PatientRule]) -> Schema:
        pools_slices = any(len(record.pooled_slices) > 1 for record in records)
        schema = Schema(
            outcome=labels.outcome,
            images=asdict(self.settings.resolve_defaults()),
            dictionary=DataDictionary(patient_rules=rules, pools_slices=pools_slices),
        )
        if self.reference_schema is None:
            return schema
        return replace(
            schema, columns=self.reference_schema.columns, dictionary=self.reference_schema.dictionary
        )

    def _check_intensities(self, records: list[EncodedImage]) -> list[str]:
        """Return warnings about images that exceed the bit depth of the data set, or are blank."""
        warnings = []
        max_bit_depth = self.settings.bits or 16
        if sample_ids := [record.sample_id for record in records if (record.bit_depth or 0) > max_bit_depth]:
            warnings.append(
                f"{len(sample_ids)} image(s) exceed the data set's depth of {self.settings.bits} bits, so "
                f"they are scaled separately: {format_truncated_list(sample_ids)}."
            )
        if sample_ids := [record.sample_id for record in records if record.is_blank]:
            warnings.append(
                f"{len(sample_ids)} image(s) are blank or nearly blank: {format_truncated_list(sample_ids)}."
            )
        return warnings


def _describe_images(records: list[EncodedImage], sizes: np.ndarray) -> str:
    min_size = " x ".join(map(str, sizes.min(axis=0)))
    max_size = " x ".join(map(str, sizes.max(axis=0)))
    size_range = min_size if min_size == max_size else f"{min_size} to {max_size}"
    text = f"{len(records)} images of {size_range} pixels, {records[0].features.shape[1]} features each."
    if slices := [record for record in records if record.is_unpooled_slice]:
        slice_indices = sorted({record.slice_index or 0 for record in slices})
        volume_count = len({record.file_index for record in slices})
        text += (
            f" {len(slices)} are slices ({format_truncated_list(slice_indices)}) of {volume_count} volumes."
        )
    if slice_counts := [len(record.pooled_slices) for record in records if record.pooled_slices]:
        text += (
            f" {len(slice_counts)} are volumes or series, each pooled over up to {max(slice_counts)} slices."
        )
    return text
