"""Finding the lanes that can go on and that Temporal may not know of.

An answer is written to the store alone, and a client can die between the store and Temporal.
"""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from olane import Host
from olane.kit import LaneInfo, logger, redacted_message

_WINDOW = 100
_GAP_SECONDS = 0.5
_GRACE_SECONDS = 1
_STUCK_SECONDS = 10
_LONGEST_SECONDS = 60


@dataclass
class _Sighting:
    first: float
    next: float


class Sweep:
    def __init__(self, host: Host, hand_over: Callable[[LaneInfo], Awaitable[bool]]) -> None:
        self._host, self._hand_over = host, hand_over
        self._seen: dict[str, _Sighting] = {}

    async def run(self) -> None:
        while True:
            try:
                await self._once()
            except Exception as error:
                logger.warning("Lanes could not be handed to Temporal: %s", redacted_message(error))
                await asyncio.sleep(_GRACE_SECONDS)
            await asyncio.sleep(_GAP_SECONDS)

    async def _once(self) -> None:
        now = time.monotonic()
        # Lanes that no worker can resume stay at the front, and must not hide those behind them.
        stuck = sum(now - seen.first > _STUCK_SECONDS for seen in self._seen.values())
        ready = await self._host.store.claimable(list(self._host.nodes), _WINDOW + stuck)
        self._seen = {lane: self._seen.get(lane) or _Sighting(now, now) for lane in ready}
        due = [lane for lane, seen in self._seen.items() if seen.next <= now]
        for seen in (self._seen[lane] for lane in due):
            seen.next = now + min(max(now - seen.first, _GRACE_SECONDS), _LONGEST_SECONDS)
        infos = list(filter(None, await asyncio.gather(*map(self._host.store.info, due))))
        await asyncio.gather(*(self._hand_over(info) for info in infos if info.signalled))
        # The rest are most likely queued in Temporal already. Asking about each would swamp it just
        # when it is behind, so they are sampled for as long as that finds ones that it lacks.
        rest = [info for info in infos if not info.signalled and self._seen[info.id].first < now]
        for info in random.sample(rest, len(rest)):
            if not await self._hand_over(info):
                break
