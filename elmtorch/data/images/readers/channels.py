"""Decoding of TIFF files whose metadata declares pages to be channels: OME-TIFF and ImageJ hyperstacks."""

import re
from colorsys import hsv_to_rgb
from math import prod
from typing import BinaryIO

import numpy as np

from elmtorch.data.images.readers.base import DecodedImage, select_slices, validate_image_size
from elmtorch.data.images.readers.intensity import normalize_high_depth_image, rescale_intensity
from elmtorch.transforms import ImageSettings
from elmtorch.utils.imports import import_optional_dependency

# The ImageDescription of an OME-TIFF, of an ImageJ hyperstack, and of a file that tifffile wrote with axes.
_CHANNEL_DECLARATION = re.compile(r"SizeC=.(?!1\D)|^channels=|\"axes\": *\"\w*C", re.MULTILINE)
_RGB_CHANNEL_COUNT = 3


def read_tiff_channels(file: BinaryIO, description: str, settings: ImageSettings) -> list[DecodedImage]:
    """Return the selected slices as colour composites, or an empty list if the pages are not channels.

    Args:
        file: The open TIFF file.
        description: The ImageDescription of its first page.
        settings: The slices to select and the intensity window. Focal planes and time points are slices.
    """
    if not (settings.reorient and _CHANNEL_DECLARATION.search(description)):
        return []
    tifffile = import_optional_dependency("tifffile", "medical")
    file.seek(0)
    with tifffile.TiffFile(file) as tiff:
        series = tiff.series[0]
        if "C" not in series.axes:  # the channels are the samples of an RGB page
            return []
        sizes = dict(zip(series.axes, series.shape, strict=True))
        validate_image_size(sizes["X"], sizes["Y"], prod(series.shape) // (sizes["X"] * sizes["Y"]))
        image_axes = [series.axes.index(axis) for axis in "CSYX" if axis in sizes]
        values = np.moveaxis(series.asarray(), image_axes, range(-len(image_axes), 0))
    slices = values.reshape(-1, sizes["C"] * sizes.get("S", 1), sizes["Y"], sizes["X"])
    images = []
    for slice_index in select_slices(len(slices), settings.slices):
        channels = slices[slice_index or 0]
        if channels.dtype == np.uint8:
            image = DecodedImage(rescale_intensity(channels, 0, 255))
        else:
            image = normalize_high_depth_image(channels, settings)
        image.pixels = _blend_channels(image.pixels)
        image.slice_index = slice_index
        images.append(image)
    return images


def _blend_channels(channels: np.ndarray) -> np.ndarray:
    """Give each channel an evenly spaced hue, so that three channels are red, green and blue."""
    hue_count = max(len(channels), _RGB_CHANNEL_COUNT)
    weights = np.array([hsv_to_rgb(index / hue_count, 1, 1) for index in range(len(channels))], np.float32).T
    weights /= weights.sum(axis=1, keepdims=True).clip(min=1)
    return np.tensordot(weights, channels, axes=1).clip(0, 1)
