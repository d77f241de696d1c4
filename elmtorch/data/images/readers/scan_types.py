"""Classification of DICOM objects (PS3.3) and BIDS files that are not scans of a patient."""

import re
from math import prod
from pathlib import Path
from typing import Any

from elmtorch.utils.imports import import_optional_dependency

LOCALIZER = "localizer(s)"
_SEGMENTATION = "segmentation(s)"
_RUN = "functional or diffusion run(s) with several volumes"
_NON_IMAGE = "report(s) or other DICOM object(s) without pixel data"
_TYPE_BY_SOP_CLASS = {
    "Segmentation": _SEGMENTATION,
    "RT Dose": "dose map(s)",
    "Directory": "DICOM directory file(s)",
    "Spectroscopy": "spectroscopy object(s)",
}
_TYPE_BY_IMAGE_TYPE = {
    r"LOCALIZER|SCOUT|TOPOGRAM": LOCALIZER,
    r"^DOSE|DOSE.?(INFO|REP|SUM)|SCREEN ?SAVE|PROTOCOL|\bPROT\b": "dose or protocol screen(s)",
    r"^MOSAIC$": _RUN,
}
_MODALITY_BY_SOP_CLASS = {"CT Image": "CT", "MR Image": "MR", "PET Image": "PT", "Positron": "PT"}
_LOCALIZER_DESCRIPTION = re.compile(
    r"locali[sz]er|(?<![a-z])scout(?![a-z])|3.?pl(ane)?.?loc|^(smart.?)?survey", re.I
)

# A BIDS file name is a list of key-value entities and a suffix, and the directory is its data type.
_BIDS_NAME = re.compile(r"sub-[a-z0-9+]+(?:_[a-z]+-[a-z0-9+]+)*_(?P<suffix>[a-z0-9]+)\.nii(?:\.gz)?", re.I)
_BIDS_FIELD_MAP = "field map(s)"
_BIDS_FIELD_MAP_DIRECTORY = "fmap"
_TYPE_BY_BIDS_SUFFIX = {
    r"phasediff|phase[12]|magnitude[12]?|fieldmap|epi|[TR]B1\w+": _BIDS_FIELD_MAP,
    r"sbref|m0scan|noRF": "reference image(s) of functional, diffusion or perfusion runs",
    r"dseg|probseg|mask|defacemask": _SEGMENTATION,
}
_NIFTI_LABEL_INTENTS = ("label", "neuroname")


def get_sop_class_name(dataset: Any) -> str:
    """Return the name of a DICOM object's SOP class, its UID if it is private, or "" if it has none.

    Args:
        dataset: The pydicom data set.
    """
    sop_class = dataset.get("SOPClassUID") or dataset.file_meta.get("MediaStorageSOPClassUID")
    return getattr(sop_class, "name", "")


def get_modality(dataset: Any) -> str:
    """Return "CT", "MR" or "PT" for an image of such a SOP class, and else its Modality.

    Args:
        dataset: The pydicom data set.
    """
    sop_class_name = get_sop_class_name(dataset)
    modalities = (modality for name, modality in _MODALITY_BY_SOP_CLASS.items() if name in sop_class_name)
    return next(modalities, str(dataset.get("Modality") or ""))


def get_image_type(dataset: Any, keyword: str = "ImageType") -> list[str]:
    """Return the values of an ImageType or FrameType.

    Args:
        dataset: The pydicom data set, or an item of a sequence.
        keyword: The attribute to read.
    """
    values = dataset.get(keyword) or []
    return [str(value).upper() for value in ([values] if isinstance(values, str) else values)]


def is_for_processing(dataset: Any) -> bool:
    """Return whether an image is detector data that is not intended for viewing (PS3.3 C.8.11.1.1.1).

    Args:
        dataset: The pydicom data set.
    """
    intent = dataset.get("PresentationIntentType") or get_sop_class_name(dataset)
    return "FOR PROCESSING" in str(intent).upper()


def detect_dicom_non_scan(dataset: Any, has_pixel_data: bool) -> str:
    """Return the type of a DICOM object that is not a scan, such as "localizer(s)", or "" for a scan.

    Args:
        dataset: The pydicom data set.
        has_pixel_data: Whether the file has a pixel data element. An image without one is corrupt, so it
            counts as a scan and is reported when it is decoded.
    """
    sop_class_name = get_sop_class_name(dataset)
    for name, non_scan_type in _TYPE_BY_SOP_CLASS.items():
        if name in sop_class_name:
            return non_scan_type
    is_image = "Rows" in dataset and (has_pixel_data or not sop_class_name)
    if not (is_image or "Image" in sop_class_name):
        return _NON_IMAGE
    image_type = get_image_type(dataset)
    for pattern, non_scan_type in _TYPE_BY_IMAGE_TYPE.items():
        if any(re.search(pattern, value) for value in image_type):
            return non_scan_type
    # CT declares AXIAL or LOCALIZER, and radiography has no localizers. MR has no such term in ImageType.
    modality = get_modality(dataset)
    is_undeclared = modality == "MR" or (modality == "CT" and "AXIAL" not in image_type)
    description = str(dataset.get("SeriesDescription") or "")
    return LOCALIZER if is_undeclared and _LOCALIZER_DESCRIPTION.search(description) else ""


def detect_nifti_non_scan(path: Path) -> str:
    """Return the type of a NIfTI file that is not a scan, such as "field map(s)", or "" for a scan.

    Args:
        path: The file. If it is corrupt, it counts as a scan and is reported when it is decoded.
    """
    if match := _BIDS_NAME.fullmatch(path.name):
        if path.absolute().parent.name == _BIDS_FIELD_MAP_DIRECTORY:
            return _BIDS_FIELD_MAP
        for pattern, non_scan_type in _TYPE_BY_BIDS_SUFFIX.items():
            if re.fullmatch(pattern, match["suffix"]):
                return non_scan_type
    nibabel = import_optional_dependency("nibabel", "medical")
    try:
        image = nibabel.load(path)
        intent = image.header.get_intent()[0]
    except Exception:  # nibabel and gzip have many exception types for a corrupt header
        return ""
    if prod(image.shape[3:]) > 1:
        return _RUN
    return _SEGMENTATION if intent in _NIFTI_LABEL_INTENTS else ""
