"""Erasing all of a scope."""

import asyncio
import sqlite3
import threading
from contextlib import closing
from datetime import timedelta

import pytest
from test_retention import read_files

from helpers import Gate, until
from olane import Call, ErrorCode, LaneStatus, OlaneError, tool
from olane.kit import ANY_SCOPE, scope_text
from olane.plugins.archive import verify
from olane.plugins.retention import Erased, _cancelling, erase_scope
from olane.plugins.schedules import schedule, schedules
from olane.testing import ScriptedModel

MINE = {"user": "SECRET@example.com"}
THEIRS = {"user": "other@example.com"}


@tool(idempotent=True)
async def remember(text: str, call: Call) -> None:
    await call.use("o://lane", "put", {"key": f"{text} key", "value": text})


@tool(requires_approval=True)
async def refund() -> None:
    raise AssertionError("It was never approved.")


@tool(idempotent=True)
async def delegate(call: Call) -> None:
    await call.spawn("Refund it.", model=ScriptedModel([[("refund", {})]]))


async def live_in(host, scope, word):
    def run(name, *turns):
        options = {"scope": scope, "reach": ["o://lane"], "model": ScriptedModel(turns)}
        return host.lanes.run(word, "o://shop", id=f"{word}-{name}", **options)

    first = await run("first", [("remember", {"text": word})], word, word)
    await first.follow_up(word, id=f"{word}-second")
    assert (await run("waiting", [("delegate", {})])).status is LaneStatus.WAITING
    await host.lanes.enqueue(word, "o://shop", id=f"{word}-queued", scope=scope)
    await schedule(host, f"{word}-daily", word, "o://shop", every=timedelta(days=1), scope=scope)
    await host.store.put(scope_text(scope), "\ta plugin's own", f'"{word}"')


async def test_all_of_a_scope_goes_with_its_text_and_nothing_of_another(site):
    async with site.host(tools=[remember, refund, delegate]) as host, site.host() as eraser:
        await live_in(host, MINE, "SECRET")
        await live_in(host, THEIRS, "public")
        theirs = await erase_scope(eraser, THEIRS, dry_run=True)
        planned = await erase_scope(eraser, MINE, dry_run=True)
        assert b"SECRET" in await read_files(site)

        assert await erase_scope(eraser, MINE) == planned
        assert (len(planned.lanes), planned.schedules) == (5, ["SECRET-daily"])
        assert planned.values == ["SECRET key"]
        assert b"SECRET" not in await read_files(site)
        assert await erase_scope(eraser, MINE) == Erased([], [], [])
        assert await erase_scope(eraser, THEIRS, dry_run=True) == theirs
        assert [each.name for each in await schedules(host)] == ["public-daily"]
        await verify(eraser, "public-second")


async def test_a_lane_that_another_host_runs_is_stopped_before_it_goes(site):
    gate = Gate()
    later = []
    turns = [[("block", {})], [("go_on", {})], "Done."]
    tools = [gate.tool, tool(lambda: later.append(1), name="go_on")]
    async with site.host(turns, tools) as host, site.host() as eraser:
        lane = await host.lanes.submit("SECRET", "o://shop", scope=MINE)
        await until(lambda: gate.calls)
        assert (await erase_scope(eraser, MINE)).lanes == [lane.id]
        assert (lane.status, later) == (LaneStatus.CANCELLED, [])
    assert b"SECRET" not in await read_files(site)


async def test_a_host_that_does_not_stop_its_lane_is_named_and_the_lane_stays(site, monkeypatch):
    monkeypatch.setattr(_cancelling, "_CANCEL_SECONDS", 0.1)
    async with site.host(tools=[]) as host, site.host() as eraser:
        await host.lanes.enqueue("Later.", "o://shop", id="stuck", scope=MINE)
        assert await host.store.claim("stuck")  # as a frozen host has it
        with pytest.raises(OlaneError, match="runs lane stuck has not stopped it"):
            await erase_scope(eraser, MINE)
        await host.store.release("stuck")
        assert (await erase_scope(eraser, MINE)).lanes == ["stuck"]


async def test_a_damaged_lane_goes_too(site):
    async with site.host(tools=[]) as host:
        await host.lanes.enqueue("Later.", "o://shop", id="damaged", scope=MINE)
    with closing(sqlite3.connect(site.path)) as db, db:
        db.execute("UPDATE batches SET blocks = x'c1'")
    async with site.host() as eraser:
        assert (await erase_scope(eraser, MINE)).lanes == ["damaged"]
        assert await eraser.lanes.list() == []


async def test_two_erasures_at_once_both_succeed(site):
    async with site.host(tools=[remember, refund, delegate]) as host, site.host() as other:
        await live_in(host, MINE, "SECRET")
        await asyncio.gather(erase_scope(host, MINE), erase_scope(other, MINE))
        assert b"SECRET" not in await read_files(site)


async def test_a_scope_that_keeps_being_written_to_is_not_reported_as_erased(host):
    put = host.store.put

    async def put_back(scope, key, value):
        await put(scope, key, "1")

    await put(scope_text(MINE), "key", "1")
    host.store.put = put_back
    with pytest.raises(OlaneError, match="still in use"):
        await erase_scope(host, MINE)


async def test_every_scope_cannot_be_erased_by_mistake(host):
    with pytest.raises(OlaneError, match="Name the one scope"):
        await erase_scope(host, ANY_SCOPE)


async def test_a_value_can_be_deleted_and_a_lane_cannot_that_way(host, play):
    lane = await play(["Done."])
    await host.use("o://lane", "put", {"key": "note", "value": 1})
    await host.store.put(scope_text(MINE), "note", "2")
    for _ in range(2):
        await host.use("o://lane", "delete", {"key": "note"})
    assert not await host.use("o://lane", "has", {"key": "note"})
    assert await host.store.get(scope_text(MINE), "note") == "2"
    with pytest.raises(OlaneError, match="names a lane") as refused:
        await host.use("o://lane", "delete", {"key": lane.id})
    assert refused.value.code is ErrorCode.INVALID_ACTION


async def test_a_sync_tool_that_outlasts_the_erasure_brings_nothing_back(site):
    may_end = threading.Event()
    steps = []

    @tool
    def pay() -> str:
        steps.append("began")
        may_end.wait(30)
        steps.append("ended")
        return "SECRET"

    async with site.host([[("pay", {})], "Done."], [pay]) as host:
        await host.lanes.submit("SECRET", "o://shop", scope=MINE)
        await until(lambda: steps)
        await erase_scope(host, MINE)
        may_end.set()
        await until(lambda: "ended" in steps)
        await host.lanes.run("Later.", "o://shop", id="later", model=ScriptedModel(["Done."]))
        assert [info.id for info in await host.lanes.list()] == ["later"]
    assert b"SECRET" not in await read_files(site)
