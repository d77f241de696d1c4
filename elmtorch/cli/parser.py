"""The argument parser of a command.

jsonargparse converts and validates the values. This module adds that flags override config files regardless
of their order, that one config file can serve every command, and that each error is a single line.
"""

import json
import sys
from argparse import SUPPRESS
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from copy import deepcopy
from difflib import get_close_matches
from textwrap import shorten
from typing import Any, NoReturn, Self

from jsonargparse import ArgumentParser, Namespace

from elmtorch.cli.class_paths import DEFAULT_CLASS_NAMES, is_default_class_path, remove_init_args
from elmtorch.cli.commands import COMMANDS
from elmtorch.cli.config import (
    STRING_LIST_SETTINGS,
    list_builtin_configs,
    normalize_lightning_paths,
    parse_yaml,
    read_config,
)
from elmtorch.cli.flags import Flag
from elmtorch.cli.help import format_help
from elmtorch.cli.settings import SECTION_TITLES, Setting, describe_type, iterate_settings, list_choices
from elmtorch.utils.errors import InputError

MAX_ERROR_LENGTH = 220  # jsonargparse lists every member of a union that a value failed to match
MAX_QUOTED_LENGTH = 60  # keeps an error that quotes a name or value on one line
MIN_TYPO_SIMILARITY = 0.87  # above this, a name is a typo rather than a setting of another command
MIN_SUGGESTION_SIMILARITY = 0.7  # below this, the closest name is seldom the intended one

ACTION_FLAGS = {"help", "print_config"}
SHORT_FLAGS = {"-c": "--config", "-h": "--help"}
NAME_LIST_SETTINGS = {"networks", "methods", "datasets"}
NUMBER_LIST_SETTINGS = {"times", "thresholds"}
STUDY_SETTINGS = {
    "baselines",
    "datasets",
    "external",
    "horizon",
    "learning_curve",
    "methods",
    "models",
    "networks",
    "prevalence",
    "reference",
    "scores",
    "shared",
    "thresholds",
}
# A command ignores those of these settings that it does not use, instead of rejecting them.
COMMAND_SPECIFIC_SETTINGS = STUDY_SETTINGS | {
    "allow_shift",
    "assume_unseen",
    "ckpt_path",
    "dask",
    "data.fold",
    "data.repeat",
    "data.skip_seen",
    "data.val_share",
    "jobs",
    "limit",
    "model.steps_per_epoch",
    "out",
    "overwrite",
    "seed_everything",
    "times",
}
_SECTION_EXAMPLES = {"data": "--data.path", "model": "--ckpt_path for a model file, or --model.hidden"}


class ParseError(InputError):
    """An error with jsonargparse's original message."""


