"""A lane's call in another process. What the tool does through it goes back to that lane."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from datetime import UTC, datetime
from functools import partial
from typing import Any, cast

from attrs import asdict

from olane import Address, Call, File, Host, Lane, OlaneError
from olane.kit import (
    LaneOptions,
    Origin,
    Schema,
    as_file,
    digest,
    options_as_json,
    with_output_as_schema,
)
from olane.plugins.transports.wire._files import with_the_files_in_it
from olane.plugins.transports.wire._link import Link, Request
from olane.plugins.transports.wire._remote_lanes import RemoteStore

# A frame takes a turn of the event loop for each task and future between it and the code.
_TURNS_TO_SETTLE = 24


async def let_tasks_run() -> None:
    for _ in range(_TURNS_TO_SETTLE):
        await asyncio.sleep(0)


def origin_as_json(origin: Origin) -> dict[str, Any]:
    return asdict(origin, filter=lambda field, value: value != field.default)


def origin_from_json(value: Any) -> Origin:
    origin: Origin = Schema.of(Origin).parse(value, "origin")
    return origin


class RemoteCall(Call):
    """It names its calls as the lane's own `Call` does, so a node can move between processes."""

    def __init__(self, host: Host, link: Link, request: Request) -> None:
        meta = request["meta"]
        super().__init__(host.router, link.caller, approved=meta.get("approved") is True)
        self._host, self._link, self._id = host, link, request["id"]
        self._origin, self._lane_key = origin_from_json(meta["origin"]), str(meta["key"])
        self.built_deps: Any = None
        self._in_order = asyncio.Lock()

    @property
    def idempotency_key(self) -> str:
        return self._lane_key

    @property
    def origin(self) -> Origin:
        return self._origin

    @property
    def deps(self) -> Any:
        return self.built_deps

    async def _back(
        self,
        action: str,
        key: str | None,
        *values: Any,
        load: Callable[[Any], Awaitable[Any]] | None = None,
    ) -> Any:
        """The tool gets its answers in the journal's order, however long each takes to load."""
        params = {"for": self._id, "action": action, "key": key, "values": values}
        message = {"method": "rpc.inner", "params": params, "meta": {"pieces": True}}
        try:
            answer = await self._link.request(message)
        except OlaneError:
            async with self._in_order:
                raise
        async with self._in_order:
            return await load(answer) if load else answer

    async def settle(self) -> None:
        """Return once the tool's tasks have made the calls that follow from the answers so far."""
        await let_tasks_run()
        while self._in_order.locked():
            async with self._in_order:
                pass
            await let_tasks_run()

    async def use(
        self,
        address: str,
        method: str | None = None,
        params: Mapping[str, Any] | None = None,
        *,
        key: str | None = None,
    ) -> Any:
        address = str(Address(address))
        values = self._host.router.jsonable_params(method or address, params)
        key = self.name_for(key, address, str(method or ""), digest(values))
        return with_the_files_in_it(await self._back("use", key, address, method, values))

    async def spawn(
        self,
        intent: str,
        node: str | None = None,
        *,
        key: str | None = None,
        **options: Any,
    ) -> Lane:
        key = self.name_for(key, "spawn", str(intent), str(node))
        sent = options_as_json(with_output_as_schema(cast("LaneOptions", options)))
        load = partial(self._load, output=options.get("output"))
        lane: Lane = await self._back("spawn", key, intent, node, sent, load=load)
        return lane

    async def _load(self, cid: str, output: Any) -> Lane:
        lanes = self._host.lanes
        if not await self._host.store.info(cid):
            lanes = lanes.for_store(RemoteStore(self._link.request))
        return await lanes.load(cid, output=output)

    async def ask(self, question: str, *, key: str | None = None) -> str:
        return str(await self._back("ask", self.name_for(key, "ask", str(question)), question))

    async def wait_until(self, time: datetime, *, key: str | None = None) -> None:
        await self._back("wait_until", self.name_for(key, "wait_until"), time.timestamp())

    async def now(self, *, key: str | None = None) -> datetime:
        return datetime.fromtimestamp(await self._back("now", self.name_for(key, "now")), UTC)

    async def files(self, *, turns: int = 1, key: str | None = None) -> list[File]:
        key = self.name_for(key, "files")
        return [as_file(each) for each in await self._back("files", key, turns)]
