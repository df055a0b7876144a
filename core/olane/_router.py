"""The one path by which any call reaches a tool."""

import asyncio
import contextvars
import inspect
import itertools
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from olane._call import Call
from olane._errors import ErrorCode, OlaneError, UnknownOutcomeError, describe
from olane._json import plain, to_json
from olane._limits import Limits
from olane._registry import Registry, Target
from olane._state import value_of
from olane._tool import Tool
from olane.records import Json


class Router:
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.registry = Registry()
        self._ids = itertools.count(1)
        self._threads: ThreadPoolExecutor | None = None

    def close(self) -> None:
        if self._threads:
            self._threads.shutdown(wait=False, cancel_futures=True)
            self._threads = None

    async def use(
        self, address: str, method: str | None, params: Mapping[str, Any] | None, call: Call
    ) -> Any:
        """Values go through JSON both ways, so a call means the same in one process as in two."""
        target = self.registry.resolve(address, method)
        name = target.tool.name
        values = target.complete(self.plain_params(name, params))
        keywords = target.tool.signature.shape.parse(values, name)
        return value_of(self.encode(name, await self.invoke(target, keywords, call)))

    async def request(
        self, address: str, method: str | None, params: Mapping[str, Any] | None, call: Call
    ) -> dict[str, Any]:
        envelope = {"jsonrpc": "2.0", "id": str(next(self._ids))}
        try:
            result = {"success": True, "data": await self.use(address, method, params, call)}
        except OlaneError as error:
            failure = {"code": int(error.code), "message": error.message, "details": error.details}
            result = {"success": False, "error": failure}
        return envelope | {"result": result}

    def plain_params(self, name: str, params: Any) -> Any:
        try:
            return {} if params is None else plain(params, self.limits.nesting)
        except (TypeError, ValueError) as error:
            message = f"{name}(): the arguments are not JSON: {error}."
            raise OlaneError(message, ErrorCode.INVALID_PARAMETERS) from error

    def encode(self, name: str, value: Any) -> Json:
        try:
            text = to_json(value, self.limits.nesting)
            self.limits.check_size("it", text, "result_bytes")
        except Exception as error:  # a value's own properties and serialisers run here
            raise OlaneError(
                f"{name}() ran, and must not be called again for this. "
                f"Its result cannot be recorded: {describe(error).removesuffix('.')}.",
                ErrorCode.INVALID_RESPONSE,
            ) from error
        return text

    async def invoke(self, target: Target, keywords: dict[str, Any], call: Call) -> Any:
        """Run the tool. Whatever it raises leaves as an `OlaneError`."""
        tool = target.tool
        if tool.requires_approval and not call.approved:
            raise OlaneError(f"{tool.name}() needs an approval.", ErrorCode.NOT_AUTHORIZED)
        if name := tool.signature.call_parameter:
            keywords = keywords | {name: call}
        try:
            work = tool.function(**keywords) if tool.is_async else self._in_thread(tool, keywords)
            return await (work if tool.timeout is None else _within_timeout(tool, work))
        except OlaneError:
            raise
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            if isinstance(error, asyncio.CancelledError) and being_cancelled():
                raise
            raise OlaneError(describe(error), ErrorCode.UNKNOWN) from error

    async def _in_thread(self, tool: Tool, keywords: dict[str, Any]) -> Any:
        # asyncio's own pool is so small that a few blocked tools would stall every other lane.
        self._threads = self._threads or ThreadPoolExecutor(1024, "olane-tool")
        value = await asyncio.get_running_loop().run_in_executor(
            self._threads, contextvars.copy_context().run, _call_sync, tool.function, keywords
        )
        return await value if inspect.isawaitable(value) else value


def being_cancelled() -> bool:
    """Whether this task was told to stop, as against having awaited something that was."""
    task = asyncio.current_task()
    return task is not None and task.cancelling() > 0


def _call_sync(function: Callable[..., Any], keywords: dict[str, Any]) -> Any:
    try:
        return function(**keywords)
    except StopIteration as error:  # a future cannot carry it, and would never finish
        raise OlaneError(describe(error), ErrorCode.UNKNOWN) from error


async def _within_timeout(tool: Tool, work: Any) -> Any:
    try:
        async with asyncio.timeout(tool.timeout) as deadline:
            return await work
    except TimeoutError:
        if not deadline.expired():
            raise
        message = f"{tool.name}() did not finish within {tool.timeout:g} s."
        if tool.read_only:
            raise OlaneError(message, ErrorCode.TIMEOUT) from None
        raise UnknownOutcomeError(f"{message} It may still have taken effect.") from None
