"""Journals in one SQLite file, for any number of processes on one machine."""

import asyncio
import json
import sqlite3
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from attrs import evolve, fields

from olane import ErrorCode, LaneStatus, OwnershipError, StoreError
from olane.kit import Batch, Block, LaneInfo, LaneQuery, Store, now_ms
from olane.plugins.stores.sqlite import _batches, _schema
from olane.plugins.stores.sqlite._liveness import Liveness
from olane.plugins.stores.sqlite._worker import PATIENCE_SECONDS, Mode, Worker
from olane.records import Json, Signal

T = TypeVar("T")
Db = sqlite3.Connection

_COLUMNS = [field.name for field in fields(LaneInfo)]
_SELECT = f"SELECT {', '.join(_COLUMNS)} FROM lanes"
_DOOMED = "id IN (SELECT value FROM json_each(:doomed))"
_RELATIVES = f"""id IN (SELECT parent FROM lanes WHERE {_DOOMED})
    OR parent IN (SELECT value FROM json_each(:doomed))
    OR previous IN (SELECT cid FROM lanes WHERE {_DOOMED})"""
_AFTER_ANY_TEXT = "\U0010ffff"


class SqliteStore(Store):
    def __init__(self, path: Path) -> None:
        self.path = Path(path).resolve()
        self._liveness = Liveness(self.path)
        self._workers: tuple[Worker, Worker] | None = None

    async def open(self) -> None:
        if self._workers:
            raise StoreError("This store is open in another host.", ErrorCode.INVALID_STATE)
        self._liveness = Liveness(self.path)
        # Reads have their own thread, so that they go on while a write waits for the lock.
        self._workers = Worker(self.path, self._liveness), Worker(self.path, self._liveness)
        try:
            await self._write(partial(_schema.prepare, path=self.path), Mode.BARE)
        except BaseException:
            await self.close()
            raise

    async def close(self) -> None:
        workers, self._workers = self._workers, None
        for worker in reversed(workers or ()):
            await worker.close()
        self._liveness.leave()

    def _write(
        self, work: Callable[[Db], T] | Batch, mode: Mode = Mode.SYNCED
    ) -> asyncio.Future[T]:
        return self._open_workers()[0].submit(work, mode)

    def _read(self, work: Callable[[Db], T]) -> asyncio.Future[T]:
        return self._open_workers()[1].submit(work)

    def _rows(self, sql: str, *values: Any) -> asyncio.Future[list[Any]]:
        return self._read(lambda db: db.execute(sql, values).fetchall())

    def _open_workers(self) -> tuple[Worker, Worker]:
        if self._workers is None:
            raise StoreError(f"The store {self.path} is closed.", ErrorCode.INVALID_STATE)
        return self._workers

    def append(self, batch: Batch) -> asyncio.Future[None]:
        return self._write(batch, Mode.SYNCED if batch.sync else Mode.WRITE)

    async def restore(self, batches: Sequence[Batch]) -> None:
        def work(db: Db) -> None:
            owner = self._liveness.join()
            for batch in batches:
                _batches.append_all(db, [evolve(batch, release=True)], owner)

        await self._write(work)

    async def read(self, lane: str, position: int = 0) -> Sequence[Block]:
        return await self._read(lambda db: _batches.read(db, lane, position))

    async def read_shared(self, cid: bytes) -> bytes | None:
        rows = await self._rows("SELECT data FROM shared WHERE cid = ?", cid)
        return rows[0][0] if rows else None

    async def info(self, ref: str) -> LaneInfo | None:
        found = await self._infos(f"{_SELECT} WHERE id = :ref OR cid = :ref", {"ref": ref})
        return found[0] if found else None

    def _infos(self, sql: str, values: Mapping[str, Any]) -> asyncio.Future[list[LaneInfo]]:
        return self._read(lambda db: [_info(row) for row in db.execute(sql, values).fetchall()])

    async def lanes(self, query: LaneQuery) -> Sequence[LaneInfo]:
        wanted = query.equalities()
        terms, values = [f"{name} = :{name}" for name in wanted], wanted
        if query.rerun_on_start:
            terms.append("rerun_on_start = 1")  # spelt out, or SQLite passes its index over
        if query.prefix:
            terms.append("(id BETWEEN :low AND :high OR cid BETWEEN :low AND :high)")
            values |= {"low": query.prefix, "high": query.prefix + _AFTER_ANY_TEXT}
        if query.before is not None:
            terms.append("number < (SELECT number FROM lanes WHERE id = :before)")
        values |= {"before": query.before, "limit": -1 if query.limit is None else query.limit}
        sql = f"{_SELECT} WHERE {' AND '.join(terms) or 1} ORDER BY number DESC LIMIT :limit"
        return await self._infos(sql, values)

    async def claim(self, lane: str) -> bool:
        def is_free(db: Db) -> bool:
            row = db.execute("SELECT owner FROM lanes WHERE id = ?", (lane,)).fetchone()
            return bool(row) and (row[0] == self._liveness.name or not self._liveness.lives(row[0]))

        def take(db: Db) -> bool:
            if free := is_free(db):
                sql = "UPDATE lanes SET owner = ?, claims = coalesce(claims, 0) + 1 WHERE id = ?"
                db.execute(sql, (self._liveness.join(), lane))
            return free

        return await self._read(is_free) and await self._write(take, Mode.WRITE)

    async def release(self, lane: str) -> None:
        sql = "UPDATE lanes SET owner = NULL WHERE id = ? AND owner = ?"
        await self._write(
            lambda db: db.execute(sql, (lane, self._liveness.name)).rowcount, Mode.WRITE
        )

    async def claimable(self, nodes: Collection[str], limit: int) -> Sequence[str]:
        names = json.dumps(list(nodes))

        def work(db: Db) -> list[str]:
            ready = (
                "FROM lanes WHERE node IN (SELECT value FROM json_each(?))"
                " AND wake <= ? AND blocked IS NULL"
            )
            owners = db.execute(f"SELECT DISTINCT owner {ready}", (names, now := now_ms()))
            dead = [owner for (owner,) in owners.fetchall() if not self._liveness.lives(owner)]
            rows = dead and db.execute(
                f"SELECT id {ready}"
                " AND (owner IS NULL OR owner IN (SELECT value FROM json_each(?)))"
                " ORDER BY +number LIMIT ?",
                (names, now, json.dumps(dead), limit),
            )
            return [lane for (lane,) in rows]

        return await self._read(work)

    async def blocked_since(self, number: int, limit: int) -> Sequence[tuple[int, LaneInfo]]:
        sql = (
            f"SELECT blocking, {', '.join(_COLUMNS)} FROM lanes"
            " WHERE blocked IS NOT NULL AND blocking > ? ORDER BY blocking LIMIT ?"
        )
        return [(row[0], _info(row[1:])) for row in await self._rows(sql, number, limit)]

    async def signal(self, lane: str, signal: Signal) -> Signal:
        def work(db: Db) -> Signal:
            if not (row := db.execute("SELECT number FROM lanes WHERE id = ?", (lane,)).fetchone()):
                raise StoreError(f"No lane {lane!r}.", ErrorCode.NOT_FOUND)
            key = row[0], signal.id
            if first := db.execute(
                "SELECT value FROM signals WHERE lane = ? AND id = ?", key
            ).fetchone():
                return Signal(signal.id, first[0])
            db.execute("INSERT INTO signals VALUES (?, ?, ?)", (*key, signal.value))
            db.execute("UPDATE lanes SET blocked = NULL WHERE number = ?", row)
            db.execute(
                "WITH RECURSIVE line (id) AS"
                " (VALUES (?) UNION SELECT parent FROM lanes JOIN line USING (id))"
                " UPDATE lanes SET signalled = 1, claims = coalesce(claims, 0) WHERE id IN line",
                (lane,),
            )
            return signal

        return await self._write(work)

    async def signals(self, lane: str) -> Sequence[Signal]:
        sql = (
            "SELECT signals.id, value FROM signals JOIN lanes ON lane = number"
            " WHERE lanes.id = ? ORDER BY signals.rowid"
        )
        return [Signal(*row) for row in await self._rows(sql, lane)]

    async def unmark(self, lane: str) -> None:
        sql = "UPDATE lanes SET signalled = 0 WHERE id = ? AND signalled"
        await self._write(lambda db: db.execute(sql, (lane,)).rowcount, Mode.WRITE)

    async def owned_with(self, signal_id: str) -> Sequence[str]:
        sql = (
            "SELECT lanes.id FROM lanes CROSS JOIN signals ON lane = number"
            " WHERE owner = ? AND signals.id = ?"
        )
        return [lane for (lane,) in await self._rows(sql, self._liveness.name, signal_id)]

    async def delete(self, lanes: Collection[str]) -> None:
        doomed = {"doomed": json.dumps(list(lanes))}

        def work(db: Db) -> None:
            sql = f"SELECT number, id, owner FROM lanes WHERE {_DOOMED}"
            rows = db.execute(sql, doomed).fetchall()
            for _, lane, owner in rows:
                if self._liveness.lives(owner):
                    raise OwnershipError(f"Lane {lane} is running.")
            found = db.execute(f"{_SELECT} WHERE {_DOOMED}", doomed).fetchall()
            relatives = db.execute(f"{_SELECT} WHERE {_RELATIVES}", doomed).fetchall()
            self.check_deletable(lanes, map(_info, found), map(_info, relatives))
            for number, _, _ in rows:
                _erase(db, number)

        await self._write(work)
        try:
            await self._scrub()
        except StoreError as error:
            raise StoreError(
                f"The lanes are deleted, but their text may stay until the next delete. {error}"
            ) from error

    async def _scrub(self) -> None:
        # secure_delete is not enough: moving rows between pages leaves copies in unused space.
        await self._write(lambda db: db.execute("VACUUM").fetchall(), Mode.BARE)
        deadline = time.monotonic() + PATIENCE_SECONDS
        # The wait for readers of the old pages is here, so that other writes go on meanwhile.
        while await self._write(_log_is_in_use, Mode.BARE):
            if time.monotonic() > deadline:
                raise StoreError(f"Another program keeps reading {self.path}.")
            await asyncio.sleep(0.05)

    async def put(self, scope: Json, key: str, value: Json | None) -> None:
        def work(db: Db) -> None:
            db.execute("DELETE FROM named_values WHERE scope = ? AND key = ?", (scope, key))
            if value is not None:
                db.execute("INSERT INTO named_values VALUES (?, ?, ?)", (scope, key, value))

        await self._write(work)

    async def get(self, scope: Json, key: str) -> Json | None:
        rows = await self._rows(
            "SELECT value FROM named_values WHERE scope = ? AND key = ?", scope, key
        )
        return rows[0][0] if rows else None

    async def keys(self, scope: Json, prefix: str) -> Sequence[str]:
        sql = "SELECT key FROM named_values WHERE scope = ? AND key BETWEEN ? AND ? ORDER BY key"
        return [key for (key,) in await self._rows(sql, scope, prefix, prefix + _AFTER_ANY_TEXT)]

    async def usage(self) -> Mapping[str, int]:
        (row,) = await self._rows(
            "SELECT (SELECT count(*) FROM lanes), (SELECT count(*) FROM named_values),"
            " page_count * page_size FROM pragma_page_count, pragma_page_size"
        )
        return dict(zip(("lanes", "values", "bytes"), row, strict=True))


def _info(row: Sequence[Any]) -> LaneInfo:
    found = dict(zip(_COLUMNS, row, strict=True))
    found |= {name: bool(found[name]) for name in ("held", "rerun_on_start", "signalled")}
    found["status"] = LaneStatus(found["status"])
    return LaneInfo(**found)


def _erase(db: Db, number: int) -> None:
    db.execute(
        "DELETE FROM shared WHERE cid IN (SELECT cid FROM shared_uses WHERE lane = :number) AND NOT"
        " EXISTS (SELECT 1 FROM shared_uses WHERE cid = shared.cid AND lane != :number)",
        {"number": number},
    )
    db.execute("DELETE FROM shared_uses WHERE lane = ?", (number,))
    db.execute("DELETE FROM signals WHERE lane = ?", (number,))
    db.execute("DELETE FROM batches WHERE lane = ?", (number,))
    db.execute("DELETE FROM lanes WHERE number = ?", (number,))


def _log_is_in_use(db: Db) -> bool:
    """Empty the write-ahead log, unless a reader still needs it."""
    return bool(db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0])
