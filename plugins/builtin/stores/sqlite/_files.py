"""Making the store's file and those beside it.

A side file takes the store's owner and mode, as SQLite's own do. Otherwise one command run with
`sudo` would leave files that the service cannot use.
"""

import os
import sqlite3
import stat
import tempfile
from contextlib import closing, suppress
from pathlib import Path

from olane import ErrorCode, StoreError


def create_file(path: Path, *, like: Path | None = None) -> None:
    """If there is none. It is owner-only, or has the owner and mode of `like`."""
    if path.exists():
        return
    if not path.parent.is_dir():
        raise StoreError(
            f"There is no folder {path.parent} for the store. "
            "sqlite:///NAME is relative, and sqlite:////NAME is absolute.",
            ErrorCode.NOT_CONFIGURED,
        )
    # It is closed before it gets its name: closing drops every lock that this process has on it.
    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=".olane-")
    try:
        _share_and_close(descriptor, like)
        path.hardlink_to(draft)
    except FileExistsError:
        pass
    except OSError:
        # This file system has no hard links. SQLite knows how to close a file and keep its locks.
        with closing(sqlite3.connect(path)), suppress(OSError):
            path.chmod(stat.S_IMODE(like.stat().st_mode) if like else 0o600)
    finally:
        Path(draft).unlink()


def create_unique_file(path: Path, *, like: Path) -> None:
    """For a name that nobody else makes or locks."""
    _share_and_close(os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600), like)


def create_folder(path: Path, *, like: Path) -> None:
    """If there is none. Whoever may read `like` may enter it."""
    try:
        path.mkdir(mode=0o700)
    except FileExistsError:
        return
    if os.name == "posix":
        _share_and_close(os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW), like)


def _share_and_close(descriptor: int, like: Path | None) -> None:
    try:
        if like and os.name == "posix":
            _copy_owner_and_mode(like.stat(), descriptor)
    finally:
        os.close(descriptor)


def _copy_owner_and_mode(store: os.stat_result, descriptor: int) -> None:
    mode = store.st_mode & 0o666
    if stat.S_ISDIR(os.fstat(descriptor).st_mode):
        mode |= (mode & 0o444) >> 2
    with suppress(OSError):  # some file systems have no modes
        os.fchmod(descriptor, mode)
    with suppress(OSError):  # only root can give a file away, and only a member to a group
        os.fchown(descriptor, store.st_uid if os.geteuid() == 0 else -1, store.st_gid)
