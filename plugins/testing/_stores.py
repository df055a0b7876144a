"""The tests that every store must pass."""

import asyncio
import hashlib
import random
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack
from typing import Any, TypeAlias

import pytest
import pytest_asyncio

from olane import (
    ErrorCode,
    Host,
    LaneNode,
    LaneStatus,
    OlaneError,
    OwnershipError,
    StoreError,
    tool,
)
from olane.kit import Batch, Block, LaneInfo, LaneQuery, Store, now_ms
from olane.records import Signal
from olane.testing._models import ScriptedModel

Connect: TypeAlias = Callable[[], Store]
Open: TypeAlias = Callable[[], Awaitable[Store]]

_NODE = "o://shop"
_PATIENCE_SECONDS = 60
_WAITING, _COMPLETED = LaneStatus.WAITING, LaneStatus.COMPLETED


def _block(data: bytes) -> Block:
    return b"\x01\x71\x12\x20" + hashlib.sha256(data).digest(), data


def _blocks(lane: str, first: int, end: int) -> list[Block]:
    return [_block(f"{lane} {number} \0".encode() + b"\xff") for number in range(first, end)]


def _info(lane: str, **fields: Any) -> LaneInfo:
    usual = {"node": _NODE, "intent": "Do it.", "status": LaneStatus.RUNNING, "cid": f"bafy{lane}"}
    values: dict[str, Any] = usual | {"created": 1, "updated": 1} | fields
    return LaneInfo(id=lane, **values)


def _whole(lane: str, shared: dict[bytes, bytes] | None = None, **fields: Any) -> Batch:
    return Batch(lane, 0, _blocks(lane, 0, 2), shared or {}, _info(lane, **fields))


async def _append(store: Store, batch: Batch) -> None:
    if (pending := store.append(batch)) is not None:
        await pending


async def _add(store: Store, lane: str, *, owned: bool = False, **fields: Any) -> None:
    batch = _whole(lane, **fields)
    batch.release = not owned
    await _append(store, batch)


async def _read(store: Store, lane: str, position: int = 0) -> list[Block]:
    return [(cid, data) for cid, data in await store.read(lane, position)]


async def _ids(store: Store, **query: Any) -> list[str]:
    return [info.id for info in await store.lanes(LaneQuery(**query))]


async def _ready(store: Store, limit: int = 100) -> list[str]:
    return list(await store.claimable([_NODE], limit))


async def _marked(store: Store) -> set[str]:
    return {info.id for info in await store.lanes(LaneQuery()) if info.signalled}


async def _reindex(store: Store, lane: str, **fields: Any) -> None:
    """Change only its line of the index, as a host does that cannot go on with it."""
    assert await store.claim(lane)
    await _append(store, Batch(lane, 2, [], {}, _info(lane, **fields), release=True))


async def _blocked(store: Store, number: int = 0, limit: int = 100) -> list[str]:
    return [info.id for _, info in await store.blocked_since(number, limit)]


def _noise(length: int) -> str:
    """Text of four-byte characters that no database can compress."""
    return "".join(map(chr, random.Random(length).choices(range(0x20000, 0x2A6D0), k=length)))


def _shop(effects: list[str]) -> LaneNode:
    @tool
    async def mail() -> str:
        """Send a mail."""
        effects.append("mail")
        return "sent"

    @tool(requires_approval=True)
    async def refund() -> str:
        """Refund the order."""
        effects.append("refund")
        return "refunded"

    @tool(read_only=True)
    async def hang() -> None:
        """Never return, the first time."""
        effects.append("hang")
        if effects.count("hang") == 1:
            await asyncio.Event().wait()

    return LaneNode(_NODE, tools=[mail, refund, hang])


def _host(connect: Connect, *calls: str, adopt: bool = False) -> Host:
    model = ScriptedModel([*([(name, {})] for name in calls), "Done."])
    return Host(store=connect(), model=model, adopt=adopt)


async def _until(holds: Callable[[], object]) -> None:
    async with asyncio.timeout(_PATIENCE_SECONDS):
        while not holds():  # noqa: ASYNC110
            await asyncio.sleep(0.005)


