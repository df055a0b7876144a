"""Schedules under store errors, deaths, freezes and deletions, and in several scopes."""

import asyncio
import itertools
from contextlib import AsyncExitStack, suppress
from datetime import timedelta

import pytest
from calls_time import clock as clock
from schedules_support import DAY, HOUR, READS, WRITES, Office
from schedules_support import office as office

from olane import Host, LaneNode, OlaneError, StoreError
from olane.plugins.retention import prune
from olane.plugins.schedules import schedule, schedules, unschedule
from olane.plugins.stores.memory import MemoryStore

PLUGINS = ["schedules", "capability.evaluate", "capability.execute", "prompts.jinja"]


async def at_each_point(clock, operations, scenario):
    """Run `scenario(office, host, is_the_point)` once for each point at which trouble can come."""
    for point in range(1000):
        passed = itertools.count()

        def is_the_point(name, point=point, passed=passed):
            return name in operations and next(passed) == point

        async with AsyncExitStack() as stack:
            office = Office(clock, stack)
            await office.schedule(cron="0 9 * * *")
            host = await office.host(only=PLUGINS)
            await office.wait(0.75)
            await scenario(office, host, is_the_point)
        if next(passed) <= point:
            return point
    raise AssertionError("The scenario does not end.")


async def run_and_prune_elsewhere(office):
    """Another host finishes what is there, and deletes it, before any scheduler has looked."""
    other = await office.host(only=PLUGINS[1:])
    await office.wait(1)
    await prune(other, timedelta(0))


async def test_a_store_error_at_any_point_loses_no_occurrence(clock):
    async def scenario(office, host, is_the_point):
        async def fail(name, when):
            if is_the_point(name):
                raise StoreError("The connection was reset.")

        host.store.trouble = fail
        office.set_clock("2027-01-04 09:00")
        await office.wait(1)
        host.store.trouble = lambda *_: asyncio.sleep(0)
        await office.wait(4)
        (info,) = await host.lanes.list()
        # An error as the tool's start is stored leaves its outcome to a person.
        assert office.times == ["04 09:00"] or (info.status, office.times) == ("waiting", [])

    assert await at_each_point(clock, (*WRITES, *READS), scenario) > 30


async def test_an_occurrence_starts_when_a_long_outage_ends(office):
    async def fail(name, when):
        raise StoreError("The database is restarting.")

    await office.schedule(cron="0 9 * * *")
    host = await office.host()
    working, host.store.trouble = host.store.trouble, fail
    await office.visit("2027-01-04 09:00", "2027-01-04 09:40")
    host.store.trouble = working
    await office.wait()
    assert office.times == ["04 09:40"]


async def test_a_death_at_any_point_and_a_prune_neither_lose_nor_repeat_an_occurrence(clock):
    async def scenario(office, host, is_the_point):
        async def die(name, when):
            if is_the_point(name):
                host.store.die()

        host.store.trouble = die
        office.set_clock("2027-01-04 09:00")
        await office.wait(0.5)
        await run_and_prune_elsewhere(office)
        heir = await office.host(only=PLUGINS)
        await office.wait(1)
        statuses = [info.status for info in await heir.lanes.list()]
        assert office.times == ["04 09:00"] or (statuses, office.times) == (["waiting"], [])
        assert "pending" not in statuses

    assert await at_each_point(clock, WRITES, scenario) > 10


async def test_a_host_that_thaws_does_not_repeat_an_occurrence_that_was_pruned(clock):
    async def scenario(office, host, is_the_point):
        thawed = asyncio.Event()

        async def freeze(name, when):
            if is_the_point(name):
                await thawed.wait()

        host.store.trouble = freeze
        office.set_clock("2027-01-04 09:00")
        await office.wait(0.5)
        other = await office.host(only=PLUGINS)
        await office.wait(1)
        with suppress(OlaneError):  # the frozen host owns it
            await prune(other, timedelta(0))
        thawed.set()
        await office.wait(1)
        assert office.times == ["04 09:00"]
        office.set_clock("2027-01-05 09:00")
        await office.wait(1)
        assert office.times == ["04 09:00", "05 09:00"]

    assert await at_each_point(clock, (*WRITES, *READS), scenario) > 30


