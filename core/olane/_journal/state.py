"""A lane's state: the fold over its journal, and the only code that gives records a meaning."""

from typing import Any, get_args

from attrs import Factory, define
from msgspec import Struct
from msgspec.structs import astuple

from olane._schema.json import escape_surrogates, from_json
from olane._values.errors import ErrorCode, OlaneError
from olane._values.model import Answer, Conversation
from olane._values.status import TRANSITIONS, LaneStatus
from olane.records import (
    NO_USAGE,
    Attempt,
    Child,
    Cycle,
    Json,
    Notice,
    Prompt,
    Record,
    Reply,
    Result,
    Setup,
    Signal,
    Start,
    Status,
    Stop,
    ToolCall,
    ToolSpec,
    Usage,
    Wait,
)

FIRST_CAPABILITY = "evaluate"
STOP = "stop"
_RUNNING = LaneStatus.RUNNING
_STOPS = get_args(Stop)
_NEW = Status(LaneStatus.PENDING)


def load_payload(payload: Json | None) -> Any:
    """A payload that was checked when it was recorded."""
    return None if payload is None else from_json(payload, 400)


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
    """One call. Its key is `TURN.N` for a model's call, and longer for a call made inside one."""

    key: str
    request: ToolCall | None = None
    attempt: Attempt | None = None
    starts: int = 0
    result: Result | None = None

    @property
    def name(self) -> str:
        return self.request.name if self.request else self.attempt.method if self.attempt else ""

    @property
    def arguments(self) -> Json:
        source = self.request or self.attempt
        return source.arguments if source else "{}"

    def as_json(self) -> dict[str, Any]:
        try:
            arguments = load_payload(self.arguments)
        except ValueError:
            arguments = self.arguments
        return {
            "call": self.key,
            "name": self.name,
            "address": self.attempt and self.attempt.address,
            "method": self.attempt and self.attempt.method,
            "arguments": arguments,
            "result": self.result and load_payload(self.result.value),
            "error": self.result and self.result.error,
        }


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


