"""What a reply keeps in `native`: thoughts, signatures, and the calls of hosted tools."""

import json
from dataclasses import replace
from typing import Any

from pydantic import TypeAdapter
from pydantic_ai.messages import FilePart, ModelResponse, TextPart, ToolCallPart

from olane.plugins.models._shared import arguments_of
from olane.plugins.models.pydantic_ai._tools import legal_name, sendable
from olane.records import Reply, ToolCall

_RESPONSE = TypeAdapter(ModelResponse)
# These tell pydantic-ai that the signatures are this provider's own.
_KEPT_FIELDS = {
    "parts",
    "model_name",
    "provider_name",
    "canonical_system",
    "provider_response_id",
    "provider_details",
    "state",
}


def native_of(response: ModelResponse) -> str | None:
    if response.state != "suspended" and all(map(_is_plain, response.parts)):
        return None
    parts = [
        # The reply has the arguments already.
        replace(part, args=None) if isinstance(part, ToolCallPart) else part
        for part in response.parts
        if not isinstance(part, FilePart)
    ]
    kept = replace(response, parts=parts)
    data = _RESPONSE.dump_python(kept, mode="json", include=_KEPT_FIELDS)
    return json.dumps(data, separators=(",", ":"))


def _is_plain(part: Any) -> bool:
    return isinstance(part, TextPart | ToolCallPart) and not (part.provider_details or part.id)


def restored(reply: Reply, ids: list[str]) -> ModelResponse | None:
    """None if there is nothing to restore, or if middleware has changed the reply since."""
    is_empty = not (reply.text.strip() or reply.calls or reply.stop == "paused")
    if reply.native is None or is_empty:
        return None
    try:
        response = _RESPONSE.validate_json(reply.native)
    except ValueError:
        return None
    names = [legal_name(part.tool_name) for part in response.tool_calls]
    if text_of(response) != reply.text or names != [legal_name(c.name) for c in reply.calls]:
        return None
    for part, call, call_id in zip(response.tool_calls, reply.calls, ids, strict=True):
        part.tool_name = legal_name(call.name)
        part.args = arguments_to_send(call)
        part.tool_call_id = call_id
    if response.provider_name == "bedrock":  # it sends blank text, and refuses to take it back
        response.parts = [part for part in response.parts if not _is_blank(part)]
    return response


def _is_blank(part: Any) -> bool:
    return isinstance(part, TextPart) and not part.content.strip()


def text_of(response: ModelResponse) -> str:
    return "".join(part.content for part in response.parts if isinstance(part, TextPart))


def arguments_to_send(call: ToolCall) -> dict[str, Any]:
    text = sendable(json.dumps(arguments_of(call), ensure_ascii=False))
    arguments: dict[str, Any] = json.loads(text)
    return arguments
