"""A lane never runs with the context variables of another caller."""

import asyncio
from contextvars import ContextVar

import pytest
from rules_support import ASK, Watched, ask, delegate, delegating, running, until_ended

from olane import LaneNode, Policy, tool

USER = ContextVar("user", default="nobody")


class Witness(Policy):
    """Notes whose context each part of a lane ran in."""

    name = "witness"

    def __init__(self):
        self.seen = {}
        self.model = Watched(
            pay=[[("pay", {})]],
            sync=[[("pay_sync", {})]],
            who=[[("who", {})]],
            ask=[ASK, [("who", {})]],
            denied=[[("pay", {})], [("who", {})]],
            parent=[delegating("pay"), [("who", {})]],
        )

    def note(self, part):
        self.seen[part] = USER.get()

    async def check(self, call):
        self.note("policy")

    def host(self, **options):
        @tool(requires_approval=True)
        async def pay() -> None:
            self.note("tool")

        @tool(requires_approval=True)
        def pay_sync() -> None:
            self.note("tool")

        @tool(read_only=True)
        async def who() -> str:
            self.note("tool")
            return USER.get()

        node = LaneNode("o://agent", tools=[ask, delegate, pay, pay_sync, who])
        return running(
            node,
            model=self.model,
            plugins=[self],
            deps=lambda _: self.note("deps"),
            store="memory:",
            **options,
        )

    def check_that_only_the_customer_was_seen(self):
        assert self.seen.keys() == {"deps", "policy", "tool"}
        assert set(self.seen.values()) <= {"customer", "nobody"}, self.seen


@pytest.fixture
def witness():
    return Witness()


def as_user(name, work):
    """In a task of its own, as a web server handles a request."""

    async def request():
        USER.set(name)
        return await work()

    return asyncio.create_task(request())


ANSWERS = {
    "pay": lambda lane: lane.approve(),
    "sync": lambda lane: lane.approve(),
    "parent": lambda lane: lane.approve(),
    "denied": lambda lane: lane.deny(),
    "ask": lambda lane: lane.answer("Yes."),
}


@pytest.mark.parametrize("intent", ANSWERS)
async def test_a_lane_does_not_go_on_in_the_context_of_whoever_answered(witness, intent):
    async def answer_and_wait():
        await ANSWERS[intent](lane)
        await lane.wait()

    async with witness.host() as host:
        lane = await as_user("customer", lambda: host.lanes.run(intent, "o://agent"))
        await as_user("supervisor", answer_and_wait)
    witness.check_that_only_the_customer_was_seen()


@pytest.mark.parametrize("way", ["resume", "take_over"])
async def test_a_lane_does_not_run_in_the_context_of_whoever_resumed_it(witness, way):
    async with witness.host() as host:
        lane = await as_user("customer", lambda: host.lanes.enqueue("who", "o://agent"))
        await as_user("operator", lambda: getattr(host.lanes, way)(lane.id))
        await until_ended(host, lane.id)
    witness.check_that_only_the_customer_was_seen()


async def test_a_repeated_start_does_not_lend_its_context_to_the_first_ones_lane(witness):
    async with witness.host() as host:

        def start():
            return host.lanes.run("pay", "o://agent", id="job")

        lane = await as_user("customer", start)
        await lane.approve()
        await as_user("operator", start)
    witness.check_that_only_the_customer_was_seen()


async def test_an_adopted_lane_does_not_run_in_the_context_that_opened_the_host(witness):
    async def serve():
        async with witness.host(adopt=True) as host:
            lane = await as_user("customer", lambda: host.lanes.enqueue("who", "o://agent"))
            await until_ended(host, lane.id)

    await as_user("first visitor", serve)
    witness.check_that_only_the_customer_was_seen()


async def test_lanes_that_queue_for_a_slot_each_keep_their_own_callers_context(witness):
    async with witness.host(max_lanes=1) as host:
        runs = [as_user(name, lambda: host.lanes.run("who", "o://agent")) for name in "abc"]
        lanes = await asyncio.gather(*runs)
    assert [lane.sequence[1].result for lane in lanes] == [["a"], ["b"], ["c"]]
