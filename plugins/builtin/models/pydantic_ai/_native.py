"""What a reply keeps in `native`: thoughts, signatures, and the calls of hosted tools."""

import json
from dataclasses import replace
from typing import Any

from pydantic import TypeAdapter
from pydantic_ai.messages import FilePart, ModelResponse, ModelResponsePart, TextPart, ToolCallPart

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
    parts = [_emptied(part) for part in response.parts if not isinstance(part, FilePart)]
    data = _RESPONSE.dump_python(replace(response, parts=parts), mode="json", include=_KEPT_FIELDS)
    text_lengths = [len(part.content) for part in _text_parts(response)]
    return json.dumps({"response": data, "text_lengths": text_lengths}, separators=(",", ":"))


def _emptied(part: ModelResponsePart) -> ModelResponsePart:
    """The reply has the text and the arguments, and a copy would outlive their redaction."""
    if isinstance(part, TextPart):
        return replace(part, content="")
    return replace(part, args=None) if isinstance(part, ToolCallPart) else part


def _is_plain(part: ModelResponsePart) -> bool:
    return isinstance(part, TextPart | ToolCallPart) and not (part.provider_details or part.id)


def restored(reply: Reply, ids: list[str]) -> ModelResponse | None:
    """None if there is nothing to restore, or if middleware has changed the reply since."""
    is_empty = not (reply.text.strip() or reply.calls or reply.stop == "paused")
    if reply.native is None or is_empty:
        return None
    try:
        native = json.loads(reply.native)
        response = _RESPONSE.validate_json(json.dumps(native["response"]))
        lengths = native["text_lengths"]
    except (ValueError, TypeError, KeyError):
        return None
    names = [legal_name(part.tool_name) for part in response.tool_calls]
    if sum(lengths) != len(reply.text) or names != [legal_name(c.name) for c in reply.calls]:
        return None
    rest = sendable(reply.text)
    for text_part, length in zip(_text_parts(response), lengths, strict=True):
        text_part.content = rest[:length]
        rest = rest[length:]
    for part, call, call_id in zip(response.tool_calls, reply.calls, ids, strict=True):
        part.tool_name = legal_name(call.name)
        part.args = arguments_to_send(call)
        part.tool_call_id = call_id
    if response.provider_name == "bedrock":  # it sends blank text, and refuses to take it back
        response.parts = [part for part in response.parts if not _is_blank(part)]
    return response


def _is_blank(part: ModelResponsePart) -> bool:
    return isinstance(part, TextPart) and not part.content.strip()


def text_of(response: ModelResponse) -> str:
    return "".join(part.content for part in _text_parts(response))


def _text_parts(response: ModelResponse) -> list[TextPart]:
    return [part for part in response.parts if isinstance(part, TextPart)]


def arguments_to_send(call: ToolCall) -> dict[str, Any]:
    text = sendable(json.dumps(arguments_of(call), ensure_ascii=False))
    arguments: dict[str, Any] = json.loads(text)
    return arguments
