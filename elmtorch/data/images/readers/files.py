"""Selection of the decoder for an image file."""

from collections.abc import Iterator
from pathlib import Path

from PIL import Image, UnidentifiedImageError

from elmtorch.data.images.readers.base import MAX_PIXELS, DecodedImage
from elmtorch.data.images.readers.dicom import read_dicom
from elmtorch.data.images.readers.dicom_header import DICOM_SUFFIXES, has_dicom_signature
from elmtorch.data.images.readers.nifti import NIFTI_SUFFIXES, read_nifti
from elmtorch.data.images.readers.raster import (
    INVALID_IMAGE_MESSAGE,
    has_tiff_signature,
    read_high_depth_tiff,
    read_raster,
)
from elmtorch.transforms import ImageSettings
from elmtorch.utils.errors import InputError


def decode_file(path: Path, settings: ImageSettings, prefer_grey: bool = False) -> Iterator[DecodedImage]:
    """Yield the selected slices of a file. Except for NIfTI, its content determines the format.

    Args:
        path: The image file.
        settings: The slices to select and the intensity window.
        prefer_grey: Whether the decoder may skip the colour channels where that is faster.
    """
    if path.name.lower().endswith(NIFTI_SUFFIXES):
        yield from read_nifti(path, settings)
        return
    with path.open("rb") as file:
        if has_dicom_signature(file):
            yield from read_dicom(path, settings)
            return
        try:
            yield from read_raster(file, settings, prefer_grey)
        except Image.DecompressionBombError:
            raise InputError(f"it exceeds the limit of {MAX_PIXELS:,} pixels") from None
        except UnidentifiedImageError:
            file.seek(0)
            if has_tiff_signature(file):
                yield from read_high_depth_tiff(file, settings)
            elif path.suffix.lower() in DICOM_SUFFIXES:  # old DICOM files have no signature
                yield from read_dicom(path, settings)
            else:
                raise InputError(INVALID_IMAGE_MESSAGE) from None


def format_decoding_error(error: Exception) -> str:
    """Return a decoder's error message as one line without a final period.

    Args:
        error: The exception that ``decode_file`` raised.
    """
    message = getattr(error, "strerror", None) or str(error) or type(error).__name__
    return " ".join(message.split()).rstrip(".")
