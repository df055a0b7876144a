"""Nodes: tools at an address."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Protocol

from olane._journal.store import Store
from olane._nodes.call import Call
from olane._nodes.program import program_that_makes
from olane._nodes.tool import Tool, is_tool, tool
from olane._values.address import Address
from olane._values.errors import ErrorCode, OlaneError

if TYPE_CHECKING:
    from olane._nodes.router import Router

# Methods that Olane itself defines. A model is not offered them.
PROTOCOL = frozenset({"ping", "whoami", "handshake", "intent", "receive_stream"})


class NodeHost(Protocol):
    """What a node uses of its `Host`."""

    @property
    def router(self) -> "Router": ...
    @property
    def store(self) -> Store: ...


class Node:
    """Offers its `@tool` methods, and the functions in `tools`, at an address."""

    address: Address
    description: str
    system_node = False
    """A system node is out of a lane's reach unless the lane is given it by name."""

    # These are Olane's to write. The prefix keeps them clear of a subclass's own names.
    olane_host: NodeHost | None = None
    olane_tools: dict[str, Tool]
    olane_defaults: Mapping[str, Any] = MappingProxyType({})
    olane_program: str = ""

    def __init__(
        self,
        address: str,
        *,
        tools: Iterable[Callable[..., Any]] = (),
        description: str | None = None,
        **others: Any,
    ) -> None:
        super().__init__(**others)
        self.address = Address(address)
        written = "" if _is_ours(type(self)) else inspect.cleandoc(type(self).__doc__ or "")
        self.description = written if description is None else description
        self.olane_tools = {}
        self.olane_program = program_that_makes(self)
        for found in (*self._methods(), *map(tool, tools)):
            assert isinstance(found, Tool)
            if self.olane_tools.setdefault(found.name, found) is not found:
                raise TypeError(
                    f"{self.address} has two tools named {found.name!r}. "
                    "Rename one with tool(name=...)."
                )
            if not (found.name in PROTOCOL or found.hidden):
                found.signature  # noqa: B018  (a bad hint is reported now, not in a lane)

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        ours = [base for base in cls.__mro__ if _is_ours(base)]
        members = {name for base in ours for name in (*vars(base), *base.__annotations__)}
        for name, _ in _marked(base for base in cls.__mro__ if base not in ours):
            if name in members:
                raise TypeError(
                    f"The tool {cls.__name__}.{name} would shadow a member of {ours[0].__name__}. "
                    f"Rename the method; @tool(name=...) sets the name that callers use."
                )

    def _methods(self) -> Iterable[Any]:
        # An override is a tool too. With a @tool of its own it has those flags, and stays gated.
        options: dict[str, dict[str, Any]] = {}
        for name, marked in _marked(reversed(type(self).__mro__)):
            guards = {
                key: True
                for key in ("requires_approval", "hidden")
                if options.get(name, {}).get(key)
            }
            options[name] = {**marked.options, **guards, **marked.given}
        for name, settings in options.items():
            if (method := getattr(self, name)) is not None:
                yield tool(method, **settings)

    def olane_read_defaults(self) -> Mapping[str, Any]:
        """The options of its lanes, which a host reads as it starts the node."""
        return {}

    async def on_start(self) -> None:
        """Runs before the node gets any call."""

    async def on_stop(self) -> None:
        """Runs after the node has left its host."""

    def resolve_path(self, path: str) -> tuple[str, Mapping[str, Any]]:
        """The method, and any parameters, that a sub-path of the address stands for."""
        return path, {}

    async def use(
        self,
        address: str,
        method: str | None = None,
        params: Mapping[str, Any] | None = None,
        *,
        timeout: float | None = None,
    ) -> Any:
        """Call a tool as the application, outside any journal. In a lane, prefer `call.use`."""
        router = self.olane_running_host().router
        return await router.use(address, method, params, Call(router, self.address), timeout)

    async def request(
        self, address: str, method: str | None = None, params: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        """As `use`, but returns the JSON-RPC envelope, also for an error."""
        return await self.olane_running_host().router.request(self.use(address, method, params))

    def olane_running_host(self) -> NodeHost:
        if self.olane_host is None:
            raise OlaneError(
                f"{self.address} is not running. Start it with `await host.start(node)`.",
                ErrorCode.INVALID_STATE,
            )
        return self.olane_host

    @tool(read_only=True)
    async def ping(self) -> dict[str, str]:
        """Show that the node answers."""
        return {"message": "pong"}

    @tool(read_only=True)
    async def whoami(self) -> dict[str, Any]:
        """The node's address, description and tool names."""
        names = [
            name for name, each in self.olane_tools.items() if not (name in PROTOCOL or each.hidden)
        ]
        return {"address": self.address, "description": self.description, "tools": names}

    @tool(read_only=True)
    async def handshake(self, intent: str = "") -> dict[str, Any]:
        """Every method of the node, with its schema and flags."""
        methods = {name: found.describe() for name, found in self.olane_tools.items()}
        return {"tools": list(methods), "methods": methods, "description": self.description}

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.address}>"


def _is_ours(cls: type) -> bool:
    return cls.__module__.startswith("olane._")


def _marked(classes: Iterable[type]) -> Iterable[tuple[str, Tool]]:
    for cls in classes:
        for name, member in vars(cls).items():
            member = member.__func__ if isinstance(member, (staticmethod, classmethod)) else member
            member = inspect.unwrap(member, stop=is_tool) if callable(member) else member
            if isinstance(member, Tool):
                yield name, member
