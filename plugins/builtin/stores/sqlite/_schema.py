"""The file's layout, and opening it."""

import sqlite3
from contextlib import suppress
from pathlib import Path

import msgspec

from olane import ErrorCode, StoreError
from olane.kit import Block, tokens_of_sub_lanes
from olane.plugins.stores.sqlite._descriptors import CountedConnection
from olane.plugins.stores.sqlite._files import create_file

VERSION = 2
APPLICATION_ID = 0x4F4C414E  # "OLAN"
LOG_BYTES = 2**21  # a longer log is due for a checkpoint

# `batches` grows only at its end, however many lanes write, so a commit touches few pages.
# `blocks` is a MessagePack list of CIDs and their bytes, and `length` the journal's after them.
_TABLES = """
CREATE TABLE lanes (
    number INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, node TEXT NOT NULL, intent TEXT NOT NULL,
    status TEXT NOT NULL, cid TEXT NOT NULL, created INTEGER NOT NULL, updated INTEGER NOT NULL,
    scope TEXT NOT NULL, cycles INTEGER NOT NULL, tokens INTEGER NOT NULL, parent TEXT,
    previous TEXT, due INTEGER, held INTEGER NOT NULL, rerun_on_start INTEGER NOT NULL,
    signalled INTEGER NOT NULL DEFAULT 0, owner TEXT,
    wake INTEGER AS (CASE
        WHEN held OR status IN ('completed', 'failed', 'cancelled') THEN NULL
        WHEN signalled OR status != 'waiting' THEN 0
        ELSE due END)
);
CREATE INDEX lanes_by_cid ON lanes (cid);
CREATE INDEX lanes_by_scope ON lanes (scope);
CREATE INDEX lanes_by_node ON lanes (node, scope);
CREATE INDEX lanes_by_parent ON lanes (parent) WHERE parent IS NOT NULL;
CREATE INDEX lanes_by_previous ON lanes (previous) WHERE previous IS NOT NULL;
CREATE INDEX lanes_by_owner ON lanes (owner) WHERE owner IS NOT NULL;
CREATE INDEX lanes_by_wake ON lanes (node, wake) WHERE wake IS NOT NULL;
CREATE INDEX lanes_to_rerun ON lanes (rerun_on_start) WHERE rerun_on_start = 1;
CREATE TABLE batches (lane INTEGER NOT NULL, length INTEGER NOT NULL, blocks BLOB NOT NULL);
CREATE INDEX batches_by_lane ON batches (lane, length);
CREATE TABLE shared (cid BLOB NOT NULL UNIQUE, data BLOB NOT NULL);
CREATE TABLE shared_uses (lane INTEGER, cid BLOB, PRIMARY KEY (lane, cid)) WITHOUT ROWID;
CREATE INDEX shared_uses_by_cid ON shared_uses (cid);
CREATE TABLE signals (lane INTEGER, id TEXT, value TEXT NOT NULL, UNIQUE (lane, id));
CREATE TABLE named_values (scope TEXT, key TEXT, value TEXT NOT NULL, UNIQUE (scope, key))
"""
# Each takes a file to the next version, in the same transaction. A new file goes through them all.
#
# A host of format 1 may still have the store open. It would misread today's answers, and run a call
# whose approver edited it with the first arguments. So once a lane is signalled or claimed under
# format 2, its `claims` is not null, and only a claim that counts itself there is taken.
#
# `deleted` has the numbers of the lanes that are gone, and whose rows in `batches` are still to go.
_MIGRATIONS = {
    1: """
ALTER TABLE lanes ADD COLUMN blocked TEXT;
ALTER TABLE lanes ADD COLUMN blocking INTEGER;
ALTER TABLE lanes ADD COLUMN claims INTEGER;
ALTER TABLE lanes ADD COLUMN spending TEXT;
ALTER TABLE lanes ADD COLUMN thread TEXT;
ALTER TABLE lanes ADD COLUMN turn INTEGER NOT NULL DEFAULT 0;
CREATE UNIQUE INDEX lanes_by_thread ON lanes (scope, thread, turn) WHERE thread IS NOT NULL;
DROP INDEX lanes_by_wake;
CREATE INDEX lanes_by_wake ON lanes (node, wake) WHERE wake IS NOT NULL AND blocked IS NULL;
CREATE INDEX lanes_by_blocking ON lanes (blocking) WHERE blocked IS NOT NULL;
CREATE TRIGGER refuse_older_hosts BEFORE UPDATE OF owner ON lanes
    WHEN NEW.owner IS NOT NULL AND NEW.claims = OLD.claims
    BEGIN SELECT RAISE(ABORT, 'A newer Olane has this lane. Upgrade this host.'); END;
CREATE TABLE deleted (lane INTEGER PRIMARY KEY);
CREATE TABLE blockings AS SELECT 0 AS count
""",
}


