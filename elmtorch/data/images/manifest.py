"""Manifests: tables that list images, by their paths or by IDs that match their file names."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd

from elmtorch.data.grouping.name_hints import is_patient_name, normalize_words
from elmtorch.data.images.discovery import is_image
from elmtorch.data.images.file_matching import FileMatcher
from elmtorch.data.images.masks import find_masks
from elmtorch.data.images.series import try_read_header
from elmtorch.data.source import Source
from elmtorch.data.subsets import Subset, parse_file_subset, parse_subset
from elmtorch.data.tables.identifiers import detect_identifier
from elmtorch.data.tables.layout import find_blank_rows
from elmtorch.data.tables.numbers import parse_numbers
from elmtorch.data.tables.table import Table
from elmtorch.data.tables.target_column import is_bookkeeping
from elmtorch.data.text import MISSING_TOKENS, TEXT_DTYPE, format_truncated_list, normalize_ids

MATCHED_FILE_COLUMN = "matched file"
MAX_MANIFEST_COLUMNS = 6  # a wider table is searched for images only if a column is named like them
MAX_FILE_NAME_LENGTH = 250  # the operating system rejects a much longer one
MIN_MATCHED_FRACTION = 0.5
_SAMPLE_ROW_COUNT = 200
_PATH_SAMPLE_SIZE = 10
_IMAGE_COLUMN_NAME = re.compile(r"(image|img|scan|file|path|slide)( ?(id|name|index|code|path))?")
_MASK_COLUMN_NAME = re.compile(r"\b(mask|seg|segmentation)s?\b")


@dataclass
class Manifest:
    """A table with one row per image, and no blank rows.

    Attributes:
        table: The table. Its ``row_numbers`` repeat where an original row had several images.
        file_column: The column that names each image.
        matcher: Finds the images that those names denote.
        patient_column: If each original row stood for all of a patient's images, the column of their IDs.
        path_columns: The original columns of paths, which are neither labels nor patient IDs.
    """

    table: Table
    file_column: str
    matcher: FileMatcher
    patient_column: str | None = None
    path_columns: list[str] = field(default_factory=list)

    @property
    def listing_columns(self) -> list[str]:
        """The columns that name image files."""
        return list(dict.fromkeys([self.file_column, *self.path_columns]))

    def resolve_files(self, frame: pd.DataFrame) -> list[Path]:
        """Return the image file of each row.

        Args:
            frame: Some or all of the table's rows.
        """
        return self.matcher.match_files(read_names(frame[self.file_column]), self._list_subsets(frame))

    def find_candidate_files(self) -> list[list[Path]]:
        """Return the files that each row may denote: none if its image is absent."""
        frame = self.table.frame
        return list(
            map(
                self.matcher.find_files,
                read_names(frame[self.file_column]),
                self._list_subsets(frame),
                strict=True,
            )
        )

    def exclude_absent_files(self) -> Self:
        """Return the manifest without the rows whose image is absent, which are counted in its table."""
        is_present = np.array(list(map(bool, self.find_candidate_files())))
        if is_present.all() or not is_present.any():  # with no image at all, the path is wrong
            return self
        names = [name or "(empty)" for name in read_names(self.table.frame[self.file_column][~is_present])]
        table = replace(
            self.table.select_rows(np.flatnonzero(is_present)),
            warnings=[
                *self.table.warnings,
                f"Excluded {len(names):,} listed image(s) that were not found: "
                f"{format_truncated_list(names)}.",
            ],
            excluded_row_counts=self.table.excluded_row_counts | {"Image file absent": len(names)},
        )
        return replace(self, table=table)

    def _list_subsets(self, frame: pd.DataFrame) -> list[Subset | None]:
        for name in filter(is_bookkeeping, frame):
            subsets = list(map(parse_subset, read_names(frame[name])))
            if set(subsets) - {None}:
                return subsets
        return [parse_file_subset(self.table.name)] * len(frame)


def detect_manifest(
    table: Table, matcher: FileMatcher, source: Source, expects_images: bool
) -> Manifest | None:
    """Return the table as a manifest, or None if it does not list images.

    A table of measurements often has IDs, and even file names. It is a manifest only if images are expected,
    if the files that it names exist, or if it holds nothing else to learn from.

    Args:
        table: The table.
        matcher: Finds the images in the directory where they would be.
        source: A column in its ``drop`` lists images only if no other does. ``skip_absent`` applies.
        expects_images: Whether the caller needs images.
    """
    sample = table.frame.iloc[:_SAMPLE_ROW_COUNT]
    sample = sample[~find_blank_rows(sample)]
    if sample.empty:
        return None
    expects_images |= source.skip_absent
    dropped = set(map(table.match_column, source.drop))
    # A wide table of measurements is rejected by its first rows. A second view may occur only in later ones.
    path_columns = _list_path_columns(sample.iloc[:_PATH_SAMPLE_SIZE], matcher) and _list_path_columns(
        sample, matcher
    )
    names = [name for name in sample if name not in path_columns]
    path_columns = [name for name in path_columns if name not in dropped] or (
        path_columns if expects_images else []
    )
    has_image_ids = _has_image_ids(sample, dropped)
    if not (path_columns or expects_images or has_image_ids or sample.shape[1] <= MAX_MANIFEST_COLUMNS):
        return None
    id_columns = [name for name in names if _is_image_name(name) or detect_identifier(table.frame[name])]
    other_columns = [name for name in names if name not in id_columns and not is_bookkeeping(name)]
    needs_images = expects_images or len(other_columns) <= 1
    if not (path_columns or needs_images or has_image_ids):
        return None
    table = table.select_rows(np.flatnonzero(~find_blank_rows(table.frame)))
    if path_columns:
        manifest = _read_path_columns(table, path_columns, matcher, needs_images)
    elif needs_images:
        manifest = _read_id_columns(table, id_columns, other_columns[:1], matcher, source.skip_absent)
    else:
        manifest = _match_id_column(table, list(filter(_is_image_name, id_columns)), matcher)
    return manifest.exclude_absent_files() if manifest and source.skip_absent else manifest


def read_names(cells: pd.Series) -> list[str]:
    """Return ``cells`` as paths or IDs, with "" for a missing value. Only a number is normalized."""
    names = cells.astype(TEXT_DTYPE).fillna("").str.strip().str.replace(r"^([0-9]+)\.0$", r"\1", regex=True)
    return names.mask(names.str.lower().isin(MISSING_TOKENS), "").tolist()


def _read_path_columns(
    table: Table, path_columns: list[str], matcher: FileMatcher, needs_images: bool
) -> Manifest | None:
    """Make a sample of each path, except in the columns that ``_find_unused_columns`` returns."""
    if len(path_columns) == 1:
        has_files = needs_images or any(map(matcher.find_files, read_names(table.frame[path_columns[0]])))
        return Manifest(table, path_columns[0], matcher) if has_files else None
    reasons = _find_unused_columns(table, path_columns, matcher)
    used_columns = [name for name in path_columns if name not in reasons]
    if not used_columns:
        return Manifest(table, path_columns[0], matcher, path_columns=path_columns) if needs_images else None
    notes = [f"Column {name!r} gives no samples: {reason}." for name, reason in reasons.items()]
    table = replace(table, notes=[*table.notes, *notes])
    if len(used_columns) == 1:
        return Manifest(table, used_columns[0], matcher, path_columns=path_columns)
    rows = zip(*(read_names(table.frame[name]) for name in used_columns), strict=True)
    names_by_row = [list(filter(None, row)) for row in rows]
    note = f"Each row applies to its images in {format_truncated_list(map(repr, used_columns), 10)}."
    return Manifest(
        _expand_rows(table, names_by_row, note), MATCHED_FILE_COLUMN, matcher, path_columns=path_columns
    )


def _find_unused_columns(table: Table, path_columns: list[str], matcher: FileMatcher) -> dict[str, str]:
    """Return why a column of paths gives no samples, for each such column."""
    files_by_column = {
        name: dict.fromkeys(
            file for cell in read_names(table.frame[name]) for file in matcher.find_files(cell)
        )
        for name in path_columns
    }
    first_files = {name: list(files)[:_PATH_SAMPLE_SIZE] for name, files in files_by_column.items()}
    masks = find_masks(list(dict.fromkeys(file for files in first_files.values() for file in files)))
    reasons = {}
    used_files: set[Path] = set()
    for name in sorted(path_columns, key=lambda name: -len(files_by_column[name])):
        if not files_by_column[name]:
            reasons[name] = "none of its files was found"
        elif _MASK_COLUMN_NAME.search(normalize_words(name)) or _holds_for_most(
            masks.__contains__, first_files[name]
        ):
            reasons[name] = "it lists masks"
        elif _holds_for_most(used_files.__contains__, files_by_column[name]):
            reasons[name] = "another column lists the same files"
        else:
            used_files.update(files_by_column[name])
    return reasons


def _read_id_columns(
    table: Table, id_columns: list[str], other_columns: list[str], matcher: FileMatcher, skips_absent: bool
) -> Manifest | None:
    """Find a column whose cells each name an image, a directory or a patient."""
    candidates = [*sorted(id_columns, key=is_patient_name), *other_columns]
    return (
        _match_id_column(table, list(filter(_is_image_name, id_columns)), matcher)
        or _expand_directory_rows(table, matcher)
        or _expand_patient_rows(table, id_columns, matcher, MIN_MATCHED_FRACTION)
        or _match_id_column(table, candidates, matcher)
        or _match_incomplete_column(table, id_columns, matcher, skips_absent)
    )


def _match_id_column(table: Table, candidates: Sequence[str], matcher: FileMatcher) -> Manifest | None:
    for name in candidates:
        names = read_names(table.frame[name].iloc[:_SAMPLE_ROW_COUNT])
        if len(set(names)) > len(names) / 2 and _holds_for_most(matcher.find_files, set(names)):
            return Manifest(table, name, matcher)
    return None


def _match_incomplete_column(
    table: Table, id_columns: list[str], matcher: FileMatcher, skips_absent: bool
) -> Manifest | None:
    """Find the IDs of a data set of which only a part is on disk."""
    # A few numbers match the names of files or class directories by chance.
    candidates = [
        name
        for name in id_columns
        if skips_absent or not any(map(str.isdecimal, read_names(table.frame[name])))
    ]
    for name in sorted(candidates, key=is_patient_name):
        if any(map(matcher.find_files, read_names(table.frame[name]))):
            return Manifest(table, name, matcher)
    return _expand_patient_rows(table, candidates, matcher, min_fraction=0)


def _expand_directory_rows(table: Table, matcher: FileMatcher) -> Manifest | None:
    """Repeat each row for every image below the directory whose path it holds."""
    for name, cells in table.frame.items():
        if not _holds_for_most(partial(re.search, r"[/\\]"), read_names(cells.iloc[:_PATH_SAMPLE_SIZE])):
            continue
        paths = read_names(cells)
        if len(set(paths)) > len(paths) / 2 and any(files_by_row := list(map(matcher.list_directory, paths))):
            masks = find_masks([file for files in files_by_row for file in files])
            names_by_row = [
                [matcher.get_relative_name(file) for file in files if file not in masks] or [path]
                for path, files in zip(paths, files_by_row, strict=True)
            ]
            expanded = _expand_rows(
                table, names_by_row, f"Each row applies to all images below its {name!r}."
            )
            return Manifest(expanded, MATCHED_FILE_COLUMN, matcher, path_columns=[str(name)])
    return None


def _expand_patient_rows(
    table: Table, id_columns: list[str], matcher: FileMatcher, min_fraction: float
) -> Manifest | None:
    """Repeat each row for every image of its patient, whose ID names a directory or starts a file name."""
    if not (id_columns and matcher.files):
        return None
    masks = find_masks(matcher.files)
    paths = pd.Series([matcher.get_relative_name(file) for file in matcher.files if file not in masks])
    candidate_keys = _list_path_keys(paths, matcher.directory)
    for name in id_columns:
        keys = normalize_ids(table.frame[name])
        matches = (path_keys.where(path_keys.isin(set(keys) - {""})) for path_keys in candidate_keys)
        path_keys = max(matches, key=pd.Series.nunique)
        has_images = keys.isin(path_keys.dropna()).to_numpy()
        if has_images.mean() <= min_fraction or not keys[has_images].is_unique:
            continue
        paths_by_key = paths.groupby(path_keys).agg(list)
        # A patient without images is listed like an absent file.
        names_by_row = [
            paths_by_key.get(key, [f"{name!r} {cell}"])
            for key, cell in zip(keys, read_names(table.frame[name]), strict=True)
        ]
        expanded = _expand_rows(table, names_by_row, f"Each row applies to all images of its {name!r}.")
        order = np.argsort(pd.Index(paths).get_indexer(expanded.frame[MATCHED_FILE_COLUMN]), kind="stable")
        return Manifest(expanded.select_rows(order), MATCHED_FILE_COLUMN, matcher, name)
    return None


def _expand_rows(table: Table, names_by_row: Sequence[Sequence[str]], note: str) -> Table:
    """Repeat each row for each of its file names. A row with none is retained, to be reported as absent."""
    names_by_row = [names or [""] for names in names_by_row]
    expanded = table.select_rows(np.arange(len(names_by_row)).repeat(list(map(len, names_by_row))))
    frame = expanded.frame.assign(**{MATCHED_FILE_COLUMN: [name for names in names_by_row for name in names]})
    return replace(expanded, frame=frame, notes=[*table.notes, note])


def _list_path_keys(paths: pd.Series, directory: Path) -> list[pd.Series]:
    """Return the paths' possible ID keys: from the DICOM header, a directory or the start of the name."""
    components = paths.str.split("/")
    candidates = [paths.map(lambda path: getattr(try_read_header(directory / path), "patient_id", ""))]
    candidates += [components.str[:-1].str[depth] for depth in range(components.str.len().max() - 1)]
    prefix_patterns = (rf"^((?:[^-_ ]+[-_ ]){{{count}}}[^-_ ]+)[-_ ]" for count in range(3))
    candidates += [components.str[-1].str.extract(pattern)[0] for pattern in prefix_patterns]
    return list(map(normalize_ids, candidates))


