"""Waiting for a lane to move, here or in another host."""

import asyncio
from contextlib import suppress
from typing import TYPE_CHECKING

from olane._engine.equipment import MissingError
from olane._journal.store import LaneInfo, Progress
from olane._lanes.answers import current_waits
from olane._lanes.claiming import claim, is_quarantined
from olane._lanes.tracked import TrackedLane
from olane._values import world
from olane._values.errors import ErrorCode, OlaneError
from olane.records import LaneStatus

if TYPE_CHECKING:
    from olane._lanes.supervisor import Supervisor

FOR_EVER = 2**53  # the patience of a parent that cannot wait, and so stays with its sub-lane
_PATIENCE_MS = 60_000
_LOOK_SECONDS = 0.5
_LATER_LOOK_SECONDS = 10
_OTHER_HOSTS_SECONDS = 2  # for one of them to resume a lane that this host cannot


class Follower:
    _missing: MissingError | None = None
    _missing_since = 0.0
    _progress: Progress | None = None  # as the watcher last told it
    _progress_read: Progress | None = None

    def __init__(
        self,
        supervisor: "Supervisor",
        lane: TrackedLane,
        *,
        through_waits: bool = False,
        patience_ms: int = _PATIENCE_MS,
    ) -> None:
        """For `patience_ms` it stays with a lane whose model or node is down, or a sub-lane's."""
        self._patience_ms = patience_ms
        self._supervisor = supervisor
        self._lane = lane
        self._through_waits = through_waits

    async def wait(self, moved: asyncio.Event | None = None) -> bool:
        """Wait a while for the lane to move. False when it has ended, or needs an answer."""
        lane = self._lane
        supervisor = self._supervisor
        if run := lane.run:
            self._progress = None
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
        progress = self._progress
        if progress and progress.has_owner and lane.state.status is LaneStatus.RUNNING:
            self._missing = None
            await self._keep_up_with_its_owner(progress)
            return True
        return await self._look()

    async def _keep_up_with_its_owner(self, progress: Progress) -> None:
        """There is nothing to do but read, so the index is left alone."""
        journal = self._lane.journal
        if progress.length == journal.saved or progress is self._progress_read:
            await self._wait_for_progress()
        else:
            await self._supervisor.cache.refresh(self._lane)
            self._progress_read = progress

    async def _wait_for_progress(self) -> None:
        if not self._supervisor.closed:
            self._progress = await self._supervisor.watcher.wait(self._lane, self._progress)

    async def _look(self) -> bool:
        lane = self._lane
        supervisor = self._supervisor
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
        if info.can_go_on(world.now_ms()):
            if await self._resume_here(info):
                return True
        elif await self._sit_out_trouble(info):
            return True
        elif not self._through_waits:
            return False
        if self._missing or is_quarantined(self._supervisor, self._lane):
            await self._supervisor.store.changed()  # what it waits for is not in the store
        else:
            await self._wait_for_progress()
        return True

    async def _sit_out_trouble(self, info: LaneInfo) -> bool:
        """Wait a moment for a model or a node. False if there is none to stay for."""
        supervisor = self._supervisor
        if info.held or not self._patience_ms:
            return False
        if not (self._lane.may_be_in_trouble or self._patience_ms == FOR_EVER):
            return False
        now = world.now_ms()
        for owner, wait in await current_waits(supervisor, self._lane):
            since = owner.state.outage_since or owner.state.status_since
            if wait.kind == "model" and (wait.until or 0) < since + self._patience_ms:
                left = (info.due - now) / 1000 if info.due else _LOOK_SECONDS
                with suppress(TimeoutError):
                    async with asyncio.timeout(left):
                        await self._wait_for_progress()
                return True
            if wait.kind == "reply" and self._patience_ms == FOR_EVER:
                await self._wait_for_progress()
                return True
            if wait.kind == "node" and now < owner.state.status_since + self._patience_ms:
                # Each try writes to the store, and a tool that cannot wait stays for good.
                is_recent = now < owner.state.status_since + _PATIENCE_MS
                await asyncio.sleep(_LOOK_SECONDS if is_recent else _LATER_LOOK_SECONDS)
                if supervisor.has_node(owner.state.start.node) and not supervisor.closed:
                    with suppress(MissingError):
                        await claim(supervisor, owner, any_program=self._lane.was_taken_over)
                return True
        return False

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
