"""What a delete leaves in SQLite's files, and what it needs of the disk."""

import asyncio
import hashlib
import os
import random
import re
import shutil
import sqlite3
from contextlib import closing, suppress
from datetime import timedelta
from types import SimpleNamespace

import pytest
from test_retention import read_files
from upgrade_stores import FIXTURES, OldStore

from olane import LaneStatus
from olane.kit import Batch, LaneInfo
from olane.plugins.retention import prune
from olane.plugins.stores.sqlite import _descriptors, _pages, _schema, _scrubbing
from olane.records import Signal

SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.outside) for seed in range(1, 9))]


class Workload:
    """Random writes to every table and index. Each lane's text is its id, over and over."""

    def __init__(self, seed):
        self.chance = random.Random(seed)
        self.journals = {}
        self._infos = {}

    def text(self, lane, *lengths):
        return lane * self.chance.choice(lengths)

    def start(self, store):
        lane = f"<{self.chance.getrandbits(32):08x}>"
        self.journals[lane] = []
        self._infos[lane] = {"intent": self.text(lane, 1, 5, 20), "scope": self.text(lane, 1, 30)}
        return self.append(store, lane)

    async def append(self, store, lane):
        data = self.text(lane, 3, 8, 20, 50, 120, 300, 900).encode()
        block = hashlib.sha256(data).digest(), data
        info = LaneInfo(
            id=lane,
            node="o://shop",
            status=LaneStatus.FAILED,
            cid=f"bafy{lane}{self.chance.random()}",
            created=1,
            updated=1,
            blocked=self.text(lane, 0, 0, 2, 40) or None,
            **self._infos[lane],
        )
        shared = dict([block]) if self.chance.random() < 0.1 else {}
        position = len(self.journals[lane])
        self.journals[lane].append(block)
        await store.append(Batch(lane, position, [block], shared, info))

    async def change(self, store, lane):
        kind = self.chance.random()
        if kind < 0.7:
            await self.append(store, lane)
        elif kind < 0.85:
            await store.signal(lane, Signal(f"{lane}{kind}", self.text(lane, 1, 60)))
        else:
            await store.put(lane, self.text(lane, 1, 2, 9), self.text(lane, 1, 60, 400))

    async def run(self, store, lanes, rounds):
        for _ in range(rounds):
            chosen = self.chance.sample(lanes, min(len(lanes), 25))
            await asyncio.gather(*(self.change(store, lane) for lane in chosen))

    async def fill(self, store, count, rounds):
        before = len(self.journals)
        await asyncio.gather(*(self.start(store) for _ in range(count)))
        lanes = list(self.journals)[before:]
        await self.run(store, lanes, rounds)
        return lanes

    async def delete(self, store, lanes):
        for lane in lanes:
            await store.release(lane)
            del self.journals[lane]
            await asyncio.gather(
                *(store.put(lane, key, None) for key in await store.keys(lane, ""))
            )
        await store.delete(lanes)

    async def deleted_text_in(self, site):
        found = set(re.findall(rb"<[0-9a-f]{8}>", await read_files(site)))
        return {text.decode() for text in found} & self._infos.keys() - self.journals.keys()

    async def check_the_rest(self, site):
        async with site.host() as host:
            for lane, blocks in self.journals.items():
                assert [tuple(block) for block in await host.store.read(lane)] == blocks
        with closing(sqlite3.connect(site.path)) as db:
            assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


@pytest.fixture(params=["new", "format 1", "format 1, with no room to rewrite it"])
def file(request, site, monkeypatch):
    if request.param != "new":
        shutil.copy(FIXTURES / "upgrade-1.sqlite", site.path)
    if "no room" in request.param:
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2**20))
    return request.param


@pytest.mark.parametrize("seed", SEEDS)
async def test_no_text_is_left_though_another_host_writes_throughout(site, file, seed, monkeypatch):
    monkeypatch.setattr(_scrubbing, "_PAGES_A_LOOK", 128)
    monkeypatch.setattr(_scrubbing, "_PAGES_A_ROUND", 40)  # so that a small file takes many
    workload = Workload(seed)
    async with site.host() as host, site.host() as other:
        theirs = await workload.fill(other.store, 30, 5)
        mine = await workload.fill(host.store, 240, 60)
        for portion in range(3):
            await workload.delete(host.store, mine[portion::4])
            purging = asyncio.create_task(host.store.purge())
            while not purging.done():
                await workload.run(other.store, theirs, 1)
                await asyncio.sleep(0.01)
            await purging
            assert await workload.deleted_text_in(site) == set()
            await workload.run(host.store, mine[3::4], 10)
            assert await workload.deleted_text_in(site) == set()
    await workload.check_the_rest(site)


