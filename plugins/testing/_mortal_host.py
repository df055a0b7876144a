"""One host of a crash test: the points that it passes, and what its tools really did."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Mapping
from datetime import datetime
from functools import partial
from typing import Any, NamedTuple

from attrs import define

from olane import Call, Host, OlaneError
from olane.kit import LaneCall, Tool
from olane.testing._mortal_store import MortalStore
from olane.testing._process import Process, step_by_step

# A timer becomes this question, so the lane stops and goes on as it would, but no time passes.
TIME_IS_UP = "Is the time up? (crash_test)"
_MOST_AWAITS = 10  # of one run of a tool, which may be polling
_MOST_AWAITS_IN_TASKS = 30  # of all the tasks that it makes


class Point(NamedTuple):
    """`words` tell it from all others of a run. `call` is set for a point of a tool."""

    words: str
    call: str | None = None
    is_power_cut: bool = False

    def __str__(self) -> str:
        return f"{self.words}, losing what was not synced" if self.is_power_cut else self.words


@define
class ToolRun:
    """One start of a tool's function. `call` is its key, among the lane and its sub-lanes."""

    call: str
    tool: Tool
    has_deps: bool
    has_ended: bool = False
    has_returned: bool = False
    value: Any = None
    error: OlaneError | None = None


class MortalHost:
    """It dies at `fatal`. It does not run the calls in `spared`, and gives those values instead."""

    def __init__(self, fatal: Point | None, spared: Mapping[str, Any]) -> None:
        self.process = Process()
        self.store = MortalStore(self.process, self._reach)
        self.points: list[Point] = []
        self.tool_runs: list[ToolRun] = []
        self._fatal = fatal
        self._spared = spared
        self._threads: set[asyncio.Future[Any]] = set()

    def make_host(self, options: Mapping[str, Any]) -> Host:
        host = Host(**options, store=self.store, adopt=False)
        # Every tool is run through this, and after its start is recorded.
        host.router.invoke = partial(self._invoke, host.router.invoke)  # type: ignore[method-assign]
        return host

    def stop_counting(self) -> list[Point]:
        """The lane is over, so nothing that follows is a point."""
        self._fatal = None
        return list(self.points)

    async def wait_for_threads(self) -> None:
        """A thread cannot be stopped, so its tool is taken to have ended just before the death."""
        if self._threads:
            await asyncio.wait(self._threads)

    def _reach(self, words: str, call: str | None = None) -> None:
        if self.process.is_dead:
            return
        self.points.append(Point(words, call))
        if self.store.has_unsynced_writes:
            self.points.append(Point(words, call, is_power_cut=True))
        if self._fatal and self._fatal.words == words:
            self.process.kill()

    async def _invoke(
        self, invoke: Callable[..., Awaitable[Any]], bound: Any, call: Call, **options: Any
    ) -> Any:
        await self.process.stop_if_dead()
        if not isinstance(call, LaneCall):
            return await invoke(bound, call, **options)
        key = f"{call.runner.state.path}{call.key}"
        if key in self._spared:
            return self._spared[key]
        if call.may_suspend:
            call.wait_until = partial(_skip_the_wait, call)  # type: ignore[method-assign]
        earlier = sum(each.call == key for each in self.tool_runs)
        name = f"{bound.tool.name}() (call {key}{f', run {earlier + 1}' if earlier else ''})"

        self._reach(f"just before {name}", key)
        await self.process.stop_if_dead()
        run = ToolRun(key, bound.tool, has_deps=call.deps is not None)
        self.tool_runs.append(run)
        try:
            run.value = await self._watch(invoke(bound, call, **options), run, name)
            run.has_returned = True
        except OlaneError as error:
            run.error = error
        finally:
            run.has_ended = True
        self._reach(f"just after {name}", key)
        await self.process.stop_if_dead()
        if run.error:
            raise run.error
        return run.value

    async def _watch(self, work: Awaitable[Any], run: ToolRun, name: str) -> Any:
        if not run.tool.is_async:
            return await step_by_step(work, on_pause=partial(self._note_thread, run))
        # `gather`, `wait_for` and task groups do a tool's work in other tasks.
        in_tasks = partial(
            self._with_points, run, f"a task of {name}", iter(range(1, _MOST_AWAITS_IN_TASKS + 1))
        )
        with self.process.watching_new_tasks(in_tasks):
            return await self._with_points(run, name, iter(range(1, _MOST_AWAITS + 1)), work)

    async def _with_points(
        self, run: ToolRun, where: str, numbers: Iterator[int], work: Awaitable[Any]
    ) -> Any:
        """Each await at which it pauses has a point before it and one after, while numbers last."""
        number = None

        def on_pause(_future: Any) -> None:
            nonlocal number
            number = None if run.has_ended else next(numbers, None)
            if number:
                self._reach(f"at await {number} in {where}", run.call)

        async def before_step() -> None:
            if number and not (run.has_ended or self.process.is_dead):
                self._reach(f"after await {number} in {where}", run.call)
                await self.process.stop_if_dead()

        return await step_by_step(work, before_step, on_pause)

    def _note_thread(self, run: ToolRun, future: Any) -> None:
        if isinstance(future, asyncio.Future) and not isinstance(future, asyncio.Task):
            self._threads.add(future)
            future.add_done_callback(partial(self._on_thread_end, run))

    def _on_thread_end(self, run: ToolRun, future: asyncio.Future[Any]) -> None:
        self._threads.discard(future)
        if not (future.cancelled() or future.exception()):
            run.has_returned = True
            run.value = future.result()


async def _skip_the_wait(call: Call, time: datetime, *, key: str | None = None) -> None:
    time.timestamp()  # so that a wrong value is still an error
    await call.ask(TIME_IS_UP, key=key)
