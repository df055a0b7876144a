"""The store `memory:`, which lasts as long as its object."""

import itertools
from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Reversible, Sequence

from attrs import Factory, define, evolve

from olane import ErrorCode, LaneStatus, OwnershipError, StoreError, hookimpl
from olane.kit import Batch, Block, LaneInfo, LaneQuery, Progress, Store, now_ms
from olane.records import Json, Signal


@define
class _Lane:
    info: LaneInfo
    number: int
    owner: "MemoryStore | None" = None
    # Not pairs, which would each bring the garbage collector's next full run nearer.
    cids: list[bytes] = Factory(list)
    blocks: list[bytes] = Factory(list)
    shared: tuple[bytes, ...] = ()
    signals: dict[str, Signal] = Factory(dict)
    signalled: bool = False
    claims: int = 0
    place: tuple[int, int, str] | None = None  # in its node's queue

    def wake(self) -> int | None:
        """From when a host should resume it."""
        info = self.info
        if self.owner or info.blocked or info.held or info.status.ended:
            return None
        if self.signalled or info.status is not LaneStatus.WAITING:
            return 0
        return None if info.due is None else max(info.due, 0)

    def current(self) -> LaneInfo:
        same = self.info.signalled == self.signalled
        return self.info if same else evolve(self.info, signalled=self.signalled)


def _turn_of(lane: _Lane) -> int:
    return lane.info.turn


@define
class _Data:
    lanes: dict[str, _Lane] = Factory(dict)
    # For each node, the `wake`, number and id of every lane that has a `wake`, in order.
    queues: dict[str, list[tuple[int, int, str]]] = Factory(dict)
    by_cid: dict[str, _Lane] = Factory(dict)
    related: dict[str, dict[str, _Lane]] = Factory(dict)  # by their `parent` and `previous`
    threads: dict[tuple[Json, str], list[_Lane]] = Factory(dict)  # each in the order of its turns
    shared: dict[bytes, bytes] = Factory(dict)
    users: Counter[bytes] = Factory(Counter)
    values: dict[Json, dict[str, Json]] = Factory(dict)
    created: int = 0
    blocked: dict[str, int] = Factory(dict)  # in the order of their numbers
    blockings: int = 0


