"""Answering a waiting lane: by a command, or on the spot."""

import shlex
from collections.abc import Awaitable, Callable, Sequence
from datetime import datetime
from typing import Any

import click

from olane import ErrorCode, Host, Lane, OlaneError
from olane.kit import LaneQuery, one_line, why_held
from olane.plugins.cli._person import agent_variable, check_is_a_person, user_name
from olane.plugins.cli.support import (
    Console,
    command,
    find_id,
    parse_json,
    reading_host,
    store_option,
)
from olane.records import Wait

_REF = click.argument("ref")
_CALL = click.argument("call", required=False)
_BY = click.option("--by", default=user_name, metavar="NAME", help="Who answers. Default: you.")
_BY_ITSELF = ("time", "model", "reply", "node", "turn")


def _call_text(wait: Wait, edited: str | None = None) -> str:
    place = f" at {wait.address}" if wait.address else ""
    return f"{wait.method}(){place} with {edited or wait.arguments}"


def describe_wait(wait: Wait) -> str:
    call = _call_text(wait)
    if wait.kind == "approval":
        note = f"\n  | {one_line(wait.question, 500)}" if wait.question else ""
        return f"Call {wait.call} needs approval: {call}{note}"
    if wait.kind == "outcome":
        return f"The outcome of call {wait.call} is unknown: {call}. {wait.question}"
    if wait.kind == "result":
        return f"Call {wait.call} waits for its client's result: {call}"
    if wait.kind == "turn":
        return f"It waits for its turn in its thread. {one_line(wait.question, 500)}"
    if wait.kind == "reply":
        return f"It waits for its model's reply. {one_line(wait.question, 500)}"
    if wait.kind == "node":
        return f"Call {wait.call} waits for {wait.address} to come back."
    if wait.kind in _BY_ITSELF:
        until = (
            f"{datetime.fromtimestamp((wait.until or 0) / 1000).astimezone():%Y-%m-%d %H:%M:%S %Z}"
        )
        if wait.kind == "model":
            return f"Its model is tried again at {until}: {one_line(wait.question, 500)}"
        return f"Call {wait.call} waits until {until}."
    # Quoted, so that a question cannot pass for one of our own lines.
    lines = wait.question.splitlines()
    return f"Call {wait.call} asks:" + "".join(f"\n  | {line}" for line in lines)


async def next_steps(host: Host, lane: Lane, store: Sequence[str], tools: Sequence[str]) -> str:
    """What a lane waits for or lacks, and the commands that go on."""
    if not lane.status.ended and (why := why_held(await host.store.signals(lane.id))):
        return await _steps_of_a_held_lane(host, lane, why, store)
    lines = [f"It cannot go on: {lane.blocked}"] if lane.blocked else []
    below = await _blocked_sub_lanes(host, lane.id, host.router.limits.lane_depth)
    lines += [line for line in below if line not in (lane.blocked or "")]
    if lines:
        lines.append("For this command, what it lacks belongs in the file that --tools loads.")
    waits = await lane.open_waits()
    for owner, wait in waits:
        lines.append(describe_wait(wait))
        if not agent_variable():
            lines += (f"    olane {shlex.join(way)}" for way in _ways(owner, wait, store))
    if agent_variable() and any(wait.kind not in _BY_ITSELF for _, wait in waits):
        lines.append(
            "Only a person can answer. Tell your user, who can do so in their own terminal."
        )
    resume = f"    olane resume {shlex.join([lane.id, *tools, *store])}"
    then = "Then go on with:" if lines else "It has its answer, and needs a host. Go on with:"
    if waits and all(wait.kind == "reply" for _, wait in waits):
        return "\n".join([*lines, "A running host collects it. Or look for it with:", resume])
    if any(wait.kind == "model" for _, wait in waits):
        return "\n".join(
            [*lines, "A running host does that. Or go on with:", f"{resume} [--model M]"]
        )
    return "\n".join([*lines, then, resume])


async def _steps_of_a_held_lane(host: Host, lane: Lane, why: str, store: Sequence[str]) -> str:
    lines = [describe_wait(wait) for _, wait in await lane.open_waits()]
    lines.append(f"It cannot go on: {why}")
    if agent_variable():
        return "\n".join([*lines, "Only a person can decide. Tell your user."])
    parent = await host.store.info(lane.info.parent) if lane.info.parent else None
    if parent and not parent.status.ended and why_held(await host.store.signals(parent.id)):
        lines.append("It is released with the lane that it is a part of:")
        ways = [["show", parent.id, *store]]
    else:
        ways = [["release", lane.id, *store], ["cancel", lane.id, *store]]
    return "\n".join([*lines, *(f"    olane {shlex.join(way)}" for way in ways)])


async def _blocked_sub_lanes(host: Host, lane_id: str, depth: int) -> list[str]:
    lines = []
    for child in await host.store.lanes(LaneQuery(parent=lane_id)) if depth else ():
        if child.blocked:
            lines.append(f"Its sub-lane {child.id} cannot go on: {child.blocked}")
        if not child.status.ended:
            lines += await _blocked_sub_lanes(host, child.id, depth - 1)
    return lines


