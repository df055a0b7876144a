"""Whatever breaks off a tool, the side effects and sub-lanes inside it are not repeated unasked."""

import asyncio
import gc

import pytest

from helpers import Gate, answers, by_intent, until
from olane import Call, Host, LaneNode, Node, OlaneError, tool
from olane._values.shielding import shielded
from olane.plugins.transports.zeromq.leader import Leader
from olane.testing import FunctionModel, ScriptedModel


def delegating(node):
    return [("multiple_step", {"steps": [{"id": "a", "intent": "child", "node": node}]})]


def slow_once(runs):
    @tool(timeout=0.05, hidden=True)
    async def charge():
        runs.append("charge")
        if len(runs) == 1:
            await asyncio.Event().wait()

    return charge


async def test_an_unknown_outcome_in_a_task_group_waits_and_can_be_retried(play):
    runs = []

    async def checkout(call: Call):
        async with asyncio.TaskGroup() as group:
            group.create_task(call.use(call.caller, "charge"))

    lane = await play([[("checkout", {})], "Done."], [slow_once(runs), checkout])
    assert ([wait.kind for wait in lane.waiting_on], runs) == (["outcome"], ["charge"])
    await lane.resolve(retry=True)
    assert ((await lane.wait()).result, runs) == ("Done.", ["charge", "charge"])


async def test_a_neighbours_approval_does_not_cut_a_side_effect_off(host):
    mail = Gate()

    @tool(requires_approval=True)
    async def pay():
        return "paid"

    @tool(idempotent=True)
    async def flow(call: Call):
        async with asyncio.TaskGroup() as group:
            group.create_task(call.use("o://a", "block", key="mail"))
            await mail.entered.wait()
            paying = group.create_task(call.use("o://a", "pay", key="pay"))
            paying.add_done_callback(
                lambda _: asyncio.get_running_loop().call_later(0.05, mail.opened.set)
            )

    node = await host.start(LaneNode("o://a", tools=[mail.tool, pay, flow]))
    lane = await node.run("Go.", model=ScriptedModel([[("flow", {})], "Done."]))
    await lane.approve()
    assert ((await lane.wait()).result, mail.calls) == ("Done.", 1)


class Paying:
    """A sub-lane that pays, and then stalls in its next model call until it is let go."""

    def __init__(self):
        self.paid, self.stalled, self.free = 0, asyncio.Event(), False

    async def pay(self):
        self.paid += 1

    async def turn(self, conversation):
        if len(conversation.messages) == 1:
            return [("pay", {})]
        self.stalled.set()
        await until(lambda: self.free)
        return "Paid."

    def model(self, delegate):
        """The parent asks again after any error, as a real model would."""

        async def turn(conversation):
            if "child" in conversation.messages[0].text:
                return await self.turn(conversation)
            last = conversation.messages[-1]
            return "Done." if isinstance(last, tuple) and "Paid." in last[0].text else delegate

        return FunctionModel(turn)


async def test_closing_a_host_does_not_turn_a_running_sub_lane_into_an_error():
    child = Paying()

    async def delegate(call: Call):
        return (await call.spawn("child")).result

    model, tools = child.model([("delegate", {})]), [child.pay, delegate]
    async with Host(model=model) as host:
        lane = await (await host.start(LaneNode("o://a", tools=tools))).submit("Go.")
        await child.stalled.wait()
    child.free = True
    async with Host(model=model, adopt=False) as host:
        await host.start(LaneNode("o://a", tools=tools))
        lane = await host.lanes.resume(lane.id)
    assert ([wait.kind for wait in lane.waiting_on], child.paid) == (["outcome"], 1)


async def test_a_parent_follows_its_sub_lane_through_the_restart_of_the_other_host():
    child = Paying()
    model = child.model(delegating("o://shop"))

    def shop():
        return LaneNode("o://shop", tools=[child.pay], description="The shop.")

    async with Leader(), Host(transport="ipc", model=model) as here:
        async with Host(transport="ipc", model=model) as there:
            await there.start(shop())
            agent = await here.start(LaneNode("o://agent"))
            lane = await agent.submit("Go.", reach=["o://shop"])
            await child.stalled.wait()
        child.free = True
        async with Host(transport="ipc", model=model) as there:
            await there.start(shop())
            assert ((await lane.wait()).result, child.paid) == ("Done.", 1)


