"""The groups that no split may divide: the union of patients, duplicates and the declared group."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import pandas as pd
from torch import Tensor

from elmtorch.data.diagnostics import Diagnostic
from elmtorch.data.grouping.duplicates import Duplicates, find_duplicates
from elmtorch.data.grouping.id_candidates import (
    Candidate,
    IdSource,
    Prior,
    apply_rule,
    create_candidate,
    create_path_sources,
    create_pattern_sources,
    generate_candidates,
)
from elmtorch.data.grouping.id_scoring import compute_views
from elmtorch.data.grouping.id_spans import FILL_DOWN, NUMBERED_SUBJECT, WHOLE, TokenSpan
from elmtorch.data.grouping.name_hints import is_category_name
from elmtorch.data.grouping.patient_search import MIN_PATIENT_COUNT, Patients, PatientSearch
from elmtorch.data.grouping.questions import (
    create_missing_id_question,
    create_patient_question,
    describe_example,
    get_confirming_settings,
)
from elmtorch.data.text import format_truncated_list, normalize_names
from elmtorch.dictionary import PatientRule
from elmtorch.groups import count_groups, hash_rows, merge_groups
from elmtorch.utils.errors import InputError, format_setting

MAX_FALSE_LINK_FRACTION = 0.1  # of the near-duplicate links may join different patients by chance


@dataclass(frozen=True, kw_only=True)
class GroupingOptions:
    """The user's settings for grouping.

    Attributes:
        group_column: The patient column, or another column that no split may divide, such as a family.
        find_patients: Whether to infer patients.
        patient_pattern: A regular expression whose first group extracts the patient from ``group_column``
            or, without one, from each image's relative path.
        not_patient: The sources that do not identify patients: columns, "file name", "folder" or "index".
        near_duplicates: Whether to group near-duplicates and adjacent slices, besides exact copies.
        class_count: The number of classes.
        rules: Rules that are known to give the patients, such as those of a model's training set.
        volume_noun: What ties samples together before any patient is known, for the summary.
    """

    group_column: str | None = None
    find_patients: bool = True
    patient_pattern: str | None = None
    not_patient: Sequence[str | int] = ()
    near_duplicates: bool = True
    class_count: int = 2
    rules: Sequence[PatientRule] = ()
    volume_noun: str = "volume"


@dataclass
class Grouping:
    """Everything that ties samples together.

    Attributes:
        patients: The patient of each sample, with any grouping in question included.
        duplicates: The copies and near-duplicates.
        declared_group: The user's group, if it is something other than the patient.
        sample_noun: What one sample is: "row" or "image".
        volume_noun: As in ``GroupingOptions``.
        questions: The open questions. ``groups`` is safe whatever their answers are.
    """

    patients: Patients
    duplicates: Duplicates
    declared_group: Candidate | None = None
    sample_noun: str = "row"
    volume_noun: str = "volume"
    questions: list[Diagnostic] = field(default_factory=list)

    @property
    def rules(self) -> list[PatientRule]:
        """The rules that give the same patients in other data."""
        return [candidate.rule for candidate in self.patients.essential_candidates]

    @property
    def patient_columns(self) -> list[str]:
        """The columns that identify patients, and therefore are not features."""
        sources = [candidate.source for candidate in self.patients.candidates]
        return list(
            dict.fromkeys(source.column for source in sources if source.kind == "column" and source.column)
        )

    @cached_property
    def groups(self) -> np.ndarray:
        """Each sample's group."""
        return merge_groups(self._id_groups, self._duplicate_groups)

    @cached_property
    def _id_groups(self) -> np.ndarray:
        if self.declared_group is None:
            return self.patients.groups
        return merge_groups(self.patients.groups, self.declared_group.groups)

    @cached_property
    def _duplicate_groups(self) -> np.ndarray:
        """The near-duplicates' groups, or only the copies' if near-duplicates merely restate the patients."""
        copies = self.duplicates.copies
        near_groups = self.duplicates.groups
        if not self.patients.candidates:
            return near_groups
        count_with_copies = count_groups(merge_groups(self.patients.groups, copies))
        new_link_count = count_with_copies - count_groups(merge_groups(self.patients.groups, near_groups))
        link_count = count_groups(copies) - count_groups(near_groups)
        return copies if new_link_count <= MAX_FALSE_LINK_FRACTION * link_count else near_groups

    def describe_unit(self) -> str:
        """Describe what every split keeps whole, as in "patient (column 'subject')"."""
        descriptions = [candidate.description for candidate in self.patients.essential_candidates]
        if not descriptions and count_groups(self.patients.groups) < len(self.groups):
            descriptions = [self.volume_noun]
        units = [f"patient ({' and '.join(dict.fromkeys(descriptions))})"] if descriptions else []
        if self.declared_group is not None:
            units.append(self.declared_group.description)
        unit = " and ".join(units) or self.sample_noun
        adds_duplicates = count_groups(self.groups) < count_groups(self._id_groups)
        return f"{unit}, with duplicates kept together" if adds_duplicates else unit

    def describe_findings(self, sample_ids: Sequence[str]) -> list[str]:
        """Describe what was found and how to overrule it. ``sample_ids`` name the samples in examples.

        Args:
            sample_ids: ``[samples]`` display names.
        """
        noun = self.sample_noun
        copies = self.duplicates.copies
        lines = []
        if copy_count := len(sample_ids) - count_groups(copies):
            lines.append(f"Copies: {copy_count:,} {noun}(s) repeat another.")
        if near_count := count_groups(copies) - count_groups(self._duplicate_groups):
            first, second = _find_near_duplicate_pair(self._duplicate_groups, copies)
            lines.append(
                f"Near-duplicates: {near_count:,} {noun}(s) nearly repeat another, such as "
                f"{sample_ids[first]} and {sample_ids[second]}. If they are of different patients, use "
                f"{format_setting('relatives', False)}."
            )
        for candidate in self.patients.essential_candidates:
            is_evident = candidate.span == WHOLE and candidate.source.prior is Prior.PATIENT
            if is_evident or (candidate.status == "declared" and candidate.span == WHOLE):
                continue
            line = f"The patient is read from the {candidate.source.description.removeprefix('the ')}"
            line += (
                ", filled down" * (candidate.span == FILL_DOWN) + f" (as in {describe_example(candidate)})"
            )
            line += f", because the {noun}s that share it are similar" * (
                candidate.reason == "similar_samples"
            )
            if candidate.status != "declared":
                setting = format_setting("not_patient", [candidate.source.setting_name])
                line += f". If that is wrong, use {setting}"
            lines.append(f"{line}.")
        if not self.patients.candidates:
            lines.append(
                f"No patient IDs were found. If a patient has several {noun}s, the scores are optimistic."
            )
        return lines

    def list_warnings(self) -> list[str]:
        """List the ways in which the groups may mislead."""
        warnings = []
        if self.duplicates.common_duplicate_count > len(self.groups) / 2 and not self.patients.candidates:
            warnings.append(
                "The columns take so few values that different people have identical rows, so identical rows "
                "are not kept together. If rows were copied, name the patient column with "
                f"{format_setting('group')}."
            )
        declared = self.declared_group
        if declared is not None and (group_count := count_groups(self.groups)) < declared.group_count:
            warnings.append(
                f"Some patients or copies are in several of the {declared.group_count} groups of "
                f"{declared.description}. No split may divide them, which leaves {group_count} group(s)."
            )
        return warnings


