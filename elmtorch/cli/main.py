"""The entry point of the CLI. It defers heavy imports, so that ``elmtorch --help`` does not load torch."""

import atexit
import io
import os
import re
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from elmtorch import __version__
from elmtorch.cli.commands import COMMANDS
from elmtorch.utils.process_lifetime import defer_garbage_collection, skip_module_teardown

EXIT_FAILURE = 1
EXIT_BROKEN_PIPE = 1
EXIT_INPUT_ERROR = 2
EXIT_INTERRUPTED = 130

_LIGHTNING_MODULE_PATTERN = re.compile("pytorch_lightning|lightning_(fabric|utilities)")


def run_program() -> None:
    """Run ``main`` as the whole process, which then exits without the teardown of the imported modules.

    Exit handlers still run.
    """
    status = EXIT_FAILURE
    atexit.register(lambda: skip_module_teardown(status))  # the first handler to be registered runs last
    try:
        main()
        status = 0
    except SystemExit as error:
        status = error.code if isinstance(error.code, int) else int(error.code is not None)
        raise


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command. For invalid input, print a short message and exit with status 2.

    Args:
        arguments: The command and its flags. By default they are read from ``sys.argv``.
    """
    if arguments is None:
        _configure_process()
        arguments = sys.argv[1:]
    if not arguments or arguments[0] in ("-h", "--help", "--version"):
        print(f"elmtorch {__version__}" if "--version" in arguments else _format_overview())
        return

    from elmtorch.cli.flags import format_flag
    from elmtorch.utils.errors import InputError, setting_formatter
    from elmtorch.utils.process_state import catch_warnings, search_working_directory

    formatter_token = setting_formatter.set(format_flag)
    try:
        with catch_warnings(), search_working_directory():  # the user's modules may import their siblings
            warnings.showwarning = _show_warning
            _run_command(arguments[0], list(arguments[1:]))
    except BrokenPipeError:  # as in: elmtorch predict --out - | head
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(EXIT_BROKEN_PIPE)
    except (InputError, OSError, MemoryError) as error:
        print(f"Error: {str(error) or 'Out of memory.'}", file=sys.stderr)
        sys.exit(EXIT_INPUT_ERROR)
    except KeyboardInterrupt:
        print("Stopped.", file=sys.stderr)
        sys.exit(EXIT_INTERRUPTED)
    finally:
        setting_formatter.reset(formatter_token)


def _configure_process() -> None:
    """Change process-wide settings, which is appropriate only when elmtorch is the main program."""
    defer_garbage_collection()
    for stream in sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # Windows code pages lack mathematical symbols


def _run_command(name: str, arguments: list[str]) -> None:
    from pkgutil import resolve_name

    from elmtorch.utils.errors import InputError, validate_choice

    if name.startswith("-"):
        raise InputError(f"Expected a command before {name}, as in: elmtorch fit --config elm_ssa")
    name = name.replace("_", "-")
    validate_choice("command", name, COMMANDS)
    entry_point = resolve_name(f"elmtorch.cli.commands.{COMMANDS[name].entry_point}")
    entry_point(arguments)


def _format_overview() -> str:
    command_list = "\n".join(f"  {name:16}{command.summary}" for name, command in COMMANDS.items())
    return (
        "usage: elmtorch COMMAND [--config FILE] [--NAME VALUE ...]\n\n"
        f"Models for small medical data sets: tables and scans.\n\n{command_list}\n\n"
        "Start with:  elmtorch inspect --data.path patients.csv\n"
        "Then:        elmtorch cross-validate --data.path patients.csv --data.target outcome\n"
        "Settings:    elmtorch COMMAND --help"
    )


def _show_warning(message: Warning | str, category: type[Warning], filename: str, *_: Any, **__: Any) -> None:
    """Print a warning without its source location, unless it is addressed to programmers."""
    is_from_lightning = _LIGHTNING_MODULE_PATTERN.search(filename + category.__module__)
    is_deprecation = issubclass(category, DeprecationWarning | FutureWarning)
    if not is_from_lightning and not is_deprecation:
        print(f"Note: {message}", file=sys.stderr)
