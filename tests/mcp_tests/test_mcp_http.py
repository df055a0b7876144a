"""MCP servers at a URL: real sockets on loopback."""

import json
import logging
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from olane import ErrorCode, OlaneError, UnknownOutcomeError
from olane.plugins.mcp import mcp_nodes

pytest.importorskip("mcp")

TOKEN = "tok-93bd01e7"
TOOLS = [
    {"name": "write", "inputSchema": {"type": "object"}},
    {"name": "read", "inputSchema": {"type": "object"}, "annotations": {"readOnlyHint": True}},
]


class Handler(BaseHTTPRequestHandler):
    """A server with sessions. A call's arguments say how it is answered."""

    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers["content-length"])))
        session, method = self.headers["mcp-session-id"], asked["method"]
        if self.headers["authorization"] != f"Bearer {self.server.token}":
            self.send(401)
        elif method == "initialize":
            known = {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}}
            self.answer(asked, known | {"serverInfo": {"name": "web", "version": "1"}})
        elif session != self.server.session:
            self.send(404 if session else 400)
        elif method == "tools/list":
            self.answer(asked, {"tools": TOOLS})
        elif method == "tools/call":
            self.server.calls += 1
            self.call(asked, **asked["params"]["arguments"])
        else:
            self.send(202)

    def call(self, asked, status=None, kind="text/html", size=0):
        said = self.headers["authorization"] + "x" * size
        if status:
            self.send(status, f"data: {said}\n\n", kind)
        elif status is None:
            self.answer(asked, {"content": [{"type": "text", "text": said}]})

    def answer(self, asked, result):
        body = json.dumps({"jsonrpc": "2.0", "id": asked["id"], "result": result})
        self.send(200, f"data: {body}\n\n", "text/event-stream")

    def send(self, status, body="", kind="text/plain"):
        self.send_response(status)
        self.send_header("content-type", kind)
        self.send_header("mcp-session-id", self.server.session)
        self.end_headers()
        self.wfile.write(body.encode())

    def do_GET(self):
        self.send(405)

    do_DELETE = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def web():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.token, server.session, server.calls = TOKEN, "first", 0
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


async def start(host, web):
    url = f"http://127.0.0.1:{web.server_port}/mcp"
    entry = {"url": url, "headers": {"Authorization": f"Bearer {TOKEN}"}}
    return await host.start(*mcp_nodes({"mcpServers": {"web": entry}}))


async def test_headers_are_sent_and_do_not_come_back(web, host):
    await start(host, web)
    answer = await host.use("o://web", "write", {"size": 5_000_000})
    assert answer == "[Authorization]" + "x" * 5_000_000


async def test_a_wrong_token_is_named_as_the_cause(web, host):
    web.token = "another"
    with pytest.raises(OlaneError, match=r"'web' did not start.*HTTP 401.*Check its headers"):
        await start(host, web)


@pytest.mark.parametrize(
    "how",
    [
        {"status": 0},
        {"status": 504},
        {"status": 202},
        {"status": 200},
        {"status": 200, "kind": "application/json"},
        {"status": 200, "kind": "text/event-stream"},
    ],
    ids=str,
)
async def test_a_side_effect_with_no_proper_answer_is_unknown_and_sent_once(web, host, how, caplog):
    caplog.set_level(logging.DEBUG)
    await start(host, web)
    with pytest.raises(UnknownOutcomeError) as raised:
        await host.use("o://web", "write", how)
    assert web.calls == 1
    assert TOKEN[-6:] not in caplog.text + raised.value.message
    with pytest.raises(OlaneError) as raised:
        await host.use("o://web", "read", how)
    assert raised.value.code == ErrorCode.RECEIVE_FAILED
    assert await host.use("o://web", "write") == "[Authorization]"


async def test_a_call_that_was_turned_away_or_never_sent_did_not_run(web, host):
    await start(host, web)
    with pytest.raises(OlaneError, match=r"did not run. It answered HTTP 429"):
        await host.use("o://web", "write", {"status": 429})
    web.shutdown()
    web.server_close()
    with pytest.raises(OlaneError, match=r"did not run. ConnectError"):
        await host.use("o://web", "write")


async def test_a_lost_session_is_made_anew_and_the_call_runs_once(web, host):
    await start(host, web)
    web.session = "second"
    assert await host.use("o://web", "write") == "[Authorization]"
    assert web.calls == 1
