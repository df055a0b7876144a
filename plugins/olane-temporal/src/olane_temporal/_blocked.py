"""Giving each blocked lane one try in this worker, whose code may be what the lane lacks.

The try cannot go through Temporal, which might hand it to the worker that blocked the lane.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable

from olane import Host, Lane, OlaneError, OwnershipError, StoreError
from olane.kit import LaneInfo, logger, redacted_message

_PAGE = 100
_GAP_SECONDS = 0.5
_RETRY_SECONDS = 30


class BlockedLanes:
    def __init__(self, host: Host, is_ours: Callable[[LaneInfo], Awaitable[bool]]) -> None:
        self._host = host
        self._is_ours = is_ours
        self._last_number = 0
        self._running: dict[str, asyncio.Task[None]] = {}
        self._postponed: dict[str, float] = {}
        self._given_up: set[tuple[str, int]] = set()  # each lane, with its count of cycles

    async def run(self) -> None:
        try:
            while True:
                try:
                    await self._once()
                except Exception as error:
                    logger.warning("Blocked lanes could not be tried: %s", redacted_message(error))
                await asyncio.sleep(_GAP_SECONDS)
        finally:
            for task in self._running.values():
                task.cancel()

    async def _once(self) -> None:
        store = self._host.store
        for number, info in await store.blocked_since(self._last_number, _PAGE):
            await self._try(info)
            self._last_number = number
        for lane_id, due in list(self._postponed.items()):
            if due <= time.monotonic():
                current = await store.info(lane_id)
                del self._postponed[lane_id]
                if current and current.blocked:
                    await self._try(current)

    async def _try(self, info: LaneInfo) -> None:
        if info.id in self._running or (info.id, info.cycles) in self._given_up:
            return
        try:
            if await self._is_ours(info):
                lane = await self._host.lanes.take_over(info.id)
                self._running[info.id] = asyncio.create_task(self._follow(lane))
        except OlaneError as error:
            if not isinstance(error, OwnershipError):
                logger.warning("Lane %s did not advance: %s", info.id, redacted_message(error))
            if isinstance(error, (OwnershipError, StoreError)):  # which say nothing of our code
                self._postponed[info.id] = time.monotonic() + _RETRY_SECONDS
            else:
                self._given_up.add((info.id, info.cycles))

    async def _follow(self, lane: Lane) -> None:
        try:
            await lane.wait()
        except OlaneError as error:  # the lane can go on again, so the sweep finds it
            logger.warning("Lane %s did not advance: %s", lane.id, redacted_message(error))
        else:
            if lane.blocked:
                self._given_up.add((lane.id, lane.cycles))
        finally:
            del self._running[lane.id]
