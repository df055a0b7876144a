"""What a journal holds. `docs/journal.md` describes the format.

Payloads (fields typed `Json`) are JSON text, and a field of bytes is a link to another block.
Times are whole milliseconds, since languages disagree on how to encode a float.
"""

from typing import Literal, TypeAlias

from msgspec import Struct

from olane._values.status import LaneStatus

Json: TypeAlias = str
Stop: TypeAlias = Literal["end", "cut", "paused", "refused", "overflow", "invalid"]


class _Value(Struct, frozen=True, gc=False, omit_defaults=True, forbid_unknown_fields=True):
    """A lane makes dozens, so they are built in C, and the garbage collector never walks them."""


class _Record(_Value, tag_field="record", frozen=True):
    pass


class Usage(_Value, frozen=True):
    """Tokens. `input_tokens` counts all input, of which the two cache figures are parts."""

    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0

    @property
    def total_tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.cache_read_tokens + other.cache_read_tokens,
            self.cache_write_tokens + other.cache_write_tokens,
        )


NO_USAGE = Usage()


class Start(_Record, tag="start", kw_only=True, frozen=True):
    """The first record: what was asked, and the rules that hold for the lane's whole life."""

    version: int
    id: str
    node: str
    caller: str
    intent: str
    model: str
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


class Wait(_Value, frozen=True):
    """One thing that a lane waits for. `call` is the key by which a person answers it."""

    id: str
    kind: Literal["approval", "answer", "time", "outcome", "lane"]
    call: str
    address: str = ""
    method: str = ""
    arguments: Json = "{}"
    question: str = ""
    until: int | None = None
    lane: str | None = None


class Status(_Record, tag="status", frozen=True):
    """A change of status. `reason` is one word for programs, and `error` a sentence for people."""

    status: LaneStatus
    reason: str | None = None
    error: str | None = None
    code: int | None = None
    waits: tuple[Wait, ...] = ()


class ToolSpec(_Value, cache_hash=True, frozen=True):
    """A tool as the model sees it. One without an address belongs to the lane itself."""

    name: str
    description: str
    schema: Json
    address: str = ""
    method: str = ""


class Setup(_Value, frozen=True):
    """The fixed part of a prompt. It is a block of its own, which equal lanes share."""

    model: str
    system: str
    tools: tuple[ToolSpec, ...]


class Prompt(_Record, tag="prompt", frozen=True):
    """The start of the conversation: its setup and the first message.

    A second one starts it afresh from a summary, and `usage` is what that summary cost.
    """

    setup: Setup
    text: str
    usage: Usage = NO_USAGE


class Notice(_Record, tag="notice", frozen=True):
    """A later message to the model."""

    text: str


class ToolCall(_Value, frozen=True):
    """A call that a model asked for, under the model's own id."""

    id: str
    name: str
    arguments: Json


class Reply(_Record, tag="reply", frozen=True):
    """One turn of the model. `native` is the provider's form, kept when it must go back as is."""

    text: str = ""
    calls: tuple[ToolCall, ...] = ()
    stop: Stop = "end"
    usage: Usage = NO_USAGE
    native: Json | None = None


class Attempt(_Record, tag="attempt", frozen=True):
    """A call is about to start."""

    call: str
    address: str
    method: str
    arguments: Json
    repeatable: bool = False


class Result(_Record, tag="result", frozen=True):
    """A call's one answer. `shown` is what the model got, if that was not the whole of it.

    The last three fields carry the rest of a capability's result.
    """

    call: str
    value: Json | None = None
    error: str | None = None
    code: int | None = None
    shown: str | None = None
    next: str | None = None
    config: Json | None = None
    rerun_on_start: bool = False


class Cycle(_Record, tag="step", frozen=True):
    """One run of a capability is over."""

    type: str
    next: str
    value: Json | None = None
    error: str | None = None
    config: Json | None = None
    rerun_on_start: bool = False


class Signal(_Record, tag="signal", frozen=True):
    """An answer from outside to the wait with this id."""

    id: str
    value: Json


class Child(_Record, tag="child", frozen=True):
    """The sub-lane that this call spawned has ended."""

    id: str
    cid: bytes
    usage: Usage = NO_USAGE
    call: str = ""


Record: TypeAlias = (
    Start | Status | Prompt | Notice | Reply | Attempt | Result | Cycle | Signal | Child
)
