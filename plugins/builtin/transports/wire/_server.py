"""Answering other processes."""

import asyncio
from collections.abc import Awaitable
from contextlib import aclosing
from typing import Any

from olane import Address, Call, ErrorCode, Host, Lane, Node, OlaneError
from olane.kit import (
    FilesAside,
    bind,
    final_values,
    load_payload,
    no_node,
    prefixes,
    to_json,
    traced,
    with_files,
)
from olane.plugins.transports.wire._link import Link, Request
from olane.plugins.transports.wire._remote_call import RemoteCall, origin_from_json
from olane.plugins.transports.wire._remote_lanes import serve_store

MOVED = {"notServed": True}
_AT_ONCE = 4096
_GRACE_SECONDS = 10


def flags_of(described: dict[str, Any]) -> list[bool]:
    return [described["readOnly"], described["idempotent"], described["requiresApproval"]]


class Server:
    def __init__(self, host: Host) -> None:
        self.announced: set[str] = set()
        self._host, self._router = host, host.router
        self._running = 0
        self._effects: dict[asyncio.Task[Any], str] = {}  # with their nodes
        self._by_key: dict[str, asyncio.Task[Any]] = {}  # those of lanes, by idempotency key
        self._starting: dict[str, asyncio.Event] = {}  # by the id that the caller chose
        self._workflows: dict[tuple[Link, Any], RemoteCall] = {}  # by the id of their request

    def handle(self, link: Link, request: Request) -> Awaitable[str]:
        if request.get("method") == "rpc.inner" and "address" not in request:
            return self._inner(link, request)
        if request.get("method") == "rpc.settle" and "address" not in request:
            return self._settle(link, request.get("params"))
        if self._running >= _AT_ONCE:
            message = f"The host is already answering {_AT_ONCE:,} calls. This one did not run."
            raise OlaneError(message, ErrorCode.CONNECTION_LIMIT_REACHED)
        if not isinstance(request.get("meta", {}), dict) or not isinstance(
            request.get("method", ""), str | None
        ):
            raise OlaneError('"meta" must be an object, and "method" a string.')
        self._running += 1
        work, tracer = self._answer(link, request), self._router.tracer
        headers = tracer and request.get("meta", {}).get("headers")
        return (
            traced(tracer.serving(headers), work) if tracer and isinstance(headers, dict) else work
        )

    def _inner(self, link: Link, request: Request) -> Awaitable[str]:
        params = request.get("params")
        number = params.get("for") if isinstance(params, dict) else None
        if type(number) is not int or number not in link.listeners:
            raise OlaneError("The call that this one is inside is over.", ErrorCode.INVALID_STATE)
        return link.listeners[number](request)  # type: ignore[no-any-return]

    async def _settle(self, link: Link, params: Any) -> str:
        match params:
            case {"id": int() | str() as number} if (link, number) in self._workflows:
                await self._workflows[link, number].settle()
        return "null"

    async def _answer(self, link: Link, request: Request) -> str:
        try:
            if "address" in request:
                return await self._call(link, request)
            params = request.get("params")
            match request.get("method"), params:
                case "rpc.describe", {"address": str(address)}:
                    return to_json(await self._describe(address))
                case "rpc.submit", {"address": str(address), "intent": str(), "options": dict()}:
                    return to_json(
                        await self._submit(link, request["id"], self._node(address), params)
                    )
                case "rpc.preview", {
                    "address": str(address),
                    "method": str(method),
                    "params": values,
                }:
                    self._node(address)
                    target = self._router.registry.resolve(address, method)
                    return to_json(await final_values(bind(target, values)))
                case "rpc.cancelLane", {"lane": str(lane), "wait": bool(wait)}:
                    await self._cancel(lane, wait)
                    return "null"
                case "rpc.store", _:
                    found = await serve_store(self._host, params, link.max_bytes)
                    return await link.send_ahead(request, to_json(found))
            raise OlaneError(
                'A request needs an "address", or one of the rpc. methods with its params.'
            )
        finally:
            self._running -= 1

    def _node(self, address: Any) -> Node:
        known = type(address) is str and address in self.announced
        for name in (address,) if known else prefixes(Address(address)):
            if node := self._router.registry.nodes.get(name):
                if name in self.announced:
                    return node
                break
        error = no_node(Address(address), self.announced)
        error.details = MOVED
        raise error

    async def _call(self, link: Link, request: Request) -> str:
        self._node(request["address"])
        meta, params = request.get("meta") or {}, request.get("params")
        target = self._router.registry.resolve(request["address"], request.get("method"))
        tool, timeout = target.tool, meta.get("timeout")
        if timeout is not None and not (type(timeout) in (int, float) and 0 < timeout < 2**32):
            raise OlaneError('"timeout" must be a number of seconds above 0.')
        if "flags" in meta and meta["flags"] != flags_of(tool.describe()):
            message = (
                f"The flags of {tool.name}() have changed since they were read. It did not run."
            )
            raise OlaneError(message, ErrorCode.INVALID_STATE, MOVED)
        if "origin" in meta:
            call: Call = RemoteCall(self._host, link, request)
            if tool.signature.call_parameter and isinstance(call, RemoteCall):
                call.built_deps = await self._host.deps_for(call.scope)
        else:
            call = Call(self._router, link.caller, approved=meta.get("approved", True) is True)
        values = {} if params is None else params

        async def run() -> str:
            value = await self._router.perform(target, values, call, timeout)
            return await self._encode(link, request, tool.name, value)

        if tool.read_only or tool.name == "intent":
            return await run()
        task = asyncio.current_task()
        assert task
        key = call.idempotency_key if call.origin else ""
        # A lane's next host repeats a call, which may still be running for the one that died.
        while earlier := self._by_key.get(key):
            await asyncio.wait([earlier])
        self._effects[task] = target.address
        if key:
            self._by_key[key] = task
        if tool.workflow and isinstance(call, RemoteCall):
            self._workflows[link, request["id"]] = call
        try:
            return await run()
        finally:
            del self._effects[task]
            self._by_key.pop(key, None)
            self._workflows.pop((link, request["id"]), None)

    async def _encode(self, link: Link, request: Request, name: str, value: Any) -> str:
        """The bytes of files count towards no limit on a result, as in a lane."""
        with FilesAside(bytes_too=request.get("meta", {}).get("forModel") is True) as files:
            text = self._router.encode(name, value)
        if not files:
            return text
        whole = to_json(with_files(load_payload(text), files.values()))
        return await link.send_ahead(request, whole)

    async def _cancel(self, lane_id: str, wait: bool) -> None:
        if starting := self._starting.get(lane_id):
            await starting.wait()
        if await self._host.store.info(lane_id):
            cancelling = (await self._host.lanes.load(lane_id)).cancel()
            if wait:
                await cancelling

    async def _describe(self, address: str) -> dict[str, Any]:
        node = self._node(address)
        path = Address(address)[len(node.address) + 1 :]
        described = {
            "address": node.address,
            "previews": True,
            "path": [path, *node.resolve_path(path)] if path else None,
        }
        return described | await node.handshake()

    async def _submit(self, link: Link, request_id: Any, node: Node, params: Any) -> dict[str, Any]:
        """Start a lane, tell the caller how it goes, and answer when it ends or waits."""
        lane = await self._start(link, node, params)
        # A parent follows the records of its sub-lane in a store, and has no use for notes.
        wants_notes = not params.get("origin") or params.get("deltas") is True
        link.notify("rpc.note", {"for": request_id, "lane": lane.id})
        position = 0
        async with aclosing(lane.events()) as events:
            async for event in events:
                if link.gone:
                    break
                position = event.position or position
                # One note covers all the records that were stored together.
                is_covered = event.position and position < lane.position
                if wants_notes and not (link.congested or is_covered):
                    delta = {"delta": event.data.as_json()} if event.type == "delta" else {}
                    link.notify("rpc.note", {"for": request_id, "position": position} | delta)
        return {"lane": lane.id, "ended": lane.status.ended}

    async def _start(self, link: Link, node: Node, params: Any) -> Lane:
        """In its caller's task, which so reads the lane from before its first delta."""
        origin = params.get("origin") and origin_from_json(params["origin"])
        options = params["options"] | {"caller": link.caller}
        lane_id = str(options.get("id"))
        starting = self._starting[lane_id] = asyncio.Event()
        try:
            return await self._host.lanes.submit(params["intent"], node, origin, **options)
        finally:
            starting.set()
            self._starting.pop(lane_id, None)

    async def withdraw(self, address: str) -> None:
        """Take no more calls for a node, and give its running side effects time to end."""
        self.announced.discard(address)
        if running := [task for task, node in self._effects.items() if node == address]:
            await asyncio.wait(running, timeout=_GRACE_SECONDS)
