"""Inference of the target and the follow-up time, where they are not declared."""

import re
from itertools import takewhile

import numpy as np
import pandas as pd

from elmtorch.data.diagnostics import Diagnostic, Resolution
from elmtorch.data.grouping.name_hints import normalize_words
from elmtorch.data.multilabel import collapse_indicators, is_indicator, lists_findings
from elmtorch.data.positive_class import select_positive_class
from elmtorch.data.tables.declarations import Declarations
from elmtorch.data.tables.identifiers import detect_identifier
from elmtorch.data.tables.leakage import is_follow_up_name
from elmtorch.data.tables.numbers import parse_numbers
from elmtorch.data.tables.one_hot import iterate_one_hot_blocks
from elmtorch.data.tables.table import Table, is_unnamed
from elmtorch.data.text import TEXT_DTYPE, factorize_categories, format_truncated_list, match_categories
from elmtorch.outcomes import OUTCOMES, Classes, Multilabel
from elmtorch.utils.errors import format_setting

TARGET_NAMES = ["label", "labels", "target", "class", "classes", "class label", "outcome", "diagnosis", "y"]
MAX_PLAUSIBLE_CLASSES = 20
MIN_FILLED_FRACTION = 0.5  # a sparser column is more likely an annotation, or a finding of some patients
MAX_SUGGESTED_TARGETS = 5
# A diagnosis or a class is often known at baseline, so these names yield to that of an outcome.
_WEAK_TARGET_NAMES = ("diagnosis", "class", "y")
_OUTCOME_NAME = re.compile(
    r"\b(label|target|outcome|died|death|mortality|survived|relapse|recurrence|readmitted)\b"
)
_COVARIATE_NAME = re.compile(
    r"\b(sex|gender|age|site|cent(re|er)|hospital|race|ethnicity|visit|year|smok\w+|scanner"
    r"|batch|side|date|notes?|comments?|complete|filter|geschlecht|sexe|sexo|raucher|fumeur)\b"
)
_BOOKKEEPING_NAME = re.compile(r"(.* )?(split|fold|set|subset|partition|slice)")


def infer_time_column(table: Table, outcome: str | None) -> str | None:
    """Return the only column that is named like a follow-up time, if the declared outcome needs one.

    Args:
        table: The table as it was read.
        outcome: The ``outcome`` setting, or None if it is not set.
    """
    outcome_type = OUTCOMES.get(outcome or "")
    if outcome_type is None or "time" not in outcome_type.label_types:
        return None
    names = list(filter(is_follow_up_name, table.frame))
    return names[0] if len(names) == 1 else None


def infer_target(
    table: Table, declarations: Declarations, outcome: str | None
) -> tuple[str, str] | Diagnostic:
    """Choose the column that is named like a target, else the last one.

    Args:
        table: The table, without blank rows.
        declarations: A column with a declared role is not the target.
        outcome: The declared outcome, if any.

    Returns:
        The column and a reason code, or a question if another column is as plausible.
    """
    frame = table.frame
    names = _list_undeclared_columns(table, declarations)
    words = {name: normalize_words(name) for name in names}
    last = next((name for name in reversed(names) if _may_be_target(table, name)), None)
    # Unless it holds classes, y is a coordinate wherever there is an x.
    named = [
        name
        for name in names
        if words[name] in TARGET_NAMES
        and (
            words[name] != "y" or _count_classes(frame[name]) or (name == last and "x" not in words.values())
        )
    ]
    outcomes = [name for name in names if _OUTCOME_NAME.search(words[name]) and _count_classes(frame[name])]
    if len(named) == 1 and words[named[0]] in _WEAK_TARGET_NAMES and last in set(outcomes) - set(named):
        named.append(str(last))
    candidates = named or list(dict.fromkeys(filter(None, [last, *outcomes])))
    if has_image_column(declarations) and not (named or outcomes or (last and _is_finding(frame[last]))):
        # The metadata of images is published in any order, so the last column is not special.
        plausible = [name for name in names if _may_label_images(table, name)]
        if len(plausible) == 1 and plausible != [last] and _has_target_values(frame[plausible[0]], outcome):
            return plausible[0], "only_label"
        candidates = plausible or candidates
    if len(candidates) > 1:
        return _ask_for_target(table, candidates, "several columns could be")
    if not candidates or not (named or _has_target_values(frame[candidates[0]], outcome)):
        plausible = [name for name in names[::-1][:100] if _count_classes(frame[name])]
        cause = "none is named like one, and the last column does not look like one"
        return _ask_for_target(table, [*candidates, *plausible], cause)
    (target,) = candidates
    if _is_sparse(frame[target]):
        others = [name for name in names[::-1][:100] if _count_classes(frame[name])]
        return _ask_for_target(table, [target, *others], f"{target!r} is empty in most rows")
    if named:
        return target, "target_name"
    first = frame.columns[0]
    if (
        not table.has_header
        and target != first
        and 0 < _count_classes(frame[first]) <= _count_classes(frame[target])
    ):
        cause = "there is no header, and both the first column and the last hold classes"
        return _ask_for_target(table, [first, target], cause)
    return target, "last_column"


