"""Workflows and threads in a store that was restored from a backup."""

import pytest
from applications_support import Bank, Parrot, running, said

from olane import Call, LaneNode, OlaneError, workflow
from olane.plugins.restore import hold, release, release_all


def shop(bank):
    @workflow
    async def settle(call: Call) -> list[str]:
        return [await call.tool(bank.pay, cents=1), await call.tool(bank.refund, cents=2)]

    model = Parrot(refund=[[("refund", {"cents": 5})]], pay=[[("pay", {"cents": 7})]])
    return LaneNode("o://shop", model=model, tools=[settle, *bank.tools])


async def test_a_held_workflow_makes_no_call_until_it_is_released(store_url):
    bank = Bank()
    async with running(store_url, shop(bank)) as host:
        lane = await host.lanes.run_workflow("o://shop", "settle")
    async with running(store_url) as host:
        await (await host.lanes.load(lane.id)).approve()
        assert await hold(host) == [lane.id]
    async with running(store_url, shop(bank)) as host:
        with pytest.raises(OlaneError, match="held since a restore"):
            await host.lanes.resume(lane.id)
        assert bank.paid == [1]
        await release(host, lane.id)
        assert (await host.lanes.resume(lane.id)).result == ["paid 1", "refunded 2"]
    assert bank.paid == [1, 2]


async def test_queued_turns_run_in_order_whichever_is_released_first(store_url):
    bank = Bank()
    async with running(store_url, shop(bank)) as host:
        turns = [await host.lanes.enqueue(word, "o://shop", thread="t") for word in ("pay", "two")]
    async with running(store_url) as host:
        assert len(await hold(host)) == 2
    async with running(store_url, shop(bank), adopt=True) as host:
        await release(host, turns[1].id)
        second = await host.lanes.resume(turns[1].id)
        (wait,) = second.waiting_on
        assert (wait.kind, "held since a restore" in wait.question, bank.paid) == ("turn", True, [])
        await release(host, turns[0].id)
        async for _ in second.events(through_waits=True):
            pass
        assert await said(host, "t") == ["pay", "", "parrot: pay", "two", "parrot: two"]
    assert bank.paid == [7]


async def test_a_new_message_does_not_end_a_held_approval(store_url):
    """The call may have been approved and made since the backup, so it is for a person to end."""
    async with running(store_url, shop(Bank())) as host:
        first = await host.lanes.run("refund", "o://shop", thread="t")
    async with running(store_url) as host:
        await hold(host)
    async with running(store_url, shop(Bank()), adopt=True) as host:
        second = await host.lanes.run("hello", "o://shop", thread="t")
        assert [wait.kind for wait in second.waiting_on] == ["turn"]
        assert (await host.lanes.info(first.id)).status == "waiting"
        await release_all(host)
        async for _ in second.events(through_waits=True):
            pass
        assert (second.result, (await host.lanes.info(first.id)).status) == (
            "parrot: hello",
            "cancelled",
        )
