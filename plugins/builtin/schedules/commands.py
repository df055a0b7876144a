"""`olane schedules`."""

from datetime import UTC, datetime

import click

from olane import Host
from olane.kit import from_json, one_line, to_json
from olane.plugins.cli.support import (
    Console,
    command,
    parse_age,
    parse_json,
    reading_host,
    store_option,
    table,
)
from olane.plugins.schedules import Schedule, schedule, schedules, unschedule


@click.group("schedules")
def group() -> None:
    """Intents that recur. A running host with the node starts them."""


@command("list", group)
@store_option
async def list_command(console: Console, store: str | None) -> None:
    """List the schedules."""
    async with reading_host(store) as host:
        found = await schedules(host)
    rows = [("NAME", "NODE", "EVERY", "NEXT", "SCOPE", "INTENT"), *map(_row, found)]
    console.report(from_json(to_json(found)), table(rows) if found else "No schedules.")


def _row(each: Schedule) -> tuple[str, ...]:
    latest = each.latest(datetime.now(UTC))
    coming = (latest + each.every if latest else each.first).astimezone()
    return (
        each.name,
        each.node,
        str(each.every),
        f"{coming:%Y-%m-%d %H:%M}",
        one_line(to_json(each.options["scope"]), 40) if "scope" in each.options else "",
        one_line(each.intent, 60),
    )


@command("add", group)
@click.argument("name")
@click.argument("intent")
@click.option("--node", required=True, metavar="o://NAME", help="The lane node that takes it.")
@click.option("--every", required=True, metavar="AGE", help="Such as 5m, 12h or 1d.")
@click.option("--scope", default="null", metavar="JSON", help="The scope of its lanes.")
@store_option
async def add_command(
    console: Console, name: str, intent: str, node: str, every: str, scope: str, store: str | None
) -> None:
    """Make or replace a schedule. Its first occurrence is due at once."""
    async with Host(store=store, adopt=False) as host:
        made = await schedule(
            host, name, intent, node, every=parse_age(every), scope=parse_json("--scope", scope)
        )
    console.report(
        from_json(to_json(made)), f"Scheduled {name}. It runs while a host serves {made.node}."
    )


@command("remove", group)
@click.argument("name")
@store_option
async def remove_command(console: Console, name: str, store: str | None) -> None:
    """Start no more of a schedule's lanes."""
    async with reading_host(store) as host:
        await unschedule(host, name)
    console.report({"removed": name}, f"Removed {name}.")
