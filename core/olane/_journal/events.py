"""A lane's stream: its stored records, with the model's live text among them."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Any, Literal

from attrs import frozen

from olane._journal import codec
from olane._journal.journal import Journal
from olane._journal.steps import Step
from olane._values import world
from olane._values.model import Delta

_DELTAS_KEPT = 10_000
_TYPES: dict[type, Any] = codec.TAGS | {Step: "step"}


@frozen
class Event:
    """A stored record, which has a `position` to resume from, or a live `delta`, which has none.

    `data` is a class of `olane.records`; for `step` it is a `Step`, and for `delta` a `Delta`.
    """

    type: Literal[
        "start",
        "change",
        "status",
        "prompt",
        "notice",
        "reply",
        "inner",
        "attempt",
        "result",
        "step",
        "signal",
        "child",
        "delta",
    ]
    data: Any
    time: int
    position: int | None = None
    request_id: str | int | None = None  # the lane's

    def as_json(self) -> dict[str, Any]:
        data = self.data.as_json() if self.type in ("step", "delta") else codec.as_json(self.data)
        whole = {"type": self.type, "position": self.position, "time": self.time, "data": data}
        return whole if self.request_id is None else whole | {"request_id": self.request_id}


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
            event = Event(
                "delta", delta, world.now_ms(), None, self._journal.state.start.request_id
            )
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
                    yield Event(
                        _TYPES[type(data)], data, time, position, journal.state.start.request_id
                    )
                elif alive:
                    moved.clear()
                    alive = await more(moved)
                else:
                    return
        finally:
            del self._readers[moved]
