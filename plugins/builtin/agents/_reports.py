"""What the broker reports: sessions, mail and receipts."""

import json
import sqlite3
from typing import Any, Literal, Self

from attrs import evolve, frozen

from olane.plugins.agents import _database, _framing, _git, _presence
from olane.plugins.agents._shapes import AgentCard, InboxMessage, iso_time

Expect = Literal["between_tool_calls", "wake", "next_prompt", "resume", "when_read", "has_it"]


@frozen(kw_only=True)
class Session:
    """An inbox and whoever reads it, as of the moment it was looked up."""

    address: str
    name: str
    card: AgentCard
    status: Literal["busy", "idle", "gone"]
    folder: str
    repo: str
    doing: str
    unread: int
    last_seen: str
    pid: int | None
    registered: bool

    @classmethod
    def of(cls, db: sqlite3.Connection, row: sqlite3.Row) -> Self:
        busy = row["state"] == "busy"
        return cls(
            address=row["address"],
            name=row["name"],
            card=AgentCard.from_json(json.loads(row["card"])) if row["card"] else _card(row),
            status="gone" if not _presence.is_live(row) else "busy" if busy else "idle",
            folder=row["folder"],
            repo=row["repo"],
            doing=row["doing"],
            unread=count_unread(db, row["address"]),
            last_seen=iso_time(row["seen"]),
            pid=row["pid"],
            registered=row["state"] != "left",
        )

    @property
    def kind(self) -> str:
        return self.card.olane.kind

    @property
    def branch(self) -> str:
        """Read anew each time."""
        return _git.branch_of(self.folder)

    def as_json(self) -> dict[str, Any]:
        names = "address", "name", "kind", "status", "repo", "branch", "folder", "doing", "unread"
        return {name: getattr(self, name) for name in names} | {"lastSeenAt": self.last_seen}


def count_unread(db: sqlite3.Connection, address: str) -> int:
    query = "SELECT count(*) FROM messages WHERE recipient = ? AND acknowledged IS NULL"
    return int(db.execute(query, (address,)).fetchone()[0])


def _card(row: sqlite3.Row) -> AgentCard:
    card = AgentCard.for_session(row["kind"], row["session_id"], user=row["user"], pid=row["pid"])
    identity = evolve(card.olane, registered_at=iso_time(row["registered"]))
    return evolve(card, url=row["address"], olane=identity)


@frozen(kw_only=True)
class Mail:
    """A stored message, and how far it has come. `position` orders all mail."""

    message: InboxMessage
    position: int
    thread: str
    sender_name: str
    recipient_name: str
    state: Literal["queued", "shown", "acknowledged"]

    @classmethod
    def of(cls, row: sqlite3.Row) -> Self:
        ends = {"id": row["id"], "from": row["sender"], "to": row["recipient"]}
        ends |= {"sentAt": row["sent_at"], "correlationId": row["answers"]}
        return cls(
            message=InboxMessage.from_json(json.loads(row["body"]) | ends),
            position=row["position"],
            thread=row["thread"],
            sender_name=row["sender_name"],
            recipient_name=row["recipient_name"],
            state="acknowledged" if row["acknowledged"] else "shown" if row["shown"] else "queued",
        )

    @property
    def id(self) -> str:
        return self.message.id

    @property
    def text(self) -> str:
        """The text parts, and the others as JSON. It is a peer's: quote it for a model."""
        return _framing.text_of(part.as_json() for part in self.message.parts)

    def as_json(self) -> dict[str, Any]:
        names = {"fromName": self.sender_name, "toName": self.recipient_name}
        progress = {"thread": self.thread, "state": self.state, "position": self.position}
        return self.message.as_json() | names | progress | {"text": self.text}


def letter(mail: Mail) -> _framing.Letter:
    awaited = bool((mail.message.metadata or {}).get("awaitsReply"))
    answers = mail.message.correlation_id
    return _framing.Letter(mail.id, mail.sender_name, answers, awaited, mail.text)


def select_mail(db: sqlite3.Connection, where: str, *values: object, limit: int = -1) -> list[Mail]:
    query = f"{_database.MAIL} WHERE {where} ORDER BY position LIMIT ?"
    return [Mail.of(row) for row in db.execute(query, (*values, limit)).fetchall()]


@frozen
class Receipt:
    """A message is on disk. `expect` says when its recipient will see it."""

    mail: Mail
    expect: Expect
    quiet_minutes: int = 0

    @property
    def note(self) -> str:
        return _framing.render("receipt", receipt=self)

    def as_json(self) -> dict[str, Any]:
        whole = self.mail.as_json()
        mail = {key: whole[key] for key in ("id", "to", "toName", "thread", "state")}
        return mail | {"expect": self.expect, "note": self.note}
