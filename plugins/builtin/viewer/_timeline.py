"""A lane's records, laid out as cycles on one clock, with its sub-lanes among them."""

from bisect import bisect_right
from typing import Any

from attrs import Factory, define, frozen

from olane import Answer, ErrorCode, LaneStatus, OlaneError, Step, StoreError
from olane.kit import (
    CallState,
    Journal,
    LaneInfo,
    LaneQuery,
    LaneState,
    Store,
    call_order,
    cid_text,
    load_payload,
    outer_keys,
    result_text,
)
from olane.records import (
    Attempt,
    Child,
    Json,
    Notice,
    Prompt,
    Reply,
    Result,
    Signal,
    Spent,
    Status,
    Wait,
)

_EVENTS = {
    "crash": "Its host died, and another took it up.",
    "released": "Its host let it go.",
    "store": "The store failed.",
    "callback": "Its deps, a policy or middleware failed, and it was tried again.",
    "blocked": "It could not go on with that host's code or nodes.",
}
_END_BY_THEMSELVES = ("time", "model", "reply", "node", "turn")


@frozen
class Turn:
    """A reply, and what the model had been shown since its last one. Times are wall times."""

    shown: list[Prompt | Notice | Answer]
    reply: Reply
    start: int
    end: int
    afresh: bool


@define
class Run:
    """A call, from its first attempt to its result."""

    call: CallState
    start: int | None = None
    end: int | None = None
    approval: Any = None  # the answer to its last request for one
    shown_to_approver: Json | None = None

    @property
    def arguments(self) -> Json | None:
        """None if the journal does not have them, as for a tool's own call that was refused."""
        call = self.call
        if call.request or call.attempt:
            return call.edited_arguments or call.arguments
        if call.unstarted and call.result and call.result.error is None:
            return call.unstarted.arguments  # a fork has kept it
        return self.shown_to_approver


@define
class Cycle:
    number: int
    start: int
    type: str
    step: Step | None = None
    end: int | None = None
    turns: list[Turn] = Factory(list)
    runs: list[Run] = Factory(list)
    summaries: list[Prompt] = Factory(list)
    # The time, a text or else who answered, the wait and its answer.
    events: list[tuple[int, str, Wait | None, Any]] = Factory(list)
    children: list["Timeline"] = Factory(list)

    def parts(self) -> list[tuple[int, "Run | Timeline"]]:
        """Calls and sub-lanes with their depths, each under the call that it is part of."""
        keyed: list[tuple[str, Run | Timeline]] = [(run.call.key, run) for run in self.runs]
        keys = {key for key, _ in keyed}
        keyed += [(child.spawned_by or "z" * 9, child) for child in self.children]
        keyed.sort(key=lambda each: call_order(each[0]))
        return [(sum(above in keys for above in outer_keys(key)), part) for key, part in keyed]


def _verdict(signal: Signal) -> str:
    answer = load_payload(signal.value)
    if _was_passed_over(answer):
        return "Passed over by a new message"
    if signal.id.startswith("approval:"):
        return "Approved" if answer.get("approved") is True else "Denied"
    return "Resolved" if signal.id.startswith("outcome:") else "Answered"


def _was_passed_over(answer: Any) -> bool:
    """Whether a later turn of its thread ended the wait, so that nobody answered it."""
    return isinstance(answer, dict) and "passed" in answer


