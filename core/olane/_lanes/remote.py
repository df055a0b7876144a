"""The part of a `Transport` that lanes need."""

from typing import TYPE_CHECKING, Protocol

from olane._engine.options import LaneOptions
from olane._journal.store import Store
from olane._nodes.call import Origin

if TYPE_CHECKING:
    from olane._lanes.lane import Lane


class RemoteLanes(Protocol):
    async def submit(
        self, intent: str, address: str, options: LaneOptions, origin: Origin | None
    ) -> "Lane": ...

    def store_of(self, address: str) -> Store: ...

    async def cancel(self, address: str, lane_id: str, *, wait: bool) -> None: ...
