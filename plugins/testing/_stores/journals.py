"""Opening a store, and writing and reading journals."""

import asyncio
import random

import pytest

from olane import (
    LaneStatus,
    OwnershipError,
    StoreError,
)
from olane.kit import Batch, Store
from olane.testing._stores.support import (
    Open,
    add,
    append,
    block_of,
    blocks_of,
    ids,
    info_of,
    read,
    ready,
    whole,
)


class JournalTests:
    async def test_stores_can_open_new_data_together(self, open_store: Open) -> None:
        stores = await asyncio.gather(*(open_store() for _ in range(4)))
        await add(stores[0], "a")
        assert [await ids(store) for store in stores] == [["a"]] * 4

    async def test_an_open_store_cannot_be_opened_again(self, store: Store) -> None:
        with pytest.raises(StoreError):
            await store.open()
        await add(store, "a")

    async def test_a_closed_store_opens_again_with_its_data_and_owns_nothing(
        self, store: Store
    ) -> None:
        await add(store, "a", owned=True)
        await store.close()
        await store.close()
        await store.open()
        assert await read(store, "a") == blocks_of("a", 0, 2)
        assert await ready(store) == ["a"]
        with pytest.raises(OwnershipError):
            await append(store, Batch("a", 2, blocks_of("a", 2, 3), {}))

    async def test_closing_gives_up_every_lane(self, store: Store, other: Store) -> None:
        await add(store, "a", owned=True)
        await add(store, "b", owned=True, status=LaneStatus.COMPLETED)
        await store.close()
        assert await other.claim("a")
        await other.delete(["b"])
        with pytest.raises(StoreError):
            await append(store, Batch("a", 2, blocks_of("a", 2, 3), {}))

    async def test_what_is_not_stored_is_empty(self, store: Store) -> None:
        for ref in ("a", "", "a\0b"):
            assert await store.info(ref) is None
            assert await ids(store, prefix=ref) == []
        assert await read(store, "a") == []
        assert await store.read_shared(block_of(b"none")[0]) is None
        assert list(await store.signals("a")) == []
        assert not await store.claim("a")
        await store.release("a")
        await store.delete(["a"])
        await store.delete([])
        await store.restore([])

    async def test_blocks_read_back_in_order_from_any_position(
        self, store: Store, other: Store
    ) -> None:
        for lane in "ab":
            await add(store, lane, owned=True)
        for position in range(2, 302, 100):
            for lane in "ab":
                blocks = blocks_of(lane, position, position + 100)
                await append(store, Batch(lane, position, blocks, {}, sync=lane == "a"))
        for position in (0, 1, 301, 302, 1000):
            assert await read(other, "a", position) == blocks_of("a", position, 302)

    async def test_a_large_block_reads_back_whole(self, store: Store) -> None:
        block = block_of(random.Random(1).randbytes(5 * 2**20))
        await append(store, Batch("a", 0, [block], {}, info_of("a")))
        assert await read(store, "a") == [block]

    async def test_a_batch_may_have_no_blocks(self, store: Store, other: Store) -> None:
        await add(store, "a", owned=True, held=True)
        await append(store, Batch("a", 2, [], {}, sync=True))
        await append(store, Batch("a", 2, [], {}, info_of("a"), sync=True, release=True))
        assert await ready(other) == ["a"]
        assert len(await read(other, "a")) == 2

    @pytest.mark.parametrize("position", [0, 1, 3])
    async def test_an_append_at_the_wrong_position_changes_nothing(
        self, store: Store, position: int
    ) -> None:
        await add(store, "a", owned=True)
        cid, data = block_of(b"shared")
        ended = info_of("a", status=LaneStatus.COMPLETED)
        with pytest.raises(OwnershipError):
            await append(store, Batch("a", position, blocks_of("x", 0, 1), {cid: data}, ended))
        assert await read(store, "a") == blocks_of("a", 0, 2)
        assert await store.info("a") == info_of("a")
        assert await store.read_shared(cid) is None
        await append(store, Batch("a", 2, blocks_of("a", 2, 3), {}))

    async def test_only_position_0_creates_a_lane(self, store: Store) -> None:
        with pytest.raises(OwnershipError):
            await append(store, Batch("a", 1, blocks_of("a", 1, 2), {}, info_of("a")))
        assert await ids(store) == []

    async def test_a_refused_append_does_not_fail_those_made_with_it(self, store: Store) -> None:
        batches = [whole("a"), Batch("none", 1, blocks_of("x", 0, 1), {}), whole("b")]
        outcomes = await asyncio.gather(
            *(append(store, batch) for batch in batches), return_exceptions=True
        )
        assert [type(each) for each in outcomes] == [type(None), OwnershipError, type(None)]
        assert sorted(await ids(store)) == ["a", "b"]

    async def test_many_lanes_are_written_at_once(self, store: Store, other: Store) -> None:
        async def write(writer: Store, lane: str) -> None:
            await add(writer, lane, owned=True, shared=dict([block_of(b"setup")]))
            for position in range(2, 6):
                blocks = blocks_of(lane, position, position + 1)
                await append(writer, Batch(lane, position, blocks, {}, sync=position == 4))

        lanes = [f"lane{number}" for number in range(40)]
        await asyncio.gather(*map(write, [store, other] * 20, lanes))
        for lane in lanes:
            assert await read(store, lane) == blocks_of(lane, 0, 6)

    async def test_restored_lanes_are_whole_and_have_no_owner(
        self, store: Store, other: Store
    ) -> None:
        cid, data = block_of(b"setup")
        await store.restore([whole("a", {cid: data}, held=True), whole("b", {cid: data})])
        assert await read(other, "a") == blocks_of("a", 0, 2)
        assert await other.read_shared(cid) == data
        assert await other.info("a") == info_of("a", held=True)
        assert await ready(other) == ["b"]
        assert await other.claim("a")

    @pytest.mark.parametrize("repeated", ["a", "b"])
    async def test_restore_is_all_or_none(self, store: Store, repeated: str) -> None:
        await add(store, "a")
        cid, data = block_of(b"setup")
        with pytest.raises(OwnershipError):
            await store.restore([whole("b", {cid: data}), whole(repeated)])
        assert await ids(store) == ["a"]
        assert await store.read_shared(cid) is None
