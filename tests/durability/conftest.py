import sqlite3
from contextlib import closing

import pytest
from victims import Site

from olane.plugins.stores.sqlite import file_of


@pytest.fixture
def site(tmp_path):
    with Site(tmp_path / "site") as site:
        yield site


@pytest.fixture
def store_url(tmp_path):
    """To test another store, import a module's tests beside a fixture of this name."""
    return f"sqlite:///{tmp_path}/lanes.db"


@pytest.fixture
def copy_store(tmp_path):
    """Back a store up while it is in use, and give the URL of the restored copy."""

    def copy_store(url):
        copy = tmp_path / f"restored-{len(list(tmp_path.glob('restored-*.db')))}.db"
        with closing(sqlite3.connect(file_of(url))) as db, closing(sqlite3.connect(copy)) as to:
            db.backup(to)
        return f"sqlite:///{copy}"

    return copy_store
