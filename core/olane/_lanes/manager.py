"""`host.lanes`: making lanes and finding them."""

import asyncio
from collections.abc import Awaitable, Collection, Mapping, Sequence
from datetime import date
from typing import TYPE_CHECKING, Any, Unpack

from attrs import evolve

from olane._engine import resuming
from olane._engine.equipment import MissingError, is_its_model, node_defaults, output_type
from olane._engine.options import (
    OBJECT_OPTIONS,
    LaneOptions,
    Output,
    RequestOptions,
    check_options,
    scope_text,
)
from olane._engine.request import workflow_intent
from olane._engine.rules import model_named, objects_to_keep
from olane._journal.journal import Journal
from olane._journal.store import CostQuery, LaneInfo, LaneQuery, Store
from olane._lanes import claiming, finding
from olane._lanes.attending import attend
from olane._lanes.costs import Costs, added_up, day_numbers
from olane._lanes.creating import NewLane, supply
from olane._lanes.family import Family
from olane._lanes.finding import ANY_SCOPE
from olane._lanes.lane import Lane
from olane._lanes.messages import messages_up_to
from olane._lanes.supervisor import Supervisor
from olane._lanes.tracked import TrackedLane
from olane._lanes.turns import standing_turn
from olane._nodes.call import Origin
from olane._nodes.node import Node
from olane._nodes.router import Router
from olane._schema.json import escape_surrogates
from olane._values.address import Address
from olane._values.chat import ChatMessage
from olane._values.errors import ErrorCode, OlaneError, OwnershipError, invalid_parameters
from olane.records import LaneStatus

if TYPE_CHECKING:
    from olane._values.type_variables import OutputForm

_MANY_ROWS = 5000  # adding up more would hold up the event loop


