"""Spans, as the real SDK gets them."""

import asyncio
import json
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import pytest

from helpers import Gate, add
from olane import Call, Host, LaneFailedError, LaneNode, Middleware, ModelError, tool
from olane.plugins.otel import Telemetry
from olane.plugins.transports.zeromq.leader import Leader
from olane.records import Reply, Usage
from olane.testing import FunctionModel, ScriptedModel

SECRET = "the-customer's-secret"


@tool(read_only=True)
def look_up(name: str) -> str:
    if name == SECRET:
        raise LookupError(f"Nobody is called {name}.")
    return f"{SECRET} \ud83d"


@pytest.fixture
def provider():
    provider = pytest.importorskip("opentelemetry.sdk.trace").TracerProvider()
    yield provider
    provider.shutdown()


@pytest.fixture
def spans(provider):
    """A function that gives the finished spans, in the order in which they began."""
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

    exporter = InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    return lambda: sorted(exporter.get_finished_spans(), key=lambda span: span.start_time)


@pytest.fixture
def shop(provider):
    @asynccontextmanager
    async def shop(turns, *tools, content=False, **options):
        plugins = [Telemetry(provider, content=content)]
        async with Host(model=ScriptedModel(turns), plugins=plugins, **options) as host:
            yield await host.start(LaneNode("o://shop", tools=tools))

    return shop


def python(code, *arguments):
    command = [sys.executable, "-c", code, *arguments]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


async def test_a_lane_is_one_tree_under_the_applications_span(shop, spans, provider):
    turns = [[("add", {"a": 1, "b": 2})] * 2, Reply("3", usage=Usage(30, 5, 20, 4))]
    async with shop(turns, add) as node:
        with provider.get_tracer("application").start_as_current_span("request"):
            lane = await node.run("Add.")
    request, agent, *inner = spans()
    assert agent.name == "invoke_agent o://shop"
    assert agent.parent.span_id == request.context.span_id
    assert [span.name for span in inner] == [
        *("chat scripted", "execute_tool add", "execute_tool add", "chat scripted")
    ]
    assert {span.parent.span_id for span in inner} == {agent.context.span_id}
    assert agent.attributes["olane.lane.cid"] == lane.cid
    assert inner[2].attributes["gen_ai.tool.call.id"] == lane.sequence[0].reply.calls[1].id
    assert inner[0].attributes["gen_ai.response.finish_reasons"] == ("tool_call",)
    for span in (agent, inner[-1]):
        assert span.attributes["gen_ai.usage.input_tokens"] == 30
    assert inner[-1].attributes["gen_ai.usage.cache_read.input_tokens"] == 20
    assert inner[-1].attributes["gen_ai.usage.cache_write.input_tokens"] == 4
    assert not [name for name in agent.attributes if "cache" in name or "provider" in name]


async def test_a_conversation_keeps_its_id_through_follow_ups_and_a_threads_turns(shop, spans):
    model = FunctionModel(lambda _: "Hi.", name="openai-responses:m")
    async with shop([]) as node:
        first = await node.run("Hi.", model=model)
        third = await (await first.follow_up("And?")).follow_up("And?")
        fork = await third.fork()
        await fork.follow_up("And?")
        for scope in ("one", "one", "other"):
            await node.run("Hi.", model=model, thread="chat", scope=scope)
    chats = [span.attributes for span in spans() if span.name == "chat m"]
    ids = [each["gen_ai.conversation.id"] for each in chats]
    assert ids[:5] == [first.id] * 3 + [fork.id] * 2
    assert ids[5] == ids[6] != ids[7]
    assert chats[2]["olane.lane.id"] == third.id
    assert {each["gen_ai.provider.name"] for each in chats} == {"openai"}


async def test_a_provider_has_the_name_that_the_conventions_give_it(shop, spans):
    async with shop([]) as node:
        await node.run("Hi.", model=FunctionModel(lambda _: "Hi.", name="anthropic-bedrock:opus"))
    assert spans()[1].attributes["gen_ai.provider.name"] == "aws.bedrock"


async def test_each_try_of_a_fallback_order_is_a_span_of_its_own_model(shop, spans):
    down = FunctionModel(lambda _: ModelError("Busy.", retry_after=0), name="one:large")
    async with shop([]) as node:
        await node.run("Hi.", model=[down, FunctionModel(lambda _: "Hi.", name="other:small")])
    assert [(span.name, span.attributes["gen_ai.provider.name"]) for span in spans()[1:]] == [
        ("chat large", "one"),
        ("chat small", "other"),
    ]


async def test_every_gen_ai_attribute_is_one_of_the_conventions(shop, spans):
    from opentelemetry.semconv._incubating.attributes import gen_ai_attributes

    async with shop([[("add", {"a": 1, "b": 2})], "3"], add, content=True) as node:
        await node.run("Add.")
    used = {name for span in spans() for name in span.attributes if name.startswith("gen_ai.")}
    assert len(used) > 15
    used.remove("gen_ai.usage.cache_write.input_tokens")  # renamed since that package's last copy
    assert used <= {each for each in vars(gen_ai_attributes).values() if isinstance(each, str)}


@pytest.mark.parametrize("content", [False, True])
async def test_content_is_left_out_unless_it_is_asked_for(shop, spans, content):
    turns = [[("look_up", {"name": SECRET}), ("look_up", {"name": "x"})], SECRET]
    async with shop(turns, look_up, content=content) as node:
        await node.run(SECRET, context=SECRET, scope={"tenant": SECRET})
    assert [SECRET in span.to_json() for span in spans()] == [content] * 5
    for span in spans():
        "".join(map(str, span.attributes.values())).encode()
    if content:
        (told,) = json.loads(spans()[-1].attributes["gen_ai.input.messages"])
        assert [each["type"] for each in told["parts"]] == ["tool_call_response"] * 2


