"""The adapter over pydantic-ai, through each provider's real SDK."""

import asyncio
import json
import os
import subprocess
import sys

import fake_openai
import fake_providers
import pytest
from fake_providers import KEY, PROVIDERS, SESSION_TOKEN, SIGNATURE, THOUGHT, Fails, Says
from msgspec.structs import replace
from test_model_schemas import BROKEN, SAME_MEANING, spec

import olane
from olane import (
    Answer,
    Conversation,
    ErrorCode,
    File,
    Host,
    LaneNode,
    LaneStatus,
    ModelError,
    OlaneError,
    tool,
)
from olane.plugins.models import pydantic_ai as adapter
from olane.records import Notice, Reply, ToolCall, ToolSpec, Usage
from olane.testing import ModelConformance

pytest.importorskip("pydantic_ai")

PDF = File(b"%PDF-1.4 an invoice", "invoice.pdf")
PAY = ToolSpec("pay", "Pay.", '{"type": "object", "properties": {"cents": {"type": "integer"}}}')


def on(*providers):
    return pytest.mark.parametrize("server", providers, indirect=True)


@pytest.fixture(autouse=True)
def no_real_credentials(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("AWS_", "GOOGLE_", "GEMINI_", "MISTRAL_")):
            monkeypatch.delenv(name)
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"):
        monkeypatch.setenv(name, os.devnull)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")


@pytest.fixture(params=PROVIDERS)
async def server(request):
    """`server.model()` makes a model that talks to it."""
    sdk, server_class, build = PROVIDERS[request.param]
    pytest.importorskip(sdk)
    made = []

    def model(*arguments, **settings):
        made.append(adapter.PydanticAIModel(build(server.url, *arguments), **settings))
        return made[-1]

    with server_class() as server:
        server.model = model
        server.provider = request.param
        yield server
        for each in made:
            await each.close()
    assert server.refusals == []


async def ask(model, *messages, tools=(PAY,), deltas=None):
    conversation = Conversation("Be brief.", tools, list(messages or [Notice("Hello.")]))
    return await model.reply(conversation, ([] if deltas is None else deltas).append)


async def error_of(server, turn, **settings):
    server.script = [turn]
    with pytest.raises(ModelError) as caught:
        await ask(server.model(**settings))
    assert len(server.requests) == 1, "only the lane may retry"
    return caught.value


class TestConformance(ModelConformance):
    @pytest.fixture
    def make_model(self, server):
        def make(turns):
            server.script = lambda request: turns[min(server.turns_taken(request), len(turns) - 1)]
            return server.model()

        return make


async def test_a_lane_with_a_tool_a_file_an_approval_a_restart_and_a_follow_up(server, tmp_path):
    paid = []

    @tool(requires_approval=True)
    def pay(cents: int) -> str:
        """Pay an invoice."""
        paid.append(cents)
        return "Receipt 17"

    server.script = [[("pay", {"cents": 4700})], "It is paid.", "Its number is 17."]
    store = f"sqlite:///{tmp_path / 'lanes.db'}"
    async with Host(model=server.model(), store=store) as host:
        shop = await host.start(LaneNode("o://shop", tools=[pay]))
        lane = await shop.run("Pay this.", files=[PDF])
        assert (lane.status, paid) == (LaneStatus.WAITING, [])
    async with Host(model=server.model(), store=store, adopt=False) as host:
        await host.start(LaneNode("o://shop", tools=[pay]))
        await (await host.lanes.load(lane.id)).approve()
        lane = await host.lanes.resume(lane.id)
        follow_up = await lane.follow_up("Which receipt?")
    assert (lane.result, follow_up.result, paid) == ("It is paid.", "Its number is 17.", [4700])
    assert lane.usage == Usage(200, 14, 120)
    assert lane.cost > 0
    assert [server.files(request) for request in server.requests] == [[PDF.data]] * 3
    for request in map(json.dumps, server.requests[1:]):
        assert "Receipt 17" in request
        assert (SIGNATURE in request and THOUGHT in request) or server.provider == "mistral"
    stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert b"Receipt 17" in stored
    assert KEY.encode() not in stored


