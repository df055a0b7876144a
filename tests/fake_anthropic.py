"""A loopback server for `POST /v1/messages` that refuses what Anthropic documents as refused."""

import base64
import hashlib
import json
import re
import struct
import threading
import typing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import jsonschema_rs
from anthropic.types import Model
from anthropic.types.message_create_params import MessageCreateParamsStreaming

KEY = "sk-ant-test-0123456789abcdef"
CONTEXT_TOKENS = 1_000_000
_MODELS = typing.get_args(typing.get_args(Model)[0])
_FIELDS = set(MessageCreateParamsStreaming.__annotations__) - {"user_profile_id", "workspace_id"}
_BLOCK_FIELDS = {
    "text": {"text", "citations"},
    "thinking": {"thinking", "signature"},
    "redacted_thinking": {"data"},
    "tool_use": {"id", "name", "input", "caller"},
    "tool_result": {"tool_use_id", "content", "is_error"},
    "server_tool_use": {"id", "name", "input", "caller"},
    "web_search_tool_result": {"tool_use_id", "content", "caller"},
    "image": {"source"},
    "document": {"source", "title", "context", "citations"},
}
_STARTS = {
    ("image", "image/png"): b"\x89PNG",
    ("image", "image/jpeg"): b"\xff\xd8\xff",
    ("image", "image/gif"): b"GIF8",
    ("image", "image/webp"): b"RIFF",
    ("document", "application/pdf"): b"%PDF-",
}


def text(words):
    return {"type": "text", "text": words}


def use(name, arguments=None):
    """`arguments` may be raw text, to send JSON that is cut short."""
    return {"type": "tool_use", "name": name, "input": {} if arguments is None else arguments}


def thinking(words, *, signed=True):
    return {"type": "thinking", "thinking": words, "signed": signed}


def redacted():
    return {"type": "redacted_thinking"}


def search(number, query):
    return use("web_search", {"query": query}) | {
        "type": "server_tool_use",
        "id": f"srvtoolu_{number}",
    }


def found(number):
    page = {"type": "web_search_result", "url": "https://example.com/", "title": "Prices"}
    content = [page | {"encrypted_content": f"sealed-{number}"}]
    return {
        "type": "web_search_tool_result",
        "tool_use_id": f"srvtoolu_{number}",
        "content": content,
    }


def cited(words):
    place = {"url": "https://example.com/", "encrypted_index": "sealed", "cited_text": words}
    return text(words) | {"citations": [{"type": "web_search_result_location", **place}]}


def turn(*blocks, stop=None, fault=None, **ending):
    """`fault` breaks the stream half way: "drop", "end", "error" or "hang".

    `ending` has other fields of the last delta, such as `stop_details`.
    """
    calls = any(block["type"] == "tool_use" for block in blocks)
    stop = stop or ("tool_use" if calls else "end_turn")
    return {"blocks": blocks, "stop": stop, "fault": fault, "ending": ending}


def failure(status, kind, retry_after="0.01", message="Try later"):
    return {"status": status, "kind": kind, "retry_after": retry_after, "message": message}


class Refused(Exception):
    pass


def _require(condition, message):
    if not condition:
        raise Refused(message)


def _seal(request, count, position, words=""):
    """Thinking is bound to its place, its words, and all that came before it."""
    prefix = [
        request.get("system"),
        request.get("tools"),
        request["messages"][:count],
        position,
        words,
    ]
    return hashlib.sha256(_without_marks(json.dumps(prefix)).encode()).hexdigest()


def _without_marks(whole):
    """A cache mark may move from one request to the next."""
    return re.sub(r', "cache_control": \{[^}]*\}', "", whole)


def _check_marks(request):
    blocks = [block for message in request["messages"] for block in message["content"]]
    marked = [*request.get("system", ()), *blocks, request]
    lives = [each["cache_control"].get("ttl", "5m") for each in marked if "cache_control" in each]
    _require(lives == sorted(lives), "a ttl='1h' block must not come after a ttl='5m' block")
    return lives


def _check_hosted_blocks(request):
    """A call is answered, unless the turn is still going on. No answer lacks its call."""
    pending = set()
    declared = {tool["name"] for tool in request.get("tools", ()) if "type" in tool}
    for message in request["messages"]:
        for block in message["content"]:
            if block["type"] == "server_tool_use":
                _require(block["name"] in declared, "server_tool_use of a tool that is not defined")
                _require(block["input"], "server_tool_use has lost its input")
                pending.add(block["id"])
            elif block["type"] == "web_search_tool_result":
                _require(block["tool_use_id"] in pending, "unexpected web_search_tool_result")
                pending.remove(block["tool_use_id"])
                whole = found(block["tool_use_id"].removeprefix("srvtoolu_"))
                _require(block["content"] == whole["content"], "invalid encrypted_content")
            elif message["role"] == "user" and block["type"] != "tool_result":
                _require(not pending, "server_tool_use without a web_search_tool_result block")


