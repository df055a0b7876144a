"""From the records of a turn's lane and its sub-lanes to updates."""

from collections.abc import Iterator
from contextlib import aclosing

from attrs import Factory, define

from olane import Delta, Event, Host, Lane, Step
from olane.kit import LaneState, child_id, load_payload
from olane.plugins.frontends import _calls
from olane.plugins.frontends._draft import Draft
from olane.plugins.frontends._finding import forked_from, load_or_none
from olane.plugins.frontends._updates import CallEnded, CallStarted, Content, Output
from olane.records import Attempt, InnerCall, LaneStatus, Result, Signal, Status


@define
class _Reader:
    """How far one lane has been read. Only the text of a lane that `speaks` is for the user."""

    lane: Lane
    speaks: bool
    is_forked_from: bool = False
    position: int = 0
    spawns: dict[str, "_Reader | None"] = Factory(dict)  # by key; None until its lane is stored


class Translation:
    """It always starts from the first record, so any process can pick a turn up."""

    def __init__(self, host: Host, lane: Lane) -> None:
        self.draft = Draft(lane.id)
        self.is_live = False  # whether the records that it had at the start have been read
        self.has_read_a_live_record = False
        self._host = host
        self._root = _Reader(lane, speaks=True)
        self._calls: dict[str, CallStarted] = {}
        self._ended: set[str] = set()

    @property
    def position(self) -> int:
        return self._root.position

    @property
    def has_sub_lanes(self) -> bool:
        return bool(self._root.spawns)

    async def of_forked_lanes(self) -> list[Content]:
        """A regenerated turn starts with the calls that it kept."""
        updates: list[Content] = []
        for source, position in await forked_from(self._host, self._root.lane):
            updates += await self._read(_Reader(source, True, is_forked_from=True), position)
        return [*updates, *self._end_open_calls()]

    async def of_stored_records(self) -> list[Content]:
        return await self._read(self._root, self._root.lane.position)

    async def of_sub_lanes(self) -> list[Content]:
        return await self._read_sub_lanes(self._root)

    async def of_record(self, event: Event) -> list[Content]:
        return await self._record(self._root, event)

    def of_delta(self, delta: Delta) -> Iterator[Content]:
        if delta.reset:
            yield from self.draft.retract()
        if delta.text:
            yield from self.draft.add_text(delta.text)
        if delta.output is not None:
            yield from self.draft.set_output(delta.output)

    def of_the_end(self) -> Iterator[Content]:
        lane = self._root.lane
        yield from self.draft.retract()
        yield from self._end_open_calls()
        if lane.status is not LaneStatus.COMPLETED:
            return
        last = lane.state.steps[-1]
        result = load_payload(last.record.value)
        if lane.state.start.output or not isinstance(result, str):
            if result is not None:
                yield from self.draft.ensure_step()
                yield Output(result)
        elif not last.reply and not self._was_said(result):
            yield from self.draft.commit(result)

    def _was_said(self, result: str) -> bool:
        """By the lane that took over. Its answer can be several replies, if the model paused."""
        return bool(self.draft.last_reply) and result.endswith(self.draft.last_reply)

    async def _read(self, reader: _Reader, position: int) -> list[Content]:
        updates: list[Content] = []
        if reader.position < position:
            async with aclosing(reader.lane.events(reader.position)) as events:
                async for event in events:
                    if event.position:
                        updates += await self._record(reader, event)
                    if event.position == position:
                        break
        return updates + await self._read_sub_lanes(reader)

    async def _read_sub_lanes(self, parent: _Reader) -> list[Content]:
        updates: list[Content] = []
        state = parent.lane.state
        for key, reader in list(parent.spawns.items()):
            # Loading it again takes in what another process has written.
            lane = await load_or_none(self._host, child_id(state, key), parent.lane.scope)
            if lane is None:
                continue
            if reader is None:
                is_handoff = key == state.handoff
                # A fork gives the answer afresh.
                speaks = is_handoff and parent.speaks and not parent.is_forked_from
                reader = parent.spawns[key] = _Reader(lane, speaks)
                if is_handoff:
                    updates += self._handed_over(state, key, lane)
            updates += await self._read(reader, lane.position)
        return updates

    def _handed_over(self, state: LaneState, key: str, lane: Lane) -> Iterator[Content]:
        """The call's real result is the other lane's answer, which must not come twice."""
        outer_key = key.rpartition(".")[0]
        yield from self._end(CallEnded(_calls.call_id(state, outer_key), lane.state.start.node))

    async def _record(self, reader: _Reader, event: Event) -> list[Content]:
        state = reader.lane.state
        reader.position = event.position or reader.position
        self.has_read_a_live_record = self.is_live
        record = event.data
        match record:
            case Step() if reader.speaks:
                return list(self._step(reader, record))
            case Attempt():
                return list(self._attempt(state, record))
            case Result():
                reader.spawns.pop(record.call, None)  # one that was refused
                return list(self._result(state, record))
            case Status():
                return [*await self._read_sub_lanes(reader), *self._status(reader, record)]
            case Signal():
                return list(self._signal(state, record))
            case InnerCall(action="spawn", outcome=None):
                reader.spawns.setdefault(record.call, None)
        if event.type == "child":
            updates = await self._read_sub_lanes(reader)
            reader.spawns.pop(event.data.call, None)
            return [*updates, *self._end(CallEnded(_calls.call_id(state, event.data.call)))]
        return []

    def _step(self, reader: _Reader, step: Step) -> Iterator[Content]:
        if step.reply and not step.error and step.reply.stop in ("end", "paused"):
            is_relayed = self.is_live and reader is not self._root
            yield from self.draft.commit(step.reply.text, deltas_may_follow=is_relayed)
        elif step.reply:  # it was of no use
            yield from self.draft.retract()

    def _status(self, reader: _Reader, status: Status) -> Iterator[Content]:
        if reader.speaks and status.status is LaneStatus.PENDING:
            yield from self.draft.retract()  # whoever was writing has gone
        unanswered = {wait.id for wait in reader.lane.waiting_on} if status.waits else set()
        for wait in status.waits:
            was_the_clients = wait.kind in ("answer", "result") and wait.id not in unanswered
            if wait.kind == "approval" or was_the_clients:
                yield from self._start(_calls.call_of_wait(reader.lane.state, wait))

    def _attempt(self, state: LaneState, attempt: Attempt) -> Iterator[Content]:
        call = state.calls[attempt.call]
        shown_id = _calls.call_id(state, call.key)
        if shown_id in self._calls and not attempt.requested:
            return
        # The client runs its own tool when it sees the call, so that waits until it can answer.
        if attempt.reaches_tool and _calls.is_client_tool(state, call):
            return
        # One that never started can belong to a reply that was of no use.
        if _calls.is_shown(state, call) and not _is_of_a_failed_reply(state, call.key):
            arguments = _calls.parsed(attempt.arguments)
            yield from self._start(CallStarted(shown_id, attempt.method, arguments))

    def _result(self, state: LaneState, result: Result) -> Iterator[Content]:
        call = state.calls[result.call]
        shown_id = _calls.call_id(state, call.key)
        if call.attempt and _calls.is_client_tool(state, call):
            yield from self._start(CallStarted(shown_id, call.name, _calls.parsed(call.arguments)))
        if shown_id in self._calls:
            yield from self._end(_calls.end_of_call(state, result))

    def _signal(self, state: LaneState, signal: Signal) -> Iterator[Content]:
        wait = state.waits.get(signal.id)
        if wait and wait.kind == "answer":
            question = _calls.call_of_wait(state, wait)
            yield from self._start(question)
            answer = _calls.parsed(signal.value)
            if isinstance(answer, str):
                yield from self._end(CallEnded(question.id, answer))

    def _start(self, call: CallStarted) -> Iterator[Content]:
        if self._calls.get(call.id) != call:
            self._calls[call.id] = call
            yield from self.draft.ensure_step()
            yield call

    def _end(self, end: CallEnded) -> Iterator[Content]:
        if end.id in self._calls and end.id not in self._ended:
            self._ended.add(end.id)
            yield end

    def _end_open_calls(self) -> Iterator[Content]:
        for shown_id in self._calls:
            yield from self._end(_calls.unfinished(shown_id))


def _is_of_a_failed_reply(state: LaneState, key: str) -> bool:
    if state.calls[key].attempt:
        return False
    failed = (step for step in state.steps if step.reply and step.error)
    return any(call.key == key for step in failed for call in step.calls)
