"""The hooks. Each is synchronous and optional, and may take `host`."""

# mypy: disable-error-code="empty-body"

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import pluggy

from olane._engine.capability import Capability
from olane._engine.middleware import Middleware
from olane._host.defaults import Default
from olane._host.transport import Transport
from olane._journal.store import Store
from olane._lanes.listeners import Observer
from olane._nodes.node import Node
from olane._nodes.policy import Policy
from olane._nodes.tracer import Tracer
from olane._values.model import Model
from olane._values.money import Price
from olane._values.prompt_loader import PromptLoader

if TYPE_CHECKING:
    from olane._host.host import Host

API_VERSION = 1
hookimpl = pluggy.HookimplMarker("olane")
_hookspec = pluggy.HookspecMarker("olane")


@_hookspec
def olane_capabilities(host: "Host") -> Iterable[Capability]:
    """Capabilities for every lane."""


@_hookspec
def olane_prompt_loader(host: "Host") -> PromptLoader:
    """The default prompt loader."""


@_hookspec
def olane_stores(host: "Host") -> Mapping[str, Callable[[str], Store]]:
    """By URL scheme, a function from the whole URL to a store."""


@_hookspec
def olane_models(host: "Host") -> Mapping[str, Callable[[str], Model]]:
    """By provider, a function from the text after `provider:` to a model.

    Settings that follow the name are its keyword arguments. They may be a remote caller's.
    """


@_hookspec
def olane_prices(host: "Host") -> Callable[[str, Mapping[str, Any]], Price | None] | None:
    """A function from a model's name and `identity()` to its price, or None if it has none."""


@_hookspec
def olane_transports(host: "Host") -> Mapping[str, Callable[[str], Transport]]:
    """By URL scheme, a function from the whole URL to a transport."""


@_hookspec
def olane_tracer(host: "Host") -> Tracer | None:
    """The host's one tracer."""


@_hookspec
def olane_nodes(host: "Host") -> Iterable[Node]:
    """Nodes to start with the host."""


@_hookspec
def olane_commands(host: "Host") -> Mapping[str, str | Any]:
    """By name, a click command for `olane`, or `"module:attribute"` to import on first use."""


@_hookspec
def olane_policy(host: "Host") -> Policy | None:
    """A policy over every call of every lane. Name its entry point `policy.NAME`."""


@_hookspec
def olane_middleware(host: "Host") -> Iterable[Middleware]:
    """Middleware around every model and tool call of every lane."""


@_hookspec
def olane_defaults(host: "Host") -> Iterable[Default]:
    """Proposals for the model or the store of a host that is given none."""


@_hookspec
def olane_observer(host: "Host") -> Observer | None:
    """An observer of the host's lanes."""
