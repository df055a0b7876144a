"""A node that goes away for a deploy does not end the lanes that use it."""

import asyncio

import pytest
from calls_support import calling, paying
from calls_time import clock as clock
from rules_support import running, until_ended

from helpers import Gate, answers, by_intent, until
from olane import Call, LaneNode, Node, tool
from olane.plugins.transports.zeromq.leader import Leader
from olane.plugins.viewer import page_html
from olane.testing import ScriptedModel

TRANSFERS = [calling("block"), calling("pay", cents=2), "Done."]


@pytest.fixture
async def leader():
    async with Leader():
        yield


def payments(*tools):
    return running(Node("o://pay", tools=tools), transport="ipc", store="memory:")


async def lose_the_node_between_two_calls(host, gate, pay):
    """The second call is recorded as started before the lane finds that its node has gone."""
    async with payments(gate.tool, pay) as server:
        lane = await host.lanes.submit("Pay.", "o://desk", reach=["o://pay"], id="job")
        await gate.entered.wait()
        stopping = asyncio.create_task(server.stop(server.nodes["o://pay"]))
        await asyncio.sleep(0)
        gate.opened.set()
        await stopping
    await until(lambda: lane.status == "waiting")
    await lane.store()
    return lane


@pytest.mark.parametrize("flags", [{}, {"idempotent": True}, {"read_only": True}], ids=str)
async def test_whoever_waits_sits_through_the_deploy_of_a_remote_node(leader, flags):
    paid = []
    pay = paying(paid, **flags)
    model = ScriptedModel(TRANSFERS)
    async with running(LaneNode("o://desk"), transport="ipc", model=model) as host:
        lane = await lose_the_node_between_two_calls(host, Gate(), pay)
        assert [(wait.kind, wait.address) for wait in lane.waiting_on] == [("node", "o://pay")]
        assert "It needs o://pay" in lane.blocked
        assert "Waiting for its node" in await page_html(host, "job")
        waiting = asyncio.create_task(lane.wait())
        async with payments(Gate().tool, pay):
            assert (await waiting).result == "Done."
        assert "paid" in await page_html(host, "job")
    assert (paid, answers(lane)) == ([2], ["through", "paid"])


async def test_the_next_host_goes_on_by_itself_once_the_node_is_back(leader, caplog):
    paid = []
    pay = paying(paid)
    options = {"transport": "ipc", "model": ScriptedModel(TRANSFERS)}
    async with running(LaneNode("o://desk"), **options) as host:
        await lose_the_node_between_two_calls(host, Gate(), pay)
    async with running(LaneNode("o://desk"), adopt=True, **options) as host:
        await until(lambda: "cannot resume here" in caplog.text)
        async with payments(Gate().tool, pay):
            lane = await until_ended(host, "job")
    assert (lane.result, paid) == ("Done.", [2])


async def test_a_lane_whose_local_node_was_stopped_is_returned_after_a_minute(clock):
    paid = []
    gate = Gate()
    till = Node("o://pay", tools=[paying(paid)])
    desk = LaneNode("o://desk", tools=[gate.tool], model=ScriptedModel(TRANSFERS))
    async with running(till, desk, store="memory:") as host:
        run = asyncio.create_task(desk.run("Pay.", id="job"))
        await gate.entered.wait()
        await host.stop(till)
        gate.opened.set()
        lane = await host.lanes.load("job")
        await until(lambda: lane.status == "waiting")
        clock.skip(61)
        assert "o://pay" in (await run).blocked
        await host.start(till)
        assert (await host.lanes.resume("job")).result == "Done."
    assert paid == [2]


async def test_a_sub_lane_starts_once_its_specialist_is_back():
    gate = Gate()

    @tool(idempotent=True)
    async def hand_over(call: Call) -> str:
        return (await call.spawn("part", "o://billing")).result

    model = by_intent(job=[calling("block"), calling("hand_over")], part=[])
    billing = LaneNode("o://billing")
    desk = LaneNode("o://desk", tools=[gate.tool, hand_over], reach=["o://billing"])
    async with running(billing, desk, model=model, store="memory:") as host:
        lane = await desk.submit("job")
        await gate.entered.wait()
        await host.stop(billing)
        gate.opened.set()
        await until(lambda: lane.status == "waiting")
        await host.start(billing)
        await lane.wait()
    assert answers(lane) == ["through", "Done."]


async def test_a_tool_that_took_effect_before_its_own_call_was_not_sent_does_not_run_again(leader):
    paid = []

    async def pay_and_tell() -> None:
        paid.append("paid")
        await desk.use("o://nowhere", "ping")

    model = ScriptedModel([calling("pay_and_tell"), "Done."])
    desk = LaneNode("o://desk", tools=[pay_and_tell], model=model)
    async with running(desk, transport="ipc") as host:
        lane = await host.lanes.run("Pay.", "o://desk")
    assert (lane.result, paid) == ("Done.", ["paid"])
    assert "No node at o://nowhere" in answers(lane)[0]


async def test_an_address_that_never_had_a_node_is_an_error_for_the_model(play, caplog):
    lane = await play(
        [calling("use", address="o://biling", method="pay"), "Done."], reach=["o://biling"]
    )
    assert "No node at o://biling" in answers(lane)[0]
    assert "names no node with: o://biling" in caplog.text
