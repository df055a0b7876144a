"""Making a lane's recorded calls again, without a model."""

import json
from base64 import b64decode
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any

from attrs import Factory, define, frozen

from olane import (
    Address,
    Call,
    Capability,
    CapabilityResult,
    ErrorCode,
    File,
    Host,
    Lane,
    LaneStatus,
    Middleware,
    ModelRequest,
    Node,
    Observer,
    OlaneError,
    ProposedCall,
    hookimpl,
)
from olane.kit import (
    ANY_SCOPE,
    CAPABILITIES,
    WORKFLOW_KEY,
    LaneInfo,
    LaneQuery,
    LaneState,
    Suspended,
    describe,
    load_payload,
    logger,
    outer_keys,
    redacted_message,
    to_json,
)
from olane.records import Attempt, Reply, Wait

__all__ = ["Difference", "Rerun", "is_rerun", "rerun"]

_NO_TIME_LIMIT = 2**31

Confirm = Callable[[Attempt], Awaitable[bool]]


@frozen
class Difference:
    """`recorded` and `now` are each `{"result": ...}` or `{"error": ...}`."""

    call: Attempt
    recorded: dict[str, Any]
    now: dict[str, Any]

    def __str__(self) -> str:
        call = f"Call {self.call.call}, {self.call.method}() at {self.call.address},"
        return f"{call} gave {_shown(self.now)}, not {_shown(self.recorded)}."


def _shown(outcome: dict[str, Any]) -> str:
    ((kind, value),) = outcome.items()
    return f"{'the error ' * (kind == 'error')}{json.dumps(value, ensure_ascii=False):.300}"


@define
class Rerun:
    """`lane` is the record of the rerun itself. It stops at its first `difference`."""

    lane: Lane = None  # type: ignore[assignment]
    matched: list[Attempt] = Factory(list)
    skipped: list[Attempt] = Factory(list)
    difference: Difference | None = None


def is_rerun(info: LaneInfo) -> bool:
    """Whether this lane is the record of a rerun of the lane that it follows."""
    return info.intent == f"Rerun {info.previous}"


@frozen
class _Recorded:
    call: Attempt
    outcome: dict[str, Any]
    lane: LaneState


class _AsRecorded(Middleware):
    """A lane's or a specialist's middleware, around only the calls that it wrapped before."""

    def __init__(self, inner: Middleware, repeat: "_Repeat") -> None:
        self.name = inner.name
        self._inner = inner
        self._repeat = repeat

    async def tool(self, call: ProposedCall, proceed: Callable[[], Awaitable[Any]]) -> Any:
        if self.name in self._repeat.current.lane.definition.middleware:
            return await self._inner.tool(call, proceed)
        return await proceed()


class _Confirmations(Middleware):
    """Puts every call but a read to the person, also those inside another."""

    name = "rerun"

    def __init__(self, confirm: Confirm | None) -> None:
        self.current: Attempt | None = None
        self.was_refused = False
        self._confirm = confirm
        self._approved: list[tuple[str, str]] = []  # gated calls, which have had their yes

    def start(self, call: Attempt) -> None:
        if call is not self.current:
            self.current = call
            self.was_refused = False
            self._approved.clear()

    async def _ask(self, address: str, method: str, arguments: str) -> bool:
        assert self.current
        call = Attempt(self.current.call, address, method, arguments)
        agrees = self._confirm is not None and await self._confirm(call) is True
        self.was_refused |= not agrees
        return agrees

    async def approves(self, wait: Wait) -> bool:
        if agrees := await self._ask(wait.address, wait.method, wait.arguments):
            self._approved.append((wait.address, wait.method))
        return agrees

    async def model(
        self, request: ModelRequest, proceed: Callable[[ModelRequest], Awaitable[Reply]]
    ) -> Reply:
        """For a sub-lane, of a tool that had none before."""
        raise OlaneError("A rerun calls no model.", ErrorCode.NOT_AUTHORIZED)

    async def tool(self, call: ProposedCall, proceed: Callable[[], Awaitable[Any]]) -> Any:
        target = call.address, call.method
        if target in self._approved:
            self._approved.remove(target)
        elif not (call.read_only or await self._ask(*target, to_json(call.arguments))):
            raise OlaneError(f"{call.method}() was not confirmed.", ErrorCode.NOT_AUTHORIZED)
        try:
            return await proceed()
        except Suspended:
            self._approved.append(target)  # it runs again after the wait, and needs no second yes
            raise


