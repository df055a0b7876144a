"""Cancelling a lane and its sub-lanes, wherever they run."""

from collections.abc import Awaitable, Sequence
from typing import TYPE_CHECKING

from olane._engine.runner import CANCELLED
from olane._engine.sub_lanes import child_id
from olane._journal.signals import CANCEL
from olane._journal.store import LaneInfo, LaneQuery
from olane._lanes.claiming import claim
from olane._lanes.tracked import TrackedLane
from olane._values.errors import OlaneError, logger
from olane._values.secrets import redacted_message

if TYPE_CHECKING:
    from olane._lanes.supervisor import Supervisor


def cancel(supervisor: "Supervisor", lane: TrackedLane) -> Awaitable[None]:
    """It goes through whether or not it is awaited."""
    if lane.run:
        lane.run.runner.stop(CANCELLED)
    return supervisor.in_background(_cancel(supervisor, lane, wait=True))


def cancel_unawaited(supervisor: "Supervisor", lane: TrackedLane) -> None:
    """For a caller that has gone. The host stores it before it closes."""
    if lane.run:
        lane.run.runner.stop(CANCELLED)
    supervisor.in_background(_cancel_quietly(supervisor, lane))


async def _cancel_quietly(supervisor: "Supervisor", lane: TrackedLane) -> None:
    try:
        await _cancel(supervisor, lane, wait=False)
    except OlaneError as error:
        logger.warning("Lane %s may not be cancelled: %s", lane.id, redacted_message(error))


async def _cancel(supervisor: "Supervisor", lane: TrackedLane, *, wait: bool) -> None:
    """With `wait`, it returns only when no host can start anything more for the lane."""
    await _stop_here(lane)
    if not lane.state.status.ended:
        await supervisor.store.signal(lane.id, CANCEL)
    while not lane.state.status.ended:
        if await claim(supervisor, lane, to_cancel=True):
            await _stop_here(lane)
            if lane.setback and not lane.state.status.ended:  # or it is from an earlier run
                raise lane.setback
        elif wait:
            await supervisor.store.changed()
            await supervisor.cache.refresh(lane)
        else:
            return
    if wait:
        await cancel_children(supervisor, lane, wait=True)


async def _stop_here(lane: TrackedLane) -> None:
    if run := lane.run:
        run.runner.stop(CANCELLED)
        await run.done.wait()


async def cancel_children(
    supervisor: "Supervisor", lane: TrackedLane, *, wait: bool = False
) -> None:
    state = lane.state
    children = await supervisor.store.lanes(LaneQuery(parent=lane.id, scope=state.start.scope))
    for info in children:
        # One that was cancelled a moment ago may have sub-lanes of its own that still run.
        if not info.status.ended or (wait and info.id not in state.children):
            child = supervisor.owned.get(info.id) or await supervisor.cache.load(info)
            if child.state.start.depth > state.start.depth:  # an import can name any parent
                await _cancel(supervisor, child, wait=wait)
    await _cancel_on_other_stores(supervisor, lane, children, wait)


async def _cancel_on_other_stores(
    supervisor: "Supervisor", lane: TrackedLane, stored: Sequence[LaneInfo], wait: bool
) -> None:
    stored_ids = {info.id for info in stored}
    for key, node in list(lane.state.open_spawns.items()):
        lane_id = child_id(lane.state, key)
        is_here = not node or lane_id in stored_ids or supervisor.has_node(node)
        if supervisor.remote and not is_here:
            try:
                await supervisor.remote.cancel(node, lane_id, wait=wait)
            except OlaneError as error:
                logger.warning("The sub-lane %s may go on: %s", lane_id, redacted_message(error))