def infer_multilabel_targets(
    table: Table, declarations: Declarations, outcome: str | None
) -> tuple[list[str], str] | Diagnostic | None:
    """Choose a column of delimited findings, or else the indicator columns that end the table.

    A table of measurements often ends in binary features and a binary target, so it is searched only for a
    declared multilabel outcome. A table that lists images has few columns but its labels.

    Args:
        table: The table, without blank rows.
        declarations: A column with a declared role is not a target.
        outcome: The declared outcome, if any.

    Returns:
        The columns and a reason code, a question, or None if ``infer_target`` is to decide.
    """
    is_declared = is_multilabel_outcome(outcome)
    lists_images = has_image_column(declarations)
    if not (is_declared or (lists_images and outcome in (None, Classes.name))):
        return None
    frame = table.frame
    names = [name for name in _list_undeclared_columns(table, declarations) if not is_bookkeeping(name)]
    named = [name for name in names if _has_target_name(frame[name])]
    if named and not (is_declared and all(is_indicator(frame[name]) for name in named)):
        return None
    if delimited := [name for name in names if lists_findings(frame[name])]:
        return (
            (delimited, "lists_findings")
            if len(delimited) == 1
            else _ask_for_target(table, delimited, "several columns list findings")
        )

    def is_finding(name: str) -> bool:
        return not _COVARIATE_NAME.search(normalize_words(name)) and is_indicator(frame[name])

    # A finding that no row has is blank or constant, and must not end the run of columns.
    candidates = [name for name in names if frame[name].nunique() > 1 or is_finding(name)]
    if lists_images:
        targets = list(filter(is_finding, candidates))
    else:
        targets = list(takewhile(is_finding, reversed(candidates)))[::-1]
    if len(targets) < 2:
        return None
    if is_declared:
        return targets, "indicator_columns"
    are_exclusive = not any("-1" in factorize_categories(frame[name])[1] for name in targets) and (
        collapse_indicators(frame[targets], unmarked_class="none") is not None
    )
    if outcome is not None:
        return (targets, "one_hot") if are_exclusive else None
    message = (
        f"The columns {format_truncated_list(map(repr, targets), 10)} of {table.name} each mark a finding."
    )
    resolutions = [
        Resolution("all of them are to be predicted", {"outcome": Multilabel.name}),
        Resolution(f"only {targets[-1]!r} is", {"target": targets[-1]}),
    ]
    if are_exclusive:
        resolutions.insert(0, Resolution("they are classes, as is having none", {"outcome": Classes.name}))
    return Diagnostic("ambiguous_target", message, targets[-1], resolutions=resolutions)


def infer_one_hot_targets(
    table: Table, declarations: Declarations, outcome: str | None
) -> tuple[list[str], str] | Diagnostic | None:
    """Choose the one-hot columns that end a table or, if it lists images, are anywhere in it.

    Args:
        table: The table, without blank rows.
        declarations: A column with a declared role is not a target.
        outcome: The declared outcome, if any.

    Returns:
        The columns and a reason code, a question, or None if there are none or another column is the target.
    """
    if not issubclass(OUTCOMES.get(outcome or "", Classes), Classes) or declarations.get_column("time"):
        return None
    names = [name for name in _list_undeclared_columns(table, declarations) if not is_bookkeeping(name)]
    lists_images = has_image_column(declarations)
    stops = range(len(names), 1, -1) if lists_images else [len(names)]
    block = next(
        (
            block
            for block in iterate_one_hot_blocks(table.frame, names, stops)
            if not all(_COVARIATE_NAME.search(normalize_words(name)) for name in block)
        ),
        None,
    )
    if block is None:
        return None
    others = [name for name in names if name not in block]
    if any(
        _has_target_name(table.frame[name]) or _OUTCOME_NAME.search(normalize_words(name)) for name in others
    ):
        return None
    # Two complementary columns may be any binary attribute, such as the view.
    if lists_images and len(block) == 2 and any(_may_label_images(table, name) for name in others):
        return None
    start = names.index(block[0])
    earlier_stops = range(start, 1, -1) if lists_images else [start]
    if earlier_block := next(iterate_one_hot_blocks(table.frame, names, earlier_stops), None):
        candidates = [",".join(block), ",".join(earlier_block)]
        return _ask_for_target(table, candidates, "several variables are one-hot encoded")
    return block, "one_hot"


