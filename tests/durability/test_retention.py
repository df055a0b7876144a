"""Deleting and pruning."""

import asyncio
import hashlib
import random
import sqlite3
import time
from contextlib import closing
from datetime import timedelta

import pytest

from helpers import Gate, add, adding, until
from olane import Call, LaneStatus, OlaneError, OwnershipError, tool
from olane.kit import Batch, LaneInfo
from olane.plugins.archive import verify
from olane.plugins.rerun import rerun
from olane.plugins.retention import delete, prune
from olane.testing import ScriptedModel

DONE = ScriptedModel(["Done."] * 9)
MONTH = timedelta(days=30)


async def read_files(site):
    """Through another process, since closing a file drops this process's locks on it."""
    files = [path for path in site.folder.rglob("*") if path.is_file() and path.name != "ledger"]
    reader = await asyncio.create_subprocess_exec("cat", *files, stdout=asyncio.subprocess.PIPE)
    return (await reader.communicate())[0]


async def ids(host):
    return {info.id for info in await host.lanes.list(limit=None)}


@tool(idempotent=True)
async def delegate(call: Call) -> str:
    first = await call.spawn("Begin.", model=DONE)
    return (await call.spawn("Carry on.", model=DONE, previous=first)).id


@pytest.fixture
def long_ago(monkeypatch):
    real = time.time_ns
    monkeypatch.setattr(time, "time_ns", lambda: real() - 40 * 86_400 * 10**9)
    return lambda: monkeypatch.setattr(time, "time_ns", real)


async def test_a_long_lane_is_small_and_its_delete_frees_the_disk_and_leaves_no_text(site):
    chance = random.Random(0)

    @tool(read_only=True)
    async def read(number: int) -> str:
        return "SECRET" + chance.randbytes(497).hex()

    turns = [*([("read", {"number": number})] for number in range(200)), "SECRET answer"]
    context = "SECRET" + chance.randbytes(50_000).hex()
    async with site.host(turns, [read]) as host:
        await host.lanes.run("Stay.", "o://shop", id="before", model=DONE)
        lane = await host.lanes.run("SECRET", "o://shop", context=context, max_cycles=401)
        await host.lanes.run("Stay.", "o://shop", id="after", model=DONE)
    assert 300_000 < len(await read_files(site)) < 1_000_000
    async with site.host() as host, site.host() as bystander:
        await bystander.lanes.list()
        assert b"SECRET" in await read_files(site)
        assert await delete(host, lane.cid) == [lane.id]
        left = await read_files(site)
        assert b"SECRET" not in left
        assert len(left) < 100_000
        for kept in ("before", "after"):
            await verify(bystander, kept)


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.outside) for n in (1, 2))])
async def test_no_copy_is_left_in_pages_that_interleaved_lanes_shared(site, seed):
    """SQLite's secure_delete alone leaves some."""
    chance, lengths = random.Random(seed), {}
    async with site.host() as host:
        for _ in range(2000):
            lane = f"l{chance.randrange(30):02}"
            data = f"<secret{lane}>".encode() * chance.choice([3, 8, 20, 50, 120, 300])
            position = lengths[lane] = lengths.get(lane, -1) + 1
            times = {"created": 1, "updated": 1}
            info = LaneInfo(
                id=lane, node="n", intent="", status=LaneStatus.FAILED, cid=lane, **times
            )
            block = hashlib.sha256(data).digest(), data
            await host.store.append(Batch(lane, position, [block], {}, None if position else info))
        for lane in lengths:
            await host.store.release(lane)
        for lane in chance.sample(list(lengths), 20):
            await host.lanes.erase([lane])
            assert f"<secret{lane}>".encode() not in await read_files(site)


async def test_answers_scopes_and_instructions_go_too(site):
    @tool(read_only=True)
    async def ask(call: Call) -> str:
        return await call.ask("SECRET question")

    async with site.host([[("ask", {})], "Done."], [ask]) as host:
        options = {"id": "SECRET-id", "scope": "SECRET", "extra_instructions": "SECRET"}
        lane = await host.lanes.run("Ask.", "o://shop", **options)
        await lane.answer("SECRET answer")
        await lane.wait()
        assert await prune(host, timedelta(0)) == [lane.id]
        assert b"SECRET" not in await read_files(site)


