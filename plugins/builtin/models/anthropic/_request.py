"""A conversation as the body of a request. Each message is encoded once, however long the lane."""

import json
import re
from collections.abc import Mapping
from typing import Any

from olane import Answer, Conversation
from olane.kit import encodable, from_json
from olane.records import Notice, Reply, ToolCall, ToolSpec

_CACHED = {"type": "ephemeral"}
_LEGAL_ID = re.compile(r"[a-zA-Z0-9_-]+")
_LEGAL_KEY = re.compile(r"[a-zA-Z0-9_.-]{1,64}")
_encode = json.JSONEncoder(ensure_ascii=False, check_circular=False, separators=(",", ":")).encode


class Request:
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
        self._body = bytearray(_bytes(head)[:-1] + b',"messages":[')
        self._messages = conversation.messages
        self._encoded = 0
        self._ids: set[str] = set()
        self._open_ids: list[str] = []

    def body(self) -> bytes:
        for message in self._messages[self._encoded :]:
            role, content = "user", []
            if isinstance(message, Notice):
                content = [{"type": "text", "text": message.text}] if message.text.strip() else []
            elif isinstance(message, Reply):
                role, content = "assistant", self._blocks(message)
            else:
                content = list(map(_tool_result, self._open_ids, message))
            if content:
                self._body += b"" if self._body.endswith(b"[") else b","
                self._body += _bytes({"role": role, "content": content})
            self._encoded += 1
        return b"".join((self._body, b"]}"))

    def _blocks(self, reply: Reply) -> list[dict[str, Any]]:
        self._open_ids = [self._unique(call.id) for call in reply.calls]
        uses = map(_tool_use, self._open_ids, reply.calls)
        if reply.native is None:
            return [*([{"type": "text", "text": reply.text}] if reply.text.strip() else []), *uses]
        return [next(uses) if b["type"] == "tool_use" else b for b in json.loads(reply.native)]

    def _unique(self, given: str) -> str:
        """Another provider's ids, in a lane that this one follows, may be illegal or repeated."""
        if given in self._ids or not _LEGAL_ID.fullmatch(given):
            given = f"olane_{len(self._ids)}"
        self._ids.add(given)
        return given


def _bytes(value: Any) -> bytes:
    text = _encode(value)
    if not text.isascii() and encodable(text) != text:
        # The API refuses a lone surrogate even as a JSON escape, so it goes as plain text.
        text = re.sub("[\ud800-\udfff]", lambda match: f"\\\\u{ord(match[0]):04x}", text)
    return text.encode()


def _tool_use(call_id: str, call: ToolCall) -> dict[str, Any]:
    try:
        arguments = from_json(call.arguments)
    except ValueError:
        arguments = None  # it was cut short; its answer says so
    given = arguments if isinstance(arguments, dict) else {}
    return {"type": "tool_use", "id": call_id, "name": call.name, "input": given}


def _tool_result(call_id: str, answer: Answer) -> dict[str, Any]:
    block = {"type": "tool_result", "tool_use_id": call_id, "content": answer.text}
    return block | {"is_error": True} if answer.is_error else block


def _tool(spec: ToolSpec) -> dict[str, Any]:
    """What the API refuses in a schema is said another way. The lane still checks the original."""
    schema = json.loads(spec.schema) | {"type": "object"}
    if combined := {key: schema.pop(key) for key in ("anyOf", "oneOf", "allOf") if key in schema}:
        schema |= {"if": True, "then": combined} if "if" not in schema else {}
    for name in [name for name in schema.get("properties", ()) if not _LEGAL_KEY.fullmatch(name)]:
        pattern = re.sub(r"[\\^$.*+?()[\]{}|/]", r"\\\g<0>", name)
        schema.setdefault("patternProperties", {})[f"^{pattern}$"] = schema["properties"].pop(name)
    described = {"description": spec.description} if spec.description else {}
    return {"name": spec.name, **described, "input_schema": schema}
