"""What the broker adds to a host: `o://agents` and `olane agents`."""

from collections.abc import Iterable, Mapping

from olane import Host, Node, hookimpl
from olane.plugins.agents._registry_node import AgentRegistryNode


@hookimpl
def olane_nodes(host: Host) -> Iterable[Node]:
    return [AgentRegistryNode(host)]


@hookimpl
def olane_commands() -> Mapping[str, str]:
    return {"agents": "olane.plugins.agents._commands:agents"}
