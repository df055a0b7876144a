"""The events of a stream, gathered into a reply."""

import json
from collections.abc import Callable
from typing import Any

from olane import Delta, ModelError
from olane.records import Reply, Stop, ToolCall, Usage

_STOPS: dict[str, Stop] = {
    "end_turn": "end",
    "tool_use": "end",
    "stop_sequence": "end",
    "max_tokens": "cut",
    "pause_turn": "paused",
    "refusal": "refused",
    "model_context_window_exceeded": "overflow",
    "schema_enforcement_failed": "invalid",
}
_GROWING = {
    "text_delta": "text",
    "thinking_delta": "thinking",
    "input_json_delta": "partial_json",
    "signature_delta": "signature",
}


class StreamAccumulator:
    def __init__(self, emit: Callable[[Delta], None]) -> None:
        self._emit = emit
        self._blocks: dict[int, dict[str, Any]] = {}
        self._pieces: dict[tuple[int, str], list[str]] = {}
        self._usage: dict[str, int] = {}
        self._stop_reason: str | None = None
        self._complete = False

    def add(self, event: dict[str, Any]) -> None:
        match event["type"]:
            case "content_block_delta":
                self._grow(event["index"], event["delta"])
            case "content_block_start":
                block = self._blocks[event["index"]] = event["content_block"]
                if block.get("text"):
                    self._emit(Delta(block["text"]))
            case "message_start":
                self._count(event["message"]["usage"])
            case "message_delta":
                self._count(event.get("usage") or {})
                self._stop_reason = event["delta"].get("stop_reason") or self._stop_reason
            case "message_stop":
                self._complete = True

    def _grow(self, index: int, delta: dict[str, Any]) -> None:
        if field := _GROWING.get(delta["type"]):
            self._pieces.setdefault((index, field), []).append(delta[field])
            if field == "text" and delta[field]:
                self._emit(Delta(delta[field]))
            elif field == "partial_json" and self._blocks[index]["type"] == "tool_use":
                self._emit(Delta(tool=self._blocks[index]["name"], arguments=delta[field]))
        elif delta["type"] == "citations_delta":
            block = self._blocks[index]
            block["citations"] = [*(block.get("citations") or ()), delta["citation"]]

    def _count(self, usage: dict[str, Any]) -> None:
        self._usage |= {name: count for name, count in usage.items() if isinstance(count, int)}
        self._emit(Delta(usage=self._usage_so_far()))

    def _usage_so_far(self) -> Usage:
        read = self._usage.get("cache_read_input_tokens", 0)
        written = self._usage.get("cache_creation_input_tokens", 0)
        whole_input = self._usage.get("input_tokens", 0) + read + written
        return Usage(whole_input, self._usage.get("output_tokens", 0), read, written)

    def reply(self) -> Reply:
        if not self._complete:
            raise ModelError("Anthropic's stream ended before the reply did.", retry_after=0)
        if self._stop_reason not in _STOPS:
            raise ModelError(
                f"Anthropic stopped for a reason that Olane does not know: {self._stop_reason!r}."
            )
        for (index, field), pieces in self._pieces.items():
            self._blocks[index][field] = (self._blocks[index].get(field) or "") + "".join(pieces)
        blocks = list(self._blocks.values())
        calls = tuple(_call(block) for block in blocks if block["type"] == "tool_use")
        text = "".join(block["text"] for block in blocks if block["type"] == "text")
        return Reply(text, calls, _STOPS[self._stop_reason], self._usage_so_far(), _native(blocks))


def _call(block: dict[str, Any]) -> ToolCall:
    arguments = block.get("partial_json") or json.dumps(block.get("input") or {})
    return ToolCall(block["id"], block["name"], arguments)


def _native(blocks: list[dict[str, Any]]) -> str | None:
    """The blocks to send back, unless the text and calls say it all. A call is only a marker."""
    if all(block["type"] in ("text", "tool_use") for block in blocks):
        return None
    kept = []
    for block in blocks:
        if block["type"] == "tool_use":
            kept.append({"type": "tool_use"})
        elif block["type"] == "text" and not block["text"].strip():
            continue
        elif block["type"] == "thinking" and not block.get("signature"):
            continue  # it was cut short
        elif arguments := block.pop("partial_json", None):
            kept.append(block | {"input": _parsed(arguments)})
        else:
            kept.append(block)
    while kept and kept[-1]["type"] in ("thinking", "redacted_thinking"):
        kept.pop()  # the API refuses a turn that ends in thinking
    return json.dumps(kept)


def _parsed(arguments: str) -> Any:
    try:
        return json.loads(arguments)
    except ValueError:
        return {}
