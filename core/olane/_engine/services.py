"""What a lane is given from outside: its host's provisions, and a way to other lanes."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Protocol

from attrs import frozen

from olane._engine.budgets import SharedBudget
from olane._engine.capability_set import CapabilitySet
from olane._engine.middleware import Middleware
from olane._engine.options import LaneOptions
from olane._engine.prices import Prices
from olane._journal.state import LaneState
from olane._journal.store import Store
from olane._nodes.call import Origin
from olane._nodes.lane_view import LaneView
from olane._nodes.policy import Policy
from olane._nodes.router import Router
from olane._values.fallback import ModelChoice
from olane._values.model import Model
from olane._values.prompt_loader import PromptLoader
from olane.records import Link, Turn, Usage


class Models(Protocol):
    def get(self, wanted: ModelChoice | None, of_node: ModelChoice | None = None) -> Model:
        """The model of this name, or the default one. A list gives a `FallbackModel`.

        A name is looked for among a node's own models first.
        """

    def has(self, model: ModelChoice) -> bool:
        """Whether `get` finds these very objects by their names."""

    def all(self) -> Sequence[Model]: ...


@frozen(kw_only=True)
class Services:
    router: Router
    store: Store
    is_default_store: bool
    models: Models
    prices: Prices
    prompt_loaders: Sequence[PromptLoader]
    capabilities: CapabilitySet
    policies: Sequence[Policy]
    middleware: tuple[Middleware, ...]
    deps: Callable[[Any], Awaitable[Any]] | None


class OtherLanes(Protocol):
    """A lane's parent, its sub-lanes, and the lanes that came before it."""

    async def load(self, ref: str, options: LaneOptions | None = None) -> LaneView:
        """The `output` among the `options` types its result."""

    async def state_at(self, link: Link) -> LaneState:
        """For a fork, the part of that lane which it keeps, with every call in it answered."""

    async def take_turn(self, state: LaneState) -> Turn | str:
        """Returns once the earlier turns of its thread have ended, or with why one cannot."""

    async def is_stored(self, lane_id: str) -> bool: ...

    async def why_blocked(self, lane_id: str) -> str | None: ...

    async def has_ended(self, lane_id: str) -> bool: ...

    async def budget_left(self, lane_id: str, budget: SharedBudget) -> int:
        """Under its own budget and its ancestors', counting the sub-lanes that still run."""

    async def used_by(self, state: LaneState) -> tuple[Usage, int | None, bool]:
        """Its tokens and nanodollars, with those of the sub-lanes that it never saw end.

        The last value says whether they lack a request whose reply was never read.
        """

    async def start_child(
        self, parent: Origin, intent: str, node: str, options: LaneOptions
    ) -> None:
        """Returns once the sub-lane is in the parent's store."""

    async def follow_child(
        self, parent_id: str, lane_id: str, options: LaneOptions, *, parent_can_wait: bool
    ) -> LaneView:
        """Returns once it has ended or waits. `options` supply again the objects that it needs.

        A parent that cannot wait stays with it through a model's outage.
        """
