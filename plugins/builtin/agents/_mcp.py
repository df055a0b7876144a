"""The MCP server. Each call finds out anew which session it comes from."""

import asyncio
import inspect
from collections.abc import Callable
from importlib.metadata import version
from typing import Annotated, Any

from mcp.server import MCPServer
from mcp.server.mcpserver import Context
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations
from pydantic import Field

from olane import OlaneError
from olane.kit import escape_surrogates, redacted_message
from olane.plugins.agents import _delegation, _framing, _identity
from olane.plugins.agents._broker import Broker
from olane.plugins.agents._session_client import Result, SessionClient
from olane.plugins.agents._wiring import SERVER

Seconds = Annotated[float, Field(ge=0, le=50)]  # Codex gives a call 60
# With these hints Codex does not ask its user before each call. `delegate` goes without them.
_READS = ToolAnnotations(read_only_hint=True, open_world_hint=False)
_WRITES = ToolAnnotations(destructive_hint=False, open_world_hint=False)


class _Tools:
    def __init__(self, broker: Broker, name: str | None) -> None:
        self._broker, self._name = broker, name
        self._delegated: set[asyncio.Task[str]] = set()

    async def list_sessions(self, context: Context[Any, Any]) -> str:
        return await self._do(context, SessionClient.peers)

    async def send(
        self, context: Context[Any, Any], to: str, text: str, id: str | None = None
    ) -> str:
        return await self._do(context, SessionClient.send, to, text, id)

    async def reply(self, context: Context[Any, Any], id: str, text: str) -> str:
        return await self._do(context, SessionClient.reply, id, text)

    async def ask(
        self, context: Context[Any, Any], to: str, text: str, seconds: Seconds = 45
    ) -> str:
        return await self._do(context, SessionClient.ask, to, text, seconds)

    async def inbox(self, context: Context[Any, Any]) -> str:
        return await self._do(context, SessionClient.inbox)

    async def read(self, context: Context[Any, Any], id: str, offset: int = 0) -> str:
        return await self._do(context, SessionClient.read, id, offset)

    async def acknowledge(self, context: Context[Any, Any], ids: list[str]) -> str:
        return await self._do(context, SessionClient.acknowledge, ids)

    async def delegate(
        self, context: Context[Any, Any], address: str, intent: str, seconds: Seconds = 45
    ) -> str:
        return await self._do(context, self._delegate, address, intent, seconds)

    async def _delegate(
        self, client: SessionClient, address: str, intent: str, seconds: float
    ) -> Result:
        asked, work = await _delegation.delegate(self._broker, client.me.address, address, intent)
        self._delegated.add(work)
        work.add_done_callback(self._delegated.discard)
        later = _framing.render("unanswered", note=f"{address} is working on {asked.id}.")
        return await client.reply_within(asked.id, seconds) or Result(None, later)

    async def _do(
        self, context: Context[Any, Any], action: Callable[..., Any], *values: Any
    ) -> str:
        try:
            client = await asyncio.to_thread(
                self._session_client, dict(context.request_context.meta or {})
            )
            if inspect.iscoroutinefunction(action):
                result = await action(client, *values)
            else:
                result = await asyncio.to_thread(action, client, *values)
            await asyncio.to_thread(client.handed_over, result)
        except OlaneError as error:
            raise ToolError(escape_surrogates(redacted_message(error))) from error
        return escape_surrogates(result.text)

    def _session_client(self, meta: dict[str, Any]) -> SessionClient:
        if self._name:
            me = _identity.named(self._broker, self._name) or self._broker.mailbox(self._name)
            return SessionClient(self._broker, me, by_name=True)
        return SessionClient(self._broker, _identity.of_mcp_call(self._broker, meta))


def make_server(broker: Broker, name: str | None) -> MCPServer[Any]:
    instructions = _framing.render("tools", tool="server")
    server: MCPServer[Any] = MCPServer(
        SERVER, instructions=instructions, version=version("olane"), log_level="WARNING"
    )
    tools = _Tools(broker, name)
    offered: dict[str, tuple[Callable[..., Any], ToolAnnotations | None]] = {
        "list": (tools.list_sessions, _READS),
        "send": (tools.send, _WRITES),
        "reply": (tools.reply, _WRITES),
        "ask": (tools.ask, _WRITES),
        "inbox": (tools.inbox, _READS),
        "read": (tools.read, _READS),
        "acknowledge": (tools.acknowledge, _WRITES),
        "delegate": (tools.delegate, None),
    }
    for tool, (function, hints) in offered.items():
        text = _framing.render("tools", tool=tool)
        server.add_tool(function, tool, None, text, hints, structured_output=False)
    return server
