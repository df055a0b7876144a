"""Journals in one SQLite file, for any number of processes on one machine."""

import asyncio
import sqlite3
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from attrs import evolve

from olane import ErrorCode, StoreError
from olane.kit import Batch, Block, CostQuery, CostRow, LaneInfo, LaneQuery, Progress, Store
from olane.plugins.stores.sqlite import _batches, _deleting, _index, _schema
from olane.plugins.stores.sqlite._index import COLUMNS, SELECT, info_of
from olane.plugins.stores.sqlite._liveness import Liveness
from olane.plugins.stores.sqlite._scrubbing import Scrubber
from olane.plugins.stores.sqlite._worker import Mode, Worker
from olane.records import Json, Signal

T = TypeVar("T")
Db = sqlite3.Connection

_PAUSE_SECONDS = 0.005  # between the steps of a purge, for other processes to write in
_AFTER_ANY_TEXT = "\U0010ffff"


class SqliteStore(Store):
    has_threads = True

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
        rows = await self._rows(
            f"SELECT data FROM shared WHERE cid = ? AND {_deleting.IS_USED}", cid
        )
        return rows[0][0] if rows else None

    async def info(self, ref: str) -> LaneInfo | None:
        found = await self._infos(f"{SELECT} WHERE id = :ref OR cid = :ref", {"ref": ref})
        return found[0] if found else None

    def _infos(self, sql: str, values: Mapping[str, Any]) -> asyncio.Future[list[LaneInfo]]:
        return self._read(lambda db: [info_of(row) for row in db.execute(sql, values).fetchall()])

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
        order = "turn" if query.thread and query.scope else "number"
        sql = f"{SELECT} WHERE {' AND '.join(terms) or 1} ORDER BY {order} DESC LIMIT :limit"
        return await self._infos(sql, values)

    async def costs(self, query: CostQuery) -> Sequence[CostRow]:
        return await self._read(lambda db: _index.costs(db, query))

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

    async def has_other_owners(self) -> bool:
        return await self._read(lambda _: self._liveness.others_live())

    async def claimable(self, nodes: Collection[str], limit: int) -> Sequence[str]:
        return await self._read(lambda db: _index.claimable(db, nodes, limit, self._liveness))

    async def progress(self, lanes: Collection[str]) -> Mapping[str, Progress]:
        return await self._read(lambda db: _index.progress(db, lanes, self._liveness))

    async def blocked_since(self, number: int, limit: int) -> Sequence[tuple[int, LaneInfo]]:
        sql = (
            f"SELECT blocking, {', '.join(COLUMNS)} FROM lanes"
            " WHERE blocked IS NOT NULL AND blocking > ? ORDER BY blocking LIMIT ?"
        )
        return [(row[0], info_of(row[1:])) for row in await self._rows(sql, number, limit)]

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
        sql = (
            "UPDATE lanes SET signalled = 0"
            " WHERE id = ? AND signalled AND owner = ? AND status != 'waiting'"
        )
        await self._write(
            lambda db: db.execute(sql, (lane, self._liveness.name)).rowcount, Mode.WRITE
        )

    async def owned_with(self, signal_id: str) -> Sequence[str]:
        sql = (
            "SELECT lanes.id FROM lanes CROSS JOIN signals ON lane = number"
            " WHERE owner = ? AND signals.id = ?"
        )
        return [lane for (lane,) in await self._rows(sql, self._liveness.name, signal_id)]

    async def delete(self, lanes: Collection[str]) -> None:
        await self._write(lambda db: _deleting.delete(db, lanes, self._liveness))

    async def purge(self) -> None:
        try:
            await self._drop_journals()
            await self._drop_shared_blocks()
            await self._scrub()
        except StoreError as error:
            raise StoreError(
                f"The lanes are deleted, but their text may stay until the next prune. {error}"
            ) from error

    async def _drop_journals(self) -> None:
        has_more = True
        while has_more:
            has_more = await self._write(_deleting.drop_some_journals, Mode.WRITE)
            await asyncio.sleep(_PAUSE_SECONDS)
            await self._give_space_back()  # at once: SQLite is slow at it with many free pages

    async def _drop_shared_blocks(self) -> None:
        """A large file at a time, since the log must hold the zeros that take its place."""
        for cids in await self._read(_deleting.unused_shared_blocks):
            await self._write(partial(_deleting.drop_shared_blocks, cids=cids), Mode.WRITE)
            await asyncio.sleep(_PAUSE_SECONDS)
            await self._give_space_back()

    async def _give_space_back(self) -> None:
        has_more = True
        while has_more:
            has_more = await self._write(_deleting.give_some_space_back, Mode.BARE)
            await asyncio.sleep(_PAUSE_SECONDS)

    async def _scrub(self) -> None:
        """On a thread of its own, since it reads the whole file."""
        scrubber = Scrubber(self.path)
        worker = Worker(self.path, self._liveness)
        try:
            await worker.submit(scrubber.run)
        finally:
            scrubber.stop()
            await worker.close()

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
