"""A lane's reach: the allowlist of addresses that it may call."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property

from attrs import frozen

from olane._engine import flags
from olane._nodes.node import PROTOCOL, Node
from olane._nodes.registry import Registry, Target, prefixes
from olane._nodes.router import Router
from olane._nodes.tool import Tool
from olane._values.errors import ErrorCode, OlaneError
from olane.records import Json

_CATALOGS_KEPT = 64


@frozen(eq=False)
class Catalog:
    """Tools are by address and name. `absent` are the entries for which no node is known."""

    nodes: dict[str, Node]
    tools: dict[tuple[str, str], Tool]
    for_models: dict[tuple[str, str], Tool]
    absent: list[str]
    flags: Json


def takes_intents(node: Node | None) -> bool:
    return node is not None and "intent" in node.olane_tools


def shared_services(registry: Registry) -> tuple[str, ...]:
    """The default reach: this host's plain nodes. A lane node is in reach only by name."""
    if "shared" not in registry.derived:
        registry.derived["shared"] = tuple(
            address
            for address, node in registry.nodes.items()
            if not (node.system_node or takes_intents(node))
        )
    return registry.derived["shared"]  # type: ignore[no-any-return]


class Reach:
    """Each entry names a node, or one tool as `o://node/tool`."""

    def __init__(self, entries: Sequence[str], own_node: str, router: Router) -> None:
        self.entries = frozenset(entries)
        self._listed = entries
        self._own_node = own_node
        self._router = router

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
        derived = self._router.registry.derived
        key = self.entries, self._own_node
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
        used = {address: nodes[address] for address, _ in tools}
        return Catalog(used, tools, for_models, absent, flags.of_tools(tools))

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

    def resolve(self, address: str, method: str | None) -> Target:
        try:
            target = self._router.registry.resolve(address, method)
        except OlaneError:
            # What lies out of reach is not named, even as a near match.
            if not self.entries.isdisjoint(prefixes(address)):
                raise
        else:
            name = target.tool.name
            if name != "receive_stream" and self.covers(target.address, name):
                return target
        raise self.refusal(address, method)

    def refusal(self, address: str, method: str | None) -> OlaneError:
        return OlaneError(
            f"{method or 'That'} at {address} is out of this lane's reach, which is "
            f"{', '.join(self._listed[:20]) or 'empty'}.",
            ErrorCode.NOT_AUTHORIZED,
        )
