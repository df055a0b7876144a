"""One conversation that moves between Claude and GPT, through both real SDKs."""

from decimal import Decimal

import fake_openai

from fake_anthropic import failure, text, thinking, turn, use
from helpers import add
from olane import Host, LaneNode, Price
from olane.plugins.models.anthropic import AnthropicModel
from olane.plugins.models.openai import OpenAIModel


async def test_each_provider_carries_on_from_the_other(api, openai_api, monkeypatch):
    """Both servers refuse a request that breaks their rules, such as a changed thinking block."""
    monkeypatch.setattr("olane._values.outages._FIRST_PAUSE_MS", 0)
    api.script = [
        turn(thinking("Hm."), use("add", {"a": 1, "b": 2})),
        failure(529, "overloaded_error", retry_after="0"),
        turn(thinking("So."), text("It is 7.")),
    ]
    openai_api.script = [fake_openai.calls(("add", {"a": 3, "b": 4}))]
    claude, gpt = AnthropicModel(), OpenAIModel("some-model")
    claude.price = Price(input=0, output=1_000)
    gpt.price = Price(input=0, output=100_000)
    async with Host(store="memory:", model=[claude, gpt]) as host:
        lane = await (await host.start(LaneNode("o://agent", tools=[add]))).run("Add.")
    replies = [step.reply for step in lane.sequence if step.reply]
    assert [reply.model for reply in replies] == [claude.name, gpt.name, claude.name]
    assert api.requests[-1]["messages"][1]["content"][0]["type"] == "thinking"
    assert "Hm." not in str(openai_api.requests)
    assert (lane.result, lane.cost) == ("It is 7.", Decimal("0.72"))
