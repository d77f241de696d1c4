"""Formatting of flags and command lines that can be pasted into a shell."""

import os
import re
import shlex
import subprocess
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple


class Flag(NamedTuple):
    """A command-line flag.

    Attributes:
        name: The name, without the leading dashes.
        value: The value, or None if the flag was given without one.
    """

    name: str
    value: str | None = None


def format_flag(name: str, value: object) -> str:
    """Format a data setting as a flag.

    Args:
        name: A field of ``Source``.
        value: Its value. A list gives one appending flag per item, and None gives the flag alone.
    """
    if value is None:
        return f"--data.{name}"
    if isinstance(value, list):
        return " ".join(f"--data.{name}+ {_quote_argument(item)}" for item in value)
    return f"--data.{name} {_quote_argument(value)}"


def format_command_line(command: str, flags: Iterable[Flag], **overrides: Path) -> str:
    """Format the command line that resumes an interrupted run. It omits ``--overwrite``.

    Args:
        command: The program and subcommand, such as "elmtorch fit".
        flags: The flags of the interrupted run.
        overrides: Flags to add or replace.
    """
    new_flags = [flag for flag in flags if flag.name not in overrides and flag.name != "overwrite"]
    new_flags += [Flag(name, str(value)) for name, value in overrides.items()]
    arguments = []
    for name, value in new_flags:
        arguments.append(f"--{name}")
        if value is not None:
            arguments.append(value)
    join_arguments = subprocess.list2cmdline if os.name == "nt" else shlex.join
    return f"{command} {join_arguments(arguments)}"


def _quote_argument(value: object) -> str:
    text = str(value).lower() if isinstance(value, bool) else str(value)
    if re.fullmatch(r"[\w.-]+", text):
        return text
    # Double quotes also work on Windows, but a POSIX shell expands these characters inside them.
    return shlex.quote(text) if re.search(r'["$`\\!]', text) else f'"{text}"'
