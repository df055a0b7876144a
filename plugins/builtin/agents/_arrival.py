"""Which inbox a hook's session has, across /clear, resumes and restarts."""

import os
import sqlite3

from olane.plugins.agents import _database, _git, _presence, _processes
from olane.plugins.agents._database import CLAUDE_CODE, CODEX

_SHELLS = ("sh", "bash", "dash", "zsh", "fish", "ksh", "tcsh", "env", "timeout")
_JUST_NOW_MS = 10_000


def arrive(db: sqlite3.Connection, kind: str, event: dict[str, str]) -> None:
    session_id, folder = event["session_id"], event.get("cwd", "")
    pid = _host_pid(kind)
    started = _processes.start_time(pid)
    columns = {"pid": pid, "started": started, "folder": folder, "repo": _git.repo_of(folder)}
    with _database.writing(db):
        inbox = _own_inbox(db, kind, session_id, pid)
        if not inbox and event.get("source") == "clear":
            inbox = _cleared_inbox(db, kind, pid, started, folder)
            columns["doing"] = ""
        if not inbox or inbox["state"] in ("lost", "left"):
            columns["state"] = "busy"  # so that nobody wakes it for mail that it is about to get
        address = inbox["address"] if inbox else _presence.address_of(kind, session_id)
        columns |= _codex_program(pid) if kind == CODEX else {}
        _presence.enter(db, address, kind, session_id, columns | {"hooked": 1, "beats": 0})


def _host_pid(kind: str) -> int | None:
    if kind == CLAUDE_CODE and (told := _processes.claude_pid()):
        return told
    return next((each.pid for each in _processes.ancestors() if each.name not in _SHELLS), None)


def _codex_program(pid: int | None) -> dict[str, str | None]:
    """A sender needs these to wake the session, and may have another PATH and environment."""
    if (process := _processes.find(pid)) and process.name.startswith("codex"):
        home = os.environ.get("CODEX_HOME")
        return {"program": _processes.program(process.pid), "program_home": home}
    return {"program": None}


def _own_inbox(
    db: sqlite3.Connection, kind: str, session_id: str, pid: int | None
) -> sqlite3.Row | None:
    inbox = _presence.find_conversation(db, kind, session_id)
    if not inbox or inbox["session_id"] == session_id or not _presence.is_live(inbox):
        return inbox
    # Two conversations that have shared an inbox now both run. The one in its address keeps it.
    founded = inbox["address"] == _presence.address_of(kind, session_id)
    return inbox if founded or (kind == CLAUDE_CODE and inbox["pid"] == pid) else None


def _cleared_inbox(
    db: sqlite3.Connection, kind: str, pid: int | None, started: float | None, folder: str
) -> sqlite3.Row | None:
    query = "SELECT * FROM sessions WHERE kind = ? AND pid = ? AND abs(started - ?) < 0.005"
    rows: list[sqlite3.Row] = db.execute(
        f"{query} ORDER BY seen DESC", (kind, pid, started)
    ).fetchall()
    if kind == CLAUDE_CODE:
        return rows[0] if rows else None
    # One Codex process serves many terminals and does not say which was cleared: never guess.
    here = [row for row in rows if row["folder"] == folder]
    since = _database.now_ms() - _JUST_NOW_MS
    ended = [row for row in here if row["state"] == "left" and row["seen"] > since]
    candidates = ended or [row for row in here if row["state"] != "left"]
    return candidates[0] if len(candidates) == 1 else None
