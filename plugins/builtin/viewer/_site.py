"""The live viewer's routes, behind its guard."""

import asyncio
import json
import re
import secrets
import time
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from typing import Any, Self
from urllib.parse import parse_qsl, urlencode

from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import (
    HTMLResponse,
    PlainTextResponse,
    RedirectResponse,
    Response,
    StreamingResponse,
)
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from olane import ErrorCode, Host, Lane, LaneStatus, OlaneError
from olane.kit import LaneInfo, from_json, redacted_message
from olane.plugins.agents import Broker
from olane.plugins.viewer._pages import content_policy, lane_page, lane_pieces, render
from olane.plugins.viewer._timeline import Family, Timeline

_BY = "the viewer"
_LOOPBACK = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?")  # a tunnel has its own port
_PAGE = 50
_SUB_LANES = 50
_CHARACTERS = 20_000
_MESSAGES = 200
_SEARCH_SECONDS = 3
_UPDATE_SECONDS = 0.2


class Site:
    """The token is the first part of every path. A cookie would go to every port of the machine."""

    def __init__(self, host: Host) -> None:
        self.root = f"/{secrets.token_urlsafe(24)}/"
        self._host, self._broker = host, Broker()
        # A lane that nobody runs cannot record an answer, and the page should still show it.
        pages = {
            "": self._lanes,
            "waiting": self._waiting,
            "sessions": self._sessions,
            "threads/{id}": self._thread,
            "lanes/{ref}": self._lane,
            "lanes/{ref}/live": self._live,
        }
        self._app = Starlette(
            routes=[
                *(Route(self.root + path, page) for path, page in pages.items()),
                Route(self.root + "lanes/{ref}", self._act, methods=["POST"]),
            ],
            exception_handlers={OlaneError: self._error},
            max_body_size=host.router.limits.input_bytes,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._broker.close()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(scope)
        await (PlainTextResponse(refusal, 403) if refusal else self._app)(scope, receive, send)

    def _refusal(self, scope: Scope) -> str | None:
        headers = Headers(scope=scope)
        host, origin = headers.get("host", ""), headers.get("origin")
        if not _LOOPBACK.fullmatch(host):
            return "The viewer answers only to 127.0.0.1 and localhost."
        if origin != f"http://{host}" and (origin or scope["method"] not in ("GET", "HEAD")):
            return "The viewer answers only to its own pages."
        given = f"{scope['path']}/"[: len(self.root)].encode(errors="replace")
        if not secrets.compare_digest(given, self.root.encode()):
            return "Open the whole URL that `olane view` printed. It changes at each start."
        return None

    def _html(self, html: str, status: int = 200) -> Response:
        headers = {
            "content-security-policy": f"{content_policy()}; frame-ancestors 'none'",
            "referrer-policy": "same-origin",
            "cache-control": "no-store",
        }
        return HTMLResponse(html, status, headers)

    def _values(self, request: Request) -> dict[str, Any]:
        most = None if request.query_params.get("whole") else _CHARACTERS
        return {"root": self.root, "most": most}

    def _page(self, request: Request, name: str, **values: Any) -> Response:
        return self._html(render(name, **self._values(request), **values))

    async def _error(self, request: Request, error: Exception) -> Response:
        status = 404 if getattr(error, "code", None) is ErrorCode.NOT_FOUND else 400
        return self._html(render("error", root=self.root, message=redacted_message(error)), status)

    async def _lanes(self, request: Request) -> Response:
        asked = {name: request.query_params.get(name, "").strip() for name in ("q", "status")}
        before = request.query_params.get("before") or None
        found, last = await self._search(asked["q"], asked["status"] or None, before)
        older = last and "?" + urlencode(asked | {"before": last})
        live = not (before or asked["q"])
        values = {"found": found, "older": older, "statuses": LaneStatus, "live": live}
        return self._page(request, "lanes", **asked, **values)

    async def _search(
        self, text: str, status: str | None, before: str | None
    ) -> tuple[list[LaneInfo], str | None]:
        """A page of matches, and where to go on from. A store has no search, so this scans."""
        matches, deadline = _matcher(text), time.monotonic() + _SEARCH_SECONDS
        found: list[LaneInfo] = []
        limit = 2000 if text else _PAGE + 1
        while batch := await self._host.lanes.list(status=status, before=before, limit=limit):
            found += filter(matches, batch)
            if len(found) > _PAGE:
                return found[:_PAGE], found[_PAGE - 1].id
            if len(batch) < limit:
                break
            before = batch[-1].id
            if time.monotonic() > deadline:
                return found, before
        return found, None

    async def _waiting(self, request: Request) -> Response:
        found, last = await self._search("", "waiting", request.query_params.get("before") or None)
        lanes = [Timeline(self._host.store, info) for info in found]
        await asyncio.gather(*(lane.read() for lane in lanes))
        waits = [(lane, wait) for lane in lanes for wait in lane.open_waits()]
        older = last and "?" + urlencode({"before": last})
        return self._page(request, "waiting", found=waits, older=older)

    async def _family(self, request: Request) -> Family:
        info = await self._host.lanes.info(request.path_params["ref"])
        family = Family(self._host.store, info, _SUB_LANES)
        await family.refresh()
        return family

    async def _lane(self, request: Request) -> Response:
        return self._html(await lane_page(await self._family(request), **self._values(request)))

    async def _live(self, request: Request) -> Response:
        given = request.query_params.get("settled", "")
        first = int(given) if given.isdecimal() and len(given) < 12 else 0
        updates = self._updates(await self._family(request), first, self._values(request))
        return StreamingResponse(updates, 200, {"cache-control": "no-store"}, "text/event-stream")

    async def _updates(
        self, family: Family, first: int, values: dict[str, Any]
    ) -> AsyncIterator[str]:
        sent: dict[str, str] = {}
        while True:
            pieces = await asyncio.to_thread(lane_pieces, family, first, **values)
            changed = {key: html for key, html in pieces.items() if sent.get(key) != html}
            first, sent = family.root.settled(), pieces
            if changed:
                update = {"pieces": changed, "settled": first, "length": family.length}
                yield f"data: {json.dumps(update | {'ended': family.ended})}\n\n"
            if family.ended:
                return
            await asyncio.sleep(_UPDATE_SECONDS)
            try:
                await family.refresh()
            except OlaneError:
                return  # the page says that it has lost touch, and tries again

    async def _act(self, request: Request) -> Response:
        form = dict(parse_qsl((await request.body()).decode(errors="replace")))
        lane = await self._host.lanes.load(request.path_params["ref"])
        action, wait_id = form.get("action", ""), form.get("wait", "")
        if action == "cancel":
            with suppress(TimeoutError):  # the signal is stored, and a slow owner will find it
                await asyncio.wait_for(asyncio.shield(lane.cancel()), 2)
        else:
            text = form.get("text", "").replace("\r\n", "\n")
            await _answer(lane, wait_id, action, text)
        back = request.headers.get("referer", "")
        ours = back.startswith(request.headers["origin"] + self.root)
        return RedirectResponse(back if ours else f"{self.root}lanes/{lane.id}", 303)

    async def _sessions(self, request: Request) -> Response:
        who = request.query_params.get("who") or None
        sessions = await asyncio.to_thread(self._broker.sessions)
        threads: dict[str, list[Any]] = {}
        for mail in reversed(await asyncio.to_thread(self._broker.log, who=who, last=_MESSAGES)):
            threads.setdefault(mail.thread, []).append(mail)
        sessions.sort(key=lambda session: session.status == "gone")
        return self._page(request, "sessions", sessions=sessions, threads=threads, who=who)

    async def _thread(self, request: Request) -> Response:
        thread = request.path_params["id"]
        if not (mails := await asyncio.to_thread(self._broker.log, thread=thread)):
            raise OlaneError(f"There is no thread {thread!r:.80}.", ErrorCode.NOT_FOUND)
        return self._page(request, "thread", mails=mails)


def _matcher(text: str) -> Callable[[LaneInfo], bool]:
    words = text.casefold().split()

    def matches(info: LaneInfo) -> bool:
        known = f"{info.intent} {info.id} {info.node} {info.cid}".casefold()
        return all(map(known.__contains__, words))

    return matches


async def _answer(lane: Lane, wait_id: str, action: str, text: str) -> None:
    """The wait's id binds the answer to the call and the arguments that the page showed."""
    wait = lane.state.waits.get(wait_id)
    if not wait or wait_id in lane.state.signals or lane.status.ended:
        raise OlaneError("That call no longer waits.", ErrorCode.INVALID_STATE)
    match action:
        case "approve":
            await lane.approve(wait.id, by=_BY)
        case "deny":
            await lane.deny(wait.id, reason=text, by=_BY)
        case "answer":
            await lane.answer(text, wait.id, by=_BY)
        case "retry" | "failed":
            await lane.resolve(wait.id, retry=action == "retry", failed=action == "failed", by=_BY)
        case "result":
            try:
                await lane.resolve(wait.id, result=from_json(text), by=_BY)
            except ValueError as error:
                raise OlaneError(f"The result must be JSON: {error}.") from error
        case _:
            raise OlaneError(f"There is no action {action!r:.80}.")
