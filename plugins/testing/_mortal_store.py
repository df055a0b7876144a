"""A store in memory that can tell what a crash would have left of it."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from olane.kit import Batch
from olane.plugins.stores.memory import MemoryStore
from olane.records import Json, Signal
from olane.testing._process import Process


class _Write(NamedTuple):
    method: str
    arguments: tuple[Any, ...]
    is_synced: bool


class MortalStore(MemoryStore):
    """It calls `reach` before and after each write, which may kill the process."""

    def __init__(self, process: Process, reach: Callable[[str], None]) -> None:
        super().__init__()
        self._process = process
        self._reach = reach
        self._writes: list[_Write] = []  # those before the death

    @property
    def has_unsynced_writes(self) -> bool:
        return bool(self._writes) and not self._writes[-1].is_synced

    async def copy_to(self, other: MemoryStore, *, lose_unsynced: bool) -> None:
        """As in a database's log, a sync covers all the writes before it."""
        writes = list(self._writes)
        while lose_unsynced and writes and not writes[-1].is_synced:
            writes.pop()
        dead_owner = other.connect()
        for method, arguments, _ in writes:
            if method == "append":
                await dead_owner.claim(arguments[0].lane)
                dead_owner.append(*arguments)
            else:
                await getattr(dead_owner, method)(*arguments)
        await dead_owner.close()

    def _before(self) -> None:
        self._reach(f"before write {len(self._writes) + 1} to the store")

    def _after(self, method: str, *arguments: Any, is_synced: bool) -> Awaitable[None] | None:
        if not self._process.is_dead:
            self._writes.append(_Write(method, arguments, is_synced))
            self._reach(f"after write {len(self._writes)} to the store")
        return asyncio.shield(self._process.cleaning_up) if self._process.is_dead else None

    def append(self, batch: Batch) -> Awaitable[None] | None:  # type: ignore[override]
        self._before()
        super().append(batch)
        return self._after("append", batch, is_synced=batch.sync)

    async def signal(self, lane: str, signal: Signal) -> Signal:
        self._before()
        first = await super().signal(lane, signal)
        if stall := self._after("signal", lane, signal, is_synced=True):
            await stall
        return first

    async def unmark(self, lane: str) -> None:
        self._before()
        await super().unmark(lane)
        if stall := self._after("unmark", lane, is_synced=False):
            await stall

    async def put(self, scope: Json, key: str, value: Json | None) -> None:
        self._before()
        await super().put(scope, key, value)
        if stall := self._after("put", scope, key, value, is_synced=True):
            await stall

    async def changed(self) -> None:
        await asyncio.sleep(0.002)
