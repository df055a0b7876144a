"""A conversation as the body of a request."""

import json
from collections.abc import Mapping
from typing import Any

from olane import Answer, Conversation
from olane.kit import to_json
from olane.plugins.models._shared import GrowingRequest, arguments_of, object_schema
from olane.records import Reply, ToolCall, ToolSpec


class Request(GrowingRequest):
    def __init__(self, conversation: Conversation, settings: Mapping[str, Any]) -> None:
        head: dict[str, Any] = {"stream_options": {"include_usage": True}, **settings}
        if conversation.tools:
            head["tools"] = [_tool(spec) for spec in conversation.tools]
        else:
            head.pop("parallel_tool_calls", None)  # the API refuses it without tools
        super().__init__(conversation, head | {"stream": True})
        if conversation.system.strip():
            self.add([{"role": "system", "content": conversation.system}])

    def user(self, text: str) -> list[dict[str, Any]]:
        return [{"role": "user", "content": text}]

    def assistant(self, reply: Reply, ids: list[str]) -> list[dict[str, Any]]:
        message: dict[str, Any] = {"role": "assistant", "content": reply.text}
        if not reply.calls:
            return [message] if reply.text.strip() else []
        message["tool_calls"] = list(map(_tool_call, ids, reply.calls))
        return [message | json.loads(reply.native or "{}")]

    def answers(self, answers: tuple[Answer, ...], ids: list[str]) -> list[dict[str, Any]]:
        return list(map(_tool_result, ids, answers))


def _tool_call(call_id: str, call: ToolCall) -> dict[str, Any]:
    # The model's own spelling keeps the server's cache warm, but broken JSON would be refused.
    arguments = call.arguments if arguments_of(call) else "{}"
    function = {"name": call.name, "arguments": arguments}
    return {"id": call_id, "type": "function", "function": function}


def _tool_result(call_id: str, answer: Answer) -> dict[str, Any]:
    # The API has no flag for an error.
    content = to_json({"error": answer.text}) if answer.is_error else answer.text
    return {"role": "tool", "tool_call_id": call_id, "content": content}


def _tool(spec: ToolSpec) -> dict[str, Any]:
    parameters = {"properties": {}, **object_schema(spec.schema)}
    function = {"name": spec.name, "description": spec.description, "parameters": parameters}
    return {"type": "function", "function": function}
