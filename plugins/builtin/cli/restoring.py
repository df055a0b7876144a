"""Holding the lanes of a restored store, and releasing them."""

import click

from olane.plugins import restore
from olane.plugins.cli._person import check_is_a_person, user_name
from olane.plugins.cli.support import Console, command, count, find_id, reading_host, store_option

_BY = click.option("--by", default=user_name, metavar="NAME", help="Who does it. Default: you.")


@command("hold")
@click.option("--store", required=True, metavar="URL", help="The restored store.")
@_BY
async def hold_command(console: Console, store: str, by: str) -> None:
    """Hold the unfinished lanes of a restored backup, before any host opens it."""
    async with reading_host(store) as host:
        held = await restore.hold(host, by=by)
    console.report({"held": held}, f"Held {count(len(held), 'lane')}.")
    if not console.as_json:
        console.note(
            "`olane lanes --held` lists them. The store knows nothing of the lanes that "
            "started after the backup: a request that is sent again starts a new one."
        )


@command("release")
@click.argument("ref", required=False)
@click.option("--all", "everything", is_flag=True, help="Release every held lane.")
@_BY
@store_option
async def release_command(
    console: Console, ref: str | None, everything: bool, by: str, store: str | None
) -> None:
    """Let a held lane and its sub-lanes go on from where the backup has them."""
    if everything == (ref is not None):
        raise click.UsageError("Give either REF or --all.")
    check_is_a_person()
    async with reading_host(store) as host:
        if ref is None:
            released = await restore.release_all(host, by=by)
        else:
            released = await restore.release(host, await find_id(host, ref), by=by)
    text = f"Released {count(len(released), 'lane')}." if released else "Nothing was held."
    console.report({"released": released}, text)
