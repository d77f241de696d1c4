"""Selection of the files that are scans, and assembly of DICOM slices into series."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

from elmtorch.data.images.readers.dicom_header import DicomHeader, Frame, read_dicom_header
from elmtorch.data.images.readers.nifti import NIFTI_SUFFIXES
from elmtorch.data.images.readers.scan_types import LOCALIZER, detect_nifti_non_scan
from elmtorch.data.images.readers.stacks import Stack, assemble_stacks, group_by_plane, is_regular_stack
from elmtorch.data.text import format_truncated_list
from elmtorch.transforms import ImageSettings
from elmtorch.utils.errors import InputError, MissingDependencyError, format_setting

_NON_DICOM_SUFFIX = re.compile(r"\.(png|jpe?g|bmp|tiff?|gif|webp|nii|nii\.gz)$", re.I)
_STRAY_FRAMES = "DICOM frame(s) that repeat a position or lie outside the volume of their series"


@dataclass
class Scan:
    """An image, volume or series to decode.

    Attributes:
        file_index: The index of its file among the input files. For a series, that of its middle slice.
        name: Its display name. For a series, that of its first file.
        stack: Its DICOM frames, unless it is one whole file.
    """

    file_index: int
    name: str
    stack: Stack | None = None


@dataclass
class ScanSelection:
    """The scans among the input files.

    Attributes:
        scans: The scans, in the order of their first files.
        summary: Lines that describe the excluded files, and the series that were split.
        ct_window: The most common window centre and width in the selected CT scans.
    """

    scans: list[Scan]
    summary: list[str]
    ct_window: list[float] | None


def select_scans(
    files: Sequence[Path],
    names: Sequence[str],
    settings: ImageSettings,
    labels: Sequence[object] | None = None,
) -> ScanSelection:
    """Exclude the files that are not scans or do not match the settings, and assemble the rest into scans.

    Args:
        files: The input files.
        names: The display name of each file.
        settings: The ``files`` and ``series`` filters, the plane, and whether to pool a series.
        labels: The label of each file. Files with different labels are never in one scan.
    """
    headers = [try_read_header(file) for file in files]
    scanned_patients = {
        header.patient_id
        for header in headers
        if header and not (header.non_scan_type or header.is_screenshot or header.is_for_processing)
    }
    selector = _ScanSelector(names, settings)
    series: dict[object, dict[int, DicomHeader]] = defaultdict(dict)
    for index, (file, header) in enumerate(zip(files, headers, strict=True)):
        if reason := _get_exclusion_reason(file, header, settings, scanned_patients):
            selector.excluded_names[reason].append(names[index])
        elif header is None:
            selector.scans.append((index, Scan(index, names[index])))
        elif header.series_id is not None and settings.pool:
            label = None if labels is None else str(labels[index])
            directory = None if header.series_id else file.parent
            series[header.patient_id, header.series_id, directory, header.frames[0].shape, label][index] = (
                header
            )
        else:
            series[index][index] = header
    for headers_by_index in series.values():
        selector.add_series(headers_by_index)

    summary = selector.summarize()
    if not selector.scans:
        raise InputError(f"There is no scan to read. {' '.join(summary)}")
    scans = [scan for _, scan in sorted(selector.scans, key=lambda entry: entry[0])]
    return ScanSelection(
        scans, summary, _find_most_common_window([headers[scan.file_index] for scan in scans])
    )


class _ScanSelector:
    """Collects the scans, each with the index of its first file, and the names of what is excluded."""

    def __init__(self, names: Sequence[str], settings: ImageSettings) -> None:
        self.names = names
        self.settings = settings
        self.scans: list[tuple[int, Scan]] = []
        self.excluded_names: dict[str, list[str]] = defaultdict(list)
        self.split_series: list[str] = []

    def add_series(self, headers: dict[int, DicomHeader]) -> None:
        """Add the scans of one series or file, given its ``headers`` by file index."""
        index_by_frame = {frame: index for index, header in headers.items() for frame in header.frames}
        frames = list(index_by_frame)
        first_header = next(iter(headers.values()))
        if len(headers) > 1 and not first_header.series_id and not is_regular_stack(frames):
            for index, header in headers.items():  # without a UID, only geometry can join files
                self.add_series({index: header})
            return
        if _is_multiplanar_survey(first_header.series_description, frames):
            self.excluded_names[LOCALIZER] += [self.names[index] for index in headers]
            return

        stacks, stray_frames = assemble_stacks(frames, self.settings)
        for frame in stray_frames:
            self.excluded_names[_STRAY_FRAMES].append(self.names[index_by_frame[frame]])
        if labels := [stack.label for stack in stacks if stack.label]:
            self.split_series.append(f"{self.names[min(headers)]} ({format_truncated_list(labels, 3)})")
        pattern = self.settings.series
        for stack in stacks:
            indices = [index_by_frame[frame] for frame in stack.frames]
            middle_index = indices[len(indices) // 2]
            suffix = f" ({stack.label})" if stack.label else ""
            description = headers[middle_index].series_description + suffix
            if pattern and not fnmatch(description.lower(), f"*{pattern.lower()}*"):
                reason = f"file(s) whose series description does not contain {pattern!r}"
                self.excluded_names[reason] += [self.names[index] for index in dict.fromkeys(indices)]
                continue
            name = min(self.names[index] for index in indices)
            if len(set(indices)) < len(indices):  # the volumes of an enhanced file share its name
                name += suffix
            first_index = min(headers if stack.label else indices)  # labelled volumes keep their order
            self.scans.append((first_index, Scan(middle_index, name, stack)))

    def summarize(self) -> list[str]:
        """Return the lines of ``ScanSelection.summary``."""
        lines = [
            f"Excluded {len(names):,} {reason}: {format_truncated_list(names, 3)}."
            for reason, names in self.excluded_names.items()
        ]
        if self.split_series:
            lines.append(
                f"{len(self.split_series):,} DICOM series hold several volumes, each of which is a scan: "
                f"{format_truncated_list(self.split_series, 2)}."
            )
        return lines


def try_read_header(file: Path) -> DicomHeader | None:
    """Return a file's DICOM header, or None if the file is not DICOM or is corrupt.

    Args:
        file: Any file. If it is corrupt, the error is reported when it is decoded.
    """
    if _NON_DICOM_SUFFIX.search(file.name):
        return None
    try:
        return read_dicom_header(file)
    except MissingDependencyError:
        raise
    except Exception:
        return None


def _get_exclusion_reason(
    file: Path, header: DicomHeader | None, settings: ImageSettings, scanned_patients: set[str]
) -> str:
    """Return why a file is excluded, as a noun phrase for the summary, or "" if it is included."""
    if settings.files and not fnmatch(file.absolute().as_posix().lower(), f"*{settings.files.lower()}"):
        return f"file(s) that do not match {settings.files!r}"
    if header is None:
        return detect_nifti_non_scan(file) if file.name.lower().endswith(NIFTI_SUFFIXES) else ""
    if header.non_scan_type:
        return header.non_scan_type
    if header.is_screenshot and header.patient_id in scanned_patients:
        return "screenshot(s) of patients who also have scans"
    if header.is_for_processing and not settings.for_processing:
        return f"FOR PROCESSING image(s) (to read them, set {format_setting('images.for_processing', True)})"
    return ""


def _is_multiplanar_survey(description: str, frames: list[Frame]) -> bool:
    """Philips calls a localizer a survey. A diagnostic survey of the skeleton has one plane per series."""
    return "survey" in description.lower() and frames[0].is_tomographic and len(group_by_plane(frames)) > 1


def _find_most_common_window(headers: list[DicomHeader | None]) -> list[float] | None:
    counts = Counter(header.ct_window for header in headers if header and header.ct_window)
    return list(max(counts, key=counts.__getitem__)) if counts else None
