"""What a model is given, and what it must do."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping
from copy import deepcopy
from types import MappingProxyType
from typing import Any, Self, TypeAlias

from attrs import define, evolve, field, frozen
from msgspec import Struct

from olane._values.errors import ErrorCode, ModelError, OlaneError
from olane._values.files import File
from olane._values.money import Price
from olane.records import Attachment, Notice, Reply, ToolCall, ToolSpec, Usage


@frozen
class Delta:
    """A piece of the model's text as it comes. After a `reset`, drop the earlier pieces."""

    text: str = ""
    reset: bool = False
    output: Any = None
    """All of a typed result so far, as JSON data that has not been checked yet."""

    # A model emits these to its lane, and the lane's readers never get them.
    tool: str = ""
    arguments: str = ""
    """The next piece of the JSON text of a call to `tool`."""
    usage: Usage | None = None
    """The tokens of this reply so far, which count even if it breaks off."""

    def as_json(self) -> dict[str, Any]:
        shown: dict[str, Any] = {"text": self.text, "reset": self.reset}
        shown = {name: value for name, value in shown.items() if value}
        return shown if self.output is None else shown | {"output": self.output}


class Answer(Struct, gc=False):
    """What the model is told of one call. The text is never blank."""

    call: ToolCall
    text: str
    is_error: bool
    files: tuple[Attachment, ...] = ()


# A message is the user's text, a turn of the model, or the answers to all the calls of that turn.
Message: TypeAlias = Notice | Reply | tuple[Answer, ...]


async def _no_file(attachment: Attachment) -> File:
    raise OlaneError(f"The file {attachment.name!r} is not at hand.", ErrorCode.NOT_FOUND)


@define
class Conversation:
    """One lane's prompt. Only `messages` changes, and only by growing.

    A model may keep what it has encoded so far in `cache`, which lives as long as the prompt.
    A copy, made with `attrs.evolve` or `copy.copy`, starts with an empty one.
    """

    system: str
    tools: tuple[ToolSpec, ...]
    messages: list[Message]
    summarized_turns: int = 0
    """How many earlier turns of the model are now only a summary in the first message."""
    aside: bool = False
    """Whether this is a request beside the lane's own conversation, such as for a summary."""
    read_file: Callable[[Attachment], Awaitable[File]] = field(
        default=_no_file, eq=False, repr=False
    )
    """Loads one of a message's `files`. Those are only such as the model's `check_file` takes."""
    cache: dict[Any, Any] = field(factory=dict, init=False, eq=False, repr=False)

    def __copy__(self) -> Self:
        return evolve(self, messages=list(self.messages))

    def __deepcopy__(self, _memo: Any) -> Self:
        return evolve(self, messages=deepcopy(self.messages))


class Model(ABC):
    """One instance serves many lanes at once.

    A lane records its `name` and its `identity`, and resumes only on a model that has the same.
    """

    name: str
    context_tokens: int = 200_000
    price: Price | None = None
    """Without one, the host's plugins are asked for the price of this `name`."""
    given_settings: Mapping[str, Any] = MappingProxyType({})
    """Those that came with its name. The host sets this, and makes the model again from it."""

    def identity(self) -> Mapping[str, Any]:
        """What tells this model from another of its name, such as its endpoint. Never a key."""
        return {}

    def check_file(self, file: Attachment) -> None:
        """Raise `ModelError` unless it can take this file. Text files reach it as text."""
        raise ModelError("It takes only text files.")

    @abstractmethod
    async def reply(self, conversation: Conversation, emit: Callable[[Delta], None]) -> Reply:
        """Take one turn, or raise `ModelError`. Call `emit` on the event loop's thread."""

    async def close(self) -> None:  # noqa: B027
        """Free what the model holds. It must work again afterwards."""
