"""What a fork keeps of the lane that it starts from."""

from collections.abc import Collection, Iterator, Sequence

from msgspec.structs import replace

from olane._engine.sub_lanes import child_id
from olane._journal.keys import outer_key
from olane._journal.state import LaneState
from olane._journal.steps import STOP, WORKFLOW_KEY
from olane._nodes.branches import branch_of
from olane._schema.json import to_json
from olane._values.errors import invalid_parameters
from olane.records import Child, Cycle, InnerCall, Record, Reply, Result


def cut(state: LaneState, records: Sequence[Record], step: int | None) -> int:
    """How many of a lane's records a fork keeps. What it does next is always to ask the model.

    A step that is a turn of the model is taken again. With no step, every call that ran is kept.
    """
    if step is not None:
        ends = [number for number, each in enumerate(records, 1) if type(each) is Cycle]
        _check_step(state, step, len(ends), "steps")
        chosen = state.steps[step - 1]
        if chosen.reply:
            return _before_last_reply(records[: ends[step - 1]])
        return ends[step - 1] - (chosen.type == STOP)
    if state.reply and not any(call.attempt for call in state.turn):
        return _before_last_reply(records)
    return len(records)


def _before_last_reply(records: Sequence[Record]) -> int:
    replies = (number for number in reversed(range(len(records))) if type(records[number]) is Reply)
    return next(replies, len(records))


def _check_step(state: LaneState, step: int, most: int, what: str) -> None:
    if not 1 <= step <= most:
        raise invalid_parameters(
            f"Lane {state.start.id} has {most} {what}, so it has no step {step} to fork from. "
            "They count from 1."
        )


class KeptCalls:
    """The records of a workflow's calls that its fork starts with, and so does not make again."""

    def __init__(
        self, state: LaneState, records: Sequence[Record], failed_sub_lanes: Collection[str]
    ) -> None:
        self._state = state
        self._failed_sub_lanes = failed_sub_lanes
        self._children = {each.call: each for each in records if type(each) is Child}
        self._ends: dict[str, int] = {}  # the place of each call's last record
        self._starts: dict[str, int] = {}
        for number, record in enumerate(records):
            if type(record) is InnerCall:
                self._starts.setdefault(record.call, number)
            if isinstance(record, (InnerCall, Result, Child)):
                self._ends[record.call] = number

    def up_to(self, step: int | None) -> list[Record]:
        """`step` is the number of the last call to keep."""
        own = list(self._state.inner_calls.get(WORKFLOW_KEY, {}).values())
        if step is not None:
            _check_step(self._state, step, len(own), "calls")
        return [record for _, record in sorted(self._kept(own[:step]), key=lambda each: each[0])]

    def _kept(self, calls: Sequence[InnerCall]) -> Iterator[tuple[int, Record]]:
        made_again: list[str] = []  # after these, the code goes another way than before
        for inner in calls:
            key = inner.call
            if any(self._depends_on(key, earlier) for earlier in made_again):
                continue
            if not self._is_over(inner):
                yield from self._to_be_made_again(inner)
            elif self._failed(inner) and not self._was_handled(key, calls):
                made_again.append(key)
                yield from self._to_be_made_again(inner)
            else:
                yield from self._as_it_ended(inner)

    def _depends_on(self, later: str, key: str) -> bool:
        """Whether a call was made in the knowledge of how another had ended."""
        branch = branch_of(later)
        if branch in ("", branch_of(key)):
            return self._starts[later] > self._ends[key]
        first = self._starts.get(f"{outer_key(later)}.[{branch}:1]", 0)
        return first > self._ends[key] and not self._ended_its_caller(key)

    def _ended_its_caller(self, key: str) -> bool:
        own, outer = self._result(key), self._result(outer_key(key))
        if child := self._children.get(key):
            return bool(outer and child.id in (outer.error or ""))
        return bool(own and own.error and outer and own.error in (outer.error or ""))

    def _result(self, key: str) -> Result | None:
        call = self._state.calls.get(key)
        return call.result if call and call.result and not call.result.cut_short else None

    def _is_over(self, inner: InnerCall) -> bool:
        has_ended = inner.outcome is not None or inner.call in self._children
        return has_ended or self._result(inner.call) is not None

    def _failed(self, inner: InnerCall) -> bool:
        if child := self._children.get(inner.call):
            return child.id in self._failed_sub_lanes
        result = self._result(inner.call)
        return result is not None and result.error is not None

    def _was_handled(self, key: str, siblings: Sequence[InnerCall]) -> bool:
        """Whether the code went on from its error to a side effect, which cannot be taken back."""
        return any(
            self._depends_on(later.call, key) and self._had_an_effect(later)
            for later in reversed(siblings)
        )

    def _had_an_effect(self, inner: InnerCall) -> bool:
        call = self._state.calls.get(inner.call)
        if inner.action == "spawn" or (call and call.attempt and not call.attempt.read_only):
            return True
        inside = self._state.inner_calls.get(inner.call, {})
        return any(map(self._had_an_effect, inside.values()))

    def _as_it_ended(self, inner: InnerCall) -> Iterator[tuple[int, Record]]:
        key = inner.call
        yield self._starts[key], replace(inner, outcome=None)
        if result := self._result(key):
            call = self._state.calls[key]
            if start := call.attempt or call.unstarted:
                yield self._ends[key], replace(start, reaches_tool=False)
            yield self._ends[key], result
        elif child := self._children.get(key):
            yield self._ends[key], replace(inner, outcome=to_json(child.id))
        else:
            yield self._ends[key], inner

    def _to_be_made_again(self, inner: InnerCall) -> Iterator[tuple[int, Record]]:
        key = inner.call
        start = self._starts[key]
        call = self._state.calls.get(key)
        inside = list(self._kept(list(self._state.inner_calls.get(key, {}).values())))
        if inner.action == "spawn" and not self._result(key):
            yield start, replace(inner, fork_of=child_id(self._state, key))
        elif call and call.attempt and not (call.attempt.repeatable or self._result(key)):
            yield start, inner
            yield start, call.attempt  # with no result, so a person is asked how it went
        elif inside:
            yield start, inner
        yield from inside
