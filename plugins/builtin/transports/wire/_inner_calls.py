"""The lane's side of a remote tool's `Call`."""

import asyncio
import contextvars
from collections.abc import Awaitable
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from olane import Call, OlaneError
from olane.kit import LaneCall, Suspended, to_json, with_files
from olane.plugins.transports.wire._link import Link, Request
from olane.plugins.transports.wire._remote_call import let_tasks_run

_CANCEL_SECONDS = 1


class InnerCalls:
    """It does what the remote tool asks, as if that tool ran here. `outer` is that tool's call."""

    def __init__(self, link: Link, call: Call, outer: Request) -> None:
        self._link = link
        self._call = call
        self._outer = outer
        self._context = contextvars.copy_context()
        self._tasks: set[asyncio.Task[str]] = set()
        self._moves = 0  # calls that have begun or ended
        self._sending = 0  # answers that are on their way in pieces
        self._is_unwinding = False
        self._workflow = call.workflow_calls if isinstance(call, LaneCall) else None
        if self._workflow:
            self._workflow.settle = self._settle

    def __call__(self, request: Request) -> Awaitable[str]:
        self._moves += 1
        task = asyncio.create_task(self._do(request["params"]), context=self._context.copy())
        self._tasks.add(task)
        task.add_done_callback(self._forget)
        return self._answer(request, task)

    def _forget(self, task: asyncio.Task[str]) -> None:
        self._moves += 1
        self._tasks.discard(task)

    def cancel(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def _answer(self, request: Request, task: asyncio.Task[str]) -> str:
        try:
            # The remote tool may be cancelled because the lane waits. A side effect must still end.
            text = await asyncio.shield(task)
        except asyncio.CancelledError:
            if self._workflow and not self._is_unwinding:
                task.cancel()  # it lost a race, so the lane must not wait for it
            raise
        self._sending += 1
        try:
            return await self._link.send_ahead(request, text)
        finally:
            self._sending -= 1
            self._moves += 1

    async def _do(self, params: dict[str, Any]) -> str:
        try:
            return to_json(await self._act(params["action"], params["values"], params["key"]))
        except Suspended as waiting:
            self._is_unwinding = True
            self._link.abort(params["for"], waiting)
            # No answer, or the tool would go on. It is about to be cancelled.
            await asyncio.sleep(_CANCEL_SECONDS)
            raise asyncio.CancelledError from None

    async def _act(self, action: Any, values: list[Any], key: str | None) -> Any:
        call = self._call
        match [action, *values]:
            case ["use", address, method, params]:
                return await call.use(address, method, params, key=key)
            case ["spawn", intent, node, options]:
                for name in options.keys() & {"files", "chat_history"}:
                    options[name] = with_files(options[name])
                return (await call.spawn(intent, node, key=key, **options)).cid
            case ["ask", question]:
                return await call.ask(question, key=key)
            case ["wait_until", time]:
                return await call.wait_until(datetime.fromtimestamp(time, UTC), key=key)
            case ["now"]:
                return (await call.now(key=key)).timestamp()
            case ["files", turns]:
                return await call.files(turns=turns, key=key)
        raise OlaneError(f"There is no inner call {action!r:.80}.")

    async def _settle(self) -> None:
        """Frames keep their order, so a workflow's next calls come before the answer to this."""
        moves = None
        while moves != self._moves or self._sending:
            moves = self._moves
            await let_tasks_run()
            params = {"id": self._outer.get("id")}
            with suppress(OlaneError):  # the workflow's own call fails for the same cause
                await self._link.request({"method": "rpc.settle", "params": params})
            await let_tasks_run()
