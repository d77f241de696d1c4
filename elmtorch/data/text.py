"""Text normalization: which spellings of a column name, category or ID are equal, and which are missing."""

import re
import unicodedata
from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from elmtorch.utils.errors import InputError

TEXT_DTYPE = pd.StringDtype("pyarrow", np.nan)
# The encodings that can be distinguished. Polish and Turkish code pages decode as cp1252 without an error.
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "cp1252", "cp1251", "cp1253", "gb18030", "cp932", "cp949"]
SPREADSHEET_ERRORS = [
    *("#n/a", "#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!", "#spill!", "#calc!"),
    *("#nv", "#wert!", "#bezug!", "#zahl!", "#valeur!", "#nom?", "#nombre!", "#nul!", "#n/d", "#¡valor!"),
]
MISSING_TOKENS = [
    *("", "?", "na", "n/a", "n.a", "nan", "nat", "<na>", "null", "\\n", "missing"),
    *SPREADSHEET_ERRORS,
]
# Missing only in a numeric column: as categories, "None" is a pain grade and "-" a test result.
MISSING_NUMBER_TOKENS = [
    *MISSING_TOKENS,
    *("none", "-", "--", "---", "unknown", "unk", "nd", "n.d", "n/d", "not available"),
]
# The two lists are aligned: each token's opposite has the same index.
TRUE_TOKENS = ["true", "yes", "y", "1", "checked", "oui", "vrai", "ja", "wahr", "si"]
FALSE_TOKENS = ["false", "no", "n", "0", "unchecked", "non", "faux", "nein", "falsch", "no"]
_BINARY_SYNONYMS = [
    (TRUE_TOKENS, FALSE_TOKENS),
    (["male", "m", "man"], ["female", "f", "woman"]),
    (["positive", "pos"], ["negative", "neg"]),
    (["malignant", "m"], ["benign", "b"]),
]
_MAX_EXTRA_LEVELS = 2  # beside two opposite levels, such as "unknown" and "refused"
_EMPTY_TEXT = pa.scalar("", pa.large_string())
_MISSING_TOKEN_SET = set(MISSING_TOKENS)
_NUMBER_PATTERN = re.compile(r"-?[0-9]+(\.[0-9]+)?")
_TRAILING_PERIOD = r"(^|[^0-9.])\.+$"  # after a number it may be a typing error, as in "1.99."
_WORD_PATTERN = re.compile(r"(?:[^\W\d_]|[\u0300-\u036f])+")
_WORD_SEPARATOR = re.compile(r"[-_ ](?<=[^\W\d_]{2}[-_ ])[-_ ]*(?=[^\W\d_])")


def normalize_text(cells: pd.Series | Iterable[object]) -> pd.Series:
    """Convert cells to text without padding, invisible characters or an integer's trailing ".0".

    Args:
        cells: Values of any type. Missing values become "".

    Returns:
        One string per cell, with a default index.
    """
    return pd.Series(_normalize_to_array(cells), dtype=TEXT_DTYPE)


def casefold_text(text: pd.Series) -> pd.Series:
    """Lowercase the output of ``normalize_text`` and strip trailing periods, for comparison.

    Args:
        text: ``[rows]`` normalized strings.
    """
    return pd.Series(_casefold_array(pa.array(text, pa.large_string())), text.index, TEXT_DTYPE, text.name)


def normalize_names(names: Iterable[object]) -> list[str]:
    """Return a comparison key for each column name, ignoring case, padding and underscores.

    Args:
        names: Column names of any type.
    """
    keys = pc.replace_substring_regex(_casefold_array(_normalize_to_array(names)), "[ _]+", " ")
    return pc.utf8_trim_whitespace(keys).to_pylist()


def normalize_ids(ids: Iterable[object]) -> pd.Series:
    """Return a comparison key for each ID: 007 equals 7 and P-01 equals p1, but 1-11 differs from 11-1.

    Args:
        ids: IDs, as text or numbers.
    """
    keys = _casefold_array(_normalize_to_array(ids))
    keys = pc.replace_substring_regex(keys, r"(^|[^0-9])0+([0-9])", r"\1\2")
    keys = pc.replace_substring_regex(keys, r"([a-z])[-_ .]+([0-9])", r"\1\2")
    return pd.Series(pc.replace_substring_regex(keys, "[_ ]", "-"), dtype=TEXT_DTYPE)


