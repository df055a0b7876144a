"""Answers and edits where they meet racing requests, imports and the viewer."""

import asyncio
import json
from contextlib import suppress
from dataclasses import dataclass

from calls_support import calling, refunding
from rules_support import refusal, running

from helpers import Gate
from olane import LaneNode, OlaneError, tool
from olane.plugins.archive import export_lane, import_lanes
from olane.plugins.viewer import page_html
from olane.testing import ScriptedModel

TWO_REFUNDS = [calling("refund", cents=1), calling("refund", cents=900), "Done."]


async def test_a_repeated_request_that_missed_the_first_wait_cannot_approve_the_second():
    refunds = []
    gate = Gate(read_only=True)
    model = ScriptedModel([calling("block"), *TWO_REFUNDS])
    shop = LaneNode("o://shop", tools=[gate.tool, refunding(refunds)], model=model)
    async with running(shop):
        original, repeat = await asyncio.gather(*(shop.submit("Go.", id="job") for _ in range(2)))
        gate.opened.set()
        await (await original.wait()).approve()
        await original.wait()
        await repeat.wait()
        with suppress(OlaneError):
            await repeat.approve()
        assert (await original.wait()).status == "waiting"
    assert refunds == [1]


async def test_an_imported_lane_records_the_answer_that_let_its_call_run(tmp_path):
    refunds = []

    def shop():
        both = [*calling("refund", cents=1), *calling("refund", cents=900)]
        return LaneNode(
            "o://shop", tools=[refunding(refunds)], model=ScriptedModel([both, "Done."])
        )

    async with running(shop()) as host:
        lane = await host.lanes.run("Go.", "o://shop", id="job")
        await lane.approve("1.2", arguments={"cents": 5}, by="first shift")
        await export_lane(host, (await lane.wait()).id, tmp_path / "job.car")
    async with running(shop(), store="memory:") as host:
        await import_lanes(host, tmp_path / "job.car")
        lane = await host.lanes.resume("job")
        while lane.waiting_on:
            await lane.approve(lane.waiting_on[0].call, by="second shift")
            await lane.wait()
    assert refunds == [1, 900]
    assert {signal.by for signal in lane.state.signals.values()} == {"second shift"}


@dataclass
class Account:
    name: str
    api_key: str = "the-default-key-of-the-shop"


async def test_an_edited_copy_of_the_arguments_keeps_a_secret_default_inside_one(play):
    @tool(requires_approval=True)
    async def pay(account: Account) -> None:
        used.append(account)

    used = []
    lane = await play([calling("pay", account={"name": "north"}), "Done."], [pay])
    shown = json.loads(lane.waiting_on[0].arguments)
    shown["account"]["name"] = "south"
    await lane.approve(arguments=shown)
    await lane.wait()
    assert used == [Account("south")]


async def test_the_viewer_shows_the_edit_that_ran_who_made_it_and_why_a_lane_is_blocked():
    def shop(**defaults):
        return LaneNode("o://shop", tools=[refunding([])], **defaults)

    async with running(shop(model=ScriptedModel(TWO_REFUNDS))) as host:
        lane = await host.lanes.run("Go.", "o://shop", id="job")
        await lane.approve(arguments={"cents": 555}, by="supervisor")
        await (await lane.wait()).approve()
    async with running(shop()) as host:
        await refusal(host.lanes.resume("job"))
        page = await page_html(host, "job")
    row = page.partition('id="job/call/1.1"')[2].partition("</summary>")[0]
    assert "555" in row
    assert "edited and approved" in row
    assert "(by supervisor)" in page
    assert "It needs the model" in page
    assert "goes on in a running host" not in page
