"""After Ctrl-C, a cancellation or a capability's stop, nothing starts."""

import asyncio
import multiprocessing
import os
import shlex
import signal
from contextlib import suppress

import pytest
from calls_support import PLANNING, calling, paying, refunding
from calls_support import site as site
from rules_support import command

import olane
from helpers import by_intent, until
from olane import Call, Capability, CapabilityResult, Host, LaneNode, tool
from olane.plugins.transports.zeromq.leader import Leader
from olane.testing import FunctionModel, ScriptedModel


def a_plan_with_a_waiting_step(site):
    """One step waits for an approval, and the other is at work. After them comes a side effect."""

    @tool(read_only=True)
    async def look(call: Call) -> None:
        if site.noted("looking"):
            return
        async with Host(store=site.url, adopt=False) as reader:
            while not await reader.lanes.list(status="waiting"):  # noqa: ASYNC110
                await asyncio.sleep(0.01)
        site.note("looking", "now")
        await asyncio.Event().wait()

    steps = [{"id": "a", "intent": "gated"}, {"id": "b", "intent": "slow"}]
    model = by_intent(
        parent=[calling("multiple_step", steps=steps), calling("pay", cents=5)],
        gated=[calling("refund", cents=5)],
        slow=[calling("look")],
    )
    return {"tools": [refunding([]), paying([]), look], "model": model}


def run_until_interrupted(site):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    options = a_plan_with_a_waiting_step(site)
    with suppress(KeyboardInterrupt):
        olane.run("parent", id="job", store=site.url, enabled_capability_types=PLANNING, **options)


async def statuses(site):
    async with site.host() as host:
        return {info.intent: info.status for info in await host.lanes.list()}


async def test_ctrl_c_while_a_sub_lane_waits_cancels_the_whole_family(site):
    process = multiprocessing.get_context("spawn").Process(
        target=run_until_interrupted, args=(site,)
    )
    process.start()
    try:
        await until(lambda: site.noted("looking"))
        os.kill(process.pid, signal.SIGINT)
        await asyncio.to_thread(process.join, 60)
    finally:
        process.kill()
        process.join()
    assert await statuses(site) == dict.fromkeys(["parent", "gated", "slow"], "cancelled")


async def test_a_run_that_is_cancelled_just_before_its_host_closes_stays_cancelled(site):
    async with site.host(**a_plan_with_a_waiting_step(site)) as host:
        running = asyncio.create_task(
            host.lanes.run("parent", "o://shop", enabled_capability_types=PLANNING)
        )
        await until(lambda: site.noted("looking"))
        running.cancel()
        await asyncio.wait([running])
    assert await statuses(site) == dict.fromkeys(["parent", "gated", "slow"], "cancelled")


async def serve_a_busy_depot(site, store):
    async def notice_changes_late():
        await until(lambda: site.noted("cancelling"))
        await asyncio.sleep(0.2)

    async def ship() -> None:
        site.note("shipped", "late" if site.noted("cancelled") else "in-time")

    model = FunctionModel(lambda _: calling("ship"))
    async with Host(transport="ipc", store=store, model=model) as host:
        host.store.changed = notice_changes_late
        await host.start(LaneNode("o://depot", tools=[ship]))
        await until(lambda: host.settled)  # by when its first, quick poll is over
        site.note("serving", "now")
        await until(lambda: site.noted("shipped") and not host.lanes.active_lanes)


@pytest.mark.parametrize("shares_the_store", [True, False])
async def test_a_sub_lane_in_another_process_starts_nothing_once_cancel_has_returned(
    site, shares_the_store, monkeypatch
):
    monkeypatch.setattr("olane.plugins.transports.zeromq.leader._SETTLING_SECONDS", 0)

    @tool(idempotent=True)
    async def hand_over(call: Call) -> None:
        await call.spawn("Ship it all.", "o://depot")

    turns = [calling("hand_over"), "Done."]
    async with Leader(), site.host(turns, [hand_over], transport="ipc") as host:
        depot = site.start(serve_a_busy_depot, site.url if shares_the_store else "memory:")
        await until(lambda: site.noted("serving"))
        lane = await host.lanes.submit("Go.", "o://shop", reach=["o://depot"], max_cycles=100_000)
        await until(lambda: site.noted("shipped"))
        site.note("cancelling", "now")
        await lane.cancel()
        site.note("cancelled", "now")
        assert await site.ended(depot) == 0
    assert set(site.noted("shipped")) == {"in-time"}


class Escalate(Capability):
    type = "escalate"
    description = "Hand the case to a person, and do no more."

    def __init__(self, error, read_only):
        self._error = error
        self.read_only = read_only

    async def run(self, call):
        return CapabilityResult("stop", "Escalated.", error=self._error)


@pytest.mark.parametrize("read_only", [False, True])
@pytest.mark.parametrize(("error", "status"), [(None, "completed"), ("Fraud.", "failed")])
async def test_a_capabilitys_stop_holds_back_the_later_effects_of_its_turn(
    site, error, status, read_only
):
    payments = []
    model = ScriptedModel([[("pay", {"cents": 1}), ("escalate", {}), ("pay", {"cents": 2})]])
    plugins = [Escalate(error, read_only)]
    async with site.host(tools=[paying(payments)], model=model, plugins=plugins) as host:
        lane = await (await host.lanes.submit("Go.", "o://shop")).wait()
    assert payments == [1]
    assert lane.status == status
    assert "It did not run." in lane.state.calls["1.3"].result.error


async def test_nobody_is_asked_to_approve_a_call_that_comes_after_a_stop(site):
    turns = [[("escalate", {}), ("refund", {"cents": 2})]]
    async with site.host(turns, [refunding([])], plugins=[Escalate(None, False)]) as host:
        lane = await host.lanes.run("Go.", "o://shop")
    assert lane.waiting_on == []
    assert lane.result == "Escalated."


SLOW_PAYMENT = """
import os, signal, time
from pathlib import Path
from olane import LaneNode
from olane.testing import ScriptedModel

def pay() -> str:
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(0.3)
    with Path(__file__).with_name("paid").open("a") as file:
        file.write("x")
    return "paid"

shop = LaneNode("o://shop", tools=[pay], model=ScriptedModel([[("pay", {})], "Done."]))
"""


def test_the_command_lets_a_side_effect_finish_when_it_is_terminated(tmp_path):
    (tmp_path / "shop.py").write_text(SLOW_PAYMENT)
    stopped = command("run", "Pay.", "--tools", tmp_path / "shop.py")
    assert stopped.returncode == 128 + signal.SIGTERM
    resumed = command(*shlex.split(stopped.stderr.partition("Go on with: olane ")[2]))
    assert (resumed.stdout, (tmp_path / "paid").read_text()) == ("Done.\n", "x")
