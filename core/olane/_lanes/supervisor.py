"""A host as the owner of lanes: it registers, starts, finalizes and releases them."""

import asyncio
import contextvars
from collections.abc import Awaitable, Callable, Collection, Coroutine, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

from olane._engine.equipment import Equipment
from olane._engine.runner import CANCELLED, WRITTEN_PAST, Runner
from olane._engine.services import OtherLanes, Services
from olane._lanes import cancelling, turns
from olane._lanes.cache import LaneCache
from olane._lanes.lane import Lane
from olane._lanes.listeners import Observer, attach_listeners
from olane._lanes.remote import RemoteLanes
from olane._lanes.slots import Slot
from olane._lanes.tracked import Run, TrackedLane, stage_of
from olane._lanes.unsaved import RETRY_SECONDS, Unsaved
from olane._lanes.watching import Watcher
from olane._values.errors import ErrorCode, OlaneError, StoreError, logger
from olane._values.secrets import redacted_message
from olane._values.shielding import shielded
from olane.records import LaneStatus

T = TypeVar("T")
_SETTLE_SECONDS = 0.25
_LONGEST_RETRY_SECONDS = 30
# Records that no commit follows, such as those before a slow read, are written after this long.
_FLUSH_SECONDS = 0.02


class Supervisor:
    """It alone makes runners. Claiming, cancelling, following and adoption act through it."""

    def __init__(
        self,
        services: Services,
        other_lanes: Callable[["Supervisor", str], OtherLanes],
        *,
        observers: Sequence[Observer] = (),
        remote: RemoteLanes | None = None,
        max_lanes: int = 1,
        adopts: bool = False,
        is_view: bool = False,
    ) -> None:
        """A view follows and answers the lanes of another host's store, and runs none."""
        self.is_view = is_view
        self.services = services
        self.store = services.store
        self.observers = observers
        self.remote = remote
        self.max_lanes = max_lanes
        self.adopts = adopts
        self.loop = asyncio.get_running_loop()
        self.cache = LaneCache(services.store)
        self.watcher = Watcher(services.store, lambda: (self.closed, self.nodes_started))
        self.slots = asyncio.Semaphore(max_lanes)
        self.owned: dict[str, TrackedLane] = {}
        self.closed = False
        # When adoption may try each again, and the blocked lanes that it need not try at all.
        self.retry_at: dict[str, float] = {}
        self.passed_over: set[tuple[str, int, int]] = set()  # see `stage_of`
        self.nodes_started = 0
        self.store_failed_at: float | None = None
        self._other_lanes = other_lanes
        self._unsaved: dict[str, Unsaved] = {}
        self._unreleased: dict[str, float] = {}  # with the time of the next try
        self._tasks: set[asyncio.Task[Any]] = set()
        self._stopping_nodes: set[str] = set()
        self._starting_nodes = 0
        self._node_started_at = 0.0
        self._is_flushing = False

    def check_open(self) -> None:
        self.services.router.check_not_inherited()
        if self.closed:
            raise OlaneError(
                "The host is closed. Its lanes are stored, for another host or the olane command.",
                ErrorCode.INVALID_STATE,
            )

    def in_background(
        self, work: Coroutine[Any, Any, T], context: contextvars.Context | None = None
    ) -> asyncio.Task[T]:
        """A task that the host waits for as it closes."""
        task = self.loop.create_task(work, context=context)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def to_the_end(self, work: Coroutine[Any, Any, T]) -> Awaitable[T]:
        """It goes on even if its caller is cancelled, and then nobody needs its error."""
        return shielded(self.in_background(work))

    def handle(self, lane: TrackedLane, output: Any = None) -> Lane:
        return Lane(lane, self, output)

    def view_of(self, lane: TrackedLane) -> Lane:
        lane.view = lane.view or Lane(lane, self)
        return lane.view

    # One run of a lane

    def register(self, lane: TrackedLane, equipment: Equipment | None, *, resumed: bool) -> Run:
        """Take charge of a lane that the store has given this host, or that is not stored yet."""
        journal = lane.journal
        on_stop = partial(self._on_stop, lane)
        view = self.view_of(lane)
        others = self._other_lanes(self, journal.state.start.scope)
        runner = Runner(journal, view, self.services, others, lane.feed.emit, on_stop)
        first = journal.saved if resumed else 0
        run = Run(runner, equipment, Slot(self.slots), resumed or journal.held, first)
        run.may_have_children = resumed
        lane.run = run
        lane.setback = None
        lane.is_enqueued = False
        lane.is_signalled = False
        self.owned[lane.id] = lane
        if resumed:
            self.passed_over.discard(stage_of(journal.info()))  # it now has what it lacked
        self.cache.add(lane)
        if not self._is_flushing:
            self._flush_later()
        if self.closed and equipment:
            runner.release(now=True)
        return run

    def start(self, lane: TrackedLane) -> None:
        run = lane.run
        if run is None or run.task or run.runner.stopped:
            return
        if lane.journal.held:
            lane.journal.held = False
            lane.journal.reindex()
        # Never the context of whoever happens to approve, resume or wait for it.
        context = lane.context or contextvars.Context()
        attach_listeners(self, lane, run, context)
        if run.equipment:
            run.task = self.loop.create_task(self._run(run, run.equipment), context=context.copy())
        else:
            run.runner.stop(WRITTEN_PAST if lane.was_written_past else CANCELLED)

    async def _run(self, run: Run, equipment: Equipment) -> None:
        running = run.runner.run(equipment, run.slot.acquire, resumed=run.resumed)
        if tracer := self.services.router.tracer:
            with tracer.lane(run.runner.lane):
                await running
        else:
            await running

    def _on_stop(self, lane: TrackedLane) -> None:
        run = lane.run
        assert run
        run.may_have_children |= bool(lane.state.open_spawns)
        if run.may_have_children and lane.state.status.ended:
            for child in list(self.owned.values()):
                if child.run and child.state.start.parent == lane.id:
                    child.run.runner.stop(CANCELLED)
        self.in_background(self._finalize(lane, run))

    async def _finalize(self, lane: TrackedLane, run: Run) -> None:
        """Store a stopped lane's last records, and give it up."""
        try:
            if run.task and not run.task.done():
                await asyncio.wait([run.task], timeout=1)  # time for a tool to clean up
            run.slot.close()
            await self._store_last_records(lane, run)
        except StoreError as error:
            logger.error("Lane %s stopped, since it could not be stored: %s", lane.id, error)
            await lane.journal.until_no_write_is_under_way()  # it may be another call that failed
            unsaved = Unsaved.take_from(lane.journal, error, run.runner.own_records)
            self._unsaved[lane.id] = unsaved
            with suppress(StoreError):
                await self.save_unsaved(lane.id)
            self.store_failed_at = self.loop.time()
            self._retry_later(lane, error)
        finally:
            run.slot.close()
            del self.owned[lane.id]
            lane.run = None
            if not lane.may_be_in_trouble:
                lane.context = None
            self.cache.recent.append(lane)
            self.cache.keep_objects(lane)
            if not lane.journal.saved:  # the store may have it after all, and must be asked afresh
                self.cache.forget([lane.id])
            run.last = lane.journal.saved
            run.done.set()
            lane.feed.wake()

    async def _store_last_records(self, lane: TrackedLane, run: Run) -> None:
        last = lane.state.last_status
        error = run.runner.error
        has_orphans = last.status.ended and (
            run.may_have_children or last.status is not LaneStatus.COMPLETED
        )
        if has_orphans:
            # Before the parent's end is stored, so that no crash can leave a child running alone.
            await cancelling.cancel_children(self, lane)
        if last.reason == "blocked":
            logger.warning("Lane %s cannot go on. %s", lane.id, last.error)
            lane.journal.blocked = last.error
            if not lane.lacks_a_node:  # which adoption looks out for, once it has tried
                self.passed_over.add(stage_of(lane.journal.info()))
        await lane.journal.commit(sync=True, release=True)
        if has_orphans and lane.state.open_spawns:
            with suppress(StoreError):  # a child that starts later finds its parent's end itself
                await cancelling.cancel_children(self, lane)
        if run.resumed and lane.state.start.thread:
            with suppress(StoreError):  # they look again by themselves too
                await turns.wake_later_turns(self.store, lane)
        if last.status is LaneStatus.PENDING and isinstance(error, OlaneError):
            logger.warning("Lane %s will be tried again. %s", lane.id, redacted_message(error))
            self._retry_later(lane, error)
        else:
            lane.cause = error

    def _retry_later(self, lane: TrackedLane, error: OlaneError) -> None:
        """Whoever waits for the lane here gets the error, and the host tries again by itself."""
        pause = min(2 ** min(max(lane.state.setbacks, 1), 5), _LONGEST_RETRY_SECONDS)
        lane.setback = error
        lane.retry_at = self.loop.time() + pause
        if self.adopts:
            self.retry_at[lane.id] = lane.retry_at

    async def save_unsaved(self, lane_id: str) -> None:
        """The caller has the lane's lock, or its run. Raises if the store still fails."""
        unsaved = self._unsaved.get(lane_id)
        if unsaved and await unsaved.save():
            del self._unsaved[lane_id]

    async def save_all_unsaved(self, *, even_if_not_due: bool = False) -> None:
        now = self.loop.time()
        for lane_id, unsaved in list(self._unsaved.items()):
            if lane_id not in self.owned and (even_if_not_due or unsaved.retry_at <= now):
                async with self.cache.lock(lane_id):
                    if lane_id not in self.owned:  # whoever had the lock may have started it
                        with suppress(StoreError):
                            await self.save_unsaved(lane_id)
        for lane_id, retry_at in list(self._unreleased.items()):
            if retry_at <= now:
                async with self.cache.lock(lane_id):
                    await self.disown(lane_id)

    async def disown(self, lane_id: str) -> None:
        """Free a lane that this host does not run, and may own. The caller has the lane's lock.

        If the store fails, it is tried again, since no other host could ever take that lane.
        """
        self._unreleased.pop(lane_id, None)
        if lane_id not in self.owned and lane_id not in self._unsaved:
            try:
                await self.store.release(lane_id)
            except StoreError:
                self._unreleased[lane_id] = self.loop.time() + RETRY_SECONDS

    def _flush_later(self) -> None:
        self._is_flushing = True
        # Last in line, since a lane that is about to take its turn will commit anyway.
        self.loop.call_later(_FLUSH_SECONDS, self.loop.call_soon, self._flush)

    def _flush(self) -> None:
        for lane in self.owned.values():
            if lane.run and not lane.run.runner.stopped:
                lane.journal.flush()
        self._is_flushing = False
        if self.owned:
            self._flush_later()

    # Nodes, and the host's end

    def nodes(self) -> Collection[str]:
        """Those whose lanes can start here."""
        return self.services.router.registry.nodes.keys() - self._stopping_nodes

    def has_node(self, address: str) -> bool:
        return address in self.services.router.registry.nodes and (
            address not in self._stopping_nodes
        )

    @property
    def settled(self) -> bool:
        """False while nodes are being started, since a lane may need the next one."""
        since = self.loop.time() - self._node_started_at
        return not self._starting_nodes and since > _SETTLE_SECONDS

    @contextmanager
    def starting_node(self) -> Iterator[None]:
        self.check_open()
        self._starting_nodes += 1
        try:
            yield
        finally:
            self._starting_nodes -= 1
            self._node_started_at = self.loop.time()
        self.nodes_started += 1

    @contextmanager
    def stopping_node(self, address: str) -> Iterator[None]:
        self._stopping_nodes.add(address)
        try:
            yield
        finally:
            self._stopping_nodes.discard(address)

    async def release(self, node: str | None, grace: float) -> None:
        """Give up the lanes of a node, or all. A running side effect gets `grace` seconds."""
        lanes = [lane for lane in self.owned.values() if node in (None, lane.state.start.node)]
        runs = [lane.run for lane in lanes if lane.run]
        for now in (False, True):
            for run in runs:
                run.runner.release(now=now)
            with suppress(TimeoutError):
                async with asyncio.timeout(None if now else grace):
                    for run in runs:
                        await run.done.wait()

    async def close(self, grace: float) -> None:
        self.closed = True
        await self.release(None, grace)
        # Among these are cancellations, and deliveries to `on_chunk`, `stream_to` and observers.
        if self._tasks and (await asyncio.wait(self._tasks, timeout=grace))[1]:
            logger.warning("The host closed before a slow listener had all its events.")
        for task in self._tasks:
            task.cancel()
        await self.release(None, 0)
        await self.save_all_unsaved(even_if_not_due=True)
