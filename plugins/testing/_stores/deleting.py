"""Deleting lanes, and never one that another needs."""

import pytest

from olane import (
    OwnershipError,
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


class DeletingTests:
    async def test_a_deleted_lane_leaves_nothing_to_a_new_one_of_its_id(self, store: Store) -> None:
        await add(store, "kept")
        await add(store, "a", parent="kept", previous="bafykept")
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

    async def test_nothing_is_deleted_if_one_lane_has_an_owner(
        self, store: Store, other: Store
    ) -> None:
        await add(store, "a")
        await add(store, "b", owned=True)
        for deleter in (store, other):
            with pytest.raises(OwnershipError):
                await deleter.delete(["a", "b"])
        assert await ids(store) == ["b", "a"]
