"""What a host does unasked: it obeys other hosts' cancellations, and adopts lanes."""

import asyncio
import logging
from contextlib import suppress

from olane._engine.equipment import MissingError
from olane._engine.resuming import OtherProgramError
from olane._engine.runner import CANCELLED
from olane._journal.signals import CANCEL
from olane._journal.store import LaneInfo, Store
from olane._lanes.claiming import claim, is_quarantined
from olane._lanes.supervisor import Supervisor
from olane._lanes.tracked import stage_of
from olane._nodes.node import Node
from olane._values.errors import DamageError, OlaneError, logger
from olane._values.secrets import redacted_message

_RETRY_SECONDS = 30
_STORE_SECONDS = 5
_BLOCKED_SECONDS = 0.25  # between looks for blocked lanes
_NODE_SECONDS = 2  # between looks for the remote nodes that they lack


class Adopter:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._store = supervisor.store
        self._nodes_started = 0
        self._must_try_everything = False
        self._last_blocked = 0  # the number of the last blocked lane that it has looked at
        self._blocked_due = 0.0
        self._missing_nodes: dict[str, Node | None] = {}  # each as it was when a lane lacked it

    async def watch(self) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(self._watch_the_store())
            if self._supervisor.remote:
                group.create_task(self._watch_for_missing_nodes())

    async def _watch_the_store(self) -> None:
        supervisor = self._supervisor
        while True:
            await self._store.changed()
            try:
                await self._obey_cancellations()
                await supervisor.save_all_unsaved()
                await supervisor.cache.drop_stale_objects()
                if supervisor.adopts and supervisor.settled and not supervisor.slots.locked():
                    await self._adopt()
            except Exception as error:
                logger.warning("The store could not be watched: %s", redacted_message(error))
                await asyncio.sleep(1)

    async def _obey_cancellations(self) -> None:
        owned = self._supervisor.owned
        for lane_id in await self._store.owned_with(CANCEL.id) if owned else ():
            if (lane := owned.get(lane_id)) and lane.run:
                lane.run.runner.stop(CANCELLED)

    async def _adopt(self) -> None:
        """Resume the lanes that are orphaned, answered or due."""
        supervisor = self._supervisor
        if self._must_try_everything or self._nodes_started != supervisor.nodes_started:
            self._try_everything_again()
        now = supervisor.loop.time()
        room = max(1, supervisor.max_lanes - len(supervisor.owned))
        known = dict(supervisor.retry_at)
        ready = await self._store.claimable(list(supervisor.nodes()), room + len(known))
        due = [each for each in ready if supervisor.retry_at.get(each, now) <= now][:room]
        unlisted = sorted(each for each in known.keys() - set(ready) if known[each] <= now)
        # No poll lists one that another host has blocked meanwhile.
        infos = [await self._store.info(lane_id) for lane_id in unlisted]
        due += [info.id for info in infos if info and info.blocked]
        for lane_id in unlisted:
            supervisor.retry_at.pop(lane_id, None)
        await asyncio.gather(*map(self._adopt_one, due))
        if now >= self._blocked_due:
            await self._try_blocked_lanes(room)

    def _try_everything_again(self) -> None:
        """A node has come, and may be what a lane lacked."""
        self._must_try_everything = False
        self._nodes_started = self._supervisor.nodes_started
        self._supervisor.retry_at.clear()
        self._supervisor.passed_over.clear()
        self._missing_nodes.clear()
        self._last_blocked = 0
        self._blocked_due = 0

    async def _try_blocked_lanes(self, room: int) -> None:
        """Each once: another host could not go on with it, and this one may."""
        supervisor = self._supervisor
        found = await self._store.blocked_since(self._last_blocked, room)
        untried = [
            info
            for _, info in found
            if supervisor.has_node(info.node) and stage_of(info) not in supervisor.passed_over
        ]
        await asyncio.gather(*(self._adopt_one(info.id) for info in untried))
        if found:
            self._last_blocked = found[-1][0]
        if len(found) < room:
            self._blocked_due = supervisor.loop.time() + _BLOCKED_SECONDS

    async def _watch_for_missing_nodes(self) -> None:
        router = self._supervisor.services.router
        while True:
            await asyncio.sleep(_NODE_SECONDS)
            for address, known in list(self._missing_nodes.items()):
                with suppress(OlaneError):
                    await router.locate(address)
                    self._must_try_everything |= router.registry.find(address)[0] is not known

    async def _adopt_one(self, lane_id: str) -> None:
        supervisor = self._supervisor
        try:
            info = await self._store.info(lane_id)
            if info is None or supervisor.closed:
                return
            lane = await supervisor.cache.load(info)
            is_claimed = await claim(supervisor, lane)
            # A host that has a blocked lane just now may die before it says what it lacks.
            if not is_claimed and (info.blocked or is_quarantined(supervisor, lane)):
                self._rest(lane_id, 1)
        except MissingError as error:
            assert info
            self._pass_over(info, error)
        except OlaneError as error:
            if lane_id not in supervisor.retry_at:
                logger.warning("Lane %s was not resumed: %s", lane_id, redacted_message(error))
            self._rest(
                lane_id, _RETRY_SECONDS if isinstance(error, DamageError) else _STORE_SECONDS
            )

    def _pass_over(self, info: LaneInfo, error: MissingError) -> None:
        supervisor = self._supervisor
        if stage_of(info) not in supervisor.passed_over:
            supervisor.passed_over.add(stage_of(info))
            level = logging.INFO if isinstance(error, OtherProgramError) else logging.WARNING
            logger.log(level, "%s", error)
        if error.address and supervisor.remote:
            known = supervisor.services.router.registry.get(error.address)
            self._missing_nodes.setdefault(error.address, known)
        if type(self._store).blocked_since is Store.blocked_since:  # so it stays claimable
            self._rest(info.id, _RETRY_SECONDS)

    def _rest(self, lane_id: str, seconds: float) -> None:
        self._supervisor.retry_at[lane_id] = self._supervisor.loop.time() + seconds
