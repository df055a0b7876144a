"""Plays the benchmarks' model over Anthropic's API, on loopback. It prints its URL.

It answers only if the request still holds every result, so a client cannot win by dropping history.
"""

import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def next_block(body):
    rounds, totals = int(re.search(rb"Count to (\d+)", body)[1]), re.findall(rb"total (\d+);", body)
    total = int(totals[-1]) if totals else 0
    if total != len(totals):
        return {"type": "text", "text": "Some results are missing."}
    if total == rounds:
        return {"type": "text", "text": f"Counted to {rounds}."}
    return {
        "type": "tool_use",
        "id": f"toolu_{total:024}",
        "name": "add",
        "input": {"a": total, "b": 1},
    }


def stream(message):
    (block,), stop = message["content"], {"stop_reason": message["stop_reason"]}
    if block["type"] == "text":
        empty, delta = block | {"text": ""}, {"type": "text_delta", "text": block["text"]}
    else:
        empty, delta = (
            block | {"input": {}},
            {"type": "input_json_delta", "partial_json": json.dumps(block["input"])},
        )
    events = [
        {"type": "message_start", "message": message | {"content": [], "stop_reason": None}},
        {"type": "content_block_start", "index": 0, "content_block": empty},
        {"type": "content_block_delta", "index": 0, "delta": delta},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": stop, "usage": message["usage"]},
        {"type": "message_stop"},
    ]
    return "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        block = next_block(body := self.rfile.read(int(self.headers["content-length"])))
        message = {
            "id": "msg_1",
            "type": "message",
            "role": "assistant",
            "model": "counting",
            "content": [block],
        }
        message["stop_reason"] = "end_turn" if block["type"] == "text" else "tool_use"
        message["usage"] = {"input_tokens": 10, "output_tokens": 10}
        streams = re.search(rb'"stream": ?true', body)
        kind, text = (
            ("text/event-stream", stream(message))
            if streams
            else ("application/json", json.dumps(message))
        )
        head = f"HTTP/1.1 200 OK\r\ncontent-type: {kind}\r\ncontent-length: {len(text)}\r\n\r\n"
        self.wfile.write((head + text).encode())


server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
print(f"http://127.0.0.1:{server.server_port}", flush=True)
server.serve_forever()
