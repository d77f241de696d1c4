"""Exceptions for invalid input, and helpers that format their messages."""

from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from difflib import get_close_matches


class InputError(ValueError):
    """Invalid data or settings that the user can fix. The command line prints it without a traceback."""


class MissingDependencyError(InputError):
    """An optional dependency is not installed."""


def _format_keyword(name: str, value: object) -> str:
    return f"{name}=" if value is None else f"{name}={value!r}"


# The command line replaces the formatter, so that no other layer formats a setting as a flag.
setting_formatter = ContextVar[Callable[[str, object], str]]("setting_formatter", default=_format_keyword)


def format_setting(name: str, value: object = None) -> str:
    """Format a data setting for a message: as a Python keyword argument, or as a flag on the command line.

    Args:
        name: A field of ``Source``, with dots for a nested one, such as "images.backbone".
        value: The value to recommend. A list means values to append. None gives the name alone.
    """
    return setting_formatter.get()(name, value)


def format_settings(settings: Mapping[str, object]) -> str:
    """Format several data settings for a message.

    Args:
        settings: The names and values, as ``format_setting`` takes them.
    """
    separator = ", " if setting_formatter.get() is _format_keyword else " "
    return separator.join(format_setting(name, value) for name, value in settings.items())


def validate_choice(parameter: str, value: object, choices: Iterable[object]) -> None:
    """Raise ``InputError``, suggesting the closest choice, unless ``value`` is one of ``choices``.

    Args:
        parameter: What the value is, for the message, such as "activation".
        value: The value to validate.
        choices: The valid values.
    """
    choices = list(choices)
    if value in choices:
        return
    names = [str(choice) for choice in choices]
    close_matches = get_close_matches(str(value).lower(), names, n=1)
    suggestion = f" Did you mean {close_matches[0]!r}?" if close_matches else ""
    raise InputError(f"Unknown {parameter} {value!r}.{suggestion} Choose from: {', '.join(names)}.")
