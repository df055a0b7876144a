"""The built-in sub-commands."""

from collections.abc import Mapping

from olane import hookimpl

_MODULES = {
    "running": ("run", "resume", "fork", "cancel"),
    "inspecting": ("lanes", "show", "replay", "plugins"),
    "threads": ("messages",),
    "answering": ("approve", "deny", "answer", "resolve"),
    "restoring": ("hold", "release"),
    "nodes": ("serve", "nodes", "use"),
    "records": ("verify", "export", "import", "rerun", "delete", "prune", "erase"),
}


@hookimpl
def olane_commands() -> Mapping[str, str]:
    return {
        name: f"{__package__}.{module}:{name}_command"
        for module, names in _MODULES.items()
        for name in names
    }
