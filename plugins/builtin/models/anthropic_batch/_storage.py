"""Batches, and the lanes' places in them, as named values. They hold no text of a conversation."""

from collections.abc import AsyncGenerator, Awaitable, Callable
from enum import StrEnum
from typing import Any

from attrs import frozen

from olane import ErrorCode, StoreError
from olane.kit import LaneInfo, Schema, Store, from_json, now_ms, to_json, wake_signal
from olane.plugins.portions import for_each

# These are not JSON, so they are no lane's scope, and `o://lane` cannot reach them.
_BATCHES = "olane.batches"
_PERMITS = "olane.batches.permits"
_POLLS = "olane.batches.polls"
_TICKETS = "olane.batches.tickets"
_MEMBERS = "olane.batches.members."
_AT_ONCE = 100  # so many writes share a sync


class Stage(StrEnum):
    GATHERING = "gathering"  # its requests are only in its sender's memory
    SENDING = "sending"  # Anthropic may or may not have it
    SENT = "sent"
    # The rest are final.
    ENDED = "ended"
    REFUSED = "refused"
    ABANDONED = "abandoned"  # before it was sent
    LOST = "lost"  # it never arrived, or its results are gone

    @property
    def is_final(self) -> bool:
        return self not in (Stage.GATHERING, Stage.SENDING, Stage.SENT)


@frozen(kw_only=True)
class StoredBatch:
    """Times are in ms. Until `deadline`, the host that gave it its stage takes the next step."""

    name: str
    stage: Stage
    deadline: int
    poll_ms: int
    id: str = ""
    """Anthropic's."""
    # From here on, what finds it again if its sender dies.
    count: int = 0
    sample: str = ""
    """The `custom_id` of one of its requests."""
    key_digest: str = ""
    sent_at: int = 0
    not_before: float = 0
    """By Anthropic's clock, in seconds: when the newest batch before it was made."""
    candidates: tuple[str, ...] | None = None
    is_cancelled: bool = False
    has_woken_its_lanes: bool = False


@frozen
class Poll:
    at: int = 0
    trouble: str = ""


@frozen
class Member:
    """The turn of a lane that a request in a batch is for."""

    turn: str
    lane: str
    created: int  # an id can be used again after a delete
    cycles: int


@frozen(kw_only=True)
class Ticket:
    """One request of a turn. A turn has several if middleware asks more than once."""

    position: int
    content: str
    outline: str
    """A digest of what no middleware is likely to change."""
    custom_id: str = ""
    batch: str = ""
    """Empty if it has to be sent, or sent again."""
    tries: int = 0
    expiries: int = 0
    largest_batch: int | None = None
    delivered_at: int | None = None
    """The length of the lane's journal when the lane was given the reply, with its tokens."""


class Storage:
    def __init__(self, store: Store) -> None:
        self.store = store

    async def _read(self, scope: str, key: str, kind: Any) -> Any:
        text = await self.store.get(scope, key)
        return None if text is None else Schema.of(kind).convert(from_json(text))

    async def names(self) -> list[str]:
        return list(await self.store.keys(_BATCHES, ""))

    async def batch(self, name: str) -> StoredBatch | None:
        batch: StoredBatch | None = await self._read(_BATCHES, name, StoredBatch)
        return batch

    async def save(self, batch: StoredBatch) -> None:
        await self.store.put(_BATCHES, batch.name, to_json(batch))

    async def remove(self, name: str) -> None:
        for scope in (_PERMITS, _POLLS, _BATCHES):
            await self.store.put(scope, name, None)

    # A store has no compare-and-swap. A sender saves `SENDING` and then reads the permit. Whoever
    # gives that sender up takes the permit and then reads the stage. So one sees the other.

    async def give_permit(self, name: str) -> None:
        await self.store.put(_PERMITS, name, "true")

    async def take_permit(self, name: str) -> None:
        await self.store.put(_PERMITS, name, None)

    async def has_permit(self, name: str) -> bool:
        return await self.store.get(_PERMITS, name) is not None

    async def last_poll(self, name: str) -> Poll:
        return await self._read(_POLLS, name, Poll) or Poll()

    async def note_poll(self, name: str, trouble: str = "") -> None:
        await self.store.put(_POLLS, name, to_json(Poll(now_ms(), trouble)))

    async def tickets(self, turn: str) -> list[Ticket]:
        return await self._read(_TICKETS, turn, list[Ticket]) or []

    async def save_tickets(self, turn: str, tickets: list[Ticket]) -> None:
        await self.store.put(_TICKETS, turn, to_json(tickets))

    async def add_member(self, name: str, custom_id: str, member: Member) -> None:
        await self.store.put(_MEMBERS + name, custom_id, to_json(member))

    async def lane_of(self, member: Member) -> LaneInfo | None:
        """None once the lane has gone past that turn, has ended, or is deleted."""
        info = await self.store.info(member.lane)
        if info is None or info.created != member.created:
            return None
        return None if info.status.ended or info.cycles > member.cycles else info

    async def waiting_lanes(self, name: str) -> AsyncGenerator[LaneInfo, None]:
        for custom_id in await self.store.keys(_MEMBERS + name, ""):
            member = await self._read(_MEMBERS + name, custom_id, Member)
            if member and (info := await self.lane_of(member)):
                yield info

    async def _for_each_member(
        self, name: str, work: Callable[[str, Member], Awaitable[None]]
    ) -> None:
        async def read_and_work(custom_id: str) -> None:
            if member := await self._read(_MEMBERS + name, custom_id, Member):
                await work(custom_id, member)

        await for_each(await self.store.keys(_MEMBERS + name, ""), read_and_work, at_once=_AT_ONCE)

    async def unwanted(self, name: str) -> set[str]:
        """The `custom_id`s of the requests that no lane waits for."""
        found = set()

        async def check(custom_id: str, member: Member) -> None:
            if not await self.lane_of(member):
                found.add(custom_id)

        await self._for_each_member(name, check)
        return found

    async def wake_lanes(self, name: str, note: str = "null") -> None:
        """The `note` is kept with each lane, and so is deleted with it."""

        async def wake(_custom_id: str, member: Member) -> None:
            if await self.lane_of(member):
                await self.wake(member.lane, note)

        await self._for_each_member(name, wake)

    async def wake(self, lane_id: str, note: str = "null") -> None:
        try:
            await self.store.signal(lane_id, wake_signal(note))
        except StoreError as error:
            if error.code is not ErrorCode.NOT_FOUND:
                raise

    async def drop_finished_members(self, name: str) -> bool:
        """Returns whether none is left."""

        async def drop(custom_id: str, member: Member) -> None:
            if not await self.lane_of(member):
                await self.store.put(_TICKETS, member.turn, None)
                await self.store.put(_MEMBERS + name, custom_id, None)

        await self._for_each_member(name, drop)
        return not await self.store.keys(_MEMBERS + name, "")
