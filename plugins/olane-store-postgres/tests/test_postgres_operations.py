"""Forks, deploys, random kills and restores, on PostgreSQL."""

import shutil
import subprocess
from pathlib import Path

import pytest
from test_forks import *  # noqa: F403
from test_gunicorn import *  # noqa: F403
from test_random_kills import *  # noqa: F403
from test_restore import *  # noqa: F403


@pytest.fixture
def store_url(url):
    return url


@pytest.fixture
def copy_store(server):
    programs = Path(shutil.which("postgres")).resolve().parent

    def copy_store(url):
        copy = server.new_database()
        dump = [programs / "pg_dump", "--format=custom", "--schema=olane", "--file=olane.dump", url]
        subprocess.run(dump, check=True)
        restore = [programs / "pg_restore", "--single-transaction", "--dbname", copy, "olane.dump"]
        subprocess.run(restore, check=True)
        return copy

    return copy_store