async def test_it_streams_text_arguments_and_usage(server):
    server.script = [Says("I will pay.", [("pay", {"cents": 5})])]
    deltas = []
    reply = await ask(server.model(), deltas=deltas)
    assert [delta.text for delta in deltas if delta.text] == ["I", " will", " pay."]
    pieces = [delta.arguments for delta in deltas if delta.tool == "pay"]
    assert json.loads("".join(pieces)) == {"cents": 5}
    assert len(pieces) == (2 if server.provider == "bedrock" else 1)
    assert [delta.usage for delta in deltas if delta.usage][-1] == reply.usage == Usage(100, 7, 60)


async def test_a_stream_that_just_ends_is_no_answer(server):
    error = await error_of(server, Says("You owe 4", breaks_off=True))
    assert error.retry_after == 0


@on("gemini")
async def test_the_tokens_of_a_broken_stream_are_reported(server):
    server.script = [Says("You owe 4", breaks_off=True)]
    deltas = []
    with pytest.raises(ModelError):
        await ask(server.model(), deltas=deltas)
    assert [delta.usage for delta in deltas if delta.usage] == [Usage(100, 0, 60)]


@pytest.mark.parametrize(
    ("server", "finish", "stop"),
    [
        ("gemini", "MAX_TOKENS", "cut"),
        ("gemini", "SAFETY", "refused"),
        ("gemini", "MALFORMED_FUNCTION_CALL", "invalid"),
        ("gemini", "OTHER", "invalid"),
        ("bedrock", "max_tokens", "cut"),
        ("bedrock", "guardrail_intervened", "refused"),
        ("bedrock", "model_context_window_exceeded", "overflow"),
        ("mistral", "length", "cut"),
        ("mistral", "model_length", "overflow"),
    ],
    indirect=["server"],
)
async def test_finish_reasons(server, finish, stop):
    server.script = [Says("Well", finish=finish)]
    assert (await ask(server.model())).stop == stop


@pytest.mark.parametrize(("status", "kind"), [(429, "ThrottlingException"), (503, "UNAVAILABLE")])
async def test_a_transient_error_has_the_servers_words_and_pause(server, status, kind):
    error = await error_of(server, Fails(status, "Try later", kind, {"retry-after": "7"}))
    assert error.retry_after == 7
    assert f"({status}: Try later)" in error.message


@on("gemini")
async def test_gemini_gives_its_pause_in_the_body(server):
    details = [{"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": "34s"}]
    error = await error_of(server, Fails(429, "Slow down", "RESOURCE_EXHAUSTED", details=details))
    assert error.retry_after == 34


@on("bedrock")
async def test_other_users_of_a_boto3_client_keep_their_retries(server):
    theirs = fake_providers.bedrock(server.url)
    adapter.PydanticAIModel(theirs)
    server.script = [Fails(503, "Try later", "ServiceUnavailableException"), "Hello."]
    messages = [{"role": "user", "content": [{"text": "Hello."}]}]
    response = await asyncio.to_thread(
        theirs.client.converse_stream, modelId="m", messages=messages
    )
    response["stream"].close()
    assert len(server.requests) == 2


BAD_KEY = [{"@type": "type.googleapis.com/google.rpc.ErrorInfo", "reason": "API_KEY_INVALID"}]


@pytest.mark.parametrize(
    ("server", "turn"),
    [
        ("gemini", Fails(400, f"API key not valid: {KEY}", "INVALID_ARGUMENT", details=BAD_KEY)),
        ("vertex", Fails(401, f"Token not valid: {KEY}", "UNAUTHENTICATED")),
        ("mistral", Fails(401, f"Key not valid: {KEY}")),
        (
            "bedrock",
            Fails(
                403,
                f"Signature not valid:\nx-amz-security-token:{SESSION_TOKEN}\n",
                "InvalidSignatureException",
            ),
        ),
    ],
    indirect=["server"],
)
async def test_a_bad_key_is_final_and_is_not_quoted(server, turn):
    error = await error_of(server, turn)
    assert (error.code, error.retry_after) == (ErrorCode.INVALID_CREDENTIALS, None)
    assert "not valid" in error.message
    assert "0123456789" not in error.message
    assert error.__cause__ is None


async def test_a_bad_request_is_final(server):
    error = await error_of(server, Fails(400, "No such thing", server.refusal_kind))
    assert error.retry_after is None
    assert "400: No such thing" in error.message


@pytest.mark.parametrize(
    ("server", "message"),
    [
        ("gemini", "The input token count (9) exceeds the maximum number of tokens allowed (8)."),
        ("bedrock", "Input is too long for requested model."),
        ("mistral", "Prompt contains 9 tokens, too large for model with 8 maximum context length"),
    ],
    indirect=["server"],
)
async def test_an_overflow(server, message):
    server.script = [Fails(400, message, server.refusal_kind)]
    assert (await ask(server.model())).stop == "overflow"


