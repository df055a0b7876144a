"""What a store must do. `olane.testing.StoreConformance` checks it."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Collection, Iterable, Mapping, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

import msgspec
from attrs import define, frozen

from olane._journal.codec import Block
from olane._journal.spending import DAY_MS
from olane._values.errors import ErrorCode, StoreError
from olane._values.money import dollars_text
from olane.records import Json, LaneStatus, Signal


class CostRow(NamedTuple):
    """What some lanes spent on one model in one day. `day` counts from 1970, in UTC."""

    day: int
    model: str
    node: str
    scope: Json
    tokens: int
    nanodollars: int
    unpriced: int  # how many requests had no price


@frozen(kw_only=True)
class CostQuery:
    """Both days are included."""

    first_day: int
    last_day: int
    scope: Json | None = None
    node: str | None = None


@frozen(kw_only=True)
class LaneInfo:
    """A lane's line in the store's index, as of its last change of status. Times are in ms.

    A `held` lane (one that was imported, or never started) does not resume by itself.
    `blocked` says why the last host that tried could not go on with it, and what would help.
    `tokens` are its own, without its sub-lanes'. `previous` is the CID or the id of the lane that
    it continues. No two lanes have the same `scope`, `thread` and `turn`.
    `spending` is its own too: a list of `[day, model, tokens, nanodollars, unpriced]`, as in
    `CostRow`. It is None if an earlier Olane wrote the line, or the store does not keep it.
    The store sets `signalled`, and ignores it in a batch.
    """

    id: str
    node: str
    intent: str
    status: LaneStatus
    cid: str
    created: int
    updated: int
    scope: Json = "null"
    cycles: int = 0
    tokens: int = 0
    parent: str | None = None
    previous: str | None = None
    due: int | None = None
    held: bool = False
    rerun_on_start: bool = False
    blocked: str | None = None
    thread: str | None = None
    turn: int = 0
    spending: Json | None = None
    signalled: bool = False

    @property
    def cost(self) -> Decimal | None:
        """In US dollars, without its sub-lanes'. None if any price is unknown."""
        rows = self.cost_rows()
        if self.spending is None or any(row.unpriced for row in rows):
            return None
        return Decimal(dollars_text(sum(row.nanodollars for row in rows)))

    def cost_rows(self) -> list[CostRow]:
        if self.spending is None:
            return [CostRow(self.updated // DAY_MS, "", self.node, self.scope, self.tokens, 0, 1)]
        return [
            CostRow(day, model, self.node, self.scope, tokens, nanodollars, unpriced)
            for day, model, tokens, nanodollars, unpriced in msgspec.json.decode(self.spending)
        ]

    def can_go_on(self, now: int) -> bool:
        """Whether a host should resume this lane, if it has no owner."""
        if self.held or self.status.ended:
            return False
        due = self.due is not None and self.due <= now
        return self.status is not LaneStatus.WAITING or self.signalled or due


@frozen(kw_only=True)
class LaneQuery:
    """Which lanes to list, newest first. `prefix` is of the id or the CID; `before` is an id.

    The lanes of a `thread` in a `scope` are in the order of their turns, latest first.
    """

    scope: Json | None = None
    status: LaneStatus | None = None
    node: str | None = None
    parent: str | None = None
    previous: str | None = None
    thread: str | None = None
    prefix: str | None = None
    rerun_on_start: bool | None = None
    before: str | None = None
    limit: int | None = None

    def equalities(self) -> dict[str, Any]:
        """The fields of `LaneInfo` that must have a given value."""
        names = ("scope", "status", "node", "parent", "previous", "thread", "rerun_on_start")
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}


@define
class Batch:
    """Blocks for one journal, from `position` on. At position 0 there is always an `info`.

    `needs` has the ids or CIDs of the stored lanes that a new lane continues or is a part of.
    """

    lane: str
    position: int
    blocks: Sequence[Block]
    shared: Mapping[bytes, bytes]
    info: LaneInfo | None = None
    sync: bool = False
    release: bool = False
    needs: Sequence[str] = ()


class Progress(NamedTuple):
    """Enough of a lane to tell whether its readers must look at it again.

    `stamp` is any value that differs once the lane has been claimed, signalled or blocked, has
    come due, or was deleted and made anew.
    """

    length: int  # of its journal
    has_owner: bool  # a living one
    stamp: object


class Store(ABC):
    """Journals, ownership, signals and named values.

    An open store object is one owner. Its failures are `StoreError`s, and it never blocks the loop.
    """

    has_threads = False
    """Whether it keeps `LaneInfo.thread` and `turn`. Without that, a lane cannot join a thread."""

    @abstractmethod
    async def open(self) -> None: ...

    @abstractmethod
    async def close(self) -> None:
        """Give up every lane that this object owns."""

    @abstractmethod
    def append(self, batch: Batch) -> Awaitable[None] | None:
        """Write all of a batch or none. Return None if that is already done.

        Position 0 creates the lane and owns it. Raises `OwnershipError` unless this object is the
        owner and the position is the journal's length, or if its turn is taken. With `sync`, the
        lane as written so far survives a power cut. Raises a `StoreError` of the code `NOT_FOUND`
        if a lane in `needs` is not stored. No `delete` can come between that check and the write.
        """

    @abstractmethod
    async def restore(self, batches: Sequence[Batch]) -> None:
        """Create whole lanes with no owner, all or none, synced. `needs` is as for `append`."""

    @abstractmethod
    async def read(self, lane: str, position: int = 0) -> Sequence[Block]: ...

    @abstractmethod
    async def read_shared(self, cid: bytes) -> bytes | None: ...

    @abstractmethod
    async def info(self, ref: str) -> LaneInfo | None:
        """The lane with exactly this id or CID."""

    @abstractmethod
    async def lanes(self, query: LaneQuery) -> Sequence[LaneInfo]: ...

    async def costs(self, query: CostQuery) -> Sequence[CostRow]:
        """The `cost_rows` of the lanes in the index. A store may add up those that go together."""
        rows: list[CostRow] = []
        infos = await self.lanes(LaneQuery(scope=query.scope, node=query.node))
        for number, info in enumerate(infos, 1):
            rows += [
                row for row in info.cost_rows() if query.first_day <= row.day <= query.last_day
            ]
            if not number % 1024:
                await asyncio.sleep(0)
        return rows

    @abstractmethod
    async def claim(self, lane: str) -> bool:
        """Become the owner, unless another owner lives."""

    @abstractmethod
    async def release(self, lane: str) -> None: ...

    async def has_other_owners(self) -> bool:
        """Whether another host that has written to a lane still has the store open.

        False if the store cannot tell.
        """
        return False

    @abstractmethod
    async def claimable(self, nodes: Collection[str], limit: int) -> Sequence[str]:
        """The oldest lanes of these nodes that have no living owner and `can_go_on`.

        A store that has `blocked_since` leaves out those that are `blocked`. Of more lanes than
        `limit` whose time has come, it may take those that have been due the longest.
        """

    async def blocked_since(self, number: int, limit: int) -> Sequence[tuple[int, LaneInfo]]:
        """The blocked lanes with higher numbers, in order.

        Each batch that blocks a lane gives it a number higher than any given before. So a host
        tries each such lane once, however often it looks.
        """
        return ()

    @abstractmethod
    async def signal(self, lane: str, signal: Signal) -> Signal:
        """Keep a signal, synced, and mark the lane and its ancestors as signalled.

        The first signal of an id wins, and is the one returned. It clears the lane's `blocked`.
        """

    @abstractmethod
    async def signals(self, lane: str) -> Sequence[Signal]:
        """All the lane's signals, in order."""

    @abstractmethod
    async def unmark(self, lane: str) -> None:
        """Clear the `signalled` of a lane that this object owns, unless it is stored as waiting.

        Its owner then reads its signals. One that has lost the lane, or whose waking of it was
        lost, never acts on them.
        """

    @abstractmethod
    async def owned_with(self, signal_id: str) -> Sequence[str]:
        """The lanes that this object owns and that have this signal."""

    async def changed(self) -> None:
        """Return when another owner may have written something, and within a second."""
        await asyncio.sleep(0.05)

    async def progress(self, lanes: Collection[str]) -> Mapping[str, Progress]:
        """That of each of these lanes that is stored, so that one poll serves all their readers.

        Without it, each reader polls for itself.
        """
        return {}

    @abstractmethod
    async def delete(self, lanes: Collection[str]) -> None:
        """Erase lanes, all or none, and the shared blocks that only they use.

        Raises `OwnershipError` if one has a living owner. It calls `check_deletable`, and no
        `append` can come between that check and the delete.
        """

    async def purge(self) -> None:  # noqa: B027
        """Clear what remains of deleted lanes and values, and give their space back."""

    @staticmethod
    def check_deletable(
        lanes: Collection[str], found: Iterable[LaneInfo], relatives: Iterable[LaneInfo]
    ) -> None:
        """Refuse a delete of `lanes` that would break a lane which stays.

        `found` are those of them that are stored, and `relatives` their parents, sub-lanes and
        follow-ups. If `lanes` maps ids to CIDs, a lane that has changed since is refused too.
        """
        doomed = {info.id: info for info in found}
        for info in doomed.values():
            if isinstance(lanes, Mapping) and lanes[info.id] != info.cid:
                raise _refusal(f"Lane {info.id} changed while it was being deleted. Try again.")
        kept = {info.id: info for info in relatives if info.id not in doomed}
        by_ref = doomed | {info.cid: info for info in doomed.values()}
        for info in kept.values():
            if earlier := by_ref.get(info.previous or ""):
                raise _refusal(f"Lane {info.id} continues {earlier.id}. Delete both, or neither.")
        for children, parents in ((kept, doomed), (doomed, kept)):
            for child in children.values():
                parent = parents.get(child.parent or "")
                if parent and parent.scope == child.scope:  # an import can name any parent
                    message = f"Lane {child.id} is a part of {parent.id}. Delete both, or neither."
                    raise _refusal(message)

    @abstractmethod
    async def put(self, scope: Json, key: str, value: Json | None) -> None:
        """Keep a named value, synced. None removes it."""

    @abstractmethod
    async def get(self, scope: Json, key: str) -> Json | None: ...

    @abstractmethod
    async def keys(self, scope: Json, prefix: str) -> Sequence[str]:
        """Sorted."""

    @abstractmethod
    async def usage(self) -> Mapping[str, int]:
        """The counts of `lanes`, `values` and `bytes`."""


def _refusal(message: str) -> StoreError:
    return StoreError(message, ErrorCode.INVALID_STATE)
