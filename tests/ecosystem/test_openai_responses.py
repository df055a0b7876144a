"""The Responses API and Azure, through the real SDK."""

import json
import shutil
from contextlib import asynccontextmanager
from pathlib import Path

import fake_openai
import pytest
from fake_openai import KEY, failure
from msgspec.structs import replace

from ecosystem import fake_responses
from ecosystem.fake_responses import call, calls, message, reasoning, says, turn, web_search
from helpers import add
from olane import (
    Answer,
    Conversation,
    File,
    Host,
    LaneFailedError,
    LaneNode,
    LaneStatus,
    ModelError,
    OlaneError,
    tool,
)
from olane.plugins.models import _request
from olane.plugins.models.openai import OpenAIModel, OpenAIResponsesModel, _settings
from olane.records import Notice, Reply, ToolCall, ToolSpec, Usage

openai = pytest.importorskip("openai")
ADD = ("add", {"a": 1, "b": 2})
TOKEN = "eyJhbGciOiJub25lIn0.eyJzdWIiOiJ0ZXN0In0.dummy"
SPEC = ToolSpec("add", "Add.", '{"type": "object"}')


@pytest.fixture
async def run(host, openai_api):
    node = await host.start(LaneNode("o://maths", tools=[add]))

    async def run(*script, model="openai-responses:some-model"):
        openai_api.script = list(script)
        return await node.run("Add them.", model=model)

    return run


@pytest.fixture
async def gpt(openai_api):
    """Makes models that are on OpenAI itself, as far as they can tell."""
    async with openai_api.client_for_openai_itself() as client:
        yield lambda name="gpt-6-luna", **settings: OpenAIModel(name, client=client, **settings)


def ignore(_):
    pass


def kinds(request):
    return [item.get("type", item.get("role")) for item in request["input"]]


async def token():
    return TOKEN


ROUTES = {
    "OpenAI": (OpenAIModel, None, "/v1/responses"),
    "Responses": (OpenAIResponsesModel, None, "/v1/responses"),
    "Chat Completions": (OpenAIModel, None, "/v1/chat/completions"),
    "Azure": (OpenAIModel, {}, "/openai/deployments/shop/chat/completions"),
    "Azure with a deployment": (OpenAIModel, {"azure_deployment": "shop"}, "/openai/deployments/"),
    "Azure with Entra": (OpenAIModel, {"azure_ad_token_provider": token}, "/openai/deployments/"),
    "Azure's Responses": (OpenAIResponsesModel, {"azure_deployment": "shop"}, "/openai/responses"),
}


@pytest.mark.parametrize("route", ROUTES)
async def test_a_tool_a_file_an_approval_a_restart_and_a_follow_up(route, openai_api):
    model_class, azure, path = ROUTES[route]
    speech = fake_responses if "responses" in path else fake_openai
    invoice, refunds = File(b"%PDF-1.7 invoice", "invoice.pdf"), []

    @tool(requires_approval=True)
    def refund(cents: int) -> str:
        refunds.append(cents)
        return "refunded"

    @asynccontextmanager
    async def application():
        if route == "OpenAI":
            client = openai_api.client_for_openai_itself()
        elif azure is None:
            client = openai.AsyncOpenAI(api_key=KEY, base_url=openai_api.url)
        else:
            client = openai_api.azure_client(**azure)
        async with client, Host(model=model_class("shop", client=client), adopt=False) as host:
            await host.start(LaneNode("o://shop", tools=[add, refund]))
            yield host

    openai_api.script = [
        speech.calls(ADD),
        speech.calls(("refund", {"cents": 3})),
        speech.says("Refunded."),
        speech.says("Three cents."),
    ]
    async with application() as host:
        lane = await host.lanes.run("Refund it.", "o://shop", files=[invoice])
        assert (lane.status, refunds) == (LaneStatus.WAITING, [])
    async with application() as host:
        await (await host.lanes.load(lane.id)).approve()
        lane = await host.lanes.resume(lane.id)
        later = await lane.follow_up("How much?")

    assert (lane.result, later.result, refunds) == ("Refunded.", "Three cents.", [3])
    assert lane.usage == Usage(300, 21, 180)
    assert all(each.startswith(path) for each in openai_api.paths)
    assert set(openai_api.keys) == {TOKEN if "Entra" in route else KEY}
    assert all(speech.files_in(each) == [invoice.data] for each in openai_api.requests)
    field = "input" if speech is fake_responses else "messages"
    histories = [each[field] for each in openai_api.requests]
    assert all(histories[-1][: len(each)] == each for each in histories), "the cache's prefix"
    if speech is fake_responses:
        assert kinds(openai_api.requests[-1]).count("reasoning") == 3


