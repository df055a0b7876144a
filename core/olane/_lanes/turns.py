"""The turns of a thread in a store: finding the latest, and placing the next."""

from typing import TYPE_CHECKING

from attrs import evolve
from msgspec.structs import replace

from olane._engine.rules import Plan
from olane._journal.signals import wake_signal
from olane._journal.store import LaneInfo, LaneQuery, Store
from olane._lanes.tracked import WAITS_THAT_A_TURN_ENDS, TrackedLane
from olane._values.errors import ErrorCode, OlaneError, invalid_parameters
from olane.records import Json, LaneStatus, Messages

if TYPE_CHECKING:
    from olane._lanes.supervisor import Supervisor

_QUEUE_LOOKED_AT = 50  # any others look again by themselves


async def latest_turn(store: Store, scope: Json, thread: str) -> LaneInfo | None:
    if not store.has_threads:
        message = f"The store {type(store).__name__} does not keep threads. Upgrade its plugin."
        raise OlaneError(message, ErrorCode.NOT_IMPLEMENTED)
    found = await store.lanes(LaneQuery(scope=scope, thread=thread, limit=1))
    return found[0] if found else None


async def standing_turn(supervisor: "Supervisor", scope: Json, thread: str) -> TrackedLane | None:
    """The latest, but for those that were withdrawn."""
    found = await latest_turn(supervisor.store, scope, thread)
    while found:
        lane = supervisor.owned.get(found.id) or await supervisor.cache.load(found)
        await lane.until_its_stop_is_stored()
        if not lane.state.was_withdrawn:
            return lane
        query = LaneQuery(scope=scope, thread=thread, before=lane.id, limit=1)
        found = next(iter(await supervisor.store.lanes(query)), None)
    return None


async def thread_that_ends_with(supervisor: "Supervisor", lane: TrackedLane) -> str | None:
    start = lane.state.start
    latest = await standing_turn(supervisor, start.scope, start.thread) if start.thread else None
    return start.thread if latest and latest.id == lane.id else None


async def as_the_next_turn(supervisor: "Supervisor", plan: Plan, thread: str) -> Plan:
    """A lane that names its `previous`, or is a fork, takes the thread over from there."""
    start = plan.start
    latest = await latest_turn(supervisor.store, start.scope, thread)
    start = replace(start, thread=thread, turn=latest.turn + 1 if latest else 1)
    if latest is None:
        return evolve(plan, start=start)
    has_its_own_past = start.previous or start.fork_of
    if not has_its_own_past and any(type(record) is Messages for record in plan.records):
        raise invalid_parameters(
            f"The thread {thread!r} already has a conversation. "
            "Give chat_history only with its first turn."
        )
    lane = supervisor.owned.get(latest.id) or await supervisor.cache.load(latest)
    await lane.until_its_stop_is_stored()
    if lane.state.was_withdrawn or lane.state.open_spawns or not lane.state.status.ended:
        start = replace(start, after=lane.id)
        start = start if has_its_own_past else replace(start, previous_lane=lane.id)
    elif not has_its_own_past:
        start = replace(start, previous=lane.journal.head, earlier_turns=lane.state.turns)
    return evolve(plan, start=start)


async def wake_later_turns(store: Store, lane: TrackedLane) -> None:
    """For a turn that has stopped. One behind it may have given up following it."""
    start = lane.state.start
    kinds = {wait.kind for wait in lane.state.last_status.waits}
    if lane.state.status.ended or not kinds.isdisjoint({*WAITS_THAT_A_TURN_ENDS, "lane"}):
        query = LaneQuery(scope=start.scope, thread=start.thread, limit=_QUEUE_LOOKED_AT)
        for info in await store.lanes(query):
            if info.turn > start.turn and info.status is LaneStatus.WAITING:
                await store.signal(info.id, wake_signal())
