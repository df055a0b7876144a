"""Several real processes on one store."""

import asyncio
import os
import re
import shutil
import signal
import sqlite3
import subprocess
import sys
import threading
import time
from contextlib import suppress

import pytest
from victims import KILLED, die

from helpers import add, adding, until
from olane import Call, OwnershipError, tool
from olane.plugins.archive import verify
from olane.testing import ScriptedModel

PAY = [[("pay", {"cents": 500})], "Paid."]


def paying(site, then=lambda: None, **flags):
    @tool(**flags)
    def pay(cents: int, call: Call) -> str:
        site.note("paid", call.idempotency_key)
        then()
        return "paid"

    return [pay]


def block_until(site, word):
    while not site.noted(word):
        time.sleep(0.005)


async def pay_and_die(site, flags):
    async with site.host(PAY, paying(site, die, **flags)) as host:
        await host.lanes.run("Pay.", "o://shop", id="pay")


async def pay_slowly(site, **flags):
    async with site.host(PAY, paying(site, lambda: block_until(site, "go"), **flags)) as host:
        try:
            lane = await (
                host.lanes.resume("pay")
                if await host.store.info("pay")
                else host.lanes.run("Pay.", "o://shop", id="pay")
            )
            site.note("ended", lane.status)
        except OwnershipError as error:
            site.note("refused", error)


async def test_after_a_kill_a_side_effect_is_shown_as_unknown_and_not_repeated(site):
    assert await site.run(pay_and_die, {}) == KILLED
    async with site.host(PAY, paying(site)) as host:
        for _ in range(2):
            (wait,) = (lane := await host.lanes.resume("pay")).waiting_on
        assert (wait.kind, wait.method, wait.arguments) == ("outcome", "pay", '{"cents":500}')
        await lane.resolve(result="paid")
        assert (await lane.wait()).result == "Paid."
    assert len(site.noted("paid")) == 1


async def test_after_a_kill_an_idempotent_call_is_repeated_under_the_same_key(site):
    assert await site.run(pay_and_die, {"idempotent": True}) == KILLED
    async with site.host(PAY, paying(site, idempotent=True), adopt=True) as host:
        await until(lambda: host.lanes.stale_lanes)
        assert (await host.lanes.load("pay")).result == "Paid."
    first, second = site.noted("paid")
    assert first == second


async def test_of_two_processes_that_resume_a_lane_one_runs_it_even_if_it_is_frozen(site):
    async with site.host(PAY, paying(site)) as host:
        await host.lanes.create_lane("Pay.", "o://shop", id="pay")
    racers = [site.start(pay_slowly) for _ in range(2)]
    await until(lambda: site.noted("paid") and site.noted("refused"))
    await until(lambda: sum(racer.is_alive() for racer in racers) == 1)
    (owner,) = (racer for racer in racers if racer.is_alive())
    os.kill(owner.pid, signal.SIGSTOP)
    async with site.host(PAY, paying(site)) as host:
        assert await host.store.claimable(["o://shop"], 9) == []
        with pytest.raises(OwnershipError, match="another host"):
            await host.lanes.resume("pay")
    os.kill(owner.pid, signal.SIGCONT)
    site.note("go")
    assert [await site.ended(racer) for racer in racers] == [0, 0]
    assert (len(site.noted("paid")), site.noted("ended")) == (1, ["completed"])


async def test_an_owner_that_is_wrongly_taken_for_dead_starts_nothing_more(site):
    twice, go = [PAY[0], *PAY], threading.Event()
    async with (
        site.host(twice, paying(site, go.wait)) as one,
        site.host(twice, paying(site)) as two,
    ):
        try:
            lane = await one.lanes.submit("Pay.", "o://shop")
            await until(lambda: site.noted("paid"))
            shutil.rmtree(f"{site.path}-owners")
            assert (await two.lanes.resume(lane.id)).waiting_on[0].kind == "outcome"
        finally:
            go.set()
        with pytest.raises(OwnershipError):
            await lane.wait()
        await verify(two, lane.id)
    assert len(site.noted("paid")) == 1