async def test_a_server_that_is_down_is_a_transient_error(server):
    model = server.model()
    server.__exit__()
    with pytest.raises(ModelError, match="could not be reached") as caught:
        await ask(model)
    assert caught.value.retry_after == 0


async def test_a_garbled_stream_is_a_transient_error(server):
    server.stream = lambda turn: b"data: {this is no JSON at all\n\n"
    assert (await error_of(server, "Hello.")).retry_after == 0


LOOP = {
    "type": "object",
    "properties": {"left": {"$ref": "#"}, "right": {"$ref": "#/$defs/a", "minProperties": 1}},
    "required": ["left"],
    "$defs": {"a": {"type": "object", "properties": {"a": {"$ref": "#/$defs/a"}}}},
}


async def send_odd_schemas(server, model):
    schemas = [*(case[0] for case in SAME_MEANING.values()), *BROKEN, LOOP]
    server.script = ["Fine."]
    tools = tuple(spec(schema, f"odd_{number}") for number, schema in enumerate(schemas))
    assert (await ask(model, tools=tools)).text == "Fine."
    assert '"right"' in json.dumps(server.requests[0])


async def test_no_odd_schema_fails_a_request(server):
    await send_odd_schemas(server, server.model())


@on("bedrock")
async def test_nor_for_a_model_whose_references_pydantic_ai_inlines(server):
    await send_odd_schemas(server, server.model("us.amazon.nova-pro-v1:0"))


@on("gemini")
async def test_references_that_multiply_do_not_blow_up_a_request(server):
    levels = {
        f"d{n}": {"properties": {side: {"$ref": f"#/$defs/d{n + 1}"} for side in "abc"}}
        for n in range(30)
    }
    server.script = ["Fine."]
    await ask(server.model(), tools=(spec({"$ref": "#/$defs/d0", "$defs": levels}),))
    assert len(json.dumps(server.requests[0])) < 100_000


@on("gemini", "bedrock")
async def test_names_that_the_api_would_refuse(server):
    def call_the_tool(request):
        (name,) = {each for each in json.dumps(request).split('"') if each.startswith("t_3d")}
        return [(name, {})]

    server.script = call_the_tool
    made_up = ToolCall("1", "no such tool!", "{}")
    messages = [Notice("Print."), Reply("", (made_up,)), (Answer(made_up, "Unknown.", True),)]
    reply = await ask(server.model(), *messages, tools=(replace(PAY, name="3d_print"),))
    assert [call.name for call in reply.calls] == ["3d_print"]


@on("bedrock")
async def test_blank_text_beside_a_call_does_not_go_back(server):
    server.script = [Says(" ", [("pay", {})]), "Done."]
    model = server.model()
    first = await ask(model)
    reply = await ask(model, Notice("Pay."), first, (Answer(first.calls[0], "Paid.", False),))
    assert reply.text == "Done."
    assert SIGNATURE in json.dumps(server.requests[1])


@on("gemini")
async def test_a_reply_that_middleware_changed_goes_back_as_changed(server):
    server.script = [Says("Card 4111.", [("pay", {"cents": 4111})]), "Done."]
    model = server.model()
    first = await ask(model)
    assert "4111" not in first.native.replace(first.calls[0].id, "")
    call = replace(first.calls[0], arguments="{}")
    changed = replace(first, text="Card.", calls=(call,))
    await ask(model, Notice("Pay."), changed, (Answer(call, "Paid.", False),))
    assert "4111" not in json.dumps(server.requests[1]["contents"]).replace(call.id, "")


@on("gemini")
async def test_a_fallback_from_bedrock_to_gemini_in_mid_lane(server):
    pytest.importorskip("boto3")

    def pay(cents: int) -> str:
        """Pay."""
        return "Receipt 17"

    with fake_providers.FakeBedrock() as first:
        first.script = [[("pay", {"cents": 5})], Fails(503, "Down", "ServiceUnavailableException")]
        server.script = ["It is paid."]
        models = [adapter.PydanticAIModel(fake_providers.bedrock(first.url)), server.model()]
        async with Host(model=models, store="memory:") as host:
            lane = await (await host.start(LaneNode("o://shop", tools=[pay]))).run("Pay.")
    assert lane.result == "It is paid."
    assert SIGNATURE not in json.dumps(server.requests)
    assert THOUGHT not in json.dumps(server.requests)


