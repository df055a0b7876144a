"""A request's line in the results of a batch, as a reply or an error."""

import json
from collections.abc import Callable, Iterator, Mapping
from copy import deepcopy
from typing import Any

from olane import Delta, ModelError
from olane.plugins.models.anthropic._errors import overflow_or_raise
from olane.plugins.models.anthropic._reply import StreamAccumulator
from olane.plugins.models.anthropic_batch._api import Api, Refusal
from olane.records import Reply, Usage

# The status that each error has outside a batch. Any other is taken for a 500.
_STATUSES = {
    "invalid_request_error": 400,
    "authentication_error": 401,
    "billing_error": 402,
    "permission_error": 403,
    "not_found_error": 404,
    "request_too_large": 413,
    "rate_limit_error": 429,
    "timeout_error": 504,
    "overloaded_error": 529,
}


def reply_of(
    result: Mapping[str, Any], api: Api, emit: Callable[[Delta], None], *, has_files: bool
) -> Reply:
    if result["type"] == "succeeded":
        return _decoded(deepcopy(result["message"]), emit)
    if result["type"] == "errored":
        status = _STATUSES.get(result["error"]["error"]["type"], 500)
        return reply_to_refusal(Refusal(status, result["error"]), api, has_files=has_files)
    if result["type"] == "canceled":
        raise ModelError("Someone cancelled its batch at Anthropic before this turn was answered.")
    raise ModelError(f"Anthropic's batch gave no reply: the request is {result['type']!r:.80}.")


def reply_to_refusal(refusal: Refusal, api: Api, *, has_files: bool) -> Reply:
    """It means what it would mean outside a batch."""
    import anthropic
    import httpx2

    request = httpx2.Request("POST", api.client.base_url)
    response = httpx2.Response(refusal.status, headers=refusal.headers, request=request)
    error = anthropic.APIStatusError(json.dumps(refusal.body), response=response, body=refusal.body)
    return overflow_or_raise(error, api.client, has_files=has_files)


def usage_of(succeeded: Mapping[str, Any]) -> Usage:
    bare = {"usage": succeeded["message"]["usage"], "content": [], "stop_reason": "end_turn"}
    return _decoded(bare, lambda _: None).usage


def _decoded(message: dict[str, Any], emit: Callable[[Delta], None]) -> Reply:
    accumulator = StreamAccumulator(emit)
    for event in _as_events(message):
        accumulator.add(event)
    return accumulator.reply()


def _as_events(message: dict[str, Any]) -> Iterator[dict[str, Any]]:
    yield {"type": "message_start", "message": message}
    for index, block in enumerate(message["content"]):
        yield {"type": "content_block_start", "index": index, "content_block": block}
    yield {"type": "message_delta", "delta": message}
    yield {"type": "message_stop"}
