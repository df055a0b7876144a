"""The names that `import olane` gives."""

from olane._address import Address
from olane._call import Call
from olane._capability import Capability, CapabilityResult, CapabilityType
from olane._errors import (
    BudgetError,
    ErrorCode,
    LaneFailedError,
    MaxCyclesError,
    ModelError,
    OlaneError,
    OwnershipError,
    StoreError,
    UnknownOutcomeError,
)
from olane._events import Event
from olane._hooks import hookimpl
from olane._host import Host
from olane._lane import Lane
from olane._lane_node import LaneNode
from olane._limits import Limits
from olane._manager import LaneManager
from olane._model import Answer, Conversation, Delta, Model
from olane._node import Node
from olane._options import LaneContext
from olane._policy import Decision, Policy, ProposedCall
from olane._prompts import PromptLoader
from olane._run import run
from olane._services import Observer
from olane._state import Step
from olane._status import LaneStatus
from olane._tool import tool

__all__ = [
    "Address",
    "Answer",
    "BudgetError",
    "Call",
    "Capability",
    "CapabilityResult",
    "CapabilityType",
    "Conversation",
    "Decision",
    "Delta",
    "ErrorCode",
    "Event",
    "Host",
    "Lane",
    "LaneContext",
    "LaneFailedError",
    "LaneManager",
    "LaneNode",
    "LaneStatus",
    "Limits",
    "MaxCyclesError",
    "Model",
    "ModelError",
    "Node",
    "Observer",
    "OlaneError",
    "OwnershipError",
    "Policy",
    "PromptLoader",
    "ProposedCall",
    "Step",
    "StoreError",
    "UnknownOutcomeError",
    "hookimpl",
    "run",
    "tool",
]