def factorize_categories(cells: pd.Series | Iterable[object]) -> tuple[np.ndarray, list[str]]:
    """Encode cells as indices into their sorted levels, merging the spellings of each level.

    Args:
        cells: Values of any type.

    Returns:
        Each cell's level index (-1 if missing), and each level's most frequent spelling.
    """
    codes, spellings = _factorize_text(cells)
    keys = _normalize_categories(spellings, spellings)
    if synonyms := _find_synonyms(set(keys) - _MISSING_TOKEN_SET):
        keys = [synonyms.get(key, key) for key in keys]
    counts = np.bincount(codes, minlength=len(spellings)).tolist()
    most_frequent: dict[str, tuple[int, str]] = {}
    for key, count, spelling in zip(keys, counts, spellings, strict=True):
        rank = (-count, spelling)
        if key not in _MISSING_TOKEN_SET and (key not in most_frequent or rank < most_frequent[key]):
            most_frequent[key] = rank
    sorted_keys = sorted(most_frequent)
    if all(map(_NUMBER_PATTERN.fullmatch, sorted_keys)):
        sorted_keys.sort(key=float)
    return _get_indices(keys, sorted_keys)[codes], [most_frequent[key][1] for key in sorted_keys]


def factorize_ids(cells: pd.Series | Iterable[object]) -> tuple[np.ndarray, list[str]]:
    """Encode IDs as ``factorize_categories`` does, also merging those that ``normalize_ids`` equates.

    Args:
        cells: ``[rows]`` cells of one column.
    """
    codes, ids = factorize_categories(cells)
    keys = normalize_ids(ids)
    return np.append(pd.factorize(keys)[0], -1)[codes], pd.Series(ids)[~keys.duplicated()].tolist()


def normalize_unique_cells(cells: pd.Series) -> list[str] | None:
    """Return the normalized text of each cell, or None if one is missing or two spell the same category.

    Args:
        cells: ``[rows]`` cells of one column.
    """
    spellings = normalize_text(cells).tolist()
    keys = set(_normalize_categories(spellings, spellings)) - _MISSING_TOKEN_SET
    if synonyms := _find_synonyms(keys):
        keys = {synonyms.get(key, key) for key in keys}
    return spellings if len(keys) == len(spellings) else None


def match_categories(
    cells: pd.Series | Iterable[object], levels: Sequence[str], use_synonyms: bool = True
) -> tuple[np.ndarray, np.ndarray]:
    """Look up each cell among known levels.

    Args:
        cells: Values of any type.
        levels: The known levels.
        use_synonyms: Whether yes, true and 1 match one another, as in ``factorize_categories``.

    Returns:
        Each cell's index in ``levels`` (-1 if none), and a mask of the unmatched cells that are not missing.
    """
    codes, spellings = _factorize_text(cells)
    keys = _normalize_categories(spellings, levels)
    level_keys = _normalize_categories(normalize_text(levels).tolist(), levels)
    if use_synonyms and (synonyms := _find_synonyms(set(level_keys) - {""})):
        keys = [synonyms.get(key, key) for key in keys]
        level_keys = [synonyms.get(key, key) for key in level_keys]
    indices = _get_indices(keys, level_keys)
    is_present = np.array([key not in _MISSING_TOKEN_SET for key in keys], bool)
    return indices[codes], ((indices < 0) & is_present)[codes]


def validate_index_alignment(**arguments: object) -> None:
    """Raise if pandas arguments have the same index labels in different orders."""
    indexes = [
        (name, value.index)
        for name, value in arguments.items()
        if isinstance(value, pd.Series | pd.DataFrame)
    ]
    for name, index in indexes[1:]:
        first_name, expected = indexes[0]
        if len(index) == len(expected) and not index.equals(expected) and set(index) == set(expected):
            raise InputError(
                f"The index of {name} is that of {first_name} in another order. To pair them by index, pass "
                f"{name}.reindex({first_name}.index); by position, {name}.to_numpy()."
            )


def format_truncated_list(items: Iterable[object], max_items: int = 5) -> str:
    """Join the first ``max_items`` items with commas, followed by the count of the rest.

    Args:
        items: The values to list.
        max_items: The largest number of items to show.
    """
    items = list(items)
    suffix = f" and {len(items) - max_items} more" if len(items) > max_items else ""
    return ", ".join(str(item) for item in items[:max_items]) + suffix


