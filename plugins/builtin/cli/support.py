"""What every sub-command shares: `--json`, `--store`, references, errors and exit statuses."""

import asyncio
import contextlib
import functools
import inspect
import json
import os
import re
import signal
import sys
import threading
from collections.abc import Awaitable, Callable, Sequence
from datetime import timedelta
from typing import Any, TextIO, TypeVar

import click
from attrs import define

from olane import ErrorCode, Host, OlaneError
from olane.kit import from_json, printable, redacted_message
from olane.plugins.cli._person import agent_variable
from olane.plugins.stores.sqlite import file_of

Command = TypeVar("Command", bound=Callable[..., Any])

_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}
FAILED, WAITING, INTERRUPTED = 1, 3, 130

store_option = click.option(
    "--store", metavar="URL", help="Default: OLANE_STORE, or SQLite in OLANE_HOME."
)
transport_option = click.option(
    "--transport",
    default="ipc",
    envvar="OLANE_TRANSPORT",
    metavar="URL",
    help="Such as tcp://HOST:PORT. Default: OLANE_TRANSPORT, or ipc.",
)


def model_option(help: str) -> Callable[[Command], Command]:
    """Its value is one name, a list of them in fallback order, or None."""

    def as_given(_context: click.Context, _option: click.Parameter, names: Sequence[str]) -> Any:
        return list(names) if len(names) > 1 else next(iter(names), None)

    help = f"{help} With settings: 'NAME max_tokens=500'. Repeat it for a fallback order."
    return click.option("--model", metavar="M", multiple=True, callback=as_given, help=help)


@define
class Console:
    """Results go to standard output, and all else to standard error. Both get only plain text."""

    as_json: bool
    out: TextIO

    @property
    def can_ask(self) -> bool:
        return (
            not (self.as_json or agent_variable())
            and sys.stdin is not None
            and sys.stdin.isatty()
            and sys.stderr.isatty()
        )

    def report(self, data: Any, text: str | Callable[[], str]) -> None:
        shown = (
            json.dumps(data)
            if self.as_json
            else printable(text if isinstance(text, str) else text())
        )
        if shown:
            print(shown, file=self.out, flush=True)

    def note(self, text: str, *, end: str = "\n", **style: Any) -> None:
        click.echo(click.style(printable(text), **style) + end, err=True, nl=False)

    async def ask(self, prompt: str) -> str | None:
        """A line from the terminal, or None at the end of input."""
        with contextlib.suppress(ImportError):  # which Windows raises
            import termios

            termios.tcflush(sys.stdin, termios.TCIFLUSH)  # nothing typed earlier is an answer
        self.note(prompt, end=" ", bold=True)
        loop = asyncio.get_running_loop()
        line: asyncio.Future[bytes] = loop.create_future()

        def deliver(data: bytes) -> None:
            if not line.done():
                line.set_result(data)

        def read() -> None:
            data = os.read(sys.stdin.fileno(), 2**16)
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(deliver, data)

        # A daemon, so that Ctrl-C does not wait for a line that never comes.
        threading.Thread(target=read, daemon=True).start()
        data = await line
        return data.decode(errors="replace").strip() if data else None

    async def choose(self, question: str, *choices: str) -> str | None:
        """Only a choice itself, or its first letter, counts. Anything else asks again."""
        while (said := await self.ask(f"{question} ({'/'.join(choices)})")) is not None:
            for choice in choices:
                if said.lower() in (choice, choice[0]):
                    return choice
        return None


