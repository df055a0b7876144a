"""Waiting until a time, and intents that recur."""

import asyncio
import json
import time
from contextlib import AsyncExitStack
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import pytest

from helpers import Gate, answers, until
from olane import Host, LaneNode, OlaneError, StoreError
from olane.plugins.policy import PatternPolicy
from olane.plugins.schedules import schedule, schedules, unschedule
from olane.plugins.stores.memory import MemoryStore
from olane.testing import FunctionModel, ScriptedModel
from terminal import olane

SECOND = timedelta(seconds=1)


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

    assert [lane.id for lane in lanes[::-1][:3]] == ["health:1", "health:2", "health:3"]
    assert len({lane.state.created // 1000 for lane in lanes}) == len(lanes)
    assert len(seen) <= len(lanes) + 1  # one more may have been on its way as the schedule went
    assert "Check 1 passed." in seen[1]
    assert all("schedule" not in lane.state.tools for lane in lanes)


async def test_an_occurrence_that_is_not_noted_yet_is_not_overlapped():
    """As when its host is slow, or dies, just after starting it."""

    class Forgetful(MemoryStore):
        async def put(self, scope, key, value):
            if scope == "olane.schedules":
                await super().put(scope, key, value)

    gate = Gate()
    async with Host(store=Forgetful(), model=ScriptedModel([[("block", {})], "Done."])) as host:
        await host.start(LaneNode("o://monitor", tools=[gate.tool]))
        await schedule(host, "slow", "Go.", "o://monitor", every=SECOND)
        await gate.entered.wait()
        await asyncio.sleep(1.5)
        assert gate.calls == 1
        gate.opened.set()
        await until(lambda: gate.calls == 2)


async def test_a_name_that_is_scheduled_again_counts_on_past_deleted_lanes(host):
    async def ended(lane_id):
        while not (await host.store.info(lane_id)):  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        await (await host.lanes.load(lane_id)).wait()

    await host.start(LaneNode("o://monitor"))
    await schedule(host, "check", "Go.", "o://monitor", every=SECOND)
    await ended("check:2")
    await unschedule(host, "check")
    await host.lanes.erase(["check:1"])
    await schedule(host, "check", "Go.", "o://monitor", every=SECOND)
    await ended("check:3")
    assert not await host.store.info("check:1")


async def test_missed_occurrences_are_not_made_up_and_none_overlaps_the_last():
    gate = Gate()
    async with Host(store="memory:", model=ScriptedModel([[("block", {})], "Done."])) as host:
        await host.start(LaneNode("o://monitor", tools=[gate.tool]))
        await schedule(
            host,
            "slow",
            "Go.",
            "o://monitor",
            every=SECOND,
            first=datetime.now(UTC) - 1000 * SECOND,
        )
        await gate.entered.wait()
        await asyncio.sleep(1.5)
        assert (gate.calls, len(await host.lanes.list())) == (1, 1)
        gate.opened.set()
        await until(lambda: gate.calls == 2)


async def test_a_host_that_lacks_a_policy_starts_no_occurrence(tmp_path, caplog):
    store = f"sqlite:///{tmp_path}/lanes.db"
    async with Host(store=store, plugins=[PatternPolicy()], adopt=False) as host:
        await schedule(host, "strict", "Go.", "o://monitor", every=SECOND)
    async with Host(store=store, model=ScriptedModel(["Done."])) as host:
        await host.start(LaneNode("o://monitor"))
        await until(lambda: "lacks the policy 'patterns'" in caplog.text)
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
    for _ in range(2):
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
    ],
)
async def test_a_bad_schedule_is_refused_when_it_is_made(host, options, message):
    with pytest.raises(OlaneError, match=message):
        await schedule(host, "bad", "Go.", "o://monitor", **{"every": SECOND} | options)


def test_the_command_adds_lists_and_removes():
    olane("schedules", "add", "health", "Check the API.", "--node", "o://monitor", "--every", "5m")
    assert "0:05:00" in olane("schedules", "list").stdout
    olane("schedules", "remove", "health")
    assert json.loads(olane("schedules", "list", "--json").stdout) == []


async def test_an_occurrence_starts_after_a_store_error_and_a_result_that_is_no_longer_valid():
    class Failing(MemoryStore):
        failures = 1

        async def get(self, scope, key):
            if scope == "olane.schedules.last" and self.failures:
                self.failures -= 1
                raise StoreError("The database is restarting.")
            return await super().get(scope, key)

    @dataclass
    class Slot:
        def __post_init__(self):
            if is_past:
                raise ValueError("it must be in the future")

    is_past = False
    store = Failing()
    async with Host(store=store, model=ScriptedModel([[("final_answer", {})]])) as host:
        await host.start(LaneNode("o://diary", output=Slot))
        await schedule(host, "daily", "Find a slot.", "o://diary", every=timedelta(days=1))
        await until(lambda: host.lanes.stale_lanes)
        assert store.failures == 0
        is_past = True
        await unschedule(host, "daily")
        await asyncio.sleep(1.1)  # until the host has read the schedules again
        await schedule(host, "daily", "Find a slot.", "o://diary", every=SECOND)
        await until(lambda: host.lanes.get_lane("daily:2"))
