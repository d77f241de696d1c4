"""The sources of patient IDs, and the candidate groupings that each source gives."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from elmtorch.data.grouping.id_spans import (
    FILL_DOWN,
    NUMBERED_SUBJECT,
    WHOLE,
    WHOLE_BY_PATTERN,
    TokenSpan,
    build_span_pattern,
    extract_span,
    generate_spans,
)
from elmtorch.data.grouping.name_hints import NUMBERED_SUBJECT_PATTERN, VISIT_TOKEN
from elmtorch.data.text import (
    MISSING_TOKENS,
    TEXT_DTYPE,
    casefold_text,
    normalize_ids,
    normalize_names,
    normalize_text,
)
from elmtorch.dictionary import PatientRule, PatientSource, Status

MIN_SCHEME_FRACTION = 0.8  # of the values must follow a naming scheme, which leaves room for exceptions
MIN_REPEATED_GROUPS = 5  # fewer groups of several samples may be coincidences, and cannot move a score
FILE_EXTENSION = r"(?:\.nii)?\.[a-zA-Z][a-zA-Z0-9]{1,3}$"
_SORT_KEY_DIGITS = 24
_VISIT_SAMPLE_GROUPS = 200
_SOURCE_DESCRIPTIONS = {
    "column": "column {column!r}",
    "index": "the index",
    "folder": "folder",
    "folder_path": "folder's path",
    "file_name": "file name",
    "path": "path",
    "dicom_patient": "DICOM PatientID",
    "dicom_study": "DICOM study",
    "item": "items' {column!r}",
    "argument": "given",
}


class Prior(IntEnum):
    """How likely a source is to identify patients, before any evidence."""

    MEASUREMENT = 0  # a feature whose numbers could be a measurement's
    FEATURE = 1
    EXCLUDED = 2  # not a feature, so grouping by it loses no column
    IDENTIFIER = 3  # an ID column or a directory
    PATIENT = 4  # named as the patient


@dataclass(eq=False)
class IdSource:
    """A value per sample that may identify its patient.

    Attributes:
        kind: Where the values come from.
        cells: The values. An empty one identifies nobody.
        prior: How likely the whole value is to be the patient ID.
        column: The name of the column, index level or item key.
        has_parts: Whether a part of the value may be the patient ID.
        view_indices: The source's own columns in the evidence vectors, if it is a feature.
        level: For a directory, its distance from the file: 1 is the parent. None if that varies.
        is_declared: Whether the user gave it as the group.
        is_text_feature: Whether it is a feature with text values, which cannot be a measurement.
    """

    kind: PatientSource
    cells: pd.Series
    prior: Prior
    column: str | None = None
    has_parts: bool = True
    view_indices: Sequence[int] = ()
    level: int | None = None
    is_declared: bool = False
    is_text_feature: bool = False

    @property
    def description(self) -> str:
        return _SOURCE_DESCRIPTIONS[self.kind].format(column=self.column)

    @property
    def setting_name(self) -> str:
        """The name by which the ``not_patient`` setting refers to this source."""
        return self.column or self.kind.removesuffix("_path").replace("_", " ")

    @cached_property
    def _factorized(self) -> tuple[np.ndarray, pa.Array]:
        cells = self.cells.astype(TEXT_DTYPE) if self.cells.dtype == object else self.cells  # for lists
        codes, distinct = pd.factorize(cells, use_na_sentinel=False)
        text = normalize_text(pd.Series(distinct))
        text = text.mask(casefold_text(text).isin(MISSING_TOKENS), "")
        return codes, pa.table({"text": text})["text"].combine_chunks()

    @property
    def codes(self) -> np.ndarray:
        """Each sample's index into ``distinct_ids``."""
        return self._factorized[0]

    @property
    def distinct_ids(self) -> pa.Array:
        return self._factorized[1]

    @property
    def is_numeric(self) -> bool:
        """Whether the values can be compared and sorted without conversion to text, which is slow."""
        return self.cells.dtype.kind in "iuf"

    @cached_property
    def is_blank(self) -> np.ndarray:
        if self.is_numeric:
            return self.cells.isna().to_numpy()
        return pc.equal(self.distinct_ids, "").to_numpy(zero_copy_only=False)[self.codes]

    @cached_property
    def is_first_row_only(self) -> bool:
        """Whether each ID may be written once, on the first of its rows, with blanks below it."""
        if self.kind != "column" or self.is_blank[0]:
            return False
        id_count = int(np.count_nonzero(~self.is_blank))
        block_count = np.count_nonzero(self.is_blank[1:] & ~self.is_blank[:-1])
        has_blocks = block_count >= min(MIN_REPEATED_GROUPS, id_count)
        return bool(has_blocks and len(self.distinct_ids) - 1 >= MIN_SCHEME_FRACTION * id_count)

    def select(self, indices: np.ndarray) -> Self:
        """Return the source for the samples at ``indices``, which may repeat.

        Args:
            indices: Zero-based sample indices.
        """
        return replace(self, cells=self.cells.iloc[indices])


