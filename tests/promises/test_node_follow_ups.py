"""A follow-up takes today's definition of its node, and never gains reach by that."""

from dataclasses import dataclass

import pytest
from rules_support import Watched, look, refusal, running

from helpers import add
from olane import LaneNode, Node


@dataclass
class Verdict:
    cents: int


async def first_turn(model, node, *others, **options):
    async with running(node, *others, model=model) as host:
        await host.lanes.run("Hello.", node, id="chat", **options)


async def next_turn(model, node, *others, intent="Again.", **options):
    """After a restart."""
    async with running(node, *others, model=model) as host:
        return await host.lanes.run(intent, node, previous="chat", **options)


def support(**defaults):
    return LaneNode("o://support", **defaults)


def services():
    return Node("o://maths", tools=[add]), Node("o://cards", tools=[look])


async def test_a_follow_up_takes_todays_definition():
    monday = support(instructions="Of Monday.", model=Watched("old"), max_cycles=30, offer=["wait"])
    await first_turn(None, monday)

    model = Watched("new", verdict=[[("final_answer", {"cents": 5})]])
    tuesday = support(
        instructions="Of Tuesday.", model=model, max_cycles=40, output=Verdict, tools=[add]
    )
    lane = await next_turn(None, tuesday, intent="verdict")
    assert (lane.as_json()["result"], lane.max_cycles) == ({"cents": 5}, 40)
    assert "Of Tuesday." in model.last.system
    assert "Of Monday." not in model.last.system
    assert model.last.tools == ["add", "read_result", "final_answer"]
    assert "Hello." in model.last.text


async def test_a_follow_up_keeps_what_its_caller_named_through_every_turn():
    model = Watched()
    named = {"instructions": "Of the caller.", "max_cycles": 7, "offer": ["wait"], "output": None}
    await first_turn(model, support(), **named)

    node = support(instructions="Of the node.", max_cycles=40, output=Verdict)
    async with running(node, model=model):
        second = await node.run("Again.", previous="chat")
        third = await second.follow_up("Once more.")
    assert (third.result, third.max_cycles) == ("watched", 7)
    assert "Of the caller." in model.last.system
    assert "wait" in model.last.tools


async def test_a_function_for_instructions_is_asked_again_for_each_turn():
    days = iter(["Monday", "Tuesday"])
    model = Watched()
    node = support(instructions=lambda call: f"It is {next(days)}.")
    async with running(node, model=model, store="memory:"):
        await (await node.run("Hello.")).follow_up("Again.")
    assert "It is Tuesday." in model.last.system


async def test_a_callers_function_for_instructions_is_not_replaced_by_the_nodes():
    model = Watched()
    await first_turn(model, support(), instructions=lambda call: "Of the caller.")

    node = support(instructions=lambda call: "Of the node.")
    assert "for its instructions is missing" in await refusal(next_turn(model, node))
    assert len(model.requests) == 1


@pytest.mark.parametrize(
    ("before", "today", "tools"),
    [
        (["o://maths"], ["o://maths", "o://cards"], {"add"}),
        (["o://maths"], None, {"add"}),
        (["o://maths", "o://cards"], ["o://cards"], {"look"}),
        (None, ["o://cards/look"], {"look"}),
    ],
    ids=["widened", "no longer named", "narrowed", "narrowed to a tool"],
)
async def test_a_follow_up_has_the_reach_that_both_definitions_give(before, today, tools):
    model = Watched()
    await first_turn(model, support(reach=before), *services())
    await next_turn(model, support(reach=today), *services())
    assert set(model.last.tools) - {"read_result"} == tools


async def test_a_follow_up_gets_the_reach_that_its_caller_names():
    model = Watched()
    await first_turn(model, support(reach=[]), *services())
    await next_turn(model, support(reach=[]), *services(), reach=["o://cards"])
    assert model.last.tools == ["look", "read_result"]


async def test_on_another_node_a_follow_up_is_that_nodes_agent_under_the_old_limits():
    model = Watched()
    await first_turn(model, support(), instructions="Of support.", offer=["wait"], max_cycles=7)

    billing = LaneNode("o://billing", tools=[add], instructions="Of billing.")
    lane = await next_turn(model, billing)
    assert "Of billing." in model.last.system
    assert "Of support." not in model.last.system
    assert (model.last.tools, lane.max_cycles) == (["add", "read_result"], 7)
