"""An exported lane as a regression test."""

import json
import os
from collections.abc import Awaitable, Callable, Iterable
from contextvars import ContextVar
from copy import copy
from itertools import zip_longest
from types import SimpleNamespace
from typing import Any, Unpack, cast

from msgspec.structs import replace

from olane import (
    Conversation,
    Host,
    Lane,
    LaneNode,
    LaneStatus,
    Middleware,
    Model,
    ModelError,
    ModelRequest,
    Node,
    OlaneError,
    Step,
    hookimpl,
)
from olane.kit import CAPABILITIES, WORKFLOW_KEY, CallState, LaneOptions, cid_text, load_payload
from olane.records import Reply, Signal, Wait
from olane.testing._models import FunctionModel
from olane.testing._recorded_inputs import keep_recorded_times, request_of

_asking: ContextVar[Lane] = ContextVar("asking")


class _NoteTheLane(Middleware):
    """A model is given only a conversation, which other middleware may have copied."""

    name = "recording"

    async def model(
        self, request: ModelRequest, proceed: Callable[[ModelRequest], Awaitable[Reply]]
    ) -> Reply:
        _asking.set(cast("Lane", request.lane))
        return await proceed(request)


async def check_recording(
    path: str | os.PathLike[str],
    *,
    tools: Iterable[Callable[..., Any] | Node] = (),
    deps: Callable[[Any], Any] | None = None,
    plugins: Iterable[object] = (),
    normalise: Callable[[Any], Any] = lambda value: value,
    context_tokens: int = Model.context_tokens,
    **options: Unpack[LaneOptions],
) -> Lane:
    """Run today's tools against the model turns of an export, and return the new lane.

    Raises `AssertionError` for the first step that differs, and runs no turn after it. The tools
    really run. `normalise` gets each value before it is compared, to drop times and the like.
    """
    from olane.plugins.archive import import_lanes

    __tracebackhide__ = True
    async with Host(store="memory:", adopt=False, only=["store.memory"]) as archive:
        ids = (await import_lanes(archive, path)).lanes
        recorded = {each: await archive.lanes.load(each) for each in ids}
        line = _line_up_to(recorded[ids[0]], recorded)
        requests = [await request_of(lane) for lane in line]

    playback = _Playback(recorded, normalise)
    playback.model.context_tokens = context_tokens
    # Whichever model a tool names for a sub-lane, it gets the recording.
    names = {lane.state.start.model.partition(":")[0].lower() for lane in recorded.values()} - {""}

    def recording(_: str, **settings: Any) -> Model:
        return copy(playback.model) if settings else playback.model  # the host notes them on it

    models = hookimpl(lambda: dict.fromkeys(names, recording))
    real_models = [info.name for info in Host().plugins if "olane_models" in info.hooks]
    async with Host(
        store="memory:",
        model=playback.model,
        deps=deps,
        plugins=[*plugins, SimpleNamespace(olane_models=models), _NoteTheLane()],
        disable=real_models,
        adopt=False,
    ) as playback.host:
        await _start_nodes(playback.host, list(tools), line)
        keep_recorded_times(playback.host, recorded)
        lane = None
        for original, request in zip(line, requests, strict=True):
            lane = await playback.play(original, request | {"previous": lane} | options)
            if playback.difference:
                raise AssertionError(playback.difference)
    assert lane
    return lane


def _line_up_to(last: Lane, recorded: dict[str, Lane]) -> list[Lane]:
    """The lanes that it follows or is a fork of, oldest first."""
    by_cid = {lane.cid: lane for lane in recorded.values()}
    line = [last]
    while link := line[0].state.previous:
        line.insert(0, recorded[link.lane] if link.lane else by_cid[cid_text(link.cid)])
    return line


async def _start_nodes(host: Host, given: list[Any], line: list[Lane]) -> None:
    loose = [each for each in given if not isinstance(each, Node)]
    for node in given:
        if isinstance(node, Node):
            await host.start(node)
            node.olane_defaults = {k: v for k, v in node.olane_defaults.items() if k != "model"}
    missing = {lane.state.start.node for lane in line} - host.nodes.keys()
    if loose and not missing:
        raise OlaneError("Functions go on the lane's own node, and that was given as a node too.")
    for address in sorted(missing):
        await host.start(LaneNode(address, tools=loose))