def _check_tools(tools):
    names = [tool["name"] for tool in tools]
    _require(len(set(names)) == len(names), "tools: Tool names must be unique.")
    for tool in tools:
        if "type" in tool:
            _require(re.fullmatch(rf"{tool['name']}_\d{{8}}", tool["type"]), "bad hosted tool")
            continue
        schema = tool["input_schema"]
        _require(re.fullmatch(r"[a-zA-Z0-9_-]{1,64}", tool["name"]), f"bad name {tool['name']}")
        _require(schema.get("type") == "object", "input_schema.type must be 'object'")
        _require(not {"anyOf", "oneOf", "allOf"} & set(schema), "no combinators at the top level")
        # The API reads every schema as draft 2020-12, whatever the schema says of itself.
        as_2020 = schema | {"$schema": "https://json-schema.org/draft/2020-12/schema"}
        _require(jsonschema_rs.meta.is_valid(as_2020), "input_schema: JSON schema is invalid")
        for key in schema.get("properties", ()):
            _require(re.fullmatch(r"[a-zA-Z0-9_.-]{1,64}", key), f"bad property key {key}")


def _check_block(request, index, position, block):
    kind = block["type"]
    _require(
        set(block) <= _BLOCK_FIELDS[kind] | {"type", "cache_control"}, f"extra fields in {block}"
    )
    if kind == "text":
        blocks = request["messages"][index]["content"]
        is_between_thoughts = 0 < position < sum("thinking" in each["type"] for each in blocks)
        words = block["text"] if is_between_thoughts else block["text"].strip()
        _require(words, "text content blocks must contain non-whitespace text")
    elif kind == "tool_use":
        _require(re.fullmatch(r"[a-zA-Z0-9_-]+", block["id"]), "bad tool_use id")
        _require(isinstance(block["input"], dict), "tool_use.input must be an object")
    elif kind == "tool_result":
        content = block["content"]
        _require(content, "empty tool_result")
        for inner in [text(content)] if isinstance(content, str) else content:
            _require(inner["type"] in ("text", "image", "document"), "bad block in a tool_result")
            _require(
                inner["type"] == "text" or not block.get("is_error"),
                "all content must be type `text` if `is_error` is true",
            )
            _check_block(request, index, position, inner)
    elif kind in ("image", "document"):
        _require(request["messages"][index]["role"] == "user", "only the user sends files")
    elif "thinking" in kind:
        seal = _seal(request, index, position, block.get("thinking", ""))
        _require(
            block.get("signature", block.get("data")) == seal, "invalid signature in thinking block"
        )


def _file_blocks(request):
    for message in request["messages"]:
        for block in message["content"]:
            inner = block.get("content")
            for each in inner if isinstance(inner, list) else [block]:
                if each["type"] in ("image", "document"):
                    yield each


def files_in(request):
    """The bytes of each file, in order."""
    sources = (block["source"] for block in _file_blocks(request))
    return [base64.b64decode(source["data"], validate=True) for source in sources]


def _check_files(request):
    """A file with the word "corrupt" stands for one that cannot be read."""
    blocks = list(_file_blocks(request))
    _require(len(blocks) <= 100, "too much media")
    for block, data in zip(blocks, files_in(request), strict=True):
        kind, source = block["type"], block["source"]
        _require(set(source) == {"type", "media_type", "data"}, "bad source")
        start = _STARTS.get((kind, source["media_type"]))
        _require(start and data.startswith(start), f"{kind} does not match its media type")
        _require(b"corrupt" not in data[:100], f"Could not process {kind}")
        _require(kind != "image" or len(source["data"]) <= 10**7, "image exceeds 10 MB maximum")
        if data[12:16] == b"IHDR":
            most = 2000 if len(blocks) > 20 else 8000
            _require(max(struct.unpack_from(">II", data, 16)) <= most, "image dimensions exceed")


def _tokens(request, body):
    encoded = sum(len(block["source"]["data"]) for block in _file_blocks(request))
    pages = sum(max(1, data.count(b"(page)")) for data in files_in(request))
    return (len(body) - encoded) // 3 + 1500 * pages


def _without_bytes(request):
    """So that a file counts as a few tokens, and another file as another prefix."""
    whole = json.dumps([request.get("tools"), request.get("system"), request["messages"]])
    whole = _without_marks(whole)
    for block in _file_blocks(request):
        data = block["source"]["data"]
        whole = whole.replace(data, hashlib.sha256(data.encode()).hexdigest())
    return whole


