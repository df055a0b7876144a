"""One connection, used by one task of its own.

A caller that is cancelled therefore never interrupts a statement, which could cost the connection
and with it every lane that the host owns.
"""

import asyncio
import os
from collections import deque
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple, TypeAlias

import psycopg

from olane import ErrorCode, StoreError
from olane.kit import check_not_forked
from olane_store_postgres._server import Connection, Server

Rows: TypeAlias = list[tuple[Any, ...]]
Statement: TypeAlias = tuple[str, Mapping[str, Any]]
Work: TypeAlias = Callable[[Connection], Awaitable[Any]]

_GROUP = 200
_CLOSING_SECONDS = 10


class _Job(NamedTuple):
    work: Statement | Work
    future: asyncio.Future[Any]
    then: Callable[[Any], Any] | None


class Session:
    """Runs jobs in order. Statements queued together share one round trip and one commit.

    A lost connection fails the jobs that were on it. The next job gets a new one.
    """

    def __init__(self, server: Server, on_connect: Work | None = None) -> None:
        self._server, self._on_connect = server, on_connect
        self._loop = asyncio.get_running_loop()
        self._pid = os.getpid()
        self._db: Connection | None = None
        self._jobs: deque[_Job] = deque()
        self._task: asyncio.Task[None] | None = None

    def query(self, sql: str, **values: Any) -> asyncio.Future[Rows]:
        return self.submit((sql, values))

    def submit(
        self, work: Statement | Work, then: Callable[[Any], Any] | None = None
    ) -> asyncio.Future[Any]:
        """A function runs in a transaction of its own. `then` maps the outcome, once committed."""
        check_not_forked(self._pid)
        self._jobs.append(job := _Job(work, self._loop.create_future(), then))
        self._task = self._task or self._loop.create_task(self._serve())
        return job.future

    async def close(self) -> None:
        if task := self._task:
            await asyncio.wait([task], timeout=_CLOSING_SECONDS)
            task.cancel()
            await asyncio.wait([task])
        if db := self._db:
            self._db = None
            try:
                # The server would drop the locks by itself, but only some time after we return.
                with suppress(psycopg.Error, TimeoutError):
                    async with asyncio.timeout(2):
                        await db.execute("SELECT pg_advisory_unlock_all()")
            finally:
                await db.close()

    async def _serve(self) -> None:
        group: list[_Job] = []
        try:
            while self._jobs:
                try:
                    db = await self._connection()
                except Exception as error:
                    self._fail([*self._jobs], error)
                    return self._jobs.clear()
                group = [self._jobs.popleft()]
                while len(group) < _GROUP and self._jobs and _can_join(group[0], self._jobs[0]):
                    group.append(self._jobs.popleft())
                await self._run(db, group)
        except asyncio.CancelledError:
            closed = StoreError(f"The store {self._server.name} closed.", ErrorCode.INVALID_STATE)
            self._fail([*group, *self._jobs], closed)
            raise
        finally:
            self._task = None

    async def _connection(self) -> Connection:
        if self._db and _is_up(self._db):
            return self._db
        if self._db:
            await self._db.close()
        self._db = db = await self._server.connect()
        try:
            if self._on_connect:
                await self._on_connect(db)
        except BaseException:
            await db.close()
            raise
        return db

    async def _run(self, db: Connection, group: list[_Job], tries: int = 3) -> None:
        try:
            outcomes = await _transact(db, [job.work for job in group])
        except Exception as error:
            deadlock = isinstance(error, psycopg.errors.DeadlockDetected)
            if db.closed or not (len(group) > 1 or (deadlock and tries)):
                return self._fail(group, error)
            for job in group:  # all were rolled back, and one's fault must not fail the others
                await self._run(db, [job], tries - 1)
        else:
            for job, outcome in zip(group, outcomes, strict=True):
                try:
                    result = job.then(outcome) if job.then else outcome
                    if not job.future.done():
                        job.future.set_result(result)
                except StoreError as refusal:
                    self._fail([job], refusal)
        return None

    def _fail(self, jobs: list[_Job], error: Exception) -> None:
        for job in jobs:
            if not job.future.done():
                job.future.set_exception(self._server.explain(error))


def _can_join(first: _Job, other: _Job) -> bool:
    return not (callable(first.work) or callable(other.work))


def _is_up(db: Connection) -> bool:
    """Notice a server that hung up while we were idle, before anything is sent to it."""
    with suppress(psycopg.Error):
        db.pgconn.consume_input()  # its last words
        db.pgconn.consume_input()  # the end of the stream
    return not db.closed


async def _transact(db: Connection, works: list[Any]) -> list[Any]:
    if callable(works[0]):
        async with db.transaction():
            return [await works[0](db)]
    if len(works) == 1:
        cursors = [await db.execute(*works[0], prepare=True, binary=True)]
    else:
        async with db.pipeline():  # which is one transaction
            cursors = [await db.execute(*work, prepare=True, binary=True) for work in works]
    return [[] if cursor.rownumber is None else await cursor.fetchall() for cursor in cursors]