class _Repeat(Capability):
    """The one step of a rerun's lane, so each call meets the usual reach, policy and journal."""

    type = "rerun"
    orchestrates = control_step = True

    def __init__(
        self, calls: Sequence[_Recorded], confirm: Confirm | None, *, stop_early: bool
    ) -> None:
        self.report = Rerun()
        self.confirmations = _Confirmations(confirm)
        self.calls = calls
        self._stop_early = stop_early
        self._done = 0

    @property
    def current(self) -> _Recorded:
        return self.calls[self._done]

    async def run(self, call: Call) -> CapabilityResult:
        report = self.report
        while self._done < len(self.calls) and not (report.difference and self._stop_early):
            recorded = self.current
            self.confirmations.start(recorded.call)
            now = await self._again(call, recorded)
            if self.confirmations.was_refused:
                report.skipped.append(recorded.call)
            # As text, since Python takes true for 1.
            elif json.dumps(now, sort_keys=True) == json.dumps(recorded.outcome, sort_keys=True):
                report.matched.append(recorded.call)
            elif not report.difference:
                report.difference = Difference(recorded.call, recorded.outcome, now)
            self._done += 1
        return CapabilityResult(
            "stop", str(report.difference or "Every call that ran gave the same result.")
        )

    async def _again(self, call: Call, recorded: _Recorded) -> dict[str, Any]:
        made = recorded.call
        arguments = load_payload(made.arguments)
        try:
            result = await call.use(made.address, made.method, arguments, key=str(self._done))
        except OlaneError as error:
            return {"error": error.message}
        return {"result": _with_files_described(result, recorded.outcome.get("result"))}


def _with_files_described(now: Any, before: Any) -> Any:
    """A result as a journal has it, where a file is its name, type, size and CID."""
    if isinstance(now, File):
        return describe(now.attachment)
    if isinstance(now, list):
        items = dict(enumerate(before)) if isinstance(before, list) else {}
        return [_with_files_described(item, items.get(index)) for index, item in enumerate(now)]
    fields = before if isinstance(before, dict) else {}
    if isinstance(now, dict):
        return {name: _with_files_described(item, fields.get(name)) for name, item in now.items()}
    if isinstance(now, str) and fields.keys() >= {"file", "cid"}:
        # Bytes, which the model's call got as a file, and which code gets as base64.
        with suppress(ValueError, OlaneError):
            return describe(File(b64decode(now, validate=True)).attachment)
    return now


async def _recorded(host: Host, lane: Lane) -> AsyncIterator[_Recorded]:
    """The outermost calls to tools, in order.

    A workflow gives way to its calls, and so does a call that ran a sub-lane.
    """
    calls, events = lane.state.calls, [event async for event in lane.events()]
    spawners = {key for e in events if e.type == "child" for key in outer_keys(e.data.call)}
    outer = {key for inner in calls for key in outer_keys(inner)}
    repeated = set[str]()
    for event in events:
        if event.type == "child":
            async for inner in _recorded(
                host, await host.lanes.load(event.data.id, scope=lane.scope)
            ):
                yield inner
        if event.type != "attempt" or not event.data.reaches_tool:
            continue
        made = event.data
        if not repeated.isdisjoint([made.call, *outer_keys(made.call)]):
            continue
        drives = made.address == CAPABILITIES and (made.call in outer or "." not in made.call)
        if drives or made.call in spawners or not _is_to_a_tool(host, lane.state, made):
            continue
        repeated.add(made.call)
        result = calls[made.call].result
        if result is None or result.cut_short:
            continue
        if result.error is not None:
            yield _Recorded(made, {"error": result.error}, lane.state)
        else:
            yield _Recorded(made, {"result": load_payload(result.value)}, lane.state)


def _is_to_a_tool(host: Host, lane: LaneState, made: Attempt) -> bool:
    """As against one that a model, a client or a workflow's code carried out."""
    if made.method == "intent" or (lane.start.workflow and made.call == WORKFLOW_KEY):
        return False
    if made.address == CAPABILITIES:
        return made.method not in ("handoff", *(spec.name for spec in lane.start.client_tools))
    node = host.nodes.get(made.address)
    tool = node.olane_tools.get(made.method) if node else None
    return not (tool and tool.workflow)


