"""What a host does unasked: it obeys other hosts' cancellations, and adopts lanes."""

import asyncio
import time

from olane._lanes.manager import LaneManager
from olane._lanes.owner import Owner
from olane._lanes.runner import CANCEL, CANCELLED
from olane._values.errors import OlaneError, logger, redacted_message


async def watch(manager: LaneManager) -> None:
    owner, store = manager._owner, manager._store
    while True:
        await store.changed()
        try:
            for lane_id in await store.owned_with(CANCEL) if owner.owned else ():
                if (lane := owner.owned.get(lane_id)) and lane._runner:
                    lane._runner.stop(CANCELLED)
            await owner.release_again()
            if owner.adopts and owner.settled and not owner.places.locked():
                await _adopt(manager, owner)
        except Exception as error:
            logger.warning("The store could not be watched: %s", redacted_message(error))
            await asyncio.sleep(1)


async def _adopt(manager: LaneManager, owner: Owner) -> None:
    """Take up lanes that are orphaned, signalled or due."""
    nodes, now = list(owner.nodes()), time.monotonic()
    room = max(1, manager.max_lanes - len(owner.owned))
    ready = await manager._store.claimable(nodes, room + len(owner.refused))
    owner.refused = {each: owner.refused[each] for each in ready if each in owner.refused}
    due = [each for each in ready if owner.refused.get(each, now) <= now]
    await asyncio.gather(*(_adopt_one(manager, owner, each) for each in due[:room]))


async def _adopt_one(manager: LaneManager, owner: Owner, lane_id: str) -> None:
    try:
        lane = await manager.load(lane_id)
        if not await owner.take_over(lane) and owner.must_wait(lane):
            owner.refused[lane_id] = time.monotonic() + 1
    except OlaneError as error:
        if lane_id not in owner.refused:
            logger.warning("%s", error)
        owner.try_later(lane_id)
