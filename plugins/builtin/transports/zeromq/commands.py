"""`olane leader` and `olane keys`."""

import click

from olane.plugins.cli.support import Console, command, transport_option, until_stopped


@command("leader")
@transport_option
async def leader_command(console: Console, transport: str) -> None:
    """Keep the directory by which processes find each other's nodes."""
    from olane.plugins.transports.zeromq.leader import Leader

    async with Leader(transport) as leader:
        await until_stopped(
            lambda: console.report(
                {"endpoint": leader.endpoint}, f"The leader is at {leader.endpoint}"
            )
        )


@command("keys")
@click.argument("name")
async def keys_command(console: Console, name: str) -> None:
    """Make this machine's key pair, for the TCP transport."""
    from olane.plugins.transports.zeromq import keys

    path = keys.create(name)
    console.report(
        {"public": str(path)},
        f"Copy {path} into the keys folder of each machine that should let this one in.",
    )
