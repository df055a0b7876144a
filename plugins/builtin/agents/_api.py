"""The names that `olane.plugins.agents` gives."""

from olane.plugins.agents._agent_node import AgentNode, AgentResolver
from olane.plugins.agents._broker import Broker
from olane.plugins.agents._registry_node import AgentRegistryNode
from olane.plugins.agents._reports import Mail, Receipt, Session
from olane.plugins.agents._shapes import AgentCard, InboxMessage, MessagePart

__all__ = [
    "AgentCard",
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
