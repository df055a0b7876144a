"""Serving a caller who stays with a lane. If that caller is cancelled, so is the lane."""

import asyncio
from typing import TYPE_CHECKING

from olane._lanes import cancelling
from olane._lanes.errors import failure_of
from olane._lanes.tracked import TrackedLane
from olane.records import LaneStatus

if TYPE_CHECKING:
    from olane._lanes.lane import Lane
    from olane._lanes.supervisor import Supervisor


async def attend(supervisor: "Supervisor", lane: "Lane") -> None:
    """Return when the lane has ended or waits. Raises if it failed."""
    try:
        await lane.wait()
    except asyncio.CancelledError:
        abandon(supervisor, lane)
        raise
    if lane.status is LaneStatus.FAILED:
        tracked = _tracked(supervisor, lane)
        raise failure_of(lane) from (tracked.cause if tracked else None)


def abandon(supervisor: "Supervisor", lane: "Lane") -> None:
    """A lane goes on if another host runs it for another caller, or if this one is releasing it."""
    tracked = _tracked(supervisor, lane)
    if tracked is None or supervisor.is_view:  # a remote node runs it for this caller
        lane.cancel()
        return
    is_being_released = supervisor.closed or not supervisor.has_node(lane.state.start.node)
    if (tracked.run or tracked.may_be_in_trouble) and not is_being_released:
        cancelling.cancel_unawaited(supervisor, tracked)


def _tracked(supervisor: "Supervisor", lane: "Lane") -> TrackedLane | None:
    tracked = supervisor.cache.get(lane.id)
    return tracked if tracked and tracked.state is lane.state else None
