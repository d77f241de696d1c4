"""Guard and record the files that one run of a command writes."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from glob import escape
from pathlib import Path, PurePosixPath

from elmtorch.utils.errors import InputError
from elmtorch.utils.filesystem import intercept_writes, lock_output_path
from elmtorch.utils.outputs.manifest import (
    MANIFEST_NAME,
    Entry,
    append_entries,
    compact_manifest,
    compute_digest,
    read_entries,
)
from elmtorch.utils.outputs.signatures import identify_command, match_name

_open_directories: ContextVar[tuple[Output, ...]] = ContextVar("open_directories", default=())


class Output:
    """The files of one run in one directory. Every ``atomic_write`` to them is checked and recorded.

    A file belongs to a command while its SHA-256 is the recorded one. Any other file is the user's. Names are
    relative to ``directory``, with forward slashes.

    Attributes:
        directory: The output directory.
        command: The owner of the files that this run writes.
        patterns: Glob patterns of the files that the command may write, besides the reserved names.
        overwrite: Whether the command's files from an earlier run may be replaced and removed.
        has_manifest: Whether to write the records to disk.
        named_file: A file that the user named as the output, which ``overwrite`` replaces whoever wrote it.
    """

    def __init__(
        self,
        directory: Path,
        command: str,
        patterns: Sequence[str],
        overwrite: bool,
        has_manifest: bool,
        named_file: str | None = None,
    ) -> None:
        self.directory = directory
        self.command = command
        self.patterns = list(patterns)
        self.overwrite = overwrite
        self.has_manifest = has_manifest
        self.named_file = named_file
        self._input_paths: dict[tuple[int, int], Path] = {}
        self._reserved_names: set[str] = set()
        self._written_names: set[str] = set()
        self._entries = read_entries(directory)
        self._unsaved_entries: list[Entry] = []
        self._identify_unrecorded(patterns)

    def protect(self, paths: Iterable[str | Path]) -> None:
        """Mark inputs of the run, which are never replaced or removed, not even through another name.

        Args:
            paths: Files and directories. Those that do not exist are ignored.
        """
        for path in map(Path, paths):
            if file_id := _get_file_id(path):
                self._input_paths[file_id] = path

    def reserve(self, *names: str) -> None:
        """Claim files for this run. Call it before the work starts, so that a conflict is reported early.

        Args:
            names: The files that the run will write.

        Raises:
            InputError: If a file cannot be written, or an existing file must not be replaced.
        """
        self._identify_unrecorded(map(escape, names))
        for pattern in self.patterns:
            if "*" not in (parent := str(PurePosixPath(pattern).parent)):
                _validate_directory(self.directory / parent)
        for name in names:
            _validate_directory((self.directory / name).parent)
            self._validate_replacement(name)
        earlier_names = [] if self.overwrite else [*names, *self.list_outputs(*self.patterns)]
        for name in earlier_names:
            if name not in self._written_names and os.path.lexists(self.directory / name):
                raise InputError(
                    f"{self.directory / name} already exists. Choose another --out, or add --overwrite."
                )
        self._reserved_names.update(names)

    def list_files(self, *patterns: str) -> list[str]:
        """Return the names of all matching files, whoever wrote them.

        Args:
            patterns: Glob patterns.
        """
        paths = (path for pattern in patterns for path in sorted(self.directory.glob(pattern)))
        return list(dict.fromkeys(path.relative_to(self.directory).as_posix() for path in paths))

    def list_outputs(self, *patterns: str, command: str | None = None) -> list[str]:
        """Return the names of the matching files that a command wrote and that are unmodified.

        Args:
            patterns: Glob patterns.
            command: The command. By default this run's.
        """
        owner = command or self.command
        return [name for name in self.list_files(*patterns) if self._get_owner(name) == owner]

    def remove_stale(self, *patterns: str, command: str | None = None) -> None:
        """If ``overwrite`` is set, remove the unmodified outputs that this run has not written.

        Args:
            patterns: Glob patterns of the files to consider. By default ``self.patterns``.
            command: Remove this command's files, as they derive from a file that was replaced.
        """
        if not self.overwrite:
            return
        # Another command may have recorded files since this run started.
        self._entries = read_entries(self.directory) + self._unsaved_entries
        self._identify_unrecorded(patterns)
        self._save_entries()  # a file that is removed may be the evidence by which others were identified
        for name in self.list_outputs(*patterns or self.patterns, command=command):
            path = self.directory / name
            is_inside = path.resolve().is_relative_to(self.directory.resolve())
            if is_inside and name not in self._written_names and _get_file_id(path) not in self._input_paths:
                path.unlink()
                if path.parent != self.directory:
                    with suppress(OSError):  # unless it is empty
                        path.parent.rmdir()

    def record(self, name: str, content_path: Path | None = None) -> None:
        """Record a file as this run's. Only a file that bypasses ``atomic_write`` needs this call.

        Args:
            name: The file.
            content_path: The temporary file that is about to become ``name``, if any.
        """
        if digest := compute_digest(content_path or self.directory / name):
            self._add_entry(Entry(name, self.command, digest))
            self._save_entries()
            self._written_names.add(name)

    def _validate_and_record_write(self, path: Path, temporary_path: Path) -> None:
        """Record a write before its rename, so that both versions are recorded if the run is killed."""
        for directory in self.directory.absolute(), self.directory.resolve():
            if not path.absolute().is_relative_to(directory):
                continue
            name = path.absolute().relative_to(directory).as_posix()
            if name in self._reserved_names or any(match_name(name, pattern) for pattern in self.patterns):
                self._validate_replacement(name)
                self.record(name, temporary_path)
                return

    def _validate_replacement(self, name: str) -> None:
        path = self.directory / name
        if not os.path.lexists(path):
            return
        if input_path := self._input_paths.get(_get_file_id(path) or (0, 0)):
            raise InputError(f"The output {path} would replace the input {input_path}. Choose another --out.")
        if path.is_dir():
            raise InputError(f"The output file {path} is a directory. Choose another --out.")
        owner = self._get_owner(name)
        if owner == self.command:
            return
        for file_id in map(_get_file_id, path.resolve().parents):
            if file_id in self._input_paths:
                raise InputError(
                    f"The output {path} would replace a file of the input directory "
                    f"{self._input_paths[file_id]}. Choose another --out."
                )
        if name == self.named_file:
            return
        if owner is not None:
            reason = f"is an output of another command ({owner})"
        elif any(entry.name == name for entry in self._entries):
            reason = "was modified after elmtorch wrote it"
        else:
            reason = "is not recorded as an output of elmtorch"
        raise InputError(
            f"{path} {reason}, so even --overwrite does not replace it. Move it, or choose another --out."
        )

    def _get_owner(self, name: str) -> str | None:
        versions = [entry for entry in self._entries if entry.name == name]
        digest = compute_digest(self.directory / name) if versions else None
        return next((entry.command for entry in reversed(versions) if entry.sha256 == digest), None)

    def _identify_unrecorded(self, patterns: Iterable[str]) -> None:
        # Where a pattern has records, an unrecorded match is the user's, even if it copies an output.
        recorded_names = {entry.name for entry in self._entries}
        unrecorded_patterns = [
            pattern for pattern in patterns if not any(match_name(name, pattern) for name in recorded_names)
        ]
        for name in self.list_files(*unrecorded_patterns):
            path = self.directory / name
            command = identify_command(self.directory, name) if path.is_file() else None
            if command and (digest := compute_digest(path)):
                self._add_entry(Entry(name, command, digest))

    def _add_entry(self, entry: Entry) -> None:
        self._entries.append(entry)
        self._unsaved_entries.append(entry)

    def _save_entries(self) -> None:
        if self.has_manifest and self._unsaved_entries:
            append_entries(self.directory, self._unsaved_entries)
            self._unsaved_entries.clear()


@contextmanager
def open_output_directory(
    directory: str | Path,
    command: str,
    *,
    patterns: Sequence[str] = (),
    overwrite: bool = False,
    inputs: Iterable[str | Path] = (),
) -> Iterator[Output]:
    """Lock a directory for one run. A nested call for the same directory and command joins that run.

    Args:
        directory: The output directory. It is created, and removed again if nothing is written.
        command: The owner of the files that this run writes.
        patterns: Glob patterns of the files that the command may write.
        overwrite: Allow replacing and removing the command's files from an earlier run.
        inputs: The files and directories that the run reads.
    """
    directory = Path(directory).expanduser()
    inputs = list(inputs)
    directory_id = _get_file_id(directory)
    for output in _open_directories.get():
        if output.command == command and _get_file_id(output.directory) == directory_id:
            output.protect(inputs)
            yield output
            return
    if directory.is_dir() and directory_id in (_get_file_id(Path(path)) for path in inputs):
        raise InputError(f"The output directory {directory} is also an input. Choose another --out.")
    with lock_output_path(directory):
        output = Output(directory, command, patterns, overwrite, has_manifest=True)
        output.protect(inputs)
        token = _open_directories.set((*_open_directories.get(), output))
        try:
            with intercept_writes(output._validate_and_record_write):
                yield output
        finally:
            _open_directories.reset(token)
            if output._written_names:
                with suppress(InputError, OSError):  # on a full disk the longer manifest stays valid
                    compact_manifest(directory)


@contextmanager
def open_output_file(
    path: str | Path,
    command: str,
    *,
    patterns: Sequence[str] = (),
    overwrite: bool = False,
    inputs: Iterable[str | Path] = (),
    is_named_by_user: bool = True,
    create_manifest: bool = False,
) -> Iterator[Output]:
    """Lock and reserve one file for one run. Other runs may use its directory at the same time.

    Args:
        path: The output file.
        command: The owner of the files that this run writes.
        patterns: Glob patterns of other files that the command may write beside ``path``.
        overwrite: Allow replacing and removing the command's files from an earlier run.
        inputs: The files and directories that the run reads.
        is_named_by_user: With ``overwrite``, replace ``path`` whoever wrote it, unless it is an input.
        create_manifest: Record the files even if the directory has no manifest yet.
    """
    path = Path(path).expanduser()
    with lock_output_path(path, is_file=True):
        has_manifest = create_manifest or path.with_name(MANIFEST_NAME).exists()
        named_file = path.name if is_named_by_user else None
        output = Output(path.parent, command, patterns, overwrite, has_manifest, named_file)
        output.protect(inputs)
        output.reserve(path.name)
        with intercept_writes(output._validate_and_record_write):
            yield output


def _get_file_id(path: Path) -> tuple[int, int] | None:
    """Return the device and inode, which links and differences of letter case do not change."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino


def _validate_directory(directory: Path) -> None:
    ancestor = next(path for path in (directory, *directory.absolute().parents) if os.path.lexists(path))
    if not ancestor.is_dir() or not os.access(ancestor, os.W_OK):
        raise InputError(f"Cannot write in {ancestor}: it is not a writable directory. Choose another --out.")
