"""Reading of the DICOM attributes that determine whether a file is a scan, and where its frames lie."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from elmtorch.data.images.readers.base import validate_image_size
from elmtorch.data.images.readers.scan_types import (
    detect_dicom_non_scan,
    get_image_type,
    get_modality,
    get_sop_class_name,
    is_for_processing,
)
from elmtorch.utils.errors import InputError
from elmtorch.utils.imports import import_optional_dependency

DICOM_SUFFIXES = (".dcm", ".dicom", ".ima")
# The modalities whose frames are cross-sections. Radiographs keep the orientation in which they are stored.
TOMOGRAPHIC_MODALITIES = ("CT", "MR", "PT")
MAX_COSINE_ERROR = 0.05  # direction cosines that are further from orthonormal are placeholders
_PREAMBLE_BYTES = 128
_SIGNATURE = b"DICM"
_PER_FRAME_GROUPS = "PerFrameFunctionalGroupsSequence"
_SHARED_GROUPS = "SharedFunctionalGroupsSequence"
_PIXEL_DATA_KEYWORDS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")
# The attributes in which volumes at the same positions differ. Each name has its keyword in a classic image,
# and its functional group and keyword in an enhanced image.
_DIMENSION_ATTRIBUTES = {
    "part": ("ComplexImageComponent", "MRImageFrameTypeSequence", "ComplexImageComponent"),
    "echo": ("EchoNumbers", "MREchoSequence", "EchoNumbers"),
    "TE": ("EchoTime", "MREchoSequence", "EffectiveEchoTime"),
    "b": ("DiffusionBValue", "MRDiffusionSequence", "DiffusionBValue"),
    "time": ("TemporalPositionIdentifier", "FrameContentSequence", "TemporalPositionIndex"),
    "trigger": ("TriggerTime", "CardiacSynchronizationSequence", "NominalCardiacTriggerDelayTime"),
    "acquisition": ("AcquisitionNumber", "FrameContentSequence", "FrameAcquisitionNumber"),
}


@dataclass(frozen=True, slots=True, eq=False)
class Frame:
    """One image of a DICOM file.

    Attributes:
        path: The absolute path of the file.
        index: The index of the frame in the file.
        shape: The numbers of rows and columns.
        instance_number: The InstanceNumber of the file, if it has one.
        study_id: The StudyInstanceUID, or "".
        is_tomographic: Whether its modality is one of ``TOMOGRAPHIC_MODALITIES``.
        position: The ImagePositionPatient, or None if the frame has no valid geometry.
        direction_cosines: The ImageOrientationPatient, or None likewise.
        pixel_spacing: The distances between rows and between columns, if declared.
        dimensions: Its declared values of the attributes that distinguish volumes, such as "b", by name.
    """

    path: Path
    index: int
    shape: tuple[int, int]
    instance_number: float | None
    study_id: str
    is_tomographic: bool
    position: tuple[float, ...] | None
    direction_cosines: tuple[float, ...] | None
    pixel_spacing: tuple[float, ...] | None
    dimensions: dict[str, str]


class DicomHeader(NamedTuple):
    """The attributes of a DICOM file that determine whether it is read, and in which series.

    Attributes:
        patient_id: The PatientID, or else the PatientName.
        non_scan_type: The type of a file that is not a scan, such as "localizer(s)", or "" for a scan.
        is_screenshot: Whether it is a secondary capture.
        is_for_processing: Whether it is detector data that is not intended for viewing.
        series_description: The SeriesDescription.
        series_id: The SeriesInstanceUID of a slice ("" if it has none) or the ConcatenationUID of a part of
            an enhanced image. None if the file is a whole scan.
        frames: Its frames, in stored order.
        ct_window: The window centre and width of a CT image that declares them.
    """

    patient_id: str
    non_scan_type: str
    is_screenshot: bool
    is_for_processing: bool
    series_description: str
    series_id: str | None
    frames: list[Frame]
    ct_window: tuple[float, float] | None


def has_dicom_signature(file: IO[bytes]) -> bool:
    """Return whether a file has the DICOM signature, and rewind it.

    Args:
        file: The open file, positioned at its start.
    """
    prefix = file.read(_PREAMBLE_BYTES + len(_SIGNATURE))
    file.seek(0)
    return prefix[_PREAMBLE_BYTES:] == _SIGNATURE


def open_dataset(path: Path) -> Any:
    """Return a DICOM file's pydicom data set, whose pixel data is read on first use.

    Args:
        path: The file.
    """
    pydicom = import_optional_dependency("pydicom", "medical")
    return pydicom.dcmread(path, defer_size="16 KB", force=True)


def read_dicom_header(path: Path) -> DicomHeader | None:
    """Read a file's header without its pixels, or return None if the file is not DICOM.

    Args:
        path: Any file.
    """
    with path.open("rb") as file:
        if not (has_dicom_signature(file) or path.suffix.lower() in DICOM_SUFFIXES):
            return None
    dataset = open_dataset(path)
    sop_class_name = get_sop_class_name(dataset)
    if not (sop_class_name or "Rows" in dataset or "MediaStorageSOPClassUID" in dataset.file_meta):
        return None
    non_scan_type = detect_dicom_non_scan(
        dataset, any(keyword in dataset for keyword in _PIXEL_DATA_KEYWORDS)
    )
    frames = [] if non_scan_type else list_frames(dataset, path)
    is_screenshot = "Secondary Capture" in sop_class_name
    series_id = dataset.get("ConcatenationUID") or None
    if len(frames) == 1 and (frames[0].position or (frames[0].is_tomographic and not is_screenshot)):
        series_id = str(dataset.get("SeriesInstanceUID") or "")
    window = get_declared_window(get_frame_attributes(dataset, 0, "FrameVOILUTSequence"))
    return DicomHeader(
        patient_id=get_patient_id(dataset),
        non_scan_type=non_scan_type,
        is_screenshot=is_screenshot,
        is_for_processing=is_for_processing(dataset),
        series_description=str(dataset.get("SeriesDescription") or ""),
        series_id=series_id,
        frames=frames,
        ct_window=window if is_ct_image(dataset) else None,
    )


def list_frames(dataset: Any, path: Path) -> list[Frame]:
    """Return the frames of an image in stored order, or raise ``InputError`` if it is too large or no image.

    Args:
        dataset: The pydicom data set.
        path: Its file.
    """
    if not (dataset.get("Rows") and dataset.get("Columns")):
        raise InputError("it is not a DICOM file with pixel data")
    frame_count = int(dataset.get("NumberOfFrames") or 1)
    validate_image_size(dataset.Columns, dataset.Rows, frame_count)
    instance_number = _get_numbers(dataset, "InstanceNumber")
    first_frame = Frame(
        path=path.absolute(),
        index=0,
        shape=(dataset.Rows, dataset.Columns),
        instance_number=instance_number[0] if instance_number else None,
        study_id=str(dataset.get("StudyInstanceUID") or "").strip(),
        is_tomographic=get_modality(dataset) in TOMOGRAPHIC_MODALITIES,
        **_read_frame_fields(dataset, 0),
    )
    if "PerFrameFunctionalGroupsSequence" not in dataset:
        if frame_count > 1:  # the position is only that of the first frame
            first_frame = replace(first_frame, position=None)
        return [replace(first_frame, index=index) for index in range(frame_count)]
    later_frames = (
        replace(first_frame, index=index, **_read_frame_fields(dataset, index))
        for index in range(1, frame_count)
    )
    return [first_frame, *later_frames]


def get_patient_id(dataset: Any) -> str:
    """Return the PatientID, or else the PatientName, or "".

    Args:
        dataset: The pydicom data set.
    """
    return str(dataset.get("PatientID") or "").strip() or str(dataset.get("PatientName") or "").strip()


def is_ct_image(dataset: Any) -> bool:
    """Return whether the values are Hounsfield units. An 8-bit CT image has been windowed already.

    Args:
        dataset: The pydicom data set.
    """
    is_ct_modality = "CT" in (get_modality(dataset), dataset.get("Modality"))
    return is_ct_modality and dataset.get("BitsAllocated", 0) > 8


def get_frame_attributes(dataset: Any, frame_index: int, sequence_keyword: str) -> Any:
    """Return a frame's item of a functional group sequence, or ``dataset`` if the file has no such item.

    Args:
        dataset: The pydicom data set.
        frame_index: The index of the frame in the file.
        sequence_keyword: The functional group, such as "PlanePositionSequence".
    """
    for groups_keyword, index in (_PER_FRAME_GROUPS, frame_index), (_SHARED_GROUPS, 0):
        groups = dataset.get(groups_keyword) or []
        if index < len(groups) and (sequence := groups[index].get(sequence_keyword)):
            return sequence[0]
    return dataset


def get_declared_window(voi_attributes: Any) -> tuple[float, float] | None:
    """Return the centre and width of the first window, if it is valid.

    Args:
        voi_attributes: The data set, or a frame's item of the FrameVOILUTSequence.
    """
    centres = _get_numbers(voi_attributes, "WindowCenter")
    widths = _get_numbers(voi_attributes, "WindowWidth")
    return (centres[0], widths[0]) if centres and widths and widths[0] > 0 else None


def _read_frame_fields(dataset: Any, frame_index: int) -> dict[str, Any]:
    """Return the fields of ``Frame`` that can differ between the frames of a file."""
    is_enhanced = _PER_FRAME_GROUPS in dataset or _SHARED_GROUPS in dataset

    def get_group(keyword: str) -> Any:
        return get_frame_attributes(dataset, frame_index, keyword) if is_enhanced else dataset

    position = _get_numbers(get_group("PlanePositionSequence"), "ImagePositionPatient")
    cosines = _get_numbers(get_group("PlaneOrientationSequence"), "ImageOrientationPatient")
    spacing = _get_numbers(get_group("PixelMeasuresSequence"), "PixelSpacing")
    has_orientation = _is_orthonormal(cosines)

    type_group = get_group("MRImageFrameTypeSequence")
    image_type = get_image_type(type_group, "FrameType") or get_image_type(dataset)
    dimensions = {"type": "/".join(image_type[2:])}  # the first two values are ORIGINAL, PRIMARY and the like
    for name, (keyword, group_keyword, enhanced_keyword) in _DIMENSION_ATTRIBUTES.items():
        value = _get_optional_value(get_group(group_keyword), enhanced_keyword if is_enhanced else keyword)
        if value is not None:
            dimensions[name] = f"{value:g}" if isinstance(value, float) else str(value)
    return {
        "position": position if has_orientation and len(position) == 3 else None,
        "direction_cosines": cosines if has_orientation else None,
        "pixel_spacing": spacing if len(spacing) == 2 and min(spacing) > 0 else None,
        "dimensions": dimensions,
    }


def _is_orthonormal(cosines: tuple[float, ...]) -> bool:
    if len(cosines) != 6:
        return False
    vectors = np.reshape(cosines, (2, 3))
    return bool(np.abs(vectors @ vectors.T - np.eye(2)).max() <= MAX_COSINE_ERROR)


def _get_optional_value(dataset: Any, keyword: str) -> Any:
    """Return None for a malformed attribute, which must not make the pixels unreadable."""
    try:
        return dataset.get(keyword)
    except Exception:  # pydicom parses on access, with an exception type for each value representation
        return None


def _get_numbers(dataset: Any, keyword: str) -> tuple[float, ...]:
    """Return the values of a numeric attribute, or none if it is absent, empty or malformed."""
    try:
        numbers = np.array(_get_optional_value(dataset, keyword), float).ravel()
    except ValueError:
        return ()
    return tuple(numbers.tolist()) if np.isfinite(numbers).all() else ()
