"""Forks, edits and summaries drop a part of a conversation. Its effects stand, and its refusals."""

import asyncio

import pytest
from applications_support import Bank, Parrot, running, said

from olane import LaneFailedError, LaneNode, Middleware, OlaneError

PAY = [[("pay", {"cents": 5})]]
TO_BILLING = [[("handoff", {"to": "o://billing"})]]


class Guard(Middleware):
    async def model(self, request, proceed):
        if "poison" in request.lane.intent:
            raise OlaneError("Not here.")
        reply = await proceed(request)
        if "withheld" in reply.text or request.conversation.aside:
            raise OlaneError("Withheld.")
        return reply


class Held(Middleware):
    def __init__(self):
        self.entered = asyncio.Event()
        self.opened = asyncio.Event()

    async def model(self, request, proceed):
        self.entered.set()
        await self.opened.wait()
        return await proceed(request)


def team(triage, billing, bank, **options):
    return (
        LaneNode("o://triage", model=triage, reach=["o://billing/intent"], offer=["handoff"]),
        LaneNode("o://billing", model=billing, tools=bank.tools, **options),
    )


async def test_a_fork_that_queued_behind_its_lane_is_told_what_that_went_on_to_do(store_url):
    bank = Bank()
    held = Held()
    other = Parrot("other")
    node = LaneNode("o://chat", model=Parrot(pay=PAY), tools=bank.tools, middleware=[held])
    async with running(store_url, node):
        lane = await node.submit("pay", thread="t")
        await held.entered.wait()
        fork = await node.submit("pay", previous=lane, fork=True, thread="t", model=other)
        held.opened.set()
        await fork.wait()
    assert ('- pay {"cents":5}' in other.seen[0], bank.paid) == (True, [5])


async def test_an_edit_is_told_of_the_effects_of_all_the_turns_that_it_drops(store_url):
    model = Parrot(pay=PAY)
    async with running(store_url, LaneNode("o://chat", model=model, tools=Bank().tools)) as host:
        await host.lanes.run("pay", "o://chat", thread="t")
        edited = await host.lanes.run("hello", "o://chat", thread="t")
        await host.lanes.run("pay", "o://chat", thread="t")
        await host.lanes.run("hi", "o://chat", thread="t", replaces=edited.id)
    assert model.seen[-1].count("- pay") == 1


async def test_a_fork_from_before_a_handoff_is_told_what_the_specialist_did(store_url):
    triage = Parrot(money=TO_BILLING)
    async with running(store_url, *team(triage, Parrot(money=PAY), Bank())) as host:
        await (await host.lanes.run("money", "o://triage")).fork(step=1)
    assert ("- pay" in triage.seen[-1], "handoff" in triage.seen[-1]) == (True, False)


async def test_what_a_specialists_guardrail_refuses_leaves_the_thread_as_it_was(store_url):
    triage = Parrot("triage", one=TO_BILLING, two=TO_BILLING, poison=TO_BILLING)
    nodes = team(triage, Parrot("billing"), Bank(), middleware=[Guard()])
    async with running(store_url, *nodes) as host:
        first = await host.lanes.run("one", "o://triage", thread="t")
        second = await host.lanes.run("two", "o://triage", thread="t")
        before = await said(host, "t")
        with pytest.raises(LaneFailedError, match="Withheld"):
            await first.fork(thread="t", model=Parrot("withheld"))
        assert await host.lanes.latest("t") == second
        with pytest.raises(LaneFailedError, match="Not here"):
            await host.lanes.run("poison", "o://triage", thread="t")
        assert await said(host, "t") == before
        await host.lanes.run("three", "o://triage", thread="t")
    assert ("poison" in triage.seen, "billing: two" in triage.seen) == (False, True)


@pytest.mark.parametrize("node", ["o://billing", "o://triage"])
async def test_a_cancel_gets_no_text_past_the_guardrail_of_another_node(store_url, node):
    held = Held()
    triage = Parrot("triage", poison=TO_BILLING)
    async with running(store_url, *team(triage, Parrot(), Bank(), middleware=[held])) as host:
        lane = await host.lanes.submit("poison", node, thread="t")
        await held.entered.wait()
        await lane.cancel()
        await host.lanes.run("hello", "o://triage", thread="t")
    assert triage.seen == ["hello"]


async def test_a_thread_goes_on_when_a_guardrail_refuses_its_summary():
    model = Parrot()
    model.context_tokens = 3000
    node = LaneNode("o://chat", model=model, middleware=[Guard()])
    async with running("memory:", node):
        for number in range(30):
            await node.run(f"{'word ' * 100}m{number}", thread="t")
    assert "<notes>" in model.seen[0]


@pytest.mark.parametrize("last", ["stay", "money"])
async def test_a_summary_lists_the_effects_of_earlier_handoffs(last):
    triage = Parrot("triage", pay=TO_BILLING, money=TO_BILLING)
    billing = Parrot("billing", pay=PAY)
    summarizer = triage if last == "stay" else billing
    async with running("memory:", *team(triage, billing, Bank())) as host:
        await host.lanes.run("pay", "o://triage", thread="t")
        await host.lanes.run("word " * 2000, "o://triage", thread="t")
        summarizer.context_tokens = 3000
        await host.lanes.run(last, "o://triage", thread="t")
    assert 'must not be made again:\n- 1.1 pay {"cents":5}' in summarizer.seen[0]


async def test_a_fork_fails_rather_than_let_another_node_answer_for_the_specialist(store_url):
    triage = Parrot("triage", money=TO_BILLING)
    async with running(store_url, *team(triage, Parrot(), Bank())) as host:
        lane = await host.lanes.run("money", "o://triage")
    async with running(store_url, team(triage, None, Bank())[0]) as host:
        with pytest.raises(LaneFailedError, match="cannot go to 'o://billing'"):
            await (await host.lanes.load(lane.id)).fork()


async def test_the_clients_tools_go_with_a_handoff(store_url):
    billing = Parrot("billing", money=[[("locate", {})]])
    async with running(store_url, *team(Parrot(money=TO_BILLING), billing, Bank())) as host:
        lane = await host.lanes.run("money", "o://triage", client_tools=[{"name": "locate"}])
        await lane.resolve(result="Oslo")
        await lane.wait()
    assert billing.seen[-1] == "Oslo"
