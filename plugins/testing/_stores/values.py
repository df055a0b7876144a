"""Named values."""

import random

from olane.kit import Batch, Store
from olane.testing._stores.support import append, block_of, info_of, noise


class ValueTests:
    async def test_values_are_kept_as_written_in_their_scopes(
        self, store: Store, other: Store
    ) -> None:
        key, scope, value = noise(1024), f'"{noise(3000)}"', '{"b": 1e400,  "a": "\\u0000"}'
        await store.put(scope, key, "1")
        await store.put(scope, key, value)
        await store.put("null", key, "null")
        assert [await other.get(each, key) for each in (scope, "null", "2")] == [
            value,
            "null",
            None,
        ]
        for _ in range(2):
            await store.put(scope, key, None)
        assert [await other.get(each, key) for each in (scope, "null")] == [None, "null"]

    async def test_keys_are_sorted_by_code_point_and_a_prefix_is_literal(
        self, store: Store
    ) -> None:
        keys = ["a_b", "B", "a%", "é", "a b", "axb", "a", "a\U0001f600", "a\uff21", "a\\"]
        for key in keys:
            await store.put("null", key, "1")
        await store.put("1", "a_other", "1")
        for prefix in ("", "a", "a_", "a%", "a\\", "A", "é"):
            wanted = sorted(key for key in keys if key.startswith(prefix))
            assert list(await store.keys("null", prefix)) == wanted

    async def test_usage_counts_lanes_values_and_bytes(self, store: Store) -> None:
        before = await store.usage()
        assert (before["lanes"], before["values"]) == (0, 0)
        block = block_of(random.Random(2).randbytes(2**20))
        await append(store, Batch("a", 0, [block], {}, info_of("a")))
        for scope in "12":
            await store.put(scope, "key", "1")
        after = await store.usage()
        assert (after["lanes"], after["values"]) == (1, 2)
        assert after["bytes"] >= before["bytes"] + 2**19
