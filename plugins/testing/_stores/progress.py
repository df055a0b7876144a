"""One poll for the readers of many lanes."""

import asyncio

import pytest

from olane import LaneStatus
from olane.kit import Batch, Progress, Store, now_ms
from olane.records import Signal
from olane.testing._stores.support import Open, add, append, blocks_of, info_of


async def _of_a(store: Store) -> Progress:
    return (await store.progress(["a"]))["a"]


class ProgressTests:
    @pytest.fixture
    def watching(self, store: Store) -> Store:
        if type(store).progress is Store.progress:
            pytest.skip("This store has no progress, which is optional.")
        return store

    async def test_progress_has_each_stored_lane_s_length_and_whether_its_owner_lives(
        self, watching: Store, open_store: Open
    ) -> None:
        other = await open_store()
        await add(other, "theirs", owned=True)
        await append(other, Batch("theirs", 2, blocks_of("theirs", 2, 5), {}))
        await add(watching, "mine", owned=True)
        await add(watching, "free")
        await add(watching, "unasked")
        found = await watching.progress(["theirs", "mine", "free", "unknown", "a\0b"])
        assert {lane: (each.length, each.has_owner) for lane, each in found.items()} == {
            "theirs": (5, True),
            "mine": (2, True),
            "free": (2, False),
        }
        await other.close()
        assert not (await watching.progress(["theirs"]))["theirs"].has_owner
        assert not await watching.progress([])

    async def test_progress_differs_after_whatever_a_reader_must_look_at(
        self, watching: Store, other: Store
    ) -> None:
        await add(other, "a", status=LaneStatus.WAITING)
        seen = [await _of_a(watching)]
        assert await _of_a(watching) == seen[0]
        await other.signal("a", Signal("s", "1"))
        seen.append(await _of_a(watching))
        assert await other.claim("a")
        await other.release("a")
        seen.append(await _of_a(watching))
        assert await other.claim("a")
        blocked = info_of("a", status=LaneStatus.WAITING, blocked="why")
        await append(other, Batch("a", 2, [], {}, blocked, release=True))
        seen.append(await _of_a(watching))
        await other.delete(["a"])
        await add(other, "a", status=LaneStatus.WAITING, created=2)
        seen.append(await _of_a(watching))
        assert [seen.count(each) for each in seen] == [1] * 5

    async def test_progress_differs_once_a_lane_is_due(self, watching: Store) -> None:
        delay = 25
        while True:  # until the first look comes before that time
            await add(watching, "a", status=LaneStatus.WAITING, due=(due := now_ms() + delay))
            before = await _of_a(watching)
            if now_ms() < due:
                break
            await watching.delete(["a"])
            delay *= 2
        await asyncio.sleep((due - now_ms() + 5) / 1000)
        assert await _of_a(watching) != before
