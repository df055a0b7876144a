"""What a journal holds. `docs/journal.md` describes the format.

Payloads (fields typed `Json`) are JSON text, and a field of bytes is a link to another block.
Times are whole milliseconds and prices are text, since languages disagree on how to encode a float.
"""

from enum import StrEnum
from typing import Literal, TypeAlias

from msgspec import Struct

Json: TypeAlias = str
Dollars: TypeAlias = str
Stop: TypeAlias = Literal["end", "cut", "paused", "refused", "overflow", "invalid"]
WaitKind: TypeAlias = Literal[
    "approval", "answer", "result", "time", "outcome", "lane", "turn", "model", "reply", "node"
]


class LaneStatus(StrEnum):
    PENDING = "pending"
    PREFLIGHT = "preflight"
    RUNNING = "running"
    WAITING = "waiting"
    POSTFLIGHT = "postflight"
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"

    def __init__(self, value: str) -> None:
        self.ended = value in ("completed", "failed", "cancelled")


class _Value(Struct, frozen=True, gc=False, omit_defaults=True, forbid_unknown_fields=True):
    """A lane makes dozens, so they are built in C, and the garbage collector never walks them."""


class _Record(_Value, tag_field="record", frozen=True):
    pass


class Usage(_Value, frozen=True):
    """Tokens. `input_tokens` counts all input, of which the cache figures are parts.

    The last three are what else a provider charges for: those of the cache writes that are kept
    for an hour, and the calls of its own search tools.
    """

    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    cache_write_1h_tokens: int = 0
    web_searches: int = 0
    file_searches: int = 0

    @property
    def total_tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.cache_read_tokens + other.cache_read_tokens,
            self.cache_write_tokens + other.cache_write_tokens,
            self.cache_write_1h_tokens + other.cache_write_1h_tokens,
            self.web_searches + other.web_searches,
            self.file_searches + other.file_searches,
        )


NO_USAGE = Usage()


class Attachment(_Value, frozen=True):
    """A file. Its bytes are a block of their own, so each file is stored once."""

    name: str
    media_type: str
    size: int
    data: bytes
    tokens: int = 0
    long_side: int = 0  # of an image, in pixels


class Link(_Value, frozen=True):
    """An earlier lane, by the CID of its last block. For a fork, by its id and a position in it."""

    cid: bytes
    lane: str = ""
    position: int = 0


class ToolSpec(_Value, cache_hash=True, frozen=True):
    """A tool as the model sees it. One without an address belongs to the lane itself."""

    name: str
    description: str
    schema: Json
    address: str = ""
    method: str = ""


class Definition(_Value, kw_only=True, cache_hash=True, frozen=True):
    """Enough of the objects that a lane runs with to recognise them after a restart.

    It is a block of its own, which equal lanes share.
    """

    model_settings: Json = "{}"
    instructions: str = ""
    instructions_function: str = ""
    prompt_loader: str = ""
    capability_classes: tuple[str, ...] = ()
    own_capabilities: tuple[str, ...] = ()
    offer: tuple[str, ...] = ()
    middleware: tuple[str, ...] = ()
    validators: tuple[str, ...] = ()
    flags: Json = "{}"
    given: tuple[str, ...] = ()
    program: str = ""


class Start(_Record, tag="start", kw_only=True, frozen=True):
    """The first record: what was asked, and the rules that the lane runs under."""

    version: int
    id: str
    node: str
    caller: str
    intent: str
    model: str = ""
    capabilities: tuple[str, ...]
    reach: tuple[str, ...]
    max_cycles: int
    token_budget: int | None = None
    time_budget_ms: int | None = None
    context: str = ""
    chat_history: str = ""
    extra_instructions: str = ""
    output: Json | None = None
    scope: Json = "null"
    policies: tuple[str, ...] = ()
    has_deps: bool = False
    stream_to: str | None = None
    request_id: str | int | None = None
    rerun_on_start: bool = False
    parent: str | None = None
    depth: int = 0
    previous: bytes | None = None
    earlier_turns: int = 0
    chosen: bool = False  # whether the caller named the capabilities
    definition: Definition | None = None
    nonce: str = ""
    path: str = ""
    workflow: str = ""
    params: Json | None = None
    thread: str = ""
    turn: int = 0
    after: str = ""  # the turn that had yet to end when this one was stored
    previous_lane: str = ""
    previous_position: int = 0
    first_lane: str = ""  # of a chain of follow-ups
    fork_of: str = ""
    fork_step: int | None = None
    key_base: str = ""  # of its idempotency keys, if they are another lane's
    handoff: bool = False
    client_tools: tuple[ToolSpec, ...] = ()
    cost_budget: Dollars | None = None
    files: tuple[Attachment, ...] = ()


class Turn(_Record, tag="turn", frozen=True):
    """The earlier turns of its thread have ended, and it carries this conversation on."""

    previous: Link | None = None
    earlier_turns: int = 0


class Messages(_Record, tag="messages", frozen=True):
    """The conversation that the caller already had, which comes before the intent."""

    messages: Json
    files: tuple[Attachment, ...] = ()