@dataclass
class Candidate:
    """A grouping of the samples by one span of one source.

    Attributes:
        groups: Each sample's group, numbered from 0. A sample that lacks the span is alone in its group.
        status, reason: As in ``PatientRule``, once the candidate is accepted.
    """

    source: IdSource
    span: TokenSpan
    groups: np.ndarray
    status: Status = "inferred"
    reason: str = "default"

    @property
    def rule(self) -> PatientRule:
        return PatientRule(
            source=self.source.kind,
            column=self.source.column,
            level=self.source.level,
            span=self.span.unit,
            start=self.span.start,
            stop=self.span.stop,
            pattern=self.span.pattern,
            status=self.status,
            reason=self.reason,
        )

    @property
    def is_part(self) -> bool:
        return self.span not in (WHOLE, WHOLE_BY_PATTERN, FILL_DOWN)

    @property
    def description(self) -> str:
        return f"part of {self.source.description}" if self.is_part else self.source.description

    @property
    def prior(self) -> Prior:
        if self.span == NUMBERED_SUBJECT:
            return Prior.PATIENT
        if self.span == FILL_DOWN:  # the blanks could also be missing IDs
            return min(self.source.prior, Prior.IDENTIFIER)
        return min(self.source.prior, Prior.EXCLUDED) if self.is_part else self.source.prior

    @cached_property
    def group_count(self) -> int:
        return int(self.groups.max()) + 1

    @cached_property
    def ids(self) -> np.ndarray:
        """Each sample's patient ID, as the first sample of its group spells it."""
        return self._group_ids.to_numpy(zero_copy_only=False)[self.groups]

    @cached_property
    def sorted_groups(self) -> np.ndarray:
        """The groups, renumbered in the natural order of their IDs, in which P9 precedes P10."""
        if self.span == FILL_DOWN:  # blocks of rows are compared with the adjacent blocks
            return self.groups
        if self.span == WHOLE and self.source.is_numeric:
            first_indices = np.unique(self.groups, return_index=True)[1]
            values = self.source.cells.to_numpy(np.float64, na_value=np.nan)[first_indices]
            return values.argsort().argsort()[self.groups]
        keys = pc.utf8_lower(self._group_ids)
        keys = pc.replace_substring_regex(keys, "([0-9]+)", "0" * _SORT_KEY_DIGITS + r"\1")
        keys = pc.replace_substring_regex(keys, f"0*([0-9]{{{_SORT_KEY_DIGITS}}})", r"\1")
        return pc.sort_indices(keys).to_numpy().argsort()[self.groups]

    @property
    def is_contiguous(self) -> bool:
        """Whether the samples of each group are adjacent."""
        return np.count_nonzero(np.diff(self.groups)) + 1 == self.group_count

    @cached_property
    def has_visit_part(self) -> bool:
        """Whether the rest of each ID enumerates visits: by a word such as FU1, or by a baseline suffix."""
        return any(map(_has_visit_tokens, self._adjacent_tokens.values())) or self._has_baseline("suffix")

    @property
    def has_baseline_prefix(self) -> bool:
        """Whether a prefix enumerates each group. It may be a visit, or a site that numbers its patients."""
        return self._has_baseline("prefix")

    def _has_baseline(self, side: str) -> bool:
        """Return whether one token occurs on that side of the span in most groups, as a first visit does."""
        if list(self._adjacent_tokens) != [side]:  # if both vary, several naming schemes share a counter
            return False
        tokens = self._adjacent_tokens[side]
        baseline_count = tokens.reset_index().drop_duplicates()[side].value_counts().max()
        return baseline_count >= MIN_SCHEME_FRACTION * tokens.index.nunique()

    @cached_property
    def _adjacent_tokens(self) -> dict[str, pd.Series]:
        """The tokens before and after the span, indexed by group, if they vary within groups."""
        source = self.source
        if not self.is_part or (self.ids != "").mean() < MIN_SCHEME_FRACTION:
            return {}
        is_sample_id = len(source.distinct_ids) >= MIN_SCHEME_FRACTION * len(self.groups)
        if not is_sample_id and source.prior < Prior.IDENTIFIER:
            return {}
        is_sampled = self.groups < _VISIT_SAMPLE_GROUPS
        codes, indices = np.unique(source.codes[is_sampled], return_index=True)
        groups = self.groups[is_sampled][indices]
        pattern = re.compile(build_span_pattern(self.span))
        pairs = [_find_adjacent_tokens(text, pattern) for text in source.distinct_ids.take(codes).to_pylist()]
        group_count = len(set(groups))
        min_pair_count = group_count + (1 - MIN_SCHEME_FRACTION) * (len(groups) - group_count)
        return {
            side: pd.Series(tokens, groups, name=side)
            for side, tokens in zip(["prefix", "suffix"], zip(*pairs, strict=True), strict=True)
            if len(set(zip(groups, tokens, strict=True))) > min_pair_count
        }

    @cached_property
    def _group_ids(self) -> pa.Array:
        first_indices = np.unique(self.groups, return_index=True)[1]
        return extract_span(self.source.distinct_ids.take(self.source.codes[first_indices]), self.span)


