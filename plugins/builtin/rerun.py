"""Making a lane's recorded calls again, without a model."""

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Any

from attrs import Factory, define, frozen

from olane import (
    Call,
    Capability,
    CapabilityResult,
    Conversation,
    Delta,
    Host,
    Lane,
    LaneStatus,
    Model,
    ModelError,
    Node,
    Observer,
    OlaneError,
    hookimpl,
)
from olane.kit import ANY_SCOPE, CAPABILITIES, LaneQuery, describe, logger, value_of
from olane.records import Attempt, Reply

__all__ = ["Difference", "Rerun", "rerun"]

Confirm = Callable[[Attempt], Awaitable[bool]]


@frozen
class Difference:
    call: Attempt
    recorded: Any
    now: Any

    def __str__(self) -> str:
        call = f"Call {self.call.call}, {self.call.method}() at {self.call.address},"
        return f"{call} gave {self.now!r:.300}, not {self.recorded!r:.300}."


@define
class Rerun:
    """`lane` is the record of the rerun itself. It stops at its first `difference`."""

    lane: Lane = None  # type: ignore[assignment]
    matched: list[Attempt] = Factory(list)
    skipped: list[Attempt] = Factory(list)
    difference: Difference | None = None


class _NoModel(Model):
    name = "rerun"

    async def reply(self, conversation: Conversation, emit: Callable[[Delta], None]) -> Reply:
        raise ModelError("A rerun calls no model.")


@frozen
class _Recorded:
    call: Attempt
    outcome: Any


class _Repeat(Capability):
    """Stands in for `evaluate`, so that each call meets the usual reach, policy and journal."""

    type = "evaluate"
    orchestrates = True

    def __init__(
        self, calls: Sequence[_Recorded], confirm: Confirm | None, *, stop_early: bool
    ) -> None:
        self.report = Rerun()
        self._calls, self._confirm, self._stop_early = calls, confirm, stop_early
        self._done = 0
        self._agreed: dict[int, bool] = {}

    async def agrees(self) -> bool:
        """Whether a person wants the current call made. They are asked once."""
        if self._done not in self._agreed:
            wanted = self._confirm and await self._confirm(self._calls[self._done].call)
            self._agreed[self._done] = wanted is True
        return self._agreed[self._done]

    async def run(self, call: Call) -> CapabilityResult:
        report = self.report
        while self._done < len(self._calls) and not (report.difference and self._stop_early):
            recorded = self._calls[self._done]
            now = await self._again(call, recorded.call)
            if self._agreed.get(self._done) is False:
                report.skipped.append(recorded.call)
            elif now == recorded.outcome:
                report.matched.append(recorded.call)
            else:
                report.difference = report.difference or Difference(
                    recorded.call, recorded.outcome, now
                )
            self._done += 1
        return CapabilityResult(
            "stop", str(report.difference or "Every call that ran gave the same result.")
        )

    async def _again(self, call: Call, made: Attempt) -> Any:
        try:
            tool = call.runner.calls.resolve("a.call", made.address, made.method).tool
            if tool.repeatable or await self.agrees():
                return await call.use(
                    made.address, made.method, value_of(made.arguments), key=str(self._done)
                )
        except OlaneError as error:
            return {"error": error.message}
        return None


async def _recorded(host: Host, lane: Lane) -> AsyncIterator[_Recorded]:
    """The outermost calls to tools, in order, with those of sub-lanes in their place."""
    calls, covered = lane.state.calls, set[str]()
    outer = {key.rpartition(".")[0] for key, call in calls.items() if not call.request}
    async for event in lane.events():
        if event.type == "child":
            async for inner in _recorded(host, await host.lanes.load(event.data.id)):
                yield inner
        if event.type != "attempt" or (made := event.data).call in covered:
            continue
        inside = not calls[made.call].request and made.call.rpartition(".")[0] in covered
        container = made.method == "intent" or (
            made.address == CAPABILITIES and (made.call in outer or "." not in made.call)
        )
        if not container:
            covered.add(made.call)
        if (result := calls[made.call].result) and not (inside or container):
            yield _Recorded(
                made, {"error": result.error} if result.error else value_of(result.value)
            )


async def rerun(
    host: Host, ref: str, *, confirm: Confirm | None = None, scope: Any = ANY_SCOPE
) -> Rerun:
    """Make a finished lane's calls again, and compare their results with the recorded ones.

    A call that is not safe to repeat, or needs an approval, is skipped unless `confirm` says True.
    """
    lane = await host.lanes.load(ref, scope=scope)
    if not lane.status.ended:
        raise OlaneError(f"Lane {lane.id} is {lane.status}. Only a lane that ended can be rerun.")
    calls = [each async for each in _recorded(host, lane)]
    return await _repeat(host, lane, _Repeat(calls, confirm, stop_early=True))


async def _repeat(host: Host, original: Lane, repeat: _Repeat) -> Rerun:
    start = original.state.start
    others = [each for each in host.capabilities.values() if each.description]
    lane = repeat.report.lane = await host.lanes.run(
        f"Rerun {original.cid}",
        start.node,
        model=_NoModel(),
        capabilities=[repeat, *others],
        reach=start.reach,
        scope=original.scope,
    )
    while lane.waiting_on and all(wait.kind == "approval" for wait in lane.waiting_on):
        wait = lane.waiting_on[0]
        await (lane.approve(wait.id) if await repeat.agrees() else lane.deny(wait.id))
        await lane.execute()
    if lane.waiting_on:
        wait = lane.waiting_on[0]
        await lane.cancel()
        raise OlaneError(
            f"The rerun stopped, since a call waits for its {wait.kind}. See lane {lane.id}."
        )
    return repeat.report


class _RerunOnStart(Observer):
    def __init__(self, host: Host) -> None:
        self._host = host

    async def on_node_started(self, node: Node) -> None:
        """Rerun, oldest first, each marked lane for which this node was the last one missing."""
        host = self._host
        query = LaneQuery(rerun_on_start=True, status=LaneStatus.COMPLETED)
        for info in reversed(await host.store.lanes(query)):
            if info.held or info.parent or info.node not in host.nodes:
                continue
            try:
                lane = await host.lanes.load(info.id)
                calls = [each async for each in _recorded(host, lane)]
                needed = {info.node, *(each.call.address for each in calls)} - {CAPABILITIES}
                is_rerun = lane.state.start.model == _NoModel.name
                if node.address in needed and needed <= host.nodes.keys() and not is_rerun:
                    await _repeat(host, lane, _Repeat(calls, None, stop_early=False))
            except OlaneError as error:
                logger.warning("Lane %s was not rerun: %s", info.id, describe(error))


@hookimpl
def olane_observer(host: Host) -> Observer:
    return _RerunOnStart(host)