async def rerun(
    host: Host,
    ref: str,
    *,
    confirm: Confirm | None = None,
    scope: Any = ANY_SCOPE,
    middleware: Sequence[Middleware] = (),
) -> Rerun:
    """Make a finished lane's calls again, and compare their results with the recorded ones.

    A call that is not `read_only`, or needs an approval, is skipped unless `confirm` says True.
    `middleware` is any that the lane had beyond its host's and its nodes'.
    """
    lane = await host.lanes.load(ref, scope=scope)
    if not lane.status.ended:
        message = f"Lane {lane.id} is {lane.status}. Only a lane that ended can be rerun."
        raise OlaneError(message, ErrorCode.INVALID_STATE)
    calls = [each async for each in _recorded(host, lane)]
    return await _repeat(host, lane, _Repeat(calls, confirm, stop_early=True), middleware)


def _other_middleware(
    host: Host, original: Lane, repeat: _Repeat, given: Sequence[Middleware]
) -> list[Middleware]:
    """What wrapped the recorded calls, and would not wrap the rerun's by itself."""

    def of_node(address: str) -> Sequence[Middleware]:
        node = host.nodes.get(Address(address))
        return node.olane_defaults.get("middleware", ()) if node else ()

    present = {each.name for each in (*host.middleware, *of_node(original.state.start.node))}
    found: list[Middleware] = []
    for lane in (each.lane for each in repeat.calls):
        at_hand = {each.name: each for each in (*of_node(lane.start.node), *given)}
        for name in lane.definition.middleware:
            if name in present or name == _Confirmations.name:
                continue
            if name not in at_hand:
                message = f"The middleware {name!r} is missing. Give it to the host, or to rerun."
                raise OlaneError(message, ErrorCode.NOT_CONFIGURED)
            found.append(_AsRecorded(at_hand[name], repeat))
            present.add(name)
    return found


async def _repeat(
    host: Host, original: Lane, repeat: _Repeat, middleware: Sequence[Middleware] = ()
) -> Rerun:
    lanes = [original.state, *(each.lane for each in repeat.calls)]
    reach = dict.fromkeys(entry for lane in lanes for entry in lane.start.reach)
    others = [each for each in host.capabilities.values() if each.description]
    given = original.state.start.files
    files = [each for each in await original.files() if each.attachment in given] if given else []
    # As a follow-up it has the original's scope, and is deleted with it.
    lane = repeat.report.lane = await original.follow_up(
        f"Rerun {original.cid}",
        workflow=repeat.type,
        capabilities=[repeat, *others],
        middleware=[repeat.confirmations, *_other_middleware(host, original, repeat, middleware)],
        reach=list(reach),
        files=files,
        time_budget=_NO_TIME_LIMIT,  # a person may take long to confirm
    )
    try:
        while lane.waiting_on:
            if (wait := lane.waiting_on[0]).kind != "approval":
                raise OlaneError(
                    f"The rerun stopped, since a call waits for its {wait.kind}. "
                    f"See lane {lane.id}."
                )
            agrees = await repeat.confirmations.approves(wait)
            await (lane.approve if agrees else lane.deny)(wait.id, by="rerun")
            await lane.execute()
    finally:
        if not lane.status.ended:
            await lane.cancel()  # nothing else could go on with it
    if lane.status is LaneStatus.CANCELLED:
        raise OlaneError(f"The rerun was cancelled. See lane {lane.id}.", ErrorCode.INVALID_STATE)
    return repeat.report


class _RerunOnStart(Observer):
    def __init__(self, host: Host) -> None:
        self._host = host

    async def on_node_started(self, node: Node) -> None:
        """Rerun, oldest first, each marked lane for which this node was the last one missing."""
        host = self._host
        query = LaneQuery(rerun_on_start=True, status=LaneStatus.COMPLETED)
        for info in reversed(await host.store.lanes(query)):
            if info.held or info.parent or info.node not in host.nodes or is_rerun(info):
                continue
            try:
                lane = await host.lanes.load(info.id)
                if not host.lanes.is_own(info.node, lane.state.definition.program):
                    continue
                calls = [each async for each in _recorded(host, lane)]
                needed = {info.node, *(each.call.address for each in calls)} - {CAPABILITIES}
                if node.address in needed and needed <= host.nodes.keys():
                    await _repeat(host, lane, _Repeat(calls, None, stop_early=False))
            except OlaneError as error:
                logger.warning("Lane %s was not rerun: %s", info.id, redacted_message(error))


@hookimpl
def olane_observer(host: Host) -> Observer:
    return _RerunOnStart(host)
