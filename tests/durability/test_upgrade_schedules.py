"""The schedules that Olane 0.1.0 stored go on, and repeat no occurrence."""

import asyncio
import shutil
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from olane import Host, LaneNode, StoreError
from olane._values import world
from olane.plugins.schedules import schedule, schedules
from olane.testing import ScriptedModel

NINE = datetime(2024, 1, 1, 9, tzinfo=UTC)
DAY = timedelta(days=1)
NAMES = ["ahead", "plain", "pruned", "scoped", "unnoted", "unstarted"]


@pytest.fixture
def url(tmp_path):
    shutil.copy(Path(__file__).parent / "fixtures" / "schedules-1.sqlite", tmp_path / "old.db")
    return f"sqlite:///{tmp_path / 'old.db'}"


async def lanes_started_at(time, url, monkeypatch):
    """The ids of the lanes that a host starts at this time."""
    monkeypatch.setattr(world.current, "now_ms", lambda: round(time.timestamp() * 1000))
    async with Host(store=url, model=ScriptedModel(["Done."])) as host:
        before = {info.id for info in await host.lanes.list()}
        await host.start(LaneNode("o://office"))
        await host.start(LaneNode("o://annex"))
        # The second of these starts only after the host has been through all the others.
        for name in (f"probe{time.day}a", f"probe{time.day}b"):
            await schedule(host, name, "Go.", "o://office", every=1000 * DAY)
            while not await host.lanes.list(prefix=name, status="completed"):  # noqa: ASYNC110
                await asyncio.sleep(0.02)
        after = {info.id for info in await host.lanes.list() if "probe" not in info.id}
    return sorted(after - before)


async def test_old_schedules_go_on_and_repeat_no_occurrence(url, monkeypatch):
    soon = NINE + timedelta(minutes=5)
    monkeypatch.setattr(world.current, "now_ms", lambda: round(soon.timestamp() * 1000))
    async with Host(store=url, adopt=False) as host:
        await schedule(host, "removed", "Do it again.", "o://office", every=DAY, first=NINE)
    assert await lanes_started_at(soon, url, monkeypatch) == ["unstarted:1"]
    next_day = await lanes_started_at(NINE + DAY, url, monkeypatch)
    assert next_day == sorted(f"{name}:2" for name in [*NAMES, "removed"])


async def test_an_upgrade_that_is_cut_off_again_and_again_loses_nothing(url, monkeypatch):
    async with Host(store=url, adopt=False) as host:
        put = host.store.put
        failed = set()

        async def fail_each_write_once(scope, key, value):
            if (scope, key) not in failed:
                failed.add((scope, key))
                raise StoreError("The disk is full.")
            await put(scope, key, value)

        monkeypatch.setattr(world.current, "now_ms", lambda: round(NINE.timestamp() * 1000))
        monkeypatch.setattr(host.store, "put", fail_each_write_once)
        found = None
        while found is None:
            try:
                found = await schedules(host)
            except StoreError:
                continue
        assert [each.name for each in found] == NAMES
        assert [each.name for each in await schedules(host, scope="north")] == ["scoped"]
        for old_scope in ("olane.schedules", "olane.schedules.last"):
            assert await host.store.keys(old_scope, "") == []
