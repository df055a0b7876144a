"""A store that is damaged, full, or not ours."""

import asyncio
import resource
import signal
import sqlite3
from contextlib import closing

import pytest
from msgspec import msgpack

import olane._engine.rules
from helpers import Gate, add, adding, until
from olane import ErrorCode, Host, LaneNode, OlaneError, StoreError, tool
from olane.kit import cid_text
from olane.plugins.archive import export_lane, verify
from olane.testing import ScriptedModel


def sql(site, statement, *values):
    with closing(sqlite3.connect(site.path)) as db, db:
        return db.execute(statement, values).fetchall()


def rewrite_first_lane(site, change):
    """`change` takes the list of its CIDs and blocks, and gives what is stored in their place."""
    blocks = change(blocks_of_first_lane(site))
    sql(site, "DELETE FROM batches WHERE lane = 1")
    sql(site, "INSERT INTO batches VALUES (1, ?, ?)", len(blocks), msgpack.encode(blocks))
    return blocks


def blocks_of_first_lane(site):
    rows = sql(site, "SELECT blocks FROM batches WHERE lane = 1 ORDER BY length")
    return [block for (packed,) in rows for block in msgpack.decode(packed)]


async def two_lanes(site):
    """The first waits for an approval, and the second is complete."""
    gated = tool(lambda: None, name="gated", requires_approval=True)
    async with site.host([*adding(2), [("gated", {})]], [add, gated]) as host:
        await host.lanes.run("A marked intent.", "o://shop", id="first", scope="mine")
    async with site.host(tools=[]) as host:
        await host.lanes.run("Another.", "o://shop", id="second")


async def assert_refused(site, cause):
    async with site.host() as host:
        refusals = []  # kept, with their tracebacks
        for read in (
            host.lanes.load("first"),
            host.lanes.replay("first"),
            host.lanes.resume("first"),
            verify(host, "first"),
            export_lane(host, "first", site.folder / "first.car"),
        ):
            with pytest.raises(StoreError, match=cause) as refused:
                await read
            refusals.append(refused)
        await verify(host, "second")
        await host.store.put("null", "later", "1")
        assert await host.store.get("null", "later") == "1"  # no read is stuck in the past
    assert not (site.folder / "first.car").exists()


async def test_a_byte_flipped_in_the_file_names_its_block(site):
    await two_lanes(site)
    cid, block = blocks_of_first_lane(site)[0]
    whole = site.path.read_bytes()
    site.path.write_bytes(whole.replace(block, block.replace(b"marked", b"masked")))
    await assert_refused(site, rf"Block 1 \({cid_text(cid)}\) of lane first is damaged")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda blocks: blocks[:4] + blocks[5:], "Block 5 .* does not follow"),
        (lambda blocks: blocks[:9], "stops short"),
        (lambda blocks: [*blocks[:2], (b"\0", blocks[2][1]), *blocks[3:]], "Block 3 .* its CID"),
        ("DELETE FROM batches WHERE lane = 1", "stops short|no blocks"),
        ("DELETE FROM batches WHERE rowid = 2", "does not follow"),
        ("UPDATE batches SET blocks = x'c1' WHERE rowid = 2", "first is damaged.*cannot be read"),
        ("UPDATE batches SET blocks = 'text' WHERE rowid = 2", "first is damaged.*cannot be read"),
        ("UPDATE shared SET data = x'a0' WHERE rowid = 1", "missing or altered"),
        ("UPDATE lanes SET scope = 'null'", "another scope"),
        ("UPDATE lanes SET status = 'wailing' WHERE id = 'first'", "wailing"),
    ],
)
async def test_damage_is_named_and_other_lanes_are_unharmed(site, damage, cause):
    await two_lanes(site)
    (rewrite_first_lane if callable(damage) else sql)(site, damage)
    await assert_refused(site, cause)


async def test_a_damaged_lane_does_not_keep_a_host_from_taking_up_others(site):
    await two_lanes(site)
    rewrite_first_lane(site, lambda blocks: [(blocks[0][0], b"\0"), *blocks[1:]])
    sql(site, "UPDATE lanes SET signalled = 1")
    async with site.host(tools=[]) as host:
        await host.lanes.submit("Left behind.", "o://shop", id="third")
    async with site.host(tools=[], adopt=True, max_lanes=1) as host:
        await until(lambda: host.lanes.stale_lanes)
        assert (await host.lanes.load("third")).result == "Done."


@pytest.mark.parametrize(
    ("statements", "cause"),
    [
        (["PRAGMA user_version = 3"], "store format 3.*Upgrade Olane"),
        (["PRAGMA journal_mode = DELETE", "PRAGMA application_id = 0"], "another program's"),
        ([], "not a database"),
    ],
)
async def test_a_file_that_is_newer_or_not_ours_is_left_alone(site, statements, cause):
    await two_lanes(site)
    for statement in statements:
        sql(site, statement)
    if not statements:
        site.path.write_text("Dear diary,\n" * 100)
    before = site.path.read_bytes()
    with pytest.raises(StoreError, match=cause):
        async with site.host():
            pass
    assert site.path.read_bytes() == before


