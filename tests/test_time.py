"""Waiting until a time, and intents that recur."""

import json
import subprocess
import sys
import time
from contextlib import AsyncExitStack
from datetime import UTC, datetime, timedelta

import pytest

from helpers import answers, until
from olane import Host, LaneNode, OlaneError
from olane.plugins.policy import PatternPolicy
from olane.plugins.schedules import next_occurrence, schedule, schedules, unschedule
from olane.testing import FunctionModel, ScriptedModel
from terminal import olane

SECOND = timedelta(seconds=1)


def cron(expression, timezone=None):
    return {"every": None, "cron": expression, "timezone": timezone}


@pytest.mark.parametrize("offered", [set(), {"wait"}, {"schedule"}, {"wait", "schedule"}])
@pytest.mark.parametrize("intent", ["Refund order A17", "Remind me at 9am each Monday"])
async def test_time_is_offered_by_name_and_never_by_the_words_of_an_intent(play, intent, offered):
    lane = await play(["Done."], intent=intent, offer=offered)
    assert set(lane.state.tools) - {"read_result"} == offered
    assert lane.state.conversation.messages[0].text.count("It is now") == bool(offered)


async def test_a_lane_waits_with_no_owner_and_goes_on_when_it_is_due(host, play, monkeypatch):
    wrong = [("wait", {}), ("wait", {"until": "2030-01-01T00:00:00"}), ("wait", {"seconds": 1e300})]
    lane = await play([wrong, [("wait", {"seconds": 3600})], "Awake."], offer=["wait"])
    assert ([wait.kind for wait in lane.waiting_on], host.lanes.active_lanes) == (["time"], [])

    real = time.time_ns
    monkeypatch.setattr(time, "time_ns", lambda: real() + 3600 * 10**9)
    await until(lambda: lane.status.ended)
    assert [call.result.error is None for call in lane.state.calls.values()] == [False] * 3 + [True]
    assert (lane.result, lane.cycles) == ("Awake.", 5)


async def test_each_occurrence_starts_once_on_any_number_of_hosts_and_sees_the_last(tmp_path):
    seen = []

    def check(conversation):
        seen.append(conversation.messages[0].text)
        return f"Check {len(seen)} passed."

    async with AsyncExitStack() as stack:
        hosts = [
            await stack.enter_async_context(
                Host(store=f"sqlite:///{tmp_path}/lanes.db", model=FunctionModel(check))
            )
            for _ in range(3)
        ]
        for host in hosts:
            await host.start(LaneNode("o://monitor"))
            await schedule(
                host,
                "health",
                "Check the API every second.",
                "o://monitor",
                every=SECOND,
                scope="acme",
            )
        await until(lambda: len(seen) >= 3)
        await unschedule(hosts[0], "health")
        lanes = [
            await (await host.lanes.load(info.id)).wait()
            for info in await host.lanes.list(scope="acme")
        ]

    assert [lane.id.split(":")[::2] for lane in lanes[::-1][:3]] == [["health", n] for n in "123"]
    assert len({lane.state.created // 1000 for lane in lanes}) == len(lanes)
    assert len(seen) <= len(lanes) + 1  # one more may have been on its way as the schedule went
    assert "Check 1 passed." in seen[1]
    assert all("schedule" not in lane.state.tools for lane in lanes)


async def test_a_host_that_lacks_a_policy_starts_no_occurrence(tmp_path, caplog):
    store = f"sqlite:///{tmp_path}/lanes.db"
    async with Host(store=store, plugins=[PatternPolicy()], adopt=False) as host:
        await schedule(host, "strict", "Go.", "o://monitor", every=SECOND, scope="acme")
    async with Host(store=store, model=ScriptedModel(["Done."])) as host:
        await host.start(LaneNode("o://monitor"))
        await until(lambda: "lacks the policy 'patterns'" in caplog.text)
        assert """The schedule 'strict' of the scope "acme" did not start""" in caplog.text
        assert not await host.lanes.list()


async def test_a_model_s_schedule_needs_approval_and_keeps_its_lane_s_bounds(host, play):
    def every(seconds):
        return [
            (
                "schedule",
                {"intent": "Check.", "every_seconds": seconds, "first": "2999-01-01T00:00:00Z"},
            )
        ]

    lane = await play(
        [every(1), every(300), "Set."],
        offer=["schedule"],
        scope="acme",
        token_budget=500,
    )
    assert not await schedules(host)
    await lane.approve()
    await lane.wait()

    (made,) = await schedules(host, scope="acme")
    assert "at least 60" in answers(lane)[0]
    assert (made.every, made.options["token_budget"], made.options["reach"]) == (
        300 * SECOND,
        500,
        [made.node],
    )
    assert not await schedules(host, scope="other")
    with pytest.raises(OlaneError, match="No schedule"):
        await unschedule(host, made.name, scope="other")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"every": SECOND / 2}, "a second or more"),
        ({"first": datetime(2030, 1, 1)}, "time zone"),
        ({"on_chunk": print}, "cannot be stored or sent"),
        ({"id": "x"}, "cannot keep the option id"),
        ({"max_cycles": 0}, "above 0"),
        ({"every": None}, "either every or cron"),
        ({"every": 60}, "must be a timedelta"),
        ({"cron": "0 9 * * *"}, "either every or cron"),
        ({"timezone": "Europe/Berlin"}, "timezone goes with cron"),
        ({"first": datetime.max.replace(tzinfo=UTC)}, "before the year 9000"),
        (cron(""), "Give five fields"),
        (cron("@reboot"), "Use one of @hourly, @daily"),
        (cron("0 22-2 * * *"), "Bad hour: a range must go upwards"),
        (cron("0 9 * * FRI-MON"), "Bad day-of-week: a range must go upwards"),
        ({"model": "nonesuch"}, "No plugin has the model 'nonesuch'"),
        ({"offer": ["wiat"]}, "Did you mean wait"),
        ({"enabled_capability_types": ["evalute"]}, "Did you mean evaluate"),
        (cron("0 0 9 * * *"), "Give five fields"),
        (cron("0 25 * * *"), "Bad hour"),
        (cron("0 9 32 * *"), "Bad day-of-month"),
        (cron("0 9 * * MONDAY"), "Bad day-of-week"),
        (cron("0 9 30 2 *"), "never comes"),
        (cron("0 9 31 4,6 *"), "never comes"),
        (cron("0 9 */31 * MON#5"), "never comes"),
        (cron("0 9 * * *", "Berlin"), "No time zone 'Berlin'. Did you mean Europe/Berlin"),
        (cron("0 9 * * *", "europe/berlin"), "Did you mean Europe/Berlin"),
        (cron("0 9 * * *", "Europe"), "No time zone"),
        (cron("0 9 * * *", "localtime"), "No time zone"),
        (cron("0 9 * * *", "+02:00"), "Give an IANA name"),
        (cron("0 9 * * *", ""), "No time zone"),
    ],
)
async def test_a_bad_schedule_is_refused_when_it_is_made(host, options, message):
    await host.start(LaneNode("o://monitor"))
    with pytest.raises(OlaneError, match=message):
        await schedule(host, "bad", "Go.", "o://monitor", **{"every": SECOND} | options)
    assert (await host.store.usage())["values"] == 0


