"""One run of a lane, from its start or resume until it ends or waits."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from olane._engine import flags, model_calls, recovery
from olane._engine.bill import Bill
from olane._engine.budgets import Budgets
from olane._engine.call_request import CallRequest
from olane._engine.calls import Calls
from olane._engine.capability import Capability, cycle_of
from olane._engine.client_tools import ClientTool
from olane._engine.equipment import Equipment, missing_capability
from olane._engine.lane_call import LaneCall
from olane._engine.middleware import Middleware, answer_through
from olane._engine.reach import Reach
from olane._engine.services import OtherLanes, Services
from olane._engine.waits import last_wait, new_wait
from olane._journal.codec import JOURNAL_VERSION
from olane._journal.journal import Journal
from olane._journal.signals import CANCEL, PASSED, WAKE, signal_record
from olane._journal.state import FIRST_CAPABILITY
from olane._journal.steps import STOP, WORKFLOW
from olane._nodes.lane_view import LaneView
from olane._nodes.router import being_cancelled
from olane._schema.json import load_payload
from olane._schema.schema import Schema
from olane._values import world
from olane._values.address import CAPABILITIES
from olane._values.errors import (
    DamageError,
    ErrorCode,
    ModelError,
    OlaneError,
    StoreError,
    Suspended,
    TransientError,
    did_you_mean,
    is_transient,
)
from olane._values.files import File
from olane._values.model import Conversation, Delta, Model
from olane._values.secrets import redacted_message
from olane.records import (
    Attachment,
    Change,
    Cycle,
    LaneStatus,
    Prompt,
    Record,
    Reply,
    Result,
    Signal,
    Status,
    Turn,
)

_MAX_CRASHES = 5
_MAX_SETBACKS = 2880  # a day of tries, 30 s apart
_PREFLIGHT = Status(LaneStatus.PREFLIGHT)
_RUNNING = Status(LaneStatus.RUNNING)
_POSTFLIGHT = Status(LaneStatus.POSTFLIGHT)
_COMPLETED = Status(LaneStatus.COMPLETED)
RELEASED = Status(LaneStatus.PENDING, "released")
CANCELLED = Status(LaneStatus.CANCELLED, "cancelled", "The lane was cancelled.")
WRITTEN_PAST = replace(CANCELLED, error="The lane was cancelled while it waited, by a new message.")


class Runner:
    """A running lane from the inside. A capability gets it as `call.runner`.

    It appends to the journal, and tells `on_stop` when it has appended its last record. Storing
    that record, and owning the lane, are its caller's business.
    """

    # These are there from the lane's preflight on. A workflow may have no model.
    equipment: Equipment
    model: Model
    capabilities: Mapping[str, Capability]
    middleware: Sequence[Middleware]
    output: Schema | None

    def __init__(
        self,
        journal: Journal,
        lane: LaneView,
        services: Services,
        other_lanes: OtherLanes,
        emit: Callable[[Delta], None],
        on_stop: Callable[[], None],
    ) -> None:
        self.lane = lane
        self.state = journal.state
        self.services = services
        self.router = services.router
        self.other_lanes = other_lanes
        self.reach = Reach(self.state.start.reach, self.state.start.node, self.router)
        self.budgets = Budgets(self.state)
        self.calls: Calls = Calls(self)
        self.deps: Any = None
        # What capabilities keep for the length of this run.
        self.locals: dict[Any, Any] = {}
        # From the store, and not the journal: an imported journal cannot vouch for an approval.
        self.signals: dict[str, Signal] = {}
        self.new_signals: set[str] = set()  # the ids of those that no earlier run had
        self.closing = False
        self.stopped = False
        self.own_records = 0  # the journal's length before the records that close this run
        # What failed the lane, or else the transient error that ended this run.
        self.error: BaseException | None = None
        self.refusal: OlaneError | None = None  # a middleware's, of a turn of the model
        self.bill = Bill(services.prices)
        self._journal = journal
        self._emit = emit
        self._on_stop = on_stop
        self._blocked: str | None = None
        self._task: asyncio.Task[Any] | None = None

    async def run(
        self, equipment: Equipment, admit: Callable[[], Awaitable[None]], *, resumed: bool
    ) -> None:
        """Run the lane until it ends or waits. `admit` returns when it is this lane's turn."""
        if self.stopped:
            return
        self._task = asyncio.current_task()
        try:
            try:
                await self._preflight(equipment, admit, resumed)
                await self._loop()
                self._close(_POSTFLIGHT, _COMPLETED)
            except* Suspended:
                await self.calls.until_idle()
                self._close(self._suspended_status())
        except GeneratorExit:
            raise
        except (KeyboardInterrupt, SystemExit):
            self._close(RELEASED)
            raise
        except BaseException as error:  # a test's `pytest.fail`, say, must not leave it running
            if self.stopped or being_cancelled():
                self._close(RELEASED)
            else:
                self.error = self._as_transient(error) or error
                self._close(self._status_after(self.error))

    async def _preflight(
        self, equipment: Equipment, admit: Callable[[], Awaitable[None]], resumed: bool
    ) -> None:
        state = self.state
        self.equipment = equipment
        if equipment.model:
            self.model = equipment.model
        self.capabilities = equipment.capabilities.by_name
        if specs := state.start.client_tools:
            self.capabilities = {**self.capabilities, **{s.name: ClientTool(s) for s in specs}}
        self.middleware = equipment.middleware
        self.output = equipment.output
        if resumed:
            await self._take_in_signals()
        if state.start.parent and await self.other_lanes.has_ended(state.start.parent):
            self.stop(CANCELLED)
        if state.crashes >= _MAX_CRASHES:
            self.fail("crashes", f"The lane's host died {state.crashes} times at the same step.")
        if state.is_queued:
            await self._wait_for_its_turn()
        await admit()
        self.record(_PREFLIGHT)
        if resumed:
            await self.commit()  # so that a crash is counted, however soon it comes
        if self.services.deps:
            await self._build_deps(self.services.deps, resumed)
        if self.router.transport:
            await self.reach.refresh()
        if resumed or self.router.transport:
            self._record_stricter_flags()
        self.record(_RUNNING)
        self.budgets.start_clock(self.stop)

    async def _take_in_signals(self) -> None:
        store = self._journal.store
        await self.commit()
        await store.unmark(self.lane.id)  # first, or a signal could go unnoticed
        for stored in await store.signals(self.lane.id):
            self.signals[stored.id] = signal = signal_record(stored)
            if signal != self.state.signals.get(signal.id) and not signal.id.startswith(WAKE):
                self.record(signal)
                self.new_signals.add(signal.id)
        if CANCEL.id in self.state.signals:
            self.stop(CANCELLED)
        elif any(signal.value == PASSED for signal in self.signals.values()):
            self.stop(WRITTEN_PAST)

    async def _wait_for_its_turn(self) -> None:
        await self.commit()
        turn = await self.other_lanes.take_turn(self.state)
        if isinstance(turn, Turn):
            self.record(turn)
            return
        # It is woken when that turn moves on. This is for a host that dies in between.
        now = world.now_ms()
        until = now + min(max((now - self.state.created) // 2, 2000), 3600_000)
        wait = last_wait(self.state, "turn", "c1") or new_wait(self.state, "turn", "c1")
        self.calls.suspend(replace(wait, question=turn, until=until), True)

    async def _build_deps(self, factory: Callable[[Any], Awaitable[Any]], resumed: bool) -> None:
        try:
            self.deps = await factory(self.lane.scope)
        except Exception as cause:
            message = f"Host(deps=...) raised {redacted_message(cause)}"
            if resumed or isinstance(cause, OSError) or is_transient(cause):
                raise TransientError(message) from cause
            raise OlaneError(message, ErrorCode.NOT_CONFIGURED) from cause

    def _record_stricter_flags(self) -> None:
        """So that they hold even if an older version of the application resumes the lane."""
        definition = self.state.definition
        today = flags.stricter(self.reach.catalog.flags, self.equipment.capabilities.flags)
        merged = flags.stricter(definition.flags, today)
        if merged != definition.flags:
            changed = replace(definition, flags=merged)
            self.record(Change(JOURNAL_VERSION, self.state.model, changed))

    async def _loop(self) -> None:
        state = self.state
        shared_budgets = self.budgets.shared()
        while state.next != STOP:
            if failure := self.budgets.used_up():
                self.stop(failure)
            for budget in shared_budgets:
                if await self.other_lanes.budget_left(self.lane.id, budget) <= 0:
                    who = "The lane and the others of its family"
                    self.fail("budget", f"{who} used its {budget.option}.")
            if self.stopped or self.closing:
                raise Suspended
            self.record(await self._step(state.next, f"c{len(state.steps) + 1}"))
            if not len(state.steps) % 64:
                await asyncio.sleep(0)  # a lane that never waits must still let others run
        if error := state.steps[-1].error:
            config = load_payload(state.config)
            reason = config.get("reason") if isinstance(config, dict) else None
            self.fail(str(reason or "error"), error, ErrorCode.UNKNOWN)

    async def _run_workflow(self, key: str) -> Cycle:
        start = self.state.start
        request = CallRequest(key, start.node, start.workflow, start.params or "{}")
        result = await self.calls.call(request)
        if result.error is not None:
            self.error = self.calls.workflow_error
            self.record(Cycle(WORKFLOW, STOP, error=result.error))
            self.fail("error", result.error, ErrorCode(result.code or ErrorCode.UNKNOWN))
        return Cycle(WORKFLOW, STOP, result.value)

    async def _step(self, name: str, key: str) -> Cycle:
        if name == WORKFLOW and self.state.start.params is not None:
            return await self._run_workflow(key)
        capability = self.capabilities.get(name)
        if capability is None:
            if name in self.state.start.capabilities:
                self.block(missing_capability(self.state, name).message)
                raise Suspended
            message = f"Unknown capability {name!r}.{did_you_mean(name, self.capabilities)}"
            raise OlaneError(message, ErrorCode.INVALID_CAPABILITY)
        if not capability.is_part_of_the_loop:
            return await self._step_as_a_call(capability, key)
        call = LaneCall(self, key, may_suspend=True)
        call.config = self.state.config and load_payload(self.state.config)
        try:
            outcome = await capability.run(call)
        finally:
            if call.inner_calls:
                await call.inner_calls.finish()
        return cycle_of(name, outcome, self.router)

    async def _step_as_a_call(self, capability: Capability, key: str) -> Cycle:
        name = str(capability.type)
        result = await self.calls.call(
            CallRequest(key, CAPABILITIES, name, self.state.config or "{}")
        )
        # The error of any other step goes to the model, which can try something else.
        raised = result.code is not None and self.state.calls[key].attempt is not None
        drives = capability.orchestrates and not capability.description
        if result.error and ((raised and drives) or (result.code and name == FIRST_CAPABILITY)):
            raise OlaneError(result.error, result.code)
        following = result.next or FIRST_CAPABILITY
        return Cycle(name, following, result.value, result.error, result.config)

    def _suspended_status(self) -> Status:
        waits = tuple(self.calls.waits.values())
        if self._blocked:
            return Status(LaneStatus.WAITING, "blocked", self._blocked, waits=waits)
        if self.error:
            return self._status_after(self.error)
        if self.closing or not waits:
            return RELEASED
        return Status(LaneStatus.WAITING, waits=waits)

    def _as_transient(self, error: BaseException) -> TransientError | None:
        if isinstance(error, OlaneError) or not is_transient(error):
            return None
        return TransientError(redacted_message(error, self.deps))

    def _status_after(self, error: BaseException) -> Status:
        message = redacted_message(error, self.deps)
        if isinstance(error, StoreError):
            return Status(LaneStatus.PENDING, "store", message)
        if isinstance(error, TransientError) and self.state.setbacks < _MAX_SETBACKS:
            return Status(LaneStatus.PENDING, "callback", message)
        reason = "model" if isinstance(error, ModelError) else "error"
        reason = "guardrail" if error is self.refusal else reason
        code = error.code if isinstance(error, OlaneError) else ErrorCode.INTERNAL_ERROR
        return Status(LaneStatus.FAILED, reason, message, int(code))

    def record(self, record: Record, files: Sequence[File] | None = None) -> None:
        """Append a record, with the files that it brings. After a stop, this cancels the caller."""
        if self.stopped:
            raise asyncio.CancelledError
        journal = self._journal
        if type(record) is Result and (start := recovery.unstarted(self.state, record.call)):
            journal.append(start)
        if files:
            journal.attach(files)
        if type(record) is Reply or type(record) is Prompt:
            self._record_with_its_price(record)
        else:
            journal.append(record)

    def _record_with_its_price(self, record: Reply | Prompt) -> None:
        priced, paid_by_it = self.bill.price(record)
        self._journal.append(priced)  # if that refuses it, its requests are still on the bill
        for spent in self.bill.settle(paid_by_it):
            self._journal.append(spent)

    @property
    def entries(self) -> Sequence[Any]:
        """The lane's records so far, with a `Step` in place of each `Cycle`."""
        return self._journal.entries

    async def read_file(self, attachment: Attachment) -> File:
        try:
            return await self._journal.read_file(attachment)
        except DamageError as error:
            raise OlaneError(error.message, error.code) from error
        except StoreError as error:
            self.try_again_later(error)
            raise Suspended from None

    async def commit(self, *, sync: bool = False) -> None:
        """Store what is recorded. If the store fails, the lane starts nothing more."""
        if not self.stopped:
            self.calls.has_unsaved_effect = False
            try:
                if not self._journal.try_commit(sync=sync):
                    await self._journal.commit()
            except StoreError:
                self.closing = True
                raise Suspended from None
        if self.stopped:
            raise asyncio.CancelledError

    def ask_model(
        self,
        call: LaneCall,
        conversation: Conversation,
        *,
        stream: bool | Callable[[Delta], None] = True,
    ) -> Awaitable[Reply]:
        """One turn of the lane's model, through its middleware. An outage makes the lane wait.

        A function as `stream` gets the deltas in place of `emit`.
        """
        emit = stream if callable(stream) else self.emit
        streams = stream and self.equipment.use_stream
        return model_calls.ask(self, call, conversation, emit if streams else _ignore)

    def emit(self, delta: Delta) -> None:
        """Send live text to the lane's readers."""
        if not (self.stopped or delta.tool):
            self._emit(delta)

    def check_answer(self, name: str, arguments: Any) -> Awaitable[Any]:
        """A typed answer as the middleware leaves it. Raises `OlaneError` if that refuses it."""
        return answer_through(self, name, arguments)

    def was_asked_for(self, capability: Capability) -> bool:
        """Whether the lane names it: in `offer`, or among capabilities that its caller chose."""
        return self.state.start.chosen or capability.type in self.state.definition.offer

    def fail(self, reason: str, error: str, code: ErrorCode = ErrorCode.INVALID_STATE) -> None:
        """End the lane as `failed`, now."""
        self.stop(Status(LaneStatus.FAILED, reason, error, int(code)))

    def block(self, why: str) -> None:
        """Start nothing more, and leave the lane for a host whose code can go on with it."""
        self._blocked = self._blocked or why
        self.closing = True

    def try_again_later(self, error: TransientError | StoreError) -> None:
        """Start nothing more, and give the lane up for its host to retry."""
        self.error = self.error or error
        self.closing = True

    def release(self, *, now: bool) -> None:
        """Give the lane up for another owner: now, or as soon as no side effect is running."""
        self.closing = True
        if now or not self.calls.effects:
            self.stop(RELEASED)
        for follower in self.calls.followers:
            follower.cancel()

    def stop(self, status: Status) -> None:
        """End this run at once, whatever it is in the middle of."""
        if self._close(status) and self._task:
            self._task.cancel()

    def _close(self, *statuses: Status) -> bool:
        """Append the last records, unless that is done. Nothing can start after this."""
        if self.stopped:
            return False
        self.stopped = True
        self.budgets.stop_clock()
        for task in self.calls.tasks:
            task.cancel()
        self.own_records = len(self._journal.entries)
        for spent in self.bill.close():
            self._journal.append(spent)
        for record in recovery.last_records(self.state, *statuses):
            self._journal.append(record)
        self._on_stop()
        return True


def _ignore(_delta: Delta) -> None:
    pass