async def test_a_current_model_takes_tools(run, gpt):
    lane = await run(calls(ADD, ADD), says("It is 3."), model=gpt())
    assert (lane.state.model, lane.sequence[1].result) == ("openai:gpt-6-luna", [3, 3])


async def test_a_gateway_that_wants_responses_is_told_how_to_get_them(run):
    with pytest.raises(LaneFailedError, match="openai-responses:MODEL@URL"):
        await run(model="openai:gpt-6-luna")


async def test_a_hosted_tool_goes_back_as_it_came_and_its_searches_are_counted(
    run, gpt, openai_api
):
    source = {"type": "url_citation", "url": "https://example.org", "start_index": 0}
    first = turn(
        *(reasoning(), message("I will look.", "commentary")),
        *(reasoning(), web_search(), web_search("open_page")),
        *(message("One and two.", "commentary", [source]), call(*ADD)),
    )
    lane = await run(first, says("3"), model=gpt(hosted_tools=[{"type": "web_search"}]))
    assert (lane.result, lane.usage.web_searches) == ("3", 1)
    request = openai_api.requests[1]
    assert request["tools"][-1] == {"type": "web_search"}
    sent = fake_responses.events(request, first, 1, "first")
    *_, completed = sent
    came = [
        {k: v for k, v in each.items() if v is not None} for each in completed["response"]["output"]
    ]
    assert request["input"][1:-1] == came


async def test_a_summary_has_no_tools_and_no_tool_choice(gpt, openai_api):
    openai_api.script = [says("Short."), fake_openai.says("Short.")]
    settings = {"tool_choice": "auto", "hosted_tools": [{"type": "web_search"}]}
    for model in (gpt(**settings), OpenAIModel("m", **settings)):
        await model.reply(Conversation("", (), [Notice("Sum up.")], aside=True), ignore)
        await model.close()
        assert not {"tools", "tool_choice"} & set(openai_api.requests[-1])


async def test_reasoning_that_can_no_longer_be_read_is_left_out_once(run, openai_api):
    lane = await run(calls(ADD), says("3"))
    openai_api.organization, openai_api.requests = "second", []
    openai_api.script = [calls(ADD), says("3 again")]
    assert (await lane.follow_up("Again?")).result == "3 again"
    assert [kinds(each).count("reasoning") for each in openai_api.requests] == [2, 0, 1]


@pytest.mark.parametrize(
    "reply",
    [
        turn(reasoning()),
        turn(reasoning(), message("")),
        turn(reasoning(), call("add", '{"a": 1'), status="incomplete"),
        turn(reasoning() | {"encrypted_content": None}, call(*ADD)),
        turn(call(*ADD), reasoning()),
    ],
    ids=["only reasoning", "no words", "cut", "not encrypted", "reasoning last"],
)
async def test_reasoning_that_the_api_would_refuse_does_not_go_back(run, openai_api, reply):
    assert (await run(reply, says("3"))).result == "3"
    assert "reasoning" not in kinds(openai_api.requests[1])


async def test_a_reply_that_middleware_changed_goes_back_as_changed(gpt, openai_api):
    openai_api.script = [turn(reasoning(), message("It is hunter2."), call(*ADD)), says("3")]
    model, conversation = gpt(), Conversation("", (SPEC,), [Notice("Add.")])
    reply = await model.reply(conversation, ignore)
    assert "hunter2" not in reply.native
    conversation.messages += [
        replace(reply, text="It is […]."),
        (Answer(reply.calls[0], "3", False),),
    ]
    await model.reply(conversation, ignore)
    assert openai_api.requests[1]["input"][1] == {"role": "assistant", "content": "It is […]."}


@pytest.mark.parametrize("speaker", ["anthropic:claude-sonnet-5-6", "openai:other", ""])
@pytest.mark.parametrize("native", [[{"type": "thinking"}], {"reasoning_content": "Theirs."}])
async def test_any_model_can_follow_another_in_one_conversation(gpt, openai_api, speaker, native):
    asked = ToolCall("toolu_" + "x" * 70, "add", "{}")
    reply = Reply("", (asked,), native=json.dumps(native), model=speaker)
    conversation = Conversation("", (SPEC,), [Notice("Add."), reply, (Answer(asked, "3", False),)])
    openai_api.script = [says("3"), says("3"), fake_openai.says("3")]
    models = [gpt(), gpt("gpt-6-sol")] + [OpenAIModel("m")] * bool(speaker)
    for model in models:
        assert (await model.reply(conversation, ignore)).model == model.name
        await model.close()
    assert [each["model"] for each in openai_api.requests][:2] == ["gpt-6-luna", "gpt-6-sol"]
    assert "Theirs" not in json.dumps(openai_api.requests)


