"""One connection to a server, from its start to its end."""

import asyncio
import contextvars
from contextlib import AsyncExitStack
from importlib.metadata import version

from mcp import Client, MCPError, types
from pydantic import ValidationError

from olane import ErrorCode, OlaneError
from olane.kit import redacted_message
from olane.plugins.mcp._config import ServerConfig
from olane.plugins.mcp._http import Refused, Unanswered, http_streams
from olane.plugins.mcp._process import Process

_CLOSE_SECONDS = 5
_MAX_PAGES = 1000


class Connection:
    """The SDK's client must be left in the task that entered it, so one task holds it."""

    client: Client
    tools: list[types.Tool]

    def __init__(self, config: ServerConfig, max_bytes: int) -> None:
        self._config, self._max_bytes = config, max_bytes
        self._process: Process | None = None
        self._ready, self._ending = asyncio.Event(), asyncio.Event()
        self.why_ended = ""
        # A lane may be what starts it, and it outlives that lane.
        self.task = asyncio.create_task(self._hold(), context=contextvars.Context())

    @property
    def is_over(self) -> bool:
        broken = self._ready.is_set() and self._process and self._process.is_broken
        return self._ending.is_set() or bool(broken)

    async def wait_until_ready(self) -> None:
        await self._ready.wait()
        if not hasattr(self, "tools"):
            why = self._config.secrets.hide(self.why_ended)
            message = f"The MCP server {self._config.name!r} did not start. {why}"
            raise OlaneError(message, ErrorCode.FAILED_TO_DIAL_TARGET)

    def end(self, why: str) -> None:
        self.why_ended = self.why_ended or why
        self._ending.set()

    async def close(self) -> None:
        self.end("It was stopped.")
        if not self._ready.is_set():
            self.task.cancel()
        await asyncio.wait([self.task])
        self._ready.set()

    async def _hold(self) -> None:
        config = self._config
        try:
            with config.secrets.hidden_in_logs():
                async with asyncio.timeout(config.startup) as deadline, AsyncExitStack() as stack:
                    self.client = await self._connect(stack)
                    self.tools = await _list_tools(self.client)
                    deadline.reschedule(None)
                    self._ready.set()
                    await self._ending.wait()
                    deadline.reschedule(asyncio.get_running_loop().time() + _CLOSE_SECONDS)
        except Exception as error:
            late = f"It did not answer within {config.startup:g} s (startupSeconds)."
            said = self._process.last_words() if self._process else ""
            self.end((late if deadline.expired() else explain(error)) + said)
        finally:
            self.end("It was stopped.")
            self._ready.set()

    async def _connect(self, stack: AsyncExitStack) -> Client:
        # The SDK would ask `server/discover` first, and that crashes servers on its old releases.
        if self._config.type != "http":
            try:
                return await stack.enter_async_context(self._client("legacy"))
            except* MCPError:
                if self._ending.is_set():  # it has died, and not just refused the old handshake
                    raise
        return await stack.enter_async_context(self._client("auto"))

    def _client(self, mode: str) -> Client:
        config, max_bytes = self._config, self._max_bytes
        self._process = Process(config, max_bytes, self.end) if config.command else None
        return Client(
            self._process.streams() if self._process else http_streams(config, max_bytes),
            mode=mode,
            client_info=types.Implementation(name="olane", version=version("olane")),
            # A result that misses its schema still comes from a call that ran.
            validate_tool_results=False,
            message_handler=self._on_message,
            cache=None,
        )

    async def _on_message(self, message: object) -> None:
        if isinstance(message, Exception) and self._config.type == "sse":
            self.end(explain(message))


async def _list_tools(client: Client) -> list[types.Tool]:
    tools: list[types.Tool] = []
    cursor = None
    for _ in range(_MAX_PAGES):
        try:
            page = await client.list_tools(cursor=cursor)
        except MCPError as error:
            if error.code == types.METHOD_NOT_FOUND and not client.server_capabilities.tools:
                return []
            raise
        tools += page.tools
        if not (cursor := page.next_cursor):
            return tools
    raise OlaneError(f"Its list of tools has over {_MAX_PAGES:,} pages.")


def explain(error: BaseException) -> str:
    """A sentence on a failure. It quotes no piece of a message, which may be half a secret."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, MCPError) and error.__cause__:
        error = error.__cause__
    if isinstance(error, ValidationError):
        first = error.errors()[0]
        return f"Its answer is not MCP: {'.'.join(map(str, first['loc']))}: {first['msg']}."
    if isinstance(error, MCPError) and error.code == types.PARSE_ERROR:
        return "Its answer is not MCP."
    ours = isinstance(error, (MCPError, Refused, Unanswered, OlaneError))
    return f"{(str(error) if ours else redacted_message(error)).removesuffix('.')}."