async def test_a_lane_is_cancelled_from_another_process(site):
    owner = site.start(pay_slowly)
    await until(lambda: site.noted("paid"))
    async with site.host() as host:
        await (lane := await host.lanes.load("pay")).cancel()
        assert lane.status == "cancelled"
        assert "may have taken effect" in lane.state.calls["1.1"].result.error
    site.note("go")
    assert await site.ended(owner) == 0
    assert site.noted("ended") == ["cancelled"]


async def test_a_lane_whose_process_died_is_cancelled_without_its_tools(site):
    await site.run(pay_and_die, {})
    async with site.host() as host:
        await (await host.lanes.load("pay")).cancel()
        assert (await host.lanes.replay("pay")).status == "cancelled"


async def start_together(site):
    site.note("ready")
    await asyncio.to_thread(block_until, site, "go")
    async with site.host(PAY, paying(site)) as host:
        for number in range(5):
            lane = await host.lanes.run("Pay.", "o://shop", id=f"pay-{number}")
            site.note("ended", lane.cid, lane.result)


async def test_shared_store_that_create_the_file_and_start_the_same_ids_together_agree(site):
    racers = [site.start(start_together) for _ in range(4)]
    await until(lambda: len(site.noted("ready")) == 4)
    site.note("go")
    assert [await site.ended(racer) for racer in racers] == [0] * 4
    assert (len(site.noted("ended")), len(set(site.noted("ended")))) == (20, 5)
    assert len(site.noted("paid")) == 5
    assert site.noted("logged") == []
    assert site.path.stat().st_mode & 0o777 == 0o600
    assert list(site.folder.glob(".olane-*")) == []


def poisoned(site, where):
    """Options for a host that the lane of the scope `poison` kills, once `calm` ones run too."""

    @tool(read_only=True)
    async def work(call: Call) -> str:
        if call.lane.scope == "poison":
            await asyncio.sleep(0.1)
            die()
        await asyncio.sleep(0.3)
        return "ok"

    def deps(scope):
        if (where, scope) == ("deps", "poison"):
            die()

    return {"turns": [[("work", {})], "Done."], "tools": [work], "deps": deps}


async def serve_until_all_end(site, where, scopes, adopt):
    async with site.host(**poisoned(site, where), adopt=adopt) as host:
        if not await host.lanes.list():
            for scope in scopes:
                await host.lanes.submit("Work.", "o://shop", scope=scope)
        while left := [info.id for info in await host.lanes.list() if not info.status.ended]:
            for lane in () if adopt else left:  # as an engine's worker does
                with suppress(OwnershipError):
                    await host.lanes.take_over(lane)
            await asyncio.sleep(0.02)


@pytest.mark.outside
@pytest.mark.parametrize(("where", "adopt"), [("tool", True), ("deps", True), ("tool", False)])
async def test_a_lane_that_keeps_killing_its_host_is_failed_and_its_neighbours_are_not(
    site, where, adopt
):
    for _ in range(15):
        if await site.run(serve_until_all_end, where, ["calm", "calm", "poison"], adopt) == 0:
            break
    async with site.host() as host:
        poison, *calm = [await host.lanes.load(info.id) for info in await host.lanes.list()]
    assert (poison.status, poison.state.last_status.reason) == ("failed", "crashes")
    assert [lane.result for lane in calm] == ["Done.", "Done."]


async def count_past_a_stalled_reader(site):
    @tool(read_only=True)
    async def pause() -> None:
        await asyncio.to_thread(block_until, site, "go")

    turns = [*adding(2), [("pause", {})], *adding(20), "Counted."]
    async with site.host(turns, [add, pause]) as host:
        lane = await host.lanes.submit("Count.", "o://shop", id="count", max_cycles=99)
        stalled = lane.events()
        await anext(stalled)
        site.note("started")
        await lane.wait()
        await stalled.aclose()


