"""Claude's settings, hosted tools, and the blocks that must go back as they came."""

import json
import typing
from decimal import Decimal

import anthropic
import pytest
from attrs import evolve
from msgspec.structs import replace

from fake_anthropic import KEY, cited, failure, found, search, text, thinking, turn, use
from helpers import add, types
from olane import (
    Conversation,
    ErrorCode,
    Host,
    LaneFailedError,
    LaneNode,
    Middleware,
    OlaneError,
    tool,
)
from olane.plugins.models.anthropic import AnthropicModel, _settings
from olane.plugins.models.anthropic._family import family_of
from olane.records import Notice, Reply, ToolCall, Usage
from olane.testing import ScriptedModel

DONE = turn(text("Done."))
ADDING = use("add", {"a": 1, "b": 2})
SEARCH = [{"type": "web_search_20250305", "max_uses": 3}]


@pytest.fixture
async def agent(api):
    async with Host(store="memory:") as host:

        def start(*tools, middleware=(), **settings):
            model = AnthropicModel(**settings)
            return host.start(
                LaneNode("o://agent", tools=tools, model=model, middleware=middleware)
            )

        yield start


def kinds(message):
    return [block["type"] for block in message["content"]]


async def test_a_search_that_pauses_goes_back_unchanged_and_is_counted(api, agent):
    api.script = [
        turn(thinking("Look."), text("I will look."), search(1, "tea"), found(1), search(2, "pot"))
        | {"stop": "pause_turn"},
        turn(found(2), cited(" It is 47 euros.")),
        DONE,
    ]
    lane = await (await agent(hosted_tools=SEARCH)).run("Price?")
    await lane.follow_up("Thanks.")

    assert lane.result == "I will look. It is 47 euros."
    assert lane.usage.web_searches == 2
    assert api.requests[0]["tools"][-1] == SEARCH[0] | {"name": "web_search"}
    _, paused, rest, _ = api.requests[2]["messages"]
    assert paused["content"][2:] == [search(1, "tea"), found(1), search(2, "pot")]
    assert rest["content"] == [found(2), cited(" It is 47 euros.")]


async def test_searches_have_a_price(api, agent):
    pytest.importorskip("genai_prices")
    api.script = [turn(text("Wait."), search(1, "a"), found(1), text("Done.")), DONE]
    node = await agent(hosted_tools=SEARCH)
    searching, plain = await node.run("Go."), await node.run("Go.")

    assert searching.result == "Wait.\n\nDone."
    assert searching.cost > Decimal("0.01") > plain.cost


async def test_a_search_beside_a_call_survives_a_restart(api, tmp_path):
    api.script = [
        turn(search(1, "tea"), ADDING, container={"id": "container_1"}),
        turn(found(1), text("Done.")),
    ]
    store = f"sqlite:///{tmp_path}/lanes.db"
    tools = [tool(add, requires_approval=True)]
    async with Host(store=store, model=f"anthropic hosted_tools={json.dumps(SEARCH)}") as host:
        lane = await (await host.start(LaneNode("o://agent", tools=tools))).run("Go.")
    async with Host(store=store, adopt=False) as host:
        await host.start(LaneNode("o://agent", tools=tools))
        await (await host.lanes.load(lane.id)).approve()
        assert (await host.lanes.resume(lane.id)).result == "Done."

    assert kinds(api.requests[1]["messages"][1]) == ["server_tool_use", "tool_use"]
    assert api.requests[1]["container"] == "container_1"


async def test_a_search_that_was_cut_short_is_not_sent_back(api, agent):
    api.script = [turn(text("Wait."), search(1, "tea"), stop="max_tokens"), DONE]
    assert (await (await agent(hosted_tools=SEARCH)).run("Go.")).result == "Done."


async def test_a_turn_that_ended_while_it_was_paused_can_be_followed(api, agent):
    api.script = [turn(text("Wait."), search(1, "tea"), stop="pause_turn"), DONE]
    with pytest.raises(LaneFailedError) as caught:
        await (await agent(hosted_tools=SEARCH)).run("Go.", max_cycles=1)

    assert (await caught.value.lane.follow_up("Go on.", max_cycles=5)).result == "Done."
    assert "server_tool_use without" in api.refusals.pop()


