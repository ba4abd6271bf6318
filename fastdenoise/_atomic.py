"""Atomic file creation: a file is either complete or absent."""

import errno
import os
import secrets
import signal
import stat
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FrameType

_OWNER_ACCESS = stat.S_IRUSR | stat.S_IWUSR

_temporary_paths: set[Path] = set()
_temporary_paths_lock = threading.RLock()


@contextmanager
def replace_atomically(path: Path, *, overwrite: bool = True, sources: Sequence[Path] = ()) -> Iterator[Path]:
    """Yields an empty hidden file beside `path`, which is renamed to `path` if the block raises no exception.

    Without `overwrite`, raises FileExistsError if `path` exists by then, even if another process has just created it.
    The file is readable by no more users than each of `sources`.
    """
    with _create_temporary_file(path, sources) as temporary:
        yield temporary
        with temporary.open("r+b") as written:
            os.fsync(written.fileno())
        if overwrite:
            temporary.replace(path)
        else:
            _rename_exclusively(temporary, path)


def check_writable(path: Path) -> None:
    """Raises OSError if no file can be created beside `path`."""
    with _create_temporary_file(path, ()):
        pass


@contextmanager
def remove_temporary_files_on_termination() -> Iterator[None]:
    """Within the block, SIGTERM and SIGHUP first remove the temporary files, unless the program handles them."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    candidates = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if is_main_thread and hasattr(signal, name)]
    numbers = [number for number in candidates if signal.getsignal(number) == signal.SIG_DFL]
    for number in numbers:
        signal.signal(number, _terminate_process)
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)


def _terminate_process(number: int, frame: FrameType | None) -> None:
    with _temporary_paths_lock:
        for temporary in _temporary_paths:
            with suppress(OSError):
                temporary.unlink()
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)
        os._exit(128 + number)  # a container's first process ignores the default action


@contextmanager
def _create_temporary_file(path: Path, sources: Sequence[Path]) -> Iterator[Path]:
    # Not named after `path`, whose name may be as long as the file system allows.
    temporary = path.with_name(f".fastdenoise-{secrets.token_hex(8)}.tmp")
    statuses = [source.stat() for source in sources]
    mode = 0o666
    for source, status in zip(sources, statuses, strict=True):
        mode &= _OWNER_ACCESS if _has_access_control_list(source) else status.st_mode | _OWNER_ACCESS
    try:
        try:
            with _temporary_paths_lock:
                _temporary_paths.add(temporary)
                temporary.touch(mode, exist_ok=False)
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(path)) from None
        _restrict_group_access(temporary, {status.st_gid for status in statuses})
        yield temporary
    finally:
        with suppress(OSError):
            temporary.unlink()
        with _temporary_paths_lock:
            _temporary_paths.discard(temporary)


def _has_access_control_list(path: Path) -> bool:
    """With an ACL, the group bits are an upper bound, and not the access of the file's group."""
    with suppress(OSError):
        return hasattr(os, "listxattr") and "system.posix_acl_access" in os.listxattr(path)
    return False


def _restrict_group_access(path: Path, source_groups: set[int]) -> None:
    """Group bits grant access to other users if the group differs, so the group is changed or the bits are cleared."""
    status = path.stat()
    group_bits, other_bits = status.st_mode >> 3 & 0o7, status.st_mode & 0o7
    if group_bits == other_bits or source_groups <= {status.st_gid}:
        return
    if len(source_groups) == 1:
        with suppress(OSError):  # the user is not a member
            os.chown(path, -1, *source_groups)
            return
    path.chmod(_OWNER_ACCESS | (group_bits & other_bits) * 0o11)


def _rename_exclusively(temporary: Path, path: Path) -> None:
    try:
        try:
            os.link(temporary, path)
        except OSError as error:
            if error.errno == errno.EEXIST:
                raise
            # FAT and some network file systems have no hard links, so an empty file reserves the name.
            with _temporary_paths_lock:
                path.touch(exist_ok=False)
                temporary.replace(path)
    except FileExistsError:
        raise FileExistsError(errno.EEXIST, "the file exists; pass --overwrite to replace it", str(path)) from None
