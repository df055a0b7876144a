"""The form of a turn: a line of thought, then a call or an answer. A grammar enforces it."""

import json
import re
from collections.abc import Callable, Sequence

from olane import Delta
from olane.plugins.models.local._schema import enforceable
from olane.records import ToolCall, ToolSpec

_ANSWER = re.compile(r"Thought:.*\n+(Call: none\n+)?Answer:\s*")
_CALL = re.compile(r"Thought:.*\n+Call: (\S+) (?s:(.*))")
# With free whitespace a small model can write nothing else until the limit.
_JSON_STYLE = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    "lenient": True,
}


def grammar(tools: Sequence[ToolSpec], *, may_answer: bool, strict: bool) -> str:
    """An LLGuidance grammar. Unless `strict`, a call's arguments may be any object."""
    # Without "none", a model that has begun a call and finds no tool for it must pick any.
    choices = [r'"Call: none\n"? "Answer: " /\S(.|\n)*/'] if may_answer else []
    rules = []
    for index, tool in enumerate(tools):
        schema = enforceable(json.loads(tool.schema)) if strict else {}
        schema |= {"type": "object", "x-guidance": _JSON_STYLE}
        choices.append(f'"Call: " {json.dumps(tool.name + " ")} arguments{index}')
        rules.append(f"arguments{index}: %json {json.dumps(schema)}")
    start = rf'start: "Thought: " /[^\n]{{1,400}}/ "\n" ({" | ".join(choices)})'
    return "\n".join(["%llguidance {}", start, *rules])


def began(text: str) -> bool:
    """Whether text that was cut short had at least begun in the right form."""
    return "Thought: ".startswith(text[:9])


def parse_call(text: str, tools: Sequence[ToolSpec], id: str) -> ToolCall | None:
    match = _CALL.fullmatch(text)
    if not match or all(tool.name != match[1] for tool in tools):
        return None
    try:
        arguments = json.loads(match[2])
    except ValueError:
        return None
    return ToolCall(id, match[1], match[2].strip()) if isinstance(arguments, dict) else None


class AnswerStream:
    """Passes on the answer as it comes, and neither the thought nor a call."""

    def __init__(self, emit: Callable[[Delta], None]) -> None:
        self._emit = emit
        self._output = ""
        self.text = ""

    def feed(self, piece: str) -> None:
        self._output += piece
        if match := _ANSWER.match(self._output):
            sent, self.text = self.text, self._output[match.end() :].rstrip()
            if self.text != sent:
                self._emit(Delta(self.text[len(sent) :]))

    def reset(self) -> None:
        if self.text:
            self._emit(Delta(reset=True))
