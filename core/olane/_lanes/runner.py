"""One stretch of a lane under one owner: the loop, and the ways in which it stops."""

import asyncio
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from olane._journal.journal import Journal
from olane._journal.state import FIRST_CAPABILITY, STOP, load_payload
from olane._lanes.budgets import Budgets
from olane._lanes.calls import Calls
from olane._lanes.history import History
from olane._lanes.lane_call import LaneCall
from olane._lanes.options import capabilities_of, output_schema
from olane._lanes.places import Place
from olane._lanes.prompts import Prompts
from olane._lanes.reach import Reach
from olane._nodes.router import being_cancelled
from olane._nodes.tracer import Tracer
from olane._schema.schema import Schema
from olane._values.address import CAPABILITIES
from olane._values.errors import (
    ErrorCode,
    ModelError,
    OlaneError,
    StoreError,
    Suspended,
    did_you_mean,
    redacted_message,
)
from olane._values.model import Delta, Model
from olane._values.status import LaneStatus
from olane.records import Cycle, Record, Result, Status

if TYPE_CHECKING:
    from olane._lanes.lane import Lane
    from olane._lanes.manager import LaneManager

CANCEL = "cancel"
_MAX_CRASHES = 5


class Runner:
    """A running lane from the inside. A capability gets it as `call.runner`."""

    # These are there from the lane's preflight on.
    model: Model
    output: Schema | None
    prompts: Prompts

    def __init__(self, lane: "Lane", manager: "LaneManager", *, resumed: bool) -> None:
        services, start = manager._services, lane.state.start
        self.lane, self.state, self.manager = lane, lane.state, manager
        self.router, self.policies = services.router, services.policies
        known = capabilities_of(lane._options, services)
        self.capabilities = {name: known[name] for name in start.capabilities if name in known}
        self.reach: Reach = Reach(start.reach, start.node, self.router)
        self.budgets = Budgets(self.state)
        self.deps: Any = None
        self.history = History(self.state, manager)
        self.calls: Calls = Calls(self)
        self.started = self.closing = self.stopped = False
        self.has_children = resumed  # or may have
        self.done = asyncio.Event()
        self._journal = lane._journal
        self._resumed = resumed or self._journal.held
        # The records that are this owner's to announce.
        self.first, self.last = self._journal.saved if resumed else 0, 0
        self._place = Place(manager._owner.places)
        self._work: asyncio.Task[None] | None = None

    def record(self, record: Record) -> None:
        if self.stopped:
            raise asyncio.CancelledError
        self._journal.append(record)

    def answer(self, result: Result) -> None:
        """Record a call's result, unless it came from the journal."""
        known = self.state.calls.get(result.call)
        if not (known and known.result):
            self.record(result)

    async def commit(self, *, sync: bool = False) -> None:
        while not self.stopped and (writing := self._journal.advance(sync)):
            sync = False
            await writing
        if self.stopped:
            raise asyncio.CancelledError

    def emit(self, delta: Delta) -> None:
        if not self.stopped and self.lane._options.get("use_stream", True):
            self.lane._feed.emit(delta)

    def fail(self, reason: str, error: str, code: ErrorCode = ErrorCode.INVALID_STATE) -> None:
        """End the lane as `failed`, now. Whatever the caller then tries to record cancels it."""
        self.stop(Status(LaneStatus.FAILED, reason, error, int(code)))

    def start(self) -> None:
        self.started = True
        if self._journal.held:
            self._journal.held = False
            self._journal.reindex()
        self._work = asyncio.create_task(
            self._traced(tracer) if (tracer := self.router.tracer) else self._run()
        )

    async def _traced(self, tracer: Tracer) -> None:
        with tracer.lane(self.lane):
            await self._run()

    async def _run(self) -> None:
        try:
            try:
                await self._preflight()
                await self._loop()
                if self._close(_POSTFLIGHT, _COMPLETED):
                    await self._finish()  # the usual end needs no second task
            except* Suspended:
                await self.calls.until_idle()
                waits = tuple(self.calls.waits.values())
                self.stop(Status(LaneStatus.WAITING, waits=waits) if waits else RELEASED)
        except GeneratorExit:
            raise
        except (KeyboardInterrupt, SystemExit):
            self.stop(RELEASED)
            raise
        except BaseException as error:  # a test's `pytest.fail`, say, must not leave it running
            if self.stopped or being_cancelled():
                return self.stop(RELEASED)
            self.lane._cause = error
            code = error.code if isinstance(error, OlaneError) else ErrorCode.INTERNAL_ERROR
            self.fail(
                "model" if isinstance(error, ModelError) else "error", redacted_message(error), code
            )
        return None

    async def _preflight(self) -> None:
        state, start = self.state, self.state.start
        if self._resumed:
            await self.commit()
            await self._journal.store.unmark(start.id)  # first, or a signal could go unnoticed
            for signal in await self._journal.store.signals(start.id):
                self.calls.signals[signal.id] = signal.value
                if signal.id not in state.signals:
                    self.record(signal)
            if CANCEL in state.signals:
                self.stop(CANCELLED)
        if state.crashes >= _MAX_CRASHES:
            self.fail("crashes", f"The lane's host died {state.crashes} times at the same step.")
        await self._place.take()
        self.record(_PREFLIGHT)
        if self._resumed:
            await self.commit()  # so that a crash is counted, however soon it comes
        self._equip()
        if self.manager._services.deps:
            await self._build_deps()
        if self.router.transport:
            await self.reach.refresh()
        if start.previous:
            await self.history.load()
        self.record(_RUNNING)
        self.budgets.start_clock(self.stop)

    def _equip(self) -> None:
        services, options, start = self.manager._services, self.lane._options, self.state.start
        self.model = services.model(options.get("model") or start.model)
        self.output = output_schema(options.get("output") or load_payload(start.output))
        node = self.router.registry.nodes.get(start.node)
        of_node = getattr(node, "get_prompt_loader", lambda: None)()
        loaders = (options.get("prompt_loader"), of_node, *services.prompt_loaders)
        self.prompts = Prompts(tuple(filter(None, loaders)), start.model.partition(":")[0])

    async def _build_deps(self) -> None:
        assert self.manager._services.deps
        try:
            self.deps = await self.manager._services.deps(load_payload(self.state.start.scope))
        except Exception as cause:
            error = OlaneError(
                f"Host(deps=...) raised {redacted_message(cause)}", ErrorCode.NOT_CONFIGURED
            )
            if not self.state.steps:
                raise error from cause
            # A lane with work behind it, perhaps approved, is worth another try.
            self.manager._owner.give_up_for_now(self.lane, error)
            raise Suspended from cause

    async def _loop(self) -> None:
        state = self.state
        while (name := state.next) != STOP:
            if failure := self.budgets.used_up():
                self.stop(failure)
            if self.stopped or self.closing:
                raise Suspended
            key = f"c{len(state.steps) + 1}"
            capability = self.capabilities.get(name)
            if capability and capability._only_drives:
                call = LaneCall(self, key, True, False)
                call.config = state.config and load_payload(state.config)
                self.record(self.calls.cycle_of(name, await capability.run(call)))
            else:
                self.record(await self._as_a_call(key, name))
            if not len(state.steps) % 64:
                await asyncio.sleep(0)  # a lane that never waits must still let others run
        if error := state.steps[-1].error:
            config = load_payload(state.config)
            reason = config.get("reason") if isinstance(config, dict) else None
            self.fail(str(reason or "error"), error, ErrorCode.UNKNOWN)

    async def _as_a_call(self, key: str, name: str) -> Cycle:
        if name not in self.capabilities:
            message = f"Unknown capability {name!r}.{did_you_mean(name, self.capabilities)}"
            raise OlaneError(message, ErrorCode.INVALID_CAPABILITY)
        result = await self.calls.attempt(key, CAPABILITIES, name, self.state.config or "{}")
        self.answer(result)
        return Cycle(
            name, result.next or FIRST_CAPABILITY, result.value, result.error, result.config
        )

    def release(self, *, now: bool) -> None:
        """Give the lane up for another owner: now, or as soon as no side effect is running."""
        self.closing = True
        if now or not self.calls.effects:
            self.stop(RELEASED)

    def _close(self, *statuses: Status) -> bool:
        """Append the last records, unless that is done. Nothing can start after this."""
        if self.stopped:
            return False
        self.stopped = True
        self.budgets.stop_clock()
        for task in self.calls.inner:
            task.cancel()
        with suppress(StoreError):  # `_finish` meets it again
            _append_last(self._journal, *statuses)
        return True

    def stop(self, status: Status) -> None:
        """End this stretch at once, whatever it is in the middle of."""
        if not self._close(status):
            return
        if self._work:
            self._work.cancel()
        if self.has_children and self.state.status.ended:
            for child in self.manager.active_lanes:
                if child.state.start.parent == self.lane.id and child._runner:
                    child._runner.stop(CANCELLED)
        self.manager._owner.in_background(self._finish())

    async def _finish(self) -> None:
        try:
            if self._work and not (self._work.done() or self._work is asyncio.current_task()):
                await asyncio.wait([self._work], timeout=1)  # time for a tool to clean up
            await self.manager._owner.put_down(self.lane)
        finally:
            self._place.give_up()
            self.lane._runner, self.last = None, self._journal.saved
            self.done.set()
            self.lane._feed.wake()


_PREFLIGHT, _RUNNING = Status(LaneStatus.PREFLIGHT), Status(LaneStatus.RUNNING)
_POSTFLIGHT, _COMPLETED = Status(LaneStatus.POSTFLIGHT), Status(LaneStatus.COMPLETED)
RELEASED = Status(LaneStatus.PENDING, "released")
CANCELLED = Status(LaneStatus.CANCELLED, "cancelled", "The lane was cancelled.")


def _append_last(journal: Journal, *statuses: Status) -> None:
    """Append an owner's last records. A lane that ends leaves no call without an answer."""
    last = statuses[-1]
    if last.status.ended:
        for call in [call for call in journal.state.calls.values() if not call.result]:
            fate = (
                "It had started, so it may have taken effect" if call.starts else "It did not run"
            )
            text = f"{last.error or 'The lane finished first.'} {fate}."
            journal.append(Result(call.key, error=text, code=int(ErrorCode.INVALID_STATE)))
    for status in statuses:
        if status.status is not journal.state.status:
            journal.append(status)
