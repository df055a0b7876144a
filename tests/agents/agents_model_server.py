"""A model server on loopback that speaks to Claude Code and to Codex, and plays a script."""

import itertools
import json
import threading
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

# An answer, or a tool's name and its arguments. A name may be "namespace/tool".
Turn = str | tuple[str, dict[str, Any]]


class ScriptedServer(ThreadingHTTPServer):
    """Calls `script` with the body of each request that offers tools."""

    daemon_threads = True

    def __init__(self, script: Callable[[str], Turn]) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.script = script
        self.numbers = itertools.count(1)
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, daemon=True).start()


class _Handler(BaseHTTPRequestHandler):
    server: ScriptedServer

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["content-length"])).decode()
        path = self.path.partition("?")[0]
        if path not in ("/v1/messages", "/v1/responses"):
            return self.send_error(404)
        has_tools = json.loads(body).get("tools") or '"additional_tools"' in body
        turn = self.server.script(body) if has_tools else "Untitled"
        events = _messages if path == "/v1/messages" else _responses
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.end_headers()
        for event in events(turn, next(self.server.numbers)):
            self.wfile.write(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n".encode())
        return None

    def log_message(self, *_: Any) -> None:
        pass


def _messages(turn: Turn, number: int) -> list[dict[str, Any]]:
    if isinstance(turn, str):
        block, delta = {"type": "text", "text": ""}, {"type": "text_delta", "text": turn}
    else:
        name = turn[0].replace("/", "__")
        block = {"type": "tool_use", "id": f"toolu_{number}", "name": name, "input": {}}
        delta = {"type": "input_json_delta", "partial_json": json.dumps(turn[1])}
    usage = {"input_tokens": 10, "output_tokens": 10}
    message = {"id": f"msg_{number}", "type": "message", "role": "assistant", "model": "scripted"}
    stop = {"stop_reason": "end_turn" if isinstance(turn, str) else "tool_use"}
    return [
        {"type": "message_start", "message": message | {"content": [], "usage": usage}},
        {"type": "content_block_start", "index": 0, "content_block": block},
        {"type": "content_block_delta", "index": 0, "delta": delta},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": stop, "usage": usage},
        {"type": "message_stop"},
    ]


def _responses(turn: Turn, number: int) -> list[dict[str, Any]]:
    item: dict[str, Any]
    if isinstance(turn, str):
        content = [{"type": "output_text", "text": turn}]
        item = {"type": "message", "id": f"msg_{number}", "role": "assistant", "content": content}
    else:
        namespace, _, name = turn[0].rpartition("/")
        item = {"type": "function_call", "call_id": f"call_{number}", "name": name}
        item |= {"arguments": json.dumps(turn[1])} | ({"namespace": namespace} if namespace else {})
    usage = {"input_tokens": 10, "output_tokens": 10, "total_tokens": 20}
    return [
        {"type": "response.created", "response": {"id": f"resp_{number}"}},
        {"type": "response.output_item.done", "item": item},
        {"type": "response.completed", "response": {"id": f"resp_{number}", "usage": usage}},
    ]
