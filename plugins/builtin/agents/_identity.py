"""Which session is behind a command, or behind a call to the MCP server."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from olane import ErrorCode, OlaneError
from olane.plugins.agents import _database, _git, _presence, _processes
from olane.plugins.agents._broker import Broker
from olane.plugins.agents._database import CLAUDE_CODE, CODEX
from olane.plugins.agents._posting import PERSON
from olane.plugins.agents._reports import Session


def named(broker: Broker, name: str) -> Session | None:
    """The session of this name, or None if the name is free for a new inbox."""
    try:
        return broker.session(name)
    except OlaneError as error:
        if error.code is not ErrorCode.NOT_FOUND or "://" in name:
            raise
    return None


def of_command(broker: Broker) -> Session:
    """The session in whose shell this runs, or else the person at the keyboard."""
    codex = os.environ.get("CODEX_SESSION_ID") or os.environ.get("CODEX_THREAD_ID")
    claude = os.environ.get("CLAUDE_CODE_SESSION_ID")
    if claude and not (codex and _nearest_agent() == CODEX):
        return _conversation(broker, CLAUDE_CODE, claude, _processes.claude_pid())
    if codex:
        return _conversation(broker, CODEX, codex, None)
    return broker.mailbox(re.sub(r"\W+", "_", _presence.user_name())[:64], kind=PERSON)


def of_mcp_call(broker: Broker, meta: Mapping[str, Any]) -> Session:
    parent = os.getppid()
    # A Codex subagent has a thread of its own, and its parent's session.
    if "threadId" in meta:
        return _conversation(broker, CODEX, str(meta.get("sessionId") or meta["threadId"]), parent)
    if not (session_id := os.environ.get("CLAUDE_CODE_SESSION_ID")):
        return _conversation(broker, "agent", f"mcp-{os.getpid()}", os.getpid())
    # The id is that of when the server started. The process is surer, after /clear or /resume.
    with broker._reading() as db:
        query = "SELECT * FROM sessions WHERE kind = ? AND pid = ? ORDER BY seen DESC"
        here = [row for row in db.execute(query, (CLAUDE_CODE, parent)) if _presence.is_live(row)]
        if here and session_id not in (row["session_id"] for row in here):
            return Session.of(db, here[0])
    return _conversation(broker, CLAUDE_CODE, session_id, parent)


def _conversation(broker: Broker, kind: str, session_id: str, pid: int | None) -> Session:
    """A session whose hooks have not run still gets an inbox, though nothing alerts it."""
    with broker._reading() as db:
        known = _presence.find_conversation(db, kind, session_id)
        if known and (known["hooked"] or _presence.is_live(known)):
            return Session.of(db, known)
        address, folder = _presence.address_of(kind, session_id), str(Path.cwd())
        columns = {"pid": pid, "started": _processes.start_time(pid), "state": "idle"}
        columns |= {"folder": folder, "repo": _git.repo_of(folder)}
        with _database.writing(db):
            _presence.enter(db, address, kind, session_id, columns)
    return broker.session(address)


def _nearest_agent() -> str | None:
    """One agent may have started the other, and then the variables of both are set."""
    for parent in _processes.ancestors():
        if parent.pid == _processes.claude_pid():
            return CLAUDE_CODE
        if parent.name.startswith("codex"):
            return CODEX
    return None
