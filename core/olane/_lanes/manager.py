"""`host.lanes`: making lanes and finding them."""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any, Unpack

from attrs import evolve

from olane._journal.journal import Journal
from olane._journal.store import LaneInfo, LaneQuery, Store
from olane._lanes import inheritance
from olane._lanes.lane import Lane
from olane._lanes.options import LaneOptions, Output, check_options, first_record, scope_text
from olane._lanes.owner import Owner
from olane._lanes.places import lending_place
from olane._lanes.services import Services
from olane._nodes.call import Origin
from olane._nodes.node import Node
from olane._nodes.registry import no_node
from olane._nodes.router import Router
from olane._nodes.transport import Transport
from olane._schema.json import escape_surrogates
from olane._values.address import Address
from olane._values.errors import ErrorCode, OlaneError, OwnershipError
from olane._values.status import LaneStatus
from olane.records import Start

if TYPE_CHECKING:
    from olane._lanes.options import OutputForm

ANY_SCOPE: Any = object()


class LaneManager:
    """A `ref` is a lane's id or CID. Given a `scope`, a lane of any other scope is not found."""

    def __init__(self, services: Services, max_lanes: int) -> None:
        self._max_lanes = max_lanes
        self._services = services
        self._store = services.store
        self._owner = Owner(self)

    @property
    def max_lanes(self) -> int:
        return self._max_lanes

    @property
    def lanes(self) -> Sequence[Lane]:
        return [*self.stale_lanes, *self.active_lanes]

    @property
    def active_lanes(self) -> Sequence[Lane]:
        """The lanes that this host owns."""
        return [lane for lane in self._owner.owned.values() if not lane.status.ended]

    @property
    def stale_lanes(self) -> Sequence[Lane]:
        """The last hundred lanes that ended or began to wait here. The store has them all."""
        owned = self._owner.owned
        recent = dict.fromkeys([*self._owner.recent, *owned.values()])
        return [lane for lane in recent if lane.status.ended or lane.id not in owned]

    def get_lane(self, lane_id: str) -> Lane | None:
        return next((lane for lane in self.lanes if lane.id == lane_id), None)

    def clean_lanes(self) -> None:
        self._owner.recent.clear()

    def cancel_lane(self, lane: Lane) -> Awaitable[None]:
        return lane.cancel()

    async def teardown(self) -> None:
        """Cancel every lane that this host owns."""
        await asyncio.gather(*(lane.cancel() for lane in self.active_lanes))
        self.clean_lanes()

    async def create_lane(
        self, intent: str, current_node: Node | str, **options: Unpack[LaneOptions[Output]]
    ) -> Lane[Output]:
        """A stored, pending lane. It starts when it is executed, waited for or iterated."""
        making = self._create(intent, current_node, options, held=True)
        return await asyncio.shield(self._owner.in_background(making))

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
        return await self._submit(intent, node, options, origin, self._owner.begin)

    async def _submit(
        self,
        intent: str,
        node: Node | str,
        options: LaneOptions,
        origin: Origin | None,
        if_abandoned: Callable[[Lane], object],
    ) -> Lane:
        if transport := self._transport_to(node):
            work = self._create_remote(transport, intent, Address(str(node)), options)
            if options.get("parent_lane_id"):
                return await lending_place(work)
        else:
            work = self._create(intent, node, options, origin)
        making = self._owner.in_background(work)
        try:
            lane = await asyncio.shield(making)
        except asyncio.CancelledError:
            making.add_done_callback(
                lambda done: done.cancelled() or done.exception() or if_abandoned(done.result())
            )
            if not transport:
                await asyncio.wait([making])  # or the host could close first, and leave it to run
            raise
        self._owner.begin(lane)  # only now, so that the caller can read every delta
        return lane

    async def _create_remote(
        self, transport: Transport, intent: str, address: str, options: LaneOptions
    ) -> Lane:
        check_options(options)
        parent, previous = await self._parent(options), options.get("previous")
        lane = await transport.submit(
            intent, address, options, inheritance.origin_of(parent) if parent else None
        )
        lane._is_remote = True
        inherited = previous._options.get("output") if isinstance(previous, Lane) else None
        lane._options["output"] = options.get("output", inherited)
        lane.on_chunk = options.get("on_chunk")
        return lane

    async def enqueue(
        self, intent: str, node: Node | str, **options: Unpack[LaneOptions[Output]]
    ) -> Lane[Output]:
        """Store a lane with no owner, for any host that has its node to take up.

        With `Host(adopt=False)`, waiting for it here does not run it here.
        """
        making = self._create(intent, node, options, release=True)
        lane = await asyncio.shield(self._owner.in_background(making))
        lane._enqueued = True
        return lane

    def _transport_to(self, node: Node | str) -> Transport | None:
        router = self._services.router
        local = isinstance(node, Node) or not router.transport or router.registry.serves(node)
        return None if local else router.transport

    def for_store(self, store: Store) -> "LaneManager":
        """A view of the lanes in another store. It can read and answer them, and runs none."""
        router = Router(self._services.router.limits)
        router.transport = self._services.router.transport
        return LaneManager(evolve(self._services, store=store, router=router, observers=()), 1)

    async def run(
        self, intent: str, node: Node | str, **options: Unpack[LaneOptions[Output]]
    ) -> Lane[Output]:
        """Run a lane until it ends or waits. Raises `LaneFailedError` if it fails."""
        lane = await self._start_attended(intent, node, options)
        await lane._run()
        return lane

    async def _start_attended(self, intent: str, node: Node | str, options: LaneOptions) -> Lane:
        """For a caller whose own cancellation cancels the lane."""
        if options.get("id") or self._transport_to(node):
            return await self._submit(intent, node, options, None, Lane._abandon)
        return self._owner.take_up(self._new(*await self._plan(intent, node, options, None)))

    def _new(self, start: Start, options: LaneOptions) -> Lane:
        journal = Journal(start.id, self._store)
        journal.append(start)
        return Lane(self, journal, options)

    async def _create(
        self,
        intent: str,
        node: Node | str,
        options: LaneOptions,
        origin: Origin | None = None,
        *,
        held: bool = False,
        release: bool = False,
    ) -> Lane:
        start, options = await self._plan(intent, node, options, origin)
        async with self._owner.lock(start.id):
            lane = self._new(start, options)
            lane._journal.held = held
            try:
                await lane._journal.commit(sync=True, release=release)
            except OwnershipError:
                pass  # the id is taken, so this start repeats an earlier one
            else:
                if not release:
                    return self._owner.take_up(lane)
        lane = await self.load(start.id)
        if _request(lane.state.start) != _request(start):
            raise OlaneError(
                f"The id {start.id!r} is taken, with another node, intent, context or scope.",
                ErrorCode.INVALID_STATE,
            )
        lane._options = lane._options | options
        return lane

    async def _parent(self, options: LaneOptions) -> Lane | None:
        if not (parent_id := options.pop("parent_lane_id", None)):
            return None
        parent = await self.load(parent_id)
        if parent.status.ended:
            raise OlaneError(f"Lane {parent.id} is {parent.status}.", ErrorCode.INVALID_STATE)
        if parent._runner:
            parent._runner.has_children = True
        return parent

    async def _plan(
        self, intent: str, node: Node | str, options: LaneOptions, origin: Origin | None
    ) -> tuple[Start, LaneOptions]:
        check_options(options)
        router, before = self._services.router, None
        address = str(node.address if isinstance(node, Node) else Address(node))
        self._owner.check_open()
        if address not in router.registry.nodes or address in self._owner.leaving:
            raise no_node(address, router.registry.nodes)
        if previous := options.pop("previous", None):
            before = await self.load(previous.id if isinstance(previous, Lane) else previous)
            await before.store()
            options = inheritance.options_after(before, options)
        if parent := await self._parent(options):
            origin = inheritance.origin_of(parent)
        if origin:
            options = inheritance.options_under(origin, options)
        if parent:
            options = inheritance.objects_of(parent, address) | options
        if receiver := options.get("stream_to"):
            await router.locate(receiver)
            router.registry.find(receiver)
        self._owner.check_open()
        start = first_record(intent, address, options, self._services)
        if before:
            start = inheritance.start_after(before, start)
        return inheritance.start_under(origin, start, self._services) if origin else start, options

    async def load(
        self, ref: str, *, scope: Any = ANY_SCOPE, output: "OutputForm[Output]" = None
    ) -> Lane[Output]:
        """A stored lane, with every block checked against its CID. `output` types its result."""
        if lane := self._owner.owned.get(ref):
            self._check_scope(ref, lane.state.start.scope, scope)
        else:
            lane = await self._owner.handle(await self.info(ref, scope=scope))
        if output is not None:
            lane._options["output"] = output
        return lane

    async def replay(self, ref: str, *, scope: Any = ANY_SCOPE) -> Lane:
        """As `load`, but read afresh from the store. No model or tool is called."""
        return Lane(self, await Journal.read(self._store, await self.info(ref, scope=scope)), {})

    async def info(self, ref: str, *, scope: Any = ANY_SCOPE) -> LaneInfo:
        """A lane's line in the index, without reading its journal."""
        ref = str(ref)
        info = (
            await self._store.info(ref.lower() if ref.startswith("BAFY") else ref)
            if ref.isascii()
            else None
        )
        self._check_scope(ref, info.scope if info else None, scope)
        assert info
        return info

    def _check_scope(self, ref: str, found: str | None, scope: Any) -> None:
        if found is None or (scope is not ANY_SCOPE and found != scope_text(scope)):
            raise OlaneError(f"No lane {ref!r:.150}.", ErrorCode.NOT_FOUND)

    async def list(
        self,
        *,
        scope: Any = ANY_SCOPE,
        status: str | None = None,
        node: str | None = None,
        prefix: str | None = None,
        before: str | None = None,
        limit: int | None = 100,
    ) -> Sequence[LaneInfo]:
        """Stored lanes, newest first. For the next page, pass the last one's id as `before`."""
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
        query = LaneQuery(
            scope=None if scope is ANY_SCOPE else scope_text(scope),
            status=None if status is None else LaneStatus(status),
            node=node and str(Address(node)),
            prefix=prefix and escape_surrogates(prefix),
            before=before and escape_surrogates(before),
            limit=limit,
        )
        return await self._store.lanes(query)

    async def erase(self, lane_ids: Collection[str]) -> None:
        """Remove exactly these lanes. `olane.plugins.retention` knows which belong together."""
        await self._store.delete(lane_ids)
        self._owner.forget(set(lane_ids))

    async def take_over(self, ref: str, **options: Unpack[LaneOptions[Output]]) -> Lane[Output]:
        """Start a stored lane here, and return at once. Raises if another host is running it.

        Its rules are in its journal. `options` supply again the objects that cannot be stored,
        such as `capabilities`, `output` and `on_chunk`.
        """
        check_options(options)
        inheritance.check_only_live(options)
        lane = await self.load(ref, scope=options.get("scope", ANY_SCOPE))
        lane._options = lane._options | options
        if not await self._owner.take_over(lane):
            if self._owner.must_wait(lane):
                raise OwnershipError(
                    f"Lane {lane.id} keeps losing its host, and must wait for another that does."
                )
            raise OwnershipError(f"Lane {lane.id} is being run by another host.")
        return lane

    async def resume(self, ref: str, **options: Unpack[LaneOptions[Output]]) -> Lane[Output]:
        """As `take_over`, and then as `run`."""
        lane = await self.take_over(ref, **options)
        await lane.execute()
        return lane


def _request(start: Start) -> tuple[object, ...]:
    return start.node, start.intent, start.context, start.scope, start.parent, start.previous
