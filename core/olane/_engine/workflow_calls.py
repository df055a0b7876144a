"""The calls of a workflow, which may have many tasks, and must make each recorded call again.

A run that follows another gets the recorded results in the recorded order, so that its tasks take
the same turns. The first run gets them in that order too, one at a time. Nothing new starts until
a run has come back to every recorded call.
"""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeVar

from olane._engine import recovery
from olane._engine.inner_calls import InnerCalls
from olane._journal.keys import outer_key
from olane._values.errors import OlaneError, Suspended
from olane.records import Child, InnerCall, Result

if TYPE_CHECKING:
    from olane._engine.runner import Runner

T = TypeVar("T")
# For code that awaits something other than its calls, to come to the next recorded one.
_PATIENCE_SECONDS = 5
# A result takes a turn of the event loop for each task and future between it and the next call.
_TURNS_TO_SETTLE = 12


class WorkflowCalls(InnerCalls):
    acts_by_itself = False

    def __init__(self, runner: "Runner", key: str, may_suspend: bool) -> None:
        super().__init__(runner, key, may_suspend)
        self._missing = dict(runner.state.inner_calls.get(key, {}))  # recorded, and not yet made
        self._parked: set[str] = set()  # those that must wait, and have not yet been told so
        self._working = 0  # calls under way, the parked ones among them
        self._stirred = asyncio.Event()
        self._held = 0  # new calls that wait for the replay
        self._has_returned = False
        # A transport sets these two for a workflow whose code runs in another process.
        self.settle: Callable[[], Awaitable[None]] = _settle
        self.lost_its_process = False
        self._moved = asyncio.Event()
        self._may_end: defaultdict[str, asyncio.Event] = defaultdict(asyncio.Event)
        self._records_read = 0 if self._missing else len(runner.entries)
        self._script = self._read_script()
        self._has_ended = {key for is_end, key in self._script if is_end}
        self._replay = self._in_background(self._play()) if self._script else None
        self._last_handover: asyncio.Task[None] | None = None

    def _in_background(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._runner.calls.tasks.add(task)
        task.add_done_callback(self._runner.calls.tasks.discard)
        return task

    def _read_script(self) -> list[tuple[bool, str]]:
        """In order, whether each new record is the end of a call or its start, and its key."""
        records = self._runner.entries[self._records_read :]
        self._records_read += len(records)
        script = []
        for record in records:
            if (
                type(record) not in (InnerCall, Result, Child)
                or outer_key(record.call) != self._key
            ):
                continue
            if type(record) is InnerCall:
                script.append((False, record.call))
            if type(record) is not InnerCall or record.outcome is not None:
                script.append((True, record.call))
        return list(dict.fromkeys(script))

    async def _play(self) -> None:
        is_in_step = True
        for is_end, key in self._script:
            if not is_end:
                is_in_step = is_in_step and await self._until_it_is_made(key)
            elif is_in_step:
                await self._hand_over(key)
            else:
                self._may_end[key].set()

    async def _hand_over(self, key: str, after: asyncio.Task[None] | None = None) -> None:
        """Let a call that has ended return, and give the workflow time to act on that."""
        if after:
            await asyncio.wait([after])
        self._may_end[key].set()
        if task := self._tasks.get(key):
            is_alone = len(self._tasks) == 1
            await asyncio.wait([task])
            if not is_alone:
                await self.settle()

    async def _until_earlier_ends_are_handed_over(self, key: str) -> None:
        """A result is recorded a while before it returns, so another could overtake it."""
        if len(self._tasks) == 1 and (self._last_handover is None or self._last_handover.done()):
            self._records_read = len(self._runner.entries)
            return
        for is_end, ended in self._read_script():
            if is_end and ended in self._tasks and not self._runner.stopped:
                self._has_ended.add(ended)
                handover = self._hand_over(ended, self._last_handover)
                self._last_handover = self._in_background(handover)
        if key in self._has_ended:
            await self._may_end[key].wait()

    async def _until_it_is_made(self, key: str) -> bool:
        """False if the workflow stops making calls first."""
        with suppress(TimeoutError):
            while key in self._missing and not self._has_returned:
                self._moved.clear()
                async with asyncio.timeout(_PATIENCE_SECONDS):
                    await self._moved.wait()
        if key in self._missing:
            await self.settle()
        return key not in self._missing

    async def run(
        self, asked: InnerCall, work: Callable[[], Awaitable[T]], unwind: Callable[[], None]
    ) -> T:
        key = asked.call
        if self._missing.pop(key, None):
            self._moved.set()
        elif not self.recorded(key):
            if self._replay:
                await self._until_all_are_made_again(asked)
            if self._has_returned or self._must_wait:
                raise Suspended  # in a task that it left behind
        return await super().run(asked, lambda: self._in_its_turn(key, work), unwind)

    async def _until_all_are_made_again(self, asked: InnerCall) -> None:
        assert self._replay
        self._held += 1
        try:
            await asyncio.wait([self._replay])
            if self._left_calls_out() and not (self._difference or self._must_wait):
                first = next(iter(self._missing.values()))
                self._difference = recovery.made_in_its_place(first, asked)
            self._replay = self._replay if self._missing else None
        finally:
            self._held -= 1
            self._stir()

    def _left_calls_out(self) -> bool:
        """A run that broke off says nothing of what its code would have done."""
        return bool(self._missing) and not self.lost_its_process

    async def _in_its_turn(self, key: str, work: Callable[[], Awaitable[T]]) -> T:
        self._working += 1
        try:
            if key in self._has_ended:
                await self._may_end[key].wait()
            elif self._replay and not self._replay.done():
                await asyncio.wait([self._replay])
            if self._difference:
                raise Suspended
            try:
                value = await work()
            except OlaneError:
                await self._until_earlier_ends_are_handed_over(key)
                raise
            await self._until_earlier_ends_are_handed_over(key)
            return value
        except Suspended:
            if key not in self._has_ended:  # or the other tasks are waiting for its result
                await self._let_the_other_tasks_go_on(key)
            raise
        finally:
            self._working -= 1
            self._stir()

    async def _let_the_other_tasks_go_on(self, key: str) -> None:
        """The workflow is unwound only when all its tasks wait."""
        self._parked.add(key)
        self._stir()
        try:
            while not (self._must_wait or self._runner.closing):
                if self._has_returned and not self.goes_on_alone(key):
                    raise asyncio.CancelledError
                if self._is_busy():
                    await self._stirred.wait()
                    continue
                await self.settle()
                if not self._is_busy() and (self.goes_on_alone(key) or not self._has_returned):
                    return
        except asyncio.CancelledError:
            self._runner.calls.waits.pop(key, None)  # it lost a race, so nobody waits for it
            raise
        finally:
            self._parked.discard(key)

    def _is_busy(self) -> bool:
        return bool(self._held or self._working > len(self._parked))

    def _stir(self) -> None:
        """Have the parked calls look again, if they may now be all that is left."""
        if self._parked and (self._has_returned or self._runner.closing or not self._is_busy()):
            self._stirred.set()
            self._stirred = asyncio.Event()

    def goes_on_alone(self, key: str) -> bool:
        """A side effect that started in an earlier run must be accounted for, wanted or not."""
        state = self._runner.state
        call = state.calls.get(key)
        has_started = bool(call and call.attempt and not call.attempt.read_only)
        return has_started or key in state.open_spawns or recovery.has_an_unsettled_call(state, key)

    async def finish(self) -> None:
        self._has_returned = True
        self._moved.set()
        self._stir()
        if self._replay and not self._runner.stopped:
            await asyncio.wait([self._replay])
        await super().finish()
        if self._left_calls_out() and self._may_suspend:
            first = next(iter(self._missing.values()))
            self._runner.block(self._explain(recovery.ended_without(first)))
            raise Suspended


async def _settle() -> None:
    """Let the workflow's tasks come to their next calls."""
    for _ in range(_TURNS_TO_SETTLE):
        await asyncio.sleep(0)
