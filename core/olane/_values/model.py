"""What a model is given, and what it must do."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from attrs import asdict, define, field, frozen
from msgspec import Struct

from olane.records import Notice, Reply, ToolCall, ToolSpec


@frozen
class Delta:
    """A piece of the model's text as it comes. After a `reset`, drop the earlier pieces."""

    text: str = ""
    reset: bool = False

    def as_json(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value}


class Answer(Struct, gc=False):
    """What the model is told of one call. The text is never blank."""

    call: ToolCall
    text: str
    is_error: bool


# A message is the user's text, a turn of the model, or the answers to all the calls of that turn.
Message: TypeAlias = Notice | Reply | tuple[Answer, ...]


@define
class Conversation:
    """One lane's prompt. Only `messages` changes, and only by growing.

    A model may keep what it has encoded so far in `cache`, which lives as long as the prompt.
    A copy made with `attrs.evolve` starts with an empty one.
    """

    system: str
    tools: tuple[ToolSpec, ...]
    messages: list[Message]
    summarized_turns: int = 0
    """How many earlier turns of the model are now only a summary in the first message."""
    aside: bool = False
    """Whether this is a request beside the lane's own conversation, such as for a summary."""
    cache: dict[Any, Any] = field(factory=dict, init=False, eq=False, repr=False)


class Model(ABC):
    """One instance serves many lanes at once.

    A lane records its `name` and its `identity`, and resumes only on a model that has the same.
    """

    name: str
    context_tokens: int = 200_000

    def identity(self) -> Mapping[str, Any]:
        """What tells this model from another of its name, such as its endpoint. Never a key."""
        return {}

    @abstractmethod
    async def reply(self, conversation: Conversation, emit: Callable[[Delta], None]) -> Reply:
        """Take one turn, or raise `ModelError`. Call `emit` on the event loop's thread."""

    async def close(self) -> None:  # noqa: B027
        """Free what the model holds. It must work again afterwards."""
