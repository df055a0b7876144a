"""Forks, deploys, random kills and restores, on PostgreSQL."""

import os
import shutil
import subprocess
from pathlib import Path

import psycopg
import pytest
from test_forks import *  # noqa: F403
from test_gunicorn import *  # noqa: F403
from test_random_kills import *  # noqa: F403
from test_restore import *  # noqa: F403
from test_restore_recipe import MODEL, refund, type_the_block_with

from olane import Host, LaneNode
from olane.plugins.restore import held


@pytest.fixture
def store_url(url):
    return url


@pytest.fixture
def programs():
    return Path(shutil.which("postgres")).resolve().parent


@pytest.fixture
def copy_store(server, programs):
    def copy_store(url):
        copy = server.new_database()
        dump = [programs / "pg_dump", "--format=custom", "--schema=olane", "--file=olane.dump", url]
        subprocess.run(dump, check=True)
        restore = [programs / "pg_restore", "--single-transaction", "--dbname", copy, "olane.dump"]
        subprocess.run(restore, check=True)
        return copy

    return copy_store


async def test_the_manual_s_recipe_gives_a_private_dump_and_a_held_copy(
    server, programs, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(programs), prepend=os.pathsep)
    monkeypatch.setenv("PGHOST", "127.0.0.1")
    monkeypatch.setenv("PGPORT", str(server.port))
    monkeypatch.setenv("PGUSER", "olane")
    monkeypatch.setenv("PGPASSWORD", server.password)
    with psycopg.connect(server.url(), autocommit=True) as db:
        db.execute("CREATE DATABASE shop")
    async with Host(store=server.url("shop"), model=MODEL) as host:
        await (await host.start(LaneNode("o://shop", tools=[refund]))).run("Refund.", id="A17")
        await type_the_block_with("pg_dump ")
    await type_the_block_with("pg_restore ")
    assert (tmp_path / "backup.dump").stat().st_mode & 0o077 == 0
    async with Host(store=server.url("restored")) as host:
        assert [info.id for info in await held(host)] == ["A17"]
