"""The chunks of a Chat Completions stream, gathered into a reply."""

import json
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from attrs import Factory, define

from olane import Delta, ModelError
from olane.plugins.models.openai._errors import ServerError
from olane.plugins.models.openai._usage import usage_of
from olane.records import NO_USAGE, Reply, Stop, ToolCall

_FINISH_REASONS: dict[Stop, tuple[str, ...]] = {
    "end": (
        *("stop", "eos", "eos_token", "end_turn", "stop_sequence", "complete"),
        *("tool_calls", "tool_call", "tool_use", "function_call"),
    ),
    "cut": ("length", "max_tokens", "model_length"),
    "refused": (
        *("content_filter", "content_filtered", "refusal", "guardrail_intervened", "sensitive"),
        *("safety", "recitation", "prohibited_content", "blocklist", "spii"),
    ),
    "overflow": ("model_context_window_exceeded", "context_length_exceeded"),
    "invalid": ("malformed_function_call", "function_call_filter"),
}
_STOPS = {reason: stop for stop, reasons in _FINISH_REASONS.items() for reason in reasons}
_PASSING_FAILURES = ("error", "network_error", "insufficient_system_resource")
# Servers that show a model's reasoning want it back, even if it is empty.
_REASONING_TEXTS = ("reasoning_content", "reasoning")
_STANDARD_IN_A_CALL = ("index", "id", "type", "function")


@define
class _PartialCall:
    id: str
    name: str = ""
    arguments: list[str] = Factory(list)
    emitted: int = 0  # how many of those pieces
    extras: dict[str, Any] = Factory(dict)  # such as Gemini's signature

    def whole(self) -> ToolCall:
        return ToolCall(self.id, self.name, "".join(self.arguments).strip() or "{}")


class ChatStream:
    def __init__(self, emit: Callable[[Delta], None]) -> None:
        self.is_from_ollama = False
        self._emit = emit
        self._pieces: defaultdict[str, list[str]] = defaultdict(list)
        self._extras: dict[str, Any] = {}
        self._calls: list[_PartialCall] = []
        self._by_index: dict[int | None, _PartialCall] = {}
        self._usage = NO_USAGE
        self._finish_reason: str | None = None

    def add(self, chunk: dict[str, Any]) -> None:
        self.is_from_ollama |= chunk.get("system_fingerprint") == "fp_ollama"
        if usage := chunk.get("usage") or (chunk.get("x_groq") or {}).get("usage"):
            self._usage = usage_of(usage)
            self._emit(Delta(usage=self._usage))
        if chunk.get("object") == "error":
            raise ServerError(chunk)
        for choice in chunk.get("choices") or ():
            if choice.get("error"):
                raise ServerError(choice["error"])
            if not choice.get("index"):
                is_whole = "delta" not in choice  # from a server that does not stream
                self._grow(choice.get("message" if is_whole else "delta") or {})
                self._finish_reason = choice.get("finish_reason") or self._finish_reason

    def _grow(self, delta: dict[str, Any]) -> None:
        for field in ("refusal", *_REASONING_TEXTS):
            if isinstance(piece := delta.get(field), str):
                self._pieces[field].append(piece)
        if delta.get("extra_content"):
            self._extras["extra_content"] = delta["extra_content"]
        for detail in delta.get("reasoning_details") or ():
            _add_detail(self._extras.setdefault("reasoning_details", []), detail)
        self._grow_content(delta.get("content") or "")
        for part in delta.get("tool_calls") or ():
            self._grow_call(part)

    def _grow_content(self, content: str | list[dict[str, Any]]) -> None:
        """Mistral sends a list of parts, with its thinking among them."""
        for part in [{"text": content}] if isinstance(content, str) else content:
            if part.get("type") == "thinking":
                thought = part.get("thinking") or ""
                if not isinstance(thought, str):
                    thought = "".join(each.get("text") or "" for each in thought)
                self._pieces["thinking"].append(thought)
            elif text := part.get("text"):
                self._pieces["content"].append(text)
                self._emit(Delta(text))

    def _grow_call(self, part: dict[str, Any]) -> None:
        call, function = self._call_for(part), part.get("function") or {}
        call.name = call.name or function.get("name") or ""
        for name, value in part.items():
            if name not in _STANDARD_IN_A_CALL and value is not None:
                call.extras[name] = value
        arguments = function.get("arguments") or ""
        call.arguments.append(arguments if type(arguments) is str else json.dumps(arguments))
        # Pieces that come before the call's name wait for it.
        if call.name and (piece := "".join(call.arguments[call.emitted :])):
            call.emitted = len(call.arguments)
            self._emit(Delta(tool=call.name, arguments=piece))

    def _call_for(self, part: dict[str, Any]) -> _PartialCall:
        """Some servers give all calls one index, or no id, so a name can start a call too."""
        call, given = self._by_index.get(part.get("index")), str(part.get("id") or "")
        function = part.get("function") or {}
        if call and function.get("name"):
            has_new_id = given and given != call.id
            starts_again = function.get("arguments") and _is_whole_object("".join(call.arguments))
            call = None if has_new_id or starts_again else call
        if not call:
            call = _PartialCall(given or f"call_{len(self._calls)}")
            self._by_index[part.get("index")] = call
            self._calls.append(call)
        return call

    def reply(self, server: str) -> Reply:
        stop = self._stop(server)
        texts = {field: "".join(pieces) for field, pieces in self._pieces.items()}
        if refusal := texts.pop("refusal", None):
            return Reply(refusal, stop="refused", usage=self._usage)
        text = texts.pop("content", "")
        native: dict[str, Any] = texts | self._extras
        if extras := {at: call.extras for at, call in enumerate(self._calls) if call.extras}:
            native["tool_calls"] = extras
        calls = tuple(call.whole() for call in self._calls)
        return Reply(text, calls, stop, self._usage, json.dumps(native) if native else None)

    def _stop(self, server: str) -> Stop:
        if self._finish_reason is None:
            raise ModelError(f"The stream from {server} ended before the reply did.", retry_after=0)
        # Gemini gives a detail after a colon.
        reason = self._finish_reason.partition(":")[0].lower()
        if reason in _PASSING_FAILURES:
            raise ServerError(self._finish_reason)
        if reason not in _STOPS:
            unknown = f"a reason that Olane does not know: {self._finish_reason!r:.80}"
            raise ModelError(f"{server} stopped for {unknown}.")
        return _STOPS[reason]


def _is_whole_object(text: str) -> bool:
    if not text.rstrip().endswith("}"):
        return False
    try:
        json.loads(text)
    except ValueError:
        return False
    return True


def _add_detail(details: list[dict[str, Any]], piece: dict[str, Any]) -> None:
    """OpenRouter streams the text of one block in pieces, and its signature last."""
    field = {"reasoning.text": "text", "reasoning.summary": "summary"}.get(piece.get("type", ""))
    last = details[-1] if details else {}
    is_same_block = all(last.get(name) == piece.get(name) for name in ("type", "index"))
    if not (field and is_same_block) or last.get("signature"):
        details.append(dict(piece))
        return
    text = (last.get(field) or "") + (piece.get(field) or "")
    last |= {name: value for name, value in piece.items() if value} | {field: text}