@define
class LaneState:
    """Read it freely; only the journal changes it."""

    start: Start
    created: int
    last_status: Status = _NEW
    status: LaneStatus = LaneStatus.PENDING
    steps: list[Step] = Factory(list)
    next: str = FIRST_CAPABILITY
    config: Json | None = None
    setup: Setup | None = None
    tools: dict[str, ToolSpec] = Factory(dict)
    conversation: Conversation | None = None
    characters: int = 0  # in the conversation
    summarized: bool = False  # whether the conversation starts from a summary
    reply: Reply | None = None
    turns: int = Factory(lambda self: self.start.earlier_turns, takes_self=True)
    turn: list[CallState] = Factory(list)  # the calls of the last reply
    unanswered: int = 0  # how many of those
    calls: dict[str, CallState] = Factory(dict)
    usage: Usage = NO_USAGE
    signals: dict[str, Json] = Factory(dict)
    waits: dict[str, Wait] = Factory(dict)  # all so far, by id
    children: dict[str, bytes] = Factory(dict)
    crashes: int = 0  # since it last got anywhere
    status_since: int = 0
    running_ms: int = 0  # up to the last change of status
    rerun_on_start: bool = Factory(lambda self: self.start.rerun_on_start, takes_self=True)
    _time: int = 0
    _step_reply: Reply | None = None
    _step_calls: list[CallState] = Factory(list)

    def apply(self, record: Record, time: int) -> Any:
        """Take in one record, or raise and change nothing. Returns what readers are shown."""
        if self.status is not _RUNNING and self.status.ended:
            raise _illegal(f"is {self.status}, and takes no more records")
        shown = _FOLDS[type(record)](self, record, time)
        self._time = time
        return shown or record

    def _status(self, record: Status, time: int) -> None:
        if record.status not in TRANSITIONS[self.status]:
            raise _illegal(f"cannot go from {self.status} to {record.status}")
        crashed = record.reason == "crash"
        if self.status is _RUNNING:
            self.running_ms += max(0, (self._time if crashed else time) - self.status_since)
        self.crashes = 0 if record.waits else self.crashes + crashed
        self.status, self.last_status, self.status_since = record.status, record, time
        for wait in record.waits:
            self.waits[wait.id] = wait

    def _prompt(self, record: Prompt, _: int) -> None:
        if self.unanswered:
            raise _illegal("has calls to answer first")
        if record.usage is not NO_USAGE:
            _check_usage(record.usage)
            self.usage += record.usage
        self.setup = setup = record.setup
        self.tools = {spec.name: spec for spec in setup.tools}
        self.summarized = self.conversation is not None
        earlier = self.turns if self.summarized else 0
        self.conversation = Conversation(setup.system, setup.tools, [Notice(record.text)], earlier)
        self.characters, self.reply = len(record.text), None

    def _say(self, message: Any, size: int) -> None:
        if self.conversation is None or self.unanswered:
            raise _illegal("has no prompt yet, or has calls to answer first")
        self.conversation.messages.append(message)
        self.characters += size

    def _notice(self, record: Notice, _: int) -> None:
        self._say(record, len(record.text))

    def _reply(self, record: Reply, _: int) -> None:
        _check_reply(record)
        self._say(record, len(record.text))
        self.reply = self._step_reply = record
        self.turns += 1
        if record.usage is not NO_USAGE:
            self.usage += record.usage
        self.turn, self.unanswered = [], len(record.calls)
        for number, request in enumerate(record.calls, 1):
            key = f"{self.turns}.{number}"
            self.calls[key] = call = CallState(key, request)
            self.turn.append(call)

    def _open_call(self, key: str) -> CallState:
        call = self.calls.get(key) or self.calls.setdefault(key, CallState(key))
        if call.result:
            raise _illegal(f"has already answered call {key}")
        return call

    def _attempt(self, record: Attempt, _: int) -> None:
        call = self._open_call(record.call)
        call.attempt = record
        call.starts += 1

    def _result(self, record: Result, _: int) -> None:
        call = self._open_call(record.call)
        call.result, self.crashes = record, 0
        self.rerun_on_start |= record.rerun_on_start
        self._step_calls.append(call)
        if call.request:
            self.unanswered -= 1
            if not self.unanswered:
                self._answer_turn()

    def _answer_turn(self) -> None:
        answers, size = [], 0
        for call in self.turn:
            assert call.request
            assert call.result
            text = call.result.shown or result_text(call.result)
            answers.append(Answer(call.request, text, call.result.error is not None))
            size += len(text) + len(call.request.arguments)
        self._say(tuple(answers), size)

    def _cycle(self, record: Cycle, _: int) -> Step:
        if len(self.steps) >= self.start.max_cycles:
            raise _illegal(f"has used all its {self.start.max_cycles} cycles")
        if len(self._step_calls) > 1:
            # Calls that ran side by side are shown in the order in which they were asked for.
            self._step_calls.sort(key=lambda call: [(len(p), p) for p in call.key.split(".")])
        step = Step(len(self.steps) + 1, record, self._step_reply, tuple(self._step_calls))
        self.steps.append(step)
        self.next, self.config, self.crashes = record.next, record.config, 0
        self.rerun_on_start |= record.rerun_on_start
        self._step_reply = None
        self._step_calls.clear()
        return step

    def _signal(self, record: Signal, _: int) -> None:
        self.signals.setdefault(record.id, record.value)

    def _child(self, record: Child, _: int) -> None:
        self.children[record.id] = record.cid
        self.usage += record.usage

    def _start(self, _record: Start, _: int) -> None:
        raise _illegal("has already started")


_FOLDS: dict[type, Any] = {
    Start: LaneState._start,
    Status: LaneState._status,
    Prompt: LaneState._prompt,
    Notice: LaneState._notice,
    Reply: LaneState._reply,
    Attempt: LaneState._attempt,
    Result: LaneState._result,
    Cycle: LaneState._cycle,
    Signal: LaneState._signal,
    Child: LaneState._child,
}


def _check_reply(reply: Reply) -> None:
    """It comes from a plugin, and one of the wrong types could never be read back."""
    texts = type(reply.text) is str and (reply.native is None or type(reply.native) is str)
    for call in reply.calls:
        texts &= type(call.id) is type(call.name) is type(call.arguments) is str
    if not texts:
        raise _illegal(
            "takes only a reply whose text, native, ids, names and arguments are strings"
        )
    if reply.stop not in _STOPS:
        raise _illegal(f"takes a reply whose stop is one of {_STOPS}, got {reply.stop!r:.80}")
    if reply.usage is not NO_USAGE:
        _check_usage(reply.usage)


def _check_usage(usage: Usage) -> None:
    if type(usage) is not Usage or any(type(count) is not int for count in astuple(usage)):
        raise _illegal(f"takes a Usage of whole numbers, got {usage!r:.200}")


def _illegal(what: str) -> OlaneError:
    return OlaneError(f"The lane {what}.", ErrorCode.INVALID_STATE)
