"""The built-in sub-commands of `olane`. `olane.plugins.cli.support` helps to write more."""

from collections.abc import Mapping

from olane import hookimpl

_MODULES = {
    "running": ("run", "resume", "cancel"),
    "inspecting": ("lanes", "show", "replay", "plugins"),
    "answering": ("approve", "deny", "answer", "resolve"),
    "nodes": ("serve", "nodes", "use"),
    "records": ("verify", "export", "import", "rerun", "delete", "prune"),
}


@hookimpl
def olane_commands() -> Mapping[str, str]:
    return {
        name: f"{__name__}.{module}:{name}_command"
        for module, names in _MODULES.items()
        for name in names
    }
