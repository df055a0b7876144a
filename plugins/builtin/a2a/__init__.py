"""The A2A bridge: serve a lane node or a session as an A2A agent, or mount a remote one."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from olane import hookimpl

if TYPE_CHECKING:
    from olane.plugins.a2a._remote import RemoteAgent as RemoteAgent
    from olane.plugins.a2a._server import serve as serve

_MODULES = {"RemoteAgent": "_remote", "serve": "_server"}


def __getattr__(name: str) -> object:
    """The SDK is slow to import, and every host imports this package."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from importlib import import_module

    from olane.plugins.viewer.serving import require

    require("a2a", "a2a", "sse_starlette", "uvicorn")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


@hookimpl
def olane_commands() -> Mapping[str, str]:
    return {"a2a": f"{__name__}._command:a2a_command"}
