"""The books by which Olane is judged: what tools did, and what people were shown and said.

Nothing here comes from a journal. Each lane has a *label*, and each call a *purpose*, which is the
label and the call's place in the lane's job. A model that is asked again gives the same purpose
with another amount, as a real one would give another answer.
"""

import asyncio
import re
from collections import Counter

from attrs import Factory, define, evolve

from simulation.conversations import Place
from simulation.scenario import Job, Release, Request, Use

# Each of these marks text that must not get somewhere.
TROUBLE = "simulated trouble"
TOKEN = "tok3n-of-the-deps"
CARD = "card-4111"
BROKEN_OFF = "half a "
BY_HAND = "by hand"
BLOCKED = "forbidden words"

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
    plays: str = Factory(lambda lane: lane.label, takes_self=True)  # the label in its intent
    is_a_workflow: bool = False
    is_poisoned: bool = False
    thread: str | None = None
    continues: Place | None = None
    source: "LaneEntry | None" = None  # as it was when this fork of it was asked for
    fork_step: int | None = None
    replaces: "LaneEntry | None" = None
    effects_to_know: tuple[str, ...] = ()  # of the lanes that it is a fork of
    parent: "LaneEntry | None" = None
    started_by: "CallEntry | None" = None
    is_a_handoff: bool = False
    is_spawned_by_a_tool: bool = False
    is_a_schedule: bool = False
    occurred: asyncio.Event | None = None
    schedule: "LaneEntry | None" = None  # of which it is an occurrence
    has_run: bool = False
    # These are known once it is stored.
    id: str | None = None
    node: str = ""
    release: Release | None = None
    place: Place | None = None
    has_met_an_error: bool = False
    has_raised: bool = False  # as a workflow
    # What its client has asked for, and has been told.
    may_be_cancelled: bool = False
    is_cancelled: bool = False
    is_acknowledged: bool = False
    outcome: tuple | None = None
    erasures: int = 0
    calls: "dict[str, CallEntry]" = Factory(dict)  # by purpose
    children: "dict[str, LaneEntry]" = Factory(dict)  # by the label in their intents

    @property
    def answer(self):
        if self.is_a_handoff:
            return self.parent.answer
        return self.plays if self.is_a_workflow else self.label

    def author_of_step(self, index):
        """The steps of a workflow's fork that come after its `fork_step` are new calls."""
        if self.source is None:
            return self.plays
        is_new = self.fork_step is not None and index >= self.fork_step
        return self.label if is_new else self.source.author_of_step(index)

    def stored_child(self, label):
        """Its own, or else that of the lane which it is a fork of."""
        child = self.children.get(label)
        if child and child.id:
            return child
        return self.source and self.source.stored_child(label)

    def as_a_source(self):
        """A copy that stays as it is if the lane is erased, and the effects that it has had."""
        effects = [
            call.purpose for call in self.calls.values() if call.has_acted and not call.outer
        ]
        effects = () if self.is_a_workflow else (*self.effects_to_know, *effects)
        return {"source": evolve(self), "plays": self.plays, "effects_to_know": effects}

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
    has_acted: bool = False  # it, or a call or a lane inside it
    has_failed: bool = False  # by its own word or a person's, so a fork may make it again
    tries_of_forks: int = 0
    inherited_runs: int = 0  # of `runs`, those in the lanes that its own is a fork of
    known_to_its_caller: dict = Factory(dict)  # by process, what the code had been given before it
    outcome: tuple = ()  # what its caller was given, once a side effect may have depended on that

    @property
    def runs_allowed(self):
        """Another try of a tool covers one more of each call inside it."""
        return len(self.retries) + (self.outer.runs_allowed if self.outer else 1)