def exclude_other_classes(table: Table, declarations: Declarations) -> None:
    """Exclude the columns that are one-hot together with a single target, since they determine it.

    Args:
        table: The table, without blank rows.
        declarations: Updated in place. A column with a declared role retains it.
    """
    targets = declarations.get_columns("target")
    if len(targets) != 1 or declarations.lists_features:
        return
    names = table.frame.columns.tolist()
    position = names.index(targets[0])
    stops = range(position + 1, min(position + MAX_PLAUSIBLE_CLASSES, len(names)) + 1)
    for block in iterate_one_hot_blocks(table.frame, names, stops):
        if targets[0] in block and len(block) > 2:  # the search for leakage asks about a single complement
            for name in block:
                if declarations.get_role(name) is None:
                    declarations.declare(name, role="excluded", status="inferred", reason="other_class")


def is_multilabel_outcome(outcome: str | None) -> bool:
    """Return whether the outcome with the name ``outcome`` has several labels for each sample."""
    return outcome in OUTCOMES and issubclass(OUTCOMES[outcome], Multilabel)


def is_bookkeeping(name: object) -> bool:
    """Return whether a column's name says that it only assigns samples to a split, a fold or a slice.

    Args:
        name: The column's name.
    """
    return _BOOKKEEPING_NAME.fullmatch(normalize_words(name)) is not None


def is_annotation(table: Table, name: str) -> bool:
    """Return whether a column has no name in the header and few values, as notes beside a table have.

    Args:
        table: The table as it was read.
        name: The column's name.
    """
    return table.has_header and is_unnamed(name) and _is_sparse(table.frame[name])


def _has_target_name(cells: pd.Series) -> bool:
    """Return whether a column is named like a target. Unless it holds classes, y may be a coordinate."""
    words = normalize_words(cells.name)
    return words in TARGET_NAMES and (words != "y" or _count_classes(cells) > 0)


def has_image_column(declarations: Declarations) -> bool:
    """Return whether ``declarations`` belong to a table that lists images."""
    return any(entry.get("reason") == "image_file" for entry in declarations.entries.values())


def _may_label_images(table: Table, name: str) -> bool:
    cells = table.frame[name]
    if _COVARIATE_NAME.search(normalize_words(name)) or not _may_be_target(table, name):
        return False
    return bool(_count_classes(cells)) or (cells.nunique() > 1 and parse_numbers(cells).is_numeric)


def _is_finding(cells: pd.Series) -> bool:
    """Return whether a column has a positive and a negative class, such as 1 and 0, and is no covariate."""
    codes, levels = factorize_categories(cells)
    if len(levels) != 2 or _COVARIATE_NAME.search(normalize_words(cells.name)):
        return False
    _, is_guess = select_positive_class(levels, codes[codes >= 0], None)
    return not is_guess


def _list_undeclared_columns(table: Table, declarations: Declarations) -> list[str]:
    # These two settings are about a column's cells, and may equally concern the target.
    return [
        name
        for name in table.frame
        if declarations.get_role(name) is None
        or declarations.entries[name]["reason"] in ("keep", "categorical")
    ]


def _ask_for_target(table: Table, candidates: list[str], cause: str) -> Diagnostic:
    message = (
        f"Which column of {table.name} is the target? It is not evident: {cause}. Give its name, or its "
        f"position from 1, as {format_setting('target')}. The columns are: "
        f"{format_truncated_list(table.frame.columns, 30)}."
    )
    suggested = list(dict.fromkeys(candidates))[:MAX_SUGGESTED_TARGETS]
    resolutions = [Resolution(f"it is {name!r}", {"target": name}) for name in suggested]
    return Diagnostic("ambiguous_target", message, next(iter(candidates), None), resolutions=resolutions)


def _may_be_target(table: Table, name: str) -> bool:
    cells = table.frame[name]
    if is_bookkeeping(name) or is_annotation(table, name) or not match_categories(cells, [])[1].any():
        return False
    return detect_identifier(cells) is None or lists_findings(cells)


def _has_target_values(cells: pd.Series, outcome: str | None) -> bool:
    if _COVARIATE_NAME.search(normalize_words(cells.name)):
        return False
    outcome_type = OUTCOMES.get(outcome or "")
    is_regression = outcome_type is not None and "amount" in outcome_type.label_types
    return (
        bool(_count_classes(cells))
        or (is_regression and parse_numbers(cells).is_numeric)
        or lists_findings(cells)
    )


def _is_sparse(cells: pd.Series) -> bool:
    return bool(np.mean(match_categories(cells, [])[1]) < MIN_FILLED_FRACTION)


def _count_classes(cells: pd.Series) -> int:
    """Return the number of classes, or 0 if the values are too many or have fractions."""
    levels = pd.Series(factorize_categories(cells)[1], dtype=TEXT_DTYPE)
    has_fractions = levels.str.fullmatch(r"-?[0-9]*[.,][0-9]+").any()
    max_classes = max(2, min(MAX_PLAUSIBLE_CLASSES, len(cells) // 3))
    return len(levels) if 2 <= len(levels) <= max_classes and not has_fractions else 0
