"""A description of how a data set would be read, including the questions that would stop a study."""

from dataclasses import dataclass, field

import numpy as np

from elmtorch.data.diagnostics import AmbiguousDataError, Diagnostic
from elmtorch.data.loading import load_samples
from elmtorch.data.samples import Samples
from elmtorch.data.source import Source
from elmtorch.data.text import format_truncated_list
from elmtorch.dictionary import DataDictionary

_EXAMPLE_GROUP_COUNT = 3


@dataclass
class Inspection:
    """What was inferred about a data set.

    Attributes:
        dictionary: Each column's role, type and reason, and the patient rules.
        questions: The open questions.
        summary: Lines about what was read.
        warnings: Lines about what may be wrong.
        group_summary: Lines about the sizes and members of the groups that no split separates.
    """

    dictionary: DataDictionary
    questions: list[Diagnostic]
    summary: list[str]
    warnings: list[str] = field(default_factory=list)
    group_summary: list[str] = field(default_factory=list)


def inspect_data(source: Source) -> Inspection:
    """Read a data set as a study would, but return its open questions instead of raising them.

    Args:
        source: The data's path and reading settings.
    """
    try:
        samples = load_samples(source)
    except AmbiguousDataError as error:
        return Inspection(error.dictionary, error.questions, error.summary)
    return Inspection(
        samples.schema.dictionary,
        samples.questions,
        samples.summary,
        samples.warnings,
        _describe_groups(samples),
    )


def _describe_groups(samples: Samples) -> list[str]:
    group_ids, sizes = np.unique(samples.groups, return_counts=True)
    lines = [
        f"Samples per group: minimum {sizes.min():,}, median {np.median(sizes):g}, maximum {sizes.max():,}."
    ]
    largest = np.argsort(-sizes, kind="stable")[:_EXAMPLE_GROUP_COUNT]
    for index in largest[sizes[largest] > 1]:
        rows = np.flatnonzero(samples.groups == group_ids[index])
        members = format_truncated_list((samples.ids[row] for row in rows), 8)
        patients = dict.fromkeys(samples.patients[row] for row in rows) if samples.patients else {}
        owner = f" (patient {format_truncated_list(patients, 3)})" if patients else ""
        lines.append(f"  A group of {len(rows):,}{owner}: {members}")
    return lines
