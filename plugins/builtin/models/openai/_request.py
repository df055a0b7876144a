"""A conversation as the body of a request."""

import json
from collections.abc import Mapping
from typing import Any

from olane import Answer, Conversation
from olane.kit import to_json
from olane.plugins.models._body import base64_of
from olane.plugins.models._files import PDF, FileLimits
from olane.plugins.models._request import GrowingRequest
from olane.plugins.models._schemas import schema_for_openai
from olane.plugins.models._shared import arguments_of
from olane.records import Attachment, Notice, Reply, ToolCall, ToolSpec


class Request(GrowingRequest):
    limits = FileLimits(
        image_bytes=20_000_000,
        request_bytes=36_000_000,  # 48 MB as base64, which leaves 2 MB for the text
        request_files=500,
    )

    def __init__(
        self, conversation: Conversation, settings: Mapping[str, Any], *, model_name: str = ""
    ) -> None:
        head: dict[str, Any] = {"stream_options": {"include_usage": True}, **settings}
        if conversation.tools:
            head["tools"] = [_tool(spec) for spec in conversation.tools]
        else:
            head.pop("parallel_tool_calls", None)  # the API refuses it without tools
        system = {"role": "system", "content": conversation.system}
        opening = [system] if conversation.system.strip() else []
        super().__init__(
            conversation, head | {"stream": True}, opening=opening, model_name=model_name
        )

    def user(self, notice: Notice) -> list[dict[str, Any]]:
        if not notice.files:
            return [{"role": "user", "content": notice.text}]
        parts: list[dict[str, Any]] = []
        for file in notice.files:
            parts += _file(f"File {to_json(file.name)}:", file)
        if notice.text.strip():
            parts.append({"type": "text", "text": notice.text})
        return [{"role": "user", "content": parts}]

    def assistant(self, reply: Reply, ids: list[str]) -> list[dict[str, Any]]:
        message: dict[str, Any] = {"role": "assistant", "content": reply.text}
        if not reply.calls:
            return [message] if reply.text.strip() else []
        message["tool_calls"] = list(map(_tool_call, ids, reply.calls))
        return [message | json.loads(reply.native or "{}")]

    def answers(self, answers: tuple[Answer, ...], ids: list[str]) -> list[dict[str, Any]]:
        messages = list(map(_tool_result, ids, answers))
        # A tool's message takes only text, so its files follow in one of the user's.
        parts: list[dict[str, Any]] = []
        for call_id, answer in zip(ids, answers, strict=False):
            for file in answer.files:
                label = f"File {to_json(file.name)}, from the call {call_id} and not from the user:"
                parts += _file(label, file)
        return [*messages, {"role": "user", "content": parts}] if parts else messages


def _file(label: str, file: Attachment) -> list[dict[str, Any]]:
    url = f"data:{file.media_type};base64,{base64_of(file)}"
    if file.media_type == PDF:
        name = file.name if file.name.lower().endswith(".pdf") else f"{file.name}.pdf"
        part = {"type": "file", "file": {"filename": name, "file_data": url}}
    else:
        part = {"type": "image_url", "image_url": {"url": url}}
    return [{"type": "text", "text": label}, part]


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
    parameters = schema_for_openai(spec)
    function = {"name": spec.name, "description": spec.description, "parameters": parameters}
    return {"type": "function", "function": function}
