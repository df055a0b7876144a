"""The `olane` command, whose sub-commands all come from plugins.

Olane itself is imported late, so that `--help` and `--version` need not wait for it.
"""

import logging
import pkgutil
import sys
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import click

from olane.plugins.cli._help_cache import cached_help


class _Commands(click.Group):
    _all_loaded = True

    @cached_property
    def _found(self) -> Mapping[str, Any]:
        from olane import Host, OlaneError
        from olane.kit import printable

        try:
            host = Host()
            commands = host.commands()
        except OlaneError as error:
            raise click.ClickException(printable(error.message)) from error
        self._all_loaded = not any(plugin.error for plugin in host.plugins)
        return commands

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self._found)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command:
        from olane.kit import did_you_mean, redacted_message

        if cmd_name not in self._found:
            ctx.fail(f"No such command {cmd_name!r}.{did_you_mean(cmd_name, self._found)}")
        try:
            return load_command(self._found[cmd_name])
        except Exception as error:
            self._all_loaded = False
            return _broken(
                cmd_name, f"The command {cmd_name} failed to load: {redacted_message(error)}"
            )

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        def summarize() -> tuple[list[tuple[str, str]], bool]:
            found = [(name, self.get_command(ctx, name)) for name in self._found]
            rows = [(name, each.get_short_help_str(200)) for name, each in found if not each.hidden]
            return rows, self._all_loaded

        with formatter.section("Commands"):
            formatter.write_dl(cached_help(summarize))


def load_command(given: Any) -> click.Command:
    """From a value of `Host.commands()`: a command, the name of one, or the error of a clash."""
    if isinstance(given, Exception):
        raise given
    loaded: click.Command = pkgutil.resolve_name(given) if isinstance(given, str) else given
    return loaded


def _broken(name: str, cause: str) -> click.Command:
    def fail(**_: object) -> None:
        raise click.ClickException(cause)

    settings = {"ignore_unknown_options": True, "allow_extra_args": True}
    return click.Command(name, settings, fail, help=cause)


class _Printable(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        from olane.kit import printable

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
