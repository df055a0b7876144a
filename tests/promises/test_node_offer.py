"""`offer=` names the optional capabilities that a lane's model is given."""

import pytest
from rules_support import ASK, Shop, Watched, delegating, refusal, running, say_yes

from fake_anthropic import text, turn
from olane import OlaneError
from olane.plugins.schedules import schedules

WAIT = [("wait", {"seconds": 600})]
SCHEDULE = [("schedule", {"intent": "Report.", "every_seconds": 30 * 86400})]
OPTIONAL = {"wait", "schedule", "multiple_step"}


@pytest.mark.parametrize("offer", [[], ["wait"], ["schedule"], ["multiple_step", "wait"]], ids=str)
async def test_a_model_is_given_what_its_lane_or_its_node_offers(offer):
    model = Watched()
    nodes = Shop().node(), Shop().node("o://offering", offer=offer)
    async with running(*nodes, model=model, store="memory:") as host:
        await host.lanes.run("Hello.", "o://shop", offer=offer)
        await host.lanes.run("Hello.", "o://offering")
    assert [OPTIONAL.intersection(each.tools) for each in model.requests] == [set(offer)] * 2


async def test_a_lanes_offer_takes_the_place_of_its_nodes():
    model = Watched()
    async with running(Shop().node(offer=["wait"]), model=model, store="memory:") as host:
        await host.lanes.run("Hello.", "o://shop", offer=[])
    assert "wait" not in model.last.tools


async def test_an_offered_wait_works_however_the_time_is_worded():
    model = Watched(mins=[WAIT])
    async with running(Shop().node(), model=model, store="memory:") as host:
        lane = await host.lanes.run("Ping me in 10 mins", "o://shop", offer=["wait"])
    assert [wait.kind for wait in lane.waiting_on] == ["time"]


async def test_an_offered_schedule_works_however_the_interval_is_worded():
    model = Watched(Monthly=[SCHEDULE])
    async with running(Shop().node(offer=["schedule"]), model=model, store="memory:") as host:
        lane = await host.lanes.run("A report. Monthly", "o://shop")
        await lane.approve()
        await lane.wait()
        assert [each.intent for each in await schedules(host)] == ["Report."]


async def test_an_offer_lasts_through_a_restart_that_takes_it_from_the_node():
    model = Watched(job=[ASK, WAIT])
    async with running(Shop().node(offer=["wait"]), model=model) as host:
        await host.lanes.run("job", "o://shop", id="job")
    await say_yes("job")

    async with running(Shop().node(), model=model, disable=["capability.time"]) as host:
        assert "'wait'" in await refusal(host.lanes.resume("job"))
    async with running(Shop().node(), model=model) as host:
        lane = await host.lanes.resume("job")
    assert [wait.kind for wait in lane.waiting_on] == ["time"]


async def test_a_lanes_offer_goes_to_its_sub_lanes_on_its_own_node_only():
    model = Watched(job=[delegating("part") + delegating("other", "o://billing")])
    async with running(Shop().node(), Shop().node("o://billing"), model=model) as host:
        await host.lanes.run("job", "o://shop", offer=["wait"], reach=["o://billing/intent"])
    assert "wait" in model.asked("part").tools
    assert "wait" not in model.asked("other").tools


async def test_a_conversation_with_an_offer_keeps_its_prefix_in_the_cache(api):
    api.script = lambda _: turn(text("Thank you."))
    node = Shop().node(offer=["wait", "schedule"])
    async with running(node, model="anthropic", store="memory:"):
        lane = await node.run("Hello.")
        later = await lane.follow_up("Remind me tomorrow, and then every day.")
    assert later.usage.cache_read_tokens > 0


async def test_a_mistyped_offer_is_refused_with_the_nearest_name():
    async with running(Shop().node(), model=Watched(), store="memory:") as host:
        with pytest.raises(OlaneError, match=r"Unknown capability 'wiat'\. Did you mean wait"):
            await host.lanes.run("Hello.", "o://shop", offer=["wiat"])
        assert await host.lanes.list() == []
