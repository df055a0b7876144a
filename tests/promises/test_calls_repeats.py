"""An idempotent side effect runs under one key, never beside itself, and again only if asked."""

import asyncio
import threading

import pytest
from calls_command import shell as shell
from calls_support import calling, delegate, only_wait, paying, refunding
from calls_support import site as site

from helpers import Gate, add, by_intent, until
from olane import Call, tool
from olane.plugins.rerun import rerun
from olane.plugins.retention import delete
from terminal import olane


def checking_out(**flags):
    @tool(**flags)
    async def checkout(call: Call) -> str:
        return await call.use("o://shop", "pay", {"cents": 5})

    return checkout


async def test_a_rerun_repeats_reads_and_skips_an_idempotent_effect(site):
    payments = []
    turns = [calling("add", a=1, b=2), calling("pay", cents=5), "Done."]
    async with site.host(turns, [add, paying(payments, idempotent=True)]) as host:
        lane = await host.lanes.run("Go.", "o://shop")
        again = await rerun(host, lane.id)
    assert payments == [5]
    assert [call.method for call in again.matched] == ["add"]
    assert [call.method for call in again.skipped] == ["pay"]


@pytest.mark.parametrize("flag", ["idempotent", "read_only"])
async def test_a_rerun_does_not_repeat_the_effect_inside_a_repeatable_tool(site, flag):
    payments = []
    tools = [checking_out(**{flag: True}), paying(payments)]
    async with site.host([calling("checkout"), "Done."], tools) as host:
        lane = await host.lanes.run("Go.", "o://shop")
        await rerun(host, lane.id)
    assert payments == [5]


async def test_a_rerun_does_not_repeat_the_idempotent_effect_of_a_sub_lane(site):
    payments = []
    model = by_intent(
        parent=[calling("delegate", intents=["child"])], child=[calling("pay", cents=5)]
    )
    async with site.host(tools=[delegate, paying(payments, idempotent=True)], model=model) as host:
        lane = await host.lanes.run("parent", "o://shop")
        await rerun(host, lane.id)
    assert payments == [5]


async def test_a_rerun_asks_before_an_idempotent_tool_and_before_the_effect_inside_it(site):
    payments = []
    asked = []

    async def confirm(call):
        asked.append(call.method)
        return True

    tools = [checking_out(idempotent=True), paying(payments)]
    async with site.host([calling("checkout"), "Done."], tools) as host:
        lane = await host.lanes.run("Go.", "o://shop")
        await rerun(host, lane.id, confirm=confirm)
    assert asked == ["checkout", "pay"]
    assert payments == [5, 5]


def test_the_rerun_command_skips_an_idempotent_effect_when_nobody_can_be_asked(shell):
    lane = shell.start(calling("charge"), status=0)
    done = olane("rerun", lane["id"], "--tools", shell.tools)
    assert shell.effects == ["charge"]
    assert "Skipped call 1.1, charge()" in done.stdout


@pytest.mark.parametrize("first", ["block", "outer"])
@pytest.mark.parametrize("what", ["host", "node"])
async def test_an_idempotent_effect_may_finish_when_its_host_or_node_stops(site, what, first):
    gate = Gate(idempotent=True)

    @tool(read_only=True)
    async def outer(call: Call) -> str:
        return await call.use("o://shop", "block")

    turns = [calling(first), "Done."]
    async with site.host(turns, [gate.tool, outer]) as host:
        lane = await host.lanes.submit("Go.", "o://shop")
        await gate.entered.wait()
        asyncio.get_running_loop().call_later(0.05, gate.opened.set)
        if what == "node":
            await host.stop(host.nodes["o://shop"])
    async with site.host(turns, [gate.tool, outer]) as host:
        assert (await host.lanes.resume(lane.id)).result == "Done."
    assert gate.calls == 1


async def test_the_repeat_of_a_synchronous_tool_that_timed_out_does_not_run_beside_it(site):
    starts = []
    free = threading.Event()

    @tool(idempotent=True, timeout=0.05)
    def send_invoice() -> str:
        starts.append("beside another" if starts and not free.is_set() else "alone")
        free.wait(60)
        return "sent"

    async with site.host([calling("send_invoice"), "Done."], [send_invoice]) as host:
        try:
            lane = await host.lanes.run("Go.", "o://shop")
            await lane.resolve((await only_wait(lane)).call, retry=True)
            await lane.wait()
            await until(lambda: starts)
            assert starts == ["alone"]
        finally:
            free.set()


@pytest.mark.parametrize("scope", ["north", "south"])
@pytest.mark.parametrize("intent", ["child", "parent"])
async def test_an_id_that_is_used_again_after_a_delete_gets_fresh_keys(site, intent, scope):
    keys = []

    @tool(idempotent=True)
    async def charge(call: Call) -> None:
        keys.append(call.idempotency_key)

    model = by_intent(parent=[calling("delegate", intents=["child"])], child=[calling("charge")])
    async with site.host(tools=[delegate, charge], model=model) as host:
        await host.lanes.run(intent, "o://shop", id="job", scope="north")
        await delete(host, "job")
        await host.lanes.run(intent, "o://shop", id="job", scope=scope)
    assert len(set(keys)) == 2


async def test_a_scripted_model_keeps_its_place_when_a_lane_moves_between_hosts(site):
    refunds = []
    turns = [calling("refund", cents=1), calling("refund", cents=2), "Done."]
    options = {"tools": [refunding(refunds)], "adopt": False}
    async with site.host(turns, **options) as first, site.host(turns, **options) as second:
        lane = await first.lanes.run("Go.", "o://shop", id="job")
        await lane.approve("1.1")
        await (await second.lanes.resume("job")).approve("2.1")
        assert (await lane.wait()).status == "completed"
    assert refunds == [1, 2]
