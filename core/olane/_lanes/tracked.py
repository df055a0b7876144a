"""What a host knows of one lane. All its handles share this, and the supervisor writes it."""

import asyncio
from contextvars import Context
from typing import TYPE_CHECKING, Any

from attrs import Factory, define

from olane._engine.equipment import Equipment
from olane._engine.inheritance import Relative
from olane._engine.runner import Runner
from olane._journal.events import Feed
from olane._journal.journal import Journal
from olane._journal.state import LaneState
from olane._journal.store import LaneInfo
from olane._lanes.slots import Slot
from olane._values.errors import OlaneError
from olane.records import Wait

if TYPE_CHECKING:
    from olane._lanes.lane import Lane

WAITS_FOR_PEOPLE = ("approval", "answer", "result", "outcome")
# The next turn of a thread cancels a lane that waits for only these. It stays behind any other.
WAITS_THAT_A_TURN_ENDS = ("approval", "answer", "result", "time")


def stage_of(info: LaneInfo) -> tuple[str, int, int]:
    """A host that cannot go on with a lane need not try again until this differs."""
    return info.id, info.created, info.cycles  # an id can be used again after a delete


@define(eq=False)
class Run:
    """From the moment that this host owns a lane until its last record here is stored."""

    runner: Runner
    equipment: Equipment | None  # None for a lane that is claimed only to be cancelled
    slot: Slot
    resumed: bool
    # The records that are this owner's to announce come after `first`, and end with `last`.
    first: int
    last: int = 0
    may_have_children: bool = False
    # By the kind of budget, and then the id of a sub-lane in another process.
    lent: dict[str, dict[str, int]] = Factory(dict)
    task: asyncio.Task[None] | None = None
    done: asyncio.Event = Factory(asyncio.Event)


class TrackedLane:
    run: Run | None = None
    view: "Lane | None" = None
    """The handle that its tools and observers get."""
    context: Context | None = None
    """That of whoever started it, for as long as they are still being served."""
    answered: frozenset[str] = frozenset()
    """Waits whose answers are in the store, and perhaps not yet in the journal."""
    is_signalled = False
    """Whether it or a sub-lane had been answered or woken, when the index was last read."""
    cause: BaseException | None = None
    """What made it fail, if that happened in this process."""
    setback: OlaneError | None = None
    """The transient error that ended its last run here. Its waiters get it until `retry_at`."""
    retry_at = 0.0
    is_enqueued = False
    was_written_past = False
    """Whether the next turn of its thread is cancelling it."""
    was_taken_over = False
    """Whether it was resumed here by its id, and so goes on here whatever its program."""
    chunk_position = 0
    """That of the last record which `on_chunk` got."""

    def __init__(self, journal: Journal, objects: dict[str, Any]) -> None:
        self.id = journal.id
        self.journal = journal
        self.objects = objects
        self.feed = Feed(journal)
        self.listeners: dict[asyncio.Task[None], str] = {}  # with their names

    @property
    def state(self) -> LaneState:
        return self.journal.state

    @property
    def running_ms(self) -> int:
        return (self.run.runner.budgets if self.run else self.state).running_ms

    @property
    def waits_to_show(self) -> tuple[Wait, ...]:
        """None can be answered until it is stored, or a crash could give its name to another."""
        waits = self.state.last_status.waits
        if self.run and self.journal.saved < len(self.journal.entries):
            return tuple(wait for wait in waits if wait.kind not in WAITS_FOR_PEOPLE)
        return waits

    @property
    def lacks_a_node(self) -> bool:
        return any(wait.kind == "node" for wait in self.state.last_status.waits)

    @property
    def may_be_in_trouble(self) -> bool:
        """Whether it waits for a model or a node, or for a sub-lane that may."""
        return any(
            wait.kind in ("model", "node") or (wait.lane and (wait.until or wait.question))
            for wait in self.state.last_status.waits
        )

    async def until_its_stop_is_stored(self) -> None:
        """Returns at once unless it has just ended or begun to wait in this host."""
        if self.run and self.run.runner.stopped:
            await self.run.done.wait()

    def as_relative(self) -> Relative:
        return Relative(self.state, self.journal.head, self.objects)
