"""`olane-hook`: what a coding agent runs at each of its events.

It runs after every tool call. With a known session and no mail it imports only sqlite3.
"""

import os
import sqlite3
import sys

from olane.plugins.agents import _database

_USAGE = """Usage: olane-hook KIND [--home FOLDER] [--wait]

  Read a coding agent's hook event as JSON on standard input, note what the
  session is doing, and print its mail. `olane agents install` sets it up.

  KIND           claude-code or codex
  --home FOLDER  Default: OLANE_HOME, or ~/.olane.
  --wait         Wait for mail, and then exit with 2 to wake Claude Code.

  It fails in silence, unless OLANE_HOOK_DEBUG is set."""
_PATIENCE_SECONDS = 3
_SEEN_EVERY_MS = 30_000
# Claude Code ignores a ninth block in a row, and the mail in it. Codex has no cap of its own.
_MOST_BLOCKS = 7
_WORKING = ("PostToolUse", "PostToolBatch")
# Once interrupted, Codex starts nothing from its queue until its user speaks.
_HALTED = {"Interrupt": "paused", "StopFailure": "idle"}


def main() -> int:
    try:
        if {"-h", "--help"} & set(sys.argv[1:]):
            print(_USAGE)
            return 0
        return _run(*_parse(sys.argv[1:]))
    except BaseException:  # any other exit status would disturb the session, and 2 would block it
        if os.environ.get("OLANE_HOOK_DEBUG"):
            sys.excepthook(*sys.exc_info())
        return 0


def _parse(arguments: list[str]) -> tuple[str, str, bool]:
    kind, *rest = arguments
    home = os.environ.get("OLANE_HOME") or "~/.olane"
    if rest[:1] == ["--home"]:
        _, home, *rest = rest
    if kind.startswith("-") or rest not in ([], ["--wait"]):
        raise ValueError(_USAGE)
    return kind, os.path.expanduser(home), bool(rest)  # noqa: PTH111  (pathlib is slow to import)


def _run(kind: str, home: str, wait: bool) -> int:
    text = sys.stdin.buffer.read().decode(errors="replace")
    db = _database.connect(home, _PATIENCE_SECONDS)
    try:
        # A power cut may undo a hook's writes, and then mail is shown again.
        db.execute("PRAGMA synchronous = NORMAL")
        db.text_factory = lambda data: data.decode(errors="replace")
        # SQLite reads the event, since importing json costs more than all the rest together.
        event = dict(db.execute("SELECT key, atom FROM json_each(?) WHERE type = 'text'", (text,)))
        if event.get("agent_id") or not event["session_id"]:  # a subagent has its parent's id
            return 0
        if wait:
            from olane.plugins.agents._waking import wait_for_mail

            return wait_for_mail(db, kind, event["session_id"])
        _handle(db, home, kind, event)
        if db.total_changes:
            _database.checkpoint_if_due(db, home)
        return 0
    finally:
        db.close()


def _handle(db: sqlite3.Connection, home: str, kind: str, event: dict[str, str]) -> None:
    name, now = event["hook_event_name"], _database.now_ms()
    query = (
        f"SELECT *, {_database.HAS_QUEUED} AS mail FROM sessions WHERE session_id = ? AND kind = ?"
    )
    session = db.execute(query, (event["session_id"], kind)).fetchone()
    if name == "SessionEnd":
        if session:
            _database.update(db, session["address"], state="left", seen=now)
        return
    if name == "SessionStart" or not _is_current(session, kind, event):
        from olane.plugins.agents._arrival import arrive

        arrive(db, kind, event)
        session = db.execute(query, (event["session_id"], kind)).fetchone()
    address = session["address"]
    if name in _WORKING:
        if session["state"] != "busy" or now - session["seen"] > _SEEN_EVERY_MS:
            _database.update(db, address, state="busy", seen=now)
        if session["mail"]:
            _show(db, home, session, name)
    elif name == "UserPromptSubmit":
        _database.update(
            db, address, state="busy", seen=now, **_fresh_start(event.get("prompt", ""))
        )
        if session["mail"]:
            _show(db, home, session, name)
    elif name == "SessionStart":
        unread = "SELECT 1 FROM messages WHERE recipient = ? AND acknowledged IS NULL"
        if db.execute(unread, (address,)).fetchone():
            _show(db, home, session, name)
        if event.get("source") != "compact":
            _database.update(db, address, state="idle")
    elif name == "Stop":
        _stop(db, home, session)
    elif name in _HALTED:
        _database.update(db, address, state=_HALTED[name], seen=now, blocks=0)


def _is_current(session: sqlite3.Row | None, kind: str, event: dict[str, str]) -> bool:
    if not (session and session["hooked"]) or session["state"] in ("lost", "left"):
        return False
    if session["pid"]:
        try:
            os.kill(session["pid"], 0)
        except ProcessLookupError:
            return False
        except PermissionError:
            pass
    return bool(event.get("cwd", session["folder"]) == session["folder"])


def _fresh_start(prompt: str) -> dict[str, object]:
    """A person's prompt says what the session is doing, and renews its budget."""
    if prompt.startswith(("<task-notification>", "<hook_prompt", "[olane]")):
        return {}
    # Other sessions read this, so whatever looks like a key is left out.
    words = prompt.lstrip()[:1000].partition("\n")[0].split()
    doing = " ".join("[...]" if _looks_secret(word) else word for word in words)
    return {"doing": doing[:100], "hops": 0, "blocks": 0}


def _looks_secret(word: str) -> bool:
    return len(word) >= 20 and any(letter.isdigit() for letter in word)


def _stop(db: sqlite3.Connection, home: str, session: sqlite3.Row) -> None:
    # One statement, so that a sender either is seen here or finds the session idle and wakes it.
    rest = "UPDATE sessions SET state = 'idle', blocks = 0, seen = ? WHERE address = ?"
    values = _database.now_ms(), session["address"]
    if db.execute(f"{rest} AND NOT {_database.HAS_QUEUED}", values).rowcount:
        return
    if session["blocks"] < _MOST_BLOCKS and _show(db, home, session, "Stop"):
        blocks = session["blocks"] + 1
        _database.update(db, session["address"], state="busy", seen=values[0], blocks=blocks)
    else:
        db.execute(rest, values)


def _show(db: sqlite3.Connection, home: str, session: sqlite3.Row, event: str) -> bool:
    from olane.plugins.agents._delivery import show

    return show(db, home, session, event)
