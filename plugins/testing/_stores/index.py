"""The index of lanes."""

from typing import Any

import pytest

from olane import (
    LaneStatus,
)
from olane.kit import Batch, CostQuery, LaneQuery, Store
from olane.testing._stores.support import NODE, add, append, blocks_of, ids, info_of, noise


class IndexTests:
    async def test_every_field_of_the_index_reads_back(self, store: Store) -> None:
        fixed: dict[str, Any] = {
            "intent": "é \0 ' \" \\ % \U0001f600",
            "scope": f'"{noise(3000)}"',
            "created": 2**46,
            "parent": "p",
            "previous": "bafyp",
        }
        first = fixed | {"due": 2**46, "held": True}
        await add(store, "a", owned=True, **first)
        assert await store.info("a") == info_of("a", **first)
        changed = {
            "status": LaneStatus.COMPLETED,
            "cid": "bafynew",
            "updated": 2**46 + 1,
            "cycles": 2**33,
        }
        last = info_of("a", **fixed, **changed, tokens=2**46, rerun_on_start=True)
        await append(store, Batch("a", 2, blocks_of("a", 2, 3), {}, last))
        await append(store, Batch("a", 3, blocks_of("a", 3, 4), {}))
        found = await store.info("a")
        assert found == last
        assert type(last.status) is type(found.status)
        assert list(await store.lanes(LaneQuery(scope=last.scope))) == [last]
        assert await store.info("bafynew") == last
        for ref in ("bafya", "bafyne", "A"):
            assert await store.info(ref) is None

    async def test_costs_are_those_of_each_lanes_last_line(self, store: Store) -> None:
        await add(store, "a", owned=True, spending='[[5,"m",1,1,0]]')
        last = info_of("a", spending=f'[[5,"m",10,{2**53 + 1},0],[6,"é \\"n\\"",20,7,1]]')
        await append(store, Batch("a", 2, blocks_of("a", 2, 3), {}, last))
        if (await store.info("a") or last).spending is None:
            pytest.skip("This store does not keep `spending`, so its lanes' costs are unknown.")
        await add(store, "b", spending='[[5,"m",1,2,0]]')
        await add(store, "c", spending='[[5,"m",3,4,0]]', scope='"é"', node="o://other")
        await add(store, "free", spending="[]")
        await add(store, "old", tokens=9, updated=8 * 86_400_000 - 1)

        async def costs(first: int, last: int, **filters: Any) -> dict[Any, Any]:
            sums: dict[Any, Any] = {}
            for row in await store.costs(CostQuery(first_day=first, last_day=last, **filters)):
                before = sums.get(row[:4], (0, 0, 0))
                sums[row[:4]] = tuple(map(sum, zip(before, row[4:], strict=True)))
            return sums

        other = {(5, "m", "o://other", '"é"'): (3, 4, 0)}
        assert await costs(0, 5) == other | {(5, "m", NODE, "null"): (11, 2**53 + 3, 0)}
        assert await costs(6, 7) == {
            (6, 'é "n"', NODE, "null"): (20, 7, 1),
            (7, "", NODE, "null"): (9, 0, 1),
        }
        assert await costs(0, 9, scope='"é"') == await costs(0, 9, node="o://other") == other
        assert await costs(8, 9) == {}

    async def test_lanes_are_listed_last_stored_first_and_in_pages(self, store: Store) -> None:
        for lane in "cadb":
            await add(store, lane)
        assert await ids(store) == list("bdac")
        assert await ids(store, limit=2) == list("bd")
        assert await ids(store, before="d", limit=1) == ["a"]
        assert await ids(store, before="c") == []
        assert await ids(store, before="unknown") == []
        assert await ids(store, limit=0) == []

    async def test_each_filter_applies_before_the_limit(self, store: Store) -> None:
        filters: dict[str, Any] = {
            "scope": '{"tenant": 1}',
            "status": LaneStatus.WAITING,
            "node": "o://other",
            "parent": "p",
            "previous": "bafyp",
            "rerun_on_start": True,
        }
        await add(store, "all", **filters)
        for name, value in filters.items():
            await add(store, name, **{name: value})
        await add(store, "plain")
        for name, value in filters.items():
            assert await ids(store, limit=2, **{name: value}) == [name, "all"]
        assert await ids(store, **filters) == ["all"]
        assert "all" not in await ids(store, rerun_on_start=False)
        assert "all" not in await ids(store, scope="null")

    async def test_a_prefix_is_literal_and_matches_an_id_or_a_cid(self, store: Store) -> None:
        for lane in ("a_1", "ab1", "A_1", "a-2"):
            await add(store, lane)
        assert await ids(store, prefix="a_") == ["a_1"]
        assert await ids(store, prefix="a") == ["a-2", "ab1", "a_1"]
        assert await ids(store, prefix="bafyab1") == ["ab1"]
        for prefix in ("%", "*", "1", "\\"):
            assert await ids(store, prefix=prefix) == []
