"""A strict loopback server for Anthropic's Messages and Message Batches, which keeps a bill."""

import json
import re
import threading
import time
from collections import Counter
from dataclasses import dataclass, field
from datetime import UTC, datetime
from decimal import Decimal
from hashlib import sha256
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qsl, urlsplit

from anthropic.types.message_create_params import MessageCreateParamsStreaming

from billing import MODEL, PromptCache, Refused, blocks_of, dollars, require, tokens_of, usage_json

KEY = "sk-ant-test-0123456789abcdef"
_FIELDS = set(MessageCreateParamsStreaming.__annotations__)
_BATCHES = "/v1/messages/batches"
_KINDS = {
    400: "invalid_request_error",
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    529: "overloaded_error",
}


def text(words):
    return {"type": "text", "text": words}


def use(name, **arguments):
    return {"type": "tool_use", "name": name, "input": arguments}


def errored(kind, message="It went wrong."):
    """A result that a script can give in a batch, as it can `{"type": "expired"}`."""
    return {"type": "errored", "error": _error(kind, message)}


def _error(kind, message):
    return {"type": "error", "error": {"type": kind, "message": message}}


def turns_taken(request):
    return sum(message["role"] == "assistant" for message in request["messages"])


class Failure(Exception):
    """An answer other than 200. With no status, the connection is dropped."""

    def __init__(self, status=None, message="It went wrong."):
        super().__init__(message)
        self.status = status


class Charge(NamedTuple):
    request: dict
    tokens: Counter
    dollars: Decimal


@dataclass
class Batch:
    id: str
    requests: list
    created: float = field(default_factory=time.time)
    results: list | None = None
    is_cancelled: bool = False
    is_archived: bool = False