class Timeline:
    """One lane. Until it is `read`, there is only its line in the index."""

    def __init__(self, store: Store, info: LaneInfo) -> None:
        self.info = info
        self.journal = Journal(info.id, store)
        self.damage: str | None = None
        self.cycles: list[Cycle] = []
        self.children: dict[str, Timeline] = {}
        self.spawned_by = ""
        self.answered: dict[str, str] = {}  # how, for each wait that no host has taken up since
        self._taken = self._turns = 0
        self._last = info.created
        self._runs: dict[str, Run] = {}
        self._spawns: dict[str, tuple[str, Cycle]] = {}
        self._shown: list[Prompt | Notice | Answer] = []
        self._asked: list[str] = []  # the calls of the last reply
        self._waits: list[Wait] = []  # those of its last wait
        self._afresh = False
        self._marks = [(info.created, 0, False)]  # a time, the clock then, and whether it runs

    @property
    def state(self) -> LaneState | None:
        return self.journal.state if self.journal.entries else None

    @property
    def status(self) -> LaneStatus:
        return self.journal.state.status if self.state and not self.damage else self.info.status

    @property
    def end(self) -> int:
        return max(self._last, self.info.updated)

    def clock(self, time: int) -> int:
        """How long the lane had run by then. A night's wait would dwarf everything else."""
        index = max(1, bisect_right(self._marks, time, key=lambda mark: mark[0]))
        since, reading, runs = self._marks[index - 1]
        return reading + max(0, time - since) * runs

    async def read(self) -> None:
        """Take in the new blocks, each checked against its CID, up to any that is damaged."""
        journal, store = self.journal, self.journal.store
        if self.damage or (self.state and self.status.ended):
            return
        position = len(journal.entries)
        blocks = await store.read(journal.id, position)
        try:
            await journal.take(blocks, position, store.read_shared)
            if not position:
                journal.check_index(self.info, blocks)
        except StoreError as error:
            self.damage = f"{error.message.rstrip('.')}. Nothing after that is shown."
        for record, time in zip(
            journal.entries[self._taken :], journal.times[self._taken :], strict=True
        ):
            self._take(record, time)
            self._last = time
        self._taken = len(journal.entries)
        if self.info.signalled:
            self.answered = {each.id: _verdict(each) for each in await store.signals(journal.id)}
        if self.state and self.status is LaneStatus.RUNNING and self.state.next != "stop":
            self._open_cycle()

    def _open_cycle(self) -> Cycle:
        last = self.cycles[-1] if self.cycles else None
        if last and not last.step:
            return last
        first = "workflow" if self.state and self.state.start.workflow else "evaluate"
        name = last.step.record.next if last and last.step else first
        self.cycles.append(Cycle(len(self.cycles) + 1, self._last, name))
        return self.cycles[-1]

    def _run(self, key: str) -> Run:
        if key not in self._runs:
            self._runs[key] = Run(self.journal.state.calls.get(key) or CallState(key))
            self._open_cycle().runs.append(self._runs[key])
        return self._runs[key]

    def _take(self, record: Any, time: int) -> None:
        match record:
            case Step():
                cycle = self._open_cycle()
                cycle.step, cycle.end, cycle.type = record, time, record.record.type
            case Reply():
                self._reply(record, time)
            case Attempt():
                run = self._run(record.call)
                if record.reaches_tool:
                    run.start = run.start or time
            case Spent():
                text = f"{record.usage.total_tokens:,} tokens went on a reply that was not kept."
                if record.unread:
                    text = "It left a request whose reply it never read, and which may be billed."
                cycle = self.cycles[-1] if self.cycles else self._open_cycle()
                cycle.events.append((time, text, None, None))
            case Result():
                self._run(record.call).end = time
            case Notice():
                self._shown += [*self._answers(), record]
            case Prompt():
                self._afresh = bool(self._turns or self._shown)
                self._shown, self._asked = [record], []
                if self._afresh:
                    self._open_cycle().summaries.append(record)
            case Status():
                self._status(record, time)
            case Signal():
                self._signal(record, time)
            case Child():
                self._spawns[record.id] = record.call, self._open_cycle()

    def _reply(self, reply: Reply, time: int) -> None:
        turn = Turn([*self._shown, *self._answers()], reply, self._last, time, self._afresh)
        self._open_cycle().turns.append(turn)
        self._shown, self._afresh, self._turns = [], False, self._turns + 1
        number = self.journal.state.earlier_turns + self._turns
        self._asked = [f"{number}.{index}" for index in range(1, len(reply.calls) + 1)]

    def _answers(self) -> list[Answer]:
        calls, self._asked = [self.journal.state.calls[key] for key in self._asked], []
        return [
            Answer(
                call.request, done.shown or result_text(done), done.error is not None, done.files
            )
            for call in calls
            if call.request and (done := call.result)
        ]

    def _status(self, record: Status, time: int) -> None:
        at = self._last if record.reason == "crash" else time
        runs = record.status not in (LaneStatus.WAITING, LaneStatus.PENDING)
        self._marks.append((at, self.clock(at), runs))
        if record.reason in _EVENTS:
            self._open_cycle().events.append((time, _EVENTS[record.reason], None, None))
        if record.waits:
            self._waits = [wait for wait in record.waits if not wait.lane]
        for wait in record.waits:
            if wait.lane:
                self._spawns[wait.lane] = wait.key, self._open_cycle()
            elif wait.kind == "approval" and wait.key in self.journal.state.calls:
                self._run(wait.key).shown_to_approver = wait.arguments

    def _signal(self, signal: Signal, time: int) -> None:
        if wait := self.journal.state.waits.get(signal.id):
            answer = load_payload(signal.value)
            if _was_passed_over(answer):
                text = f"A new message came while call {wait.call} waited for its {wait.kind}."
                self._open_cycle().events.append((time, text, None, None))
                return
            self._open_cycle().events.append((time, signal.by, wait, answer))
            if wait.kind == "approval" and wait.key in self._runs:
                self._runs[wait.key].approval = answer

    def adopt(self, info: LaneInfo) -> "Timeline":
        """Place a sub-lane in the cycle of the call that spawned it, or else by its time."""
        key, cycle = self._spawns.get(info.id, ("", None))
        if not (child := self.children.get(info.id)):
            child = self.children[info.id] = Timeline(self.journal.store, info)
            index = bisect_right(self.cycles, info.created, key=lambda cycle: cycle.start)
            (cycle or (self.cycles[index - 1] if index else self._open_cycle())).children.append(
                child
            )
        child.info, child.spawned_by = info, key
        return child

    def check_children(self) -> None:
        for lane_id, cid in self.state.children.items() if self.state else ():
            if lane_id not in self.children or self.children[lane_id].info.cid != cid_text(cid):
                self.damage = f"The sub-lane {lane_id} is missing, or is not the one recorded."

    def settled(self) -> int:
        """How many of the first cycles will not change again."""
        for index, cycle in enumerate(self.cycles):
            if not cycle.step or not all(child.status.ended for child in cycle.children):
                return index
        return len(self.cycles)

    def _is_over(self, key: str) -> bool:
        return key in self._runs and self._runs[key].end is not None

    def open_waits(self) -> list[Wait]:
        """One answer wakes the lane. The other waits stay on the page while it runs."""
        if not (state := self.state) or self.damage or state.status.ended:
            return []

        return [
            wait
            for wait in self._waits
            if wait.id not in state.signals
            and not any(map(self._is_over, (wait.key, *outer_keys(wait.key))))
            and (wait.kind not in _END_BY_THEMSELVES or state.status is LaneStatus.WAITING)
        ]


