"""The commands that wire agents in, and the two servers."""

import asyncio
import os
import shlex
from collections.abc import Sequence
from contextlib import redirect_stdout
from importlib.util import find_spec

import click

from olane import ErrorCode, Host, OlaneError, kit
from olane.plugins.agents import _doctor, _processes
from olane.plugins.agents._agent_node import AgentNode
from olane.plugins.agents._broker import Broker
from olane.plugins.agents._database import CODEX
from olane.plugins.agents._settings import SettingsFile
from olane.plugins.agents._shapes import AgentCard
from olane.plugins.agents._wiring import KINDS, SERVER, Wiring
from olane.plugins.cli.support import FAILED, Console, command, until_stopped

_kinds_argument = click.argument("kinds", nargs=-1, type=click.Choice(KINDS))
_dry_run_option = click.option("--dry-run", is_flag=True, help="Say what would change.")


@command("install")
@_kinds_argument
@_dry_run_option
async def install_command(console: Console, kinds: Sequence[str], dry_run: bool) -> None:
    """Add the hooks and the MCP server to Claude Code and Codex, or to the one named."""
    wirings, additions = _read(kinds), {}
    for wiring in wirings:
        wiring.set_hooks(hooks := wiring.wanted_hooks())
        additions[wiring.hooks_file] = f"On {', '.join(hooks)}, run:\n  {wiring.hook_command}"
        if find_spec("mcp"):
            wiring.set_server(server := wiring.server_command)
            additions[wiring.servers_file] = f"The MCP server {SERVER}:\n  {shlex.join(server)}"
    changed = _apply(console, wirings, dry_run, additions)
    if not find_spec("mcp"):
        console.note(f"{_doctor.NEEDS_MCP}. Without it, agents reply through `olane agents`.")
    if changed and not dry_run:
        if any(wiring.kind == CODEX and wiring.hooks_file.changed for wiring in wirings):
            console.note("Codex asks you to trust the new hooks when it starts, or in /hooks.")
        console.note("Restart open sessions. `olane agents doctor` then checks delivery.")


@command("uninstall")
@_kinds_argument
@_dry_run_option
async def uninstall_command(console: Console, kinds: Sequence[str], dry_run: bool) -> None:
    """Take the hooks and the MCP server out again. The mail stays."""
    wirings = _read(kinds)
    for wiring in wirings:
        wiring.set_hooks({})
        wiring.set_server(None)
    _apply(console, wirings, dry_run, {})


def _read(kinds: Sequence[str]) -> list[Wiring]:
    return [Wiring.read(kind, kit.home()) for kind in dict.fromkeys(kinds or KINDS)]


def _apply(
    console: Console, wirings: list[Wiring], dry_run: bool, additions: dict[SettingsFile, str]
) -> bool:
    """No diff is shown, since these files hold keys."""
    files = [file for wiring in wirings for file in wiring.changed_files()]
    for file in files:
        file.new_text()  # a file that cannot be changed is found before any is
    lines = []
    for file in files:
        if not dry_run:
            file.save()
        lines.append(f"{'Would change' if dry_run else 'Changed'} {file.path}")
        lines += [f"  {additions[file]}"] if file in additions else []
    data = {"dryRun": dry_run, "files": [str(file.path) for file in files]}
    console.report(data, "\n".join(lines) or "Nothing to change.")
    return bool(files)


@command("doctor")
@_kinds_argument
async def doctor_command(console: Console, kinds: Sequence[str]) -> int:
    """Send a test message through the installed hooks, and say what is missing."""
    with Broker() as broker:
        checks = await asyncio.to_thread(_doctor.examine, broker, kinds)
    lines = (f"{'ok  ' if each.ok else 'FAIL'}  {each.name}: {each.detail}" for each in checks)
    console.report([each._asdict() for each in checks], "\n".join(lines))
    return 0 if all(each.ok for each in checks) else FAILED


@command("mcp")
@click.option("--home", metavar="FOLDER", help="Default: OLANE_HOME, which Codex does not pass on.")
@click.option("--as", "name", metavar="NAME", help="For a client other than Claude Code or Codex.")
async def mcp_command(console: Console, home: str | None, name: str | None) -> None:
    """Serve the mail tools over MCP, on standard input and output."""
    if not find_spec("mcp"):
        raise OlaneError(_doctor.NEEDS_MCP, ErrorCode.NOT_CONFIGURED)
    from olane.plugins.agents._mcp import make_server

    if home:
        os.environ["OLANE_HOME"] = home  # `delegate` finds the leader there too
    with Broker() as broker, redirect_stdout(console.out):
        await make_server(broker, name).run_stdio_async()


@command("daemon")
@click.argument("kind")
@click.argument("session_id", metavar="SESSION")
@click.option(
    "--pid", type=click.IntRange(1), help="The session's process; the daemon ends with it."
)
async def daemon_command(console: Console, kind: str, session_id: str, pid: int | None) -> None:
    """Serve one session's AgentNode to other processes, until SIGTERM."""
    if (started := _processes.start_time(pid := pid or os.getpid())) is None:
        raise OlaneError(f"No process has the id {pid}.", ErrorCode.NOT_FOUND)
    card = AgentCard.for_session(kind, session_id, pid=pid)
    async with Host(transport="ipc", store="memory:", adopt=False) as host:
        address = (await host.start(AgentNode(card))).address
        serving = asyncio.create_task(
            until_stopped(lambda: console.report({"address": address}, f"Serving {address}"))
        )
        while not serving.done() and _processes.runs(pid, started):
            await asyncio.wait([serving], timeout=1)
        serving.cancel()


COMMANDS = [install_command, uninstall_command, doctor_command, mcp_command, daemon_command]
