"""An HTTP server inside a host's event loop. The A2A bridge uses it too."""

import asyncio
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, nullcontext
from importlib.util import find_spec
from typing import TYPE_CHECKING

from olane import ErrorCode, OlaneError

if TYPE_CHECKING:
    from starlette.types import ASGIApp, Receive, Scope, Send


def require(extra: str, *modules: str) -> None:
    if not all(map(find_spec, modules)):
        message = f'This needs the extra {extra!r}: pip install ".[{extra}]"'
        raise OlaneError(message, ErrorCode.NOT_CONFIGURED)


@contextmanager
def listening(interface: str, port: int) -> Iterator[socket.socket]:
    family = socket.AF_INET6 if ":" in interface else socket.AF_INET
    try:
        listener = socket.create_server((interface, port), family=family)
    except (OSError, OverflowError) as error:
        message = f"Cannot listen on {interface}, port {port}: {error}."
        raise OlaneError(message, ErrorCode.NOT_CONFIGURED) from error
    with listener:
        # Connections inherit it. asyncio sets it only on sockets that name their protocol.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        yield listener


@asynccontextmanager
async def running(app: "ASGIApp", listener: socket.socket) -> AsyncIterator[None]:
    """Leaves the process's signals and logging alone, and ends open streams when it is left."""
    import uvicorn

    requests: set[asyncio.Timeout] = set()

    async def stoppable(scope: "Scope", receive: "Receive", send: "Send") -> None:
        try:
            async with asyncio.timeout(None) as request:
                requests.add(request)
                await app(scope, receive, send)
        except TimeoutError:
            if not request.expired():
                raise
        finally:
            requests.discard(request)

    def hang_up() -> None:
        for connection in list(server.server_state.connections):
            connection.transport.abort()

    # No access log, since a URL may hold a token.
    config = uvicorn.Config(
        stoppable,
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        timeout_graceful_shutdown=2,
    )
    server = uvicorn.Server(config)
    server.capture_signals = nullcontext  # type: ignore[method-assign,assignment]
    serving = asyncio.create_task(server.serve([listener]))
    try:
        while not (server.started or serving.done()):  # noqa: ASYNC110  (uvicorn has no event)
            await asyncio.sleep(0.005)
        if serving.done():
            serving.result()
        yield
    finally:
        server.should_exit = True
        # First, or a client that is cut off could come back before uvicorn's next tick.
        for accepting in server.servers if server.started else ():
            accepting.close()
        hang_up()
        await asyncio.sleep(0)  # so that uvicorn knows why the answers stop short
        for request in requests:
            request.reschedule(0)
        await serving
        hang_up()  # on one that was still being accepted, which uvicorn would serve for ever