@pytest.mark.asyncio
class StoreConformance:
    """Inherit from this in a class named `Test...`, and give it a fixture `connect`.

    `connect()` returns a new, unopened store each time, all on the same data. That data is empty
    when each test starts. It needs pytest and pytest-asyncio. The tests of `LaneInfo.blocked` are
    skipped for a store that has no `blocked_since` of its own.
    """

    @pytest_asyncio.fixture
    async def open_store(self, connect: Connect) -> AsyncIterator[Open]:
        async with AsyncExitStack() as stack:

            async def open_store() -> Store:
                store = connect()
                await store.open()
                stack.push_async_callback(store.close)
                return store

            yield open_store

    @pytest_asyncio.fixture
    async def store(self, open_store: Open) -> Store:
        return await open_store()

    @pytest_asyncio.fixture
    async def other(self, open_store: Open) -> Store:
        return await open_store()

    @pytest.fixture
    def blocking(self, store: Store) -> Store:
        if type(store).blocked_since is Store.blocked_since:
            pytest.skip("This store has no blocked_since, which is optional.")
        return store

    # Opening and closing

    async def test_stores_can_open_new_data_together(self, open_store: Open) -> None:
        stores = await asyncio.gather(*(open_store() for _ in range(4)))
        await _add(stores[0], "a")
        assert [await _ids(store) for store in stores] == [["a"]] * 4

    async def test_an_open_store_cannot_be_opened_again(self, store: Store) -> None:
        with pytest.raises(StoreError):
            await store.open()
        await _add(store, "a")

    async def test_a_closed_store_opens_again_with_its_data_and_owns_nothing(
        self, store: Store
    ) -> None:
        await _add(store, "a", owned=True)
        await store.close()
        await store.close()
        await store.open()
        assert await _read(store, "a") == _blocks("a", 0, 2)
        assert await _ready(store) == ["a"]
        with pytest.raises(OwnershipError):
            await _append(store, Batch("a", 2, _blocks("a", 2, 3), {}))

    async def test_closing_gives_up_every_lane(self, store: Store, other: Store) -> None:
        await _add(store, "a", owned=True)
        await _add(store, "b", owned=True, status=_COMPLETED)
        await store.close()
        assert await other.claim("a")
        await other.delete(["b"])
        with pytest.raises(StoreError):
            await _append(store, Batch("a", 2, _blocks("a", 2, 3), {}))

    # Journals

    async def test_what_is_not_stored_is_empty(self, store: Store) -> None:
        for ref in ("a", "", "a\0b"):
            assert await store.info(ref) is None
            assert await _ids(store, prefix=ref) == []
        assert await _read(store, "a") == []
        assert await store.read_shared(_block(b"none")[0]) is None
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
            await _add(store, lane, owned=True)
        for position in range(2, 302, 100):
            for lane in "ab":
                blocks = _blocks(lane, position, position + 100)
                await _append(store, Batch(lane, position, blocks, {}, sync=lane == "a"))
        for position in (0, 1, 301, 302, 1000):
            assert await _read(other, "a", position) == _blocks("a", position, 302)

    async def test_a_large_block_reads_back_whole(self, store: Store) -> None:
        block = _block(random.Random(1).randbytes(5 * 2**20))
        await _append(store, Batch("a", 0, [block], {}, _info("a")))
        assert await _read(store, "a") == [block]

    async def test_a_batch_may_have_no_blocks(self, store: Store, other: Store) -> None:
        await _add(store, "a", owned=True, held=True)
        await _append(store, Batch("a", 2, [], {}, sync=True))
        await _append(store, Batch("a", 2, [], {}, _info("a"), sync=True, release=True))
        assert await _ready(other) == ["a"]
        assert len(await _read(other, "a")) == 2

    @pytest.mark.parametrize("position", [0, 1, 3])
    async def test_an_append_at_the_wrong_position_changes_nothing(
        self, store: Store, position: int
    ) -> None:
        await _add(store, "a", owned=True)
        cid, data = _block(b"shared")
        ended = _info("a", status=_COMPLETED)
        with pytest.raises(OwnershipError):
            await _append(store, Batch("a", position, _blocks("x", 0, 1), {cid: data}, ended))
        assert await _read(store, "a") == _blocks("a", 0, 2)
        assert await store.info("a") == _info("a")
        assert await store.read_shared(cid) is None
        await _append(store, Batch("a", 2, _blocks("a", 2, 3), {}))

    async def test_only_position_0_creates_a_lane(self, store: Store) -> None:
        with pytest.raises(OwnershipError):
            await _append(store, Batch("a", 1, _blocks("a", 1, 2), {}, _info("a")))
        assert await _ids(store) == []

    async def test_a_refused_append_does_not_fail_those_made_with_it(self, store: Store) -> None:
        batches = [_whole("a"), Batch("none", 1, _blocks("x", 0, 1), {}), _whole("b")]
        outcomes = await asyncio.gather(
            *(_append(store, batch) for batch in batches), return_exceptions=True
        )
        assert [type(each) for each in outcomes] == [type(None), OwnershipError, type(None)]
        assert sorted(await _ids(store)) == ["a", "b"]

    async def test_many_lanes_are_written_at_once(self, store: Store, other: Store) -> None:
        async def write(writer: Store, lane: str) -> None:
            await _add(writer, lane, owned=True, shared=dict([_block(b"setup")]))
            for position in range(2, 6):
                blocks = _blocks(lane, position, position + 1)
                await _append(writer, Batch(lane, position, blocks, {}, sync=position == 4))

        lanes = [f"lane{number}" for number in range(40)]
        await asyncio.gather(*map(write, [store, other] * 20, lanes))
        for lane in lanes:
            assert await _read(store, lane) == _blocks(lane, 0, 6)

    async def test_restored_lanes_are_whole_and_have_no_owner(
        self, store: Store, other: Store
    ) -> None:
        cid, data = _block(b"setup")
        await store.restore([_whole("a", {cid: data}, held=True), _whole("b", {cid: data})])
        assert await _read(other, "a") == _blocks("a", 0, 2)
        assert await other.read_shared(cid) == data
        assert await other.info("a") == _info("a", held=True)
        assert await _ready(other) == ["b"]
        assert await other.claim("a")

    @pytest.mark.parametrize("repeated", ["a", "b"])
    async def test_restore_is_all_or_none(self, store: Store, repeated: str) -> None:
        await _add(store, "a")
        cid, data = _block(b"setup")
        with pytest.raises(OwnershipError):
            await store.restore([_whole("b", {cid: data}), _whole(repeated)])
        assert await _ids(store) == ["a"]
        assert await store.read_shared(cid) is None

    # The index

    async def test_every_field_of_the_index_reads_back(self, store: Store) -> None:
        fixed: dict[str, Any] = {
            "intent": "é \0 ' \" \\ % \U0001f600",
            "scope": f'"{_noise(3000)}"',
            "created": 2**46,
            "parent": "p",
            "previous": "bafyp",
        }
        first = fixed | {"due": 2**46, "held": True}
        await _add(store, "a", owned=True, **first)
        assert await store.info("a") == _info("a", **first)
        changed = {"status": _COMPLETED, "cid": "bafynew", "updated": 2**46 + 1, "cycles": 2**33}
        last = _info("a", **fixed, **changed, tokens=2**46, rerun_on_start=True)
        await _append(store, Batch("a", 2, _blocks("a", 2, 3), {}, last))
        await _append(store, Batch("a", 3, _blocks("a", 3, 4), {}))
        found = await store.info("a")
        assert found == last
        assert type(last.status) is type(found.status)
        assert list(await store.lanes(LaneQuery(scope=last.scope))) == [last]
        assert await store.info("bafynew") == last
        for ref in ("bafya", "bafyne", "A"):
            assert await store.info(ref) is None

    async def test_lanes_are_listed_last_stored_first_and_in_pages(self, store: Store) -> None:
        for lane in "cadb":
            await _add(store, lane)
        assert await _ids(store) == list("bdac")
        assert await _ids(store, limit=2) == list("bd")
        assert await _ids(store, before="d", limit=1) == ["a"]
        assert await _ids(store, before="c") == []
        assert await _ids(store, before="unknown") == []
        assert await _ids(store, limit=0) == []

    async def test_each_filter_applies_before_the_limit(self, store: Store) -> None:
        filters: dict[str, Any] = {
            "scope": '{"tenant": 1}',
            "status": _WAITING,
            "node": "o://other",
            "parent": "p",
            "previous": "bafyp",
            "rerun_on_start": True,
        }
        await _add(store, "all", **filters)
        for name, value in filters.items():
            await _add(store, name, **{name: value})
        await _add(store, "plain")
        for name, value in filters.items():
            assert await _ids(store, limit=2, **{name: value}) == [name, "all"]
        assert await _ids(store, **filters) == ["all"]
        assert "all" not in await _ids(store, rerun_on_start=False)
        assert "all" not in await _ids(store, scope="null")

    async def test_a_prefix_is_literal_and_matches_an_id_or_a_cid(self, store: Store) -> None:
        for lane in ("a_1", "ab1", "A_1", "a-2"):
            await _add(store, lane)
        assert await _ids(store, prefix="a_") == ["a_1"]
        assert await _ids(store, prefix="a") == ["a-2", "ab1", "a_1"]
        assert await _ids(store, prefix="bafyab1") == ["ab1"]
        for prefix in ("%", "*", "1", "\\"):
            assert await _ids(store, prefix=prefix) == []

    # Ownership

    async def test_only_the_owner_writes_or_releases(self, store: Store, other: Store) -> None:
        await _add(store, "a", owned=True)
        await other.release("a")
        assert not await other.claim("a")
        for batch in (_whole("a"), Batch("a", 2, _blocks("a", 2, 3), {}), Batch("a", 2, [], {})):
            with pytest.raises(OwnershipError):
                await _append(other, batch)
        assert await store.claim("a")
        assert len(await _read(store, "a")) == 2

    @pytest.mark.parametrize("in_batch", [False, True])
    async def test_a_released_lane_passes_to_the_next_owner(
        self, store: Store, other: Store, in_batch: bool
    ) -> None:
        await _add(store, "a", owned=True)
        await _append(store, Batch("a", 2, _blocks("a", 2, 3), {}, release=in_batch))
        if not in_batch:
            await store.release("a")
        batch = Batch("a", 3, _blocks("a", 3, 4), {})
        with pytest.raises(OwnershipError):
            await _append(store, batch)
        assert await other.claim("a")
        assert not await store.claim("a")
        await _append(other, batch)
        assert await _read(store, "a") == _blocks("a", 0, 4)

    async def test_one_of_many_creates_a_lane_and_one_claims_it(self, open_store: Open) -> None:
        stores = [await open_store() for _ in range(4)]
        for lane in "abcde":
            outcomes = await asyncio.gather(
                *(_add(store, lane) for store in stores), return_exceptions=True
            )
            assert [type(each) for each in outcomes if each] == [OwnershipError] * 3
            assert sum(await asyncio.gather(*(store.claim(lane) for store in stores))) == 1

    async def test_claimable_lanes_are_the_oldest_that_can_go_on(
        self, store: Store, other: Store, open_store: Open
    ) -> None:
        gone, soon = await open_store(), now_ms() + 3_600_000
        await _add(store, "due", status=_WAITING, due=now_ms() - 60_000)
        await _add(gone, "orphaned", owned=True)
        await gone.close()
        await _add(store, "signalled", status=_WAITING, due=soon)
        await _add(store, "pending", status=LaneStatus.PENDING)
        await _add(store, "mine", owned=True)
        await _add(other, "theirs", owned=True)
        await _add(store, "waiting", status=_WAITING)
        await _add(store, "not-due", status=_WAITING, due=soon)
        await _add(store, "held", held=True)
        await _add(store, "elsewhere", node="o://other")
        for status in (_COMPLETED, LaneStatus.FAILED, LaneStatus.CANCELLED):
            await _add(store, status.value, status=status)
        for lane in ("signalled", "held", "completed", "theirs"):
            await store.signal(lane, Signal("s", "1"))
        assert await _ready(store) == ["due", "orphaned", "signalled", "pending"]
        assert await _ready(store, 2) == ["due", "orphaned"]
        assert list(await store.claimable(["o://other", "o://none"], 9)) == ["elsewhere"]
        assert list(await store.claimable([], 9)) == []

    async def test_changed_returns_though_nothing_did(self, store: Store) -> None:
        async with asyncio.timeout(_PATIENCE_SECONDS):
            await asyncio.gather(store.changed(), store.changed())

    # Signals

    async def test_the_first_signal_of_an_id_wins(self, store: Store, other: Store) -> None:
        await _add(store, "a")
        await _add(store, "b")
        signals = [Signal(f"z\0{_noise(3000)}", '{"b": 1,  "a": "\\u0000"}'), Signal("y", "2")]
        for signal in signals:
            assert await other.signal("a", signal) == signal
        assert await store.signal("a", Signal("y", "3")) == signals[1]
        assert await store.signal("b", Signal("y", "3")) == Signal("y", "3")
        assert list(await store.signals("a")) == signals
        await store.unmark("a")
        assert list(await store.signals("a")) == signals

    async def test_racing_signals_agree_on_the_winner(self, open_store: Open) -> None:
        stores = [await open_store() for _ in range(4)]
        await _add(stores[0], "a")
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
            await _add(store, lane, parent=parent)
        await store.signal("c", Signal("s", "1"))
        assert await _marked(store) == set("abc")
        assert list(await store.signals("b")) == []
        assert await _marked(store) == set("abc")
        await store.unmark("b")
        assert await _marked(store) == set("ac")

    async def test_a_batch_neither_sets_nor_clears_the_mark(
        self, store: Store, other: Store
    ) -> None:
        """Or an answer that comes just as its lane begins to wait would be missed."""
        await _add(store, "a", owned=True, signalled=True)
        assert await _marked(store) == set()
        await other.signal("a", Signal("s", "1"))
        await _append(store, Batch("a", 2, [], {}, _info("a", status=_WAITING), release=True))
        assert await _ready(store) == ["a"]
        await store.unmark("a")
        assert await _ready(store) == []

    async def test_owned_with_names_only_own_lanes_with_that_signal(
        self, store: Store, other: Store
    ) -> None:
        for writer, lane, name in ((store, "a", "x"), (store, "b", "y"), (other, "c", "x")):
            await _add(writer, lane, owned=True)
            await other.signal(lane, Signal(name, "1"))
        await store.unmark("a")
        assert list(await store.owned_with("x")) == ["a"]
        await store.release("a")
        assert list(await store.owned_with("x")) == []

    # Blocked lanes

    async def test_why_a_lane_is_blocked_reads_back_until_a_batch_clears_it(
        self, blocking: Store, other: Store
    ) -> None:
        why = f"é \0 ' {_noise(3000)}"
        await _add(blocking, "a")
        await _reindex(blocking, "a", blocked=why)
        assert await other.info("a") == _info("a", blocked=why)
        assert list(await other.lanes(LaneQuery())) == [_info("a", blocked=why)]
        assert [info for _, info in await other.blocked_since(0, 9)] == [_info("a", blocked=why)]
        await _reindex(other, "a")
        assert await blocking.info("a") == _info("a")
        assert (await _blocked(blocking), await _ready(blocking)) == ([], ["a"])

    async def test_a_blocked_lane_is_not_claimable_and_hides_none_that_is(
        self, blocking: Store, other: Store
    ) -> None:
        for lane in ("running", "due", "signalled", "free"):
            await _add(blocking, lane)
        await blocking.signal("signalled", Signal("s", "1"))
        await _reindex(blocking, "running", blocked="why")
        await _reindex(blocking, "due", blocked="why", status=_WAITING, due=1)
        await _reindex(blocking, "signalled", blocked="why", status=_WAITING)
        assert await _ready(other, 1) == ["free"]
        assert await other.claim("running")
        await other.release("running")
        assert await _ready(other) == ["free"]

    async def test_each_blocking_has_a_higher_number_than_any_before(
        self, blocking: Store, other: Store
    ) -> None:
        for lane in "abc":
            await _add(blocking, lane)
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
        await asyncio.gather(*(_add(blocking, lane) for lane in "abc"))
        await asyncio.gather(*(_reindex(blocking, lane, blocked="why") for lane in "abc"))
        await blocking.restore([_whole(lane, blocked="why") for lane in "de"])
        found = []
        number = 0
        while page := await blocking.blocked_since(number, 1):
            ((number, info),) = page
            found.append(info.id)
        assert sorted(found) == list("abcde")

    async def test_a_new_signal_unblocks_its_own_lane_and_no_other(
        self, blocking: Store, other: Store
    ) -> None:
        await _add(blocking, "a")
        await _add(blocking, "b", parent="a")
        await blocking.signal("b", Signal("earlier", "1"))
        await _reindex(blocking, "a", blocked="why", status=_WAITING)
        await _reindex(blocking, "b", blocked="why", status=_WAITING, parent="a")
        await other.signal("b", Signal("earlier", "1"))
        assert await _blocked(blocking) == list("ab")
        await other.signal("b", Signal("s", "1"))
        assert await blocking.info("b") == _info("b", status=_WAITING, parent="a", signalled=True)
        assert (await _blocked(blocking), await _ready(blocking)) == (["a"], ["b"])

    # Deleting

    async def test_a_deleted_lane_leaves_nothing_to_a_new_one_of_its_id(self, store: Store) -> None:
        await _add(store, "kept")
        await _add(store, "a", parent="kept", previous="bafykept")
        await store.signal("a", Signal("s", "1"))
        await store.delete(["a", "a", "unknown"])
        assert await store.info("bafya") is None
        assert await _read(store, "a") == []
        assert await _ids(store, parent="kept") == await _ids(store, previous="bafykept") == []
        assert await _ids(store) == await _ready(store) == ["kept"]
        await _append(store, Batch("a", 0, _blocks("new", 0, 1), {}, _info("a")))
        assert await _read(store, "a") == _blocks("new", 0, 1)
        assert "a" not in await _marked(store)
        assert list(await store.signals("a")) == []

    async def test_a_shared_block_goes_with_the_last_lane_that_uses_it(self, store: Store) -> None:
        cid, data = _block(b"setup")
        await _add(store, "a", shared={cid: data})
        await _add(store, "b", owned=True)
        for position in (2, 3):
            blocks = _blocks("b", position, position + 1)
            await _append(store, Batch("b", position, blocks, {cid: data}, release=position == 3))
        await store.restore([_whole("c", {cid: data})])
        await store.delete(["a"])
        assert await store.read_shared(cid) == data
        await store.delete(["b", "c"])
        assert await store.read_shared(cid) is None

    async def test_nothing_is_deleted_if_one_lane_has_an_owner(
        self, store: Store, other: Store
    ) -> None:
        await _add(store, "a")
        await _add(store, "b", owned=True)
        for deleter in (store, other):
            with pytest.raises(OwnershipError):
                await deleter.delete(["a", "b"])
        assert await _ids(store) == ["b", "a"]

    # Named values

    async def test_values_are_kept_as_written_in_their_scopes(
        self, store: Store, other: Store
    ) -> None:
        key, scope, value = _noise(1024), f'"{_noise(3000)}"', '{"b": 1e400,  "a": "\\u0000"}'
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
        block = _block(random.Random(2).randbytes(2**20))
        await _append(store, Batch("a", 0, [block], {}, _info("a")))
        for scope in "12":
            await store.put(scope, "key", "1")
        after = await store.usage()
        assert (after["lanes"], after["values"]) == (1, 2)
        assert after["bytes"] >= before["bytes"] + 2**19

    # Real lanes

    async def test_a_lane_replays_and_verifies_in_another_host(self, connect: Connect) -> None:
        from olane.plugins.archive import verify

        async with _host(connect, "mail") as host:
            lane = await (await host.start(_shop([]))).run("Mail \0 it.", scope={"tenant": 1})
        async with _host(connect) as host:
            replayed = await host.lanes.replay(lane.cid, scope={"tenant": 1})
            assert replayed.result == "Done."
            assert replayed.as_json() == lane.as_json()
            assert await host.lanes.list() == [lane.info]
            assert (await verify(host, lane.id)).cid == lane.cid

    async def test_a_host_takes_up_a_lane_that_another_approves(self, connect: Connect) -> None:
        effects: list[str] = []
        async with _host(connect, "mail", "refund") as host:
            lane = await (await host.start(_shop(effects))).run("Refund it.")
        assert lane.status is _WAITING
        async with _host(connect, "mail", "refund", adopt=True) as worker, _host(connect) as desk:
            await worker.start(_shop(effects))
            lane = await desk.lanes.load(lane.id)
            await lane.approve()
            async with asyncio.timeout(_PATIENCE_SECONDS):
                await lane.wait()
        assert (lane.result, effects) == ("Done.", ["mail", "refund"])

    async def test_a_lane_that_one_host_cannot_resume_is_taken_up_by_one_that_can(
        self, connect: Connect
    ) -> None:
        """With `blocked_since` or without."""
        effects: list[str] = []
        async with _host(connect, "refund") as host:
            lane = await (await host.start(_shop(effects))).run("Refund it.")
            await lane.approve()
        async with _host(connect, "refund") as lacking:
            await lacking.start(LaneNode(_NODE))
            with pytest.raises(OlaneError, match="cannot resume here"):
                await lacking.lanes.resume(lane.id)
            assert (await lacking.lanes.load(lane.id)).cid == lane.cid
        async with _host(connect, "refund", adopt=True) as worker:
            await worker.start(_shop(effects))
            await _until(lambda: effects)
            lane = await (await worker.lanes.load(lane.id)).wait()
            assert (await worker.lanes.info(lane.id)).blocked is None
        assert (lane.result, effects) == ("Done.", ["refund"])

    async def test_hosts_that_start_one_id_get_one_lane(self, connect: Connect) -> None:
        effects: list[str] = []
        async with _host(connect, "mail") as one, _host(connect, "mail") as two:
            shops = [await host.start(_shop(effects)) for host in (one, two)]
            async with asyncio.timeout(_PATIENCE_SECONDS):
                lanes = await asyncio.gather(*(shop.run("Mail it.", id="once") for shop in shops))
        assert lanes[0].cid == lanes[1].cid
        assert effects == ["mail"]

    async def test_a_running_lane_is_cancelled_but_not_taken_from_another_host(
        self, connect: Connect
    ) -> None:
        effects: list[str] = []
        async with _host(connect, "hang") as one, _host(connect, "hang") as two:
            await two.start(_shop(effects))
            lane = await one.lanes.submit("Hang.", await one.start(_shop(effects)))
            await _until(lambda: effects)
            with pytest.raises(OwnershipError):
                await two.lanes.resume(lane.id)
            async with asyncio.timeout(_PATIENCE_SECONDS):
                await (await two.lanes.load(lane.id)).cancel()
        assert (lane.status, effects) == (LaneStatus.CANCELLED, ["hang"])

    async def test_a_closed_host_leaves_its_lane_to_the_next(self, connect: Connect) -> None:
        effects: list[str] = []
        async with _host(connect, "mail", "hang") as host:
            lane = await host.lanes.submit("Hang.", await host.start(_shop(effects)))
            await _until(lambda: "hang" in effects)
        async with _host(connect, "mail", "hang") as host:
            await host.start(_shop(effects))
            lane = await host.lanes.resume(lane.id)
        assert (lane.result, effects) == ("Done.", ["mail", "hang", "hang"])
