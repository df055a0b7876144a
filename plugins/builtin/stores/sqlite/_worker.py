"""A connection on a thread of its own, so that the event loop never waits for the disk."""

import asyncio
import os
import queue
import sqlite3
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from enum import IntEnum
from itertools import groupby
from pathlib import Path
from typing import Any, TypeVar

from attrs import define

from olane import OlaneError, StoreError
from olane.kit import Batch, check_not_forked, logger, redacted_message
from olane.plugins.stores.sqlite import _log
from olane.plugins.stores.sqlite._batches import MOST_ROWS, append_all, append_rows, is_one_row
from olane.plugins.stores.sqlite._liveness import Liveness
from olane.plugins.stores.sqlite._schema import connect
from olane.plugins.stores.sqlite.forks import ForkLock

T = TypeVar("T")
PATIENCE_SECONDS = 120
_LOG_SECONDS = 0.025  # between looks at the log's length


class TryAgainError(Exception):
    """A job has let go of its locks, since another connection keeps it waiting."""


class Mode(IntEnum):
    BARE = 0  # outside any transaction of ours
    WRITE = 1
    SYNCED = 2


@define
class _Job:
    work: Any  # a `Batch`, or a function of the connection
    mode: Mode
    future: asyncio.Future[Any]


class Worker:
    """Runs jobs in order. Writes that are queued together share one commit, and so one sync."""

    def __init__(self, path: Path, liveness: Liveness) -> None:
        self._path, self._liveness = path, liveness
        self._loop = asyncio.get_running_loop()
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._db: sqlite3.Connection | None = None
        self._mode: Mode | None = None
        self._closed = self._loop.create_future()
        self._closing = False
        self._log_due = 0.0
        self._failing_since: float | None = None  # to checkpoint
        self._has_warned = False
        self._pid = os.getpid()
        self._fork_lock = ForkLock(before_fork=self._disconnect)
        threading.Thread(target=self._serve, name="olane-sqlite", daemon=True).start()

    def submit(
        self, work: Callable[[sqlite3.Connection], T] | Batch, mode: Mode = Mode.BARE
    ) -> asyncio.Future[T]:
        check_not_forked(self._pid)
        if self._closing:
            raise StoreError(f"The store {self._path} is closed.")
        future = self._loop.create_future()
        self._jobs.put(_Job(work, mode, future))
        return future

    async def close(self) -> None:
        check_not_forked(self._pid)
        self._closing = True
        self._jobs.put(None)
        await asyncio.shield(self._closed)

    def _serve(self) -> None:
        while job := self._jobs.get():
            group: list[_Job] = []
            while job and job.mode:
                group.append(job)
                if self._jobs.empty() or len(group) == MOST_ROWS:
                    break
                job = self._jobs.get()
            if group:
                self._run(group)
            if job is None:
                break
            if not job.mode:
                self._run([job])
            if self._mode is not None and time.monotonic() >= self._log_due:  # so it is a writer
                self._checkpoint_if_due()
            del job, group  # or an idle worker would keep the last batch in memory
        self._disconnect()
        self._report([(self._closed, None)])

    def _checkpoint_if_due(self) -> None:
        try:
            with self._fork_lock:
                if self._db and _log.is_long(self._path):
                    with _log.turn_to_checkpoint(self._path):
                        if not _log.checkpoint(self._db):
                            raise TryAgainError
        except (sqlite3.Error, OSError, StoreError, TryAgainError) as error:
            self._note_failed_checkpoint(error)
        else:
            self._failing_since = None
            self._has_warned = False
        self._log_due = time.monotonic() + _LOG_SECONDS

    def _note_failed_checkpoint(self, error: Exception) -> None:
        """The log still has everything, and the next write brings another try."""
        now = time.monotonic()
        if self._failing_since is None:
            self._failing_since = now
        may_pass = is_busy(error) and now - self._failing_since < PATIENCE_SECONDS
        if not (may_pass or self._has_warned):
            self._has_warned = True
            logger.warning(
                "%s-wal keeps growing, since it cannot be checkpointed. %s",
                self._path,
                self._explained(error),
            )

    def _disconnect(self) -> None:
        """The next job connects again, so nothing may rest on a connection's own state."""
        with self._fork_lock:
            if self._db:
                self._db.close()
            self._db = None
            self._mode = None

    def _run(self, group: list[_Job]) -> None:
        try:
            outcomes = self._retry_while_busy(group)
        except Exception as error:
            if len(group) > 1 and not is_busy(error):  # one job's fault must not fail the others
                self._run(group[: len(group) // 2])
                self._run(group[len(group) // 2 :])
                return
            outcomes = [self._explained(error) for _ in group]
        self._report([(job.future, outcome) for job, outcome in zip(group, outcomes, strict=True)])

    def _retry_while_busy(self, group: list[_Job]) -> list[Any]:
        """SQLite's own timeout backs off unfairly, and does not cover every lock."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while True:
            with self._fork_lock:
                db = self._db = self._db or connect(self._path)
                try:
                    return self._transact(db, group) if group[0].mode else [group[0].work(db)]
                except BaseException as error:
                    if db.in_transaction:
                        db.execute("ROLLBACK")
                    if not is_busy(error) or time.monotonic() > deadline:
                        raise
            time.sleep(0.001)

    def _transact(self, db: sqlite3.Connection, group: list[_Job]) -> list[Any]:
        if (mode := max(job.mode for job in group)) is not self._mode:
            db.execute(f"PRAGMA synchronous = {'FULL' if mode is Mode.SYNCED else 'NORMAL'}")
            self._mode = mode
        works = [job.work for job in group]
        if all(type(work) is Batch and is_one_row(work) for work in works):
            append_rows(db, works, self._liveness.name)
            return [None] * len(works)
        db.execute("BEGIN IMMEDIATE")
        outcomes: list[Any] = []
        for are_batches, neighbours in groupby(works, lambda work: type(work) is Batch):
            if are_batches:
                append_all(db, batches := list(neighbours), self._liveness.join())
                outcomes += [None] * len(batches)
            else:
                outcomes += [work(db) for work in neighbours]
        db.execute("COMMIT")
        return outcomes

    def _explained(self, error: Exception) -> Exception:
        if isinstance(error, OlaneError):
            return error
        held = f"another process has held it for {PATIENCE_SECONDS} s"
        return StoreError(
            f"The store {self._path} failed: {held if is_busy(error) else redacted_message(error)}"
        )

    def _report(self, outcomes: list[tuple[asyncio.Future[Any], Any]]) -> None:
        with suppress(RuntimeError):  # the loop has closed, so nobody is waiting
            self._loop.call_soon_threadsafe(_settle, outcomes)


def _settle(outcomes: list[tuple[asyncio.Future[Any], Any]]) -> None:
    for future, outcome in outcomes:
        if not future.cancelled():
            (future.set_exception if isinstance(outcome, Exception) else future.set_result)(outcome)


def is_busy(error: BaseException) -> bool:
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    return isinstance(error, TryAgainError) or code in (
        sqlite3.SQLITE_BUSY,
        sqlite3.SQLITE_PROTOCOL,
    )