@pytest.mark.parametrize(
    "fault",
    [
        failure(503),
        turn(message("Half"), status=None),
        turn(message("Half"), status="failed", error={"code": "server_error", "message": "Oops"}),
        [{"type": "error", "code": "rate_limit_exceeded", "message": "Slow down"}],
        [{"type": "response.output_item.added"}],
    ],
)
async def test_a_passing_fault_is_retried(run, fault):
    assert (await run(fault, says("Whole."))).result == "Whole."


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (turn(status="failed", error={"code": "invalid_prompt", "message": "Flagged"}), "Flagged"),
        ([{"type": "error", "error": {"code": "insufficient_quota", "message": "Pay"}}], "Pay"),
        (turn(status="incomplete", incomplete_details={"reason": "content_filter"}), "refused"),
        (turn(message("") | {"content": [{"type": "refusal", "refusal": "No way"}]}), "No way"),
        (turn(status="failed", error={"code": "context_length_exceeded"}), "context window"),
    ],
)
async def test_a_lasting_fault_fails_at_once(run, openai_api, fault, words):
    with pytest.raises(LaneFailedError, match=words):
        await run(fault)
    assert len(openai_api.requests) == 1


async def test_a_token_that_a_server_quotes_is_not_shown(openai_api):
    openai_api.script = [failure(403, f"{TOKEN} lacks a role")]
    async with openai_api.azure_client(azure_ad_token_provider=token) as client:
        model = OpenAIModel("shop", client=client)
        with pytest.raises(ModelError, match=r"\(403\): \[key\] lacks a role.*req_17"):
            await model.reply(Conversation("", (), [Notice("Hello.")]), ignore)


async def test_a_deployment_that_never_reasons_is_asked_for_reasoning_only_once(run, openai_api):
    refusal = failure(400, "Encrypted content is not supported with this model.", param="include")
    await run(refusal, turn(message("3")))
    await run(turn(message("3")))
    assert ["include" in each for each in openai_api.requests] == [True, False, False]


@pytest.mark.parametrize("window", [4096, None], ids=["cut", "fixed count"])
async def test_a_server_of_responses_that_cuts_the_prompt_is_found_out(openai_api, window):
    def script(request):
        tokens = min(len(json.dumps(request).split()), window or 100)
        return turn(message("A guess."), usage={"input_tokens": tokens})

    openai_api.script = script
    model = OpenAIResponsesModel("m")
    reply = await model.reply(Conversation("", (), [Notice("word " * 9000)]), ignore)
    await model.close()
    assert reply.stop == ("overflow" if window else "end")


async def test_a_lane_outlives_a_token_provider_that_fails(run, openai_api):
    outcomes = [TOKEN, RuntimeError("The session has expired."), TOKEN]

    def provider():
        if isinstance(outcome := outcomes.pop(0), Exception):
            raise outcome
        return outcome

    async with openai_api.azure_client(azure_ad_token_provider=provider) as client:
        model = OpenAIResponsesModel("shop", client=client)
        assert (await run(calls(ADD), says("3"), model=model)).result == "3"
    assert not outcomes


@pytest.mark.parametrize("model_class", [OpenAIModel, OpenAIResponsesModel])
async def test_each_message_is_encoded_once(run, model_class, monkeypatch):
    encoded, encode = [], _request.json_bytes
    monkeypatch.setattr(_request, "json_bytes", lambda value: encoded.append(1) or encode(value))
    speech = fake_openai if model_class is OpenAIModel else fake_responses
    model = model_class("m")
    await run(*[speech.calls(ADD)] * 8, speech.says("3"), model=model)
    await model.close()
    assert len(encoded) <= 3 + 8 * 3


async def test_settings_in_the_words_of_chat_completions_are_translated(run, gpt, openai_api):
    settings = {"reasoning_effort": "none", "max_tokens": 99, "verbosity": "low", "temperature": 0}
    await run(says("3"), model=gpt(**settings, extra_body={"user": "me"}))
    expected = {"reasoning": {"effort": "none"}, "max_output_tokens": 99, "user": "me"}
    expected |= {"text": {"verbosity": "low"}, "temperature": 0}
    assert expected.items() <= openai_api.requests[0].items()


