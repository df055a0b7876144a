"""Calling other processes."""

import asyncio
import time
import uuid
from abc import abstractmethod
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from olane import Address, Call, Delta, ErrorCode, Host, Lane, Node, OlaneError, UnknownOutcomeError
from olane.kit import (
    LaneCall,
    LaneOptions,
    NotSentError,
    Origin,
    Transport,
    logger,
    options_as_json,
    prefixes,
    redacted_message,
    with_output_as_schema,
)
from olane.plugins.transports.wire._files import is_asked_by_a_model, with_the_files_in_it
from olane.plugins.transports.wire._inner_calls import InnerCalls
from olane.plugins.transports.wire._link import Link, Request
from olane.plugins.transports.wire._remote_call import origin_as_json
from olane.plugins.transports.wire._remote_lanes import RemoteStore
from olane.plugins.transports.wire._remote_node import RemoteNode
from olane.plugins.transports.wire._server import MOVED, Server

_FRESH_SECONDS = 1  # for which a node's tools are not read again
_LATE_SECONDS = 0.5  # the serving host applies a deadline itself, and knows more about the call


class WireTransport(Transport):
    """A subclass keeps the directory and makes the links, giving each `self.server.handle`."""

    host: Host
    server: Server

    def __init__(self) -> None:
        self._routes: dict[str, Link] = {}
        self._remote_nodes: dict[str, RemoteNode] = {}
        self._tasks: set[asyncio.Task[Any]] = set()

    @abstractmethod
    async def register(self, address: str) -> None:
        """Enter an address in the directory, or raise if it has another live owner."""

    @abstractmethod
    async def unregister(self, address: str) -> None: ...

    @abstractmethod
    async def look_up(self, address: str) -> tuple[str, Link]:
        """The longest registered name that the address starts with, and a link to its host."""

    async def open(self, host: Host) -> None:
        self.host, self.server = host, Server(host)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self._routes.clear()
        self._remote_nodes.clear()

    def in_background(self, work: Any) -> asyncio.Task[Any]:
        """A task that ends with the transport."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def announce(self, address: str) -> None:
        self.server.announced.add(address)
        try:
            await self.register(address)
        except BaseException:
            self.server.announced.discard(address)
            raise

    async def withdraw(self, address: str) -> None:
        if address in self.server.announced:
            await self.server.withdraw(address)
            await self.unregister(address)

    async def _route(self, address: str) -> tuple[str, Link]:
        if (link := self._routes.get(address)) and not link.gone:
            return address, link
        if (address := str(Address(address))) in self._routes and not self._routes[address].gone:
            return address, self._routes[address]
        for name in [name for name, link in self._routes.items() if link.gone]:
            self._forget(name)
        known = next((name for name in prefixes(address) if name in self._routes), None)
        if known and not self.directory_is_up():
            return known, self._routes[known]
        name, link = await self.look_up(address)
        if self._routes.get(name) is not link:
            self._forget(name)
        self._routes[name] = link
        return name, link

    def directory_is_up(self) -> bool:
        """While it is not, a sub-path goes to the node that is known to serve its start."""
        return True

    def _forget(self, name: str) -> None:
        self._routes.pop(name, None)
        self._remote_nodes.pop(name, None)

    async def _via(self, address: str, send: Callable[[Link], Awaitable[Any]]) -> Any:
        """Send to the host of an address. Only a request that it refused unread is sent again."""
        for last in (False, True):
            try:
                name, link = await self._route(address)
            except OlaneError as error:
                raise NotSentError(error.message, error.code, error.details) from error
            try:
                return await send(link)
            except OlaneError as error:
                if error.details != MOVED:
                    raise
                self._forget(name)
                error.details = None  # or a host that relays it would seem to have moved
                if error.code is not ErrorCode.NOT_FOUND:
                    raise
                if last:
                    raise NotSentError(error.message, error.code) from error
        raise AssertionError

    def _request(self, address: str, message: Request, listener: Any = None) -> Awaitable[Any]:
        return self._via(address, lambda link: link.request(message, listener))

    def _meta(self) -> dict[str, Any]:
        tracer = self.host.router.tracer
        return {"headers": dict(tracer.headers())} if tracer else {}

    async def use(
        self, address: str, method: str | None, params: Any, call: Call, timeout: float | None
    ) -> Any:
        return await self._call(address, method, params, call, None, timeout)

    async def _forward(
        self, address: str, method: str, params: Any, call: Call, flags: list[bool]
    ) -> Any:
        """The call of a tool of a `RemoteNode`."""
        try:
            return with_the_files_in_it(await self._call(address, method, params, call, flags))
        except (NotSentError, UnknownOutcomeError):
            if isinstance(call, LaneCall) and call.workflow_calls:
                call.workflow_calls.lost_its_process = True
            raise

    async def _call(
        self,
        address: str,
        method: str | None,
        params: Any,
        call: Call,
        flags: list[bool] | None,
        timeout: float | None = None,
    ) -> Any:
        message = {"address": str(address), "method": method and str(method), "params": params}
        meta = self._meta()
        if origin := call.origin:
            meta |= {
                "origin": origin_as_json(origin),
                "key": call.idempotency_key,
                "approved": call.approved,
                "forModel": is_asked_by_a_model(call),
                "pieces": True,
            }
        elif not call.approved:
            meta["approved"] = False
        if flags:
            meta["flags"] = flags
        if meta or timeout:
            message["meta"] = meta
        if not timeout:
            return await self._via(address, partial(_send, message, call, None))
        try:
            async with asyncio.timeout(timeout) as deadline:
                return await self._via(address, partial(_send, message, call, deadline))
        except TimeoutError:
            late = f"{method or address} did not answer within {timeout:g} s."
            if "timeout" not in meta:
                raise OlaneError(f"{late} The call was not sent.", ErrorCode.TIMEOUT) from None
            raise UnknownOutcomeError(f"{late} It may still have taken effect.") from None

    async def _preview(self, address: str, method: str, values: Any) -> Any:
        params = {"address": address, "method": method, "params": values}
        return await self._request(address, {"method": "rpc.preview", "params": params})

    async def locate(self, address: str) -> Node:
        name, _ = await self._route(address)
        known = self._remote_nodes.get(name)
        fresh = known and time.monotonic() - known.read_at < _FRESH_SECONDS
        if known and fresh and (address == name or address[len(name) + 1 :] in known.paths):
            return known
        described = await self._request(
            address, {"method": "rpc.describe", "params": {"address": address}}
        )
        name = described["address"]
        if name not in self._remote_nodes or not self._remote_nodes[name].still_fits(described):
            self._remote_nodes[name] = RemoteNode(described, self._forward, self._preview)
        if described["path"]:
            self._remote_nodes[name].learn(*described["path"])
        return self._remote_nodes[name]

    async def submit(
        self, intent: str, address: str, options: LaneOptions, origin: Origin | None
    ) -> Lane:
        params: dict[str, Any] = {
            "address": address,
            "intent": intent,
            "options": options_as_json(with_output_as_schema(options)),
        }
        message = {"method": "rpc.submit", "params": params, "meta": self._meta()}
        store = self.store_of(address)
        if origin:
            params["origin"] = origin_as_json(origin)
            params["options"].setdefault("id", str(uuid.uuid4()))
            if options.get("handoff") and (parent := self.host.lanes.get_lane(origin.lane)):
                return await self._hand_off(address, message, parent)
            return await self._sub_lane(address, message)
        notes: asyncio.Queue[Any] = asyncio.Queue()
        asking = self.in_background(
            _noting(self._request(address, message, notes.put_nowait), notes)
        )
        if isinstance(first := await notes.get(), Exception):
            raise first
        lane = await self.host.lanes.for_store(store).load(
            first["params"]["lane"], output=options.get("output")
        )
        self.in_background(_relay(lane, store, notes, asking))
        return lane

    def store_of(self, address: str) -> RemoteStore:
        return RemoteStore(partial(self._request, address))

    async def _hand_off(self, address: str, message: Request, parent: Lane) -> Lane:
        """A sub-lane whose deltas are its parent's."""
        deltas: asyncio.Queue[Delta | None] = asyncio.Queue()

        async def relay() -> None:
            while delta := await deltas.get():
                await parent.relay(delta)

        relaying = self.in_background(relay())
        try:
            return await self._sub_lane(address, message, deltas.put_nowait)
        finally:
            deltas.put_nowait(None)
            await asyncio.wait([relaying])

    async def _sub_lane(
        self, address: str, message: Request, on_delta: Callable[[Delta], None] | None = None
    ) -> Lane:
        """On one store, the child is followed there. Otherwise its parent stays up for it."""
        host = self.host
        params = message["params"]
        lane_id = str(params["options"]["id"])
        was_made = False

        def take_note(note: Request) -> None:
            nonlocal was_made
            was_made = True
            if on_delta and (delta := note["params"].get("delta")):
                on_delta(Delta(**delta))

        try:
            while not await host.store.info(lane_id):
                # A later request could come in the middle of a reply, and get only its end.
                params["deltas"] = on_delta is not None and not was_made
                outcome = await self._request(address, message, take_note)
                if await host.store.info(lane_id):
                    break
                if outcome["ended"]:
                    await self.store_of(address).copy_to(host, lane_id)
                else:
                    await asyncio.sleep(0.5)
        except OlaneError as error:
            if not await host.store.info(lane_id):
                if was_made:
                    raise UnknownOutcomeError(error.message, error.code) from error
                raise
        return await host.lanes.load(lane_id)

    async def cancel(self, address: str, lane_id: str, *, wait: bool) -> None:
        await self._request(
            address, {"method": "rpc.cancelLane", "params": {"lane": lane_id, "wait": wait}}
        )