def _normalize_to_array(cells: pd.Series | Iterable[object]) -> pa.Array:
    """Implement ``normalize_text`` in Arrow, because pandas' overhead dominates on short inputs."""
    text = pa.array(_to_series(cells).astype(TEXT_DTYPE), pa.large_string()).fill_null(_EMPTY_TEXT)
    if not pc.any(pc.match_substring_regex(text, r"[^!#-~]|[.,]0")).as_py():
        return text
    if not pc.all(pc.string_is_ascii(text), min_count=0).as_py():
        text = pa.array(text.to_pandas().str.normalize("NFKC"), pa.large_string())
        text = pc.replace_substring_regex(text, "[\u2212\u2010-\u2014]", "-")
        text = pc.replace_substring_regex(text, r"\p{Cf}", "")
    text = pc.utf8_trim(pc.replace_substring_regex(text, r"[\s\p{Cc}]+", " "), ' "')
    # Exactly three zeros are preserved, because 1.000 may mean one thousand.
    return pc.replace_substring_regex(text, r"^(-?\d+)[.,](00?|0{4,})([eE]\+00)?$", r"\1")


def _casefold_array(text: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(pc.utf8_lower(text), _TRAILING_PERIOD, r"\1")


def _to_series(cells: pd.Series | Iterable[object]) -> pd.Series:
    return cells if isinstance(cells, pd.Series) else pd.Series(list(cells), dtype=object)


def _factorize_text(cells: pd.Series | Iterable[object]) -> tuple[np.ndarray, list[str]]:
    series = _to_series(cells)
    if series.dtype == object:  # as objects, True equals 1, and a list is unhashable
        series = series.astype(TEXT_DTYPE)
    codes, unique_values = pd.factorize(series, use_na_sentinel=False)
    return codes, normalize_text(pd.Series(unique_values)).tolist()


def _get_indices(keys: list[str], level_keys: list[str]) -> np.ndarray:
    index_by_key = {key: index for index, key in enumerate(level_keys) if key}
    return np.array([index_by_key.get(key, -1) for key in keys], np.int64)


def _normalize_categories(spellings: list[str], levels: Sequence[str]) -> list[str]:
    """Return comparison keys. If a level such as Aa exists, case distinguishes the genotypes AA and aa."""
    has_alleles = any(
        len(level) == 2 and level[0] == level[1].upper() != level[1] for level in map(str, levels)
    )
    return [
        text
        if has_alleles and len(text) == 2 and text[0].lower() == text[1].lower()
        else _normalize_category(text)
        for text in spellings
    ]


def _normalize_category(text: str) -> str:
    """Remove case, Latin accents, a trailing period and differences between word separators."""
    key = text.lower() if text.isascii() else _WORD_PATTERN.sub(_strip_accents, text.casefold())
    if key.endswith("."):
        key = re.sub(_TRAILING_PERIOD, r"\1", key)
    return key if key.isalnum() else _WORD_SEPARATOR.sub(" ", key)


def _strip_accents(word: re.Match) -> str:
    # A word with no ASCII letter is unchanged: it is in another script (Й is not И) or wrongly decoded.
    if not re.search("[a-z]", word[0]):
        return word[0]
    decomposed = unicodedata.normalize("NFD", word[0])
    return re.sub("(?<=[a-z])[\u0300-\u036f]+", "", decomposed).replace("\u0131", "i")


def _find_synonyms(keys: set[str]) -> dict[str, str]:
    """Map synonyms such as yes, true and 1 to one key, if the column is binary. Next to 2, 1 is a grade."""
    for sides in _BINARY_SYNONYMS:
        if len(keys) > sum(map(len, sides)) + _MAX_EXTRA_LEVELS:  # avoids copying a large set
            continue
        has_both_sides = all(keys.intersection(side) for side in sides)
        extra_keys = keys.difference(*sides)
        has_few_extras = len(extra_keys) <= _MAX_EXTRA_LEVELS and not any(key.isdigit() for key in extra_keys)
        if not extra_keys or (has_both_sides and has_few_extras):
            return {token: side[0] for side in sides for token in side}
    return {}
