"""After a restart a lane has the same capabilities, or it stays as it is."""

import attrs
import pytest
from rules_support import (
    WIPE,
    Shop,
    Watched,
    command,
    delegating,
    lay_out_plugin,
    refusal,
    running,
    say_yes,
)

from helpers import until
from olane import Call, Capability, CapabilityResult, LaneNode, tool
from olane.plugins.capabilities.evaluate import Evaluate
from olane.plugins.capabilities.execute import Execute

PLUGIN = """
from olane import hookimpl
from rules_support import Watched
from test_rules_capabilities import Pay

class Printing(list):
    append = print

@hookimpl
def olane_capabilities():
    return [Pay("petty cash", Printing())]

@hookimpl
def olane_models():
    return {"watched": lambda _: Watched()}
"""


class RefundFlow(Capability):
    """Takes the model's place."""

    type = "evaluate"
    orchestrates = True

    async def run(self, call):
        return CapabilityResult("stop", await call.use("o://shop", "refund", {"cents": 5}))


class Pay(Capability):
    type = "pay"
    description = "Pay the bill."
    requires_approval = True

    def __init__(self, account, paid):
        self.account = account
        self.paid = paid

    async def run(self, call):
        self.paid.append(self.account)
        return CapabilityResult(result="paid")


class PayByCard(Pay):
    pass


@attrs.define
class PayWithSlots(Pay):
    account: str
    paid: list


def own_flow():
    return [RefundFlow(), Execute()]


def beside_the_model(capability):
    return [Evaluate(), Execute(), capability]


@pytest.fixture
def model():
    return Watched(job=[WIPE], pay=[[("pay", {})]], parent=[delegating("job")])


async def test_the_hosts_capability_does_not_stand_in_for_a_lanes_own(model):
    shop = Shop()
    async with running(shop.node(), model=model) as host:
        await host.lanes.run("job", "o://shop", id="job", capabilities=own_flow())
    await say_yes("job")

    async with running(shop.node(), model=model) as host:
        before = await host.lanes.info("job")
        message = await refusal(host.lanes.resume("job"))
        assert shop.done == []
        assert "'evaluate' (RefundFlow) is missing" in message
        assert (await host.lanes.info("job")).cid == before.cid

        lane = await host.lanes.resume("job", capabilities=own_flow())
    assert (lane.result, shop.done, model.requests) == ("refunded", ["refund 5"], [])


async def test_a_host_does_not_adopt_a_lane_whose_own_capability_it_lacks(model, caplog):
    shop = Shop()
    async with running(shop.node(), model=model) as host:
        await host.lanes.run("job", "o://shop", id="job", capabilities=own_flow())
    await say_yes("job")

    async with running(shop.node(), model=model, adopt=True) as host:
        await until(lambda: shop.done or "RefundFlow" in caplog.text)
        assert shop.done == []
        info = await host.lanes.info("job")
    assert info.status == "waiting"
    assert "capabilities=" in info.blocked


async def test_a_queued_lane_is_not_started_with_another_hosts_capability(model):
    shop = Shop()
    async with running(shop.node(), model=model) as host:
        await host.lanes.enqueue("job", "o://shop", id="job", capabilities=own_flow())

    async with running(shop.node(), model=model) as host:
        message = await refusal(host.lanes.resume("job"))
    assert shop.done == []
    assert "RefundFlow" in message


async def test_a_follow_up_after_a_restart_does_not_get_the_hosts_capability(model):
    shop = Shop()
    async with running(shop.node(), model=model) as host:
        lane = await host.lanes.run("job", "o://shop", id="job", capabilities=own_flow())
        await lane.cancel()

    async with running(shop.node(), model=model) as host:
        lane = await host.lanes.load("job")
        message = await refusal(lane.follow_up("job"))
    assert shop.done == []
    assert "RefundFlow" in message


async def test_a_sub_lane_gets_its_own_capability_again_from_the_tool_that_spawned_it():
    @tool(idempotent=True)
    async def start_flow(call: Call) -> str:
        child = await call.spawn("job", "o://shop", capabilities=own_flow())
        return child.result

    def nodes():
        return shop.node(), LaneNode("o://desk", tools=[start_flow])

    shop = Shop()
    model = Watched(job=[WIPE], parent=[[("start_flow", {})]])
    async with running(*nodes(), model=model) as host:
        parent = await host.lanes.run("parent", "o://desk", id="parent", reach=["o://shop"])
        [(child, _)] = await parent.open_waits()
    await say_yes("parent")

    async with running(*nodes(), model=model) as host:
        await refusal(host.lanes.resume(child.id))
        assert shop.done == []
        parent = await host.lanes.resume("parent")
    assert (parent.status, shop.done) == ("completed", ["refund 5"])


@pytest.mark.parametrize(
    ("own", "of_host"),
    [(Pay, PayByCard), (Pay, Pay), (PayWithSlots, PayWithSlots)],
    ids=["another class", "other settings", "other settings in slots"],
)
async def test_an_approved_call_does_not_go_to_the_hosts_capability_of_that_name(
    model, own, of_host
):
    paid = []
    capabilities = beside_the_model(own("savings", paid))
    async with running(LaneNode("o://shop"), model=model) as host:
        await host.lanes.run("pay", "o://shop", id="job", capabilities=capabilities)
    await say_yes("job")

    plugins = [of_host("petty cash", paid)]
    async with running(LaneNode("o://shop"), model=model, plugins=plugins) as host:
        message = await refusal(host.lanes.resume("job"))
        assert paid == []
        assert "'pay'" in message
        await host.lanes.resume("job", capabilities=capabilities)
    assert paid == ["savings"]


async def test_a_deploy_that_gives_the_name_to_another_class_leaves_the_lane_waiting(model):
    paid = []
    async with running(LaneNode("o://shop"), model=model, plugins=[Pay("bank", paid)]) as host:
        await host.lanes.run("pay", "o://shop", id="job")
    await say_yes("job")

    plugins = [PayByCard("card", paid)]
    async with running(LaneNode("o://shop"), model=model, plugins=plugins) as host:
        message = await refusal(host.lanes.resume("job"))
    assert paid == []
    assert "'pay' (Pay) is missing" in message


async def test_the_command_does_not_give_an_approved_call_to_an_installed_plugins_capability(
    model, tmp_path, monkeypatch
):
    capabilities = beside_the_model(Pay("savings", []))
    async with running(LaneNode("o://shop"), model=model) as host:
        await host.lanes.run("pay", "o://shop", id="job", capabilities=capabilities)
    await say_yes("job")

    lay_out_plugin(tmp_path, {"acme_plugin.py": PLUGIN})
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    done = command("resume", "job")
    assert "petty cash" not in done.stderr
    assert "'pay' (Pay) is missing" in done.stderr
