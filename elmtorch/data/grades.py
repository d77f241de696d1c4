"""The order of an ordinal target's grades. It is declared or numbered, and never taken from the alphabet."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from elmtorch.data.diagnostics import AmbiguousDataError, Diagnostic, Resolution
from elmtorch.data.text import format_truncated_list, match_categories
from elmtorch.utils.errors import InputError, format_setting

# X is omitted: as in "stage X", it means that the grade could not be assessed.
_ROMAN_NUMERALS = ["i", "ii", "iii", "iv", "v", "vi", "vii", "viii", "ix"]
# A prefix, a numeral, a subdivision as in "IIb" or "T1a", and either a unit or a description of the grade.
_NUMBERED_GRADE = re.compile(
    r"(?P<prefix>[^\d<>≤≥]*?)"
    rf"(?:(?P<number>-?\d+(?:[.,]\d+)?)|(?<![a-z])(?P<roman>{'|'.join(_ROMAN_NUMERALS)}))"
    r"(?P<subdivision>[a-e]\d?)?(?![a-z\d])"
    r"(?:\s*[-=:.)(,]\s*[^\W\d].*|(?P<unit>\D*))"
)


def order_grades(names: list[str], declared_order: Sequence[object], column: object) -> list[int]:
    """Return the indices of ``names``, from the lowest grade to the highest.

    Args:
        names: The distinct grades in the data.
        declared_order: The grades, the lowest first, or nothing. It may include some that the data lacks.
        column: The name of the target, for messages.

    Raises:
        AmbiguousDataError: No order is declared, and the names are not numbered.
    """
    if len(declared_order):
        return _apply_declared_order(names, [str(name) for name in declared_order])
    if (indices := _sort_by_numerals(names)) is not None:
        return indices
    message = (
        f"The order of the grades of {column!r} is not evident from their names: "
        f"{format_truncated_list(map(repr, names), 20)}. List them, the lowest first, as "
        f"{format_setting('order')}, and any value that is not a grade as {format_setting('missing')}."
    )
    resolution = Resolution("they have no order", {"outcome": "classes"})
    raise AmbiguousDataError([Diagnostic("ambiguous_order", message, str(column), resolutions=[resolution])])


def get_categorical_order(values: object) -> list[str]:
    """Return the categories of an ordered pandas categorical, and nothing for any other ``values``.

    Args:
        values: A Series, an array or any other object.
    """
    dtype = getattr(values, "dtype", None)
    return (
        list(map(str, dtype.categories)) if isinstance(dtype, pd.CategoricalDtype) and dtype.ordered else []
    )


def _apply_declared_order(names: list[str], order: list[str]) -> list[int]:
    if len(set(match_categories(order, order, use_synonyms=False)[0])) < len(order):
        raise InputError(
            f"{format_setting('order')} lists a grade twice: {format_truncated_list(order, 20)}."
        )
    ranks, is_unlisted = match_categories(names, order)
    if is_unlisted.any():
        unlisted_names = map(repr, np.array(names, dtype=object)[is_unlisted])
        raise InputError(
            f"{format_setting('order')} lists {format_truncated_list(order, 20)}, but the labels also "
            f"include "
            f"{format_truncated_list(unlisted_names)}. Add them, or give them as {format_setting('missing')}."
        )
    return ranks.argsort().tolist()


def _sort_by_numerals(names: list[str]) -> list[int] | None:
    """Sort names that differ only in a numeral and its description, such as "stage IIb" or "1 - mild"."""
    keys = []
    templates = set()
    for name in names:
        match = _NUMBERED_GRADE.fullmatch(name.lower())
        if match is None:
            return None
        prefix = match["prefix"]
        if match["roman"]:
            number = _ROMAN_NUMERALS.index(match["roman"]) + 1.0
        else:
            number = float(match["number"].replace(",", "."))
        # After a word, as in "CIN-2", the hyphen is not a sign.
        keys.append((abs(number) if prefix[-1:].isalpha() else number, match["subdivision"] or ""))
        templates.add((prefix.strip(" _-"), (match["unit"] or "").strip()))
    if len(templates) > 1 or len(set(keys)) < len(keys):
        return None
    return sorted(range(len(names)), key=keys.__getitem__)
