"""Which node has which address."""

from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

from attrs import Factory, frozen

from olane._nodes.node import Node
from olane._nodes.tool import Tool
from olane._values.address import CAPABILITIES, HOST, Address
from olane._values.errors import ErrorCode, OlaneError, did_you_mean


@frozen
class Target:
    """One tool of one node, under the node's one true address."""

    address: str
    tool: Tool
    path_params: Mapping[str, Any] = Factory(dict)

    def complete(self, arguments: Any) -> Any:
        """The arguments with those that the sub-path stands for."""
        if self.path_params and isinstance(arguments, dict):
            return arguments | dict(self.path_params)
        return arguments


@lru_cache(maxsize=1024)
def prefixes(address: str) -> tuple[str, ...]:
    """The names that could serve an address, longest first."""
    parts = Address(address).split("/")
    return tuple("/".join(parts[:length]) for length in range(len(parts), 2, -1))


def no_node(address: str, known: Iterable[str]) -> OlaneError:
    near = did_you_mean(address[4:], (name[4:] for name in known), "o://")
    return OlaneError(f"No node at {address}.{near}", ErrorCode.NOT_FOUND)


class Registry:
    def __init__(self) -> None:
        self.nodes: dict[str, Node] = {}
        self._remote: dict[str, Node] = {}  # as last located
        self.derived: dict[Any, Any] = {}  # what others work out from the nodes, until those change
        self._targets: dict[tuple[str, str | None], Target] = {}

    def check_free(self, node: Node) -> None:
        if node.address in (HOST, CAPABILITIES):
            raise OlaneError(f"{node.address} is reserved. Give the node another address.")
        if taken := self.nodes.get(node.address):
            raise OlaneError(
                f"{node.address} is claimed by both {type(taken).__name__} and "
                f"{type(node).__name__}. Give one another address.",
                ErrorCode.INVALID_STATE,
            )

    def add(self, node: Node) -> None:
        self.check_free(node)
        self.nodes[str(node.address)] = node
        self._changed()

    def remove(self, node: Node) -> None:
        del self.nodes[node.address]
        self._changed()

    def set_remote(self, address: str, node: Node | None) -> None:
        if self._remote.get(address) is not node:
            self._remote.pop(address, None)
            self._remote |= {address: node} if node else {}
            self._changed()

    def _changed(self) -> None:
        self._targets.clear()
        self.derived.clear()

    def get(self, address: str) -> Node | None:
        return self.nodes.get(address) or self._remote.get(address)

    def serves(self, address: str) -> bool:
        """Whether a node of this host has this address, or the start of it."""
        return not self.nodes.keys().isdisjoint(prefixes(address))

    def find(self, address: str) -> tuple[Node, str]:
        """The node with the longest name that the address starts with, and the rest of the path."""
        address = Address(address)
        for name in prefixes(address):
            if node := self.get(name):
                return node, address[len(name) + 1 :]
        raise no_node(address, self.nodes)

    def resolve(self, address: str, method: str | None) -> Target:
        if target := self._targets.get((address, method)):
            return target
        node, path = self.find(address)
        name, params = node.resolve_path(path) if path else (method or "whoami", {})
        if method and name != method:
            raise OlaneError(
                f"{address} stands for the method {name!r}, but {method!r} was asked for.",
                ErrorCode.NOT_FOUND,
            )
        if name not in node.olane_tools:
            near = did_you_mean(name, node.olane_tools)
            raise OlaneError(
                f"{node.address} has no tool {name!r:.100}.{near}", ErrorCode.NOT_FOUND
            )
        target = Target(str(node.address), node.olane_tools[name], params)
        if address == node.address and address in self.nodes:
            self._targets[address, method] = target
        return target