class BillingServer:
    """`script` is a function from a request to the blocks of its reply.

    `time_of` gives the second at which a request counts as made, for the cache. `before` and
    `after` are called around each action with its name, and may raise `Failure`.
    """

    most_requests = 100_000
    most_bytes = 256_000_000

    def __init__(self, script=None, *, time_of=lambda request: 0, batch_hits=True):
        self.script = script
        self.time_of = time_of
        self.batch_hits = batch_hits
        self.is_holding = False  # batches stay in progress meanwhile
        self.before = self.after = lambda action: None
        self.workspaces = {KEY: {}}  # by key, its batches
        self.charges = []
        self.actions = Counter()
        self.refusals = []
        self._made = 0
        self._cache = PromptCache()
        self._lock = threading.Lock()
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.api = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    @property
    def environment(self):
        return {"ANTHROPIC_API_KEY": KEY, "ANTHROPIC_BASE_URL": self.url}

    @property
    def batches(self):
        return self.workspaces[KEY]

    @property
    def bill(self):
        return sum(charge.dollars for charge in self.charges)

    def serve(self, method, url, key, body):
        """Returns a content type and a body, or raises `Failure`."""
        if key not in self.workspaces:
            raise Failure(401, f"invalid key {key}")
        action, batch_id = _route(method, urlsplit(url).path)
        self.actions[action] += 1
        self.before(action)
        with self._lock:
            try:
                answer = self._act(action, self.workspaces[key], batch_id, url, body)
            except Refused as refusal:
                self.refusals.append(str(refusal))
                raise Failure(400, str(refusal)) from None
        self.after(action)
        return answer if isinstance(answer, tuple) else ("application/json", json.dumps(answer))

    def _act(self, action, batches, batch_id, url, body):
        if action == "message":
            request = json.loads(body)
            message = self._answer(request, in_a_batch=False)
            return ("text/event-stream", _stream(message)) if request.get("stream") else message
        if action == "create":
            return self._create(batches, body)
        if action == "list":
            return self._list(batches, dict(parse_qsl(urlsplit(url).query)))
        if batch_id not in batches:
            raise Failure(404, f"No batch {batch_id}")
        batch = batches[batch_id]
        if action == "results":
            require(batch.results is not None, "The batch has not ended.")
            if batch.is_archived:
                raise Failure(404, "The results are no longer available.")
            return "application/binary", "".join(f"{json.dumps(r)}\n" for r in batch.results)
        if action == "cancel":
            batch.is_cancelled = batch.results is None
        else:
            self._process(batch)
        return self._describe(batch)

    def _create(self, batches, body):
        if len(body) > self.most_bytes:
            raise Failure(413, "The request is too large.")
        given = json.loads(body)
        require(set(given) == {"requests"}, "Extra inputs are not permitted.")
        requests = given["requests"]
        require(1 <= len(requests) <= self.most_requests, "requests: too few or too many")
        ids = {each["custom_id"] for each in requests}
        require(len(ids) == len(requests), "custom_id must be unique within a batch.")
        for each in requests:
            require(set(each) == {"custom_id", "params"}, "Extra inputs are not permitted.")
            require(re.fullmatch(r"[a-zA-Z0-9_-]{1,64}", each["custom_id"]), "bad custom_id")
            require(not each["params"].get("stream"), "stream is not supported in a batch.")
            require("speed" not in each["params"], "speed is not supported in a batch.")
        self._made += 1
        batch = Batch(f"msgbatch_{self._made:06}", requests)
        batches[batch.id] = batch
        self._process(batch)  # so it is billed, whether or not its sender ever asks for it
        return self._describe(batch, is_new=True)

    def _list(self, batches, query):
        limit = int(query.get("limit", 20))
        require(1 <= limit <= 1000 and "before_id" not in query, "bad query")
        older = [each for each in reversed(batches) if each < query.get("after_id", "~")]
        page = older[:limit]
        return {
            "data": [self._describe(batches[each]) for each in page],
            "has_more": len(older) > limit,
            "first_id": page[0] if page else None,
            "last_id": page[-1] if page else None,
        }

    def release(self):
        with self._lock:
            self.is_holding = False
            for batches in self.workspaces.values():
                for batch in batches.values():
                    self._process(batch)

    def _process(self, batch):
        if batch.results is None and (batch.is_cancelled or not self.is_holding):
            results = [
                {"custom_id": each["custom_id"], "result": self._result(batch, each["params"])}
                for each in batch.requests
            ]
            batch.results = sorted(results, key=lambda line: sha256(repr(line).encode()).digest())

    def _result(self, batch, request):
        if batch.is_cancelled:
            return {"type": "canceled"}
        try:
            answer = self._answer(request, in_a_batch=True)
        except Refused as refusal:  # a request's own faults show only when its batch ends
            self.refusals.append(str(refusal))
            return errored("invalid_request_error", str(refusal))
        return {"type": "succeeded", "message": answer} if answer["type"] == "message" else answer

    def _describe(self, batch, *, is_new=False):
        has_ended = batch.results is not None and not is_new
        counts = dict.fromkeys(["processing", "succeeded", "errored", "canceled", "expired"], 0)
        if has_ended:
            counts |= Counter(line["result"]["type"] for line in batch.results)
        else:
            counts["processing"] = len(batch.requests)
        status = "canceling" if batch.is_cancelled else "in_progress"
        now = _time(time.time())
        return {
            "id": batch.id,
            "type": "message_batch",
            "processing_status": "ended" if has_ended else status,
            "request_counts": counts,
            "created_at": _time(batch.created),
            "expires_at": _time(batch.created + 24 * 3600),
            "ended_at": now if has_ended else None,
            "archived_at": now if batch.is_archived else None,
            "cancel_initiated_at": now if batch.is_cancelled else None,
            "results_url": f"{self.url}{_BATCHES}/{batch.id}/results" if has_ended else None,
        }

    def _answer(self, request, *, in_a_batch):
        _check(request)
        blocks = self.script(request)
        if isinstance(blocks, dict):
            return blocks
        may_hit = self.batch_hits or not in_a_batch
        tokens = self._cache.charge(request, self.time_of(request), may_hit=may_hit)
        tokens["output"] = sum(map(tokens_of, blocks))
        self.charges.append(Charge(request, tokens, dollars(tokens, in_a_batch=in_a_batch)))
        number = len(self.charges)
        content = [
            block | {"id": f"toolu_{number}_{index}"} if block["type"] == "tool_use" else block
            for index, block in enumerate(blocks)
        ]
        return {
            "id": f"msg_{number}",
            "type": "message",
            "role": "assistant",
            "model": request["model"],
            "content": content,
            "stop_reason": "tool_use" if content[-1]["type"] == "tool_use" else "end_turn",
            "stop_sequence": None,
            "usage": usage_json(tokens) | {"service_tier": "batch" if in_a_batch else "standard"},
        }


