"""Tables that list an image once for each of its findings, as those of bounding boxes do."""

from dataclasses import replace

import numpy as np

from elmtorch.data.diagnostics import Diagnostic, Resolution
from elmtorch.data.tables.declarations import Declarations
from elmtorch.data.tables.table import Table
from elmtorch.data.tables.target_column import is_bookkeeping, is_multilabel_outcome
from elmtorch.data.text import TEXT_DTYPE, factorize_categories
from elmtorch.outcomes import Classes, Multilabel
from elmtorch.outcomes.multilabel import LABEL_SEPARATOR

MIN_FINDING_NAMES = 3  # two names, such as benign and malignant, on one image are a conflict


def merge_finding_rows(
    table: Table, declarations: Declarations, outcome: str | None, questions: list[Diagnostic]
) -> Table:
    """Return the table with one row for each image and its findings delimited, if ``outcome`` is multilabel.

    Args:
        table: The table, without blank rows.
        declarations: The roles of the columns.
        outcome: The declared or trained outcome, if any.
        questions: A question is appended if ``outcome`` is None and an image has rows with different names.
    """
    frame = table.frame
    targets = declarations.get_columns("target")
    image_columns = [
        name for name, entry in declarations.entries.items() if entry.get("reason") == "image_file"
    ]
    if len(targets) != 1 or not image_columns or not (outcome is None or is_multilabel_outcome(outcome)):
        return table
    (target,) = targets
    # Each subset of a published split may reuse file names.
    keys = [name for name in frame if name in image_columns or is_bookkeeping(name)]
    image_indices = frame.groupby(keys, sort=False, dropna=False).ngroup().to_numpy()
    first_rows = np.unique(image_indices, return_index=True)[1]
    if len(first_rows) == len(frame):
        return table
    codes, levels = factorize_categories(frame[target])
    pairs = np.unique(np.column_stack([image_indices, codes])[codes >= 0], axis=0)

    if outcome is None:
        image_count = np.count_nonzero(np.bincount(pairs[:, 0]) > 1)
        are_names = len(levels) >= MIN_FINDING_NAMES and all(any(map(str.isalpha, name)) for name in levels)
        if image_count and are_names:
            message = f"{image_count:,} image(s) of {table.name} have several rows that differ in {target!r}."
            resolutions = [
                Resolution("each row is one of an image's findings", {"outcome": Multilabel.name}),
                Resolution("each row is a sample with one class", {"outcome": Classes.name}),
            ]
            questions.append(Diagnostic("ambiguous_outcome", message, target, resolutions=resolutions))
        return table

    findings: list[list[str]] = [[] for _ in first_rows]
    for image_index, code in pairs:
        findings[image_index].append(levels[code])
    merged = table.select_rows(first_rows)
    frame = merged.frame.assign(**{target: list(map(LABEL_SEPARATOR.join, findings))})
    note = f"The {len(table.frame):,} rows are merged into one for each image, with all of its findings."
    return replace(merged, frame=frame.astype({target: TEXT_DTYPE}), notes=[*table.notes, note])
