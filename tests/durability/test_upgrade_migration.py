"""Migrating a SQLite store of Olane 0.1.0: when the process is killed, and beside other hosts."""

import os
import shutil
import sqlite3
from contextlib import closing

import pytest
from upgrade_app import finish
from upgrade_stores import FIXTURES, OldStore
from victims import KILLED, die

from helpers import until
from olane.plugins.stores.sqlite.store import SqliteStore


def before_each_statement(trace):
    connect = sqlite3.connect

    def connect_and_trace(*arguments, **options):
        db = connect(*arguments, **options)
        db.execute("PRAGMA cache_size = 1")  # so that a half-made change reaches the disk
        db.set_trace_callback(trace)
        return db

    sqlite3.connect = connect_and_trace


async def open_and_die(site, last):
    """Die as the statement with this number starts, or else as soon as the store is open."""
    started = []

    def trace(statement):
        started.append(statement)
        if len(started) == last:
            site.note("killed-at", statement.strip())
            die()

    before_each_statement(trace)
    await SqliteStore(site.path).open()
    site.note("opened")
    die()


def contents(path):
    with closing(sqlite3.connect(path)) as db:
        assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        return db.execute("PRAGMA user_version").fetchone(), list(db.iterdump())


def copy_with_log(store, folder):
    """To look at, so that the store itself is next opened as the kill left it."""
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(store.parent, folder)
    return folder / store.name


async def test_a_kill_at_any_statement_leaves_the_old_store_or_the_new_one(site, tmp_path):
    shutil.copy(FIXTURES / "upgrade-1.sqlite", site.path)
    before = contents(site.path)
    old = OldStore(site.url, "sqlite")
    await old.check_whole()
    after = contents(site.path)

    is_migrated = []
    while not site.noted("opened"):
        shutil.copy(FIXTURES / "upgrade-1.sqlite", site.path)
        assert await site.run(open_and_die, len(is_migrated) + 1) == KILLED
        left = contents(copy_with_log(site.path, tmp_path / "copy"))
        assert left in (before, after)
        is_migrated.append(left == after)
        async with site.host():
            pass
        assert contents(site.path) == after

    statements = site.noted("killed-at")
    assert any(each.startswith("ALTER TABLE") for each in statements)
    assert is_migrated.index(True) == statements.index("COMMIT") + 1
    await finish(old.url, old.ledger, "grandchild")
    assert sorted(old.ledger.effects) == old.expected_effects("grandchild")


async def open_and_say_when_it_waits(site):
    def trace(statement):
        if statement.startswith("BEGIN"):
            site.note("waiting", os.getpid())

    before_each_statement(trace)
    async with site.host():
        pass


async def test_processes_that_both_find_the_old_format_migrate_it_once(site):
    shutil.copy(FIXTURES / "upgrade-1.sqlite", site.path)
    with closing(sqlite3.connect(site.path)) as writer:
        writer.execute("BEGIN IMMEDIATE")
        processes = [site.start(open_and_say_when_it_waits) for _ in range(2)]
        await until(lambda: len(set(site.noted("waiting"))) == 2)
    assert [await site.ended(process) for process in processes] == [0, 0]
    await OldStore(site.url, "sqlite").check_whole()


async def test_a_host_of_the_release_that_still_runs_cannot_claim_what_was_answered_since(site):
    """It would take an approval with edited arguments for one of the first arguments."""
    claim_of_the_release = "UPDATE lanes SET owner = 'older' WHERE id = ?"
    shutil.copy(FIXTURES / "upgrade-1.sqlite", site.path)
    async with site.host() as host:
        waiting = await (await host.lanes.load("grandchild")).open_waits()
        await waiting[0][0].approve(arguments={"order": "B2"})
    with closing(sqlite3.connect(site.path)) as db:
        for lane_id in ("grandchild", waiting[0][0].id):
            with pytest.raises(sqlite3.Error, match="Upgrade this host"):
                db.execute(claim_of_the_release, [lane_id])
        assert db.execute(claim_of_the_release, ["approved"]).rowcount == 1
