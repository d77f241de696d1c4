"""Descriptions of command-line settings, derived from dataclasses and type hints."""

import inspect
from argparse import SUPPRESS
from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from types import NoneType
from typing import Any, Literal, NamedTuple, Union, get_args, get_origin, get_type_hints

from elmtorch.utils.signatures import get_default, parse_parameter_descriptions

# The prefixes that group settings, in the order of the help. The empty prefix is the top level.
SECTION_TITLES = {
    "": "Options",
    "data": "Data",
    "data.images": "Images",
    "model": "Model",
    "trainer": "Trainer",
}

_TYPE_DESCRIPTIONS = {
    int: "an integer",
    float: "a number",
    bool: "true or false",
    str: "a string",
    dict: "a mapping",
    list: "a comma-separated list",
}


class Setting(NamedTuple):
    """A setting that a flag or a config file can set.

    Attributes:
        name: The dotted name, such as "model.hidden".
        type_hint: The type, or None if error messages should not describe it.
        default: The default value, or ``SUPPRESS`` if the setting is absent unless it is specified.
        description: The help text. A setting without one is omitted from the help.
    """

    name: str
    type_hint: Any = None
    default: Any = None
    description: str = ""


def iterate_settings(settings_class: type, prefix: str) -> Iterator[Setting]:
    """Yield a setting for each constructor parameter of a class, and each field of a nested dataclass.

    Args:
        settings_class: A dataclass or another class. Its docstring, and those of its bases, provide the
            descriptions.
        prefix: The text before each parameter name, such as "data.".
    """
    descriptions = parse_parameter_descriptions(settings_class)
    for key, (type_hint, default) in _get_parameters(settings_class).items():
        if isinstance(type_hint, type) and is_dataclass(type_hint):
            yield from iterate_settings(type_hint, f"{prefix}{key}.")
        else:
            yield Setting(prefix + key, type_hint, default, descriptions.get(key, ""))


def list_union_members(type_hint: Any) -> list[Any]:
    """Return the members of ``type_hint`` other than None. A type that is not a union is its only member."""
    members = get_args(type_hint) if get_origin(type_hint) is Union else [type_hint]
    return [member for member in members if member is not NoneType]


def list_choices(type_hint: Any) -> list[str]:
    """Return the values of each ``Literal`` in ``type_hint``."""
    literals = [member for member in list_union_members(type_hint) if get_origin(member) is Literal]
    return [str(value) for literal in literals for value in get_args(literal)]


def describe_type(type_hint: Any) -> str:
    """Describe the values that ``type_hint`` accepts, such as "all or an integer"."""
    descriptions = list_choices(type_hint)
    for member in list_union_members(type_hint):
        base_type = get_origin(member) or member
        if base_type is not Literal:
            type_name = getattr(base_type, "__name__", base_type)
            descriptions.append(_TYPE_DESCRIPTIONS.get(base_type, f"a {type_name}"))
    *leading, last = dict.fromkeys(descriptions)
    return f"{', '.join(leading)} or {last}" if leading else last


def _get_parameters(settings_class: type) -> dict[str, tuple[Any, Any]]:
    """Return each parameter's type hint and default, with those of the bases that receive ``**kwargs``."""
    if is_dataclass(settings_class):
        type_hints = get_type_hints(settings_class)
        return {field.name: (type_hints[field.name], get_default(field)) for field in fields(settings_class)}
    parameters: dict[str, tuple[Any, Any]] = {}
    for constructor in filter(None, (vars(base).get("__init__") for base in settings_class.__mro__)):
        _, *signature = inspect.signature(constructor, eval_str=True).parameters.values()
        for parameter in signature:
            if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                type_hint = Any if parameter.annotation is parameter.empty else parameter.annotation
                default = SUPPRESS if parameter.default is parameter.empty else parameter.default
                parameters.setdefault(parameter.name, (type_hint, default))
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature):
            break
    return parameters
