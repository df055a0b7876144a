"""The broker's SQLite file. The hook imports this, so it imports next to nothing."""

import os
import sqlite3
import time

NAME = "agents.db"
VERSION = 1
LOG_BYTES = 2**22  # a longer write-ahead log is due for a checkpoint
CLAUDE_CODE, CODEX = "claude-code", "codex"

# A session's `state` is busy, idle, waking (told to look at its mail), paused (idle, and deaf to
# that), lost (marked dead by a sweep) or left.
# `beats`: it promised heartbeats. `hooked`: its hooks run. `hops`: messages since a person spoke.
# `blocks`: stops in a row that mail has put off. `waiter`: the PID of its background hook.
# `conversations` has every session id that has had an inbox, since /clear makes a new id.
# Mail has no plain index by recipient: SQLite would prefer it, and read all old mail at each hook.
_TABLES = """
CREATE TABLE sessions (
    number INTEGER PRIMARY KEY AUTOINCREMENT, address TEXT NOT NULL UNIQUE,
    name TEXT NOT NULL UNIQUE COLLATE NOCASE, kind TEXT NOT NULL, user TEXT NOT NULL,
    session_id TEXT NOT NULL, card TEXT, registered INTEGER NOT NULL, seen INTEGER NOT NULL,
    state TEXT NOT NULL DEFAULT 'idle', pid INTEGER, started REAL,
    beats INTEGER NOT NULL DEFAULT 0, hooked INTEGER NOT NULL DEFAULT 0,
    folder TEXT NOT NULL DEFAULT '', repo TEXT NOT NULL DEFAULT '', doing TEXT NOT NULL DEFAULT '',
    hops INTEGER NOT NULL DEFAULT 0, blocks INTEGER NOT NULL DEFAULT 0,
    waiter INTEGER, waiter_started REAL, woken_for INTEGER NOT NULL DEFAULT 0,
    program TEXT, program_home TEXT
);
CREATE INDEX sessions_by_id ON sessions (session_id);
CREATE TABLE conversations (
    kind TEXT, session_id TEXT, address TEXT NOT NULL, PRIMARY KEY (session_id, kind)
);
CREATE TABLE messages (
    position INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE, sender TEXT NOT NULL,
    recipient TEXT NOT NULL, thread TEXT NOT NULL, answers TEXT, hops INTEGER NOT NULL,
    sent_at TEXT NOT NULL, shown INTEGER, acknowledged INTEGER, body TEXT NOT NULL
);
CREATE INDEX queued ON messages (recipient, position) WHERE shown IS NULL;
CREATE INDEX unread ON messages (recipient, position) WHERE acknowledged IS NULL;
CREATE INDEX dealt_with ON messages (recipient, position) WHERE acknowledged IS NOT NULL;
CREATE INDEX messages_by_sender ON messages (sender);
CREATE INDEX messages_by_thread ON messages (thread);
CREATE INDEX answers ON messages (answers) WHERE answers IS NOT NULL;
CREATE TABLE limits (message_bytes INTEGER, unread INTEGER, exchange INTEGER);
INSERT INTO limits VALUES (1048576, 10000, 20)
"""

HAS_QUEUED = "EXISTS (SELECT 1 FROM messages WHERE recipient = address AND shown IS NULL)"
MAIL = """
SELECT messages.*, coalesce(source.name, sender) AS sender_name,
    coalesce(target.name, recipient) AS recipient_name
FROM messages LEFT JOIN sessions source ON source.address = sender
    LEFT JOIN sessions target ON target.address = recipient
"""


def now_ms() -> int:
    return time.time_ns() // 1_000_000


def connect(home: str, patience: float) -> sqlite3.Connection:
    """Open the file, or make it. `patience` is how many seconds to wait for another writer."""
    path = f"{home}/{NAME}"
    # Closing a descriptor would drop the locks that this process holds on an existing file.
    if not os.access(path, os.F_OK):
        os.makedirs(home, 0o700, exist_ok=True)  # noqa: PTH103  (pathlib is slow to import)
        os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o600))
    db = sqlite3.connect(path, timeout=patience, isolation_level=None, check_same_thread=False)
    db.row_factory = sqlite3.Row
    try:
        db.execute("PRAGMA wal_autocheckpoint = 0")  # `_checkpoint` says why
        db.execute(f"PRAGMA journal_size_limit = {LOG_BYTES}")  # so that a fresh log is not due
        if (version := _version(db)) > VERSION:
            raise sqlite3.NotSupportedError(
                f"it has format {version}, and this Olane reads up to {VERSION}. Upgrade Olane"
            )
        if not version:
            _lay_out(db, time.monotonic() + patience)
    except BaseException:
        db.close()
        raise
    return db


