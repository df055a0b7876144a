"""Nothing of a host uses its store after that has closed."""

import asyncio

from olane import Host
from olane.plugins.stores.memory import MemoryStore


async def test_the_watcher_has_ended_before_the_store_closes(monkeypatch):
    store = MemoryStore()
    is_watching = asyncio.Event()
    order = []

    async def changed():
        is_watching.set()
        try:
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0.05)  # as a driver does, to cancel its query
            order.append("watcher")

    async def close():
        order.append("store")

    monkeypatch.setattr(store, "changed", changed)
    monkeypatch.setattr(store, "close", close)
    async with Host(store=store, only=[]):
        await is_watching.wait()
    assert order == ["watcher", "store"]