def create_candidate(source: IdSource, span: TokenSpan = WHOLE) -> Candidate:
    """Group the samples by one ``span`` of a ``source``.

    Args:
        source: The column, path or tag that has one value per sample.
        span: The range of tokens to take from each value.
    """
    if span == WHOLE and source.is_numeric:
        return Candidate(source, span, _number_groups(pd.factorize(source.cells)[0]))
    keys = normalize_ids(extract_span(source.distinct_ids, span).to_pandas())
    codes = pd.factorize(keys.mask(keys == ""))[0][source.codes]
    if span == FILL_DOWN:
        codes = codes[np.maximum.accumulate(np.where(codes < 0, 0, np.arange(len(codes))))]
    return Candidate(source, span, _number_groups(codes))


def generate_candidates(source: IdSource) -> Iterator[Candidate]:
    """Yield the groupings by the whole value of ``source``, and by each part that gives another grouping.

    Args:
        source: The column, path or tag that has one value per sample.
    """
    if source.is_blank.all():
        return
    whole = create_candidate(source, FILL_DOWN if source.is_first_row_only else WHOLE)
    yield whole
    if not source.has_parts or whole.span == FILL_DOWN:
        return
    ids = source.distinct_ids
    if (
        source.prior >= Prior.EXCLUDED
        and pc.any(pc.match_substring_regex(ids, NUMBERED_SUBJECT_PATTERN)).as_py()
    ):
        yield create_candidate(source, NUMBERED_SUBJECT)
    seen_hashes = set()
    for span, codes in generate_spans(ids):
        groups = _number_groups(np.where(source.is_blank, -1, codes[source.codes]))
        groups_hash = hash(groups.tobytes())
        if groups.max() + 1 < whole.group_count and groups_hash not in seen_hashes:
            seen_hashes.add(groups_hash)
            yield Candidate(source, span, groups)


def apply_rule(rule: PatientRule, sources: Sequence[IdSource], class_count: int = 0) -> Candidate | None:
    """Group new samples by a stored rule.

    Args:
        rule: The rule.
        sources: The new samples' sources.
        class_count: A directory level with no more values than this is taken for the classes.

    Returns:
        The grouping, or None if no source has the rule's IDs.
    """
    span = TokenSpan(rule.span, rule.start, rule.stop, rule.pattern)
    matching = [source for source in sources if source.kind == rule.source]
    if rule.column is not None:
        key, *keys = normalize_names([rule.column, *(source.column for source in matching)])
        matching = [source for source, source_key in zip(matching, keys, strict=True) if source_key == key]
    candidates = [create_candidate(source, span) for source in matching]

    def rank_directory(candidate: Candidate) -> tuple[bool, bool, int]:
        id_count = len(set(candidate.ids) - {""})
        is_same_level = rule.level is not None and candidate.source.level == rule.level
        return id_count > class_count, is_same_level, id_count

    candidates = [candidate for candidate in candidates if (candidate.ids != "").any()]
    if not candidates:
        return None
    best = max(candidates, key=rank_directory) if len(candidates) > 1 else candidates[0]
    return replace(best, status=rule.status, reason=rule.reason)


