import os

import pytest
from olane_store_postgres.testing import PostgresServer


@pytest.fixture(autouse=True)
def clean_environment(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("OLANE_", "PG"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("OLANE_HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def server():
    # With so slow a log writer, a crash does lose the commits that were not synced.
    settings = {"wal_writer_delay": "10s", "bgwriter_lru_maxpages": "0", "autovacuum": "off"}
    # Stopping the server is not a power cut, so the tests need not wait for the disk.
    with PostgresServer(fsync="off", deadlock_timeout="100ms", **settings) as server:
        yield server


@pytest.fixture
def url(server):
    if not server.process:
        server.start()
    return server.new_database()
