"""The parser methods that ``LightningCLI`` 2.6 calls, but that jsonargparse 5 has removed or renamed.

Without them, every unmodified ``LightningCLI`` raises ``AttributeError``, whatever its module is.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

from jsonargparse import Namespace
from pytorch_lightning.cli import LightningArgumentParser


def restore_parser_methods() -> None:
    """Add the missing methods to ``LightningArgumentParser``. No call that already works is changed."""
    if hasattr(LightningArgumentParser, "instantiate_classes"):
        return
    methods = {
        "add_instantiator": _add_instantiator,
        "instantiate_classes": _instantiate_classes,
        "dump": _accept_skip_none(LightningArgumentParser.dump),
        "save": _accept_skip_none(LightningArgumentParser.save),
    }
    for name, method in methods.items():
        setattr(LightningArgumentParser, name, method)


def _add_instantiator(
    parser: LightningArgumentParser,
    instantiator: Callable[..., Any],
    class_type: type,
    subclasses: bool = True,
) -> None:
    vars(parser).setdefault("_added_instantiators", []).append((instantiator, class_type, subclasses))


def _instantiate_classes(parser: LightningArgumentParser, config: Namespace) -> Namespace:
    return parser.instantiate(config, instantiators=vars(parser).get("_added_instantiators"))


def _accept_skip_none(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def call_method(*args: Any, **kwargs: Any) -> Any:
        if "skip_none" in kwargs:
            kwargs["skip_unset"] = kwargs.pop("skip_none")
        return method(*args, **kwargs)

    return call_method