def create_path_sources(paths: Sequence[str | Path], files: Sequence[str | Path] = ()) -> list[IdSource]:
    """Create a source for the file names, and for each directory level below the common directory.

    Args:
        paths: Each sample's path, without directories that are known to mean something else.
        files: The complete paths, if ``paths`` omits directories.
    """
    path_parts = [Path(path).parts for path in paths]
    common_depth = _count_common_directories(path_parts)
    directories = [parts[common_depth:-1] for parts in path_parts]
    file_parts = [Path(file).parts for file in files] or path_parts
    sources = []
    for depth in range(max(map(len, directories))):
        names = [parts[depth] if depth < len(parts) else "" for parts in directories]
        level = _find_level(names, file_parts)
        sources.append(IdSource("folder", pd.Series(names, dtype=TEXT_DTYPE), Prior.IDENTIFIER, level=level))
        if depth:  # each site may number its patients from 1
            nested_names = [
                "/".join(parts[: depth + 1]) if depth < len(parts) else "" for parts in directories
            ]
            cells = pd.Series(nested_names, dtype=TEXT_DTYPE)
            sources.append(IdSource("folder_path", cells, Prior.EXCLUDED, has_parts=False, level=level))
    file_names = pd.Series([parts[-1] for parts in path_parts], dtype=TEXT_DTYPE)
    stems = file_names.str.replace(f"(?i){FILE_EXTENSION}", "", regex=True)
    return [*sources, IdSource("file_name", stems, Prior.EXCLUDED)]


def create_pattern_sources(files: Sequence[str | Path], is_declared: bool = False) -> list[IdSource]:
    """Create the sources for ``patient_pattern``: the paths below the common directory, and in full.

    Args:
        files: The image files.
        is_declared: Whether the user gave the pattern for these files. Only the relative paths are then used.
    """
    paths = pd.Series([Path(file).as_posix() for file in files], dtype=TEXT_DTYPE)
    path_parts = [Path(file).parts for file in files]
    common_depth = _count_common_directories(path_parts)
    relative_paths = pd.Series(["/".join(parts[common_depth:]) for parts in path_parts], dtype=TEXT_DTYPE)
    sources = [IdSource("path", relative_paths, Prior.PATIENT, is_declared=is_declared)]
    return sources if is_declared else [*sources, IdSource("path", paths, Prior.PATIENT)]


def _count_common_directories(path_parts: list[tuple[str, ...]]) -> int:
    levels = zip(*(parts[:-1] for parts in path_parts), strict=False)
    return len(list(takewhile(lambda names: len(set(names)) == 1, levels)))


def _find_level(directory_names: list[str], file_parts: list[tuple[str, ...]]) -> int | None:
    for level in range(1, min(map(len, file_parts))):
        if all(parts[-1 - level] == name for parts, name in zip(file_parts, directory_names, strict=True)):
            return level
    return None


def _number_groups(codes: np.ndarray) -> np.ndarray:
    """Number the codes in order of appearance, with a separate group for each -1."""
    return pd.factorize(np.where(codes < 0, -1 - np.arange(len(codes)), codes))[0]


def _has_visit_tokens(tokens: pd.Series) -> bool:
    is_visit = [VISIT_TOKEN.fullmatch(token) is not None for token in tokens if token]
    return sum(is_visit) > MIN_SCHEME_FRACTION * len(is_visit)


def _find_adjacent_tokens(text: str, pattern: re.Pattern) -> tuple[str, str]:
    """Return the parts of an ID directly before and after the first group of ``pattern``."""
    match = pattern.search(text)
    if match is None:
        return "", ""
    part = r"\d{4}-\d\d-\d\d|[^\W\d_]+[\W_]?\d+|[^\W_]+"
    preceding = re.findall(part, text[: match.start(1)]) or [""]
    following = re.findall(part, text[match.end(1) :]) or [""]
    return preceding[-1], following[0]
