"""Each occurrence runs once and on time, whatever the calendar and the clock do."""

from dataclasses import dataclass
from datetime import timedelta
from zoneinfo import ZoneInfo

import pytest
from calls_time import clock as clock
from schedules_support import DAY, HOUR, MINUTE, at
from schedules_support import office as office

from olane import LaneNode
from olane.plugins.schedules import next_occurrence, schedule
from olane.testing import ScriptedModel

BERLIN = "Europe/Berlin"
DAILY_AT_NINE = [{"cron": "0 9 * * *"}, {"every": DAY, "first": at("2027-01-04 09:00")}]


async def runs_in_berlin(office, cron, start, hours):
    """The local times of the runs, with the clock stopping at each half hour."""
    office.set_clock(start)
    await office.schedule(cron=cron, timezone=BERLIN)
    await office.host()
    for half_hours in range(2 * hours):
        office.set_clock(str(at(start) + half_hours * 30 * MINUTE))
        await office.wait(1)
    return [f"{time.astimezone(ZoneInfo(BERLIN)):%d %H:%M %Z}" for time, _ in office.runs]


@pytest.mark.parametrize(
    ("cron", "start", "hours", "expected"),
    [
        ("0 9 * * *", "2027-03-27 06:00", 28, ["27 09:00 CET", "28 09:00 CEST"]),
        ("0 9 * * *", "2027-10-30 06:00", 28, ["30 09:00 CEST", "31 09:00 CET"]),
        ("30 2 * * *", "2027-03-28 00:00", 4, ["28 03:00 CEST"]),
        ("0,30 2,3 * * *", "2027-03-28 00:00", 4, ["28 03:00 CEST", "28 03:30 CEST"]),
        ("30 2 * * *", "2027-10-31 00:00", 4, ["31 02:30 CEST"]),
        ("30 * * * *", "2027-03-28 00:00", 2, ["28 01:30 CET", "28 03:30 CEST"]),
        ("30 * * * *", "2027-10-31 00:00", 2, ["31 02:30 CEST", "31 02:30 CET"]),
    ],
)
async def test_daylight_saving_neither_moves_repeats_nor_loses_a_time_of_day(
    office, cron, start, hours, expected
):
    assert await runs_in_berlin(office, cron, start, hours) == expected


async def test_the_next_occurrence_is_never_in_the_first_pass_of_a_repeated_hour(office):
    office.set_clock("2027-10-31 02:10+01:00")
    made = await office.schedule(cron="30 2 * * *", timezone=ZoneInfo(BERLIN))
    assert next_occurrence(made).isoformat() == "2027-11-01T02:30:00+01:00"


@pytest.mark.parametrize("times", DAILY_AT_NINE)
@pytest.mark.parametrize(("back_at", "expected"), [("09:59", ["04 09:59"]), ("10:01", [])])
async def test_an_occurrence_starts_up_to_an_hour_late(office, times, back_at, expected):
    await office.schedule(**times)
    await office.host()
    await office.visit(f"2027-01-04 {back_at}", "2027-01-04 20:00", "2027-01-05 09:00")
    assert office.times == [*expected, "05 09:00"]


async def test_of_several_missed_occurrences_only_the_last_runs(office):
    await office.schedule(every=MINUTE)
    await office.host()
    await office.visit("2027-01-04 08:30:20", "2027-01-04 08:30:40")
    assert office.times == ["04 08:30"]


async def test_a_time_that_passed_before_the_schedule_was_made_or_changed_does_not_run(office):
    await office.host()
    office.set_clock("2027-01-04 09:10")
    await office.schedule(cron="0 9 * * *")
    await office.visit("2027-01-04 09:11", "2027-01-04 09:40")
    await office.schedule(cron="30 9 * * *")
    await office.visit("2027-01-04 09:41", "2027-01-05 09:00", "2027-01-05 09:30")
    assert office.times == ["05 09:30"]


async def test_scheduling_again_at_a_restart_neither_loses_nor_repeats_an_occurrence(office):
    await office.schedule(cron="0 9 * * *")
    office.set_clock("2027-01-04 09:05")
    for _ in range(2):
        await office.schedule(cron="0 9 * * *")
        await office.host()
        await office.wait()
    assert office.times == ["04 09:05"]


async def test_nothing_starts_before_first(office):
    await office.schedule(cron="0 9 * * *", first=at("2027-01-06 09:00"))
    await office.host()
    await office.visit("2027-01-04 09:00", "2027-01-05 09:00", "2027-01-06 09:00")
    assert office.times == ["06 09:00"]


async def test_an_occurrence_is_skipped_while_the_last_still_runs(office):
    office.may_finish.clear()
    await office.schedule(every=HOUR)
    await office.host()
    await office.visit("2027-01-04 08:00", "2027-01-04 09:00")
    office.may_finish.set()
    await office.wait()
    await office.host()
    await office.visit("2027-01-04 09:10", "2027-01-04 10:00")
    assert office.times == ["04 08:00", "04 10:00"]


@pytest.mark.parametrize("times", [{"every": HOUR}, {"cron": "0 * * * *"}])
@pytest.mark.parametrize("restart", [False, True])
async def test_a_clock_that_was_ahead_does_not_silence_a_schedule(office, times, restart):
    await office.schedule(**times)
    host = await office.host()
    await office.visit("2027-01-04 08:00", "2028-06-20 12:00", "2027-01-04 10:00")
    if restart:
        await host.__aexit__()
        await office.host()
    await office.visit("2027-01-04 09:00", "2027-01-04 10:00", "2027-01-04 11:00")
    assert office.times == ["04 08:00", "20 12:00", "04 10:00", "04 09:00", "04 11:00"]


async def test_a_clock_that_goes_back_repeats_nothing_and_silences_nothing(office):
    await office.schedule(cron="0 9 * * *", first=at("2027-01-04 08:00"))
    await office.host()
    for day in (4, 5, 4, 5):
        await office.visit(f"2027-01-0{day} 09:00")
    await office.visit("1999-01-01 09:00", "2027-01-06 09:00")
    assert office.times == ["04 09:00", "05 09:00", "06 09:00"]


@pytest.mark.parametrize("times", [{"every": HOUR}, {"cron": "0 * * * *"}])
async def test_a_schedule_that_was_made_while_the_clock_was_ahead_runs(office, times):
    office.set_clock("2028-06-20 12:00")
    await office.schedule(**times)
    await office.host()
    await office.visit("2027-01-04 09:00", "2027-01-04 10:00")
    assert office.times == ["04 09:00", "04 10:00"]


async def test_the_history_stays_small_and_still_knows_the_oldest_occurrence(office):
    await office.schedule(every=DAY)
    await office.host()
    await office.wait()
    for days in [*range(80), 0, 40, 80]:
        office.set_clock(str(at("2027-01-04 08:00") + days * DAY))
        await office.wait(0.5)
    assert len(office.runs) == 81
    values = office.store._data.values["null"].values()
    assert (len(values), sum(map(len, values)) < 3000) == (2, True)


async def test_an_occurrence_starts_though_the_last_result_is_no_longer_valid(office):
    @dataclass
    class Slot:
        def __post_init__(self):
            if is_past:
                raise ValueError("it must be in the future")

    is_past = False
    host = await office.host(model=ScriptedModel([[("final_answer", {})]]))
    await host.start(LaneNode("o://diary", output=Slot))
    await schedule(host, "slot", "Find a slot.", "o://diary", every=timedelta(days=1))
    await office.wait()
    is_past = True
    await office.visit("2027-01-05 08:00")
    assert "Last time it ended with" in (await host.lanes.load("slot:2")).state.start.context