async def test_failures_are_errors_with_a_type(shop, spans):
    turns = [[("look_up", {"name": SECRET})], ModelError("Busy.", retry_after=0.001)]
    async with shop(turns, look_up) as node:
        with pytest.raises(LaneFailedError):
            await node.run("Look.")
    failed = [span.attributes["error.type"] for span in spans() if not span.status.is_ok]
    assert failed == ["model", "LookupError", "INVALID_RESPONSE", "INVALID_RESPONSE"]


async def test_waiting_and_cancelling_are_not_errors(shop, spans):
    @tool(read_only=True)
    async def confirm(call: Call) -> str:
        return await call.ask("Sure?")

    gate = Gate()
    async with shop([[("confirm", {})], [("block", {})]], confirm, gate.tool) as node:
        lane = await node.run("Go.")
        await lane.answer("Yes.")
        await gate.entered.wait()
        await lane.cancel()
    assert all(span.status.is_ok for span in spans())
    stretches = [span.attributes for span in spans() if span.name.startswith("invoke_agent")]
    assert [each["olane.lane.status"] for each in stretches] == ["waiting", "cancelled"]
    assert {span.attributes["gen_ai.conversation.id"] for span in spans()} == {lane.id}


async def test_a_lane_that_spans_two_processes_is_one_trace(shop, spans, tmp_path):
    """Out with a tool call, back with its inner call, and out again with a sub-lane."""

    @tool(read_only=True)
    def note() -> None:
        pass

    script, file, pipe = Path(__file__).with_name("otel_peer.py"), tmp_path / "spans", -1
    async with Leader():
        peer = await asyncio.create_subprocess_exec(
            sys.executable, script, file, stdin=pipe, stdout=pipe
        )
        try:
            assert await peer.stdout.readline() == b"ready\n"
            async with shop([[("investigate", {})], "Done."], note, transport="ipc") as node:
                lane = await node.run("Look into it.", reach=["o://depot"])
        finally:
            await peer.communicate(b"")
            peer.stdin.close()
    assert lane.sequence[1].calls[0].result.value == '"It weighs 3."'
    here = [json.loads(span.to_json()) for span in spans()]
    there = [json.loads(line) for line in file.read_text().splitlines()]
    assert len({span["context"]["trace_id"] for span in here + there}) == 1
    by_id = {span["context"]["span_id"]: span for span in here + there}
    path = [next(span for span in there if span["name"] == "scales")]
    while path[-1]["parent_id"]:
        path.append(by_id[path[-1]["parent_id"]])
    assert [span["name"] for span in path[:3]] == [
        *("scales", "execute_tool weigh", "invoke_agent o://depot")
    ]
    assert [(span["name"], span["kind"]) for span in path[-2:]] == [
        ("execute_tool investigate", "SpanKind.CLIENT"),
        ("invoke_agent o://shop", "SpanKind.INTERNAL"),
    ]


async def test_a_trace_crosses_the_a2a_bridge(spans, provider):
    pytest.importorskip("a2a")
    from olane.plugins import a2a

    model, token = ScriptedModel(["Hello."]), "a-token-of-some-length"
    async with Host(model=model, plugins=[Telemetry(provider)]) as host:
        await host.start(LaneNode("o://depot"))
        async with a2a.serve(host, "o://depot", tokens={"shop": token}) as url:
            await host.start(a2a.RemoteAgent("o://far", url, token=token))
            shop = await host.start(LaneNode("o://shop"))
            await shop.run("Go.", model=ScriptedModel([[("send", {"message": "Hi."})], "Done."]))
    by_name = {span.name: span for span in spans()}
    sending = by_name["execute_tool send"].context
    taking = by_name["execute_tool intent"]
    assert taking.parent.span_id == sending.span_id
    assert by_name["invoke_agent o://depot"].parent.span_id == taking.context.span_id


def test_without_a_provider_there_is_no_tracer_and_no_import():
    code = """
import asyncio, sys, olane
async def main():
    async with olane.Host(store="memory:") as host:
        heavy = {"opentelemetry", "openai", "a2a", "starlette", "uvicorn"} & set(sys.modules)
        print(host.router.tracer, heavy, "otel" in [each.name for each in host.plugins])
asyncio.run(main())
"""
    assert python(code) == "None set() True\n"


async def test_the_api_alone_is_no_provider():
    pytest.importorskip("opentelemetry.trace")
    async with Host(store="memory:") as host:
        assert host.router.tracer is None


async def test_the_usual_variable_asks_for_content(provider, spans, monkeypatch):
    monkeypatch.setattr("opentelemetry.trace.get_tracer_provider", lambda: provider)
    monkeypatch.setenv("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", "SPAN_ONLY")
    async with Host(store="memory:") as host:
        await host.start(LaneNode("o://maths", tools=[add]))
        await host.use("o://maths", "add", {"a": 1, "b": 2})
    assert spans()[0].attributes["gen_ai.tool.call.arguments"] == '{"a":1,"b":2}'


async def test_a_tools_span_has_its_result_as_the_middleware_left_it(shop, spans):
    class Redact(Middleware):
        async def tool(self, call, proceed):
            return (await proceed()).replace(SECRET, "[taken out]")

    async with shop([[("look_up", {"name": "A17"})], "Done."], look_up, content=True) as node:
        await node.run("Look it up.", middleware=[Redact()])
    (span,) = [each for each in spans() if each.name == "execute_tool look_up"]
    assert "[taken out]" in span.attributes["gen_ai.tool.call.result"]
    assert not any(SECRET in str(dict(each.attributes)) for each in spans())
