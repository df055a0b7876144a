"""The leader: a directory of addresses. No call passes through it."""

import asyncio
import os
from contextlib import AsyncExitStack
from typing import Any, Self

from attrs import frozen

from olane import Address, ErrorCode, Limits, OlaneError
from olane.kit import no_node, prefixes, to_json
from olane.plugins.transports.wire import Request
from olane.plugins.transports.zeromq import _runtime_dir
from olane.plugins.transports.zeromq._network import Network
from olane.plugins.transports.zeromq._sockets import Accepted

__all__ = ["Leader"]

# After a restart the directory is empty until the hosts have noticed.
_SETTLING_SECONDS = 1.0


@frozen
class _Entry:
    link: Accepted
    endpoint: str
    owner: str


class Leader:
    """Use it with `async with`. It keeps nothing on disk: hosts register again when it returns."""

    endpoint: str

    def __init__(self, url: str = "ipc") -> None:
        self._url = url
        self._entries: dict[str, _Entry] = {}

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as stack:
            stack.callback(_runtime_dir.Claim("o://leader").release)
            network = Network(self._url, Limits(call_bytes=2**24))
            stack.push_async_callback(network.close)
            self._settled_at = asyncio.get_running_loop().time() + _SETTLING_SECONDS
            self.endpoint = await network.listen(self._answer, as_leader=True)
            _runtime_dir.publish([self.endpoint])
            stack.callback(_runtime_dir.unpublish)
            self._exit = stack.pop_all()
            self._pid = os.getpid()
        return self

    async def __aexit__(self, *_: object) -> None:
        if os.getpid() == self._pid:  # a forked child must not remove its parent's files
            await self._exit.aclose()

    def _live(self, address: str) -> _Entry | None:
        entry = self._entries.get(address)
        if entry and not entry.link.is_there():
            self._entries = {
                name: each for name, each in self._entries.items() if not each.link.gone
            }
            entry.link.on_idle()
            return None
        return entry

    def _addresses(self) -> list[str]:
        for address in list({entry.link: name for name, entry in self._entries.items()}.values()):
            self._live(address)
        return sorted(self._entries)

    def _settling(self) -> bool:
        return asyncio.get_running_loop().time() < self._settled_at

    async def _answer(self, link: Accepted, request: Request) -> str:
        match request.get("method"), request.get("params"):
            case "rpc.register", {
                "address": str(address),
                "endpoint": str(endpoint),
                "owner": str(owner),
            }:
                self._register(str(Address(address)), _Entry(link, endpoint, owner[:200]))
                return "null"
            case "rpc.unregister", {"address": str(address)}:
                if address in self._entries and self._entries[address].link is link:
                    del self._entries[address]
                return "null"
            case "rpc.lookup", {"address": str(address)}:
                return to_json(await self._look_up(Address(address)))
            case "rpc.list", _:
                await asyncio.sleep(self._settled_at - asyncio.get_running_loop().time())
                return to_json(self._addresses())
        raise OlaneError(
            "The leader is a directory. Ask it rpc.lookup, and call the node's own host."
        )

    def _register(self, address: str, entry: _Entry) -> None:
        holder = self._live(address)
        if address == "o://leader" or (
            holder and (holder.endpoint, holder.link.key) != (entry.endpoint, entry.link.key)
        ):
            who = holder.owner if holder else "the leader"
            raise OlaneError(
                f"{address} is already served by {who}, so {entry.owner} cannot have it.",
                ErrorCode.INVALID_STATE,
            )
        entry.link.kept = True
        self._entries[address] = entry

    async def _look_up(self, address: str) -> dict[str, Any]:
        while True:
            for name in prefixes(address):
                if entry := self._live(name):
                    return {"address": name, "endpoint": entry.endpoint, "key": entry.link.key}
            if not self._settling():
                raise no_node(address, self._addresses())
            await asyncio.sleep(0.02)
