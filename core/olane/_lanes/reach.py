"""What a lane may call."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property

from attrs import frozen

from olane._nodes.node import PROTOCOL, Node
from olane._nodes.registry import Target, prefixes
from olane._nodes.router import Router
from olane._nodes.tool import Tool
from olane._values.errors import ErrorCode, OlaneError

_CATALOGS_KEPT = 64


@frozen(eq=False)
class Catalog:
    """Tools are by address and name. `absent` are the entries for which no node is known."""

    nodes: dict[str, Node]
    tools: dict[tuple[str, str], Tool]
    for_models: dict[tuple[str, str], Tool]
    absent: list[str]


class Reach:
    """Each entry names a node, or one tool as `o://node/tool`."""

    def __init__(self, entries: Sequence[str], own_node: str, router: Router) -> None:
        self.entries = frozenset(entries)
        self._listed, self._own_node, self._router = entries, own_node, router

    def covers(self, address: str, method: str) -> bool:
        if address in self.entries:
            return True
        # An entry that is a node's name means that node, and not a tool of the one above it.
        entry = f"{address}/{method}"
        return entry in self.entries and not self._router.registry.get(entry)

    @cached_property
    def _names(self) -> frozenset[str]:
        """Every name under which a node of this reach can be registered."""
        return self.entries.union(entry.rpartition("/")[0] for entry in self.entries)

    @property
    def catalog(self) -> Catalog:
        """What is within reach now. Lanes with equal reach share it, so do not change it."""
        derived, key = self._router.registry.derived, (self.entries, self._own_node)
        if key not in derived:
            if len(derived) >= _CATALOGS_KEPT:
                del derived[next(iter(derived))]
            derived[key] = self._survey()
        return derived[key]  # type: ignore[no-any-return]

    def _survey(self) -> Catalog:
        node_at = self._router.registry.get
        # Sorted, so that a prompt is the same in whatever order the nodes started.
        nodes = {name: node for name in sorted(self._names) if (node := node_at(name))}
        tools = {
            (address, name): tool
            for address, node in nodes.items()
            for name, tool in node.olane_tools.items()
            if self.covers(address, name)
        }
        for_models = {
            key: tool
            for key, tool in tools.items()
            if not tool.hidden and (key[1] not in PROTOCOL or self._names_specialist(*key))
        }
        absent = [
            each
            for each in sorted(self.entries)
            if nodes.keys().isdisjoint((each, each.rpartition("/")[0]))
        ]
        return Catalog({address: nodes[address] for address, _ in tools}, tools, for_models, absent)

    def _names_specialist(self, address: str, name: str) -> bool:
        return (
            name == "intent" and f"{address}/intent" in self.entries and address != self._own_node
        )

    async def refresh(self) -> None:
        """Look again for its nodes in other processes."""
        for address in self._listed if self._router.transport else ():
            with suppress(OlaneError):  # the model can still try it later, through `use`
                await self._router.locate(address)

    async def locate(self, address: str) -> None:
        if not self._names.isdisjoint(prefixes(address)):
            await self._router.locate(address)

    def resolve(self, address: str, method: str | None, *, by_model: bool) -> Target:
        try:
            target = self._router.registry.resolve(address, method)
        except OlaneError:
            # What lies out of reach is not named, even as a near match.
            if not self.entries.isdisjoint(prefixes(address)):
                raise
        else:
            tool = target.tool
            barred = tool.name == "receive_stream" or (tool.hidden and by_model)
            if not barred and self.covers(target.address, tool.name):
                return target
        raise OlaneError(
            f"{method or 'That'} at {address} is out of this lane's reach, which is "
            f"{', '.join(self._listed[:20]) or 'empty'}.",
            ErrorCode.NOT_AUTHORIZED,
        )
