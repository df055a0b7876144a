"""The limit on lanes that run at once."""

import asyncio
from collections.abc import Awaitable
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")
_current: ContextVar["Place | None"] = ContextVar("place", default=None)


class Place:
    """One lane's turn under `max_lanes`."""

    def __init__(self, places: asyncio.Semaphore) -> None:
        self._places = places
        self._loop = asyncio.get_running_loop()
        self._held = self._gone = False
        self._lent = 0

    async def take(self) -> None:
        _current.set(self)
        await self._places.acquire()
        if self._held or self._gone or self._lent:
            self._places.release()
        else:
            self._held = True

    def _put_back(self) -> None:
        if self._held:
            self._held = False
            self._places.release()

    def give_up(self) -> None:
        self._gone = True
        self._put_back()


def lending_place(waiting: Awaitable[T]) -> Awaitable[T]:
    """A lane that waits for another holds no place, or parents could shut their children out."""
    place = _current.get()
    if place is None or place._loop is not asyncio.get_running_loop():
        return waiting
    return _lend(place, waiting)


async def _lend(place: Place, waiting: Awaitable[T]) -> T:
    place._lent += 1
    place._put_back()
    try:
        return await waiting
    finally:
        place._lent -= 1
        if not (place._lent or place._gone):
            await place.take()
