"""The tests that every store must pass."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack

import pytest
import pytest_asyncio

from olane.kit import Store
from olane.testing._stores.blocking import BlockingTests
from olane.testing._stores.deleting import DeletingTests
from olane.testing._stores.hosts import HostTests
from olane.testing._stores.index import IndexTests
from olane.testing._stores.journals import JournalTests
from olane.testing._stores.ownership import OwnershipTests
from olane.testing._stores.progress import ProgressTests
from olane.testing._stores.signals import SignalTests
from olane.testing._stores.support import Connect, Open
from olane.testing._stores.threads import ThreadTests
from olane.testing._stores.values import ValueTests


@pytest.mark.asyncio
class StoreConformance(
    JournalTests,
    IndexTests,
    OwnershipTests,
    ProgressTests,
    SignalTests,
    BlockingTests,
    DeletingTests,
    ThreadTests,
    ValueTests,
    HostTests,
):
    """Inherit from this in a class named `Test...`, and give it a fixture `connect`.

    `connect()` returns a new, unopened store each time, all on the same data. That data is empty
    when each test starts. It needs pytest and pytest-asyncio. The tests of `blocked_since` and
    `progress` are skipped for a store that has none of its own, and those of threads unless it
    sets `has_threads`.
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
