"""Making a lane, here or on a remote node. A start that is repeated finds the first one's lane."""

import asyncio
import contextvars
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from attrs import evolve
from msgspec.structs import replace

from olane._engine.equipment import node_defaults
from olane._engine.options import OBJECT_OPTIONS, check_options
from olane._engine.reach import Reach
from olane._engine.resuming import options_given
from olane._engine.rules import Plan, objects_to_keep, plan_lane
from olane._engine.sub_lanes import bounds_of
from olane._journal.journal import Journal, previous_ref
from olane._lanes import finding, forks, turns
from olane._lanes.attending import abandon, attend
from olane._lanes.finding import ANY_SCOPE
from olane._lanes.listeners import set_on_chunk
from olane._lanes.slots import slot_released
from olane._lanes.tracked import TrackedLane
from olane._nodes.call import Origin
from olane._nodes.node import Node
from olane._nodes.registry import no_node
from olane._schema.json import canonical, load_payload
from olane._values.address import Address
from olane._values.errors import (
    ErrorCode,
    OlaneError,
    OwnershipError,
    StoreError,
    invalid_parameters,
)
from olane._values.shielding import shielded
from olane.records import Start

if TYPE_CHECKING:
    from olane._lanes.lane import Lane
    from olane._lanes.supervisor import Supervisor

_State = Literal["owned", "held", "queued"]


