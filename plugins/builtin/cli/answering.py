"""Answering a waiting lane: by a command, or on the spot."""

import shlex
from collections.abc import Awaitable, Callable, Sequence
from datetime import datetime
from typing import Any

import click

from olane import Lane, OlaneError
from olane.plugins.cli.support import (
    Console,
    command,
    find_id,
    parse_json,
    reading_host,
    store_option,
)
from olane.records import Wait

_REF, _CALL = click.argument("ref"), click.argument("call", required=False)


def describe_wait(wait: Wait) -> str:
    call = f"{wait.method}() at {wait.address} with {wait.arguments}"
    if wait.kind == "approval":
        return f"Call {wait.call} needs approval: {call}"
    if wait.kind == "outcome":
        return f"The outcome of call {wait.call} is unknown: {call}. {wait.question}"
    if wait.kind == "time":
        until = datetime.fromtimestamp((wait.until or 0) / 1000).astimezone()
        return f"Call {wait.call} waits until {until:%Y-%m-%d %H:%M:%S %Z}."
    # Quoted, so that a question cannot pass for one of our own lines.
    return f"Call {wait.call} asks:" + "".join(
        f"\n  | {line}" for line in wait.question.splitlines()
    )


async def next_steps(lane: Lane, store: Sequence[str], tools: Sequence[str]) -> str:
    """What a lane waits for, and the commands that go on."""
    lines = []
    for owner, wait in await lane.open_waits():
        target = [owner.id, wait.call, *store]
        ways = {
            "approval": [["approve", *target], ["deny", *target]],
            "answer": [["answer", *target, "TEXT"]],
            "outcome": [
                ["resolve", *target, *way]
                for way in (["--result", "JSON"], ["--retry"], ["--failed"])
            ],
        }
        lines += [
            describe_wait(wait),
            *(f"    olane {shlex.join(way)}" for way in ways.get(wait.kind, ())),
        ]
    then = "Then go on with:" if lines else "It has its answer, and needs a host. Go on with:"
    return "\n".join([*lines, then, f"    olane resume {shlex.join([lane.id, *tools, *store])}"])


async def ask_on_the_spot(console: Console, lane: Lane) -> bool:
    """Put the open waits to the person at the terminal. True if they answered one."""
    answered = False
    for owner, wait in await lane.open_waits():
        if wait.kind != "time":
            console.note(describe_wait(wait), fg="yellow")
            if not await _ask(console, owner, wait):
                break
            answered = True
    return answered


async def _ask(console: Console, lane: Lane, wait: Wait) -> object:
    if wait.kind == "answer":
        text = await console.ask("Your answer (nothing, to answer later):")
        return text and await lane.answer(text, wait.id)
    if wait.kind == "approval":
        said = await console.choose("Approve?", "yes", "no", "later")
        return said in ("yes", "no") and await (lane.approve if said == "yes" else lane.deny)(
            wait.id
        )
    match await console.choose(
        "Did it work, did it fail, or should it run again?", "worked", "failed", "retry", "later"
    ):
        case "worked":
            return await lane.resolve(
                wait.id, result=await console.ask("What did it return?") or "Done."
            )
        case "failed":
            return await lane.resolve(wait.id, failed=True)
        case "retry":
            return await lane.resolve(wait.id, retry=True)
    return None


async def _signal(
    console: Console,
    store: str | None,
    ref: str,
    done: str,
    send: Callable[[Lane], Awaitable[Wait]],
) -> None:
    async with reading_host(store) as host:
        lane = await host.lanes.load(await find_id(host, ref))
        wait = await send(lane)
    what = f": {wait.method}() at {wait.address} with {wait.arguments}" if wait.method else "."
    console.report(
        {"id": lane.id, "call": wait.call, "done": done.lower()}, f"{done} call {wait.call}{what}"
    )
    if not (console.as_json or lane.status.ended):
        console.note(
            f"A running host with the node {lane.state.start.node} goes on by itself. "
            "Otherwise, use `olane resume`.",
            dim=True,
        )


@command("approve")
@_REF
@_CALL
@store_option
async def approve_command(console: Console, ref: str, call: str | None, store: str | None) -> None:
    """Let a waiting call run."""
    await _signal(console, store, ref, "Approved", lambda lane: lane.approve(call))


@command("deny")
@_REF
@_CALL
@click.option("--reason", default="", help="What to tell the model.")
@store_option
async def deny_command(
    console: Console, ref: str, call: str | None, reason: str, store: str | None
) -> None:
    """Refuse a waiting call. The lane goes on without it."""
    await _signal(console, store, ref, "Denied", lambda lane: lane.deny(call, reason=reason))


@command("answer")
@_REF
@click.argument("words", nargs=-1, required=True, metavar="[CALL] TEXT")
@store_option
async def answer_command(
    console: Console, ref: str, words: tuple[str, ...], store: str | None
) -> None:
    """Answer a lane's question."""
    if len(words) > 2:
        raise OlaneError("Put the answer in quotes: olane answer REF [CALL] 'TEXT'")
    call = words[0] if len(words) == 2 else None
    await _signal(console, store, ref, "Answered", lambda lane: lane.answer(words[-1], call))


@command("resolve")
@_REF
@_CALL
@click.option("--result", metavar="JSON", help="It took effect, and returned this.")
@click.option("--retry", is_flag=True, help="Run it again.")
@click.option("--failed", is_flag=True, help="It did not take effect.")
@store_option
async def resolve_command(
    console: Console,
    ref: str,
    call: str | None,
    result: str | None,
    retry: bool,
    failed: bool,
    store: str | None,
) -> None:
    """Say how a call with an unknown outcome went."""
    given: dict[str, Any] = {"retry": retry, "failed": failed}
    if result is not None:
        given["result"] = parse_json("--result", result)
    await _signal(console, store, ref, "Resolved", lambda lane: lane.resolve(call, **given))
