"""The ASGI application: its routes, and the checks that every request meets."""

import inspect
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping, Sequence
from contextlib import aclosing
from typing import Any, Literal

import msgspec
from starlette.exceptions import HTTPException
from starlette.middleware.exceptions import ExceptionMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route, Router
from starlette.types import Receive, Scope, Send

from olane import Address, ErrorCode, Host, Lane, Node, OlaneError
from olane.kit import logger, redacted_message
from olane.plugins.frontends._access import Access
from olane.plugins.frontends._ag_ui import AgUi
from olane.plugins.frontends._ai_sdk import AiSdk
from olane.plugins.frontends._event_stream import EventStream, as_lines
from olane.plugins.frontends._following import Follower
from olane.plugins.frontends._history import history
from olane.plugins.frontends._requests import checked_id
from olane.plugins.frontends._threads import Thread

_PROTOCOLS: dict[str, type[AgUi] | type[AiSdk]] = {"ag-ui": AgUi, "ai-sdk": AiSdk}


class FrontEnd:
    """An ASGI application that serves a node's threads in one protocol.

    `authenticate` gets each request, and returns what it may reach, or None to refuse it.
    `client_tools` are those that the browser may run, each with a `name`, a `description` and
    `parameters`. The host must be open while requests are served.
    """

    def __init__(
        self,
        host: Host,
        node: Node | str,
        *,
        protocol: Literal["ag-ui", "ai-sdk"],
        authenticate: Callable[[Request], Access | Awaitable[Access | None] | None],
        client_tools: Sequence[Mapping[str, Any]] = (),
        max_body_bytes: int = 16 * 2**20,
    ) -> None:
        if protocol not in _PROTOCOLS:
            message = f"protocol must be 'ag-ui' or 'ai-sdk', got {protocol!r:.80}."
            raise OlaneError(message, ErrorCode.INVALID_PARAMETERS)
        if not all(isinstance(tool, Mapping) and "name" in tool for tool in client_tools):
            message = 'A client tool is like {"name": ..., "description": ..., "parameters": ...}.'
            raise OlaneError(message, ErrorCode.INVALID_PARAMETERS)
        self._host = host
        self._node = str(node.address if isinstance(node, Node) else Address(node))
        self._protocol = _PROTOCOLS[protocol]
        self._authenticate = authenticate
        self._client_tools = client_tools
        self._max_body_bytes = max_body_bytes
        routes = [
            Route("/", self._run, methods=["POST"]),
            Route("/{thread:path}/stream", self._reconnect, methods=["GET"]),
            Route("/{thread:path}/messages", self._messages, methods=["GET"]),
            Route("/{thread:path}/stop", self._stop, methods=["POST"]),
        ]
        # Not a `Starlette`, so that `request.app` stays the application that this is mounted in.
        self._app = ExceptionMiddleware(Router(routes), {OlaneError: _unavailable})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app(scope, receive, send)

    async def _run(self, request: Request) -> Response:
        access = await self._access(request)
        exchange = self._protocol()
        asked = exchange.read(await self._body(request))
        lane = await self._thread(access, asked.thread).run(asked)
        if lane is None:
            raise HTTPException(400, "The request has no message from the user.")
        return self._stream(exchange, lane, access)

    async def _reconnect(self, request: Request) -> Response:
        access = await self._access(request)
        thread = self._thread(access, request.path_params["thread"])
        lane = await thread.latest()
        if lane is None:
            return Response(status_code=204)
        return self._stream(self._protocol(thread.name), lane, access)

    async def _messages(self, request: Request) -> Response:
        access = await self._access(request)
        turns = request.query_params.get("turns")
        if turns is not None and not (turns.isascii() and turns.isdigit() and len(turns) < 10):
            raise HTTPException(400, "turns must be a whole number.")
        latest = await self._thread(access, request.path_params["thread"]).latest()
        found = await history(self._host, latest, access, None if turns is None else int(turns))
        body = msgspec.json.encode(self._protocol.messages(found))
        headers = {"cache-control": "no-store", "x-content-type-options": "nosniff"}
        return Response(body, media_type="application/json", headers=headers)

    async def _stop(self, request: Request) -> Response:
        access = await self._access(request)
        _check_is_json(request)
        await self._thread(access, request.path_params["thread"]).stop()
        return Response(status_code=204)

    async def _access(self, request: Request) -> Access:
        found = self._authenticate(request)
        access = await found if inspect.isawaitable(found) else found
        if access is None:
            raise HTTPException(401, "You are not signed in.")
        if not isinstance(access, Access):
            kind = type(access).__name__
            raise TypeError(f"authenticate must return an Access or None, got a {kind}.")
        return access

    def _thread(self, access: Access, name: str) -> Thread:
        name = checked_id("thread's id", name)
        return Thread(self._host, self._node, access, name, self._client_tools)

    async def _body(self, request: Request) -> bytes:
        _check_is_json(request)
        body = bytearray()
        try:
            async for piece in request.stream():
                body += piece
                if len(body) > self._max_body_bytes:
                    raise HTTPException(413, f"The request is over {self._max_body_bytes:,} bytes.")
        except ClientDisconnect as error:
            raise HTTPException(400, "The request broke off.") from error
        return bytes(body)

    def _stream(self, exchange: AgUi | AiSdk, lane: Lane, access: Access) -> Response:
        follower = Follower(self._host, lane, access)

        async def pieces() -> AsyncGenerator[bytes, None]:
            yield as_lines(exchange.begin(lane))
            async with aclosing(follower.updates()) as updates:
                async for update in updates:
                    yield as_lines(exchange.encode(update))
            yield exchange.last_line

        return EventStream(pieces(), dict(exchange.headers))


def _check_is_json(request: Request) -> None:
    """A form on another site can send the user's cookies, but not this content type."""
    media_type = request.headers.get("content-type", "").partition(";")[0]
    if media_type.strip().lower() != "application/json":
        raise HTTPException(415, "Send the header Content-Type: application/json.")


async def _unavailable(request: Request, error: Exception) -> Response:
    logger.error("A front end's request failed: %s", redacted_message(error))
    return PlainTextResponse("The service is not available just now. Try again.", 503)