class MemoryStore(Store):
    has_threads = True

    def __init__(self) -> None:
        self._data = _Data()
        self._open = False
        self._owned: dict[str, _Lane] = {}

    def connect(self) -> "MemoryStore":
        """Another owner on the same data, for a second host."""
        other = MemoryStore()
        other._data = self._data
        return other

    async def open(self) -> None:
        if self._open:
            message = "This store is open in another host. Give each host `store.connect()`."
            raise StoreError(message, ErrorCode.INVALID_STATE)
        self._open = True

    async def close(self) -> None:
        self._open = False
        for lane_id in list(self._owned):
            await self.release(lane_id)

    def append(self, batch: Batch) -> None:
        lane = self._data.lanes.get(batch.lane)
        if lane is None and batch.position == 0:
            self._check_needs(batch)
            lane = self._create(batch)
            self._own(lane)
        elif lane is None or lane.owner is not self or not 0 < batch.position == len(lane.blocks):
            raise OwnershipError(
                f"Lane {batch.lane} is not this host's to write at {batch.position}."
            )
        self._write(lane, batch)

    def _check_needs(self, batch: Batch) -> None:
        info = batch.info
        if info and info.thread:
            turns = self._data.threads.get((info.scope, info.thread), [])
            place = bisect_left(turns, info.turn, key=_turn_of)
            if place < len(turns) and turns[place].info.turn == info.turn:
                raise OwnershipError(f"The thread {info.thread!r} already has a turn {info.turn}.")
        for ref in batch.needs:
            if ref not in self._data.lanes and ref not in self._data.by_cid:
                raise StoreError(f"No lane {ref!r}.", ErrorCode.NOT_FOUND)

    def _create(self, batch: Batch) -> _Lane:
        data, info = self._data, batch.info
        assert info
        data.created += 1
        lane = data.lanes[batch.lane] = _Lane(info, data.created)
        for key in filter(None, (info.parent, info.previous)):
            data.related.setdefault(key, {})[batch.lane] = lane
        if info.thread:
            insort(data.threads.setdefault((info.scope, info.thread), []), lane, key=_turn_of)
        return lane

    def _write(self, lane: _Lane, batch: Batch) -> None:
        for cid, block in batch.blocks:
            lane.cids.append(cid)
            lane.blocks.append(block)
        if batch.shared:
            self._share(lane, batch.shared)
        if batch.info:
            self._index(lane, batch.info)
        if batch.release or lane.owner is None:
            self._free(lane)

    def _share(self, lane: _Lane, blocks: Mapping[bytes, bytes]) -> None:
        for cid, block in blocks.items():
            if cid not in lane.shared:
                lane.shared += (cid,)
                self._data.shared.setdefault(cid, block)
                self._data.users[cid] += 1

    def _index(self, lane: _Lane, info: LaneInfo) -> None:
        data = self._data
        data.by_cid.pop(lane.info.cid, None)
        if info.thread != lane.info.thread:  # it was imported outside its thread
            info = evolve(info, thread=lane.info.thread, turn=lane.info.turn)
        lane.info = info
        data.by_cid[info.cid] = lane
        data.blocked.pop(info.id, None)
        if info.blocked:
            data.blockings += 1
            data.blocked[info.id] = data.blockings

    def _own(self, lane: _Lane) -> None:
        lane.owner = self
        lane.claims += 1
        self._owned[lane.info.id] = lane
        self._dequeue(lane)

    def _free(self, lane: _Lane) -> None:
        lane.owner = None
        self._owned.pop(lane.info.id, None)
        self._requeue(lane)

    def _dequeue(self, lane: _Lane) -> None:
        if lane.place:
            queue = self._data.queues[lane.info.node]
            del queue[bisect_left(queue, lane.place)]
            lane.place = None

    def _requeue(self, lane: _Lane) -> None:
        self._dequeue(lane)
        if (wake := lane.wake()) is not None:
            lane.place = wake, lane.number, lane.info.id
            insort(self._data.queues.setdefault(lane.info.node, []), lane.place)

    async def restore(self, batches: Sequence[Batch]) -> None:
        for lane, count in Counter(batch.lane for batch in batches).items():
            if count > 1 or lane in self._data.lanes:
                raise OwnershipError(f"Lane {lane} is already stored.")
        infos = [batch.info for batch in batches if batch.info and batch.info.thread]
        if len({(info.scope, info.thread, info.turn) for info in infos}) < len(infos):
            raise OwnershipError("Two of the lanes are the same turn of one thread.")
        for batch in batches:
            self._check_needs(batch)
        for batch in batches:
            self._write(self._create(batch), batch)

    async def read(self, lane: str, position: int = 0) -> Sequence[Block]:
        found = self._data.lanes.get(lane)
        if found is None:
            return []
        return list(zip(found.cids[position:], found.blocks[position:], strict=True))

    async def read_shared(self, cid: bytes) -> bytes | None:
        return self._data.shared.get(cid)

    async def info(self, ref: str) -> LaneInfo | None:
        lane = self._data.lanes.get(ref) or self._data.by_cid.get(ref)
        return lane.current() if lane else None

    async def lanes(self, query: LaneQuery) -> Sequence[LaneInfo]:
        data, key = self._data, query.parent or query.previous
        among: Reversible[_Lane] = (data.related.get(key, {}) if key else data.lanes).values()
        if query.thread and query.scope:
            among = data.threads.get((query.scope, query.thread), [])
        last = data.lanes.get(query.before or "")
        below = data.created + 1 if query.before is None else last.number if last else 0
        wanted = query.equalities().items()
        found = (
            lane.current()
            for lane in reversed(among)
            if lane.number < below
            and all(getattr(lane.info, name) == value for name, value in wanted)
            and any(text.startswith(query.prefix or "") for text in (lane.info.id, lane.info.cid))
        )
        return list(itertools.islice(found, query.limit))

    async def claim(self, lane: str) -> bool:
        found = self._data.lanes.get(lane)
        if found is None or found.owner not in (None, self):
            return False
        self._own(found)
        return True

    async def release(self, lane: str) -> None:
        if (found := self._data.lanes.get(lane)) and found.owner is self:
            self._free(found)

    async def claimable(self, nodes: Collection[str], limit: int) -> Sequence[str]:
        now = now_ms()
        ready = []
        for node in set(nodes):
            queue = self._data.queues.get(node, [])
            first_timer = bisect_left(queue, (1,))
            ready += queue[: min(first_timer, limit)]
            ready += [each for each in queue[first_timer : first_timer + limit] if each[0] <= now]
        ready.sort(key=lambda place: place[1])
        return [lane_id for _, _, lane_id in ready[:limit]]

    async def progress(self, lanes: Collection[str]) -> Mapping[str, Progress]:
        now = now_ms()
        found = {}
        for lane_id in lanes:
            if lane := self._data.lanes.get(lane_id):
                info = lane.info
                stamp = lane.number, lane.claims, lane.signalled, info.blocked, info.can_go_on(now)
                found[lane_id] = Progress(len(lane.blocks), lane.owner is not None, stamp)
        return found

    async def blocked_since(self, number: int, limit: int) -> Sequence[tuple[int, LaneInfo]]:
        data = self._data
        newest_first = reversed(data.blocked.items())
        later = list(itertools.takewhile(lambda each: each[1] > number, newest_first))
        return [(n, data.lanes[lane_id].current()) for lane_id, n in later[::-1][:limit]]

    async def signal(self, lane: str, signal: Signal) -> Signal:
        found = self._data.lanes.get(lane)
        if found is None:
            raise StoreError(f"No lane {lane!r}.", ErrorCode.NOT_FOUND)
        if signal.id in found.signals:
            return found.signals[signal.id]
        found.signals[signal.id] = signal
        if self._data.blocked.pop(lane, None):
            found.info = evolve(found.info, blocked=None)
        while found:
            found.signalled = True
            self._requeue(found)
            found = self._data.lanes.get(found.info.parent or "")
        return signal

    async def signals(self, lane: str) -> Sequence[Signal]:
        found = self._data.lanes.get(lane)
        return list(found.signals.values()) if found else []

    async def unmark(self, lane: str) -> None:
        found = self._data.lanes.get(lane)
        if found and found.owner is self and found.info.status is not LaneStatus.WAITING:
            found.signalled = False
            self._requeue(found)

    async def owned_with(self, signal_id: str) -> Sequence[str]:
        return [lane_id for lane_id, lane in self._owned.items() if signal_id in lane.signals]

    async def delete(self, lanes: Collection[str]) -> None:
        data = self._data
        doomed = [data.lanes[lane] for lane in set(lanes) if lane in data.lanes]
        for lane in doomed:
            if lane.owner:
                raise OwnershipError(f"Lane {lane.info.id} is running.")
        found = [lane.info for lane in doomed]
        self.check_deletable(lanes, found, [*itertools.chain(*map(self._relatives_of, found))])
        for lane in doomed:
            info = lane.info
            del data.lanes[info.id], data.by_cid[info.cid]
            self._dequeue(lane)
            data.blocked.pop(info.id, None)
            for key in filter(None, (info.parent, info.previous)):
                del data.related[key][info.id]
                if not data.related[key]:
                    del data.related[key]
            if info.thread:
                turns = data.threads[info.scope, info.thread]
                del turns[bisect_left(turns, info.turn, key=_turn_of)]
                if not turns:
                    del data.threads[info.scope, info.thread]
            for cid in lane.shared:
                data.users[cid] -= 1
                if not data.users[cid]:
                    del data.users[cid], data.shared[cid]

    def _relatives_of(self, info: LaneInfo) -> Iterator[LaneInfo]:
        if parent := self._data.lanes.get(info.parent or ""):
            yield parent.info
        for key in (info.id, info.cid):
            yield from (lane.info for lane in self._data.related.get(key, {}).values())

    async def put(self, scope: Json, key: str, value: Json | None) -> None:
        if value is None:
            self._data.values.get(scope, {}).pop(key, None)
            if not self._data.values.get(scope):
                self._data.values.pop(scope, None)
        else:
            self._data.values.setdefault(scope, {})[key] = value

    async def get(self, scope: Json, key: str) -> Json | None:
        return self._data.values.get(scope, {}).get(key)

    async def keys(self, scope: Json, prefix: str) -> Sequence[str]:
        return sorted(key for key in self._data.values.get(scope, ()) if key.startswith(prefix))

    async def usage(self) -> Mapping[str, int]:
        data = self._data
        values = [value for scoped in data.values.values() for value in scoped.values()]
        blocks = (block for lane in data.lanes.values() for block in lane.blocks)
        size = sum(map(len, itertools.chain(blocks, data.shared.values(), values)))
        return {"lanes": len(data.lanes), "values": len(values), "bytes": size}


@hookimpl
def olane_stores() -> Mapping[str, Callable[[str], Store]]:
    return {"memory": lambda _url: MemoryStore()}
