"""Inference of each image's class from the directory structure."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from elmtorch.data.diagnostics import AmbiguousDataError, Diagnostic, Resolution
from elmtorch.data.images.discovery import check_unsupported_files, find_images
from elmtorch.data.images.masks import find_masks
from elmtorch.data.positive_class import select_positive_class
from elmtorch.data.subsets import find_subset_directories
from elmtorch.data.text import format_truncated_list
from elmtorch.utils.errors import InputError, format_setting

# Inner directories can be classes only if they are few, and each recurs in this many outer ones on average.
MIN_MEAN_PARENT_COUNT = 1.5
MAX_INNER_CLASSES = 12
_SITE_NAME = re.compile(r"hosp|site|cent(re|er)|clinic|klinik|scanner|institut|cohort|batch", re.I)
_SCAN_TYPE_NAME = re.compile(
    r"images?|scans?|dicom|axial|coronal|sagittal|left|right|flair|dwi|adc|ct|mri?|pet|cc|mlo|t[12]\w*", re.I
)
_GRADE_NAME = re.compile(r"grade|stage|class|type", re.I)

# For each file, the names of the directories that contain it, from the outermost.
ParentsByFile = dict[Path, tuple[str, ...]]


@dataclass
class DirectoryLayout:
    """Image files that are labelled by their directories.

    Attributes:
        files: The image files.
        labels: The class name of each file.
        id_paths: Each file's relative path without its class and split, which may identify its patient.
        summary: Lines that describe how the directories were interpreted.
        warnings: Lines that describe the excluded files.
    """

    files: list[Path]
    labels: list[str]
    id_paths: list[Path]
    summary: list[str]
    warnings: list[str]


def read_layout(root: Path, class_level: int | None = None) -> DirectoryLayout:
    """Read a ``class/image`` tree, which may also have patient, site or train and test directories.

    Args:
        root: The root directory.
        class_level: The depth of the class directories, counted from 1. Inferred by default.
    """
    image_files = find_images(root)
    if not image_files:
        raise InputError(f"There are no images in {root}.")
    masks = find_masks(image_files)
    warnings = check_unsupported_files(root, image_files)
    scan_files = [file for file in image_files if file not in masks]
    parents = {file: file.relative_to(root).parts[:-1] for file in scan_files}
    parents = _strip_common_parents(_strip_subset_directories(parents))
    if not parents:
        raise InputError(
            f"The images in {root} are not in class directories, and no table lists their labels."
        )

    summary: list[str] = []
    if class_level is None:
        class_level, summary = _infer_class_level(parents)
    if not 0 < class_level <= min(map(len, parents.values())):
        raise InputError(
            f"{format_setting('target', class_level)} is not a directory level that contains every image."
        )
    labels = [names[class_level - 1] for names in parents.values()]
    # The class is removed, because one patient's directory may occur in two classes.
    id_paths = [
        Path(*names[: class_level - 1], *names[class_level:], file.name) for file, names in parents.items()
    ]

    if unlabelled_files := [file.relative_to(root) for file in scan_files if file not in parents]:
        warnings.append(
            f"Excluded {len(unlabelled_files)} image(s) outside the class directories: "
            f"{format_truncated_list(unlabelled_files)}."
        )
    if masks:
        mask_files = sorted(file.relative_to(root) for file in masks)
        warnings.append(
            f"Excluded {len(masks)} mask(s) of other images: {format_truncated_list(mask_files)}. "
            f"To crop to them, use {format_setting('images.crop', True)}."
        )

    return DirectoryLayout(list(parents), labels, id_paths, summary, warnings)


def _strip_subset_directories(parents: ParentsByFile) -> ParentsByFile:
    """Remove the train, val and test directories, provided that there is a train directory."""
    subset_directories = find_subset_directories(parents.values())
    return {
        file: tuple(name for depth, name in enumerate(names, 1) if names[:depth] not in subset_directories)
        for file, names in parents.items()
    }


def _strip_common_parents(parents: ParentsByFile) -> ParentsByFile:
    """Remove outer directories that contain all others, and drop the files that then have no directory."""
    while True:
        parents = {file: names for file, names in parents.items() if names}
        outer_names = {names[0] for names in parents.values()}
        has_subdirectories = any(len(names) > 1 for names in parents.values())
        if len(outer_names) != 1 or not has_subdirectories:
            return parents
        parents = {file: names[1:] for file, names in parents.items()}


def _infer_class_level(parents: ParentsByFile) -> tuple[int, list[str]]:
    """Return which of the two outer levels holds the classes, and summary lines if it is the second."""
    pairs = {(names[0], names[1] if len(names) > 1 else "") for names in parents.values()}
    outer_names = sorted({outer_name for outer_name, _ in pairs})
    inner_names = sorted({inner_name for _, inner_name in pairs})
    if not all(inner_names) or len(inner_names) < 2:
        return 1, []
    if len(outer_names) > 2 * len(inner_names) and not all(map(_SITE_NAME.search, outer_names)):
        return 2, ["The outer directories were read as patients, and their subdirectories as classes."]
    inner_names_recur = len(pairs) >= MIN_MEAN_PARENT_COUNT * len(inner_names)
    if not inner_names_recur or len(inner_names) > MAX_INNER_CLASSES:
        return 1, []

    # The structure allows either level, so only the names can decide.
    if _are_non_class_names(inner_names) or _are_class_names(outer_names):
        return 1, []
    if _are_non_class_names(outer_names) or _are_class_names(inner_names):
        return 2, ["The outer directories were read as sites, and their subdirectories as classes."]
    message = "Either of two directory levels could be the classes."
    resolutions = [
        Resolution(f"the classes are {format_truncated_list(names, 3)}", {"target": level})
        for level, names in enumerate((outer_names, inner_names), 1)
    ]
    raise AmbiguousDataError([Diagnostic("ambiguous_class_level", message, resolutions=resolutions)])


def _are_non_class_names(names: list[str]) -> bool:
    """Return whether the names are sites, scan types, or numbered like patients and series."""
    are_numbered = all(re.search("[0-9]", name) for name in names)
    if are_numbered and not any(map(_GRADE_NAME.search, names)):
        return True
    return all(_SITE_NAME.search(name) or _SCAN_TYPE_NAME.fullmatch(name) for name in names)


def _are_class_names(names: list[str]) -> bool:
    """Return whether one name is a class such as "normal", or two names are a negative and a positive."""
    if any(_has_unambiguous_positive([name, "finding"]) for name in names):
        return True
    return len(names) == 2 and _has_unambiguous_positive(names)


def _has_unambiguous_positive(class_names: list[str]) -> bool:
    _, is_guess = select_positive_class(class_names, np.arange(2), None)
    return not is_guess
