"""Loopback servers for Gemini, Bedrock Converse and Mistral, strict about what they are sent.

A script is a list of turns, or a function from a request to a turn. A turn is a text, a list of
calls by name and arguments, a `Says`, or a `Fails`.
"""

import base64
import json
import re
import struct
import threading
import zlib
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import jsonschema_rs

KEY = "dummy-0123456789abcdef"
SESSION_TOKEN = "dummy-session-0123456789"
THOUGHT = "Let me see."
SIGNATURE = base64.b64encode(b"signed").decode()
NO_SIGNATURE = b"skip_thought_signature_validator"


@dataclass
class Says:
    text: str = ""
    calls: list = field(default_factory=list)
    finish: str | None = None
    breaks_off: bool = False
    searched_for: str | None = None


@dataclass
class Fails:
    status: int
    message: str
    kind: str = ""
    headers: dict = field(default_factory=dict)
    details: list = field(default_factory=list)


def _words(text):
    return re.findall(r"\s*\S+", text)


def _server_sent(events):
    return b"".join(f"data: {json.dumps(event)}\n\n".encode() for event in events)


def _decoded(text):
    return base64.b64decode(text.replace("-", "+").replace("_", "/"))


def _objects_in(data):
    if isinstance(data, dict):
        yield data
    if isinstance(data, dict | list):
        for each in data.values() if isinstance(data, dict) else data:
            yield from _objects_in(each)


def _check_schema(schema):
    assert schema.get("type") == "object", "a tool's schema must be an object"
    assert "$schema" not in schema
    assert jsonschema_rs.meta.is_valid(schema), "a tool's schema must be draft 2020-12"


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        status, headers, content = self.server.answer(unquote(self.path), self.headers, body)
        with suppress(ConnectionError):
            self.send_response(status)
            for name, value in {**headers, "content-length": len(content)}.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(content)


class _Fake(ThreadingHTTPServer):
    content_type = "text/event-stream"
    refusal_kind = ""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.script = []
        self.requests = []
        self.refusals = []

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def answer(self, path, headers, body):
        request = json.loads(body)
        self.requests.append(request)
        try:
            self.check(path, headers, request)
            turn = self.script(request) if callable(self.script) else self.script.pop(0)
        except (AssertionError, LookupError) as error:
            self.refusals.append(repr(error))
            turn = Fails(400, repr(error), self.refusal_kind)
        if isinstance(turn, Fails):
            headers, error = self.error(turn)
            headers = {"content-type": "application/json", **headers, **turn.headers}
            return turn.status, headers, json.dumps(error).encode()
        if not isinstance(turn, Says):
            turn = Says(turn) if isinstance(turn, str) else Says(calls=turn)
        return 200, {"content-type": self.content_type}, self.stream(turn)

    def turns_taken(self, request):
        return sum(each["role"] == "assistant" for each in request["messages"])


