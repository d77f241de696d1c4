"""The catalog of named data sets: lookup in a data directory, download, and recognition by checksum."""

import hashlib
import os
from dataclasses import dataclass, field, replace
from functools import cache
from http.client import HTTPException
from importlib.resources import files
from pathlib import Path
from urllib.request import urlopen

import yaml

from elmtorch.data.source import Source
from elmtorch.data.tables.declarations import find_target_columns
from elmtorch.data.tables.readers import read_dataframe, read_table
from elmtorch.data.tables.table import Table
from elmtorch.data.text import normalize_text
from elmtorch.dictionary import FileFormat
from elmtorch.utils.errors import InputError, format_setting
from elmtorch.utils.filesystem import atomic_write

_MAX_FILE_BYTES = 2**20  # far above the size of any catalog file
_TIMEOUT_SECONDS = 30


@dataclass
class Release:
    """One published file of a data set.

    Attributes:
        file: The file's name.
        checksum: Its hash, as "algorithm:hex".
        positive: The positive class, as this file spells it.
        url: Where to download it.
    """

    file: str
    checksum: str
    positive: str | None = None
    url: str | None = None

    def verify_checksum(self, content: bytes) -> bool:
        """Return whether ``content`` has this release's checksum.

        Args:
            content: The bytes of the downloaded file.
        """
        algorithm, digest = self.checksum.split(":")
        return hashlib.new(algorithm, content, usedforsecurity=False).hexdigest() == digest


@dataclass
class CatalogEntry:
    """A named data set.

    Attributes:
        title, credit, licence: The attribution, which the summary prints.
        target: The target column.
        columns: The column names, since the files have no header.
        classes: The class name of each target value.
        releases: The published files. A bundled or generated data set has none.
    """

    title: str
    credit: str
    licence: str
    target: str | None = None
    columns: list[str] = field(default_factory=list)
    classes: dict[str, str] = field(default_factory=dict)
    releases: list[Release] = field(default_factory=list)


@cache
def load_catalog() -> dict[str, CatalogEntry]:
    """Return the catalog's entries by name."""
    document = yaml.safe_load(files("elmtorch.catalogue").joinpath("catalogue.yaml").read_text("utf-8"))
    return {
        name: CatalogEntry(
            **entry | {"releases": [Release(**release) for release in entry.get("releases", [])]}
        )
        for name, entry in document.items()
    }


def load_catalog_table(name: str, source: Source) -> tuple[Table, Source]:
    """Return a named table with its class names, and ``source`` with its target and positive class.

    Args:
        name: The data set's name in the catalog.
        source: The user's settings, which take precedence.
    """
    entry = load_catalog()[name]
    positive = None
    if entry.releases:
        directory = Path(source.folder or os.environ.get("ELMTORCH_DATA") or "data").expanduser()
        path, release = _fetch_release(name, entry, directory)
        table = _read_release(path, entry)
        positive = entry.classes.get(release.positive or "")
    else:
        from sklearn.datasets import load_breast_cancer

        table = read_dataframe(
            load_breast_cancer(as_frame=True).frame.rename(columns={"target": entry.target})
        )
    if entry.classes:
        table.frame[entry.target] = normalize_text(table.frame[entry.target]).map(entry.classes).to_numpy()
    return _apply_entry(replace(table, name=name), entry, source, positive)


def match_catalog_file(path: Path, source: Source) -> tuple[Table, Source] | None:
    """Read a file as ``load_catalog_table`` does, but with its own target values, if its checksum is known.

    Args:
        path: Any table file. The result is None if it is not in the catalog.
        source: The user's settings, which take precedence.
    """
    if not os.access(path, os.R_OK) or path.stat().st_size > _MAX_FILE_BYTES:
        return None
    content = path.read_bytes()
    for entry in load_catalog().values():
        for release in entry.releases:
            if release.verify_checksum(content):
                return _apply_entry(_read_release(path, entry), entry, source, release.positive)
    return None


def _read_release(path: Path, entry: CatalogEntry) -> Table:
    table = read_table(path, FileFormat(header=False))
    return replace(table, frame=table.frame.set_axis(entry.columns, axis=1), file_format=FileFormat())


def _apply_entry(
    table: Table, entry: CatalogEntry, source: Source, positive: str | None
) -> tuple[Table, Source]:
    """Add the attribution, and the entry's target and positive class unless ``source`` has its own."""
    table.notes.append(f"{entry.title}. Credit: {entry.credit}. Licence: {entry.licence}.")
    if source.target is not None and find_target_columns(table, source.target) != [entry.target]:
        return table, source
    positive = positive if source.positive is None else str(source.positive)
    return table, replace(source, target=entry.target, positive=positive)


def _fetch_release(name: str, entry: CatalogEntry, directory: Path) -> tuple[Path, Release]:
    """Return the release that is in ``directory``, after downloading one if there is none."""
    for release in entry.releases:
        path = directory / release.file
        if path.is_file():
            if not release.verify_checksum(path.read_bytes()):
                raise InputError(
                    f"{path} is not the published {name!r} file: its checksum differs. Move it to download "
                    "the published file, or pass its path to read it as an ordinary table."
                )
            return path, release
    release = next(release for release in entry.releases if release.url)
    path = directory / release.file
    _download_release(release, path)
    return path, release


def _download_release(release: Release, path: Path) -> None:
    advice = f"Save {release.url} as {path.resolve()}, or set {format_setting('folder')} to its directory."
    try:
        with urlopen(str(release.url), timeout=_TIMEOUT_SECONDS) as response:
            content = response.read(_MAX_FILE_BYTES)
    except (OSError, HTTPException) as error:
        raise InputError(f"Could not download {release.file} ({error}). {advice}") from None
    if not release.verify_checksum(content):
        raise InputError(f"The download of {release.file} has the wrong checksum and was discarded. {advice}")
    with atomic_write(path) as file:
        file.write(content)
