"""The broker: presence and mail in one SQLite file, which every process opens for itself."""

import json
import os
import re
import secrets
import sqlite3
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any, Self

from attrs import evolve

from olane import Address, ErrorCode, OlaneError, StoreError, kit
from olane.plugins.agents import (
    _database,
    _directory,
    _git,
    _posting,
    _presence,
    _processes,
    _waking,
)
from olane.plugins.agents._reports import Expect, Mail, Receipt, Session, select_mail
from olane.plugins.agents._shapes import AgentCard, InboxMessage, MessagePart, Task
from olane.plugins.stores.sqlite.forks import ForkLock

Content = str | Sequence[MessagePart]
EVERYONE = "all"
_PATIENCE_SECONDS = 30


class Broker:
    """Use it with `with`. It is synchronous, safe to share between threads, and opens on first use.

    Wherever it takes a session, that is an address, a name or a session id.
    """

    def __init__(self, home: str | os.PathLike[str] | None = None) -> None:
        self.home = kit.home() if home is None else Path(home).expanduser().absolute()
        self._db: sqlite3.Connection | None = None
        self._lock = ForkLock(before_fork=self.close)  # it opens again on its next use

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        with self._lock:
            if self._db:
                self._db.close()
                self._db = None

    @contextmanager
    def _reading(self) -> Iterator[sqlite3.Connection]:
        try:
            with self._lock:
                if not self._db:
                    self._db = _database.connect(str(self.home), _PATIENCE_SECONDS)
                    for setting in ("synchronous = FULL", "fullfsync = ON", "secure_delete = ON"):
                        self._db.execute(f"PRAGMA {setting}")
                db = self._db
                changes = db.total_changes
                yield db
                if db is self._db and db.total_changes > changes:  # a fork closes it
                    _database.checkpoint_if_due(db, str(self.home))
        except (sqlite3.Error, OSError) as error:
            raise StoreError(f"{self.home / _database.NAME} cannot be used: {error}.") from error
        except UnicodeEncodeError as error:
            message = f"{error.object!r:.80} is not valid Unicode."
            raise OlaneError(message, ErrorCode.INVALID_PARAMETERS) from error

    @contextmanager
    def _writing(self) -> Iterator[sqlite3.Connection]:
        with self._reading() as db, _database.writing(db):
            yield db

    # Presence

    def sessions(self) -> list[Session]:
        """Every inbox, the gone ones too, by name."""
        with self._reading() as db:
            rows = db.execute("SELECT * FROM sessions ORDER BY name").fetchall()
            return [Session.of(db, row) for row in rows]

    def session(self, who: str) -> Session:
        with self._reading() as db:
            return Session.of(db, _directory.resolve(db, who))

    def mailbox(self, name: str, *, kind: str = "agent") -> Session:
        """The session of this name, or else a new inbox that belongs to no process."""
        if not re.fullmatch(r"\w[\w.-]{0,63}", name) or name.lower() == EVERYONE:
            raise OlaneError(
                f"A name is up to 64 letters, digits and _.-, and not 'all'; got {name!r:.80}.",
                ErrorCode.INVALID_PARAMETERS,
            )
        with self._writing() as db:
            if found := _directory.look_up(db, name):
                return Session.of(db, found)
            address = _presence.address_of(kind, name)
            _presence.enter(db, address, kind, name, {}, name=name)
        return self.session(address)

    def forget(self, who: str, *, discard_unread: bool = False) -> Session:
        """Remove an inbox and free its name. What it sent or acknowledged stays in the log."""
        with self._writing() as db:
            session = self.session(who)
            row = _presence.find(db, session.address)
            if session.status != "gone" and (session.pid or (row and row["beats"])):
                where = f", as process {session.pid}" if session.pid else ""
                message = f"{session.name} is running{where}. End it first."
                raise OlaneError(message, ErrorCode.INVALID_STATE)
            for mail in self.inbox(session.address):
                if (mail.message.metadata or {}).get("awaitsReply"):
                    raise OlaneError(
                        f"{mail.sender_name} waits for a reply to {mail.id}. Reply to it, or "
                        f"acknowledge it, with --as {session.name}.",
                        ErrorCode.INVALID_STATE,
                    )
            if session.unread and not discard_unread:
                raise OlaneError(
                    f"{session.name} has unread mail ({session.unread:,}). Read and acknowledge it "
                    f"(`olane agents inbox --as {session.name}`), or give --discard-unread.",
                    ErrorCode.INVALID_STATE,
                )
            unread = "DELETE FROM messages WHERE recipient = ? AND acknowledged IS NULL"
            db.execute(unread, (session.address,))
            _presence.forget(db, session.address)
        return session

    def register(self, card: AgentCard, pid: int | None = None) -> Session:
        """Enter an agent at `card.url`. It is live while it sends heartbeats and `pid` runs."""
        card = AgentCard.from_json(card.as_json() | {"url": str(Address(card.url))})
        who = card.olane
        if (pid := who.registering_pid if pid is None else pid) is not None and not 0 < pid < 2**31:
            raise OlaneError(f"{pid} is not a process id.", ErrorCode.INVALID_PARAMETERS)
        columns = {"pid": pid, "started": _processes.start_time(pid), "user": who.user}
        columns |= {"card": json.dumps(card.as_json()), "beats": 1, "state": "idle"}
        with self._writing() as db:
            _presence.enter(db, card.url, who.kind, who.session_id, columns)
        return self.session(card.url)

    def heartbeat(self, address: str) -> bool:
        """False if the agent has to register again."""
        with self._reading() as db:
            beat = db.execute(
                "UPDATE sessions SET seen = ?, state = replace(state, 'lost', 'idle')"
                " WHERE address = ? AND state != 'left'",
                (_database.now_ms(), Address(address)),
            )
            return beat.rowcount > 0

    def deregister(self, address: str) -> bool:
        """Whether it was registered. Its name and its mail stay."""
        with self._reading() as db:
            leave = "UPDATE sessions SET state = 'left' WHERE address = ? AND state != 'left'"
            return db.execute(leave, (Address(address),)).rowcount > 0

    def sweep(self) -> dict[str, int]:
        """Deregister those whose process has died. The overdue get one sweep's grace."""
        with self._writing() as db:
            rows = db.execute("SELECT * FROM sessions WHERE state != 'left'").fetchall()
            dead = [row for row in rows if not _presence.is_live(row)]
            removed = [row for row in dead if row["state"] == "lost" or _presence.has_died(row)]
            for row in dead:
                _database.update(db, row["address"], state="left" if row in removed else "lost")
        marked = sum(row["state"] != "lost" for row in dead)
        return {"examined": len(rows), "markedDead": marked, "removed": len(removed)}

    # Sending

    def send(
        self,
        sender: str,
        to: str,
        content: Content,
        *,
        id: str | None = None,
        correlation_id: str | None = None,
        task: Task | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> Receipt:
        """Return once the message is synced. Sending it again with its `id` adds nothing."""
        draft, extra = self._draft(sender, to, content, id), dict(metadata) if metadata else None
        return self.deliver(evolve(draft, correlation_id=correlation_id, task=task, metadata=extra))

    def reply(
        self, sender: str, message_id: str, content: Content, *, id: str | None = None
    ) -> Receipt:
        """Write to the other end of a message, in its thread. That acknowledges it."""
        me = self._address(sender)
        asked = self.message(message_id, me).message
        to = asked.sender if asked.to == me else asked.to
        return self.send(me, to, content, id=id, correlation_id=asked.id)

    def broadcast(
        self, sender: str, content: Content, *, repo: str | None = None, id: str | None = None
    ) -> list[Receipt]:
        """Write to every other live session in the sender's repository: to all of them or none."""
        me = self.session(sender)
        repo = _git.repo_of(repo) if repo else me.repo
        live = [each for each in self.sessions() if each.status != "gone" and each.repo == repo]
        if not (others := [each for each in live if repo and each.address != me.address]):
            raise OlaneError(_nobody_in(repo, me), ErrorCode.NOT_FOUND)
        drafts = [
            self._draft(me.address, each.address, content, id and f"{id}:{_tag(each.address)}")
            for each in others
        ]
        with self._writing() as db:
            for draft in drafts:
                _posting.post(db, draft)
        return [self._receipt(draft) for draft in drafts]

    def deliver(self, message: InboxMessage) -> Receipt:
        """As `send`, for a whole message. Its sender needs an address, but no inbox here."""
        message = evolve(message, sender=str(Address(message.sender)))
        with self._writing() as db:
            message = evolve(message, to=_directory.resolve(db, message.to)["address"])
            _posting.post(db, message)
        return self._receipt(message)

    def _draft(self, sender: str, to: str, content: Content, id: str | None) -> InboxMessage:
        parts = [MessagePart("text", content)] if isinstance(content, str) else list(content)
        id = secrets.token_hex(6) if id is None else id
        return InboxMessage(id=id, sender=self._address(sender), to=to, parts=parts)

    def _receipt(self, message: InboxMessage) -> Receipt:
        mail = self.message(message.id)
        with self._reading() as db:
            session = _directory.resolve(db, message.to)
        expect = self._alert(session) if mail.state == "queued" else "has_it"
        return Receipt(mail, expect, (_database.now_ms() - session["seen"]) // 60_000)

    def _alert(self, session: sqlite3.Row) -> Expect:
        """Wake the recipient if that falls to the sender, and say what to expect."""
        if not _presence.is_live(session):
            return "resume"
        if not session["hooked"]:
            return "when_read"
        if session["state"] == "busy":
            return "between_tool_calls"
        waiter = _processes.runs(session["waiter"], session["waiter_started"])
        if waiter or _waking.is_waking(session):
            return "wake"
        if not session["program"] or session["state"] == "paused":
            return "next_prompt"
        with self._reading() as db:
            mine = _waking.claim(db, session["address"])
        if not mine or _waking.queue_notice(session):
            return "wake"
        with self._reading() as db:
            undo = "UPDATE sessions SET state = 'idle' WHERE address = ? AND state = 'waking'"
            db.execute(undo, (session["address"],))
        return "next_prompt"

    # Reading. None of these changes a message's state.

    def message(self, message_id: str, who: str | None = None) -> Mail:
        """With `who`, only a message to or from that session is found."""
        me = who and self._address(who)
        for mail in self._select("id = ?", message_id):
            if me in (None, mail.message.sender, mail.message.to):
                return mail
        whose = f" to or from {who}" if who else ""
        missing = (
            f"There is no message {message_id!r:.80}{whose} in {self.home}. Give its whole id."
        )
        raise OlaneError(missing, ErrorCode.NOT_FOUND)

    def inbox(self, who: str, *, limit: int | None = None) -> list[Mail]:
        """What a session has not acknowledged, oldest first."""
        where = "recipient = ? AND acknowledged IS NULL"
        return self._select(where, self._address(who), limit=limit)

    def outbox(self, who: str, *, last: int | None = None) -> list[Mail]:
        return self._newest(last, ["sender = ?"], self._address(who))

    def answer_to(self, message_id: str) -> Mail | None:
        """The first reply from a message's recipient."""
        ends = "(recipient, sender) = (SELECT sender, recipient FROM messages WHERE id = ?1)"
        return next(iter(self._select(f"answers = ?1 AND {ends}", message_id, limit=1)), None)

    def log(
        self,
        *,
        who: str | None = None,
        thread: str | None = None,
        after: int = 0,
        last: int | None = None,
    ) -> list[Mail]:
        """Mail after a position, oldest first. `thread` is the id of any message in it."""
        where = "position > ?1"
        if thread is not None:
            where += " AND thread = coalesce((SELECT thread FROM messages WHERE id = ?2), ?2)"
        if who is None:
            return self._newest(last, [where], after, thread)
        with self._reading() as db:
            address = _directory.correspondent(db, who)
        # One for each index. With OR, SQLite would read all the mail.
        ends = ["sender = ?3"]
        ends += [f"recipient = ?3 AND acknowledged IS {state}" for state in ("NULL", "NOT NULL")]
        return self._newest(last, [f"{where} AND {end}" for end in ends], after, thread, address)

    def _newest(self, last: int | None, any_of: list[str], *values: object) -> list[Mail]:
        matches = " UNION ".join(f"SELECT position FROM messages WHERE {each}" for each in any_of)
        chosen = f"{matches} ORDER BY position DESC LIMIT ?{len(values) + 1}"
        return self._select(f"position IN ({chosen})", *values, -1 if last is None else last)

    def _select(self, where: str, *values: object, limit: int | None = None) -> list[Mail]:
        with self._reading() as db:
            return select_mail(db, where, *values, limit=-1 if limit is None else limit)

    def _address(self, who: str) -> str:
        with self._reading() as db:
            return str(_directory.resolve(db, who)["address"])

    # Progress and upkeep

    def mark_shown(self, who: str, message_ids: Iterable[str]) -> None:
        """Say that the session has these before it, so that no hook shows them again."""
        with self._writing() as db:
            me = self._address(who)
            for message_id in message_ids:
                _database.mark_shown(db, me, message_id)

    def acknowledge(self, who: str, message_ids: Iterable[str]) -> None:
        """Take messages out of the inbox, all or none. They stay in the log."""
        with self._writing() as db:
            me = self._address(who)
            query = "SELECT 1 FROM messages WHERE id = ? AND recipient = ?"
            for message_id in message_ids:
                if not db.execute(query, (message_id, me)).fetchone():
                    missing = f"There is no message {message_id!r:.80} to {who}."
                    raise OlaneError(missing, ErrorCode.NOT_FOUND)
                _posting.acknowledge(db, me, message_id)

    def take_answer(self, message_id: str) -> Mail | None:
        """As `answer_to`, and acknowledge it."""
        if not (answer := self.answer_to(message_id)):
            return None
        self.acknowledge(answer.message.to, [answer.id])
        return evolve(answer, state="acknowledged")

    def drain(self, who: str) -> list[Mail]:
        """The inbox, acknowledged in the same step, so that two readers never share a message."""
        with self._writing() as db:
            found = self.inbox(who)
            for mail in found:
                _posting.acknowledge(db, mail.message.to, mail.id)
        return [evolve(mail, state="acknowledged") for mail in found]

    def prune(self, older_than: timedelta = timedelta(days=30)) -> dict[str, int]:
        """Delete mail that was acknowledged that long ago, and gone sessions that have none."""
        before = _database.now_ms() - older_than // timedelta(milliseconds=1)
        with self._writing() as db:
            messages = db.execute(
                "DELETE FROM messages WHERE acknowledged <= ? AND thread NOT IN"
                " (SELECT thread FROM messages WHERE acknowledged IS NULL)",
                (before,),
            ).rowcount
            unused = db.execute(
                "SELECT * FROM sessions WHERE seen <= ? AND address NOT IN"
                " (SELECT sender FROM messages UNION SELECT recipient FROM messages)",
                (before,),
            ).fetchall()
            gone = [row["address"] for row in unused if not _presence.is_live(row)]
            for address in gone:
                _presence.forget(db, address)
        with self._reading() as db:
            _database.empty_log(db, str(self.home), _PATIENCE_SECONDS)
        return {"messages": messages, "sessions": len(gone)}

    def limits(
        self,
        *,
        message_bytes: int | None = None,
        unread: int | None = None,
        exchange: int | None = None,
    ) -> dict[str, int]:
        """The limits, after changing any that are given. They hold for every process."""
        given = {"message_bytes": message_bytes, "unread": unread, "exchange": exchange}
        given = {name: value for name, value in given.items() if value is not None}
        with self._writing() if given else self._reading() as db:
            for name, value in given.items():
                if not (type(value) is int and 0 < value < 2**63):
                    message = f"{name} must be a whole number above 0, got {value!r:.80}."
                    raise OlaneError(message, ErrorCode.INVALID_PARAMETERS)
                db.execute(f"UPDATE limits SET {name} = ?", (value,))
            return dict(db.execute("SELECT * FROM limits").fetchone())


def _nobody_in(repo: str, sender: Session) -> str:
    advice = "Name a session instead: `olane agents list` shows them."
    if _git.git_folder(repo):
        return f"No other session is running in the repository {repo}. {advice}"
    where = repo or sender.name
    return f"'all' means the sessions of one git repository, and {where} is not in one. {advice}"


def _tag(address: str) -> str:
    return _presence.digest(address)[:8]
