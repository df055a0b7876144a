"""Whether an owner lives, by a lock that the operating system drops when its process dies.

The lock is SQLite's own, on an empty file for each owner. That works on every platform and
between two hosts in one process, and a forked child does not inherit it.
"""

import sqlite3
import uuid
from contextlib import closing, suppress
from pathlib import Path

from olane.plugins.stores.sqlite._files import create_folder, create_unique_file
from olane.plugins.stores.sqlite.forks import ForkLock


class Liveness:
    def __init__(self, store: Path) -> None:
        self._store = store
        self._folder = store.with_name(f"{store.name}-owners")
        self._lock: sqlite3.Connection | None = None
        self._name = uuid.uuid4().hex
        # `join` and `lives` run on a worker, under that one's lock.
        self._fork_lock = ForkLock(in_child=self._disconnect)

    @property
    def name(self) -> str | None:
        return self._name if self._lock else None

    def join(self) -> str:
        """Call it inside a write transaction, so that no sweep sees a file before it is locked."""
        if self._lock is None:
            create_folder(self._folder, like=self._store)
            for other in self._folder.iterdir():
                if not self.lives(other.name):
                    with suppress(OSError):
                        other.unlink()
            create_unique_file(self._folder / self._name, like=self._store)
            lock = sqlite3.connect(
                self._folder / self._name, isolation_level=None, check_same_thread=False
            )
            lock.execute("PRAGMA journal_mode = OFF")
            lock.execute("BEGIN EXCLUSIVE")
            self._lock = lock
        return self._name

    def leave(self) -> None:
        if self._lock:
            self._disconnect()
            with suppress(OSError):
                (self._folder / self._name).unlink()

    def _disconnect(self) -> None:
        """In a child this leaves the parent's lock alone, and lets `lives` see it go."""
        with self._fork_lock:
            if self._lock:
                self._lock.close()
            self._lock = None

    def others_live(self) -> bool:
        owners = [path.name for path in self._folder.glob("*")]
        return any(self.lives(owner) for owner in owners if owner != self.name)

    def lives(self, owner: str | None) -> bool:
        if owner is None or owner == self.name:
            return owner is not None
        path = self._folder / owner
        try:
            with closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True, timeout=0)) as probe:
                probe.execute("PRAGMA schema_version")
        except sqlite3.Error:
            return path.exists()  # in doubt it lives: running a lane twice is the worse mistake
        return False