def group_samples(
    features: Tensor,
    thumbnails: Tensor | None,
    sources: Sequence[IdSource],
    options: GroupingOptions,
    *,
    volumes: np.ndarray | None = None,
    labels: np.ndarray | None = None,
) -> Grouping:
    """Find the duplicates and the patients.

    Args:
        features: ``[samples, columns]``.
        thumbnails: ``[samples, side, side]`` for images; None for rows.
        sources: The values that may identify patients. At most one is declared.
        options: The user's settings.
        volumes: Numbers that the slices of one file share.
        labels: ``[samples]`` or ``[samples, columns]``. They help to tell patients from batches and codes.
    """
    duplicates = find_duplicates(features, thumbnails, options.near_duplicates)
    patients = Patients(np.arange(len(features)) if volumes is None else volumes)
    grouping = Grouping(
        patients,
        duplicates,
        sample_noun="row" if thumbnails is None else "image",
        volume_noun=options.volume_noun,
    )
    declared = _create_declared_candidate(sources, options.patient_pattern)
    allowed = _exclude_sources(sources, options.not_patient)
    may_be_patient = declared is not None and declared.source in allowed
    if declared is not None and may_be_patient and _is_patient(declared, allowed):
        patients.add(declared)
    else:
        grouping.declared_group = declared
    if options.find_patients:
        for rule in options.rules:
            if (candidate := apply_rule(rule, allowed, options.class_count)) is not None:
                patients.add(candidate)
        search = PatientSearch(
            patients=patients,
            get_views=partial(compute_views, features, thumbnails),
            duplicate_groups=duplicates.groups,
            class_count=options.class_count,
            labels=None if labels is None else _encode_labels(labels),
            declared_groups=None if grouping.declared_group is None else grouping.declared_group.groups,
        )
        searched = [source for source in allowed if _is_searched(source, grouping)]
        search.run([candidate for source in searched for candidate in generate_candidates(source)])
    grouping.questions = _create_questions(grouping, declared)
    if (
        declared is not None
        and may_be_patient
        and not patients.candidates
        and not is_category_name(declared.source.column)
    ):
        patients.add(declared)
        grouping.declared_group = None
    return grouping


def apply_rules(rules: Sequence[PatientRule], sources: Sequence[IdSource], sample_count: int) -> list[str]:
    """Read the patient ID of new samples.

    Args:
        rules: The training set's rules. One whose source is absent is skipped.
        sources: The new samples' sources.
        sample_count: The number of samples.

    Returns:
        One ID per sample, spelled alike for all of a patient's samples; "" for a sample with none.
    """
    patients = Patients(np.arange(sample_count))
    for rule in rules:
        if (candidate := apply_rule(rule, sources)) is not None:
            patients.add(candidate)
    return patients.get_ids([""] * sample_count)