def connect(path: Path) -> sqlite3.Connection:
    create_file(path)
    db = sqlite3.connect(
        path, timeout=0.02, isolation_level=None, check_same_thread=False, factory=CountedConnection
    )
    try:
        db.count_in(path)
        _configure(db)
    except BaseException:
        db.close()
        raise
    return db


def _configure(db: sqlite3.Connection) -> None:
    """A connection's settings all belong here, since a worker connects again after a fork."""
    db.execute("PRAGMA secure_delete = ON")
    db.execute("PRAGMA fullfsync = ON")  # on macOS, fsync alone does not reach the disk
    db.execute("PRAGMA wal_autocheckpoint = 0")  # `_log` says why
    db.execute(f"PRAGMA journal_size_limit = {2 * LOG_BYTES}")


def prepare(db: sqlite3.Connection, path: Path) -> None:
    """Check the file's version before changing anything, and bring it up to date."""
    version = _version(db, path)
    if not version:
        db.execute("PRAGMA page_size = 2048")
        db.execute("PRAGMA auto_vacuum = INCREMENTAL")
    if db.execute("PRAGMA journal_mode = WAL").fetchone() != ("wal",):
        raise StoreError(
            f"SQLite cannot keep a write-ahead log for {path}, which Olane needs. Put the store on "
            "a local disk, with OLANE_HOME or sqlite:////PATH.",
            ErrorCode.NOT_CONFIGURED,
        )
    if version < VERSION:
        db.execute("BEGIN IMMEDIATE")
        for older in range(_version(db, path), VERSION):  # another process may have got here first
            for statement in (_MIGRATIONS[older] if older else _TABLES).split(";\n"):
                db.execute(statement)
            if older == 1:
                _count_own_tokens(db)
        db.execute(f"PRAGMA application_id = {APPLICATION_ID}")
        db.execute(f"PRAGMA user_version = {VERSION}")
        db.execute("COMMIT")


def _count_own_tokens(db: sqlite3.Connection) -> None:
    """Format 1 counted a sub-lane's tokens for its parent too."""
    parents = db.execute(
        "SELECT number, cid FROM lanes WHERE tokens > 0 AND id IN (SELECT parent FROM lanes)"
    )
    for number, cid in parents.fetchall():
        blocks: list[Block] = []
        rows = db.execute("SELECT blocks FROM batches WHERE lane = ? ORDER BY length", [number])
        for (packed,) in rows:
            with suppress(msgspec.MsgspecError, TypeError):  # which a read of the lane reports
                blocks += msgspec.msgpack.decode(packed, type=list[Block])
        db.execute(
            "UPDATE lanes SET tokens = max(0, tokens - ?) WHERE number = ?",
            [tokens_of_sub_lanes(blocks, cid), number],
        )


def _version(db: sqlite3.Connection, path: Path) -> int:
    """0 for a new file."""
    application, version, tables = db.execute(
        "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master)"
        " FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if tables and application != APPLICATION_ID:
        raise StoreError(f"{path} is another program's database.", ErrorCode.NOT_CONFIGURED)
    if version > VERSION:
        raise StoreError(
            f"{path} has store format {version}, and this Olane reads up to {VERSION}. "
            "Upgrade Olane; the file is unchanged.",
            ErrorCode.NOT_IMPLEMENTED,
        )
    return int(version) if tables else 0
