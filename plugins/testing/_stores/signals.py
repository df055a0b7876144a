"""Signals, and the marks that they leave."""

import asyncio

import pytest

from olane import (
    ErrorCode,
    LaneStatus,
    StoreError,
)
from olane.kit import Batch, Store
from olane.records import Signal
from olane.testing._stores.support import (
    Open,
    add,
    append,
    info_of,
    marked,
    noise,
    ready,
)


class SignalTests:
    async def test_the_first_signal_of_an_id_wins(self, store: Store, other: Store) -> None:
        await add(store, "a")
        await add(store, "b")
        signals = [Signal(f"z\0{noise(3000)}", '{"b": 1,  "a": "\\u0000"}'), Signal("y", "2")]
        for signal in signals:
            assert await other.signal("a", signal) == signal
        assert await store.signal("a", Signal("y", "3")) == signals[1]
        assert await store.signal("b", Signal("y", "3")) == Signal("y", "3")
        assert list(await store.signals("a")) == signals
        await store.unmark("a")
        assert list(await store.signals("a")) == signals

    async def test_racing_signals_agree_on_the_winner(self, open_store: Open) -> None:
        stores = [await open_store() for _ in range(4)]
        await add(stores[0], "a")
        for name in "vwxyz":
            sent = (store.signal("a", Signal(name, str(n))) for n, store in enumerate(stores))
            assert len(set(await asyncio.gather(*sent))) == 1

    async def test_a_signal_to_no_lane_is_refused(self, store: Store) -> None:
        with pytest.raises(StoreError) as refused:
            await store.signal("a", Signal("s", "1"))
        assert refused.value.code is ErrorCode.NOT_FOUND

    async def test_a_signal_marks_the_lane_and_its_ancestors_until_each_is_unmarked(
        self, store: Store
    ) -> None:
        for lane, parent in (("a", "gone"), ("b", "a"), ("c", "b"), ("d", "c"), ("e", "b")):
            await add(store, lane, owned=True, parent=parent)
        await store.signal("c", Signal("s", "1"))
        assert await marked(store) == set("abc")
        assert list(await store.signals("b")) == []
        assert await marked(store) == set("abc")
        await store.unmark("b")
        assert await marked(store) == set("ac")

    async def test_a_batch_neither_sets_nor_clears_the_mark(
        self, store: Store, other: Store
    ) -> None:
        """Or an answer that comes just as its lane begins to wait would be missed."""
        await add(store, "a", owned=True, signalled=True)
        assert await marked(store) == set()
        await other.signal("a", Signal("s", "1"))
        await append(
            store, Batch("a", 2, [], {}, info_of("a", status=LaneStatus.WAITING), release=True)
        )
        assert await ready(store) == ["a"]

    async def test_only_an_owner_that_has_woken_a_lane_clears_its_mark(
        self, store: Store, other: Store
    ) -> None:
        """A host may have lost either, at a database's restart. The answer would never be read."""
        await add(store, "a", owned=True, status=LaneStatus.WAITING)
        await other.signal("a", Signal("s", "1"))
        await store.unmark("a")
        await append(store, Batch("a", 2, [], {}, info_of("a", status=LaneStatus.PENDING)))
        await other.unmark("a")
        assert await marked(store) == {"a"}
        await store.unmark("a")
        assert await marked(store) == set()

    async def test_owned_with_names_only_own_lanes_with_that_signal(
        self, store: Store, other: Store
    ) -> None:
        for writer, lane, name in ((store, "a", "x"), (store, "b", "y"), (other, "c", "x")):
            await add(writer, lane, owned=True)
            await other.signal(lane, Signal(name, "1"))
        await store.unmark("a")
        assert list(await store.owned_with("x")) == ["a"]
        await store.release("a")
        assert list(await store.owned_with("x")) == []
