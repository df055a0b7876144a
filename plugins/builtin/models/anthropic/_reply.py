"""The events of a stream, gathered into a reply."""

import json
from collections.abc import Callable
from typing import Any

from olane import Delta, ModelError
from olane.plugins.models.anthropic._native import Native, blocks_to_keep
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
        self._text: list[str] = []
        self._is_after_a_hosted_tool = False
        self._container: str | None = None
        self._stop_reason: str | None = None
        self._stop_details: dict[str, Any] = {}
        self._complete = False

    def add(self, event: dict[str, Any]) -> None:
        match event["type"]:
            case "content_block_delta":
                self._grow(event["index"], event["delta"])
            case "content_block_start":
                block = self._blocks[event["index"]] = event["content_block"]
                self._is_after_a_hosted_tool |= block["type"].endswith("_tool_result")
                self._say(block.get("text"))
            case "message_start":
                self._count(event["message"]["usage"])
                self._note(event["message"])
            case "message_delta":
                self._count(event.get("usage") or {})
                self._note(event["delta"])
            case "message_stop":
                self._complete = True

    def _note(self, message: dict[str, Any]) -> None:
        self._stop_reason = message.get("stop_reason") or self._stop_reason
        self._stop_details = message.get("stop_details") or self._stop_details
        self._container = (message.get("container") or {}).get("id") or self._container

    def _say(self, piece: str | None) -> None:
        if not piece:
            return
        # What is said before a search and what is said after it are two paragraphs.
        if self._is_after_a_hosted_tool and self._text and not self._text[-1].endswith("\n"):
            piece = f"\n\n{piece}"
        self._is_after_a_hosted_tool = False
        self._text.append(piece)
        self._emit(Delta(piece))

    def _grow(self, index: int, delta: dict[str, Any]) -> None:
        if field := _GROWING.get(delta["type"]):
            self._pieces.setdefault((index, field), []).append(delta[field])
            if field == "text":
                self._say(delta[field])
            elif field == "partial_json" and self._blocks[index]["type"] == "tool_use":
                self._emit(Delta(tool=self._blocks[index]["name"], arguments=delta[field]))
        elif delta["type"] == "citations_delta":
            block = self._blocks[index]
            block["citations"] = [*(block.get("citations") or ()), delta["citation"]]

    def _count(self, usage: dict[str, Any]) -> None:
        counts = usage | (usage.get("cache_creation") or {}) | (usage.get("server_tool_use") or {})
        self._usage |= {name: count for name, count in counts.items() if isinstance(count, int)}
        self._emit(Delta(usage=self._usage_so_far()))

    def _usage_so_far(self) -> Usage:
        read = self._usage.get("cache_read_input_tokens", 0)
        written = self._usage.get("cache_creation_input_tokens", 0)
        return Usage(
            input_tokens=self._usage.get("input_tokens", 0) + read + written,
            output_tokens=self._usage.get("output_tokens", 0),
            cache_read_tokens=read,
            cache_write_tokens=written,
            cache_write_1h_tokens=self._usage.get("ephemeral_1h_input_tokens", 0),
            web_searches=self._usage.get("web_search_requests", 0),
        )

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
        text = "".join(self._text)
        if self._stop_reason == "refusal":
            return Reply(self._why_refused() or text, calls, "refused", self._usage_so_far())
        kept = blocks_to_keep(blocks, goes_on=self._stop_reason in ("pause_turn", "tool_use"))
        native = Native(kept, self._container).as_json()
        return Reply(text, calls, _STOPS[self._stop_reason], self._usage_so_far(), native)

    def _why_refused(self) -> str:
        category = self._stop_details.get("category")
        parts = [category and f"Category: {category}.", self._stop_details.get("explanation")]
        return " ".join(filter(None, parts))


def _call(block: dict[str, Any]) -> ToolCall:
    arguments = block.get("partial_json") or json.dumps(block.get("input") or {})
    return ToolCall(block["id"], block["name"], arguments)
