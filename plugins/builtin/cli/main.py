"""The `olane` command, whose sub-commands all come from plugins."""

import logging
import pkgutil
import sys
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import click

from olane import Host, OlaneError
from olane.kit import describe, did_you_mean, printable


class _Commands(click.Group):
    @cached_property
    def _found(self) -> Mapping[str, Any]:
        try:
            return Host().commands()
        except OlaneError as error:
            raise click.ClickException(printable(error.message)) from error

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self._found)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self._found:
            ctx.fail(f"No such command {cmd_name!r}.{did_you_mean(cmd_name, self._found)}")
        found = self._found[cmd_name]
        try:
            return pkgutil.resolve_name(found) if isinstance(found, str) else found  # type: ignore[no-any-return]
        except Exception as error:
            return _broken(cmd_name, f"The command {found} failed to load: {describe(error)}")


def _broken(name: str, cause: str) -> click.Command:
    def fail(**_: object) -> None:
        raise click.ClickException(cause)

    settings = {"ignore_unknown_options": True, "allow_extra_args": True}
    return click.Command(name, settings, fail, help=cause)


class _Printable(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="olane")
def command() -> None:
    """Run intents as lanes, and look at what they did."""


def main() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Printable("olane: %(message)s"))
    logging.getLogger("olane").addHandler(handler)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    command(prog_name="olane")
