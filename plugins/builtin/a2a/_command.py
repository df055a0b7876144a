"""The command."""

import os
import secrets
from collections.abc import Sequence
from pathlib import Path

import click

from olane import Host, OlaneError
from olane.plugins import a2a
from olane.plugins.cli.support import (
    Console,
    command,
    model_option,
    reading_host,
    store_option,
    until_stopped,
)
from olane.plugins.cli.toolbox import AGENT, host_with, tools_option


@command("a2a")
@tools_option
@click.option("--address", default=AGENT, metavar="o://NAME", help="Which of the files' nodes.")
@click.option("--session", metavar="NAME", help="Serve this session of the broker instead.")
@click.option("--port", type=click.IntRange(0, 65535), default=0, help="Default: a free one.")
@click.option("--interface", default="127.0.0.1", show_default=True, metavar="IP")
@click.option("--url", metavar="URL", help="Where clients reach it, if not on loopback.")
@model_option("For the lanes that the node runs.")
@store_option
async def a2a_command(
    console: Console,
    files: Sequence[Path],
    address: str,
    session: str | None,
    port: int,
    interface: str,
    url: str | None,
    model: str | list[str] | None,
    store: str | None,
) -> None:
    """Serve some tools or a session as an A2A agent. Its token is OLANE_A2A_TOKEN, or a new one."""
    if bool(files) == bool(session):
        raise OlaneError("Give either --tools FILE.py or --session NAME.")
    serve, given = a2a.serve, os.environ.get("OLANE_A2A_TOKEN", "").strip()
    token = given or secrets.token_urlsafe(24)

    async def run(host: Host, agent: str) -> None:
        tokens = {"client": token}
        async with serve(host, agent, tokens=tokens, port=port, interface=interface, url=url) as at:
            told = f"Serving {agent} at {at}" + ("" if given else f"\nBearer token: {token}")
            data = {"agent": agent, "url": at, "token": None if given else token}
            await until_stopped(lambda: console.report(data, told))

    if session:
        async with reading_host("memory:") as host:
            await run(host, session)
    else:
        opening = host_with(files, address=address, adopt=True, model=model, store=store)
        async with opening as (host, node):
            await run(host, node.address)
