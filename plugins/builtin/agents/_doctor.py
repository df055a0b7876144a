"""Proving that mail gets through, and saying what is missing where it does not."""

import asyncio
import json
import os
import re
import secrets
import subprocess
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from typing import NamedTuple

from olane import OlaneError
from olane.kit import one_line, redacted_message
from olane.plugins.agents import _database, _presence
from olane.plugins.agents._broker import Broker
from olane.plugins.agents._wiring import KINDS, SERVER, Wiring, is_present

NEEDS_MCP = 'The MCP server needs the extra of that name: pip install ".[mcp]"'
_INSTALL = "Run `olane agents install`."
_PATIENCE_SECONDS = 30


class Check(NamedTuple):
    name: str
    ok: bool
    detail: str


def examine(broker: Broker, kinds: Sequence[str]) -> list[Check]:
    """With no `kinds`, those of the agents on this machine that we are wired into."""
    checks = [_file_check(broker)]
    if not kinds:
        # `install` wires both agents in, whether or not the user has both.
        present = [kind for kind in KINDS if is_present(kind)] or KINDS
        kinds = [kind for kind in present if _is_wired(broker, kind)] or present
        for kind in (kind for kind in KINDS if kind not in kinds):
            why = "is not wired in" if kind in present else "was not found on this machine"
            advice = f"`olane agents doctor {kind}` checks it anyway."
            checks.append(Check(kind, True, f"Skipped, since it {why}. {advice}"))
    for kind in kinds:
        try:
            wiring = Wiring.read(kind, broker.home)
            checks += [
                check._replace(name=f"{kind} {check.name}")
                for check in _wiring_checks(broker, wiring)
            ]
        except OlaneError as error:
            checks.append(Check(kind, False, redacted_message(error)))
    return checks


def _is_wired(broker: Broker, kind: str) -> bool:
    try:
        wiring = Wiring.read(kind, broker.home)
        wiring.set_hooks({})
        wiring.set_server(None)
    except OlaneError:
        return True  # the checks will say what is wrong
    return bool(wiring.changed_files())


def _file_check(broker: Broker) -> Check:
    advice = "Hooks stay silent until it is repaired, or moved away to start afresh."
    try:
        with broker._reading() as db:
            (verdict,) = db.execute("PRAGMA quick_check(1)").fetchone()
    except OlaneError as error:
        return Check("mail file", False, f"{redacted_message(error)} {advice}")
    path = broker.home / _database.NAME
    if verdict != "ok":
        return Check("mail file", False, f"{path} is damaged: {one_line(verdict)}. {advice}")
    return Check("mail file", True, str(path))


def _wiring_checks(broker: Broker, wiring: Wiring) -> Iterator[Check]:
    yield (hooks := _hooks(wiring))
    if hooks.ok:
        if wiring.kind == _database.CODEX:
            yield _trust(wiring)
        yield _delivery(broker, wiring)
    yield _server(wiring)


def _hooks(wiring: Wiring) -> Check:
    file, config = wiring.hooks_file, wiring.servers_file
    wiring.set_hooks(wiring.wanted_hooks())
    if file.changed:
        cause = f"{file.path} lacks our hooks, or has those of another install or OLANE_HOME."
        return Check("hooks", False, f"{cause} {_INSTALL}")
    if file.data.get("disableAllHooks"):
        return Check("hooks", False, f"{file.path} sets disableAllHooks. Remove that.")
    if wiring.kind == _database.CODEX and config.section("features").get("hooks") is False:
        return Check("hooks", False, f"{config.path} sets features.hooks to false. Remove that.")
    return Check("hooks", True, str(file.path))


def _trust(wiring: Wiring) -> Check:
    """Codex skips a hook in silence until its user has trusted it."""
    states, untrusted = wiring.servers_file.section("hooks").get("state", {}), []
    for event, group in wiring.wanted_hooks().items():
        place = wiring.hooks_file.data["hooks"][event].index(group)
        key = f"{re.sub(r'(?<=.)(?=[A-Z])', '_', event).lower()}:{place}:0"
        paths = wiring.hooks_file.path, wiring.hooks_file.path.resolve()
        state = states.get(f"{paths[0]}:{key}") or states.get(f"{paths[1]}:{key}") or {}
        if "trusted_hash" not in state or state.get("enabled") is False:
            untrusted.append(event)
    if untrusted:
        advice = "Start Codex, and trust the olane-hook entries in /hooks."
        return Check(
            "trust", False, f"Not trusted or not enabled: {', '.join(untrusted)}. {advice}"
        )
    return Check("trust", True, "Codex has a trust entry for each hook.")


def _delivery(broker: Broker, wiring: Wiring) -> Check:
    """Run the installed command as the agent would, for a session that is then forgotten."""
    session_id, token = f"doctor-{secrets.token_hex(4)}", secrets.token_hex(8)
    address = _presence.address_of(wiring.kind, session_id)

    def fire(event: str) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            wiring.hook_command,
            shell=True,
            input=json.dumps({"session_id": session_id, "hook_event_name": event}),
            capture_output=True,
            text=True,
            timeout=_PATIENCE_SECONDS,
            env={"PATH": os.defpath, "OLANE_HOOK_DEBUG": "1", "USER": _presence.user_name()},
        )

    try:
        if not (done := fire("PostToolUse")).stderr:
            sent = broker.send(address, address, token).mail
            done = fire("PostToolUse")
            if token in done.stdout and broker.message(sent.id).state == "shown":
                return Check("delivery", True, "A test message came out of the installed hook.")
        cause = done.stderr.strip().rpartition("\n")[2] or "it printed no mail"
    except subprocess.TimeoutExpired:
        cause = f"it did not finish within {_PATIENCE_SECONDS} s"
    finally:
        with broker._writing() as db:
            db.execute("DELETE FROM messages WHERE sender = ?", (address,))
            _presence.forget(db, address)
    return Check("delivery", False, f"{wiring.hook_command} failed: {cause}")


def _server(wiring: Wiring) -> Check:
    if not find_spec("mcp"):
        return Check("MCP server", False, f"{NEEDS_MCP}. Then run `olane agents install` again.")
    file = wiring.servers_file
    wiring.set_server(wiring.server_command)
    if file.changed:
        return Check("MCP server", False, f"{file.path} lacks this install's {SERVER}. {_INSTALL}")
    if file.data[wiring.servers_key][SERVER].get("enabled") is False:
        return Check("MCP server", False, f"{file.path} has {SERVER} switched off.")
    try:
        tools = asyncio.run(_list_tools(wiring.server_command))
    except Exception as error:
        return Check("MCP server", False, f"It did not start: {redacted_message(error)}")
    return Check("MCP server", True, f"It starts, and offers {', '.join(tools)}.")


async def _list_tools(command: list[str]) -> list[str]:
    from mcp import Client, StdioServerParameters

    server = StdioServerParameters(command=command[0], args=command[1:])
    async with asyncio.timeout(_PATIENCE_SECONDS), Client(server) as client:
        return [tool.name for tool in (await client.list_tools()).tools]
