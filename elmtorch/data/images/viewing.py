"""Reloading of a sample's pixels, for figures, explanations and other extractors."""

from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from elmtorch.data.images.encoder import ImageEncoder, to_float_tensor
from elmtorch.data.images.masks import crop_to_masks, locate_masks
from elmtorch.data.images.readers import DecodedImage, decode_file, format_decoding_error
from elmtorch.data.images.readers.dicom import read_stack
from elmtorch.data.images.readers.stacks import StackSlice
from elmtorch.data.images.synthetic import PHANTOM_PATH_PREFIX, generate_phantom
from elmtorch.data.samples import SliceLocation
from elmtorch.transforms import DWT, ImageSettings, build_extractor
from elmtorch.utils.errors import InputError

_STAGE_TITLES = {"Resize": "Resized", "DWT": "Wavelet"}  # other stages are titled by their class name


def load_pixels(file: SliceLocation | str | Path, settings: ImageSettings | None = None) -> Tensor:
    """Return the extractor's input for one image: ``[channels, H, W]`` values in [0, 1].

    Args:
        file: An entry of ``Samples.files``, or a path. For a volume, the default is the middle slice.
        settings: The settings for decoding and cropping.
    """
    location = file if isinstance(file, tuple) else (str(file), None)
    return to_float_tensor(_decode_slices([location], settings or ImageSettings())[0].pixels)


def _decode_slices(locations: list[SliceLocation], settings: ImageSettings) -> list[DecodedImage]:
    """Decode slices of one scan, with one pass over its files."""
    name = locations[0][0]
    if name.startswith(PHANTOM_PATH_PREFIX):
        return [DecodedImage(generate_phantom(int(name.removeprefix(PHANTOM_PATH_PREFIX)))[None])]
    slice_indices = [
        location.slice_index if isinstance(location, StackSlice) else location[1] for location in locations
    ]
    if slice_indices[0] is not None:
        settings = replace(settings, slices=[index or 0 for index in slice_indices])
    elif settings.slices in ("spread", "all"):
        settings = replace(settings, slices="middle")
    try:
        if isinstance(locations[0], StackSlice):
            images = read_stack(locations[0].stack, settings)
        else:
            images = decode_file(Path(name), settings)
        if settings.crop:
            paths = list(dict.fromkeys(Path(path) for path, _ in locations))
            images = crop_to_masks(images, list(locate_masks(paths).values()), settings)
        return list(islice(images, len(locations)))
    except Exception as error:
        raise InputError(f"{name} cannot be read: {format_decoding_error(error)}.") from error


def recompute_features(scans: list[list[SliceLocation]], settings: ImageSettings) -> Tensor:
    """Return ``[scans, 1 + augmented copies, features]`` for loaded samples, from another extractor.

    Args:
        scans: ``Samples.slices``. The features of each scan are averaged over its slices.
        settings: The settings for decoding and for the new extractor.
    """
    encoder = ImageEncoder(build_extractor(settings), settings, is_training=True)
    images = (image for scan in scans for image in _decode_slices(scan, settings))
    records = encoder.encode_images((0, "", image) for image in images)
    features = torch.from_numpy(np.stack([record.features for record in records]))
    features_by_scan = features.split([len(scan) for scan in scans])
    return torch.stack([scan_features.mean(dim=0) for scan_features in features_by_scan])


@torch.no_grad()
def compute_stage_images(pixels: Tensor, extractor: nn.Module) -> dict[str, Tensor]:
    """Return the input and the output of each extractor step that yields an image, by title.

    Args:
        pixels: ``[channels, H, W]`` values in [0, 1]. The returned images have the same axes and range.
        extractor: The extractor. Only an ``nn.Sequential`` has intermediate stages.
    """
    images_by_title = {"Original": pixels}
    steps = list(extractor) if isinstance(extractor, nn.Sequential) else []
    batch = pixels[None]
    for step in steps:
        output = step(batch)
        if output.ndim != 4 or output.shape[1] not in (1, 3):
            break
        if output is not batch:
            image = output[0]
            if isinstance(step, DWT):  # wavelet coefficients are signed and unbounded
                image = image.abs() / image.abs().max().clamp(min=1e-9)
            class_name = type(step).__name__
            images_by_title[_STAGE_TITLES.get(class_name, class_name)] = image.clamp(0, 1)
        batch = output
    return images_by_title
