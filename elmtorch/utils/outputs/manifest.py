"""The manifest: one JSON line for each file that a command wrote in a directory."""

import json
from collections.abc import Iterable
from contextlib import suppress
from hashlib import file_digest
from pathlib import Path
from typing import NamedTuple

from elmtorch.utils.errors import InputError
from elmtorch.utils.filesystem import atomic_write

MANIFEST_NAME = ".elmtorch-outputs.jsonl"


class Entry(NamedTuple):
    """One version of a file. The field names are the keys of the manifest.

    Attributes:
        name: The path relative to the directory, with forward slashes.
        command: The command that wrote it.
        sha256: The hexadecimal digest of its content.
    """

    name: str
    command: str
    sha256: str


def compute_digest(path: Path) -> str | None:
    """Return the hexadecimal SHA-256 of a file.

    Args:
        path: The file. The result is None unless it is a readable regular file and not a symbolic link.
    """
    if path.is_symlink() or not path.is_file():
        return None
    with suppress(OSError), path.open("rb") as file:
        return file_digest(file, "sha256").hexdigest()
    return None


def read_entries(directory: Path) -> list[Entry]:
    """Return the entries of a manifest, oldest first.

    An invalid line is skipped, which leaves its file protected as the user's.

    Args:
        directory: The output directory. It need not have a manifest.
    """
    path = directory / MANIFEST_NAME
    if path.is_symlink():
        raise InputError(f"The manifest {path} must be a regular file; got a symbolic link. Delete it.")
    if not path.is_file():
        return []
    entries = []
    for line in path.read_bytes().splitlines():
        with suppress(ValueError, TypeError, RecursionError):
            entry = Entry(**json.loads(line))
            if all(isinstance(value, str) for value in entry) and _is_relative_name(entry.name):
                entries.append(entry)
    return entries


def append_entries(directory: Path, entries: Iterable[Entry]) -> None:
    """Append entries to a manifest in one write, as other commands may append at the same time.

    Args:
        directory: The output directory.
        entries: The entries to append.
    """
    with (directory / MANIFEST_NAME).open("ab") as file:
        file.write(b"\n" + _serialize_entries(entries))  # ends a line that a killed run left incomplete


def compact_manifest(directory: Path) -> None:
    """Rewrite a manifest with one entry for each file that still exists.

    Args:
        directory: The output directory.
    """
    versions_by_name: dict[str, list[Entry]] = {}
    for entry in read_entries(directory):
        if (directory / entry.name).exists():
            versions_by_name.setdefault(entry.name, []).append(entry)
    entries = []
    for name, versions in versions_by_name.items():
        digest = compute_digest(directory / name) if len(versions) > 1 else None
        matches = [entry for entry in versions if entry.sha256 == digest]
        entries.append((matches or versions)[-1])
    with atomic_write(directory / MANIFEST_NAME) as file:
        file.write(_serialize_entries(entries))


def _is_relative_name(name: str) -> bool:
    return not Path(name).anchor and ".." not in Path(name).parts


def _serialize_entries(entries: Iterable[Entry]) -> bytes:
    return "".join(f"{json.dumps(entry._asdict())}\n" for entry in entries).encode()