async def test_a_typed_answer_and_a_follow_up(server):
    server.script = [[("final_answer", {"cents": 47})], "Yes."]
    output = {"type": "object", "properties": {"cents": {"type": "integer"}}}
    async with Host(model=server.model(), store="memory:") as host:
        lane = await (await host.start(LaneNode("o://shop"))).run("How much?", output=output)
        assert lane.result == {"cents": 47}
        assert (await lane.follow_up("Sure?", output=None)).result == "Yes."


@on("gemini", "vertex")
async def test_a_hosted_search_is_offered_counted_and_not_run_here(server):
    from pydantic_ai import WebSearchTool

    server.script = [Says("Tea is dear.", searched_for="tea price"), "Yes."]
    model = server.model(hosted_tools=[WebSearchTool()])
    reply = await ask(model)
    assert (reply.text, reply.calls, reply.usage.web_searches) == ("Tea is dear.", (), 1)
    assert any("googleSearch" in each for each in server.requests[0]["tools"])
    assert (await ask(model, Notice("Tea?"), reply, Notice("Sure?"))).text == "Yes."
    assert model.identity() != server.model().identity()


@pytest.mark.parametrize(
    ("server", "takes_it"), [("gemini", True), ("bedrock", False)], indirect=["server"]
)
async def test_sound_goes_only_where_it_is_taken(server, takes_it):
    sound = File(b"RIFF\xff\xff\0\0WAVEfmt \0\0", "call.wav")
    server.script = ["A greeting."]
    async with Host(model=server.model(), store="memory:") as host:
        node = await host.start(LaneNode("o://ear"))
        if takes_it:
            await node.run("What is this?", files=[sound])
        else:
            with pytest.raises(OlaneError, match=r"cannot take the file 'call\.wav'"):
                await node.run("What is this?", files=[sound])
    assert list(map(server.files, server.requests)) == ([[sound.data]] if takes_it else [])


@on("bedrock")
async def test_a_thread_outlives_the_limit_of_five_documents_and_an_unreadable_one(server):
    files = [File(b"%PDF-1.4 number " + bytes([number]), "a.pdf") for number in range(7)]

    def script(request):
        if files[5].data in server.files(request):
            return Fails(400, "The document is damaged", "ValidationException")
        return "Read."

    server.script = script
    async with Host(model=server.model(), store="memory:") as host:
        node = await host.start(LaneNode("o://reader"))
        for file in files[:5]:
            await node.run("Read.", files=[file], thread="t")
        with pytest.raises(OlaneError, match="The document is damaged"):
            await node.run("Read.", files=[files[5]], thread="t")
        assert (await node.run("Read.", files=[files[6]], thread="t")).result == "Read."
    assert files[6].data in server.files(server.requests[-1])


@on("bedrock")
@pytest.mark.parametrize(("settings", "is_cached"), [({}, True), ({"cache": False}, False)])
async def test_prompts_are_cached_unless_told_otherwise(server, settings, is_cached):
    server.script = ["Hello."]
    await ask(server.model(**settings))
    assert ("cachePoint" in json.dumps(server.requests[0])) == is_cached


@on("vertex")
async def test_settings_are_sent_and_the_identity_has_no_key(server):
    headers = {"x-route": "blue-route", "x-api-token": "hidden-value"}
    model = server.model(max_tokens=500, extra_headers=headers, timeout=30)
    server.script = ["Hello."]
    await ask(model)
    assert server.requests[0]["generationConfig"]["maxOutputTokens"] == 500
    assert model.name == "pydantic-ai:google-cloud:gemini-3.8-flash"
    assert model.context_tokens >= 1_000_000
    identity = dict(model.identity())
    assert list(identity.pop("route")) == ["x-route"]
    assert identity == {
        "api": "GoogleModel",
        "endpoint": server.url,
        "project": "shop",
        "location": "europe-west4",
        "max_tokens": 500,
    }
    with pytest.raises(TypeError, match="temperature"):
        server.model(temperature=0.5)  # this model would ignore it


