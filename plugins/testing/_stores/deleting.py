"""Deleting lanes, and never one that another needs."""

import asyncio
import hashlib
import random
from typing import Any

import pytest
from attrs import evolve

from olane import (
    ErrorCode,
    OwnershipError,
    StoreError,
)
from olane.kit import Batch, Store
from olane.records import Signal
from olane.testing._stores.support import (
    add,
    append,
    block_of,
    blocks_of,
    ids,
    info_of,
    marked,
    read,
    ready,
    whole,
)

# How the lane "b" is tied to the lane "a".
_TIES = [{"previous": "bafya"}, {"previous": "a"}, {"parent": "a"}]


def _needing(lane: str, **tie: Any) -> Batch:
    return evolve(whole(lane, **tie), needs=list(tie.values()), release=True)


class DeletingTests:
    async def test_a_deleted_lane_leaves_nothing_to_a_new_one_of_its_id(self, store: Store) -> None:
        await add(store, "kept")
        await add(store, "a", parent="kept", previous="bafykept", scope="1")
        await store.signal("a", Signal("s", "1"))
        await store.delete(["a", "a", "unknown"])
        assert await store.info("bafya") is None
        assert await read(store, "a") == []
        assert await ids(store, parent="kept") == await ids(store, previous="bafykept") == []
        assert await ids(store) == await ready(store) == ["kept"]
        await append(store, Batch("a", 0, blocks_of("new", 0, 1), {}, info_of("a")))
        assert await read(store, "a") == blocks_of("new", 0, 1)
        assert "a" not in await marked(store)
        assert list(await store.signals("a")) == []

    async def test_a_shared_block_goes_with_the_last_lane_that_uses_it(self, store: Store) -> None:
        cid, data = block_of(b"setup")
        await add(store, "a", shared={cid: data})
        await add(store, "b", owned=True)
        for position in (2, 3):
            blocks = blocks_of("b", position, position + 1)
            await append(store, Batch("b", position, blocks, {cid: data}, release=position == 3))
        await store.restore([whole("c", {cid: data})])
        await store.delete(["a"])
        assert await store.read_shared(cid) == data
        await store.delete(["b", "c"])
        assert await store.read_shared(cid) is None

    async def test_a_block_of_the_largest_file_is_kept_once_and_for_each_scope(
        self, store: Store, other: Store
    ) -> None:
        data = random.Random(0).randbytes(32 * 2**20)
        cid = b"\x01\x55\x12\x20" + hashlib.sha256(data).digest()
        await add(store, "a", shared={cid: data}, scope="1")
        await add(other, "b", shared={cid: data}, scope="2")
        assert (await store.usage())["bytes"] < 1.5 * len(data)
        await store.delete(["a"])
        await store.purge()
        is_intact = await other.read_shared(cid) == data  # or pytest would print both
        assert is_intact
        await store.delete(["b"])
        is_gone = await other.read_shared(cid) is None
        assert is_gone

    async def test_a_shared_block_stays_for_a_lane_that_comes_as_its_last_one_goes(
        self, store: Store, other: Store
    ) -> None:
        async def erase(lane: str) -> None:
            await store.delete([lane])
            await store.purge()

        async def create(lane: str, turns: int) -> None:
            for _ in range(turns):
                await other.info(lane)
            await add(other, lane, shared={cid: data})

        cid, data = block_of(b"file")
        await add(store, "0", shared={cid: data})
        for number in range(6):
            await asyncio.gather(erase(f"{number}"), create(f"{number + 1}", number**3))
            assert await store.read_shared(cid) == data

    async def test_nothing_is_deleted_if_one_lane_has_an_owner(
        self, store: Store, other: Store
    ) -> None:
        await add(store, "a")
        await add(store, "b", owned=True)
        for deleter in (store, other):
            with pytest.raises(OwnershipError):
                await deleter.delete(["a", "b"])
        assert await ids(store) == ["b", "a"]

    @pytest.mark.parametrize("tie", _TIES)
    async def test_a_lane_that_another_needs_goes_only_with_it(
        self, store: Store, other: Store, tie: dict[str, str]
    ) -> None:
        await add(store, "a")
        await add(store, "unrelated")
        await append(other, _needing("b", **tie))
        with pytest.raises(StoreError) as refused:
            await store.delete(["unrelated", "a"])
        assert refused.value.code is ErrorCode.INVALID_STATE
        assert await ids(store) == ["b", "unrelated", "a"]
        await store.delete(["a", "b"])
        assert await ids(store) == ["unrelated"]

    async def test_a_follow_up_can_go_alone_and_a_sub_lane_cannot(self, store: Store) -> None:
        await add(store, "a")
        await add(store, "follow-up", previous="bafya")
        await add(store, "sub-lane", parent="a")
        await store.delete(["follow-up"])
        with pytest.raises(StoreError):
            await store.delete(["sub-lane"])
        assert await ids(store) == ["sub-lane", "a"]

    async def test_a_lane_of_another_scope_is_no_sub_lane(self, store: Store) -> None:
        await add(store, "a")
        await add(store, "stranger", parent="a", scope="1")
        await store.delete(["a"])
        assert await ids(store) == ["stranger"]

    @pytest.mark.parametrize("tie", _TIES)
    @pytest.mark.parametrize("restoring", [False, True])
    async def test_a_lane_is_not_created_if_one_that_it_needs_is_gone(
        self, store: Store, tie: dict[str, str], restoring: bool
    ) -> None:
        await add(store, "kept")
        batch = _needing("b", **tie)
        batch.needs = ["kept", *batch.needs]
        batch.shared = dict([block_of(b"setup")])
        with pytest.raises(StoreError) as refused:
            await (store.restore([whole("c"), batch]) if restoring else append(store, batch))
        assert refused.value.code is ErrorCode.NOT_FOUND
        assert await ids(store) == ["kept"]
        assert await store.read_shared(block_of(b"setup")[0]) is None

    @pytest.mark.parametrize("tie", _TIES)
    async def test_of_a_delete_and_a_lane_that_needs_its_lane_exactly_one_wins(
        self, store: Store, other: Store, tie: dict[str, str]
    ) -> None:
        async def create(turns: int) -> None:
            for _ in range(turns):
                await other.info("a")
            await append(other, _needing("b", **tie))

        for attempt in range(12):
            await add(store, "a")
            racing = [create(attempt // 2), store.delete(["a"])]
            if attempt % 2:
                racing.reverse()
            outcomes = await asyncio.gather(*racing, return_exceptions=True)
            assert [type(each) for each in outcomes if each] == [StoreError]
            assert await ids(store) in (["b", "a"], [])
            await store.delete(["a", "b"])

    async def test_a_lane_that_has_changed_since_it_was_listed_is_not_deleted(
        self, store: Store
    ) -> None:
        await add(store, "a")
        await add(store, "b", cid="bafynew")
        with pytest.raises(StoreError):
            await store.delete({"a": "bafya", "b": "bafyb"})
        assert await ids(store) == ["b", "a"]
        await store.delete({"a": "bafya", "b": "bafynew", "unknown": "bafyunknown"})
        assert await ids(store) == []

    async def test_a_purge_takes_nothing_from_the_lanes_that_stay_or_came_since(
        self, store: Store, other: Store
    ) -> None:
        await add(store, "kept")
        await add(store, "a")
        await store.put("null", "key", "1")
        await store.delete(["a"])
        await append(other, Batch("a", 0, blocks_of("new", 0, 1), {}, info_of("a")))
        await asyncio.gather(store.purge(), other.purge())
        await append(other, Batch("a", 1, blocks_of("new", 1, 2), {}))
        assert await read(store, "a") == blocks_of("new", 0, 2)
        assert await read(store, "kept") == blocks_of("kept", 0, 2)
        assert await store.get("null", "key") == "1"
