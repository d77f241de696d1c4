"""Decoding of PNG, JPEG, TIFF and other raster formats."""

from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np
from PIL import Image, ImageOps

from elmtorch.data.images.readers.base import (
    DecodedImage,
    select_slices,
    to_channels_first,
    validate_image_size,
)
from elmtorch.data.images.readers.channels import read_tiff_channels
from elmtorch.data.images.readers.intensity import normalize_high_depth_image
from elmtorch.transforms import ImageSettings
from elmtorch.utils.errors import InputError
from elmtorch.utils.imports import import_optional_dependency

PILLOW_FORMATS = ["PNG", "JPEG", "BMP", "TIFF", "GIF", "WEBP", "PPM", "JPEG2000"]
INVALID_IMAGE_MESSAGE = "it is empty, corrupt or not an image"
_PNG_BIT_DEPTH_OFFSET = 24
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_TIFF_SUBFILE_TYPE_TAG = 254
_TIFF_BITS_PER_SAMPLE_TAG = 258
_TIFF_PHOTOMETRIC_TAG = 262
_TIFF_DESCRIPTION_TAG = 270
_TIFF_WHITE_IS_ZERO = 0  # a value of the photometric tag
_TIFF_THUMBNAIL_OR_MASK_BITS = 0b101  # of the subfile type


def read_raster(file: BinaryIO, settings: ImageSettings, prefer_grey: bool) -> Iterator[DecodedImage]:
    """Yield the selected frames of a file in one of ``PILLOW_FORMATS``.

    Args:
        file: The open file.
        settings: The slices to select and the intensity window.
        prefer_grey: Whether to decode only the luma channel of a JPEG.
    """
    image: Any = Image.open(file, formats=PILLOW_FORMATS)
    validate_image_size(*image.size)
    description = str(image.tag_v2.get(_TIFF_DESCRIPTION_TAG, "")) if image.format == "TIFF" else ""
    if composites := read_tiff_channels(file, description, settings):
        yield from composites
        return
    if image.mode in ("RGB", "RGBA") and _has_high_depth(image, file):  # Pillow would truncate it to 8 bits
        read_high_depth = read_high_depth_tiff if image.format == "TIFF" else _read_high_depth_png
        yield from read_high_depth(file, settings)
        return
    if prefer_grey:
        image.draft("L", None)
    frame_indices = _list_slice_frames(image)
    validate_image_size(image.width, image.height, len(frame_indices))
    for slice_index in select_slices(len(frame_indices), settings.slices):
        if getattr(image, "n_frames", 1) > 1:
            image.seek(frame_indices[slice_index or 0])
            validate_image_size(*image.size)
        is_inverted = (
            image.format == "TIFF" and image.tag_v2.get(_TIFF_PHOTOMETRIC_TAG) == _TIFF_WHITE_IS_ZERO
        )
        decoded = convert_pillow_image(image, settings)
        if is_inverted and decoded.pixels.dtype != np.uint8:  # Pillow inverts only up to 8 bits
            decoded.pixels = 1 - decoded.pixels
        decoded.slice_index = slice_index
        yield decoded


def convert_pillow_image(image: Image.Image, settings: ImageSettings) -> DecodedImage:
    """Convert an image to grey or RGB pixels, with its EXIF rotation applied and transparency as black.

    Args:
        image: An image in any Pillow mode.
        settings: The windows and the bit depth, for an image of more than 8 bits.
    """
    if image.getexif():
        image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        return normalize_high_depth_image(np.asarray(image)[None], settings)
    if image.has_transparency_data:
        rgba_image = image.convert("RGBA")
        image = Image.new("RGB", image.size)
        image.paste(rgba_image, mask=rgba_image)
    elif image.mode not in ("L", "RGB"):
        image = image.convert("L" if image.mode == "1" else "RGB")
    return DecodedImage(np.stack([np.asarray(band) for band in image.split()]))


def has_tiff_signature(file: BinaryIO) -> bool:
    """Return whether a file starts with a TIFF or BigTIFF signature, and rewind it.

    Args:
        file: The open file, positioned at its start.
    """
    signature = file.read(4)
    file.seek(0)
    return signature in _TIFF_SIGNATURES


def read_high_depth_tiff(file: BinaryIO, settings: ImageSettings) -> Iterator[DecodedImage]:
    """Yield the selected pages of a TIFF that Pillow cannot decode: 64-bit, or colour of more than 8 bits.

    Args:
        file: The open file.
        settings: The slices to select and the intensity window.
    """
    tifffile = import_optional_dependency("tifffile", "medical")
    file.seek(0)
    with tifffile.TiffFile(file) as tiff:
        pages = [page for page in tiff.pages if not page.subfiletype & _TIFF_THUMBNAIL_OR_MASK_BITS]
        if not pages:
            raise InputError(INVALID_IMAGE_MESSAGE)
        if composites := read_tiff_channels(file, pages[0].description, settings):
            yield from composites
            return
        for slice_index in select_slices(len(pages), settings.slices):
            page = pages[slice_index or 0]
            validate_image_size(page.imagewidth, page.imagelength, len(pages))
            values = page.asarray()
            if page.axes == "SYX":  # the channels are stored as separate planes
                values = np.moveaxis(values, 0, -1)
            decoded = normalize_high_depth_image(_drop_alpha_channel(values), settings)
            decoded.slice_index = slice_index
            yield decoded


def _read_high_depth_png(file: BinaryIO, settings: ImageSettings) -> Iterator[DecodedImage]:
    imagecodecs = import_optional_dependency("imagecodecs", "medical")
    file.seek(0)
    values = imagecodecs.png_decode(file.read())
    yield normalize_high_depth_image(_drop_alpha_channel(values), settings)


def _list_slice_frames(image: Any) -> list[int]:
    """Return the indices of the frames that are slices, without camera previews and TIFF thumbnails."""
    frame_count = 1 if image.format == "MPO" else getattr(image, "n_frames", 1)
    if image.format != "TIFF" or frame_count == 1:
        return list(range(frame_count))
    frame_indices = []
    for index in range(frame_count):
        image.seek(index)
        if not image.tag_v2.get(_TIFF_SUBFILE_TYPE_TAG, 0) & _TIFF_THUMBNAIL_OR_MASK_BITS:
            frame_indices.append(index)
    return frame_indices or [0]


def _has_high_depth(image: Any, file: BinaryIO) -> bool:
    """Return whether a PNG or TIFF has more than 8 bits per channel."""
    if image.format == "PNG":
        file.seek(_PNG_BIT_DEPTH_OFFSET)
        return file.read(1) == bytes([16])
    return image.format == "TIFF" and max(image.tag_v2.get(_TIFF_BITS_PER_SAMPLE_TAG, [8])) > 8


def _drop_alpha_channel(values: np.ndarray) -> np.ndarray:
    channels = to_channels_first(values)
    return channels[:3] if len(channels) >= 3 else channels[:1]