async def test_a_reader_comes_back_through_another_host_and_gets_each_event_once(site):
    owner = site.start(count_past_a_stalled_reader)
    await until(lambda: site.noted("started"))
    async with site.host() as host:
        stream = (await host.lanes.load("count")).events()
        seen = [await anext(stream) for _ in range(3)]
        await stream.aclose()
    async with site.host() as host:
        async for event in (await host.lanes.load("count")).events(seen[-1].position):
            seen.append(event)
            if event.type == "attempt" and event.data.method == "pause":
                site.note("go")
        whole = [event async for event in (await host.lanes.replay("count")).events()]
    assert await site.ended(owner) == 0
    assert seen == whole
    assert [event.position for event in seen] == list(range(1, len(seen) + 1))
    assert seen[-1].data.status == "completed"


async def hold_the_lock(site):
    db = sqlite3.connect(site.path, isolation_level=None, timeout=60)
    db.execute("BEGIN IMMEDIATE")
    site.note("locked")
    block_until(site, "go")
    db.close()


async def test_the_loop_and_the_reads_go_on_while_another_process_holds_the_lock(site):
    """The lock is freed only by this loop, so a host that waited for it on the loop would hang."""
    async with site.host(PAY, paying(site), adopt=True) as host:
        before = await host.lanes.run("Pay.", "o://shop")
        holder = site.start(hold_the_lock)
        await until(lambda: site.noted("locked"))
        running = asyncio.create_task(host.lanes.run("Pay.", "o://shop"))
        async with site.host() as newcomer:
            for reader in [host, newcomer] * 10:
                assert (await reader.lanes.replay(before.id)).cid == before.cid
                await asyncio.sleep(0.01)
        assert (running.done(), len(site.noted("paid"))) == (False, 1)
        site.note("go")
        assert (await running).result == "Paid."
    assert await site.ended(holder) == 0


async def acknowledge_things(site):
    """Each note follows something that must be on the disk by then."""
    turns = [*adding(1), PAY[0], *PAY]
    async with site.host(turns, [add, *paying(site, requires_approval=True)]) as host:
        lane = await host.lanes.submit("Pay.", "o://shop")
        site.note("submitted")
        for _ in range(2):
            await lane.wait()
            site.note("waiting")
            await lane.approve()
            site.note("approved")
        await lane.wait()
        site.note("ended")
        await host.use("o://lane", "put", {"key": "a", "value": 1})
        site.note("put")

        async def store(call: Call) -> None:
            await asyncio.sleep(0.2)  # by now all is written, though not synced
            await call.lane.store()
            site.note("stored")

    async with site.host(tools=[tool(store, read_only=True)]) as host:
        await host.lanes.run("Store.", "o://shop", model=ScriptedModel([[("store", {})], "Done."]))


@pytest.mark.outside
@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_the_log_is_synced_before_each_side_effect_and_acknowledgement(site):
    code = (
        "import asyncio, pathlib, sys, test_shared_store, victims\n"
        "asyncio.run(test_shared_store.acknowledge_things(victims.Site(pathlib.Path(sys.argv[1]))))"
    )
    trace = site.folder / "trace"
    watch = ["strace", "-f", "-y", "-z", "-e", "trace=write,pwrite64,fsync,fdatasync", "-o", trace]
    subprocess.run(
        [*watch, sys.executable, "-c", code, site.folder / "traced"],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        check=True,
    )
    last, notes = None, []
    for call, path, text in re.findall(r'(\w+)\(\d+<(.*?)>(?:, "([a-z]*))?', trace.read_text()):
        if path.endswith("-wal"):
            last = call
        elif path.endswith("ledger"):
            assert last in ("fsync", "fdatasync"), text
            notes.append(text)
    assert notes == ["submitted", *["waiting", "approved", "paid"] * 2, "ended", "put", "stored"]
