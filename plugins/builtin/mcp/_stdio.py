"""Serving a client on this process's standard input and output."""

import asyncio
import os
import sys
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any, cast

import anyio
from attrs import frozen
from mcp.server.stdio import stdio_server

from olane import Host, OlaneError
from olane.plugins.mcp._serving import make_server


@frozen
class Stdio:
    """Private copies of the two descriptors, which nothing else in the process can touch."""

    _input: int
    _output: int

    async def serve(self, host: Host) -> None:
        """Answer the client until it leaves."""
        server, lines = make_server(host), _lines(self._input, host.router.limits.call_bytes)
        try:
            with open(self._output, "w", encoding="utf-8", closefd=False) as output:  # noqa: ASYNC230
                async with stdio_server(cast(Any, lines), anyio.wrap_file(output)) as (read, write):
                    await server.run(read, write, server.create_initialization_options())
        except* BrokenPipeError:
            pass
        except* OlaneError as errors:
            raise errors.exceptions[0] from None


@asynccontextmanager
async def claim() -> AsyncIterator[Stdio]:
    """Meanwhile all else, child processes too, reads nothing and writes to standard error."""
    kept = os.dup(0), os.dup(1)
    with open(os.devnull, "rb") as nothing:  # noqa: ASYNC230, PTH123
        os.dup2(nothing.fileno(), 0)
    os.dup2(2, 1)
    try:
        yield Stdio(*kept)
    finally:
        sys.stdout.flush()
        for number, copy in enumerate(kept):
            os.dup2(copy, number)
            os.close(copy)


async def _lines(descriptor: int, max_bytes: int) -> AsyncIterator[str]:
    """The SDK's reader cannot be cancelled, so a signal would wait for the client's next line."""
    loop, lines = asyncio.get_running_loop(), asyncio.Queue[bytes]()

    def read() -> None:
        # RuntimeError means that the loop has closed.
        with suppress(RuntimeError), os.fdopen(os.dup(descriptor), "rb", 2**16) as file:
            while 0 < len(line := file.readline(max_bytes + 1)) <= max_bytes:
                loop.call_soon_threadsafe(lines.put_nowait, line)
            loop.call_soon_threadsafe(lines.put_nowait, line)

    threading.Thread(target=read, name="olane-mcp-input", daemon=True).start()
    while line := await lines.get():
        if len(line) > max_bytes:
            raise OlaneError(
                f"The client sent over {max_bytes:,} bytes at once (Limits.call_bytes)."
            )
        yield line.decode(errors="replace")
