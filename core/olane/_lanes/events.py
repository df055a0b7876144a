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
from olane._journal.journal import Journal, now_ms
from olane._journal.state import Step
from olane._lanes.services import Observer
from olane._nodes.call import Call
from olane._nodes.router import Router
from olane._values.errors import logger, redacted_message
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
            event = Event("delta", delta, now_ms(), None, self._journal.state.start.request_id)
            placed = len(self._journal.entries), event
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


def attach_listeners(lane: "Lane", runner: "Runner") -> None:
    """Tell observers, `on_chunk` and `stream_to` of what this owner records, each in a task."""
    services = runner.manager._services
    earlier, lane._listening = [task for task in lane._listening if not task.done()], {}
    for observer in services.observers:
        if type(observer).on_event is not Observer.on_event:
            _listen(runner, type(observer).__name__, partial(_observe, observer, lane), earlier)
    if lane.on_chunk:
        _listen(runner, "on_chunk", partial(_tell_on_chunk, lane), earlier)
    if lane.state.start.stream_to:
        _listen(runner, "stream_to", partial(_stream, lane.state.start, services.router), earlier)


def listen_for_chunks(lane: "Lane") -> None:
    """For an `on_chunk` that comes after the lane has started here, or for a remote node's lane."""
    listeners = (name for task, name in lane._listening.items() if not task.done())
    if lane.on_chunk and "on_chunk" not in listeners:
        if lane._runner and lane._runner.started:
            _listen(lane._runner, "on_chunk", partial(_tell_on_chunk, lane), [])
        elif lane._is_remote:
            telling = _deliver(lane.events(lane._heard), "on_chunk", partial(_tell_on_chunk, lane))
            lane._listening = {lane._manager._owner.in_background(telling): "on_chunk"}


def _tell_on_chunk(lane: "Lane", event: Event) -> Any:
    lane._heard = event.position or lane._heard
    return lane.on_chunk(event) if lane.on_chunk else None


async def _observe(observer: Observer, lane: "Lane", event: Event) -> None:
    if event.position:
        await observer.on_event(lane, event)


async def _stream(start: Start, router: Router, event: Event) -> None:
    if event.type == "step" and start.stream_to:
        data = {"lane": start.id, "requestId": start.request_id} | event.data.as_json()
        call = Call(router, start.node, approved=False)
        await router.use(start.stream_to, "receive_stream", {"data": data}, call)


def _listen(
    runner: "Runner", name: str, listener: Callable[[Event], Any], earlier: list[asyncio.Task[None]]
) -> None:
    owner = runner.manager._owner

    async def more(moved: asyncio.Event) -> bool:
        return not runner.done.is_set() and await moved.wait()

    def unless_stale(event: Event) -> Any:
        # A closing host has only so long, and records matter more than deltas.
        return (event.position or not owner.closed) and listener(event)

    def is_past(position: int) -> bool:
        return runner.done.is_set() and position > runner.last

    async def in_turn() -> None:
        if earlier:
            await asyncio.wait(earlier)
        await _deliver(runner.lane._feed.read(runner.first, more), name, unless_stale, is_past)

    runner.lane._listening[owner.in_background(in_turn())] = name


async def _deliver(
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
                logger.warning(
                    "%s failed on a %s event: %s", name, event.type, redacted_message(error)
                )
