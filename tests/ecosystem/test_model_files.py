"""Files and given histories, through the real SDKs to servers that keep the vendors' rules."""

import asyncio
import json
import struct
from dataclasses import dataclass

import fake_openai
import pytest

import fake_anthropic
from ecosystem import fake_responses
from fake_anthropic import text, thinking, turn, use
from helpers import add
from olane import File, LaneFailedError, LaneNode, OlaneError
from olane.plugins.models.anthropic import AnthropicModel
from olane.plugins.models.openai import OpenAIModel, OpenAIResponsesModel


def png(name="a.png", side=10, size=0, content=b""):
    header = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + struct.pack(">II", 1, side)
    return File((header + content + name.encode()).ljust(size, b"\0"), name)


def pdf(name="a.pdf", size=0, content=b""):
    return File((b"%PDF-1.7\n" + content + name.encode()).ljust(size, b"\0"), name)


class Claude:
    files_in = staticmethod(fake_anthropic.files_in)

    def __init__(self, api):
        self.api, self.model = api, AnthropicModel()

    def says(self, words):
        return turn(thinking("Hm."), text(words))

    def calls(self, *wanted):
        return turn(thinking("Hm."), *(use(*each) for each in wanted))


class Gpt:
    files_in = staticmethod(fake_openai.files_in)
    says = staticmethod(fake_openai.says)
    calls = staticmethod(fake_openai.calls)

    def __init__(self, api):
        self.api, self.model = api, OpenAIModel("some-model")


class Responses:
    files_in = staticmethod(fake_responses.files_in)
    says = staticmethod(fake_responses.says)
    calls = staticmethod(fake_responses.calls)

    def __init__(self, api):
        self.api, self.model = api, OpenAIResponsesModel("some-model")


@pytest.fixture
async def responses(openai_api):
    vendor = Responses(openai_api)
    yield vendor
    await vendor.model.close()


@pytest.fixture
async def claude(api):
    vendor = Claude(api)
    yield vendor
    await vendor.model.close()


@pytest.fixture
async def gpt(openai_api):
    vendor = Gpt(openai_api)
    yield vendor
    await vendor.model.close()


@pytest.fixture(params=["claude", "gpt", "responses"])
def chosen(request):
    return request.getfixturevalue(request.param)


async def agent(host, vendor, *tools, **options):
    return await host.start(LaneNode("o://agent", tools=tools, model=vendor.model, **options))


def last_files(vendor):
    return vendor.files_in(vendor.api.requests[-1])


def history_in(request):
    return request.get("input") or request["messages"]


def last_text(vendor):
    return json.dumps(history_in(vendor.api.requests[-1]))


def returning(*files):
    left = list(files)

    def fetch() -> File:
        return left.pop(0)

    return fetch


async def test_files_of_the_user_and_of_tools_arrive_whole_and_the_prefix_stays(host, chosen):
    files = [png(size=500_001), pdf(), png("b.png"), pdf("b.pdf", size=200_000)]
    node = await agent(host, chosen, returning(*files[2:]))
    chosen.api.script = [
        chosen.calls(("fetch", {})),
        chosen.calls(("fetch", {}), ("missing", {})),
        chosen.says("Seen."),
        chosen.says("Still."),
    ]
    await node.run("Look.", files=files[:2], thread="t")
    lane = await node.run("And now?", thread="t")
    assert last_files(chosen) == [file.data for file in files]
    before, after = chosen.api.requests[-2:]
    assert history_in(after)[: len(history_in(before))] == history_in(before)
    assert (after["tools"], after.get("system")) == (before["tools"], before.get("system"))
    assert lane.usage.cache_read_tokens > lane.usage.input_tokens / 2


