"""A lane's calls and steps, as its readers see them."""

from typing import Any

from msgspec import Struct

from olane._schema.json import escape_surrogates, from_json, load_payload
from olane.records import Attempt, Cycle, Json, Reply, Result, ToolCall, Wait

STOP = "stop"
WORKFLOW = "workflow"  # the one step of a lane that is a workflow
WORKFLOW_KEY = "c1"


def result_text(result: Result) -> str:
    """The whole of a result as a model reads it: a string bare, anything else as JSON."""
    if result.error is not None:
        return result.error
    text = result.value or "null"
    if text[0] != '"':
        return text
    bare = escape_surrogates(from_json(text)) if "\\" in text else text[1:-1]
    return bare if bare and not bare.isspace() else text


class CallState(Struct, gc=False):
    """One call. `request` is there if a model asked for it, and `attempt` once it has started."""

    key: str
    request: ToolCall | None = None
    attempt: Attempt | None = None
    starts: int = 0
    result: Result | None = None
    last_start: int = 0
    """Its last attempt's number among all the attempts of its lane."""
    interrupted: bool = False
    """Whether the lane lost its host during the last attempt."""
    outcome_wait: Wait | None = None
    """The question to a person of how the last attempt went."""
    unstarted: Attempt | None = None
    """What stands for its start, if it never reached a tool."""

    @property
    def name(self) -> str:
        if self.request:
            return self.request.name
        start = self.attempt or self.unstarted
        return start.method if start else ""

    @property
    def arguments(self) -> Json:
        """As they were asked for."""
        if self.request:
            return self.request.arguments
        return (self.attempt.requested or self.attempt.arguments) if self.attempt else "{}"

    @property
    def edited_arguments(self) -> Json | None:
        """What it ran with, if an approver changed its arguments."""
        return self.attempt.arguments if self.attempt and self.attempt.requested else None

    def as_json(self) -> dict[str, Any]:
        try:
            arguments = load_payload(self.arguments)
        except ValueError:
            arguments = self.arguments
        data = {
            "call": self.key,
            "name": self.name,
            "address": self.attempt and self.attempt.address,
            "method": self.attempt and self.attempt.method,
            "arguments": arguments,
            "result": self.result and load_payload(self.result.value),
            "error": self.result and self.result.error,
        }
        if self.edited_arguments:
            data["edited_arguments"] = load_payload(self.edited_arguments)
        if self.result and self.result.details:
            data["details"] = load_payload(self.result.details)
        return data


class Step(Struct, gc=False):
    """One cycle: the model's reply if it had one, and the calls that were answered in it."""

    cycle: int
    record: Cycle
    reply: Reply | None
    calls: tuple[CallState, ...]

    @property
    def type(self) -> str:
        """What ran, or `stop` if it finished the lane."""
        return STOP if self.record.next == STOP else self.record.type

    @property
    def result(self) -> Any:
        """What the capability returned, or else the results of the model's calls."""
        asked = [call.result for call in self.calls if call.request and call.result]
        if self.record.value is None and asked:
            return [load_payload(result.value) for result in asked]
        return load_payload(self.record.value)

    @property
    def error(self) -> str | None:
        return self.record.error

    @property
    def reasoning(self) -> str:
        """What the model said beside its calls."""
        return self.reply.text if self.reply and self.reply.calls else ""

    def as_json(self) -> dict[str, Any]:
        return {
            "cycle": self.cycle,
            "type": self.type,
            "reasoning": self.reasoning,
            "result": self.result,
            "error": self.error,
            "calls": [call.as_json() for call in self.calls],
        }
