"""A store that Olane 0.1.0 wrote opens whole, and its lanes go on as they would have there.

olane-store-postgres runs these tests too, with an `old` of its own.
"""

import asyncio
import json
import subprocess
import sys
import time
from contextlib import suppress

import pytest
from upgrade_app import Shop, Verdict, answer, finish, next_turn
from upgrade_stores import old_sqlite_store, reported  # noqa: F401

from olane import ErrorCode, Host, OlaneError
from olane.kit import cid_text
from olane.plugins.archive import export_lane, import_lanes, verify
from olane.plugins.schedules import schedules
from olane.testing import FunctionModel

UNFINISHED = [name for name, lane in reported("sqlite").items() if "then" in lane]
NORTH = {"tenant": "north"}


async def eventually(check):
    async with asyncio.timeout(60):
        while not await check():  # noqa: ASYNC110
            await asyncio.sleep(0.02)


def olane(*arguments):
    command = [sys.executable, "-m", "olane.plugins.cli", *map(str, arguments), "--json"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)


async def test_every_lane_reads_as_the_release_reported_it(old):
    await old.check_whole()


async def test_every_lane_verifies_and_keeps_its_cid_through_an_export(old, tmp_path):
    top = [name for name, lane in old.lanes.items() if not lane["info"]["parent"]]
    async with (
        Host(store=old.url, adopt=False) as host,
        Host(store="memory:", adopt=False) as other,
    ):
        for lane_id in top:
            verified = await verify(host, lane_id)
            assert verified.cid == old.lanes[lane_id]["head"]
            await export_lane(host, lane_id, tmp_path / "lane.car")
            imported = await import_lanes(other, tmp_path / "lane.car")
            assert (imported.cid, imported.blocks) == (verified.cid, verified.blocks)
        moved = {info.id: info.cid for info in await other.lanes.list(limit=None)}
    assert moved == {name: lane["head"] for name, lane in old.lanes.items()}


def test_the_command_verifies_exports_and_imports_a_family(old, tmp_path):
    cid = old.lanes["grandchild"]["head"]
    verified = olane("verify", cid, "--store", old.url)
    assert (verified["cid"], len(verified["lanes"])) == (cid, 3)
    assert olane("export", cid, tmp_path / "lane.car", "--store", old.url) == verified
    assert olane("import", tmp_path / "lane.car")["cid"] == cid


@pytest.mark.parametrize("lane_id", [name for name in UNFINISHED if name != "settings-supplied"])
async def test_a_lane_goes_on_as_it_would_have_without_the_upgrade(old, lane_id):
    """It asks the same, and makes the same effects under the same keys, over further restarts."""
    then = old.lanes[lane_id]["then"]
    lane, asked = await finish(old.url, old.ledger, lane_id)
    assert (lane.status, lane.as_json()["result"]) == (then["status"], then["result"])
    assert asked == then["asked"]
    assert sorted(old.ledger.effects) == old.expected_effects(lane_id)
    async with Host(store=old.url, adopt=False) as host:
        assert (await verify(host, lane_id)).cid == lane.cid
        chain = [cid_text(cid) for cid, _ in await host.store.read(lane_id)]
    assert old.lanes[lane_id]["head"] in chain


@pytest.mark.parametrize("lane_id", ["killed-in-idempotent", "released"])
async def test_an_interrupted_idempotent_effect_is_repeated_under_the_key_that_it_had(old, lane_id):
    interrupted = old.lanes[lane_id]["effects"][-1]
    async with old.application() as host:
        await host.lanes.resume(lane_id)
    assert interrupted[0] == "charge A17"
    assert old.ledger.effects == [interrupted]


async def test_two_hosts_that_open_it_together_finish_each_lane_once(old):
    """All but those that are held, not due, or have a capability that no host has."""
    left_alone = {"held", "not-due", "ship", "ship-insured"}
    going_on = [name for name in UNFINISHED if name not in left_alone]
    over = asyncio.Event()

    async def serve():
        async with old.application(adopt=True):
            await over.wait()

    async def see_through(host, lane_id):
        lane = await host.lanes.load(lane_id)
        for owner, wait in await lane.open_waits():
            await answer(owner, wait.kind, wait.id)
        return lane.status.ended

    async with asyncio.TaskGroup() as group:
        for _ in range(2):
            group.create_task(serve())
        async with Host(store=old.url, adopt=False) as desk:

            async def all_have_ended():
                return all([await see_through(desk, lane_id) for lane_id in going_on])

            await eventually(all_have_ended)
            heads = {name: (await desk.lanes.load(name)).cid for name in left_alone}
        over.set()
    expected = [effect for name in going_on for effect in old.expected_effects(name)]
    assert sorted(old.ledger.effects) == sorted(expected)
    assert heads == {name: old.lanes[name]["head"] for name in left_alone}


