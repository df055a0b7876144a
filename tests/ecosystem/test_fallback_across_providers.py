"""One conversation that moves between Claude and GPT, through both real SDKs."""

import copy
from decimal import Decimal

import fake_openai
import pytest
from attrs import evolve

from fake_anthropic import failure, text, thinking, turn, use
from helpers import add
from olane import Host, LaneNode, Model, Price
from olane.plugins.models.anthropic import AnthropicModel
from olane.plugins.models.openai import OpenAIModel
from olane.records import Notice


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


async def test_a_spare_of_the_same_provider_is_asked_under_its_own_name(api):
    api.script = [failure(529, "overloaded_error"), turn(text("Hello."))]
    models = ["anthropic:claude-opus-5-6", "anthropic:claude-sonnet-5-6"]
    async with Host(store="memory:", model=models) as host:
        await (await host.start(LaneNode("o://agent"))).run("Hi.")
    assert [f"anthropic:{request['model']}" for request in api.requests] == models


@pytest.mark.parametrize("copier", [copy.copy, evolve])
async def test_a_wrapper_that_changes_a_copy_sends_every_turn_and_repeats_no_call(api, copier):
    class Redacting(Model):
        name = "redacting"
        inner = AnthropicModel()

        async def reply(self, conversation, emit):
            changed = copier(conversation)
            changed.messages = [
                Notice("Add [hidden].") if isinstance(each, Notice) else each
                for each in conversation.messages
            ]
            return await self.inner.reply(changed, emit)

        async def close(self):
            await self.inner.close()

    api.script = [turn(thinking("Hm."), use("add", {"a": 1, "b": 2})), turn(text("3"))]
    async with Host(store="memory:", model=Redacting()) as host:
        await (await host.start(LaneNode("o://agent", tools=[add]))).run("Add my PIN.")
    assert [len(request["messages"]) for request in api.requests] == [1, 3]
    assert "PIN" not in str(api.requests)
