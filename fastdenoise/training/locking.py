"""Keeps two runs from writing one file. Imports no torch."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import filelock


@contextlib.contextmanager
def lock_output(path: Path) -> Iterator[None]:
    """Raises ValueError if another run holds the lock. The operating system releases that of a killed process."""
    lock_path = path.with_name(f".{path.name}.lock")
    try:
        lock = filelock.FileLock(lock_path).acquire(blocking=False)
    except filelock.Timeout:
        raise ValueError(f"another run is writing {path}") from None
    with lock:
        try:
            yield
        finally:
            with contextlib.suppress(OSError):  # Windows cannot delete an open file
                lock_path.unlink()
