"""A loopback server for OpenAI's two APIs, also under Azure's paths. It is strict about both."""

import base64
import json
import re
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import jsonschema_rs

from ecosystem import fake_responses

KEY = "sk-test-0123456789abcdef"
AZURE_VERSION = "2025-04-01-preview"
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
            if each["type"] == "thinking" and message["role"] == "assistant":
                continue  # Mistral's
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


def _check_files(files):
    """A file with the word "corrupt" stands for one that cannot be read."""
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


def _check_chat(request):
    assert request["stream"] is True
    assert request.get("tools") != []
    assert "tools" in request or not {"parallel_tool_calls", "tool_choice"} & set(request)
    for function in (each["function"] for each in request.get("tools", ()) if "function" in each):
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


def _refuse_tools_while_reasoning(request):
    is_current = re.match(r"gpt-(6|5\.6)", request["model"])
    if is_current and request.get("tools") and request.get("reasoning_effort") != "none":
        words = "Function tools with reasoning_effort are not supported. Please use /v1/responses."
        return failure(400, words)
    return None


class FakeOpenAI(ThreadingHTTPServer):
    """Answers with `script`: a list of streams and failures, or a function of the request."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.script, self.requests, self.keys, self.refusals = [], [], [], []
        self.paths = []
        self.organization = "first"  # which alone can read its encrypted reasoning
        self.loaded_models = None  # what Ollama's /api/ps lists
        self.root = f"http://127.0.0.1:{self.server_port}"
        self.url = f"{self.root}/v1"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def azure_client(self, **options):
        import openai

        options = options if "azure_ad_token_provider" in options else {"api_key": KEY} | options
        return openai.AsyncAzureOpenAI(
            azure_endpoint=self.root, api_version=AZURE_VERSION, **options
        )

    def client_for_openai_itself(self):
        """It has OpenAI's own URL, and a transport that brings each request here."""
        import httpx2
        import openai

        port = self.server_port

        class Here(httpx2.AsyncHTTPTransport):
            async def handle_async_request(self, request):
                request.url = request.url.copy_with(scheme="http", host="127.0.0.1", port=port)
                return await super().handle_async_request(request)

        http = httpx2.AsyncClient(transport=Here(), trust_env=False)
        url = "https://api.openai.com/v1"
        return openai.AsyncOpenAI(api_key=KEY, base_url=url, http_client=http)

    def answer(self, path, request):
        json.dumps(request, ensure_ascii=False, allow_nan=False).encode()
        if path in ("/v1/responses", f"/openai/responses?api-version={AZURE_VERSION}"):
            _check_files(fake_responses.files_in(request))
            fake_responses.check(request, self.organization, check_schema)
        else:
            azure = f"/openai/deployments/{request['model']}/chat/completions"
            assert path in ("/v1/chat/completions", f"{azure}?api-version={AZURE_VERSION}")
            _check_files(files_in(request))
            _check_chat(request)
            if refusal := _refuse_tools_while_reasoning(request):
                return refusal
        reply = self.script(request) if callable(self.script) else self.script.pop(0)
        if "items" not in reply:
            return reply
        return list(fake_responses.events(request, reply, len(self.requests), self.organization))


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        models = self.server.loaded_models
        status = 200 if self.path == "/api/ps" and models is not None else 404
        self._send(status, "application/json", json.dumps({"models": models}))

    def do_POST(self):
        fake = self.server
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        bearer = self.headers.get("authorization", "").removeprefix("Bearer ")
        if _is_a_trial(request) and not callable(fake.script):
            answer = fake_responses.events(request, fake_responses.says("Hm"), 0, "")
            return self._send_events(answer if "input" in request else says("Hm", "length"))
        fake.requests.append(request)
        fake.paths.append(self.path)
        fake.keys.append(self.headers.get("api-key", bearer))
        fake.headers = str(self.headers)
        try:
            assert self.headers["content-type"] == "application/json"
            assert int(self.headers["content-length"]) <= 50_000_000
            reply = fake.answer(self.path, request)
        except fake_responses.StaleReasoning as error:
            reply = failure(400, str(error), code="invalid_encrypted_content")
        except Exception as error:
            fake.refusals.append((error, request))
            reply = failure(400, repr(error))
        if isinstance(reply, dict):
            body = json.dumps(reply.get("body", reply))
            return self._send(reply["status"], "application/json", body)
        return self._send_events(reply)

    def _send_events(self, events):
        text = ""
        for event in events:
            if isinstance(event, dict) and "type" in event:
                text += f"event: {event['type']}\n"
            text += f"data: {event if isinstance(event, str) else json.dumps(event)}\n\n"
        ending = "" if "/responses" in self.path else "data: [DONE]\n\n"
        self._send(200, "text/event-stream", text + ending)

    def _send(self, status, kind, text):
        self.send_response(status)
        self.send_header("content-type", kind)
        self.send_header("retry-after", "0.01")
        self.send_header("x-request-id", "req_17")
        with suppress(ConnectionError):
            self.end_headers()
            self.wfile.write(text.encode())


def _is_a_trial(request):
    """The fixed `USAGE` makes a long prompt look cut. Finding out takes no turn of a script."""
    return request.get("max_tokens") == 1 or request.get("max_output_tokens") == 16
