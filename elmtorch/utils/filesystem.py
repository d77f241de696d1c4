"""Atomic writes, which leave no partial file after a crash or on a full disk, and locks on output paths."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import BinaryIO
from uuid import uuid4

from elmtorch.utils.errors import InputError

type WriteHook = Callable[[Path, Path], None]

_write_hooks: ContextVar[tuple[WriteHook, ...]] = ContextVar("write_hooks", default=())


@contextmanager
def atomic_write(path: str | Path) -> Iterator[BinaryIO]:
    """Open a temporary file that replaces ``path`` once it is complete and flushed to disk.

    Args:
        path: The file to create or replace. Missing parent directories are created.

    Raises:
        InputError: If the file cannot be written. An existing file is then unchanged.
    """
    path = Path(path)
    temporary_path = path.with_name(f".{uuid4().hex}.part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with temporary_path.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            for hook in _write_hooks.get():
                hook(path, temporary_path)
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"Could not write {path}: {error.strerror or error}.") from error


@contextmanager
def intercept_writes(hook: WriteHook) -> Iterator[None]:
    """Install a hook on every ``atomic_write`` of this thread, including those of Lightning's callbacks.

    Args:
        hook: Called with ``(path, temporary_path)`` just before the rename. Raising cancels the write.
    """
    token = _write_hooks.set((*_write_hooks.get(), hook))
    try:
        yield
    finally:
        _write_hooks.reset(token)


@contextmanager
def lock_output_path(path: Path, is_file: bool = False) -> Iterator[None]:
    """Exclude other runs from an output. The operating system releases the lock if this process dies.

    Args:
        path: The output directory or file.
        is_file: Whether ``path`` is a file.

    Raises:
        InputError: If another run holds the lock, or the lock file cannot be created.
    """
    from filelock import FileLock, Timeout

    lock_path = path.with_name(f".{path.name}.elmtorch.lock") if is_file else path / ".elmtorch.lock"
    created_directories = [parent for parent in lock_path.absolute().parents if not parent.exists()]
    lock = FileLock(lock_path)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise InputError(f"Another run is writing to {path}. Wait for it, or choose another --out.") from None
    except OSError as error:
        cause = "it is a file, not a directory" if lock_path.parent.is_file() else error.strerror
        raise InputError(f"Cannot write in {lock_path.parent}: {cause}. Choose another --out.") from None
    try:
        yield
    finally:
        with suppress(OSError):  # Windows removes it on release instead
            lock_path.unlink()
        lock.release()
        with suppress(OSError):
            for directory in created_directories:
                directory.rmdir()  # fails unless the run wrote nothing