def read_path_ids(files: Sequence[Path], rules: Sequence[PatientRule]) -> list[str]:
    """Read the patient ID of new image ``files`` from their paths, as ``apply_rules`` does.

    Args:
        files: The paths of the images.
        rules: The rules that read a patient ID from a column, a path or a DICOM tag.
    """
    if not rules:
        return [""] * len(files)
    files = [file.absolute() for file in files]
    sources = [*create_path_sources(files), *create_pattern_sources(files)]
    if any(rule.span == NUMBERED_SUBJECT.unit for rule in rules):
        # The files may all be one patient's, in which case patient_01 is part of their common directory.
        directories = pd.Series([file.parent.as_posix() for file in files])
        sources.append(IdSource("folder", directories, Prior.PATIENT))
    return apply_rules(rules, sources, len(files))


def _encode_labels(labels: np.ndarray) -> np.ndarray:
    return pd.factorize(labels if labels.ndim == 1 else hash_rows(labels), use_na_sentinel=False)[0]


def _exclude_sources(sources: Sequence[IdSource], names: Sequence[str | int]) -> list[IdSource]:
    if not names:
        return list(sources)
    excluded_keys = normalize_names(names)
    keys = normalize_names(source.setting_name for source in sources)
    return [source for source, key in zip(sources, keys, strict=True) if key not in excluded_keys]


def _create_declared_candidate(sources: Sequence[IdSource], pattern: str | None) -> Candidate | None:
    source = next((source for source in sources if source.is_declared), None)
    if source is None and pattern is not None:
        raise InputError(
            f"{format_setting('patient_pattern', pattern)} needs {format_setting('group')}, the column to "
            "apply it to."
        )
    if source is None:
        return None
    if pattern is not None:
        _validate_pattern(pattern, source)
        span = TokenSpan("pattern", pattern=pattern)
    elif source.is_first_row_only:
        span = FILL_DOWN
    elif source.is_blank.any():
        raise InputError(str(create_missing_id_question(source)))
    else:
        span = WHOLE
    return replace(create_candidate(source, span), status="declared", reason="declared")


def _validate_pattern(pattern: str, source: IdSource) -> None:
    setting = format_setting("patient_pattern", pattern)
    try:
        expression = re.compile(pattern)
    except re.error as error:
        raise InputError(f"{setting} is not a regular expression: {error}.") from None
    if not expression.groups:
        raise InputError(f"{setting} has no group. Put parentheses around the part that is the patient ID.")
    if unmatched := [value for value in source.distinct_ids.to_pylist() if not expression.search(value)]:
        raise InputError(
            f"{setting} does not match {len(unmatched):,} value(s) of the {source.description}: "
            f"{format_truncated_list(map(repr, unmatched))}."
        )


def _is_patient(declared: Candidate, sources: Sequence[IdSource]) -> bool:
    """Return whether the declared group is the patient, and not a site or a family that holds patients."""
    if declared.source.prior is Prior.PATIENT or declared.span.unit == "pattern":
        return True
    is_named_elsewhere = any(source.prior is Prior.PATIENT and source.kind != "path" for source in sources)
    return declared.group_count >= MIN_PATIENT_COUNT and not (
        is_named_elsewhere or is_category_name(declared.source.column)
    )


def _is_searched(source: IdSource, grouping: Grouping) -> bool:
    """Return whether a source is still open. A whole ID is, because a part of it may be the patient."""
    if source.kind == "path" or (grouping.declared_group is not None and source.is_declared):
        return False
    return not any(
        candidate.source is source and candidate.span != WHOLE for candidate in grouping.patients.candidates
    )


def _create_questions(grouping: Grouping, declared: Candidate | None) -> list[Diagnostic]:
    """Create the questions, and settle an ambiguous candidate that no setting could confirm."""
    patients = grouping.patients
    questions = []
    for candidate in [candidate for candidate in patients.candidates if candidate.status == "ambiguous"]:
        # The one ``group`` setting may be taken by another column.
        is_taken = declared is not None and not candidate.source.is_declared
        if candidate.prior > Prior.FEATURE and (is_taken or not get_confirming_settings(candidate)):
            candidate.status = "inferred"
        else:
            accepted = [other for other in patients.candidates if other is not candidate]
            questions.append(create_patient_question(candidate, grouping.sample_noun, accepted))
    if len(essential := patients.essential_candidates) == 1 and not questions:
        source = essential[0].source
        is_id_column = source.kind == "column" and source.prior >= Prior.IDENTIFIER
        if is_id_column and essential[0].span == WHOLE and source.is_blank.any():
            questions.append(create_missing_id_question(source))
    return questions


def _find_near_duplicate_pair(groups: np.ndarray, copies: np.ndarray) -> tuple[int, int]:
    _, first_indices, inverse = np.unique(groups, return_index=True, return_inverse=True)
    second = int((copies != copies[first_indices[inverse]]).argmax())
    return int(first_indices[inverse[second]]), second
