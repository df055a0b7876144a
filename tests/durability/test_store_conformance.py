import subprocess
import sys

import pytest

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


def test_the_testing_package_imports_without_pytest():
    code = "import sys; sys.modules['pytest'] = None; from olane.testing import *; ScriptedModel"
    subprocess.run([sys.executable, "-c", code], check=True)
