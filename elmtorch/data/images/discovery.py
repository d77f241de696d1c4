"""Discovery of image files."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from elmtorch.data.images.readers.dicom_header import DICOM_SUFFIXES, has_dicom_signature
from elmtorch.data.images.readers.nifti import NIFTI_SUFFIXES
from elmtorch.data.text import format_truncated_list
from elmtorch.utils.errors import InputError

IMAGE_SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".tif", ".tiff", ".gif", ".webp", ".pgm", ".ppm", ".jp2"),
    *DICOM_SUFFIXES,
    *NIFTI_SUFFIXES,
)
MAX_LISTED_FILES = 1000  # an error lists this many, so that they can all be corrected at once
_METADATA_FILE_NAME = re.compile(
    r"(\.(txt|md|json|[ct]sv|xlsx?|xml|html?|ya?ml|ini|db|bval|bvec)|readme|licen[cs]e|changes)$", re.I
)
_SYSTEM_NAMES = {"__macosx", "@eadir", "$recycle.bin", "dicomdir"}


def is_image(path: str | Path) -> bool:
    """Return whether a path has an image suffix or is a DICOM file, which scanners save under any name.

    Args:
        path: The path to test. With an image suffix, it need not exist.
    """
    path = Path(path)
    if path.name.lower().endswith(IMAGE_SUFFIXES):
        return not path.is_dir()
    if not path.is_file() or not os.access(path, os.R_OK):
        return False
    with path.open("rb") as file:
        return has_dicom_signature(file)


def find_images(directory: str | Path) -> list[Path]:
    """Return the sorted paths of all images below a directory, except hidden and system files.

    Args:
        directory: The directory to search recursively. Symbolic links are followed.
    """
    return sorted(filter(is_image, _walk_files(directory)), key=lambda path: path.parts)


def check_unsupported_files(directory: Path, image_files: Sequence[Path]) -> list[str]:
    """Return a warning if there are files that are neither images nor metadata, as they may be scans.

    Args:
        directory: The directory that was searched.
        image_files: The result of ``find_images`` for it.
    """
    image_file_set = set(image_files)
    unsupported_files = sorted(
        file.relative_to(directory)
        for file in _walk_files(directory)
        if file not in image_file_set and not _METADATA_FILE_NAME.search(file.name)
    )
    if not unsupported_files:
        return []
    return [
        f"Excluded {len(unsupported_files):,} file(s) in an unsupported format: "
        f"{format_truncated_list(unsupported_files)}."
    ]


def _walk_files(directory: str | Path) -> Iterator[Path]:
    for parent_name, directory_names, file_names in os.walk(
        directory, followlinks=True, onerror=_raise_directory_error
    ):
        parent = Path(parent_name)
        directory_names[:] = [
            name for name in directory_names if not _is_hidden(name) and not _is_symlink_cycle(parent / name)
        ]
        yield from (parent / name for name in file_names if not _is_hidden(name))


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name.lower() in _SYSTEM_NAMES


def _is_symlink_cycle(directory: Path) -> bool:
    return directory.is_symlink() and directory.resolve() in [
        parent.resolve() for parent in directory.parents
    ]


def _raise_directory_error(error: OSError) -> None:
    raise InputError(f"Could not read the directory {error.filename}: {error.strerror}.")
