"""Lanes that the last host could not go on with."""

import asyncio
from typing import Any

import pytest

from olane import (
    LaneStatus,
)
from olane.kit import Batch, LaneQuery, Store
from olane.records import Signal
from olane.testing._stores.support import (
    add,
    append,
    info_of,
    noise,
    ready,
    whole,
)


async def _reindex(store: Store, lane: str, **fields: Any) -> None:
    """Change only its line of the index, as a host does that cannot go on with it."""
    assert await store.claim(lane)
    await append(store, Batch(lane, 2, [], {}, info_of(lane, **fields), release=True))


async def _blocked(store: Store, number: int = 0, limit: int = 100) -> list[str]:
    return [info.id for _, info in await store.blocked_since(number, limit)]


class BlockingTests:
    @pytest.fixture
    def blocking(self, store: Store) -> Store:
        if type(store).blocked_since is Store.blocked_since:
            pytest.skip("This store has no blocked_since, which is optional.")
        return store

    async def test_why_a_lane_is_blocked_reads_back_until_a_batch_clears_it(
        self, blocking: Store, other: Store
    ) -> None:
        why = f"é \0 ' {noise(3000)}"
        await add(blocking, "a")
        await _reindex(blocking, "a", blocked=why)
        assert await other.info("a") == info_of("a", blocked=why)
        assert list(await other.lanes(LaneQuery())) == [info_of("a", blocked=why)]
        assert [info for _, info in await other.blocked_since(0, 9)] == [info_of("a", blocked=why)]
        await _reindex(other, "a")
        assert await blocking.info("a") == info_of("a")
        assert (await _blocked(blocking), await ready(blocking)) == ([], ["a"])

    async def test_a_blocked_lane_is_not_claimable_and_hides_none_that_is(
        self, blocking: Store, other: Store
    ) -> None:
        for lane in ("running", "due", "signalled", "free"):
            await add(blocking, lane)
        await blocking.signal("signalled", Signal("s", "1"))
        await _reindex(blocking, "running", blocked="why")
        await _reindex(blocking, "due", blocked="why", status=LaneStatus.WAITING, due=1)
        await _reindex(blocking, "signalled", blocked="why", status=LaneStatus.WAITING)
        assert await ready(other, 1) == ["free"]
        assert await other.claim("running")
        await other.release("running")
        assert await ready(other) == ["free"]

    async def test_each_blocking_has_a_higher_number_than_any_before(
        self, blocking: Store, other: Store
    ) -> None:
        for lane in "abc":
            await add(blocking, lane)
        for writer, lane in ((blocking, "c"), (other, "a"), (blocking, "b")):
            await _reindex(writer, lane, blocked="why")
        first, second, last = [number for number, _ in await other.blocked_since(0, 9)]
        assert 0 < first < second < last
        assert await _blocked(other) == list("cab")
        assert await _blocked(other, first, 1) == ["a"]
        assert await _blocked(other, last) == []
        await other.delete(["b"])
        await _reindex(other, "c", blocked="why")
        assert await _blocked(blocking, last) == ["c"]
        assert await _blocked(blocking) == list("ac")

    async def test_lanes_that_are_blocked_together_are_each_found_once(
        self, blocking: Store
    ) -> None:
        await asyncio.gather(*(add(blocking, lane) for lane in "abc"))
        await asyncio.gather(*(_reindex(blocking, lane, blocked="why") for lane in "abc"))
        await blocking.restore([whole(lane, blocked="why") for lane in "de"])
        found = []
        number = 0
        while page := await blocking.blocked_since(number, 1):
            ((number, info),) = page
            found.append(info.id)
        assert sorted(found) == list("abcde")

    async def test_a_new_signal_unblocks_its_own_lane_and_no_other(
        self, blocking: Store, other: Store
    ) -> None:
        await add(blocking, "a")
        await add(blocking, "b", parent="a")
        await blocking.signal("b", Signal("earlier", "1"))
        await _reindex(blocking, "a", blocked="why", status=LaneStatus.WAITING)
        await _reindex(blocking, "b", blocked="why", status=LaneStatus.WAITING, parent="a")
        await other.signal("b", Signal("earlier", "1"))
        assert await _blocked(blocking) == list("ab")
        await other.signal("b", Signal("s", "1"))
        assert await blocking.info("b") == info_of(
            "b", status=LaneStatus.WAITING, parent="a", signalled=True
        )
        assert (await _blocked(blocking), await ready(blocking)) == (["a"], ["b"])
