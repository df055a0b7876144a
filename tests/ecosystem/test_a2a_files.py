"""Files, typed results and handoffs through the bridge, with the official client."""

import socket
import uuid
from contextlib import asynccontextmanager
from dataclasses import dataclass

import pytest

from olane import Call, File, LaneNode, ModelError, tool, workflow
from olane.plugins import a2a as bridge
from olane.testing import FunctionModel, ScriptedModel

httpx = pytest.importorskip("httpx")
types = pytest.importorskip("a2a.types")
errors = pytest.importorskip("a2a.utils.errors")
clients = pytest.importorskip("a2a.client")

TOKEN = "token-of-the-only-caller"
PNG = b"\x89PNG\r\n\x1a\n" + b"pixels"
PICTURE = {"raw": PNG, "filename": "a.png", "media_type": "image/png"}


@asynccontextmanager
async def serving(host, node, streaming=False, **options):
    """Gives a function that sends some parts, and returns every response."""
    await host.start(node)
    async with (
        bridge.serve(host, node.address, tokens={"one": TOKEN}, **options) as url,
        httpx.AsyncClient(headers={"authorization": f"Bearer {TOKEN}"}, timeout=60) as http,
    ):
        config = clients.ClientConfig(httpx_client=http, streaming=streaming)
        client = await clients.create_client(url, config)

        async def send(*parts, **fields):
            message = {"message_id": str(uuid.uuid4()), "role": "ROLE_USER", "parts": parts}
            request = types.SendMessageRequest(message=message | fields)
            return [each async for each in client.send_message(request)]

        send.url = url
        yield send


def desk(*turns, **options):
    return LaneNode("o://desk", model=ScriptedModel(turns or ["Seen."], 0.05), **options)


class Printer(LaneNode):
    @tool(read_only=True)
    def draw(self, name: str) -> File:
        return File(PNG + name.encode(), name)

    @workflow
    async def report(self, call: Call) -> dict:
        await call.tool(self.draw, name="private.png")
        return {"charts": [await call.tool(self.draw, name="chart.png")]}


@pytest.mark.parametrize("words", [[], [{"text": "Look."}]])
async def test_bytes_become_the_lanes_files(host, words):
    large = PICTURE | {"raw": PNG + bytes(20_000_000 * len(words))}
    async with serving(host, desk()) as send:
        (response,) = await send(*words, large)
    lane = await host.lanes.load(response.task.id)
    assert lane.result == "Seen."
    assert [(file.name, file.data) for file in await lane.files()] == [("a.png", large["raw"])]


async def test_a_url_is_not_fetched(host):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/a.png"
        async with serving(host, desk()) as send:
            (response,) = await send({"url": url, "media_type": "image/png"})
        with pytest.raises(BlockingIOError):
            listener.accept()
    lane = await host.lanes.load(response.task.id)
    assert url in lane.intent
    assert not await lane.files()


class TextOnly(FunctionModel):
    def check_file(self, file):
        raise ModelError("It takes only text files.")


@pytest.mark.parametrize(
    ("change", "why"),
    [({"raw": b""}, "is empty"), ({"raw": b"words"}, "is labelled"), ({}, "only text files")],
)
async def test_a_bad_file_starts_no_task(host, change, why):
    async with serving(host, LaneNode("o://desk", model=TextOnly(print))) as send:
        with pytest.raises(errors.InvalidParamsError, match=why):
            await send({"text": "Look."}, PICTURE | change)
    assert not await host.lanes.list()


async def test_a_message_id_stands_for_its_files_too(host):
    async with serving(host, desk()) as send:
        first, again = [await send({"text": "Look."}, PICTURE, message_id="m") for _ in range(2)]
        assert first[0].task.id == again[0].task.id
        for others in ([PICTURE | {"raw": PNG + b"!"}], []):
            with pytest.raises(errors.InvalidParamsError, match="another message"):
                await send({"text": "Look."}, *others, message_id="m")


@pytest.mark.parametrize("streaming", [False, True])
async def test_only_the_files_of_the_result_go_out(host, streaming):
    async with serving(host, Printer("o://printer"), streaming, workflow="report") as send:
        responses = await send({"text": "Print."})
    artifacts = [*responses[0].task.artifacts]
    artifacts += [r.artifact_update.artifact for r in responses if r.HasField("artifact_update")]
    assert [each.artifact_id for each in artifacts] == ["answer", "file-1"]
    (part,) = artifacts[1].parts
    assert (part.filename, part.raw) == ("chart.png", PNG + b"chart.png")


async def test_a_remote_agents_file_reaches_the_model_as_a_file(host):
    def think(conversation):
        if len(conversation.messages) == 1:
            return [("send", {"message": "Print."})]
        (answer,) = conversation.messages[-1]
        assert "base64" not in answer.text
        return answer.files[0].name

    async with serving(host, Printer("o://printer"), workflow="report") as send:
        await host.start(bridge.RemoteAgent("o://far", send.url, token=TOKEN))
        node = await host.start(LaneNode("o://near", model=FunctionModel(think)))
        lane = await node.run("Ask the printer.")
    assert lane.result == "chart.png"
    assert [file.data for file in await lane.files()] == [PNG + b"chart.png"]


def test_a_remote_agents_bad_file_is_named_beside_the_rest():
    from olane.plugins.a2a._remote import _of_task

    parts = [{"text": "Done."}, PICTURE | {"raw": b"words"}, PICTURE]
    outcome = _of_task(types.Task(artifacts=[{"parts": parts}]))
    assert (outcome["text"], outcome["files"]) == ("Done.", [File(PNG, "a.png")])
    assert "is labelled image/png" in outcome["data"][0]["error"]


@dataclass
class Verdict:
    reason: str


async def test_a_typed_result_is_streamed_once_and_whole(host):
    node = desk([("missing", {})], [("final_answer", {"reason": "a b c"})], output=Verdict)
    async with serving(host, node, streaming=True) as send:
        responses = await send({"text": "Why?"})
    (update,) = [each.artifact_update for each in responses if each.HasField("artifact_update")]
    assert update.artifact.parts[0].data.struct_value["reason"] == "a b c"


async def test_the_client_answers_the_node_that_took_a_handoff(host):
    @tool(read_only=True)
    async def choose(call: Call) -> str:
        return await call.ask("Which bill?")

    def billing(conversation):
        last = conversation.messages[-1]
        is_answered = isinstance(last, tuple) and last[0].call.name == "choose"
        return f"Paid {last[0].text}." if is_answered else [("choose", {})]

    await host.start(LaneNode("o://billing", tools=[choose], model=FunctionModel(billing)))
    handoff = [("handoff", {"to": "o://billing"})]
    async with serving(
        host, desk(handoff, offer=["handoff"], reach=["o://billing/intent"])
    ) as send:
        task = (await send({"text": "Pay."}))[0].task
        assert task.status.message.parts[0].text == "Which bill?"
        with pytest.raises(errors.ContentTypeNotSupportedError):
            await send(PICTURE, task_id=task.id)
        task = (await send({"text": "A17"}, task_id=task.id))[0].task
    assert task.artifacts[0].parts[0].text == "Paid A17."
