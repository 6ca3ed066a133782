"""Atomic writes and directory locks."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock, Timeout

from vlm_count.errors import UserError


@contextmanager
def write_atomically(path: Path) -> Iterator[BinaryIO]:
    """Open a temporary file that replaces `path` when the block exits without an exception."""
    temporary_path = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.draft")
    try:
        with temporary_path.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def remove_temporary_files(directory: Path) -> None:
    """Delete the temporary files that a killed writer left in `directory`. The caller must be its only writer."""
    for temporary_path in directory.glob(f".*.{'[0-9a-f]' * 8}.draft"):
        temporary_path.unlink()


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Hold the exclusive write lock of `directory`. The operating system releases it if the process dies."""
    lock = FileLock(directory / ".lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise UserError(f"Another process is writing {directory}. Wait for it to end, or stop it.") from None
    try:
        remove_temporary_files(directory)
        yield
    finally:
        lock.release()
