"""Reading a thread."""

import textwrap
from collections.abc import Mapping
from typing import Any

import click

from olane import ErrorCode, Host, OlaneError
from olane.kit import one_line, to_json
from olane.plugins.cli._facts import file_line
from olane.plugins.cli.support import (
    Console,
    as_text,
    command,
    parse_json,
    reading_host,
    store_option,
)


@command("messages")
@click.argument("thread")
@click.option("--scope", default="null", metavar="JSON", help="The thread's scope, if it has one.")
@click.option("--turns", type=click.IntRange(1), metavar="N", help="Only the last few turns.")
@store_option
async def messages_command(
    console: Console, thread: str, scope: str, turns: int | None, store: str | None
) -> None:
    """Print a thread's conversation, oldest first."""
    wanted = parse_json("--scope", scope)
    async with reading_host(store) as host:
        await check_thread_exists(host, thread, wanted)
        messages = await host.lanes.messages(thread, scope=wanted, turns=turns)
    console.report(messages, lambda: "\n\n".join(map(_message_text, messages)) or "No messages.")


async def check_thread_exists(host: Host, thread: str, scope: Any) -> None:
    if await host.lanes.latest(thread, scope=scope) is None:
        elsewhere = await host.lanes.list(thread=thread, limit=1)
        way = f" The scope {one_line(elsewhere[0].scope)} has one." if elsewhere else ""
        message = f"No thread {thread!r} in the scope {one_line(to_json(scope))}.{way}"
        raise OlaneError(message, ErrorCode.NOT_FOUND)


def _message_text(message: Mapping[str, Any]) -> str:
    parts = [message["content"]] if message["content"] else []
    parts += (f"File: {file_line(file)}" for file in message.get("files", ()))
    parts += map(_call_line, message.get("calls", ()))
    if "output" in message:
        parts.append(as_text(message["output"]))
    speaker = "user" if message["role"] == "user" else message.get("node", "assistant")
    # Indented, so that a message cannot pass for another speaker's.
    return f"{speaker}:\n" + textwrap.indent("\n".join(parts), "  ")


def _call_line(call: Mapping[str, Any]) -> str:
    if "error" in call:
        outcome = f"error: {call['error']}"
    elif "result" in call:
        outcome = as_text(call["result"])
    else:
        outcome = "no result yet"
    asked = f"{call['name']} {to_json(call.get('arguments', {}))}"
    return f"> {one_line(asked)} -> {one_line(outcome)}"