class CommandParser(ArgumentParser):
    """A parser for the flags and config files of one command.

    Attributes:
        settings: The settings that the command accepts, by name.
        complete_sections: The sections, such as "data", whose settings the command all accepts.
        flags: The flags that ``parse_settings`` last received, in order.
        explicit_names: The settings that it last read from a flag or a config file.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kwargs.update(allow_abbrev=False, exit_on_error=False)
        super().__init__(*args, **kwargs)
        config_help = f"A YAML file, or a built-in config: {', '.join(list_builtin_configs())}."
        self.settings = {
            "config": Setting("config", description=config_help),
            "print_config": Setting("print_config", description="Print every setting as YAML, and exit."),
        }
        self.complete_sections: set[str] = set()
        self.flags: list[Flag] = []
        self.explicit_names: set[str] = set()
        self._reported_unused_names: set[str] = set()

    @classmethod
    def for_command(cls, command: str, out_help: str) -> Self:
        """Create a parser that accepts ``--config``, ``--out`` and ``--overwrite``.

        Args:
            command: A key of ``COMMANDS``.
            out_help: The help text of ``--out``.
        """
        parser = cls(prog=f"elmtorch {command}", description=COMMANDS[command].summary)
        parser.add_argument("--config", action="config")
        parser.add_output(out_help)
        return parser

    @property
    def flag_names(self) -> set[str]:
        """The names of ``flags``."""
        return {flag.name for flag in self.flags}

    def add_setting(self, name: str, type_hint: Any, description: str = "", default: Any = None) -> None:
        """Add one setting.

        Args:
            name: The dotted name, such as "data.path".
            type_hint: The type of its value.
            description: The help text. A setting without one is omitted from the help.
            default: The default value.
        """
        self.settings[name] = Setting(name, type_hint, default, description)
        if default is SUPPRESS:
            # add_argument would validate SUPPRESS as a class name, by importing every subclass of type_hint.
            self.add_argument(f"--{name}", type=type_hint).default = SUPPRESS
        else:
            self.add_argument(f"--{name}", type=type_hint, default=default)

    def add_fields(
        self, settings_class: type, section: str = "", only: Collection[str] | None = None
    ) -> None:
        """Add a setting for each field of a dataclass.

        Args:
            settings_class: The dataclass.
            section: The section of the settings, such as "data". By default the top level.
            only: The names of the fields to add. By default all of them.
        """
        prefix = f"{section}." if section else ""
        for setting in iterate_settings(settings_class, prefix):
            if only is None or setting.name.removeprefix(prefix) in only:
                self.add_setting(setting.name, setting.type_hint, setting.description, setting.default)
        if only is None:
            self.complete_sections.add(section)

    def add_output(self, out_help: str) -> None:
        """Add ``--out``, with the help text ``out_help``, and ``--overwrite``."""
        self.add_setting("out", str | None, out_help)
        self.add_setting("overwrite", bool, "Replace the outputs of an earlier run.", False)

    def add_accelerator(self) -> None:
        """Add ``--trainer.accelerator``, for a command that does not create a Trainer."""
        self.add_setting("trainer.accelerator", str, default="cpu")

    def parse_settings(self, arguments: list[str], defaults: dict[str, Any] | None = None) -> Namespace:
        """Parse a command line. Flags override config files, and later files override earlier ones.

        Args:
            arguments: The arguments after the name of the command.
            defaults: Nested settings that replace the built-in defaults, such as those of a checkpoint.
        """
        self.flags = _split_flags(arguments)
        self.explicit_names = set()
        config_names = [flag.value or "" for flag in self.flags if flag.name == "config"]
        file_settings = [self._select_settings(read_config(name)) for name in config_names]
        flags = [flag for flag in self.flags if flag.name != "config" and self._accept_flag(flag)]

        config = self._apply_settings(defaults, None) if defaults else None
        for settings in file_settings:
            config = self._apply_settings(settings, config)
        config = self._apply_flags(flags, config)
        self._apply_global_seed(config)
        return config

    def merge_settings(self, settings: dict[str, Any], config: Namespace) -> Namespace:
        """Return a copy of a parsed config with some values replaced.

        Args:
            settings: Nested settings, which are validated like those of a config file.
            config: The result of ``parse_settings``.
        """
        return self._apply_settings(self._select_settings(settings), config.clone())

    def format_help(self, formatter: Any = None) -> str:
        return format_help(self.prog, self.description or "", self.settings.values())

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise ParseError(shorten(message, MAX_ERROR_LENGTH, placeholder=" ..."))

    # Selection of the settings that this command uses

    def _select_settings(self, settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
        """Return the nested settings of a config file that this command uses."""
        selected_settings = {}
        for key, value in settings.items():
            name = f"{prefix}{key}"
            if key and name in SECTION_TITLES:
                if not isinstance(value, dict | None):
                    raise InputError(f"{name} must be a mapping of settings; got {_truncate_text(value)!r}.")
                if section_settings := self._select_settings(value or {}, f"{name}."):
                    selected_settings[key] = section_settings
            elif name in ACTION_FLAGS or name == "config":
                raise InputError(f"{name} is a command-line flag, and is not valid in a config file.")
            elif self._is_unused_class_path(name, value):
                continue
            elif self._accept_setting(name):
                selected_settings[key] = value
            elif name in STUDY_SETTINGS and value not in (None, True, False):
                self._report_unused_setting(name)
        return selected_settings

    def _accept_flag(self, flag: Flag) -> bool:
        """Validate ``flag``, and return whether this command uses it."""
        if flag.name in ACTION_FLAGS:
            return True
        if flag.name in SECTION_TITLES:
            example = _SECTION_EXAMPLES.get(flag.name, "in --help")
            raise InputError(f"--{flag.name} is a group of settings. Specify one of them, such as {example}.")
        if self._is_unused_class_path(flag.name, flag.value):
            return False
        name = flag.name.rstrip("+")
        if not self._accept_setting(name):
            self._report_unused_setting(name)
            return False
        if flag.value is None and self._get_type_hint(flag.name) is not bool:
            raise InputError(f"--{flag.name} needs a value.")
        return True

    def _is_unused_class_path(self, name: str, value: object) -> bool:
        """Return whether ``name`` is a ``class_path`` that cannot affect this command.

        Raises:
            InputError: If the command reads that section, but cannot instantiate a custom class.
        """
        section, _, key = name.partition(".")
        if key != "class_path" or section not in DEFAULT_CLASS_NAMES or name in self.settings:
            return False
        reads_section = any(setting.startswith(f"{section}.") for setting in self.settings)
        if reads_section and not is_default_class_path(value):
            raise InputError(
                f"{name} must be {DEFAULT_CLASS_NAMES[section]} for {self.prog}; got {value!r}. Only fit, "
                "validate and test take a custom class."
            )
        return True

    def _accept_setting(self, name: str) -> bool:
        """Return whether this command uses ``name``, and if so add it to ``explicit_names``.

        Raises:
            InputError: If no command has this setting.
        """
        for setting_name in self.settings:
            if name == setting_name or name.startswith(f"{setting_name}."):  # a key within a mapping
                self.explicit_names.add(setting_name)
                return True
        if self._is_setting_of_other_command(name):
            return False
        raise InputError(f"Unknown setting {_truncate_text(name)!r}. {self._suggest_setting(name)}")

    def _is_setting_of_other_command(self, name: str) -> bool:
        if name in COMMAND_SPECIFIC_SETTINGS:
            return True
        section, separator, _ = name.partition(".")
        if not separator or section not in SECTION_TITLES or section in self.complete_sections:
            return False
        return not get_close_matches(name, self.settings, n=1, cutoff=MIN_TYPO_SIMILARITY)

    def _suggest_setting(self, name: str) -> str:
        field_name = name.split(".")[-1]
        matches = [candidate for candidate in self.settings if candidate.split(".")[-1] == field_name]
        if not matches:
            candidates = [*self.settings, *SECTION_TITLES]
            matches = get_close_matches(name, candidates, n=1, cutoff=MIN_SUGGESTION_SIMILARITY)
        return f"Did you mean {matches[0]}?" if matches else f"See {self.prog} --help."

    def _report_unused_setting(self, name: str) -> None:
        if name not in self._reported_unused_names:  # a command may parse its arguments twice
            print(f"Note: {self.prog} does not use {name}.", file=sys.stderr)
            self._reported_unused_names.add(name)

    # Parsing of values. After an error, the values are parsed one at a time to find the invalid one.

    def _apply_settings(self, settings: dict[str, Any], config: Namespace | None) -> Namespace:
        try:
            return self.parse_object(deepcopy(settings), config)
        except ParseError:
            for name, value in _flatten_sections(settings):
                with self._translate_parse_error(name, value):
                    self.parse_object({name: value}, config)
            raise

    def _apply_flags(self, flags: list[Flag], config: Namespace | None) -> Namespace:
        arguments = [_format_argument(flag) for flag in flags]
        try:
            return self.parse_args(arguments, config)
        except ParseError:
            for flag, argument in zip(flags, arguments, strict=True):
                with self._translate_parse_error(flag.name, flag.value):
                    config = self.parse_args([argument], config)
            raise

    def _apply_global_seed(self, config: Namespace) -> None:
        """Use an integer ``seed_everything`` as the default of ``model.random_state``."""
        seed = config.get("seed_everything")
        name = "model.random_state"
        if type(seed) is int and name in self.settings and name not in self.explicit_names:
            config[name] = seed
            self.explicit_names.add(name)

    @contextmanager
    def _translate_parse_error(self, name: str, value: object) -> Iterator[None]:
        """Replace a ``ParseError`` with an error that names the setting, its type and ``value``."""
        try:
            yield
        except ParseError:
            text = _truncate_text(value)
            type_hint = self._get_type_hint(name.rstrip("+"))
            if type_hint is None:
                raise InputError(
                    f"{name} cannot be {text!r}. Check its name and arguments in Lightning's documentation."
                ) from None
            matches = get_close_matches(text.lower(), list_choices(type_hint), n=1)
            suggestion = f" Did you mean {matches[0]!r}?" if matches else ""
            raise InputError(
                f"{name} must be {describe_type(type_hint)}; got {text!r}.{suggestion}"
            ) from None

    def _get_type_hint(self, name: str) -> Any:
        return self.settings[name].type_hint if name in self.settings else None


def find_class_path(arguments: list[str], section: str) -> str | None:
    """Return a section's ``class_path``, which determines the settings that the parser must accept.

    Args:
        arguments: The arguments after the name of the command.
        section: "model" or "data".
    """
    flags = _split_flags(arguments)
    file_sections = [read_config(flag.value or "").get(section) for flag in flags if flag.name == "config"]
    class_paths = [settings.get("class_path") for settings in file_sections if isinstance(settings, dict)]
    class_paths += [flag.value for flag in flags if flag.name == f"{section}.class_path"]
    return next((str(class_path) for class_path in reversed(class_paths) if class_path), None)


def _split_flags(arguments: list[str]) -> list[Flag]:
    """Pair the name of each flag with its value."""
    flags: list[Flag] = []
    for argument in arguments:
        argument = SHORT_FLAGS.get(argument, argument)
        if argument.startswith("--"):
            name, separator, value = argument.removeprefix("--").partition("=")
            flags.append(Flag(remove_init_args(name.replace("-", "_")), value if separator else None))
        elif flags and flags[-1].value is None and flags[-1].name not in ACTION_FLAGS:
            flags[-1] = Flag(flags[-1].name, argument)
        else:
            raise InputError(
                f"Unexpected argument {argument!r}. Specify each setting as --NAME VALUE, with quotes around "
                "a value that contains spaces."
            )
    return flags


def _format_argument(flag: Flag) -> str:
    """Format ``flag`` as a single argument for jsonargparse."""
    if flag.value is None:
        return f"--{flag.name}" if flag.name in ACTION_FLAGS else f"--{flag.name}=true"
    return f"--{flag.name}={_normalize_value(flag.name, flag.value)}"


def _normalize_value(name: str, value: str) -> str:
    """Expand the shorthand of a flag's value, such as ``a,b`` for a list, to jsonargparse's syntax."""
    if not value:
        return value
    if name.startswith("trainer."):
        return normalize_lightning_paths(value)
    key = name.removeprefix("data.")
    if key in STRING_LIST_SETTINGS or key in NAME_LIST_SETTINGS:
        if not value.startswith(("[", "{")):
            value = json.dumps([item.strip() for item in value.split(",")])
        settings = parse_yaml(f"{key}: {value}", f"--{name}")  # the key selects which scalars stay strings
        return json.dumps(settings[key], default=str)
    if value.startswith("["):
        return value
    if name in NUMBER_LIST_SETTINGS:
        return f"[{value}]"
    if key.endswith("+") and key.removesuffix("+") in STRING_LIST_SETTINGS:
        return json.dumps([value], ensure_ascii=False)  # appends one item verbatim, even if it has commas
    return value


def _flatten_sections(settings: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted name and the value of each setting in nested sections."""
    for key, value in settings.items():
        name = prefix + key
        if name in SECTION_TITLES and isinstance(value, dict):
            yield from _flatten_sections(value, f"{name}.")
        else:
            yield name, value


def _truncate_text(value: object) -> str:
    return str(value)[:MAX_QUOTED_LENGTH]
