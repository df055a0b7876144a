"""An MCP server as a node."""

import asyncio
from collections import Counter
from collections.abc import Iterator
from typing import Any

import pydantic_core
from mcp import MCPError, types

from olane import Call, ErrorCode, Limits, Node, OlaneError, UnknownOutcomeError, tool
from olane.kit import PROTOCOL, Schema, logger
from olane.plugins.mcp._config import ServerConfig
from olane.plugins.mcp._connection import Connection, explain
from olane.plugins.mcp._http import NEVER_RAN, SessionLost
from olane.plugins.mcp._results import error_text, value_of
from olane.plugins.mcp._serving import CALLER

_NO_ANSWER = (types.CONNECTION_CLOSED, types.REQUEST_TIMEOUT, types.PARSE_ERROR)
_LONGEST_DESCRIPTION = 2000


class McpNode(Node):
    """Its tools are those that the server lists as it starts."""

    def __init__(self, config: ServerConfig, limits: Limits) -> None:
        super().__init__(config.address, description="")
        self._config, self._limits, self._hide = config, limits, config.secrets.hide
        self._connections: list[Connection] = []  # the last is in use; others are still closing
        self._running = False

    async def on_start(self) -> None:
        self._running = True
        try:
            connection = await self._connection()
            said = self._config.description or connection.client.instructions or ""
            # Only now are the tools known.
            super().__init__(
                self.address,
                tools=self._tools(connection.tools),
                description=self._hide(said)[:_LONGEST_DESCRIPTION],
            )
        except BaseException:
            await self.on_stop()
            raise

    async def on_stop(self) -> None:
        self._running = False
        connections, self._connections = self._connections, []
        await asyncio.gather(*(each.close() for each in connections))

    async def _connection(self) -> Connection:
        if not self._running:
            raise OlaneError(f"{self.address} has stopped.", ErrorCode.INVALID_STATE)
        if not self._connections or self._connections[-1].is_over:
            closing = [each for each in self._connections if not each.task.done()]
            self._connections = [*closing, Connection(self._config, self._limits.result_bytes)]
        connection = self._connections[-1]
        await connection.wait_until_ready()
        return connection

    def _tools(self, listed: list[types.Tool]) -> Iterator[Any]:
        counts = Counter(each.name for each in listed)
        for each in listed:
            name = each.name
            while name in PROTOCOL or (name != each.name and name in counts):
                name = f"mcp_{name}"
            try:
                if counts[each.name] > 1:
                    raise ValueError("another tool has its name")
                yield self._tool(name, each)
            except (TypeError, ValueError) as error:
                logger.warning("%s", self._hide(f"{self.address}: leaving out {name!r}: {error}."))

    def _tool(self, name: str, listed: types.Tool) -> Any:
        async def forward(arguments: dict[str, Any], call: Call) -> Any:
            return await self._call(listed, arguments, call)

        shape = Schema.of(self._config.secrets.hide_in_schema(listed.input_schema))
        shape.convert = lambda values: {"arguments": _sendable(values)}
        # `idempotentHint` is not taken: a wrong one would repeat a side effect unasked.
        return tool(
            forward,
            name=name,
            description=self._hide(listed.description or listed.title or ""),
            schema=shape,
            read_only=_is_read_only(listed),
            requires_approval=not _is_read_only(listed),
        )

    async def _call(self, listed: types.Tool, arguments: dict[str, Any], call: Call) -> Any:
        try:
            result = await self._send(listed, arguments)
        except _NotTaken:
            result = await self._send(listed, arguments)
        secrets = self._config.secrets
        if result.is_error:
            text = error_text(result, secrets)
            raise OlaneError(text or f"{listed.name}() failed.", ErrorCode.UNKNOWN)
        may_reach_a_model = call.origin is not None or call.caller == CALLER
        return value_of(result, secrets, with_files=may_reach_a_model)

    async def _send(self, listed: types.Tool, arguments: dict[str, Any]) -> types.CallToolResult:
        connection = await self._connection()
        if _is_read_only(listed) and not any(
            now.name == listed.name and _is_read_only(now) for now in connection.tools
        ):
            message = f"{self.address} has restarted, and has no read-only {listed.name}() now."
            raise OlaneError(message, ErrorCode.INVALID_STATE)
        try:
            async with asyncio.timeout(self._config.timeout):
                return await connection.client.call_tool(listed.name, arguments)
        except Exception as error:
            failure = self._failure(listed, connection, error)
        raise failure  # out here, so that it does not carry an error that may quote a secret

    def _failure(self, listed: types.Tool, connection: Connection, error: Exception) -> OlaneError:
        call, why = f"{listed.name}() at {self.address}", self._hide(explain(error))
        if isinstance(error.__cause__, SessionLost):
            connection.end(why)
            return _NotTaken(f"{call} did not run. {why}", ErrorCode.SEND_FAILED)
        if isinstance(error.__cause__, NEVER_RAN):
            return OlaneError(f"{call} did not run. {why}", ErrorCode.FAILED_TO_DIAL_TARGET)
        if isinstance(error, MCPError) and error.code not in _NO_ANSWER:
            return OlaneError(f"{call} failed: {why}", ErrorCode.UNKNOWN)
        code = ErrorCode.RECEIVE_FAILED
        if isinstance(error, TimeoutError):
            code, why = (
                ErrorCode.TIMEOUT,
                f"It took over {self._config.timeout:g} s (timeoutSeconds).",
            )
        elif self._config.type == "sse" and isinstance(error, MCPError):
            connection.end(why)  # its one stream has closed
        why = self._hide(connection.why_ended) or why
        if _is_read_only(listed):
            return OlaneError(f"{call} gave no result. {why}", code)
        return UnknownOutcomeError(f"{call} gave no result, and may have taken effect. {why}")


class _NotTaken(OlaneError):
    """The server has said that it did not take the call, which a new session may send."""


def _is_read_only(listed: types.Tool) -> bool:
    return bool(listed.annotations and listed.annotations.read_only_hint)


def _sendable(arguments: Any) -> Any:
    if not isinstance(arguments, dict):
        raise ValueError("the arguments must be an object")
    try:
        pydantic_core.to_json(arguments)  # or the SDK would fail later, in a task of its own
    except ValueError as error:
        raise ValueError(f"MCP cannot carry the arguments: {error}") from None
    return arguments
