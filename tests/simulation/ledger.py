"""The books by which Olane is judged: what tools did, and what people were shown and said.

Nothing here comes from a journal. Each lane has a *label*, and each call a *purpose*, which is the
label and the call's place in the lane's job. A model that is asked again gives the same purpose
with another amount, as a real one would give another answer.
"""

import asyncio
import re
from collections import Counter

from attrs import Factory, define

from simulation.scenario import Job, Release, Request, Use

# Each of these marks text that must not get somewhere.
TROUBLE = "simulated trouble"
TOKEN = "tok3n-of-the-deps"
CARD = "card-4111"
BROKEN_OFF = "half a "
BY_HAND = "by hand"

_RECEIPT = re.compile(r"receipt (\S+) for (\d+)")
_BUG = re.compile(r"\b(?:Type|Key|Index|Attribute|Assertion|Runtime|Name|InvalidState)Error\b")
_PASSING_TROUBLE = (TROUBLE, "cannot decide")
_OWNS_UP = (
    BY_HAND,
    "may have taken effect",
    "may still have taken effect",
    "is unknown",
    "ran, and",
)


@define(eq=False)
class LaneEntry:
    label: str
    job: Job
    scope: str
    request: Request
    parent: "LaneEntry | None" = None
    is_spawned_by_a_tool: bool = False
    is_a_schedule: bool = False
    occurred: asyncio.Event | None = None
    schedule: "LaneEntry | None" = None  # of which it is an occurrence
    has_run: bool = False
    # These are known once it is stored.
    id: str | None = None
    node: str = ""
    release: Release | None = None
    # What its client has asked for, and has been told.
    may_be_cancelled: bool = False
    is_cancelled: bool = False
    is_acknowledged: bool = False
    outcome: tuple | None = None
    erasures: int = 0
    calls: "list[CallEntry]" = Factory(list)

    @property
    def family(self):
        """It, and then its ancestors."""
        return [self, *self.parent.family] if self.parent else [self]


@define(eq=False)
class Run:
    process: object
    amount: int
    key: str
    is_idempotent: bool
    is_on_a_thread: bool
    is_over: bool = False
    has_returned: bool = False


@define(eq=False)
class CallEntry:
    purpose: str
    lane: LaneEntry
    action: object
    outer: "CallEntry | None"
    can_wait: bool  # whether all the tools around it are safe to run again
    runs: list[Run] = Factory(list)
    approvals: dict[str, list] = Factory(dict)  # the values, by the id of the wait
    retries: set[str] = Factory(set)  # the waits at which a person asked for one
    edits: set[int] = Factory(set)
    answers: set[str] = Factory(set)
    times: set[int] = Factory(set)  # until which it asked to sleep

    @property
    def runs_allowed(self):
        """Another try of a tool covers one more of each call inside it."""
        return len(self.retries) + (self.outer.runs_allowed if self.outer else 1)


