"""Loading of unlabelled images as ``Inputs``, for prediction."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import nn

from elmtorch.data.grouping.grouping import read_path_ids
from elmtorch.data.images.archives import extract_if_archive
from elmtorch.data.images.discovery import check_unsupported_files, find_images
from elmtorch.data.images.encoder import EncodedImage, ImageEncoder
from elmtorch.data.images.file_encoding import encode_scans
from elmtorch.data.images.masks import find_masks
from elmtorch.data.images.readers.stacks import locate_slice
from elmtorch.data.images.series import select_scans
from elmtorch.data.samples import Inputs, SliceLocation
from elmtorch.dictionary import PatientRule
from elmtorch.transforms import ImageSettings, build_extractor
from elmtorch.utils.errors import InputError

BLANK_IMAGE_FLAG = "blank or nearly blank image"


def read_images(
    files: str | Path | Sequence[str | Path],
    settings: ImageSettings,
    extractor: nn.Module | None = None,
    patient_rules: Sequence[PatientRule] = (),
) -> Inputs:
    """Compute the features of unlabelled images. The sample IDs are their paths.

    Args:
        files: One or more image files, directories or archives.
        settings: The settings for decoding and feature extraction.
        extractor: A module to use instead of the one that ``settings`` describes.
        patient_rules: The rules that extracted patient IDs from the paths of the training set.
    """
    if isinstance(files, str | Path):
        files = [files]
    paths = [extract_if_archive(Path(file)) for file in files]
    image_files = []
    warnings = []
    for path in paths:
        if path.is_dir():
            directory_files = find_images(path)
            image_files += directory_files
            warnings += check_unsupported_files(path, directory_files)
        else:
            image_files.append(path)
    if not image_files:
        raise InputError(f"There are no images in {', '.join(map(str, paths)) or 'an empty list'}.")
    if not any(path.is_dir() for path in paths):
        settings = replace(settings, files=None, series=None)  # explicitly listed files are not filtered
    elif masks := find_masks(image_files):
        image_files = [file for file in image_files if file not in masks]
        warnings.append(f"Excluded {len(masks)} mask(s) of other images.")

    names = [str(file) for file in image_files]
    encoder = ImageEncoder(build_extractor(settings) if extractor is None else extractor, settings)
    selection = select_scans(image_files, names, settings)
    records = encode_scans(image_files, names, selection, settings, encoder)
    return build_inputs(
        records,
        file_paths=[str(file.absolute()) for file in image_files],
        warnings=warnings + selection.summary,
        patients=_read_patient_ids(records, image_files, patient_rules),
    )


def build_inputs(
    records: list[EncodedImage],
    file_paths: Sequence[str] = (),
    warnings: Sequence[str] = (),
    patients: list[str] | None = None,
) -> Inputs:
    """Combine encoded images into ``Inputs``.

    Args:
        records: One record per sample.
        file_paths: The absolute path of each input file, by ``file_index``. Empty for images in memory.
        warnings: Lines that describe possible problems in the data.
        patients: The patient ID of each sample, if known.
    """
    slices = (
        [_locate_slices(record, file_paths[record.file_index]) for record in records] if file_paths else []
    )
    return Inputs(
        features=torch.from_numpy(np.stack([record.features[0] for record in records])),
        ids=[record.sample_id for record in records],
        flags=[BLANK_IMAGE_FLAG if record.is_blank else "" for record in records],
        warnings=list(warnings),
        patients=patients,
        slices=slices,
        file_indices=[record.file_index for record in records],
    )


def _locate_slices(record: EncodedImage, path: str) -> list[SliceLocation]:
    slice_indices = record.pooled_slices or [record.slice_index]
    if record.stack is None:
        return [(path, slice_index) for slice_index in slice_indices]
    return [locate_slice(record.stack, slice_index) for slice_index in slice_indices]


def _read_patient_ids(
    records: list[EncodedImage], files: list[Path], rules: Sequence[PatientRule]
) -> list[str] | None:
    """Read the patient IDs from the DICOM headers, or else from the paths."""
    if all(record.patient_id for record in records):
        return [record.patient_id for record in records]
    patient_ids = read_path_ids([files[record.file_index] for record in records], rules)
    if not any(patient_ids):
        return None
    return [patient_id or record.sample_id for patient_id, record in zip(patient_ids, records, strict=True)]
