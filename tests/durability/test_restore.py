"""A host on a restored backup does nothing for an unfinished lane until a person releases it."""

import asyncio
import json
import re
import shlex
from contextlib import asynccontextmanager
from datetime import UTC, datetime, timedelta

import pytest

from helpers import Gate, by_intent, until
from olane import Call, Host, LaneNode, OlaneError, OwnershipError, tool
from olane._lanes import claiming, following
from olane._values import world
from olane.plugins.restore import held, hold, release, release_all
from olane.plugins.schedules import schedule
from terminal import olane

LANES = ["approval", "approved", "parent", "queued", "running", "timer", "unstarted"]


class Shop:
    """`paid` is the world outside the store."""

    def __init__(self):
        self.paid = []
        self.gate = Gate(read_only=True)
        self.due = datetime.now(UTC) + timedelta(days=1)

    @asynccontextmanager
    async def host(self, url, **options):
        @tool
        async def pay(call: Call) -> None:
            self.paid.append(call.lane.id)

        @tool(requires_approval=True)
        async def refund(call: Call) -> None:
            self.paid.append(call.lane.state.start.parent or call.lane.id)

        @tool(idempotent=True)
        async def delegate(call: Call) -> None:
            await call.spawn("refund")

        @tool(read_only=True)
        async def sleep(call: Call) -> None:
            await call.wait_until(self.due)

        scripts = {name: [[(name, {})]] for name in ("pay", "refund", "delegate")}
        scripts |= {name: [[(name, {})], [("pay", {})]] for name in ("sleep", "block")}
        async with Host(store=url, model=by_intent(**scripts), **options) as host:
            tools = [pay, refund, delegate, sleep, self.gate.tool]
            await host.start(LaneNode("o://shop", tools=tools))
            yield host


@pytest.fixture
def shop():
    return Shop()


@pytest.fixture
async def restored(shop, store_url, copy_store):
    """A backup with a lane in each unfinished state, of which the world has since lost track."""
    async with shop.host(store_url, adopt=False) as host:
        lanes = host.lanes
        await lanes.run("pay", "o://shop", id="ended")
        await lanes.run("refund", "o://shop", id="approval")
        await (await lanes.run("refund", "o://shop", id="approved")).approve()
        await lanes.run("delegate", "o://shop", id="parent")
        await lanes.enqueue("pay", "o://shop", id="queued")
        await lanes.create_lane("pay", "o://shop", id="unstarted")
        await lanes.run("sleep", "o://shop", id="timer")
        running = await lanes.submit("block", "o://shop", id="running")
        await shop.gate.entered.wait()
        await running.store()
        url = await asyncio.to_thread(copy_store, store_url)
    shop.gate.opened.set()
    shop.paid.clear()
    return url


def move_the_clock(monkeypatch, *, days):
    now_ms = world.current.now_ms
    monkeypatch.setattr(world.current, "now_ms", lambda: now_ms() + days * 86_400_000)


async def hold_all(url):
    async with Host(store=url, adopt=False) as host:
        return await hold(host, by="ops")


async def let_it_adopt(host, name):
    """Return when the host has adopted a lane that was queued after all the others."""
    await host.lanes.enqueue("pay", "o://shop", id=name)
    await until_completed(host, name)


async def until_completed(host, lane_id):
    async with asyncio.timeout(20):
        while (await host.lanes.info(lane_id)).status != "completed":
            await host.store.changed()


async def test_without_a_hold_a_restored_store_pays_again(shop, restored):
    async with shop.host(restored):
        await until(lambda: {"approved", "queued", "running"} <= set(shop.paid))


async def test_nothing_makes_a_held_lane_go_on(shop, restored, monkeypatch):
    monkeypatch.setattr(following, "_OTHER_HOSTS_SECONDS", 0)
    ids = await hold_all(restored)
    assert len(ids) == len(LANES) + 1  # with the sub-lane
    move_the_clock(monkeypatch, days=2)
    async with shop.host(restored) as host:
        before = {info.id: info.cid for info in await held(host)}
        for lane_id in ("approval", "parent"):
            await (await host.lanes.load(lane_id)).approve()
        for lane_id in ids:
            with pytest.raises(OlaneError, match="held since a restore"):
                await host.lanes.resume(lane_id)
        with pytest.raises(OlaneError, match="held since a restore"):
            await host.lanes.run("pay", "o://shop", id="queued")
        await let_it_adopt(host, "new")
        assert shop.paid == ["new"]
        assert {info.id: info.cid for info in await held(host)} == before
        assert set(before) == set(ids)
        assert await host.store.claimable(["o://shop"], 100) == []


async def test_held_lanes_cost_an_idle_host_nothing(shop, restored, monkeypatch, caplog):
    await hold_all(restored)
    async with shop.host(restored) as host:
        await until(lambda: caplog.text.count("held since a restore") == 7)  # it tries each once
        claimed = []
        claim = host.store.claim
        monkeypatch.setattr(host.store, "claim", lambda lane: claimed.append(lane) or claim(lane))
        await asyncio.sleep(0.5)
        await let_it_adopt(host, "second")
    assert claimed == ["second"]