async def test_that_workload_does_leave_text_which_only_clearing_the_pages_removes(
    site, monkeypatch
):
    workload = Workload(0)
    async with site.host() as host:
        lanes = await workload.fill(host.store, 240, 60)
        await workload.delete(host.store, lanes[::2])
        with monkeypatch.context() as patch:
            patch.setattr(_pages.Pages, "clear", lambda *_: None)
            await host.store.purge()
        assert await workload.deleted_text_in(site)
        await host.store.purge()
        assert await workload.deleted_text_in(site) == set()


def just_before(monkeypatch, method, action):
    real = getattr(_pages.Pages, method)

    def late(*arguments):
        action()
        return real(*arguments)

    monkeypatch.setattr(_pages.Pages, method, late)


async def test_text_is_cleared_from_pages_that_move_during_a_purge(site, monkeypatch):
    monkeypatch.setattr(_scrubbing, "_PAGES_A_LOOK", 10**5)  # all are looked at before a round
    workload = Workload(0)
    async with site.host() as host:
        with closing(_schema.connect(site.path)) as writer:
            writer.execute("CREATE TABLE filler AS SELECT zeroblob(3000000)")
            await workload.delete(host.store, (await workload.fill(host.store, 240, 40))[::2])
            moving = "DROP TABLE IF EXISTS filler; PRAGMA incremental_vacuum"
            just_before(monkeypatch, "with_scraps", lambda: writer.executescript(moving))
            await host.store.purge()
            assert await workload.deleted_text_in(site) == set()


async def test_a_writer_does_not_bring_text_back_from_its_cache(site, monkeypatch):
    workload = Workload(0)
    writing = """BEGIN; UPDATE lanes SET created = 0, scope = upper(scope);
        UPDATE signals SET value = upper(value); UPDATE named_values SET key = upper(key); COMMIT"""
    monkeypatch.setattr(_scrubbing, "_PAGES_A_ROUND", 10**6)
    async with site.host() as host:
        await workload.delete(host.store, (await workload.fill(host.store, 240, 40))[::2])
        with closing(_schema.connect(site.path)) as writer:
            writer.execute("PRAGMA cache_size = 100000")
            just_before(monkeypatch, "clear", lambda: writer.executescript("PRAGMA quick_check"))
            just_before(monkeypatch, "sync", lambda: writer.executescript(writing))
            await host.store.purge()
            assert await workload.deleted_text_in(site) == set()


async def test_a_delete_that_was_cut_short_is_finished_by_the_next_prune(site):
    workload = Workload(0)
    async with site.host() as host:
        await workload.delete(host.store, await workload.fill(host.store, 5, 3))
    assert await workload.deleted_text_in(site)
    async with site.host() as host:
        assert await prune(host, timedelta(days=1)) == []
    assert await workload.deleted_text_in(site) == set()


async def test_a_file_of_format_1_is_whole_after_a_purge_and_then_gives_space_back(site):
    shutil.copy(FIXTURES / "upgrade-1.sqlite", site.path)
    workload = Workload(0)
    async with site.host() as host:
        await host.store.purge()
    await OldStore(site.url, "sqlite").check_whole()
    before = site.path.stat().st_size
    async with site.host() as host:
        await workload.delete(host.store, await workload.fill(host.store, 20, 20))
        await host.store.purge()
    assert site.path.stat().st_size < 1.1 * before


def size_of(site):
    return sum(path.stat().st_size for path in site.folder.glob("lanes.db*"))


