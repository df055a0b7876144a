"""`openai:MODEL`, through the real SDK."""

import json
import socket

import pytest
from fake_openai import KEY, FakeOpenAI, calls, chunk, failure, part, says

from helpers import add
from olane import Conversation, ErrorCode, Host, LaneFailedError, LaneNode, ModelError, OlaneError
from olane.plugins.models.openai import OpenAIModel
from olane.plugins.schedules import schedule
from olane.records import Notice, Usage

openai = pytest.importorskip("openai")


@pytest.fixture
async def run(host, openai_api):
    node = await host.start(LaneNode("o://maths", tools=[add]))

    async def run(*script, model="openai:some-model", **options):
        openai_api.script = list(script)
        return await node.run("Add them.", model=model, **options)

    return run


async def ask(model):
    try:
        return await model.reply(Conversation("", (), [Notice("Hello.")]), lambda _: None)
    finally:
        await model.close()


async def test_parallel_calls_get_their_answers_and_tokens_are_counted(run, openai_api):
    lane = await run(calls(("add", {"a": 1, "b": 2}), ("add", {"a": 1})), says("It is 3."))
    assert lane.result == "It is 3."
    assert lane.usage == Usage(200, 14, 120)
    first, second = openai_api.requests
    good, bad = second["messages"][-2:]
    assert good == {"role": "tool", "tool_call_id": "call_0", "content": "3"}
    assert "'b'" in json.loads(bad["content"])["error"]
    assert second["messages"][:2] == first["messages"]
    assert openai_api.keys == [KEY, KEY]


@pytest.mark.parametrize(
    "pieces",
    [
        [part(0, '{"a":1,"b":2}', "add", "x"), part(0, '{"a":3,"b":4}', "add", "y")],
        [part(None, '{"a":1,"b":2}', "add", "x"), part(None, '{"a":3,"b":4}', "add", "y")],
        [part(0, '{"a":1,"b":2}', "add"), part(1, {"a": 3, "b": 4}, "add")],
        [
            part(0, '{"a":1,', "add", "x"),
            part(0, '"b":2}', "add", "x"),
            part(1, '{"a":3,"b":4}', "add", "x"),
        ],
    ],
    ids=["one index", "no index", "no id and an object", "name and id repeated"],
)
async def test_calls_are_told_apart_however_a_server_numbers_them(run, pieces):
    lane = await run([*pieces, chunk("stop")], says("Done."))
    assert lane.sequence[1].result == [3, 7]


async def test_a_call_that_is_cut_short_does_not_run(run):
    lane = await run([part(0, '{"a":1,"b":2}', "add", "x"), chunk("length")], says("Sorry."))
    assert lane.state.calls["1.1"].attempt is None


async def test_reasoning_goes_back_with_its_calls_and_is_not_the_answer(run, openai_api):
    thought = chunk(reasoning_content="Add first.")
    lane = await run([thought, *calls(("add", {"a": 1, "b": 2}))], [thought, *says("3")])
    assert lane.result == "3"
    assert openai_api.requests[1]["messages"][2]["reasoning_content"] == "Add first."


@pytest.mark.parametrize(
    "fault",
    [
        failure(429),
        failure(503),
        [chunk(content="Half")],
        [chunk(content="Half"), {"error": {"message": "Overloaded"}}],
        [chunk(content="Half"), "{not json"],
        ["[1]"],
    ],
)
async def test_a_passing_fault_is_retried_with_no_doubled_text(run, fault):
    assert (await run(fault, says("Whole."))).result == "Whole."


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (failure(401, f"Incorrect key {KEY}"), "refused the API key"),
        (failure(429, "No credit", code="insufficient_quota"), "No credit"),
        (failure(404, "No such model"), "ends in /v1"),
        ([chunk(refusal="I will not."), chunk("stop")], "I will not"),
        (says("Half", "content_filter"), "refused"),
        (says("Half", "abort"), "'abort'"),
    ],
)
async def test_a_lasting_fault_fails_at_once_and_never_shows_the_key(run, openai_api, fault, words):
    with pytest.raises(LaneFailedError, match=words) as caught:
        await run(fault)
    assert KEY not in str(caught.value)
    assert len(openai_api.requests) == 1


