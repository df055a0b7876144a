"""pydantic-ai's stream as deltas, and its response as a reply."""

from collections.abc import Callable, Mapping

from pydantic_ai.messages import (
    ModelResponse,
    ModelResponseStreamEvent,
    PartDeltaEvent,
    PartStartEvent,
    TextPart,
    TextPartDelta,
    ToolCallPart,
    ToolCallPartDelta,
)
from pydantic_ai.models import StreamedResponse
from pydantic_ai.usage import RequestUsage

from olane import Delta, ModelError
from olane.kit import to_json
from olane.plugins.models.pydantic_ai._native import native_of, text_of
from olane.records import NO_USAGE, Reply, Stop, ToolCall, Usage

_STOPS: dict[str, Stop] = {"length": "cut", "content_filter": "refused", "error": "invalid"}
# The providers' own words, where pydantic-ai's say too little.
_RAW_STOPS: dict[str, Stop] = {
    "model_context_window_exceeded": "overflow",
    "model_length": "overflow",
    "OTHER": "invalid",
}


class ReplyReader:
    def __init__(self, emit: Callable[[Delta], None], tool_names: Mapping[str, str]) -> None:
        self._emit = emit
        self._tool_names = tool_names
        self._text: list[str] = []
        self._tools_by_part: dict[int, str] = {}
        self._streamed_calls: set[int] = set()
        self._usage = NO_USAGE

    async def read(self, stream: StreamedResponse) -> ModelResponse:
        try:
            async for event in stream:
                self._take(event)
                self._count(stream.usage)
        finally:
            self._count(stream.usage)
        return stream.get()

    def reply(self, response: ModelResponse, *, needs_finish_reason: bool) -> Reply:
        self._count(response.usage)
        stop = _stop_of(response, needs_finish_reason)
        text = text_of(response)
        streamed = "".join(self._text)
        if not text.startswith(streamed):
            self._emit(Delta(reset=True))
            self._streamed_calls.clear()
            streamed = ""
        self._show_text(text.removeprefix(streamed))
        calls = []
        for index, part in enumerate(response.parts):
            if isinstance(part, ToolCallPart):
                call = ToolCall(part.tool_call_id, self._name_of(part), _arguments_of(part))
                calls.append(call)
                if index not in self._streamed_calls:
                    self._emit(Delta(tool=call.name, arguments=call.arguments))
        return Reply(text, tuple(calls), stop, self._usage, native_of(response))

    def _take(self, event: ModelResponseStreamEvent) -> None:
        match event:
            case PartStartEvent(part=TextPart(content=text)):
                self._show_text(text)
            case PartDeltaEvent(delta=TextPartDelta(content_delta=text)):
                self._show_text(text)
            case PartStartEvent(index=index, part=ToolCallPart() as part):
                if index not in self._tools_by_part:
                    self._tools_by_part[index] = self._name_of(part)
                    self._show_arguments(index, part.args)
            case PartDeltaEvent(index=index, delta=ToolCallPartDelta(args_delta=piece)):
                self._show_arguments(index, piece)

    def _show_text(self, piece: str) -> None:
        if piece:
            self._text.append(piece)
            self._emit(Delta(piece))

    def _show_arguments(self, index: int, piece: object) -> None:
        """Arguments that come as data may still be merged with more, so they wait for the end."""
        if piece and isinstance(piece, str) and index in self._tools_by_part:
            self._streamed_calls.add(index)
            self._emit(Delta(tool=self._tools_by_part[index], arguments=piece))

    def _name_of(self, part: ToolCallPart) -> str:
        return self._tool_names.get(part.tool_name, part.tool_name)

    def _count(self, counted: RequestUsage) -> None:
        usage = Usage(
            counted.input_tokens,
            counted.output_tokens,
            counted.cache_read_tokens,
            counted.cache_write_tokens,
            counted.cache_write_1h_tokens,
            # These are there only if the provider reported them.
            getattr(counted, "web_searches", 0),
            getattr(counted, "file_searches", 0),
        )
        if usage != self._usage:
            self._usage = usage
            self._emit(Delta(usage=usage))


def _arguments_of(part: ToolCallPart) -> str:
    """Text stays as it came, even if it was cut short."""
    return part.args if part.args and isinstance(part.args, str) else to_json(part.args or {})


def _stop_of(response: ModelResponse, needs_finish_reason: bool) -> Stop:
    if response.state == "suspended":
        return "paused"
    raw = str((response.provider_details or {}).get("finish_reason") or "")
    is_unfinished = needs_finish_reason and not (raw or response.finish_reason)
    if is_unfinished or raw == "error" or response.state != "complete":
        raise ModelError(f"{response.model_name} broke off its reply.", retry_after=0)
    return _RAW_STOPS.get(raw) or _STOPS.get(response.finish_reason or "", "end")
