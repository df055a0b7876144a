"""A lane's stream: its stored records, with the model's live text among them."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeAlias, TypeVar

from attrs import frozen

import olane.records as records
from olane._journal import codec
from olane._journal.journal import Journal
from olane._journal.steps import Step
from olane._values import world
from olane._values.model import Delta

_DELTAS_KEPT = 10_000
_TYPES: dict[type, Any] = codec.TAGS | {Step: "step"}


Type_co = TypeVar("Type_co", bound=str, covariant=True)
Data_co = TypeVar("Data_co", covariant=True)


@frozen
class EventOf(Generic[Type_co, Data_co]):
    """A stored record, which has a `position` to resume from, or a live `delta`, which has none.

    `data` is a class of `olane.records`; for `step` it is a `Step`, and for `delta` a `Delta`.
    """

    type: Type_co
    data: Data_co
    time: int
    position: int | None = None
    request_id: str | int | None = None  # the lane's

    def as_json(self) -> dict[str, Any]:
        own: Any = self.data
        data = own.as_json() if self.type in ("step", "delta") else codec.as_json(own)
        whole = {"type": self.type, "position": self.position, "time": self.time, "data": data}
        return whole if self.request_id is None else whole | {"request_id": self.request_id}


if TYPE_CHECKING:
    # So that a test of `event.type` tells a type checker what `event.data` is.
    Event: TypeAlias = (
        EventOf[Literal["delta"], Delta]
        | EventOf[Literal["step"], Step]
        | EventOf[Literal["start"], records.Start]
        | EventOf[Literal["turn"], records.Turn]
        | EventOf[Literal["messages"], records.Messages]
        | EventOf[Literal["recap"], records.Recap]
        | EventOf[Literal["change"], records.Change]
        | EventOf[Literal["status"], records.Status]
        | EventOf[Literal["prompt"], records.Prompt]
        | EventOf[Literal["notice"], records.Notice]
        | EventOf[Literal["reply"], records.Reply]
        | EventOf[Literal["spent"], records.Spent]
        | EventOf[Literal["inner"], records.InnerCall]
        | EventOf[Literal["attempt"], records.Attempt]
        | EventOf[Literal["result"], records.Result]
        | EventOf[Literal["signal"], records.Signal]
        | EventOf[Literal["child"], records.Child]
    )
else:
    Event = EventOf


class Feed:
    """Readers pull records from the journal, so a slow one costs the lane nothing."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._readers: dict[asyncio.Event, deque[tuple[int, Event]]] = {}

    def wake(self) -> None:
        for moved in self._readers:
            moved.set()

    def emit(self, delta: Delta) -> None:
        if self._readers:
            request_id = self._journal.state.start.request_id
            event: EventOf[Literal["delta"], Delta]
            event = EventOf("delta", delta, world.now_ms(), None, request_id)
            placed = len(self._journal.entries), event
            for deltas in self._readers.values():
                deltas.append(placed)
            self.wake()

    async def read(
        self, position: int, more: Callable[[asyncio.Event], Awaitable[bool]]
    ) -> AsyncGenerator[Event, None]:
        """Events after a position. `more` waits for the lane to move, and says if it still can."""
        journal = self._journal
        moved = asyncio.Event()
        alive = True
        deltas = self._readers[moved] = deque(maxlen=_DELTAS_KEPT)
        journal.on_saved = self.wake
        try:
            while True:
                if deltas and deltas[0][0] <= position:
                    yield deltas.popleft()[1]
                elif position < journal.saved:
                    data = journal.entries[position]
                    time = journal.times[position]
                    position += 1
                    yield EventOf(
                        _TYPES[type(data)], data, time, position, journal.state.start.request_id
                    )
                elif alive:
                    moved.clear()
                    alive = await more(moved)
                else:
                    return
        finally:
            del self._readers[moved]
