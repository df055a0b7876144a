"""The names that `olane.plugins.agents` gives."""

from olane.plugins.agents._agent_node import AgentNode, AgentResolver
from olane.plugins.agents._broker import Broker
from olane.plugins.agents._registry_node import AgentRegistryNode
from olane.plugins.agents._reports import Mail, Receipt, Session
from olane.plugins.agents._shapes import (
    AGENT_KIND_METADATA,
    AgentCard,
    AgentKind,
    InboxMessage,
    MessagePart,
)

__all__ = [
    "AGENT_KIND_METADATA",
    "AgentCard",
    "AgentKind",
    "AgentNode",
    "AgentRegistryNode",
    "AgentResolver",
    "Broker",
    "InboxMessage",
    "Mail",
    "MessagePart",
    "Receipt",
    "Session",
]