class Family:
    """A lane and those under it. Past `most` lanes, sub-lanes are listed and not read."""

    def __init__(self, store: Store, info: LaneInfo, most: int | None = None) -> None:
        self.root = Timeline(store, info)
        self.lanes = {info.id: self.root}
        self.listed = 0
        self._store, self._most = store, most
        self._done: set[str] = set()

    async def refresh(self) -> None:
        if not (info := await self._store.info(self.root.info.id)):
            raise OlaneError(f"Lane {self.root.info.id} was deleted.", ErrorCode.NOT_FOUND)
        self.root.info = info
        await self._refresh(self.root, set())
        self.listed = sum(len(lane.children) for lane in self.lanes.values()) + 1 - len(self.lanes)

    async def _refresh(self, lane: Timeline, above: set[str]) -> None:
        if lane.info.id in self._done or lane.info.id in above:
            return
        await lane.read()
        for info in reversed(await self._store.lanes(LaneQuery(parent=lane.info.id))):
            child = lane.adopt(info)
            if info.id in self.lanes or self._most is None or len(self.lanes) < self._most:
                self.lanes.setdefault(info.id, child)
                await self._refresh(child, above | {lane.info.id})
        lane.check_children()
        if lane.status.ended and all(child.status.ended for child in lane.children.values()):
            self._done.add(lane.info.id)

    @property
    def ended(self) -> bool:
        return self.root.info.id in self._done or bool(self.root.damage)

    @property
    def damage(self) -> list[str]:
        return [lane.damage for lane in self.lanes.values() if lane.damage]

    @property
    def blocks(self) -> int:
        return sum(len(lane.journal.entries) for lane in self.lanes.values())

    @property
    def length(self) -> int:
        """On the root's clock."""
        return self.root.clock(max(lane.end for lane in self.lanes.values()))

    def open_waits(self) -> list[tuple[Timeline, Wait]]:
        return [(lane, wait) for lane in self.lanes.values() for wait in lane.open_waits()]
