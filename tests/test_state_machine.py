"""Any replies, failures, cancellations, crashes and answers, on two hosts that share a store."""

import asyncio
import collections
import itertools
from contextlib import suppress

import pytest
from hypothesis import event, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from olane import Call, Host, LaneNode, ModelError, OwnershipError, UnknownOutcomeError, tool
from olane.plugins.stores.memory import MemoryStore
from olane.records import Reply, ToolCall, Usage
from olane.testing import FunctionModel

# Written out again on purpose: the table in the source must not be its own judge.
LEGAL = {
    "pending": {"preflight", "failed", "cancelled"},
    "preflight": {"running", "pending", "failed", "cancelled"},
    "running": {"postflight", "waiting", "pending", "failed", "cancelled"},
    "waiting": {"pending"},
    "postflight": {"completed"},
}
CALLS = st.tuples(
    st.sampled_from(
        ["read", "write", "write", "upsert", "gated", "gated", "invented", "read_result"]
    ),
    st.sampled_from(["{}"] * 9 + ['{"x": 1}', "{"]),
)
REPLIES = st.builds(
    lambda text, calls, stop: Reply(
        text, tuple(ToolCall("id", *call) for call in calls), stop, Usage(5, 5)
    ),
    st.sampled_from(["", "Text.", "\ud800"]),
    st.lists(CALLS, max_size=3),
    st.sampled_from(["end"] * 15 + ["cut", "paused", "refused", "overflow", "invalid"]),
)
ASKING = st.lists(CALLS, min_size=1, max_size=3).map(
    lambda calls: Reply("", tuple(ToolCall("id", *c) for c in calls))
)
TURNS = (
    ASKING
    | REPLIES
    | st.sampled_from([ModelError("No."), ModelError("Later.", retry_after=1e-9), KeyError()])
)
OUTCOMES = st.sampled_from(
    ["ok", "", "x" * 50_000, object(), ValueError("no"), UnknownOutcomeError("Lost.")]
)
PICK = st.integers(0, 5)


class Process:
    """A host on an event loop of its own, so that it can stop dead as a killed process does."""

    def __init__(self, machine):
        self.machine, self.loop = machine, asyncio.new_event_loop()
        self.store, self.blocked = machine.data.connect(), []
        tools = [
            tool(self.act, name="read", read_only=True),
            tool(self.act, name="write"),
            tool(self.act, name="upsert", idempotent=True),
            tool(self.act, name="gated", requires_approval=True),
        ]
        only = ["capability.evaluate", "capability.execute", "prompts.jinja"]
        self.host = Host(
            store=self.store,
            model=FunctionModel(lambda _: self.block("model")),
            only=only,
            max_lanes=2,
            adopt=False,
        )
        self.run(self.host.__aenter__())
        self.node = self.run(self.host.start(LaneNode("o://agent", tools=tools)))

    async def block(self, kind):
        self.blocked.append((kind, future := self.loop.create_future()))
        return await future

    async def act(self, call: Call):
        self.machine.note_start(call)
        if isinstance(outcome := await self.block("tool"), Exception):
            raise outcome
        return outcome

    def run(self, awaitable):
        return self.loop.run_until_complete(awaitable)

    def settle(self):
        async def spin():
            for _ in range(25):
                await asyncio.sleep(0)

        self.run(spin())
        self.blocked = [each for each in self.blocked if not each[1].done()]

    def kill(self):
        """Nothing more reaches the store, and the store sees that the owner is gone."""
        self.run(self.store.close())
        self.store._data = MemoryStore()._data
        self.close()

    def close(self):
        for _ in range(3):
            for task in asyncio.all_tasks(self.loop):
                task.cancel()
            self.settle()
        self.loop.close()


