"""ZeroMQ sockets on the event loop, as links. `zmq.asyncio` would double the round trip."""

import asyncio
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import zmq
from zmq.utils.monitor import parse_monitor_message

from olane import ErrorCode, Limits, OlaneError
from olane.plugins.transports.wire import Link

# Plain integers, since arithmetic on pyzmq's enums is slow.
_EVENTS, _POLLIN, _NOW, _MORE = (
    int(zmq.EVENTS),
    int(zmq.POLLIN),
    int(zmq.DONTWAIT),
    int(zmq.SNDMORE),
)
_BACKLOG, _BURST = 10_000, 32
_CONNECT_SECONDS = 5
Socket = Any


def new_socket(context: Any, kind: int, limits: Limits | None = None) -> Socket:
    socket = context.socket(kind)
    socket.linger = 500
    if limits:
        # A frame over the limit gets an error. ZeroMQ itself hangs up on one far over it.
        socket.maxmsgsize = 2 * limits.call_bytes + 2**20
        socket.heartbeat_ivl, socket.heartbeat_timeout = 10_000, 60_000
    return socket


class Reader:
    """Calls back with each message of a socket."""

    def __init__(self, socket: Socket, on_message: Callable[[list[Any]], None]) -> None:
        self.socket = socket
        self._on_message = on_message
        self._loop = asyncio.get_running_loop()
        self._descriptor = socket.fd
        self._closed = False
        self._loop.add_reader(self._descriptor, self.drain)
        self._loop.call_soon(self.drain)

    def drain(self, most: int = 100) -> None:
        socket = self.socket
        for taken in range(most):
            # Asking is quicker than a read that finds nothing, and slower than one in a burst.
            if self._closed or (taken < 3 and not socket.get(_EVENTS) & _POLLIN):
                return
            try:
                frames = [socket.recv(_NOW, False)]
            except zmq.Again:
                return
            while frames[-1].more:
                frames.append(socket.recv(_NOW, False))
            self._on_message(frames)
        self._loop.call_soon(self.drain)

    def close(self, linger: int | None = None) -> None:
        if not self._closed:
            self._closed = True
            self._loop.remove_reader(self._descriptor)
            self.socket.close(linger)


class _SocketLink(Link):
    """Queues what the socket cannot take yet, so that no frame is dropped.

    Waking ZeroMQ's thread costs more than all the rest of a call. So only the first frame of a turn
    of the loop goes at once, and the others go together.
    """

    _reader: Reader
    _identity: bytes | None = None
    _backlog: deque[bytes] | None = None  # None unless a flush is due

    def write(self, data: bytes) -> None:
        if self.gone:
            return
        if self._backlog is None:
            self._backlog = deque((data,))
            self._loop.call_soon(self._flush)
            self._send_backlog()
            return
        self._backlog.append(data)
        if len(self._backlog) > _BACKLOG:
            self.lost("stopped reading")
        elif len(self._backlog) >= _BURST and not self.congested:
            self._send_backlog()

    def _send_backlog(self) -> None:
        try:
            self._send_all()
        except zmq.Again:
            self.congested = True
        except zmq.ZMQError:
            self.lost("went away")

    def _send_all(self) -> None:
        socket, backlog = self._reader.socket, self._backlog
        while backlog and not self.gone:
            if self._identity:
                socket.send(self._identity, _NOW | _MORE)
            socket.send(backlog[0], _NOW)
            backlog.popleft()

    def _flush(self) -> None:
        self._send_backlog()
        if self._backlog and not self.gone:
            self._loop.call_later(0.002, self._flush)
        else:
            was_congested, self._backlog, self.congested = self.congested, None, False
            if was_congested and self.idle:
                self.on_idle()
        # The descriptor is edge-triggered, and a send may have used the edge up.
        self._reader.drain()

    def lost(self, why: str) -> None:
        with suppress(zmq.ZMQError):
            self._send_all()  # a last answer or a cancellation, say
        super().lost(why)

    def take(self, frames: list[Any]) -> None:
        self.received(frames[0].bytes if len(frames) == 1 else b"A message must be one frame.")


