"""What a journal holds. `docs/journal.md` describes the format.

Payloads (fields typed `Json`) are JSON text, and a field of bytes is a link to another block.
Times are whole milliseconds, since languages disagree on how to encode a float.
"""

from typing import Literal, TypeAlias

from attrs import frozen

from olane._values.status import LaneStatus

Json: TypeAlias = str
Stop: TypeAlias = Literal["end", "cut", "paused", "refused", "overflow", "invalid"]


@frozen
class Usage:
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


@frozen(kw_only=True)
class Start:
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


@frozen
class Wait:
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


@frozen
class Status:
    """A change of status. `reason` is one word for programs, and `error` a sentence for people."""

    status: LaneStatus
    reason: str | None = None
    error: str | None = None
    code: int | None = None
    waits: tuple[Wait, ...] = ()


@frozen(cache_hash=True)
class ToolSpec:
    """A tool as the model sees it. One without an address belongs to the lane itself."""

    name: str
    description: str
    schema: Json
    address: str = ""
    method: str = ""


@frozen
class Setup:
    """The fixed part of a prompt. It is a block of its own, which equal lanes share."""

    model: str
    system: str
    tools: tuple[ToolSpec, ...]


@frozen
class Prompt:
    """The start of the conversation: its setup and the first message.

    A second one starts it afresh from a summary, and `usage` is what that summary cost.
    """

    setup: Setup
    text: str
    usage: Usage = NO_USAGE


@frozen
class Notice:
    """A later message to the model."""

    text: str


@frozen
class ToolCall:
    """A call that a model asked for, under the model's own id."""

    id: str
    name: str
    arguments: Json


@frozen
class Reply:
    """One turn of the model. `native` is the provider's form, kept when it must go back as is."""

    text: str = ""
    calls: tuple[ToolCall, ...] = ()
    stop: Stop = "end"
    usage: Usage = NO_USAGE
    native: Json | None = None


@frozen
class Attempt:
    """A call is about to start."""

    call: str
    address: str
    method: str
    arguments: Json
    repeatable: bool = False


@frozen
class Result:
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


@frozen
class Cycle:
    """One run of a capability is over."""

    type: str
    next: str
    value: Json | None = None
    error: str | None = None
    config: Json | None = None
    rerun_on_start: bool = False


@frozen
class Signal:
    """An answer from outside to the wait with this id."""

    id: str
    value: Json


@frozen
class Child:
    """The sub-lane that this call spawned has ended."""

    id: str
    cid: bytes
    usage: Usage = NO_USAGE
    call: str = ""


Record: TypeAlias = (
    Start | Status | Prompt | Notice | Reply | Attempt | Result | Cycle | Signal | Child
)