def command(
    name: str, group: Any = click
) -> Callable[[Callable[..., Awaitable[int | None]]], click.Command]:
    """Make a click command of `async def f(console, ...)`, which may return an exit status."""

    def decorate(function: Callable[..., Awaitable[int | None]]) -> click.Command:
        first = next(iter(inspect.signature(function).parameters), None)
        if first != "console" or not inspect.iscoroutinefunction(function):
            raise TypeError(f"{function.__name__} must be async, and take `console` first.")

        @functools.wraps(function)
        def run(as_json: bool, **values: Any) -> None:
            console = Console(as_json, sys.stdout)
            try:
                # What a tool prints must not get mixed with the result.
                with contextlib.redirect_stdout(sys.stderr):
                    status = asyncio.run(function(console, **values))
            except OlaneError as error:
                console.note(f"Error: {redacted_message(error)}")
                console.report({"error": redacted_message(error), "code": error.code}, "")
                status = FAILED
            except KeyboardInterrupt:
                status = INTERRUPTED
            # A synchronous tool may still be running. Python waits for it, and Ctrl-C must not.
            if threading.current_thread() is threading.main_thread():
                signal.signal(signal.SIGINT, signal.SIG_DFL)
            if status == INTERRUPTED and _tool_still_runs():
                console.note(
                    "Waiting for a tool that cannot be stopped. Ctrl-C again quits at once."
                )
            sys.exit(status or 0)

        made: click.Command = group.command(name)(run)
        made.params.append(click.Option(["--json", "as_json"], is_flag=True, help="Print JSON."))
        return made

    return decorate


def _tool_still_runs() -> bool:
    tools = [thread for thread in threading.enumerate() if thread.name.startswith("olane-tool")]
    for thread in tools[:5]:
        thread.join(0.1)
    return any(thread.is_alive() for thread in tools)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def as_text(value: Any) -> str:
    """A result as it is printed: text bare, and anything else as JSON."""
    return value if isinstance(value, str) else json.dumps(value, indent=2, ensure_ascii=False)


def parse_json(what: str, text: str) -> Any:
    try:
        return from_json(text)
    except ValueError as error:
        message = f"{what} must be JSON, with a string in double quotes: {error}."
        raise OlaneError(message, ErrorCode.INVALID_PARAMETERS) from error


def parse_age(text: str) -> timedelta:
    match = re.fullmatch(r"(\d{1,6})\s*([smhdw])", text.strip(), re.IGNORECASE)
    if not match or match[2] == "M":  # which could mean months
        raise OlaneError(f"{text!r} is not an age. Write it as 90s, 15m, 12h, 30d or 2w.")
    return timedelta(**{_UNITS[match[2].lower()]: int(match[1])})


async def until_stopped(on_ready: Callable[[], object]) -> None:
    """Serve until Ctrl-C or SIGTERM, either of which is a clean end."""
    stop, loop = asyncio.Event(), asyncio.get_running_loop()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: loop.call_soon_threadsafe(stop.set))
    on_ready()
    await stop.wait()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)  # a second one does not wait for running calls


class NoStoreError(OlaneError):
    pass


def reading_host(store: str | None) -> Host:
    """A host for a command that looks at lanes or answers them. It makes no file for a typo."""
    url = store or os.environ.get("OLANE_STORE", "")
    if url.lower().startswith("sqlite:") and (path := file_of(url)) and not path.exists():
        raise NoStoreError(f"There is no store at {path.absolute()}.", ErrorCode.NOT_FOUND)
    return Host(store=store, adopt=False)


def is_uuid(lane_id: str) -> bool:
    return len(lane_id) == 36 and lane_id[8] == "-"


async def find_id(host: Host, ref: str) -> str:
    """The lane that an id, a CID or a unique prefix of either stands for."""
    ref = ref.strip()
    for spelling in dict.fromkeys((ref, ref.lower())) if ref and ref.isascii() else ():
        if exact := await host.store.info(spelling):
            return exact.id
        if len(found := await host.lanes.list(prefix=spelling, limit=6)) == 1:
            return found[0].id
        if found:
            ids = ", ".join(info.id for info in found[:5]) + (" and more" if len(found) > 5 else "")
            raise OlaneError(f"{ref!r} could be any of {ids}. Give more of it.")
    raise OlaneError(f"No lane {ref!r:.150}. `olane lanes` lists them.", ErrorCode.NOT_FOUND)
