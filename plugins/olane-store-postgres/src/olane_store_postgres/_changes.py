"""Telling other hosts that something was written, by LISTEN and NOTIFY."""

import asyncio
import uuid
from contextlib import suppress

import psycopg

from olane import StoreError
from olane_store_postgres._server import Server
from olane_store_postgres._session import Session

_GAP_SECONDS = 0.05
_POLL_SECONDS = 0.5  # nobody announces that an owner died, or that a lane is due


class Changes:
    """A notification is only a hint: it carries no data, and losing one costs half a second.

    It is sent after a write and not with it, since PostgreSQL commits the transactions that notify
    one at a time.
    """

    def __init__(self, server: Server, session: Session) -> None:
        self._server, self._session = server, session
        self._loop = asyncio.get_running_loop()
        self._written, self._heard = asyncio.Event(), asyncio.Event()
        self._heard_at = self._loop.time()
        self._name, self._here_too = uuid.uuid4().hex, False
        self._teller = self._loop.create_task(self._tell())
        self._listener = self._loop.create_task(self._listen())

    def announce(self, *, here_too: bool = True) -> None:
        """A host need not be woken by the records of the lanes that it is running."""
        self._here_too |= here_too
        self._written.set()

    async def wait(self) -> None:
        # The caller may have missed a notification while it read, so a recent one cuts the wait.
        quiet = self._loop.time() - self._heard_at
        with suppress(TimeoutError):
            async with asyncio.timeout(min(max(quiet, 2 * _GAP_SECONDS), _POLL_SECONDS)):
                await self._heard.wait()

    async def close(self) -> None:
        self._teller.cancel()
        self._listener.cancel()
        await asyncio.wait([self._teller, self._listener])
        if self._written.is_set():
            await self._notify()

    async def _tell(self) -> None:
        while await self._written.wait():
            self._written.clear()
            await self._notify()
            await asyncio.sleep(_GAP_SECONDS)

    async def _notify(self) -> None:
        skip, self._here_too = "" if self._here_too else self._name, False
        with suppress(StoreError, TimeoutError):
            async with asyncio.timeout(1):
                await self._session.query("SELECT pg_notify('olane', %(skip)s)::text", skip=skip)

    async def _listen(self) -> None:
        while not self._listener.cancelling():  # psycopg may turn a cancellation into its own error
            with suppress(psycopg.Error, OSError, StoreError):
                async with await self._server.connect() as db:
                    await db.execute("LISTEN olane")
                    async for notice in db.notifies():
                        if notice.payload != self._name:
                            self._heard.set()
                            self._heard, self._heard_at = asyncio.Event(), self._loop.time()
            await asyncio.sleep(_POLL_SECONDS)
