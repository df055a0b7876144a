"""A conversation as the body of a request."""

from collections.abc import Iterable, Mapping
from typing import Any

from attrs import evolve
from msgspec.structs import replace

from olane import Answer, Conversation, ErrorCode, ModelError
from olane.kit import to_json
from olane.plugins.models._body import base64_of, json_bytes
from olane.plugins.models._files import PDF, FileLimits, Message
from olane.plugins.models._request import Body, GrowingRequest, Post
from olane.plugins.models._schemas import schema_for_anthropic
from olane.plugins.models._shared import arguments_of
from olane.plugins.models.anthropic._cache import FIVE_MINUTES, cache_mark
from olane.plugins.models.anthropic._errors import NativeRefusedError
from olane.plugins.models.anthropic._native import Native, agree, native_of
from olane.plugins.models.anthropic._settings import HEADERS
from olane.records import Attachment, Notice, Reply, ToolCall, ToolSpec

_NO_TOOLS = {
    "tools": [{"name": "unavailable", "input_schema": {"type": "object"}}],
    "tool_choice": {"type": "none"},
}
_REFUSED_MESSAGE = "[A message is left out here, since the model declined to answer it.]"
_REFUSED_RESULT = "[The call has ended. Its result is left out: the model declined to go on.]"


class Request(GrowingRequest):
    native_is_signed = True

    def __init__(
        self,
        conversation: Conversation,
        settings: Mapping[str, Any],
        *,
        stream: bool,
        model_name: str,
        limits: FileLimits,
    ) -> None:
        self.limits = limits
        self._headers = _headers(settings)
        self._has_own_container = "container" in settings
        self._refused_at: int | None = None
        # Batches lose the cache too often, and a hosted tool's usage is that of many requests.
        if stream and not settings.get("hosted_tools"):
            settings = {"cache_control": cache_mark(conversation, model_name), **settings}
        head = _head(conversation, settings)
        if stream:
            head["stream"] = True
        signed_from = 0
        if "tools" not in head and (first_call := _first_call(conversation)) is not None:
            # Calls that another node made need some tool to be defined, though not their own.
            head |= _NO_TOOLS
            signed_from = first_call
        super().__init__(conversation, head, signed_from=signed_from, model_name=model_name)

    async def send(self, post: Post) -> Reply:
        async def post_with_headers(body: Body, headers: dict[str, str]) -> Reply:
            return await post(body, self._headers | headers)

        try:
            reply = await super().send(post_with_headers)
        except NativeRefusedError:
            # As after a wrapper has changed the past. It would fail every later turn too.
            if not any(self._native_at(index).blocks for index in range(len(self._messages))):
                raise
            self._refused_at = len(self._messages)
            self._drop_native_before(self._refused_at)
            reply = await super().send(post_with_headers)
        if self._refused_at == len(self._messages):
            return replace(reply, native=evolve(native_of(reply), starts_afresh=True).as_json())
        return reply

    def _admit_new_messages(self) -> None:
        for index in range(self._admitted, len(self._messages)):
            if self._native_at(index).starts_afresh:
                self._drop_native_before(index)
        super()._admit_new_messages()

    def _drop_native_before(self, index: int) -> None:
        if index > self._signed_from:
            self._signed_from = index
            self._start_again()

    def _native_at(self, index: int) -> Native:
        message = self._messages[index]
        if not (isinstance(message, Reply) and message.native) or index < self._signed_from:
            return Native()
        return Native() if self._is_foreign(message) else native_of(message)

    def _text(self) -> bytes:
        text = super()._text()
        container = None if self._has_own_container else self._open_container()
        return b'%b,"container":%b}' % (text[:-1], json_bytes(container)) if container else text

    def _open_container(self) -> str | None:
        """That of the last reply, unless the user has spoken since."""
        for index in reversed(range(len(self._messages))):
            if not isinstance(self._messages[index], tuple):
                return self._native_at(index).container
        return None

    def _encode(self, index: int, message: Message) -> None:
        """Anthropic says to take out what led to a refusal, or each later turn is refused too."""
        if self._is_refusal(index) or (isinstance(message, tuple) and self._is_refusal(index - 1)):
            return
        if self._is_refusal(index + 1):
            if isinstance(message, Notice):
                message = Notice(_REFUSED_MESSAGE)
            elif isinstance(message, tuple):
                message = tuple(replace(each, text=_REFUSED_RESULT, files=()) for each in message)
        super()._encode(index, message)

    def _is_refusal(self, index: int) -> bool:
        message = self._messages[index] if 0 <= index < len(self._messages) else None
        if not isinstance(message, Reply):
            return False
        return message.stop == "refused" and not self._is_foreign(message)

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


def _headers(settings: Mapping[str, Any]) -> dict[str, str]:
    values = {**settings, "betas": ",".join(settings.get("betas", ()))}
    return {header: values[name] for name, header in HEADERS.items() if values.get(name)}


def _head(conversation: Conversation, settings: Mapping[str, Any]) -> dict[str, Any]:
    """All of a request but its messages."""
    head = {name: value for name, value in settings.items() if name not in HEADERS}
    hosted = head.pop("hosted_tools", ())
    # The top-level mark follows the last message. The one on the system text lets other lanes
    # with the same tools read from the cache too. It may not expire before the other.
    mark = head.pop("cache_control", FIVE_MINUTES)
    cached = {"cache_control": mark} if mark else {}
    head |= cached
    if conversation.system.strip():
        head["system"] = [{"type": "text", "text": conversation.system, **cached}]
    tools = [_tool(spec) for spec in conversation.tools]
    if hosted and not conversation.aside:
        if clash := {each["name"] for each in tools} & {each["name"] for each in hosted}:
            message = f"The lane's tool {min(clash)} has the name of a hosted tool. Rename it."
            raise ModelError(message, ErrorCode.NOT_CONFIGURED)
        tools += hosted
    if tools:
        head["tools"] = tools
    else:
        head.pop("tool_choice", None)  # the API refuses it without tools
    return head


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
    kept = native_of(reply).blocks if reply.native else None
    if kept is None or not agree(kept, reply):
        return [*_text(reply.text), *uses]
    return [next(uses) if block["type"] == "tool_use" else block for block in kept]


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