async def _send(message: Request, call: Call, deadline: asyncio.Timeout | None, link: Link) -> Any:
    await link.enter_window()
    inner = InnerCalls(link, call, message) if call.origin else None
    try:
        if deadline and (when := deadline.when()):
            message["meta"]["timeout"] = max(when - asyncio.get_running_loop().time(), 0.001)
            deadline.reschedule(when + _LATE_SECONDS)
        return await link.request(message, inner)
    except asyncio.CancelledError:
        if inner:
            inner.cancel()
        raise
    finally:
        link.leave_window()


async def _noting(asking: Awaitable[Any], notes: asyncio.Queue[Any]) -> None:
    try:
        await asking
        notes.put_nowait(None)
    except OlaneError as error:
        notes.put_nowait(error)


async def _relay(
    lane: Lane, store: RemoteStore, notes: asyncio.Queue[Any], asking: asyncio.Task[None]
) -> None:
    """Keep a remote lane's handle up to date as it runs, with its deltas among its records."""
    try:
        while isinstance(note := await notes.get(), dict):
            position = note["params"].get("position", 0)
            if position > lane.position:
                await lane.relay()
            if position == lane.position and (delta := note["params"].get("delta")):
                await lane.relay(Delta(**delta))  # unless its whole reply is already here
            store.wake()
    except OlaneError as error:
        logger.debug("Lane %s is no longer relayed: %s", lane.id, redacted_message(error))
    finally:
        asking.cancel()
        store.wake()
