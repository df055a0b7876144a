"""Threads: each turn's number goes to one lane, and the turns are listed in order."""

import asyncio

import pytest

from olane import OwnershipError
from olane.kit import Batch, Store
from olane.testing._stores.support import (
    add,
    append,
    block_of,
    blocks_of,
    ids,
    info_of,
    noise,
    read,
    whole,
)


def _skip_without_threads(store: Store) -> None:
    if not store.has_threads:
        pytest.skip("The store keeps no threads.")


class ThreadTests:
    async def test_turns_are_listed_by_number_and_keep_to_their_scope(self, store: Store) -> None:
        _skip_without_threads(store)
        for turn in (2, 10, 1):
            await add(store, f"a{turn}", scope="1", thread="t", turn=turn)
        await add(store, "other scope", scope="2", thread="t", turn=1)
        await add(store, "other thread", scope="1", thread="T", turn=1)
        await add(store, "none", scope="1")
        await add(store, "none either", scope="1")
        assert await ids(store, scope="1", thread="t") == ["a10", "a2", "a1"]
        assert await ids(store, scope="1", thread="t", limit=1) == ["a10"]
        assert await ids(store, thread="t") == ["other scope", "a1", "a10", "a2"]
        assert await store.info("a2") == info_of("a2", scope="1", thread="t", turn=2)

    async def test_of_lanes_that_race_for_a_turn_one_is_stored(
        self, store: Store, other: Store
    ) -> None:
        _skip_without_threads(store)
        for turn in range(1, 6):
            names = [f"{turn}-{number}" for number in range(8)]
            racing = (
                add(writer, name, shared=dict([block_of(name.encode())]), thread="t", turn=turn)
                for writer, name in zip([store, other] * 4, names, strict=True)
            )
            outcomes = await asyncio.gather(*racing, return_exceptions=True)
            assert [type(each) for each in outcomes if each] == [OwnershipError] * 7
            winner = names.pop(outcomes.index(None))
            assert await ids(store, scope="null", thread="t", limit=1) == [winner]
            for name in names:
                assert (await store.info(name), await read(store, name)) == (None, [])
                assert await store.read_shared(block_of(name.encode())[0]) is None

    @pytest.mark.parametrize("taken", [1, 2])
    async def test_nothing_is_restored_if_a_turn_is_taken(self, store: Store, taken: int) -> None:
        _skip_without_threads(store)
        await add(store, "a", thread="t", turn=1)
        with pytest.raises(OwnershipError):
            await store.restore(
                [whole("b", thread="t", turn=2), whole("c", thread="t", turn=taken)]
            )
        assert await ids(store) == ["a"]

    async def test_the_number_of_a_deleted_turn_is_free_again(self, store: Store) -> None:
        _skip_without_threads(store)
        await add(store, "a", thread="t", turn=1)
        await add(store, "b", thread="t", turn=2)
        await store.delete(["b"])
        assert await ids(store, scope="null", thread="t") == ["a"]
        await add(store, "c", thread="t", turn=2)
        await store.delete(["a", "c"])
        assert await ids(store, scope="null", thread="t") == []
        await add(store, "d", thread="t", turn=1)
        assert await ids(store, scope="null", thread="t") == ["d"]

    async def test_long_names_and_scopes_are_told_apart_by_their_ends(self, store: Store) -> None:
        _skip_without_threads(store)
        places = [(noise(5000) + end, noise(199) + name) for end in "\0'" for name in "%'"]
        for number, (scope, thread) in enumerate(places):
            await add(store, f"{number}", scope=scope, thread=thread, turn=1)
        for number, (scope, thread) in enumerate(places):
            assert await ids(store, scope=scope, thread=thread) == [f"{number}"]

    async def test_a_lane_that_was_stored_outside_a_thread_never_joins_it(
        self, store: Store
    ) -> None:
        """As with an import, whose journal names the thread that it once had."""
        _skip_without_threads(store)
        await add(store, "live", thread="t", turn=1)
        await add(store, "imported", owned=True)
        later = info_of("imported", thread="t", turn=1)
        await append(store, Batch("imported", 2, blocks_of("x", 2, 3), {}, later, release=True))
        assert await store.info("imported") == info_of("imported")
        await store.delete(["imported"])
        assert await ids(store, scope="null", thread="t") == ["live"]
