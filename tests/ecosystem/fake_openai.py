"""A loopback server for `POST /v1/chat/completions`, strict about the history that it is sent."""

import base64
import json
import re
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import jsonschema_rs

KEY = "sk-test-0123456789abcdef"
USAGE = {
    "prompt_tokens": 100,
    "completion_tokens": 7,
    "prompt_tokens_details": {"cached_tokens": 60},
}


def chunk(finish=None, **delta):
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}


def part(index, arguments, name=None, id=None):
    function = {"name": name, "arguments": arguments}
    return chunk(tool_calls=[{"index": index, "id": id, "function": function}])


def says(text, finish="stop"):
    words = [chunk(content=word) for word in re.findall(r"\s*\S+", text)]
    return [chunk(role="assistant"), *words, chunk(finish), {"choices": [], "usage": USAGE}]


def calls(*wanted):
    """Each is a name and arguments. Their pieces are interleaved, and ids repeat across turns."""
    texts = [json.dumps(arguments) for _, arguments in wanted]
    return [
        *(part(at, "", name, f"call_{at}") for at, (name, _) in enumerate(wanted)),
        *(part(at, text[:3]) for at, text in enumerate(texts)),
        *(part(at, text[3:]) for at, text in enumerate(texts)),
        *says("", "tool_calls"),
    ]


def failure(status, message="Try later", **details):
    return {"status": status, "error": {"message": message, **details}}


def _file_urls(request):
    for message in request["messages"]:
        for each in message["content"] if isinstance(message["content"], list) else ():
            assert each["type"] == "text" or message["role"] == "user", "only users send images"
            assert set(each) == {"type", each["type"]}
            if each["type"] == "image_url":
                assert re.match("data:image/(png|jpeg|gif|webp);base64,", each["image_url"]["url"])
                yield each["image_url"]["url"]
            elif each["type"] == "file":
                assert each["file"]["filename"]
                assert each["file"]["file_data"].startswith("data:application/pdf;base64,")
                yield each["file"]["file_data"]
            else:
                assert each["text"].strip()


def files_in(request):
    """The bytes of each file, in order."""
    return [base64.b64decode(url.partition(",")[2], validate=True) for url in _file_urls(request)]


def _check_files(request):
    """A file with the word "corrupt" stands for one that cannot be read."""
    files = files_in(request)
    assert len(files) <= 500
    for data in files:
        assert data.startswith(b"%PDF") or len(data) <= 20_000_000
        if b"corrupt" in data[:100]:
            raise ValueError("You uploaded an unsupported image or file")


def check_schema(schema):
    assert schema["type"] == "object"
    assert "properties" in schema, "object schema missing properties"
    assert not {"anyOf", "oneOf", "allOf", "enum", "const", "not"} & set(schema)
    as_2020 = schema | {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    jsonschema_rs.meta.validate(as_2020)
    parts = [schema]
    while parts:
        each = parts.pop()
        if isinstance(each, list):
            parts += each
        elif isinstance(each, dict):
            parts += each.values()
            if each.get("type") in ("array", ["array", "null"]):
                assert isinstance(each.get("items"), dict), "array schema missing items"
            if isinstance(each.get("pattern"), str):
                re.compile(each["pattern"])


def _check(request):
    _check_files(request)
    json.dumps(request, ensure_ascii=False, allow_nan=False).encode()
    assert request["stream"] is True
    assert request.get("tools") != []
    assert "tools" in request or "parallel_tool_calls" not in request
    for function in (each["function"] for each in request.get("tools", ())):
        assert re.fullmatch(r"[a-zA-Z0-9_-]{1,64}", function["name"])
        check_schema(function["parameters"])
    unanswered, seen = [], set()
    for message in request["messages"]:
        if message["role"] == "tool":
            unanswered.remove(message["tool_call_id"])
            continue
        assert not unanswered
        content = message["content"]
        assert (content.strip() if isinstance(content, str) else content) or message["tool_calls"]
        for call in message.get("tool_calls", ()):
            assert isinstance(json.loads(call["function"]["arguments"]), dict)
            assert len(call["id"]) <= 40
            assert call["id"] not in seen
            seen.add(call["id"])
            unanswered.append(call["id"])
    assert not unanswered


class FakeOpenAI(ThreadingHTTPServer):
    """Answers with `script`: a list of streams and failures, or a function of the request."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.script, self.requests, self.keys, self.refusals = [], [], [], []
        self.url = f"http://127.0.0.1:{self.server_port}/v1"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_POST(self):
        fake = self.server
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        fake.requests.append(request)
        fake.keys.append(self.headers.get("authorization", "").removeprefix("Bearer "))
        fake.headers = str(self.headers)
        try:
            assert self.path == "/v1/chat/completions"
            assert self.headers["content-type"] == "application/json"
            assert int(self.headers["content-length"]) <= 50_000_000
            _check(request)
            reply = fake.script(request) if callable(fake.script) else fake.script.pop(0)
        except Exception as error:
            fake.refusals.append((error, request))
            reply = failure(400, repr(error))
        if isinstance(reply, dict):
            self._send(reply["status"], "application/json", json.dumps(reply))
        else:
            lines = [each if isinstance(each, str) else json.dumps(each) for each in reply]
            events = "".join(f"data: {line}\n\n" for line in [*lines, "[DONE]"])
            self._send(200, "text/event-stream", events)

    def _send(self, status, kind, text):
        self.send_response(status)
        self.send_header("content-type", kind)
        self.send_header("retry-after", "0.01")
        with suppress(ConnectionError):
            self.end_headers()
            self.wfile.write(text.encode())