class Recap(_Record, tag="recap", frozen=True):
    """A copy of the messages from the lane `oldest` up to this one, so that few need be read.

    `level` is one more than the highest among the recaps that it has taken in.
    """

    messages: Json
    oldest: Link
    level: int
    characters: int


class Change(_Record, tag="change", frozen=True):
    """From here on the lane has this model and this definition."""

    version: int
    model: str
    definition: Definition


class Wait(_Value, frozen=True):
    """One thing that a lane waits for. `id` and `call` each name it for good.

    `key` is that of the call in its own lane. For an approval, `arguments` are the values that the
    tool will get, and `defaults` names those that the call left out.
    """

    id: str
    kind: WaitKind
    call: str
    address: str = ""
    method: str = ""
    arguments: Json = "{}"
    question: str = ""
    until: int | None = None
    lane: str | None = None
    key: str = ""
    schema: Json | None = None
    defaults: tuple[str, ...] = ()


class Status(_Record, tag="status", frozen=True):
    """A change of status. `reason` is one word for programs, and `error` a sentence for people."""

    status: LaneStatus
    reason: str | None = None
    error: str | None = None
    code: int | None = None
    waits: tuple[Wait, ...] = ()


class Setup(_Value, frozen=True):
    """The fixed part of a prompt. It is a block of its own, which equal lanes share."""

    model: str
    system: str
    tools: tuple[ToolSpec, ...]


class Prompt(_Record, tag="prompt", frozen=True):
    """The start of the conversation: its setup and the first message.

    A second one starts it afresh from a summary, and `usage` is what that summary took of `model`.
    """

    setup: Setup
    text: str
    usage: Usage = NO_USAGE
    cost: Dollars | None = None
    files: tuple[Attachment, ...] = ()
    model: str = ""


class Notice(_Record, tag="notice", frozen=True):
    """A later message to the model."""

    text: str
    files: tuple[Attachment, ...] = ()


class ToolCall(_Value, frozen=True):
    """A call that a model asked for, under the model's own id."""

    id: str
    name: str
    arguments: Json


class Reply(_Record, tag="reply", frozen=True):
    """One turn of a model. `native` is the provider's form, kept when it must go back as is."""

    text: str = ""
    calls: tuple[ToolCall, ...] = ()
    stop: Stop = "end"
    usage: Usage = NO_USAGE
    native: Json | None = None
    model: str = ""
    cost: Dollars | None = None


class Spent(_Record, tag="spent", frozen=True):
    """A request that left no recorded reply, such as a stream that broke off."""

    usage: Usage
    model: str = ""
    cost: Dollars | None = None
    unread: bool = False  # its reply was to come later, and may be billed though it was never read


class InnerCall(_Record, tag="inner", frozen=True):
    """What a tool asked of its `Call`. When the tool runs again, it must ask the same.

    A call that has no `Result` is over once it is recorded with an `outcome`.
    """

    call: str
    action: Literal["use", "spawn", "ask", "wait_until", "now", "files"]
    address: str = ""
    method: str = ""
    digest: str = ""
    outcome: Json | None = None
    fork_of: str = ""  # the id of the lane that its sub-lane is to be a fork of


class Attempt(_Record, tag="attempt", frozen=True):
    """A call is about to start. `requested` is what was asked for, if a person edited that.

    `reaches_tool` is false for one that was refused, or that the lane answers itself.
    """

    call: str
    address: str
    method: str
    arguments: Json
    repeatable: bool = False
    read_only: bool = False
    requested: Json | None = None
    reaches_tool: bool = True


class Result(_Record, tag="result", frozen=True):
    """A call's one answer. `shown` is what the model got, if that was not just the value or error.

    `next`, `config` and `rerun_on_start` carry the rest of a capability's result.
    """

    call: str
    value: Json | None = None
    error: str | None = None
    code: int | None = None
    shown: str | None = None
    next: str | None = None
    config: Json | None = None
    rerun_on_start: bool = False
    details: Json | None = None
    files: tuple[Attachment, ...] = ()
    cut_short: bool = False  # by the lane's end


class Cycle(_Record, tag="step", frozen=True):
    """One run of a capability is over."""

    type: str
    next: str
    value: Json | None = None
    error: str | None = None
    config: Json | None = None
    rerun_on_start: bool = False


class Signal(_Record, tag="signal", frozen=True):
    """An answer from outside to the wait with this id, with who gave it and when."""

    id: str
    value: Json
    by: str = ""
    at: int | None = None


class Child(_Record, tag="child", frozen=True):
    """The sub-lane that this call spawned has ended."""

    id: str
    cid: bytes
    usage: Usage = NO_USAGE
    call: str = ""
    cost: Dollars | None = None
    misses_replies: bool = False  # `cost` lacks a request whose reply was never read


Record: TypeAlias = (
    Start
    | Turn
    | Messages
    | Recap
    | Change
    | Status
    | Prompt
    | Notice
    | Reply
    | Spent
    | InnerCall
    | Attempt
    | Result
    | Cycle
    | Signal
    | Child
)
