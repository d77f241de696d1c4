"""The decoded image type, and the size limits and slice selection that all formats share."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from elmtorch.utils.errors import InputError

# These limits are checked against the header, so that a file cannot exhaust memory while it is decoded.
MAX_PIXELS = 50_000_000
MAX_VOXELS = 1_000_000_000
SPREAD_SLICE_COUNT = 16  # the number of evenly spaced slices that slices="spread" selects


@dataclass
class DecodedImage:
    """An image, or one slice of a volume.

    Attributes:
        pixels: ``[channels, H, W]`` uint8 values, or float32 values in [0, 1].
        slice_index: The index of the slice, or None if the file holds one image.
        patient_id: The DICOM PatientID, or else the PatientName.
        study_id: The DICOM StudyInstanceUID.
        bit_depth: The inferred bit depth that the values were scaled by, if the file declares none.
        is_ct: Whether the stored values were Hounsfield units.
        is_oriented: Whether the pixels were oriented by the file's geometry.
        frame_orientation: For a DICOM frame, the orientation that was passed to ``orient_frame``, if any.
    """

    pixels: np.ndarray
    slice_index: int | None = None
    patient_id: str = ""
    study_id: str = ""
    bit_depth: int | None = None
    is_ct: bool = False
    is_oriented: bool = False
    frame_orientation: np.ndarray | None = None


def validate_image_size(width: int, height: int, slice_count: int = 1) -> None:
    """Raise ``InputError`` if an image exceeds ``MAX_PIXELS`` or a volume exceeds ``MAX_VOXELS``.

    Args:
        width: The width in pixels.
        height: The height in pixels.
        slice_count: The number of slices in the file.
    """
    if width * height > MAX_PIXELS:
        raise InputError(f"{width} x {height} exceeds the limit of {MAX_PIXELS:,} pixels")
    if width * height * slice_count > MAX_VOXELS:
        raise InputError(f"{width} x {height} x {slice_count} exceeds the limit of {MAX_VOXELS:,} voxels")


def select_slices(slice_count: int, selection: Any) -> list[int | None]:
    """Return the indices of the slices to read, or ``[None]`` for a single image.

    Args:
        slice_count: The number of slices in the file or series.
        selection: ``ImageSettings.slices``: "middle", "spread", "all" or a list of indices.
    """
    if slice_count == 1:
        return [None]
    if selection == "middle":
        return [slice_count // 2]
    if selection == "spread":
        interval_centres = [
            (2 * interval + 1) * slice_count // (2 * SPREAD_SLICE_COUNT)
            for interval in range(SPREAD_SLICE_COUNT)
        ]
        return list(dict.fromkeys(interval_centres))
    if selection == "all":
        return list(range(slice_count))
    if max(selection) >= slice_count:
        raise InputError(f"slices must be from 0 to {slice_count - 1}; got {max(selection)}")
    return list(selection)


def to_channels_first(values: np.ndarray) -> np.ndarray:
    """Return a contiguous ``[channels, H, W]`` array.

    Args:
        values: ``[H, W]`` or ``[H, W, channels]`` pixels.
    """
    return np.ascontiguousarray(np.atleast_3d(values).transpose(2, 0, 1))
