"""What plugins supply to lanes, and the bundle in which a host hands it over."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from attrs import frozen

from olane._journal.store import Store
from olane._lanes.capability import Capability
from olane._lanes.prompts import PromptLoader
from olane._nodes.policy import Policy
from olane._nodes.router import Router
from olane._values.model import Model

if TYPE_CHECKING:
    from olane._lanes.events import Event
    from olane._lanes.lane import Lane
    from olane._nodes.node import Node


class Observer:
    """Is told what a host does. It cannot hold a lane up, and what it raises is logged."""

    async def on_event(self, lane: "Lane", event: "Event") -> None:
        """Each record of each lane that this host runs, in order, once it is stored."""

    async def on_node_started(self, node: "Node") -> None:
        """`host.start` waits for this."""

    def as_html(self, lane: "Lane") -> str | None:
        """How a notebook shows a lane. The first observer that answers is used."""
        return None


@frozen(kw_only=True)
class Services:
    router: Router
    store: Store
    model: Callable[[str | Model | None], Model]
    prompt_loaders: Sequence[PromptLoader]
    capabilities: Mapping[str, Capability]
    policies: Sequence[Policy]
    observers: Sequence[Observer]
    deps: Callable[[Any], Awaitable[Any]] | None
