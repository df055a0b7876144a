"""A lane, as its user holds it."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from typing import TYPE_CHECKING, Any, Generic, Self, Unpack

from msgspec.structs import asdict

from olane._journal import codec, text
from olane._journal.journal import Journal
from olane._journal.state import STOP, LaneState, Step, load_payload
from olane._journal.store import LaneInfo
from olane._lanes.answering import Answering
from olane._lanes.capability import CapabilityResult
from olane._lanes.events import Event, Feed, listen_for_chunks
from olane._lanes.options import LaneOptions, Output, output_schema
from olane._lanes.places import lending_place
from olane._lanes.runner import CANCELLED, Runner
from olane._values.errors import (
    BudgetError,
    ErrorCode,
    LaneFailedError,
    MaxCyclesError,
    OlaneError,
    StoreError,
)
from olane._values.model import Delta
from olane._values.status import LaneStatus
from olane.records import Cycle, Usage, Wait

if TYPE_CHECKING:
    from olane._lanes.manager import LaneManager

_FAILURES = {"max_cycles": MaxCyclesError, "budget": BudgetError}


class Lane(Answering, Generic[Output]):
    """One intent on its way to a result. All that it shows is read from its journal."""

    _is_remote = _enqueued = False
    _heard = 0  # the last position that `on_chunk` got
    _answered: frozenset[str] = frozenset()  # in the store, and perhaps not yet in the journal

    def __init__(self, manager: "LaneManager", journal: Journal, options: LaneOptions) -> None:
        self._manager = manager
        self._journal = journal
        self._options = options
        self._feed = Feed(journal)
        self._runner: Runner | None = None
        self._cause: BaseException | None = None  # of a failure in this process
        self._lost: OlaneError | None = None  # why this host's last stretch was not stored
        self._listening: dict[asyncio.Task[None], str] = {}  # with their listeners' names

    @property
    def on_chunk(self) -> Callable[[Event], Any] | None:
        return self._options.get("on_chunk")

    @on_chunk.setter
    def on_chunk(self, listener: Callable[[Event], Any] | None) -> None:
        self._options["on_chunk"] = listener
        listen_for_chunks(self)

    @property
    def state(self) -> LaneState:
        return self._journal.state

    @property
    def id(self) -> str:
        return self._journal.id

    @property
    def intent(self) -> str:
        return self.state.start.intent

    @property
    def scope(self) -> Any:
        return load_payload(self.state.start.scope)

    @property
    def status(self) -> LaneStatus:
        return self.state.status

    @property
    def sequence(self) -> list[Step]:
        return list(self.state.steps)

    @property
    def cycles(self) -> int:
        return len(self.state.steps)

    @property
    def max_cycles(self) -> int:
        return self.state.start.max_cycles

    @property
    def usage(self) -> Usage:
        """The tokens of this lane and of its sub-lanes."""
        return self.state.usage

    @property
    def cid(self) -> str:
        """The CID of the last block, which covers all before it. It is final once the lane ends."""
        return codec.cid_text(self._journal.head)

    @property
    def position(self) -> int:
        """That of the last stored event. `events(lane.position)` gives only what comes next."""
        return self._journal.saved

    @property
    def info(self) -> LaneInfo:
        return self._journal.info()

    @property
    def error(self) -> str | None:
        return self.state.last_status.error

    @property
    def waiting_on(self) -> list[Wait]:
        """The waits that have no answer yet. With none, a `waiting` lane needs only a host."""
        return [wait for wait in self.state.last_status.waits if wait.id not in self._answered]

    @property
    def result(self) -> Output:
        """The answer, as an `output` if one was given. None if the lane failed or was cancelled."""
        if not self.status.ended:
            why = "".join(
                f" Call {wait.call} waits for its {wait.kind}." for wait in self.waiting_on
            )
            message = f"Lane {self.id} is {self.status}, so it has no result yet.{why}"
            raise OlaneError(message, ErrorCode.INVALID_STATE)
        value = self._answer()
        shape = self.status is LaneStatus.COMPLETED and output_schema(self._options.get("output"))
        result: Output = shape.parse(value, "output") if shape else value
        return result

    def _answer(self) -> Any:
        completed = self.status is LaneStatus.COMPLETED
        return load_payload(self.state.steps[-1].record.value) if completed else None

    @property
    def agent_history(self) -> str:
        return text.agent_history(self.state)

    def get_execution_trace(self) -> str:
        return text.execution_trace(self.state)

    def as_json(self) -> dict[str, Any]:
        return {
            "id": self.id,
            "status": self.status.value,
            "result": self._answer(),
            "error": self.error,
            "waiting_on": [
                asdict(wait) | {"arguments": load_payload(wait.arguments)}
                for wait in self.waiting_on
            ],
            "cycles": self.cycles,
            "cid": self.cid,
            "sequence": [step.as_json() for step in self.state.steps],
            "usage": asdict(self.usage),
        }

    async def execute(self) -> CapabilityResult:
        """Run until the lane ends or waits. Raises if it fails. Cancelling this cancels it."""
        await self._run()
        following, result = (STOP, self.result) if self.status.ended else (self.state.next, None)
        return CapabilityResult(following, result, None, self.error, self.state.rerun_on_start)

    loop = execute

    async def _run(self, *, raising: bool = True) -> None:
        try:
            await self.wait()
        except asyncio.CancelledError:
            self._abandon()
            raise
        if raising and self.status is LaneStatus.FAILED:
            last = self.state.last_status
            error = _FAILURES.get(last.reason or "", LaneFailedError)(last.error or "", last.code)
            error.lane, error.details = self, {"lane": self.id, "reason": last.reason}
            raise error from self._cause

    def _abandon(self) -> None:
        if self._runner and not self._runner.closing:
            self._runner.stop(CANCELLED)
        elif self._is_remote:
            self.cancel()

    async def wait(self) -> Self:
        """Return when the lane has ended or needs an answer, in whichever process it runs."""
        await lending_place(self._settle())
        return self

    async def _settle(self) -> None:
        while await self._manager._owner.follow(self):
            if self._is_remote:
                listen_for_chunks(self)  # again, if a wait ended its stream
        if self._listening and asyncio.current_task() not in self._listening:
            # A moment for `on_chunk` and `stream_to` to catch up; slower ones go on alone.
            await asyncio.wait(self._listening, timeout=1)

    def events(self, after: int = 0, *, through_waits: bool = False) -> AsyncGenerator[Event, None]:
        """The events after a position, until the lane ends or (by default) needs an answer."""
        if type(after) is not int or after < 0:
            raise OlaneError(f"after must be a position, 0 or more, got {after!r:.80}.")
        return self._feed.read(
            after,
            lambda moved: lending_place(self._manager._owner.follow(self, moved, through_waits)),
        )

    def __aiter__(self) -> AsyncIterator[Event]:
        return self.events()

    def cancel(self) -> Awaitable[None]:
        """Cancel the lane and its sub-lanes. Await it to know that this is stored.

        If this host runs the lane, it is `cancelled` at once and starts nothing more.
        """
        owner = self._manager._owner
        if owner.loop.is_closed():
            owner.check_open()
        try:
            asyncio.get_running_loop()
        except RuntimeError:  # a synchronous tool's thread
            return asyncio.run_coroutine_threadsafe(self._cancel_on_loop(), owner.loop).result()
        return owner.cancel(self)

    async def _cancel_on_loop(self) -> Awaitable[None]:
        return self.cancel()

    async def follow_up(self, intent: str, **options: Unpack[LaneOptions]) -> "Lane":
        """Run a new lane that carries this one's conversation on."""
        return await self._manager.run(
            intent, self.state.start.node, **options | {"previous": self}
        )

    def add_sequence(self, result: CapabilityResult) -> None:
        """Record a step that ran elsewhere. It takes a cycle, and the model is told its result.

        A `stop` is the lane's last step, and its result the lane's.
        """
        if not self._runner or self._runner.started or self.state.next == STOP:
            message = "Steps can be added only before the lane runs, and none after a stop."
            raise OlaneError(message, ErrorCode.INVALID_STATE)
        done = self._runner.calls.cycle_of(str(result.type), result)
        following = STOP if done.type == STOP else self.state.next
        self._runner.record(Cycle(done.type, following, done.value, done.error))

    async def relay(self, delta: Delta | None = None) -> None:
        """For a transport: the lane has stored more in another process, or has typed this."""
        if delta:
            self._feed.emit(delta)
        else:
            await self._manager._owner.refresh(self)

    async def store(self) -> None:
        """Sync what is recorded so far. Lanes store themselves, so this is seldom needed."""
        if runner := self._runner:
            if runner.stopped:
                await runner.done.wait()
            else:
                self._journal.reindex()  # so that the lane is found by its CID as it is now
                await self._journal.commit(sync=True)
        if isinstance(self._lost, StoreError) and not self.status.ended:
            raise self._lost

    def to_cid(self) -> Any:
        """`cid` as a `multiformats.CID`."""
        return codec.parse_cid(self.cid)

    async def replay(self, cid: str) -> CapabilityResult:
        """What a stored lane of this scope recorded, after checking its hashes. Nothing runs."""
        lane = await self._manager.replay(cid, scope=self.scope)
        return CapabilityResult(lane.state.next, lane._answer(), error=lane.error)

    def _repr_html_(self) -> str | None:
        pages = (observer.as_html(self) for observer in self._manager._services.observers)
        return next(filter(None, pages), None)

    def __repr__(self) -> str:
        intent = text.one_line(self.intent, 60)
        return f"<Lane {self.id} {self.status}, {self.cycles} cycles: {intent!r}>"