@pytest.mark.parametrize(
    ("make", "why"),
    [
        (lambda: File(b"RIFF\0\0\0\0WAVE", "a.wav", "audio/wav"), "takes text files, PDFs"),
        (lambda: png(size=7_500_001), "up to 7,500,000 bytes, got 7,500,001"),
        (lambda: png(side=8001), "up to 8,000 pixels a side, got 8,001"),
        (lambda: pdf(size=22_500_001), "a PDF of up to 22,500,000 bytes"),
    ],
)
async def test_a_file_past_a_limit_is_refused_before_anything_runs(host, claude, make, why):
    with pytest.raises(OlaneError, match=why):
        await (await agent(host, claude)).run("Look.", files=[make()])
    assert not claude.api.requests


async def test_openai_has_its_own_limits(host, gpt):
    node = await agent(host, gpt)
    with pytest.raises(OlaneError, match="up to 20,000,000 bytes"):
        await node.run("Look.", files=[png(size=20_000_001)])
    gpt.api.script = [gpt.says("Seen.")]
    assert (await node.run("Look.", files=[png(side=8001)])).result == "Seen."


async def test_files_at_the_limit_fit_and_more_do_not_end_the_thread(host, claude):
    node = await agent(host, claude)
    files = [png(f"{number}.png", side=8000, size=7_500_000) for number in range(3)]
    with pytest.raises(LaneFailedError, match="in 4 files, and this model takes up to 22,500,000"):
        await node.run("Look.", files=[*files, png()], thread="t")
    assert not claude.api.requests
    claude.api.script = [claude.says("Three.")]
    await node.run("And now?", thread="t")
    assert last_files(claude) == [file.data for file in files]
    assert '\\"a.png\\" is left out' in last_text(claude)


async def test_the_oldest_files_make_room_and_then_the_prefix_stays_again(host, claude):
    files = [png(f"{number}.png", side=2001) for number in range(23)]
    node = await agent(host, claude)
    claude.api.script = lambda _: claude.says("Seen.")
    shown = []
    for file in files:
        lane = await node.run("Look.", files=[file], thread="t")
        shown.append(len(last_files(claude)))
    assert shown == [*range(1, 21), 10, 11, 12]
    assert last_files(claude) == [file.data for file in files[-12:]]
    assert last_text(claude).count("is left out") == 11
    assert last_text(claude).count('"signature"') == 2
    assert lane.usage.cache_read_tokens > lane.usage.input_tokens * 0.8


async def test_a_tools_file_makes_room_in_the_middle_of_a_lane(host, claude):
    first, second = pdf(size=12_000_000), pdf("b.pdf", size=12_000_000)
    claude.api.script = [*[claude.calls(("fetch", {}))] * 2, claude.says("Seen.")]
    await (await agent(host, claude, returning(first, second))).run("Look.")
    assert last_files(claude) == [second.data]


async def test_an_unreadable_file_fails_its_own_turn_and_no_later_one(host, chosen):
    node = await agent(host, chosen)
    chosen.api.script = lambda _: chosen.says("Seen.")
    good = [png("before.png"), png("after.png")]
    await node.run("Look.", files=good[:1], thread="t")
    with pytest.raises(LaneFailedError, match=r"Could not process|unsupported image"):
        await node.run("Look.", files=[pdf(content=b"corrupt")], thread="t")
    await node.run("Never mind.", thread="t")
    await node.run("Look.", files=good[1:], thread="t")
    assert last_files(chosen) == [file.data for file in good]
    assert "left out: the API refused" in last_text(chosen)
    assert not [each for each in chosen.api.refusals if "signature" in str(each)[:100]]
    chosen.api.refusals.clear()


async def test_an_unreadable_file_from_a_tool_is_left_out_once_for_the_lane(host, chosen):
    node = await agent(host, chosen, returning(png(content=b"corrupt"), png("b.png")))
    chosen.api.script = [*[chosen.calls(("fetch", {}))] * 2, chosen.says("Seen.")]
    await node.run("Look.", files=[pdf()])
    assert last_files(chosen) == [pdf().data, png("b.png").data]
    assert len(chosen.api.refusals) == 1
    chosen.api.refusals.clear()


