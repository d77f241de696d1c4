"""Findings as a report labeler codes them: 1 present, 0 absent, -1 uncertain, and blank if not mentioned."""

from dataclasses import replace

import numpy as np
import pandas as pd

from elmtorch.data.diagnostics import Diagnostic
from elmtorch.data.source import Source
from elmtorch.data.tables.declarations import Declarations
from elmtorch.data.tables.table import Table
from elmtorch.data.tables.target_column import has_image_column, is_multilabel_outcome
from elmtorch.data.text import TEXT_DTYPE, factorize_categories
from elmtorch.outcomes import Outcome

_UNCERTAIN = "-1"
_CODES = {"1", "0", _UNCERTAIN}
_UNKNOWN_CELL = "?"
_MIN_CODED_COLUMNS = 2  # a single column of -1, 0 and 1 may be a grade, such as worse, unchanged and better


def resolve_uncertain_findings(
    table: Table,
    source: Source,
    declarations: Declarations,
    trained: Outcome | None,
    warnings: list[Diagnostic],
) -> Table:
    """Return the table with the targets' blank cells as absent and -1 as unknown, if it has that coding.

    Args:
        table: The table, without blank rows.
        source: An ``outcome`` other than multilabel disables this. ``positive`` decides what -1 means in
            several targets.
        declarations: The roles of the columns.
        trained: The outcome of the model that the table is read for, if any.
        warnings: A warning is appended if the cells are changed.
    """
    targets = declarations.get_columns("target")
    has_other_outcome = source.outcome is not None and not is_multilabel_outcome(source.outcome)
    has_uncertain_class = trained is not None and _UNCERTAIN in (trained.class_names or [])
    if not targets or has_other_outcome or has_uncertain_class or declarations.get_column("time"):
        return table
    frame = table.frame
    # In a table of images, the other findings are evidence for the coding of a single target.
    candidates = list(frame) if has_image_column(declarations) else targets
    if len(candidates) < _MIN_CODED_COLUMNS:
        return table
    if not all(_CODES.issuperset(factorize_categories(frame[name])[1]) for name in targets):
        return table
    if sum(_has_every_code(frame[name]) for name in candidates) < _MIN_CODED_COLUMNS:
        return table

    ignores_uncertain = len(targets) == 1 or source.positive is None
    columns = {}
    blank_count = 0
    for name in targets:
        codes, levels = factorize_categories(frame[name])
        values = [_UNKNOWN_CELL if ignores_uncertain and level == _UNCERTAIN else level for level in levels]
        is_blank = _find_blank_cells(frame[name])
        cells = np.where(is_blank, "0", np.array([*values, _UNKNOWN_CELL])[codes])
        columns[name] = pd.Series(cells, frame.index, dtype=TEXT_DTYPE)
        blank_count += int(is_blank.sum())
    warning = (
        f"The findings are coded as 1, 0, -1 and blank, so {blank_count:,} blank label cell(s) are read as "
        "absent (not mentioned)"
    )
    warning += ", and -1 as unknown (uncertain)." if ignores_uncertain else "."
    warnings.append(Diagnostic("uncertain_findings", warning, targets[0]))
    return replace(table, frame=frame.assign(**columns))


def _find_blank_cells(cells: pd.Series) -> np.ndarray:
    return (cells.astype(TEXT_DTYPE).fillna("").str.strip() == "").to_numpy()


def _has_every_code(cells: pd.Series) -> bool:
    return bool(_find_blank_cells(cells).any()) and set(factorize_categories(cells)[1]) == _CODES
