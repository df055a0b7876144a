"""What a conversation keeps of a turn that was cancelled, or forked half way."""

import asyncio
from dataclasses import dataclass

import pytest
from applications_support import PNG, Bank, Parrot, running, said

from helpers import Gate
from olane import Call, File, LaneFailedError, LaneNode, Middleware, OlaneError, tool
from olane.records import Reply
from olane.testing import ScriptedModel


class SlowGuard(Middleware):
    def __init__(self):
        self.entered = asyncio.Event()

    async def model(self, request, proceed):
        if "poison" in request.lane.intent:
            if not self.entered.is_set():
                self.entered.set()
                await asyncio.Event().wait()
            raise OlaneError("Not here.")
        return await proceed(request)


@pytest.mark.parametrize("how", ["cancelled", "forked"])
async def test_an_intent_that_a_guardrail_had_yet_to_judge_reaches_no_later_turn(store_url, how):
    guard = SlowGuard()
    model = Parrot()
    async with running(store_url, LaneNode("o://chat", model=model, middleware=[guard])) as host:
        await host.lanes.run("one", "o://chat", thread="t")
        lane = await host.lanes.submit("poison", "o://chat", thread="t")
        await guard.entered.wait()
        if how == "forked":
            with pytest.raises(LaneFailedError, match="Not here"):
                await lane.fork(id="fork")
        await lane.cancel()
        await (await host.lanes.load("fork" if how == "forked" else lane.id)).follow_up("two")
    assert model.seen == ["one", "parrot: one", "two"]


async def test_a_regeneration_that_is_cancelled_in_the_queue_replaces_nothing(store_url):
    gate = Gate()
    model = Parrot(slow=[[("block", {})]])
    async with running(store_url, LaneNode("o://chat", model=model, tools=[gate.tool])) as host:
        first = await host.lanes.run("one", "o://chat", thread="t")
        second = await host.lanes.submit("slow", "o://chat", thread="t")
        await gate.entered.wait()
        fork = await host.lanes.submit("one", "o://chat", previous=first, fork=True, thread="t")
        await fork.cancel()
        gate.opened.set()
        await second.wait()
        assert await said(host, "t") == ["one", "parrot: one", "slow", "", "parrot: slow"]


async def test_a_turn_waits_for_the_sub_lanes_of_a_cancelled_one_in_another_host(store_url):
    gate = Gate(requires_approval=True)
    triage = Parrot(money=[[("handoff", {"to": "o://billing"})]])
    billing = Parrot(money=[[("block", {})]])

    def team():
        return (
            LaneNode("o://triage", model=triage, reach=["o://billing/intent"], offer=["handoff"]),
            LaneNode("o://billing", model=billing, tools=[gate.tool]),
        )

    async with running(store_url, *team()) as one, running(store_url, *team()) as other:
        first = await one.lanes.run("money", "o://triage", thread="t")
        await first.approve()
        (specialist,) = await one.lanes.list(node="o://billing")
        await other.lanes.take_over(specialist.id)
        await gate.entered.wait()
        # The other host is slow to notice the cancel.
        owned_with = other.store.owned_with
        other.store.owned_with = lambda _: asyncio.sleep(0, [])
        cancelling = first.cancel()
        while not (await one.lanes.info(first.id)).status.ended:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        second = await one.lanes.submit("stop", "o://triage", thread="t")
        await asyncio.sleep(0.1)
        other.store.owned_with = owned_with
        await asyncio.gather(cancelling, second.wait())
    assert "may have taken effect" in triage.seen[-2]


async def test_a_fork_is_told_of_later_effects_inside_a_call_that_has_none_itself(store_url):
    bank = Bank()

    @tool(read_only=True)
    async def quote(call: Call) -> str:
        return await call.tool(bank.pay, cents=1)

    other = Parrot("other")
    node = LaneNode("o://shop", model=Parrot(go=[[("quote", {})]]), tools=[bank.pay, quote])
    async with running(store_url, node) as host:
        await (await host.lanes.run("go", "o://shop")).fork(step=1, model=other)
    assert "- quote {}" in other.seen[-1]


async def test_a_fork_gives_the_typed_answer_of_a_handoff_afresh(store_url):
    @dataclass
    class Total:
        cents: int

    answer = [("final_answer", {"cents": 5})]
    triage = Parrot(money=[[("handoff", {"to": "o://billing"})], answer])
    async with running(
        store_url,
        LaneNode("o://triage", model=triage, reach=["o://billing/intent"], offer=["handoff"]),
        LaneNode("o://billing", model=ScriptedModel([answer])),
    ) as host:
        lane = await host.lanes.run("money", "o://triage", output=Total)
        await lane.fork(model=(other := Parrot("other", money=[[], answer, answer])))
    assert "final_answer" not in other.seen


async def test_a_fork_of_a_lane_that_is_deleted_meanwhile_says_so(store_url):
    async with running(store_url, LaneNode("o://chat", model=Parrot())) as host:
        lane = await host.lanes.run("one", "o://chat")
        read = host.store.read

        async def delete_and_read(*arguments):
            await host.store.delete([lane.id])
            return await read(*arguments)

        host.store.read = delete_and_read
        with pytest.raises(OlaneError, match="was deleted"):
            await lane.fork()


async def test_a_specialist_still_has_the_files_of_the_intent_after_a_summary(store_url):
    triage = Parrot(money=[[("handoff", {"to": "o://billing"})]])
    billing = Parrot(money=[[("pay", {"cents": 1})], Reply(stop="overflow")])
    async with running(
        store_url,
        LaneNode("o://triage", model=triage, reach=["o://billing/intent"], offer=["handoff"]),
        LaneNode("o://billing", model=billing, tools=Bank().tools),
    ) as host:
        await host.lanes.run("money", "o://triage", files=[File(PNG, "bill.png")])
    first, *_, last = (request[0] for request in billing.requests)
    assert "A summary." in last.text
    assert [file.name for file in first.files + last.files] == ["bill.png"] * 2
