"""Formatting of numbers and user-supplied text for the page, the figures and LaTeX."""

import re
from collections.abc import Mapping
from typing import Any
from unicodedata import east_asian_width

MISSING_VALUE = "\N{EN DASH}"
TIMES_SIGN = "\N{MULTIPLICATION SIGN}"
DEFAULT_MAX_TEXT_WIDTH = 36  # in Latin characters; fits beside or under the narrowest panel

# Control characters make an SVG file invalid, and surrogates from undecodable file names cannot be encoded.
_UNPRINTABLE_PATTERN = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")
_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "#$%&_{}"}
    # Without braces, these would be parsed as an option of \\ or would form a ligature.
    | {character: f"{{{character}}}" for character in "[]*-`"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
    }
)


def escape_latex(text: str) -> str:
    """Escape ``text`` so that LaTeX prints it verbatim."""
    return _replace_unprintable(text).translate(_LATEX_ESCAPES)


def measure_text_width(text: str) -> int:
    """Return the width of ``text`` in Latin characters. A wide East Asian character counts as two."""
    return sum(2 if east_asian_width(character) in "WF" else 1 for character in text)


def shorten_text(text: str, max_width: int = DEFAULT_MAX_TEXT_WIDTH) -> str:
    """Make text printable, and elide its middle if it is too wide: similar names usually differ at an end.

    Args:
        text: A name to draw in a figure.
        max_width: The maximum width, in Latin characters.
    """
    text = _replace_unprintable(text)
    width = measure_text_width(text)
    if width <= max_width:
        return text
    character_count = (max_width - 1) * len(text) // width
    end_length = max(character_count // 2, 1)
    return f"{text[:end_length]}…{text[-end_length:]}"


def _replace_unprintable(text: str) -> str:
    return _UNPRINTABLE_PATTERN.sub(" ", text)


def format_count(count: int, noun: str) -> str:
    """Format ``count`` with the singular or the regular plural of ``noun``: "1 model", "2 models"."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def format_settings(settings: Mapping[str, Any]) -> str:
    """Format ``settings`` as "name = value, name = value"."""
    return ", ".join(f"{name} = {value}" for name, value in settings.items())


def format_score(value: float) -> str:
    """Format ``value`` with three decimals."""
    return f"{value:.3f}"


def format_integer(value: float) -> str:
    """Format ``value`` with thousands separators."""
    return f"{value:,}"


def format_percent(fraction: float) -> str:
    """Format ``fraction`` as a whole percentage."""
    return f"{fraction:.0%}"


def format_p_value(p_value: float) -> str:
    """Format ``p_value`` with three decimals, or as "< 0.001"."""
    return "< 0.001" if p_value < 0.001 else f"{p_value:.3f}"


def format_significant(value: float) -> str:
    """Format a non-negative ``value`` with about three significant digits and no exponent."""
    if value >= 100:
        return f"{value:,.0f}"
    if value < 0.01:
        return f"{value:.4f}"
    return f"{value:#.3g}"