def _ways(lane: Lane, wait: Wait, store: Sequence[str]) -> list[list[str]]:
    target = [lane.id, wait.call, *store]
    if wait.kind == "approval":
        return [["approve", *target], ["deny", *target]]
    if wait.kind == "answer":
        return [["answer", *target, "TEXT"]]
    if wait.kind == "result":
        return [["resolve", *target, "--result", "JSON"], ["resolve", *target, "--failed"]]
    if wait.kind == "outcome":
        ways = (["--result", "JSON"], ["--retry"], ["--failed"])
        return [["resolve", *target, *way] for way in ways]
    return []


async def ask_on_the_spot(console: Console, lane: Lane) -> bool:
    """Put the open waits to the person at the terminal. True if they answered one."""
    answered = False
    for owner, wait in await lane.open_waits():
        if wait.kind in ("approval", "answer", "outcome"):
            console.note(describe_wait(wait), fg="yellow")
            if not await _ask(console, owner, wait):
                break
            answered = True
    return answered


async def _ask(console: Console, lane: Lane, wait: Wait) -> object:
    by = user_name()
    if wait.kind == "answer":
        text = await console.ask("Your answer (nothing, to answer later):")
        return text and await lane.answer(text, wait.id, by=by)
    if wait.kind == "approval":
        match await console.choose("Approve?", "yes", "no", "later"):
            case "yes":
                return await lane.approve(wait.id, by=by)
            case "no":
                return await lane.deny(wait.id, by=by)
        return None
    match await console.choose(
        "Did it work, did it fail, or should it run again?", "worked", "failed", "retry", "later"
    ):
        case "worked":
            result = await console.ask("What did it return?") or "Done."
            return await lane.resolve(wait.id, result=result, by=by)
        case "failed":
            return await lane.resolve(wait.id, failed=True, by=by)
        case "retry":
            return await lane.resolve(wait.id, retry=True, by=by)
    return None


async def _signal(
    console: Console,
    store: str | None,
    ref: str,
    done: str,
    send: Callable[[Lane], Awaitable[Wait]],
    edited: str | None = None,
) -> None:
    check_is_a_person()
    async with reading_host(store) as host:
        lane = await host.lanes.load(await find_id(host, ref))
        wait = await send(lane)
        hold = why_held(await host.store.signals(lane.id))
    what = f": {_call_text(wait, edited)}" if wait.method else "."
    console.report(
        {"id": lane.id, "call": wait.call, "done": done.lower()}, f"{done} call {wait.call}{what}"
    )
    if not (console.as_json or lane.status.ended):
        what_next = (
            f"A running host with the node {lane.state.start.node} goes on by itself. "
            "Otherwise, use `olane resume`."
        )
        console.note(hold or what_next, dim=True)


@command("approve")
@_REF
@_CALL
@click.option("--arguments", metavar="JSON", help="Run it with these, in place of its own.")
@_BY
@store_option
async def approve_command(
    console: Console, ref: str, call: str | None, arguments: str | None, by: str, store: str | None
) -> None:
    """Let a waiting call run."""
    edited = None if arguments is None else parse_json("--arguments", arguments)
    if arguments is not None and not isinstance(edited, dict):
        raise OlaneError("--arguments must be a JSON object.", ErrorCode.INVALID_PARAMETERS)

    def approve(lane: Lane) -> Awaitable[Wait]:
        return lane.approve(call, by=by, arguments=edited)

    await _signal(console, store, ref, "Approved", approve, arguments)


@command("deny")
@_REF
@_CALL
@click.option("--reason", default="", help="What to tell the model.")
@_BY
@store_option
async def deny_command(
    console: Console, ref: str, call: str | None, reason: str, by: str, store: str | None
) -> None:
    """Refuse a waiting call. The lane goes on without it."""
    await _signal(console, store, ref, "Denied", lambda lane: lane.deny(call, reason=reason, by=by))


@command("answer")
@_REF
@click.argument("words", nargs=-1, required=True, metavar="[CALL] TEXT")
@_BY
@store_option
async def answer_command(
    console: Console, ref: str, words: tuple[str, ...], by: str, store: str | None
) -> None:
    """Answer a lane's question."""
    if len(words) > 2:
        raise OlaneError("Put the answer in quotes: olane answer REF [CALL] 'TEXT'")
    call = words[0] if len(words) == 2 else None
    await _signal(console, store, ref, "Answered", lambda lane: lane.answer(words[-1], call, by=by))


@command("resolve")
@_REF
@_CALL
@click.option("--result", metavar="JSON", help="It took effect, and returned this.")
@click.option("--retry", is_flag=True, help="Run it again.")
@click.option("--failed", is_flag=True, help="It did not take effect.")
@_BY
@store_option
async def resolve_command(
    console: Console,
    ref: str,
    call: str | None,
    result: str | None,
    retry: bool,
    failed: bool,
    by: str,
    store: str | None,
) -> None:
    """Say how a call with an unknown outcome went, or give a client tool's result."""
    given: dict[str, Any] = {"retry": retry, "failed": failed, "by": by}
    if result is not None:
        given["result"] = parse_json("--result", result)
    await _signal(console, store, ref, "Resolved", lambda lane: lane.resolve(call, **given))
