"""Conversion between the ``swarm`` and ``swarm_options`` settings and a ``Swarm``."""

import inspect
from collections.abc import Callable
from typing import Any

from elmtorch.swarms.base import SWARMS, Swarm, is_built_in
from elmtorch.swarms.external import ExternalOptimizer
from elmtorch.utils.errors import InputError, validate_choice
from elmtorch.utils.references import Reference, is_user_defined, resolve_reference

type SwarmOptions = dict[str, Any] | None


def make_swarm(swarm: Any, options: SwarmOptions = None) -> Swarm:
    """Create the swarm that a setting specifies.

    Args:
        swarm: A registered name, a subclass of ``Swarm``, an external optimizer, or the import path of one
            of the last two. A ``Swarm`` instance is returned unchanged.
        options: Keyword arguments of the subclass or of the external optimizer.
    """
    if isinstance(swarm, Swarm):
        return swarm
    options = options or {}
    factory = _resolve_factory(swarm)
    if not (isinstance(factory, type) and issubclass(factory, Swarm)):
        return ExternalOptimizer(factory, options)
    for option in options:
        validate_choice(f"{swarm} option", option, inspect.signature(factory).parameters)
    try:
        return factory(**options)
    except TypeError as error:
        raise InputError(f"Cannot create {factory.__name__} with swarm_options={options}: {error}") from None


def get_swarm_settings(swarm: Any, options: SwarmOptions) -> tuple[Any, SwarmOptions]:
    """Return the name and the options from which ``make_swarm`` recreates a swarm in any process.

    Args:
        swarm: Any value that ``make_swarm`` accepts, or None.
        options: Keyword arguments, which override those of a ``Swarm`` instance.
    """
    if isinstance(swarm, Swarm):
        options = _get_constructor_arguments(swarm) | (options or {})
        swarm = type(swarm)
    # A Reference is a subclass of str that already holds its target.
    factory = SWARMS.get(swarm) if type(swarm) is str else swarm
    if not callable(factory):
        return swarm, options
    name = next((name for name, swarm_class in SWARMS.items() if swarm_class is factory), None)
    if name and is_built_in(SWARMS[name]):
        return name, options
    return Reference.from_target(factory, name), options


def _resolve_factory(swarm: Any) -> Callable[..., Any]:
    if callable(swarm):
        return swarm
    if is_user_defined(swarm):
        return resolve_reference(swarm)
    validate_choice("swarm", swarm, SWARMS)
    return SWARMS[swarm]


def _get_constructor_arguments(swarm: Swarm) -> dict[str, Any]:
    names = inspect.signature(type(swarm)).parameters
    for name in names:
        if not hasattr(swarm, name):
            raise InputError(
                f"{type(swarm).__name__} must store its argument {name!r} in an attribute of the same name."
            )
    return {name: getattr(swarm, name) for name in names}
