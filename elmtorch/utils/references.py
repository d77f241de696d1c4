"""References by name to user-defined classes and functions, so that settings stay serializable."""

import inspect
from collections.abc import Callable
from pkgutil import resolve_name
from typing import Any, Self

from elmtorch.utils.errors import InputError
from elmtorch.utils.process_state import search_working_directory


class Reference(str):
    """A name that also holds its object, for worker processes that may be unable to import it.

    Attributes:
        target: The class or function that the name refers to.
    """

    target: Any = None

    @classmethod
    def from_target(cls, target: Any, name: str | None = None) -> Self:
        """Create a reference to an object.

        Args:
            target: A class, a function or a callable instance.
            name: The text of the reference. By default the dotted path of ``target``, or of its class.
        """
        definition = target if hasattr(target, "__qualname__") else type(target)
        reference = cls(name or f"{definition.__module__}.{definition.__qualname__}")
        reference.target = target
        return reference


def is_user_defined(setting: object) -> bool:
    """Return whether a setting refers to user-defined code. It imports nothing, so a model loads without it.

    Args:
        setting: The value of a setting, such as ``Recipe.fitness``.
    """
    return isinstance(setting, Reference) or (isinstance(setting, str) and "." in setting)


def resolve_reference(name: str) -> Callable[..., Any]:
    """Return the class or function that a name refers to.

    Args:
        name: A ``Reference``, or a dotted path such as "module.Class". The module may be in the working
            directory.

    Raises:
        InputError: If the name cannot be imported, or its object is not callable.
    """
    if (target := getattr(name, "target", None)) is not None:
        return target
    try:
        with search_working_directory():
            target = resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(
            f"Could not import {name}: {error}. Expected module.Name, for a module that is installed or is "
            "in the working directory."
        ) from None
    if not callable(target):
        raise InputError(f"{name} is neither a class nor a function; got type {type(target).__name__}.")
    return target


def get_source_code(name: str) -> str:
    """Return the source code of the object that a name refers to, or "" if it is unavailable.

    Args:
        name: As in ``resolve_reference``.
    """
    try:
        return inspect.getsource(resolve_reference(name))
    except OSError, TypeError:
        return ""


def strip_references(settings: Any) -> Any:
    """Replace each ``Reference`` by a string, which a file can hold.

    Args:
        settings: A value, or nested dicts of values. They are not modified.
    """
    if isinstance(settings, dict):
        return {name: strip_references(value) for name, value in settings.items()}
    return str(settings) if isinstance(settings, Reference) else settings
