"""How any call reaches a tool: in this host, or through a transport."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, Protocol

from olane._nodes import typed_calls
from olane._nodes.arguments import BoundCall, bind, final_values
from olane._nodes.call import Call
from olane._nodes.node import Node
from olane._nodes.policy import Policy, needs_approval
from olane._nodes.registry import Registry, Target, prefixes
from olane._nodes.threads import Threads
from olane._nodes.tool import Tool
from olane._nodes.tracer import Tracer, traced
from olane._schema.json import load_payload, to_json, to_jsonable
from olane._values.address import CAPABILITIES, Address
from olane._values.errors import ErrorCode, OlaneError, UnknownOutcomeError, invalid_parameters
from olane._values.forks import check_not_forked
from olane._values.limits import Limits
from olane._values.secrets import redacted_message
from olane.records import Json

_HARMLESS = ("ping", "whoami", "handshake", "receive_stream")


class RemoteNodes(Protocol):
    """The part of a `Transport` that calls need."""

    async def use(
        self, address: str, method: str | None, params: Any, call: Call, timeout: float | None
    ) -> Any: ...

    async def locate(self, address: str) -> Node: ...


class Router:
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.registry = Registry()
        self.threads = Threads()
        self.transport: RemoteNodes | None = None
        self.policies: Sequence[Policy] = ()
        self.tracer: Tracer | None = None
        # Runs a workflow that is called from outside a lane, as a lane. It gives the result.
        self.run_workflow: Callable[[BoundCall, Call], Awaitable[Any]] | None = None
        self.opened_by: int | None = None  # the id of the process in which its host is open
        self._ids = itertools.count(1)

    def check_not_inherited(self) -> None:
        if self.opened_by is not None:
            check_not_forked(self.opened_by)

    async def locate(self, address: str) -> None:
        """Let the registry know of the remote node that serves an address, if one does."""
        registry = self.registry
        if self.transport is None or address in registry.nodes or address == CAPABILITIES:
            return
        address = Address(address)
        if address in registry.nodes:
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
        self.check_not_inherited()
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
        return load_payload(await self.dispatch(target, values, call, timeout))

    async def use_function(
        self, function: Any, arguments: tuple[Any, ...], keywords: Mapping[str, Any], call: Call
    ) -> Any:
        own_node = call.origin.node if call.lane is None and call.origin else call.caller
        target = typed_calls.find_tool(self.registry, function, own_node)
        params = typed_calls.named_arguments(target, arguments, keywords)
        result = await call.use(target.address, target.tool.name, params)
        return typed_calls.as_its_type(target, result)

    async def dispatch(
        self, target: Target, values: Any, call: Call, timeout: float | None = None
    ) -> Json:
        """A call that no lane of this host makes: bind, authorize and invoke, with no journal."""
        return self.encode(target.tool.name, await self.perform(target, values, call, timeout))

    async def perform(self, target: Target, values: Any, call: Call, timeout: float | None) -> Any:
        """As `dispatch`, but the result is not yet JSON."""
        bound = bind(target, values)
        tool = bound.tool
        if not call.approved:
            await self._authorize_client(bound, call)
        if tool.workflow and self.run_workflow and call.origin is None:
            work = self.run_workflow(bound, call)
            return await (_within(timeout, tool, work, call) if timeout else work)
        if tool.before:
            await tool.before(call)
        if not tool.is_async:
            await self.threads.reserve(tool)
        try:
            work = self.invoke(bound, call)
            return await (_within(timeout, tool, work, call) if timeout else work)
        finally:
            if not tool.is_async:
                self.threads.release()

    async def _authorize_client(self, bound: BoundCall, call: Call) -> None:
        """An outside client has nobody to ask, and no policy can lift a tool's flag for it."""
        tool = bound.tool
        asks = False
        if self.policies and not (call.origin or tool.name in _HARMLESS):
            asks = await needs_approval(self.policies, bound, await final_values(bound))
        if asks or tool.requires_approval:
            raise OlaneError(f"{tool.name}() needs an approval.", ErrorCode.NOT_AUTHORIZED)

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
            raise invalid_parameters(f"{name}(): the arguments are not JSON: {error}.") from error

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

    def invoke(self, bound: BoundCall, call: Call, *, trace: bool = True) -> Awaitable[Any]:
        """Run the tool. Whatever it raises leaves as an `OlaneError`.

        For a synchronous tool, the caller has reserved one of the `threads`.
        """
        work = self._invoke(bound.tool, bound.keywords, call)
        if self.tracer and trace:
            return traced(self.tracer.call(bound.address, bound.tool, bound.keywords, call), work)
        return work

    async def _invoke(self, tool: Tool, keywords: dict[str, Any], call: Call) -> Any:
        if name := tool.signature.call_parameter:
            keywords = keywords | {name: call}
        try:
            if tool.is_async:
                work = tool.function(**keywords)
            else:
                work = self.threads.run(tool, keywords, call)
            return await (work if tool.timeout is None else _within(tool.timeout, tool, work, call))
        except OlaneError as error:
            if call.deps is not None:
                error.message = redacted_message(error, call.deps)
                error.args = (error.message,)
            raise
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            if isinstance(error, asyncio.CancelledError) and being_cancelled():
                raise
            message = redacted_message(error, call.deps)
            if isinstance(error, ExceptionGroup) and error.subgroup(UnknownOutcomeError):
                raise UnknownOutcomeError(message) from error
            raise OlaneError(message, ErrorCode.UNKNOWN) from error


def being_cancelled() -> bool:
    """Whether this task was told to stop, as against having awaited something that was."""
    task = asyncio.current_task()
    return task is not None and task.cancelling() > 0


async def _within(seconds: float, tool: Tool, work: Any, call: Call) -> Any:
    try:
        async with asyncio.timeout(seconds) as deadline:
            call.deadline = deadline
            return await work
    except TimeoutError:
        if not deadline.expired():
            raise
        message = f"{tool.name}() did not finish within {seconds:g} s."
        if tool.read_only:
            raise OlaneError(message, ErrorCode.TIMEOUT) from None
        raise UnknownOutcomeError(f"{message} It may still have taken effect.") from None
