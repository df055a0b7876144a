"""MCP, both ways: servers as nodes, and nodes as a server. It needs the extra `mcp`."""

import os
from collections.abc import Mapping
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from olane import ErrorCode, Host, Limits, Node, OlaneError

if TYPE_CHECKING:
    from contextlib import AbstractAsyncContextManager

    from mcp.server import Server

    from olane.plugins.mcp._stdio import Stdio

__all__ = ["claim_stdio", "mcp_nodes", "mcp_server"]


def mcp_nodes(
    config: str | os.PathLike[str] | Mapping[str, Any], *, limits: Limits | None = None
) -> list[Node]:
    """A node for each server in an `mcpServers` file, or in a mapping of the same form.

    A server runs from `host.start(node)` until its node stops.
    """
    _check_extra()
    from olane.plugins.mcp._config import read_config
    from olane.plugins.mcp._node import McpNode

    return [McpNode(server, limits or Limits()) for server in read_config(config)]


def mcp_server(host: Host) -> "Server[Any]":
    """The SDK's server over an open host's own nodes, to run on any of the SDK's transports."""
    _check_extra()
    from olane.plugins.mcp._serving import make_server

    return make_server(host)


def claim_stdio() -> "AbstractAsyncContextManager[Stdio]":
    """Keep standard input and output for an MCP client: `await stdio.serve(host)` answers it."""
    _check_extra()
    from olane.plugins.mcp._stdio import claim

    return claim()


def _check_extra() -> None:
    if not find_spec("mcp"):
        message = 'MCP needs the extra of that name: pip install ".[mcp]"'
        raise OlaneError(message, ErrorCode.NOT_CONFIGURED)
