"""The chunks of a stream, gathered into a reply."""

import json
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from attrs import Factory, define

from olane import Delta, ModelError
from olane.records import NO_USAGE, Reply, Stop, ToolCall, Usage

_STOPS: dict[str, Stop] = {
    "stop": "end",
    "tool_calls": "end",
    "length": "cut",
    "content_filter": "refused",
}
# Servers that show a model's reasoning want it back beside the calls that it led to.
_REASONING = ("reasoning_content", "reasoning")


@define
class _PartialCall:
    id: str
    name: str = ""
    arguments: list[str] = Factory(list)
    emitted: int = 0  # how many of those pieces

    def whole(self) -> ToolCall:
        return ToolCall(self.id, self.name, "".join(self.arguments).strip() or "{}")


class StreamAccumulator:
    def __init__(self, emit: Callable[[Delta], None]) -> None:
        self._emit = emit
        self._pieces: defaultdict[str, list[str]] = defaultdict(list)
        self._calls: list[_PartialCall] = []
        self._by_index: dict[int | None, _PartialCall] = {}
        self._usage = NO_USAGE
        self._finish_reason: str | None = None

    def add(self, chunk: dict[str, Any]) -> None:
        if usage := chunk.get("usage"):
            self._usage = _usage(usage)
            self._emit(Delta(usage=self._usage))
        for choice in chunk.get("choices") or ():
            if not choice.get("index"):
                self._grow(choice.get("delta") or {})
                self._finish_reason = choice.get("finish_reason") or self._finish_reason

    def _grow(self, delta: dict[str, Any]) -> None:
        for field in ("content", "refusal", *_REASONING):
            if piece := delta.get(field):
                self._pieces[field].append(piece)
        if text := delta.get("content"):
            self._emit(Delta(text))
        for part in delta.get("tool_calls") or ():
            call, function = self._call_for(part), part.get("function") or {}
            call.name = call.name or function.get("name") or ""
            arguments = function.get("arguments") or ""
            call.arguments.append(arguments if type(arguments) is str else json.dumps(arguments))
            self._emit_arguments(call)

    def _emit_arguments(self, call: _PartialCall) -> None:
        """Pieces that come before the call's name wait for it."""
        if call.name and (piece := "".join(call.arguments[call.emitted :])):
            call.emitted = len(call.arguments)
            self._emit(Delta(tool=call.name, arguments=piece))

    def _call_for(self, part: dict[str, Any]) -> _PartialCall:
        """Some servers give all calls one index, so a name under a new id starts a call too."""
        call, given = self._by_index.get(part.get("index")), part.get("id")
        if not call or (given and given != call.id and (part.get("function") or {}).get("name")):
            call = _PartialCall(given or f"call_{len(self._calls)}")
            self._by_index[part.get("index")] = call
            self._calls.append(call)
        return call

    def reply(self, server: str) -> Reply:
        if self._finish_reason is None:
            raise ModelError(f"The stream from {server} ended before the reply did.", retry_after=0)
        if self._finish_reason not in _STOPS:
            unknown = f"a reason that Olane does not know: {self._finish_reason!r:.80}"
            raise ModelError(f"{server} stopped for {unknown}.")
        texts = {field: "".join(pieces) for field, pieces in self._pieces.items()}
        if refusal := texts.get("refusal"):
            return Reply(refusal, stop="refused", usage=self._usage)
        calls = tuple(call.whole() for call in self._calls)
        reasoning = {field: texts[field] for field in _REASONING if field in texts}
        native = json.dumps(reasoning) if reasoning and calls else None
        stop = _STOPS[self._finish_reason]
        return Reply(texts.get("content", ""), calls, stop, self._usage, native)


def _usage(counts: dict[str, Any]) -> Usage:
    counts = (counts.get("prompt_tokens_details") or {}) | counts
    names = "prompt_tokens", "completion_tokens", "cached_tokens", "cache_write_tokens"
    return Usage(*(int(counts.get(name) or 0) for name in names))
