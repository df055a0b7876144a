"""`resume(model=)` and `olane resume --model` are a deliberate change, which is recorded."""

import json

import pytest
from rules_support import (
    ASK,
    REFUND,
    Shop,
    Watched,
    command,
    delegating,
    refusal,
    running,
    say_yes,
)

from helpers import Gate
from olane import LaneNode

TOOLS = """
from olane import hookimpl
from rules_support import Shop, Watched

shop = Shop().node()

@hookimpl
def olane_models():
    return {"new": lambda _: Watched("new")}
"""


def model_named(name):
    return Watched(
        name,
        job=[REFUND],
        twice=[REFUND, ASK],
        parent=[delegating("job")],
        grandparent=[delegating("parent")],
        later=[ASK, delegating("part")],
    )


async def leave_an_answered_lane(shop, intent):
    async with running(shop.node(), model=model_named("retired")) as host:
        await host.lanes.run(intent, "o://shop", id="job")
    await say_yes("job")


async def recorded(host, lane_id, kind):
    lane = await host.lanes.replay(lane_id)
    return [event.data async for event in lane if event.type == kind]


async def test_a_lane_whose_model_is_gone_goes_on_with_another_and_records_it():
    shop = Shop()
    await leave_an_answered_lane(shop, "job")

    async with running(shop.node(), model=model_named("new")) as host:
        assert "'retired'" in await refusal(host.lanes.resume("job"))
        lane = await host.lanes.resume("job", model="new")
        changes = await recorded(host, "job", "change")
        replies = await recorded(host, "job", "reply")
    assert (lane.result, shop.done) == ("new", ["refund 5"])
    assert [change.model for change in changes] == ["new"]
    assert [reply.model for reply in replies] == ["retired", "new"]


async def test_the_new_model_is_the_lanes_own_after_the_next_restart():
    shop = Shop()
    await leave_an_answered_lane(shop, "twice")
    async with running(shop.node(), model=model_named("retired")) as host:
        lane = await host.lanes.resume("job", model=model_named("new"))
        assert [wait.kind for wait in lane.waiting_on] == ["answer"]
    await say_yes("job")

    async with running(shop.node(), model=model_named("retired")) as host:
        assert "needs the model 'new'" in await refusal(host.lanes.resume("job"))
    async with running(shop.node(), model=model_named("new")) as host:
        lane = await host.lanes.resume("job")
    assert (lane.result, shop.done) == ("new", ["refund 5"])


async def test_a_change_does_not_answer_a_wait_and_holds_when_the_answer_comes():
    shop = Shop()
    async with running(shop.node(), model=model_named("retired")) as host:
        await host.lanes.run("job", "o://shop", id="job")
        lane = await host.lanes.resume("job", model=model_named("new"))
        assert (lane.status, shop.done) == ("waiting", [])
        await lane.approve()
        await lane.wait()
    assert (lane.result, shop.done) == ("new", ["refund 5"])


@pytest.mark.parametrize(("intent", "lanes"), [("parent", 2), ("grandparent", 3)])
async def test_waiting_sub_lanes_change_with_their_parent(intent, lanes):
    shop = Shop()
    await leave_an_answered_lane(shop, intent)

    async with running(shop.node()) as host:
        await host.lanes.resume("job", model=model_named("new"))
        family = [await host.lanes.load(info.id) for info in await host.lanes.list()]
        changes = [len(await recorded(host, lane.id, "change")) for lane in family]
    assert [lane.result for lane in family] == ["new"] * lanes
    assert (changes, shop.done) == ([1] * lanes, ["refund 5"])


async def test_later_sub_lanes_and_follow_ups_have_the_new_model():
    shop = Shop()
    await leave_an_answered_lane(shop, "later")

    retired = model_named("retired")
    new = model_named("new")
    async with running(shop.node(), model=retired) as host:
        lane = await host.lanes.resume("job", model=new)
        await lane.follow_up("next")
    assert [request.intent for request in new.requests] == ["later", "part", "later", "next"]
    assert retired.requests == []


async def test_naming_the_model_that_it_has_records_nothing():
    shop = Shop()
    await leave_an_answered_lane(shop, "job")

    async with running(shop.node()) as host:
        lane = await host.lanes.resume("job", model=model_named("retired"))
        assert (lane.result, await recorded(host, "job", "change")) == ("retired", [])


@pytest.mark.parametrize("intent", ["job", "parent"])
async def test_a_resume_that_is_refused_changes_no_model(intent):
    await leave_an_answered_lane(Shop(), intent)

    async with running(LaneNode("o://shop")) as host:
        before = [info.cid for info in await host.lanes.list()]
        message = await refusal(host.lanes.resume("job", model=model_named("new")))
        assert "is unchanged" in message
        assert [info.cid for info in await host.lanes.list()] == before


async def test_the_model_of_a_running_lane_cannot_be_changed():
    gate = Gate()
    model = Watched("first", job=[[("block", {})]])
    async with running(LaneNode("o://shop", tools=[gate.tool]), model=model) as host:
        lane = await host.lanes.submit("job", "o://shop")
        await gate.entered.wait()
        message = await refusal(host.lanes.take_over(lane.id, model=model_named("new")))
        gate.opened.set()
        await lane.wait()
    assert "is running, so its model cannot be changed" in message
    assert lane.result == "first"


async def test_the_command_changes_the_model_of_a_lane_its_sub_lane_and_its_follow_up(tmp_path):
    await leave_an_answered_lane(Shop(), "parent")
    tools = tmp_path / "shop.py"
    tools.write_text(TOOLS)

    done = command("resume", "job", "--tools", tools, "--model", "new", "--json")
    assert done.returncode == 0, done.stderr
    outcome = json.loads(done.stdout)
    assert (outcome["sequence"][1]["result"], outcome["result"]) == (["new"], "new")
    assert command("run", "next", "--tools", tools, "--previous", "job").stdout == "new\n"
    async with running() as host:
        assert [change.model for change in await recorded(host, "job", "change")] == ["new"]
