"""Clearing every copy of what was deleted from the file and its log, while other hosts write."""

import shutil
import sqlite3
import threading
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path

from olane import StoreError
from olane.plugins.stores.sqlite import _log
from olane.plugins.stores.sqlite._descriptors import descriptor_of
from olane.plugins.stores.sqlite._pages import MOST_UNMAPPED_PAGES, Pages
from olane.plugins.stores.sqlite._schema import connect
from olane.plugins.stores.sqlite._worker import TryAgainError, is_busy

_PAGES_A_LOOK = 512
_PAGES_A_ROUND = 250  # writers wait while so many are cleared
_PAUSE_SECONDS = 0.01  # before each lock, for the writers who waited for the last
_WAIT_SECONDS = 2  # for a lock or a reader, before it gives up its turn and starts again


class Scrubber:
    """It has the turn to checkpoint throughout, so the file changes only in its own rounds.

    A write can carry a scrap to a page that was already looked at. So each round also clears the
    pages that were written since the last.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._is_stopped = threading.Event()

    def stop(self) -> None:
        self._is_stopped.set()

    def run(self, db: sqlite3.Connection) -> None:
        self._check_not_stopped()
        with _log.turn_to_checkpoint(self._path), closing(connect(self._path)) as gate:
            self._make_shrinkable(db)
            for each in (db, gate):
                each.execute("PRAGMA synchronous = NORMAL")  # checkpoints still sync
            self._keep_trying(lambda: _empty_the_log(db))
            self._scrub(db, gate, Pages(descriptor_of(self._path)))
            self._keep_trying(lambda: _empty_the_log(db))

    def _scrub(self, db: sqlite3.Connection, gate: sqlite3.Connection, pages: Pages) -> None:
        found: set[int] = set()
        for first in range(1, pages.count() + 1, _PAGES_A_LOOK):
            self._check_not_stopped()
            found.update(pages.with_scraps(first, first + _PAGES_A_LOOK))
            if len(found) >= _PAGES_A_ROUND or _log.is_long(self._path):
                self._keep_trying(partial(self._clear, db, gate, pages, found))
                self._keep_trying(lambda: _restart_the_log(db))
                pages.sync()
                found = set()
        self._keep_trying(partial(self._clear, db, gate, pages, found, is_last=True))
        pages.sync()

    def _make_shrinkable(self, db: sqlite3.Connection) -> None:
        """A file of format 1 can give space back only after one rewrite, which needs room."""
        can_shrink, count, size = db.execute(
            "SELECT auto_vacuum, page_count, page_size"
            " FROM pragma_auto_vacuum, pragma_page_count, pragma_page_size"
        ).fetchone()
        has_room = shutil.disk_usage(self._path.parent).free > 3 * count * size
        if not can_shrink and (has_room or count >= MOST_UNMAPPED_PAGES // 2):
            db.executescript("PRAGMA auto_vacuum = INCREMENTAL; VACUUM")

    def _clear(
        self,
        db: sqlite3.Connection,
        gate: sqlite3.Connection,
        pages: Pages,
        found: set[int],
        *,
        is_last: bool = False,
    ) -> bool:
        """One round. False if a reader is in the way."""
        with gate:
            gate.execute("BEGIN IMMEDIATE")  # which keeps writers out
            frames = _log.copy_all(db)
            if frames is None:
                time.sleep(0.005)  # time for a read that has begun to end
                frames = _log.copy_all(db)
            if frames is None:
                return False
            pages.clear(found | _log.pages_in(self._path, frames, pages.size))
            if is_last:
                _log.touch(gate)  # or a writer could bring a scrap back from its cache
        return True

    def _keep_trying(self, attempt: Callable[[], bool]) -> None:
        deadline = time.monotonic() + _WAIT_SECONDS
        while time.monotonic() < deadline:
            self._check_not_stopped()
            time.sleep(_PAUSE_SECONDS)
            try:
                if attempt():
                    return
                time.sleep(0.05)  # so that others write meanwhile
            except sqlite3.OperationalError as error:
                if not is_busy(error):
                    raise
        raise TryAgainError

    def _check_not_stopped(self) -> None:
        if self._is_stopped.is_set():
            raise StoreError(f"Clearing {self._path} was stopped.")


def _empty_the_log(db: sqlite3.Connection) -> bool:
    # Writers wait for the second, so the first leaves it little to copy.
    return _log.checkpoint(db) and _log.checkpoint(db, "TRUNCATE")


def _restart_the_log(db: sqlite3.Connection) -> bool:
    _log.touch(db)
    return True
