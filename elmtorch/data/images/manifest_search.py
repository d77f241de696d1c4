"""Selection of the tables in a directory that together label its images."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from elmtorch.data.images.file_matching import FileMatcher
from elmtorch.data.images.manifest import Manifest, detect_manifest, read_names
from elmtorch.data.source import Source
from elmtorch.data.subsets import SUBSET_COLUMN, Subset, parse_file_subset
from elmtorch.data.tables.readers import is_table_path, read_table
from elmtorch.data.tables.reshape import apply_table_options
from elmtorch.data.tables.subset_column import combine_subset_tables
from elmtorch.data.tables.table import Table
from elmtorch.data.tables.target_column import is_bookkeeping
from elmtorch.data.text import format_truncated_list
from elmtorch.dictionary import FileFormat
from elmtorch.utils.errors import InputError, format_setting

MAX_ANNOTATED_FRACTION = 0.1  # a table with more of the images could be a test set or another label


def list_table_paths(directory: Path) -> list[Path]:
    """Return the sorted table files directly in ``directory``."""
    return [path for path in sorted(directory.iterdir()) if is_table_path(path) and path.is_file()]


def find_manifest(
    matcher: FileMatcher, source: Source, read_file: Callable[[Path], Table]
) -> Manifest | None:
    """Return the manifest of a directory of images, or None if no table lists them.

    Args:
        matcher: Finds the images in the directory.
        source: The settings. Its join and filter apply after the tables of the subsets are concatenated.
        read_file: Reads a table file.
    """
    directory = matcher.directory
    paths = list_table_paths(directory)
    tables = _read_tables(paths, source, read_file)
    if not tables:  # labels/ may be beside images/
        image_directories = {file.parts[len(directory.parts)] for file in matcher.files}
        for path in sorted(directory.iterdir()):
            if path.is_dir() and path.name not in image_directories and not path.name.startswith((".", "_")):
                paths += list_table_paths(path)
                with suppress(InputError):  # such a directory may hold any results
                    tables += _read_tables(list_table_paths(path), source, read_file)
    image_counts = [1] * len(tables)
    if len(tables) > 1:
        tables, image_counts = _select_label_tables(tables, matcher, source)
    if not tables:
        return None
    table = (
        tables[0]
        if len(tables) == 1
        else combine_subset_tables(tables) or _select_largest_table(tables, image_counts)
    )
    if table is None:
        raise InputError(
            f"Several tables in {directory} list images: "
            f"{format_truncated_list(table.name for table in tables)}. "
            f"Give the path of one, and add another's columns with {format_setting('join')}."
        )
    manifest = detect_manifest(apply_table_options(table, source), matcher, source, expects_images=True)
    return manifest and apply_subset_lists(manifest, paths)


def apply_subset_lists(manifest: Manifest, paths: Sequence[Path]) -> Manifest:
    """Add a split column from files such as test_list.txt, which hold only the names of a subset's images.

    Args:
        manifest: A manifest. It is returned unchanged if it has a split, or is itself one subset.
        paths: The table files beside it.
    """
    table = manifest.table
    if parse_file_subset(table.name) is not None or any(map(is_bookkeeping, table.frame)):
        return manifest
    subset_by_file: dict[Path, Subset] = {}
    list_names = []
    for path in paths:
        if (subset := parse_file_subset(path.name)) is not None and (names := _read_list(path)):
            list_names.append(path.name)
            for name in names:
                for file in manifest.matcher.find_files(name, subset):
                    subset_by_file[file] = min(subset, subset_by_file.get(file, subset))
    if not subset_by_file:
        return manifest
    subsets = [
        subset_by_file.get(files[0], Subset.TRAIN) if files else Subset.TRAIN
        for files in manifest.find_candidate_files()
    ]
    if not any(subsets):
        return manifest
    frame = table.frame.assign(**{SUBSET_COLUMN: [subset.name.lower() for subset in subsets]})
    notes = [*table.notes, f"The split is read from {format_truncated_list(list_names)}."]
    return replace(manifest, table=replace(table, frame=frame, notes=notes))


def _select_label_tables(
    tables: list[Table], matcher: FileMatcher, source: Source
) -> tuple[list[Table], list[int]]:
    """Return the tables that list images, and their image counts. Bare lists yield to tables with labels."""
    pairs = [
        (table, manifest.table.frame[manifest.file_column].nunique())
        for table in tables
        if (manifest := detect_manifest(table, matcher, source, expects_images=True))
    ]
    pairs = [(table, count) for table, count in pairs if table.frame.shape[1] > 1] or pairs
    return [table for table, _ in pairs], [count for _, count in pairs]


def _select_largest_table(tables: list[Table], image_counts: list[int]) -> Table | None:
    """Return the table that lists most images, if the others only annotate a few, as bounding boxes do."""
    *other_counts, max_count = sorted(image_counts)
    if max(other_counts) > MAX_ANNOTATED_FRACTION * max_count:
        return None
    largest = tables[image_counts.index(max_count)]
    omitted = format_truncated_list(table.name for table in tables if table is not largest)
    return replace(largest, warnings=[*largest.warnings, f"Tables of few images were not read: {omitted}."])


def _read_tables(paths: Sequence[Path], source: Source, read_file: Callable[[Path], Table]) -> list[Table]:
    tables = []
    for path in paths:
        if source.join is not None and path.resolve() == Path(source.join).expanduser().resolve():
            continue
        try:
            tables.append(read_file(path))
        except InputError:
            if path.suffix.lower() != ".txt":  # else it is a README
                raise
    return tables


def _read_list(path: Path) -> list[str]:
    """Return the cells of a file with one column, including any header, which matches no image."""
    try:
        frame = read_table(path, FileFormat(header=False)).frame
    except InputError:
        return []
    return read_names(frame.iloc[:, 0]) if frame.shape[1] == 1 else []
