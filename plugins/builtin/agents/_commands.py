"""`olane agents`."""

import click

from olane.plugins.agents import _mail_commands, _setup_commands


@click.group(commands=[*_mail_commands.COMMANDS, *_setup_commands.COMMANDS])
def agents() -> None:
    """Mail between Claude Code, Codex and other agent sessions."""
