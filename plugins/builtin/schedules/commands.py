"""`olane schedules`."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import click

from olane import Host
from olane.kit import ANY_SCOPE, LaneOptions, from_json, one_line, to_json, workflow_intent
from olane.plugins.cli.support import (
    Console,
    command,
    parse_age,
    parse_json,
    reading_host,
    store_option,
    table,
)
from olane.plugins.cli.toolbox import host_with, served_address, tools_option
from olane.plugins.cli.workflows import (
    node_with_workflow,
    params_option,
    read_params,
    workflow_option,
)
from olane.plugins.schedules import Schedule, next_occurrence, schedules, unschedule
from olane.plugins.schedules._api import make_schedule


@click.group("schedules")
def group() -> None:
    """Intents and workflows that recur. A running host with the node starts them."""


@command("list", group)
@click.option("--scope", metavar="JSON", help="Only those of this scope.")
@store_option
async def list_command(console: Console, scope: str | None, store: str | None) -> None:
    """List the schedules."""
    async with reading_host(store) as host:
        found = await schedules(host, scope=_scope_or_any(scope))
    rows = [("NAME", "NODE", "WHEN", "NEXT", "SCOPE", "INTENT"), *map(_row, found)]
    console.report([_as_json(each) for each in found], table(rows) if found else "No schedules.")


def _row(each: Schedule) -> tuple[str, ...]:
    return (
        each.name,
        each.node,
        f"{each.cron} {each.timezone}" if each.cron else f"every {each.every}",
        _next_as_text(each),
        "" if each.scope is None else one_line(to_json(each.scope), 40),
        one_line(each.intent, 60),
    )


def _next_as_text(each: Schedule) -> str:
    coming = next_occurrence(each)
    return f"{coming:%Y-%m-%d %H:%M %Z}" if coming else "never"


def _as_json(each: Schedule) -> Any:
    return from_json(to_json(each._asdict() | {"next": next_occurrence(each)}))


def _scope_or_any(scope: str | None) -> Any:
    return ANY_SCOPE if scope is None else parse_json("--scope", scope)


@command("add", group)
@click.argument("name")
@click.argument("intent", required=False)
@click.option("--node", metavar="o://NAME", help="The lane node that takes it.")
@workflow_option
@params_option
@tools_option
@click.option("--every", metavar="AGE", help="Such as 5m, 12h or 1d. The first is due at once.")
@click.option("--cron", metavar="FIELDS", help="Instead of --every, such as '0 9 * * MON-FRI'.")
@click.option("--timezone", metavar="ZONE", help="For --cron, such as Europe/Berlin. Default: UTC.")
@click.option("--scope", default="null", metavar="JSON", help="The scope of its lanes.")
@store_option
async def add_command(
    console: Console,
    name: str,
    intent: str | None,
    node: str | None,
    workflow: str | None,
    params: str | None,
    files: Sequence[Path],
    every: str | None,
    cron: str | None,
    timezone: str | None,
    scope: str,
    store: str | None,
) -> None:
    """Make or replace a schedule."""
    values = read_params(intent, workflow, params)
    options: LaneOptions = {"scope": parse_json("--scope", scope)}
    async with _host_for(files, node, store) as host:
        if workflow is not None:
            node = str(node_with_workflow(host, workflow, node).address)
            intent = workflow_intent(workflow, values)
            options |= {"workflow": workflow, "params": values}
        if node is None:
            raise click.UsageError("An intent needs --node o://NAME.")
        assert intent is not None
        made = await make_schedule(
            host,
            name,
            intent,
            node,
            every=None if every is None else parse_age(every),
            cron=cron,
            timezone=timezone,
            first=None,
            options=options,
        )
    coming = f", next at {_next_as_text(made)}" if made.cron else ""
    console.report(
        _as_json(made), f"Scheduled {name}{coming}. It runs while a host serves {made.node}."
    )


@asynccontextmanager
async def _host_for(
    files: Sequence[Path], node: str | None, store: str | None
) -> AsyncIterator[Host]:
    """It has the nodes that `olane serve` would have. With none, any program can run it."""
    if files:
        address = node or served_address(files)
        async with host_with(files, address=address, public=True, store=store) as (host, _):
            yield host
    else:
        async with Host(store=store, adopt=False) as host:
            yield host


@command("remove", group)
@click.argument("name")
@click.option("--scope", metavar="JSON", help="Needed if several scopes have the name.")
@store_option
async def remove_command(console: Console, name: str, scope: str | None, store: str | None) -> None:
    """Start no more of a schedule's lanes."""
    async with reading_host(store) as host:
        await unschedule(host, name, scope=_scope_or_any(scope))
    console.report({"removed": name}, f"Removed {name}.")
