"""A host's side: it registers its nodes with the leader, and then deals with its peers directly."""

import asyncio
import os
import socket
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from olane import ErrorCode, Host, OlaneError, UnknownOutcomeError
from olane.kit import logger
from olane.plugins.transports.wire import Link, WireTransport
from olane.plugins.transports.zeromq._network import Network
from olane.plugins.transports.zeromq._runtime_dir import Claim
from olane.plugins.transports.zeromq._sockets import Dialled

_RETRY_SECONDS = 0.2
_LEADER_SECONDS = 3


class ZeroMQTransport(WireTransport):
    def __init__(self, url: str = "ipc") -> None:
        super().__init__()
        self._url = url
        self._network: Network | None = None

    async def open(self, host: Host) -> None:
        await super().open(host)
        self._network = Network(self._url, host.router.limits)
        self._endpoint: str | None = None
        self._claims: dict[str, Claim] = {}
        self._unregistered: dict[str, str] = {}  # with the last refusal of each
        self._leader: Dialled | None = None
        self._peers: dict[str, Dialled] = {}
        self._locks = {name: asyncio.Lock() for name in ("listen", "leader")}
        self._dialling: dict[str, asyncio.Task[Dialled]] = {}

    async def close(self) -> None:
        await super().close()
        if network := self._network:
            self._network = None
            await network.close()

    @property
    def _net(self) -> Network:
        if self._network is None:
            raise OlaneError("The host is closed.", ErrorCode.INVALID_STATE)
        return self._network

    def directory_is_up(self) -> bool:
        return bool(self._leader and not self._leader.gone)

    async def _tell_leader(self, method: str, **params: Any) -> Any:
        async with self._locks["leader"]:
            if self._leader is None or self._leader.gone:
                self._leader = await self._net.dial_leader(self.server.handle)
                self._unregistered = dict.fromkeys(self._claims, "") | self._unregistered
        try:
            return await self._leader.request({"method": method, "params": params})
        except UnknownOutcomeError as error:  # asking the directory again is harmless
            raise OlaneError("The leader went away.", ErrorCode.FAILED_TO_DIAL_TARGET) from error

    async def _ask_leader(self, method: str, **params: Any) -> Any:
        """Wait a little for a leader, since processes may start in any order."""
        deadline = asyncio.get_running_loop().time() + _LEADER_SECONDS
        while True:
            try:
                return await self._tell_leader(method, **params)
            except OlaneError as error:
                if error.code is not ErrorCode.FAILED_TO_DIAL_TARGET:
                    raise
                if asyncio.get_running_loop().time() > deadline:
                    raise OlaneError(
                        f"No leader answers. {error} Start one with `olane leader`.", error.code
                    ) from error
            await asyncio.sleep(_RETRY_SECONDS / 2)

    async def register(self, address: str) -> None:
        # The lock keeps one home's processes apart even while there is no leader to ask.
        claim = Claim(address)
        try:
            async with self._locks["listen"]:
                if self._endpoint is None:
                    self._endpoint = await self._net.listen(self.server.handle)
                    self.in_background(self._stay_registered())
            await self._enter(address)
        except BaseException:
            claim.release()
            raise
        self._claims[address] = claim

    async def _enter(self, address: str) -> None:
        owner = f"process {os.getpid()} on {socket.gethostname()}"
        try:
            await self._tell_leader(
                "rpc.register", address=address, endpoint=self._endpoint, owner=owner
            )
            self._unregistered.pop(address, None)
        except OlaneError as error:
            if error.code is not ErrorCode.FAILED_TO_DIAL_TARGET:
                raise
            self._unregistered.setdefault(address, "")

    async def _stay_registered(self) -> None:
        while True:
            await asyncio.sleep(_RETRY_SECONDS)
            due = self._unregistered if self.directory_is_up() else self._claims
            for address in [each for each in due if each in self._claims]:
                try:
                    await self._enter(address)
                except OlaneError as error:
                    if self._unregistered.get(address) != error.message:
                        logger.error("%s", error)
                    self._unregistered[address] = error.message
                if not self.directory_is_up():
                    break

    async def unregister(self, address: str) -> None:
        self._unregistered.pop(address, None)
        if claim := self._claims.pop(address, None):
            try:
                if self.directory_is_up():
                    with suppress(OlaneError, TimeoutError):
                        await asyncio.wait_for(
                            self._tell_leader("rpc.unregister", address=address), 1
                        )
            finally:
                claim.release()

    async def addresses(self) -> Sequence[str]:
        return list(await self._ask_leader("rpc.list"))

    async def look_up(self, address: str) -> tuple[str, Link]:
        found = await self._ask_leader("rpc.lookup", address=address)
        endpoint = found["endpoint"]
        self._peers = {place: link for place, link in self._peers.items() if not link.gone}
        if endpoint in self._peers:
            return found["address"], self._peers[endpoint]
        if endpoint not in self._dialling:
            self._dialling[endpoint] = self.in_background(self._dial(found))
        return found["address"], await asyncio.shield(self._dialling[endpoint])

    async def _dial(self, found: dict[str, Any]) -> Dialled:
        """In one step the link goes from being dialled to being known, so none is made twice."""
        endpoint, peer = found["endpoint"], f"The host of {found['address']}"
        try:
            link = await self._net.dial(peer, endpoint, found["key"], self.server.handle)
            self._peers[endpoint] = link
            return link
        finally:
            del self._dialling[endpoint]
