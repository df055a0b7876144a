"""Checkpoints: copying the write-ahead log into the file.

SQLite before 3.51.3 can corrupt a file if a writer starts the log afresh just as a checkpoint
begins (sqlite.org/wal.html#walresetbug). A writer does that only to a log that is wholly copied.
So automatic checkpoints are off, one connection at a time has the turn to make them, and it first
adds a page to the log, or else keeps all writers out.
"""

import os
import sqlite3
import struct
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from olane import StoreError
from olane.plugins.stores.sqlite._files import create_file
from olane.plugins.stores.sqlite._schema import APPLICATION_ID, LOG_BYTES

_HEADER_BYTES = 32
_FRAME_HEADER_BYTES = 24


@contextmanager
def turn_to_checkpoint(path: Path) -> Iterator[None]:
    """A lock on an empty file. Raises `SQLITE_BUSY` if another connection has it."""
    file = path.with_name(f"{path.name}-lock")
    create_file(file, like=path)
    if not os.access(file, os.R_OK | os.W_OK, effective_ids=os.access in os.supports_effective_ids):
        raise StoreError(f"This user cannot write to {file}. Give it the store's owner and mode.")
    with closing(sqlite3.connect(file, timeout=0, isolation_level=None)) as lock:
        lock.execute("PRAGMA journal_mode = OFF")
        lock.execute("BEGIN EXCLUSIVE")
        yield


def is_long(path: Path) -> bool:
    """Whether the log is due for a checkpoint.

    The file's size does not tell, since a fresh log overwrites the last. Its frames have its salt.
    """
    with _log_of(path).open("rb", buffering=0) as log:
        header = log.read(_HEADER_BYTES)
        frame_bytes = _FRAME_HEADER_BYTES + int.from_bytes(header[8:12], "big")
        log.seek(_HEADER_BYTES + LOG_BYTES // frame_bytes * frame_bytes)
        frame = log.read(_FRAME_HEADER_BYTES)
    return len(frame) == _FRAME_HEADER_BYTES and frame[8:16] == header[16:24]


def touch(db: sqlite3.Connection) -> None:
    """Write a page as it is. Other connections then drop the pages that they have cached."""
    db.execute(f"PRAGMA application_id = {APPLICATION_ID}")


def checkpoint(db: sqlite3.Connection, mode: str = "PASSIVE") -> bool:
    """Call it with the turn. False if another connection's lock kept it from starting or ending."""
    touch(db)
    is_busy, _, _ = db.execute(f"PRAGMA wal_checkpoint({mode})").fetchone()
    return not is_busy


def copy_all(db: sqlite3.Connection) -> int | None:
    """Call it with the turn, while another connection keeps writers out.

    Returns the number of frames in the log, or None if a reader still needs the older pages.
    """
    is_busy, frames, copied = db.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchone()
    return None if is_busy or copied < frames else int(frames)


def pages_in(path: Path, frames: int, page_size: int) -> set[int]:
    """The numbers of the pages that the first frames hold."""
    frame = struct.Struct(f">I{_FRAME_HEADER_BYTES - 4 + page_size}x")
    with _log_of(path).open("rb") as log:
        log.seek(_HEADER_BYTES)
        return {number for (number,) in frame.iter_unpack(log.read(frames * frame.size))}


def _log_of(path: Path) -> Path:
    """It is safe to open and close, since SQLite holds no lock on it."""
    return path.with_name(f"{path.name}-wal")