async def test_a_journal_of_a_newer_version_is_refused_by_name(site, monkeypatch):
    monkeypatch.setattr(olane._engine.rules, "JOURNAL_VERSION", 3)
    async with site.host(tools=[]) as host:
        lane = await host.lanes.run("From the future.", "o://shop")
        with pytest.raises(StoreError, match=r"version 3.*Upgrade") as refused:
            await host.lanes.replay(lane.id)
    assert refused.value.code is ErrorCode.NOT_IMPLEMENTED


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("sqlite:///{0}/none/lanes.db", "no folder"),
        ("sqlite:///{0}", "unable to open"),
        ("sqlite:///:memory:", "write memory:"),
    ],
)
async def test_a_path_that_cannot_be_a_store_is_explained(tmp_path, url, cause):
    with pytest.raises(StoreError, match=cause):
        async with Host(store=url.format(tmp_path)):
            pass


async def test_a_path_may_hold_any_character(tmp_path):
    url = f"sqlite:///{tmp_path}/a b?mode=ro#é%20.db"
    async with Host(store=url) as one, Host(store=url) as two:
        await one.start(LaneNode("o://shop"))
        lane = await one.lanes.create_lane("Stay.", "o://shop", model=ScriptedModel([]))
        assert not await two.store.claim(lane.id)
    assert (tmp_path / "a b?mode=ro#é%20.db").is_file()


async def fill_the_disk(site, room):
    """Files may grow by only `room` bytes until the lane has stopped."""
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    unlimited = resource.getrlimit(resource.RLIMIT_FSIZE)

    @tool
    async def pay(number: int) -> str:
        site.note("paid", number)
        return "receipt " * 250

    turns = [*([("pay", {"number": number})] for number in range(8)), "Paid."]
    async with site.host(turns, [pay]) as host, site.host(turns, [pay]) as other:
        lane = await host.lanes.submit("Pay.", "o://shop", id="pay")
        log = site.path.with_name("lanes.db-wal")
        resource.setrlimit(resource.RLIMIT_FSIZE, (log.stat().st_size + room, unlimited[1]))
        with pytest.raises(StoreError, match=r"lanes\.db failed"):
            await lane.wait()
        stored = await other.lanes.replay("pay")
        assert len(site.noted("paid")) == sum(call.starts for call in stored.state.calls.values())
        assert (lane.cid, lane.status) == (stored.cid, stored.status)
        resource.setrlimit(resource.RLIMIT_FSIZE, unlimited)

        async with asyncio.timeout(60):
            lane = await (await other.lanes.load("pay")).wait()
        assert lane.result == "Paid."
        await verify(other, "pay")


@pytest.mark.parametrize(
    "room",
    [30_000, *(pytest.param(n, marks=pytest.mark.outside) for n in range(0, 60_000, 7_000))],
)
async def test_on_a_full_disk_no_call_starts_unrecorded_and_the_lane_goes_on_later(site, room):
    assert await site.run(fill_the_disk, room) == 0
    assert site.noted("paid") == list("01234567")


@pytest.mark.parametrize("resumed_elsewhere", [False, True])
async def test_a_host_that_outlives_the_loss_of_unsynced_records_goes_on_from_what_was_kept(
    site, resumed_elsewhere
):
    """As when a database server crashes."""
    turns, gate = [*adding(3), [("block", {})], "Done."], Gate(read_only=True)
    async with site.host(turns, [add, gate.tool]) as host:
        lane = await host.lanes.submit("Count.", "o://shop")
        await gate.entered.wait()
        await host.stop(shop := host.nodes["o://shop"])
        cid, _ = rewrite_first_lane(site, lambda blocks: blocks[:3])[-1]
        sql(site, "UPDATE lanes SET cid = ?, status = 'running'", cid_text(cid))
        gate.opened.set()
        if resumed_elsewhere:
            async with site.host(turns, [add, gate.tool]) as other:
                await other.lanes.resume(lane.id)
        await host.start(shop)
        assert (await lane.wait()).result == "Done."
        assert (await verify(host, lane.id)).cid == lane.cid


async def test_an_old_handle_does_not_turn_into_a_new_lane_of_the_same_id(site):
    await two_lanes(site)
    async with site.host() as host, site.host(tools=[]) as other:
        old = await host.lanes.load("first")
        await other.lanes.erase(["first"])
        await other.lanes.run("Another tenant's.", "o://shop", id="first", scope="theirs")
        with pytest.raises(OlaneError, match="was deleted"):
            await old.wait()
        assert (await host.lanes.load("first")).scope == "theirs"