class Lanes(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.data, self.ids = MemoryStore(), []
        self.starts, self.retries = collections.Counter(), collections.Counter()
        self.approved, self.cancelled, self.faults, self.final = set(), set(), [], {}
        self.processes = [Process(self), Process(self)]

    def note_start(self, call):
        key, method = (call.lane.id, call.key), call.lane.state.calls[call.key].attempt.method
        # A crash can lose a turn that only read, and the next turn then has its keys.
        self.starts[key] += method != "read"
        if method in ("write", "gated") and self.starts[key] > 1 + self.retries[key]:
            self.faults.append(f"{key} ran again unasked")
        if method == "gated" and key not in self.approved:
            self.faults.append(f"{key} ran unapproved")
        if call.lane.id in self.cancelled:
            self.faults.append(f"{key} started after its lane was cancelled")

    def settle(self):
        for process in self.processes:
            process.settle()

    def stored(self):
        process = self.processes[0]
        return [process.run(process.host.lanes.replay(lane_id)) for lane_id in self.ids]

    def waiting_for(self, kind):
        return [
            future for process in self.processes for what, future in process.blocked if what == kind
        ]

    @initialize(limit=st.integers(1, 12))
    def first(self, limit):
        self.start(0, limit, None)

    @precondition(lambda self: len(self.ids) < 4)
    @rule(where=st.integers(0, 1), limit=st.integers(1, 12), budget=st.none() | st.integers(1, 50))
    def start(self, where, limit, budget):
        process = self.processes[where]
        self.ids.append(
            process.run(process.node.submit("Go.", max_cycles=limit, token_budget=budget)).id
        )
        self.settle()

    @precondition(lambda self: self.waiting_for("model"))
    @rule(pick=PICK, turn=TURNS)
    def model_replies(self, pick, turn):
        self.unblock("model", pick, turn)

    @precondition(lambda self: self.waiting_for("model"))
    @rule(pick=PICK, turn=ASKING)
    def model_asks_for_tools(self, pick, turn):
        self.unblock("model", pick, turn)

    @precondition(lambda self: self.waiting_for("tool"))
    @rule(pick=PICK, outcome=OUTCOMES)
    def tool_returns(self, pick, outcome):
        self.unblock("tool", pick, outcome)

    def unblock(self, kind, pick, value):
        futures = self.waiting_for(kind)
        futures[pick % len(futures)].set_result(value)
        self.settle()

    @precondition(lambda self: self.starts)
    @rule(pick=PICK)
    def cancel(self, pick):
        lane_id = self.ids[pick % len(self.ids)]
        owner = next(
            (
                each
                for each in self.processes
                if each.host.lanes.get_lane(lane_id) in each.host.lanes.active_lanes
            ),
            self.processes[0],
        )

        async def cancel():
            await (await owner.host.lanes.load(lane_id)).cancel()

        owner.run(cancel())
        self.cancelled.add(lane_id)
        self.settle()

    @rule(where=st.integers(0, 1))
    def time_passes(self, where):
        async def flush():
            for lane in self.processes[where].host.lanes.active_lanes:
                lane._journal.flush()

        self.processes[where].run(flush())

    @rule(where=st.integers(0, 1))
    def crash(self, where):
        self.processes[where].kill()
        self.processes[where] = Process(self)

    @rule(pick=PICK, where=st.integers(0, 1))
    def resume(self, pick, where):
        process = self.processes[where]
        with suppress(OwnershipError):
            process.run(process.host.lanes.take_over(self.ids[pick % len(self.ids)]))
        self.settle()

    @precondition(lambda self: any(lane.waiting_on for lane in self.stored()))
    @rule(pick=PICK, yes=st.booleans())
    def answer(self, pick, yes):
        waits = [(lane, wait) for lane in self.stored() for wait in lane.waiting_on]
        (lane, wait), process = waits[pick % len(waits)], self.processes[pick % 2]
        lane, key = process.run(process.host.lanes.load(lane.id)), (lane.id, wait.key)
        event(f"answered a wait for an {wait.kind}")
        if wait.kind == "approval":
            process.run(lane.approve(wait.id) if yes else lane.deny(wait.id))
            self.approved |= {key} if yes else set()
        elif wait.kind == "outcome":
            process.run(lane.resolve(wait.id, retry=yes, failed=not yes))
            self.retries[key] += yes
        process.run(process.host.lanes.take_over(lane.id))
        self.settle()

    @invariant()
    def nothing_runs_twice_unasked_unapproved_or_after_a_cancel(self):
        assert not self.faults

    @invariant()
    def a_lane_has_one_owner_at_most(self):
        owned = [lane.id for process in self.processes for lane in process.host.lanes.active_lanes]
        assert len(owned) == len(set(owned))

    @invariant()
    def every_journal_is_lawful(self):
        for lane in self.stored():
            entries = collections.defaultdict(list)
            for entry in lane._journal.entries:
                entries[type(entry).__name__].append(entry)
            statuses = ["pending", *(each.status for each in entries["Status"])]
            assert all(after in LEGAL[before] for before, after in itertools.pairwise(statuses))
            assert lane.cycles == len(lane.sequence) <= lane.max_cycles
            answered = collections.Counter(each.call for each in entries["Result"])
            assert set(answered.values()) <= {1}
            if lane.status.ended:
                assert len(answered) == sum(len(each.calls) for each in entries["Reply"])
                assert self.final.setdefault(lane.id, lane.cid) == lane.cid

    @invariant()
    def the_stored_journal_folds_to_the_live_state(self):
        stored = {lane.id: lane for lane in self.stored()}
        for process in self.processes:
            for live in process.host.lanes.lanes:
                journal, fresh = live._journal, stored[live.id]._journal
                for saved in (lambda j: list(map(type, j.entries)), lambda j: j.times):
                    assert saved(fresh)[: journal.saved] == saved(journal)[: journal.saved]
                if len(fresh.entries) == len(journal.entries):
                    assert (fresh.state, fresh.head) == (journal.state, journal.head)

    def teardown(self):
        """Every lane ends once the world cooperates, without being cancelled."""
        try:
            for _ in range(200):
                unfinished = [n for n, lane in enumerate(self.stored()) if not lane.status.ended]
                if not unfinished:
                    break
                if self.waiting_for("model") or self.waiting_for("tool"):
                    self.unblock("model" if self.waiting_for("model") else "tool", 0, "Done.")
                elif any(lane.waiting_on for lane in self.stored()):
                    self.answer(0, yes=True)
                else:
                    self.resume(unfinished[0], 0)
            assert not unfinished
            self.every_journal_is_lawful()
            self.the_stored_journal_folds_to_the_live_state()
            assert not self.faults
            for lane in self.stored():
                event(f"{lane.status}: {lane.state.last_status.reason}")
        finally:
            for process in self.processes:
                process.close()


@pytest.fixture(autouse=True)
def no_clock(monkeypatch):
    """What a crash loses must not depend on the clock. `time_passes` stands in for it."""
    monkeypatch.setattr("olane._lanes.supervisor._FLUSH_SECONDS", 1e6)


TestLanes = Lanes.TestCase
TestLanes.settings = settings(max_examples=100, stateful_step_count=40, report_multiple_bugs=False)
