"""A host as the owner of lanes: taking them up, following them and putting them down."""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Collection, Coroutine, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeVar
from weakref import WeakValueDictionary

from olane._journal.journal import Journal, now_ms
from olane._journal.store import LaneInfo, LaneQuery
from olane._lanes.events import attach_listeners
from olane._lanes.lane import Lane
from olane._lanes.resume import check_resumable
from olane._lanes.runner import CANCEL, CANCELLED, Runner
from olane._values.errors import ErrorCode, OlaneError, StoreError, logger
from olane._values.status import LaneStatus
from olane.records import Signal, Status

if TYPE_CHECKING:
    from olane._lanes.manager import LaneManager

T = TypeVar("T")
_RETRY_SECONDS = 30
_SETTLE_SECONDS = 0.25
_SUSPECT_CRASHES = 2
# Records that no commit follows, such as those before a slow read, are written after this long.
_FLUSH_SECONDS = 0.02
_UNSTORABLE = ("capabilities", "on_chunk", "model", "prompt_loader", "output")


class Owner:
    def __init__(self, manager: "LaneManager") -> None:
        self._manager = manager
        self._services = manager._services
        self._store = manager._store
        self.loop = asyncio.get_running_loop()
        self.places = asyncio.Semaphore(manager.max_lanes)
        self.owned: dict[str, Lane] = {}
        self.recent: deque[Lane] = deque(maxlen=100)
        self.refused: dict[str, float] = {}  # when to try each again
        self._known: WeakValueDictionary[str, Lane] = WeakValueDictionary()
        self._kept: dict[str, Lane] = {}  # waiting lanes whose options exist only here
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._unreleased: set[str] = set()  # lanes put down while the store was failing
        self._tasks: set[asyncio.Task[Any]] = set()
        self.leaving: set[str] = set()  # nodes that are being stopped
        self.starting, self.started_at = 0, 0.0
        self.adopts = self._flushing = False
        self.closed = False

    def check_open(self) -> None:
        if self.closed:
            raise OlaneError(
                "The host is closed. Its lanes are stored, for another host or the olane command.",
                ErrorCode.INVALID_STATE,
            )

    def lock(self, lane_id: str) -> asyncio.Lock:
        return self._locks.setdefault(lane_id, asyncio.Lock())

    def in_background(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = self.loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def handle(self, info: LaneInfo) -> Lane:
        """The one object for a lane, for as long as anyone holds it."""
        async with self.lock(info.id):
            lane = self._known.get(info.id)
            # An id can be used again after a delete.
            if lane is None or lane.state.created != info.created:
                lane = Lane(self._manager, await Journal.read(self._store, info), {})
                self._known[info.id] = lane
        await self.refresh(lane, signalled=info.signalled)
        return lane

    def forget(self, lane_ids: Collection[str]) -> None:
        kept = [lane for lane in self.recent if lane.id not in lane_ids]
        self.recent = deque(kept, self.recent.maxlen)
        for lane_id in lane_ids:
            self._known.pop(lane_id, None)
            self._kept.pop(lane_id, None)

    async def refresh(self, lane: Lane, *, signalled: bool = True) -> None:
        if not (lane._runner or lane.status.ended):
            await lane._journal.refresh()
        if lane.status.ended:
            self._kept.pop(lane.id, None)
        elif lane.status is LaneStatus.WAITING and signalled:
            lane._answered |= {signal.id for signal in await self._store.signals(lane.id)}

    def take_up(self, lane: Lane, *, resumed: bool = False) -> Lane:
        lane._runner, lane._lost = Runner(lane, self._manager, resumed=resumed), None
        self.owned[lane.id] = self._known[lane.id] = lane
        self._kept.pop(lane.id, None)
        lane._enqueued = False
        if not self._flushing:
            self._flush_later()
        if self.closed:
            lane._runner.release(now=True)
        return lane

    def _flush_later(self) -> None:
        self._flushing = True
        # Last in line, since a lane that is about to take its turn will commit anyway.
        self.loop.call_later(_FLUSH_SECONDS, self.loop.call_soon, self._flush)

    def _flush(self) -> None:
        for lane in self.owned.values():
            if lane._runner and not lane._runner.stopped:
                lane._journal.flush()
        self._flushing = False
        if self.owned:
            self._flush_later()

    def begin(self, lane: Lane) -> None:
        if (runner := lane._runner) and not (runner.started or runner.stopped):
            attach_listeners(lane, runner)
            runner.start()

    async def take_over(self, lane: Lane, *, to_cancel: bool = False) -> bool:
        """Claim a stored lane and start it. False if another host has it, or it must wait."""
        self.check_open()
        return await asyncio.shield(self.in_background(self._take_over(lane, to_cancel)))

    async def _take_over(self, lane: Lane, to_cancel: bool) -> bool:
        async with self.lock(lane.id):
            if lane._runner and lane._runner.stopped:
                await lane._runner.done.wait()
            if lane._runner or lane.status.ended:
                return True
            if (not to_cancel and self.must_wait(lane)) or not await self._store.claim(lane.id):
                return False
            try:
                await lane._journal.refresh()
                if not (to_cancel or lane.status.ended):
                    await check_resumable(lane, self._services)
                blameless = await self._was_with_a_child(lane)
            except BaseException:
                await self._store.release(lane.id)
                raise
            if lane.status.ended or (not to_cancel and self.must_wait(lane)):
                await self._store.release(lane.id)
                return lane.status.ended
            if blameless:
                # Dated from its last record, so that the time without a host is not running time.
                lane._journal.append(Status(LaneStatus.PENDING, "orphaned"), lane.info.updated)
            elif lane.status is not LaneStatus.PENDING:
                woken = lane.status is LaneStatus.WAITING
                lane._journal.append(Status(LaneStatus.PENDING, "woken" if woken else "crash"))
            self.begin(self.take_up(lane, resumed=True))
            if to_cancel and lane._runner:
                lane._runner.stop(CANCELLED)
            return True

    def must_wait(self, lane: Lane) -> bool:
        """Suspects run one at a time, or one that kills its host would get the others failed."""
        return (
            lane.state.crashes >= _SUSPECT_CRASHES
            and lane.state.start.parent not in self.owned
            and any(each.state.crashes > _SUSPECT_CRASHES for each in self.owned.values())
        )

    async def _was_with_a_child(self, lane: Lane) -> bool:
        """Then the crash is the sub-lane's to count, and that one's progress clears it."""
        if lane.status is not LaneStatus.RUNNING:
            return False
        began = lane.state.status_since
        return any(child.updated >= began for child in await self._children(lane))

    def _children(self, lane: Lane) -> Awaitable[Sequence[LaneInfo]]:
        return self._store.lanes(LaneQuery(parent=lane.id, scope=lane.state.start.scope))

    def try_later(self, lane_id: str) -> None:
        self.refused[lane_id] = time.monotonic() + _RETRY_SECONDS

    def give_up_for_now(self, lane: Lane, error: OlaneError) -> None:
        """Whoever waits for the lane here gets the error, and the host tries again by itself."""
        lane._lost = error
        self.try_later(lane.id)

    async def put_down(self, lane: Lane) -> None:
        """Store a stopped lane's last records and give it up."""
        try:
            spawned = lane._runner and lane._runner.has_children
            if lane.status.ended and (spawned or lane.status is not LaneStatus.COMPLETED):
                await self._cancel_children(lane)
            await lane._journal.commit(sync=True, release=True)
        except StoreError as error:
            logger.error("Lane %s stopped, since it could not be stored: %s", lane.id, error)
            self.give_up_for_now(lane, error)
            lane._journal.rewind()
            try:
                await self._store.release(lane.id)
            except StoreError:
                self._unreleased.add(lane.id)
        finally:
            del self.owned[lane.id]
            self.recent.append(lane)
            if not lane.status.ended and any(lane._options.get(name) for name in _UNSTORABLE):
                self._kept[lane.id] = lane

    async def _cancel_children(self, lane: Lane) -> None:
        # Before the parent's end is stored, so that no crash can leave a child running alone.
        for info in await self._children(lane):
            if not info.status.ended:
                await self._cancel(await self.handle(info), wait=False)

    def cancel(self, lane: Lane) -> Awaitable[None]:
        if lane._runner:
            lane._runner.stop(CANCELLED)
        return self.in_background(self._cancel(lane))

    async def _cancel(self, lane: Lane, *, wait: bool = True) -> None:
        if runner := lane._runner:
            runner.stop(CANCELLED)
            await runner.done.wait()
        if not lane.status.ended:
            await self._store.signal(lane.id, Signal(CANCEL, "true"))
        while not lane.status.ended:
            if await self.take_over(lane, to_cancel=True):
                if runner := lane._runner:
                    runner.stop(CANCELLED)
                    await runner.done.wait()
                if lane._lost:
                    raise lane._lost
            elif wait:
                await self._store.changed()
                await self.refresh(lane)
            else:
                return

    async def follow(
        self, lane: Lane, moved: asyncio.Event | None = None, through_waits: bool = False
    ) -> bool:
        """Wait for a lane to move, here or elsewhere. False when it is not going to."""
        if runner := lane._runner:
            self.begin(lane)
            await (moved or runner.done).wait()
            return True
        if lane._lost and not lane.status.ended:
            raise lane._lost
        if lane.status.ended or (self.closed and lane.status is LaneStatus.WAITING):
            return False
        self.check_open()
        seen, info = lane._journal.saved, await self._store.info(lane.id)
        if info is None:
            raise OlaneError(f"Lane {lane.id} was deleted.", ErrorCode.NOT_FOUND)
        await self.refresh(lane, signalled=info.signalled)
        if lane._journal.saved > seen or lane._runner:
            return True
        if not info.is_runnable(now_ms()):
            if not through_waits:
                return False
        elif self._can_run(lane) and await self.take_over(lane):
            return True
        await self._store.changed()
        return True

    def _can_run(self, lane: Lane) -> bool:
        for_others = lane._enqueued and not self.adopts
        return lane.state.start.node in self.nodes() and not for_others

    def nodes(self) -> Collection[str]:
        return self._services.router.registry.nodes.keys() - self.leaving

    @property
    def settled(self) -> bool:
        """False while nodes are being started, since a lane may need the next one."""
        return not self.starting and time.monotonic() - self.started_at > _SETTLE_SECONDS

    async def release_again(self) -> None:
        """No host takes up a lane whose owner lives, so it must not stay ours by mistake."""
        for lane_id in list(self._unreleased):
            async with self.lock(lane_id):
                if lane_id not in self.owned:
                    await self._store.release(lane_id)
                self._unreleased.remove(lane_id)

    async def release(self, node: str | None, grace: float) -> None:
        """Give up the lanes of a node, or all. A running side effect gets `grace` seconds."""
        runners = [
            lane._runner
            for lane in self.owned.values()
            if lane._runner and node in (None, lane.state.start.node)
        ]
        for now in (False, True):
            for runner in runners:
                runner.release(now=now)
            with suppress(TimeoutError):
                async with asyncio.timeout(None if now else grace):
                    for runner in runners:
                        await runner.done.wait()

    async def close(self, grace: float) -> None:
        self.closed = True
        await self.release(None, grace)
        # Among these are the deliveries to `on_chunk`, `stream_to` and observers.
        if self._tasks and (await asyncio.wait(self._tasks, timeout=grace))[1]:
            logger.warning("The host closed before a slow listener had all its events.")
        for task in self._tasks:
            task.cancel()
        await self.release(None, 0)