class LaneManager:
    """A `ref` is a lane's id or CID. Given a `scope`, a lane of any other scope is not found."""

    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._store = supervisor.store

    @property
    def max_lanes(self) -> int:
        return self._supervisor.max_lanes

    @property
    def lanes(self) -> Sequence[Lane]:
        return [*self.stale_lanes, *self.active_lanes]

    @property
    def active_lanes(self) -> Sequence[Lane]:
        """The lanes that this host owns."""
        owned = self._supervisor.owned.values()
        return [self._supervisor.handle(lane) for lane in owned if not lane.state.status.ended]

    @property
    def stale_lanes(self) -> Sequence[Lane]:
        """The last 100 lanes that ended or were suspended here. The store has them all."""
        supervisor = self._supervisor
        recent = dict.fromkeys([*supervisor.cache.recent, *supervisor.owned.values()])
        return [
            supervisor.handle(lane) for lane in recent if lane.state.status.ended or not lane.run
        ]

    def get_lane(self, lane_id: str) -> Lane | None:
        return next((lane for lane in self.lanes if lane.id == lane_id), None)

    def clean_lanes(self) -> None:
        self._supervisor.cache.recent.clear()

    def cancel_lane(self, lane: Lane) -> Awaitable[None]:
        return lane.cancel()

    async def teardown(self) -> None:
        """Cancel every lane that this host owns."""
        self._supervisor.services.router.check_not_inherited()
        await asyncio.gather(*(lane.cancel() for lane in self.active_lanes))
        self.clean_lanes()

    async def run(
        self, intent: str, node: Node | str, **options: Unpack[LaneOptions[Output]]
    ) -> Lane[Output]:
        """Run a lane until it ends or waits. Raises `LaneFailedError` if it fails."""
        return await NewLane(self._supervisor, intent, node, options).run()

    async def run_workflow(
        self,
        node: Node | str,
        name: str,
        params: Mapping[str, Any] | None = None,
        **options: Unpack[RequestOptions[Output]],
    ) -> Lane[Output]:
        """As `run`, for a lane in which one of the node's workflows decides."""
        if not (isinstance(name, str) and name):
            raise invalid_parameters(f"Name the workflow as text, got {name!r:.80}.")
        asked = {**options, "workflow": name, "params": params}
        return await NewLane(self._supervisor, workflow_intent(name, params), node, asked).run()

    async def submit(
        self,
        intent: str,
        node: Node | str,
        origin: Origin | None = None,
        **options: Unpack[LaneOptions[Output]],
    ) -> Lane[Output]:
        """Start a lane, and return as soon as its start is synced. It outlives its caller.

        A transport passes the `origin` of a parent that is in another process.
        """
        return await NewLane(self._supervisor, intent, node, options, origin).submit()

    async def enqueue(
        self, intent: str, node: Node | str, **options: Unpack[LaneOptions[Output]]
    ) -> Lane[Output]:
        """Store a lane with no owner, for any host that has its node to run.

        With `Host(adopt=False)`, waiting for it here does not run it here.
        """
        return await NewLane(self._supervisor, intent, node, options).store("queued")

    async def create_lane(
        self,
        intent: str,
        current_node: Node | str,
        *,
        nonce: str | None = None,
        **options: Unpack[LaneOptions[Output]],
    ) -> Lane[Output]:
        """A stored, pending lane. It starts when it is executed, waited for or iterated.

        With the `id` and the `nonce` of a recorded lane, it has that one's idempotency keys.
        """
        return await NewLane(self._supervisor, intent, current_node, options).store("held", nonce)

    async def take_over(self, ref: str, **options: Unpack[LaneOptions[Output]]) -> Lane[Output]:
        """Start a stored lane here, and return at once. Raises if another host is running it.

        Its rules are in its journal. `options` supply again the objects that cannot be stored,
        such as `capabilities`, `output` and `on_chunk`. Another `model` is a recorded change.
        """
        check_options(options)
        fixed = options.keys() - OBJECT_OPTIONS - {"scope"}
        if fixed or isinstance(options.get("instructions"), str):
            name = min(fixed, default="instructions")
            raise TypeError(
                f"A lane keeps the {name} that it started with; resume cannot change it."
            )
        supervisor = self._supervisor
        supervisor.check_open()
        lane = await finding.load(supervisor, ref, options.get("scope", ANY_SCOPE))
        handle = supervisor.handle(lane, options.get("output"))
        defaults = node_defaults(lane.state.start.node, supervisor.services)
        objects = objects_to_keep(options, defaults, supervisor.services)
        model = None
        if options.get("model") and lane.state.model and not lane.state.status.ended:
            model = model_named(options["model"], defaults, supervisor.services)
            if lane.state.start.cost_budget:
                supervisor.services.prices.check_known(model)
            objects["model"] = model
        if not await claiming.claim(
            supervisor, lane, any_program=True, objects=objects, model=model
        ):
            if claiming.is_quarantined(supervisor, lane):
                message = (
                    f"Lane {lane.id} keeps losing its host, and must wait for another that does."
                )
                raise OwnershipError(message)
            raise OwnershipError(f"Lane {lane.id} is being run by another host.")
        if model and not is_its_model(lane.state, model):
            message = f"Lane {lane.id} is {lane.state.status}, so its model cannot be changed now."
            raise OlaneError(message, ErrorCode.INVALID_STATE)
        if options.get("on_chunk"):
            handle.on_chunk = options["on_chunk"]
        return handle

    async def resume(self, ref: str, **options: Unpack[LaneOptions[Output]]) -> Lane[Output]:
        """As `take_over`, and then as `run`."""
        lane = await self.take_over(ref, **options)
        await attend(self._supervisor, lane)
        if lane.blocked and lane.status is LaneStatus.WAITING:
            raise MissingError(f"Lane {lane.id} cannot go on. {lane.blocked}")
        return lane

    async def load(
        self, ref: str, *, scope: Any = ANY_SCOPE, output: "OutputForm[Output]" = None
    ) -> Lane[Output]:
        """A stored lane, with every record checked against its CID. `output` types its result."""
        self._supervisor.services.router.check_not_inherited()
        supervisor = self._supervisor
        lane = await finding.load(supervisor, ref, scope)
        await lane.until_its_stop_is_stored()
        if output is not None and output_type(lane.state, {"output": output}, supervisor.services):
            supply(supervisor, lane, {"output": output})
        return supervisor.handle(lane, output)

    async def replay(self, ref: str, *, scope: Any = ANY_SCOPE) -> Lane:
        """As `load`, but read afresh, with its files. No model or tool is called."""
        journal = await Journal.read(self._store, await self.info(ref, scope=scope))
        for file in dict.fromkeys(journal.state.files):
            await journal.read_file(file)
        return self._supervisor.handle(TrackedLane(journal, {}))

    async def latest(
        self, thread: str, *, scope: Any = None, node: str | None = None
    ) -> Lane | None:
        """The last turn of a thread, which may not have ended. None if it has had none.

        Name the `node` if that is in another process, which may have another store.
        """
        if there := self._lanes_at(node):
            return await there.latest(thread, scope=scope)
        lane = await self._latest(thread, scope)
        return self._supervisor.handle(lane) if lane else None

    async def messages(
        self, thread: str, *, scope: Any = None, turns: int | None = None, node: str | None = None
    ) -> Sequence[ChatMessage]:
        """A thread's conversation as JSON data, oldest first. `turns` keeps only the last few.

        `node` is as for `latest`.
        """
        if there := self._lanes_at(node):
            return await there.messages(thread, scope=scope, turns=turns)
        if turns is not None and (type(turns) is not int or turns < 0):
            raise invalid_parameters(f"turns must be a whole number or None, got {turns!r:.80}.")
        lane = await self._latest(thread, scope)
        return await messages_up_to(self._supervisor, lane, turns) if lane else []

    def _lanes_at(self, node: str | None) -> "LaneManager | None":
        """None for a node of this host."""
        remote = self._supervisor.remote
        if node is None or remote is None or self._supervisor.services.router.registry.serves(node):
            return None
        return self.for_store(remote.store_of(str(Address(node))))

    async def _latest(self, thread: str, scope: Any) -> TrackedLane | None:
        self._supervisor.services.router.check_not_inherited()
        check_options({"thread": thread or ""})
        return await standing_turn(self._supervisor, scope_text(scope), thread)

    async def info(self, ref: str, *, scope: Any = ANY_SCOPE) -> LaneInfo:
        """A lane's line in the index, without reading its journal."""
        self._supervisor.services.router.check_not_inherited()
        return await finding.info(self._store, ref, scope)

    async def costs(
        self,
        *,
        since: date | None = None,
        until: date | None = None,
        scope: Any = ANY_SCOPE,
        node: str | None = None,
    ) -> Costs:
        """What the stored lanes spent on these days (in UTC, both included). No journal is read."""
        self._supervisor.services.router.check_not_inherited()
        first_day, last_day = day_numbers(since, until)
        query = CostQuery(
            first_day=first_day,
            last_day=last_day,
            scope=None if scope is ANY_SCOPE else scope_text(scope),
            node=node and str(Address(node)),
        )
        rows = await self._store.costs(query)
        if len(rows) < _MANY_ROWS:
            return added_up(rows)
        return await asyncio.to_thread(added_up, rows)

    async def list(
        self,
        *,
        scope: Any = ANY_SCOPE,
        status: str | None = None,
        node: str | None = None,
        thread: str | None = None,
        prefix: str | None = None,
        before: str | None = None,
        limit: int | None = 100,
    ) -> Sequence[LaneInfo]:
        """Stored lanes, newest first. For the next page, pass the last one's id as `before`."""
        self._supervisor.services.router.check_not_inherited()
        if limit is not None and (type(limit) is not int or not 0 <= limit < 2**63):
            raise OlaneError(
                f"limit must be a whole number or None, got {limit!r:.80}.",
                ErrorCode.INVALID_PARAMETERS,
            )
        if status is not None and status not in tuple(LaneStatus):
            raise OlaneError(
                f"{status!r:.80} is not one of: {', '.join(LaneStatus)}.",
                ErrorCode.INVALID_PARAMETERS,
            )
        check_options({"thread": thread})
        query = LaneQuery(
            thread=thread,
            scope=None if scope is ANY_SCOPE else scope_text(scope),
            status=None if status is None else LaneStatus(status),
            node=node and str(Address(node)),
            prefix=prefix and escape_surrogates(prefix),
            before=before and escape_surrogates(before),
            limit=limit,
        )
        return await self._store.lanes(query)

    async def erase(self, lane_ids: Collection[str], *, purge: bool = True) -> None:
        """Remove exactly these lanes, or none if a lane that stays needs one.

        Given a mapping of ids to CIDs, it also refuses a lane that has changed since. To erase
        in several steps, pass `purge=False`, and call `host.store.purge()` after the last.
        `olane.plugins.retention` knows which belong together.
        """
        self._supervisor.services.router.check_not_inherited()
        await self._store.delete(lane_ids)
        self._supervisor.cache.forget(set(lane_ids))
        if purge:
            await self._store.purge()

    def program_of(self, node: str) -> str:
        """The program that a new lane of this node would belong to. Empty on a named store."""
        services = self._supervisor.services
        found = services.router.registry.nodes.get(node)
        return resuming.programs_of(found, services)[0] if found else ""

    def is_own(self, node: str, program: str) -> bool:
        """Whether this host has the node, and takes up that program's work for it."""
        services = self._supervisor.services
        found = services.router.registry.nodes.get(node)
        return found is not None and resuming.is_own_program(program, found, services)

    def for_store(self, store: Store) -> "LaneManager":
        """A view of the lanes in another host's store. It can follow and answer them."""
        self._supervisor.services.router.check_not_inherited()
        here = self._supervisor
        router = Router(here.services.router.limits)
        router.opened_by = here.services.router.opened_by  # so that a forked child is refused
        router.transport = here.services.router.transport
        services = evolve(here.services, store=store, router=router)
        return LaneManager(Supervisor(services, Family, remote=here.remote, is_view=True))
