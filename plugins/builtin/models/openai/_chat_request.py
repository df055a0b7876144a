"""A conversation as the body of a Chat Completions request."""

from typing import Any, Self

from olane import Answer, Conversation
from olane.kit import to_json
from olane.plugins.models._files import PDF
from olane.plugins.models._shared import NO_USER_MESSAGE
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
from olane.records import Attachment, Notice, Reply, ToolCall

# What Google documents for a call that Gemini did not make.
_NO_SIGNATURE = {"google": {"thought_signature": "skip_thought_signature_validator"}}


class ChatRequest(OpenAIRequest):
    def __init__(self, conversation: Conversation, options: Options) -> None:
        self._quirks = options.quirks
        self._follows_a_tool = False
        tools = [{"type": "function", "function": function_of(each)} for each in conversation.tools]
        head = {"stream_options": {"include_usage": True}} | head_of(conversation, options, tools)
        if Quirk.NO_STREAM_OPTIONS in self._quirks:
            del head["stream_options"]
        system = {"role": "system", "content": conversation.system}
        opening = [system] if conversation.system.strip() else []
        super().__init__(conversation, options, head, opening=opening)

    def adapted_to(self, complaint: str) -> Self | None:
        for quirk in Quirk:
            if quirk not in self._quirks and quirk.is_named_in(complaint):
                return type(self)(self._conversation, self.options.with_quirk(quirk))
        return None

    def _start_again(self) -> None:
        self._follows_a_tool = False
        super()._start_again()

    def user(self, notice: Notice) -> list[dict[str, Any]]:
        if not notice.files:
            return self._user_says(notice.text)
        parts: list[dict[str, Any]] = []
        for file in notice.files:
            parts += _file(f"File {to_json(file.name)}:", file)
        if notice.text.strip():
            parts.append({"type": "text", "text": notice.text})
        return self._user_says(parts)

    def _user_says(self, content: str | list[dict[str, Any]]) -> list[dict[str, Any]]:
        between = []
        if self._follows_a_tool and Quirk.NO_USER_AFTER_TOOL in self._quirks:
            between = self.assistant(Reply(NO_USER_MESSAGE), [])
        self._follows_a_tool = False
        return [*between, {"role": "user", "content": content}]

    def assistant(self, reply: Reply, ids: list[str]) -> list[dict[str, Any]]:
        if not (reply.calls or reply.text.strip()):
            return []
        self._follows_a_tool = False
        native = native_of(reply)
        native.pop("output", None)  # of the other API, under the same name
        beside_calls = native.pop("tool_calls", {})
        message: dict[str, Any] = {"role": "assistant", "content": reply.text}
        if thinking := native.pop("thinking", None):
            text = [{"type": "text", "text": reply.text}] if reply.text else []
            thought = {"type": "thinking", "thinking": [{"type": "text", "text": thinking}]}
            message["content"] = [thought, *text]
        if Quirk.NO_REASONING not in self._quirks:
            message |= native
        if Quirk.REASONING_IN_EVERY_TURN in self._quirks:
            message.setdefault("reasoning_content", "")
        if reply.calls:
            message["tool_calls"] = [
                _tool_call(call_id, call) | beside_calls.get(str(position), {})
                for position, (call_id, call) in enumerate(zip(ids, reply.calls, strict=True))
            ]
            if Quirk.SIGNATURE_ON_EVERY_TURN in self._quirks:
                message["tool_calls"][0].setdefault("extra_content", _NO_SIGNATURE)
        return [message]

    def answers(self, answers: tuple[Answer, ...], ids: list[str]) -> list[dict[str, Any]]:
        messages: list[dict[str, Any]] = []
        # A tool's message takes only text, so its files follow in one of the user's.
        parts: list[dict[str, Any]] = []
        for call_id, answer in zip(ids, answers, strict=False):
            text = answer_text(answer)
            messages.append({"role": "tool", "tool_call_id": call_id, "content": text})
            for file in answer.files:
                label = f"File {to_json(file.name)}, from the call {call_id} and not from the user:"
                parts += _file(label, file)
        self._follows_a_tool = True
        return messages + self._user_says(parts) if parts else messages


def _file(label: str, file: Attachment) -> list[dict[str, Any]]:
    if file.media_type == PDF:
        part = {"type": "file", "file": pdf_fields(file)}
    else:
        part = {"type": "image_url", "image_url": {"url": data_url(file)}}
    return [{"type": "text", "text": label}, part]


def _tool_call(call_id: str, call: ToolCall) -> dict[str, Any]:
    function = {"name": call.name, "arguments": arguments_text(call)}
    return {"id": call_id, "type": "function", "function": function}
