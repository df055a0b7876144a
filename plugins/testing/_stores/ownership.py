"""Who may write a lane, and which lanes are free to resume."""

import asyncio

import pytest

from olane import (
    LaneStatus,
    OwnershipError,
)
from olane.kit import Batch, Store, now_ms
from olane.records import Signal
from olane.testing._stores.support import (
    NODE,
    PATIENCE_SECONDS,
    Open,
    add,
    append,
    blocks_of,
    read,
    ready,
    whole,
)


class OwnershipTests:
    async def test_only_the_owner_writes_or_releases(self, store: Store, other: Store) -> None:
        await add(store, "a", owned=True)
        await other.release("a")
        assert not await other.claim("a")
        for batch in (whole("a"), Batch("a", 2, blocks_of("a", 2, 3), {}), Batch("a", 2, [], {})):
            with pytest.raises(OwnershipError):
                await append(other, batch)
        assert await store.claim("a")
        assert len(await read(store, "a")) == 2

    @pytest.mark.parametrize("in_batch", [False, True])
    async def test_a_released_lane_passes_to_the_next_owner(
        self, store: Store, other: Store, in_batch: bool
    ) -> None:
        await add(store, "a", owned=True)
        await append(store, Batch("a", 2, blocks_of("a", 2, 3), {}, release=in_batch))
        if not in_batch:
            await store.release("a")
        batch = Batch("a", 3, blocks_of("a", 3, 4), {})
        with pytest.raises(OwnershipError):
            await append(store, batch)
        assert await other.claim("a")
        assert not await store.claim("a")
        await append(other, batch)
        assert await read(store, "a") == blocks_of("a", 0, 4)

    async def test_one_of_many_creates_a_lane_and_one_claims_it(self, open_store: Open) -> None:
        stores = [await open_store() for _ in range(4)]
        for lane in "abcde":
            outcomes = await asyncio.gather(
                *(add(store, lane) for store in stores), return_exceptions=True
            )
            assert [type(each) for each in outcomes if each] == [OwnershipError] * 3
            assert sum(await asyncio.gather(*(store.claim(lane) for store in stores))) == 1

    async def test_claimable_lanes_are_the_oldest_that_can_go_on(
        self, store: Store, other: Store, open_store: Open
    ) -> None:
        gone, soon = await open_store(), now_ms() + 3_600_000
        await add(store, "due", status=LaneStatus.WAITING, due=now_ms() - 60_000)
        await add(gone, "orphaned", owned=True)
        await gone.close()
        await add(store, "signalled", status=LaneStatus.WAITING, due=soon)
        await add(store, "pending", status=LaneStatus.PENDING)
        await add(store, "mine", owned=True)
        await add(other, "theirs", owned=True)
        await add(store, "waiting", status=LaneStatus.WAITING)
        await add(store, "not-due", status=LaneStatus.WAITING, due=soon)
        await add(store, "held", held=True)
        await add(store, "elsewhere", node="o://other")
        for status in (LaneStatus.COMPLETED, LaneStatus.FAILED, LaneStatus.CANCELLED):
            await add(store, status.value, status=status)
        for lane in ("signalled", "held", "completed", "theirs"):
            await store.signal(lane, Signal("s", "1"))
        assert await ready(store) == ["due", "orphaned", "signalled", "pending"]
        assert await ready(store, 2) == ["due", "orphaned"]
        assert list(await store.claimable(["o://other", "o://none"], 9)) == ["elsewhere"]
        assert list(await store.claimable([], 9)) == []

    async def test_changed_returns_though_nothing_did(self, store: Store) -> None:
        async with asyncio.timeout(PATIENCE_SECONDS):
            await asyncio.gather(store.changed(), store.changed())

    async def test_a_long_queue_hides_neither_a_timer_nor_another_node_s_lane(
        self, store: Store
    ) -> None:
        await add(store, "due", status=LaneStatus.WAITING, due=1)
        await add(store, "elsewhere", node="o://other")
        await store.restore([whole(f"queued{n}", status=LaneStatus.PENDING) for n in range(20)])
        found = await store.claimable([NODE, "o://other", NODE], 3)
        assert list(found) == ["due", "elsewhere", "queued0"]
