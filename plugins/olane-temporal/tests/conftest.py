import os
import secrets

import pytest
from olane_store_postgres.testing import PostgresServer
from olane_temporal.testing import temporal_server
from temporalio.client import Client


@pytest.fixture(autouse=True)
def clean_environment(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("OLANE_", "PG", "TEMPORAL_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("OLANE_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("TEMPORAL_CONFIG_FILE", str(tmp_path / "no-settings.toml"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def temporal():
    """Each module has its own, so that none inherits the timers of 1,000 workflows."""
    with temporal_server() as address:
        yield address


@pytest.fixture(scope="session")
def postgres():
    # Stopping the server is not a power cut, so the tests need not wait for the disk.
    with PostgresServer(fsync="off") as server:
        yield server


@pytest.fixture
def store(postgres):
    return postgres.new_database()


@pytest.fixture
async def client(temporal):
    return await Client.connect(temporal)


@pytest.fixture
def queue():
    return secrets.token_hex(4)
