"""Journals in PostgreSQL, for hosts on any number of machines.

An owner is a connection. It holds one advisory lock, whose key is on each of its lanes, and it
makes all their writes. So whoever has lost the lock has lost the means to write as well.
"""

import asyncio
import secrets
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from attrs import evolve

from olane import ErrorCode, OwnershipError, StoreError
from olane.kit import Batch, Block, CostQuery, CostRow, LaneInfo, LaneQuery, Progress, Store, now_ms
from olane.records import Json, Signal
from olane_store_postgres import _schema
from olane_store_postgres._changes import Changes
from olane_store_postgres._rows import COLUMNS, ME, info_of, name_of, writing
from olane_store_postgres._server import SYNC, Connection, Server
from olane_store_postgres._session import Rows, Session, Statement, Work

__all__ = ["PostgresStore"]

_SELECT = f"SELECT {', '.join(COLUMNS)} FROM lanes"
_NUMBER = "(SELECT number FROM lanes WHERE id = %(lane)s)"
_IN_SCOPE = "sha256(scope) = sha256(%(scope)s)"
_THE_VALUE = f"{_IN_SCOPE} AND sha256(key) = sha256(%(key)s)"
# True of a lane with no living owner. On the owner's own connection it is true of its lanes too.
_FREE = "(owner IS NULL OR pg_try_advisory_xact_lock_shared(owner))"

# With `wake = 0 ORDER BY number`, the planner would walk through every lane that has ended.
_CLAIMABLE = f"""
SELECT id FROM unnest(%(nodes)s::text[]) AS wanted (name), LATERAL (
    (SELECT id, number FROM lanes WHERE node = name AND wake <= 0 AND blocked IS NULL AND {_FREE}
     ORDER BY wake, number LIMIT %(limit)s)
    UNION ALL
    (SELECT id, number FROM lanes
     WHERE node = name AND wake BETWEEN 1 AND %(now)s AND blocked IS NULL AND {_FREE}
     ORDER BY wake, number LIMIT %(limit)s)
) AS ready ORDER BY number LIMIT %(limit)s
"""
_PROGRESS = f"""
SELECT id, (SELECT max(position) + 1 FROM blocks WHERE lane = number), NOT {_FREE},
    concat_ws(' ', number, claims, signalled, wake <= %(now)s, blocked IS NULL)
FROM lanes WHERE id = ANY (%(ids)b::text[])
"""
# A lane with no `spending` counts as in `LaneInfo.cost_rows`.
_COSTS = """
SELECT (entry ->> 0)::bigint, entry ->> 1, node, scope,
    sum((entry ->> 2)::numeric), sum((entry ->> 3)::numeric), sum((entry ->> 4)::integer)
FROM lanes, jsonb_array_elements(coalesce(
    spending::jsonb, jsonb_build_array(jsonb_build_array(updated / 86400000, '', tokens, 0, 1))
)) AS entry
WHERE (entry ->> 0)::bigint BETWEEN %(first_day)s AND %(last_day)s AND {}
GROUP BY 1, 2, 3, 4
"""
_SIGNAL = f"""
WITH RECURSIVE kept AS (
    INSERT INTO signals (lane, id, value)
    SELECT number, %(id)s, %(value)s FROM lanes WHERE id = %(lane)s FOR KEY SHARE
    ON CONFLICT DO NOTHING RETURNING lane
), line (id) AS (
    SELECT lanes.id FROM kept JOIN lanes ON number = lane
    UNION SELECT parent FROM lanes JOIN line USING (id)
), marked AS (
    UPDATE lanes SET signalled = true, claims = coalesce(claims, 0),
        blocked = CASE WHEN id != %(lane)s THEN blocked END
    WHERE id = ANY (ARRAY (SELECT id FROM line)))
SELECT {SYNC}
"""
_RELATIVES = f"""{_SELECT}
WHERE id = ANY (%(parents)s) OR parent = ANY (%(ids)s)
    OR previous = ANY (%(ids)s) OR previous = ANY (%(cids)s)
"""
_ERASE = """
WITH lanes AS (DELETE FROM lanes WHERE number = ANY (%(numbers)s)),
blocks AS (DELETE FROM blocks WHERE lane = ANY (%(numbers)s))
DELETE FROM signals WHERE lane = ANY (%(numbers)s)
"""
_ERASE_SHARED = f"""
WITH uses AS (DELETE FROM shared_uses WHERE lane = ANY (%(numbers)s) RETURNING cid),
unused AS (
    DELETE FROM shared WHERE cid IN (SELECT cid FROM uses) AND NOT EXISTS
    (SELECT FROM shared_uses WHERE cid = shared.cid AND lane != ALL (%(numbers)s)))
SELECT {SYNC}
"""