async def test_lanes_go_on_while_a_delete_waits_for_an_outside_reader(site):
    async with site.host(tools=[]) as host:
        lane = await host.lanes.run("SECRET", "o://shop")
        with closing(sqlite3.connect(site.path, isolation_level=None)) as reader:
            reader.execute("BEGIN")
            reader.execute("SELECT count(*) FROM batches").fetchall()
            deleting = asyncio.create_task(delete(host, lane.id))
            for _ in range(5):
                await host.lanes.run("Go on.", "o://shop")
            assert not deleting.done()
        await deleting
        assert b"SECRET" not in await read_files(site)


async def test_delete_takes_sub_lanes_and_refuses_to_take_one_alone(host, play):
    lane = await play([[("delegate", {})], "Done."], [delegate])
    everything = await ids(host)
    assert len(everything) == 3
    for child in lane.state.children:
        with pytest.raises(OlaneError, match=f"is a part of {lane.id}"):
            await delete(host, child, cascade=True)
    assert set(await delete(host, lane.id)) == everything
    assert (await host.store.usage())["bytes"] == 0
    with pytest.raises(OlaneError, match="No lane"):
        await host.lanes.load(lane.id)


async def test_a_lane_that_another_continues_needs_cascade(host, play):
    first = await play(["One.", "Two.", "Three."])
    second = await first.follow_up("And?")
    third = await second.follow_up("And?")
    with pytest.raises(OlaneError, match=f"{third.id} continues {second.id}.*--cascade"):
        await delete(host, second.id)
    assert await delete(host, second.id, cascade=True) == [second.id, third.id]
    assert (await verify(host, first.id)).lanes == (first.id,)


async def test_a_rerun_holds_copies_of_the_calls_and_so_goes_with_its_lane(host, play):
    lane = await play([*adding(1), "Done."], [add])
    again = await rerun(host, lane.id)
    assert await delete(host, lane.id) == [lane.id, again.lane.id]


@pytest.mark.parametrize("gated", [False, True])
async def test_a_live_lane_is_not_deleted_or_pruned(host, play, gated):
    gate = Gate(requires_approval=gated)
    running = asyncio.create_task(play([[("block", {})]], [gate.tool], id="live"))
    await until(lambda: running.done() or gate.calls)
    with pytest.raises(OlaneError, match="Cancel it first"):
        await delete(host, "live")
    assert await prune(host, timedelta(0)) == []
    await (await host.lanes.load("live")).cancel()
    await running
    assert await delete(host, "live") == ["live"]


async def test_a_lane_that_a_host_is_about_to_start_is_not_deleted(site):
    async with site.host(tools=[]) as host, site.host() as other:
        lane = await host.lanes.create_lane("Later.", "o://shop")
        with pytest.raises(OwnershipError):
            await delete(other, lane.id)
        assert (await lane.execute()).result == "Done."


async def test_an_id_can_be_used_again_after_a_delete(host, play):
    old = await play(["Old."], id="job")
    await delete(host, "job")
    new = await play(["New."], id="job")
    assert (old.result, new.result, (await host.lanes.load("job")).result) == (
        "Old.",
        "New.",
        "New.",
    )


async def test_prune_keeps_what_is_recent_marked_or_needed(host, play, long_ago):
    stale = await play([[("delegate", {})], "Done."], [delegate])
    followed = await play([[("delegate", {})], "One.", "Two."], [delegate])
    marked = await play(["Done."], rerun_on_start=True)
    its_rerun = (await rerun(host, marked.id)).lane
    long_ago()
    recent = await followed.follow_up("And?")
    before, old = await ids(host), {stale.id, *stale.state.children, its_rerun.id}
    assert set(await prune(host, MONTH, dry_run=True)) == old
    assert await ids(host) == before
    assert set(await prune(host, MONTH)) == old
    assert await ids(host) == before - old
    assert len((await verify(host, recent.id)).lanes) == 4


async def test_prune_refuses_a_negative_age(host):
    with pytest.raises(OlaneError, match="negative"):
        await prune(host, -MONTH)


async def test_a_delete_that_was_cut_off_is_finished_by_repeating_it(site):
    async with site.host(tools=[]) as host:
        await host.lanes.run("SECRET", "o://shop", id="one")
        await host.lanes.erase(["one"], purge=False)
        assert b"SECRET" in await read_files(site)
        with pytest.raises(OlaneError, match="No lane 'one'"):
            await delete(host, "one")
        assert b"SECRET" not in await read_files(site)


@pytest.mark.parametrize("age", [30, "30d", None])
async def test_prune_asks_for_a_timedelta(host, age):
    with pytest.raises(OlaneError, match=r"such as timedelta\(days=30\)"):
        await prune(host, age)