def _holds_for_most[Item](predicate: Callable[[Item], object], items: Collection[Item]) -> bool:
    return sum(bool(predicate(item)) for item in items) > MIN_MATCHED_FRACTION * len(items)


def _list_path_columns(sample: pd.DataFrame, matcher: FileMatcher) -> list[str]:
    columns = zip(sample.columns, sample.to_numpy(object).T, strict=True)
    return [name for name, cells in columns if _are_image_paths(cells, matcher)]


def _are_image_paths(cells: np.ndarray, matcher: FileMatcher) -> bool:
    """Test the first cells that hold text, since a column of second views may be mostly empty."""
    texts = (cell.strip() for cell in cells if isinstance(cell, str))
    names = list(islice((text for text in texts if text.lower() not in MISSING_TOKENS), _PATH_SAMPLE_SIZE))

    def is_image_path(name: str) -> bool:
        is_path = len(name) < MAX_FILE_NAME_LENGTH and re.search(r"\.[a-zA-Z]|/", name)
        return bool(is_path) and is_image(matcher.directory / name)

    return _holds_for_most(is_image_path, names)


def _has_image_ids(sample: pd.DataFrame, dropped: Collection[str | None]) -> bool:
    """Return whether a column is named like images, and the others are metadata rather than measurements."""
    named = sample.columns[sample.columns.str.contains("(?i)image|img|scan|file|path|slide")]
    if not any(_is_image_name(name) and name not in dropped for name in named):
        return False
    return not any((parse_numbers(cells).present % 1).any() for _, cells in sample.items())


def _is_image_name(name: object) -> bool:
    return _IMAGE_COLUMN_NAME.fullmatch(normalize_words(name)) is not None