@pytest.mark.parametrize(
    ("short", "long"),
    [
        ("@hourly", "0 * * * *"),
        ("@daily", "0 0 * * *"),
        ("@weekly", "0 0 * * SUN"),
        ("@monthly", "0 0 1 * *"),
        ("@YEARLY", "0 0 1 JAN *"),
        ("0 9 * * SAT-SUN", "0 9 * * SAT,SUN"),
        ("0 9 * * mon,5-0", "0 9 * * MON,FRI,SAT,SUN"),
        ("0 9 * * SUN-SUN", "0 9 * * SUN"),
    ],
)
async def test_a_nickname_or_a_range_to_sunday_means_what_its_long_form_does(host, short, long):
    async def next_from(first, expression):
        made = await schedule(host, "job", "Go.", "o://monitor", cron=expression, first=first)
        return next_occurrence(made)

    for day in range(1, 8):
        first = datetime(2999, 3, day, 0, 30, tzinfo=UTC)
        assert await next_from(first, short) == await next_from(first, long)


async def test_a_model_schedules_by_the_calendar_and_must_name_the_zone(host, play):
    def asking(**times):
        return [("schedule", {"intent": "Report.", **times})]

    turns = [
        asking(cron="0 9 * * *"),
        asking(cron="0 9 30 2 *", timezone="UTC"),
        asking(every_seconds=10**30),
        asking(),
        asking(cron="0 9 * * *", timezone="Berlin"),
        asking(every_seconds=60, first="2999-01-01T00:00:00"),
        asking(every_seconds=60, intent=" "),
        asking(cron="0 9 * * *", timezone="Asia/Tokyo"),
    ]
    lane = await play([*turns, "Set."], offer=["schedule"])
    assert not await schedules(host)
    await lane.approve()  # only the one that is valid
    await lane.wait()

    told = [
        "cron and timezone go together",
        "never comes",
        "ten years",
        "either every_seconds or cron",
        "Did you mean Europe/Berlin",
        "with a time zone",
        "says what to do",
        "T09:00:00+09:00",
    ]
    assert all(part in answer for part, answer in zip(told, answers(lane), strict=True))
    (made,) = await schedules(host)
    assert (made.cron, made.timezone) == ("0 9 * * *", "Asia/Tokyo")


def test_the_command_adds_lists_and_removes():
    add = "schedules", "add", "health", "Check the API.", "--node", "o://monitor"
    olane(*add, "--every", "5m")
    added = olane(*add, "--cron", "0 9 * * *", "--timezone", "Asia/Tokyo", "--scope", '"acme"')
    assert "09:00 JST" in added.stdout
    listed = olane("schedules", "list").stdout
    assert "every 0:05:00" in listed
    assert "0 9 * * * Asia/Tokyo" in listed
    olane("schedules", "remove", "health", "--scope", "null")
    (left,) = json.loads(olane("schedules", "list", "--json").stdout)
    assert (left["options"]["scope"], left["next"][10:]) == ("acme", "T09:00:00+09:00")


def test_the_cron_library_is_not_imported_until_it_is_needed():
    code = "import sys, olane.plugins.schedules; sys.exit('cronsim' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
