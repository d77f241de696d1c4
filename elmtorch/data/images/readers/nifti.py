"""Decoding of NIfTI volumes, in any stored axis order."""

from collections.abc import Iterator
from math import prod
from pathlib import Path

import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured

from elmtorch.data.images.readers.base import (
    DecodedImage,
    select_slices,
    to_channels_first,
    validate_image_size,
)
from elmtorch.data.images.readers.intensity import (
    apply_window,
    compute_finite_range,
    get_window,
    measure_intensities,
    rescale_intensity,
)
from elmtorch.data.images.readers.orientation import get_slice, select_slice_axis
from elmtorch.transforms import ImageSettings
from elmtorch.utils.errors import InputError
from elmtorch.utils.imports import import_optional_dependency

NIFTI_SUFFIXES = (".nii", ".nii.gz")


def read_nifti(path: Path, settings: ImageSettings) -> Iterator[DecodedImage]:
    """Yield the selected slices, oriented as in DICOM: axial ones from inferior to superior, anterior up.

    Args:
        path: The NIfTI file.
        settings: The plane, the slices to select and the intensity window.
    """
    nibabel = import_optional_dependency("nibabel", "medical")
    image = nibabel.load(path)
    volume_count = prod(image.shape[3:])
    if volume_count > 1:
        raise InputError(f"it contains {volume_count} volumes; save the one to use as a separate file")
    shape = (*image.shape, 1, 1)[:3]
    validate_image_size(*sorted(shape, reverse=True))

    # This equals as_closest_canonical, but a view of the stored integers takes a quarter of the memory.
    orientation = nibabel.io_orientation(image.affine)
    stored_values = np.asarray(image.dataobj.get_unscaled()).reshape(shape, order="F")
    volume = nibabel.apply_orientation(stored_values, orientation)
    spacing = np.linalg.norm(image.affine[:3, :3], axis=0)[np.argsort(orientation[:, 0])]
    axis = select_slice_axis(volume.shape, spacing, settings)
    slice_count = volume.shape[axis]
    if volume.dtype.names:  # RGB or RGBA
        volume = structured_to_unstructured(volume)[..., :3]

    slope = float(image.dataobj.slope)
    intercept = float(image.dataobj.inter)

    def load_slice(slice_index: int | None) -> np.ndarray:
        return (get_slice(volume, axis, slice_index or 0) * slope + intercept).astype(np.float32)

    if volume.dtype == np.uint8 and (settings.scaling == "minmax" or (slope, intercept) == (1, 0)):
        reference_values = np.array([0, 255]) * slope + intercept
    elif settings.scaling == "minmax":
        reference_values = np.array(compute_finite_range(volume)) * slope + intercept
    else:  # the same slices as for a DICOM series, whose other files are not decoded
        reference_values = np.stack([load_slice(index) for index in select_slices(slice_count, "spread")])
    low, high, is_ct = measure_intensities(reference_values, settings)
    window = get_window(settings, is_ct)
    for slice_index in select_slices(slice_count, settings.slices):
        values = load_slice(slice_index)
        pixels = apply_window(values, window) if window else rescale_intensity(values, low, high)
        yield DecodedImage(to_channels_first(pixels), slice_index, is_ct=is_ct, is_oriented=True)
