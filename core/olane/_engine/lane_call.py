"""The `Call` that a lane passes: what a tool does through it is journalled."""

import asyncio
import copy
from collections.abc import Awaitable, Callable, Iterable, Mapping
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, Self, TypeVar
from uuid import NAMESPACE_URL, uuid5

from msgspec.structs import replace

from olane._engine import sub_lanes
from olane._engine.inner_calls import InnerCalls
from olane._engine.recovery import error_of
from olane._engine.waits import last_wait, new_wait
from olane._engine.workflow_calls import WorkflowCalls
from olane._journal.keys import outer_key
from olane._nodes.call import Call, Origin
from olane._nodes.lane_view import LaneView
from olane._schema.json import digest, escape_surrogates, load_payload, to_json
from olane._values import world
from olane._values.address import Address
from olane._values.errors import (
    DamageError,
    ErrorCode,
    OlaneError,
    StoreError,
    Suspended,
    invalid_parameters,
)
from olane._values.files import File, describe, with_files
from olane.records import Attachment, InnerCall, Json

if TYPE_CHECKING:
    from olane._engine.runner import Runner

T = TypeVar("T")


class LaneCall(Call):
    """A call within a lane. `may_suspend` says that it, and all around it, can safely run again."""

    approved = True
    is_workflow = False
    model_turns = 0  # that it has asked for
    _is_unwinding = False
    is_cut_off: Callable[[], bool] | None = None

    def __init__(self, runner: "Runner", key: str, may_suspend: bool) -> None:
        self._runner = runner
        self._router = runner.router
        self.key = key
        self.caller = runner.state.start.node
        self.may_suspend = may_suspend
        self.inner_calls: InnerCalls | None = None  # made on first use

    @property
    def idempotency_key(self) -> str:
        state = self._runner.state
        name = f"olane:{state.key_base}/{self.key}"
        inner = state.start.workflow and state.inner_calls.get(outer_key(self.key), {}).get(
            self.key
        )
        if inner:
            # A fork has the same keys, and its code may make another call in this one's place.
            name += f"/{inner.address}/{inner.method}/{inner.digest}"
        return str(uuid5(NAMESPACE_URL, name))

    @property
    def lane(self) -> LaneView:
        return self._runner.lane

    @property
    def origin(self) -> Origin:
        return sub_lanes.origin_of(self._runner.state, self._runner.budgets.running_ms)

    @property
    def deps(self) -> Any:
        return self._runner.deps

    @property
    def runner(self) -> "Runner":
        return self._runner

    def branch(self) -> Self:
        """A call for one task among several, which goes on while the others wait.

        Once an inner call must wait, the call that made it starts no other.
        """
        self._inner()
        return copy.copy(self)

    async def use(
        self,
        address: str,
        method: str | None = None,
        params: Mapping[str, Any] | None = None,
        *,
        key: str | None = None,
    ) -> Any:
        address = str(Address(address))
        values = self._runner.router.jsonable_params(method or address, params)
        subject = address, str(method or ""), digest(values)
        key = self._inner().next_key(self.name_for(key, *subject))
        arguments = to_json(values)

        async def work() -> Any:
            result = await self._inner().use(key, address, method, arguments)
            if result.error is not None:
                raise error_of(result)
            value = load_payload(result.value)
            return with_files(value, await self._read(result.files)) if result.files else value

        asked = await self._inner().as_recorded(InnerCall(key, "use", *subject), values)
        return await self._do(asked, work)

    async def _read(self, files: Iterable[Attachment]) -> list[File]:
        return [await self._runner.read_file(each) for each in files]

    async def files(self, *, turns: int = 1, key: str | None = None) -> list[File]:
        if type(turns) is not int or turns < 1:
            raise invalid_parameters(f"turns must be a whole number above 0, got {turns!r:.80}.")
        asked = InnerCall(self._inner().next_key(self.name_for(key, "files")), "files")

        async def work() -> list[File]:
            # Recorded, since code that runs again would also get those of its later calls.
            at_hand = {digest(describe(each)): each for each in await self._attachments(turns)}
            names = self._outcome(asked, lambda: to_json(list(at_hand)))
            return await self._read(at_hand[name] for name in names if name in at_hand)

        return await self._do(asked, work)

    async def _attachments(self, turns: int) -> list[Attachment]:
        """Oldest first. A fork is one turn with its lane, and a given history is one too."""
        found: list[Attachment] = []
        state = self._runner.state
        if state.start.workflow and state.start.fork_of:  # it has the results that it keeps
            return list(state.files)
        while True:
            given = state.given_messages.files if state.given_messages else ()
            link = state.previous
            if not state.was_turned_away:
                of_results = state.files[len(state.start.files) + len(given) :]
                found[:0] = [*state.start.files, *of_results]
                turns -= not (link and link.position)
            if given and turns:
                found[:0] = given
                turns -= 1
            if not (turns and link):
                return found
            try:
                state = await self._runner.other_lanes.state_at(link)
            except StoreError as error:
                if isinstance(error, DamageError):
                    raise
                self._runner.try_again_later(error)
                raise Suspended from None

    async def spawn(
        self, intent: str, node: str | None = None, *, key: str | None = None, **options: Any
    ) -> LaneView:
        key = self._inner().next_key(self.name_for(key, "spawn", str(intent), str(node)))
        request = sub_lanes.SubLane(self._runner, self.key, key, intent, node, options)
        child = await self._do(request.as_inner_call(), lambda: request.run(self.may_suspend))
        if self.is_workflow and child.error:
            message = f"The sub-lane {child.id} is {child.status}. {child.error}"
            raise OlaneError(message, ErrorCode.UNKNOWN, {"lane": child.id})
        return child

    async def ask(self, question: str, *, key: str | None = None) -> str:
        question = escape_surrogates(str(question))
        key = self._inner().next_key(self.name_for(key, "ask", question))
        state = self._runner.state

        def answer() -> Json:
            wait = last_wait(state, "answer", key)
            wait = wait or new_wait(state, "answer", key, question=question)
            if wait.id not in state.signals:
                self._runner.calls.suspend(wait, self.may_suspend)
            return state.signals[wait.id].value

        return str(await self._once(InnerCall(key, "ask", digest=digest(question)), answer))

    async def wait_until(self, time: datetime, *, key: str | None = None) -> None:
        until = int(time.timestamp() * 1000)
        key = self._inner().next_key(self.name_for(key, "wait_until"))
        state = self._runner.state

        def has_come() -> Json:
            # The first time asked for stands, so "in five minutes" does not move on each run.
            wait = last_wait(state, "time", key) or new_wait(state, "time", key, until=until)
            if world.now_ms() < (wait.until or 0):
                self._runner.calls.suspend(wait, self.may_suspend)
            return "null"

        await self._once(InnerCall(key, "wait_until"), has_come)

    async def now(self, *, key: str | None = None) -> datetime:
        key = self._inner().next_key(self.name_for(key, "now"))
        milliseconds = await self._once(InnerCall(key, "now"), lambda: str(world.now_ms()))
        return datetime.fromtimestamp(milliseconds / 1000, UTC)

    async def _once(self, asked: InnerCall, outcome: Callable[[], Json]) -> Any:
        """For a call that reaches no tool. Its outcome is recorded, and stands from then on."""

        async def work() -> Any:
            return self._outcome(asked, outcome)

        return await self._do(asked, work)

    def _outcome(self, asked: InnerCall, outcome: Callable[[], Json]) -> Any:
        recorded = self._inner().recorded(asked.call)
        if recorded is None or recorded.outcome is None:
            recorded = replace(asked, outcome=outcome())
            self._runner.record(recorded)
        return load_payload(recorded.outcome)

    def begin_workflow(self) -> None:
        """Now, since even code that makes no call any more must answer for the recorded ones."""
        self.is_workflow = True
        self._inner()

    @property
    def workflow_calls(self) -> WorkflowCalls | None:
        """None unless it is the call of a workflow."""
        return self.inner_calls if isinstance(self.inner_calls, WorkflowCalls) else None

    def check_nothing_was_left_out(self) -> None:
        if self.may_suspend and self.key in self._runner.state.inner_calls:
            self._inner().check_nothing_was_left_out()

    def _inner(self) -> InnerCalls:
        if self.inner_calls is None:
            kind = WorkflowCalls if self.is_workflow else InnerCalls
            self.inner_calls = kind(self._runner, self.key, self.may_suspend)
        return self.inner_calls

    async def _do(self, asked: InnerCall, work: Callable[[], Awaitable[T]]) -> T:
        # A tool that is being unwound will run again, and its `finally` blocks with it.
        inner = self._inner()
        if interruption := self._interruption():
            raise interruption
        try:
            if self._is_unwinding and not inner.was_recorded(asked):
                raise Suspended
            return await inner.run(asked, work, self._unwind)
        except Suspended:
            # Or asyncio would log it for each task whose result the workflow does not get to read.
            if self.is_workflow and (task := asyncio.current_task()):
                task.add_done_callback(lambda done: done.cancelled() or done.exception())
            raise
        except asyncio.CancelledError:
            inner.is_cut_off = self._interruption() is not None
            raise

    def _interruption(self) -> type[BaseException] | None:
        """What is unwinding the tool from outside: its timeout, or a tool around it."""
        if self.may_suspend and self.deadline and self.deadline.expired():
            return TimeoutError
        if self.may_suspend and self.is_cut_off and self.is_cut_off():
            return asyncio.CancelledError
        return None

    def _unwind(self) -> None:
        self._is_unwinding = True