@on("bedrock")
def test_what_cannot_work_is_refused_at_construction(server):
    from pydantic_ai import WebSearchTool

    server.model(
        bedrock_request_metadata={"team": "shop"}, temperature=1, cache={"retention": "1h"}
    )
    with pytest.raises(TypeError, match="Did you mean temperature"):
        server.model(temprature=1)
    for name in ("seed", "google_safety_settings", "max_retries", "api_key"):
        with pytest.raises(TypeError, match=name):
            server.model(**{name: 1})
    wrong = {"thinking": "lwo", "max_tokens": "many", "context_tokens": 0, "hosted_tools": "web"}
    for name, value in wrong.items():
        with pytest.raises(TypeError, match=name):
            server.model(**{name: value})
    with pytest.raises(TypeError, match="does not host WebSearchTool"):
        server.model(hosted_tools=[WebSearchTool()])


@pytest.mark.parametrize(
    ("name", "problem"),
    [
        ("gemini-3.8-flash", "pydantic-ai:PROVIDER:MODEL"),
        ("gogle:gemini-3.8-flash", "Did you mean 'google:"),
        ("google:gemini-3.8-flash", "GOOGLE_API_KEY"),
        ("ollama:qwen3", "openai:MODEL@"),
    ],
)
def test_a_name_that_cannot_work_says_why(name, problem):
    with pytest.raises(OlaneError, match=problem):
        adapter.PydanticAIModel(name)


def test_a_key_with_a_line_break_is_refused_and_not_quoted(monkeypatch):
    monkeypatch.setenv("GOOGLE_API_KEY", "first-half\nsecond-half")
    with pytest.raises(ModelError, match="line break") as caught:
        adapter.PydanticAIModel("google:gemini-3.8-flash")
    assert "half" not in str(caught.value)


async def test_a_model_that_cannot_stream():
    from pydantic_ai.messages import ModelResponse, TextPart
    from pydantic_ai.models import Model

    class Whole(Model):
        model_name = system = "whole"

        async def request(self, *_):
            return ModelResponse([TextPart("All at once.")])

    deltas = []
    reply = await ask(adapter.PydanticAIModel(Whole()), deltas=deltas)
    assert [delta.text for delta in deltas] == [reply.text] == ["All at once."]


@on("gemini")
async def test_one_named_model_serves_two_event_loops(server, monkeypatch):
    monkeypatch.setenv("GOOGLE_API_KEY", KEY)
    monkeypatch.setenv("GOOGLE_GEMINI_BASE_URL", server.url)
    server.script = lambda _: "Hello."
    model = adapter.PydanticAIModel("google:gemini-3.8-flash")
    runs = [asyncio.to_thread(olane.run, "Hi.", model=model, store="memory:") for _ in range(2)]
    assert [lane.result for lane in await asyncio.gather(*runs)] == ["Hello."] * 2


ONLY_THE_SERVER = """
import sys, threading, olane
port, others = int(sys.argv[1]), []

def audit(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        address = arguments[1] if event == "socket.connect" else arguments[:2]
        if address not in (("127.0.0.1", port), (b"127.0.0.1", port)):
            others.append(address)
            raise OSError("Only the test's server may be reached.")

sys.addaudithook(audit)
assert "pydantic_ai" not in sys.modules
from pydantic_ai import _display, _version_check
_display.display_agent_banner = lambda **_: others.append("the banner")
_version_check.start_version_check = lambda _: others.append("the version check")
print(olane.run("Hi.", model="pydantic-ai:google:gemini-3.8-flash", store="memory:").result)
assert not others, others
"""


