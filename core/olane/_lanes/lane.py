"""A lane, as its user holds it."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Mapping
from contextlib import aclosing
from decimal import Decimal
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar, Unpack, overload

from msgspec.structs import asdict

from olane._engine.capability import CapabilityResult, cycle_of
from olane._engine.equipment import output_type
from olane._engine.options import LaneOptions, Output, output_schema
from olane._journal import codec, text
from olane._journal.events import Event
from olane._journal.journal import Journal
from olane._journal.state import LaneState
from olane._journal.steps import STOP, WORKFLOW_KEY, Step
from olane._journal.store import LaneInfo
from olane._lanes import answers, cancelling, finding, listeners
from olane._lanes.attending import attend
from olane._lanes.creating import NewLane
from olane._lanes.following import Follower
from olane._lanes.slots import slot_released
from olane._lanes.tracked import TrackedLane
from olane._schema.json import load_payload
from olane._values.errors import ErrorCode, OlaneError, StoreError, invalid_parameters
from olane._values.files import File
from olane._values.model import Delta
from olane.records import Cycle, LaneStatus, Usage, Wait

if TYPE_CHECKING:
    from olane._lanes.supervisor import Supervisor

_NO_RESULT: Any = object()
Other = TypeVar("Other")


class Lane(Generic[Output]):
    """One intent on its way to a result. All that it shows is read from its journal.

    Each caller gets a handle of its own, which remembers the waits that it has shown them.
    """

    _shown: frozenset[str] = frozenset()
    _has_answered = False  # whether it was the first to answer a wait

    def __init__(self, lane: TrackedLane, supervisor: "Supervisor", output: Any = None) -> None:
        self._lane = lane
        self._journal = lane.journal
        self._supervisor = supervisor
        # Looked up now, since its node may have stopped by the time that the result is read.
        self._output = output if output is not None else self._find_output()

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
    def thread(self) -> str | None:
        return self.state.start.thread or None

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
    def cost(self) -> Decimal | None:
        """The US dollars that `usage` came to.

        None if any price is unknown, or if the lane ended before one of its sub-lanes.
        """
        return self.state.spending.cost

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
        """Why it failed, or that it was cancelled."""
        return self.state.last_status.error if self.status.ended else None

    @property
    def blocked(self) -> str | None:
        """Why the last host that tried could not go on with it, and what would help."""
        if self.status.ended:
            return None
        last = self.state.last_status
        below = None if self._lane.is_signalled else _blocked_by_sub_lanes(last.waits)
        return self._journal.blocked or last.error or below

    @property
    def waiting_on(self) -> list[Wait]:
        """The waits that have no answer yet. With none, a `waiting` lane needs only a host."""
        waits = self._unanswered()
        self._shown |= {wait.id for wait in waits}
        return waits

    def _unanswered(self) -> list[Wait]:
        return [wait for wait in self._lane.waits_to_show if wait.id not in self._lane.answered]

    @property
    def result(self) -> Output:
        """The answer, as an `output` if one was given. None if the lane failed or was cancelled."""
        if not self.status.ended:
            reasons = [
                f"Call {wait.call} waits for its {wait.kind}." for wait in self._unanswered()
            ]
            message = f"Lane {self.id} is {self.status}, so it has no result yet."
            message = " ".join(filter(None, (message, *reasons, self.blocked)))
            raise OlaneError(message, ErrorCode.INVALID_STATE)
        value = _result_json(self.state)
        schema = output_schema(self.output) if self.status is LaneStatus.COMPLETED else None
        if _has_files_in_its_result(self.state):
            schema = None  # they stay descriptions, since reading them takes `await lane.files()`
        result: Output = schema.parse(value, "output") if schema else value
        return result

    @property
    def output(self) -> Any:
        """The type that `result` is given as. None if there is none, or it is not at hand here."""
        return self._output if self._output is not None else self._find_output()

    def _find_output(self) -> Any:
        return output_type(self.state, self._lane.objects, self._supervisor.services)

    async def files(self) -> list[File]:
        """Those of its intent and those that its tools returned, each checked against its CID."""
        self._supervisor.services.router.check_not_inherited()
        return [await self._journal.read_file(each) for each in dict.fromkeys(self.state.files)]

    @property
    def agent_history(self) -> str:
        return text.agent_history(self.state)

    def get_execution_trace(self) -> str:
        return text.execution_trace(self.state)

    def as_json(self) -> dict[str, Any]:
        data = {
            "id": self.id,
            "status": self.status.value,
            "result": _result_json(self.state),
            "error": self.error,
            "waiting_on": [_wait_json(wait) for wait in self.waiting_on],
            "cycles": self.cycles,
            "cid": self.cid,
            "sequence": [step.as_json() for step in self.state.steps],
            "usage": asdict(self.usage),
            "cost": None if self.cost is None else f"{self.cost:f}",
        }
        return data | {"blocked": self.blocked} if self.blocked else data

    # Running and following

    async def execute(self) -> CapabilityResult:
        """Run until the lane ends or waits. Raises if it fails. Cancelling this cancels it."""
        await attend(self._supervisor, self)
        following = STOP if self.status.ended else self.state.next
        result = self.result if self.status.ended else None
        return CapabilityResult(following, result, None, self.error, self.state.rerun_on_start)

    loop = execute

    async def wait(self) -> Self:
        """Return when the lane has ended or needs an answer, in whichever process it runs."""
        self._supervisor.services.router.check_not_inherited()
        await slot_released(self._follow())
        return self

    async def _follow(self) -> None:
        lane = self._lane
        follower = Follower(self._supervisor, lane)
        while await follower.wait():
            if self._supervisor.is_view:
                listeners.listen_for_chunks(self._supervisor, lane)  # if a wait ended its stream
        await self._note_waits_as_shown()
        if lane.listeners and asyncio.current_task() not in lane.listeners:
            # A moment for `on_chunk` and `stream_to` to catch up; slower ones go on alone.
            await asyncio.wait(lane.listeners, timeout=1)

    async def _note_waits_as_shown(self) -> None:
        if self.state.last_status.waits and not self._supervisor.closed:
            self._shown |= await answers.expected_waits(
                self._supervisor, self._lane, self._shown, has_answered=self._has_answered
            )

    def events(self, after: int = 0, *, through_waits: bool = False) -> AsyncGenerator[Event, None]:
        """The events after a position, until the lane ends or (by default) needs an answer."""
        if type(after) is not int or after < 0:
            raise OlaneError(f"after must be a position, 0 or more, got {after!r:.80}.")
        self._supervisor.services.router.check_not_inherited()
        return self._events(
            after, Follower(self._supervisor, self._lane, through_waits=through_waits)
        )

    async def _events(self, after: int, follower: Follower) -> AsyncGenerator[Event, None]:
        events = self._lane.feed.read(after, lambda moved: slot_released(follower.wait(moved)))
        async with aclosing(events):
            async for event in events:
                if event.type == "status" and event.data is self.state.last_status:
                    await self._note_waits_as_shown()
                yield event

    def __aiter__(self) -> AsyncIterator[Event]:
        return self.events()

    @property
    def on_chunk(self) -> Callable[[Event], Any] | None:
        return listeners.on_chunk_of(self._supervisor, self._lane)

    @on_chunk.setter
    def on_chunk(self, listener: Callable[[Event], Any] | None) -> None:
        self._supervisor.services.router.check_not_inherited()
        listeners.set_on_chunk(self._supervisor, self._lane, listener)

    def cancel(self) -> Awaitable[None]:
        """Cancel the lane and its sub-lanes. Await it to know that none can start anything more.

        If this host runs the lane, it is `cancelled` at once.
        """
        supervisor = self._supervisor
        supervisor.services.router.check_not_inherited()
        try:
            asyncio.get_running_loop()
        except RuntimeError:  # a synchronous tool's thread
            if supervisor.loop.is_closed():
                supervisor.check_open()
            return asyncio.run_coroutine_threadsafe(
                self._cancel_on_loop(), supervisor.loop
            ).result()
        if supervisor.closed and not self._lane.run:
            if self.status.ended:
                return asyncio.create_task(asyncio.sleep(0))
            supervisor.check_open()
        return cancelling.cancel(supervisor, self._lane)

    async def _cancel_on_loop(self) -> Awaitable[None]:
        return self.cancel()

    @overload
    async def follow_up(
        self, intent: str, *, output: type[Other], **options: Any
    ) -> "Lane[Other]": ...
    @overload
    async def follow_up(self, intent: str, *, output: None, **options: Any) -> "Lane[str]": ...
    @overload
    async def follow_up(
        self, intent: str, **options: Unpack[LaneOptions[Output]]
    ) -> "Lane[Output]": ...
    async def follow_up(self, intent: str, **options: Any) -> "Lane[Any]":
        """Run a new lane that carries this one's conversation on."""
        node = self.state.start.node
        return await NewLane(self._supervisor, intent, node, {**options, "previous": self}).run()

    async def fork(
        self, step: int | None = None, **options: Unpack[LaneOptions[Output]]
    ) -> "Lane[Output]":
        """Run a new lane that goes on from a step of this one, and makes no earlier call again.

        With no `step` it keeps every call that ran. So it answers a completed lane afresh, and
        carries a failed one on. With `thread=`, it takes this lane's place in the conversation.
        """
        if not (step is None or type(step) is int):
            raise invalid_parameters(f"step must be a whole number, got {step!r:.80}.")
        forked = {**options, "previous": self, "fork": True if step is None else step}
        return await NewLane(self._supervisor, self.intent, self.state.start.node, forked).run()

    # Answering waits. `call` is a wait's `call` or `id`, and `by` says who answers.

    async def approve(
        self, call: str | None = None, *, by: str = "", arguments: Mapping[str, Any] | None = None
    ) -> Wait:
        """Let a call run. `arguments` take the place of its own, and meet the policies again.

        `call` may be left out for the lane's first wait, or for one that this handle has shown.
        Giving the same answer again does nothing; giving another one raises.
        """
        waiting = await self._choose("approval", call)
        answer: dict[str, Any] = {"approved": True}
        if arguments is not None:
            answer["arguments"] = answers.edited_arguments(self._supervisor, waiting, arguments)
        return await self._give(waiting, answer, by)

    async def deny(self, call: str | None = None, *, reason: str = "", by: str = "") -> Wait:
        """Refuse a call. The model is told the reason, and the lane goes on."""
        waiting = await self._choose("approval", call)
        return await self._give(waiting, {"approved": False, "reason": reason}, by)

    async def answer(self, text: str, call: str | None = None, *, by: str = "") -> Wait:
        """Answer a question of `call.ask`."""
        return await self._give(await self._choose("answer", call), str(text), by)

    async def resolve(
        self,
        call: str | None = None,
        *,
        result: Any = _NO_RESULT,
        retry: bool = False,
        failed: bool | str = False,
        by: str = "",
    ) -> Wait:
        """Give a client tool's result, or say how a call with an unknown outcome went."""
        if not isinstance(retry, bool):
            raise invalid_parameters(f"retry must be True or False, got {retry!r:.80}.")
        if (result is not _NO_RESULT) + bool(retry) + bool(failed) != 1:
            raise invalid_parameters("Give one of result, retry and failed.")
        answer: dict[str, Any] = {"result": result}
        if retry:
            answer = {"retry": True}
        elif failed:
            answer = {"failed": "The call did not take effect." if failed is True else str(failed)}
        waiting = await self._choose("outcome", call)
        if retry and waiting.wait.kind == "result":
            raise invalid_parameters("A client tool takes result= or failed=.")
        return await self._give(waiting, answer, by)

    async def open_waits(self) -> "list[tuple[Lane, Wait]]":
        """What the lane waits for now, with each waiting sub-lane replaced by its own waits."""
        supervisor = self._supervisor
        supervisor.check_open()
        await supervisor.cache.refresh(self._lane)
        found = []
        for lane, wait in await answers.current_waits(supervisor, self._lane):
            if wait.id not in lane.answered:
                owner = self if lane is self._lane else supervisor.handle(lane)
                self._shown |= {each.id for each in owner.waiting_on}
                found.append((owner, wait))
        return found

    def _choose(self, kind: str, call: str | None) -> Awaitable[answers.OwnedWait]:
        return answers.choose(self._supervisor, self._lane, kind, call, self._shown)

    async def _give(self, waiting: answers.OwnedWait, answer: Any, by: str) -> Wait:
        if await answers.give(self._supervisor, waiting, answer, by):
            self._has_answered = True
        return waiting.wait

    # The rest

    def add_sequence(self, result: CapabilityResult) -> None:
        """Record a step that ran elsewhere. It takes a cycle, and the model is told its result.

        A `stop` is the lane's last step, and its result the lane's.
        """
        self._supervisor.services.router.check_not_inherited()
        run = self._lane.run
        if not run or run.task or self.state.next == STOP:
            message = "Steps can be added only before the lane runs, and none after a stop."
            raise OlaneError(message, ErrorCode.INVALID_STATE)
        done = cycle_of(str(result.type), result, self._supervisor.services.router)
        following = STOP if done.type == STOP else self.state.next
        run.runner.record(Cycle(done.type, following, done.value, done.error))

    async def store(self) -> None:
        """Sync what is recorded so far. Lanes store themselves, so this is seldom needed."""
        self._supervisor.services.router.check_not_inherited()
        lane = self._lane
        if lane.run and lane.run.runner.stopped:
            await lane.run.done.wait()
        elif lane.run:
            self._journal.reindex()  # so that the lane is found by its CID as it is now
            await self._journal.commit(sync=True)
        if isinstance(lane.setback, StoreError) and not self.status.ended:
            raise lane.setback

    def to_cid(self) -> Any:
        """`cid` as a `multiformats.CID`."""
        return codec.parse_cid(self.cid)

    async def replay(self, cid: str) -> CapabilityResult:
        """What a stored lane of this scope recorded, after checking its hashes. Nothing runs."""
        self._supervisor.services.router.check_not_inherited()
        store = self._supervisor.store
        state = (await Journal.read(store, await finding.info(store, cid, self.scope))).state
        error = state.last_status.error if state.status.ended else None
        return CapabilityResult(state.next, _result_json(state), error=error)

    async def relay(self, delta: Delta | None = None) -> None:
        """For a transport: the lane has stored more in another process, or has typed this."""
        self._supervisor.services.router.check_not_inherited()
        if delta:
            self._lane.feed.emit(delta)
        else:
            await self._supervisor.cache.refresh(self._lane)

    def _repr_html_(self) -> str | None:
        pages = (observer.as_html(self) for observer in self._supervisor.observers)
        return next(filter(None, pages), None)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Lane) and self.state is other.state

    def __hash__(self) -> int:
        return hash(self.id)

    def __repr__(self) -> str:
        intent = text.one_line(self.intent, 60)
        return f"<Lane {self.id} {self.status}, {self.cycles} cycles: {intent!r}>"


def _blocked_by_sub_lanes(waits: tuple[Wait, ...]) -> str | None:
    if waits and all(wait.lane and wait.question for wait in waits):
        return f"Its sub-lane {waits[0].lane} cannot go on: {waits[0].question}"
    return None


def _has_files_in_its_result(state: LaneState) -> bool:
    call = state.calls.get(WORKFLOW_KEY) if state.start.workflow else None
    return bool(call and call.result and call.result.files)


def _result_json(state: LaneState) -> Any:
    completed = state.status is LaneStatus.COMPLETED
    return load_payload(state.steps[-1].record.value) if completed else None


def _wait_json(wait: Wait) -> dict[str, Any]:
    data = asdict(wait)
    for name in ("key", "schema", "defaults"):
        del data[name]
    return data | {"arguments": load_payload(wait.arguments)}
