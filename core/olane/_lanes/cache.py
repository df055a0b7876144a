"""The lanes that a host has in memory. One that waits leaves only its objects there."""

import asyncio
import heapq
from collections import deque
from collections.abc import Collection
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from olane._journal.journal import Journal
from olane._journal.store import LaneInfo, Store
from olane._lanes.tracked import TrackedLane
from olane.records import LaneStatus

_LONGEST_GAP_SECONDS = 3600


class _Pin(NamedTuple):
    created: int  # an id can be used again after a delete
    objects: dict[str, Any]


class LaneCache:
    def __init__(self, store: Store) -> None:
        self.recent: deque[TrackedLane] = deque(maxlen=100)
        self._store = store
        self._loop = asyncio.get_running_loop()
        self._by_id: WeakValueDictionary[str, TrackedLane] = WeakValueDictionary()
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._pinned: dict[str, _Pin] = {}
        self._checks: list[tuple[float, float, str]] = []  # a heap of times, gaps and ids

    def lock(self, lane_id: str) -> asyncio.Lock:
        return self._locks.setdefault(lane_id, asyncio.Lock())

    def add(self, lane: TrackedLane) -> None:
        self._by_id[lane.id] = lane

    def get(self, lane_id: str) -> TrackedLane | None:
        return self._by_id.get(lane_id)

    async def load(self, info: LaneInfo) -> TrackedLane:
        """The one object for a lane, for as long as anyone holds it."""
        lane = self._known(info)
        if lane is None:
            read = await Journal.read(self._store, info)
            lane = self._known(info) or TrackedLane(read, self._objects_of(info))
            self.add(lane)
        await self.refresh(lane, info)
        return lane

    def _known(self, info: LaneInfo) -> TrackedLane | None:
        lane = self._by_id.get(info.id)
        return lane if lane and lane.state.created == info.created else None

    def _objects_of(self, info: LaneInfo) -> dict[str, Any]:
        pin = self._pinned.get(info.id)
        return pin.objects if pin and pin.created == info.created else {}

    async def refresh(self, lane: TrackedLane, info: LaneInfo | None = None) -> None:
        """Take in what other hosts have written. Its line in the index can save a read."""
        journal = lane.journal
        if not (lane.run or lane.state.status.ended):
            saved = journal.saved
            await journal.refresh()
            if not lane.run and (info or journal.saved > saved):
                is_current = info and info.updated == journal.times[-1]
                journal.blocked = info.blocked if info and is_current else None
        if info:
            lane.is_signalled = info.signalled
        if lane.state.status.ended:
            self._pinned.pop(lane.id, None)
        elif lane.state.status is LaneStatus.WAITING and (info is None or info.signalled):
            lane.answered |= {signal.id for signal in await self._store.signals(lane.id)}

    def keep_objects(self, lane: TrackedLane) -> None:
        """So that the lane can go on here with them, after all its handles are gone."""
        if lane.state.status.ended or not lane.objects:
            self._pinned.pop(lane.id, None)
            return
        if lane.id not in self._pinned:
            heapq.heappush(self._checks, (self._loop.time() + 1, 1, lane.id))
        self._pinned[lane.id] = _Pin(lane.state.created, lane.objects)

    async def drop_stale_objects(self) -> None:
        """Those of lanes that ended in other hosts. A long wait is looked at ever more rarely."""
        now = self._loop.time()
        for _ in range(100):
            if not self._checks or self._checks[0][0] > now:
                return
            _, gap, lane_id = self._checks[0]
            info = await self._store.info(lane_id) if lane_id in self._pinned else None
            if info is None or info.status.ended:
                heapq.heappop(self._checks)
                self._pinned.pop(lane_id, None)
            else:
                gap = min(2 * gap, _LONGEST_GAP_SECONDS)
                heapq.heapreplace(self._checks, (now + gap, gap, lane_id))

    def forget(self, lane_ids: Collection[str]) -> None:
        kept = [lane for lane in self.recent if lane.id not in lane_ids]
        self.recent = deque(kept, self.recent.maxlen)
        for lane_id in lane_ids:
            self._by_id.pop(lane_id, None)
            self._pinned.pop(lane_id, None)
