"""The reference servers, from their registries, through lanes."""

import asyncio
import json
import os
import socket
import subprocess
import sys

import psutil
import pytest
from mcp_support import lives

import terminal
from helpers import answers, until
from olane import OlaneError, UnknownOutcomeError
from olane.plugins.mcp import mcp_nodes

pytestmark = pytest.mark.outside
NPM = [f"@modelcontextprotocol/server-{name}@2026.8.31" for name in ("everything", "filesystem")]


def run(*words, **options):
    return subprocess.run(words, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.fixture(scope="module")
def npm_bin(tmp_path_factory):
    folder = tmp_path_factory.mktemp("npm")
    run("npm", "install", "--prefix", folder, "--no-audit", "--no-fund", "--ignore-scripts", *NPM)
    return folder / "node_modules" / ".bin"


@pytest.fixture
def git_server(tmp_path):
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "env")
    pip = [sys.executable, "-m", "pip", "--python", tmp_path / "env" / "bin" / "python"]
    run(*pip, "install", "--no-compile", "mcp-server-git==2026.10.19")
    return tmp_path / "env" / "bin" / "mcp-server-git"


async def start(host, **entry):
    return await host.start(*mcp_nodes({"mcpServers": {"s": entry}}))


async def approving(lane, method):
    assert [(wait.kind, wait.method) for wait in lane.waiting_on] == [("approval", method)]
    await lane.approve()
    return await lane.wait()


async def test_everything(npm_bin, host, play, monkeypatch, caplog):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "ours-alone")
    before = set(psutil.Process().children())
    node = await start(host, command=npm_bin / "mcp-server-everything", env={"KEY": "theirs-alone"})
    calls = [
        ("get-sum", {"a": 2, "b": 3}),
        ("get-structured-content", {"location": "Chicago"}),
        ("get-tiny-image", {}),
        ("get-env", {}),
    ]
    total, weather, image, env = answers(await play([calls, "Done."], reach=["o://s"]))
    assert total == "The sum of 2 and 3 is 5."
    assert "temperature" in json.loads(weather)
    assert "image/png" in image
    assert json.loads(env)["KEY"] == "[KEY]"
    assert "alone" not in env
    # From here on it keeps a timer, and so outlives the end of its input.
    await host.use("o://s", "toggle-simulated-logging")
    started = set(psutil.Process().children(recursive=True)) - before
    await host.stop(node)
    assert started
    assert not any(lives(process.pid) for process in started)
    assert not caplog.text


@pytest.mark.parametrize(("kind", "path"), [("streamableHttp", "mcp"), ("sse", "sse")])
async def test_everything_at_a_url_and_after_a_restart(npm_bin, host, play, tmp_path, kind, path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    # It has no setting for the interface, and would listen on all of them.
    (loopback := tmp_path / "loopback.cjs").write_text(
        "const server = require('net').Server.prototype, listen = server.listen;"
        "server.listen = function (port, ...rest) {"
        "  return listen.call(this, port, '127.0.0.1', ...rest); };"
    )

    async def serve():
        command = ["node", "-r", loopback, npm_bin / "mcp-server-everything", kind]
        env = {"PATH": os.environ["PATH"], "PORT": str(port)}
        process = await asyncio.create_subprocess_exec(*command, env=env)
        await until(psutil.Process(process.pid).net_connections)
        return process

    process = await serve()
    try:
        await start(host, url=f"http://127.0.0.1:{port}/{path}")
        turns = [[("echo", {"message": "hi"})], "Done."]
        assert answers(await play(turns, reach=["o://s"])) == ["Echo: hi"]
        slow = host.use("o://s", "trigger-long-running-operation", {"duration": 600})
        asyncio.get_running_loop().call_later(0.5, process.kill)
        with pytest.raises(OlaneError) as raised:
            await slow
        assert "timeoutSeconds" not in raised.value.message
        assert not isinstance(raised.value, UnknownOutcomeError)
        await process.wait()
        process = await serve()
        assert answers(await play(turns, reach=["o://s"])) == ["Echo: hi"]
    finally:
        if process.returncode is None:
            process.kill()
        await process.wait()


async def test_filesystem(npm_bin, host, play, tmp_path):
    (folder := tmp_path / "notes").mkdir()
    (big := folder / "big.txt").write_text("é" * 2_500_000, encoding="utf-8")
    await start(host, command=npm_bin / "mcp-server-filesystem", args=[folder])
    note = {"path": str(folder / "a.txt")}
    outside = {"path": str(tmp_path / "b.txt")}
    reads = [("read_text_file", note), ("read_text_file", outside)]
    lane = await play([[("write_file", note | {"content": "hi"})], reads, "Done."], reach=["o://s"])
    assert not (folder / "a.txt").exists()
    _, read, refused = answers(await approving(lane, "write_file"))
    assert json.loads(read) == {"content": "hi"}
    assert "Access denied" in refused
    whole = await host.use("o://s", "read_text_file", {"path": str(big)})
    assert whole == {"content": "é" * 2_500_000}


def test_the_typescript_sdk_is_a_client_of_ours(npm_bin, tmp_path):
    (tools := tmp_path / "maths.py").write_text(
        "import olane\n@olane.tool\ndef add(a: int, b: int):\n    return {'sum': a + b}"
    )
    script = """
        import { Client } from "@modelcontextprotocol/sdk/client/index.js";
        import { StdioClientTransport } from "@modelcontextprotocol/sdk/client/stdio.js";
        const [command, ...args] = JSON.parse(process.env.SERVER);
        const client = new Client({ name: "test", version: "1" });
        await client.connect(new StdioClientTransport({ command, args, env: process.env }));
        const { tools } = await client.listTools();
        const result = await client.callTool({ name: "add", arguments: { a: 1, b: 2 } });
        const names = tools.map((tool) => tool.name).sort();
        console.log(JSON.stringify([names, result.structuredContent]));
        await client.close();
    """
    env = os.environ | {"SERVER": json.dumps([*terminal.COMMAND, "serve", str(tools), "--mcp"])}
    said = run("node", "--input-type=module", input=script, cwd=npm_bin.parents[1], env=env)
    assert json.loads(said) == [["add", "intent"], {"sum": 3}]


async def test_git(git_server, host, play, tmp_path):
    run("git", "init", "-q", repo := tmp_path / "repo")
    for key, value in {"user.name": "Test", "user.email": "test@example.com"}.items():
        run("git", "config", key, value, cwd=repo)
    (repo / "a.txt").write_text("a")
    await start(host, command=git_server, args=["--repository", repo])
    here = {"repo_path": str(repo)}
    turns = [
        [("git_status", here)],
        [("git_add", here | {"files": ["a.txt"]})],
        [("git_commit", here | {"message": "Add a"})],
        "Done.",
    ]
    lane = await approving(
        await approving(await play(turns, reach=["o://s"]), "git_add"), "git_commit"
    )
    assert "a.txt" in answers(lane)[0]
    assert run("git", "log", "--format=%s", cwd=repo) == "Add a\n"
