"""Deciding on each candidate grouping: accept it as the patient, ask about it, or reject it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
from torch import Tensor

from elmtorch.data.grouping.id_candidates import MIN_REPEATED_GROUPS, MIN_SCHEME_FRACTION, Candidate, Prior
from elmtorch.data.grouping.id_scoring import MIN_CONSTANT_AGREEMENT, Evidence, score_grouping
from elmtorch.data.grouping.id_spans import FILL_DOWN
from elmtorch.data.grouping.name_hints import has_id_suffix, is_category_name
from elmtorch.data.text import TEXT_DTYPE
from elmtorch.dictionary import Status
from elmtorch.groups import count_groups, merge_groups

MIN_PATIENT_COUNT = 10  # fewer groups are as likely to be sites, batches or categories
MIN_GROUP_COUNT = 3  # two groups are a sex or a study arm
MAX_CATEGORY_COUNT = 30  # more groups, of any size, are seldom sites or categories, and still fill every fold
MAX_GROUP_FRACTION = 0.5  # of the samples, for one patient
MAX_SMALL_GROUP_SIZE = 8  # larger groups are as typical of categories as of patients
MIN_MODERATE_SIMILARITY = 0.3  # patients of one site or diagnosis are slightly similar too
MIN_STRONG_COHESION = 0.65  # enough to remove a feature


class Decision(Enum):
    REJECT = auto()
    ASK = auto()
    ACCEPT = auto()


@dataclass
class Patients:
    """The patient of each sample.

    Attributes:
        groups: Each sample's patient, as a number.
        candidates: The groupings that were merged to give these groups, in order of acceptance.
    """

    groups: np.ndarray
    candidates: list[Candidate] = field(default_factory=list)

    @property
    def essential_candidates(self) -> list[Candidate]:
        """One candidate that alone gives the same groups, else all the candidates."""
        group_count = count_groups(self.groups)
        sufficient = [candidate for candidate in self.candidates if candidate.group_count == group_count]
        return sufficient[:1] or self.candidates

    def add(self, candidate: Candidate) -> None:
        """Merge the groups of ``candidate`` into the patients.

        Args:
            candidate: A grouping of the samples by one span of one ID source.
        """
        self.groups = merge_groups(self.groups, candidate.groups)
        self.candidates.append(candidate)

    def get_ids(self, default_ids: Sequence[str]) -> list[str]:
        """Return each sample's patient ID. A patient with none gets its first sample's ``default_ids``.

        Args:
            default_ids: ``[samples]`` fallback IDs.
        """
        ids = pd.Series(default_ids, dtype=TEXT_DTYPE)
        for candidate in reversed(self.essential_candidates):
            candidate_ids = pd.Series(candidate.ids, dtype=TEXT_DTYPE).replace("", None)
            ids = candidate_ids.groupby(self.groups).transform("first").fillna(ids)
        return ids.groupby(self.groups).transform("first").tolist()


class GroupSizes(NamedTuple):
    """The sizes of a candidate's groups, counted in known patients. Groups of one are ignored.

    Attributes:
        typical_size: The mean size of a sample's group.
        effective_count: How many groups of that size the samples would fill.
    """

    typical_size: float
    effective_count: float


@dataclass(kw_only=True)
class PatientSearch:
    """A search that merges candidates into ``patients``: by name, then by evidence, then by prior.

    Attributes:
        patients: The patients so far. Initially each sample, or each volume, is its own.
        get_views: Returns the output of ``compute_views``. It is called only if evidence is needed.
        duplicate_groups: Numbers that copies and adjacent slices share.
        class_count: The number of classes, or 2 for another outcome.
        labels: Each sample's label as a number from 0. A patient's samples usually share it.
        declared_groups: The user's group, if it is not the patient. A grouping within it raises no question.
    """

    patients: Patients
    get_views: Callable[[], list[Tensor]]
    duplicate_groups: np.ndarray
    class_count: int = 2
    labels: np.ndarray | None = None
    declared_groups: np.ndarray | None = None

    @cached_property
    def views(self) -> list[Tensor]:
        return self.get_views()

    @cached_property
    def strata(self) -> np.ndarray | None:
        """The labels, if they are classes."""
        return self.labels if self.labels is not None and self.labels.max() < self.class_count else None

    def run(self, candidates: Sequence[Candidate]) -> None:
        """Decide on all ``candidates``. One that is in question is merged with the status "ambiguous".

        Args:
            candidates: The groupings that may denote patients.
        """
        initial_count = count_groups(self.patients.groups)
        self._accept_named(candidates)
        is_named = any(
            not candidate.source.kind.startswith("dicom")
            and (candidate.ids != "").mean() >= MIN_SCHEME_FRACTION
            for candidate in self.patients.candidates
        )
        has_named_repeats = is_named and count_groups(self.patients.groups) < initial_count
        batch_sources = [
            candidate.source for candidate in candidates if self._contains_whole_class(candidate)
        ]
        candidates = [candidate for candidate in candidates if self._is_testable(candidate)]
        undecided = self._accept_by_evidence(candidates)
        undecided = [candidate for candidate in undecided if candidate.source not in batch_sources]
        if not has_named_repeats:
            # If each named patient has one sample, a shared directory matters, but not a shared surname.
            presumable = [
                candidate for candidate in candidates if not is_named or candidate.source.kind == "folder"
            ]
            undecided += self._accept_by_prior(presumable)
        self._mark_ambiguous(undecided)

    def _accept_named(self, candidates: Sequence[Candidate]) -> None:
        named = [candidate for candidate in candidates if candidate.prior is Prior.PATIENT]
        named.sort(
            key=lambda candidate: (candidate.group_count < MIN_PATIENT_COUNT, (candidate.ids == "").any())
        )
        for candidate in named:
            if not self.patients.candidates or self._is_plausible(candidate, MIN_PATIENT_COUNT):
                self._merge(candidate, "patient_name")

    def _accept_by_evidence(self, candidates: Sequence[Candidate]) -> list[Candidate]:
        """Accept the candidates that the values confirm, and return those in question, most likely first."""
        initial_groups = self.patients.groups
        undecided: list[Candidate] = []
        unsupported: list[Candidate] = []
        # The finest first, so that a coarser grouping must show more than that it holds whole patients. Spans
        # within a field come last, because a fragment of an ID can be right for most patients.
        ordered = sorted(
            candidates, key=lambda item: (_is_within_field(item), -item.group_count, -item.prior)
        )
        for candidate in ordered:
            if not _joins_groups(candidate, self.patients.groups):
                continue
            evidence = self._score(candidate, initial_groups)
            has_evidence = evidence.is_significant or evidence.determined_count
            if has_evidence and self.patients.groups is not initial_groups:
                remaining = self._score(candidate, self.patients.groups)
                # A finer span, such as the patient and the year, may have left few pairs to test.
                if _is_consistent(remaining, evidence) and not _is_within_field(candidate):
                    remaining = remaining._replace(z_score=evidence.z_score)
                evidence = remaining
            decision = self._decide(candidate, evidence)
            if decision is Decision.REJECT or not self._is_plausible(candidate, MIN_GROUP_COUNT):
                continue
            if has_evidence and not self._holds_without_duplicates(candidate, evidence):
                continue
            # Copies share every value, so a measurement that only restates them is still a feature.
            is_redundant = candidate.prior <= Prior.FEATURE and self._restates_duplicates(candidate)
            is_informative = candidate.source.is_text_feature or _joins_groups(
                candidate, self.duplicate_groups
            )
            if is_redundant and (decision is Decision.ASK or not is_informative):
                continue
            if decision is Decision.ACCEPT and self._is_plausible(candidate, MIN_PATIENT_COUNT):
                self._merge(candidate, "similar_samples")
            else:
                (undecided if has_evidence else unsupported).append(candidate)
        return undecided + unsupported

    def _decide(self, candidate: Candidate, evidence: Evidence) -> Decision:
        """Weigh the evidence against the prior and the sizes of the groups."""
        has_visits = evidence.has_visit_column or candidate.has_visit_part
        if not (evidence.is_significant or evidence.determined_count or has_visits):
            return Decision.REJECT
        sizes = self._measure_groups(candidate)
        is_feature = candidate.prior <= Prior.FEATURE
        has_category_name = is_category_name(candidate.source.column)
        # Many unrelated samples with a counter are the wells of a plate, not visits.
        is_only_counted = not (
            evidence.is_significant or evidence.determined_count or self._determines_labels(candidate)
        )
        if self._has_large_groups(sizes, is_feature or has_category_name or is_only_counted):
            decision = self._decide_large_groups(candidate, evidence, sizes)
        else:
            decision = self._decide_small_groups(candidate, evidence, has_category_name)
        is_uncertain = decision is Decision.ACCEPT and candidate.prior is Prior.MEASUREMENT
        return Decision.ASK if is_uncertain else decision

    def _decide_small_groups(
        self, candidate: Candidate, evidence: Evidence, has_category_name: bool
    ) -> Decision:
        """Decide on many groups of few samples. What may pass for patients here is a code."""
        is_feature = candidate.prior <= Prior.FEATURE
        min_similarity = MIN_MODERATE_SIMILARITY if self.patients.candidates else 0
        is_similar = evidence.is_significant and evidence.similarity >= min_similarity
        has_visits = evidence.has_visit_column or candidate.has_visit_part
        if is_similar and (evidence.cohesion >= MIN_STRONG_COHESION or not (is_feature or has_category_name)):
            return Decision.ACCEPT
        if (is_similar or evidence.determined_count) and (has_visits or candidate.has_baseline_prefix):
            return Decision.ACCEPT
        if has_category_name and not (is_similar or has_visits):
            return Decision.REJECT
        value_signs = sum([is_similar, evidence.determined_count > 0, has_visits])
        layout_signs = sum([not is_feature, candidate.is_contiguous, self._determines_labels(candidate)])
        return Decision.ASK if value_signs and value_signs + layout_signs >= 2 else Decision.REJECT

    def _decide_large_groups(self, candidate: Candidate, evidence: Evidence, sizes: GroupSizes) -> Decision:
        """Decide on groups of many samples. What may pass for patients here is a site, batch or category."""
        is_feature = candidate.prior <= Prior.FEATURE
        is_strong = evidence.is_significant and evidence.cohesion >= MIN_STRONG_COHESION
        is_similar = evidence.is_significant and evidence.similarity >= MIN_MODERATE_SIMILARITY
        determines_labels = self._determines_labels(candidate)
        # Any code determines one column, such as its own description or price.
        has_traits = evidence.determined_count > 1
        has_design = evidence.determined_count > 0 or evidence.has_visit_column
        has_many_groups = sizes.effective_count >= MAX_CATEGORY_COUNT
        if is_similar:
            if is_strong and (has_design or has_many_groups):
                return Decision.ACCEPT
            if has_many_groups and (has_traits or evidence.has_visit_column or determines_labels):
                return Decision.ACCEPT
            if not is_feature and self._restates_duplicates(candidate):
                return Decision.ACCEPT
        # The values cannot tell a few patients from a few sites, so the name does.
        name = candidate.source.column
        if is_category_name(name) and not (determines_labels or (is_strong and has_id_suffix(name))):
            return Decision.REJECT
        may_be_patients = sizes.effective_count >= MIN_PATIENT_COUNT and not self.patients.candidates
        is_similar = is_similar or (evidence.is_significant and (determines_labels or may_be_patients))
        value_signs = sum([is_similar, is_strong, has_traits])
        layout_signs = sum(
            [not is_feature, candidate.is_contiguous, determines_labels, evidence.has_visit_column]
        )
        return Decision.ASK if value_signs and value_signs + layout_signs >= 2 else Decision.REJECT

    def _accept_by_prior(self, candidates: Sequence[Candidate]) -> list[Candidate]:
        """Accept an ID column, directory or path prefix without evidence; return those in question."""
        undecided = []
        for candidate in candidates:
            if candidate.prior < Prior.IDENTIFIER or not self._is_plausible(candidate, MIN_GROUP_COUNT):
                continue
            sizes = self._measure_groups(candidate)
            is_large = self._has_large_groups(sizes)
            if (is_large and self.patients.candidates) or (
                sizes.typical_size > MAX_SMALL_GROUP_SIZE and self._is_unstructured(candidate)
            ):
                continue
            # A few small directories are not sites.
            is_small_directory = candidate.source.kind == "folder" and not (
                is_large or self.patients.candidates
            )
            has_enough_groups = is_small_directory or self._is_plausible(candidate, MIN_PATIENT_COUNT)
            if candidate.span == FILL_DOWN or not has_enough_groups:
                undecided.append(candidate)
            else:
                self._merge(candidate, "repeated_identifier")
                break
        for candidate in sorted(filter(_is_path_prefix, candidates), key=lambda prefix: prefix.group_count):
            # Files may follow several naming schemes, so a prefix applies to those with no patient yet.
            is_alone = np.bincount(self.patients.groups)[self.patients.groups] == 1
            is_open = is_alone | (not self.patients.candidates)
            groups = pd.factorize(np.where(is_open, candidate.groups, -1 - np.arange(len(is_open))))[0]
            restricted = replace(candidate, groups=groups)
            is_repeated = np.bincount(groups)[groups][is_open] > 1
            if (
                len(is_repeated) >= MIN_PATIENT_COUNT
                and is_repeated.mean() >= MIN_SCHEME_FRACTION
                and self._is_plausible(restricted, MIN_PATIENT_COUNT)
                and not self._has_large_groups(self._measure_groups(restricted))
            ):
                self._merge(restricted, "path_prefix")
        return undecided

    def _mark_ambiguous(self, undecided: list[Candidate]) -> None:
        """Merge the first candidate in question, unless the patients are known from elsewhere."""
        for candidate in undecided:
            accepted = self.patients.candidates
            is_settled = any(other.source is not candidate.source for other in accepted)
            # Similarity confirms the accepted span, but it may be one eye of a patient, who has one label.
            if any(other.is_part or other.reason == "similar_samples" for other in accepted):
                is_settled |= not self._determines_labels(candidate)
            declared = self.declared_groups
            is_covered = declared is not None and not _joins_groups(candidate, declared)
            if not (is_settled or is_covered) and self._is_plausible(candidate, MIN_GROUP_COUNT):
                self._merge(candidate, "possible_patient", "ambiguous")
                return

    def _merge(self, candidate: Candidate, reason: str, status: Status = "inferred") -> None:
        self.patients.add(replace(candidate, reason=reason, status=status))

    def _score(self, candidate: Candidate, known_groups: np.ndarray) -> Evidence:
        source = candidate.source
        return score_grouping(
            self.views, candidate.sorted_groups, known_groups, source.view_indices, self.strata
        )

    def _is_testable(self, candidate: Candidate) -> bool:
        sizes = np.bincount(candidate.groups)
        min_repeated = 1 if candidate.prior >= Prior.IDENTIFIER else min(MIN_REPEATED_GROUPS, len(sizes))
        return bool(
            len(sizes) >= MIN_GROUP_COUNT
            and np.count_nonzero(sizes > 1) >= min_repeated
            and sizes.max() <= MAX_GROUP_FRACTION * len(candidate.groups)
            and not self._may_be_classes(candidate)
        )

    def _may_be_classes(self, candidate: Candidate) -> bool:
        """Return whether the groups are so few that they may be the classes, and the labels agree."""
        if candidate.group_count > self.class_count:
            return False
        return self.strata is None or self._determines_labels(candidate)

    def _is_plausible(self, candidate: Candidate, min_group_count: int) -> bool:
        """Return whether the candidate adds something, and leaves enough groups when merged with the rest."""
        if not _joins_groups(candidate, self.patients.groups):
            return False
        sizes = np.bincount(merge_groups(self.patients.groups, candidate.groups, self.duplicate_groups))
        return bool(len(sizes) >= min_group_count and sizes.max() <= MAX_GROUP_FRACTION * sizes.sum())

    def _is_unstructured(self, candidate: Candidate) -> bool:
        """Return whether the groups are scattered, and unrelated to features and labels, as operators are."""
        if candidate.source.kind == "folder" or candidate.is_contiguous or self._determines_labels(candidate):
            return False
        evidence = self._score(candidate, self.patients.groups)
        return not (evidence.is_significant or evidence.determined_count or evidence.has_visit_column)

    def _determines_labels(self, candidate: Candidate) -> bool:
        """Return whether each group has one label, which is when dividing a group inflates a score most."""
        if self.labels is None:
            return False
        shuffled = np.random.default_rng(0).permutation(len(self.labels))  # the file may be sorted by label
        order = shuffled[np.argsort(candidate.groups[shuffled], kind="stable")]
        is_pair = np.diff(candidate.groups[order]) == 0
        disagreement = (np.diff(self.labels[order]) != 0)[is_pair].mean()
        chance_disagreement = 1 - np.square(np.bincount(self.labels) / len(self.labels)).sum()
        return bool(disagreement <= (1 - MIN_CONSTANT_AGREEMENT) * chance_disagreement)

    def _contains_whole_class(self, candidate: Candidate) -> bool:
        """Return whether one of a few groups is a whole class, which shows the others to be batches."""
        sizes = np.bincount(candidate.groups)
        if self.strata is None or not self.class_count < np.count_nonzero(sizes > 1) < MAX_CATEGORY_COUNT:
            return False
        is_largest = candidate.groups == sizes.argmax()
        is_same_class = self.strata == self.strata[is_largest.argmax()]
        return bool(sizes.max() > MAX_SMALL_GROUP_SIZE and np.array_equal(is_largest, is_same_class))

    def _restates_duplicates(self, candidate: Candidate) -> bool:
        """Return whether the duplicates already join nearly all the samples that the candidate joins."""
        known_groups = merge_groups(self.patients.groups, self.duplicate_groups)
        merged_count = count_groups(merge_groups(known_groups, candidate.groups))
        return merged_count >= MIN_SCHEME_FRACTION * count_groups(known_groups)

    def _holds_without_duplicates(self, candidate: Candidate, evidence: Evidence) -> bool:
        """Return whether the evidence holds between other samples too: copies also share an age."""
        known_groups = merge_groups(self.patients.groups, self.duplicate_groups)
        has_duplicates = count_groups(known_groups) < count_groups(self.patients.groups)
        if not has_duplicates or self._restates_duplicates(candidate):
            return True
        remaining = self._score(candidate, known_groups)
        if _is_consistent(remaining, evidence):
            return True
        return self._decide(candidate, remaining) is self._decide(candidate, evidence)

    def _measure_groups(self, candidate: Candidate) -> GroupSizes:
        first_indices = np.unique(self.patients.groups, return_index=True)[1]
        sizes = np.bincount(merge_groups(self.patients.groups, candidate.groups)[first_indices])
        sizes = sizes[sizes > 1]
        total_size = max(int(sizes.sum()), 1)
        typical_size = max(float(sizes @ sizes) / total_size, 1.0)
        return GroupSizes(typical_size, total_size / typical_size)

    @staticmethod
    def _has_large_groups(sizes: GroupSizes, may_be_category: bool = False) -> bool:
        """Return whether the groups are as large as sites, batches or categories usually are."""
        is_crowded = sizes.typical_size > sizes.effective_count
        return bool(sizes.typical_size > MAX_SMALL_GROUP_SIZE and (is_crowded or may_be_category))


def _is_consistent(remaining: Evidence, overall: Evidence) -> bool:
    """Return whether the remaining pairs agree with the overall evidence, significantly or not."""
    return remaining.similarity >= max(overall.similarity / 2, MIN_MODERATE_SIMILARITY)


def _joins_groups(candidate: Candidate, groups: np.ndarray) -> bool:
    """Return whether ``candidate`` joins samples that ``groups`` separates."""
    representatives = np.empty(candidate.group_count, np.int64)
    representatives[candidate.groups] = groups
    return bool((representatives[candidate.groups] != groups).any())


def _is_within_field(candidate: Candidate) -> bool:
    return candidate.is_part and candidate.span.unit != "fields"


def _is_path_prefix(candidate: Candidate) -> bool:
    is_leading = candidate.span.unit == "fields" and candidate.span.start == 0
    return candidate.source.kind == "folder_path" or (candidate.source.kind == "file_name" and is_leading)
