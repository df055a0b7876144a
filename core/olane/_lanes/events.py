"""A lane's stream, and the readers that a host attaches to it."""

import asyncio
import inspect
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from attrs import frozen

from olane._journal import codec
from olane._journal.chain import Journal, now_ms
from olane._journal.state import Step
from olane._lanes.services import Observer
from olane._nodes.call import Call
from olane._nodes.router import Router
from olane._values.errors import describe, logger
from olane._values.model import Delta
from olane.records import Start

if TYPE_CHECKING:
    from olane._lanes.lane import Lane
    from olane._lanes.runner import Runner

_DELTAS_KEPT = 10_000
_TYPES: dict[type, Any] = codec.TAGS | {Step: "step"}


@frozen
class Event:
    """A stored record, which has a `position` to resume from, or a live `delta`, which has none.

    `data` is a class of `olane.records`; for `step` it is a `Step`, and for `delta` a `Delta`.
    """

    type: Literal[
        "start",
        "status",
        "prompt",
        "notice",
        "reply",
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

    def as_json(self) -> dict[str, Any]:
        data = self.data.as_json() if isinstance(self.data, Step) else codec.as_json(self.data)
        return {"type": self.type, "position": self.position, "time": self.time, "data": data}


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
            placed = len(self._journal.entries), Event("delta", delta, now_ms())
            for deltas in self._readers.values():
                deltas.append(placed)
            self.wake()

    async def read(
        self, position: int, more: Callable[[asyncio.Event], Awaitable[bool]]
    ) -> AsyncGenerator[Event, None]:
        """Events after a position. `more` waits for the lane to move, and says if it still can."""
        journal, moved, alive = self._journal, asyncio.Event(), True
        deltas = self._readers[moved] = deque(maxlen=_DELTAS_KEPT)
        journal.on_saved = self.wake
        try:
            while True:
                if deltas and deltas[0][0] <= position:
                    yield deltas.popleft()[1]
                elif position < journal.saved:
                    data, time = journal.entries[position], journal.times[position]
                    position += 1
                    yield Event(_TYPES[type(data)], data, time, position)
                elif alive:
                    moved.clear()
                    alive = await more(moved)
                else:
                    return
        finally:
            del self._readers[moved]


def attach_listeners(lane: "Lane", runner: "Runner") -> None:
    """Tell observers, `on_chunk` and `stream_to` of what this owner records, each in a task."""
    services = runner.manager._services
    listeners: list[tuple[str, Callable[[Event], Any]]] = [
        (type(observer).__name__, partial(_observe, observer, lane))
        for observer in services.observers
        if type(observer).on_event is not Observer.on_event
    ]
    if lane.on_chunk:
        listeners.append(("on_chunk", lane.on_chunk))
    if lane.state.start.stream_to:
        listeners.append(("stream_to", partial(_stream, lane.state.start, services.router)))
    earlier = [task for task in lane._listening if not task.done()]
    lane._listening = [
        runner.manager._owner.in_background(_deliver(runner, earlier, name, listener))
        for name, listener in listeners
    ]


async def _observe(observer: Observer, lane: "Lane", event: Event) -> None:
    if event.position:
        await observer.on_event(lane, event)


async def _stream(start: Start, router: Router, event: Event) -> None:
    if event.type == "step" and start.stream_to:
        data = {"lane": start.id, "requestId": start.request_id} | event.data.as_json()
        call = Call(router, start.node, approved=False)
        await router.use(start.stream_to, "receive_stream", {"data": data}, call)


async def _deliver(
    runner: "Runner", earlier: list[asyncio.Task[None]], name: str, listener: Callable[[Event], Any]
) -> None:
    async def more(moved: asyncio.Event) -> bool:
        return not runner.done.is_set() and await moved.wait()

    if earlier:
        await asyncio.wait(earlier)
    events = runner.lane._feed.read(runner.first, more)

    def unless_stale(event: Event) -> Any:
        # A closing host has only so long, and records matter more than deltas.
        return (event.position or not runner.manager._owner.closed) and listener(event)

    await deliver(
        events, name, unless_stale, lambda position: runner.done.is_set() and position > runner.last
    )


async def deliver(
    events: AsyncGenerator[Event, None],
    name: str,
    listener: Callable[[Event], Any],
    is_past: Callable[[int], bool] = lambda _: False,
) -> None:
    async with aclosing(events):
        async for event in events:
            if is_past(event.position or 0):
                return
            try:
                if inspect.isawaitable(outcome := listener(event)):
                    await outcome
            except Exception as error:
                logger.warning("%s failed on a %s event: %s", name, event.type, describe(error))
