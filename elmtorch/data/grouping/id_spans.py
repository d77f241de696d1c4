"""The parts of an ID that may identify the patient, such as P012 in P012_FU1."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from elmtorch.data.grouping.name_hints import NUMBERED_SUBJECT_PATTERN
from elmtorch.dictionary import Span

MAX_TOKENS = 12  # bounds the search: a token further than this from both ends of an ID is not tried
MAX_PREFIX_DIGITS = 2  # a visit number before the patient number
MAX_SUFFIX_DIGITS = 8  # a visit number or a date after it
MIN_REGULAR_FRACTION = 0.9  # of the IDs have one of the three commonest token counts, unless they are hashes
MIN_COUNTER_CARRY_FRACTION = 0.2  # of the carries look like ordinary steps, in a counter with gaps

_SEPARATORS = r"[\x00-/:-@\[-`{-\x7f]+"
# For each unit, the replacements that leave one space between tokens.
_TOKENIZERS = {
    "fields": [(_SEPARATORS, " ")],
    "runs": [("([a-z])([A-Z])", r"\1 \2"), ("([0-9]+)", r" \1 "), (_SEPARATORS, " ")],
    "numbers": [("[^0-9]+", " ")],  # only in stored rules
}
# The searched units as (token, separator) expressions. None matches "/", so that they also apply to paths.
_TOKEN_PATTERNS: dict[Span, tuple[str, str]] = {
    "fields": (r"[^\W_]++", r"(?:[^\w/]|_)*+"),
    "runs": (r"(?:\d++|[A-Z]*+[^\W\d_A-Z]++|[A-Z]++)", r"(?:[^\w/]|_)*+"),
}


class TokenSpan(NamedTuple):
    """A part of an ID. The fields are those of ``PatientRule``."""

    unit: Span = "whole"
    start: int = 0
    stop: int | None = None
    pattern: str | None = None


WHOLE = TokenSpan()
FILL_DOWN = TokenSpan("fill_down")
WHOLE_BY_PATTERN = TokenSpan("pattern", pattern="(.*)")  # an empty cell matches, and is its own patient
NUMBERED_SUBJECT = TokenSpan("person")


def extract_span(ids: pa.Array, span: TokenSpan) -> pa.Array:
    """Return the part of each ID that ``span`` selects, or "" for an ID that lacks it.

    Args:
        ids: ``[samples]`` strings.
        span: The range of tokens to take from each value.
    """
    match span.unit:
        case "whole" | "fill_down":
            return ids
        case "person":
            return pc.struct_field(pc.extract_regex(ids, NUMBERED_SUBJECT_PATTERN), "name").fill_null("")
        case "characters":
            return pc.utf8_slice_codeunits(ids, span.start, span.stop)
        case "pattern":
            matches = map(re.compile(span.pattern or "").search, ids.to_pylist())
            return pa.array([(match and match[1]) or "" for match in matches], ids.type)
    tokens = _tokenize(ids, span.unit)
    if span.start >= 0:
        selected = pc.list_slice(tokens, span.start, span.stop)
    else:
        selected = pa.array([row[span.start : span.stop] for row in tokens.to_pylist()], tokens.type)
    joined = pc.binary_join(selected, pa.scalar("_", ids.type))
    return pc.replace_substring_regex(joined, "([A-Za-z])_([0-9])", r"\1\2")


def generate_spans(ids: pa.Array) -> Iterator[tuple[TokenSpan, np.ndarray]]:
    """Yield each span that some distinct ``ids`` share, with a code per ID (-1 if it lacks the span).

    Args:
        ids: ``[samples]`` strings.
    """
    tokenizations: list[pa.Array] = []
    for unit in _TOKEN_PATTERNS:
        tokens = _tokenize(ids, unit)
        is_hash = unit != "fields" and _has_irregular_lengths(tokens)
        if not is_hash and not any(tokens.equals(previous) for previous in tokenizations):
            tokenizations.append(tokens)
            yield from _generate_token_spans(tokens, unit)
    for span in _list_character_spans(ids):
        yield span, extract_span(ids, span).dictionary_encode().indices.to_numpy().astype(np.int64)


def build_span_pattern(span: TokenSpan, start_anchor: str = "^", end_anchor: str = "$") -> str:
    """Return a regular expression whose first group is the span.

    Args:
        span: The whole value, or a span of tokens or characters.
        start_anchor: An expression for what precedes the value.
        end_anchor: An expression for what follows it.
    """
    character = "." if start_anchor == "^" else "[^/]"
    if span == WHOLE:
        return f"({character}+){end_anchor}"
    if span.unit not in _TOKEN_PATTERNS:
        if span.start < 0:
            return f"({character}{{{-span.start}}}){end_anchor}"
        prefix = _repeat(character, span.start)
        suffix = _repeat(character, -(span.stop or 0))
        return f"{start_anchor}{prefix}({character}*?){suffix}{end_anchor}"
    token, separator = _TOKEN_PATTERNS[span.unit]
    further_count = (span.stop or 0) - span.start - 1
    further_tokens = f"(?:{separator}{token}){{0,{further_count}}}" if further_count else ""
    capture = f"({token}{further_tokens})"
    if span.start < 0:
        skipped = _repeat(f"(?:{separator}{token})", -(span.stop or 0))
        return f"{capture}{skipped}{separator}{end_anchor}"
    skipped = _repeat(f"(?:{token}{separator})", span.start)
    remainder = "" if end_anchor == "$" else f"{character}*{end_anchor}"
    return f"{start_anchor}{separator}{skipped}{capture}{remainder}"


def _repeat(expression: str, count: int) -> str:
    return f"{expression}{{{count}}}" if count else ""


def _tokenize(ids: pa.Array, unit: str) -> pa.Array:
    for pattern, replacement in _TOKENIZERS[unit]:
        ids = pc.replace_substring_regex(ids, pattern, replacement)
    return pc.split_pattern(pc.utf8_trim(ids, " "), " ")


def _has_irregular_lengths(tokens: pa.Array) -> bool:
    """Return whether the token counts vary more than optional parts explain, as within a hash."""
    frequencies = np.sort(np.bincount(np.diff(tokens.offsets.to_numpy())))
    return bool(frequencies[-3:].sum() < MIN_REGULAR_FRACTION * len(tokens))


def _generate_token_spans(tokens: pa.Array, unit: Span) -> Iterator[tuple[TokenSpan, np.ndarray]]:
    keys = pc.utf8_ltrim(pc.utf8_lower(tokens.flatten()), "0").dictionary_encode().indices.to_numpy()
    keys = np.where(pc.equal(tokens.flatten(), "").to_numpy(zero_copy_only=False), -1, keys)
    offsets = tokens.offsets.to_numpy()
    lengths = np.diff(offsets)
    positions = range(min(lengths.max(), MAX_TOKENS))

    def get_codes(position: int, indices: np.ndarray) -> np.ndarray:
        return np.where(position < lengths, keys.take(indices, mode="clip"), -1)

    from_left = [get_codes(position, offsets[:-1] + position) for position in positions]
    for start, stop, codes in _combine_tokens(from_left):
        yield TokenSpan(unit, start, stop), codes
    if lengths.min() < lengths.max():  # with an optional part, only one end is aligned
        from_right = [get_codes(position, offsets[1:] - 1 - position) for position in positions]
        for start, stop, codes in _combine_tokens(from_right):
            yield TokenSpan(unit, -stop, -start or None), codes


def _combine_tokens(token_codes: list[np.ndarray]) -> Iterator[tuple[int, int, np.ndarray]]:
    """Yield the start, stop and joint codes of each range of tokens that some IDs share."""
    is_variable = [codes.min() < codes.max() for codes in token_codes]
    for start, first_codes in enumerate(token_codes):
        if start and not is_variable[start - 1]:  # equal to the range that starts one token earlier
            continue
        joint_codes = np.zeros(len(first_codes), np.int64)
        for index, codes in enumerate(token_codes[start:], start):
            if is_variable[index]:
                joint_codes = pd.factorize(joint_codes * (int(codes.max()) + 2) + codes + 1)[0]
                if joint_codes.max() + 1 == len(joint_codes):
                    break
                yield start, index + 1, np.where(first_codes < 0, -1, joint_codes)


def _list_character_spans(ids: pa.Array) -> list[TokenSpan]:
    """List the spans that omit a final letter, or some digits at one end of a number."""
    digits = pc.struct_field(pc.extract_regex(ids, "(?P<last>[0-9]{1,18})$"), "last")
    if digits.null_count:
        return [TokenSpan("characters", 0, -1)] if digits.null_count == len(ids) else []
    min_length = pc.min(pc.utf8_length(digits)).as_py()
    numbers = np.sort(digits.cast(pa.int64()).unique())
    is_numeric = digits.equals(ids)
    suffix_lengths = range(1, min(min_length - is_numeric, MAX_SUFFIX_DIGITS) + 1)
    spans = [
        TokenSpan("characters", 0, -length)
        for length in suffix_lengths
        if not _is_counter(numbers, 10**length)
    ]
    for length in range(1, min(min_length, MAX_PREFIX_DIGITS + 1)) if is_numeric else []:
        # Either the visit number or the patient number may vary in length.
        spans += [TokenSpan("characters", length), TokenSpan("characters", length - min_length)]
    return spans


def _is_counter(sorted_numbers: np.ndarray, modulus: int) -> bool:
    """Return whether numbers continue across multiples of ``modulus``, where visit numbers would restart."""
    steps = np.diff(sorted_numbers)
    is_carry = np.diff(sorted_numbers // modulus) > 0
    if is_carry.all() or not is_carry.any():
        return False
    is_ordinary = steps[is_carry] <= np.median(steps[~is_carry])
    return bool(is_ordinary.mean() >= MIN_COUNTER_CARRY_FRACTION)
