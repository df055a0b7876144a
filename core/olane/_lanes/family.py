"""What the engine may ask about lanes other than the one that it runs."""

from typing import Any

from attrs import evolve

from olane._engine.budgets import DOLLARS, TOKENS, SharedBudget
from olane._engine.options import LaneOptions
from olane._engine.recovery import answers_to_open_calls
from olane._engine.sub_lanes import child_id
from olane._journal.state import LaneState
from olane._lanes import finding, threads
from olane._lanes.creating import NewLane, supply
from olane._lanes.following import FOR_EVER, Follower
from olane._lanes.lane import Lane
from olane._lanes.slots import slot_released
from olane._lanes.supervisor import Supervisor
from olane._lanes.tracked import TrackedLane
from olane._nodes.call import Origin
from olane.records import Json, Link, Turn, Usage


class Family:
    """It reads only lanes of that lane's `scope`, since an imported journal can name any."""

    def __init__(self, supervisor: Supervisor, scope: Json) -> None:
        self._supervisor = supervisor
        self._scope = scope
        self._store = supervisor.store

    async def load(self, ref: str, options: LaneOptions | None = None) -> Lane:
        lane = await finding.relative(self._supervisor, ref, self._scope)
        return self._supervisor.handle(lane, (options or {}).get("output"))

    async def state_at(self, link: Link) -> LaneState:
        lane = await finding.linked(self._supervisor, link, self._scope)
        if not link.position:
            return lane.state
        state = lane.journal.state_at(link.position)
        if not state.status.ended:
            for record in answers_to_open_calls(state, "The lane was forked before this call."):
                state.apply(record, state.status_since)
        return state

    async def take_turn(self, state: LaneState) -> Turn | str:
        return await threads.take_turn(self._supervisor, state)

    async def is_stored(self, lane_id: str) -> bool:
        return lane_id in self._supervisor.owned or await self._store.info(lane_id) is not None

    async def why_blocked(self, lane_id: str) -> str | None:
        info = await self._store.info(lane_id)
        return info.blocked if info else None

    async def has_ended(self, lane_id: str) -> bool:
        if lane := self._supervisor.owned.get(lane_id):
            return lane.state.status.ended
        info = await self._store.info(lane_id)
        return bool(info and info.status.ended)

    async def start_child(
        self, parent: Origin, intent: str, node: str, options: LaneOptions
    ) -> None:
        lane_id = str(options["id"])
        if parent.tokens is not None:
            parent = evolve(parent, tokens=await self._share(parent.lane, node, lane_id, TOKENS))
        if parent.nanodollars is not None:
            share = await self._share(parent.lane, node, lane_id, DOLLARS)
            parent = evolve(parent, nanodollars=share)
        await NewLane(self._supervisor, intent, node, options, parent).submit()

    async def follow_child(
        self, parent_id: str, lane_id: str, options: LaneOptions, *, parent_can_wait: bool
    ) -> Lane:
        supervisor = self._supervisor
        child = await finding.relative(supervisor, lane_id, self._scope)
        parent = supervisor.owned.get(parent_id)
        passed_on = parent.objects if parent else {}
        objects: dict[str, Any] = {**passed_on, "on_chunk": None, **options}
        is_same_node = parent and parent.state.start.node == child.state.start.node
        if is_same_node and options.get("middleware"):
            objects["middleware"] = [*passed_on.get("middleware", ()), *objects["middleware"]]
        supply(supervisor, child, objects)
        follower = Follower(supervisor, child, patience_ms=0 if parent_can_wait else FOR_EVER)
        while await slot_released(follower.wait()):
            pass
        handle = supervisor.handle(child, options.get("output"))
        return await handle.wait() if child.state.status.ended else handle

    async def used_by(self, state: LaneState) -> tuple[Usage, int | None, bool]:
        usage = state.usage
        amounts = [None if state.spending.unknown_price else state.spending.nanodollars]
        misses_replies = state.spending.misses_replies or bool(state.awaited_replies)
        for key, node in list(state.open_spawns.items()):
            child = await self._find(child_id(state, key))
            if child:
                its_usage, amount, it_misses_replies = await self.used_by(child.state)
                misses_replies |= it_misses_replies
                usage += its_usage
                amounts.append(amount)
            elif not self._supervisor.has_node(node):  # it may have run on another store
                amounts.append(None)
        return usage, None if None in amounts else sum(filter(None, amounts)), misses_replies

    async def budget_left(self, lane_id: str, budget: SharedBudget) -> int:
        left = []
        lane = await self._find(lane_id)
        while lane and (limit := budget.limit(lane.state.start)):
            left.append(limit - await self._spent(lane, budget))
            parent = await self._find(lane.state.start.parent)
            lane = parent if parent and parent.state.start.depth < lane.state.start.depth else None
        return min(left)

    async def _spent(self, lane: TrackedLane, budget: SharedBudget) -> int:
        state = lane.state
        spent = budget.used(state)
        for lane_id in [child_id(state, key) for key in state.open_spawns]:
            if child := await self._find(lane_id):
                spent += await self._spent(child, budget)
            elif lane.run:
                spent += lane.run.lent.get(budget.option, {}).get(lane_id, 0)
        return spent

    async def _share(self, parent_id: str, node: str, lane_id: str, budget: SharedBudget) -> int:
        """Sub-lanes here draw on all that is left. One in another process gets a share."""
        parent = self._supervisor.owned[parent_id]
        if self._supervisor.has_node(node) or not parent.run:
            return await self.budget_left(parent_id, budget)
        lent = parent.run.lent.setdefault(budget.option, {})
        open_ids = {child_id(parent.state, key) for key in parent.state.open_spawns}
        sharing = max(1, len(open_ids - lent.keys()))
        lent[lane_id] = await self.budget_left(parent_id, budget) // sharing
        return lent[lane_id]

    async def _find(self, lane_id: str | None) -> TrackedLane | None:
        if lane_id is None or lane_id in self._supervisor.owned:
            return self._supervisor.owned.get(lane_id or "")
        info = await self._store.info(lane_id)
        return await self._supervisor.cache.load(info) if info else None
