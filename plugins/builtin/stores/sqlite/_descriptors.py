"""A descriptor of the store's file, for the bytes that no SQL reaches.

Closing it drops every lock that this process has on the file. So it stays open for as long as any
connection to the file does, and no longer. None is left after the last host, or across a fork.
"""

import os
import sqlite3
import threading
from collections import Counter
from pathlib import Path
from typing import TypeAlias

from olane import StoreError

_FileId: TypeAlias = tuple[int, int]

_lock = threading.Lock()  # taken only under a worker's `ForkLock`, so it is free at a fork
_connections: Counter[_FileId] = Counter()
_descriptors: dict[_FileId, int] = {}


class CountedConnection(sqlite3.Connection):
    _file: _FileId | None = None

    def count_in(self, path: Path) -> None:
        """Call it before the first statement, which may take a lock."""
        self._file = _id_of(path.stat())
        with _lock:
            _connections[self._file] += 1

    def close(self) -> None:
        super().close()
        file = self._file
        self._file = None
        if file:
            _count_out(file)


def descriptor_of(path: Path) -> int:
    """Use it only with a connection open and the turn to checkpoint, and do not close it."""
    file = _id_of(path.stat())
    with _lock:
        if file in _connections and not _has_descriptor(file):
            _descriptors[file] = os.open(path, os.O_RDWR | getattr(os, "O_BINARY", 0))
        if not _has_descriptor(file):
            raise StoreError(f"{path} was replaced by another file while the store was open.")
        return _descriptors[file]


def _count_out(file: _FileId) -> None:
    with _lock:
        _connections[file] -= 1
        if not _connections[file]:
            if _has_descriptor(file):
                os.close(_descriptors[file])
            _descriptors.pop(file, None)
            del _connections[file]


def _has_descriptor(file: _FileId) -> bool:
    """The application may have closed it, and its number may now be another file's."""
    try:
        return file in _descriptors and _id_of(os.fstat(_descriptors[file])) == file
    except OSError:
        return False


def _id_of(status: os.stat_result) -> _FileId:
    return status.st_dev, status.st_ino