@pytest.mark.parametrize(
    "fault",
    [
        failure(400, "Too long", code="context_length_exceeded"),
        failure(400, "Too long", type="exceed_context_size_error"),
        failure(400, "This model's maximum context length is 4096 tokens."),
    ],
)
async def test_a_full_context_is_an_overflow(openai_api, fault):
    openai_api.script = [fault]
    assert (await ask(OpenAIModel("m"))).stop == "overflow"


async def test_a_named_server_never_gets_the_key_of_another(run, monkeypatch):
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", f"X-Gateway: {KEY}\nauthorization: Bearer {KEY}")
    monkeypatch.setenv("OPENAI_ORG_ID", KEY)
    with FakeOpenAI() as other:
        other.script = [says("Hello.")]
        lane = await run(model=f"openai:org/some-model:8b@{other.url}/")
    assert other.requests[0]["model"] == "org/some-model:8b"
    assert KEY not in other.headers
    assert lane.state.start.model == f"openai:org/some-model:8b@{other.url}"


async def test_the_name_keeps_the_server_and_none_of_its_secrets(openai_api, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", openai_api.url.replace("//", "//me:hush@") + "?key=hush")
    name = OpenAIModel("m").name
    assert name == f"openai:m@{openai_api.url}"
    monkeypatch.delenv("OPENAI_BASE_URL")
    assert OpenAIModel("m").name == "openai:m"
    assert OpenAIModel(name.removeprefix("openai:")).name == name


async def test_a_given_client_and_settings_are_used(openai_api):
    openai_api.script = [failure(500), says("Hello.")]
    async with openai.AsyncOpenAI(base_url=openai_api.url, api_key="own") as client:
        model = OpenAIModel("m", client=client, temperature=0, parallel_tool_calls=False)
        with pytest.raises(ModelError):
            await ask(model)  # the lane retries, and the SDK must not
        assert (await ask(model)).text == "Hello."
    assert (openai_api.keys[0], openai_api.requests[0]["temperature"]) == ("own", 0)


async def test_a_server_that_is_down_is_named():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{deaf.getsockname()[1]}/v1"
        with pytest.raises(ModelError, match=f"{url} could not be reached") as caught:
            await ask(OpenAIModel(f"m@{url}"))
    assert caught.value.code is ErrorCode.FAILED_TO_DIAL_TARGET


def test_mistakes_in_the_set_up_are_named(monkeypatch):
    for name in ("", "m@localhost:11434/v1"):
        with pytest.raises(OlaneError, match="Name the model"):
            OpenAIModel(name)
    with pytest.raises(ModelError, match="Set OPENAI_API_KEY"):
        OpenAIModel("m")._new_client()
    with pytest.raises(TypeError, match="client=AsyncOpenAI"):
        OpenAIModel("m", api_key="x")
    monkeypatch.setenv("OPENAI_BASE_URL", "localhost:11434")
    with pytest.raises(OlaneError, match="must look like"):
        OpenAIModel("m")


async def test_a_password_in_a_named_url_is_never_stored_or_dropped_in_silence(
    openai_api, tmp_path, monkeypatch
):
    monkeypatch.delenv("OPENAI_BASE_URL")
    model = "openai:m@" + openai_api.url.replace("//", "//me:hush@")
    store = f"sqlite:///{tmp_path}/lanes.db"
    async with Host(store=store, adopt=False) as host:
        await host.start(LaneNode("o://desk"))
        lane = await host.lanes.enqueue("Hello.", "o://desk", model=model)
        with pytest.raises(OlaneError, match="cannot have a password"):
            await schedule(host, "daily", "Hello.", "o://desk", cron="@daily", model=model)
    async with Host(store=store, adopt=False) as host:
        await host.start(LaneNode("o://desk"))
        with pytest.raises(OlaneError, match="password_or_query_in_url"):
            await host.lanes.resume(lane.id)
