"""Hosts on one store in memory, whose time passes only when a test says so."""

import asyncio
from collections import Counter
from contextlib import AsyncExitStack
from datetime import UTC, datetime, timedelta

import pytest

from olane import Call, Host, LaneNode, StoreError, tool
from olane.plugins.schedules import schedule
from olane.plugins.stores.memory import MemoryStore
from olane.testing import ScriptedModel

MINUTE, HOUR, DAY = timedelta(minutes=1), timedelta(hours=1), timedelta(days=1)
WRITES = ("append", "put", "claim", "release", "signal", "delete")
READS = ("get", "keys", "info", "read")


def at(text):
    time = datetime.fromisoformat(text)
    return time if time.tzinfo else time.replace(tzinfo=UTC)


class UnreliableStore(MemoryStore):
    """It counts its operations, and awaits `trouble(name, "before" or "after")` around each."""

    def __init__(self, other):
        super().__init__()
        self._data = other._data
        self.counts = Counter()
        self.is_dead = False
        for name in (*WRITES, *READS):
            setattr(self, name, self._watched(name, getattr(super(), name)))

    async def trouble(self, name, when):
        pass

    def _watched(self, name, operation):
        async def watched(*arguments):
            self.counts[name] += 1
            await self.trouble(name, "before")
            if self.is_dead:
                raise StoreError("Its host is dead.")
            result = operation(*arguments)
            result = result and await result
            await self.trouble(name, "after")
            return result

        return watched

    def die(self):
        self.is_dead = True
        for lane in list(self._data.lanes.values()):
            if lane.owner is self:
                self._free(lane)

    async def close(self):
        self.die()


class Office:
    """`runs` has the time and the scope of each run of the scheduled task."""

    def __init__(self, clock, stack):
        self.clock = clock
        self.store = MemoryStore()
        self.runs = []
        self.may_finish = asyncio.Event()
        self.may_finish.set()
        self._stack = stack
        self.set_clock("2027-01-04 08:00")

    @property
    def times(self):
        return [f"{time:%d %H:%M}" for time, _ in self.runs]

    async def host(self, **options):
        store = UnreliableStore(self.store)

        @tool
        async def work(call: Call) -> None:
            if not store.is_dead:
                self.runs.append((datetime.fromtimestamp(self.clock.now / 1000, UTC), call.scope))
                await self.may_finish.wait()

        model = options.pop("model", None) or ScriptedModel([[("work", {})], "Done."])
        host = await self._stack.enter_async_context(Host(store=store, model=model, **options))
        await host.start(LaneNode("o://office", tools=[work]))
        return host

    async def schedule(self, name="job", **options):
        async with Host(store=self.store.connect(), adopt=False) as host:
            return await schedule(host, name, "Do the job.", "o://office", **options)

    def set_clock(self, text):
        self.clock.now = round(at(text).timestamp() * 1000)

    async def wait(self, seconds=3):
        for _ in range(round(seconds * 4)):
            self.clock.skip(0.25)
            for _ in range(25):
                await asyncio.sleep(0)

    async def visit(self, *times):
        """Spend a few seconds at each of these times."""
        for text in times:
            self.set_clock(text)
            await self.wait()


@pytest.fixture
async def office(clock):
    async with AsyncExitStack() as stack:
        office = Office(clock, stack)
        yield office
        office.may_finish.set()
