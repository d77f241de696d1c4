"""Loading of labelled image files and class directories as ``Samples``."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from torch import nn

from elmtorch.data.encoded_labels import Labels
from elmtorch.data.grouping.grouping import GroupingOptions
from elmtorch.data.grouping.id_candidates import IdSource, Prior, create_path_sources, create_pattern_sources
from elmtorch.data.images.augmentation import Augmentation
from elmtorch.data.images.builder import ImageSamplesBuilder
from elmtorch.data.images.encoder import EncodedImage
from elmtorch.data.images.file_encoding import encode_scans
from elmtorch.data.images.layout import read_layout
from elmtorch.data.images.series import select_scans
from elmtorch.data.labels import RawLabels, encode_labels
from elmtorch.data.samples import Samples
from elmtorch.data.source import Source
from elmtorch.data.subsets import (
    DIRECTORY_SPLIT,
    NO_SPLIT,
    DirectoryPath,
    Subset,
    assign_subsets,
    find_subset_directories,
    is_split_keyword,
)
from elmtorch.data.text import TEXT_DTYPE
from elmtorch.dictionary import PatientRule
from elmtorch.schema import Schema
from elmtorch.transforms import ImageSettings
from elmtorch.utils.errors import InputError, format_setting, validate_choice


def folder_samples(
    folder: str | Path,
    settings: ImageSettings,
    *,
    positive: str | int | list[str | int] | None = None,
    outcome: str | None = None,
    order: Sequence[str | int | float] = (),
    like: Schema | None = None,
    extractor: nn.Module | None = None,
    augmentation: Augmentation | None = None,
    find_patients: bool = True,
    relatives: bool = True,
    level: int | None = None,
    patient_pattern: str | None = None,
    not_patient: Sequence[str | int] = (),
    patient_rules: Sequence[PatientRule] = (),
    split: str | None = None,
) -> Samples:
    """Load a directory that has one subdirectory of images per class.

    Args:
        folder: The root directory.
        settings: The settings for decoding and feature extraction.
        positive: The class that sensitivity refers to.
        outcome: The type of the label, as in ``Source``.
        order: The grades of an ordinal outcome, the lowest first.
        like: The schema of a trained model, whose image settings and classes apply.
        extractor: A module to use instead of the one that ``settings`` describes.
        augmentation: A transform to use instead of the default augmentation.
        find_patients: Whether to infer patients from paths and DICOM headers.
        relatives: Whether to group near-duplicates and adjacent slices.
        level: The depth of the class directories, counted from 1. Inferred by default.
        patient_pattern: A regular expression whose first group extracts the patient ID from a path.
        not_patient: The sources that do not identify patients: "file name", "folder" or both.
        patient_rules: Rules from a data dictionary that extract patient IDs.
        split: "folder" makes the train, val and test directories the split of a study; "none" ignores them.
    """
    for source_name in not_patient:
        validate_choice("not_patient source", source_name, ["file name", "folder"])
    layout = read_layout(Path(folder), level)
    raw_labels = RawLabels.from_values(layout.labels, _get_relative_names(layout.files))
    labels = encode_labels(
        raw_labels,
        Source(positive=positive, outcome=outcome, order=list(order)),
        like.outcome if like else None,
    )
    options = GroupingOptions(
        find_patients=find_patients,
        patient_pattern=patient_pattern,
        not_patient=not_patient,
        near_duplicates=relatives,
        rules=patient_rules,
    )
    samples = load_image_samples(
        layout.files,
        labels,
        settings,
        options,
        name=Path(folder).resolve().name,
        id_paths=layout.id_paths,
        reference_schema=like,
        extractor=extractor,
        augmentation=augmentation,
        summary=layout.summary,
        warnings=layout.warnings,
    )
    return assign_directory_subsets(samples, layout.files, split)


def assign_directory_subsets(samples: Samples, files: Sequence[Path], split: str | int | None) -> Samples:
    """Return the samples with the published split that their train, val and test directories define.

    Args:
        samples: The data set.
        files: The input files, by ``samples.file_indices``.
        split: The ``split`` setting: "folder", "none" or None.
    """
    if split is not None:
        validate_choice(
            "split of images without a split column", str(split).lower(), [DIRECTORY_SPLIT, NO_SPLIT]
        )
    if is_split_keyword(split, NO_SPLIT):
        return samples
    directories = [tuple(name.split("/")[:-1]) for name in _get_relative_names(files)]
    subset_by_directory = find_subset_directories(directories)
    if len(set(subset_by_directory.values())) > 1:
        subsets = [_get_subset(directories[index], subset_by_directory) for index in samples.file_indices]
        return assign_subsets(samples, subsets, is_fixed=split is not None)
    if split is not None:
        raise InputError(
            f"{format_setting('split', split)} needs images in a train directory and in a val or test "
            f"directory."
        )
    return samples


def load_image_samples(
    files: Sequence[Path],
    labels: Labels,
    settings: ImageSettings,
    options: GroupingOptions,
    *,
    name: str,
    id_sources: Sequence[IdSource] = (),
    id_paths: Sequence[Path] | None = None,
    file_groups: np.ndarray | None = None,
    reference_schema: Schema | None = None,
    extractor: nn.Module | None = None,
    augmentation: Augmentation | None = None,
    summary: Sequence[str] = (),
    warnings: Sequence[str] = (),
) -> Samples:
    """Load labelled image files. A volume or series is one sample, unless ``settings.pool`` is false.

    Args:
        files: The image files.
        labels: The label of each file.
        settings: The settings for decoding and feature extraction.
        options: The settings for grouping.
        name: A short name for the data set.
        id_sources: Values that may identify the patient of each file, such as the columns of a manifest.
        id_paths: The part of each file's path that may identify its patient. By default all of it.
        file_groups: ``[files]`` numbers that the files of one table row share. No split divides them.
        reference_schema: The schema of a trained model, whose image settings and patient rules apply.
        extractor: A module to use instead of the one that ``settings`` describes.
        augmentation: A transform to use instead of the default augmentation.
        summary: Lines to include in ``Samples.summary``.
        warnings: Lines to include in ``Samples.warnings``.
    """
    if not files or len(labels.values) != len(files):
        raise InputError(
            f"labels must have one value for each of the {len(files)} image files; got {len(labels.values)}."
        )
    builder = ImageSamplesBuilder(settings, reference_schema, extractor, augmentation)
    names = _get_relative_names(files)
    selection = select_scans(files, names, builder.settings, labels.values.tolist())
    encode = partial(encode_scans, files, names, selection, encoder=builder.encoder)
    records = builder.encode_dataset(encode, selection.ct_window)

    absolute_paths = [file.absolute() for file in files]
    file_sources = list(id_sources)
    has_declared_ids = any(source.is_declared for source in id_sources)
    has_path_pattern = options.patient_pattern is not None and not has_declared_ids
    if has_path_pattern or reference_schema is not None or options.rules:
        file_sources += create_pattern_sources(absolute_paths, has_path_pattern)
    file_sources += create_path_sources(id_paths or names, files)
    file_indices = np.array([record.file_index for record in records])
    sample_sources = [source.select(file_indices) for source in file_sources] + _create_dicom_sources(records)

    samples = builder.build_samples(
        records,
        labels.select_rows(file_indices),
        sample_sources,
        options,
        name=name,
        file_paths=[str(path) for path in absolute_paths],
        file_groups=file_groups,
        summary=[*summary, *selection.summary],
        warnings=warnings,
    )
    if samples.patients is None and options.find_patients and any(record.patient_id for record in records):
        warning = "The DICOM headers contain only one patient ID, so the images cannot be split by patient."
        return replace(samples, warnings=[*samples.warnings, warning])
    return samples


def _get_subset(directory: DirectoryPath, subset_by_directory: dict[DirectoryPath, Subset]) -> Subset:
    """Return the subset of the innermost directory that has one. Other images are for training."""
    for depth in range(len(directory), 0, -1):
        if directory[:depth] in subset_by_directory:
            return subset_by_directory[directory[:depth]]
    return Subset.TRAIN


def _get_relative_names(files: Sequence[Path]) -> list[str]:
    """Return each file's path relative to the deepest directory that contains them all."""
    paths = [os.path.abspath(file) for file in files]  # noqa: PTH100 (Path.resolve would follow symlinks)
    common_directory = os.path.commonpath([Path(path).parent for path in paths])
    prefix_length = len(common_directory.rstrip(os.sep)) + 1
    return [path[prefix_length:].replace(os.sep, "/") for path in paths]


def _create_dicom_sources(records: list[EncodedImage]) -> list[IdSource]:
    """Use the patient IDs, or else the study IDs, because an anonymizer may give all patients one ID."""
    patient_ids = [record.patient_id or record.study_id for record in records]
    if any(record.patient_id for record in records) and len(set(patient_ids) - {""}) > 1:
        return [IdSource("dicom_patient", pd.Series(patient_ids, dtype=TEXT_DTYPE), Prior.PATIENT)]
    study_ids = [record.study_id for record in records]
    if len(set(study_ids) - {""}) > 1 and len(set(study_ids)) < len(study_ids):
        return [
            IdSource("dicom_study", pd.Series(study_ids, dtype=TEXT_DTYPE), Prior.PATIENT, has_parts=False)
        ]
    return []
