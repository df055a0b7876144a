"""Serving, listing and calling nodes across processes."""

import asyncio
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from olane import Host, OlaneError
from olane.kit import PROTOCOL, one_line
from olane.plugins.cli.support import (
    Console,
    as_text,
    command,
    model_option,
    parse_json,
    store_option,
    table,
    transport_option,
    until_stopped,
)
from olane.plugins.cli.toolbox import host_with, served_address
from olane.plugins.mcp import claim_stdio

_FLAGS = {"readOnly": "read-only", "idempotent": "idempotent", "requiresApproval": "needs approval"}


@command("serve")
@click.argument(
    "files", nargs=-1, required=True, type=click.Path(path_type=Path), metavar="FILE.py..."
)
@click.option(
    "--address",
    metavar="o://NAME",
    help="For the files' loose tools. Default: the first file's name.",
)
@model_option("For the lanes that the nodes run.")
@click.option("--mcp", is_flag=True, help="Serve an MCP client, on standard input and output.")
@store_option
@transport_option
async def serve_command(
    console: Console, files: Sequence[Path], address: str | None, mcp: bool, **options: Any
) -> None:
    """Offer a file's nodes and tools to other processes, and resume their lanes."""
    address = address or served_address(files)
    options |= {"address": address, "adopt": True, "public": True}
    if mcp:
        return await _serve_mcp(files, options)
    async with host_with(files, **options) as (host, _):
        served = [name for name, node in host.nodes.items() if not node.system_node]
        await until_stopped(
            lambda: console.report({"serving": served}, f"Serving {', '.join(served)}")
        )
    return None


async def _serve_mcp(files: Sequence[Path], options: dict[str, Any]) -> None:
    if click.get_current_context().get_parameter_source("transport") is ParameterSource.DEFAULT:
        options["transport"] = None  # each client starts its own copy, and no leader need run
    # Claimed first, since a file may print as it loads.
    async with claim_stdio() as stdio, host_with(files, **options) as (host, _):
        serving = asyncio.create_task(stdio.serve(host))
        tasks = serving, asyncio.create_task(until_stopped(lambda: None))
        done, _pending = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        if serving in done:
            serving.result()


@command("use")
@click.argument("address")
@click.argument("method", required=False)
@click.argument("params", required=False, metavar="[PARAMS_JSON]")
@click.option("--timeout", type=click.FloatRange(0, 2**31, min_open=True), metavar="SECONDS")
@store_option
@transport_option
async def use_command(
    console: Console,
    address: str,
    method: str | None,
    params: str | None,
    timeout: float | None,
    **options: Any,
) -> None:
    """Call a node's tool, and print its result. With no method, the node says what it is."""
    if params is None and method and method.lstrip().startswith("{"):
        method, params = None, method  # the address has the method as its sub-path
    values = None if params is None else parse_json("PARAMS_JSON", params)
    async with Host(adopt=False, **options) as host:
        data = await host.use(address, method, values, timeout=timeout)
    console.report(data, as_text(data))


@command("nodes")
@transport_option
async def nodes_command(console: Console, transport: str) -> None:
    """List the nodes that other processes serve, and their tools."""
    async with Host(store="memory:", transport=transport, adopt=False) as host:
        addresses = [address for address in await host.addresses() if address not in host.nodes]
        nodes = await asyncio.gather(*(_describe(host, address) for address in addresses))
    console.report(
        nodes,
        "\n\n".join(map(_node_as_text, nodes))
        or "No nodes. Serve some with `olane serve FILE.py`.",
    )


async def _describe(host: Host, address: str) -> dict[str, Any]:
    try:
        return {"address": address, **await host.use(address, "handshake", timeout=5)}
    except OlaneError as error:
        return {"address": address, "error": error.message, "methods": {}}


def _node_as_text(node: dict[str, Any]) -> str:
    rows = [
        (
            "  " + one_line(f"{name}({', '.join(method['parameters'].get('properties', ()))})", 70),
            ", ".join(word for flag, word in _FLAGS.items() if method[flag]),
            one_line(method["description"], 70),
        )
        for name, method in node["methods"].items()
        if not (name in PROTOCOL or method["hidden"])
    ]
    takes_intents = "  (takes intents)" * ("intent" in node["methods"])
    heading = (
        f"{node['address']}  {one_line(node.get('error') or node['description'], 100)}".rstrip()
    )
    return f"{heading}{takes_intents}\n{table(rows)}".rstrip()
