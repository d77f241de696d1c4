"""Constructor signatures that list the fields of a settings dataclass, for jsonargparse and ``help``."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from dataclasses import MISSING, Field, fields
from typing import Any, get_type_hints

from docstring_parser import DocstringStyle, ParseError, parse


def expand_settings[Constructor: Callable[..., None]](
    settings_class: type,
) -> Callable[[Constructor], Constructor]:
    """Return a decorator that replaces ``**settings`` in the signature of an ``__init__`` with fields.

    Only the reported signature and docstring change, so the method still receives ``**settings``. A parameter
    that it declares itself takes precedence over the field of that name.

    Args:
        settings_class: The dataclass that declares each setting's name, type, default and description.
    """

    def decorate(constructor: Constructor) -> Constructor:
        signature = inspect.signature(constructor)
        parameters = [item for item in signature.parameters.values() if item.kind is not item.VAR_KEYWORD]
        type_hints = get_type_hints(settings_class)
        descriptions = parse_parameter_descriptions(settings_class)
        docstring_lines = ["Store the settings.", "", "Args:"]
        for field in fields(settings_class):
            if field.name not in signature.parameters:
                parameters.append(_create_parameter(field, type_hints[field.name]))
                docstring_lines.append(f"    {field.name}: {' '.join(descriptions[field.name].split())}")
        constructor.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        constructor.__doc__ = "\n".join(docstring_lines)
        return constructor

    return decorate


def parse_parameter_descriptions(documented_class: type) -> dict[str, str]:
    """Return the description of each parameter in the docstrings of ``documented_class`` and its bases."""
    descriptions = {}
    for base_class in reversed(documented_class.__mro__):
        for docstring in vars(base_class).get("__init__").__doc__, base_class.__doc__:
            with suppress(ParseError):  # a user's class may follow another style
                for parameter in parse(docstring or "", DocstringStyle.GOOGLE).params:
                    descriptions[parameter.arg_name] = parameter.description or ""
    return descriptions


def get_default(field: Field[Any]) -> Any:
    """Return the default value of a dataclass ``field``, which may come from its factory."""
    return field.default if field.default_factory is MISSING else field.default_factory()


def _create_parameter(field: Field[Any], type_hint: Any) -> inspect.Parameter:
    default = get_default(field)
    return inspect.Parameter(
        field.name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=type_hint
    )
