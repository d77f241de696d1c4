"""Find the files and directories that a command's settings name."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import is_dataclass
from pathlib import Path

# Only these settings name directories. Elsewhere "study" is a column, even if a directory has that name.
DIRECTORY_SETTINGS = {"path", "external", "datasets"}


def find_input_paths(settings: object, include_directories: bool = False) -> Iterator[Path]:
    """Yield every existing file that a setting names, so that a new setting is protected by default.

    Args:
        settings: A value, or nested mappings, lists and dataclasses of values.
        include_directories: Also yield directories. It is always set below ``DIRECTORY_SETTINGS``.
    """
    if is_dataclass(settings):
        settings = vars(settings)
    if isinstance(settings, Mapping):
        for name, value in settings.items():
            yield from find_input_paths(value, include_directories or name in DIRECTORY_SETTINGS)
    elif isinstance(settings, list | tuple):
        for value in settings:
            yield from find_input_paths(value, include_directories)
    elif isinstance(settings, str | os.PathLike):
        # Unlike their pathlib equivalents, these accept any text, such as "~30" or a very long label.
        path = os.path.expanduser(settings)  # noqa: PTH111
        if os.path.isfile(path) or (include_directories and os.path.isdir(path)):  # noqa: PTH112, PTH113
            yield Path(path)
