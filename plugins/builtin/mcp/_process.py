"""A server as a child process.

The SDK's own transport leaves a dead server's children running, waits for them if they hold its
pipes, reads a line of any length, and passes standard error on as it is.
"""

import asyncio
import json
import math
import os
import signal
import subprocess
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Any, cast

import anyio
from mcp.client.stdio import get_default_environment
from mcp.shared.message import SessionMessage
from mcp.types import jsonrpc_message_adapter

from olane import ErrorCode, OlaneError
from olane.kit import logger, one_line
from olane.plugins.mcp._config import ServerConfig

_GRACE_SECONDS = 1
# It leads the server's process group. Its input ends only if we die, and then it ends the group.
_KEEPER = "trap '' HUP INT TERM TTIN TTOU; read _; sleep 1; kill -TERM 0; sleep 1; kill -KILL 0"
_LOCALE = ("LANG", "LC_ALL", "LC_CTYPE", "TMPDIR", "TZ")


class Process(asyncio.SubprocessProtocol):
    """`on_end` is told, once, why no more answers will come."""

    def __init__(self, config: ServerConfig, max_bytes: int, on_end: Callable[[str], None]) -> None:
        self._config, self._max_bytes, self._on_end = config, max_bytes, on_end
        self._unfinished = {1: bytearray(), 2: bytearray()}
        self._last_words: deque[str] = deque(maxlen=20)
        self._exited, self._drained = asyncio.Event(), asyncio.Event()
        self._broken = asyncio.Event()
        self._overlong = False

    @asynccontextmanager
    async def streams(self) -> AsyncIterator[Any]:
        async with AsyncExitStack() as stack:
            self._deliver, received = anyio.create_memory_object_stream[SessionMessage](math.inf)
            to_send, outbox = anyio.create_memory_object_stream[SessionMessage](math.inf)
            for stream in (self._deliver, received, to_send, outbox):
                stack.enter_context(stream)
            keeper = subprocess.Popen(  # noqa: ASYNC220  (at once, so that no cancel can lose it)
                ["/bin/sh", "-c", _KEEPER],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env={"PATH": os.defpath},
                process_group=0,
            )
            stack.enter_context(keeper)
            stack.callback(_signal, keeper.pid, signal.SIGKILL)
            await self._spawn(keeper.pid)
            stack.push_async_callback(self._stop, keeper.pid)
            for work in (self._write(outbox), self._watch()):
                stack.callback(asyncio.create_task(work).cancel)
            yield received, to_send

    async def _spawn(self, group: int) -> None:
        config = self._config
        locale = {name: os.environ[name] for name in _LOCALE if name in os.environ}
        try:
            self._transport, _ = await asyncio.get_running_loop().subprocess_exec(
                lambda: self,
                config.command,
                *config.args,
                env=get_default_environment() | locale | config.env,
                cwd=config.cwd or None,
                process_group=group,
            )
        except OSError as error:
            key = "cwd" if config.cwd and error.filename == config.cwd else "command"
            hint = (
                " Arguments belong in 'args'." if key == "command" and " " in config.command else ""
            )
            message = f"Its {key} {getattr(config, key)!r}: {error.strerror}.{hint}"
            raise OlaneError(message, ErrorCode.NOT_CONFIGURED) from None
        self._input = cast(asyncio.WriteTransport, self._transport.get_pipe_transport(0))

    async def _write(self, outbox: AsyncIterator[SessionMessage]) -> None:
        with suppress(anyio.ClosedResourceError):
            async for each in outbox:
                text = each.message.model_dump_json(by_alias=True, exclude_unset=True)
                self._input.write(f"{text}\n".encode())

    async def _watch(self) -> None:
        await self._broken.wait()
        await _briefly(self._drained)  # its last answer, and its last words, may be on their way
        self._on_end(self._why())
        self._deliver.close()

    def _why(self) -> str:
        if self._overlong:
            return f"It sent a line of over {self._max_bytes:,} bytes (Limits.result_bytes)."
        status = self._transport.get_returncode()
        if status is None:
            return f"It closed its input or output.{self.last_words()}"
        how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        return f"It {how}.{self.last_words()}"

    def last_words(self) -> str:
        said = " | ".join(self._last_words)
        return f" Its last words: {said[-1500:]}" if said else ""

    async def _stop(self, group: int) -> None:
        try:
            self._input.close()
            await _briefly(self._exited)
            _signal(group, signal.SIGTERM)
            await _briefly(self._drained)
        finally:
            _signal(group, signal.SIGKILL)
            await _briefly(self._exited)
            if self._input.get_write_buffer_size():
                self._input.abort()
            self._transport.close()
            await _briefly(self._drained)

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        if self._overlong:
            return
        line = self._unfinished[fd]
        *ends, rest = data.split(b"\n")
        for end in ends:
            line += end
            self._line(fd, line)
        line += rest
        if len(line) > self._max_bytes:
            self._line(fd, line)

    def _line(self, fd: int, line: bytearray) -> None:
        if len(line) <= self._max_bytes:
            text = line.decode("utf-8-sig", errors="replace")
            if text.strip() and not (fd == 1 and self._is_delivered(text)):
                self._last_words.append(one_line(self._config.secrets.hide(text), 300))
                logger.info("%s: %s", self._config.address, self._last_words[-1])
        elif fd == 1:
            self._overlong = True
            self._broken.set()
        line.clear()

    def _is_delivered(self, text: str) -> bool:
        try:
            # Pydantic's own parser refuses half a surrogate pair, which JavaScript servers send.
            message = jsonrpc_message_adapter.validate_python(json.loads(text), by_name=False)
        except (ValueError, RecursionError):
            return False
        with suppress(anyio.ClosedResourceError, anyio.BrokenResourceError):
            self._deliver.send_nowait(SessionMessage(message))
        return True

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        if fd:
            self._line(fd, self._unfinished[fd])
        if fd != 2:
            self._broken.set()

    def process_exited(self) -> None:
        self._exited.set()
        self._broken.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self._drained.set()

    @property
    def is_broken(self) -> bool:
        return self._broken.is_set()


def _signal(group: int, number: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(group, number)


async def _briefly(event: asyncio.Event) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(_GRACE_SECONDS):
            await event.wait()
