"""The calls that one run of a tool makes, and their comparison with those of its earlier runs."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from olane._engine import recovery
from olane._engine.call_request import CallRequest
from olane._journal.keys import outer_key
from olane._nodes.branches import in_a_workflow
from olane._schema.json import digest, escape_surrogates
from olane._values.errors import OlaneError, Suspended, UnknownOutcomeError
from olane._values.shielding import shielded
from olane.records import InnerCall, Json, Result

if TYPE_CHECKING:
    from olane._engine.runner import Runner

T = TypeVar("T")
_RULE = (
    "A tool that runs again must make the same calls with the same values, and two different "
    "calls cannot share a key. Get what changes through its Call: a price with call.tool or "
    "call.use, and the time with call.now."
)


class InnerCalls:
    """Each runs in a task of its own, so only the lane's end cuts a side effect off half way."""

    acts_by_itself = True

    def __init__(self, runner: "Runner", key: str, may_suspend: bool) -> None:
        self._runner = runner
        self._key = key
        self._may_suspend = may_suspend
        self._count = 0
        self._asked: set[str] = set()  # the keys of this run so far
        self._tasks: dict[str, asyncio.Task[Any]] = {}
        self._cancelled: set[str] = set()  # the keys of calls that the tool stopped waiting for
        self.is_cut_off = False  # by its timeout, or by that of a call around it
        self._must_wait = False
        self._difference: str | None = None
        self._is_finished = False
        # A sub-lane that may go on elsewhere. The tool cannot catch that and go another way.
        self._lost: UnknownOutcomeError | None = None

    def next_key(self, name: str | None) -> str:
        if name is not None:
            return escape_surrogates(f"{self._key}.[{name}]")
        self._count += 1
        return f"{self._key}.{self._count}"

    def recorded(self, key: str) -> InnerCall | None:
        return self._runner.state.inner_calls.get(outer_key(key), {}).get(key)

    def was_recorded(self, asked: InnerCall) -> bool:
        recorded = self.recorded(asked.call)
        return recorded is not None and recovery.is_the_same(recorded, asked)

    async def as_recorded(self, asked: InnerCall, values: Any) -> InnerCall:
        """The recorded call, if this one names the same tool and values in another way."""
        recorded = self.recorded(asked.call)
        if not recorded or (recorded.address, recorded.method) == (asked.address, asked.method):
            return asked
        reach = self._runner.reach
        try:
            await reach.locate(asked.address)
            target = reach.resolve(asked.address, asked.method or None)
        except OlaneError:
            return asked
        arguments = digest(target.complete(values))
        resolved = InnerCall(asked.call, "use", target.address, target.tool.name, arguments)
        return recorded if resolved == recorded else asked

    async def use(self, key: str, address: str, method: str | None, arguments: Json) -> Result:
        calls = self._runner.calls
        may_suspend = self._may_suspend and not self._is_finished
        is_cut_off = partial(self._has_cut_off, key)
        request = CallRequest(key, address, method, arguments, may_suspend, is_cut_off)
        request.caller_acts = self.acts_by_itself
        result = await calls.call(request)
        if calls.has_unsaved_effect:
            await self._runner.commit()  # the tool acts on it next, and may crash
        return result

    def _has_cut_off(self, key: str) -> bool:
        """Whether a call was cancelled since this tool unwinds, and so will run again with it."""
        is_unwinding = self.is_cut_off or self._must_wait or self._difference is not None
        return is_unwinding and key in self._cancelled

    async def run(
        self, asked: InnerCall, work: Callable[[], Awaitable[T]], unwind: Callable[[], None]
    ) -> T:
        """`unwind` is told if the tool is to be unwound, before the tool can find that out."""
        runner = self._runner
        self._difference = self._difference or recovery.difference(runner.state, asked, self._asked)
        if self._difference:
            if self._may_suspend:
                runner.block(self._explain(self._difference))
            raise Suspended
        if self._lost and not self.was_recorded(asked):
            raise self._lost
        self._asked.add(asked.call)
        if not self.was_recorded(asked):
            runner.record(asked)
        task = self._tasks.get(asked.call) or self._start(asked.call, work, unwind)
        try:
            return await shielded(task)  # type: ignore[no-any-return]
        except asyncio.CancelledError:
            if not self.goes_on_alone(asked.call):
                task.cancel()
                self._cancelled.add(asked.call)
            raise

    def goes_on_alone(self, key: str) -> bool:
        """Whether a call is carried to its end though its caller has been cancelled."""
        return key in self._runner.calls.effects

    def _start(
        self, key: str, work: Callable[[], Awaitable[Any]], unwind: Callable[[], None]
    ) -> asyncio.Task[Any]:
        async def run() -> Any:
            in_a_workflow.set(False)
            try:
                return await work()
            except Suspended:
                self._must_wait = True
                unwind()
                raise
            except UnknownOutcomeError as error:
                if self._may_suspend and key in self._runner.state.open_spawns:
                    self._lost = error
                raise

        def forget(task: asyncio.Task[Any]) -> None:
            del self._tasks[key]
            self._runner.calls.tasks.discard(task)
            if not task.cancelled():
                task.exception()  # its caller may be gone

        self._cancelled.discard(key)
        task = self._tasks[key] = asyncio.create_task(run())
        self._runner.calls.tasks.add(task)
        task.add_done_callback(forget)
        return task

    async def finish(self) -> None:
        """The tool has returned or raised. If it had to wait, neither of those counts."""
        while self._tasks and not self._runner.stopped:
            await asyncio.wait(self._tasks.values())
        self._is_finished = not self._must_wait
        if self._runner.stopped:
            raise asyncio.CancelledError
        if self._difference and not self._may_suspend:
            raise UnknownOutcomeError(f"{self._difference} {_RULE}")
        if self._must_wait or self._difference:
            raise Suspended
        if self._lost:
            raise self._lost

    def check_nothing_was_left_out(self) -> None:
        """The tool has returned. An approved call must not be dropped in silence."""
        if difference := recovery.left_out(self._runner.state, self._key, self._asked):
            self._runner.block(self._explain(difference))
            raise Suspended

    def _explain(self, difference: str) -> str:
        outer = self._runner.state.calls.get(self._key)
        name = outer.attempt.method if outer and outer.attempt else self._runner.state.next
        return (
            f"{name}() no longer does what it recorded. {difference} {_RULE} "
            "Start a host with code that makes the recorded calls, or cancel the lane."
        )
