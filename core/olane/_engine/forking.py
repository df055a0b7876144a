"""What a fork keeps of the lane that it starts from."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import takewhile

from msgspec.structs import replace

from olane._engine.sub_lanes import child_id
from olane._journal.keys import outer_key
from olane._journal.state import LaneState
from olane._journal.steps import STOP, WORKFLOW_KEY
from olane._nodes.branches import branch_of, starters_of
from olane._schema.json import to_json
from olane._values.errors import ErrorCode, invalid_parameters
from olane.records import Attempt, Child, Cycle, InnerCall, Record, Reply, Result, Status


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
        self, state: LaneState, records: Sequence[Record], sub_lanes: Mapping[str, bool]
    ) -> None:
        """`sub_lanes` says for the id of each stored one whether it completed."""
        self._state = state
        self._sub_lanes = sub_lanes
        # If the lane is a fork itself, these were made before it, and may never have been again.
        inherited = takewhile(lambda record: type(record) is not Status, records)
        self._inherited = {each.call: each for each in inherited if type(each) is Attempt}
        self._children = {each.call: each for each in records if type(each) is Child}
        self._ends: dict[str, int] = {}  # the place of each call's last record
        self._starts: dict[str, int] = {}
        for number, record in enumerate(records):
            if type(record) is InnerCall:
                self._starts.setdefault(record.call, number)
            if isinstance(record, (InnerCall, Result, Child)):
                self._ends[record.call] = number
        self._cleanups = self._find_cleanups()
        self._starters: dict[str, set[str]] = {}  # by the key of a call that failed

    def up_to(self, step: int | None) -> list[Record]:
        """`step` is the number of the last call to keep."""
        own = self._inside(WORKFLOW_KEY)
        if step is not None:
            _check_step(self._state, step, len(own), "calls")
        return [record for _, record in sorted(self._kept(own[:step]), key=lambda each: each[0])]

    def keeps_its_keys(self, step: int | None) -> bool:
        """A call that may have taken effect needs its old key. A deliberate repeat does not."""
        own = self._inside(WORKFLOW_KEY)
        if step is None or not any(map(self._had_an_effect, own[step:])):
            return True
        for inner in own[:step]:
            attempt = self._attempt(inner.call)
            is_open = not self._is_over(inner) or self._unsettled_attempt(inner.call)
            is_made_again = is_open or self._is_tried_again(inner)
            if attempt and attempt.repeatable and is_made_again and self._had_an_effect(inner):
                raise invalid_parameters(
                    f"Call {inner.call} of lane {self._state.start.id} was cut off or failed, and "
                    "needs its idempotency key again. Fork from before that call, or with no step."
                )
        return False

    def _inside(self, key: str) -> list[InnerCall]:
        return list(self._state.inner_calls.get(key, {}).values())

    def _attempt(self, key: str) -> Attempt | None:
        call = self._state.calls.get(key)
        return (call.attempt if call else None) or self._inherited.get(key)

    def _kept(self, calls: Sequence[InnerCall]) -> Iterator[tuple[int, Record]]:
        made_again: list[str] = []  # after these, the code goes another way than before
        for inner in calls:
            key = inner.call
            if any(self._depends_on(key, earlier) for earlier in made_again):
                continue
            if not self._is_over(inner):
                yield from self._to_be_made_again(inner)
            elif self._is_tried_again(inner):
                made_again.append(key)
                yield from self._to_be_made_again(inner)
            else:
                yield from self._as_it_ended(inner)

    def _is_tried_again(self, inner: InnerCall) -> bool:
        """Whether the code got past its error is judged by all its calls, kept or not."""
        siblings = self._inside(outer_key(inner.call))
        return self._failed(inner) and not self._was_handled(inner.call, siblings)

    def _depends_on(self, later: str, key: str) -> bool:
        """Whether a call was made in the knowledge of how another had ended."""
        branch = branch_of(later)
        if self._starts[later] < self._ends[key]:
            return False
        if branch == branch_of(key) or branch in self._starters_of(key):
            return True
        cleanups = self._cleanups.get((outer_key(later), branch), ())
        if any(self._ends[key] < start <= self._starts[later] for start in cleanups):
            return True
        first = self._starts.get(f"{outer_key(later)}.[{branch}:1]", 0)
        return first > self._ends[key] and not self._ended_its_caller(key)

    def _starters_of(self, key: str) -> set[str]:
        if key not in self._starters:
            branches = (branch_of(each.call) for each in self._inside(outer_key(key)))
            self._starters[key] = starters_of(branch_of(key), branches)
        return self._starters[key]

    def _find_cleanups(self) -> dict[tuple[str, str], list[int]]:
        """By task, where it made a call though its last had not ended, since it was cancelled."""
        found: dict[tuple[str, str], list[int]] = {}
        last: dict[tuple[str, str], InnerCall] = {}
        for outer, calls in self._state.inner_calls.items():
            for key, inner in calls.items():
                task = outer, branch_of(key)
                start = self._starts[key]
                before = last.get(task)
                if before and not (self._is_over(before) and self._ends[before.call] < start):
                    found.setdefault(task, []).append(start)
                last[task] = inner
        return found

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
            return not self._sub_lanes.get(child.id)
        result = self._result(inner.call)
        return result is not None and result.error is not None

    def _was_handled(self, key: str, siblings: Sequence[InnerCall]) -> bool:
        """Whether the code went on from its error to a side effect, which cannot be taken back."""
        return any(
            self._depends_on(later.call, key) and self._had_an_effect(later)
            for later in reversed(siblings)
        )

    def _had_an_effect(self, inner: InnerCall) -> bool:
        attempt = self._attempt(inner.call)
        if inner.action == "spawn" or (attempt and not attempt.read_only):
            return True
        return any(map(self._had_an_effect, self._inside(inner.call)))

    def _as_it_ended(self, inner: InnerCall) -> Iterator[tuple[int, Record]]:
        key = inner.call
        yield self._starts[key], replace(inner, outcome=None)
        # A fork of this fork may make it again, and must then know of these.
        for each in self._inside(key):
            yield from (self._as_it_ended if self._is_over(each) else self._to_be_made_again)(each)
        if result := self._result(key):
            if attempt := self._attempt(key):
                yield self._ends[key], replace(attempt, reaches_tool=False)
            elif refused := self._state.calls[key].unstarted:
                yield self._ends[key], replace(refused, read_only=True)
            yield self._ends[key], result
        elif child := self._children.get(key):
            yield self._ends[key], replace(inner, outcome=to_json(child.id))
        else:
            yield self._ends[key], inner

    def _to_be_made_again(self, inner: InnerCall) -> Iterator[tuple[int, Record]]:
        key = inner.call
        start = self._starts[key]
        inside = list(self._kept(self._inside(key)))
        if inner.action == "spawn":
            own = child_id(self._state, key)
            earlier = own if own in self._sub_lanes else inner.fork_of
            if earlier:
                yield start, replace(inner, fork_of=earlier)
        elif attempt := self._unsettled_attempt(key):
            yield start, inner
            yield start, attempt  # with no result, as after a crash
        elif inside:
            yield start, inner
        yield from inside

    def _unsettled_attempt(self, key: str) -> Attempt | None:
        """That of a side effect which was cut off, or which ran and left no result."""
        attempt = self._attempt(key)
        result = self._result(key)
        if attempt is None or attempt.read_only:
            return None
        if result and result.code != ErrorCode.INVALID_RESPONSE:
            return None
        # An edit does not go with a fork, so a repeat would have other values under the same key.
        is_repeatable = attempt.repeatable and attempt.requested is None
        return replace(attempt, repeatable=is_repeatable, reaches_tool=True)