@pytest.mark.parametrize("form", ["id", "call", "lane/call"])
async def test_the_names_that_the_release_printed_still_answer_their_waits(old, form):
    async with Host(store=old.url, adopt=False) as host:
        for lane_id in UNFINISHED:
            if lane_id == "side-by-side" and form != "lane/call":
                continue  # its two waits have one id and one call, which the release refused too
            lane = await host.lanes.load(lane_id)
            for owner, kind, call, wait_id in old.lanes[lane_id]["waits"]:
                name = {"id": wait_id, "call": call, "lane/call": f"{owner}/{call}"}[form]
                await answer(lane, kind, name)
            assert {wait.kind for _, wait in await lane.open_waits()} <= {"time"}, lane_id


async def test_a_name_that_two_old_sub_lanes_share_answers_neither(old):
    _, _, call, wait_id = old.lanes["side-by-side"]["waits"][0]
    async with Host(store=old.url, adopt=False) as host:
        lane = await host.lanes.load("side-by-side")
        for name in (call, wait_id):
            with pytest.raises(OlaneError, match="more than one approval"):
                await lane.approve(name)
        assert len(await lane.open_waits()) == 2


@pytest.mark.parametrize("lane_id", ["approval", "children"])
async def test_an_old_answer_that_comes_again_does_not_approve_the_next_call(old, lane_id):
    ((_, _, call, wait_id),) = old.lanes[lane_id]["waits"]
    async with old.application() as host:
        await (await host.lanes.load(lane_id)).approve(wait_id)
        waits = await (await host.lanes.resume(lane_id)).open_waits()
    async with old.application() as host:
        lane = await host.lanes.load(lane_id)
        for name in (wait_id, call, None):
            with suppress(OlaneError):
                await lane.approve(name)
        assert [wait for _, wait in await lane.open_waits()] == [waits[0][1]]


async def test_an_answer_that_the_release_stored_stands(old):
    async with Host(store=old.url, adopt=False) as host:
        lane = await host.lanes.load("approved")
        await lane.approve("2.1", by="supervisor")
        with pytest.raises(OlaneError, match="already has another answer"):
            await lane.deny("2.1")


async def test_an_old_wait_can_be_approved_with_other_arguments(old):
    async with old.application() as host:
        for lane_id in ("approval", "numbered-calls-later"):
            lane = await host.lanes.load(lane_id)
            (wait,) = lane.waiting_on
            await lane.approve(wait.call, arguments={"order": lane_id, "cents": 7})
    for lane_id in ("approval", "numbered-calls-later"):
        lane, _ = await finish(old.url, old.ledger, lane_id)
        assert f"did refund {lane_id} 7 as nobody" in lane.result
        assert old.done.count(f"refund {lane_id} 7 as nobody") == 1


@pytest.mark.parametrize("lane_id", ["grandchild", "killed-in-child"])
async def test_cancelling_an_old_lane_cancels_its_sub_lanes(old, lane_id):
    async with Host(store=old.url, adopt=False) as host:
        await (await host.lanes.load(lane_id)).cancel()
        family = (await verify(host, lane_id)).lanes
        assert len(family) > 1
        assert {(await host.lanes.info(each)).status for each in family} == {"cancelled"}


async def test_a_lane_with_a_capability_of_its_own_stays_as_it_is_without_it(old):
    async with old.application() as host:
        await (await host.lanes.load("ship")).approve()
        with pytest.raises(OlaneError, match=r"The capability '(ship|insure)' is missing"):
            await host.lanes.resume("ship")
        info = await host.lanes.info("ship")
    assert (info.cid, "is missing" in info.blocked) == (old.lanes["ship"]["head"], True)
    await finish(old.url, old.ledger, "ship")
    assert sorted(old.ledger.effects) == old.expected_effects("ship")


