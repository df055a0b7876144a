"""SQLite before 3.51.3 can corrupt a file if a write meets the start of a checkpoint."""

import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import timedelta
from sqlite3 import connect

import pytest

from olane.plugins.agents import Broker, _database

LONG = "x" * 500_000


@pytest.fixture
def log(olane_home):
    return olane_home / "agents.db-wal"


def can_write(path):
    with closing(connect(path, timeout=0)) as db:
        try:
            db.execute("BEGIN IMMEDIATE")
        except sqlite3.OperationalError:
            return False
        return True


def test_every_checkpoint_keeps_writers_out_and_the_log_stays_short(
    broker, olane_home, log, monkeypatch
):
    writable = []

    def trace(statement):
        if "wal_checkpoint" in statement:
            writable.append(can_write(olane_home / "agents.db"))

    def connect_and_trace(*arguments, **options):
        db = connect(*arguments, **options)
        db.set_trace_callback(trace)
        return db

    broker.close()
    monkeypatch.setattr(sqlite3, "connect", connect_and_trace)
    for _ in range(30):
        broker.send("ann", "bob", LONG)
        assert log.stat().st_size < 2 * _database.LOG_BYTES
    routine = len(writable)
    broker.prune()
    assert 0 < routine < 5
    assert len(writable) > routine
    assert not any(writable)


def test_only_olane_makes_checkpoints_and_a_hook_does_too(broker, session, olane_home, log):
    agent = session()
    with closing(_database.connect(str(olane_home), 1)) as db:
        assert db.execute("PRAGMA wal_autocheckpoint").fetchone()[0] == 0
        db.execute("CREATE TABLE filler AS SELECT zeroblob(?)", (2 * _database.LOG_BYTES,))
        assert log.stat().st_size > _database.LOG_BYTES
        agent.fire("UserPromptSubmit", prompt="Go")
        agent.fire("Stop")
        assert log.stat().st_size <= _database.LOG_BYTES


def test_pruning_waits_for_a_reader_of_the_deleted_text(broker, olane_home, monkeypatch):
    broker.acknowledge("bob", [broker.send("ann", "bob", "forgettable").mail.id])
    has_waited = threading.Event()
    monkeypatch.setattr(_database.time, "sleep", lambda _: has_waited.set())
    with ThreadPoolExecutor() as threads, closing(connect(olane_home / "agents.db")) as reader:
        reader.execute("BEGIN")
        reader.execute("SELECT * FROM messages").fetchall()
        pruning = threads.submit(broker.prune, timedelta(0))
        assert has_waited.wait(30)
        reader.rollback()
        assert pruning.result()["messages"] == 1
    assert not any(b"forgettable" in path.read_bytes() for path in olane_home.iterdir())


def test_no_mail_is_lost_among_checkpoints_and_prunes(broker, olane_home, monkeypatch):
    monkeypatch.setattr(_database, "LOG_BYTES", 50_000)

    def write(_):
        with Broker(olane_home) as own:
            for number in range(40):
                own.send("ann", "bob", "Hello")
                if number % 20 == 10:
                    own.prune()

    with ThreadPoolExecutor() as threads:
        list(threads.map(write, range(4)))
    assert len(broker.inbox("bob")) == 160
    with closing(connect(olane_home / "agents.db")) as db:
        assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
