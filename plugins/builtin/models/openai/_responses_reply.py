"""The events of a Responses stream, gathered into a reply."""

import json
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from olane import Delta, ModelError
from olane.plugins.models.openai._errors import ServerError
from olane.plugins.models.openai._usage import usage_of
from olane.records import NO_USAGE, Reply, Stop, ToolCall, Usage

BETWEEN_MESSAGES = "\n\n"
_ENDS = ("response.completed", "response.incomplete", "response.failed")


class ResponsesStream:
    is_from_ollama = False  # its events do not say

    def __init__(self, emit: Callable[[Delta], None]) -> None:
        self._emit = emit
        self._tool_names: dict[int, str] = {}
        self._finished_items: list[dict[str, Any]] = []
        self._pieces: list[str] = []
        self._speaking: int | None = None
        self._usage = NO_USAGE
        self._response: dict[str, Any] | None = None

    def add(self, event: dict[str, Any]) -> None:
        kind, index = event.get("type"), event.get("output_index", 0)
        if kind == "response.output_text.delta":
            self._say(index, event["delta"])
        elif kind == "response.function_call_arguments.delta" and index in self._tool_names:
            self._emit(Delta(tool=self._tool_names[index], arguments=event["delta"]))
        elif kind == "response.output_item.added" and event["item"]["type"] == "function_call":
            self._tool_names[index] = event["item"]["name"]
        elif kind == "response.output_item.done":
            self._finished_items.append(event["item"])
        elif kind == "error":
            raise ServerError(event)
        elif kind in _ENDS:
            self._end(event["response"])
        elif event.get("object") == "response":  # from a server that does not stream
            self._end(event)

    def _say(self, index: int, text: str) -> None:
        if not text:
            return
        if self._speaking not in (None, index):
            text = BETWEEN_MESSAGES + text
        self._speaking = index
        self._pieces.append(text)
        self._emit(Delta(text))

    def _end(self, response: dict[str, Any]) -> None:
        self._response = response
        self._finished_items = self._finished_items or response.get("output") or []
        self._usage = _usage(response, self._finished_items)
        self._emit(Delta(usage=self._usage))
        if response.get("error") or response.get("status") in ("failed", "cancelled"):
            raise ServerError(response.get("error") or f"The response {response['status']}")

    def reply(self, server: str) -> Reply:
        if self._response is None:
            raise ModelError(f"The stream from {server} ended before the reply did.", retry_after=0)
        items = self._finished_items
        messages = [item for item in items if item["type"] == "message"]
        if refusal := "".join(_text_of(each, "refusal") for each in messages):
            return Reply(refusal, stop="refused", usage=self._usage)
        text = BETWEEN_MESSAGES.join(filter(None, map(_text_of, messages)))
        if text != "".join(self._pieces):
            if self._pieces:
                self._emit(Delta(reset=True))
            self._emit(Delta(text))
        calls = tuple(
            ToolCall(item["call_id"], item["name"], item.get("arguments", "").strip() or "{}")
            for item in items
            if item["type"] == "function_call"
        )
        stop = _stop(self._response)
        outline = _outline(items) if stop == "end" else None
        native = json.dumps({"output": outline}) if outline else None
        return Reply(text, calls, stop, self._usage, native)


def _text_of(message: dict[str, Any], field: str = "text") -> str:
    return "".join(part.get(field) or "" for part in message.get("content") or ())


def _stop(response: dict[str, Any]) -> Stop:
    if response.get("status") != "incomplete":
        return "end"
    reason = (response.get("incomplete_details") or {}).get("reason")
    return "refused" if reason == "content_filter" else "cut"


def _outline(items: list[dict[str, Any]]) -> list[dict[str, Any]] | None:
    """The items that go back, without the text and the arguments that the reply itself holds."""
    outline: list[dict[str, Any]] = []
    for whole in items:
        item = {name: value for name, value in whole.items() if value is not None}
        if item["type"] == "reasoning":
            if not (item.get("encrypted_content") or item.get("content")):
                return None  # it would be looked up by its id, and so would what it led to
        elif item["type"] == "function_call":
            for name in ("call_id", "name", "arguments"):
                item.pop(name, None)
        elif item["type"] == "message":
            if not (text := _text_of(item)):
                _drop_trailing_reasoning(outline)
                continue
            parts = item.pop("content")
            item["length"] = len(text)
            if cited := [each for part in parts for each in part.get("annotations") or ()]:
                item["annotations"] = cited
        outline.append(item)
    _drop_trailing_reasoning(outline)
    return outline


def _drop_trailing_reasoning(outline: list[dict[str, Any]]) -> None:
    """The API refuses reasoning without the item that followed it."""
    while outline and outline[-1]["type"] == "reasoning":
        outline.pop()


def _usage(response: dict[str, Any], items: list[dict[str, Any]]) -> Usage:
    # Opening a page, and finding words in it, are not charged for.
    searches = sum(
        item["type"] == "web_search_call"
        and (item.get("action") or {}).get("type", "search") == "search"
        for item in items
    )
    reported = (response.get("tool_usage") or {}).get("web_search") or {}
    return replace(
        usage_of(response.get("usage") or {}),
        web_searches=int(reported.get("num_requests") or searches),
        file_searches=sum(item["type"] == "file_search_call" for item in items),
    )
