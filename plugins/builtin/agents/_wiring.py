"""What Claude Code and Codex need in their settings, and putting it there or taking it out."""

import os
import shlex
import shutil
import sys
from pathlib import Path
from typing import Any

from attrs import frozen

from olane import ErrorCode, OlaneError
from olane.plugins.agents import _scripts
from olane.plugins.agents._database import CLAUDE_CODE, CODEX
from olane.plugins.agents._settings import SettingsFile

SERVER = "olane_agents"
KINDS = CLAUDE_CODE, CODEX
_SHARED_EVENTS = "SessionStart", "UserPromptSubmit", "Stop", "SessionEnd"
_WEEK_SECONDS = 7 * 24 * 3600


@frozen
class Wiring:
    """One coding agent's settings for this user."""

    kind: str
    home: Path
    hooks_file: SettingsFile
    servers_file: SettingsFile
    servers_key: str

    @classmethod
    def read(cls, kind: str, home: Path) -> "Wiring":
        folder = settings_folder(kind)
        if kind == CODEX:
            config = SettingsFile(folder / "config.toml", ("mcp_servers", SERVER))
            return cls(kind, home, SettingsFile(folder / "hooks.json"), config, "mcp_servers")
        state = Path(os.environ.get("CLAUDE_CONFIG_DIR") or "~", ".claude.json").expanduser()
        settings = SettingsFile(folder / "settings.json")
        return cls(kind, home, settings, SettingsFile(state), "mcpServers")

    @property
    def hook_command(self) -> str:
        return shlex.join([_script("olane-hook"), self.kind, "--home", str(self.home)])

    @property
    def server_command(self) -> list[str]:
        return [_script("olane"), "agents", "mcp", "--home", str(self.home)]

    def wanted_hooks(self) -> dict[str, dict[str, Any]]:
        """Our one group of hooks for each event."""
        hook = {"type": "command", "command": self.hook_command, "timeout": 10}
        groups: dict[str, dict[str, Any]] = {event: {"hooks": [hook]} for event in _SHARED_EVENTS}
        if self.kind == CODEX:
            brief = {"hooks": [hook | {"timeout": 3}]}  # the most that Codex allows for these
            return groups | {"PostToolUse": groups["Stop"], "SessionEnd": brief, "Interrupt": brief}
        waiter = hook | {"command": f"{self.hook_command} --wait", "timeout": _WEEK_SECONDS}
        with_waiter = {"hooks": [hook, waiter | {"asyncRewake": True}]}
        return groups | {
            "SessionStart": with_waiter,
            "UserPromptSubmit": with_waiter,
            "Stop": with_waiter,
            "PostToolBatch": {"hooks": [hook]},
            "StopFailure": {"hooks": [hook]},
        }

    def set_hooks(self, wanted: dict[str, dict[str, Any]]) -> None:
        events = self.hooks_file.section("hooks")
        for event in dict.fromkeys([*events, *wanted]):
            if not isinstance(groups := events.get(event, []), list):
                if event in wanted:
                    raise self.hooks_file.refusal(f"hooks.{event} is not a list")
                continue
            ours = [group for group in groups if _our_hooks(group)]
            # Codex trusts a hook by its place in the list, so one that is right stays where it is.
            if ours == ([wanted[event]] if event in wanted else []):
                continue
            events[event] = [kept for group in groups for kept in _without_ours(group)]
            events[event] += [wanted[event]] if event in wanted else []
            if not events[event]:
                del events[event]
        self.hooks_file.put("hooks", events)

    def set_server(self, command: list[str] | None) -> None:
        servers = self.servers_file.section(self.servers_key)
        if command:
            earlier = servers.get(SERVER)
            entry = {"type": "stdio"} if self.kind == CLAUDE_CODE else {}
            entry |= earlier if isinstance(earlier, dict) else {}
            servers[SERVER] = entry | {"command": command[0], "args": command[1:]}
        else:
            servers.pop(SERVER, None)
        self.servers_file.put(self.servers_key, servers)

    def changed_files(self) -> list[SettingsFile]:
        return [file for file in (self.hooks_file, self.servers_file) if file.changed]


def settings_folder(kind: str) -> Path:
    if kind == CODEX:
        return Path(os.environ.get("CODEX_HOME") or "~/.codex").expanduser()
    return Path(os.environ.get("CLAUDE_CONFIG_DIR") or "~/.claude").expanduser()


def is_present(kind: str) -> bool:
    """Whether the agent is on PATH, or has left files that `install` does not write."""
    ours = "settings.json", ".claude.json", "hooks.json", "config.toml"
    has_run = any(path.name not in ours for path in settings_folder(kind).glob("*"))
    return has_run or bool(shutil.which(kind.removesuffix("-code")))


def _script(name: str) -> str:
    if found := _scripts.find(name):
        return found
    message = f"The script {name} is not beside {sys.executable} or on PATH. Install Olane again."
    raise OlaneError(message, ErrorCode.NOT_CONFIGURED)


def _our_hooks(group: Any) -> list[Any]:
    hooks = group.get("hooks") if isinstance(group, dict) else None
    return [hook for hook in hooks if _is_ours(hook)] if isinstance(hooks, list) else []


def _is_ours(hook: Any) -> bool:
    try:
        return Path(shlex.split(hook["command"])[0]).name == "olane-hook"
    except (AttributeError, LookupError, TypeError, ValueError):
        return False


def _without_ours(group: Any) -> list[Any]:
    if not (ours := _our_hooks(group)):
        return [group]
    theirs = [hook for hook in group["hooks"] if hook not in ours]
    return [group | {"hooks": theirs}] if theirs else []
