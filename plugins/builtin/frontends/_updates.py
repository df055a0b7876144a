"""What happens in a turn, in terms that belong to neither protocol."""

from typing import Any, Literal, TypeAlias

from attrs import frozen


@frozen
class NewStep:
    """A step is one reply of the model and its calls. Every replay has the same steps."""

    id: str


@frozen
class Text:
    text: str


@frozen
class Output:
    """All of a typed result so far."""

    value: Any


@frozen
class Retract:
    """The text and the output of the current step broke off, and are to be dropped."""


@frozen
class CallStarted:
    """It comes again if the call's arguments change."""

    id: str
    name: str
    arguments: Any


@frozen
class CallEnded:
    id: str
    output: Any = None
    error: str | None = None
    denied_approval: str | None = None  # the id of the wait


@frozen
class CaughtUp:
    """All before this had been recorded when the client connected."""


@frozen
class Idle:
    """Nothing has happened for a while."""


@frozen
class OpenWait:
    """Something that the client is to answer."""

    kind: Literal["approval", "question", "client_tool"]
    id: str
    call: CallStarted
    message: str = ""
    schema: Any = None


@frozen
class Waiting:
    waits: tuple[OpenWait, ...]


@frozen
class Completed:
    output: Any = None


@frozen
class Cancelled:
    pass


@frozen
class Failed:
    """The message is one of ours, and has nothing of the real error."""

    code: str
    message: str


Content: TypeAlias = NewStep | Text | Output | Retract | CallStarted | CallEnded
End: TypeAlias = Waiting | Completed | Cancelled | Failed
Update: TypeAlias = Content | End | CaughtUp | Idle