async def test_a_tool_with_a_hosted_tools_name_is_refused(api, agent):
    node = await agent(tool(add, name="web_search"), hosted_tools=SEARCH)
    with pytest.raises(LaneFailedError, match="has the name of a hosted tool"):
        await node.run("Go.")


async def test_a_summary_has_no_hosted_tools_and_no_tool_choice(api):
    api.script = [DONE]
    model = AnthropicModel(hosted_tools=SEARCH, tool_choice={"type": "auto"})
    await model.reply(Conversation("", (), [Notice("Sum up.")], aside=True), lambda _: None)
    await model.close()
    assert not {"tools", "tool_choice"} & set(api.requests[0])


async def test_blank_text_between_thoughts_keeps_its_place(api, agent):
    api.script = [turn(thinking("One."), text(""), thinking("Two."), ADDING), DONE]
    await (await agent(add)).run("Go.")
    assert api.requests[1]["messages"][1]["content"][1] == text(" ")


class ChangesThePast(Middleware):
    """From the second request on. Each request is a new conversation, as after a restart."""

    name = "changes"

    async def model(self, request, proceed):
        first, *rest = request.conversation.messages
        messages = [Notice("Changed.") if rest else first, *rest]
        return await proceed(
            evolve(request, conversation=evolve(request.conversation, messages=messages))
        )


async def test_thinking_that_the_api_refuses_is_left_out_once_and_for_good(api, agent):
    api.script = [turn(thinking(str(number)), ADDING) for number in range(3)] + [DONE]
    lane = await (await agent(add, middleware=[ChangesThePast()])).run("Go.")

    assert lane.result == "Done."
    assert [api.refusals.pop(), *api.refusals] == ["invalid signature in thinking block"]
    turns = api.requests[-1]["messages"][1::2]
    assert [kinds(each)[0] for each in turns] == ["tool_use", "thinking", "thinking"]


async def test_a_reply_that_a_wrapper_redacted_does_not_go_back_as_it_was(api):
    api.script = [turn(thinking("Hm."), text("It is 4111.")), DONE]
    model = AnthropicModel()
    conversation = Conversation("", (), [Notice("Card?")])
    reply = await model.reply(conversation, lambda _: None)
    conversation.messages += [replace(reply, text="It is [card]."), Notice("Thanks.")]
    await model.reply(conversation, lambda _: None)
    await model.close()
    assert "4111" not in str(api.requests[1])


async def test_a_message_that_is_changed_in_place_is_sent_as_it_now_is(api):
    api.script = [DONE, DONE]
    model = AnthropicModel()
    conversation = Conversation("", (), [Notice("My card is 4111.")])
    await model.reply(conversation, lambda _: None)
    conversation.messages[:] = [Notice("My card is [card]."), Reply("Done."), Notice("Thanks.")]
    await model.reply(conversation, lambda _: None)
    await model.close()
    assert "4111" not in str(api.requests[1])


@pytest.mark.parametrize("before", [[], [turn(use("read"))]], ids=["an intent", "a result"])
async def test_a_refusal_says_why_and_its_cause_is_not_sent_again(api, agent, before):
    details = {"type": "refusal", "category": "cyber", "explanation": "It could do harm."}
    api.script = [*before, turn(text("I"), use("read"), stop="refusal", stop_details=details), DONE]
    node = await agent(tool(lambda: "the cause", name="read"))
    with pytest.raises(LaneFailedError, match=r"Category: cyber\. It could do harm") as caught:
        await node.run("Read." if before else "the cause")

    assert (await caught.value.lane.follow_up("Something else.")).result == "Done."
    assert "the cause" in str(api.requests[-2])
    assert "the cause" not in str(api.requests[-1])


async def test_a_spend_limit_is_not_tried_again(api, agent):
    said = "This request would exceed your account's monthly spend limit"
    api.script = [failure(429, "rate_limit_error", message=said)]
    with pytest.raises(LaneFailedError, match=said) as caught:
        await (await agent()).run("Go.")
    assert (caught.value.code, len(api.requests)) == (ErrorCode.NOT_AUTHORIZED, 1)


async def test_an_hours_cache_is_marked_throughout_and_counted(api, agent):
    api.script = [DONE]
    lane = await (await agent(cache_control={"ttl": "1h"})).run("Go.")
    assert lane.usage.cache_write_1h_tokens == lane.usage.cache_write_tokens > 0


async def test_caching_can_be_turned_off(api, agent):
    api.script = [DONE]
    await (await agent(cache_control=None)).run("Go.")
    assert "cache_control" not in str(api.requests)


