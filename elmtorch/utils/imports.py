"""Deferred imports: lazy package attributes and optional dependencies."""

import sys
from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import Any

from elmtorch.utils.errors import MissingDependencyError


def make_lazy_attributes(
    package: str, names_by_module: dict[str, list[str]]
) -> tuple[Callable[[str], Any], list[str]]:
    """Return a package's ``__getattr__`` and ``__all__``, so that each module is imported on first use.

    Args:
        package: The ``__name__`` of the package.
        names_by_module: The names to export from each module, which is given relative to the package.
    """
    module_by_name = {name: module for module, names in names_by_module.items() for name in names}

    def load_attribute(name: str) -> Any:
        if name not in module_by_name:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(import_module(f"{package}.{module_by_name[name]}"), name)

    return load_attribute, list(module_by_name)


def import_optional_dependency(module_name: str, extra: str) -> ModuleType:
    """Import an optional dependency.

    Args:
        module_name: The module to import.
        extra: The extra of elmtorch that installs it, such as "onnx".

    Raises:
        MissingDependencyError: If it is not installed. The message gives the command that installs it,
            or says that it has no build for this version of Python.
    """
    try:
        return import_module(module_name)
    except ModuleNotFoundError as error:
        raise MissingDependencyError(_describe_missing_module(error.name or module_name, extra)) from None


def _describe_missing_module(module_name: str, extra: str) -> str:
    from importlib.metadata import requires

    from packaging.requirements import Requirement

    installable = []
    for requirement in map(Requirement, requires("elmtorch") or []):
        if requirement.marker is None or f'"{extra}"' not in str(requirement.marker):
            continue
        if requirement.marker.evaluate({"extra": extra}):
            installable.append(f'"{requirement.name}{requirement.specifier}"')
        elif requirement.name.removeprefix("python-") == module_name:
            python_version = f"{sys.version_info.major}.{sys.version_info.minor}"
            return (
                f"The optional dependency {requirement.name} is required for this, and it has no build for "
                f"Python {python_version}. Install elmtorch with its {extra!r} extra on an earlier Python."
            )
    command = f"pip install {' '.join(installable)}"
    return f"The optional dependency {module_name} is missing. Install it with: {command}"