class Ledger:
    def __init__(self, scheduler):
        self.fail = scheduler.fail
        self.lanes = {}  # by label
        self.by_id = {}
        self.threads = {}  # lists of places, by scope and name
        self.counts = Counter()
        self.charged = Counter()  # dollars, by model
        self._purposes_by_key = {}
        self.answered = set()  # pairs of a lane's id and a wait's id

    def plan_lane(self, label, job, scope, request, **more):
        if label not in self.lanes:
            self.lanes[label] = LaneEntry(label, job, scope, request, **more)
        return self.lanes[label]

    def plan_call(self, purpose, lane, action, outer=None, *, can_wait=True):
        if purpose not in lane.calls:
            lane.calls[purpose] = CallEntry(purpose, lane, action, outer, can_wait)
        return lane.calls[purpose]

    def lane_was_stored(self, label, lane_id, parent_id, node, release):
        """`label` is that in its intent, which a fork and a handoff share with another lane."""
        if parent_id:
            lane = self.by_id[parent_id].children[label]
        else:
            lane = self.lanes.get(lane_id) or self.lanes[label]
        if lane.is_a_schedule:
            schedule = lane
            lane = self.plan_lane(f"{label}#{lane_id}", lane.job, lane.scope, lane.request)
            lane.schedule = schedule
            lane.plays = label
        if lane.id not in (None, lane_id):
            self.fail(f"{label} was started twice, as {lane.id} and as {lane_id}.")
        lane.id = lane_id
        lane.node = node.removeprefix("o://")
        lane.release = release
        self.by_id[lane_id] = lane
        self._give_a_place(lane)
        if lane.source and lane.is_a_workflow:
            self._inherit_calls(lane)
        self.counts["lanes"] += 1
        self.counts["workflows"] += lane.is_a_workflow
        self.counts["turns"] += bool(lane.thread)
        self.counts["forks"] += bool(lane.source)
        self.counts["handoffs"] += lane.is_a_handoff

    def _give_a_place(self, lane):
        thread = self.threads.setdefault((lane.scope, lane.thread), []) if lane.thread else None
        source = lane.source or lane.replaces
        lane.place = Place(
            lane.plays,
            lane.answer,
            lane.is_a_workflow,
            thread,
            lane.continues,
            source and source.place,
        )
        if lane.thread:
            thread.append(lane.place)

    def _inherit_calls(self, fork):
        """A workflow's fork goes on with the same calls. No approval goes with it."""
        fork.has_met_an_error = fork.source.has_met_an_error
        fork.calls = {}
        for purpose, call in fork.source.calls.items():
            fork.calls[purpose] = evolve(
                call,
                lane=fork,
                outer=call.outer and fork.calls[call.outer.purpose],
                approvals={},
                retries={f"earlier {each}" for each in call.retries},
                edits=set(call.edits),
                answers=set(call.answers),
                times=set(call.times),
                has_failed=call.has_failed,
                tries_of_forks=call.tries_of_forks + call.has_failed,
                inherited_runs=len(call.runs),
                known_to_its_caller={},
                # After a call that is made again, the code may rightly go another way.
                outcome=() if fork.has_met_an_error else call.outcome,
            )

    def turn_is_taken(self, lane):
        for earlier in lane.family[-1].place.earlier_turns:
            earlier.is_overtaken = True
            if not earlier.end:
                self.fail(
                    f"{lane.label} reached the model before the turn {earlier.answers} ended."
                )

    def lane_runs(self, lane, *, is_in_an_erased_scope):
        if lane.schedule and lane.erasures and not is_in_an_erased_scope:
            self.fail(f"The occurrence {lane.id} ran again after it was deleted.")
        if lane.schedule and lane.schedule.occurred and not lane.has_run:
            lane.schedule.occurred.set()
        lane.has_run = True

    def lane_was_erased(self, lane):
        """A lane that is started under its id from now on is another, with calls of its own."""
        lane.calls = {}
        lane.children = {}
        lane.place.is_erased = True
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
        if call.lane.family[-1].place.is_overtaken and not is_cut_off:
            self.fail(f"{purpose} started after a later turn of its thread had.")
        if is_a_read:
            return
        self.counts["effects"] += 1
        _note_an_effect(call, run.process)
        identity = call.lane.place.original, purpose
        if self._purposes_by_key.setdefault(run.key, identity) != identity:
            self.fail(f"{purpose} got the idempotency key of another call.")
        keys = self._check_keys(call)
        effects = len(keys) + sum(not each.is_idempotent for each in call.runs)
        if effects > call.runs_allowed + call.tries_of_forks:
            self.fail(f"{purpose} ran {len(call.runs)} times, and nobody asked for that.")
        earlier = earlier[call.inherited_runs :]
        if call.runs_allowed == 1 and not is_cut_off and any(_blocks(e, run) for e in earlier):
            self.fail(f"{purpose} was repeated while its first try still ran.")

    def _check_keys(self, call):
        """Returns those under which it has run as an idempotent tool."""
        keys = {each.key for each in call.runs if each.is_idempotent}
        codes = {each.process.release.inner_code for each in call.runs}
        if call.tries_of_forks and len(codes) > 1:
            return keys  # the call that had failed is not quite this one
        if len(keys) > 1:
            self.fail(f"{call.purpose} ran under two idempotency keys.")
        has_lost_an_edit = call.inherited_runs and call.edits
        if keys and len({each.amount for each in call.runs}) > 1 and not has_lost_an_edit:
            self.fail(f"{call.purpose} ran with two amounts under one idempotency key.")
        return keys

    # Promise 2

    def check_approved(self, call, values):
        seen = [each for approved in call.approvals.values() for each in approved]
        if values not in seen:
            self.fail(f"{call.purpose} ran with {values}, and people approved only {seen}.")

    # What a model or a tool is told of its calls

    def check_is_as_before(self, call, outcome):
        if call.outcome not in ((), (outcome,)):
            self.fail(f"{call.purpose} gave {call.outcome[0]}, and its code now gets {outcome}.")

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
        runs = call.runs[call.inherited_runs :] if call.tries_of_forks else call.runs
        has_taken_effect = any(run.key for run in runs) and "error" not in call.action.ending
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
        expected = f"done <{lane.answer}>"
        if status == "completed" and result not in (expected, {"text": expected}):
            self.fail(f"{lane.label} completed with {result!r}.")


def _note_an_effect(call, process):
    """Its start was synced, and so was all that led up to it."""
    lane = call.lane
    while call:
        call.has_acted = True
        if call.lane is lane:
            for earlier, outcome in call.known_to_its_caller.get(process, {}).items():
                earlier.outcome = earlier.outcome or (outcome,)
        call = call.outer or call.lane.started_by
    for each in lane.family:
        each.place.has_acted = True


def _blocks(earlier, later):
    """Whether a repeat had to wait for this run. No host can see another's threads."""
    process = earlier.process
    if earlier.is_over or not process.is_alive or process.was_cut_off:
        return False
    return process is later.process or not earlier.is_on_a_thread
