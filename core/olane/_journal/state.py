"""A lane's state: the fold over its journal, and the only code that gives records a meaning."""

from typing import Any, Self, get_args

from attrs import Factory, define, field
from msgspec.structs import replace

from olane._journal import version1
from olane._journal.keys import call_order, outer_key
from olane._journal.spending import Spending
from olane._journal.steps import WORKFLOW, CallState, Step, result_text
from olane._schema.json import load_payload
from olane._values.errors import ErrorCode, OlaneError
from olane._values.media_types import is_text
from olane._values.model import Answer, Conversation, Message
from olane._values.money import is_sound
from olane.records import (
    NO_USAGE,
    Attachment,
    Attempt,
    Change,
    Child,
    Cycle,
    Definition,
    InnerCall,
    Json,
    LaneStatus,
    Link,
    Messages,
    Notice,
    Prompt,
    Recap,
    Record,
    Reply,
    Result,
    Setup,
    Signal,
    Spent,
    Start,
    Status,
    Stop,
    ToolSpec,
    Turn,
    Usage,
    Wait,
)

FIRST_CAPABILITY = "evaluate"
HANDOFF = "handoff"  # the `method` of a spawn that is one

# A lane that loses its owner goes back to pending, so every start passes through preflight.
_TRANSITIONS = {
    "pending": ("preflight", "waiting", "failed", "cancelled"),
    "preflight": ("running", "pending", "failed", "cancelled"),
    "running": ("postflight", "waiting", "pending", "failed", "cancelled"),
    "waiting": ("pending",),
    "postflight": ("completed",),
}
_INTERRUPTIONS = ("crash", "orphaned", "released", "store", "callback")
_SETBACKS = ("store", "callback")
_STOPS = get_args(Stop)
_NEW = Status(LaneStatus.PENDING)
_NO_DEFINITION = Definition()


