"""Those who are told of a lane's events unasked: observers, `on_chunk` and `stream_to`."""

import asyncio
import inspect
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from contextvars import Context
from functools import partial
from typing import TYPE_CHECKING, Any

from olane._engine.equipment import node_defaults
from olane._journal.events import Event
from olane._lanes.following import Follower
from olane._lanes.tracked import Run, TrackedLane
from olane._nodes.call import Call
from olane._nodes.node import Node
from olane._nodes.router import Router
from olane._values.errors import logger
from olane._values.secrets import redacted_message
from olane.records import Start

if TYPE_CHECKING:
    from olane._lanes.lane import Lane
    from olane._lanes.supervisor import Supervisor

Listener = Callable[[Event], Any]


class Observer:
    """Is told what a host does. It cannot hold a lane up, and what it raises is logged."""

    async def on_event(self, lane: "Lane", event: Event) -> None:
        """Each record of each lane that this host runs, in order, once it is stored."""

    async def on_node_started(self, node: Node) -> None:
        """`host.start` waits for this."""

    def as_html(self, lane: "Lane") -> str | None:
        """How a notebook shows a lane. The first observer that answers is used."""
        return None


def on_chunk_of(supervisor: "Supervisor", lane: TrackedLane) -> Listener | None:
    of_node = node_defaults(lane.state.start.node, supervisor.services).get("on_chunk")
    listener: Listener | None = lane.objects.get("on_chunk", of_node)
    return listener


def attach_listeners(
    supervisor: "Supervisor", lane: TrackedLane, run: Run, context: Context
) -> None:
    """Each gets what this owner records, in a task of its own."""
    listeners: list[tuple[str, Listener]] = []
    for observer in supervisor.observers:
        if type(observer).on_event is not Observer.on_event:
            observe = partial(_observe, observer, supervisor.view_of(lane))
            listeners.append((type(observer).__name__, observe))
    if on_chunk_of(supervisor, lane):
        listeners.append(("on_chunk", partial(_tell_on_chunk, supervisor, lane)))
    if lane.state.start.stream_to:
        stream = partial(_stream, lane.state.start, supervisor.services.router)
        listeners.append(("stream_to", stream))
    earlier = [task for task in lane.listeners if not task.done()]
    lane.listeners = {}
    for name, listener in listeners:
        listening = _listen(supervisor, lane, run, name, listener, earlier)
        lane.listeners[supervisor.in_background(listening, context.copy())] = name


def set_on_chunk(supervisor: "Supervisor", lane: TrackedLane, listener: Listener | None) -> None:
    lane.objects["on_chunk"] = listener
    if not lane.run:
        supervisor.cache.keep_objects(lane)
    listen_for_chunks(supervisor, lane)


def listen_for_chunks(supervisor: "Supervisor", lane: TrackedLane) -> None:
    """For an `on_chunk` that comes after the lane has started here, or for a remote node's lane."""
    active = (name for task, name in lane.listeners.items() if not task.done())
    if not lane.objects.get("on_chunk") or "on_chunk" in active:
        return
    tell = partial(_tell_on_chunk, supervisor, lane)
    if lane.run and lane.run.task:
        listening = _listen(supervisor, lane, lane.run, "on_chunk", tell, [])
        lane.listeners[supervisor.in_background(listening)] = "on_chunk"
    elif supervisor.is_view:
        events = lane.feed.read(lane.chunk_position, Follower(supervisor, lane).wait)
        lane.listeners = {supervisor.in_background(_deliver(events, "on_chunk", tell)): "on_chunk"}


def _tell_on_chunk(supervisor: "Supervisor", lane: TrackedLane, event: Event) -> Any:
    lane.chunk_position = event.position or lane.chunk_position
    listener = on_chunk_of(supervisor, lane)
    return listener(event) if listener else None


async def _observe(observer: Observer, lane: "Lane", event: Event) -> None:
    if event.position:
        await observer.on_event(lane, event)


async def _stream(start: Start, router: Router, event: Event) -> None:
    if event.type == "step" and start.stream_to:
        data = {"lane": start.id, "requestId": start.request_id} | event.data.as_json()
        call = Call(router, start.node, approved=False)
        await router.use(start.stream_to, "receive_stream", {"data": data}, call)


async def _listen(
    supervisor: "Supervisor",
    lane: TrackedLane,
    run: Run,
    name: str,
    listener: Listener,
    earlier: list[asyncio.Task[None]],
) -> None:
    async def more(moved: asyncio.Event) -> bool:
        return not run.done.is_set() and await moved.wait()

    def unless_stale(event: Event) -> Any:
        # A closing host has only so long, and records matter more than deltas.
        return (event.position or not supervisor.closed) and listener(event)

    def is_past(position: int) -> bool:
        return run.done.is_set() and position > run.last

    if earlier:
        await asyncio.wait(earlier)
    await _deliver(lane.feed.read(run.first, more), name, unless_stale, is_past)


async def _deliver(
    events: AsyncGenerator[Event, None],
    name: str,
    listener: Listener,
    is_past: Callable[[int], bool] = lambda _: False,
) -> None:
    async with aclosing(events):
        async for event in events:
            if is_past(event.position or 0):
                return
            try:
                outcome = listener(event)
                if inspect.isawaitable(outcome):
                    await outcome
            except Exception as error:
                cause = redacted_message(error)
                logger.warning("%s failed on a %s event: %s", name, event.type, cause)
