import subprocess
import sys

import pytest
from attrs import evolve

from olane import LaneStatus
from olane.kit import LaneInfo, Store
from olane.plugins.stores.memory import MemoryStore
from olane.plugins.stores.sqlite.store import SqliteStore
from olane.testing import StoreConformance


class TestMemoryStore(StoreConformance):
    @pytest.fixture
    def connect(self):
        return MemoryStore().connect


class TestSqliteStore(StoreConformance):
    @pytest.fixture
    def connect(self, tmp_path):
        return lambda: SqliteStore(tmp_path / "lanes.db")


class StoreThatKnowsNoBlocking(MemoryStore):
    """As one that was written for Olane 0.1.0, with a column for each field of that time."""

    blocked_since = Store.blocked_since
    progress = Store.progress

    def connect(self):
        other = StoreThatKnowsNoBlocking()
        other._data = self._data
        return other

    def append(self, batch):
        return super().append(evolve(batch, info=batch.info and evolve(batch.info, blocked=None)))


class TestStoreThatKnowsNoBlocking(StoreConformance):
    @pytest.fixture
    def connect(self):
        return StoreThatKnowsNoBlocking().connect


def test_a_store_written_for_olane_0_1_0_can_still_ask_whether_a_lane_can_go_on():
    """Its contract for `claimable` named this method, and its store in memory called it."""
    line = {"id": "a", "node": "o://n", "intent": "", "cid": "", "created": 1, "updated": 1}
    info = LaneInfo(status=LaneStatus.WAITING, due=5, **line)
    assert (info.can_go_on(4), info.can_go_on(5)) == (False, True)


def test_the_testing_package_imports_without_pytest():
    code = "import sys; sys.modules['pytest'] = None; from olane.testing import *; ScriptedModel"
    subprocess.run([sys.executable, "-c", code], check=True)
