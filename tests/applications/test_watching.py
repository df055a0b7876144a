"""Workflows, threads, forks, handoffs and files in the viewer and in OpenTelemetry's spans."""

import html
import re
from base64 import b64encode
from dataclasses import dataclass

import pytest
from applications_support import PDF, PNG, Parrot, running
from plugins_support import LOCATE, nodes

from olane import (
    Call,
    Delta,
    File,
    LaneFailedError,
    LaneNode,
    Middleware,
    UnknownOutcomeError,
    tool,
    workflow,
)
from olane.plugins.otel import Telemetry
from olane.plugins.viewer import page_html, serve
from olane.records import Usage

A17 = {"order": "A17"}


@pytest.fixture
async def host():
    async with running("memory:", *nodes()) as host:
        yield host


@pytest.fixture
def store(host):
    return host.nodes["o://store"]


def words(page):
    body = re.sub(r"<(script|style)>.*?</\1>", "", page, flags=re.DOTALL)
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", body)).split())


async def page(host, lane):
    assert lane._repr_html_()
    return words(await page_html(host, lane.id))


async def test_a_workflows_page_has_no_model_and_the_arguments_of_a_denied_call(host, store):
    lane = await host.lanes.run_workflow(store, "give_back")
    text = await page(host, lane)
    assert ("Workflow give_back" in text, "Model" in text, "1 evaluate" in text) == (1, 0, 0)
    assert "Files scan.png (image/png, 14 bytes)" in text
    await lane.deny()
    assert re.search(r'refund {"cents": 500} → .*? denied', await page(host, await lane.wait()))


async def test_a_forks_page_marks_the_calls_that_it_kept(host, store):
    store.is_down = True
    with pytest.raises(LaneFailedError) as failed:
        await host.lanes.run_workflow(store, "settle", A17)
    store.is_down = False
    text = await page(host, await failed.value.lane.fork())
    assert f"Fork of {failed.value.lane.id}" in text
    assert 'price {"order": "A17"} → 500 kept' in text
    assert text.count(" kept ") == 2


async def test_a_turn_that_queued_and_the_one_that_it_passed_are_shown_as_such(host, store):
    await store.run("hello", thread="t")
    passed = await store.run("refund", thread="t")
    text = await page(host, await store.run("price", thread="t"))
    assert ("Thread t, turn 3" in text, "The result of price 500" in text) == (True, True)
    text = await page(host, await host.lanes.load(passed.id))
    assert ("by a new message" in text, "did not run" in text, "denied" in text) == (1, 1, 0)


async def test_a_handoff_and_given_messages_are_named(host, store):
    history = [{"role": "user", "content": "Earlier."}, {"role": "assistant", "content": "Yes."}]
    text = await page(host, await store.run("money", chat_history=history))
    assert ("handoff to o://billing" in text, "Earlier." in text) == (True, True)


async def test_tokens_of_a_reply_that_was_not_kept_are_accounted_for(host, store):
    class Wasteful(Parrot):
        async def reply(self, conversation, emit):
            emit(Delta(usage=Usage(40, 2)))
            raise ValueError("It broke off.")

    with pytest.raises(LaneFailedError) as failed:
        await store.run("hello", model=Wasteful())
    assert "42 tokens went on a reply" in await page(host, failed.value.lane)


async def test_each_new_wait_has_only_the_buttons_that_work(host, store):
    httpx = pytest.importorskip("httpx2")
    pytest.importorskip("uvicorn")

    @tool
    async def wire() -> None:
        raise UnknownOutcomeError("The bank hung up.")

    bank = await host.start(LaneNode("o://bank", tools=[wire], model=Parrot(go=[[("wire", {})]])))
    await bank.run("go", thread="t")
    queued = await bank.run("more", thread="t")
    client = await store.run("where", client_tools=[LOCATE])
    async with serve(host) as url, httpx.AsyncClient(base_url=url, timeout=60) as web:

        async def buttons(lane, heading):
            text = (await web.get(f"lanes/{lane.id}")).text
            assert heading in words(text)
            return re.findall(r'name="action" value="(\w+)"', text)

        assert await buttons(queued, "Waiting for its turn") == ["cancel"]
        assert await buttons(client, "its client's result") == ["cancel", "failed", "result"]
        form = {"wait": client.waiting_on[0].id, "action": "result", "text": '"Oslo"'}
        await web.post(f"lanes/{client.id}", data=form, headers={"origin": url.rsplit("/", 2)[0]})
        assert "The client answered locate" in await page(host, await client.wait())


@pytest.fixture
def traced():
    """A plugin that traces with content, and a function that gives its spans."""
    provider = pytest.importorskip("opentelemetry.sdk.trace").TracerProvider()
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

    exporter = InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    yield Telemetry(provider, content=True), exporter.get_finished_spans
    provider.shutdown()


@pytest.mark.parametrize("middleware", [[], [Middleware()]])
async def test_a_workflow_is_one_span_with_its_calls_under_it(traced, middleware):
    plugin, spans = traced
    async with running("memory:", *nodes(middleware=middleware), plugins=[plugin]) as host:
        await host.lanes.run_workflow("o://store", "settle", A17)
    *calls, lane = spans()
    assert (lane.name, lane.attributes["gen_ai.workflow.name"]) == (
        "invoke_workflow settle",
        "settle",
    )
    assert "gen_ai.request.model" not in lane.attributes
    assert [span.name.split()[1] for span in calls] == ["price", "pay", "stock"]
    assert {span.parent.span_id for span in calls} == {lane.context.span_id}


async def test_no_span_has_the_content_of_a_file(traced):
    @dataclass
    class Scan:
        image: File

    @tool(read_only=True)
    async def log() -> File:
        return File(b"private line\n" * 20_000, "a.log")

    @tool(read_only=True)
    async def scan() -> Scan:
        return Scan(File(PNG, "scan.png"))

    @tool(read_only=True)
    async def raw() -> bytes:
        return PNG

    @tool(read_only=True)
    async def size(file: dict) -> int:
        return file["size"]

    @workflow
    async def measure(file: dict, call: Call) -> int:
        return await call.tool(size, file=file)

    turns = [
        [("log", {}), ("scan", {}), ("raw", {})],
        [("read_result", {"call": "1.1", "offset": 9000})],
    ]
    model = Parrot(**{"</file>": turns})
    plugin, spans = traced
    node = LaneNode("o://a", tools=[log, scan, raw, size, measure], model=model)
    async with running("memory:", node, plugins=[plugin]) as host:
        await node.run("Read.", files=[File(PDF, "a.pdf"), File(b"private note", "a.txt")])
        await host.lanes.run_workflow(node, "measure", {"file": File(PDF, "b.pdf")})
    assert all("private" in model.seen[index] for index in (0, 2, -1))
    text = "".join(span.to_json() for span in spans())
    for content in ("private", b64encode(PNG).decode()[:12], b64encode(PDF).decode()[:12]):
        assert content not in text
    assert all(name in text for name in ("a.pdf", "a.txt", "a.log", "scan.png", "b.pdf"))
