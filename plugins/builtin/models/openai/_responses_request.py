"""A conversation as the body of a Responses request. It relies on nothing that the server keeps."""

import re
from collections.abc import Iterable
from typing import Any, Self

from olane import Answer, Conversation
from olane.kit import to_json
from olane.plugins.models._files import PDF
from olane.plugins.models.openai._quirks import Quirk
from olane.plugins.models.openai._request import (
    OpenAIRequest,
    Options,
    answer_text,
    arguments_text,
    data_url,
    function_of,
    head_of,
    native_of,
    pdf_fields,
)
from olane.plugins.models.openai._responses_reply import BETWEEN_MESSAGES
from olane.records import Attachment, Notice, Reply, ToolCall

# As after a change to another organization's key.
_STALE_ITEM = re.compile(
    r"encrypted.content|item with id .* not found|provided without its required", re.IGNORECASE
)


class ResponsesRequest(OpenAIRequest):
    messages_field = "input"

    def __init__(self, conversation: Conversation, options: Options, stale_before: int = 0) -> None:
        """Replies among the first `stale_before` messages go as plain text and calls."""
        self._stale_before = stale_before
        # Left out, `strict` means true, which would make every optional parameter required.
        tools = [
            {"type": "function", **function_of(each), "strict": False}
            for each in conversation.tools
        ]
        head: dict[str, Any] = {"store": False} | head_of(conversation, options, tools)
        if Quirk.NO_ENCRYPTED_REASONING not in options.quirks:
            include = [*(head.get("include") or ()), "reasoning.encrypted_content"]
            head["include"] = list(dict.fromkeys(include))
        if conversation.system.strip():
            head["instructions"] = conversation.system
        super().__init__(conversation, options, head)

    def adapted_to(self, complaint: str) -> Self | None:
        quirk = Quirk.NO_ENCRYPTED_REASONING
        if quirk not in self.options.quirks and quirk.is_named_in(complaint):
            return type(self)(
                self._conversation, self.options.with_quirk(quirk), self._stale_before
            )
        if self._stale_before < len(self._messages) and _STALE_ITEM.search(complaint):
            return type(self)(self._conversation, self.options, len(self._messages))
        return None

    def user(self, notice: Notice) -> list[dict[str, Any]]:
        if not notice.files:
            return [{"role": "user", "content": notice.text}]
        return [{"role": "user", "content": [*_files(notice.files), *_text(notice.text)]}]

    def assistant(self, reply: Reply, ids: list[str]) -> list[dict[str, Any]]:
        calls = list(map(_function_call, ids, reply.calls))
        outline = native_of(reply).get("output")
        if outline and self._encoded >= self._stale_before and _fits(outline, reply):
            return _filled_in(outline, reply.text, calls)
        return (
            [{"role": "assistant", "content": reply.text}, *calls] if reply.text.strip() else calls
        )

    def answers(self, answers: tuple[Answer, ...], ids: list[str]) -> list[dict[str, Any]]:
        return list(map(_function_call_output, ids, answers))


def _fits(outline: list[dict[str, Any]], reply: Reply) -> bool:
    """Middleware may have changed the reply since."""
    lengths = [item["length"] for item in outline if item["type"] == "message"]
    length = sum(lengths) + len(BETWEEN_MESSAGES) * len(lengths[1:])
    calls = sum(item["type"] == "function_call" for item in outline)
    return length == len(reply.text) and calls == len(reply.calls)


def _filled_in(
    outline: list[dict[str, Any]], text: str, calls: list[dict[str, Any]]
) -> list[dict[str, Any]]:
    next_calls = iter(calls)
    start = 0
    for item in outline:
        if item["type"] == "function_call":
            item |= next(next_calls)
        elif item["type"] == "message":
            end = start + item.pop("length")
            annotations = item.pop("annotations", [])
            part = {"type": "output_text", "text": text[start:end], "annotations": annotations}
            item["content"] = [part]
            start = end + len(BETWEEN_MESSAGES)
    return outline


def _function_call(call_id: str, call: ToolCall) -> dict[str, Any]:
    arguments = arguments_text(call)
    return {"type": "function_call", "call_id": call_id, "name": call.name, "arguments": arguments}


def _function_call_output(call_id: str, answer: Answer) -> dict[str, Any]:
    text = answer_text(answer)
    output = [*_text(text), *_files(answer.files)] if answer.files else text
    return {"type": "function_call_output", "call_id": call_id, "output": output}


def _text(text: str) -> list[dict[str, Any]]:
    return [{"type": "input_text", "text": text}] if text.strip() else []


def _files(files: Iterable[Attachment]) -> list[dict[str, Any]]:
    parts: list[dict[str, Any]] = []
    for file in files:
        parts += _text(f"File {to_json(file.name)}:")
        if file.media_type == PDF:
            parts.append({"type": "input_file", **pdf_fields(file)})
        else:
            parts.append({"type": "input_image", "image_url": data_url(file), "detail": "auto"})
    return parts
