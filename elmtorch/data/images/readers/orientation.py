"""The orientation and slicing plane of a volume, which are the same for DICOM and NIfTI.

A canonical volume has its axes in RAS order: they point to the patient's right, anterior and superior.
"""

from collections.abc import Sequence

import numpy as np

from elmtorch.transforms import ImageSettings
from elmtorch.utils.imports import import_optional_dependency

AXIAL_AXIS = 2
# An axis whose voxel spacing is at least this multiple of the median is the slice axis of the acquisition.
MIN_SLICE_SPACING_RATIO = 1.5
# So is an axis whose length is at most this fraction of the median: other planes would yield narrow strips.
MAX_SLAB_THICKNESS_RATIO = 0.25
_LPS_TO_RAS = np.diag([-1, -1, 1])


def select_slice_axis(shape: Sequence[int], spacing: np.ndarray, settings: ImageSettings) -> int:
    """Return the axis along which a canonical volume is sliced.

    Args:
        shape: The number of voxels along each of the three axes.
        spacing: The distance between voxels along each axis.
        settings: Its ``plane`` and ``reorient`` apply.
    """
    if 1 in shape:
        return AXIAL_AXIS if shape[AXIAL_AXIS] == 1 else list(shape).index(1)
    if settings.plane == "axial":
        return AXIAL_AXIS
    if spacing.max() >= MIN_SLICE_SPACING_RATIO * np.median(spacing):
        return int(spacing.argmax())
    lengths = spacing * shape
    if settings.reorient and lengths.min() <= MAX_SLAB_THICKNESS_RATIO * np.median(lengths):
        return int(lengths.argmin())
    return AXIAL_AXIS


def get_slice(volume: np.ndarray, axis: int, index: int) -> np.ndarray:
    """Return a view of one slice in radiological convention: anterior or superior is up.

    Args:
        volume: A canonical volume, with an optional fourth axis of channels.
        axis: The axis to slice along.
        index: The index of the slice.
    """
    return np.moveaxis(volume, axis, 2)[::-1, ::-1, index].swapaxes(0, 1)


def compute_frame_orientation(direction_cosines: Sequence[float]) -> np.ndarray:
    """Return the canonical axis and the sign of a DICOM frame's row index, column index and normal.

    Args:
        direction_cosines: Its ImageOrientationPatient.

    Returns:
        ``[3, 2]`` orientation, as from ``nibabel.io_orientation``.
    """
    nibabel = import_optional_dependency("nibabel", "medical")
    along_row, along_column = np.reshape(direction_cosines, (2, 3))
    affine = np.eye(4)
    affine[:3, :3] = _LPS_TO_RAS @ np.column_stack(
        [along_column, along_row, np.cross(along_row, along_column)]
    )
    return nibabel.io_orientation(affine).astype(int)


def orient_frame(values: np.ndarray, orientation: np.ndarray) -> np.ndarray:
    """Return a view of a DICOM frame in radiological convention.

    Args:
        values: ``[H, W]`` or ``[H, W, channels]`` pixels, as stored.
        orientation: The result of ``compute_frame_orientation`` for the frame.
    """
    nibabel = import_optional_dependency("nibabel", "medical")
    return get_slice(nibabel.apply_orientation(values[:, :, None], orientation), orientation[2, 0], 0)


def stack_frames(frames: Sequence[np.ndarray], axis: int) -> np.ndarray:
    """Return the canonical volume from which ``get_slice`` would return these slices.

    Args:
        frames: Results of ``orient_frame``, in ascending order along ``axis``.
        axis: The canonical axis of their normal.
    """
    return np.moveaxis(np.stack(frames).swapaxes(0, 2)[::-1, ::-1], 2, axis)
