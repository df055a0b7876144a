"""Wrapping a host's work as it happens, for tracing."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, TypeAlias, TypeVar

from olane._nodes.call import Call
from olane._nodes.lane_view import LaneView
from olane._nodes.tool import Tool
from olane._values.model import Conversation

T = TypeVar("T")
# It is entered in the task that does the work, and gives a function that is told the outcome.
Span: TypeAlias = AbstractContextManager[Callable[[Any], object]]


class Tracer(ABC):
    """Unlike an observer it runs in line with the work, so it must be quick, and must not raise."""

    @abstractmethod
    def lane(self, lane: LaneView) -> Span:
        """One run of a lane, from its start or resume until it ends or waits."""

    @abstractmethod
    def model(self, lane: LaneView, conversation: Conversation) -> Span:
        """One request to the lane's model. The outcome is a `Reply`."""

    def named_model(self, lane: LaneView, conversation: Conversation, name: str) -> Span:
        """Override this too to know which model is asked, as in a fallback order."""
        return self.model(lane, conversation)

    @abstractmethod
    def call(self, address: str, tool: Tool, arguments: Mapping[str, Any], call: Call) -> Span:
        """One run of a tool, or one call to a remote one."""

    @abstractmethod
    def headers(self) -> Mapping[str, str]:
        """What to send with a request to another process."""

    @abstractmethod
    def serving(self, headers: Mapping[str, str]) -> Span:
        """A request from another process."""


async def traced(span: Span, work: Awaitable[T]) -> T:
    with span as finish:
        finish(outcome := await work)
        return outcome
