"""A conversation as the body of a request."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from olane import Answer, Conversation
from olane.kit import to_json
from olane.plugins.models._body import base64_of
from olane.plugins.models._files import PDF, FileLimits
from olane.plugins.models._request import GrowingRequest
from olane.plugins.models._schemas import schema_for_anthropic
from olane.plugins.models._shared import arguments_of
from olane.records import Attachment, Notice, Reply, ToolCall, ToolSpec

_CACHED = {"type": "ephemeral"}
_NO_TOOLS = {
    "tools": [{"name": "unavailable", "input_schema": {"type": "object"}}],
    "tool_choice": {"type": "none"},
}


class Request(GrowingRequest):
    limits = FileLimits(
        image_bytes=7_500_000,  # 10 MB as base64
        request_bytes=22_500_000,  # 30 MB as base64, which leaves 2 MB for the text
        request_files=100,
        image_pixels=8000,
        many_files=20,
        pixels_among_many=2000,
    )
    native_is_signed = True

    def __init__(
        self,
        conversation: Conversation,
        settings: Mapping[str, Any],
        *,
        model_name: str = "",
        stream: bool = True,
    ) -> None:
        # The top-level mark follows the last message. The one on the system text lets other
        # lanes with the same tools read from the cache too.
        head: dict[str, Any] = {"cache_control": _CACHED, **settings}
        if mark := head.pop("cache_control"):
            head["cache_control"] = mark
        if stream:
            head["stream"] = True
        if conversation.system.strip():
            marked = {"cache_control": mark} if mark else {}
            head["system"] = [{"type": "text", "text": conversation.system, **marked}]
        signed_from = 0
        if conversation.tools:
            head["tools"] = [_tool(spec) for spec in conversation.tools]
        elif (first_call := _first_call(conversation)) is not None:
            # Calls that another node made need some tool to be defined, though not their own.
            head |= _NO_TOOLS
            signed_from = first_call
        super().__init__(conversation, head, signed_from=signed_from, model_name=model_name)

    def user(self, notice: Notice) -> list[dict[str, Any]]:
        # Anthropic advises files before the question about them.
        return [{"role": "user", "content": [*_files(notice.files), *_text(notice.text)]}]

    def assistant(self, reply: Reply, ids: list[str]) -> list[dict[str, Any]]:
        blocks = _blocks(reply, ids)
        return [{"role": "assistant", "content": blocks}] if blocks else []

    def answers(self, answers: tuple[Answer, ...], ids: list[str]) -> list[dict[str, Any]]:
        results = map(_tool_result, ids, answers)
        # The result of a failed call may hold only text.
        beside = _files(file for answer in answers if answer.is_error for file in answer.files)
        return [{"role": "user", "content": [*results, *beside]}]


def _first_call(conversation: Conversation) -> int | None:
    messages = enumerate(conversation.messages)
    return next((index for index, each in messages if isinstance(each, Reply) and each.calls), None)


def _text(text: str) -> list[dict[str, Any]]:
    return [{"type": "text", "text": text}] if text.strip() else []


def _files(files: Iterable[Attachment]) -> list[dict[str, Any]]:
    blocks: list[dict[str, Any]] = []
    for file in files:
        source = {"type": "base64", "media_type": file.media_type, "data": base64_of(file)}
        blocks += _text(f"File {to_json(file.name)}:")
        blocks.append({"type": "document" if file.media_type == PDF else "image", "source": source})
    return blocks


def _blocks(reply: Reply, ids: list[str]) -> list[dict[str, Any]]:
    uses = map(_tool_use, ids, reply.calls)
    if reply.native is None:
        return [*_text(reply.text), *uses]
    return [next(uses) if b["type"] == "tool_use" else b for b in json.loads(reply.native)]


def _tool_use(call_id: str, call: ToolCall) -> dict[str, Any]:
    return {"type": "tool_use", "id": call_id, "name": call.name, "input": arguments_of(call)}


def _tool_result(call_id: str, answer: Answer) -> dict[str, Any]:
    block: dict[str, Any] = {"type": "tool_result", "tool_use_id": call_id, "content": answer.text}
    if answer.is_error:
        block["is_error"] = True
    elif answer.files:
        block["content"] = [*_text(answer.text), *_files(answer.files)]
    return block


def _tool(spec: ToolSpec) -> dict[str, Any]:
    described = {"description": spec.description} if spec.description else {}
    return {"name": spec.name, **described, "input_schema": schema_for_anthropic(spec)}