async def test_a_first_turn_too_long_for_the_context_does_not_end_the_thread(host, claude):
    node = await agent(host, claude)
    claude.api.script = lambda _: claude.says("Go on.")
    with pytest.raises(LaneFailedError, match="no longer fits"):
        await node.run("Look.", files=[pdf(content=b"(page)" * 1000)], thread="t")
    assert (await node.run("Never mind.", thread="t")).result == "Go on."
    assert set(claude.api.refusals) == {"prompt is too long"}
    claude.api.refusals.clear()


@pytest.mark.parametrize("tools", [(), (add,)])
async def test_a_given_history_and_its_forks_are_accepted(host, chosen, tools):
    history = [
        {"role": "assistant", "content": "Hello."},
        {"role": "assistant", "content": "", "calls": [{"name": "look up", "result": 1}]},
        {"role": "user", "content": "", "files": [png()]},
        {"role": "user", "content": "Well?"},
    ]
    chosen.api.script = lambda _: chosen.says("Fine.")
    node = await agent(host, chosen, *tools)
    await node.run("Go on.", chat_history=history, thread="t")
    lane = await node.run("And on.", thread="t")
    for step in (None, *range(1, len(lane.state.steps) + 1)):
        assert (await lane.fork(step=step)).result == "Fine."
        assert last_files(chosen) == [png().data]
        assert history_in(chosen.api.requests[-1])[-1]["role"] == "user"


async def test_a_node_without_tools_takes_a_handoff_with_calls_and_files(host, chosen):
    await host.start(LaneNode("o://billing", model=chosen.model))
    node = await agent(host, chosen, add, offer=["handoff"], reach=["o://billing/intent"])
    chosen.api.script = [
        chosen.calls(("add", {"a": 1, "b": 2})),
        chosen.calls(("handoff", {"to": "o://billing"})),
        chosen.says("Billing here."),
        chosen.says("Welcome."),
    ]
    assert (await node.run("Help.", files=[pdf()], thread="t")).result == "Billing here."
    assert "handoff" not in json.dumps(chosen.api.requests[-1].get("tools"))
    assert last_files(chosen) == [pdf().data]
    assert (await node.run("Thanks.", thread="t")).result == "Welcome."


@dataclass
class Verdict:
    reason: str


async def test_a_typed_result_grows(host, chosen):
    whole = {"reason": "It is a long story."}
    script = chosen.calls(("final_answer", whole))
    if isinstance(chosen, Gpt):
        pieces = ['{"reason": "It is', " a long", ' story."}']
        script = [fake_openai.part(0, each, "final_answer", "c") for each in pieces]
        script += fake_openai.says("", "tool_calls")
    chosen.api.script = [script]
    lane = await (await agent(host, chosen)).submit("Why?", output=Verdict)
    deltas = [event.data async for event in lane.events() if event.type == "delta"]
    outputs = [delta.output for delta in deltas if delta.output]
    assert len(outputs) > 2
    assert outputs[-1] == whole
    assert not any(delta.tool or delta.usage for delta in deltas)


async def test_a_dropped_stream_is_counted(host, claude):
    node = await agent(host, claude)
    claude.api.script = [turn(text("Hal"), fault="drop"), turn(text("Done.")), turn(text("Done."))]
    twice, once = await node.run("Go."), await node.run("Go.")
    assert twice.usage.input_tokens == 2 * once.usage.input_tokens


async def test_a_cancelled_stream_is_counted(host, claude):
    claude.api.script = [turn(text("Hal"), fault="hang")]
    lane = await (await agent(host, claude)).submit("Go.")
    async with asyncio.timeout(20):
        async for event in lane.events():
            if event.type == "delta":
                break
    await lane.cancel()
    assert (await host.lanes.load(lane.id)).usage.input_tokens > 0


async def test_usage_that_came_before_a_stream_broke_is_counted(host, gpt):
    gpt.api.script = [[{"choices": [], "usage": fake_openai.USAGE}], gpt.says("Done.")]
    assert (await (await agent(host, gpt)).run("Go.")).usage.input_tokens == 200