def _offered(lane: Lane) -> list[str]:
    """Under journal version 1, the words of its intent had these two offered."""
    listed = {spec.method for spec in lane.state.tools.values() if spec.address == CAPABILITIES}
    return sorted({*lane.state.definition.offer, *listed.intersection({"wait", "schedule"})})


def _number(wait: Wait) -> str:
    """Among the waits of its call."""
    return wait.call.rpartition(wait.key)[2]


def _had_come(then: Lane, wait: Wait) -> bool:
    """Journal version 1 does not say. A wait that is new is skipped too."""
    inner = (calls.get(wait.key) for calls in then.state.inner_calls.values())
    was_left_open = any(call and call.outcome is None for call in inner)
    return then.state.start.version == 1 or not was_left_open


def _calls(lane: Lane, step: Step) -> list[CallState]:
    """A workflow comes after its calls, since a difference in one of those is the cause."""
    if not lane.state.start.workflow:
        return list(step.calls)
    return sorted(step.calls, key=lambda call: call.key == WORKFLOW_KEY)


def _steps(lane: Lane) -> list[Step]:
    """Without those for summaries, which come when the model's window fills."""
    return [
        step
        for step in lane.state.steps
        if step.reply or "summarize" not in (step.record.type, step.record.next)
    ]


class _Playback:
    """The new lanes have the ids of the recorded ones, and so their sub-lanes do too."""

    host: Host

    def __init__(self, recorded: dict[str, Lane], normalise: Callable[[Any], Any]) -> None:
        self.model = FunctionModel(self._next_turn, name="recording")
        self.difference = ""
        self._recorded, self._normalise = recorded, normalise
        self._replies = {
            key: [step.reply for step in lane.sequence if step.reply]
            for key, lane in recorded.items()
        }
        self._compared = dict.fromkeys(recorded, 0)
        self._skipping: list[Lane] = []  # held, so that they keep the times that were changed

    async def play(self, original: Lane, options: Any) -> Lane:
        start = original.state.start
        kept = ("id", "caller", "extra_instructions", "reach")
        rules: Any = {name: getattr(start, name) for name in (*kept, "max_cycles", "token_budget")}
        rules["cost_budget"] = start.cost_budget
        rules |= {"scope": original.scope, "output": load_payload(start.output)}
        rules |= {"enabled_capability_types": start.capabilities if start.chosen else None}
        rules["offer"] = _offered(original)
        lane = await self.host.lanes.create_lane(
            start.intent, start.node, nonce=start.nonce, **rules | options
        )
        if name := min(set(start.policies) - set(lane.state.start.policies), default=None):
            raise OlaneError(f"The lane ran under the policy {name!r}. Give that in plugins=.")
        await lane.wait()
        while lane.waiting_on and not self.difference and await self._answer_waits(lane):
            await lane.wait()
        for each in await self.host.lanes.list(limit=None):
            self._compare(await self.host.lanes.load(each.id), finished=True)
        await lane.cancel()
        return lane

    def _next_turn(self, conversation: Conversation) -> Reply:
        if conversation.aside:
            return Reply("-")  # a summary, which only this model would read
        lane = _asking.get()
        self._compare(lane)
        played = lane.state.turns - lane.state.earlier_turns
        if self.difference or played >= len(self._replies[lane.id]):
            raise ModelError(self.difference or self._recorded[lane.id].error or "No more turns.")
        return self._replies[lane.id][played]

    async def _answer_waits(self, root: Lane) -> bool:
        """Give the recorded answers. False if there is none to give."""
        answered = False
        for lane, wait in await root.open_waits():
            then = self._recorded[lane.id]
            if wait.kind == "time":
                if not _had_come(then, wait):
                    continue  # an answer came first, or the lane's end
                lane.state.waits_by_key[wait.key][wait.id] = replace(wait, until=0)
                self._skipping.append(lane)
                answer: str | None = "null"
            elif same := self._same_wait(then, wait):
                signal = then.state.signals.get(same.id)
                answer = signal.value if signal else None
            else:
                what = f"call {wait.call} waits for its {wait.kind}, {self._subject(wait):.500},"
                self._differs(lane, lane.cycles + 1, f"{what} and did not before.")
                return False
            if answer is not None:
                await self.host.store.signal(lane.id, Signal(wait.id, answer))
                answered = True
        return answered

    def _same_wait(self, lane: Lane, wait: Wait) -> Wait | None:
        """The wait of another run of the lane that stands for this one."""
        for other in lane.state.waits_by_key.get(wait.key, {}).values():
            if other.kind == wait.kind and _number(other) == _number(wait):
                # An approval's id ends in a digest of its call as that was sent.
                is_same_call = wait.kind == "approval" and other.id[-32:] == wait.id[-32:]
                is_alike = wait.kind == "outcome" or self._subject(other) == self._subject(wait)
                if is_alike or (is_same_call and not (other.schema and wait.schema)):
                    return other
        return None

    def _subject(self, wait: Wait) -> str:
        if wait.kind == "answer":
            return self._text(wait.question)
        return f"{wait.method}({self._text(load_payload(wait.arguments))})"

    def _compare(self, lane: Lane, *, finished: bool = False) -> None:
        then = self._recorded.get(lane.id)
        if then is None or self._text(then.intent) != self._text(lane.intent):
            self._differs(lane, 1, "the recording has no such sub-lane.")
            return
        done, before, after = self._compared[lane.id], _steps(then), _steps(lane)
        for old, new in zip(before[done:], after[done:], strict=False):
            self._compared[lane.id] += 1
            if what := self._change(then, lane, old, new):
                self._differs(lane, old.cycle, what)
        completed = then.status is LaneStatus.COMPLETED
        if finished and (len(after) < len(before) or (completed and lane.status != then.status)):
            what = f"the lane is {lane.status}, and it went on before. {lane.error or ''}"
            self._differs(lane, lane.cycles + 1, what.rstrip())

    def _change(self, then: Lane, now: Lane, old: Step, new: Step) -> str | None:
        for before, after in zip_longest(_calls(then, old), _calls(now, new)):
            if what := self._call_change(then, now, before, after):
                return what
        if old.type != new.type:
            return f"it is {new.type}, not {old.type}."
        before, after = (self._outcome(step.record.value, step.error) for step in (old, new))
        return None if before == after else f"it gave {after:.500}, not {before:.500}."

    def _call_change(
        self, then: Lane, now: Lane, old: CallState | None, new: CallState | None
    ) -> str | None:
        before, after = (
            f"{call.name}({self._text(call.as_json()['arguments'])})" if call else "nothing"
            for call in (old, new)
        )
        if not (old and new and old.result and new.result) or before != after:
            return f"it called {after:.500}, not {before:.500}."
        for wait in then.state.waits.values():
            asked = wait.key == old.key or wait.key.startswith(f"{old.key}.")
            if asked and wait.kind in ("approval", "answer") and not self._same_wait(now, wait):
                return f"call {wait.call}, {old.name}(), no longer waits for its {wait.kind}."
            if wait.key == old.key and wait.kind == "outcome" and old.starts == new.starts:
                return None  # its result is what a person said, not what the tool returned
        if not (old.attempt or new.attempt or old.result.error or new.result.error):
            return None  # a page of a result, whose size depends on the model
        before, after = (self._outcome(r.value, r.error) for r in (old.result, new.result))
        if before == after:
            return None
        return f"call {old.key}, {old.name}(), gave {after:.500}, not {before:.500}."

    def _outcome(self, value: str | None, error: str | None) -> str:
        return (
            self._text(load_payload(value)) if error is None else f"the error {self._text(error)}"
        )

    def _text(self, value: Any) -> str:
        """Values are compared as text, since Python takes true for 1."""
        if isinstance(value, dict) and "cid" in value and str(value.get("id")) in self._recorded:
            value = value | {"cid": None}  # a sub-lane's covers its times
        return json.dumps(self._normalise(value), sort_keys=True, ensure_ascii=False, default=repr)

    def _differs(self, lane: Lane, step: int, what: str) -> None:
        kind = "sub-lane" if lane.state.start.parent else "lane"
        where = f"Step {step} of the {kind} {lane.intent!r:.200}"
        self.difference = self.difference or f"{where} differs: {what}"
