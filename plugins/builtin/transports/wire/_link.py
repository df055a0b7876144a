"""One connection, on which either end may make requests."""

import asyncio
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, TypeAlias

from olane import ErrorCode, Limits, OlaneError, UnknownOutcomeError
from olane.kit import NotSentError, redacted_message
from olane.plugins.transports.wire import _frames
from olane.plugins.transports.wire._frames import Request

__all__ = ["Link", "Request"]

# It returns the JSON text of the answer. It may refuse by raising before it returns its awaitable.
Handler: TypeAlias = Callable[["Link", Request], Awaitable[str]]
_TICK_SECONDS = 0.25
_WINDOW = 512
_STALLED_TICKS = 120
_PIECE_CHARACTERS = 2**21


class Link(ABC):
    """A subclass moves the bytes: it implements `write`, and calls `received` and `lost`."""

    congested = False
    """Whether the peer is behind with reading, so that what may be dropped should be."""

    limit_name = "Limits.call_bytes"
    """What sets `max_bytes`, for errors."""

    def __init__(self, peer: str, caller: str, handler: Handler, limits: Limits) -> None:
        self.peer = peer
        self.caller = caller
        self.max_bytes = limits.call_bytes
        self.gone: str | None = None
        self.listeners: dict[int, Callable[[Request], Any]] = {}  # by the id of our request
        self.serving: dict[asyncio.Task[None], Request] = {}
        self._handler, self._limits = handler, limits
        self._loop = asyncio.get_running_loop()
        self._pending: dict[int, asyncio.Future[Any]] = {}
        self._pieces: dict[int, list[str]] = {}  # of the answers to our requests, by id
        self._queue: deque[asyncio.Future[None]] = deque()
        self._last_id = self._in_window = self._silent = self._stalled = 0
        self._ticking = False
        self._last_read: Any = None  # the id of the peer's last request

    @abstractmethod
    def write(self, data: bytes) -> None:
        """Send or queue one frame, in order, without blocking. If that cannot be, call `lost`."""

    def on_idle(self) -> None:  # noqa: B027
        """Nothing is pending in either direction."""

    @property
    def idle(self) -> bool:
        return not (self._pending or self.serving)

    def notify(self, method: str, params: Any = None) -> None:
        if not self.gone:
            self.write(_frames.request({"method": method, "params": params}))

    async def enter_window(self) -> None:
        """Wait until few enough calls are in flight. Follow it with `leave_window`."""
        if self._in_window < _WINDOW and not self.gone:
            self._in_window += 1
            return
        self._check_alive()
        self._queue.append(turn := self._loop.create_future())
        try:
            await turn
        except asyncio.CancelledError:
            if turn.done() and not turn.cancelled() and not turn.exception():
                self.leave_window()
            raise

    def leave_window(self) -> None:
        self._stalled = 0
        while self._queue:
            if not (turn := self._queue.popleft()).done():
                return turn.set_result(None)
        self._in_window -= 1
        return None

    async def request(
        self, message: Request, listener: Callable[[Request], Any] | None = None
    ) -> Any:
        """The answer's data. `listener` gets the frames that the peer sends `for` this request."""
        self._check_alive()
        message["id"] = number = self._last_id = self._last_id + 1
        self._check_size("The request", data := _frames.request(message))
        self._pending[number] = answer = self._loop.create_future()
        if listener:
            self.listeners[number] = listener
        if not self._ticking:
            self._ticking, self._silent = True, 0
            self._loop.call_later(_TICK_SECONDS, self._tick)
        try:
            self.write(data)
            return await answer
        finally:
            self.listeners.pop(number, None)
            self._pieces.pop(number, None)
            if self._pending.pop(number, None):
                self.notify("rpc.cancel", {"id": number})
            if self.idle:
                self.on_idle()

    async def send_ahead(self, request: Request, text: str) -> str:
        """For an answer that holds files, which no frame may fit. Returns what is left to send."""
        # A character takes up to four bytes.
        size = min(self.max_bytes // 5, _PIECE_CHARACTERS)
        if len(text) <= size or request.get("meta", {}).get("pieces") is not True:
            return text
        for start in range(0, len(text), size):
            params = {"for": request["id"], "text": text[start : start + size]}
            await self.request({"method": "rpc.piece", "params": params})
        return "null"

    def abort(self, number: int, error: BaseException) -> None:
        """Make a pending request raise this, and cancel it at the peer."""
        if (answer := self._pending.get(number)) and not answer.done():
            answer.set_exception(error)

    def _check_size(self, what: str, frame: bytes, code: ErrorCode | None = None) -> None:
        if len(frame) > self.max_bytes:
            limit = f"{self.max_bytes:,} bytes ({self.limit_name})"
            message = f"{what} is over the limit of {limit}."
            if b'"base64":' in frame:
                message += f" It has {len(frame):,}, since its files take a third more as base64."
            raise OlaneError(message, code)

    def _check_alive(self) -> None:
        if self.gone:
            raise self._not_sent()

    def _not_sent(self) -> OlaneError:
        return NotSentError(f"{self.peer} {self.gone}. The call was not sent.")

    def _tick(self) -> None:
        # Ticks are counted, not seconds, so that our own pauses are not blamed on the peer.
        self._silent += 1
        self._stalled += 1
        if not self._pending:
            self._ticking = False
            return
        self._loop.call_later(_TICK_SECONDS, self._tick)
        if self._silent * _TICK_SECONDS > self._limits.silence_seconds:
            self.lost(
                f"has been silent for {self._limits.silence_seconds:g} s (Limits.silence_seconds)"
            )
        elif self._silent > 1 and not self.congested:
            self.write(_frames.request({"id": 0, "method": "rpc.ping"}))
        if self._stalled > _STALLED_TICKS:
            message = f"{self.peer} is finishing none of our {_WINDOW} calls. This was not sent."
            self._refuse_queue(lambda: OlaneError(message, ErrorCode.CONNECTION_LIMIT_REACHED))

    def _refuse_queue(self, error: Callable[[], OlaneError]) -> None:
        while self._queue:
            if not (turn := self._queue.popleft()).done():
                turn.set_exception(error())

    def lost(self, why: str) -> None:
        """The peer is gone. What it asked for runs to its end, since it may be a side effect."""
        if self.gone:
            return
        self.gone, pending, self._pending = why, self._pending, {}
        for answer in pending.values():
            if not answer.done():
                message = (
                    f"{self.peer} {why} before it answered, so the call may have taken effect."
                )
                answer.set_exception(UnknownOutcomeError(message, ErrorCode.RECEIVE_FAILED))
        self._refuse_queue(self._not_sent)

    def say_goodbye(self) -> None:
        """Before closing, so that the peer knows that its later requests did not run."""
        if self._last_read is not None:
            self.notify("rpc.goodbye", {"last": self._last_read})

    def _fail_unread(self, last: int) -> None:
        for number in [number for number in self._pending if number > last]:
            if not (answer := self._pending.pop(number)).done():
                answer.set_exception(NotSentError(f"{self.peer} closed. The call did not run."))

    def received(self, data: bytes) -> None:
        self._silent, message = 0, {}
        try:
            self._check_size("The frame", data)
            message = _frames.parse(data, self._limits.nesting)
            if "result" in message:
                self._answered(message)
            elif "address" in message or not self._control(message):
                _frames.check_request(message)
                self._last_read = message["id"]
                work = self._handler(self, message)
                self.serving[self._loop.create_task(self._serve(message["id"], work))] = message
        except OlaneError as error:
            self.write(_frames.failure(message.get("id"), error))
        if self.idle:
            self.on_idle()

    def _answered(self, message: Request) -> None:
        outcome, number = _frames.outcome(message["result"]), message.get("id")
        if outcome is None and number in self._pieces:
            outcome = _frames.joined(self._pieces.pop(number), self._limits.nesting)
        if number is None and isinstance(outcome, OlaneError):
            # It could not even read the id, so any of our calls may be the one.
            self.lost(f"refused a frame ({outcome.message.removesuffix('.')})")
        elif (answer := self._pending.pop(number, None)) and not answer.done():  # type: ignore[arg-type]
            (answer.set_exception if isinstance(outcome, OlaneError) else answer.set_result)(
                outcome
            )

    def _control(self, message: Request) -> bool:
        method, params = message.get("method"), message.get("params")
        params = params if isinstance(params, dict) else {}
        if method == "rpc.ping":
            if "id" in message:
                self.write(_frames.success(message["id"], "null"))
        elif method == "rpc.cancel":
            for task, request in self.serving.items():
                if request["id"] == params.get("id"):
                    self._loop.call_soon(task.cancel)  # after its first step, so that it answers
        elif method == "rpc.note":
            if type(number := params.get("for")) is int and number in self.listeners:
                self.listeners[number](message)
        elif method == "rpc.piece":
            self._take_piece(params.get("for"), params.get("text"))
            self.write(_frames.success(message.get("id"), "null"))
        elif method == "rpc.goodbye":
            if type(last := params.get("last")) is int:
                self._fail_unread(last)
            self.lost("closed")
        else:
            return False
        return True

    def _take_piece(self, number: Any, text: Any) -> None:
        if type(number) is not int or number not in self._pending or type(text) is not str:
            raise OlaneError("No request waits for that piece of text.", ErrorCode.INVALID_STATE)
        self._pieces.setdefault(number, []).append(text)

    async def _serve(self, request_id: Any, work: Awaitable[str]) -> None:
        try:
            reply = _frames.success(request_id, await work)
            ran = "The call ran, and must not be made again for this. Its answer"
            self._check_size(ran, reply, ErrorCode.INVALID_RESPONSE)
        except OlaneError as error:
            reply = _frames.failure(request_id, error)
        except asyncio.CancelledError:
            stopped = UnknownOutcomeError(
                "The call was stopped while it ran, so it may have taken effect.",
                ErrorCode.RECEIVE_FAILED,
            )
            reply = _frames.failure(request_id, stopped)
        except Exception as error:
            reply = _frames.failure(
                request_id, OlaneError(f"The request failed: {redacted_message(error)}")
            )
        with suppress(KeyError):
            del self.serving[asyncio.current_task()]  # type: ignore[arg-type]
        if not self.gone:
            self.write(reply)
        if self.idle:
            self.on_idle()
