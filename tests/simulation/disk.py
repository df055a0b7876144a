"""The store in memory, made slow and fallible, and able to lose what was not synced."""

import asyncio
import inspect
from contextlib import suppress

from olane import StoreError
from olane.kit import Store
from olane.plugins.stores.memory import MemoryStore
from simulation.ledger import TROUBLE
from simulation.loop import Loop, settle

_POLL_SECONDS = 0.05
_SYNCED = frozenset({"restore", "signal", "delete", "put"})
_WRITES = _SYNCED | {"append", "claim", "release", "unmark", "close"}


def at_once(work):
    """The value of a call of the store in memory, which never has to wait."""
    if work is None:
        return None
    try:
        work.send(None)
    except StopIteration as stop:
        return stop.value
    raise AssertionError("The store in memory waited.")


class Disk:
    """What all hosts share. It runs on a loop of its own, as a database does."""

    def __init__(self, simulation):
        self.loop = Loop(simulation.scheduler)
        self.simulation = simulation
        self.data = MemoryStore()
        self.connections = []
        self.writes = 0
        self._log = []  # each write so far
        self._synced = 0  # how many of those would survive a power cut

    def connect(self):
        connection = Connection(self)
        self.connections.append(connection)
        return connection

    def peek(self, method, *arguments):
        """For the simulation's own use. It takes no time, and never fails."""
        return at_once(getattr(self.data, method)(*arguments))

    def apply(self, connection, method, arguments, keywords):
        value = at_once(getattr(connection.owner, method)(*arguments, **keywords))
        if method in _WRITES:
            self._log.append((connection.owner, method, arguments, keywords))
            if method in _SYNCED or (method == "append" and arguments[0].sync):
                self._synced = len(self._log)
            if method != "claim" or value:
                self.writes += 1
                self.simulation.on_written(connection.process, method, arguments)
                for other in self.connections:
                    other.note_change()
        return value

    def lose_power(self):
        """Keep the synced writes, and some that followed. Nobody owns a lane afterwards."""
        kept = self.simulation.scheduler.random.randint(self._synced, len(self._log))
        del self._log[kept:]
        self._synced = kept
        self.data = MemoryStore()
        owners = {}
        for owner, method, arguments, keywords in self._log:
            owners[owner] = owners.get(owner) or self.data.connect()
            at_once(getattr(owners[owner], method)(*arguments, **keywords))
        for owner, replayed in owners.items():
            at_once(replayed.close())
            self._log.append((owner, "close", (), {}))
        self._synced = len(self._log)
        for connection in self.connections:
            connection.reconnect()


class Connection(Store):
    """One host's store. Its writes keep their order; its reads and writes can pass each other."""

    has_threads = True

    def __init__(self, disk):
        self.owner = disk.data.connect()
        self.process = None
        self._disk = disk
        self._scheduler = disk.simulation.scheduler
        self._last_write = 0.0
        self._writes_seen = 0
        self._watchers = []

    def reconnect(self):
        """Whatever was on its way is lost."""
        self.owner = self._disk.data.connect()

    def die(self):
        """The writes that it has sent may still arrive. Then its lanes are free."""
        latest = max(self._last_write - self._scheduler.time, 0) + 0.001
        self._disk.loop.call_later(self._scheduler.uniform(0, 2 * latest), self._hang_up)

    def _hang_up(self):
        self._disk.apply(self, "close", (), {})
        self._disk.connections.remove(self)
        self.owner = None

    def _send(self, method, arguments, keywords):
        scheduler = self._scheduler
        future = asyncio.get_running_loop().create_future()
        # Mostly quick, so that races are close, and sometimes slow, so that others get in between.
        delay = scheduler.uniform(0, 0.03 if scheduler.chance(0.03) else 0.002)
        arrival = scheduler.time + delay
        if method in _WRITES:
            arrival = self._last_write = max(arrival, self._last_write)
            self._disk.simulation.on_write_sent(method, arguments)
        sent = future, self.owner, method, arguments, keywords
        self._disk.loop.call_at(arrival, self._arrive, *sent)
        return future

    def _arrive(self, future, owner, method, arguments, keywords):
        simulation = self._disk.simulation
        is_write = method in _WRITES
        can_fail = method not in ("open", "close")
        value = error = None
        if owner is not self.owner:
            error = StoreError(f"The connection was lost ({TROUBLE}).") if can_fail else None
        elif can_fail and is_write and simulation.is_down("disk"):
            error = StoreError(f"The disk is full ({TROUBLE}).")
        elif can_fail and simulation.is_down("store"):
            error = StoreError(f"The store did not answer ({TROUBLE}).")
            if is_write and self._scheduler.chance(0.3):  # it was only the answer that was lost
                with suppress(StoreError):
                    self._disk.apply(self, method, arguments, keywords)
        else:
            try:
                value = self._disk.apply(self, method, arguments, keywords)
            except StoreError as refusal:
                error = refusal
        if is_write:
            simulation.story.tell(self.process, method, *arguments[:2], "->", error or value)
        if self._scheduler.chance(0.2):
            delay = self._scheduler.uniform(0, 0.003)
            future.get_loop().call_later(delay, settle, future, value, error)
        else:
            settle(future, value, error)

    def note_change(self):
        watchers, self._watchers = self._watchers, []
        for future in watchers:
            delay = self._scheduler.uniform(_POLL_SECONDS / 2, _POLL_SECONDS)
            future.get_loop().call_later(delay, settle, future, None, None)

    async def changed(self):
        loop = asyncio.get_running_loop()
        future = loop.create_future()
        self._watchers.append(future)
        if self._writes_seen != self._disk.writes:
            self._writes_seen = self._disk.writes
            self.note_change()
        timer = loop.call_later(1, settle, future, None, None)
        await future
        timer.cancel()

    def append(self, batch):
        return self._send("append", (batch,), {})


def _forwarding(method):
    async def forward(self, *arguments, **keywords):
        return await self._send(method, arguments, keywords)

    return forward


for _method, _ in inspect.getmembers(Store, inspect.iscoroutinefunction):
    if _method not in vars(Connection):
        setattr(Connection, _method, _forwarding(_method))
Connection.__abstractmethods__ = frozenset()
