"""Decoding of DICOM pixels: rescale, then window, then invert, then reorient."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from elmtorch.data.images.readers.base import (
    DecodedImage,
    select_slices,
    to_channels_first,
    validate_image_size,
)
from elmtorch.data.images.readers.dicom_header import (
    MAX_COSINE_ERROR,
    Frame,
    get_declared_window,
    get_frame_attributes,
    get_patient_id,
    is_ct_image,
    list_frames,
    open_dataset,
)
from elmtorch.data.images.readers.intensity import (
    apply_window,
    get_window,
    measure_intensities,
    rescale_intensity,
)
from elmtorch.data.images.readers.orientation import (
    compute_frame_orientation,
    get_slice,
    orient_frame,
    stack_frames,
)
from elmtorch.data.images.readers.stacks import Stack, assemble_stacks
from elmtorch.transforms import ImageSettings
from elmtorch.utils.imports import import_optional_dependency


def read_dicom(path: Path, settings: ImageSettings) -> Iterator[DecodedImage]:
    """Yield the selected slices of a DICOM file, or of its first volume if it has several.

    Args:
        path: The file.
        settings: The plane, the slices to select and the intensity scaling.
    """
    dataset = open_dataset(path)
    stacks, _ = assemble_stacks(list_frames(dataset, path), settings)
    return read_stack(stacks[0], settings, dataset)


def read_stack(stack: Stack, settings: ImageSettings, dataset: Any = None) -> Iterator[DecodedImage]:
    """Yield the selected slices of a stack. Only the frames that they depend on are decoded.

    Args:
        stack: The frames of one scan.
        settings: The slices to select and the intensity scaling.
        dataset: The pydicom data set of the middle frame, if it is open.

    Raises:
        MissingDependencyError: If pydicom or the decoder for a file's compression is not installed.
    """
    reader = _StackReader(stack, settings, dataset)
    dataset = reader.dataset
    load_slice = reader.load_slice
    if reader.has_shared_range:
        reference_slices = {index: load_slice(index) for index in select_slices(stack.slice_count, "spread")}
        low, high, _ = measure_intensities(
            np.concatenate(list(reference_slices.values()), axis=None), settings
        )
    for slice_index in select_slices(stack.slice_count, settings.slices):
        if reader.has_shared_range:
            values = (
                reference_slices[slice_index] if slice_index in reference_slices else load_slice(slice_index)
            )
            pixels = rescale_intensity(values, *((high, low) if _is_inverted(dataset) else (low, high)))
        else:
            pixels = load_slice(slice_index)
        frame = stack.frames[0 if stack.reslice_axes else slice_index or 0]
        orientation = reader.compute_orientation(frame)
        yield DecodedImage(
            to_channels_first(pixels),
            slice_index,
            get_patient_id(dataset),
            frame.study_id,
            is_ct=is_ct_image(dataset),
            is_oriented=orientation is not None,
            frame_orientation=orientation,
        )


class _StackReader:
    """Decodes the slices of one stack.

    Attributes:
        dataset: The pydicom data set of the middle frame, which decides how all frames are scaled.
        has_shared_range: Whether all slices are scaled by one measured range. If so, ``load_slice`` returns
            modality values with NaN as padding, and otherwise intensities in [0, 1].
    """

    def __init__(self, stack: Stack, settings: ImageSettings, dataset: Any) -> None:
        self.stack = stack
        self.settings = settings
        self.middle_frame = stack.frames[len(stack.frames) // 2]
        self.dataset = dataset or open_dataset(self.middle_frame.path)
        self.is_robust = settings.scaling == "robust"
        is_ct = is_ct_image(self.dataset)
        # NIfTI stores no display window, so a volume's must not affect its features.
        self.ignores_voi = self.is_robust and stack.is_volume and self.middle_frame.is_tomographic
        voi_attributes = get_frame_attributes(self.dataset, self.middle_frame.index, "FrameVOILUTSequence")
        has_voi = get_declared_window(voi_attributes) or voi_attributes.get("VOILUTSequence")
        self.has_shared_range = (
            self.is_robust
            and len(stack.frames) > 1
            and str(self.dataset.get("PhotometricInterpretation")).startswith("MONOCHROME")
            and not _is_unsigned_byte(self.dataset)
            and get_window(settings, is_ct) is None
            and (self.ignores_voi or not has_voi)
        )
        self.open_datasets = {self.middle_frame.path: self.dataset}
        self.volume: np.ndarray | None = None

    def load_slice(self, slice_index: int | None) -> np.ndarray:
        """Return the ``[H, W]`` or ``[H, W, 3]`` values of the slice at ``slice_index``."""
        frames = self.stack.frames
        if self.stack.reslice_axes is None:
            return self._load_frame(frames[slice_index or 0])
        frame_axis, slice_axis = self.stack.reslice_axes
        if self.volume is None:
            validate_image_size(*frames[0].shape[::-1], len(frames))
            self.volume = stack_frames([self._load_frame(frame) for frame in frames], frame_axis)
        return get_slice(self.volume, slice_axis, slice_index or 0)

    def compute_orientation(self, frame: Frame) -> np.ndarray | None:
        """Return the orientation to apply to ``frame``, or None if it is read as stored."""
        cosines = frame.direction_cosines
        if cosines is None or not (self.settings.reorient and frame.is_tomographic):
            return None
        # At 45 degrees, rounding errors must not give the frames of one stack different orientations.
        shared_cosines = self.middle_frame.direction_cosines or cosines
        is_shared = np.allclose(cosines, shared_cosines, atol=MAX_COSINE_ERROR)
        return compute_frame_orientation(shared_cosines if is_shared else cosines)

    def _load_frame(self, frame: Frame) -> np.ndarray:
        if frame.path not in self.open_datasets:  # one more file is kept, because a data set holds its pixels
            self.open_datasets = {self.middle_frame.path: self.dataset, frame.path: open_dataset(frame.path)}
        values = self._render_frame(self.open_datasets[frame.path], frame.index)
        orientation = self.compute_orientation(frame)
        return values if orientation is None else orient_frame(values, orientation)

    def _render_frame(self, dataset: Any, frame_index: int) -> np.ndarray:
        """Apply the palette, or the modality transform, the window or VOI lookup table, and any inversion."""
        from pydicom.pixels import apply_color_lut, apply_modality_lut, apply_voi

        stored_values = _decode_frame(dataset, frame_index)
        if dataset.PhotometricInterpretation == "PALETTE COLOR":
            colours = apply_color_lut(stored_values, dataset)[..., :3]
            return rescale_intensity(colours, 0, 255 if colours.max() < 256 else 65535)
        if stored_values.ndim == 3:
            return rescale_intensity(stored_values, 0, 2**dataset.BitsStored - 1)
        modality_attributes = get_frame_attributes(dataset, frame_index, "PixelValueTransformationSequence")
        values = apply_modality_lut(stored_values, modality_attributes)
        is_padding = _find_padding(stored_values, dataset)
        if self.has_shared_range:
            return np.where(is_padding, np.float32(np.nan), values.astype(np.float32))

        voi_attributes: Any = (
            {} if self.ignores_voi else get_frame_attributes(dataset, frame_index, "FrameVOILUTSequence")
        )
        if window := get_window(self.settings, is_ct_image(dataset)):
            pixels = apply_window(values, window)
        elif declared_window := get_declared_window(voi_attributes):
            pixels = _apply_voi_window(values, *declared_window, voi_attributes.get("VOILUTFunction"))
        elif lookup_tables := voi_attributes.get("VOILUTSequence"):
            table_values = apply_voi(values.round().astype(np.int64), voi_attributes)
            pixels = rescale_intensity(table_values, 0, 2 ** lookup_tables[0].LUTDescriptor[2] - 1)
        elif stored_values.dtype == np.uint8:
            pixels = rescale_intensity(stored_values, 0, 2**dataset.BitsStored - 1)
        else:
            low, high, _ = measure_intensities(
                values if is_padding.all() else values[~is_padding], self.settings
            )
            pixels = rescale_intensity(values, low, high)
        return np.where(is_padding, np.float32(0), 1 - pixels if _is_inverted(dataset) else pixels)


def _decode_frame(dataset: Any, frame_index: int) -> np.ndarray:
    pydicom = import_optional_dependency("pydicom", "medical")
    if "TransferSyntaxUID" not in dataset.file_meta:
        dataset.file_meta.TransferSyntaxUID = pydicom.uid.ImplicitVRLittleEndian  # the standard's default
    if not pydicom.pixels.get_decoder(dataset.file_meta.TransferSyntaxUID).is_available:
        import_optional_dependency("gdcm", "medical")  # decodes lossless JPEG and JPEG-LS
    return pydicom.pixels.pixel_array(dataset, index=frame_index)


def _is_unsigned_byte(dataset: Any) -> bool:
    return dataset.get("BitsAllocated", 0) <= 8 and not dataset.get("PixelRepresentation")


def _is_inverted(dataset: Any) -> bool:
    """A file that declares both MONOCHROME1 and INVERSE is inverted once."""
    return (
        dataset.PhotometricInterpretation == "MONOCHROME1" or dataset.get("PresentationLUTShape") == "INVERSE"
    )


def _find_padding(stored_values: np.ndarray, dataset: Any) -> np.ndarray:
    """Return a mask of the pixels that pad the image to a rectangle (PS3.3 C.7.5.1.1.2)."""
    bounds = [dataset.get("PixelPaddingValue"), dataset.get("PixelPaddingRangeLimit")]
    # The cast corrects a bound that was stored with the wrong signedness.
    bounds = [int(np.array(bound).astype(stored_values.dtype)) for bound in bounds if isinstance(bound, int)]
    if not bounds:
        return np.zeros(stored_values.shape, bool)
    return (min(bounds) <= stored_values) & (stored_values <= max(bounds))


def _apply_voi_window(values: np.ndarray, centre: float, width: float, function: str | None) -> np.ndarray:
    """Apply PS3.3 C.11.2.1. The output range of pydicom's implementation depends on the rescale."""
    if function == "SIGMOID":
        return rescale_intensity(np.tanh(2 * (values - centre) / width), -1, 1)
    low = centre - width / 2
    high = low + width if function == "LINEAR_EXACT" else low + width - 1
    return rescale_intensity(values, low, high)
