"""The limit on lanes that run at once."""

import asyncio
from collections.abc import Awaitable
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")
_current: ContextVar["Slot | None"] = ContextVar("slot", default=None)


class Slot:
    """One lane's turn under `max_lanes`."""

    def __init__(self, slots: asyncio.Semaphore) -> None:
        self.loop = asyncio.get_running_loop()
        self._slots = slots
        self._is_held = False
        self._is_closed = False
        self._waits = 0
        self._turn: asyncio.Lock | None = None

    async def acquire(self) -> None:
        _current.set(self)
        await self._slots.acquire()
        if self._is_held or self._is_closed or self._waits:
            self._slots.release()
        else:
            self._is_held = True

    def close(self) -> None:
        self._is_closed = True
        self._release()

    async def released_during(self, waiting: Awaitable[T]) -> T:
        self._waits += 1
        self._release()
        try:
            return await waiting
        finally:
            self._waits -= 1
            if not (self._waits or self._is_closed):
                await self._acquire_again()

    async def _acquire_again(self) -> None:
        """One branch at a time, or a second would queue for the slot that the first has got."""
        self._turn = self._turn or asyncio.Lock()
        async with self._turn:
            if not (self._is_held or self._waits or self._is_closed):
                await self.acquire()

    def _release(self) -> None:
        if self._is_held:
            self._is_held = False
            self._slots.release()


def slot_released(waiting: Awaitable[T]) -> Awaitable[T]:
    """A lane that waits for another frees its slot, or parents could shut their children out."""
    slot = _current.get()
    if slot is None or slot.loop is not asyncio.get_running_loop():
        return waiting
    return slot.released_during(waiting)