async def test_a_released_lane_goes_on_with_its_sub_lanes_and_the_rest_stay(shop, restored):
    await hold_all(restored)
    async with shop.host(restored) as host:
        parent = await host.lanes.load("parent")
        ((child, _),) = await parent.open_waits()
        await parent.approve()
        with pytest.raises(OlaneError, match="a part of parent, which is held"):
            await release(host, child.id)
        with pytest.raises(OlaneError, match="No lane"):
            await release(host, "parent", scope="south")
        assert set(await release(host, "parent", by="finance")) == {"parent", child.id}
        await until_completed(host, "parent")
        assert await release(host, "parent") == []
        signals = (await host.lanes.replay("parent")).state.signals.values()
        assert [signal.by for signal in signals] == ["ops", "finance"]
    assert shop.paid == ["parent"]


async def test_a_held_lane_can_be_cancelled_with_its_sub_lanes(shop, restored):
    await hold_all(restored)
    async with shop.host(restored) as host:
        await (await host.lanes.load("parent")).cancel()
        assert len(await host.lanes.list(status="cancelled")) == 2
        assert {info.id for info in await held(host)} == set(LANES) - {"parent"}
    assert shop.paid == []


async def test_released_lanes_still_wait_for_what_they_waited_for(shop, restored):
    await hold_all(restored)
    await hold_all(restored)  # one release undoes both
    async with shop.host(restored) as host:
        await release_all(host)
        await let_it_adopt(host, "new")
        for lane_id in ("approved", "queued", "running"):
            await until_completed(host, lane_id)
        assert await held(host) == []
    assert sorted(shop.paid) == ["approved", "new", "queued", "running"]


async def test_a_second_restore_holds_a_lane_that_was_released(shop, restored, copy_store):
    await hold_all(restored)
    async with Host(store=restored, adopt=False) as host:
        await release(host, "queued")
    again = copy_store(restored)
    await hold_all(again)
    async with shop.host(again) as host:
        await let_it_adopt(host, "new")
    assert shop.paid == ["new"]


async def test_a_release_is_not_lost_on_a_host_that_is_just_trying_the_lane(
    shop, restored, monkeypatch
):
    await hold_all(restored)
    note = claiming.Claim._note_what_is_missing

    async def release_first(claim, error):
        if claim._lane.id == "queued":
            await release(host, "queued")
        await note(claim, error)

    monkeypatch.setattr(claiming.Claim, "_note_what_is_missing", release_first)
    async with shop.host(restored) as host:
        await until_completed(host, "queued")


async def test_an_occurrence_that_may_have_run_is_skipped_and_the_next_one_runs(
    shop, store_url, copy_store, monkeypatch, caplog
):
    async with shop.host(store_url, adopt=False) as host:
        await schedule(host, "wages", "pay", "o://shop", every=timedelta(days=1))
    restored = copy_store(store_url)
    await hold_all(restored)
    assert "The schedule 'wages' skips its occurrence" in caplog.text
    async with shop.host(restored) as host:
        await schedule(host, "rent", "pay", "o://shop", every=timedelta(days=7))
        await until(lambda: shop.paid)
        await let_it_adopt(host, "new")
        assert shop.paid == ["rent:1", "new"]
        move_the_clock(monkeypatch, days=1)
        await until(lambda: "wages:1" in shop.paid)


async def test_a_hold_refuses_what_would_leave_lanes_running(shop, store_url):
    async with Host(store=store_url) as host:
        with pytest.raises(OlaneError, match=r"Host\(adopt=False\)"):
            await hold(host)
    with pytest.raises(OlaneError, match="Restore the backup first"):
        await hold_all(store_url)
    async with shop.host(store_url) as host:
        await host.lanes.submit("block", "o://shop", id="running")
        with pytest.raises(OwnershipError, match="already running lane running"):
            await hold_all(store_url)
    async with shop.host(store_url, adopt=False) as host:
        await host.lanes.submit("block", "o://shop", id="other")
        with pytest.raises(OwnershipError, match="already running lane other"):
            await hold(host)


async def test_the_commands_say_why_a_lane_is_held_and_how_to_go_on(shop, restored, monkeypatch):
    monkeypatch.setenv("OLANE_STORE", restored)
    assert olane("hold", "--store", restored).stdout == "Held 8 lanes.\n"
    assert "held since a restore" in olane("approve", "approval").stderr
    listed = olane("lanes").stdout
    assert listed.count("(blocked)") == 8
    assert listed.count("held since a restore") == 1
    shown = olane("show", "approval").stdout
    assert "held since a restore" in shown
    way = shlex.split(re.search(r"^ +olane (release .*)$", shown, re.MULTILINE)[1])
    assert olane(*way).stdout == "Released 1 lane.\n"
    assert len(json.loads(olane("lanes", "--held", "--json").stdout)) == 7
    async with shop.host(restored) as host:
        await until_completed(host, "approval")
    assert shop.paid == ["approval"]
