"""Assembly of inputs, labels and groups into ``Samples``, with a summary of what was found."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from elmtorch.data.diagnostics import raise_for_questions
from elmtorch.data.encoded_labels import Labels
from elmtorch.data.grouping.grouping import Grouping
from elmtorch.data.grouping.id_candidates import IdSource, Prior
from elmtorch.data.labels import validate_complete
from elmtorch.data.samples import Inputs, Samples
from elmtorch.data.text import format_truncated_list
from elmtorch.groups import count_groups
from elmtorch.schema import Schema

MAX_LISTED_CONFLICTS = 5


def assemble_samples(
    inputs: Inputs,
    labels: Labels,
    grouping: Grouping,
    *,
    name: str,
    schema: Schema,
    summary: Sequence[str] = (),
    warnings: Sequence[str] = (),
    **fields: Any,
) -> Samples:
    """Combine the parts of a data set.

    Args:
        inputs: The features and the sample IDs.
        labels: Each sample's label. Their outcome replaces that of ``schema``.
        grouping: Which samples belong together.
        name: A short name for the data set.
        schema: Its columns, image settings and dictionary.
        summary: Lines about what was read. Those about the labels and the groups are appended.
        warnings: Lines about what may be wrong. Those about the labels and the groups are appended.
        fields: Other fields of ``Samples``.

    Raises:
        AmbiguousDataError: ``grouping`` has an open question.
    """
    unit = grouping.describe_unit()
    summary = [
        *summary,
        *labels.summary,
        labels.outcome.describe_labels(labels.values),
        *grouping.describe_findings(inputs.ids),
        f"Split by {unit}: {count_groups(grouping.groups)} groups.",
    ]
    raise_for_questions(grouping.questions, schema.dictionary, summary)
    warnings = [
        *warnings,
        *_describe_singleton_classes(labels, inputs.ids),
        *labels.warnings,
        *_describe_label_conflicts(grouping.duplicates.copies, labels.values, inputs.ids),
        *grouping.list_warnings(),
    ]
    return Samples(
        features=inputs.features,
        ids=inputs.ids,
        flags=inputs.flags,
        slices=inputs.slices,
        file_indices=inputs.file_indices,
        name=name,
        schema=replace(schema, outcome=labels.outcome),
        labels=labels.values,
        groups=grouping.groups,
        unit=unit,
        patients=grouping.patients.get_ids(inputs.ids) if grouping.patients.candidates else None,
        declared_groups=grouping.declared_group.ids.tolist() if grouping.declared_group else None,
        summary=summary,
        warnings=warnings,
        **fields,
    )


def create_argument_source(groups: Iterable[object], sample_ids: list[str]) -> IdSource:
    """Wrap the ``groups`` that a script gives, one per sample. ``sample_ids`` name the samples in errors.

    Args:
        groups: ``[samples]`` group labels of any type.
        sample_ids: ``[samples]`` display names.
    """
    cells = validate_complete(groups, sample_ids, "patient (given)").rename(None)
    return IdSource("argument", cells, Prior.EXCLUDED, is_declared=True)


def _describe_singleton_classes(labels: Labels, sample_ids: list[str]) -> list[str]:
    singletons = [
        f"{name!r} ({sample_ids[rows[0]]})"
        for index, name in enumerate(labels.outcome.class_names)
        if len(rows := np.flatnonzero(labels.values == index)) == 1
    ]
    if not singletons:
        return []
    return [
        f"A class with one sample may be a typing error or a totals row: {format_truncated_list(singletons)}."
    ]


def _describe_label_conflicts(copies: np.ndarray, labels: np.ndarray, sample_ids: list[str]) -> list[str]:
    if count_groups(copies) == len(copies):
        return []
    has_conflict = (pd.DataFrame(labels).groupby(copies).nunique() > 1).any(axis=1)
    conflicts = has_conflict.index[has_conflict]
    if conflicts.empty:
        return []
    examples = [
        " = ".join(sample_ids[row] for row in np.flatnonzero(copies == copy)[:4])
        for copy in conflicts[:MAX_LISTED_CONFLICTS]
    ]
    suffix = "; ..." if len(conflicts) > len(examples) else "."
    return [f"{len(conflicts)} set(s) of copies have conflicting labels: {'; '.join(examples)}{suffix}"]