def _check_messages(request, paused):
    messages, open_calls, seen = request["messages"], [], set()
    _require(messages and messages[0]["role"] == "user", "the first message must be the user's")
    _require(paused or messages[-1]["role"] == "user", "this model does not support prefill")
    for index, message in enumerate(messages):
        blocks = message["content"]
        _require(blocks, "messages must have non-empty content")
        _require("thinking" not in blocks[-1]["type"], "the final block cannot be thinking")
        answered = [block["tool_use_id"] for block in blocks if block["type"] == "tool_result"]
        _require(
            sorted(answered) == sorted(open_calls), "each tool_use needs exactly its tool_result"
        )
        _require(
            all(b["type"] == "tool_result" for b in blocks[: len(answered)]), "results come first"
        )
        open_calls = [block["id"] for block in blocks if block["type"] == "tool_use"]
        _require(len(seen | set(open_calls)) == len(seen) + len(open_calls), "ids must be unique")
        seen.update(open_calls)
        _require(request.get("tools") or not seen, "requests with tool_use must define tools")
        thoughts = 0
        for block in blocks:
            _check_block(request, index, thoughts, block)
            thoughts += "thinking" in block["type"]
    _require(not open_calls, "tool_use ids were found without tool_result blocks")


class FakeAnthropic:
    """Answers with `script`: a list of turns and failures, or a function of the request."""

    most_request_bytes = 32_000_000
    stream_type = "text/event-stream"

    def __init__(self):
        self.script = []
        self.requests = []
        self.headers = []
        self.refusals = []
        self._shapes = {}
        self.hanging = threading.Event()
        self._released = threading.Event()
        self._cached = []
        self._paused = False
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.fake = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._released.set()
        self._server.shutdown()
        self._server.server_close()

    @property
    def environment(self):
        return {"ANTHROPIC_API_KEY": KEY, "ANTHROPIC_BASE_URL": self.url}

    def told(self, request=-1):
        """The blocks of a request's last message."""
        return self.requests[request]["messages"][-1]["content"]

    def is_authorized(self, path, headers, body):
        return headers.get("authorization") == f"Bearer {KEY}"

    def read(self, path, headers, body):
        """The request, in the Claude API's form."""
        _require(path == "/v1/messages", "no such path")
        _require(headers["anthropic-version"], "anthropic-version is required")
        return json.loads(body)

    def frame(self, name, data):
        return f"event: {name}\ndata: {json.dumps({'type': name} | data)}\n\n".encode()

    def error(self, status, kind, message):
        """The headers and the body."""
        return {"request-id": "req_011"}, {
            "type": "error",
            "error": {"type": kind, "message": message},
        }

    def check(self, request, body, headers):
        _require(headers["content-type"] == "application/json", "the body must be JSON")
        self.headers.append(headers)
        try:
            json.dumps(request, ensure_ascii=False, allow_nan=False).encode()
        except ValueError as error:
            raise Refused(f"The request body is not valid JSON: {error}") from error
        self.requests.append(request)
        _require(set(request) <= _FIELDS, f"extra inputs: {set(request) - _FIELDS}")
        _require(request["model"] in _MODELS, f"model: {request['model']}")
        _require(request["stream"] is True and request["max_tokens"] >= 1, "bad max_tokens")
        choice = request.get("tool_choice", {}).get("type", "auto")
        _require(choice in ("auto", "none"), "forced tool_choice")
        _require(request.get("tools") or "tool_choice" not in request, "tool_choice needs tools")
        _require(request.get("thinking", {}).get("type", "adaptive") == "adaptive", "bad thinking")
        _require(body.count(b'"cache_control":{') <= 4, "at most 4 blocks with cache_control")
        _require(all(block["text"].strip() for block in request.get("system", ())), "empty system")
        _check_tools(request.get("tools", ()))
        _check_messages(request, self._paused)
        _check_hosted_blocks(request)
        self._check_thinking_is_unchanged(request)
        _check_marks(request)
        _check_files(request)
        window = 200_000 if "-4-5" in request["model"] else CONTEXT_TOKENS
        _require(_tokens(request, body) <= window, "prompt is too long")

    def _check_thinking_is_unchanged(self, request):
        for message in request["messages"]:
            before = None
            for block in message["content"]:
                if seal := block.get("signature") or block.get("data"):
                    wanted = self._shapes.get(seal)
                    _require(wanted in (None, before), "thinking blocks cannot be modified")
                before = block["type"] if seal or before else None

    def usage(self, request):
        whole = _without_bytes(request)[:-2]
        if not (lives := _check_marks(request)):
            return {"input_tokens": len(whole) // 3}
        read = max((len(old) for old in self._cached if whole.startswith(old)), default=0) // 3
        self._cached = [*self._cached[-3:], whole]
        written = len(whole) // 3 - read
        return {
            "input_tokens": 3,
            "cache_read_input_tokens": read,
            "cache_creation_input_tokens": written,
            "cache_creation": {f"ephemeral_{lives[-1]}_input_tokens": written},
        }

    def events(self, request, reply):
        self._paused = reply["stop"] == "pause_turn"
        message = {"id": "msg_1", "type": "message", "role": "assistant", "content": []}
        yield (
            "message_start",
            {"message": message | {"usage": self.usage(request) | {"output_tokens": 1}}},
        )
        yield "ping", {}
        thoughts = 0
        for index, block in enumerate(reply["blocks"]):
            seal = _seal(request, len(request["messages"]), thoughts, block.get("thinking", ""))
            # What stands before a later thought must stand there when it comes back.
            self._shapes[seal] = reply["blocks"][index - 1]["type"] if thoughts else None
            thoughts += "thinking" in block["type"]
            start, deltas = _streamed(block, f"toolu_{len(self.requests)}_{index}", seal)
            yield "content_block_start", {"index": index, "content_block": start}
            for delta in deltas:
                yield "content_block_delta", {"index": index, "delta": delta}
            yield "content_block_stop", {"index": index}
        if not reply["fault"]:
            searches = sum(block["type"] == "web_search_tool_result" for block in reply["blocks"])
            usage = {"output_tokens": 10, "server_tool_use": {"web_search_requests": searches}}
            ending = {"stop_reason": reply["stop"], **reply["ending"]}
            yield "message_delta", {"delta": ending, "usage": usage}
            yield "message_stop", {}
        elif reply["fault"] == "error":
            yield "error", {"error": {"type": "overloaded_error", "message": "Overloaded"}}
        elif reply["fault"] == "hang":
            self.hanging.set()
            self._released.wait(60)


def _streamed(block, call_id, seal):
    def pieces(kind, field, whole):
        return [{"type": kind, field: whole[at : at + 7]} for at in range(0, len(whole), 7)]

    if block["type"] == "text":
        citations = [{"type": "citations_delta", "citation": c} for c in block.get("citations", ())]
        return text(""), citations + pieces("text_delta", "text", block["text"])
    if block["type"] == "web_search_tool_result":
        return block, []
    if block["type"] == "redacted_thinking":
        return block | {"data": seal}, []
    if block["type"] == "thinking":
        signature = [{"type": "signature_delta", "signature": seal}] * block["signed"]
        start = {"type": "thinking", "thinking": "", "signature": ""}
        return start, pieces("thinking_delta", "thinking", block["thinking"]) + signature
    given = block["input"]
    raw = given if isinstance(given, str) else json.dumps(given) if given else ""
    return {"id": call_id} | block | {"input": {}}, pieces("input_json_delta", "partial_json", raw)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle(self):
        try:
            super().handle()
        except ConnectionError:
            self.close_connection = True

    def do_POST(self):
        fake, body = self.server.fake, self.rfile.read(int(self.headers["content-length"]))
        if self.path == "/token":  # Google's, where a service account's key is exchanged
            return self._send(200, {}, {"access_token": KEY, "expires_in": 3600})
        if not fake.is_authorized(self.path, self.headers, body):
            fake.requests.append(None)
            given = self.headers.get("authorization", "").removeprefix("Bearer ")
            return self._fail(401, "authentication_error", f"invalid key {given}")
        if len(body) > fake.most_request_bytes:
            fake.refusals.append("request_too_large")
            return self._fail(413, "request_too_large", "Request exceeds the maximum size")
        try:
            request = fake.read(self.path, self.headers, body)
            fake.check(request, body, self.headers)
            _require(callable(fake.script) or fake.script, "the script has ended")
        except Refused as refusal:
            fake.refusals.append(str(refusal))
            return self._fail(400, "invalid_request_error", str(refusal))
        reply = fake.script(request) if callable(fake.script) else fake.script.pop(0)
        if "status" in reply:
            return self._fail(
                reply["status"], reply["kind"], reply["message"], reply["retry_after"]
            )
        self.send_response(200)
        self.send_header("content-type", fake.stream_type)
        self.send_header("transfer-encoding", "chunked")
        self.end_headers()
        for name, data in fake.events(request, reply):
            chunk = fake.frame(name, data)
            self.wfile.write(b"%x\r\n%b\r\n" % (len(chunk), chunk))
        self.close_connection = reply["fault"] in ("drop", "hang")
        return self.wfile.write(b"" if self.close_connection else b"0\r\n\r\n")

    def _fail(self, status, kind, message, retry_after=None):
        headers, data = self.server.fake.error(status, kind, message)
        self._send(status, headers | ({"retry-after": retry_after} if retry_after else {}), data)

    def _send(self, status, headers, data):
        body = json.dumps(data).encode()
        self.send_response(status)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(body)))
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)
