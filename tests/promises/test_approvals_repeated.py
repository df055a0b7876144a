"""An answer that arrives twice, as after a double click or a retried request, counts once."""

from contextlib import suppress

import pytest
from calls_support import (
    PLANNING,
    asking,
    calling,
    delegate,
    only_wait,
    open_waits,
    refunding,
    stalling,
)
from calls_support import site as site

from helpers import by_intent
from olane import Call, OlaneError, tool


async def twice(host, lane, answer):
    """Each request loads the lane for itself. The second may be refused."""
    await answer(await host.lanes.load(lane.id))
    await lane.wait()
    with suppress(OlaneError):
        await answer(await host.lanes.load(lane.id))
    await lane.wait()


def two_refunds(parent, second):
    return by_intent(
        parent=[parent],
        first=[calling("refund", cents=5)],
        second=[calling("refund", cents=second)],
    )


@pytest.mark.parametrize(("name", "second"), [("call", 500_000), ("call", 5), ("id", 5)])
async def test_a_repeated_approval_does_not_approve_the_next_step_of_a_plan(site, name, second):
    refunds = []
    steps = [{"id": "a", "intent": "first"}, {"id": "b", "intent": "second", "needs": ["a"]}]
    model = two_refunds(calling("multiple_step", steps=steps), second)
    async with site.host(tools=[refunding(refunds)], model=model) as host:
        lane = await host.lanes.run("parent", "o://shop", enabled_capability_types=PLANNING)
        shown = getattr(await only_wait(lane), name)
        await twice(host, lane, lambda loaded: loaded.approve(shown))
        assert refunds == [5]
        assert (await only_wait(lane)).arguments == f'{{"cents":{second}}}'


async def test_a_repeated_denial_does_not_deny_the_next_sub_lanes_call(site):
    model = two_refunds(calling("delegate", intents=["first", "second"]), 7)
    async with site.host(tools=[refunding([]), delegate], model=model) as host:
        lane = await host.lanes.run("parent", "o://shop")
        shown = await only_wait(lane)
        await twice(host, lane, lambda loaded: loaded.deny(shown.call))
        assert [wait.arguments for wait in await open_waits(lane)] == ['{"cents":7}']


async def test_a_repeated_answer_does_not_answer_the_next_sub_lanes_question(site):
    heard = []
    model = by_intent(
        parent=[calling("delegate", intents=["first", "second"])],
        first=[calling("ask", question="Send a receipt?")],
        second=[calling("ask", question="Close the account?")],
    )
    async with site.host(tools=[asking(heard), delegate], model=model) as host:
        lane = await host.lanes.run("parent", "o://shop")
        shown = await only_wait(lane)
        await twice(host, lane, lambda loaded: loaded.answer("yes", shown.call))
    assert heard == [("Send a receipt?", "yes")]


async def test_a_repeated_approval_of_a_parents_call_does_not_approve_its_sub_lanes(site):
    refunds = []

    @tool(idempotent=True, requires_approval=True)
    async def investigate(call: Call) -> str:
        return (await call.spawn("first")).result

    model = two_refunds(calling("investigate"), 7)
    async with site.host(tools=[refunding(refunds), investigate], model=model) as host:
        lane = await host.lanes.run("parent", "o://shop")
        shown = await only_wait(lane)
        await twice(host, lane, lambda loaded: loaded.approve(shown.call))
        assert refunds == []
        assert (await only_wait(lane)).method == "refund"


async def test_a_repeated_retry_runs_a_side_effect_only_once_more(site):
    starts = []
    async with site.host([calling("stall"), "Done."], [stalling(starts)]) as host:
        lane = await host.lanes.run("Go.", "o://shop")
        shown = await only_wait(lane)
        await twice(host, lane, lambda loaded: loaded.resolve(shown.call, retry=True))
    assert len(starts) == 2


@pytest.mark.parametrize("verb", ["approve", "deny"])
async def test_a_repeated_bare_answer_leaves_the_lanes_next_call_waiting(site, verb):
    refunds = []
    turns = [calling("refund", cents=5), calling("refund", cents=500_000), "Done."]
    async with site.host(turns, [refunding(refunds)]) as host:
        lane = await host.lanes.run("Go.", "o://shop")
        await twice(host, lane, lambda loaded: getattr(loaded, verb)())
        assert 500_000 not in refunds
        assert [wait.arguments for wait in lane.waiting_on] == ['{"cents":500000}']


async def test_a_repeated_bare_answer_leaves_the_lanes_next_question_open(site):
    heard = []
    turns = [calling("ask", question="Receipt?"), calling("ask", question="Close?"), "Done."]
    async with site.host(turns, [asking(heard)]) as host:
        lane = await host.lanes.run("Go.", "o://shop")
        await twice(host, lane, lambda loaded: loaded.answer("yes"))
    assert heard == [("Receipt?", "yes")]


async def test_a_repeated_bare_retry_runs_a_side_effect_only_once_more(site):
    starts = []
    async with site.host([calling("stall"), "Done."], [stalling(starts)]) as host:
        lane = await host.lanes.run("Go.", "o://shop")
        await twice(host, lane, lambda loaded: loaded.resolve(retry=True))
    assert len(starts) == 2


async def test_a_repeated_bare_approval_does_not_reach_the_next_sub_lane(site):
    refunds = []
    model = two_refunds(calling("delegate", intents=["first", "second"]), 500_000)
    async with site.host(tools=[refunding(refunds), delegate], model=model) as host:
        lane = await host.lanes.run("parent", "o://shop")
        await twice(host, lane, lambda loaded: loaded.approve())
    assert refunds == [5]


async def test_a_repeated_request_that_starts_a_lane_and_approves_it_approves_one_call(site):
    refunds = []
    turns = [calling("refund", cents=5), calling("refund", cents=500_000), "Done."]
    async with site.host(turns, [refunding(refunds)]) as host:
        for _ in range(2):
            lane = await host.lanes.run("Go.", "o://shop", id="job")
            with suppress(OlaneError):
                await lane.approve()
            await lane.wait()
    assert refunds == [5]
