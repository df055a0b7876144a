"""The names that `import olane` gives."""

from olane._engine.capability import Capability, CapabilityResult, CapabilityType
from olane._engine.middleware import Middleware, ModelRequest
from olane._engine.options import LaneContext
from olane._host.hooks import hookimpl
from olane._host.host import Host
from olane._host.run import run
from olane._journal.events import Event
from olane._journal.steps import Step
from olane._lanes.errors import BudgetError, LaneFailedError, MaxCyclesError
from olane._lanes.lane import Lane
from olane._lanes.lane_node import LaneNode
from olane._lanes.listeners import Observer
from olane._lanes.manager import LaneManager
from olane._nodes.call import Call
from olane._nodes.node import Node
from olane._nodes.policy import Decision, Policy, ProposedCall
from olane._nodes.tool import tool
from olane._nodes.workflow import workflow
from olane._values.address import Address
from olane._values.chat import ChatMessage
from olane._values.errors import (
    ErrorCode,
    ModelError,
    OlaneError,
    OwnershipError,
    StoreError,
    UnknownOutcomeError,
)
from olane._values.files import File
from olane._values.limits import Limits
from olane._values.model import Answer, Conversation, Delta, Model
from olane._values.money import Price
from olane._values.prompt_loader import PromptLoader
from olane.records import LaneStatus

__all__ = [
    "Address",
    "Answer",
    "BudgetError",
    "Call",
    "Capability",
    "CapabilityResult",
    "CapabilityType",
    "ChatMessage",
    "Conversation",
    "Decision",
    "Delta",
    "ErrorCode",
    "Event",
    "File",
    "Host",
    "Lane",
    "LaneContext",
    "LaneFailedError",
    "LaneManager",
    "LaneNode",
    "LaneStatus",
    "Limits",
    "MaxCyclesError",
    "Middleware",
    "Model",
    "ModelError",
    "ModelRequest",
    "Node",
    "Observer",
    "OlaneError",
    "OwnershipError",
    "Policy",
    "Price",
    "PromptLoader",
    "ProposedCall",
    "Step",
    "StoreError",
    "UnknownOutcomeError",
    "hookimpl",
    "run",
    "tool",
    "workflow",
]