async def test_pruning_needs_little_room_and_gives_the_space_back(site):
    def lane_of(number, size):
        name = f"lane{number}"
        status = LaneStatus.COMPLETED if number % 2 else LaneStatus.WAITING
        info = LaneInfo(id=name, node="n", intent="", status=status, cid=name, created=1, updated=1)
        return Batch(name, 0, [(bytes(36), bytes(30_000))] * (size // 30_000), {}, info)

    async with site.host() as host:
        await host.store.restore([lane_of(1, 12_000_000)])
        await host.store.restore([lane_of(number, 120_000) for number in range(2, 202)])
    before = largest = size_of(site)
    async with site.host() as host:
        pruning = asyncio.create_task(prune(host, timedelta(0)))
        while not pruning.done():
            largest = max(largest, size_of(site))
            await asyncio.sleep(0.002)
        assert len(await pruning) == 101
        assert size_of(site) < 13_000_000 < 36_000_000 < before
    assert largest - before < 5_000_000


async def test_a_purge_keeps_this_process_s_lock_on_the_file(site):
    """Or another process would take itself for the last, and remove the log under this one."""
    async with site.host(tools=[]) as host:
        await host.store.purge()
        await host.lanes.run("Before.", "o://shop")
        assert await site.run(open_and_close) == 0
        assert site.path.with_name("lanes.db-wal").exists()


async def test_a_host_that_purged_and_closed_leaves_another_host_its_lock(site):
    async with site.host(tools=[]) as host:
        await host.lanes.run("Before.", "o://shop")
        async with site.host() as cleaner:
            await cleaner.store.purge()
        assert await site.run(open_and_close) == 0
        assert site.path.with_name("lanes.db-wal").exists()


def descriptors_of(path):
    found = []
    for descriptor in range(1024):
        with suppress(OSError):
            if os.path.samestat(os.fstat(descriptor), path.stat()):
                found.append(descriptor)
    return found


async def purge_and_fork(site):
    async with site.host() as host:
        await host.store.purge()
        assert descriptors_of(site.path)
        if not (child := os.fork()):
            os._exit(len(descriptors_of(site.path)))
        assert await asyncio.to_thread(os.waitpid, child, 0) == (child, 0)
        await host.store.purge()
    assert descriptors_of(site.path) == []


@pytest.mark.skipif(not hasattr(os, "fork"), reason="This system does not fork.")
async def test_no_descriptor_of_the_file_outlives_the_last_host_or_reaches_a_child(site):
    assert await site.run(purge_and_fork) == 0


@pytest.mark.parametrize("purges_again", [True, False])
async def test_a_file_that_took_the_descriptor_s_number_is_neither_written_nor_closed(
    site, tmp_path_factory, purges_again
):
    workload = Workload(0)
    theirs = tmp_path_factory.mktemp("application") / "app.db"
    async with site.host() as host:
        await host.store.purge()
        await workload.delete(host.store, (await workload.fill(host.store, 240, 40))[::2])
        shutil.copy(FIXTURES / "upgrade-1.sqlite", theirs)
        number = _descriptors.descriptor_of(site.path)
        with theirs.open("r+b") as opened:
            os.dup2(opened.fileno(), number)
        if purges_again:
            await host.store.purge()
            assert await workload.deleted_text_in(site) == set()
    assert descriptors_of(theirs) == [number]
    os.close(number)
    assert theirs.read_bytes() == (FIXTURES / "upgrade-1.sqlite").read_bytes()


async def open_and_close(site):
    async with site.host():
        pass


async def write_and_purge(site, seed):
    """It notes which lanes are stored, and which were purged, as each is acknowledged."""
    _scrubbing._PAGES_A_LOOK = 128
    _scrubbing._PAGES_A_ROUND = 40
    workload = Workload(seed)
    async with site.host() as host:
        while True:
            lanes = await workload.fill(host.store, 40, 10)
            for lane in lanes[::4]:
                site.note("kept", lane, len(workload.journals[lane]))
            doomed = [lane for lane in lanes if lane not in lanes[::4]]
            await workload.delete(host.store, doomed)
            site.note("deleted", *doomed)
            await host.store.purge()
            site.note("purged", *doomed)


@pytest.mark.outside
async def test_processes_that_write_purge_and_are_killed_lose_nothing_and_leave_no_text(site):
    async def text_left_of(kind):
        noted = {lane.encode() for line in site.noted(kind) for lane in line.split()}
        assert noted
        return noted & set(re.findall(rb"<[0-9a-f]{8}>", await read_files(site)))

    chance = random.Random(0)
    processes = [site.start(write_and_purge, seed) for seed in range(3)]
    for seed in range(3, 43):
        await asyncio.sleep(chance.uniform(0.2, 0.8))
        site.kill(processes.pop(chance.randrange(3)))
        processes.append(site.start(write_and_purge, seed))
    for process in processes:
        site.kill(process)
    assert site.noted("raised") == []
    assert await text_left_of("purged") == set()
    async with site.host() as host:
        await host.store.purge()
        assert await text_left_of("deleted") == set()
        for lane, length in map(str.split, site.noted("kept")):
            blocks = await host.store.read(lane)
            assert len(blocks) == int(length)
            assert all(hashlib.sha256(data).digest() == cid for cid, data in blocks)
    with closing(sqlite3.connect(site.path)) as db:
        assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
