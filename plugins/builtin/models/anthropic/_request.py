"""A conversation as the body of a request."""

import json
import re
from collections.abc import Mapping
from typing import Any

from olane import Answer, Conversation
from olane.plugins.models._shared import GrowingRequest, arguments_of, object_schema
from olane.records import Reply, ToolCall, ToolSpec

_CACHED = {"type": "ephemeral"}
_LEGAL_KEY = re.compile(r"[a-zA-Z0-9_.-]{1,64}")


class Request(GrowingRequest):
    def __init__(self, conversation: Conversation, settings: Mapping[str, Any]) -> None:
        # The top-level mark follows the last message. The one on the system text lets other
        # lanes with the same tools read from the cache too.
        head: dict[str, Any] = {"cache_control": _CACHED, **settings, "stream": True}
        if conversation.system.strip():
            head["system"] = [
                {"type": "text", "text": conversation.system, "cache_control": _CACHED}
            ]
        if conversation.tools:
            head["tools"] = [_tool(spec) for spec in conversation.tools]
        super().__init__(conversation, head)

    def user(self, text: str) -> list[dict[str, Any]]:
        return [{"role": "user", "content": [{"type": "text", "text": text}]}]

    def assistant(self, reply: Reply, ids: list[str]) -> list[dict[str, Any]]:
        blocks = _blocks(reply, ids)
        return [{"role": "assistant", "content": blocks}] if blocks else []

    def answers(self, answers: tuple[Answer, ...], ids: list[str]) -> list[dict[str, Any]]:
        return [{"role": "user", "content": list(map(_tool_result, ids, answers))}]


def _blocks(reply: Reply, ids: list[str]) -> list[dict[str, Any]]:
    uses = map(_tool_use, ids, reply.calls)
    if reply.native is None:
        return [*([{"type": "text", "text": reply.text}] if reply.text.strip() else []), *uses]
    return [next(uses) if b["type"] == "tool_use" else b for b in json.loads(reply.native)]


def _tool_use(call_id: str, call: ToolCall) -> dict[str, Any]:
    return {"type": "tool_use", "id": call_id, "name": call.name, "input": arguments_of(call)}


def _tool_result(call_id: str, answer: Answer) -> dict[str, Any]:
    block = {"type": "tool_result", "tool_use_id": call_id, "content": answer.text}
    return block | {"is_error": True} if answer.is_error else block


def _tool(spec: ToolSpec) -> dict[str, Any]:
    """What the API refuses in a schema is said another way. The lane still checks the original."""
    schema = object_schema(spec.schema)
    for name in [name for name in schema.get("properties", ()) if not _LEGAL_KEY.fullmatch(name)]:
        pattern = re.sub(r"[\\^$.*+?()[\]{}|/]", r"\\\g<0>", name)
        schema.setdefault("patternProperties", {})[f"^{pattern}$"] = schema["properties"].pop(name)
    described = {"description": spec.description} if spec.description else {}
    return {"name": spec.name, **described, "input_schema": schema}
