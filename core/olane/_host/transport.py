"""What a transport must do. `olane.plugins.transports` does most of it for any kind of link."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from olane._engine.options import LaneOptions
from olane._journal.store import Store
from olane._lanes.lane import Lane
from olane._nodes.call import Call, Origin
from olane._nodes.node import Node
from olane._values.errors import ErrorCode, OlaneError

if TYPE_CHECKING:
    from olane._host.host import Host


class Transport(ABC):
    """Joins a host to the nodes of other processes. It never sends a call twice."""

    @abstractmethod
    async def open(self, host: "Host") -> None: ...

    @abstractmethod
    async def close(self) -> None: ...

    @abstractmethod
    async def announce(self, address: str) -> None:
        """Let other processes call this node. Raises if the address has another live owner."""

    @abstractmethod
    async def withdraw(self, address: str) -> None: ...

    @abstractmethod
    async def addresses(self) -> Sequence[str]:
        """Every announced address, sorted."""

    @abstractmethod
    async def use(
        self,
        address: str,
        method: str | None,
        params: Any,
        call: Call,
        timeout: float | None,
    ) -> Any:
        """Raises `UnknownOutcomeError` if the call was sent and no answer will come."""

    @abstractmethod
    async def locate(self, address: str) -> Node:
        """A local node with the tools, schemas and flags of the one that serves this address."""

    @abstractmethod
    async def submit(
        self, intent: str, address: str, options: LaneOptions, origin: Origin | None
    ) -> Lane:
        """Start a lane on a remote node. A sub-lane is returned from this host's own store."""

    def store_of(self, address: str) -> Store:
        """The store of that node's host, to read threads from."""
        message = f"{type(self).__name__} cannot read the store of another host."
        raise OlaneError(message, ErrorCode.NOT_IMPLEMENTED)

    async def cancel(self, address: str, lane_id: str, *, wait: bool) -> None:
        """Cancel a lane in the store of that node's host. Hosts on one store have no need of it."""
        message = f"{type(self).__name__} cannot cancel a lane in another host's store."
        raise OlaneError(message, ErrorCode.NOT_IMPLEMENTED)