@on("gemini")
def test_by_name_it_talks_to_the_provider_and_to_nobody_else(server):
    server.script = ["Hello."]
    variables = {"GOOGLE_API_KEY": KEY, "GOOGLE_GEMINI_BASE_URL": server.url}
    kept = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    command = [sys.executable, "-c", ONLY_THE_SERVER, str(server.server_port)]
    done = subprocess.run(command, env=kept | variables, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("Hello.\n", "")


@on("gemini")
async def test_instrumenting_pydantic_ais_agents_exports_no_prompt_of_ours(server):
    trace = pytest.importorskip("opentelemetry.sdk.trace")
    from pydantic_ai import Agent, InstrumentationSettings

    started = []
    processor = trace.SpanProcessor()
    processor.on_start = lambda span, **_: started.append(span)
    provider = trace.TracerProvider()
    provider.add_span_processor(processor)
    server.script = ["Hello."]
    Agent.instrument_all(InstrumentationSettings(tracer_provider=provider))
    try:
        await ask(server.model())
    finally:
        Agent.instrument_all(False)
    assert started == []


@on("gemini", "bedrock")
async def test_a_signed_reply_goes_back_with_its_text_and_arguments(server):
    server.script = [Says("I will pay.", [("pay", {"cents": 5}), ("pay", {"cents": 6})]), "Done."]
    model = server.model()
    first = await ask(model)
    await ask(model, Notice("Pay."), first, tuple(Answer(c, "Paid.", False) for c in first.calls))
    sent = json.dumps(server.requests[1])
    places = [sent.index(each) for each in (THOUGHT, "I will pay.", '"cents": 5', '"cents": 6')]
    assert places == sorted(places)
    assert SIGNATURE in sent


async def test_an_overflow_in_mid_lane_leads_to_a_summary(server):
    def look() -> str:
        """Look."""
        return "A long view. " * 100

    too_long = Fails(413, "Too large", server.refusal_kind)
    server.script = [*[[("look", {})]] * 3, too_long, "I looked three times.", "Done."]
    async with Host(model=server.model(), store="memory:") as host:
        lane = await (await host.start(LaneNode("o://ear", tools=[look]))).run("Look.")
    assert lane.result == "Done."
    assert "I looked three times." in json.dumps(server.requests[-1])


@on("bedrock")
async def test_bedrock_by_name(server, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "dummy")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", KEY)
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
    server.script = ["Hello."]
    async with Host(model="pydantic-ai:bedrock:us.amazon.nova-pro-v1:0", store="memory:") as host:
        assert host.model().identity()["endpoint"] == server.url
        assert host.model().context_tokens == 300_000
        assert (await (await host.start(LaneNode("o://shop"))).run("Hi.")).result == "Hello."


async def test_chat_completions_with_interleaved_calls_and_repeated_ids(openai_api):
    """Most of pydantic-ai's other providers are this one model class."""
    paid = []

    def pay(cents: int) -> str:
        """Pay."""
        paid.append(cents)
        return "Paid."

    openai_api.script = [
        fake_openai.calls(("pay", {"cents": 1}), ("pay", {"cents": 2})),
        fake_openai.calls(("pay", {"cents": 3})),
        fake_openai.says("Done."),
    ]
    async with Host(model="pydantic-ai:openai-chat:some-model", store="memory:") as host:
        lane = await (await host.start(LaneNode("o://shop", tools=[pay]))).run("Pay.")
    assert (lane.result, sorted(paid)) == ("Done.", [1, 2, 3])


async def test_a_hosted_mcp_servers_token_is_in_no_identity_and_no_error(openai_api, monkeypatch):
    from pydantic_ai import MCPServerTool

    hosted = MCPServerTool(
        id="crm",
        url="https://example.com/mcp",
        authorization_token="first-hidden",
        headers={"x-api-key": "second-hidden"},
    )
    with fake_providers.FakeMistral() as echoing:
        echoing.check = lambda *_: None
        echoing.script = [Fails(400, "It refused first-hidden and second-hidden")]
        monkeypatch.setenv("OPENAI_BASE_URL", echoing.url)
        model = adapter.PydanticAIModel("openai:gpt-6-luna", hosted_tools=[hosted])
        with pytest.raises(ModelError, match=r"It refused \[key\] and \[key\]"):
            await ask(model)
        await model.close()
    assert "example.com" in str(model.identity())
    assert "hidden" not in str(model.identity())


@on("gemini")
async def test_settings_in_the_name_reach_a_host_that_knows_only_the_journal(
    server, monkeypatch, tmp_path
):
    @tool(requires_approval=True)
    def pay() -> str:
        """Pay."""
        return "Paid."

    monkeypatch.setenv("GOOGLE_API_KEY", KEY)
    monkeypatch.setenv("GOOGLE_GEMINI_BASE_URL", server.url)
    server.script = [[("pay", {})], "Done."]
    name = 'pydantic-ai:google:gemini-3.8-flash max_tokens=500 hosted_tools=[{"kind":"web_search"}]'
    store = f"sqlite:///{tmp_path / 'lanes.db'}"
    async with Host(model=name, store=store) as host:
        lane = await (await host.start(LaneNode("o://shop", tools=[pay]))).run("Pay.")
    async with Host(store=store, adopt=False) as host:
        await host.start(LaneNode("o://shop", tools=[pay]))
        await (await host.lanes.load(lane.id)).approve()
        assert (await host.lanes.resume(lane.id)).result == "Done."
    assert server.requests[1]["generationConfig"]["maxOutputTokens"] == 500
    assert any("googleSearch" in each for each in server.requests[1]["tools"])