class FakeGemini(_Fake):
    refusal_kind = "INVALID_ARGUMENT"
    path = r"/v1beta/models/[\w.-]+:streamGenerateContent\?alt=sse"

    def check_credentials(self, headers):
        assert headers["x-goog-api-key"] == KEY

    def check(self, path, headers, request):
        assert re.fullmatch(self.path, path), path
        self.check_credentials(headers)
        self._check_tools(request)
        contents = request["contents"]
        assert contents[0]["role"] == contents[-1]["role"] == "user"
        open_calls = []
        for content in contents:
            parts = content["parts"]
            assert parts, "contents.parts must not be empty"
            answered = [p["functionResponse"]["name"] for p in parts if "functionResponse" in p]
            assert answered == open_calls, "each function call needs its response, at once"
            calls = [part for part in parts if "functionCall" in part]
            open_calls = [part["functionCall"]["name"] for part in calls]
            if calls:
                assert "thoughtSignature" in calls[0], "Function call is missing a signature"
            for part in parts:
                assert part.get("text") != "" or "thoughtSignature" in part, "empty text parameter"
                if signature := part.get("thoughtSignature"):
                    assert _decoded(signature) in (b"signed", NO_SIGNATURE), "Corrupted signature"

    def _check_tools(self, request):
        tools = request.get("tools", [])
        declared = [each for tool in tools for each in tool.get("functionDeclarations", [])]
        if declared and any("googleSearch" in tool for tool in tools):
            is_set = request["toolConfig"].get("includeServerSideToolInvocations", False)
            assert is_set != isinstance(self, FakeVertex), (
                "only the Gemini API has it, and needs it"
            )
        for each in declared:
            assert re.fullmatch(r"[a-zA-Z_][\w.:-]{0,63}", each["name"]), "Invalid function name"
            schema = each.get("parametersJsonSchema") or each["parameters_json_schema"]
            _check_schema(schema)
            for part in _objects_in(schema):
                # The real API takes some references, and refuses loops, siblings and deep targets.
                assert not isinstance(part.get("$ref"), str), "reference to undefined schema"
                assert part.get("type") != "array" or "items" in part, "items: missing field"

    def turns_taken(self, request):
        return sum(each["role"] == "model" for each in request["contents"])

    def files(self, request):
        found = [part["inlineData"] for part in _objects_in(request) if "inlineData" in part]
        return [_decoded(each["data"]) for each in found]

    def error(self, turn):
        error = {"code": turn.status, "message": turn.message, "status": turn.kind}
        return {}, {"error": error | {"details": turn.details}}

    def stream(self, turn):
        chunks = [[{"text": THOUGHT, "thought": True}]]
        chunks += [[{"text": word}] for word in _words(turn.text)]
        if turn.calls:
            calls = [{"functionCall": {"name": name, "args": args}} for name, args in turn.calls]
            calls[0]["thoughtSignature"] = SIGNATURE
            chunks.append(calls)
        events = [
            {
                "candidates": [{"content": {"role": "model", "parts": parts}}],
                "usageMetadata": {"promptTokenCount": 100, "cachedContentTokenCount": 60},
            }
            for parts in chunks
        ]
        if not turn.breaks_off:
            last = events[-1]["candidates"][0]
            last["finishReason"] = turn.finish or "STOP"
            events[-1]["usageMetadata"] |= {"candidatesTokenCount": 4, "thoughtsTokenCount": 3}
            if turn.searched_for:
                last["groundingMetadata"] = {
                    "webSearchQueries": [turn.searched_for],
                    "groundingChunks": [{"web": {"uri": "https://example.com", "title": "Tea"}}],
                }
        return _server_sent(events)


class FakeVertex(FakeGemini):
    path = (
        r"/v1(beta1)?/projects/shop/locations/europe-west4/publishers/google"
        r"/models/[\w.-]+:streamGenerateContent\?alt=sse"
    )

    def check_credentials(self, headers):
        assert headers["authorization"] == f"Bearer {KEY}"


def _frame(kind, body):
    """One message of AWS's event stream."""
    headers = {":event-type": kind, ":message-type": "event", ":content-type": "application/json"}
    head = b"".join(
        bytes([len(name)]) + name.encode() + b"\7" + struct.pack(">H", len(value)) + value.encode()
        for name, value in headers.items()
    )
    payload = json.dumps(body).encode()
    lengths = struct.pack(">II", 16 + len(head) + len(payload), len(head))
    message = lengths + struct.pack(">I", zlib.crc32(lengths)) + head + payload
    return message + struct.pack(">I", zlib.crc32(message))


