"""A server at a URL."""

import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

import httpx2
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client

from olane.plugins.mcp._config import ServerConfig

_REFUSALS = (401, 403, 407, 413, 429)


class Refused(httpx2.RequestError):
    """The request was turned away, so no tool ran."""


class SessionLost(Refused):
    """The server does not know our session, as after its restart."""


class Unanswered(httpx2.RequestError):
    """A call got something that is no answer, as from a gateway that gave up waiting."""


NEVER_RAN = (Refused, httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.PoolTimeout)


@asynccontextmanager
async def http_streams(config: ServerConfig, max_bytes: int) -> AsyncIterator[Any]:
    def client(**_: Any) -> httpx2.AsyncClient:
        return httpx2.AsyncClient(
            headers=config.headers,
            timeout=httpx2.Timeout(None, connect=min(10, config.timeout / 2)),
            limits=httpx2.Limits(max_connections=None),
            event_hooks={"response": [partial(_check, max_bytes)] if config.type == "http" else []},
        )

    if config.type == "sse":
        async with sse_client(
            config.url,
            sse_read_timeout=2**31,
            httpx_client_factory=client,  # type: ignore[arg-type]
            max_sse_event_size=max_bytes,
        ) as streams:
            yield streams
        return
    async with (
        client() as http,
        streamable_http_client(
            config.url,
            http_client=http,
            max_sse_event_size=max_bytes,
            keep_open_on_network_error=True,
        ) as streams,
    ):
        yield streams


async def _check(max_bytes: int, response: httpx2.Response) -> None:
    """The SDK gives all these as one error, which says neither the status nor whether it ran."""
    request, status = response.request, response.status_code
    if request.method != "POST":
        return
    said = f"It answered HTTP {status} {httpx2.codes.get_reason_phrase(status)}"
    if status in _REFUSALS:
        raise Refused(f"{said}.{' Check its headers.' * (status in (401, 403))}")
    if status in (400, 404) and "mcp-session-id" in request.headers:
        # The protocol says 404, and many servers say 400.
        body = await response.aread()
        if status == 404 or re.search(rb"(?i)session.?id|not initialized", body):
            raise SessionLost(f"{said}, and no longer knows our session.")
    if int(response.headers.get("content-length", 0)) > max_bytes:
        raise Unanswered(f"It sent over {max_bytes:,} bytes (Limits.result_bytes).")
    if b'"tools/call"' in request.content[:100]:
        kind = response.headers.get("content-type", "").lower()
        is_answer = status != 202 and kind.startswith(("application/json", "text/event-stream"))
        if status >= 500 or status == 408 or (response.is_success and not is_answer):
            raise Unanswered(f"{said}, with no result.")
