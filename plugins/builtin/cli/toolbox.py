"""`--tools FILE.py` and `--mcp FILE.json`: a host with what some files define."""

import asyncio
import importlib.util
import sys
import traceback
from collections.abc import AsyncIterator, Collection, Iterable, Sequence
from contextlib import asynccontextmanager
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

import click

from olane import (
    Address,
    Capability,
    ErrorCode,
    Host,
    LaneNode,
    Middleware,
    Node,
    Observer,
    OlaneError,
    Policy,
)
from olane.kit import Tool, logger, redacted_message
from olane.plugins.mcp import mcp_nodes

AGENT = "o://agent"

tools_option = click.option(
    "--tools",
    "files",
    multiple=True,
    type=click.Path(path_type=Path),
    metavar="FILE.py",
    help="Load every tool, workflow and node in this file. May be repeated.",
)
mcp_option = click.option(
    "--mcp",
    multiple=True,
    type=click.Path(path_type=Path),
    metavar="FILE.json",
    help="Start each server of this mcpServers file as a node. May be repeated.",
)


class LooseTools(LaneNode):
    """The node that the command makes for the files' functions."""


def served_address(files: Sequence[Path]) -> str:
    """Where `olane serve` has the loose tools, unless it is told."""
    return f"o://{'-'.join(files[0].stem.split())}"


def _load(path: Path) -> ModuleType:
    if not path.is_file():
        raise OlaneError(f"There is no file {path}.", ErrorCode.NOT_FOUND)
    loader = SourceFileLoader(
        f"_olane_tools_{len(sys.modules)}_{path.stem}".replace(".", "_"), str(path.resolve())
    )
    spec = importlib.util.spec_from_loader(loader.name, loader)
    assert spec
    module = sys.modules[loader.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.resolve().parent))  # last, so that an email.py there hides nothing
    try:
        exec(loader.source_to_code(path.read_bytes(), loader.path), vars(module))
    except (Exception, SystemExit) as error:
        if path.read_bytes()[:2] in (b"\xff\xfe", b"\xfe\xff"):
            raise OlaneError(
                f"{path} is UTF-16, which Python does not read. Save it as UTF-8."
            ) from error
        lines = [
            f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == loader.path
        ]
        where = f", line {lines[-1]}" if lines else ""
        raise OlaneError(
            f"{path}{where}: {redacted_message(error)}", ErrorCode.NOT_CONFIGURED
        ) from error
    if not (_members([module], (Tool, Node, Capability)) or _has_hooks(module)):
        raise OlaneError(
            f"{path} has no tools. Mark its functions with @olane.tool, or make a Node in it."
        )
    return module


def _members(modules: Iterable[ModuleType], kinds: Any) -> list[Any]:
    found = (value for module in modules for value in vars(module).values())
    return list({id(value): value for value in found if isinstance(value, kinds)}.values())


def _guards(modules: Sequence[ModuleType]) -> list[Policy | Middleware]:
    """Those in a list too, since a lane would run unchecked if one were passed over."""
    listed = [each for group in _members(modules, (list, tuple, set)) for each in group]
    candidates = [*_members(modules, (Policy, Middleware)), *listed]
    found = {id(each): each for each in candidates if isinstance(each, (Policy, Middleware))}
    for module in modules:
        if not _has_hooks(module):  # which may make one
            _warn_of_unused_policies(module, found.values())
    return list(found.values())


def _warn_of_unused_policies(module: ModuleType, used: Collection[object]) -> None:
    for kind in _members([module], type):
        is_its_policy = kind.__module__ == module.__name__ and issubclass(kind, Policy)
        if is_its_policy and not any(isinstance(each, kind) for each in used):
            logger.warning("The policy %s is not used: the file has no instance.", kind.__name__)


def _has_hooks(module: ModuleType) -> bool:
    return any(
        name.startswith("olane_") and callable(value) for name, value in vars(module).items()
    )


def _node_of(address: str, tools: list[Tool], files: Sequence[Path]) -> Node:
    try:
        node = LooseTools(address, tools=tools, description="")
    except TypeError as error:
        raise OlaneError(str(error), ErrorCode.NOT_CONFIGURED) from error
    node.olane_program = str(files[0].resolve()) if files else "olane run"
    return node


def _not_on(nodes: Iterable[Node], tools: list[Tool]) -> list[Tool]:
    taken = [each.function for node in nodes for each in node.olane_tools.values()]
    return [each for each in tools if each.function not in taken]


def _belongs_to_a_node(member: object, nodes: Iterable[Node]) -> bool:
    """Then it is for that node's lanes, and not for the whole host."""
    for node in nodes:
        defaults = node.olane_read_defaults()
        parts = [*defaults.get("middleware", ()), *defaults.get("capabilities", ())]
        if any(part is member for part in parts):
            return True
    return False


async def _start_side_by_side(host: Host, nodes: Iterable[Node]) -> None:
    try:
        async with asyncio.TaskGroup() as group:
            for node in nodes:
                group.create_task(host.start(node, public=False))
    except* OlaneError as errors:
        raise errors.exceptions[0] from None


@asynccontextmanager
async def host_with(
    files: Sequence[Path],
    *,
    mcp: Sequence[Path] = (),
    address: str = AGENT,
    is_exact: bool = False,
    public: bool = False,
    plugins: Iterable[object] = (),
    **options: Any,
) -> AsyncIterator[tuple[Host, Node]]:
    """An open host with the files' nodes, and the node that takes the intent.

    That is the node at `address`. If the files have none, it is their one lane node, or else a
    new one with their loose tools. With `is_exact`, it is for a lane that has run at `address`.
    """
    modules = [_load(path) for path in dict.fromkeys(files)]
    tools = _members(modules, Tool)
    nodes = _members(modules, Node)
    addresses = {node.address for node in nodes}
    takers = [node for node in nodes if isinstance(node, LaneNode)]
    loose = tools if is_exact or public else _not_on(takers, tools)
    if address in addresses:
        if loose and AGENT not in addresses:
            nodes.append(_node_of(AGENT, tools, files))
        elif stray := _not_on(nodes, tools):
            message = f"{stray[0].name}() is on no node. Add it to the tools of {AGENT}."
            raise OlaneError(message, ErrorCode.NOT_CONFIGURED)
    elif not loose and (len(takers) == 1 or (public and nodes)):
        address = (takers or nodes)[0].address
    else:
        nodes.append(_node_of(address, tools, files))
    own = [
        *filter(_has_hooks, modules),
        *_members(modules, (Capability, Observer)),
        *_guards(modules),
    ]
    own = [each for each in own if not _belongs_to_a_node(each, nodes)]
    deps = next(
        (module.deps for module in modules if callable(getattr(module, "deps", None))), None
    )
    servers = [node for path in dict.fromkeys(mcp) for node in mcp_nodes(path)]
    options.setdefault("adopt", False)
    async with Host(**options, plugins=[*own, *plugins], deps=deps) as host:
        await _start_side_by_side(host, servers)
        for node in nodes:
            await host.start(node, public=public)
        yield host, host.nodes[Address(address)]