class FakeBedrock(_Fake):
    content_type = "application/vnd.amazon.eventstream"
    refusal_kind = "ValidationException"

    def check(self, path, headers, request):
        assert re.fullmatch(r"/model/[\w.:-]+/converse-stream", path), path
        assert headers["authorization"].startswith("AWS4-HMAC-SHA256 Credential=dummy/")
        for tool in request.get("toolConfig", {}).get("tools", []):
            if spec := tool.get("toolSpec"):
                assert re.fullmatch(r"[\w-]{1,64}", spec["name"])
                _check_schema(spec["inputSchema"]["json"])
                assert not spec["inputSchema"]["json"].keys() & {"anyOf", "oneOf", "allOf"}
        messages = request["messages"]
        roles = [message["role"] for message in messages]
        assert roles == ["user", "assistant"] * (len(roles) // 2) + ["user"], "roles must alternate"
        all_ids = []
        open_ids = []
        for message in messages:
            blocks = message["content"]
            self._check_blocks(blocks)
            answered = [each["toolResult"]["toolUseId"] for each in blocks if "toolResult" in each]
            assert answered == open_ids, "Expected toolResult blocks"
            open_ids = [each["toolUse"]["toolUseId"] for each in blocks if "toolUse" in each]
            all_ids += open_ids
        assert len(set(all_ids)) == len(all_ids), "toolUse ids must be unique"
        assert all(re.fullmatch(r"[a-zA-Z0-9_.:-]{1,64}", each) for each in all_ids)
        assert not all_ids or "toolConfig" in request, "The toolConfig field must be defined"
        names = [each["document"]["name"] for each in _objects_in(messages) if "document" in each]
        assert len(set(names)) == len(names) <= 5, "at most five documents, with distinct names"
        assert sum("cachePoint" in each for each in _objects_in(request)) <= 4

    def _check_blocks(self, blocks):
        assert blocks, "The content field is empty"
        texts = [block["text"] for block in blocks if "text" in block]
        assert all(text.strip() for text in texts), "The text field is blank"
        for block in blocks:
            assert "document" not in block or texts, "A text block must come with a document"
            if call := block.get("toolUse"):
                assert isinstance(call["input"], dict)
                assert re.fullmatch(r"[\w-]{1,64}", call["name"], re.ASCII)
            if thought := block.get("reasoningContent"):
                assert thought["reasoningText"] == {"text": THOUGHT, "signature": SIGNATURE}

    def files(self, request):
        sources = [each["source"] for each in _objects_in(request["messages"]) if "source" in each]
        return [_decoded(source["bytes"]) for source in sources]

    def error(self, turn):
        return {"x-amzn-errortype": turn.kind}, {"message": turn.message}

    def stream(self, turn):
        thought = [{"reasoningContent": {"text": THOUGHT}}]
        blocks = [(None, [*thought, {"reasoningContent": {"signature": SIGNATURE}}])]
        if turn.text:
            blocks.append((None, [{"text": word} for word in _words(turn.text)] or [{"text": " "}]))
        for number, (name, arguments) in enumerate(turn.calls):
            start = {"toolUse": {"toolUseId": f"use_{len(self.requests)}_{number}", "name": name}}
            text = json.dumps(arguments)
            blocks.append((start, [{"toolUse": {"input": each}} for each in (text[:3], text[3:])]))
        events = [("messageStart", {"role": "assistant"})]
        for index, (start, deltas) in enumerate(blocks):
            where = {"contentBlockIndex": index}
            events += [("contentBlockStart", where | {"start": start})] if start else []
            events += [("contentBlockDelta", where | {"delta": delta}) for delta in deltas]
            events.append(("contentBlockStop", where))
        if not turn.breaks_off:
            finish = turn.finish or ("tool_use" if turn.calls else "end_turn")
            usage = {"inputTokens": 40, "cacheReadInputTokens": 60, "outputTokens": 7}
            events.append(("messageStop", {"stopReason": finish}))
            events.append(("metadata", {"usage": usage | {"totalTokens": 107}, "metrics": {}}))
        return b"".join(_frame(*event) for event in events)


class FakeMistral(_Fake):
    def check(self, path, headers, request):
        assert path.partition("#")[0] == "/v1/chat/completions", path
        assert headers["authorization"] == f"Bearer {KEY}"
        for tool in request.get("tools") or []:
            _check_schema(tool["function"]["parameters"])
        previous = None
        open_ids = []
        for message in request["messages"]:
            role = message["role"]
            assert (previous, role) != ("tool", "user"), "Unexpected role 'user' after role 'tool'"
            previous = role
            if role == "tool":
                assert message["tool_call_id"] == open_ids.pop(0), "Unexpected tool call id"
                continue
            assert not open_ids, "Not the same number of function calls and responses"
            open_ids = [call["id"] for call in message.get("tool_calls") or []]
            assert all(re.fullmatch("[a-zA-Z0-9]{9}", each) for each in open_ids), open_ids
            assert message.get("content") or open_ids, "a message needs content or tool_calls"
        assert previous in ("user", "tool"), "Expected last role User or Tool"

    def turns_taken(self, request):
        """Without the turn that pydantic-ai puts between a tool's message and the user's."""
        return super().turns_taken(request) - json.dumps(request).count('"OK"')

    def files(self, request):
        urls = re.findall(r'"data:[\w/]+;base64,([^"]+)"', json.dumps(request))
        return list(map(_decoded, urls))

    def error(self, turn):
        return {}, {"object": "error", "message": turn.message, "type": turn.kind}

    def stream(self, turn):
        deltas = [{"role": "assistant", "content": ""}]
        deltas += [{"content": word} for word in _words(turn.text)]
        for index, (name, arguments) in enumerate(turn.calls):
            function = {"name": name, "arguments": json.dumps(arguments)}
            call_id = f"c{len(self.requests):06}{index:02}"
            deltas.append({"tool_calls": [{"id": call_id, "index": index, "function": function}]})
        head = {"id": "1", "model": "mistral-large-latest", "created": 1}
        events = [
            head | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]}
            for delta in deltas
        ]
        if turn.breaks_off:
            return _server_sent(events)
        finish = turn.finish or ("tool_calls" if turn.calls else "stop")
        events[-1]["choices"][0]["finish_reason"] = finish
        events[-1]["usage"] = {
            "prompt_tokens": 100,
            "completion_tokens": 7,
            "total_tokens": 107,
            "prompt_tokens_details": {"cached_tokens": 60},
        }
        return _server_sent(events) + b"data: [DONE]\n\n"


