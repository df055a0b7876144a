"""The commands for sessions and their mail."""

import asyncio
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path

import click

from olane import ErrorCode, OlaneError
from olane.kit import did_you_mean
from olane.plugins.agents import _delegation, _framing, _identity
from olane.plugins.agents._broker import Broker
from olane.plugins.agents._database import CLAUDE_CODE, CODEX
from olane.plugins.agents._reports import Mail, Session
from olane.plugins.agents._session_client import Result, SessionClient
from olane.plugins.cli.support import FAILED, WAITING, Console, command, count, table

_FOLLOW_SECONDS = 0.2

_as_option = click.option(
    "--as",
    "name",
    metavar="NAME",
    help="Act as this session. Default: the one this runs in, or you.",
)
_id_option = click.option("--id", metavar="ID", help="An id of your own, to make a retry safe.")


@contextmanager
def _session_client(console: Console, name: str | None) -> Iterator[SessionClient]:
    """A new name gets an inbox, unless it looks like a typo or the command fails."""
    with Broker() as broker:
        if name is None:
            yield SessionClient(broker, _identity.of_command(broker))
            return
        if not (known := _identity.named(broker, name)):
            _check_spelling(broker, name)
        me, worked = known or broker.mailbox(name), False
        try:
            yield SessionClient(broker, me, by_name=True, onlooker=me.pid is not None)
            worked = True
        finally:
            if not known and (worked or broker.outbox(me.address, last=1)):
                console.note(f"{name} is a new inbox. `olane agents forget {name}` removes it.")
            elif not (known or broker.session(me.address).unread):
                broker.forget(me.address)


def _check_spelling(broker: Broker, name: str) -> None:
    agents = [each.name for each in broker.sessions() if each.kind in (CLAUDE_CODE, CODEX)]
    if near := did_you_mean(name, agents):
        advice = "`olane agents join NAME` starts a new inbox."
        raise OlaneError(f"No session is called {name!r}.{near} {advice}", ErrorCode.NOT_FOUND)


def _report(console: Console, client: SessionClient, result: Result) -> None:
    console.report(result.data, result.text)
    client.handed_over(result)


def _text(given: str) -> str:
    try:
        return sys.stdin.buffer.read().decode("utf-8-sig") if given == "-" else given
    except UnicodeDecodeError as error:
        message = f"Standard input is not UTF-8 (byte {error.start})."
        raise OlaneError(message, ErrorCode.INVALID_PARAMETERS) from error


@command("list")
@click.option("--all", "everyone", is_flag=True, help="Also those gone for over a day.")
async def list_command(console: Console, everyone: bool) -> None:
    """Show the sessions, where they work and what they are doing.

    UNREAD counts the messages that a session has neither replied to nor acknowledged.
    """
    with Broker() as broker:
        found = [each for each in broker.sessions() if everyone or _is_recent(each)]
    data = [each.as_json() for each in sorted(found, key=lambda each: each.status == "gone")]
    columns = "name", "status", "unread", "repo", "branch", "doing"
    rows = [[column.upper() for column in columns]]
    for each in data:
        cells = each | {"repo": Path(each["repo"]).name}
        rows.append([_framing.inert(str(cells[column])) for column in columns])
    nobody = "No sessions. `olane agents doctor` checks the set-up."
    console.report(data, table(rows) if data else nobody)


def _is_recent(session: Session) -> bool:
    quiet = datetime.now(UTC) - datetime.fromisoformat(session.last_seen)
    return session.status != "gone" or session.unread > 0 or quiet < timedelta(days=1)


@command("join")
@click.argument("name")
async def join_command(console: Console, name: str) -> None:
    """Start an inbox for a person or a script, to use with --as NAME."""
    with Broker() as broker:
        known = _identity.named(broker, name)
        session = known or broker.mailbox(name)
    told = f"{known.name} already has an inbox." if known else f"Started the inbox {name}."
    console.report(session.as_json(), told)


@command("forget")
@click.argument("name")
@click.option("--discard-unread", is_flag=True, help="Delete its unread mail, if it has any.")
async def forget_command(console: Console, name: str, discard_unread: bool) -> None:
    """Remove an inbox whose session does not run. Its other mail stays in the log."""
    with Broker() as broker:
        session = broker.forget(name, discard_unread=discard_unread)
    lost = f", and deleted {count(session.unread, 'unread message')}" if session.unread else ""
    console.report(
        {"name": session.name, "discarded": session.unread}, f"Forgot {session.name}{lost}."
    )


@command("send")
@click.argument("to")
@click.argument("text")
@_as_option
@_id_option
async def send_command(
    console: Console, to: str, text: str, name: str | None, id: str | None
) -> None:
    """Send TEXT (- reads standard input) to a session, or to `all` in this repository."""
    with _session_client(console, name) as client:
        _report(console, client, client.send(to, _text(text), id))


@command("reply")
@click.argument("message_id", metavar="ID")
@click.argument("text")
@_as_option
@_id_option
async def reply_command(
    console: Console, message_id: str, text: str, name: str | None, id: str | None
) -> None:
    """Answer a message in its thread, which acknowledges it."""
    with _session_client(console, name) as client:
        _report(console, client, client.reply(message_id, _text(text), id))


