"""From what someone typed to one inbox, or to an error with the candidates."""

import sqlite3

from olane import Address, ErrorCode, OlaneError
from olane.kit import did_you_mean, escape_surrogates
from olane.plugins.agents import _presence


def resolve(db: sqlite3.Connection, ref: str) -> sqlite3.Row:
    if found := look_up(db, ref):
        return found
    rows = db.execute("SELECT * FROM sessions ORDER BY seen DESC").fetchall()
    if ref.lower().startswith("o://"):
        near = did_you_mean(ref, (row["address"] for row in rows))
    else:
        partly = [row for row in rows if ref and ref.lower() in row["name"].lower()]
        near = f" Did you mean {_names(partly)}?" if partly else ""
        near = near or did_you_mean(ref, (row["name"] for row in rows))
    rows.sort(key=_presence.is_live, reverse=True)
    known = f" These have an inbox: {_names(rows)}." if rows else " There is none yet."
    raise OlaneError(f"No session is called {ref!r:.150}.{near or known}", ErrorCode.NOT_FOUND)


def correspondent(db: sqlite3.Connection, ref: str) -> str:
    """A session's address, or one that has no inbox and is in the log."""
    if ref.lower().startswith("o://") and not look_up(db, ref):
        query = "SELECT 1 FROM messages WHERE ? IN (sender, recipient)"
        if db.execute(query, (address := str(Address(ref)),)).fetchone():
            return address
    return str(resolve(db, ref)["address"])


def look_up(db: sqlite3.Connection, ref: str) -> sqlite3.Row | None:
    """By address, name, session id, or a name without its suffix if that leaves no doubt."""
    ref = escape_surrogates(ref.strip())
    if ref.lower().startswith("o://"):
        return _by_address(db, Address(ref))
    rows: list[sqlite3.Row] = (
        db.execute("SELECT * FROM sessions WHERE name = ?", (ref,)).fetchall()
        or db.execute("SELECT * FROM sessions WHERE session_id = ?", (ref,)).fetchall()
        or [
            row
            for row in db.execute("SELECT * FROM sessions WHERE name != session_id")
            if ref and row["name"].rpartition("-")[0] == ref.lower()
        ]
    )
    rows = [row for row in rows if _presence.is_live(row)] or rows
    if len(rows) > 1:
        message = f"{ref!r} could be {_names(rows)}. Give the whole name."
        raise OlaneError(message, ErrorCode.INVALID_PARAMETERS)
    return rows[0] if rows else None


def _by_address(db: sqlite3.Connection, address: str) -> sqlite3.Row | None:
    if found := _presence.find(db, address):
        return found
    # After /clear, the address made of the new session id leads to the same inbox.
    for kind, session_id, inbox in db.execute("SELECT * FROM conversations").fetchall():
        if session_id in address and _presence.address_of(kind, session_id) == address:
            return _presence.find(db, inbox)
    return None


def _names(rows: list[sqlite3.Row]) -> str:
    names = [row["name"] + ("" if _presence.is_live(row) else " (gone)") for row in rows[:8]]
    return ", ".join(names) + (" and more (`olane agents list --all`)" if len(rows) > 8 else "")