@define(repr=False)
class LaneState:
    """Read it freely; only the journal changes it."""

    start: Start
    created: int
    # These three are the start's, until a `Change`.
    version: int
    model: str
    definition: Definition
    model_was_changed: bool = False
    messages_of_earlier_models: int = 0  # how many its conversation had at the last change

    status: LaneStatus = LaneStatus.PENDING
    last_status: Status = _NEW
    status_since: int = 0
    running_ms: int = 0  # up to the last change of status
    crashes: int = 0  # since it last got anywhere
    setbacks: int = 0  # failures of its store or of a callback, since its last step
    outage_since: int | None = None

    steps: list[Step] = Factory(list)
    next: str = FIRST_CAPABILITY
    config: Json | None = None
    usage: Usage = NO_USAGE
    sub_lane_tokens: int = 0  # among those
    spending: Spending = Factory(Spending)
    awaited_replies: dict[str, str] = Factory(dict)  # by call key, the model that owes one
    rerun_on_start: bool = False

    previous: Link | None = None
    is_queued: bool = False  # behind an earlier turn of its thread
    given_messages: Messages | None = None
    recap: Recap | None = None
    handoff: str | None = None  # the key of the spawn that took the conversation over
    files: tuple[Attachment, ...] = ()  # all that it links to
    memo: Any = field(default=None, eq=False)
    """For a capability, to save the next lane of the conversation from working it out again."""

    setup: Setup | None = None
    tools: dict[str, ToolSpec] = Factory(dict)
    conversation: Conversation | None = None
    characters: int = 0  # in the conversation
    summarized: bool = False  # whether the conversation starts from a summary
    reply: Reply | None = None
    turns: int = 0
    earlier_turns: int = 0  # of those, the ones of the lanes before it
    turn: list[CallState] = Factory(list)  # the calls of the last reply
    unanswered: int = 0  # how many of those

    calls: dict[str, CallState] = Factory(dict)
    inner_calls: dict[str, dict[str, InnerCall]] = Factory(dict)  # by outer key, then their own
    open_spawns: dict[str, str] = Factory(dict)  # the node of each sub-lane that has not ended
    children: dict[str, bytes] = Factory(dict)
    waits: dict[str, Wait] = Factory(dict)  # all so far, by id
    waits_by_key: dict[str, dict[str, Wait]] = Factory(dict)  # the same, by call and then id
    signals: dict[str, Signal] = Factory(dict)

    _time: int = 0
    _attempts: int = 0
    _step_reply: Reply | None = None
    _step_calls: list[CallState] = Factory(list)

    @classmethod
    def at_start(cls, start: Start, created: int) -> Self:
        return cls(
            start,
            created,
            start.version,
            start.model,
            start.definition or _NO_DEFINITION,
            next=_first_step(start),
            rerun_on_start=start.rerun_on_start,
            previous=_link_of(start),
            is_queued=bool(start.after),
            files=start.files,
            turns=start.earlier_turns,
            earlier_turns=start.earlier_turns,
        )

    @property
    def key_base(self) -> str:
        """What its calls' idempotency keys are made from."""
        return self.start.key_base or f"{self.start.id}{self.start.nonce}"

    @property
    def was_turned_away(self) -> bool:
        """Whether a guardrail refused its intent, which is then no part of its conversation."""
        if self.last_status.reason != "guardrail":
            return False
        config = load_payload(self.config)  # a handoff says there what became of its sub-lane
        return not self.was_answered or (isinstance(config, dict) and "turned_away" in config)

    @property
    def was_answered(self) -> bool:
        """Whether a model has had its intent: its own, or that of the node it handed over to."""
        return self.turns > self.earlier_turns or self.handoff is not None

    @property
    def was_withdrawn(self) -> bool:
        """Whether its thread is as if it had not come: it left the queue, or is a refused edit."""
        is_a_refused_edit = self.was_turned_away and bool(self.start.fork_of)
        return is_a_refused_edit or (self.is_queued and self.status.ended)

    @property
    def path(self) -> str:
        """What the names of its waits start with, so that no other lane of its family has them."""
        start = self.start
        return start.path or (f"{start.id}/" if start.parent else "")

    def next_wait_name(self, key: str) -> str:
        """A call can wait more than once, and an answer to one wait must not fit the next."""
        earlier = len(self.waits_by_key.get(key, ()))
        return f"{self.path}{key}~{earlier + 1}" if earlier else f"{self.path}{key}"

    def waits_of(self, key: str, kind: str) -> list[Wait]:
        """Those of one call, oldest first."""
        return [wait for wait in self.waits_by_key.get(key, {}).values() if wait.kind == kind]

    def apply(self, record: Record, time: int) -> Any:
        """Take in one record, or raise and change nothing. Returns what readers are shown."""
        if self.status.ended:
            raise _illegal(f"is {self.status}, and takes no more records")
        if self.version == 1:
            for implied in version1.implied_inner_calls(record, self.calls):
                self.fold_inner_call(implied, time)
        shown = _FOLDS[type(record)](self, record, time)
        self._time = time
        return shown or record

    def fold_start(self, _record: Start, _time: int) -> None:
        raise _illegal("has already started")

    def fold_turn(self, record: Turn, _time: int) -> None:
        self.is_queued = False
        self.previous = record.previous
        self.turns = self.earlier_turns = record.earlier_turns

    def fold_messages(self, record: Messages, _time: int) -> None:
        self.given_messages = record
        self.files += record.files

    def fold_recap(self, record: Recap, _time: int) -> None:
        self.recap = record

    def fold_spent(self, record: Spent, time: int) -> None:
        if record.unread:
            self.spending.add_unread_reply(time, record.model or self.model)
            self.awaited_replies.clear()
        else:
            self._add_request(record, time)

    def _leave_awaited_replies(self, time: int) -> None:
        for model in self.awaited_replies.values():
            self.spending.add_unread_reply(time, model)
        self.awaited_replies.clear()

    def fold_change(self, record: Change, time: int) -> None:
        settings = record.definition.model_settings
        if (record.model, settings) != (self.model, self.definition.model_settings):
            self.outage_since = None
        if record.model != self.model:
            self.model_was_changed = True
            if record.model not in self.awaited_replies.values():
                self._leave_awaited_replies(time)
            if self.conversation:
                self.messages_of_earlier_models = len(self.conversation.messages)
        self.version = record.version
        self.model = record.model
        self.definition = record.definition

    def fold_status(self, record: Status, time: int) -> Status:
        if record.status not in _TRANSITIONS[self.status]:
            raise _illegal(f"cannot go from {self.status} to {record.status}")
        if self.status is LaneStatus.RUNNING:
            ran_until = self._time if record.reason == "crash" else time
            self.running_ms += max(0, ran_until - self.status_since)
        if record.reason and record.status is LaneStatus.PENDING:
            self._note_lost_owner(record.reason)
        if record.waits:
            self.crashes = 0
            record = replace(record, waits=tuple(self._add_wait(w, time) for w in record.waits))
        if self.open_spawns and record.status.ended:
            self.spending.misses_sub_lanes = True
        if record.reason == "model":  # the model has answered, with an error
            self.awaited_replies.clear()
        if record.status.ended:
            self._leave_awaited_replies(time)
        self.status = record.status
        self.last_status = record
        self.status_since = time
        return record

    def _note_lost_owner(self, reason: str) -> None:
        self.crashes += reason == "crash"
        self.setbacks += reason in _SETBACKS
        if reason in _INTERRUPTIONS and self.status is LaneStatus.RUNNING:
            for call in self.calls.values():
                if call.attempt and not (call.result or call.outcome_wait):
                    call.interrupted = True

    def _add_wait(self, wait: Wait, time: int) -> Wait:
        if not wait.key:  # version 1 named a wait by its call's key alone
            known = self.waits.get(wait.id)
            name = known.call if known else self.next_wait_name(wait.call)
            wait = replace(wait, call=name, key=wait.call)
        self.waits[wait.id] = wait
        self.waits_by_key.setdefault(wait.key, {})[wait.id] = wait
        if wait.kind == "reply":
            self.awaited_replies[wait.key] = wait.method or self.model
        if wait.kind == "model":
            self.awaited_replies.pop(wait.key, None)
        if wait.kind == "model" and self.outage_since is None:
            self.outage_since = time
        if wait.kind == "outcome" and wait.key in self.calls:
            self.calls[wait.key].outcome_wait = wait
            self.calls[wait.key].interrupted = False
        if wait.kind == "node" and wait.key in self.calls:
            _take_back_last_start(self.calls[wait.key])
        return wait

    def fold_prompt(self, record: Prompt, time: int) -> None:
        if self.unanswered:
            raise _illegal("has calls to answer first")
        if record.model or record.usage != NO_USAGE:
            self._add_request(record, time)
        self.setup = setup = record.setup
        self.tools = {spec.name: spec for spec in setup.tools}
        self.summarized = self.conversation is not None
        earlier = self.turns if self.summarized else 0
        # A fork or a handoff may have nothing to add to the conversation that it carries on.
        first: list[Message] = [Notice(record.text, record.files)] if record.text else []
        self.conversation = Conversation(setup.system, setup.tools, first, earlier)
        self.messages_of_earlier_models = 0
        self.characters = len(record.text) + characters_of(record.files)
        self.reply = None
        self.outage_since = None

    def _add_request(self, record: Reply | Prompt | Spent, time: int) -> None:
        usage = _checked(record.usage)
        self.spending.add(time, record.model or self.model, usage.total_tokens, record.cost)
        if usage is not NO_USAGE:
            self.usage += usage
        self.awaited_replies.clear()  # a call that still waits says so again as the run ends

    def _open_conversation(self) -> Conversation:
        if self.conversation is None or self.unanswered:
            raise _illegal("has no prompt yet, or has calls to answer first")
        return self.conversation

    def fold_notice(self, record: Notice, _time: int) -> None:
        self._open_conversation().messages.append(record)
        self.characters += len(record.text) + characters_of(record.files)

    def fold_reply(self, record: Reply, time: int) -> None:
        conversation = self._open_conversation()
        _check_reply(record)
        self._add_request(record, time)
        conversation.messages.append(record)
        self.characters += len(record.text)
        self.reply = self._step_reply = record
        self.outage_since = None
        self.turns += 1
        self.turn = []
        self.unanswered = len(record.calls)
        for number, request in enumerate(record.calls, 1):
            key = f"{self.turns}.{number}"
            self.calls[key] = call = CallState(key, request)
            self.turn.append(call)

    def fold_inner_call(self, record: InnerCall, _time: int) -> None:
        self.inner_calls.setdefault(outer_key(record.call), {})[record.call] = record
        if record.outcome is not None:
            self.open_spawns.pop(record.call, None)
        elif record.action == "spawn":
            self.open_spawns[record.call] = record.address
            if record.method == HANDOFF:
                self.handoff = record.call

    def _open_call(self, key: str) -> CallState:
        call = self.calls.get(key)
        if call is None:
            call = self.calls[key] = CallState(key)
        elif call.result:
            raise _illegal(f"has already answered call {key}")
        return call

    def fold_attempt(self, record: Attempt, _time: int) -> None:
        call = self._open_call(record.call)
        if not record.reaches_tool:
            call.unstarted = record
            return
        call.attempt = record
        call.starts += 1
        self._attempts += 1
        call.last_start = self._attempts
        call.interrupted = False
        call.outcome_wait = None

    def fold_result(self, record: Result, _time: int) -> None:
        call = self._open_call(record.call)
        call.result = record
        self.crashes = 0
        self.rerun_on_start |= record.rerun_on_start
        self._step_calls.append(call)
        if record.files:
            self.files += record.files
        if not call.request:
            self.open_spawns.pop(call.key, None)  # a sub-lane that was refused has a result
            return
        self.unanswered -= 1
        if not self.unanswered:
            self._answer_turn()

    def _answer_turn(self) -> None:
        answers = []
        for call in self.turn:
            assert call.request
            assert call.result
            text = call.result.shown or result_text(call.result)
            files = call.result.files
            if files:
                if call.result.shown:  # which has as much of the text files as fits
                    files = tuple(file for file in files if not is_text(file.media_type))
                self.characters += characters_of(files)
            answers.append(Answer(call.request, text, call.result.error is not None, files))
            self.characters += len(text) + len(call.request.arguments)
        self._open_conversation().messages.append(tuple(answers))

    def fold_cycle(self, record: Cycle, _time: int) -> Step:
        if len(self.steps) >= self.start.max_cycles:
            raise _illegal(f"has used all its {self.start.max_cycles} cycles")
        if len(self._step_calls) > 1:
            # Calls that ran side by side are shown in the order in which they were asked for.
            self._step_calls.sort(key=lambda call: call_order(call.key))
        step = Step(len(self.steps) + 1, record, self._step_reply, tuple(self._step_calls))
        self.steps.append(step)
        self.awaited_replies.clear()
        self.next = record.next
        self.config = record.config
        self.crashes = self.setbacks = 0
        self.rerun_on_start |= record.rerun_on_start
        self._step_reply = None
        self._step_calls.clear()
        return step

    def fold_signal(self, record: Signal, _time: int) -> None:
        self.signals[record.id] = record  # an imported lane is asked, and answered, again

    def fold_child(self, record: Child, _time: int) -> None:
        usage = _checked(record.usage)
        self.spending.add_sub_lane(record.cost)
        self.spending.misses_replies |= record.misses_replies
        self.usage += usage
        self.sub_lane_tokens += record.usage.total_tokens
        self.children[record.id] = record.cid
        self.open_spawns.pop(record.call, None)