@command("ask")
@click.argument("to")
@click.argument("text")
@click.option("--seconds", type=click.FloatRange(0), default=100, show_default=True)
@_as_option
@_id_option
async def ask_command(
    console: Console, to: str, text: str, seconds: float, name: str | None, id: str | None
) -> int:
    """Send a question and wait for the reply. The exit status is 3 if none comes in time."""
    with _session_client(console, name) as client:
        _report(console, client, result := await client.ask(to, _text(text), seconds, id))
    return 0 if result.is_answer else WAITING


@command("delegate")
@click.argument("address")
@click.argument("intent")
@_as_option
async def delegate_command(console: Console, address: str, intent: str, name: str | None) -> int:
    """Hand an intent to a lane node that `olane serve` runs, and wait for the outcome."""
    with _session_client(console, name) as client:
        asked, work = await _delegation.delegate(
            client.broker, client.me.address, address, _text(intent)
        )
        status = await work
        if outcome := await client.reply_within(asked.id, None):
            _report(console, client, outcome)
    return {"completed": 0, "waiting": WAITING}.get(status, FAILED)


@command("inbox")
@_as_option
async def inbox_command(console: Console, name: str | None) -> None:
    """Show the mail that is not acknowledged yet: a page of it, or with --json all."""
    with _session_client(console, name) as client:
        found = client.broker.inbox(client.me.address) if console.as_json else []
        whole = Result([mail.as_json() for mail in found], "", tuple(mail.id for mail in found))
        _report(console, client, whole if console.as_json else client.inbox())


@command("read")
@click.argument("message_id", metavar="ID")
@click.option("--offset", type=int, default=0, help="The character to start from.")
@_as_option
async def read_command(console: Console, message_id: str, offset: int, name: str | None) -> None:
    """Read a message, or see whether one that you sent is queued, shown or acknowledged."""
    with _session_client(console, name) as client:
        _report(console, client, client.read(message_id, offset))


@command("ack")
@click.argument("message_ids", metavar="ID...", nargs=-1, required=True)
@_as_option
async def ack_command(console: Console, message_ids: tuple[str, ...], name: str | None) -> None:
    """Acknowledge messages, which takes them out of the inbox."""
    with _session_client(console, name) as client:
        _report(console, client, client.acknowledge(list(message_ids)))


@command("log")
@click.option("--session", "who", metavar="NAME", help="Only mail to or from this session.")
@click.option("--thread", metavar="ID", help="Only the thread that has this message.")
@click.option("-n", "--last", type=click.IntRange(0), default=50, show_default=True)
@click.option("-f", "--follow", is_flag=True, help="Go on showing new mail; JSON is one a line.")
async def log_command(
    console: Console, who: str | None, thread: str | None, last: int, follow: bool
) -> None:
    """Show who said what."""
    with Broker() as broker:
        if who and "://" not in who:  # a short name may become ambiguous while we follow
            who = broker.session(who).address
        after = max((mail.position for mail in broker.log(last=1)), default=0)
        found = broker.log(who=who, thread=thread, last=last)
        if not follow:
            text = "\n".join(map(_entry, found)).rstrip() or "No mail."
            return console.report([mail.as_json() for mail in found], text)
        while True:
            for mail in found:
                console.report(mail.as_json(), _entry(mail))
                after = max(after, mail.position)
            await asyncio.sleep(_FOLLOW_SECONDS)
            found = broker.log(who=who, thread=thread, after=after)


def _entry(mail: Mail) -> str:
    time = datetime.fromisoformat(mail.message.sent_at).astimezone()
    answers = mail.message.correlation_id
    return (
        f"{time:%Y-%m-%d %H:%M:%S}  {mail.sender_name} -> {mail.recipient_name}  {mail.id}"
        f"{f', in reply to {answers}' if answers else ''}  ({mail.state})\n"
        f"{_framing.quote(mail.text)}\n"
    )


@command("prune")
@click.option("--days", type=click.FloatRange(0, 36500), default=30, show_default=True)
async def prune_command(console: Console, days: float) -> None:
    """Delete mail that was acknowledged over DAYS ago. Unacknowledged mail is never deleted."""
    with Broker() as broker:
        gone = broker.prune(timedelta(days=days))
    messages, sessions = count(gone["messages"], "message"), count(gone["sessions"], "gone session")
    console.report(gone, f"Deleted {messages} and {sessions}.")


@command("limits")
@click.option("--message-bytes", type=int, help="The size of a message.")
@click.option("--unread", type=int, help="Unacknowledged messages in an inbox.")
@click.option("--exchange", type=int, help="Messages in a row with no person speaking.")
async def limits_command(console: Console, **given: int | None) -> None:
    """Show the limits, or change them for every session."""
    with Broker() as broker:
        limits = broker.limits(**given)
    lines = (f"{name.replace('_', '-'):<15}{value:,}" for name, value in limits.items())
    console.report(limits, "\n".join(lines))


COMMANDS = [
    list_command,
    join_command,
    forget_command,
    send_command,
    reply_command,
    ask_command,
    delegate_command,
    inbox_command,
    read_command,
    ack_command,
    log_command,
    prune_command,
    limits_command,
]