@pytest.mark.parametrize("then_dies", [False, True])
async def test_a_second_lane_of_the_same_id_and_millisecond_is_discarded(office, then_dies):
    thawed = asyncio.Event()

    async def stall_the_write(name, when):
        if name == "append":
            await thawed.wait()
            if then_dies and when == "after":
                slow.store.die()

    await office.schedule(cron="0 9 * * *")
    slow, quick = await office.host(), await office.host()
    await office.wait()
    slow.store.trouble = stall_the_write
    office.set_clock("2027-01-04 09:00")
    await office.wait()
    assert await prune(quick, timedelta(0)) == ["job:1"]
    thawed.set()
    await office.wait(6)
    assert (office.times, await quick.lanes.list()) == (["04 09:00"], [])


async def test_a_name_that_is_scheduled_again_counts_on_past_deleted_lanes(office):
    made = await office.schedule(every=HOUR)
    host = await office.host()
    await office.wait()
    await unschedule(host, "job")
    await host.lanes.erase(["job:1"])
    await office.schedule(every=HOUR, first=made.first)
    await office.visit("2027-01-04 08:10", "2027-01-04 09:00")
    assert office.times == ["04 08:00", "04 09:00"]
    assert [info.id for info in await host.lanes.list()] == ["job:2"]


async def test_a_lane_that_has_taken_an_id_is_left_alone(office):
    host = await office.host()
    await host.lanes.create_lane("Something else.", "o://office", id="job:1")
    await office.schedule(every=HOUR)
    await office.wait()
    statuses = {info.id: info.status for info in await host.lanes.list()}
    assert statuses == {"job:1": "pending", "job:2": "completed"}


async def test_a_damaged_lane_does_not_stop_its_schedule(office):
    await office.schedule(every=HOUR)
    first = await office.host()
    await office.wait()
    await first.__aexit__()
    office.store._data.lanes["job:1"].blocks[1] += b"!"
    await office.host()
    await office.visit("2027-01-04 09:00")
    assert office.times == ["04 08:00", "04 09:00"]


async def test_a_node_that_starts_later_gets_its_occurrence(office):
    host = await office.host()
    for number in range(3):
        await schedule(host, f"later{number}", "Go.", "o://later", every=DAY)
    await office.wait(2)
    await host.start(LaneNode("o://later"))
    await office.wait(1)
    assert len(await host.lanes.list()) == 3


async def test_scopes_do_not_share_names(office):
    host = await office.host()
    for scope in (None, "north", "south"):
        await office.schedule(every=HOUR, scope=scope)
    await office.wait()
    with pytest.raises(OlaneError, match="3 scopes have a schedule 'job'"):
        await unschedule(host, "job")
    await unschedule(host, "job", scope="north")
    assert [each.scope for each in await schedules(host)] == ["south", None]
    assert [each.scope for each in await schedules(host, scope="south")] == ["south"]
    await office.visit("2027-01-04 09:00")
    ran = sorted((time.hour, str(scope)) for time, scope in office.runs)
    assert ran == [(8, "None"), (8, "north"), (8, "south"), (9, "None"), (9, "south")]


async def test_a_schedule_goes_with_its_scope_s_values_and_leaves_nothing(office):
    def outside(scope):
        return str({name: kept for name, kept in values.items() if name != scope})

    values = office.store._data.values
    await office.schedule("payroll", every=HOUR, scope="north", context="A private note")
    await office.host()
    await office.wait()
    assert not any(text in outside('"north"') for text in ("payroll", "private", "Do the job"))

    del values['"north"']
    await office.wait(6)
    assert "north" not in str(values)
    await office.visit("2027-01-04 09:00")
    assert office.times == ["04 08:00"]


async def test_an_idle_host_reads_no_more_for_many_schedules_than_for_one(office):
    async def reads_in_ten_idle_seconds():
        await office.wait()
        host.store.counts.clear()
        await office.wait(10)
        return host.store.counts.total()

    host = await office.host()
    await schedule(host, "job", "Go.", "o://office", cron="0 9 * * *")
    for_one = await reads_in_ten_idle_seconds()
    for scope in range(300):
        await schedule(host, "job", "Go.", "o://office", cron="0 9 * * *", scope=scope)
    assert await reads_in_ten_idle_seconds() <= for_one < 40


async def test_a_lane_cannot_read_or_write_its_scope_s_schedules():
    async with Host(store=MemoryStore(), adopt=False) as host:
        await schedule(host, "job", "Go.", "o://office", every=DAY)
        (key,) = await host.store.keys("null", "")
        assert await host.use("o://lane", "list") == []
        with pytest.raises(OlaneError, match="printable"):
            await host.use("o://lane", "put", {"key": key, "value": 1})