class Accepted(_SocketLink):
    """A peer of a `Listener`. It is forgotten when idle, since ZeroMQ does not say when it goes."""

    def __init__(self, listener: "Listener", identity: bytes, key: str) -> None:
        caller = f"o://peer/{listener.name_of(key)}"
        super().__init__(caller, caller, listener.handler, listener.limits)
        self.key, self.kept = key, False
        self._listener, self._reader, self._identity = listener, listener.reader, identity

    def on_idle(self) -> None:
        if self.gone or not (self.kept or self.congested):
            self._listener.let_go(self)

    def is_there(self) -> bool:
        if not self.gone:
            self._reader.socket.get(_EVENTS)  # which makes the socket take note of who has left
            self.notify("rpc.ping")
            self._send_backlog()
        return not self.gone


class Listener:
    """A ROUTER."""

    def __init__(
        self, socket: Socket, handler: Any, limits: Limits, name_of: Callable[[str], str]
    ) -> None:
        socket.router_mandatory = True
        self.handler, self.limits, self.name_of = handler, limits, name_of
        self._secure = socket.curve_server
        self._links: dict[tuple[bytes, str], Accepted] = {}
        self._sweeping = False
        self.reader = Reader(socket, self._on_message)

    def _on_message(self, frames: list[Any]) -> None:
        # A peer may choose its identity, but not the key that it proved.
        peer = frames[0].bytes, frames[1].get("User-Id") if self._secure else ""
        link = self._links.get(peer)
        if link is None or link.gone:
            link = self._links[peer] = Accepted(self, *peer)
        link.take(frames[1:])

    def let_go(self, _link: Accepted) -> None:
        # In a moment, since a busy peer is idle between any two calls.
        if not self._sweeping:
            self._sweeping = True
            asyncio.get_running_loop().call_later(1, self._sweep)

    def _sweep(self) -> None:
        self._sweeping = False
        for peer, link in list(self._links.items()):
            if link.idle and (link.gone or not (link.kept or link.congested)):
                del self._links[peer]

    async def close(self) -> None:
        if serving := [task for link in self._links.values() for task in link.serving]:
            await asyncio.sleep(0)
            for task in serving:
                task.cancel()
            await asyncio.wait(serving, timeout=1)
        for link in list(self._links.values()):
            link.say_goodbye()
            link.lost("was left by this host")
        self.reader.close()


class Dialled(_SocketLink):
    """A DEALER, for one connection only: after a reconnect, queued calls would be sent blind."""

    def __init__(
        self, socket: Socket, peer: str, caller: str, handler: Any, limits: Limits
    ) -> None:
        super().__init__(peer, caller, handler, limits)
        socket.reconnect_ivl = 2**30
        self.closed = asyncio.Event()
        self._settled = asyncio.Event()
        self._monitor = Reader(socket.get_monitor_socket(), self._on_event)
        self._reader = Reader(socket, self.take)

    async def connect(self, endpoint: str) -> None:
        try:
            self._reader.socket.connect(endpoint)
            await asyncio.wait_for(self._settled.wait(), _CONNECT_SECONDS)
        except (TimeoutError, zmq.ZMQError) as error:
            self.lost(f"cannot be reached ({str(error) or 'it does not answer'})")
        except asyncio.CancelledError:
            self.lost("was left by this host")
            raise
        if self.gone:
            refused = "key" in self.gone
            code = ErrorCode.NOT_AUTHORIZED if refused else ErrorCode.FAILED_TO_DIAL_TARGET
            raise OlaneError(f"{self.peer} {self.gone}.", code)

    def _on_event(self, frames: list[Any]) -> None:
        event = parse_monitor_message([frame.bytes for frame in frames])["event"]
        connected = self._settled.is_set()
        if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            self._settled.set()
        elif event == zmq.EVENT_HANDSHAKE_FAILED_AUTH:
            self.lost("does not allow this host's key")
        elif event in (zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL, zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL):
            secure = self._reader.socket.mechanism == zmq.CURVE
            self.lost(
                "hung up, so it may have another key than the one expected" if secure else "hung up"
            )
        elif event in (zmq.EVENT_DISCONNECTED, zmq.EVENT_CONNECT_RETRIED):
            self._reader.drain(2**30)  # it may have answered just before it went
            self.lost("went away" if connected else "is not listening")

    def lost(self, why: str, linger: int = 0) -> None:
        if not self.gone:
            super().lost(why)
            self._reader.socket.disable_monitor()
            self._monitor.close(0)
            self._reader.close(linger)
            self._settled.set()
            self.closed.set()