_FOLDS: dict[type, Any] = {
    Start: LaneState.fold_start,
    Turn: LaneState.fold_turn,
    Messages: LaneState.fold_messages,
    Recap: LaneState.fold_recap,
    Spent: LaneState.fold_spent,
    Change: LaneState.fold_change,
    Status: LaneState.fold_status,
    Prompt: LaneState.fold_prompt,
    Notice: LaneState.fold_notice,
    Reply: LaneState.fold_reply,
    InnerCall: LaneState.fold_inner_call,
    Attempt: LaneState.fold_attempt,
    Result: LaneState.fold_result,
    Cycle: LaneState.fold_cycle,
    Signal: LaneState.fold_signal,
    Child: LaneState.fold_child,
}


def _first_step(start: Start) -> str:
    """A workflow with no parameters, not even empty ones, is one of the lane's capabilities."""
    if not start.workflow:
        return FIRST_CAPABILITY
    return start.workflow if start.params is None else WORKFLOW


def _link_of(start: Start) -> Link | None:
    if start.previous is None:
        return None
    return Link(start.previous, start.previous_lane, start.previous_position)


def characters_of(files: tuple[Attachment, ...]) -> int:
    """As much text would take as much of the context, at the three characters to a token."""
    return 3 * sum(file.tokens for file in files) if files else 0