async def test_full_hosts_that_delegate_to_each_other_finish():
    model = by_intent(child=[], a=[delegating("o://a")], b=[delegating("o://b")])
    options = {"transport": "ipc", "model": model, "max_lanes": 1}
    async with Leader(), Host(**options) as first, Host(**options) as second:
        a = await first.start(LaneNode("o://a", description="A."))
        b = await second.start(LaneNode("o://b", description="B."))
        lanes = await asyncio.gather(a.run("b", reach=["o://b"]), b.run("a", reach=["o://a"]))
    assert all("Done." in answers(lane)[0] for lane in lanes)


async def test_a_sub_lane_does_not_outlive_its_parent(host):
    gate = Gate(read_only=True)

    @tool(read_only=True, timeout=0.2)
    async def research(call: Call):
        await call.spawn("child")

    model = by_intent(parent=[[("research", {})]], child=[[("block", {})]])
    node = await host.start(LaneNode("o://a", tools=[research, gate.tool]))
    lane = await node.run("parent", model=model)
    if lane.waiting_on:
        await lane.resolve(failed=True)
    assert (await lane.wait()).result == "Done."
    await until(lambda: not host.lanes.active_lanes)
    assert {info.intent: info.status for info in await host.lanes.list()}["child"] == "cancelled"


async def test_an_approved_call_waits_for_its_node_to_start():
    runs = []

    @tool(requires_approval=True)
    async def refund():
        runs.append("refund")

    tools = [refund, *(tool(lambda: 1, name=f"other{number}") for number in range(50))]
    model = ScriptedModel([[("use", {"address": "o://shop", "method": "refund"})], "Done."])
    async with Host(model=model) as host:
        await host.start(Node("o://shop", tools=tools))
        lane = await (await host.start(LaneNode("o://a"))).run("Go.")
    async with Host(model=model, adopt=False) as host:
        await (await host.lanes.load(lane.id)).approve()
    async with Host(model=model) as host:
        await host.start(LaneNode("o://a"))
        await asyncio.sleep(1)  # long enough for the host to look for lanes
        await host.start(Node("o://shop", tools=tools))
        await (await host.lanes.load(lane.id)).wait()
    assert runs == ["refund"]


async def test_a_stopping_node_lets_its_running_call_reach_it(host):
    gate = Gate()

    async def two_steps(call: Call):
        await call.use("o://a", "block")
        return await call.use("o://a", "block")

    node = await host.start(LaneNode("o://a", tools=[two_steps, gate.tool]))
    lane = await node.submit("Go.", model=ScriptedModel([[("two_steps", {})], "Done."]))
    await gate.entered.wait()
    asyncio.get_running_loop().call_later(0.05, gate.opened.set)
    await host.stop(node)
    assert (gate.calls, answers(lane)) == (2, ["through"])


async def test_a_failing_deps_factory_does_not_lose_an_approved_lane():
    built = []

    def deps(scope):
        built.append(scope)
        if len(built) == 2:
            raise ConnectionError("The database is restarting.")

    refund = tool(lambda: "refunded", name="refund", requires_approval=True)
    async with Host(model=ScriptedModel([[("refund", {})], "Done."]), deps=deps) as host:
        lane = await (await host.start(LaneNode("o://a", tools=[refund]))).run("Go.")
        await lane.approve()
        with pytest.raises(OlaneError, match=r"deps=.*restarting"):
            await lane.wait()
        assert (await host.lanes.resume(lane.id)).result == "Done."


async def test_cancelling_run_at_any_moment_of_its_start_cancels_the_lane():
    gate = Gate()
    async with Host(model=ScriptedModel([[("block", {})], "Done."])) as host:
        node = await host.start(LaneNode("o://a", tools=[gate.tool]))
        for turns in range(12):
            running = asyncio.create_task(node.run("Go.", id=f"lane{turns}"))
            for _ in range(turns):
                await asyncio.sleep(0)
            running.cancel()
            await asyncio.wait([running])
    async with Host(adopt=False) as host:
        assert {info.status for info in await host.lanes.list()} == {"cancelled"}


async def test_an_error_that_nobody_waits_for_any_more_is_not_logged(caplog):
    may_fail = asyncio.Event()

    async def failing():
        await may_fail.wait()
        raise OlaneError("Too late.")

    task = asyncio.create_task(failing())
    shielded(task).cancel()
    may_fail.set()
    await asyncio.wait([task])
    del task
    gc.collect()
    assert caplog.text == ""
