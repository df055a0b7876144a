"""A remote node as a local one, so that reach, policy and the journal treat both alike."""

import time
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any

from attrs import evolve

from olane import Call, ErrorCode, Node, OlaneError, tool
from olane.kit import Schema
from olane.plugins.transports.wire._server import flags_of

Forward = Callable[[str, str, Any, Call, list[bool]], Awaitable[Any]]
Preview = Callable[[str, str, Any], Awaitable[Any]]


class RemoteNode(Node):
    # The remote node's own take their place.
    ping = whoami = handshake = None  # type: ignore[assignment]

    def __init__(self, described: dict[str, Any], forward: Forward, preview: Preview) -> None:
        address = described["address"]
        tools = [_tool(address, name, each, forward) for name, each in described["methods"].items()]
        super().__init__(address, tools=tools, description=described["description"])
        for name, each in self.olane_tools.items() if described.get("previews") else ():
            self.olane_tools[name] = evolve(each, preview=partial(preview, address, name))
        self._methods_read = described["methods"]
        self.read_at = time.monotonic()
        self.paths: dict[str, tuple[str, Mapping[str, Any]]] = {}

    def still_fits(self, described: dict[str, Any]) -> bool:
        self.read_at = time.monotonic()
        return (described["methods"], described["description"]) == (
            self._methods_read,
            self.description,
        )

    def learn(self, path: str, method: str, params: Mapping[str, Any]) -> None:
        if len(self.paths) >= 1024:
            del self.paths[next(iter(self.paths))]
        self.paths[path] = method, params

    def resolve_path(self, path: str) -> tuple[str, Mapping[str, Any]]:
        if path not in self.paths:
            raise OlaneError(f"{self.address}/{path} has not been located.", ErrorCode.NOT_FOUND)
        return self.paths[path]


def _tool(address: str, name: str, described: dict[str, Any], forward: Forward) -> Any:
    async def remote(arguments: Any, call: Call) -> Any:
        return await forward(address, name, arguments, call, flags_of(described))

    return tool(
        remote,
        name=name,
        description=described["description"],
        schema=Schema(described["parameters"], lambda values: {"arguments": values}),
        read_only=described["readOnly"],
        idempotent=described["idempotent"],
        requires_approval=described["requiresApproval"],
        hidden=described.get("hidden", False),
        workflow=described.get("workflow", False),
    )
