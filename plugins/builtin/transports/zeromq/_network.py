"""Listening and dialling: on ipc in the clear, or on TCP under CURVE."""

import asyncio
import socket
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, urlsplit

import zmq
import zmq.utils.z85

from olane import ErrorCode, Limits, OlaneError
from olane.plugins.transports.zeromq import _runtime_dir, keys
from olane.plugins.transports.zeromq._forks import Endpoints
from olane.plugins.transports.zeromq._sockets import Dialled, Listener, Reader, new_socket


class Network:
    """`ipc`, or `tcp://[KEY@]HOST:PORT[?listen=HOST:PORT]`, which says where the leader is."""

    def __init__(self, url: str, limits: Limits) -> None:
        self.limits = limits
        self.is_tcp = url.strip().lower().startswith("tcp")
        if self.is_tcp:
            self._read_url(url.strip())
            self._public, self._secret = keys.own()
        elif url.strip().lower() not in ("ipc", "ipc:", "ipc://"):
            raise OlaneError(
                f"{url!r}: write just ipc. OLANE_HOME says where its sockets are.",
                ErrorCode.NOT_CONFIGURED,
            )
        self._context = zmq.Context()
        self._names: dict[str, str] = {}
        self._gate: Reader | None = None
        self._path: Path | None = None
        self._listener: Listener | None = None
        self._dialled: dict[Dialled, str] = {}  # with their endpoints
        self._endpoints = Endpoints()

    def _read_url(self, url: str) -> None:
        try:
            parts = urlsplit(url)
            query = parse_qs(parts.query, strict_parsing=bool(parts.query))
            listen = urlsplit(f"//{query.pop('listen', [''])[0]}")
            if not parts.hostname or parts.port is None or query or parts.path.strip("/"):
                raise ValueError("a part is missing or unknown")
            self.leader = parts.hostname, parts.port
            self._listen = listen.hostname, listen.port or 0
        except ValueError as error:
            message = f"{url!r} is not tcp://[KEY@]HOST:PORT[?listen=HOST:PORT]: {error}."
            raise OlaneError(message, ErrorCode.NOT_CONFIGURED) from error
        self._leader_key = parts.username and keys.named(parts.username)

    async def _resolve(self, host: str, port: int) -> tuple[Any, ...]:
        try:
            found = await asyncio.get_running_loop().getaddrinfo(
                host, port, type=socket.SOCK_STREAM
            )
        except OSError as error:
            raise OlaneError(
                f"{host} cannot be resolved: {error}.", ErrorCode.FAILED_TO_DIAL_TARGET
            ) from error
        return min(found, key=lambda each: each[0] != socket.AF_INET)

    async def _own_place(self) -> tuple[str, int]:
        """By default, the interface from which the leader is reached, and no other."""
        if self._listen[0]:
            return self._listen[0], self._listen[1]
        family, *_, leader = await self._resolve(*self.leader)
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(leader)  # which only picks a route, and sends nothing
            return probe.getsockname()[0], self._listen[1]

    async def listen(self, handler: Any, *, as_leader: bool = False) -> str:
        """Returns the endpoint."""
        if self.is_tcp:
            endpoint = _tcp(
                (await self._resolve(*(self.leader if as_leader else await self._own_place())))[4]
            )
        else:
            self._path = _runtime_dir.new_socket_path()
            endpoint = f"ipc://{self._path}"
        router = self._socket(zmq.ROUTER, endpoint)
        if self.is_tcp:
            self._open_gate()
            router.curve_server, router.zap_domain, router.zap_enforce_domain = True, b"olane", True
        self._endpoints.listening = {endpoint}
        try:
            router.bind(endpoint)
        except zmq.ZMQError as error:
            router.close()
            self._endpoints.listening = set()
            raise OlaneError(
                f"{endpoint} cannot be listened on: {error.strerror}.", ErrorCode.INVALID_STATE
            ) from error
        self._listener = Listener(
            router, handler, self.limits, lambda key: self._names.get(key, "local")
        )
        if self.is_tcp:
            endpoint = router.last_endpoint.decode()  # with the port that it got
            self._endpoints.listening = {endpoint}
        return endpoint

    def _socket(self, kind: int, endpoint: str) -> Any:
        made = new_socket(self._context, kind, self.limits)
        if self.is_tcp:
            made.ipv6 = "[" in endpoint
            made.curve_publickey, made.curve_secretkey = self._public, self._secret
        return made

    def _open_gate(self) -> None:
        """Without an authenticator, CURVE lets in any key."""
        if self._gate:
            return
        gate = new_socket(self._context, zmq.REP)
        gate.bind("inproc://zeromq.zap.01")

        def decide(frames: list[Any]) -> None:
            version, number, _, _, _, mechanism, *proof = (frame.bytes for frame in frames)
            key = zmq.utils.z85.encode(proof[0]).decode() if mechanism == b"CURVE" else ""
            name = keys.allowed().get(key)
            if name:
                self._names[key] = name
            gate.send_multipart(
                [version, number, b"200" if name else b"400", b"", key.encode(), b""]
            )

        self._gate = Reader(gate, decide)

    async def dial_leader(self, handler: Any) -> Dialled:
        if not self.is_tcp:
            return await self.dial("The leader", _runtime_dir.leader_endpoint(), "", handler)
        endpoint = _tcp((await self._resolve(*self.leader))[4])
        return await self.dial(
            f"The leader at {endpoint}",
            endpoint,
            self._leader_key or self._public.decode(),
            handler,
        )

    async def dial(self, peer: str, endpoint: str, key: str, handler: Any) -> Dialled:
        name = keys.allowed().get(key) if self.is_tcp else "local"
        if not name or not endpoint.startswith("tcp://" if self.is_tcp else "ipc://"):
            lacks = f"its key is not in {keys.folder()}" if self.is_tcp else "it is not on ipc"
            raise OlaneError(f"{peer} is not called, since {lacks}.", ErrorCode.NOT_AUTHORIZED)
        dealer = self._socket(zmq.DEALER, endpoint)
        if self.is_tcp:
            dealer.curve_serverkey = key.encode()
        link = Dialled(dealer, peer, f"o://peer/{name}", handler, self.limits)
        self._dialled = {other: at for other, at in self._dialled.items() if not other.gone}
        self._dialled[link] = endpoint
        self._endpoints.dialled = set(self._dialled.values())
        await link.connect(endpoint)
        return link

    async def close(self) -> None:
        if self._listener:
            await self._listener.close()
        for link in self._dialled:
            link.lost("was left by this host", linger=200)
        if self._gate:
            self._gate.close(0)
        if self._path:
            self._path.unlink(missing_ok=True)
        await asyncio.to_thread(self._context.term)
        self._endpoints.clear()


def _tcp(place: tuple[Any, ...]) -> str:
    host = f"[{place[0]}]" if ":" in place[0] else place[0]
    return f"tcp://{host}:{place[1] or '*'}"