async def test_betas_and_a_workspace_go_in_headers(api, agent):
    api.script = [DONE]
    await (await agent(betas=["one-2026", "two-2026"], workspace_id="wrkspc_1")).run("Go.")
    assert api.headers[0]["anthropic-beta"] == "one-2026,two-2026"
    assert api.headers[0]["anthropic-workspace-id"] == "wrkspc_1"


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"temperature": 0}, "no longer takes it"),
        ({"timeout": 5}, "option of the SDK's client"),
        ({"max_token": 5}, "Did you mean max_tokens"),
        ({"max_tokens": "5"}, "must be of type int"),
        ({"max_tokens": 0}, "1 or more"),
        ({"max_tokens": 200_000}, "up to 128,000"),
        ({"metadata": {"user_id": object()}}, "must be JSON"),
        ({"thinking": {}}, "thinking.type must be one of"),
        ({"thinking": {"type": "disabled"}}, "does not take"),
        ({"thinking": {"type": "enabled", "budget_tokens": 2000}}, "does not take"),
        ({"model": "claude-haiku-4-5", "thinking": {"type": "adaptive"}}, "does not take"),
        ({"model": "claude-haiku-4-5", "thinking": {"type": "enabled"}}, "1,024 or more"),
        ({"tool_choice": {"type": "any"}}, "one of auto, none"),
        ({"output_config": {"effort": "most"}}, "one of low"),
        ({"cache_control": {"ttl": "2h"}}, "one of 5m, 1h"),
        ({"betas": ["a\r\nb: c"]}, "goes in a header"),
        ({"hosted_tools": ["web_search"]}, "must be a list such as"),
        ({"hosted_tools": [{"type": "bash_20250124"}]}, "does not run bash"),
        ({"context_tokens": 0}, "above 0"),
    ],
)
def test_a_setting_that_cannot_work_is_refused_at_once(settings, said):
    with pytest.raises(OlaneError, match=said):
        AnthropicModel(**settings)


def test_the_choices_are_those_of_the_sdk():
    def choices(params, name):
        hint = typing.get_type_hints(params)[name]
        return {word for each in typing.get_args(hint) for word in typing.get_args(each) or [each]}

    types = anthropic.types
    base = types.message_create_params.MessageCreateParamsBase
    thoughts = typing.get_args(types.ThinkingConfigParam)
    for path, theirs in {
        "output_config.effort": choices(types.OutputConfigParam, "effort"),
        "service_tier": choices(base, "service_tier"),
        "speed": choices(base, "speed"),
        "thinking.type": set().union(*(choices(each, "type") for each in thoughts)),
    }.items():
        assert set(_settings._CHOICES[path]) == theirs - {type(None)}


def test_the_window_is_the_models_own_with_or_without_published_prices():
    pytest.importorskip("genai_prices")
    for model in typing.get_args(typing.get_args(anthropic.types.Model)[0]):
        assert AnthropicModel(model).context_tokens == family_of(model).context_tokens
    assert AnthropicModel().context_tokens == 1_000_000
    assert AnthropicModel("claude-haiku-4-5").context_tokens == 200_000
    assert AnthropicModel(context_tokens=5000).context_tokens == 5000


async def test_a_deprecated_model_is_named_in_the_log(api, agent, caplog):
    api.script = [DONE]
    await (await agent(model="claude-opus-4-5-20251101")).run("Go.")
    assert "claude-opus-4-5-20251101 is deprecated" in caplog.text


async def test_a_token_selects_claude_as_a_key_does(api, monkeypatch):
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    monkeypatch.setenv("ANTHROPIC_AUTH_TOKEN", KEY)
    api.script = [DONE]
    async with Host(store="memory:") as host:
        assert (await (await host.start(LaneNode("o://agent"))).run("Go.")).result == "Done."


async def test_input_that_is_counted_for_each_search_does_not_bring_on_a_summary(host):
    calls = (ToolCall("call_0", "add", '{"a": 1, "b": 2}'),)
    searching = Reply("word " * 20_000, calls, usage=Usage(input_tokens=300_000, web_searches=5))
    node = await host.start(LaneNode("o://agent", tools=[add]))
    lane = await node.run("Go.", model=ScriptedModel([searching, "Done."]))
    assert types(lane) == ["evaluate", "execute", "stop"]