async def test_a_setting_that_only_chat_completions_has_still_works(run, gpt, openai_api):
    await run(fake_openai.says("3"), model=gpt("gpt-5.4", seed=7, max_tokens=99))
    assert openai_api.paths == ["/v1/chat/completions"]
    assert {"seed": 7, "max_completion_tokens": 99}.items() <= openai_api.requests[0].items()


@pytest.mark.parametrize(
    ("model", "settings", "words"),
    [
        ("gpt-6-luna", {"temprature": 0}, "Did you mean.*temperature"),
        ("gpt-6-luna", {"temperature": 0}, "while it reasons"),
        ("gpt-5.4", {"top_p": 0.5, "reasoning": {"effort": "low"}}, "while it reasons"),
        ("gpt-5.4", {"temperature": 3}, "from 0 to 2"),
        ("gpt-6-luna", {"max_tokens": 5}, "from 16"),
        ("gpt-6-luna", {"reasoning_effort": "hard"}, "one of none"),
        ("gpt-6-luna", {"reasoning": "high"}, "must be an object"),
        ("gpt-6-astra", {"reasoning_effort": "none"}, "always reasons"),
        ("gpt-4.1", {"reasoning_effort": "low"}, "does not reason"),
        ("gpt-6-luna", {"seed": 7}, "Only Chat Completions has 'seed'"),
        ("gpt-6-luna", {"truncation": "auto"}, "drop a lane's intent"),
        ("gpt-6-luna", {"previous_response_id": "r"}, "The lane decides"),
        ("gpt-6-luna", {"hosted_tools": {"type": "web_search"}}, "must be a list"),
        ("gpt-6-luna", {"hosted_tools": [{"type": "mcp"}]}, "cannot record"),
        ("m@http://localhost:8000/v1", {"timeout": 5}, "client=AsyncOpenAI"),
        ("m@http://localhost:8000/v1", {"extra_body": {"stream": False}}, "The lane decides"),
        ("m@http://localhost:8000/v1", {"stop": {"a"}}, "JSON"),
        ("m@http://localhost:8000/v1", {"context_tokens": "32k"}, "whole number"),
    ],
)
def test_a_setting_that_would_be_refused_is_refused_at_once(model, settings, words):
    with pytest.raises((TypeError, OlaneError), match=words):
        OpenAIModel(model, **settings)


def test_the_settings_that_are_passed_on_are_those_of_the_sdk():
    from openai.types.chat.completion_create_params import CompletionCreateParamsBase
    from openai.types.responses.response_create_params import ResponseCreateParamsBase

    chat = _settings._OF_BOTH | _settings._ONLY_OF_CHAT | _settings._RENAMED_IN_RESPONSES
    assert chat <= set(CompletionCreateParamsBase.__annotations__)
    responses = _settings._OF_BOTH | _settings._OF_RESPONSES
    assert responses <= set(ResponseCreateParamsBase.__annotations__)


@pytest.mark.parametrize("has_prices", [True, False])
def test_the_context_window_is_the_models_own_and_no_part_of_its_identity(has_prices, monkeypatch):
    if not has_prices:
        monkeypatch.setattr("olane.plugins.prices._published.is_installed", lambda: False)
    names = ["gpt-6-luna", "gpt-5.4-mini", "gpt-4o", "gpt-6-luna@http://localhost:8000/v1"]
    windows = [OpenAIModel(name).context_tokens for name in names]
    assert windows == [1_050_000, 400_000, 128_000, 128_000]
    assert "context_tokens" not in OpenAIModel("gpt-6-luna").identity()
    assert OpenAIModel("gpt-6-luna", context_tokens=9000).context_tokens == 9000


async def test_a_lane_that_the_release_began_on_chat_completions_resumes(gpt, openai_api, tmp_path):
    store = shutil.copy(Path(__file__).parent / "fixtures" / "openai-1.sqlite", tmp_path)
    refunds = []

    @tool(requires_approval=True)
    def refund(cents: int) -> str:
        refunds.append(cents)
        return "refunded"

    openai_api.script = [says("Refunded."), says("Five cents.")]
    model = gpt("gpt-5.4", max_completion_tokens=99)
    async with Host(model=model, store=f"sqlite:///{store}", adopt=False) as host:
        await host.start(LaneNode("o://shop", tools=[refund]))
        await (await host.lanes.load("job")).approve()
        lane = await host.lanes.resume("job")
        later = await lane.follow_up("How much?")
    assert (lane.state.start.version, refunds) == (1, [5])
    assert (lane.result, later.result) == ("Refunded.", "Five cents.")
    assert kinds(openai_api.requests[0]) == ["user", "function_call", "function_call_output"]
