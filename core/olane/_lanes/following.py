"""Waiting for a lane to move, here or in another host."""

import asyncio
from contextlib import suppress
from typing import TYPE_CHECKING

from olane._engine.equipment import MissingError
from olane._journal.store import LaneInfo
from olane._lanes.claiming import claim
from olane._lanes.tracked import TrackedLane
from olane._values import world
from olane._values.errors import ErrorCode, OlaneError
from olane.records import LaneStatus

if TYPE_CHECKING:
    from olane._lanes.supervisor import Supervisor

_OUTAGE_MS = 60_000  # for which a caller stays with a lane whose model or node is down
_NODE_SECONDS = 0.5
_OTHER_HOSTS_SECONDS = 2  # for one of them to resume a lane that this host cannot


class Follower:
    _missing: MissingError | None = None
    _missing_since = 0.0

    def __init__(
        self, supervisor: "Supervisor", lane: TrackedLane, *, through_waits: bool = False
    ) -> None:
        self._supervisor = supervisor
        self._lane = lane
        self._through_waits = through_waits

    async def wait(self, moved: asyncio.Event | None = None) -> bool:
        """Wait a while for the lane to move. False when it has ended, or needs an answer."""
        lane = self._lane
        supervisor = self._supervisor
        if run := lane.run:
            supervisor.start(lane)
            await (moved or run.done).wait()
            return True
        if lane.state.status.ended:
            return False
        if lane.setback and supervisor.loop.time() < lane.retry_at:
            raise lane.setback
        if supervisor.closed and lane.state.status is LaneStatus.WAITING:
            return False
        supervisor.check_open()
        seen = lane.journal.saved
        info = await supervisor.store.info(lane.id)
        if info is None:
            raise OlaneError(f"Lane {lane.id} was deleted.", ErrorCode.NOT_FOUND)
        await supervisor.cache.refresh(lane, info)
        if lane.run or lane.journal.saved > seen:
            self._missing = None
            return True
        return await self._wait_for_an_owner(info)

    async def _wait_for_an_owner(self, info: LaneInfo) -> bool:
        now = world.now_ms()
        outage_since = self._lane.state.outage_since
        if info.can_go_on(now):
            if await self._resume_here(info):
                return True
        elif outage_since and info.due and info.due < outage_since + _OUTAGE_MS and not info.held:
            await asyncio.sleep(min((info.due - now) / 1000, 0.5))
            return True
        elif self._lane.lacks_a_node and now < info.updated + _OUTAGE_MS and not info.held:
            await self._try_again(info)
            return True
        elif not self._through_waits:
            return False
        await self._supervisor.store.changed()
        return True

    async def _try_again(self, info: LaneInfo) -> None:
        await asyncio.sleep(_NODE_SECONDS)
        if self._supervisor.has_node(info.node) and not self._supervisor.closed:
            with suppress(MissingError):
                await claim(self._supervisor, self._lane)

    async def _resume_here(self, info: LaneInfo) -> bool:
        lane = self._lane
        supervisor = self._supervisor
        if self._missing:
            if supervisor.loop.time() - self._missing_since > _OTHER_HOSTS_SECONDS:
                raise self._missing
            return False
        is_for_others = lane.is_enqueued and not supervisor.adopts
        try:
            if supervisor.has_node(info.node) and not is_for_others:
                supervisor.check_open()
                return await claim(supervisor, lane)
            if info.blocked and info.parent:  # so that its parent can wait too
                raise MissingError(f"Lane {lane.id} cannot go on. {info.blocked}")
        except MissingError as error:
            self._missing = error
            self._missing_since = supervisor.loop.time()
        return False
