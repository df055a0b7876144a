"""Threads: the turns of one conversation, which run in order whichever hosts get them.

A turn is stored at once, under the next number of its thread, which the store gives to only one.
If the turn before it has not ended, it follows that one before it starts.
"""

from typing import TYPE_CHECKING

from olane._journal.signals import PASSED
from olane._journal.state import LaneState
from olane._journal.store import LaneQuery
from olane._lanes import finding
from olane._lanes.answers import OwnedWait, current_waits
from olane._lanes.cancelling import cancel_children
from olane._lanes.claiming import claim
from olane._lanes.following import Follower
from olane._lanes.tracked import WAITS_THAT_A_TURN_ENDS, TrackedLane
from olane._values.errors import ErrorCode, OlaneError, StoreError
from olane.records import Link, Signal, Start, Turn

if TYPE_CHECKING:
    from olane._lanes.supervisor import Supervisor


async def take_turn(supervisor: "Supervisor", state: LaneState) -> Turn | str:
    """Returns once the earlier turns have ended, or else with the reason why one cannot."""
    start = state.start
    found = Turn(state.previous, state.earlier_turns) if state.previous or start.fork_of else None
    while earlier := await turn_before(supervisor, start):
        if why := await _until_it_ends(supervisor, earlier):
            return f"The turn before it, lane {earlier.id}, has not ended. {why}"
        if not earlier.state.was_withdrawn:
            return found or Turn(Link(earlier.journal.head), earlier.state.turns)
        start = earlier.state.start  # the turn before that one may not have ended either
    return found or Turn()


async def turn_before(supervisor: "Supervisor", start: Start) -> TrackedLane | None:
    """If a turn has its own past, the one before it can be deleted."""
    lane = await _load(supervisor, start.after) if start.after else None
    if lane and _comes_before(lane.state.start, start):
        return lane
    query = LaneQuery(scope=start.scope, thread=start.thread, before=start.id, limit=1)
    for info in await supervisor.store.lanes(query):
        if info.turn < start.turn:
            return await _load(supervisor, info.id)
    return None


def _comes_before(one: Start, other: Start) -> bool:
    """An id can be used again after a delete, and an imported lane can name any."""
    return (one.scope, one.thread) == (other.scope, other.thread) and one.turn < other.turn


async def _load(supervisor: "Supervisor", lane_id: str) -> TrackedLane | None:
    try:
        return await finding.load(supervisor, lane_id)
    except OlaneError as error:
        if error.code is not ErrorCode.NOT_FOUND:
            raise
        return None


async def _until_it_ends(supervisor: "Supervisor", lane: TrackedLane) -> str | None:
    while True:
        follower = Follower(supervisor, lane)
        try:
            while await follower.wait():
                pass
        except StoreError:
            raise
        except OlaneError as error:
            return None if error.code is ErrorCode.NOT_FOUND else str(error)
        if lane.state.status.ended:
            if lane.state.open_spawns:  # which another host may not have stopped yet
                await cancel_children(supervisor, lane, wait=True)
            return None
        waits = await current_waits(supervisor, lane)
        stays_for = [each.wait for each in waits if each.wait.kind not in WAITS_THAT_A_TURN_ENDS]
        if stays_for:
            return f"Its call {stays_for[0].call} waits for its {stays_for[0].kind}."
        if not waits:
            return lane.journal.blocked or f"It is {lane.state.status}."
        lane.was_written_past = await _pass(supervisor, waits)
        if not (lane.was_written_past and await claim(supervisor, lane, to_cancel=True)):
            await supervisor.store.changed()


async def _pass(supervisor: "Supervisor", waits: list[OwnedWait]) -> bool:
    """False if someone answered first. So an approval is either refused, or carried out."""
    for lane, wait in sorted(waits, key=lambda each: not each.is_answered):
        first = await supervisor.store.signal(lane.id, Signal(wait.id, PASSED))
        if first.value != PASSED:
            return False
    return True
