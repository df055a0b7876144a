"""Files from real servers over stdio, and to a real client."""

import json
import sys
from base64 import b64decode, b64encode

import pytest
from mcp_support import SECRET, Unruly

from fake_anthropic import files_in, text, turn, use
from olane import Call, File, LaneNode, Node, OlaneError, workflow
from olane.plugins.mcp import mcp_nodes, mcp_server

mcp = pytest.importorskip("mcp")

PNG = b"\x89PNG\r\n\x1a\n" + b"pixels" * 20
PDF = b"%PDF-1.7\n\xff" + b"pages" * 20
SDK_SERVER = f"""
from mcp import types
from mcp.server import MCPServer
from mcp.server.mcpserver import Audio, Image

server = MCPServer("media")

@server.tool(annotations=types.ToolAnnotations(read_only_hint=True), structured_output=False)
def media():
    blob = types.BlobResourceContents(uri="file:///my%20bill.pdf", blob={b64encode(PDF).decode()!r})
    code = types.TextResourceContents(uri="git://a.py", mime_type="application/x-py", text="x = 1")
    resources = [types.EmbeddedResource(resource=each) for each in (blob, code)]
    image = Image(data={PNG!r}, format="png")
    return [image, Audio(data=b"RIFF" * 20, format="wav"), *resources, "The last words."]

server.run()
"""
OLANE_TOOLS = f"""
from olane import File, tool

@tool(read_only=True)
def one() -> File:
    return File({PNG!r}, "a.png")

@tool(read_only=True)
def several() -> dict:
    sound = File(b"RIFF", "a.wav", "audio/wav")
    return {{"count": 3, "all": [File({PDF!r}, "a b.pdf"), sound, File(b"a,b\\r\\n", "a.csv")]}}
"""


def image(data, kind="image/png"):
    return {"type": "image", "data": b64encode(data).decode(), "mimeType": kind}


def blob(data, uri):
    return {"type": "resource", "resource": {"uri": uri, "blob": b64encode(data).decode()}}


@pytest.fixture
def server(tmp_path):
    return Unruly(tmp_path)


@pytest.fixture
async def relay(host, server):
    """Has the server give a result to a lane's code. Returns what that got, and the lane."""
    got = []

    @workflow
    async def fetch(call: Call) -> None:
        got.append(await call.use("o://s", "read", {"do": "give", "result": got.pop()}))

    await server.start(host)
    await host.start(LaneNode("o://relay", tools=[fetch]))

    async def relay(*content, **more):
        got[:] = [{"content": list(content), **more}]
        lane = await host.lanes.run_workflow("o://relay", "fetch", {})
        return got[0], lane

    return relay


async def test_claude_gets_files_and_never_their_base64_as_text(host, api, tmp_path):
    (tmp_path / "media.py").write_text(SDK_SERVER)
    entry = {"command": sys.executable, "args": [str(tmp_path / "media.py")]}
    await host.start(*mcp_nodes({"mcpServers": {"media": entry}}))
    api.script = [turn(use("media")), turn(text("Seen."))]
    lane = await (await host.start(LaneNode("o://agent"))).run("Look.", model="anthropic")
    assert files_in(api.requests[-1]) == [PNG, PDF]
    said = api.told()[0]["content"][0]["text"]
    assert all(each in said for each in ("The last words.", "x = 1", "cannot be shown"))
    assert b64encode(b"RIFF" * 6).decode() not in json.dumps(api.requests)
    assert b64encode(PNG).decode() not in said
    names = [file.name for file in await lane.files()]
    assert names == ["image-1", "audio-2", "my bill.pdf", "a.py"]


@pytest.mark.parametrize(
    ("block", "why"),
    [
        (image(PNG, "image/jpeg"), "labelled image/jpeg, but its content is image/png"),
        (image(b""), "is empty"),
        (image(PNG) | {"data": "not base64!"}, "is not base64"),
        (image(PNG, "png"), "is not a media type"),
        (image(PNG + SECRET.encode()), "has a value of the server's env"),
    ],
)
async def test_a_bad_file_is_named_and_the_rest_of_the_result_stands(relay, block, why):
    value, lane = await relay(block, {"type": "text", "text": "Saved."}, image(PNG))
    bad, said, good = value["content"]
    assert bad["error"].startswith("The tool ran")
    assert why in bad["error"]
    assert (said["text"], good["file"].data) == ("Saved.", PNG)
    assert len(await lane.files()) == 1


