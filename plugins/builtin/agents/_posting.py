"""Accepting a message: once for each id, and within the limits."""

import json
import re
import sqlite3
from datetime import datetime

from olane import ErrorCode, OlaneError
from olane.kit import to_json
from olane.plugins.agents import _database, _framing, _presence
from olane.plugins.agents._reports import count_unread
from olane.plugins.agents._shapes import InboxMessage

PERSON, LANE = "person", "lane"
# Ids stand in our framing and in sub-paths, so they hold nothing that needs quoting.
_ID = re.compile(r"\w[\w.@+=:~-]{0,199}", re.ASCII)


def post(db: sqlite3.Connection, message: InboxMessage) -> None:
    """Runs in the caller's transaction. Both addresses are already in their one spelling."""
    limits = db.execute("SELECT * FROM limits").fetchone()
    body = _body(message, limits["message_bytes"])
    ends = message.sender, message.to, message.correlation_id
    if earlier := db.execute("SELECT * FROM messages WHERE id = ?", (message.id,)).fetchone():
        same = ends == (earlier["sender"], earlier["recipient"], earlier["answers"])
        if not same or json.loads(earlier["body"]) != json.loads(body):
            conflict = f"The id {message.id!r} is taken by another message. Use a new id."
            raise OlaneError(conflict, ErrorCode.INVALID_STATE)
        return
    if count_unread(db, message.to) >= limits["unread"]:
        raise OlaneError(
            f"The inbox of {message.to} is full, with {limits['unread']:,} unread messages. "
            "Nothing was sent; try again when it has acknowledged some.",
            ErrorCode.SEND_FAILED,
        )
    parent = db.execute("SELECT * FROM messages WHERE id = ?", (message.correlation_id,)).fetchone()
    if parent:
        acknowledge(db, message.sender, parent["id"])
    if (hops := _hops(db, message.sender, parent)) > limits["exchange"]:
        refusal = _framing.render("budget", budget=limits["exchange"])
        raise OlaneError(refusal, ErrorCode.SEND_FAILED)
    thread = parent["thread"] if parent else message.correlation_id or message.id
    db.execute(
        "INSERT INTO messages (id, sender, recipient, answers, thread, hops, sent_at, body)"
        " VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
        (message.id, *ends, thread, hops, message.sent_at, body),
    )


def acknowledge(db: sqlite3.Connection, address: str, message_id: str) -> None:
    _database.mark_shown(db, address, message_id)
    db.execute(
        "UPDATE messages SET acknowledged = coalesce(acknowledged, ?)"
        " WHERE id = ? AND recipient = ?",
        (_database.now_ms(), message_id, address),
    )


def _hops(db: sqlite3.Connection, sender: str, parent: sqlite3.Row | None) -> int:
    """How many messages in a row have led to this one since a person last spoke."""
    session = _presence.find(db, sender)
    if session and session["kind"] in (PERSON, LANE):  # a lane has limits of its own
        return 0
    # For a coding agent what it last read counts, so a new thread or a third peer is no way out.
    if session and session["hooked"]:
        return int(session["hops"]) + 1
    return int(parent["hops"]) + 1 if parent else 1


def _body(message: InboxMessage, most_bytes: int) -> str:
    for name in (message.id, message.correlation_id):
        if name is not None and not _ID.fullmatch(name):
            raise _invalid(f"An id is up to 200 letters, digits and _.@+=:~-, got {name!r:.80}.")
    try:
        datetime.fromisoformat(message.sent_at).astimezone()
    except (ValueError, OverflowError) as error:
        raise _invalid(f"sentAt must be an ISO 8601 time, got {message.sent_at!r:.80}.") from error
    wire = message.as_json()
    body = {key: wire[key] for key in ("parts", "task", "metadata") if key in wire}
    try:
        body = json.loads(to_json(body))
    except (TypeError, ValueError) as error:
        raise _invalid(f"The message is not JSON: {error}.") from error
    InboxMessage.from_json(wire | body)  # what cannot be read back would jam the inbox
    if not (text := _framing.text_of(body["parts"])).strip():
        raise _invalid("The message is empty.")
    extras = [json.dumps(value) for key, value in body.items() if key != "parts"]
    size = len("".join([text, *extras]).encode(errors="replace"))
    if size > most_bytes:
        raise _invalid(
            f"The message has {size:,} bytes, and the limit is {most_bytes:,}. "
            "Put the text in a file and send its path."
        )
    return json.dumps(body)


def _invalid(message: str) -> OlaneError:
    return OlaneError(message, ErrorCode.INVALID_PARAMETERS)