class Ledger:
    def __init__(self, scheduler):
        self.fail = scheduler.fail
        self.lanes = {}  # by label
        self.by_id = {}
        self.calls = {}  # by purpose
        self.counts = Counter()
        self._purposes_by_key = {}
        self.answered = set()  # pairs of a lane's id and a wait's id

    def plan_lane(self, label, job, scope, request, **more):
        if label not in self.lanes:
            self.lanes[label] = LaneEntry(label, job, scope, request, **more)
        return self.lanes[label]

    def plan_call(self, purpose, lane, action, outer=None, *, can_wait=True):
        if purpose not in self.calls:
            self.calls[purpose] = CallEntry(purpose, lane, action, outer, can_wait)
            lane.calls.append(self.calls[purpose])
        return self.calls[purpose]

    def lane_was_stored(self, label, lane_id, node, release):
        lane = self.lanes[label]
        if lane.is_a_schedule:
            schedule = lane
            lane = self.plan_lane(f"{label}#{lane_id}", lane.job, lane.scope, lane.request)
            lane.schedule = schedule
        if lane.id not in (None, lane_id):
            self.fail(f"{label} was started twice, as {lane.id} and as {lane_id}.")
        lane.id = lane_id
        lane.node = node.removeprefix("o://")
        lane.release = release
        self.by_id[lane_id] = lane
        self.counts["lanes"] += 1

    def lane_runs(self, lane, *, is_in_an_erased_scope):
        if lane.schedule and lane.erasures and not is_in_an_erased_scope:
            self.fail(f"The occurrence {lane.id} ran again after it was deleted.")
        if lane.schedule and lane.schedule.occurred and not lane.has_run:
            lane.schedule.occurred.set()
        lane.has_run = True

    def lane_was_erased(self, lane):
        """A lane that is started under its id from now on is another, with calls of its own."""
        for call in lane.calls:
            del self.calls[call.purpose]
        lane.calls = []
        lane.id = lane.outcome = None
        lane.is_acknowledged = lane.is_cancelled = False
        lane.erasures += lane.has_run or not lane.schedule
        self.counts["erased"] += 1

    # Promise 1, and what a cancel promises

    def call_starts(self, call, run, *, is_a_read):
        purpose = call.purpose
        earlier = call.runs
        call.runs = [*earlier, run]
        # A host that the store has cut off cannot know that it has lost its lanes.
        is_cut_off = run.process.was_cut_off
        if any(lane.is_cancelled for lane in call.lane.family) and not is_cut_off:
            self.fail(f"{purpose} started after its lane's cancel had returned.")
        if is_a_read:
            return
        self.counts["effects"] += 1
        if self._purposes_by_key.setdefault(run.key, call) is not call:
            self.fail(f"{purpose} got the idempotency key of another call.")
        keys = {each.key for each in call.runs if each.is_idempotent}
        if len(keys) > 1:
            self.fail(f"{purpose} ran under two idempotency keys.")
        if keys and len({each.amount for each in call.runs}) > 1:
            self.fail(f"{purpose} ran with two amounts under one idempotency key.")
        effects = len(keys) + sum(not each.is_idempotent for each in call.runs)
        if effects > call.runs_allowed:
            self.fail(f"{purpose} ran {len(call.runs)} times, and nobody asked for that.")
        if call.runs_allowed == 1 and not is_cut_off and any(_blocks(e, run) for e in earlier):
            self.fail(f"{purpose} was repeated while its first try still ran.")

    # Promise 2

    def check_approved(self, call, values):
        seen = [each for approved in call.approvals.values() for each in approved]
        if values not in seen:
            self.fail(f"{call.purpose} ran with {values}, and people approved only {seen}.")

    # What a model or a tool is told of its calls

    def check_told(self, call, amount, text, *, is_error):
        purpose = call.purpose
        self.check_text(text, f"the answer to {purpose}")
        if "swallowed" in text:
            self.fail(f"{purpose} swallowed a wait, and its result was recorded.")
        if call.can_wait and is_error and any(words in text for words in _PASSING_TROUBLE):
            self.fail(f"Trouble that passes was given as the error of {purpose}: {text}")
        if not isinstance(call.action, Use):
            return
        if is_error:
            self._check_error(call, text)
        elif BY_HAND in text:
            if f"{purpose} {BY_HAND}" not in text:
                self.fail(f"{purpose} was given what a person said of another call: {text}")
        else:
            self._check_receipt(call, amount, text)

    def _check_error(self, call, text):
        has_taken_effect = any(run.key for run in call.runs) and "error" not in call.action.ending
        if has_taken_effect and not any(words in text for words in _OWNS_UP):
            self.fail(f"{call.purpose} had started, and was reported as: {text}")

    def _check_receipt(self, call, amount, text):
        found = _RECEIPT.search(text)
        paid = {run.amount for run in call.runs} & {amount, *call.edits}
        if not found or found[1] != call.purpose or int(found[2]) not in paid:
            self.fail(f"{call.purpose} asked for {amount}, and was told: {text[:200]}")

    def check_text(self, text, where):
        if TOKEN in text:
            self.fail(f"A secret reached {where}: {text[:300]}")
        if _BUG.search(text) and "cannot be recorded" not in text:
            self.fail(f"A bug shows in {where}: {text[:500]}")

    def check_outcome(self, lane, status, result):
        """An end that a client has been shown stays as it is."""
        if lane.outcome not in (None, (status, result)):
            self.fail(f"{lane.label} was shown as {lane.outcome}, and now as {(status, result)}.")
        lane.outcome = status, result
        expected = f"done <{lane.label}>"
        if status == "completed" and result not in (expected, {"text": expected}):
            self.fail(f"{lane.label} completed with {result!r}.")


def _blocks(earlier, later):
    """Whether a repeat had to wait for this run. No host can see another's threads."""
    process = earlier.process
    if earlier.is_over or not process.is_alive or process.was_cut_off:
        return False
    return process is later.process or not earlier.is_on_a_thread
