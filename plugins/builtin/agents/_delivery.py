"""Printing a session's mail as a hook's output."""

import fcntl
import json
import os
import sqlite3
import sys

from olane.plugins.agents import _database, _framing, _scripts


def show(db: sqlite3.Connection, home: str, session: sqlite3.Row, event: str) -> bool:
    """Mail counts as shown only once it is printed, so a hook that dies first loses none."""
    address = session["address"]
    # A new context has forgotten what was shown and never dealt with.
    pending = "acknowledged" if event == "SessionStart" else "shown"
    where = f"WHERE recipient = ? AND {pending} IS NULL"
    lock = os.open(f"{home}/agents.lock", os.O_CREAT | os.O_WRONLY, 0o600)
    try:
        # Hooks of one session can run side by side. Each inbox has one byte of this file.
        fcntl.lockf(lock, fcntl.LOCK_EX, 1, session["number"])
        query = f"{_database.MAIL} {where} ORDER BY position LIMIT {_framing.MOST_MESSAGES}"
        if not (rows := db.execute(query, (address,)).fetchall()):
            return False
        (total,) = db.execute(f"SELECT count(*) FROM messages {where}", (address,)).fetchone()
        letters = [_framing.Letter.of(row) for row in rows]
        text, shown = _framing.frame(letters, total, _scripts.olane_command(home))
        _print(event, text)
        with _database.writing(db):
            for message_id in shown:
                _database.mark_shown(db, address, message_id)
        return True
    finally:
        os.close(lock)


def _print(event: str, text: str) -> None:
    context = {"hookSpecificOutput": {"hookEventName": event, "additionalContext": text}}
    output = {"decision": "block", "reason": text} if event == "Stop" else context
    # Not sys.stdout, whose second try at exit would turn a closed pipe into exit status 120.
    with open(sys.stdout.fileno(), "w", closefd=False) as out:
        print(json.dumps(output), file=out)
