"""The input and output paths of a command."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from itertools import count
from pathlib import Path

from jsonargparse import Namespace

from elmtorch.cli.config import find_config
from elmtorch.cli.parser import CommandParser
from elmtorch.utils.errors import InputError
from elmtorch.utils.outputs import Output, find_input_paths, open_output_file

DEFAULT_RUNS_DIRECTORY = "runs"


def create_run_directory(command: str, parent: str | Path | None = None) -> Path:
    """Create and return the directory ``COMMAND-N``, with the lowest unused number.

    Args:
        command: The name of the command.
        parent: The parent directory. By default ``runs``.
    """
    parent = Path(parent or DEFAULT_RUNS_DIRECTORY)
    parent.mkdir(parents=True, exist_ok=True)
    run_numbers = count(1)
    while True:
        directory = parent / f"{command}-{next(run_numbers)}"
        try:
            directory.mkdir()  # atomic, so concurrent runs get different directories
        except FileExistsError:
            continue
        return directory


@contextmanager
def select_output_directory(out: str | None, command: str) -> Iterator[Path]:
    """Yield the output directory of a command.

    Args:
        out: The value of ``--out``. If unset, a run directory is created, and removed if it stays empty.
        command: The name of the command.
    """
    if out:
        yield Path(out).expanduser()
        return
    directory = create_run_directory(command)
    try:
        yield directory
    finally:
        if not any(directory.iterdir()):
            directory.rmdir()


def list_input_paths(parser: CommandParser, config: Namespace) -> list[Path]:
    """Return the config files and every path in the settings, except ``out`` and ``ckpt_path``.

    Args:
        parser: The parser that produced ``config``.
        config: The command's settings.
    """
    settings = {name: value for name, value in config.as_dict().items() if name not in ("out", "ckpt_path")}
    config_paths = [find_config(flag.value or "") for flag in parser.flags if flag.name == "config"]
    return [*config_paths, *find_input_paths(settings)]


def list_output_files(out: Path, file_names: Sequence[str]) -> list[Path]:
    """Return the files that ``--out`` selects.

    Args:
        out: A directory, or a file with the suffix of one of ``file_names``.
        file_names: The files to write if ``out`` is a directory.
    """
    has_file_suffix = out.suffix[1:2].isalpha()  # runs/v1.2 is a directory
    if out.is_dir() or not has_file_suffix:
        return [out / name for name in file_names]
    suffixes = [Path(name).suffix for name in file_names]
    if out.suffix not in suffixes:
        raise InputError(f"--out must be a directory or a {' or '.join(suffixes)} file; got {out}.")
    return [out]


def open_command_output(
    path: Path, command: str, config: Namespace, input_paths: Sequence[Path], patterns: Sequence[str] = ()
) -> AbstractContextManager[Output]:
    """Lock and reserve one output file of a command.

    A manifest is created only in a directory that ``--out`` names, to keep the working directory clean.

    Args:
        path: The output file.
        command: The name of the command.
        config: The command's settings, with ``out`` and ``overwrite``.
        input_paths: The paths that the command reads, which are never replaced.
        patterns: Glob patterns of other files that the command may write next to ``path``.
    """
    out = Path(config.out).expanduser() if config.out else None
    return open_output_file(
        path,
        command,
        patterns=patterns,
        overwrite=config.overwrite,
        inputs=input_paths,
        is_named_by_user=out == path,
        create_manifest=out == path.parent,
    )
