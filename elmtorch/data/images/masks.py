"""Detection of segmentation masks among image files, and cropping to them."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from elmtorch.data.images.discovery import find_images
from elmtorch.data.images.readers import DecodedImage, decode_file
from elmtorch.data.images.readers.orientation import orient_frame
from elmtorch.data.text import format_truncated_list
from elmtorch.transforms import ImageSettings
from elmtorch.utils.errors import InputError

MAX_INSPECTED_FILES = 3  # per role, because the files of one role are either all masks or all scans
# A mask is piecewise constant: nearly all its pixels lie in a few histogram bins, and few differ from their
# neighbour. The tolerances admit JPEG artefacts, but not the texture of tissue.
HISTOGRAM_BINS = 64
MAX_MASK_LEVELS = 8
MIN_LEVEL_COVERAGE = 0.97
INTENSITY_TOLERANCE = 1.5 / 255
MAX_EDGE_FRACTION = 0.35
FOREGROUND_THRESHOLD = 0.1  # as a fraction of the mask's maximum
CROP_MARGIN = 0.25  # as a fraction of the bounding box, on each side: the surrounding tissue is informative
_MASK_NAME = re.compile(r"(?:^|[-_. ])(?:mask|seg|segmentation)s?(?:_[0-9]+)?$", re.I)
_IMAGE_DIRECTORY_NAME = re.compile(r"images?|imgs?|scans?", re.I)
_FIRST_WORD = re.compile(r"^([a-z]+)[-_. ]", re.I)
_LAST_WORD = re.compile(r"[-_. ]([a-z][a-z0-9]*)(?:_[0-9])?$", re.I)


def find_masks(files: Sequence[Path]) -> dict[Path, list[Path]]:
    """Return the files that are segmentation masks, each with the images that it annotates.

    The path of a mask differs from that of its image in one word of the file name or in one directory. That
    word or directory is the file's role. A role denotes masks if it is a name such as "mask", or if its
    files are piecewise constant.

    Args:
        files: The image files.
    """
    members_by_key: dict[tuple, list[tuple[str, Path]]] = defaultdict(list)
    for file in files:
        for key, role in _iterate_roles(file):
            members_by_key[key].append((role, file))
    file_groups = [members for members in members_by_key.values() if len({role for role, _ in members}) > 1]

    files_by_role = defaultdict(list)
    for members in file_groups:
        for role, file in members:
            files_by_role[role].append(file)
    mask_roles = {role for role, role_files in files_by_role.items() if _is_mask_role(role, role_files)}

    images_by_mask: dict[Path, list[Path]] = defaultdict(list)
    for members in file_groups:
        image_files = [file for role, file in members if role not in mask_roles]
        for role, file in members:
            if role in mask_roles and image_files and _is_mask_of(file, role, image_files):
                images_by_mask[file] += image_files
    masks = {}
    for mask_file, image_files in images_by_mask.items():
        if scan_files := [file for file in image_files if file not in images_by_mask]:
            masks[mask_file] = scan_files
    return masks


def locate_masks(files: Sequence[Path]) -> dict[Path, list[Path]]:
    """Return the masks of each image, and raise ``InputError`` if an image has none.

    Args:
        files: The image files. The tree below the parent of each file's directory is searched.
    """
    directories = {file.absolute().parent.parent for file in files}
    roots = [directory for directory in directories if directories.isdisjoint(directory.parents)]
    candidates = sorted({file for root in roots for file in find_images(root)})
    masks_by_image = defaultdict(list)
    for mask_file, image_files in find_masks(candidates).items():
        for image_file in image_files:
            masks_by_image[image_file].append(mask_file)
    if unmasked_names := [file.name for file in files if file.absolute() not in masks_by_image]:
        raise InputError(
            f"crop is set, but {len(unmasked_names):,} image(s) have no mask: "
            f"{format_truncated_list(unmasked_names)}."
        )
    return {file: masks_by_image[file.absolute()] for file in files}


def crop_to_masks(
    images: Iterator[DecodedImage], mask_files: Sequence[Sequence[Path]], settings: ImageSettings
) -> Iterator[DecodedImage]:
    """Yield the images cropped to the bounding box of their masks, or uncropped if the masks are empty.

    Args:
        images: The slices of one scan.
        mask_files: The masks of each slice of a series, or one list for all slices of a file. The box covers
            all slices of the masks, plus ``CROP_MARGIN``.
        settings: Its ``plane`` and ``reorient`` determine how a mask volume is sliced.
    """
    mask_settings = ImageSettings(
        scaling="minmax", slices="all", plane=settings.plane, reorient=settings.reorient
    )
    for index, image in enumerate(images):
        if index < len(mask_files):
            files = mask_files[index]
            masks = (mask for file in files for mask in decode_file(file, mask_settings))
            is_foreground = np.any([_find_foreground(mask, image) for mask in masks], axis=0)
        if is_foreground.shape != image.pixels.shape[1:]:
            raise InputError(
                f"its mask {files[0].name} must have shape {list(image.pixels.shape[1:])}; "
                f"got {list(is_foreground.shape)}"
            )
        if is_foreground.any():
            rows = _compute_crop_range(np.flatnonzero(is_foreground.any(axis=1)))
            columns = _compute_crop_range(np.flatnonzero(is_foreground.any(axis=0)))
            image.pixels = np.ascontiguousarray(image.pixels[:, rows, columns])
        yield image


def _find_foreground(mask: DecodedImage, image: DecodedImage) -> np.ndarray:
    is_foreground = mask.pixels.max(axis=0) > FOREGROUND_THRESHOLD * mask.pixels.max()
    if not mask.is_oriented and image.frame_orientation is not None:  # drawn on the stored frame
        return orient_frame(is_foreground, image.frame_orientation)
    return is_foreground


def _compute_crop_range(foreground_indices: np.ndarray) -> slice:
    first, last = foreground_indices[[0, -1]]
    margin = int(CROP_MARGIN * (last - first)) + 1
    return slice(max(first - margin, 0), last + 1 + margin)


def _iterate_roles(file: Path) -> Iterator[tuple[tuple, str]]:
    """Yield each split of a path into a key and a role: "" for none, a word, or "/" and a directory name."""
    stem = re.sub(r"(\.nii)?\.\w+$", "", file.name)
    parents = file.parent.parts
    yield (parents, stem), ""
    shortened_stem = stem
    for pattern in _FIRST_WORD, _LAST_WORD:
        if match := pattern.search(stem):
            shortened_stem = stem[: match.start()] + stem[match.end() :]
            yield (parents, shortened_stem), match[1].lower()
    for depth in range(max(len(parents) - 2, 0), len(parents)):
        other_parents = (parents[:depth], parents[depth + 1 :])
        for name in {stem, shortened_stem}:
            yield (other_parents, name), f"/{parents[depth].lower()}"
    yield (parents[:-1], stem), f"/{file.parent.name.lower()}"


def _is_mask_role(role: str, files: list[Path]) -> bool:
    if not role:
        return False
    return bool(_MASK_NAME.fullmatch(role.lstrip("/"))) or _has_mask_content(files)


def _is_mask_of(file: Path, role: str, image_files: list[Path]) -> bool:
    """Require more evidence for a directory role, as two class directories may use the same file names."""
    if not role.startswith("/") or _has_mask_content([file]):
        return True
    parent_names = (name for image_file in image_files for name in image_file.parts[-3:-1])
    return any(map(_IMAGE_DIRECTORY_NAME.fullmatch, parent_names))


def _has_mask_content(files: list[Path]) -> bool:
    """Return whether an evenly spaced sample of the files is piecewise constant."""
    step = max(len(files) // MAX_INSPECTED_FILES, 1)
    inspected_files = files[::step][:MAX_INSPECTED_FILES]
    try:
        images = [image for file in inspected_files for image in decode_file(file, ImageSettings())]
    except Exception:  # the error is reported when the file is decoded as a scan
        return False
    if not all(_is_piecewise_constant(image.pixels) and not image.is_ct for image in images):
        return False
    # Uniform images count as masks only if they are empty.
    return any(np.ptp(image.pixels) for image in images) or not any(image.pixels.any() for image in images)


def _is_piecewise_constant(pixels: np.ndarray) -> bool:
    """Compare deeper values exactly: they have no JPEG artefacts, and padding may compress their range."""
    is_8_bit = pixels.dtype == np.uint8
    grey = pixels.mean(axis=0) / (255 if is_8_bit else 1)
    levels = (grey * (HISTOGRAM_BINS - 1)).round() if is_8_bit else grey
    largest_counts = np.sort(np.unique_counts(levels).counts)[-MAX_MASK_LEVELS:]
    has_few_levels = largest_counts.sum() >= MIN_LEVEL_COVERAGE * grey.size
    tolerance = INTENSITY_TOLERANCE if is_8_bit else 0
    is_foreground = grey[:, 1:] > tolerance
    is_edge = np.abs(np.diff(grey))[is_foreground] > tolerance
    return has_few_levels and (not is_edge.size or is_edge.mean() < MAX_EDGE_FRACTION)
