"""Every kind of answer records who gave it."""

import json

import pytest
from calls_support import asking, calling, delegate, refunding, stalling
from calls_support import site as site

from helpers import answers, by_intent
from olane import OlaneError
from olane.plugins.archive import export_lane, import_lanes

REFUND = calling("refund", cents=5)
ANSWERS = {
    "approve": (REFUND, {}, {"approved": True}),
    "deny": (REFUND, {"reason": "Late."}, {"approved": False, "reason": "Late."}),
    "answer": (calling("ask", question="Which?"), {"text": "A17"}, "A17"),
    "resolve result": (calling("stall"), {"result": 81}, {"result": 81}),
    "resolve failed": (calling("stall"), {"failed": "No."}, {"failed": "No."}),
    "resolve retry": (calling("stall"), {"retry": True}, {"retry": True}),
}
TOOLS = [refunding([]), asking([]), stalling([]), delegate]


async def recorded_answers(host, lane_id):
    lane = await host.lanes.replay(lane_id)
    return [event.data async for event in lane.events() if event.type == "signal"]


@pytest.mark.parametrize("kind", ANSWERS)
async def test_the_journal_has_who_answered_though_another_host_took_the_answer(site, kind):
    turn, given, value = ANSWERS[kind]
    async with site.host([turn, "Done."], TOOLS) as worker, site.host() as web:
        lane = await worker.lanes.run("Go.", "o://shop")
        answer = getattr(await web.lanes.load(lane.id), kind.split()[0])
        wait = await answer(**given, by="supervisor")
        await lane.wait()
        (signal,) = await recorded_answers(web, lane.id)
    assert (signal.id, signal.by, json.loads(signal.value)) == (wait.id, "supervisor", value)
    assert lane.info.created <= signal.at <= lane.info.updated
    assert "supervisor" not in "".join(answers(lane))


async def test_an_answer_through_a_parent_is_recorded_in_the_sub_lane_that_waited(site):
    model = by_intent(parent=[calling("delegate", intents=["child"])], child=[REFUND])
    async with site.host(tools=TOOLS, model=model) as host:
        lane = await host.lanes.run("parent", "o://shop")
        await lane.approve(by="supervisor")
        (child_id,) = (await lane.wait()).state.children
        assert [each.by for each in await recorded_answers(host, child_id)] == ["supervisor"]


async def test_the_same_answer_from_a_second_person_leaves_the_first_on_record(site):
    async with site.host([REFUND, "Done."], TOOLS) as host:
        lane = await host.lanes.run("Go.", "o://shop")
        await lane.approve("1.1", by="supervisor")
        await lane.approve("1.1", by="auditor")
        await lane.wait()
        assert [each.by for each in await recorded_answers(host, lane.id)] == ["supervisor"]


async def test_who_answered_travels_with_an_exported_lane(site):
    async with site.host([REFUND, "Done."], TOOLS) as host, site.host(store="memory:") as other:
        lane = await host.lanes.run("Go.", "o://shop")
        await lane.approve(by="Schichtführung")
        await lane.wait()
        await export_lane(host, lane.id, site.folder / "lane.car")
        await import_lanes(other, site.folder / "lane.car")
        assert [each.by for each in await recorded_answers(other, lane.id)] == ["Schichtführung"]


@pytest.mark.parametrize("by", [None, 7, {"role": "supervisor"}])
async def test_a_by_that_is_not_text_is_refused_and_leaves_the_wait_open(site, by):
    async with site.host([REFUND, "Done."], TOOLS) as host:
        lane = await host.lanes.run("Go.", "o://shop")
        with pytest.raises(OlaneError, match="by must be text"):
            await lane.approve(by=by)
        assert len((await host.lanes.load(lane.id)).waiting_on) == 1
