"""A user's wording never changes the tools, so a conversation's prefix stays in the cache."""

import pytest
from rules_support import LOOK, Shop, Watched, command, delegating, running

from fake_anthropic import text, turn

PARCEL = "I can't wait for my parcel!"
WORDINGS = [PARCEL, "See you tomorrow.", "I shop here every day.", "Is the daily deal on?"]
TOOLS = """
from olane import hookimpl, tool
from olane.testing import FunctionModel

@tool
def track() -> None: ...

def list_the_tools(conversation):
    return " ".join(spec.name for spec in conversation.tools)

@hookimpl
def olane_models():
    return {"lister": lambda _: FunctionModel(list_the_tools, name="lister")}
"""


@pytest.mark.parametrize("wording", WORDINGS)
async def test_no_wording_adds_a_tool(wording):
    model = Watched()
    async with running(Shop().node(), model=model, store="memory:") as host:
        await host.lanes.run("Hello.", "o://shop")
        await host.lanes.run(wording, "o://shop")
    plain, worded = model.requests
    assert (worded.tools, worded.system) == (plain.tools, plain.system)


async def test_a_model_cannot_park_a_chat_that_was_not_offered_wait():
    model = Watched(**{"parcel!": [[("wait", {"seconds": 3600})], LOOK]})
    async with running(Shop().node(), model=model, store="memory:") as host:
        lane = await host.lanes.run(PARCEL, "o://shop")
    assert lane.status == "completed"


async def test_the_wording_of_a_sub_lanes_intent_adds_no_tool():
    model = Watched(parent=[delegating(PARCEL)])
    async with running(Shop().node(), model=model, store="memory:") as host:
        await host.lanes.run("parent", "o://shop")
    assert model.asked("parcel!").tools == model.asked("parent").tools


async def test_each_turn_of_a_conversation_reads_the_last_one_from_the_cache(api):
    api.script = lambda _: turn(text("Thank you."))
    async with running(Shop().node(), model="anthropic", store="memory:") as host:
        lane = await host.lanes.run("Hello.", "o://shop")
        cached = []
        for wording in WORDINGS:
            lane = await lane.follow_up(wording)
            cached.append(lane.usage.cache_read_tokens > 0)
    assert cached == [True] * len(WORDINGS)


def test_no_wording_adds_a_tool_on_the_command_line(tmp_path):
    tools = tmp_path / "tools.py"
    tools.write_text(TOOLS)
    done = command("run", f"{PARCEL} I check every day.", "--tools", tools, "--model", "lister")
    assert done.stdout.split() == ["track", "read_result"]
