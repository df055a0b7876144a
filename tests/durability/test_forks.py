"""A child forked while a host is open works, and does its parent no harm."""

import asyncio
import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from olane import Host
from olane.plugins.archive import verify

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="This system does not fork.")
PROGRAMS = Path(__file__).with_name("forking.py")


@contextmanager
def running(name, url):
    """At the end, the program's orphans are ended too."""
    program = subprocess.Popen([sys.executable, PROGRAMS, name, url], start_new_session=True)
    try:
        yield program
    finally:
        with suppress(ProcessLookupError):
            os.killpg(program.pid, signal.SIGKILL)
        program.wait()


def run(name, url):
    with running(name, url) as program:
        assert program.wait(50) == 0


def lines(file):
    return Path(file).read_text().splitlines() if Path(file).exists() else []


async def completed(url):
    async with Host(store=url, adopt=False) as host:
        found = await host.lanes.list(status="completed", limit=None)
        for info in found:
            await verify(host, info.id)
    return {info.id for info in found}


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


async def test_a_child_with_a_host_of_its_own_loses_no_lane_and_pays_once(store_url):
    run("outlive_the_parents_host", store_url)
    bills = {f"{who}-{number}" for who in ("parent", "child", "stranger") for number in (1, 2)}
    assert await completed(store_url) == bills
    assert len(lines("payments")) == len(bills)


@pytest.mark.outside
async def test_children_of_a_busy_host_do_not_hang(store_url):
    run("fork_from_a_busy_host", store_url)
    assert await completed(store_url) >= {f"child-{number}" for number in range(10)}


async def test_children_work_after_their_parent_closed_its_host(store_url):
    run("fork_after_closing", store_url)
    assert await completed(store_url) == {"parent", "child-1", "child-2"}


async def test_a_tool_can_use_a_pool_of_processes(store_url):
    run("use_a_pool_in_a_tool", store_url)
    assert await completed(store_url) == {"sum"}


async def test_the_inherited_host_is_refused_with_the_way_out(store_url):
    run("use_the_inherited_host", store_url)
    (refusal,) = set(lines("refusals"))
    assert refusal.endswith("cannot be used in a forked child. Open a new Host after the fork.")
    assert len(lines("payments")) == 1


async def test_an_orphan_does_not_keep_its_dead_parents_lanes(store_url):
    with running("die_in_a_lane", store_url) as program:
        assert program.wait(50) == -signal.SIGKILL
        async with Host(store=store_url, adopt=False) as host, asyncio.timeout(20):
            while not await host.store.claim("bill"):
                await host.store.changed()
        os.killpg(program.pid, 0)  # the orphan still lives


async def test_a_child_takes_over_the_lane_of_its_dead_parent(store_url):
    with running("die_and_leave_the_lane_to_the_child", store_url) as program:
        assert program.wait(50) == -signal.SIGKILL
        async with asyncio.timeout(20):
            while not lines("results"):  # noqa: ASYNC110
                await asyncio.sleep(0.02)
    assert lines("results") == ["Paid."]