class _Open(NamedTuple):
    owner: Session
    reader: Session  # so that reads go on while a write waits for the disk
    changes: Changes


async def _become_owner(db: Connection) -> None:
    await db.execute(
        "SELECT pg_advisory_lock(%(key)s::bigint), set_config('olane.owner', %(key)s::text, false),"
        " set_config('plan_cache_mode', 'force_generic_plan', false)",  # each finds rows by key
        {"key": secrets.randbits(63)},
    )


class PostgresStore(Store):
    has_threads = True

    def __init__(self, url: str) -> None:
        self._server = Server(url)
        self._parts: _Open | None = None

    async def open(self) -> None:
        if self._parts:
            raise StoreError("This store is open in another host.", ErrorCode.INVALID_STATE)
        owner, reader = Session(self._server, _become_owner), Session(self._server)
        self._parts = _Open(owner, reader, Changes(self._server, reader))
        try:
            await owner.submit(_schema.prepare)
        except BaseException:
            await self.close()
            raise

    async def close(self) -> None:
        parts, self._parts = self._parts, None
        if parts:
            await parts.owner.close()
            await parts.changes.close()
            await parts.reader.close()

    @property
    def _open(self) -> _Open:
        if self._parts is None:
            raise StoreError(f"The store {self._server.name} is closed.", ErrorCode.INVALID_STATE)
        return self._parts

    def _read(self, sql: str, **values: Any) -> asyncio.Future[Rows]:
        return self._open.reader.query(sql, **values)

    def _write(self, work: Statement | Work) -> asyncio.Future[None]:
        changes = self._open.changes
        return self._open.owner.submit(work, lambda _: changes.announce())

    def append(self, batch: Batch) -> asyncio.Future[None]:
        owner, _, changes = self._open

        def then(rows: Rows) -> None:
            _check_written(batch, rows)
            changes.announce(here_too=batch.release)

        return owner.submit(writing(batch), then)

    async def restore(self, batches: Sequence[Batch]) -> None:
        async def work(db: Connection) -> None:
            for batch in batches:
                written = await db.execute(*writing(evolve(batch, sync=True, release=True)))
                _check_written(batch, await written.fetchall())

        await self._write(work)

    async def read(self, lane: str, position: int = 0) -> Sequence[Block]:
        sql = f"SELECT cid, data FROM blocks WHERE lane = {_NUMBER} AND position >= %(first)s"
        return await self._read(f"{sql} ORDER BY position", lane=name_of(lane), first=position)

    async def read_shared(self, cid: bytes) -> bytes | None:
        rows = await self._read("SELECT data FROM shared WHERE cid = %(cid)s", cid=cid)
        return rows[0][0] if rows else None

    async def info(self, ref: str) -> LaneInfo | None:
        rows = await self._read(f"{_SELECT} WHERE id = %(ref)s OR cid = %(ref)s", ref=name_of(ref))
        return info_of(rows[0]) if rows else None

    async def lanes(self, query: LaneQuery) -> Sequence[LaneInfo]:
        values = query.equalities()
        terms = [_IN_SCOPE if name == "scope" else f"{name} = %({name})s" for name in values]
        values |= {key: name_of(str(text)) for key, text in values.items() if isinstance(text, str)}
        if query.scope is not None:
            values["scope"] = query.scope.encode()
        if query.prefix:
            terms.append("(starts_with(id, %(prefix)s) OR starts_with(cid, %(prefix)s))")
            values["prefix"] = name_of(query.prefix)
        if query.before is not None:
            terms.append(f"number < {_NUMBER}")
            values["lane"] = name_of(query.before)
        order = "turn" if query.thread and query.scope else "number"
        sql = (
            f"{_SELECT} WHERE {' AND '.join(terms) or 'true'} ORDER BY {order} DESC LIMIT %(most)s"
        )

        async def work(db: Connection) -> list[LaneInfo]:
            # Not prepared, since which index is best depends on the values.
            found = await db.execute(sql, values | {"most": query.limit}, prepare=False)
            return [info_of(row) for row in await found.fetchall()]

        infos: list[LaneInfo] = await self._open.reader.submit(work)
        return infos

    async def costs(self, query: CostQuery) -> Sequence[CostRow]:
        values: dict[str, Any] = {"first_day": query.first_day, "last_day": query.last_day}
        terms = ["true"]
        if query.scope is not None:
            terms.append(_IN_SCOPE)
            values["scope"] = query.scope.encode()
        if query.node is not None:
            terms.append("node = %(node)s")
            values["node"] = name_of(query.node)
        rows = await self._read(_COSTS.format(" AND ".join(terms)), **values)
        return [
            CostRow(day, model, node, scope.decode(), int(tokens), int(nanodollars), unpriced)
            for day, model, node, scope, tokens, nanodollars, unpriced in rows
        ]

    async def claim(self, lane: str) -> bool:
        sql = (
            f"UPDATE lanes SET owner = {ME}, claims = coalesce(claims, 0) + 1"
            f" WHERE id = %(lane)s AND {_FREE} RETURNING true"
        )
        return bool(await self._open.owner.query(sql, lane=name_of(lane)))

    async def release(self, lane: str) -> None:
        sql = f"UPDATE lanes SET owner = NULL WHERE id = %(lane)s AND owner = {ME}"
        await self._write((sql, {"lane": name_of(lane)}))

    async def claimable(self, nodes: Collection[str], limit: int) -> Sequence[str]:
        rows = await self._read(_CLAIMABLE, nodes=list(set(nodes)), limit=limit, now=now_ms())
        return [lane for (lane,) in rows]

    async def progress(self, lanes: Collection[str]) -> Mapping[str, Progress]:
        rows = await self._read(_PROGRESS, ids=[name_of(lane) for lane in lanes], now=now_ms())
        return {lane: Progress(length, has_owner, stamp) for lane, length, has_owner, stamp in rows}

    async def blocked_since(self, number: int, limit: int) -> Sequence[tuple[int, LaneInfo]]:
        sql = (
            f"SELECT blocking, {', '.join(COLUMNS)} FROM lanes WHERE blocked IS NOT NULL"
            " AND blocking > %(number)s ORDER BY blocking LIMIT %(most)s"
        )
        rows = await self._read(sql, number=number, most=limit)
        return [(row[0], info_of(row[1:])) for row in rows]

    async def signal(self, lane: str, signal: Signal) -> Signal:
        values = {"lane": name_of(lane), "id": signal.id.encode()}
        await self._write((_SIGNAL, values | {"value": signal.value.encode()}))
        sql = f"SELECT value FROM signals WHERE lane = {_NUMBER} AND sha256(id) = sha256(%(id)s)"
        if not (rows := await self._read(sql, **values)):
            raise StoreError(f"No lane {lane!r}.", ErrorCode.NOT_FOUND)
        return Signal(signal.id, rows[0][0].decode())

    async def signals(self, lane: str) -> Sequence[Signal]:
        sql = f"SELECT id, value FROM signals WHERE lane = {_NUMBER} ORDER BY number"
        rows = await self._read(sql, lane=name_of(lane))
        return [Signal(name.decode(), value.decode()) for name, value in rows]

    async def unmark(self, lane: str) -> None:
        sql = (
            "UPDATE lanes SET signalled = false"
            f" WHERE id = %(lane)s AND signalled AND owner = {ME} AND status != 'waiting'"
        )
        await self._open.owner.query(sql, lane=name_of(lane))

    async def owned_with(self, signal_id: str) -> Sequence[str]:
        sql = (
            f"SELECT id FROM lanes WHERE owner = {ME} AND (SELECT true FROM signals"
            " WHERE lane = lanes.number AND sha256(signals.id) = sha256(%(id)s))"
        )
        return [lane for (lane,) in await self._open.owner.query(sql, id=signal_id.encode())]

    async def changed(self) -> None:
        await (self._parts.changes.wait() if self._parts else super().changed())

    async def delete(self, lanes: Collection[str]) -> None:
        async def work(db: Connection) -> None:
            locked = await db.execute(
                f"SELECT number, owner IS DISTINCT FROM {ME} AND {_FREE}, {', '.join(COLUMNS)}"
                " FROM lanes WHERE id = ANY (%s) ORDER BY number FOR UPDATE",
                [[name_of(lane) for lane in lanes]],
            )
            if not (rows := await locked.fetchall()):
                return
            for _, free, lane, *_ in rows:
                if not free:
                    raise OwnershipError(f"Lane {lane} is running.")
            found = [info_of(row[2:]) for row in rows]
            self.check_deletable(lanes, found, await _relatives_of(db, found))
            numbers = {"numbers": [row[0] for row in rows]}
            await db.execute(_ERASE, numbers, prepare=False)
            # Or a block could go just as another lane finds it there and begins to use it.
            await db.execute("LOCK TABLE shared IN EXCLUSIVE MODE")
            await db.execute(_ERASE_SHARED, numbers, prepare=False)

        await self._write(work)

    async def put(self, scope: Json, key: str, value: Json | None) -> None:
        change = (
            f"DELETE FROM named_values WHERE {_THE_VALUE}"
            if value is None
            else "INSERT INTO named_values VALUES (%(scope)s, %(key)s, %(value)s)"
            " ON CONFLICT (sha256(scope), sha256(key)) DO UPDATE SET value = excluded.value"
        )
        values = {"scope": scope.encode(), "key": key.encode(), "value": (value or "").encode()}
        await self._write((f"WITH change AS ({change}) SELECT {SYNC}", values))

    async def get(self, scope: Json, key: str) -> Json | None:
        sql = f"SELECT value FROM named_values WHERE {_THE_VALUE}"
        rows = await self._read(sql, scope=scope.encode(), key=key.encode())
        return rows[0][0].decode() if rows else None

    async def keys(self, scope: Json, prefix: str) -> Sequence[str]:
        sql = (
            f"SELECT key FROM named_values WHERE {_IN_SCOPE}"
            " AND substr(key, 1, length(%(prefix)s)) = %(prefix)s ORDER BY key"
        )
        rows = await self._read(sql, scope=scope.encode(), prefix=prefix.encode())
        return [key.decode() for (key,) in rows]

    async def usage(self) -> Mapping[str, int]:
        (row,) = await self._read(
            "SELECT (SELECT count(*) FROM lanes), (SELECT count(*) FROM named_values),"
            " sum(pg_total_relation_size(oid))::bigint FROM pg_class"
            " WHERE relnamespace = 'olane'::regnamespace AND relkind = 'r'"
        )
        return dict(zip(("lanes", "values", "bytes"), row, strict=True))


async def _relatives_of(db: Connection, lanes: Sequence[LaneInfo]) -> list[LaneInfo]:
    """In a statement of its own, to see those that were stored while a lock was waited for."""
    values = {
        "parents": [info.parent for info in lanes if info.parent],
        "ids": [info.id for info in lanes],
        "cids": [info.cid for info in lanes],
    }
    found = await db.execute(_RELATIVES, values, prepare=False)
    return [info_of(row) for row in await found.fetchall()]


def _check_written(batch: Batch, rows: Rows) -> None:
    if rows and (gone := rows[0][0]):
        raise StoreError(f"No lane {gone!r}.", ErrorCode.NOT_FOUND)
    if not rows:
        raise OwnershipError(
            f"Lane {batch.lane} is not this host's to write at {batch.position}. A host loses its "
            "lanes with its connection to the store."
            if batch.position
            else f"Lane {batch.lane} is already stored."
        )
