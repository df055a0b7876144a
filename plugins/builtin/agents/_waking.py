"""Waking an idle session. The notice arrives as a prompt, so it never holds a peer's words."""

import json
import os
import sqlite3
import subprocess
import sys
import time
from pathlib import Path

from olane.plugins.agents import _database, _framing, _presence, _processes

_WAKE = 2  # the exit status by which a background hook wakes Claude Code
_POLL_SECONDS = 0.5
_ARRIVAL_POLLS = 20
_NOTICE_LASTS_MS = 30_000


def wait_for_mail(db: sqlite3.Connection, kind: str, session_id: str) -> int:
    """Claude Code's background hook. The newest one of a session takes over from the others."""
    # `claude -p` would not exit while this waits.
    if os.environ.get("CLAUDE_CODE_SESSION_ATTENDED") != "1":
        return 0
    if not (address := _await_arrival(db, kind, session_id)):
        return 0
    me = os.getpid()
    _database.update(db, address, waiter=me, waiter_started=_processes.start_time(me))
    newest = "SELECT max(position) FROM messages WHERE recipient = ? AND shown IS NULL"
    while (session := _presence.find(db, address)) and session["waiter"] == me:
        if not _presence.is_live(session):
            break
        if session["state"] == "busy" and _was_interrupted(session):
            rest = "UPDATE sessions SET state = 'idle', blocks = 0 WHERE address = ? AND seen = ?"
            db.execute(rest, (address, session["seen"]))
        (position,) = db.execute(newest, (address,)).fetchone()
        # Once a message, or mail that cannot be shown would wake the session for ever.
        if (position or 0) > session["woken_for"] and claim(db, address):
            _database.update(db, address, woken_for=position)
            print(_framing.render("wake"), file=sys.stderr)
            return _WAKE
        time.sleep(_POLL_SECONDS)
    return 0


def _await_arrival(db: sqlite3.Connection, kind: str, session_id: str) -> str | None:
    """The hook that registers the session runs beside this one."""
    for _ in range(_ARRIVAL_POLLS):
        session = _presence.find_conversation(db, kind, session_id)
        if session and session["session_id"] == session_id and _presence.is_live(session):
            return str(session["address"])
        time.sleep(_POLL_SECONDS)
    return None


def _was_interrupted(session: sqlite3.Row) -> bool:
    """No hook runs when the user presses Esc, but Claude Code notes its status in a file."""
    folder = Path(os.environ.get("CLAUDE_CONFIG_DIR") or "~/.claude").expanduser()
    try:
        noted = json.loads((folder / f"sessions/{session['pid']}.json").read_bytes())
        return bool(noted["status"] == "idle" and noted["statusUpdatedAt"] > session["seen"])
    except (OSError, ValueError, LookupError, TypeError):  # the file is not a documented one
        return False


def is_waking(session: sqlite3.Row) -> bool:
    recent = _database.now_ms() - session["seen"] < _NOTICE_LASTS_MS
    return bool(session["state"] == "waking" and recent)


def claim(db: sqlite3.Connection, address: str) -> bool:
    """Whether it falls to the caller to wake the session: one notice does for a burst of mail."""
    now = _database.now_ms()
    claimed = db.execute(
        "UPDATE sessions SET state = 'waking', seen = ? WHERE address = ?"
        " AND (state = 'idle' OR state = 'waking' AND seen <= ?)",
        (now, address, now - _NOTICE_LASTS_MS),
    )
    return claimed.rowcount > 0


def queue_notice(session: sqlite3.Row) -> bool:
    """Have Codex start a turn. False if it would not."""
    command = [session["program"], "queue", f"--thread={session['session_id']}"]
    environment = {name: value for name, value in os.environ.items() if name != "CODEX_HOME"}
    environment |= {"CODEX_HOME": session["program_home"]} if session["program_home"] else {}
    try:
        subprocess.run(
            [*command, f"--message={_framing.render('wake')}"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            env=environment,
            timeout=15,
            check=True,
        )
    except (OSError, subprocess.SubprocessError):
        return False
    return True