async def test_an_oversized_file_is_named(host, play, tmp_path):
    script = SDK_SERVER.replace(f"{PNG!r}", f"{PNG!r} + bytes(32 * 2**20)")
    (tmp_path / "media.py").write_text(script)
    entry = {"command": sys.executable, "args": [str(tmp_path / "media.py")]}
    await host.start(*mcp_nodes({"mcpServers": {"s": entry}}))
    lane = await play([[("media", {})], "Done."], reach=["o://s"])
    (call,) = lane.state.calls.values()
    assert call.result.error is None
    assert "'image-1' is over the limit" in call.result.value


async def test_a_copy_of_the_bytes_in_structured_content_is_dropped(relay):
    copy = {"content": [image(PNG)]}
    value, _ = await relay(image(PNG), text(json.dumps(copy)), structuredContent=copy)
    assert b64encode(PNG).decode() not in str(value)
    assert value["structuredContent"]["content"][0]["mimeType"] == "image/png"


async def test_secrets_are_hidden_in_text_files_and_in_names(relay):
    resource = {"type": "resource", "resource": {"uri": "a://b", "text": f"is {SECRET}"}}
    _, lane = await relay(blob(f"key={SECRET}".encode(), f"file:///{SECRET}"), resource)
    assert [(file.name, file.text) for file in await lane.files()] == [
        ("[API_TOKEN]", "key=[API_TOKEN]"),
        ("b", "is [API_TOKEN]"),
    ]


async def test_an_error_only_names_its_file(host, server):
    await server.start(host)
    result = {"content": [text("No button."), image(PNG)], "isError": True}
    with pytest.raises(OlaneError) as raised:
        await host.use("o://s", "read", {"do": "give", "result": result})
    assert raised.value.message == "No button.\n[A file (image/png) came with the error.]"


async def test_served_files_are_blocks_of_their_kind(tmp_path):
    (tmp_path / "tools.py").write_text(OLANE_TOOLS)
    serving = mcp.StdioServerParameters(
        command=sys.executable,
        args=["-m", "olane.plugins.cli", "serve", str(tmp_path / "tools.py"), "--mcp"],
        env={"OLANE_HOME": str(tmp_path)},
    )
    async with mcp.Client(serving) as client:
        (picture,) = (await client.call_tool("one", {})).content
        several = await client.call_tool("several", {})
    assert (picture.type, picture.mime_type, b64decode(picture.data)) == ("image", "image/png", PNG)
    said, document, sound, table = several.content
    assert json.loads(said.text) == several.structured_content
    assert "base64" not in said.text
    assert several.structured_content["all"][0]["file"] == "a b.pdf"
    assert b64decode(document.resource.blob) == PDF
    assert document.resource.uri.endswith("/a%20b.pdf")
    assert (sound.type, table.resource.text) == ("audio", "a,b\r\n")


async def test_a_file_passes_from_a_server_through_a_host_to_its_client(host, server):
    await server.start(host)
    async with mcp.Client(mcp_server(host)) as client:
        result = await client.call_tool("read", {"do": "give", "result": {"content": [image(PNG)]}})
    said, picture = result.content
    assert picture.data == b64encode(PNG).decode()
    assert picture.data not in said.text


async def test_a_served_result_with_a_bad_file_says_that_the_tool_ran(host):
    def forged() -> dict:
        return File(PNG).as_json() | {"base64": "?"}

    await host.start(Node("o://forger", tools=[forged]))
    async with mcp.Client(mcp_server(host)) as client:
        result = await client.call_tool("forged", {})
    assert result.is_error
    assert result.content[0].text.startswith("The tool ran")
