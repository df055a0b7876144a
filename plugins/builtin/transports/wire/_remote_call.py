"""A lane's call in another process. What the tool does through it goes back to that lane."""

import asyncio
import contextvars
from collections.abc import Awaitable, Mapping
from datetime import UTC, datetime
from typing import Any, cast

from attrs import asdict

from olane import Call, Host, Lane, OlaneError
from olane.kit import (
    LaneOptions,
    Origin,
    Schema,
    Suspended,
    options_as_json,
    to_json,
    with_output_as_schema,
)
from olane.plugins.transports.wire._link import Link, Request
from olane.plugins.transports.wire._remote_lanes import RemoteStore

_CANCEL_SECONDS = 1


def origin_as_json(origin: Origin) -> dict[str, Any]:
    return asdict(origin, filter=lambda field, value: value != field.default)


def origin_from_json(value: Any) -> Origin:
    origin: Origin = Schema.of(Origin).parse(value, "origin")
    return origin


class RemoteCall(Call):
    """The serving side."""

    def __init__(self, host: Host, link: Link, request: Request) -> None:
        meta = request["meta"]
        super().__init__(host.router, link.caller, approved=meta.get("approved") is True)
        self._host, self._link, self._id = host, link, request["id"]
        self._origin, self._lane_key = origin_from_json(meta["origin"]), str(meta["key"])
        self.built_deps: Any = None

    @property
    def idempotency_key(self) -> str:
        return self._lane_key

    @property
    def origin(self) -> Origin:
        return self._origin

    @property
    def deps(self) -> Any:
        return self.built_deps

    def _back(self, action: str, key: str | None, *values: Any) -> Awaitable[Any]:
        params = {"for": self._id, "action": action, "key": key, "values": values}
        return self._link.request({"method": "rpc.inner", "params": params})

    async def use(
        self,
        address: str,
        method: str | None = None,
        params: Mapping[str, Any] | None = None,
        *,
        key: str | None = None,
    ) -> Any:
        return await self._back(
            "use",
            key,
            address,
            method,
            self._host.router.jsonable_params(method or address, params),
        )

    async def spawn(
        self,
        intent: str,
        node: str | None = None,
        *,
        key: str | None = None,
        **options: Any,
    ) -> Lane:
        sent = options_as_json(with_output_as_schema(cast("LaneOptions", options)))
        cid = await self._back("spawn", key, intent, node, sent)
        lanes = self._host.lanes
        if not await self._host.store.info(cid):
            lanes = lanes.for_store(RemoteStore(self._link.request))
        return await lanes.load(cid, output=options.get("output"))

    async def ask(self, question: str, *, key: str | None = None) -> str:
        return str(await self._back("ask", key, question))

    async def wait_until(self, time: datetime, *, key: str | None = None) -> None:
        await self._back("wait_until", key, time.timestamp())


class InnerCalls:
    """The lane's side: it does what the remote tool asks, as if that tool ran here."""

    def __init__(self, link: Link, call: Call) -> None:
        self._link, self._call = link, call
        self._context = contextvars.copy_context()
        self._tasks: set[asyncio.Task[str]] = set()

    def __call__(self, request: Request) -> Awaitable[str]:
        task = asyncio.create_task(self._do(request["params"]), context=self._context.copy())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        # The remote tool may be cancelled because the lane waits. A side effect must still end.
        return asyncio.shield(task)

    def cancel(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def _do(self, params: dict[str, Any]) -> str:
        call, key = self._call, params["key"]
        try:
            match [params["action"], *params["values"]]:
                case ["use", address, method, values]:
                    return to_json(await call.use(address, method, values, key=key))
                case ["spawn", intent, node, options]:
                    return to_json((await call.spawn(intent, node, key=key, **options)).cid)
                case ["ask", question]:
                    return to_json(await call.ask(question, key=key))
                case ["wait_until", time]:
                    await call.wait_until(datetime.fromtimestamp(time, UTC), key=key)
                    return "null"
        except Suspended as waiting:
            self._link.abort(params["for"], waiting)
            # No answer, or the tool would go on. It is about to be cancelled.
            await asyncio.sleep(_CANCEL_SECONDS)
            raise asyncio.CancelledError from None
        raise OlaneError(f"There is no inner call {params['action']!r:.80}.")