def _version(db: sqlite3.Connection) -> int:
    return int(db.execute("PRAGMA user_version").fetchone()[0])


def _lay_out(db: sqlite3.Connection, deadline: float) -> None:
    while True:
        try:
            db.execute("PRAGMA journal_mode = WAL")
            break
        except sqlite3.OperationalError as error:  # this one statement ignores the busy timeout
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.005)
    with writing(db):
        if not _version(db):
            for statement in _TABLES.split(";"):
                db.execute(statement)
            db.execute(f"PRAGMA user_version = {VERSION}")


def checkpoint_if_due(db: sqlite3.Connection, home: str) -> None:
    """Call it after writing."""
    if db.in_transaction or _log_bytes(home) <= LOG_BYTES:
        return
    try:
        _checkpoint(db, home)
    except sqlite3.Error:  # the log still has everything, and the next write brings another try
        return


def empty_log(db: sqlite3.Connection, home: str, patience: float) -> None:
    """Cut off the log's old pages, which hold deleted text. It waits for those who read them."""
    deadline = time.monotonic() + patience
    (page_bytes,) = db.execute("PRAGMA page_size").fetchone()
    db.execute("PRAGMA journal_size_limit = 0")
    try:
        while time.monotonic() < deadline:
            if _checkpoint(db, home):
                db.execute("PRAGMA application_id = 0")  # a write, which starts the log afresh
                if _log_bytes(home) < 3 * page_bytes:  # that page, which SQLite may write twice
                    return
            time.sleep(0.005)
    finally:
        db.execute(f"PRAGMA journal_size_limit = {LOG_BYTES}")


def _checkpoint(db: sqlite3.Connection, home: str) -> bool:
    """Copy the log into the file, while another connection keeps writers out. True if all of it.

    SQLite before 3.51.3 can corrupt a file if a writer starts the log afresh just as a checkpoint
    begins (sqlite.org/wal.html#walresetbug). Its own stricter modes will not do: when they cannot
    get the write lock, they go on without it. The checkpoint of the last to close is safe.
    """
    gate = sqlite3.connect(f"{home}/{NAME}", timeout=0, isolation_level=None)
    try:
        writing(gate)
        is_busy, frames, copied = db.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchone()
    except sqlite3.OperationalError as error:
        if error.sqlite_errorname.startswith("SQLITE_BUSY"):
            return False
        raise
    finally:
        gate.close()
    return not is_busy and copied == frames


def _log_bytes(home: str) -> int:
    path = os.path.realpath(f"{home}/{NAME}")  # SQLite follows links
    try:
        return os.stat(f"{path}-wal").st_size  # noqa: PTH116  (pathlib is slow to import)
    except OSError:
        return 0


def writing(db: sqlite3.Connection) -> sqlite3.Connection:
    """Use it with `with`: a transaction that has the write lock from its start."""
    db.execute("BEGIN IMMEDIATE")
    return db


def update(db: sqlite3.Connection, address: str, /, **columns: object) -> None:
    assignments = ", ".join(f"{name} = ?" for name in columns)
    db.execute(f"UPDATE sessions SET {assignments} WHERE address = ?", (*columns.values(), address))


def mark_shown(db: sqlite3.Connection, address: str, message_id: str) -> None:
    """Whatever the session says next is one hop further from a person than this message."""
    which = "id = :id AND recipient = :address AND shown IS NULL"
    values = {"id": message_id, "address": address, "now": now_ms()}
    db.execute(
        f"UPDATE sessions SET hops = coalesce((SELECT hops FROM messages WHERE {which}), hops)"
        " WHERE address = :address",
        values,
    )
    db.execute(f"UPDATE messages SET shown = :now WHERE {which}", values)
