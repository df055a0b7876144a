"""A response of server-sent events."""

import asyncio
import time
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing, suppress
from typing import Any

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

KEEP_ALIVE_SECONDS = 10.0
_HEADERS = {"cache-control": "no-store, no-transform", "x-accel-buffering": "no"}


def as_lines(events: Iterable[dict[str, Any]]) -> bytes:
    """JSON has no bare line breaks, so no text can pose as an event."""
    return b"".join(b"data: " + msgspec.json.encode(event) + b"\n\n" for event in events)


class EventStream(Response):
    """Unlike Starlette's own, it closes its source as soon as the client has gone."""

    media_type = "text/event-stream"

    def __init__(self, source: AsyncGenerator[bytes, None], headers: dict[str, str]) -> None:
        """An empty piece from `source` is a chance to send a keep-alive."""
        self._source = source
        self.status_code = 200
        self.background = None
        self.init_headers(_HEADERS | headers)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        sending = asyncio.create_task(self._send_all(send))
        listening = asyncio.create_task(_until_disconnected(receive))
        try:
            await asyncio.wait([sending, listening], return_when=asyncio.FIRST_COMPLETED)
        finally:
            sending.cancel()
            listening.cancel()
            await asyncio.wait([sending, listening])
        if not sending.cancelled():
            with suppress(OSError):  # how a server says that the client has gone
                sending.result()

    async def _send_all(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        sent_at = time.monotonic()
        async with aclosing(self._source) as source:
            async for piece in source:
                if piece or time.monotonic() - sent_at >= KEEP_ALIVE_SECONDS:
                    body = piece or b": keep-alive\n\n"
                    await send({"type": "http.response.body", "body": body, "more_body": True})
                    sent_at = time.monotonic()
        await send({"type": "http.response.body", "body": b""})


async def _until_disconnected(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
