"""Who has an inbox, under which address and name, and whether they still run."""

import getpass
import hashlib
import os
import sqlite3
from collections.abc import Callable, Mapping

from olane.plugins.agents import _database, _processes

HEARTBEAT_SECONDS, TTL_SECONDS = 30, 90


def user_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return str(os.getuid())


def address_of(kind: str, session_id: str, user: str | None = None) -> str:
    parts = user or user_name(), kind, session_id
    return "o://agent-" + "-".join(_segment(part) for part in parts)


def _segment(text: str) -> str:
    """What has to change to fit an address gets a hash, so that two ids never become one."""
    safe = _dashed(text, lambda c: c.isascii() and (c.isalnum() or c in "_.-"))[:80]
    return safe if safe == text else f"{safe}-{digest(text)[:8]}"


def _dashed(text: str, is_kept: Callable[[str], bool]) -> str:
    """With a dash for each run of other characters. The hook has no time to import `re`."""
    return "-".join("".join(letter if is_kept(letter) else " " for letter in text).split())


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()


def has_died(session: sqlite3.Row) -> bool:
    return session["pid"] is not None and not _processes.runs(session["pid"], session["started"])


def is_live(session: sqlite3.Row) -> bool:
    """Only those who promised heartbeats expire for want of one."""
    overdue = session["beats"] and _database.now_ms() - session["seen"] > TTL_SECONDS * 1000
    return not (session["state"] == "left" or overdue or has_died(session))


def find(db: sqlite3.Connection, address: str) -> sqlite3.Row | None:
    query = "SELECT * FROM sessions WHERE address = ?"
    found: sqlite3.Row | None = db.execute(query, (address,)).fetchone()
    return found


def find_conversation(db: sqlite3.Connection, kind: str, session_id: str) -> sqlite3.Row | None:
    query = "SELECT address FROM conversations WHERE kind = ? AND session_id = ?"
    known = db.execute(query, (kind, session_id)).fetchone()
    return find(db, known["address"] if known else address_of(kind, session_id))


def enter(
    db: sqlite3.Connection,
    address: str,
    kind: str,
    session_id: str,
    columns: Mapping[str, object],
    name: str | None = None,
) -> None:
    """Make an inbox, or bring one up to date. Its name never changes."""
    now = _database.now_ms()
    if not find(db, address):
        place = str(columns.get("folder", "")).rstrip("/").rpartition("/")[2] or session_id[:16]
        db.execute(
            "INSERT INTO sessions (address, name, kind, user, session_id, registered, seen)"
            " VALUES (?, ?, ?, ?, ?, ?, ?)",
            (address, _free_name(db, address, kind, place, name), kind, user_name(), "", now, now),
        )
    _database.update(db, address, kind=kind, session_id=session_id, seen=now, **columns)
    db.execute("REPLACE INTO conversations VALUES (?, ?, ?)", (kind, session_id, address))


def forget(db: sqlite3.Connection, address: str) -> None:
    for table in ("sessions", "conversations"):
        db.execute(f"DELETE FROM {table} WHERE address = ?", (address,))


def _free_name(
    db: sqlite3.Connection, address: str, kind: str, place: str, wanted: str | None
) -> str:
    words = f"{kind.removesuffix('-code')[:16]}-{place[:24]}".lower()
    stem, suffix = wanted or _dashed(words, str.isalnum), digest(address)
    names = [*filter(None, [wanted]), *(f"{stem}-{suffix[:size]}" for size in range(2, 64))]
    taken = "SELECT 1 FROM sessions WHERE name = ?"
    return next(name for name in names if not db.execute(taken, (name,)).fetchone())
