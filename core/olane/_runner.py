"""One stretch of a lane under one owner: the loop, and the ways in which it stops."""

import asyncio
import time
from contextlib import nullcontext, suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any

from olane._address import CAPABILITIES
from olane._calls import Calls, Suspended
from olane._errors import ErrorCode, ModelError, OlaneError, StoreError, describe, did_you_mean
from olane._history import History
from olane._journal import Journal
from olane._lane_call import LaneCall
from olane._model import Delta, Model
from olane._node import PROTOCOL, Node
from olane._options import capabilities_of, in_reach, output_shape
from olane._places import Place
from olane._prompts import Prompts
from olane._router import being_cancelled
from olane._shape import Shape
from olane._state import FIRST_CAPABILITY, STOP, value_of
from olane._status import LaneStatus
from olane._tool import Tool
from olane.records import Cycle, Record, Result, Status

if TYPE_CHECKING:
    from olane._lane import Lane
    from olane._manager import LaneManager

CANCEL = "cancel"
_MAX_CRASHES = 5


class Runner:
    """A running lane from the inside. A capability gets it as `call.runner`."""

    def __init__(self, lane: "Lane", manager: "LaneManager", *, resumed: bool) -> None:
        services, start = manager._services, lane.state.start
        self.lane, self.state, self.manager = lane, lane.state, manager
        self.router, self.policies = services.router, services.policies
        known = capabilities_of(lane._options, services)
        self.capabilities = {name: known[name] for name in start.capabilities if name in known}
        self.reach = frozenset(start.reach)
        self.deps: Any = None
        self.history = History(self.state)
        self.calls: Calls = Calls(self)
        self.started = self.closing = self.stopped = self.has_children = False
        self.done = asyncio.Event()
        self._journal = lane._journal
        self._resumed = resumed or self._journal.held
        # The records that are this owner's to announce.
        self.first, self.last = self._journal.saved if resumed else 0, 0
        self._place = Place(manager._owner.places)
        self._work: asyncio.Task[None] | None = None
        self._deadline: asyncio.TimerHandle | None = None
        self._since: float | None = None

    @cached_property
    def model(self) -> Model:
        return self.manager._services.model(
            self.lane._options.get("model") or self.state.start.model
        )

    @cached_property
    def output(self) -> Shape | None:
        return output_shape(self.lane._options.get("output") or value_of(self.state.start.output))

    @cached_property
    def prompts(self) -> Prompts:
        node = self.router.registry.nodes.get(self.state.start.node)
        of_node = getattr(node, "get_prompt_loader", lambda: None)()
        loaders = (
            self.lane._options.get("prompt_loader"),
            of_node,
            *self.manager._services.prompt_loaders,
        )
        return Prompts(list(filter(None, loaders)), self.state.start.model.partition(":")[0])

    @property
    def running_ms(self) -> int:
        return self.state.running_ms + int(
            (time.monotonic() - self._since) * 1000 if self._since else 0
        )

    def nodes(self) -> list[Node]:
        """Those within reach, as far as they are known."""
        names = {name for entry in self.reach for name in (entry, entry.rpartition("/")[0])}
        found = map(
            self.router.registry.get, sorted(names)
        )  # the same prompt in any order of start
        return [
            node
            for node in found
            if node and any(in_reach(self.reach, node.address, name) for name in node._olane_tools)
        ]

    def tools(self, *, hidden: bool = False) -> dict[tuple[str, str], Tool]:
        """The tools within reach that a model may be offered, or else those that it may not."""
        found, own = {}, self.state.start.node
        for node in self.nodes():
            address, whole = str(node.address), node.address in self.reach
            for name, tool in node._olane_tools.items():
                named = not whole or name == "intent"
                named = named and f"{address}/{name}" in self.reach
                # A specialist's `intent` is offered only to a lane that was given it by name.
                offered = not tool.hidden and (
                    name not in PROTOCOL or (named and name == "intent" and address != own)
                )
                if (whole or named) and offered is not hidden:
                    found[address, name] = tool
        return found

    async def locate_reach(self) -> None:
        for address in self.state.start.reach if self.router.transport else ():
            with suppress(OlaneError):  # the model can still reach it later, through `use`
                await self.router.locate(address)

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
        if not self.stopped:
            await self._journal.commit(sync=sync)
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
        self._journal.unhold()
        self._work = asyncio.create_task(self._drive())

    async def _drive(self) -> None:
        with self.router.tracer.lane(self.lane) if self.router.tracer else nullcontext():
            await self._run()

    async def _run(self) -> None:
        try:
            try:
                await self._preflight()
                await self._loop()
            except* Suspended:
                await self.calls.until_idle()
                waits = tuple(self.calls.waits.values())
                self.stop(Status(LaneStatus.WAITING, waits=waits) if waits else RELEASED)
        except (Exception, asyncio.CancelledError) as error:
            if self.stopped or being_cancelled():
                return self.stop(RELEASED)
            self.lane._cause = error
            code = error.code if isinstance(error, OlaneError) else ErrorCode.INTERNAL_ERROR
            self.fail("model" if isinstance(error, ModelError) else "error", describe(error), code)
        return None

    async def _preflight(self) -> None:
        state, start = self.state, self.state.start
        if self._resumed:
            await self.commit()
            for signal in await self._journal.store.take_signals(start.id):
                self.calls.signals[signal.id] = signal.value
                if signal.id not in state.signals:
                    self.record(signal)
            if CANCEL in state.signals:
                self.stop(CANCELLED)
        if state.crashes >= _MAX_CRASHES:
            self.fail("crashes", f"The lane's host died {state.crashes} times at the same step.")
        await self._place.take()
        self.record(Status(LaneStatus.PREFLIGHT))
        if self._resumed:
            await self.commit()  # so that a crash is counted, however soon it comes
        if factory := self.manager._services.deps:
            self.deps = await factory(value_of(start.scope))
        await self.locate_reach()
        if start.previous:
            await self.history.load(self.manager)
        self.record(Status(LaneStatus.RUNNING))
        self._since = time.monotonic()
        if start.time_budget_ms:
            left = (start.time_budget_ms - state.running_ms) / 1000
            self._deadline = asyncio.get_running_loop().call_later(left, self._check_budgets, True)

    async def _loop(self) -> None:
        state, limit = self.state, self.state.start.max_cycles
        budgeted = state.start.token_budget or state.start.time_budget_ms
        while state.next != STOP:
            if budgeted:
                self._check_budgets()
            if len(state.steps) >= limit:
                self.fail(
                    "max_cycles",
                    f"The lane reached max iterations ({limit} cycles). Raise max_cycles.",
                )
            if self.stopped or self.closing:
                raise Suspended
            self.record(await self._cycle(state.next))
            if not len(state.steps) % 64:
                await asyncio.sleep(0)  # a lane that never waits must still let others run
        if error := state.steps[-1].error:
            config = value_of(state.config)
            reason = config.get("reason") if isinstance(config, dict) else None
            return self.fail(str(reason or "error"), error, ErrorCode.UNKNOWN)
        return self.stop(Status(LaneStatus.POSTFLIGHT), Status(LaneStatus.COMPLETED))

    async def _cycle(self, name: str) -> Cycle:
        capability, config = self.capabilities.get(name), self.state.config
        if capability is None:
            message = f"Unknown capability {name!r}.{did_you_mean(name, self.capabilities)}"
            raise OlaneError(message, ErrorCode.INVALID_CAPABILITY)
        key = f"c{len(self.state.steps) + 1}"
        if capability.orchestrates and not (
            capability.description or capability.requires_approval or capability.timeout
        ):
            call = LaneCall(self, key, can_wait=True)
            call.config = value_of(config)
            return self.calls.cycle_of(name, await capability.run(call))
        result = await self.calls.attempt(key, CAPABILITIES, name, config or "{}")
        self.answer(result)
        after = result.next or FIRST_CAPABILITY
        return Cycle(name, after, result.value, result.error, result.config)

    def _check_budgets(self, out_of_time: bool = False) -> None:
        start, used = self.state.start, self.state.usage.total_tokens
        if start.token_budget and used >= start.token_budget:
            self.fail(
                "budget",
                f"The lane used {used:,} tokens, and its token_budget is {start.token_budget:,}.",
            )
        if start.time_budget_ms and (out_of_time or self.running_ms >= start.time_budget_ms):
            message = (
                f"The lane ran for its whole time_budget of {start.time_budget_ms / 1000:g} s."
            )
            self.fail("budget", message, ErrorCode.TIMEOUT)

    def release(self, *, now: bool) -> None:
        """Give the lane up for another owner: now, or as soon as no side effect is running."""
        self.closing = True
        if now or not self.calls.effects:
            self.stop(RELEASED)

    def stop(self, *statuses: Status) -> None:
        """Write the last records at once, so that nothing can start after this returns."""
        if self.stopped:
            return
        self.stopped = True
        with suppress(StoreError):  # `_finish` meets it again
            close_journal(self._journal, *statuses)
        self._journal.stop_flushing()
        if self._deadline:
            self._deadline.cancel()
        if self._work:
            self._work.cancel()
        if self.has_children and self.state.status in (LaneStatus.CANCELLED, LaneStatus.FAILED):
            for child in self.manager.active_lanes:
                if child.state.start.parent == self.lane.id and child._runner:
                    child._runner.stop(CANCELLED)
        self.manager._owner.in_background(self._finish())

    async def _finish(self) -> None:
        try:
            if self._work and not self._work.done():
                await asyncio.wait([self._work], timeout=1)  # time for a tool to clean up
            await self.manager._owner.put_down(self.lane)
        finally:
            self._place.give_up()
            self.lane._runner, self.last = None, self._journal.saved
            self.done.set()
            self.lane._feed.wake()


RELEASED = Status(LaneStatus.PENDING, "released")
CANCELLED = Status(LaneStatus.CANCELLED, "cancelled", "The lane was cancelled.")


def close_journal(journal: Journal, *statuses: Status) -> None:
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
