"""One poll of the store for all the lanes that a host follows while others run them."""

import asyncio
import contextvars
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import NamedTuple

from olane._journal.store import Progress, Store
from olane._lanes.tracked import TrackedLane

# A poll's cost grows with the lanes that it covers. So does the pause after it, to bound their sum.
_PAUSE_SECONDS_A_LANE = 0.0001


class _Waiter(NamedTuple):
    lane: TrackedLane
    seen: Progress | None
    host_state: object


class Watcher:
    def __init__(self, store: Store, host_state: Callable[[], object]) -> None:
        """When `host_state` changes, every waiter looks for itself."""
        self._store = store
        self._host_state = host_state
        self._waiters: dict[asyncio.Future[Progress | None], _Waiter] = {}
        self._polling: asyncio.Task[None] | None = None

    async def wait(self, lane: TrackedLane, seen: Progress | None) -> Progress | None:
        """Return a lane's progress once it is not as `seen`. With None, the caller must look."""
        if type(self._store).progress is Store.progress:
            await self._store.changed()
            return None
        loop = asyncio.get_running_loop()
        moved: asyncio.Future[Progress | None] = loop.create_future()
        self._waiters[moved] = _Waiter(lane, seen, self._host_state())
        if self._polling is None:
            self._polling = loop.create_task(self._poll(), context=contextvars.Context())
        try:
            return await moved
        finally:
            del self._waiters[moved]
            if not self._waiters and self._polling:
                self._polling.cancel()
                self._polling = None

    async def _poll(self) -> None:
        while True:
            await asyncio.sleep(len(self._waiters) * _PAUSE_SECONDS_A_LANE)
            waiters = dict(self._waiters)
            found: Mapping[str, Progress] = {}
            with suppress(Exception):  # each waiter then meets the error in a read of its own
                await self._store.changed()
                waiters = dict(self._waiters)
                found = await self._store.progress({each.lane.id for each in waiters.values()})
            host_state = self._host_state()
            for moved, waiter in waiters.items():
                progress = found.get(waiter.lane.id)
                if waiter.lane.run or waiter.host_state != host_state:
                    progress = None
                if (progress is None or progress != waiter.seen) and not moved.done():
                    moved.set_result(progress)
