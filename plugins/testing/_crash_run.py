"""One run of a crash test: fresh state, a host that dies, a new one, and the check."""

import asyncio
import inspect
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack
from typing import Any

from olane import CapabilityResult, Host, Lane, LaneNode, LaneStatus, Node, UnknownOutcomeError
from olane.records import Wait
from olane.testing import _crash_calls
from olane.testing._crash_arguments import Application, check_host_options
from olane.testing._mortal_host import TIME_IS_UP, MortalHost, Point, ToolRun

_ENGINE_SAYS_IT_STRAYED = "must make the same calls with the same values"
_ANSWERED_FROM_OUTSIDE = ("approval", "answer", "outcome", "result")


class RunFailedError(Exception):
    """`tool` is set if the run itself shows which tool is at fault."""

    def __init__(self, problem: str, tool: str | None = None) -> None:
        super().__init__(problem)
        self.tool = tool


class CheckFailedError(RunFailedError):
    pass


class UnresolvedError(Exception):
    """A side effect was cut off half way, and only a person can say how it went."""


class Run:
    def __init__(
        self,
        application: Application,
        fatal: Point | None = None,
        spared: Mapping[str, Any] | None = None,
    ) -> None:
        """The second host does not repeat the calls in `spared`."""
        self._application = application
        self._fatal = fatal
        self._spared = spared or {}
        self._hosts: list[MortalHost] = []
        self._state: Any = None
        self._newest_host: Host | None = None
        self.points: Sequence[Point] = ()

    @property
    def has_crashed(self) -> bool:
        return len(self._hosts) > 1

    def repeated(self) -> list[ToolRun]:
        """The calls that ran again, by their last runs before that, innermost first."""
        first = self._hosts[0].tool_runs
        if self.has_crashed:
            again = {each.call for each in self._hosts[1].tool_runs}
        else:
            again = {each.call for each in first if sum(each.call == x.call for x in first) > 1}
        found = {each.call: each for each in first if each.call in again}
        return sorted(found.values(), key=lambda each: -each.call.count("."))

    @property
    def _tool_runs(self) -> list[ToolRun]:
        return [run for host in self._hosts for run in host.tool_runs]

    async def make(self) -> None:
        """Raises `RunFailedError` or `UnresolvedError`."""
        self._state = await _awaited(self._application.setup())
        async with AsyncExitStack() as stack:  # a dead host stays frozen until after the check
            first = self._add_host(stack, MortalHost(self._fatal, {}))
            lane = await self._run_on(first)
            if lane is None:
                assert self._fatal
                second = self._add_host(stack, MortalHost(None, self._spared))
                await first.store.copy_to(second.store, lose_unsynced=self._fatal.is_power_cut)
                lane = await self._run_on(second)
            assert lane
            await self._check(lane)

    def _add_host(self, stack: AsyncExitStack, host: MortalHost) -> MortalHost:
        self._hosts.append(host)
        stack.push_async_callback(host.process.clean_up)
        return host

    async def _run_on(self, mortal: MortalHost) -> Lane | None:
        """None if the host died."""
        ended: asyncio.Future[Lane] = asyncio.get_running_loop().create_future()
        main = mortal.process.start(self._serve(mortal, ended))
        outcomes: list[asyncio.Future[Any]] = [main, ended, mortal.process.died]
        try:
            async with asyncio.timeout(self._application.timeout):
                await asyncio.wait(outcomes, return_when=asyncio.FIRST_COMPLETED)
                if mortal.process.is_dead:
                    await mortal.wait_for_threads()
                    return None
        except TimeoutError:
            seconds = self._application.timeout
            problem = f"The lane did not end within timeout={seconds:g} seconds."
            raise RunFailedError(f"{problem}{self._why_it_hangs(mortal)}") from None
        if main.done():
            main.result()
        return ended.result()

    def _why_it_hangs(self, mortal: MortalHost) -> str:
        running = [each.tool.name for each in mortal.tool_runs if not each.has_ended]
        if not running:
            return ""
        if not self.has_crashed:
            return f" {running[-1]}() is still running."
        return (
            f" {running[-1]}() is still running. Does it wait for a lock that the dead host holds? "
            "A dead host releases nothing. Make the lock in `nodes`, so that each host has its own."
        )

    async def _serve(self, mortal: MortalHost, ended: asyncio.Future[Lane]) -> None:
        application = self._application
        options = {}
        if application.host_options:
            options = await _awaited(application.host_options(self._state))
            check_host_options(options)
        async with mortal.make_host({"model": application.options.get("model"), **options}) as host:
            self._newest_host = host
            node = await self._start_nodes(host)
            # On the second host this finds the first one's lane, if its start was stored.
            lane = await node.submit(application.intent, **application.options)
            while not (await lane.wait()).status.ended:
                await self._answer_waits(lane)
            self.points = mortal.stop_counting()
            ended.set_result(lane)
            await asyncio.Future()  # the check may use the lane's host

    async def _start_nodes(self, host: Host) -> LaneNode:
        made = await _awaited(self._application.nodes(self._state))
        nodes = list(made) if isinstance(made, list | tuple) else [made]
        if not (nodes and isinstance(nodes[0], LaneNode)):
            wanted = "a LaneNode, or a list of nodes that starts with one"
            raise TypeError(f"nodes must return {wanted}, got {made!r:.80}.")
        for node in nodes:
            if isinstance(node, Node) and node.olane_host:
                raise TypeError(f"nodes must make {node.address} anew each time that it is called.")
            await host.start(node)
        return nodes[0]

    async def _answer_waits(self, lane: Lane) -> None:
        if lane.blocked:
            tool = lane.blocked.partition("() no longer does")[0].split()[-1]
            has_strayed = _ENGINE_SAYS_IT_STRAYED in lane.blocked
            raise RunFailedError(lane.blocked, tool if has_strayed else None)
        for _, wait in await lane.open_waits():
            if wait.kind == "outcome" and _ENGINE_SAYS_IT_STRAYED in wait.question:
                problem = f"{wait.method}() no longer does what it recorded. {wait.question}"
                raise RunFailedError(problem, wait.method)
            if wait.question == TIME_IS_UP:
                await lane.answer("Yes.", wait.call)
                continue
            if self._application.answer and wait.kind in _ANSWERED_FROM_OUTSIDE:
                await _awaited(self._application.answer(self._state, lane, wait))
            for owner, still_open in await lane.open_waits():
                if still_open.id == wait.id:
                    await self._answer_by_default(lane, wait, f"{owner.state.path}{wait.key}")

    async def _answer_by_default(self, lane: Lane, wait: Wait, call: str) -> None:
        if wait.kind == "approval":
            await lane.approve(wait.call, by="crash_test")
        elif wait.kind == "outcome":
            await self._resolve_truthfully(lane, wait, call)
        elif wait.kind == "answer":
            advice = "Answer it in `answer=`, with `await lane.answer(...)`."
            raise RunFailedError(f"The lane asks {wait.question!r}. {advice}")
        elif wait.kind == "result":
            advice = "Give it in `answer=`, with `await lane.resolve(wait.call, result=...)`."
            raise RunFailedError(f"The client tool {wait.method}() needs its result. {advice}")
        else:
            raise RunFailedError(f"The lane waits for its {wait.kind}. {wait.question}")

    async def _resolve_truthfully(self, lane: Lane, wait: Wait, call: str) -> None:
        runs = [run for run in self._tool_runs if run.call == call]
        last = runs[-1] if runs else None
        was_cut_off = self.has_crashed and not any(
            run.call == call for run in self._hosts[-1].tool_runs
        )
        if last is None:
            await lane.resolve(wait.call, retry=True, by="crash_test")
        elif not was_cut_off or isinstance(last.error, UnknownOutcomeError):
            if len(runs) > 1 and last.error and not isinstance(last.error, UnknownOutcomeError):
                problem = f"{wait.method}() is marked idempotent, but its repeat raised"
                raise RunFailedError(f"{problem}: {last.error}", wait.method)
            problem = f"The outcome of {wait.method}() is unknown. {wait.question}"
            raise RunFailedError(f"{problem} Resolve it in `answer=`.")
        elif last.error:
            await lane.resolve(wait.call, failed=str(last.error) or True, by="crash_test")
        elif last.has_returned:
            value = last.value.result if isinstance(last.value, CapabilityResult) else last.value
            await lane.resolve(wait.call, result=value, by="crash_test")
        else:
            raise UnresolvedError

    async def _check(self, lane: Lane) -> None:
        assert self._newest_host
        try:
            await self._check_outcome(lane)
        except CheckFailedError as failure:
            calls = await _crash_calls.calls_of(self._newest_host)
            lines = [str(failure), *_crash_calls.failures(calls, self._tool_runs)]
            raise CheckFailedError("\n".join(lines)) from failure.__cause__
        if self._fatal is None:
            calls = await _crash_calls.calls_of(self._newest_host)
            if why := _crash_calls.why_untested(calls, self._tool_runs):
                lines = [why, *_crash_calls.failures(calls, self._tool_runs)]
                raise RunFailedError("\n".join(lines))

    async def _check_outcome(self, lane: Lane) -> None:
        if lane.status is LaneStatus.FAILED:  # or a lane that did nothing could pass
            raise CheckFailedError(f"The lane failed: {lane.error}")
        try:
            verdict = await _awaited(self._application.check(self._state, lane))
        except (KeyboardInterrupt, SystemExit, asyncio.CancelledError):
            raise
        except BaseException as error:  # `pytest.fail` raises no `Exception`
            raise CheckFailedError(f"The check failed: {type(error).__name__}: {error}") from error
        if verdict is not None and not verdict:
            raise CheckFailedError(f"The check returned {verdict!r}.")


async def _awaited(value: Any) -> Any:
    return await value if inspect.isawaitable(value) else value
