"""Loaded data sets: ``Inputs`` for prediction, and ``Samples`` with labels and groups for training."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from elmtorch.data.context import Context
from elmtorch.data.diagnostics import Diagnostic, raise_for_questions
from elmtorch.outcomes import Multilabel, Outcome
from elmtorch.rows import Rows
from elmtorch.schema import Schema
from elmtorch.splits import Split, Splitting
from elmtorch.utils.errors import InputError, format_setting

# A file's path and a slice index, which is None for a file that holds one image.
SliceLocation = tuple[str, int | None]

_PER_SAMPLE_LISTS = ("ids", "flags", "files", "slices", "file_indices", "patients", "declared_groups")
_PER_SAMPLE_ARRAYS = ("features", "labels", "groups", "context")


@dataclass(frozen=True, kw_only=True)
class Inputs:
    """Table rows or images as numeric features. Use ``dataclasses.replace`` to derive a modified copy.

    Attributes:
        features: ``[samples, columns]`` table cells (NaN where missing, categories as codes) or extractor
            outputs. Nothing in them is fitted, so all folds can share them.
        ids: The name of each sample in the output: its ID, file name or row number.
        flags: For each sample, why its prediction may be unreliable, or "".
        summary: Lines that describe what was read.
        warnings: Lines that describe possible problems in the data.
        patients: The patient ID of each sample, if known.
        slices: For each image or pooled scan, the location of every slice in it.
        file_indices: For each image or pooled scan, the index of its file among the input files.
    """

    features: Tensor
    ids: list[str]
    flags: list[str] = field(default_factory=list)
    summary: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    patients: list[str] | None = None
    slices: list[list[SliceLocation]] = field(default_factory=list)
    file_indices: list[int] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.ids)


@dataclass(frozen=True, kw_only=True)
class Samples(Inputs):
    """Inputs with labels, and with the groups that prevent data leakage between training and test sets.

    Attributes:
        name: A short name for the data set.
        schema: The columns, outcome, image settings and data dictionary.
        labels: ``[samples]`` class indices or regression targets, ``[samples, 2]`` times and events,
            or ``[samples, labels]`` indicators.
        groups: ``[samples]`` group indices. Every split assigns each group to one side. Samples share a
            group if they have the same patient ID or declared group, or are near-duplicates.
        unit: A description of the groups, such as "patient (column 'subject')".
        declared_groups: Each sample's value in the ``group`` column, unless that is the patient ID.
        groups_near_duplicates: Whether near-duplicates and adjacent slices share a group.
        context: Each sample's site, date and subgroups, if their columns were declared.
        excluded_row_counts: The number of rows that were excluded, by reason.
        questions: Unresolved questions about target leakage. They stop a study, but not loading.
        extractor: The module that computed the features from pixels, or None for a table.
        augmented: ``[samples, copies, columns]`` features of augmented copies, for training only.
        files: The location of each image, or of the middle slice of a scan. Empty for a table.
        test_folder: ``[samples]`` mask of the test subset, if the data set has a published split.
        validation_mask: ``[samples]`` mask of that split's validation subset, if it has one besides.
        has_fixed_split: Whether that split replaces the folds of a study.
        thumbnails: ``[samples, side, side]`` thumbnails for the detection of near-duplicates.
        seconds: The duration of each stage of loading.
    """

    name: str
    schema: Schema
    labels: np.ndarray
    groups: np.ndarray
    unit: str
    declared_groups: list[str] | None = None
    groups_near_duplicates: bool = True
    context: Context = field(default_factory=Context)
    excluded_row_counts: dict[str, int] = field(default_factory=dict)
    questions: list[Diagnostic] = field(default_factory=list)
    extractor: nn.Module | None = None
    augmented: Tensor | None = None
    files: list[SliceLocation] = field(default_factory=list)
    test_folder: np.ndarray | None = None
    validation_mask: np.ndarray | None = None
    has_fixed_split: bool = False
    thumbnails: Tensor | None = None
    seconds: dict[str, float] = field(default_factory=dict)

    @property
    def outcome(self) -> Outcome:
        return self.schema.outcome

    @property
    def strata(self) -> np.ndarray:
        return self.outcome.get_strata(self.labels)

    def splits(self, splitting: Splitting) -> list[Split]:
        """Split by site, by date or as published, and otherwise into stratified, grouped folds.

        Args:
            splitting: The number of folds and repeats, or the hold-out fraction, and the seed.
        """
        strata = self.strata
        splits = self.context.make_splits(splitting, self.groups) or self._make_fixed_splits(splitting)
        if not splits:
            return splitting.make_splits(strata, self.groups, self.outcome.class_names)
        if isinstance(self.outcome, Multilabel):  # a label without training cases is predicted to be rare
            return splits
        for split in splits:
            if missing_strata := set(strata) - set(strata[split.train]):
                class_name = (self.outcome.class_names or ["no event", "event"])[missing_strata.pop()]
                if len(splits) > 1:
                    scope = f"outside site {self.context.site_names[split.fold]!r}"
                else:
                    scope = "in the training subset" if self.has_fixed_split else "in the past"
                raise InputError(f"No sample {scope} is {class_name!r}, so a model could not learn it.")
        return splits

    def _make_fixed_splits(self, splitting: Splitting) -> list[Split]:
        if not self.has_fixed_split or self.test_folder is None:
            return []
        if splitting.holdout is not None:
            raise InputError(
                f"The data set has a published split, so holdout must be unset; got {splitting.holdout}. "
                f"To pool the samples, use {format_setting('split', 'none')}."
            )
        is_train = ~np.isin(self.groups, self.groups[self.test_folder])
        if self.validation_mask is not None:
            is_train &= ~self.validation_mask
        if not is_train.any():
            raise InputError(
                "Every training sample of the published split has a near-duplicate or the same patient in "
                "its "
                f"test subset. To split by patient instead, use {format_setting('split', 'none')}."
            )
        return [Split(0, 0, np.flatnonzero(is_train), np.flatnonzero(self.test_folder))]

    def select_rows(self, indices: np.ndarray) -> Self:
        """Return a subset for scoring, without augmented copies, thumbnails or the published split.

        Args:
            indices: ``[selected]`` sample indices.
        """
        changes: dict[str, Any] = {name: getattr(self, name)[indices] for name in _PER_SAMPLE_ARRAYS}
        for name in _PER_SAMPLE_LISTS:
            if values := getattr(self, name):
                changes[name] = [values[index] for index in indices]
        return replace(
            self,
            **changes,
            augmented=None,
            test_folder=None,
            validation_mask=None,
            has_fixed_split=False,
            thumbnails=None,
        )

    def raise_for_questions(self) -> None:
        """Raise ``AmbiguousDataError`` if a question about target leakage is unresolved."""
        raise_for_questions(self.questions, self.schema.dictionary, self.summary)

    def training_rows(self, index: np.ndarray) -> Rows:
        """Return the selected samples, each followed by its augmented copies, which share its group.

        Args:
            index: ``[selected]`` sample indices.
        """
        rows = Rows(self.features, torch.tensor(self.labels), torch.tensor(self.groups))[index]
        if self.augmented is None:
            return rows
        views = torch.cat([rows.features[:, None], self.augmented[index]], dim=1)
        rows = rows[np.arange(len(index)).repeat(views.shape[1])]
        rows.features = views.flatten(0, 1)
        return rows