def _route(method, path):
    if (method, path) == ("POST", "/v1/messages"):
        return "message", None
    if path == _BATCHES:
        return ("create" if method == "POST" else "list"), None
    found = re.fullmatch(rf"{_BATCHES}/(\w+)(/results|/cancel)?", path)
    actions = {("GET", None): "retrieve", ("GET", "/results"): "results"}
    actions["POST", "/cancel"] = "cancel"
    if not (found and (method, found[2]) in actions):
        raise Failure(404, f"No such path: {method} {path}")
    return actions[method, found[2]], found[1]


def _check(request):
    require(set(request) <= _FIELDS, f"Extra inputs: {set(request) - _FIELDS}")
    require(request["model"] == MODEL and request["max_tokens"] >= 1, "bad model or max_tokens")
    roles = [message["role"] for message in request["messages"]]
    require(roles and roles[0] == roles[-1] == "user", "The user must speak first and last.")
    open_calls = set()
    for message in request["messages"]:
        blocks = blocks_of(message["content"])
        require(blocks and all(each.get("text", "-").strip() for each in blocks), "empty content")
        answered = {each["tool_use_id"] for each in blocks if each["type"] == "tool_result"}
        require(answered == open_calls, "Each tool_use needs exactly its tool_result.")
        open_calls = {each["id"] for each in blocks if each["type"] == "tool_use"}


def _time(seconds):
    return datetime.fromtimestamp(seconds, UTC).isoformat()


def _stream(message):
    events = [("message_start", {"message": message | {"content": [], "stop_reason": None}})]
    for index, block in enumerate(message["content"]):
        if block["type"] == "text":
            start, delta = text(""), {"type": "text_delta", "text": block["text"]}
        else:
            start = block | {"input": {}}
            delta = {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
        events.append(("content_block_start", {"index": index, "content_block": start}))
        events.append(("content_block_delta", {"index": index, "delta": delta}))
        events.append(("content_block_stop", {"index": index}))
    end = {"delta": {"stop_reason": message["stop_reason"]}, "usage": message["usage"]}
    events += [("message_delta", end), ("message_stop", {})]
    return "".join(
        f"event: {name}\ndata: {json.dumps({'type': name} | data)}\n\n" for name, data in events
    )


class _Server(ThreadingHTTPServer):
    request_queue_size = 256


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

    def do_GET(self):
        length = int(self.headers.get("content-length", 0))
        body = self.rfile.read(length)
        bearer = self.headers.get("authorization", "").removeprefix("Bearer ")
        try:
            if len(body) < length:  # its sender died
                raise Failure
            key = self.headers.get("x-api-key", bearer)
            self._send(200, *self.server.api.serve(self.command, self.path, key, body))
        except Failure as failure:
            if failure.status is None:
                self.close_connection = True
            else:
                error = _error(_KINDS.get(failure.status, "api_error"), str(failure))
                self._send(failure.status, "application/json", json.dumps(error))

    do_POST = do_GET

    def _send(self, status, content_type, body):
        data = body.encode()
        self.send_response(status)
        self.send_header("content-type", content_type)
        self.send_header("content-length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)