def _take_back_last_start(call: CallState) -> None:
    """It was not sent. Only a call that is safe to repeat can have had a start before it."""
    if call.attempt and call.attempt.repeatable:
        call.interrupted = True
    elif call.starts == 1:
        call.attempt = None
        call.starts = 0


def _checked(usage: Usage) -> Usage:
    if usage is not NO_USAGE and not is_sound(usage):
        raise _illegal(f"takes a Usage of whole numbers, got {usage!r:.200}")
    return usage


def _check_reply(reply: Reply) -> None:
    """It comes from a plugin, and one of the wrong types could never be read back."""
    are_texts = type(reply.text) is type(reply.model) is str
    are_texts &= reply.native is None or type(reply.native) is str
    are_texts &= reply.cost is None or type(reply.cost) is str
    for call in reply.calls:
        are_texts &= type(call.id) is type(call.name) is type(call.arguments) is str
    if not are_texts:
        raise _illegal(
            "takes only a reply whose text, native, cost, ids, names and arguments are strings"
        )
    if reply.stop not in _STOPS:
        raise _illegal(f"takes a reply whose stop is one of {_STOPS}, got {reply.stop!r:.80}")


def _illegal(what: str) -> OlaneError:
    return OlaneError(f"The lane {what}.", ErrorCode.INVALID_STATE)
