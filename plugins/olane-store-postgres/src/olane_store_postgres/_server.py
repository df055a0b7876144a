"""Where the server is, and how a connection to it is set up."""

import asyncio
import os
from typing import Any, TypeAlias

import psycopg
from psycopg.conninfo import conninfo_to_dict

from olane import ErrorCode, StoreError
from olane.kit import redacted_message
from olane_store_postgres import _forks

Connection: TypeAlias = psycopg.AsyncConnection[tuple[Any, ...]]

SYNC = "set_config('synchronous_commit', current_setting('olane.synced'), true)"
"""Selecting this makes a transaction wait for the disk, and for any synchronous standby."""

_POOLER_PROBES = 5
# Each end gives the other up after 25 s of silence, where the system's default is two hours.
_DEFAULTS: dict[str, Any] = {
    "fallback_application_name": "olane",
    "connect_timeout": "10",
    "keepalives_idle": "10",
    "keepalives_interval": "5",
    "keepalives_count": "3",
    "tcp_user_timeout": "25000",
    "target_session_attrs": "read-write",
}
_SETTINGS = """
SET tcp_keepalives_idle = 10; SET tcp_keepalives_interval = 5; SET tcp_keepalives_count = 3;
SET tcp_user_timeout = 25000;
SET idle_session_timeout = 0; SET idle_in_transaction_session_timeout = 60000;
SET default_transaction_isolation = 'read committed'; SET search_path = olane;
-- Or a plan that was prepared while the tables were small would go on reading them whole.
SET enable_seqscan = off; SET jit = off;
SELECT set_config(
    'olane.synced', coalesce(nullif(current_setting('synchronous_commit'), 'off'), 'on'), false);
SET synchronous_commit = off
"""


class Server:
    def __init__(self, url: str) -> None:
        self._options = given = _parse(url)
        host, database = (
            given.get(key) or os.environ.get(variable, "")
            for key, variable in (("host", "PGHOST"), ("dbname", "PGDATABASE"))
        )
        self.name = f"postgresql://{host}/{database}"
        self._checking = asyncio.Lock()
        self._keeps_sessions = False

    async def connect(self) -> Connection:
        async with self._checking:
            if not self._keeps_sessions:
                return await self._set_up(await self._connect(), check=True)
        return await self._set_up(await self._connect())

    async def _connect(self) -> Connection:
        options: dict[str, Any] = _DEFAULTS | self._options | {"client_encoding": "utf8"}
        return await _forks.connect(autocommit=True, **options)

    async def _set_up(self, db: Connection, *, check: bool = False) -> Connection:
        try:
            if check:  # first, or the settings would stay on a connection that others get
                await self._check_keeps_sessions(db)
            await db.execute(_SETTINGS)
        except BaseException:
            await db.close()
            raise
        return db

    async def _check_keeps_sessions(self, db: Connection) -> None:
        """Ownership is a session's lock, so a pooler must give each client a backend of its own."""
        if await _backend_of(db) != db.info.backend_pid:  # a pooler makes that number up
            ours, theirs = set(), set()
            async with await self._connect() as other:
                for _ in range(_POOLER_PROBES):
                    # Twice in a row, for a pooler that takes two backends in turn.
                    ours |= {await _backend_of(db), await _backend_of(db)}
                    theirs.add(await _backend_of(other))
            if len(ours) > 1 or len(theirs) > 1 or ours == theirs:
                raise StoreError(
                    f"The store {self.name} is behind a pooler in transaction or statement mode, "
                    "where two hosts could run one lane. Connect to PostgreSQL directly, or set "
                    "the pooler to session mode.",
                    ErrorCode.NOT_CONFIGURED,
                )
        self._keeps_sessions = True

    def explain(self, error: Exception) -> StoreError:
        if isinstance(error, StoreError):
            return error
        # Only the first line of the server's message: its details can quote a row.
        said = isinstance(error, psycopg.Error) and error.diag.message_primary
        cause = " ".join(redacted_message(said or error).split())
        return StoreError(f"The store {self.name} failed: {cause}")


async def _backend_of(db: Connection) -> int:
    found = await db.execute("SELECT pg_backend_pid()", prepare=False)
    ((pid,),) = await found.fetchall()
    return int(pid)


def _parse(url: str) -> dict[str, Any]:
    rest = url.strip().partition(":")[2]
    # libpq would take part of such a password for the host's name, and quote it in its errors.
    if not set(rest[2:].rpartition("@")[0]) & set("@/?"):
        try:
            return conninfo_to_dict(f"postgresql:{rest or '//'}")
        except (psycopg.Error, UnicodeError):
            pass
    raise StoreError(
        "The store's URL is not of the form postgresql://USER:PASSWORD@HOST:PORT/DATABASE?OPTION="
        "VALUE, with libpq's options. Inside any part, write @ / ? % & as %40 %2F %3F %25 %26.",
        ErrorCode.NOT_CONFIGURED,
    )
