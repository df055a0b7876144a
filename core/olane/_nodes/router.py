"""The one path by which any call reaches a tool."""

import asyncio
import contextvars
import inspect
import itertools
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from olane._journal.state import load_payload
from olane._nodes.call import Call
from olane._nodes.policy import Policy, decide
from olane._nodes.registry import Registry, Target, prefixes
from olane._nodes.tool import Tool
from olane._nodes.tracer import Tracer, traced
from olane._nodes.transport import Transport
from olane._schema.json import to_json, to_jsonable
from olane._values.address import CAPABILITIES, Address
from olane._values.errors import ErrorCode, OlaneError, UnknownOutcomeError, redacted_message
from olane._values.limits import Limits
from olane.records import Json

_HARMLESS = ("ping", "whoami", "handshake", "receive_stream")


class Router:
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.registry = Registry()
        self.transport: Transport | None = None
        self.policies: Sequence[Policy] = ()
        self.tracer: Tracer | None = None
        self._ids = itertools.count(1)
        self._threads: ThreadPoolExecutor | None = None

    def close(self) -> None:
        if self._threads:
            self._threads.shutdown(wait=False, cancel_futures=True)
            self._threads = None

    async def locate(self, address: str) -> None:
        """Let the registry know of the remote node that serves an address, if one does."""
        registry = self.registry
        if self.transport is None or address in registry.nodes or address == CAPABILITIES:
            return
        if (address := Address(address)) in registry.nodes:
            return
        try:
            node = await self.transport.locate(address)
        except OlaneError:
            for name in prefixes(address):
                registry.set_remote(name, None)
            if not registry.serves(address):
                raise
        else:
            registry.set_remote(str(node.address), node)

    async def use(
        self,
        address: str,
        method: str | None,
        params: Mapping[str, Any] | None,
        call: Call,
        timeout: float | None = None,
    ) -> Any:
        """Values go through JSON both ways, so a call means the same in one process as in two."""
        if not (method is None or isinstance(method, str)):
            raise OlaneError(f"The method must be a string, got {method!r:.80}.")
        if timeout is not None and not (isinstance(timeout, (int, float)) and timeout > 0):
            raise OlaneError(f"timeout must be a number of seconds above 0, got {timeout!r:.80}.")
        values = self.jsonable_params(method or address, params)
        if self.transport and address not in self.registry.nodes:
            if not self.registry.serves(address):
                return await self.transport.use(address, method, values, call, timeout)
            await self.locate(address)
        target = self.registry.resolve(address, method)
        return load_payload(await self.answer(target, values, call, timeout))

    async def answer(
        self,
        target: Target,
        values: Any,
        call: Call,
        timeout: float | None = None,
    ) -> Json:
        """Check the arguments, run the tool, and encode its result."""
        tool, values = target.tool, target.complete(values)
        keywords = tool.signature.parameters.parse(values, tool.name)
        # A lane has asked its own policies. An outside client has nobody to ask for an approval.
        outside = self.policies and not (call.approved or call.origin or tool.name in _HARMLESS)
        if outside and await decide(self.policies, None, target, to_json(values)) == "ask":
            raise _needs_approval(tool)
        work = self.invoke(target, keywords, call)
        return self.encode(tool.name, await (_within(timeout, tool, work) if timeout else work))

    async def request(self, using: Awaitable[Any]) -> dict[str, Any]:
        """The outcome of a `use` in its JSON-RPC envelope."""
        envelope = {"jsonrpc": "2.0", "id": str(next(self._ids))}
        try:
            return envelope | {"result": {"success": True, "data": await using}}
        except OlaneError as error:
            return envelope | {"result": {"success": False, "error": error.as_json()}}

    def jsonable_params(self, name: str, params: Any) -> Any:
        try:
            return {} if params is None else to_jsonable(params, self.limits.nesting)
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
                f"Its result cannot be recorded: {redacted_message(error).removesuffix('.')}.",
                ErrorCode.INVALID_RESPONSE,
            ) from error
        return text

    def invoke(self, target: Target, keywords: dict[str, Any], call: Call) -> Awaitable[Any]:
        """Run the tool. Whatever it raises leaves as an `OlaneError`."""
        work = self._invoke(target, keywords, call)
        if self.tracer:
            return traced(self.tracer.call(target.address, target.tool, keywords, call), work)
        return work

    async def _invoke(self, target: Target, keywords: dict[str, Any], call: Call) -> Any:
        tool = target.tool
        if tool.requires_approval and not call.approved:
            raise _needs_approval(tool)
        if name := tool.signature.call_parameter:
            keywords = keywords | {name: call}
        try:
            work = tool.function(**keywords) if tool.is_async else self._in_thread(tool, keywords)
            return await (work if tool.timeout is None else _within(tool.timeout, tool, work))
        except OlaneError:
            raise
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            if isinstance(error, asyncio.CancelledError) and being_cancelled():
                raise
            if isinstance(error, ExceptionGroup) and error.subgroup(UnknownOutcomeError):
                raise UnknownOutcomeError(redacted_message(error)) from error
            raise OlaneError(redacted_message(error), ErrorCode.UNKNOWN) from error

    async def _in_thread(self, tool: Tool, keywords: dict[str, Any]) -> Any:
        # asyncio's own pool is so small that a few blocked tools would stall every other lane.
        self._threads = self._threads or ThreadPoolExecutor(1024, "olane-tool")
        value = await asyncio.get_running_loop().run_in_executor(
            self._threads, contextvars.copy_context().run, _call_sync, tool.function, keywords
        )
        return await value if inspect.isawaitable(value) else value


def _needs_approval(tool: Tool) -> OlaneError:
    return OlaneError(f"{tool.name}() needs an approval.", ErrorCode.NOT_AUTHORIZED)


def being_cancelled() -> bool:
    """Whether this task was told to stop, as against having awaited something that was."""
    task = asyncio.current_task()
    return task is not None and task.cancelling() > 0


def _call_sync(function: Callable[..., Any], keywords: dict[str, Any]) -> Any:
    try:
        return function(**keywords)
    except StopIteration as error:  # a future cannot carry it, and would never finish
        raise OlaneError(redacted_message(error), ErrorCode.UNKNOWN) from error


async def _within(seconds: float, tool: Tool, work: Any) -> Any:
    try:
        async with asyncio.timeout(seconds) as deadline:
            return await work
    except TimeoutError:
        if not deadline.expired():
            raise
        message = f"{tool.name}() did not finish within {seconds:g} s."
        if tool.read_only:
            raise OlaneError(message, ErrorCode.TIMEOUT) from None
        raise UnknownOutcomeError(f"{message} It may still have taken effect.") from None