class NewLane:
    """One request for a lane. `origin` is that of a parent which spawns it."""

    def __init__(
        self,
        supervisor: "Supervisor",
        intent: str,
        node: Node | str,
        options: Mapping[str, Any],
        origin: Origin | None = None,
    ) -> None:
        supervisor.services.router.check_not_inherited()
        check_options(options)
        self._supervisor = supervisor
        self._intent = intent
        self._address = str(node.address if isinstance(node, Node) else Address(node))
        self._options: Any = dict(options)
        self._origin = origin
        self._parent_is_here = origin is not None and origin.lane in supervisor.owned
        self._syncs_start = True
        self._is_a_fork = self._options.get("fork") is not None
        self._follows: TrackedLane | None = None
        if self._is_a_fork:
            forks.check_request(self._options)
        is_local = isinstance(node, Node) or supervisor.services.router.registry.serves(node)
        self.remote = None if is_local else supervisor.remote

    async def run(self) -> "Lane":
        """Run it until it ends or waits. If the caller is cancelled, so is the lane."""
        supervisor = self._supervisor
        if self._options.get("id") or self.remote:
            lane = await self.submit(partial(abandon, supervisor))
        elif any(map(self._options.get, ("previous", "replaces", "parent_lane_id", "thread"))):
            # Stored before it runs, so that the lane which it needs cannot be deleted under it.
            self._syncs_start = False
            lane = await self.submit(partial(abandon, supervisor))
        else:
            lane = self._register_unstored(await self._plan())
        await attend(supervisor, lane)
        return lane

    def _register_unstored(self, plan: Plan) -> "Lane":
        """Nobody else knows its id, so its start can be stored with the records that follow."""
        tracked = self._track(plan)
        self._supervisor.register(tracked, plan.equipment, resumed=False)
        return self._supervisor.handle(tracked)

    async def submit(self, if_abandoned: "Callable[[Lane], object] | None" = None) -> "Lane":
        """Start it, and return as soon as its start is synced."""
        supervisor = self._supervisor
        if self.remote and (self._origin or self._options.get("parent_lane_id")):
            return await slot_released(self._submit_remotely())
        making = supervisor.in_background(
            self._submit_remotely() if self.remote else self._submit()
        )

        def go_on_alone(made: asyncio.Task["Lane"]) -> None:
            if not (made.cancelled() or made.exception()):
                (if_abandoned or self._start)(made.result())

        try:
            lane = await shielded(making)
        except asyncio.CancelledError:
            making.add_done_callback(go_on_alone)
            if not self.remote:
                await asyncio.wait([making])  # or the host could close first, and leave it to run
            raise
        self._start(lane)  # only now, so that the caller can read every delta
        return lane

    def _start(self, lane: "Lane") -> None:
        if owned := self._supervisor.owned.get(lane.id):
            self._supervisor.start(owned)

    async def _submit(self) -> "Lane":
        return await self._store("owned", None)

    async def store(self, state: Literal["held", "queued"], nonce: str | None = None) -> "Lane":
        """Store it without starting it: for its holder to start, or for any host."""
        return await self._supervisor.to_the_end(self._store(state, nonce))

    async def _store(self, state: _State, nonce: str | None) -> "Lane":
        plan = await self._plan()
        if nonce is not None:
            plan = evolve(plan, start=replace(plan.start, nonce=nonce))
        lane: TrackedLane | None
        if thread := await self._thread_of(plan.start):
            lane = await self._store_as_a_turn(plan, thread, state)
        else:
            lane = await self._store_or_find(plan, state)
        assert lane
        lane.is_enqueued = state == "queued" and not lane.run
        return self._supervisor.handle(lane, self._options.get("output"))

    async def _thread_of(self, start: Start) -> str | None:
        """A follow-up of the latest turn of a thread is its next turn."""
        thread: str | None = self._options.get("thread")
        if start.workflow or start.parent:
            if thread:
                kind = "workflow" if start.workflow else "sub-lane"
                raise invalid_parameters(f"A {kind} cannot be a turn of a thread.")
            return None
        if thread or self._is_a_fork or not self._follows:
            return thread
        return await turns.thread_that_ends_with(self._supervisor, self._follows)

    async def _store_as_a_turn(self, plan: Plan, thread: str, state: _State) -> TrackedLane:
        supervisor = self._supervisor
        # So that the turns of one host are numbered in the order in which they came.
        async with supervisor.cache.lock(f"{plan.start.scope} {thread}"):
            while True:
                if "id" in self._options and await supervisor.store.info(plan.start.id):
                    return await self._earlier_start(replace(plan.start, thread=thread))
                turn = await turns.as_the_next_turn(supervisor, plan, thread)
                if lane := await self._store_or_find(turn, state):
                    return lane

    async def _store_or_find(self, plan: Plan, state: _State) -> TrackedLane | None:
        """None if another host has just taken its turn."""
        supervisor = self._supervisor
        start = plan.start
        needs = await self._lanes_needed_by(start)
        async with supervisor.cache.lock(start.id):
            lane = self._track(plan)
            lane.journal.held = state == "held"
            lane.journal.needs = needs
            if not await self._create(lane, release=state == "queued"):
                if start.thread and not await supervisor.store.info(start.id):
                    return None
                return await self._earlier_start(start)
            if state == "queued":
                lane.context = None
                supervisor.cache.add(lane)
                supervisor.cache.keep_objects(lane)
            else:
                supervisor.register(lane, plan.equipment, resumed=False)
            return lane

    async def _create(self, lane: TrackedLane, *, release: bool) -> bool:
        """Store its start. False if its id is taken."""
        supervisor = self._supervisor
        namesake = supervisor.owned.get(lane.id)
        if namesake and (run := namesake.run):
            if await supervisor.store.info(lane.id):
                return False
            # This host lost it at a database's restart, and it has been deleted since. The store
            # would take its writes for those of the new lane.
            run.runner.release(now=True)
            await run.done.wait()
        try:
            await lane.journal.commit(sync=self._syncs_start, release=release)
        except OwnershipError:
            return False
        except StoreError as error:
            if error.code is ErrorCode.NOT_FOUND:  # which no second try would mend
                message = f"{error} It was deleted, so no lane can continue or join it."
                raise OlaneError(message, ErrorCode.NOT_FOUND) from None
            await supervisor.disown(lane.id)  # it may be stored, with only the answer lost
            raise
        return True

    async def _lanes_needed_by(self, start: Start) -> list[str]:
        """A parent in another process may be in another store too."""
        needs = list({ref: None for ref in (previous_ref(start), start.after) if ref})
        if start.parent is None:
            return needs
        parent = self._supervisor.owned.get(start.parent)
        if parent and not parent.journal.saved:
            await parent.journal.commit()
        if self._origin and not self._parent_is_here:
            stored = await self._supervisor.store.info(start.parent)
            if stored is None or stored.scope != start.scope:
                return needs
        return [*needs, start.parent]

    def _track(self, plan: Plan) -> TrackedLane:
        journal = Journal(plan.start.id, self._supervisor.store)
        if plan.files:
            journal.attach(plan.files)
        journal.append(plan.start)
        for record in plan.records:
            journal.append(record)
        lane = TrackedLane(journal, plan.objects)
        lane.context = contextvars.copy_context()
        return lane

    async def _earlier_start(self, start: Start) -> TrackedLane:
        lane = await finding.load(self._supervisor, start.id)
        if self._request(lane.state.start) != self._request(start):
            raise OlaneError(
                f"The id {start.id!r} is taken, with another node, intent, context or scope, "
                "or with other params, files or thread.",
                ErrorCode.INVALID_STATE,
            )
        supply(self._supervisor, lane, self._options)
        return lane

    def _request(self, start: Start) -> list[object]:
        """What must be the same in a repeat. A turn's place in its thread is no part of that."""
        asked: list[object] = [start.node, start.intent, start.context, start.scope, start.parent]
        asked += [start.workflow, canonical(load_payload(start.params)), start.fork_of]
        asked.append([file.data for file in start.files])
        if self._is_a_fork:
            asked.append(start.fork_step)
        elif self._follows or not self._options.get("thread"):
            asked.append(start.previous)
        return [*asked, start.thread] if self._options.get("thread") else asked

    async def _plan(self) -> Plan:
        supervisor = self._supervisor
        services = supervisor.services
        options = self._options
        self._check_node()
        parent = await self._parent()
        origin = self._origin
        if parent and not origin:
            origin = bounds_of(parent.state, parent.running_ms, services)
        if origin and not parent and supervisor.remote:
            # To tell which of a remote parent's nodes are shared services.
            await Reach(origin.reach, origin.node, services.router).refresh()
        previous = self._follows = await self._previous(origin)
        if previous and self._is_a_fork:
            options = options | forks.request_of(previous.state.start)
        receiver = options.get("stream_to") or node_defaults(self._address, services).get(
            "stream_to"
        )
        if receiver:
            await services.router.locate(receiver)
            services.router.registry.find(receiver)
        self._check_node()
        plan = plan_lane(
            previous.state.start.intent if previous and self._is_a_fork else self._intent,
            services.router.registry.nodes[self._address],
            options,
            services,
            previous=previous.as_relative() if previous else None,
            origin=origin,
            parent=parent.as_relative() if parent else None,
        )
        if previous and self._is_a_fork:
            step = None if options["fork"] is True else options["fork"]
            return await forks.as_a_fork(supervisor, plan, previous, step)
        if replaced := options.get("replaces"):
            return await forks.in_place_of(supervisor, plan, replaced)
        return plan

    def _check_node(self) -> None:
        self._supervisor.check_open()
        if not self._supervisor.has_node(self._address):
            raise no_node(self._address, self._supervisor.services.router.registry.nodes)

    async def _parent(self) -> TrackedLane | None:
        """The parent, if this host runs it or the caller named it."""
        if self._origin:
            parent = self._supervisor.owned.get(self._origin.lane)
        elif parent_id := self._options.pop("parent_lane_id", None):
            scope = self._options.get("scope", ANY_SCOPE)
            parent = await finding.load(self._supervisor, parent_id, scope)
        else:
            return None
        if parent and parent.state.status.ended:
            raise OlaneError(f"Lane {parent.id} is {parent.state.status}.", ErrorCode.INVALID_STATE)
        if parent and parent.run:
            parent.run.may_have_children = True
        return parent

    async def _previous(self, origin: Origin | None) -> TrackedLane | None:
        given = self._options.get("previous")
        if not given:
            return None
        scope = load_payload(origin.scope) if origin else self._options.get("scope", ANY_SCOPE)
        previous = await finding.load(self._supervisor, getattr(given, "id", given), scope)
        await previous.until_its_stop_is_stored()  # before a lane links to it
        if not (previous.state.status.ended or self._is_a_fork):
            raise OlaneError(
                f"Lane {previous.id} is {previous.state.status}. "
                "Only a lane that ended can be followed.",
                ErrorCode.INVALID_STATE,
            )
        return previous

    async def _submit_remotely(self) -> "Lane":
        assert self.remote
        options = self._options
        origin = self._origin
        if not origin and (parent := await self._parent()):
            origin = bounds_of(parent.state, parent.running_ms, self._supervisor.services)
        previous_output = getattr(options.get("previous"), "output", None)
        if previous_output is not None and options["previous"].state.start.node == self._address:
            options.setdefault("output", previous_output)
        on_chunk = options.pop("on_chunk", None)
        lane = await self.remote.submit(self._intent, self._address, options, origin)
        if on_chunk:
            lane.on_chunk = on_chunk
        return lane


def supply(supervisor: "Supervisor", lane: TrackedLane, options: Mapping[str, Any]) -> None:
    """Objects that the lane may lack here. It takes only those that it recognises."""
    services = supervisor.services
    recorded = {"model", "use_stream", *options_given(lane.state)}
    given = {name: options[name] for name in OBJECT_OPTIONS & recorded if name in options}
    defaults = node_defaults(lane.state.start.node, services)
    for name, value in objects_to_keep(given, defaults, services).items():
        lane.objects.setdefault(name, value)
    if options.get("on_chunk") and not lane.state.status.ended:
        set_on_chunk(supervisor, lane, options["on_chunk"])
    if not lane.run:
        supervisor.cache.keep_objects(lane)