async def test_a_tool_that_no_longer_makes_its_old_calls_makes_no_effect(old, monkeypatch):
    monkeypatch.setattr("upgrade_app.Bank.resolve_path", lambda *_: ("credit", {"account": "west"}))
    async with old.application() as host:
        await (await host.lanes.load("numbered-calls")).answer("east")
        with pytest.raises(OlaneError, match=r"no longer does what it recorded. Call 1\.1\.2"):
            await host.lanes.resume("numbered-calls")
    assert old.done == []
    monkeypatch.undo()
    await finish(old.url, old.ledger, "numbered-calls")
    assert sorted(old.ledger.effects) == old.expected_effects("numbered-calls")


async def test_a_typed_result_is_read_as_its_class(old):
    await finish(old.url, old.ledger, "typed")
    async with Host(store=old.url, adopt=False) as host:
        assert (await host.lanes.load("typed", output=Verdict)).result == Verdict("A17", 100)


async def test_scopes_still_confine_lanes(old):
    async with Host(store=old.url, adopt=False) as host:
        listed = {info.id for info in await host.lanes.list(scope=NORTH)}
        assert listed == {"scoped", "chat", "chat-waiting", "daily:1"}
        with pytest.raises(OlaneError) as refused:
            await host.lanes.load("scoped", scope=None)
    assert refused.value.code is ErrorCode.NOT_FOUND


async def follow_up(old, lane_id):
    """The follow-up, and the first message that its model was shown."""
    openings = []

    def reply(conversation):
        openings.append(conversation.messages[0].text)
        return next_turn(conversation)

    async with old.application() as host:
        before = await host.lanes.load(lane_id)
        lane = await before.follow_up("Do [mail] again", model=FunctionModel(reply))
        assert (await verify(host, lane.id)).lanes == (lane.id, lane_id)
    assert (lane.result, old.done) == ("did mail hello", ["mail hello"])
    return lane, openings[0]


async def test_a_follow_up_carries_on_the_conversation_under_its_rules(old):
    lane, opening = await follow_up(old, "chat")
    assert opening.endswith("Do [mail]")
    assert (lane.scope, lane.max_cycles) == (NORTH, 9)
    assert "Be brief." in lane.state.setup.system


async def test_a_follow_up_of_a_summarized_lane_starts_from_the_summary(old):
    _, opening = await follow_up(old, "chat-summarized")
    assert "The customer has had a mail." in opening


async def test_a_cancelled_lane_can_be_followed(old):
    _, opening = await follow_up(old, "cancelled")
    assert opening.endswith("Do [refund]")


async def test_a_failed_lane_can_be_followed_with_a_higher_limit(old):
    async with old.application() as host:
        failed = await host.lanes.load("failed")
        assert (await failed.follow_up("Do [mail]", max_cycles=9)).result == "did mail hello"


async def test_remembered_settings_last_and_no_effect_is_repeated_for_them(old):
    for _ in range(2):
        async with old.application() as host:
            lane = await host.lanes.run("Do [report]", "o://shop", scope={"tenant": "reports"})
            other = await host.lanes.run("Do [report]", "o://shop", scope=NORTH)
        assert lane.result == "Sales in the north are up."
        assert "lacks the setting 'region'" in other.result
    assert old.done == []


async def test_a_waiting_lane_has_the_settings_that_it_supplied(old):
    """The release lost them at a restart."""
    lane, _ = await finish(old.url, old.ledger, "settings-supplied")
    assert "Sales in the north are up." in lane.result
    assert sorted(old.ledger.effects) == old.expected_effects("settings-supplied")


async def test_a_schedule_goes_on_from_its_last_occurrence(old, monkeypatch):
    to_midnight = -time.time_ns() % (86400 * 10**9)
    real = time.time_ns
    monkeypatch.setattr(time, "time_ns", lambda: real() + to_midnight)
    async with Host(store=old.url, model=FunctionModel(next_turn)) as host:
        await host.start(Shop("o://monitor", old.ledger))
        assert [each.name for each in await schedules(host, scope=NORTH)] == ["daily"]
        await eventually(lambda: host.store.info("daily:2"))
        lane = await (await host.lanes.load("daily:2")).wait()
    assert (lane.result, lane.scope, old.done) == ("did mail hello", NORTH, ["mail hello"])
    assert old.lanes["daily:1"]["result"] in lane.state.start.context
