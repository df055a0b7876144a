"""A database that Olane 0.1.0 wrote: the tests of its SQLite store, and kills as it is migrated."""

import asyncio
import sys

import psycopg
import pytest
import test_upgrade
from olane_store_postgres import _schema
from upgrade_app import finish
from upgrade_stores import FIXTURES, OldStore

from olane import Host

globals().update(
    (name, test) for name, test in vars(test_upgrade).items() if name.startswith("test_")
)

OPEN = """
import asyncio, sys
from olane_store_postgres.store import PostgresStore

asyncio.run(PostgresStore(sys.argv[1]).open())
"""
# It holds a process up after each change to the tables, and as it commits, while a lock is taken.
PAUSES = """
CREATE SEQUENCE public.pauses;
CREATE FUNCTION public.pause() RETURNS void LANGUAGE sql
    AS 'SELECT pg_advisory_xact_lock(0, nextval(''public.pauses'')::int)';
CREATE FUNCTION public.after_change() RETURNS event_trigger LANGUAGE plpgsql
    AS 'BEGIN PERFORM public.pause(); END';
CREATE FUNCTION public.after_update() RETURNS trigger LANGUAGE plpgsql
    AS 'BEGIN PERFORM public.pause(); RETURN NULL; END';
CREATE TRIGGER updating AFTER UPDATE ON olane.format EXECUTE FUNCTION public.after_update();
CREATE CONSTRAINT TRIGGER committing AFTER UPDATE ON olane.format INITIALLY DEFERRED
    FOR EACH ROW EXECUTE FUNCTION public.after_update();
CREATE EVENT TRIGGER changing ON ddl_command_end EXECUTE FUNCTION public.after_change()
"""
CHANGES = len(_schema._MIGRATIONS[1].split(";\n"))
UPDATING = CHANGES + 1
COMMITTING = CHANGES + 2
WAITING = "SELECT count(*) FROM pg_stat_activity WHERE wait_event_type = 'Lock'"
CONNECTED = "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'olane'"
TABLES = """
SELECT attrelid::regclass::text, attname FROM pg_attribute JOIN pg_class ON oid = attrelid
WHERE relnamespace = 'olane'::regnamespace AND attnum > 0 ORDER BY 1, 2
"""


@pytest.fixture
def old(url):
    with psycopg.connect(url) as db:
        db.execute((FIXTURES / "upgrade-1.sql").read_text())
    return OldStore(url, "postgres")


@pytest.fixture
def db(old):
    with psycopg.connect(old.url, autocommit=True) as db:
        yield db


async def until_count(db, query, count):
    async with asyncio.timeout(60):
        while db.execute(f"{query} AND datname = current_database()").fetchone() != (count,):  # noqa: ASYNC110
            await asyncio.sleep(0.01)


def version(db):
    return db.execute("SELECT version FROM olane.format").fetchone()[0]


@pytest.mark.parametrize("pause", range(1, COMMITTING + 1))
async def test_a_kill_at_any_statement_leaves_the_old_database_or_the_new_one(old, db, pause):
    before = db.execute(TABLES).fetchall()
    db.execute(PAUSES)
    db.execute("SELECT pg_advisory_lock(0, %s)", [pause])
    process = await asyncio.create_subprocess_exec(sys.executable, "-c", OPEN, old.url)
    try:
        await until_count(db, WAITING, 1)
    finally:
        process.kill()
        await process.wait()
    db.execute("SELECT pg_advisory_unlock_all()")
    await until_count(db, CONNECTED, 0)

    # Once the server has the COMMIT, it needs the process no more.
    is_migrated = pause == COMMITTING
    assert (version(db) == 2, db.execute(TABLES).fetchall() != before) == (is_migrated,) * 2
    await old.check_whole()
    await finish(old.url, old.ledger, "grandchild")
    assert sorted(old.ledger.effects) == old.expected_effects("grandchild")


async def test_a_host_of_the_release_that_still_runs_cannot_claim_what_was_answered_since(old, db):
    """It would take an approval with edited arguments for one of the first arguments."""
    claim_of_the_release = "UPDATE olane.lanes SET owner = 7 WHERE id = %s"
    async with Host(store=old.url, adopt=False) as host:
        waiting = await (await host.lanes.load("grandchild")).open_waits()
        await waiting[0][0].approve(arguments={"order": "B2"})
    for lane_id in ("grandchild", waiting[0][0].id):
        with pytest.raises(psycopg.Error, match="Upgrade this host"):
            db.execute(claim_of_the_release, [lane_id])
    assert db.execute(claim_of_the_release, ["approved"]).rowcount == 1


async def test_hosts_that_both_find_the_old_format_migrate_it_once(old, db):
    async def open_a_host():
        async with Host(store=old.url, adopt=False):
            pass

    async with asyncio.TaskGroup() as group:
        with psycopg.connect(old.url) as reader:
            reader.execute("SELECT FROM olane.lanes")
            for _ in range(2):
                group.create_task(open_a_host())
            await until_count(db, WAITING, 2)
    assert version(db) == 2
    await old.check_whole()
