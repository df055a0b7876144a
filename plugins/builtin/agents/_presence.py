"""Who has an inbox, under which address and name, and whether they still run."""

import getpass
import hashlib
import os
import re
import sqlite3
import subprocess
from pathlib import Path

import psutil

from olane.plugins.agents import _file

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
    safe = re.sub(r"[^A-Za-z0-9_.-]+", "-", text)[:80]
    return safe if safe == text else f"{safe}-{digest(text)[:8]}"


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()


def start_time(pid: int) -> float | None:
    """What tells a process from a later one with its PID. None if it does not run."""
    try:
        process = psutil.Process(pid)
        if process.status() == psutil.STATUS_ZOMBIE:
            return None
        # Linux counts from the boot, whose date moves whenever the clock is set, as after sleep.
        return process.create_time() - (psutil.boot_time() if psutil.LINUX else 0)
    except psutil.Error:
        return None


def claude_pid() -> int | None:
    told = os.environ.get("CLAUDE_PID", "")
    return int(told) if told.isdecimal() else None


def runs(pid: int | None, started: float | None) -> bool:
    now = start_time(pid) if pid else None
    return now is not None and started is not None and abs(now - started) < 0.005


def has_died(session: sqlite3.Row) -> bool:
    return session["pid"] is not None and not runs(session["pid"], session["started"])


def is_live(session: sqlite3.Row) -> bool:
    """Only those who promised heartbeats expire for want of one."""
    overdue = session["beats"] and _file.now_ms() - session["seen"] > TTL_SECONDS * 1000
    return not (session["state"] == "left" or overdue or has_died(session))


def git(folder: str, *arguments: str) -> str:
    """What git prints, or nothing outside a repository."""
    environment = {name: value for name, value in os.environ.items() if name[:4] != "GIT_"}
    try:
        command = ["git", "-C", folder, *arguments]
        done = subprocess.run(command, capture_output=True, timeout=3, env=environment)
    except (OSError, ValueError, subprocess.TimeoutExpired):
        return ""
    return "" if done.returncode else done.stdout.decode(errors="replace").strip()


def repo_of(folder: str) -> str:
    """The same for all worktrees of a repository. Outside one, the folder stands for it."""
    common = folder and git(folder, "rev-parse", "--path-format=absolute", "--git-common-dir")
    return common.removesuffix("/.git") or folder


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
    *,
    name: str | None = None,
    **columns: object,
) -> None:
    """Make an inbox, or bring one up to date. Its name never changes."""
    now = _file.now_ms()
    if not find(db, address):
        place = Path(str(columns.get("folder", ""))).name or session_id[:16]
        db.execute(
            "INSERT INTO sessions (address, name, kind, user, session_id, registered, seen)"
            " VALUES (?, ?, ?, ?, ?, ?, ?)",
            (address, _free_name(db, address, kind, place, name), kind, user_name(), "", now, now),
        )
    _file.update(db, address, kind=kind, session_id=session_id, seen=now, **columns)
    db.execute("REPLACE INTO conversations VALUES (?, ?, ?)", (kind, session_id, address))


def forget(db: sqlite3.Connection, address: str) -> None:
    for table in ("sessions", "conversations"):
        db.execute(f"DELETE FROM {table} WHERE address = ?", (address,))


def _free_name(
    db: sqlite3.Connection, address: str, kind: str, place: str, wanted: str | None
) -> str:
    words = f"{kind.removesuffix('-code')[:16]}-{place[:24]}".lower()
    stem, suffix = wanted or re.sub(r"[\W_]+", "-", words).strip("-"), digest(address)
    names = [*filter(None, [wanted]), *(f"{stem}-{suffix[:size]}" for size in range(2, 64))]
    taken = "SELECT 1 FROM sessions WHERE name = ?"
    return next(name for name in names if not db.execute(taken, (name,)).fetchone())
