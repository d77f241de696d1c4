"""Matching of the paths and IDs in a table to image files."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import zip_longest
from pathlib import Path

from elmtorch.data.images.discovery import IMAGE_SUFFIXES, MAX_LISTED_FILES, find_images, is_image
from elmtorch.data.subsets import Subset, parse_file_subset
from elmtorch.data.text import format_truncated_list
from elmtorch.utils.errors import InputError, format_setting

PathKey = tuple[str, ...]


class FileMatcher:
    """Finds the images that names denote. The directory is searched once, and only if a name is not a path.

    A name may lack its suffix, leading zeros or leading directories, and may differ from the file's path in
    case or path separator.

    Args:
        directory: The directory that contains the images.
    """

    def __init__(self, directory: str | Path) -> None:
        self.directory = Path(directory)

    @cached_property
    def files(self) -> list[Path]:
        """Every image below the directory."""
        return find_images(self.directory)

    def find_files(self, name: str, subset: Subset | None = None) -> list[Path]:
        """Return the images that a name may denote.

        Args:
            name: A path or an ID.
            subset: The subset of the name's row. Each subset's directory may reuse the same file names.
        """
        name = _normalize_name(name)
        path = self.directory / name
        if os.path.isfile(path) and is_image(path):  # noqa: PTH113 (a name may exceed the length limit)
            return [path]
        return self._select_subset(self._file_index.find_paths(name), subset)

    def list_directory(self, name: str) -> list[Path]:
        """Return the images below the directory that a path denotes, or none unless it denotes exactly one.

        Args:
            name: The path of a directory, such as a study's.
        """
        directories = self._directory_index.find_paths(_normalize_name(name))
        return self._files_by_directory[directories[0]] if len(directories) == 1 else []

    def match_files(self, names: Sequence[str], subsets: Sequence[Subset | None] = ()) -> list[Path]:
        """Return the image file for each name, and raise ``InputError`` if a name matches none or several.

        Args:
            names: Paths or IDs.
            subsets: The subset of each name, if known.
        """
        matches = [(name, self.find_files(name, subset)) for name, subset in zip_longest(names, subsets)]
        if absent_names := [name or "(empty)" for name, files in matches if not files]:
            raise InputError(
                f"{len(absent_names)} listed image(s) were not found under {self.directory}: "
                f"{format_truncated_list(absent_names, MAX_LISTED_FILES)}. To exclude their rows, use "
                f"{format_setting('skip_absent', True)}."
            )
        ambiguous_names = [
            f"{name} ({format_truncated_list([self.get_relative_name(file) for file in files], 3)})"
            for name, files in matches
            if len(files) > 1
        ]
        if ambiguous_names:
            raise InputError(
                f"Some names match several images: {format_truncated_list(ambiguous_names)}. "
                "List their paths instead."
            )
        return [files[0] for _, files in matches]

    def get_relative_name(self, file: Path) -> str:
        """Return the path of ``file``, one of ``files``, relative to the directory."""
        return "/".join(file.parts[len(self.directory.parts) :])

    @cached_property
    def _file_index(self) -> _PathIndex:
        return _PathIndex((self.get_relative_name(file), file) for file in self.files)

    @cached_property
    def _files_by_directory(self) -> dict[Path, list[Path]]:
        files_by_directory = defaultdict(list)
        for file in self.files:
            for parent in file.parents[: len(file.parts) - len(self.directory.parts) - 1]:
                files_by_directory[parent].append(file)
        return files_by_directory

    @cached_property
    def _directory_index(self) -> _PathIndex:
        return _PathIndex((self.get_relative_name(path), path) for path in self._files_by_directory)

    def _select_subset(self, files: list[Path], subset: Subset | None) -> list[Path]:
        """Omit the files in another subset's directory, if the name occurs in several directories."""
        if subset is None or len(files) < 2:
            return files
        return [file for file in files if self._parse_subset(file) == subset] or files

    def _parse_subset(self, file: Path) -> Subset | None:
        return parse_file_subset(self.get_relative_name(file.parent))


class _PathIndex:
    """An index of paths by their normalized relative names, and by every trailing part of those names."""

    def __init__(self, named_paths: Iterable[tuple[str, Path]]) -> None:
        self.paths_by_name: dict[PathKey, list[Path]] = defaultdict(list)
        self.paths_by_tail: dict[PathKey, list[Path]] = defaultdict(list)
        for name, path in named_paths:
            for key in _create_path_keys(name):
                self.paths_by_name[key].append(path)
                for start in range(len(key)):
                    self.paths_by_tail[key[start:]].append(path)

    def find_paths(self, name: str) -> list[Path]:
        for key in _create_path_keys(name):
            # A path that was written on another computer may have additional leading directories.
            shortened_matches = (self.paths_by_name.get(key[start:]) for start in range(1, len(key)))
            if paths := self.paths_by_tail.get(key) or next(filter(None, shortened_matches), None):
                return list(dict.fromkeys(paths))
        return []


def _normalize_name(name: str) -> str:
    return str(name).strip().replace("\\", "/").rstrip("/")


def _create_path_keys(path: str) -> list[PathKey]:
    """Return a path's components with its suffix, without it, and also without leading zeros."""
    normalized = unicodedata.normalize("NFC", path).lower().removeprefix("./")
    suffix = next((suffix for suffix in IMAGE_SUFFIXES if normalized.endswith(suffix)), "")
    without_suffix = normalized.removesuffix(suffix)
    # The terminator distinguishes this key from the others, so that "7" matches 7.png before 007.png.
    without_zeros = re.sub(r"(?<![0-9])0+(?=[0-9])", "", without_suffix) + "\0"
    return [tuple(variant.split("/")) for variant in (normalized, without_suffix, without_zeros)]
