"""Following lanes that other hosts run, and what a poll has to read."""

import asyncio
import sqlite3
from collections import Counter

import pytest

from helpers import Gate, until
from olane import LaneNode, LaneStatus, OlaneError, StoreError
from olane.kit import Batch, LaneInfo
from olane.plugins.stores.sqlite.store import SqliteStore


def counting(store):
    calls = Counter()

    def wrap(name, method):
        def counted(*arguments):
            calls[name] += 1
            return method(*arguments)

        return counted

    for name in ("info", "read", "claim", "signals", "progress"):
        setattr(store, name, wrap(name, getattr(store, name)))
    return calls


async def polls(calls, count):
    last = calls["progress"] + count
    await until(lambda: calls["progress"] >= last)


async def all_events(lane):
    return [event.position async for event in lane.events() if event.position]


async def test_the_readers_of_quiet_lanes_share_one_poll_and_then_get_every_event(site):
    gate = Gate()
    async with site.host([[("block", {})], "Done."], [gate.tool]) as runner, site.host() as reader:
        running = [await runner.lanes.submit("Wait.", "o://shop") for _ in range(20)]
        await until(lambda: gate.calls == 20)
        calls = counting(reader.store)
        lanes = [await reader.lanes.load(lane.id) for lane in running]
        streams = asyncio.gather(*map(all_events, lanes * 2))
        await polls(calls, 4)
        calls.clear()
        await polls(calls, 3)
        assert set(calls) == {"progress"}
        gate.opened.set()
        assert await streams == [list(range(1, lane.position + 1)) for lane in running * 2]
        assert {lane.result for lane in lanes} == {"Done."}


@pytest.fixture
async def queued(site):
    """A reader that lacks the node, and has gone quiet over a lane that nobody runs."""
    async with site.host(tools=[]) as other:
        await other.lanes.enqueue("Later.", "o://shop", id="queued")
    async with site.host() as reader:
        calls = counting(reader.store)
        waiting = asyncio.create_task((await reader.lanes.load("queued")).wait())
        await polls(calls, 3)
        yield reader, waiting


async def test_a_reader_runs_the_lane_once_its_host_has_the_node(queued):
    reader, waiting = queued
    await reader.start(LaneNode("o://shop"))
    assert (await waiting).result == "Done."


async def test_a_reader_learns_that_its_lane_was_deleted(site, queued):
    async with site.host() as other:
        await other.lanes.erase(["queued"])
    with pytest.raises(OlaneError, match="was deleted"):
        await queued[1]


async def test_a_reader_learns_that_its_host_closed(queued):
    reader, waiting = queued
    await reader.__aexit__()
    with pytest.raises(OlaneError, match="closed"):
        await waiting


async def test_a_reader_gets_the_store_s_error(queued):
    reader, waiting = queued

    async def fail(*_):
        raise StoreError("The disk is gone.")

    reader.store.progress = reader.store.info = fail
    with pytest.raises(StoreError, match="The disk is gone"):
        await waiting


async def test_a_poll_takes_no_more_of_sqlite_s_steps_with_a_longer_queue(site, monkeypatch):
    connect = sqlite3.connect
    steps = Counter()

    def connect_and_count(*arguments, **options):
        db = connect(*arguments, **options)
        db.set_progress_handler(lambda: steps.update(["step"]), 10)
        return db

    def lane_of(number):
        name = f"lane{number}"
        status = LaneStatus.WAITING if number % 2 else LaneStatus.PENDING
        times = {"created": 1, "updated": 1, "due": number}
        info = LaneInfo(id=name, node="o://shop", intent="", status=status, cid=name, **times)
        return Batch(name, 0, [(b"cid", b"data")], {}, info)

    monkeypatch.setattr(sqlite3, "connect", connect_and_count)
    store = SqliteStore(site.path)
    await store.open()
    found = []
    for numbers in (range(100), range(100, 2000)):
        await store.restore([lane_of(number) for number in numbers])
        await store.claimable(["o://shop"], 10)
        steps.clear()
        assert await store.claimable(["o://shop"], 10) == [f"lane{n}" for n in range(10)]
        found.append(steps["step"])
    await store.close()
    assert found[1] <= found[0] + 1