def gemini(url, name="gemini-3.8-flash"):
    from pydantic_ai.models.google import GoogleModel
    from pydantic_ai.providers.google import GoogleProvider

    return GoogleModel(name, provider=GoogleProvider(api_key=KEY, base_url=url))


def vertex(url, project="shop"):
    from google.oauth2.credentials import Credentials
    from pydantic_ai.models.google import GoogleModel
    from pydantic_ai.providers.google_cloud import GoogleCloudProvider

    provider = GoogleCloudProvider(
        credentials=Credentials(KEY), project=project, location="europe-west4", base_url=url
    )
    return GoogleModel("gemini-3.8-flash", provider=provider)


def bedrock(url, name="us.anthropic.claude-sonnet-4-6"):
    from pydantic_ai.models.bedrock import BedrockConverseModel
    from pydantic_ai.providers.bedrock import BedrockProvider

    provider = BedrockProvider(
        aws_access_key_id="dummy",
        aws_secret_access_key=KEY,
        aws_session_token=SESSION_TOKEN,
        region_name="us-east-1",
        base_url=url,
    )
    return BedrockConverseModel(name, provider=provider)


def mistral(url):
    from pydantic_ai.models.mistral import MistralModel
    from pydantic_ai.providers.mistral import MistralProvider

    return MistralModel("mistral-large-latest", provider=MistralProvider(api_key=KEY, base_url=url))


# The SDK's module, the server, and a function from its URL to pydantic-ai's model.
PROVIDERS = {
    "gemini": ("google.genai", FakeGemini, gemini),
    "vertex": ("google.genai", FakeVertex, vertex),
    "bedrock": ("boto3", FakeBedrock, bedrock),
    "mistral": ("mistralai", FakeMistral, mistral),
}
